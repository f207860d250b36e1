"""Accesses through raw pointers, as in MLIR's ``rocdl``. A descriptor is a ``!llvm.ptr<8>``; offsets are bytes."""

from __future__ import annotations

import math
from typing import Annotated, Any

from ...isa.buffer import BufferAtomicAdd, BufferLoadToLds, Trap
from ...isa.wave import ReadTransposed
from ..control import when
from ..memory.pointer import Pointer
from ..numeric import Int32, Int64, NumericMeta, Operand, Uint8, Uint32
from ..nvvm.operands import static_count
from ..raw.llvm import BUFFER, GLOBAL, SHARED, LLVMPointer, LLVMPointerType, pointer_of
from ..raw.operation import Operation, builder, operation
from ..raw.value import Number, NumberType, immediate, plain, reinterpret, with_sign
from ..vector import Vector, VectorAlias, VectorMeta, value_type
from .buffer import BufferPointer, _located, create_buffer_resource_from_addr, make_buffer_ptr

__all__ = [
    "MakeBufferRsrcOp", "RawPtrBufferLoadOp", "RawPtrBufferStoreOp", "buffer_load_to_lds", "ds_read_tr8_b64",
    "ds_read_tr16_b64", "get_buffer_rsrc", "make_buffer_rsrc", "raw_buffer_atomic_fadd", "raw_ptr_buffer_atomic_fadd",
    "raw_ptr_buffer_load", "raw_ptr_buffer_load_lds", "raw_ptr_buffer_store",
]  # fmt: skip

_DATA_FORMAT, _ADD_TID = 0xF << 15, 1 << 23  # in a descriptor's flags


def require_raw(stride: Number, flags: Number) -> None:
    """A descriptor is held as its base and its limit, so it must be one of plain bytes."""
    stride, flags = Int32(stride), Int32(flags)
    is_raw = (stride == 0) & (flags & _ADD_TID == 0) & (flags & _DATA_FORMAT != 0)
    message = "only raw buffers are supported, with stride 0 and flags such as 0x27000; got {} and {:#x}"
    if not is_raw.is_static():
        is_raw.require(message, stride, flags)
        with when(~is_raw):
            Trap()()
    elif not is_raw:
        raise ValueError(message.format(int(stride), int(flags)))


def buffer_of_words(descriptor: Operand) -> Pointer:
    """The buffer that 128 bits describe: 48 of the base, 16 of the stride, 32 of the limit, and the flags."""
    words = reinterpret(plain(descriptor), VectorAlias(Uint32, 4))
    require_raw(words[1] >> 16, words[3])
    return create_buffer_resource_from_addr(words[:2].bitcast(Int64)[0], num_records_bytes=words[2])


@builder
def make_buffer_rsrc(
    res: LLVMPointerType, base: LLVMPointer, stride: Number, num_records: Number, flags: Number
) -> LLVMPointer:
    """The descriptor of ``num_records`` bytes from ``base``. It must be raw: ``stride`` 0, ``flags`` as 0x27000."""
    require_raw(immediate(stride, "a buffer's stride"), immediate(flags, "a buffer's flags"))
    limit = plain(num_records)
    return LLVMPointer.to(make_buffer_ptr(pointer_of(base, GLOBAL), with_sign(limit, limit.dtype.width > 32)), res)


@builder
def get_buffer_rsrc(ptr: Pointer) -> LLVMPointer:
    """The descriptor of a pointer from :func:`make_buffer_ptr`. How far the pointer has moved is no part of it."""
    buffer: Any = pointer_of(ptr, BUFFER)
    return LLVMPointer.to(BufferPointer(Uint8, buffer.address_space, buffer._base, 1, _limit=buffer._limit))


def _at(rsrc: LLVMPointer | Pointer, dtype: NumericMeta, offset: Number, soffset: Number, aux: object) -> BufferPointer:
    cache = 0 if aux is None else immediate(aux, "aux")
    return _located(pointer_of(rsrc, BUFFER), dtype, Uint8, plain(offset, Int32), None, plain(soffset, Int32), cache)


@builder
def raw_ptr_buffer_load(
    res: NumberType,
    rsrc: LLVMPointer,
    offset: Number,
    soffset: Number,
    aux: object = None,
    *,
    alias_scopes: object = None,
    noalias_scopes: object = None,
) -> Operand:
    """A ``res`` from the lane's ``offset`` plus the wave's ``soffset``. ``aux`` is the cache modifier."""
    return _at(rsrc, value_type(res)[0], offset, soffset, aux).load(res)


@builder
def raw_ptr_buffer_store(
    vdata: Number,
    rsrc: LLVMPointer,
    offset: Number,
    soffset: Number,
    aux: object = None,
    *,
    alias_scopes: object = None,
    noalias_scopes: object = None,
) -> None:
    """The reverse of :func:`raw_ptr_buffer_load`."""
    data = plain(vdata)
    _at(rsrc, data.dtype, offset, soffset, aux).store(data)


@builder
def raw_ptr_buffer_atomic_fadd(
    vdata: Number, rsrc: LLVMPointer, offset: Number, soffset: Number, aux: object = None
) -> Operand:
    """Add an ``f32``, or a pair of ``f16`` or on gfx950 of ``bf16``, and return what the place held.

    Raises:
        TypeError: for any other type.
    """
    data = plain(vdata)
    if data._ir().type not in ("f32", "vector<2xf16>", "vector<2xbf16>"):
        raise TypeError(f"a buffer atomic adds an f32, or a pair of f16 or bf16; got {data!r}")
    place = _at(rsrc, data.dtype, offset, soffset, aux)
    return data._holding(BufferAtomicAdd(4, 4, place._cache, data._ir().type)(data._ir(), *place._place())[0])


def raw_buffer_atomic_fadd(*operands: Annotated[Any, Number | NumberType], aux: object = None) -> Operand:
    """:func:`raw_ptr_buffer_atomic_fadd` with the descriptor as four ``i32``. The result's type may come first."""
    vdata, words, *rest = operands[isinstance(operands[0], NumericMeta | VectorMeta) :]
    return raw_ptr_buffer_atomic_fadd(vdata, buffer_of_words(words), *rest, *([] if aux is None else [aux]))


def raw_ptr_buffer_load_lds(
    rsrc: LLVMPointer | Pointer,
    lds_ptr: LLVMPointer | Pointer,
    size: Number,
    voffset: Number,
    soffset: Number,
    offset: Number,
    aux: object = None,
    *,
    alias_scopes: object = None,
    noalias_scopes: object = None,
) -> Operation:
    """Load ``size`` bytes a lane straight into LDS, as :class:`BufferCopyLDS` does. It returns the operation.

    ``size`` is 1, 2 or 4, or on gfx950 12 or 16. The constant ``offset``, up to 4095, moves both sides.

    Raises:
        ValueError: for another ``size`` or ``offset``.
    """
    nbytes, moved = immediate(size, "size"), static_count(immediate(offset, "offset"), "offset", range(4096))
    if nbytes not in (1, 2, 4, 12, 16):
        raise ValueError(f"a load into LDS moves 1, 2, 4, 12 or 16 bytes a lane, got {nbytes}")
    source = _at(rsrc, Uint8, voffset, soffset, aux)
    instruction = BufferLoadToLds(nbytes, math.gcd(source.alignment, moved, nbytes, 4), source._cache, False, moved)
    instruction(pointer_of(lds_ptr, SHARED)._address(0), *source._place())
    return Operation()


def buffer_load_to_lds(
    rsrc: LLVMPointer, lds_ptr: LLVMPointer, voffset: Number, size_bytes: int = 4, soffset: Number = 0, offset: int = 0
) -> Operation:
    """:func:`raw_ptr_buffer_load_lds`, with defaults."""
    return raw_ptr_buffer_load_lds(rsrc, lds_ptr, size_bytes, voffset, soffset, offset)


def read_transposed(value_bits: int, res: NumberType, ptr: LLVMPointer | Pointer) -> Operand:
    (words,) = ReadTransposed(value_bits, 2)(pointer_of(ptr, SHARED)._address(0))
    return reinterpret(Vector(words, None, Int32), res)


_ReadTransposedOp = operation(read_transposed)


def ds_read_tr16_b64(res: NumberType, ptr: LLVMPointer) -> Operation:
    """``cdna4.LDSReadTrans(16, 64)`` at a pointer into LDS. It returns the operation: take its ``.result``."""
    return _ReadTransposedOp(16, res, ptr)  # type: ignore[call-arg,arg-type]


def ds_read_tr8_b64(res: NumberType, ptr: LLVMPointer) -> Operation:
    """As :func:`ds_read_tr16_b64`, on values of 8 bits."""
    return _ReadTransposedOp(8, res, ptr)  # type: ignore[call-arg,arg-type]


MakeBufferRsrcOp = operation(make_buffer_rsrc, "MakeBufferRsrcOp")
RawPtrBufferLoadOp = operation(raw_ptr_buffer_load, "RawPtrBufferLoadOp")
RawPtrBufferStoreOp = operation(raw_ptr_buffer_store, "RawPtrBufferStoreOp")
