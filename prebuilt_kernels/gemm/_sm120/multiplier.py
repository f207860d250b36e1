"""From a stage to the block-scaled ``mma.sync``, which takes codes and their scales as they are.

``ldmatrix`` reads fp8, and fp4 that meets fp4. Other codes are given a byte each, in registers.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import flydsl.expr as fx
from flydsl.expr import nvvm

from ...mx._decode import BOTH
from ...mx._formats import BLOCK, Format
from .._gfx950.layout import SCALE_ROWS, STEP_K
from .._mma.copying import swizzled_address
from .._mma.mainloop import Turn
from .._mma.operands import StagedOperand
from .._mma.tiling import Tiling

_ROWS, _ROW_BYTES = 16, 32  # of a fragment: one MMA's first operand, or the second of two
_BLOCKS = STEP_K // BLOCK


class ScaledMultiplier:
    """The :class:`~.._mma.mainloop.Multiplier` for two MX operands."""

    def __init__(self, tiling: Tiling, sA: list[StagedOperand], sB: StagedOperand) -> None:
        self._tiling, (self._sA,), self._sB = tiling, sA, sB
        self._atom = fx.make_mma_atom(nvvm.MmaSyncScaled(_format(sB).element, _format(self._sA).element))
        self._blocks = int(self._atom.shape_mnk[2]) // BLOCK  # along an MMA's K
        in_bytes = fx.make_mma_atom(nvvm.MmaSyncScaled(fx.Float8E4M3FN))  # every format's fragments are laid out so
        tiled = fx.make_tiled_mma(in_bytes, fx.make_layout((1, 1, 1)), (_ROWS, _ROWS, _ROW_BYTES))
        self.mma = tiled.get_slice(fx.lane_id())

    def turns(self, acc: fx.Tensor, k_tile: fx.IntLike, stage: fx.IntLike) -> Iterator[Turn]:
        """For each step of 128 values a warp holds its weights, and goes through the tokens."""
        tiling, sA, sB, depth = self._tiling, self._sA, self._sB, _BLOCKS // self._blocks
        (quad, in_quad), first_row = divmod(fx.lane_id(), 4), fx.warp_idx() * tiling.warp_n
        groups = [first_row // SCALE_ROWS + i for i in range(tiling.warp_n // SCALE_ROWS)]
        for step in range(tiling.steps):
            scales = functools.partial(self._scales, stage, k_tile, step)
            b_scales = [word for group in groups for word in scales(sB, group, quad + 8 * (in_quad & 1))]
            rows = [first_row + _ROWS * n for n in range(len(b_scales))]
            tCrB = [[self._fragment(sB, stage, row, depth * step + k) for row in rows] for k in range(depth)]
            for group in range(tiling.m // SCALE_ROWS):
                a_scales = [scales(sA, group, quad + 8 * half) for half in range(2)]
                for k in range(depth):
                    tCrA = [self._fragment(sA, stage, SCALE_ROWS * group + row, depth * step + k) for row in (0, _ROWS)]
                    yield functools.partial(self._issue, acc, group, k, tCrB[k], b_scales, tCrA, a_scales)

    def _issue(
        self, acc: fx.Tensor, group: int, k: int, tCrB: list[fx.Tensor], b_scales: list[fx.Int32],
        tCrA: list[fx.Tensor], a_scales: list[fx.Vector],
    ) -> None:  # fmt: skip
        """The ``k``-th MMAs of a step, for a group of 32 tokens."""
        byte = self._blocks * k
        for i, half, n in itertools.product(range(2), range(2), range(len(tCrB))):
            state = {"scale_a": b_scales[n], "scale_b": a_scales[half][i], "byte_a": byte, "byte_b": byte}
            tCrC = acc[None, n, 4 * group + 2 * i + half]
            fx.mma_atom_call(self._atom.set_value(state), tCrC, tCrB[n], tCrA[i][None, half, 0], tCrC)

    def _fragment(self, operand: StagedOperand, stage: fx.IntLike, row: fx.IntLike, k: int) -> fx.Tensor:
        """The 16 rows from ``row`` on, for the stage's ``k``-th MMA: (V, rows, 1). B is the MMA's first operand."""
        mma, form, is_first = self.mma, _format(operand), operand is self._sB
        coords = (mma.partition_A if is_first else mma.partition_B)(fx.make_identity_tensor((_ROWS, _ROW_BYTES)))
        fragment, rows = fx.make_rmem_tensor(coords.shape, fx.Uint8), _from_row(operand.data, stage, row, _ROWS)
        if self._blocks * form.bits == 8:
            atom = fx.make_copy_atom(nvvm.LdMatrix(4), fx.Uint8)
            copy = (fx.make_tiled_copy_A if is_first else fx.make_tiled_copy_B)(atom, mma).get_slice(mma.thr_idx)
            fx.copy(atom, copy.partition_S(fx.local_tile(rows, (_ROWS, _ROW_BYTES), (0, k))), copy.retile(fragment))
            return fragment
        (my_row, my_value), words = coords[0].unpack(), []
        for first in range(0, int(fx.size(coords)), 4):
            down, across = coords.layout(first).unpack()
            block = fx.local_tile(_from_row(rows, 0, down, 8)[my_row, None], form.block_bytes, k)
            words.append(_spread(_four_codes(block, my_value + across, form.bits), form.bits))
        fragment.store(fx.Vector.from_elements(words).bitcast(fx.Uint8))
        return fragment

    def _scales(
        self, stage: fx.IntLike, k_tile: fx.IntLike, step: int, operand: StagedOperand, group: fx.IntLike, row: fx.Int32
    ) -> fx.Vector:
        """Two words: a step's four scales of a ``row`` under 16 in a group, and those of ``row + 16``.

        In the shuffled layout, each scale of the one is next to that of the other.
        """
        scales = _from_row(operand.scales, operand.scales_offset(stage, k_tile), SCALE_ROWS * group, SCALE_ROWS)
        a, b, c, d = (
            _load(swizzled_address(scales[(row, 0, 0), None], _BLOCKS * step + i), fx.Uint16) for i in range(_BLOCKS)
        )
        return fx.Vector.from_elements([nvvm.byte_permute(a | b << 16, c | d << 16, each) for each in (0x6420, 0x7531)])


def _format(operand: StagedOperand) -> Format:
    assert operand.form, "a 16-bit operand takes the other multiplier"
    return operand.form


def _from_row(first: fx.Tensor, stage: fx.IntLike, row: fx.IntLike, multiple: int) -> fx.Tensor:
    """A stage from ``row`` on. Each ``multiple`` rows are swizzled alike, so the offset takes no swizzling."""
    offset = row // multiple * int(first.layout.outer(multiple, 0))
    return (fx.get_iter(first) + stage + offset).view(first.layout)


def _load(pointer: fx.Pointer, dtype: fx.DType) -> fx.Int32:
    return fx.Int32(fx.recast_iter(dtype, pointer.aligned(dtype.width // 8)).load())


def _four_codes(block: fx.Tensor, first: fx.Int32, bits: int) -> fx.Int32:
    """In the low bits of a word. Those of fp6 may straddle two."""
    start, byte = fx.get_iter(block), first * bits >> 3
    if bits == 4:
        return _load(start + block.layout(byte).unpack(), fx.Uint16)
    low, high = (_load(start + block.layout((byte & -4) + offset).unpack(), fx.Int32) for offset in (0, 4))
    return nvvm.byte_permute(low, high, 0x3210 + (byte & 3) * 0x1111)


def _spread(codes: fx.Int32, bits: int) -> fx.Int32:
    """A byte for each of four codes. The instruction wants fp4 in the middle of its byte."""
    two, one = (1 << 2 * bits) - 1, ((1 << bits) - 1) * BOTH
    pairs = codes & two | codes << 16 - 2 * bits & two << 16
    return (pairs & one | pairs << 8 - bits & one << 8) << (2 if bits == 4 else 0)
