"""Range-checked pointers and tensors: past their limit, loads give zero and stores are dropped."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Hashable, Iterator
from typing import Annotated, Any

from ...ir import builder
from ...ir.builder import Value
from ...isa.buffer import BufferLoad, BufferStore, Trap
from ...layout import IntTuple, Layout, flatten, to_tree
from ..annotations import IntLike, ValueLike
from ..control import when
from ..enum import AddressSpace
from ..memory.pointer import (
    Pointer,
    as_pointer,
    checked_alignment,
    inttoptr,
    natural_alignment,
    recast_iter,
    stored_bits,
)
from ..memory.tensor import Tensor, as_tensor
from ..numeric import SIGNED, Boolean, Float32, Int32, Int64, Integer, NumericMeta, Operand, Uint8, Uint32, as_numeric
from ..nvvm.operands import static_count
from ..vector import Vector, VectorAlias, VectorMeta, concatenate, value_type

__all__ = [
    "buffer_load", "buffer_store", "create_buffer_resource", "create_buffer_resource_from_addr", "make_buffer_ptr",
    "make_buffer_tensor",
]  # fmt: skip

_UNBOUNDED = 0xFFFFFFFF
_NOWHERE = 0xFFFFF000  # the offset of a masked access, which lowers the limit to it; far enough from wrapping round


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class BufferPointer(Pointer):
    """A descriptor, which never moves, and a 32-bit byte offset, which is the part that control flow carries."""

    _limit: Any = None  # an i32 value
    _soffset: Any = 0  # in bytes
    _cache: int = 0
    _scalar: bool = False

    def _text(self) -> str:
        return f"{self.dtype._name}, buffer"

    def _offset(self) -> Any:
        if self._bits % 8:
            raise TypeError(f"this {self.dtype.__name__} pointer is inside a byte; move it by whole bytes")
        if self._bits // 8 > _UNBOUNDED:
            raise ValueError(f"a buffer's offsets have 32 bits, but this is {self._bits // 8} bytes")
        return Int32(self._moved) + Int32(self._bits // 8) if self._bits else Int32(self._moved)

    def _ir(self) -> Value:
        return self._offset()._ir()

    def _kind(self) -> Hashable:
        return BufferPointer, self.dtype, self._base, self._limit

    def _holding(self, value: Value, like: tuple[Any, ...] = ()) -> Pointer:
        least = math.gcd(natural_alignment(self.dtype), self.alignment)
        alignment = min((each.alignment for each in like), default=least)
        return dataclasses.replace(self, _moved=Int32(value), _bits=0, _base_alignment=alignment)

    def __add__(self, offset: IntLike | IntTuple) -> Pointer:
        offset, bits = to_tree(offset), stored_bits(self.dtype)
        if not isinstance(offset, Integer) or offset.divisibility * bits % 8:
            return super().__add__(offset)  # static, or an error
        alignment = math.gcd(self._base_alignment, offset.divisibility * bits // 8)
        if offset.dtype.width > 32:
            exact = Int64(offset) * bits >> 3
            (exact <= _UNBOUNDED).require("a buffer's offsets have 32 bits, but this is {} bytes", exact)
        nbytes = Int32(offset) * (bits // 8) if bits % 8 == 0 else Int32(Int64(offset) * bits >> 3)
        return dataclasses.replace(self, _moved=nbytes + self._moved, _base_alignment=alignment)

    __radd__ = __add__

    def aligned(self, nbytes: int) -> Pointer:
        if checked_alignment(nbytes) <= self.alignment:
            return self
        return dataclasses.replace(self, _moved=self._offset(), _bits=0, _base_alignment=nbytes)

    def _address(self, nbytes: int) -> Value:
        raise TypeError(f"{self} is range-checked, which this operation cannot be: give it the plain pointer or tensor")

    def _with_soffset(self, nbytes: IntLike, cache: int = 0) -> BufferPointer:
        nbytes = Int32(nbytes)
        step = int(nbytes) if nbytes.is_static() else max(nbytes.divisibility, natural_alignment(self.dtype))
        alignment = math.gcd(self._base_alignment, step)
        return dataclasses.replace(self, _soffset=nbytes, _cache=cache_bits(cache), _base_alignment=alignment)

    def _place(self, nbytes: int = 0) -> list[Value]:
        """The operands of an access that starts ``nbytes`` on."""
        if self._swizzle is not None:
            raise TypeError("a buffer pointer cannot swizzle its address: compose its layout with the swizzle")
        offset = dataclasses.replace(self, _bits=self._bits + 8 * nbytes)._ir()
        return [self._base, self._limit, offset, Int32(self._soffset)._ir()]

    def _pieces(self, dtype: NumericMeta, count: int) -> Iterator[tuple[int, int, Any]]:
        """For each instruction of an access: where it starts, its bytes, and the type of its words."""
        total, spare = divmod(stored_bits(dtype) * count, 8)
        if spare:
            raise TypeError(f"memory is accessed in whole bytes, but this is {count} x {dtype.__name__}")
        word = math.gcd(total, 4)
        step = 16 if word == 4 else word
        return ((start, min(step, total - start), SIGNED[8 * word]) for start in range(0, total, step))

    def load(self, dtype: type | None = None) -> Any:
        element, lanes = value_type(dtype or self.dtype)
        if lanes is None and stored_bits(element) < 8:
            return recast_iter(element, self)[0]
        parts = []
        for start, size, word in self._pieces(element, lanes or 1):
            instruction = BufferLoad(size, math.gcd(self.alignment, size, 4), self._cache, self._scalar)
            (value,) = instruction(*self._place(start))
            parts.append(Vector(value, None, word) if size > 4 else Vector.from_elements([word(value)]))
        bits = concatenate(parts)
        loaded = bits.bitcast(Uint8).to(Boolean) if element is Boolean else bits.bitcast(element)
        return loaded if lanes else loaded[0]

    def store(self, value: ValueLike) -> None:
        if stored_bits(self.dtype) < 8 and not isinstance(value, Vector):
            return self.__setitem__(0, value)
        value = value.to(self.dtype) if isinstance(value, Vector) else Vector.from_elements([value], self.dtype)
        value = value.to(Uint8) if self.dtype is Boolean else value
        for start, size, word in self._pieces(value.dtype, len(value)):
            words, first = value.bitcast(word), 8 * start // word.width
            data = words[first : first + size // 4] if size > 4 else words[first]
            BufferStore(size, math.gcd(self.alignment, size, 4), self._cache)(data._ir(), *self._place(start))


def cache_bits(cache_modifier: int) -> int:
    if static_count(cache_modifier, "cache_modifier", range(20)) & ~0b10011:
        raise ValueError(f"cache_modifier is a sum of 1 (sc0), 2 (nt) and 16 (sc1), got {cache_modifier}")
    return cache_modifier


def _refuse_beyond_32_bits(nbytes: Integer) -> None:
    """Offsets would wrap round, and give wrong answers in silence."""
    fits = (nbytes >= 0) & (nbytes <= _UNBOUNDED)
    message = "a buffer has 0 to 2^32 - 1 bytes, got {}; make one of each tile of a larger tensor"
    if not fits.is_static():
        fits.require(message, nbytes)
        with when(~fits):
            Trap()()
    elif not fits:
        raise ValueError(message.format(int(nbytes)))


def make_buffer_ptr(ptr: Pointer, num_records_bytes: Operand | int | None = None) -> Pointer:
    """``ptr`` with a range check: ``num_records_bytes`` from here on, by default 4 GiB. Both are uniform in a wave.

    Returns:
        A pointer of the same type, whose loads past the limit give 0 and whose stores there are dropped.

    Raises:
        TypeError: if the limit is not an integer.
        ValueError: if ``ptr`` is not a plain pointer to global memory, or a static limit is 4 GiB or more.
    """
    builder.current_kernel("a buffer pointer")
    if as_pointer(ptr, "make_buffer_ptr").address_space > AddressSpace.Global or isinstance(ptr, BufferPointer):
        raise ValueError(f"a buffer is made from a plain pointer to global memory, got {ptr}")
    limit = as_numeric(Int64(_UNBOUNDED) if num_records_bytes is None else num_records_bytes)
    if not isinstance(limit, Integer):
        raise TypeError(f"num_records_bytes is an integer, got {num_records_bytes!r}")
    if limit.is_static() or limit.dtype.width > 32:
        _refuse_beyond_32_bits(Int64(limit))
    return BufferPointer(
        ptr.dtype, AddressSpace.Global, ptr._ir(), ptr.alignment, _swizzle=ptr._swizzle, _limit=Int32(limit)._ir()
    )


def _span(tensor: Tensor) -> Any:
    """The bytes from a tensor's first element to the end of its last, counted in 64 bits."""
    if not isinstance(tensor.layout, Layout):
        raise TypeError(f"max_size=False needs a plain layout, got {tensor}; give num_records_bytes instead")
    last, filled = Int64(0), Boolean(True)
    for extent, stride in zip(flatten(tensor.layout.shape_tree), flatten(tensor.layout.stride_tree), strict=True):
        last, filled = last + (Int64(extent) - 1) * stride, filled & (Int64(extent) > 0)
    return filled.select((last + 1) * stored_bits(tensor.dtype) + 7 >> 3, 0)


def _limit_of(tensor: Tensor, max_size: bool, num_records_bytes: IntLike | None) -> Any:
    if num_records_bytes is not None or not max_size:
        return _span(tensor) if num_records_bytes is None else num_records_bytes
    if isinstance(tensor.layout, Layout):
        # A view of all 4 GiB from a bare address says that the extent is unknown. No offset into it wraps.
        is_bare = tensor._pointer._ir() in builder.current().state.get(inttoptr, ())
        span = _span(tensor)
        if not (is_bare and span.is_static() and span == _UNBOUNDED + 1):
            _refuse_beyond_32_bits(span)
    return None


def make_buffer_tensor(tensor: Tensor, max_size: bool = True, *, num_records_bytes: IntLike | None = None) -> Tensor:
    """The same tensor behind a range check, which slices keep: past the limit, loads give 0 and stores are dropped.

    Args:
        tensor: in global memory.
        max_size: whether the limit is 4 GiB, and not the end of the tensor's last element.
        num_records_bytes: the limit in bytes, in place of either.

    Returns:
        A tensor of the same layout, over a buffer pointer.

    Raises:
        ValueError: if the tensor spans 4 GiB or more. Where only the run shows that, the CPU back end raises
            ``KernelError``, and a GPU traps.

    Example:
        >>> @flyc.kernel
        ... def read_kernel(x):
        ...     checked = make_buffer_tensor(x, max_size=False)
        ...     fx.printf("{}", fx.local_tile(checked, 4, 1).load())
        >>> @flyc.jit
        ... def read(x):
        ...     read_kernel(x).launch()
        >>> read(torch.arange(6, dtype=torch.int32))
        [4, 5, 0, 0]
    """
    pointer = as_tensor(tensor, "make_buffer_tensor")._pointer
    return Tensor(make_buffer_ptr(pointer, _limit_of(tensor, max_size, num_records_bytes)), tensor.layout)


def create_buffer_resource(
    memref_val: Tensor,
    stride: int = 0,
    max_size: bool = True,
    *,
    num_records_bytes: IntLike | None = None,
    base_byte_offset: IntLike | None = None,
) -> Pointer:
    """The buffer pointer of a tensor.

    Args:
        memref_val: the tensor.
        stride: must be 0.
        max_size, num_records_bytes: give the limit, as for :func:`make_buffer_tensor`.
        base_byte_offset: how many bytes into the tensor the buffer starts.

    Returns:
        A pointer for :func:`buffer_load` and :func:`buffer_store`.

    Raises:
        ValueError: for another stride, and where :func:`make_buffer_tensor` does.
    """
    if stride != 0:
        raise ValueError(f"only raw buffers are supported, whose stride is 0; got {stride!r}")
    pointer = as_tensor(memref_val, "create_buffer_resource")._pointer
    limit = _limit_of(memref_val, max_size, num_records_bytes)
    if base_byte_offset is not None:
        pointer = recast_iter(pointer.dtype, recast_iter(Uint8, pointer) + base_byte_offset)
        if num_records_bytes is None and not max_size:
            limit = (limit > base_byte_offset).select(limit - base_byte_offset, 0)
    return make_buffer_ptr(pointer, limit)


def create_buffer_resource_from_addr(addr_i64: IntLike, *, num_records_bytes: IntLike | None = None) -> Pointer:
    """The buffer pointer to the bytes at ``addr_i64``.

    ``num_records_bytes`` and the errors are as for :func:`make_buffer_ptr`.
    """
    return make_buffer_ptr(inttoptr(Uint8, addr_i64), num_records_bytes)


def _located(
    rsrc: Pointer | Tensor,
    dtype: NumericMeta,
    unit: NumericMeta,
    offset: IntLike,
    mask: Boolean | bool | None,
    soffset: IntLike | None,
    cache: int,
) -> BufferPointer:
    """The pointer to ``dtype`` that is ``offset`` times ``unit`` into a buffer."""
    pointer: Any = rsrc._pointer if isinstance(rsrc, Tensor) else rsrc
    if not isinstance(pointer, BufferPointer):
        raise TypeError(f"this needs a buffer, as from make_buffer_ptr or create_buffer_resource; got {rsrc!r}")
    moved: Any = recast_iter(dtype, recast_iter(unit, pointer) + offset)
    moved = moved._with_soffset(0 if soffset is None else soffset, cache)
    if mask is None:
        return moved
    limit = Uint32(moved._limit)
    return dataclasses.replace(
        moved,
        _moved=Boolean(mask).select(moved._offset() + moved._soffset, Int32(_NOWHERE)),
        _limit=(limit < Uint32(_NOWHERE)).select(limit, Uint32(_NOWHERE))._ir(),
        _base_alignment=moved.alignment,
        _bits=0,
        _soffset=0,
    )


def buffer_load(
    rsrc: Pointer | Tensor,
    offset: IntLike,
    vec_width: int = 4,
    dtype: NumericMeta | VectorMeta | None = None,
    mask: Boolean | bool | None = None,
    cache_modifier: int = 0,
    soffset_bytes: IntLike | None = None,
    is_scalar: bool = False,
) -> Annotated[Any, Operand]:
    """Read consecutive values from a buffer. Past its limit they are zeros.

    Args:
        rsrc: a buffer pointer or a buffer tensor.
        offset: in elements of ``dtype``.
        vec_width: how many values.
        dtype: their type, by default ``Float32``.
        mask: if it is false, the values are zeros.
        cache_modifier: a sum of 1 (``sc0``), 2 (``nt``) and 16 (``sc1``). NVIDIA ignores it.
        soffset_bytes: a further offset, the same in the whole wave, which must stay within the limit.
        is_scalar: loads 1 or 4 ``Int32`` once for the wave, through the scalar cache, which does not see what this
            kernel writes.

    Returns:
        A vector, or for a width of 1 a scalar.

    Raises:
        TypeError: if ``rsrc`` is not a buffer.
        ValueError: if ``is_scalar`` comes with another width, a mask or ``soffset_bytes``.
    """
    if is_scalar and (vec_width not in (1, 4) or mask is not None or soffset_bytes is not None):
        raise ValueError(f"is_scalar needs a width of 1 or 4, and no mask or soffset_bytes; got width {vec_width!r}")
    unit = value_type(dtype or Float32)[0]
    dtype = Int32 if is_scalar else unit
    pointer = _located(rsrc, dtype, unit, offset, mask, soffset_bytes, cache_modifier)
    pointer = dataclasses.replace(pointer.aligned(4), _scalar=True) if is_scalar else pointer  # type: ignore[call-arg,assignment]
    return pointer.load(dtype if vec_width == 1 else VectorAlias(dtype, vec_width))


def buffer_store(
    data: ValueLike,
    rsrc: Pointer | Tensor,
    offset: IntLike,
    mask: Boolean | bool | None = None,
    cache_modifier: int = 0,
    *,
    soffset_bytes: IntLike | None = None,
    offset_is_bytes: bool = False,
) -> None:
    """Write consecutive values to a buffer. Those past its limit are dropped.

    Args:
        data: a scalar or a vector.
        rsrc, cache_modifier, soffset_bytes: as for :func:`buffer_load`.
        offset: in elements of ``data``, or with ``offset_is_bytes`` in bytes.
        mask: if it is false, nothing is written.

    Raises:
        TypeError: if ``rsrc`` is not a buffer.
    """
    dtype = as_numeric(data).dtype
    _located(rsrc, dtype, Uint8 if offset_is_bytes else dtype, offset, mask, soffset_bytes, cache_modifier).store(data)
