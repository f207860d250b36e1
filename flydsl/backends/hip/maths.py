"""Maths functions on AMD: the common f32 ones from LLVM itself, the rest from ROCm's ocml."""

import importlib.util
from collections.abc import Sequence
from pathlib import Path

from ...errors import CompileError
from ...ir.llvm import Module, Val
from ...ir.target import GPUTarget
from ...isa.instruction import Amdgpu
from ..lowering import C_NAMES
from .rocm import roots

_BUILT_IN = ("exp", "exp2", "log", "log2", "log10")
_SETTINGS = {
    "finite_only_opt": 0,
    "unsafe_math_opt": 0,
    "daz_opt": 0,
    "correctly_rounded_sqrt32": 1,
    "wavefrontsize64": 1,
}
_ISA_VERSIONS = {"gfx942": 9402, "gfx950": 9500}


def evaluate(code: Amdgpu, name: str, operands: Sequence[Val], approximate: bool) -> Val:
    x = operands[0]
    if x.type == "float":
        if name in _BUILT_IN or (approximate and name in ("sin", "cos")):
            return code.intrinsic(name, x, flags="afn" * approximate)
        if name == "rsqrt" and approximate:
            return code.amdgcn("float", "rsq.f32", x)
        if name == "tanh" and approximate:
            return 1.0 - 2.0 / (code.intrinsic("exp", x * 2.0, flags="afn") + 1.0)
    if name == "rsqrt":
        return 1.0 / code.intrinsic("sqrt", x)
    return code.call(x.type, f"__ocml_{C_NAMES.get(name, name)}_f{32 if x.type == 'float' else 64}", *operands)


def libraries(module: Module, target: GPUTarget) -> list[bytes]:
    """The bitcode that a module must be linked with. The module gains the constants that steer it."""
    needed = [symbol.removeprefix("@__ocml_") for symbol in module.globals if symbol.startswith("@__ocml_")]
    if not needed:
        return []
    path = ocml()
    if path is None:
        raise CompileError(
            f"{', '.join(needed)} needs ROCm's ocml.bc, which was not found: set ROCM_PATH to a ROCm installation"
        )
    constants = {name: f"i8 {value}" for name, value in _SETTINGS.items()}
    constants |= {"ISA_version": f"i32 {_ISA_VERSIONS[target.arch]}", "ABI_version": "i32 500"}
    for name, value in constants.items():
        module.globals[f"@__oclc_{name}"] = f"@__oclc_{name} = linkonce_odr hidden addrspace(4) constant {value}"
    return [path.read_bytes()]


def ocml() -> Path | None:
    folders = [root / folder for root in roots() for folder in ("amdgcn/bitcode", "lib/amdgcn/bitcode")]
    triton = importlib.util.find_spec("triton")  # which a ROCm build of torch brings along
    folders += [Path(folder, "backends/amd/lib") for folder in (triton and triton.submodule_search_locations) or ()]
    return next((folder / "ocml.bc" for folder in folders if (folder / "ocml.bc").is_file()), None)
