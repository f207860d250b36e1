"""From the rows' factors to the tiles' fold flags. This also widens what the tiles that do not fold still lack."""

from __future__ import annotations

import functools
from typing import NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx

from ...._pdl import launch_pdl, wait_for_inputs
from ..._groups import RowTile, TileTable
from ..._widen import Narrow, clamp_piece, widen_pieces
from .error_model import Summary

LANES = 32
_WARPS, _UNROLL = 8, 4
_BLOCKS, _MIN_SLICES = 384, 8  # about so many blocks in all, but at least so many to widen a tile
_THREADS = _WARPS * LANES


class Flags(NamedTuple):
    """What the GEMM's scheduler reads. A tile of the output folds if its flags on both sides say so."""

    tokens: fx.Tensor  # [batch, tiles]
    rows: fx.Tensor  # [matrices of B, tiles]
    counters: fx.Tensor  # two, which the pass over A sets to zero

    @property
    def any_unfolded(self) -> fx.Pointer:
        return fx.get_iter(self.counters)

    @property
    def taken(self) -> fx.Pointer:
        """How many tiles the blocks have taken, after one each."""
        return fx.get_iter(self.counters) + 1


class Side(NamedTuple):
    """The rows of one operand."""

    factors: fx.Tensor  # [batch, rows]
    flags: fx.Tensor  # [batch, tiles]
    tile: int

    def folds(self, batch: fx.Int32, first: fx.IntLike, end: fx.Int32 | None = None) -> fx.Boolean:
        """Whether all rows of the tile from ``first`` on do. The whole warp calls this."""
        return self.all_and_any_fold(batch, first, end)[0]

    def all_and_any_fold(self, batch: fx.Int32, first: fx.IntLike, end: fx.Int32 | None) -> tuple[fx.Boolean, ...]:
        factors = self.factors[batch, None]
        last = fx.min(first + self.tile if end is None else end, fx.Int32(factors.shape[0].unpack())) - 1
        mine = [factors[fx.min(first + start + fx.lane_id(), last)] for start in range(0, self.tile, LANES)]
        least, most = (functools.reduce(extreme, mine) for extreme in (fx.minnumf, fx.maxnumf))
        return fx.ballot(least < 0) == 0, fx.ballot(most > 0) != 0


class Factors(NamedTuple):
    """A block that has a single tile needs no flags: its warps look at that tile's factors."""

    tokens: Side
    weights: Side


def launch_flags(
    tokens: Side, weights: Side, any_unfolded: fx.Pointer, table: TileTable | None, summary: fx.Tensor, narrow: Narrow,
    wide: fx.Tensor,
) -> None:  # fmt: skip
    sets = fx.ceildiv(fx.size(tokens.flags).unpack(), _WARPS)
    slices = fx.Int32(fx.min(fx.max(_BLOCKS // sets, _MIN_SLICES), tokens.tile))
    call = flag_kernel(tokens, weights, any_unfolded, table, summary, narrow, wide)
    launch_pdl(call, grid=(sets, slices), block=_THREADS)


@flyc.kernel
def flag_kernel(
    tokens: Side, weights: Side, any_unfolded: fx.Pointer, table: TileTable | None, summary: fx.Tensor, narrow: Narrow,
    wide: fx.Tensor,
) -> None:  # fmt: skip
    """Each warp looks at a tile of tokens. The blocks along y look at the same ones, and share any widening."""
    m, tiles = fx.Int32(tokens.factors.shape[1].unpack()), fx.Uint32(tokens.flags.shape[1].unpack())
    warp = fx.warp_idx()
    batch, tile = map(fx.Int32, divmod(fx.Uint32(fx.block_idx.x * _WARPS + warp), tiles))
    lacking, first, end = fx.make_smem_tensor((2, _WARPS), fx.Int32), fx.Int32(0), fx.Int32(0)  # rows to widen
    wait_for_inputs()
    if batch < tokens.flags.shape[0] and (table is None or tile < table.tiles):
        rows = RowTile(tile * tokens.tile, (tile + 1) * tokens.tile, batch) if table is None else table.tile(tile)
        all_weights_fold = Summary.load(summary, rows.matrix).all_tiles_fold
        folds, some_fold = tokens.all_and_any_fold(batch, *rows[:2])
        if fx.block_idx.y == 0 and fx.lane_id() == 0:
            tokens.flags[batch, tile] = folds
            if ~(folds & all_weights_fold):
                fx.atomic_store(any_unfolded, 1, syncscope=fx.SyncScope.Agent)
        if ~folds & some_fold & all_weights_fold:  # or the pass has written every token in bf16
            first, end = batch * m + rows.first, batch * m + fx.min(rows.end, m)
    if fx.lane_id() == 0:
        lacking[0, warp], lacking[1, warp] = first, end
    _flag_weights(weights, summary)
    fx.barrier()
    waiting = fx.ballot(lacking[1, fx.lane_id() % _WARPS] > 0) & (1 << _WARPS) - 1
    while waiting != 0:
        i = fx.Int32(fx.cttz(waiting))
        waiting, row = waiting & waiting - 1, lacking[0, i] + fx.block_idx.y
        while row < lacking[1, i]:  # a range would divide, to count them
            _widen_row(narrow, wide, row)
            row += fx.grid_dim.y


@flyc.jit
def _widen_row(narrow: Narrow, wide: fx.Tensor, row: fx.Int32) -> None:
    pieces = wide.shape[2].unpack() // narrow.piece
    for start in range(0, pieces, _UNROLL * _THREADS):
        mine = [clamp_piece(narrow, start + i * _THREADS + fx.thread_idx.x, pieces) for i in range(_UNROLL)]
        widen_pieces(narrow, wide, row, *mine)


@flyc.jit
def _flag_weights(weights: Side, summary: fx.Tensor) -> None:
    """The grid's warps take the tiles in turn."""
    matrices, tiles = weights.flags.shape.unpack()
    block, blocks = fx.block_idx.y * fx.grid_dim.x + fx.block_idx.x, fx.grid_dim.y * fx.grid_dim.x
    for number in range(block * _WARPS + fx.warp_idx(), matrices * tiles, blocks * _WARPS):
        matrix, tile = divmod(number, tiles)
        flag = Summary.load(summary, matrix).all_tiles_fold or weights.folds(matrix, tile * weights.tile)
        if fx.lane_id() == 0:
            weights.flags[matrix, tile] = flag
