"""From a stage to the 16-bit MMAs, whose operands each lane decodes in registers."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ...mx._formats import BLOCK
from .decode import VALUES, Block
from .mainloop import Turn
from .operands import StagedOperand
from .tiling import Tiling


class Bf16Multiplier:
    """The :class:`~.mainloop.Multiplier` on ``mma.sync`` or MFMA, for operands in any format."""

    def __init__(self, tiling: Tiling, sA: list[StagedOperand], sB: StagedOperand) -> None:
        self._tiling, self._sA, self._sB = tiling, sA, sB
        self._target = target = flyc.get_backend().target
        depth = 32 if target.has("wide_mfma") else 16
        op = fx.rocdl.MFMA(16, 16, depth, fx.BFloat16) if target.has("mfma") else nvvm.MmaSync(fx.BFloat16)
        self.mma = fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_layout((1, 1, 1))).get_slice(fx.lane_id())

    def turns(self, acc: fx.Tensor, k_tile: fx.IntLike, stage: fx.IntLike) -> Iterator[Turn]:
        """A is read a subtile at a time, for want of registers."""
        tiling, subtiles = self._tiling, range(self._tiling.m // self._tiling.subtile_m)
        rows = int(fx.size(acc.shape[2])) // len(subtiles)  # a lane's, in a subtile
        by_subtile = fx.logical_divide(acc, (None, None, rows))
        for step in range(tiling.steps):
            b = self._sB.blocks(stage, k_tile, step)
            terms = [sA.blocks(stage, k_tile, step) for sA in self._sA]
            for i in range(BLOCK // VALUES):
                tCrB = self._fragment(b, i, is_first=True)
                for a, m in itertools.product(terms, subtiles):
                    tCrC = by_subtile[None, None, (None, m)]
                    tCrA = self._fragment(a[m * rows :][:rows], i, is_first=False)
                    yield functools.partial(fx.gemm, self.mma, tCrC, tCrB, tCrA, tCrC)

    def _fragment(self, blocks: list[Block], i: int, is_first: bool) -> fx.Tensor:
        """The next values of each of a lane's rows, as the MMA's first or second operand: (V, rows, K)."""
        rows, run = len(blocks), VALUES if self._target.has("wide_mfma") else VALUES // 2
        values = fx.make_rmem_tensor((VALUES, rows), fx.BFloat16)
        for row, block in enumerate(blocks):
            values[None, row] = block(i)
        layout = fx.make_layout((run, rows, VALUES // run), (1, VALUES, run))
        if is_first and not self._target.is_amd:  # a call takes two rows, whose pairs alternate
            layout = fx.make_layout(((2, 2, 2), rows // 2, 2), ((1, VALUES, 2), 2 * VALUES, run))
        return fx.get_iter(values).view(layout)
