"""The types and values of MLIR's ``llvm`` dialect that are not numbers: pointers and structs."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

from ...ir import builder
from ...ir.builder import Value
from ..enum import AddressSpace
from ..memory.pointer import Pointer, recast_iter
from ..numeric import Boolean, Int8, Operand, OperandLike
from ..values.structure import Composite, NotANumber
from .value import ArithValue

GENERIC, GLOBAL, SHARED, PRIVATE, BUFFER = 0, 1, 3, 5, 8  # AMD's address spaces
DESCRIPTOR_FLAGS = 0x27000  # the last word of a raw buffer's descriptor


@dataclasses.dataclass(frozen=True)
class VoidType:
    def __str__(self) -> str:
        return "!llvm.void"


VOID = VoidType()


@dataclasses.dataclass(frozen=True)
class LLVMPointerType:
    address_space: int

    def __post_init__(self) -> None:
        if self.address_space not in (GENERIC, GLOBAL, SHARED, PRIVATE, BUFFER):
            raise ValueError(f"a pointer's address space is 0, 1, 3, 5 or 8, got {self}")

    @classmethod
    def get(cls, address_space: int | None = None) -> LLVMPointerType:
        return cls(address_space or GENERIC)

    def __str__(self) -> str:
        return f"!llvm.ptr<{self.address_space}>" if self.address_space else "!llvm.ptr"


@dataclasses.dataclass(frozen=True)
class StructType:
    members: tuple[object, ...]

    @classmethod
    def get_literal(cls, elements: Iterable[object]) -> StructType:
        return cls(tuple(elements))

    def __str__(self) -> str:
        return f"!llvm.struct<({', '.join(map(str, self.members))})>"


def _space_of(pointer: Pointer) -> int:
    if type(pointer) is not Pointer:
        return BUFFER
    return {AddressSpace.Shared: SHARED, AddressSpace.Register: PRIVATE}.get(pointer.address_space, GLOBAL)


class LLVMPointer(Composite, NotANumber):
    """An untyped pointer. One of the generic type still knows which memory it points into."""

    _instead = "compare its llvm.ptrtoint"

    def __init__(self, pointer: Pointer, type: LLVMPointerType) -> None:
        self.pointer, self.type = pointer, type

    @staticmethod
    def to(pointer: Pointer, type: LLVMPointerType | None = None) -> LLVMPointer:
        """A pointer to the same place, of ``type`` if that is given."""
        if pointer._swizzle is not None:
            raise TypeError(f"an LLVM pointer cannot swizzle its address, as {pointer} does")
        space = _space_of(pointer)
        if type is not None and type.address_space != space and (type.address_space != GENERIC or space == BUFFER):
            raise TypeError(f"{pointer} is a {LLVMPointerType(space)}, and cannot become a {type}")
        return LLVMPointer(recast_iter(Int8, pointer), type or LLVMPointerType(space))

    def __repr__(self) -> str:
        return f"Value<{self.type}>"


def pointer_of(x: object, *spaces: int) -> Pointer:
    """The pointer to bytes that an LLVM pointer holds, into one of ``spaces``: by default, into any plain memory."""
    spaces = spaces or (GLOBAL, SHARED, PRIVATE)
    x = LLVMPointer.to(x) if isinstance(x, Pointer) else x
    if not isinstance(x, LLVMPointer) or _space_of(x.pointer) not in spaces:
        raise TypeError(f"expected a {' or '.join(str(LLVMPointerType(space)) for space in spaces)}, got {x!r}")
    return x.pointer


def select_pointer(condition: OperandLike, a: LLVMPointer, b: LLVMPointer) -> LLVMPointer:
    """``a`` if ``condition`` holds, else ``b``. Descriptors should be chosen alike in the whole wave."""
    if not isinstance(b, LLVMPointer) or (space := _space_of(a.pointer)) != _space_of(b.pointer) or space == PRIVATE:
        raise TypeError(f"select needs two pointers into the same memory, and not to registers; got {a!r} and {b!r}")
    x, y = a.pointer, b.pointer

    def choose(first: Value, second: Value) -> Value:
        return builder.op("arith.select", [Boolean(condition)._ir(), first, second], first.type)

    chosen = x._holding(choose(x._ir(), y._ir()), (x, y))
    if space == BUFFER:
        descriptor = {part: choose(getattr(x, part), getattr(y, part)) for part in ("_base", "_limit")}
        chosen = dataclasses.replace(chosen, **descriptor)  # type: ignore[arg-type]
    return LLVMPointer(chosen, a.type)


class LLVMStruct(Composite, NotANumber):
    """Several results in one value, which ``llvm.extractvalue`` takes apart."""

    _instead = "compare a member, from llvm.extractvalue"

    def __init__(self, members: Iterable[object]) -> None:
        self.members = tuple(ArithValue(each) if isinstance(each, Operand) else each for each in members)

    @property
    def type(self) -> StructType:
        return StructType(tuple(member.type for member in self.members))  # type: ignore[union-attr]

    def __repr__(self) -> str:
        return f"Value<{self.type}>"


def to_llvm_ptr(ptr: Pointer) -> LLVMPointer:
    """``ptr`` as a raw pointer, for ``flydsl._mlir``: an ``!llvm.ptr<1>``, or in shared memory an ``!llvm.ptr<3>``."""
    return LLVMPointer.to(pointer_of(ptr))


Pointer.llvm_ptr = property(to_llvm_ptr, doc="``fx.to_llvm_ptr(self)``.")  # type: ignore[attr-defined]
