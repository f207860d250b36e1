"""The loop over K: a pipeline of ``cp.async`` stages on NVIDIA, and on AMD one stage in LDS and one in registers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .operands import StagedOperand
from .tiling import Tiling

Turn = Callable[[], None]  # issues a few MMAs, whose operands have been read


class Multiplier(Protocol):
    """How a warp multiplies a stage. ``sA`` has an operand for each term of A."""

    mma: fx.ThrMma  # partitions the accumulator, which is (V, row of B, token)

    def __init__(self, tiling: Tiling, sA: list[StagedOperand], sB: StagedOperand) -> None: ...

    def turns(self, acc: fx.Tensor, k_tile: fx.IntLike, stage: fx.IntLike) -> Iterator[Turn]:
        """Together they add the product of tile ``k_tile``, which lies at the offset ``stage``."""


class Mainloop:
    """Copies the tiles of ``operands`` to the stages, and has each multiplied."""

    def __init__(self, tiling: Tiling, operands: list[StagedOperand], stage_bytes: int, multiplier: Multiplier) -> None:
        self._tiling, self._operands, self._stage_bytes, self._multiplier = tiling, operands, stage_bytes, multiplier

    def run(self, acc: fx.Tensor, first: fx.IntLike, end: fx.IntLike) -> None:
        """Add the product over these tiles along K. Afterwards shared memory is free."""
        has_cp_async = flyc.get_backend().target.has("cp_async")
        (self._asynchronously if has_cp_async else self._through_registers)(acc, first, end)
        fx.barrier()

    @flyc.jit
    def _asynchronously(self, acc: fx.Tensor, first: fx.IntLike, end: fx.IntLike) -> None:
        """While one stage is multiplied, all the others are on their way."""
        ahead = self._tiling.stages - 1
        for stage in fx.range_constexpr(ahead):
            self._start(first + stage, stage * self._stage_bytes)
            nvvm.cp_async_commit()
        full, free = fx.Int32(0), fx.Int32(ahead * self._stage_bytes)
        for k_tile in range(first, end):
            nvvm.cp_async_wait(ahead - 1)
            fx.barrier()  # this stage has landed, and no warp still reads the one before
            for turn, multiply in enumerate(_one_ahead(self._multiplier.turns(acc, k_tile, full))):
                multiply()
                if self._tiling.is_short_of_registers and turn % 2:
                    nvvm.schedule_fence()  # or ptxas reads too far ahead, and spills
                if turn == 0:  # the tensor cores have work meanwhile
                    self._start(fx.min(k_tile + ahead, end), free)
                    nvvm.cp_async_commit()
            full, free = fx.where(full == ahead * self._stage_bytes, 0, full + self._stage_bytes), full
        nvvm.cp_async_wait(0)

    @flyc.jit
    def _through_registers(self, acc: fx.Tensor, first: fx.IntLike, end: fx.IntLike) -> None:
        """While the stage in LDS is multiplied, the next is on its way to registers."""
        self._start(first, 0)
        for k_tile in range(first, end):
            fx.barrier()  # no wave still reads the stage
            for operand in self._operands:
                for copy in operand.copies:
                    copy.land()
            fx.barrier()
            self._start(fx.min(k_tile + 1, end), 0)
            fx.rocdl.sched_barrier(0)  # or the loads sink to where they are needed
            for multiply in self._multiplier.turns(acc, k_tile, 0):
                multiply()

    def _start(self, k_tile: fx.IntLike, stage: fx.IntLike) -> None:
        for operand in self._operands:
            for copy, tile in operand.tiles(k_tile):
                copy.start(tile, stage)


def _one_ahead(turns: Iterator[Turn]) -> Iterator[Turn]:
    """The same, each only once the next has been traced."""
    current = next(turns)
    for following in turns:
        yield current
        current = following
    yield current
