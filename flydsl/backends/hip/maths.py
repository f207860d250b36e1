"""Maths functions on AMD: the common f32 ones from LLVM itself, the rest from ROCm's ocml."""

from collections.abc import Sequence

from ...errors import CompileError
from ...ir.llvm import Module, Val
from ...ir.target import GPUTarget
from ...isa.instruction import Amdgpu
from ..lowering import C_NAMES


def evaluate(code: Amdgpu, name: str, operands: Sequence[Val], approximate: bool) -> Val:
    x = operands[0]
    if name == "rsqrt":
        return (
            code.amdgcn("float", "rsq.f32", x) if approximate and x.type == "float" else 1.0 / code.intrinsic("sqrt", x)
        )
    if x.type == "float" and name in ("exp", "exp2", "log", "log2", "log10", *["sin", "cos"] * approximate):
        return code.intrinsic(name, x, flags="afn" * approximate)
    return code.call(x.type, f"__ocml_{C_NAMES.get(name, name)}_f{32 if x.type == 'float' else 64}", *operands)


def libraries(module: Module, target: GPUTarget) -> list[bytes]:
    """The bitcode that a module must be linked with."""
    needed = [symbol.removeprefix("@__ocml_") for symbol in module.globals if symbol.startswith("@__ocml_")]
    if needed:
        raise CompileError(f"{', '.join(needed)} needs ROCm's ocml.bc, which was not found")
    return []
