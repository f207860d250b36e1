"""The copy atoms that go through a buffer descriptor."""

from __future__ import annotations

import math
from typing import Any

from ...ir import builder
from ...isa.atomic import Atomic
from ...isa.buffer import BufferLoadToLds
from ..atomic import modify
from ..atoms.copy_atom import CopyOp, _preset, check_bits_fit, check_no_conversion
from ..control import when
from ..descriptors import _descriptor
from ..enum import AddressSpace, AtomicOp, SyncScope
from ..memory.pointer import Pointer, recast_iter, stored_bits
from ..memory.tensor import Tensor
from ..numeric import SIGNED, BFloat16, Float16, Int32, Int64, NumericMeta, Uint8, Uint32, scalar_type
from ..nvvm.operands import address_in
from ..vector import VectorAlias
from .buffer import BufferPointer, cache_bits

__all__ = [
    "BufferAtomic", "BufferAtomicAdd", "BufferAtomicMax", "BufferAtomicMin", "BufferAtomicPkAdd", "BufferCopy",
    "BufferCopy8b", "BufferCopy16b", "BufferCopy32b", "BufferCopy64b", "BufferCopy128b", "BufferCopyLDS",
    "BufferCopyLDS32b", "BufferCopyLDS64b", "BufferCopyLDS128b", "CopyOpCDNA3BufferCopyType",
]  # fmt: skip


def _in_buffer(op: CopyOp, tensor: Tensor, state: dict[str, Any], cache: int = 0) -> Any:
    pointer = tensor._pointer_at()
    if not isinstance(pointer, BufferPointer):
        raise TypeError(f"{op} needs a tensor from make_buffer_tensor here, got {tensor}")
    soffset, bits = Int32(state.get("soffset", 0)), stored_bits(tensor.dtype)
    return pointer._with_soffset(soffset * (bits // 8) if bits % 8 == 0 else Int64(soffset) * bits >> 3, cache)


class BufferCopy(CopyOp):
    """A copy instruction from or to a buffer tensor. The values need only the alignment of an element.

    The state ``soffset`` is a further offset into the buffer, in elements. It is the same in the whole wave, and within
    the limit.

    Args:
        bit_size: 8, 16, 32, 64, 96 or 128, for each thread.
        cache_modifier: as for :func:`buffer_load`. 2 is non-temporal.

    Raises:
        ValueError: for another size or modifier.
    """

    fields = ("soffset",)

    def __init__(self, bit_size: int, cache_modifier: int = 0) -> None:
        if bit_size not in (8, 16, 32, 64, 96, 128):
            raise ValueError(f"a buffer copy moves 8, 16, 32, 64, 96 or 128 bits, got {bit_size!r}")
        self.bit_size, self.cache_modifier = bit_size, cache_bits(cache_modifier)

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        check_bits_fit(self, src, dst)
        loads, stores = (isinstance(tensor._pointer, BufferPointer) for tensor in (src, dst))
        if loads == stores:
            raise TypeError(f"{self} needs exactly one operand from make_buffer_tensor, got {src} and {dst}")
        far = _in_buffer(self, src if loads else dst, state, self.cache_modifier)
        near = (dst if loads else src)._pointer_at().aligned((self.bit_size & -self.bit_size) // 8)
        source, target = (far, near) if loads else (near, far)
        word = SIGNED[min(self.bit_size, 32)]
        recast_iter(word, target).store(source.load(VectorAlias(word, self.bit_size // word.width)))


class BufferCopyLDS(CopyOp):
    """An asynchronous load of 32 bits, or on gfx950 of 128, from a buffer tensor straight into shared memory.

    The source is the lane's own. The destination is the first lane's, and lane ``l`` writes ``l * bit_size / 8`` bytes
    after it. The data is there after :func:`s_waitcnt` or :func:`~flydsl.expr.barrier`. The state is ``soffset``, as in
    :class:`BufferCopy`, and ``imm_offset``, which moves both sides by bytes.

    Raises:
        ValueError: if ``bit_size`` is neither 32 nor 128.
    """

    fields: tuple[str, ...] = ("soffset", "imm_offset")
    _sizes: tuple[int, ...] = (32, 128)
    _unchecked = False

    def __init__(self, bit_size: int) -> None:
        if bit_size not in self._sizes:
            raise ValueError(f"{type(self).__name__} moves {' or '.join(map(str, self._sizes))} bits, got {bit_size!r}")
        self.bit_size = bit_size

    def _source(self, src: Tensor, state: dict[str, Any]) -> Any:
        return _in_buffer(self, src, state)

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        check_no_conversion(self, src, dst)
        source: Any = self._source(src, state)
        moved: Any = state.get("imm_offset", 0)
        source, target = (recast_iter(Uint8, each) + moved for each in (source, dst._pointer_at()))
        instruction = BufferLoadToLds(self.bit_size // 8, math.gcd(source.alignment, 4), 0, self._unchecked)
        instruction(address_in(AddressSpace.Shared, target, self), *source._place())


class BufferAtomic(CopyOp):
    """``dst = atomic_op(dst, src)`` on one ``val_type`` of a buffer tensor, unless it is past the limit.

    It is relaxed, and atomic within the device. The state ``soffset`` is as in :class:`BufferCopy`.

    Raises:
        ValueError: if ``atomic_op`` is not an :class:`~flydsl.expr.AtomicOp`.
    """

    fields, _count = ("soffset",), 1

    def __init__(self, atomic_op: AtomicOp, val_type: NumericMeta) -> None:
        self.atomic_op, self.val_type = AtomicOp(atomic_op), scalar_type(val_type)

    bit_size = property(lambda self: self._count * self.val_type.width, doc="The bits that each thread moves.")

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        if (dst.dtype.width, dst.dtype.is_float) != (self.val_type.width, self.val_type.is_float):
            raise TypeError(f"{self} cannot update {dst}")
        base, limit, *offsets = _in_buffer(self, dst, state)._place()
        offset = sum(Int64(Uint32(each)) for each in offsets)
        with when(offset + self.bit_size // 8 <= Int64(Uint32(limit))):
            self._update(recast_iter(self.val_type, Pointer(Uint8, AddressSpace.Global, base, 1) + offset), src)

    def _update(self, target: Pointer, src: Tensor) -> None:
        for i in range(self._count):
            modify(self.atomic_op, target + i, src._pointer_at()[i], "relaxed", SyncScope.Agent, returns=False)


class BufferAtomicPkAdd(BufferAtomic):
    """:class:`BufferAtomic` that adds to an aligned pair of ``val_type``.

    Raises:
        TypeError: if that is neither ``Float16`` nor ``BFloat16``.
    """

    _count = 2

    def __init__(self, val_type: NumericMeta) -> None:
        if val_type not in (Float16, BFloat16):
            raise TypeError(f"a packed atomic adds Float16 or BFloat16, got {val_type!r}")
        super().__init__(AtomicOp.Add, val_type)

    def _update(self, target: Pointer, src: Tensor) -> None:
        if not builder.current().trace.target.is_amd:
            return super()._update(target, src)
        pair = src._pointer_at().load(VectorAlias(src.dtype, 2)).to(self.val_type)._ir()
        Atomic("relaxed", SyncScope.Agent, "fadd", pair.type, False)(target._address(4), pair)


CopyOpCDNA3BufferCopyType = _descriptor("CopyOpCDNA3BufferCopyType", BufferCopy, BufferCopy)
BufferAtomicAdd, BufferAtomicMax, BufferAtomicMin = (
    _preset(BufferAtomic, op, f"BufferAtomic{op.name}") for op in list(AtomicOp)[:3]
)
BufferCopy8b, BufferCopy16b, BufferCopy32b, BufferCopy64b, BufferCopy128b = (
    _preset(BufferCopy, bits, f"BufferCopy{bits}b") for bits in (8, 16, 32, 64, 128)
)
BufferCopyLDS32b, BufferCopyLDS64b, BufferCopyLDS128b = (
    _preset(BufferCopyLDS, bits, f"BufferCopyLDS{bits}b") for bits in (32, 64, 128)
)
