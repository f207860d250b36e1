"""The copy atoms that go through a buffer descriptor."""

from __future__ import annotations

import math
from typing import Any

from ...isa.buffer import BufferLoadToLds
from ..copy_atom import CopyOp, _preset, check_same_width
from ..enum import AddressSpace
from ..numeric import SIGNED, Int32, Uint8
from ..nvvm.operands import address_in
from ..pointer import recast_iter, stored_bits
from ..tensor import Tensor
from ..vector import VectorAlias
from .buffer import BufferPointer, cache_bits

__all__ = [
    "BufferCopy", "BufferCopy8b", "BufferCopy16b", "BufferCopy32b", "BufferCopy64b", "BufferCopy128b", "BufferCopyLDS",
    "BufferCopyLDS32b", "BufferCopyLDS64b", "BufferCopyLDS128b",
]  # fmt: skip


def _in_buffer(op: CopyOp, tensor: Tensor, state: dict[str, Any], cache: int = 0) -> Any:
    pointer = tensor._pointer_at()
    if not isinstance(pointer, BufferPointer):
        raise TypeError(f"{op} needs a tensor from make_buffer_tensor here, got {tensor}")
    return pointer._with_soffset(Int32(state.get("soffset", 0)) * stored_bits(tensor.dtype) // 8, cache)


class BufferCopy(CopyOp):
    """One thread moves 8 to 128 bits from or to a buffer tensor. They need only the alignment of an element.

    ``cache_modifier`` 2 is non-temporal. The state ``soffset`` is a further offset into the buffer, in elements: the
    same in the whole wave, and within the limit.
    """

    fields = ("soffset",)

    def __init__(self, bit_size: int, cache_modifier: int = 0) -> None:
        if bit_size not in (8, 16, 32, 64, 96, 128):
            raise ValueError(f"a buffer copy moves 8, 16, 32, 64, 96 or 128 bits, got {bit_size!r}")
        self.bit_size, self.cache_modifier = bit_size, cache_bits(cache_modifier)

    def move(self, src: Tensor, dst: Tensor, **state: Any) -> None:
        check_same_width(self, src, dst)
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
    """

    fields = ("soffset", "imm_offset")

    def __init__(self, bit_size: int) -> None:
        if bit_size not in (32, 128):
            raise ValueError(f"a load into LDS moves 32 or 128 bits, got {bit_size!r}")
        self.bit_size = bit_size

    def move(self, src: Tensor, dst: Tensor, **state: Any) -> None:
        check_same_width(self, src, dst)
        source: Any = _in_buffer(self, src, state)
        source, target = (recast_iter(Uint8, each) + state.get("imm_offset", 0) for each in (source, dst._pointer_at()))
        instruction = BufferLoadToLds(self.bit_size // 8, math.gcd(source.alignment, 4), 0)
        instruction(address_in(AddressSpace.Shared, target, self), *source._place())


BufferCopy8b, BufferCopy16b, BufferCopy32b, BufferCopy64b, BufferCopy128b = (
    _preset(BufferCopy, bits, f"BufferCopy{bits}b", str(bits)) for bits in (8, 16, 32, 64, 128)
)
BufferCopyLDS32b, BufferCopyLDS64b, BufferCopyLDS128b = (
    _preset(BufferCopyLDS, bits, f"BufferCopyLDS{bits}b", str(bits)) for bits in (32, 64, 128)
)
