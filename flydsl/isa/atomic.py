"""Atomic accesses and fences. Orderings and scopes go by LLVM's names."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from ..ir.llvm import Val, bits_of, element_of, is_float
from ..ir.target import GPUTarget
from .instruction import Amdgpu, Effects, Instruction, Machine, Ptx, Scope, register, registers

_SCOPES = {  # with PTX's name for each
    "": (Scope.DEVICE, "sys"),
    "agent": (Scope.DEVICE, "gpu"),
    "cluster": (Scope.CLUSTER, "cluster"),
    "workgroup": (Scope.BLOCK, "cta"),
    "wavefront": (Scope.WARP, "cta"),
    "singlethread": (Scope.THREAD, "cta"),
}
_PTX_OPERATIONS = {
    "xchg": "exch.b", "cas": "cas.b", "add": "add.u", "fadd": "add.f", "and": "and.b", "or": "or.b", "xor": "xor.b",
    "max": "max.s", "min": "min.s", "umax": "max.u", "umin": "min.u", "uinc_wrap": "inc.u", "udec_wrap": "dec.u",
}  # fmt: skip


@dataclass(frozen=True)
class _Ordered(Instruction):
    ordering: str  # "relaxed", "acquire", "release", "acq_rel" or "seq_cst"
    scope: str

    @property
    def _scope(self) -> str:
        return self.scope.removesuffix("one-as").removesuffix("-")

    def check(self, target: GPUTarget) -> None:
        if not isinstance(self.scope, str):
            raise TypeError(f"syncscope needs one of fx.SyncScope's members, got {self.scope!r}")
        if self._scope not in _SCOPES:
            raise ValueError(f"a sync scope is one of fx.SyncScope's members, got {self.scope!r}")
        if self._scope == "cluster":
            target.require("clusters", "the cluster scope")

    def _llvm(self, *orderings: str) -> str:
        """The scope and the orderings, as they end one of LLVM's own atomic instructions."""
        name = "-".join(filter(None, [self._scope, "one-as" * self.scope.endswith("one-as")]))
        return f'syncscope("{name}") ' + " ".join([self.ordering, *orderings]).replace("relaxed", "monotonic")

    def _qualifiers(self, address: Val) -> str:
        space = {"ptr addrspace(1)": ".global", "ptr addrspace(3)": ".shared"}.get(address.type, "")
        return f"{self.ordering}.{_SCOPES[self._scope][1]}{space}"

    @contextmanager
    def _access(self, m: Machine, address: Val, bits: int) -> Iterator[tuple[Val, Effects]]:
        place = m.memory(address, bits // 8, bits // 8)
        with m.atomically(place, bits // 8, self.ordering, _SCOPES[self._scope][0]) as effects:
            yield place, effects


@register
@dataclass(frozen=True)
class Atomic(_Ordered):
    """Operands: an address and a value, or for ``cas`` the expected value and the new one."""

    name = "atomic"
    operation: str
    type: str
    returns: bool  # the old value

    def results(self) -> list[str]:
        return [self.type] * self.returns

    def ptx(self, code: Ptx, address: Val, *values: Val) -> list[Val]:
        type = values[0].type
        operation = f"{_PTX_OPERATIONS[self.operation]}{bits_of(type)}"
        if is_float(type) and bits_of(type) == 16:
            operation, values = f"add.noftz.{self.type}", (values[0].bitcast("i16"),)
        suffix = f"{self._qualifiers(address)}.{operation}"
        if not self.returns:
            return code.asm(f"red.{suffix} [$0], $1;", address, *values)
        text = f"atom.{suffix} $0, [$1], $2{', $3' * (self.operation == 'cas')};"
        return [old.bitcast(type) for old in code.asm(text, address, *values, results=[values[0].type])]

    def amdgpu(self, code: Amdgpu, address: Val, *values: Val) -> list[Val]:
        type = values[0].type
        if self.operation != "cas":
            return [code.emit(type, f"atomicrmw {self.operation} {address}, {values[0]} {self._llvm()}")] * self.returns
        orderings = self._llvm("acquire" if self.ordering.startswith("acq") else "relaxed")
        pair = code.emit(f"{{{type}, i1}}", f"cmpxchg {address}, {values[0]}, {values[1]} {orderings}")
        return [code.emit(type, f"extractvalue {pair}, 0")]

    def model(self, m: Machine, address: Val, *values: Val) -> list[Val]:
        type = values[0].type
        with self._access(m, address, bits_of(type)) as (place, effects):
            effects.reads = effects.writes = True
            if self.operation == "cas":
                pair = m.emit(f"{{{type}, i1}}", f"cmpxchg {place}, {values[0]}, {values[1]} seq_cst seq_cst")
                old, effects.writes = m.emit(type, f"extractvalue {pair}, 0"), m.emit("i1", f"extractvalue {pair}, 1")
            else:
                old = m.emit(type, f"atomicrmw {self.operation} {place}, {values[0]} seq_cst")
        if self.returns:
            m.poll(place, old)
        return [old] * self.returns


@register
@dataclass(frozen=True)
class VectorAdd(_Ordered):
    """Add 4, 8 or 16 aligned bytes of floats to memory. Each element is atomic on its own, and the whole is not."""

    name = "atomic_vector_add"
    element: str  # "f32", "f16" or "bf16"
    lanes: int
    returns: bool

    def results(self) -> list[str]:
        return [f"vector<{self.lanes}x{self.element}>"] * self.returns

    def ptx(self, code: Ptx, address: Val, value: Val) -> list[Val]:
        word, type = ("float", "f32") if self.element == "f32" else ("i32", f"{self.element}x2")
        count = bits_of(value.type) // 32
        packed = value.bitcast(f"<{count} x {word}>")
        words = [packed[i] for i in range(count)]
        suffix = f"{self._qualifiers(address)}.add{'.noftz' * (word == 'i32')}{f'.v{count}' * (count > 1)}.{type}"

        def listed(first: int) -> str:
            return registers(first, count) if count > 1 else f"${first}"

        if not self.returns:
            return code.asm(f"red.{suffix} [$0], {listed(1)};", address, *words)
        text = f"atom.{suffix} {listed(0)}, [${count}], {listed(count + 1)};"
        return [code.vector(code.asm(text, address, *words, results=[word] * count)).bitcast(value.type)]

    def amdgpu(self, code: Amdgpu, address: Val, value: Val) -> list[Val]:
        return [code.emit(value.type, f"atomicrmw fadd {address}, {value} {self._llvm()}")] * self.returns

    def model(self, m: Machine, address: Val, value: Val) -> list[Val]:
        type, nbytes, old = element_of(value.type), bits_of(value.type) // 8, m.variable(value.type, 0.0)
        start, size = m.memory(address, nbytes, nbytes), nbytes // self.lanes
        with m.loop(self.lanes) as lane:
            place = start + lane * size
            with m.atomically(place, size, self.ordering, _SCOPES[self._scope][0]) as effects:
                effects.reads = effects.writes = True
                held = m.emit(type, f"atomicrmw fadd {place}, {value[lane]} seq_cst")
            old.set(m.emit(value.type, f"insertelement {old.get()}, {held}, {lane}"))
        if self.returns:
            m.poll(start, old.get()[0])
        return [old.get()] * self.returns


@register
@dataclass(frozen=True)
class AtomicLoad(_Ordered):
    name, writes_global = "atomic_load", False
    bits: int

    def results(self) -> list[str]:
        return [f"i{self.bits}"]

    def ptx(self, code: Ptx, address: Val) -> list[Val]:
        return code.asm(f"ld.{self._qualifiers(address)}.b{self.bits} $0, [$1];", address, results=self.results())

    def amdgpu(self, code: Amdgpu, address: Val) -> Val:
        return code.emit(f"i{self.bits}", f"load atomic i{self.bits}, {address} {self._llvm()}, align {self.bits // 8}")

    def model(self, m: Machine, address: Val) -> Val:
        with self._access(m, address, self.bits) as (place, effects):
            effects.reads = True
            value = m.emit(f"i{self.bits}", f"load atomic i{self.bits}, {place} seq_cst, align {self.bits // 8}")
        m.poll(place, value)
        return value


@register
@dataclass(frozen=True)
class AtomicStore(_Ordered):
    name = "atomic_store"

    def ptx(self, code: Ptx, address: Val, value: Val) -> None:
        code.asm(f"st.{self._qualifiers(address)}.b{bits_of(value.type)} [$0], $1;", address, value)

    def amdgpu(self, code: Amdgpu, address: Val, value: Val) -> None:
        code.do(f"store atomic {value}, {address} {self._llvm()}, align {bits_of(value.type) // 8}")

    def model(self, m: Machine, address: Val, value: Val) -> None:
        bits = bits_of(value.type)
        with self._access(m, address, bits) as (place, effects):
            effects.writes = True
            m.do(f"store atomic {value}, {place} seq_cst, align {bits // 8}")


@register
@dataclass(frozen=True)
class Fence(_Ordered):
    name = "fence"

    def ptx(self, code: Ptx) -> None:
        code.asm(f"fence.{'sc' if self.ordering == 'seq_cst' else 'acq_rel'}.{_SCOPES[self._scope][1]};")

    def amdgpu(self, code: Amdgpu) -> None:
        code.do(f"fence {self._llvm()}")

    def model(self, m: Machine) -> None:
        m.do("fence seq_cst")
        m.order(self.ordering, _SCOPES[self._scope][0])
