"""Typed pointers into global, shared and register memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias, overload

from ...errors import CompileError
from ...ir import builder, types
from ...ir.builder import Value
from ...ir.types import Syntax, shaped
from ...layout import ComposedLayout, IntTuple, Layout, Swizzle, SwizzleType, static, to_tree
from ..annotations import IntLike, ValueLike
from ..enum import AddressSpace, TargetAddressSpace
from ..numeric import Boolean, Int32, Int64, Integer, NumericMeta, Operand, Uint8, scalar_type
from ..values.convert import code_of, from_code
from ..values.structure import Leaf, NotANumber
from ..vector import Vector, VectorMeta, value_type

if TYPE_CHECKING:
    from .tensor import Tensor

__all__ = [
    "Pointer", "PointerType", "apply_swizzle", "inttoptr", "is_generic_address_space", "is_target_address_space",
    "ptr_load", "ptr_store", "ptrtoint", "recast_iter",
]  # fmt: skip

POINTER_TYPES = {
    AddressSpace.Generic: types.GLOBAL,
    AddressSpace.Global: types.GLOBAL,
    AddressSpace.Shared: types.SHARED,
    AddressSpace.Register: types.REGISTER,
}
_ValueType: TypeAlias = type  # of scalars or of vectors. Inside Pointer, `type` is a property
_RUN_TIME_INDEX = Syntax("array<i32: -2147483648>")
_WIDEST_ACCESS = 16


def stored_bits(dtype: NumericMeta) -> int:
    return 8 if dtype is Boolean else dtype.width


def natural_alignment(dtype: NumericMeta) -> int:
    return max(1, dtype.width // 8)


def checked_alignment(alignment: int) -> int:
    if type(alignment) is not int or alignment < 1 or alignment & alignment - 1:
        raise ValueError(f"an alignment is a number of bytes and a power of two, got {alignment!r}")
    return alignment


@dataclasses.dataclass(frozen=True, init=False)
class PointerType:
    """The type of a pointer. ``PointerType(t)`` of a pointer type is ``t``.

    Attributes:
        element_type: the scalar type that it points to.
        address_space: the memory that it points into.
        alignment: in bytes.
    """

    element_type: NumericMeta
    address_space: AddressSpace | TargetAddressSpace
    alignment: int

    def __init__(
        self,
        element_type: NumericMeta | PointerType,
        address_space: AddressSpace | TargetAddressSpace = AddressSpace.Global,
        alignment: int = 1,
    ) -> None:
        fields = {"element_type": element_type, "address_space": address_space, "alignment": alignment}
        vars(self).update(vars(element_type) if isinstance(element_type, PointerType) else fields)

    @classmethod
    def get(
        cls, elem_ty: NumericMeta, address_space: int | TargetAddressSpace | None = None, alignment: int | None = None
    ) -> PointerType:
        """The type of a pointer to ``elem_ty``.

        Args:
            address_space: by default, global memory.
            alignment: in bytes; by default, the element's.

        Returns:
            A type for :func:`inttoptr` and :func:`recast_iter`.

        Raises:
            ValueError: if the alignment is not a power of two.
        """
        space = AddressSpace.Global if address_space is None else address_space
        space = space if isinstance(space, TargetAddressSpace) else AddressSpace(space)
        return cls(scalar_type(elem_ty), space, checked_alignment(alignment or natural_alignment(elem_ty)))


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Pointer(Leaf, NotANumber):
    """The address of an element. ``p + n`` moves by ``n`` elements, ``p[i]`` reads one, and ``p[i] = v`` writes it.

    Get one from :func:`get_iter`.

    Attributes:
        dtype: the type of the elements.
        address_space: global memory, shared memory or registers.

    Example:
        >>> @flyc.kernel
        ... def read_kernel(x):
        ...     p = fx.get_iter(x) + 2
        ...     fx.printf("{} {}", p[1], p.load(fx.Float32x2))
        >>> @flyc.jit
        ... def read(x):
        ...     read_kernel(x).launch()
        >>> read(torch.arange(4.0))
        3.00 [2.00, 3.00]
    """

    dtype: NumericMeta
    address_space: AddressSpace
    _base: Value
    _base_alignment: int
    _bits: int = 0  # a static offset, which stays apart so that it ends up in the instruction
    _swizzle: Swizzle | None = None
    _extent: int | None = None  # for registers: the bytes at the base,
    _moved: Any = 0  # and the run-time part of the offset into them
    _known_alignment: int | None = None  # where `alignment` is only what a copy atom would like

    _instead = "compare the element p[0], or the address fx.ptrtoint(p)"

    @property
    def value_type(self) -> NumericMeta:
        """The same as ``dtype``."""
        return self.dtype

    element_type = value_type

    @property
    def memspace(self) -> AddressSpace:
        """The same as ``address_space``."""
        return self.address_space

    @property
    def alignment(self) -> int:
        """The number of bytes that the address of an access is known to be a multiple of."""
        swizzled = 1 << self._swizzle.base if self._swizzle else 0
        return math.gcd(self._base_alignment, self._bits // 8, swizzled)

    @property
    def type(self) -> PointerType:
        """The element type, the address space and the alignment."""
        return PointerType(self.dtype, self.address_space, self.alignment)

    def _text(self) -> str:
        return f"{self.dtype._name}, {self.address_space.name.lower()}"

    def __repr__(self) -> str:
        aligned = f", align<{self.alignment}>" if self.alignment != natural_alignment(self.dtype) else ""
        return f"Pointer<{self._text()}{aligned}>"

    def _ir(self) -> Value:
        if self._bits % 8:
            raise TypeError(f"this {self.dtype.__name__} pointer is inside a byte; move it by whole bytes")
        offset = self._bits // 8 + self._moved
        return self._base if type(offset) is int and offset == 0 else _advance(self._base, offset, self.address_space)

    def _kind(self) -> Hashable:
        """Pointers into different register tensors cannot be merged: their bounds would be lost."""
        return (
            Pointer,
            self.dtype,
            self.address_space,
            self._swizzle,
            self._extent and (self._base, self._bits, id(self._moved)),
        )

    def _holding(self, value: Value, like: tuple[Any, ...] = ()) -> Pointer:
        if self._extent is not None:
            return self
        known = [math.gcd(each._base_alignment, each._bits // 8) for each in like]
        least = math.gcd(natural_alignment(self.dtype), self.alignment)
        return Pointer(self.dtype, self.address_space, value, min(known, default=least), _swizzle=self._swizzle)

    def __add__(self, offset: IntLike | IntTuple) -> Pointer:
        offset, bits = to_tree(offset), stored_bits(self.dtype)
        if type(offset) is int:
            return dataclasses.replace(self, _bits=self._bits + offset * bits) if offset else self
        if not isinstance(offset, Integer):
            raise TypeError(f"a pointer moves by an integer, got {offset!r}")
        if offset.divisibility * bits % 8:
            raise TypeError(f"a {self.dtype.__name__} pointer moves by whole bytes: recast it to Uint8 first")
        step, index = offset.divisibility * bits // 8, _index_type(self.address_space)(offset)
        nbytes = index * (bits // 8) if bits % 8 == 0 else index * bits >> 3
        moved = dataclasses.replace(self, _base_alignment=math.gcd(self._base_alignment, step))
        if self._extent is not None:
            return dataclasses.replace(moved, _moved=nbytes + self._moved)
        return dataclasses.replace(moved, _base=_advance(self._base, nbytes, self.address_space))

    __radd__ = __add__

    def __sub__(self, offset: IntLike | IntTuple) -> Pointer:
        offset = to_tree(offset)
        return self + -(_index_type(self.address_space)(offset) if isinstance(offset, Integer) else offset)

    def aligned(self, nbytes: int) -> Pointer:
        """This pointer, with the promise that it is a multiple of ``nbytes``. The CPU back end checks each access.

        Returns:
            A pointer to the same element, through which accesses can be wider.

        Raises:
            ValueError: if ``nbytes`` is not a power of two.
            TypeError: if the pointer is inside a byte.
        """
        if checked_alignment(nbytes) <= self.alignment or self._extent is not None:
            return self
        return Pointer(self.dtype, self.address_space, self._ir(), nbytes, _swizzle=self._swizzle)

    def _expecting(self, nbytes: int) -> Pointer:
        """:meth:`aligned`, for one access. It is narrowed if a call's arguments show that it may not be."""
        aligned = self.aligned(nbytes)
        is_open = aligned is not self and type(self) is Pointer and self._base.type == types.GLOBAL
        return dataclasses.replace(aligned, _known_alignment=self.alignment) if is_open else aligned

    def view(self, layout: Layout | ComposedLayout) -> Tensor:
        """The tensor whose element ``c`` is ``self[layout(c)]``, as from :func:`make_view`."""
        from .tensor import make_view

        return make_view(self, layout)

    def _address(self, nbytes: int) -> Value:
        """The operand of an access of ``nbytes``."""
        if self._extent is None:
            if not builder.current().is_kernel:
                raise CompileError("a @flyc.jit function runs on the host: only a kernel can access a tensor's memory")
        else:
            offset = self._bits // 8 + self._moved
            message = f"out-of-bounds access of {nbytes} bytes at byte {{}} of a register tensor of {self._extent}"
            if type(offset) is not int:
                ((offset >= 0) & (offset <= self._extent - nbytes)).require(message, offset)
            elif not 0 <= offset <= self._extent - nbytes:
                raise IndexError(message.format(offset))
        if self._swizzle is None:
            return self._ir()
        plain = ptrtoint(self)
        return _advance(self._ir(), self._swizzle(plain) - plain, self.address_space)

    def _access(self, dtype: NumericMeta, lanes: int | None) -> tuple[Value, dict[str, int]]:
        """The address and the attributes of a load or a store."""
        nbytes, spare = divmod(stored_bits(dtype) * (lanes or 1), 8)
        if spare:
            raise TypeError(f"memory is accessed in whole bytes, but this is {lanes or 1} x {dtype.__name__}")
        if self._swizzle:
            run = 1 << self._swizzle.base
            message = f"{self._swizzle.text} keeps only {run} bytes together"
            if nbytes > run:
                raise ValueError(f"{message}, not {nbytes}")
            within = ptrtoint(self) & run - 1
            (within + nbytes <= run).require(f"{message}, but these {nbytes} start at byte {{}} of them", within)
        attributes = {"alignment": min(self.alignment, _WIDEST_ACCESS)}
        if self._known_alignment:
            attributes["fly.known_alignment"] = self._known_alignment
        return self._address(nbytes), attributes

    @overload
    def load(self, dtype: VectorMeta) -> Vector: ...
    @overload
    def load(self, dtype: _ValueType | None = None) -> Annotated[Any, Operand]: ...
    def load(self, dtype: _ValueType | None = None) -> Operand:
        """The bytes here as a ``dtype``: a scalar type, by default the pointer's, or a vector type.

        Returns:
            A scalar, or a :class:`Vector`.

        Raises:
            ValueError: if the pointer has a swizzle that keeps fewer bytes together.
            TypeError: if a vector does not fill whole bytes.
        """
        element, lanes = value_type(dtype or self.dtype)
        if lanes is None and stored_bits(element) < 8:
            return recast_iter(element, self)[0]
        address, attributes = self._access(element, lanes)
        held = Uint8 if element.width < 8 else element
        count = lanes and lanes * stored_bits(element) // held.width
        value = builder.op("llvm.load", [address], shaped(held._mlir, count), **attributes)
        loaded = held(value) if lanes is None else Vector(value, None, held)
        return loaded if held is element else loaded.to(Boolean) if element is Boolean else loaded.bitcast(element)

    def store(self, value: ValueLike) -> None:
        """Write a scalar ``value``, or a vector to consecutive elements, converted to the pointer's type by ``.to``.

        Raises:
            ValueError: if the pointer has a swizzle that keeps fewer bytes together.
            TypeError: if ``value`` does not fill whole bytes.
        """
        if stored_bits(self.dtype) < 8 and not isinstance(value, Vector):
            return self.__setitem__(0, value)
        value = value.to(self.dtype) if isinstance(value, Vector) else self.dtype(value)
        address, attributes = self._access(self.dtype, value._lanes)
        if self.dtype.width < 8:
            value = value.to(Uint8) if self.dtype is Boolean else value.bitcast(Uint8)
        builder.current().op("llvm.store", [value._ir(), address], (), attributes)

    def _packed(self, index: IntLike | IntTuple, for_update: bool = False) -> tuple[list[Pointer], Any, Any]:
        """For an element of under a byte: the bytes that it starts and ends in, their bits, and where it is in them."""
        index, width = to_tree(index), self.dtype.width
        position = (index if type(index) is int else _index_type(self.address_space)(index)) * width + self._bits % 8
        start = dataclasses.replace(self, dtype=Uint8, _bits=self._bits - self._bits % 8)
        places = [start + (position + bit) // 8 for bit in ((0, width - 1) if 8 % width else (0,))]
        loaded = [place.load() for place in places]
        for byte in loaded if for_update else ():  # FLYDSL_CHECK lets these bytes be ones that nothing has written
            builder.current().amend(byte._ir(), "fly.for_update", True)
        return places, sum(Int32(byte) << 8 * i for i, byte in enumerate(loaded)), Int32(position % 8)

    def __getitem__(self, index: IntLike | IntTuple) -> Any:
        if stored_bits(self.dtype) >= 8:
            return (self + index).load()
        _, bits, shift = self._packed(index)
        return from_code(bits >> shift, self.dtype)

    def __setitem__(self, index: IntLike | IntTuple, value: ValueLike) -> None:
        if stored_bits(self.dtype) >= 8 or isinstance(value, Vector):
            return (self + index).store(value)
        if self.address_space != AddressSpace.Register:
            raise TypeError(
                f"one {self.dtype.__name__} shares its byte with another, which a second thread may be writing: "
                "store a vector of whole bytes"
            )
        places, bits, shift = self._packed(index, for_update=True)
        mask = (1 << self.dtype.width) - 1
        bits = bits & ~(mask << shift) | (code_of(self.dtype(value)) & mask) << shift
        for i, place in reversed(list(enumerate(places))):  # if they are the same byte, the first has the news
            place.store(bits >> 8 * i)

    def __iter__(self) -> Any:
        raise TypeError("a pointer has no length, and cannot be iterated over")


def _index_type(space: AddressSpace) -> Any:
    return Int32 if space in (AddressSpace.Shared, AddressSpace.Register) else Int64


def _advance(base: Value, nbytes: IntLike, space: AddressSpace) -> Value:
    operands = [base, _index_type(space)(nbytes)._ir()]
    return builder.op(
        "llvm.getelementptr", operands, base.type, elem_type=Syntax("i8"), rawConstantIndices=_RUN_TIME_INDEX
    )


def as_pointer(x: object, what: str) -> Pointer:
    if not isinstance(x, Pointer):
        raise TypeError(f"{what} needs a pointer, got {x!r}")
    return x


def recast_iter(result_type: NumericMeta | PointerType, src: Pointer) -> Pointer:
    """The same address as a pointer to another type.

    Args:
        result_type: the new element type. A :class:`PointerType` also promises its alignment.
        src: the pointer.

    Returns:
        A pointer whose offsets count elements of the new type.

    Raises:
        ValueError: if a :class:`PointerType` names another address space.
        TypeError: if ``src`` is not a pointer. The type comes first.

    Example:
        >>> @flyc.kernel
        ... def unpack_kernel(packed):
        ...     fp4 = fx.recast_iter(fx.Float4E2M1FN, fx.get_iter(packed))
        ...     fx.printf("{} {}", fp4[0], fp4[1])
        >>> @flyc.jit
        ... def unpack(packed):
        ...     unpack_kernel(packed).launch()
        >>> unpack(torch.tensor([0x72], dtype=torch.uint8))
        1.00 6.00
    """
    src = as_pointer(src, "recast_iter, whose first argument is the type,")
    if not isinstance(result_type, PointerType):
        return dataclasses.replace(src, dtype=scalar_type(result_type))
    space = result_type.address_space
    if type(src) is Pointer if isinstance(space, TargetAddressSpace) else POINTER_TYPES[space] != src._base.type:
        raise ValueError(f"recast_iter cannot move {src} to {space.name.lower()} memory")
    return dataclasses.replace(src, dtype=result_type.element_type).aligned(result_type.alignment)


def ptrtoint(ptr: Pointer) -> Integer:
    """The address in ``ptr``, in bytes. :func:`inttoptr` is the reverse.

    Returns:
        An ``Int64`` for global memory, and an ``Int32`` for shared memory.

    Raises:
        ValueError: if the pointer is to registers.
        TypeError: if it is not a plain pointer, such as one into a buffer.
    """
    if as_pointer(ptr, "ptrtoint").address_space == AddressSpace.Register:
        raise ValueError("registers have no address")
    if type(ptr) is not Pointer:
        raise TypeError(f"ptrtoint needs a plain pointer, got {ptr}")
    dtype = _index_type(ptr.address_space)
    return dtype(builder.op("llvm.ptrtoint", [ptr._ir()], dtype._mlir))._multiple_of(
        math.gcd(ptr._base_alignment, ptr._bits // 8)
    )


def inttoptr(result_type: NumericMeta | PointerType, src: IntLike) -> Pointer:
    """The pointer with the address ``src``.

    Args:
        result_type: the element type, for a pointer to global memory, or a :class:`PointerType`.
        src: the address.

    Returns:
        A pointer with the type's alignment, which is taken on trust.

    Raises:
        ValueError: if the type is that of a pointer to registers or into a buffer.
    """
    kind = result_type if isinstance(result_type, PointerType) else PointerType.get(result_type)
    if kind.address_space == AddressSpace.Register:
        raise ValueError("registers have no address")
    if isinstance(kind.address_space, TargetAddressSpace):
        raise ValueError("a buffer pointer is more than an address: make it with fx.rocdl.make_buffer_ptr")
    base = builder.op("llvm.inttoptr", [_index_type(kind.address_space)(src)._ir()], POINTER_TYPES[kind.address_space])
    builder.current().state.setdefault(inttoptr, set()).add(base)
    return Pointer(kind.element_type, kind.address_space, base, kind.alignment)


def apply_swizzle(ptr: Pointer, swizzle: Swizzle | SwizzleType) -> Pointer:
    """The pointer that applies ``swizzle`` to the byte address of each access through ``ptr``.

    A swizzle in the layout, from :func:`make_composed_layout`, counts in elements instead, and is what TMA and
    ``wgmma`` need.

    Returns:
        A new pointer with the same address and type.

    Raises:
        ValueError: if the pointer is to registers.
    """
    if as_pointer(ptr, "apply_swizzle").address_space == AddressSpace.Register:
        raise ValueError("registers have no address to swizzle")
    return dataclasses.replace(ptr, _swizzle=static(swizzle))


def ptr_load(ptr: Pointer, result_type: _ValueType | None = None) -> Annotated[Any, Operand]:
    """``ptr.load(result_type)``."""
    return as_pointer(ptr, "ptr_load").load(result_type)


def ptr_store(value: ValueLike, ptr: Pointer) -> None:
    """``ptr.store(value)``."""
    as_pointer(ptr, "ptr_store, whose first argument is the value,").store(value)


def is_generic_address_space(address_space: AddressSpace | TargetAddressSpace, expected: AddressSpace) -> bool:
    """Whether ``address_space`` is the target-neutral space ``expected``."""
    return isinstance(address_space, int) and address_space == AddressSpace(expected)


def is_target_address_space(address_space: AddressSpace | TargetAddressSpace, expected: TargetAddressSpace) -> bool:
    """Whether ``address_space`` is the target's own space ``expected``."""
    return not isinstance(address_space, AddressSpace) and address_space == expected
