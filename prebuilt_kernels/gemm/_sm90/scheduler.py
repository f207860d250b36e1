"""Which tiles a block computes. Where that depends on timing, its producer tells the consumers through a queue."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from flydsl.extension.schedulers import PersistentScheduler

from .._groups import RowTile, TileTable
from .fold import Factors, Flags
from .plan import Plan

State = TypeVar("State")
_SLOTS, _SLOT_WORDS = 2, 6
_END = 2  # in a slot's first word, which otherwise says whether its tile folds


class Tile(NamedTuple):
    n: fx.Int32
    batch: fx.Int32
    rows: RowTile  # without groups they may pass M, and the matrix is the batch


class TileScheduler(NamedTuple):
    tile_m: int
    order: PersistentScheduler
    table: TileTable | None  # of the groups' tiles along M
    flags: Flags | None  # if the product may fold, and the blocks are persistent
    factors: Factors | None  # if it may fold
    has_one_tile: fx.Boolean | bool  # at most, for each block. It then goes by the factors, and reads no flags
    blocks: fx.Int32  # that take part if all tiles fold
    folds: fx.Boolean | bool = False  # that one tile

    @flyc.jit
    def started(self) -> TileScheduler:
        """Once the kernel before has ended, whole warps learn how many tiles there are, and if a single one folds."""
        order = self.order if self.table is None else self.order._replace(tiles_m=self.table.tiles)
        if self.factors is None:
            return self._replace(order=order)
        (tokens, weights), folds = self.factors, fx.Boolean(False)
        if self.has_one_tile and fx.block_idx.y < order.tiles:
            _, (n, batch, (first, end, matrix)) = self._replace(order=order).tile(fx.block_idx.y)
            folds = tokens.folds(batch, first, end) & weights.folds(matrix, n * weights.tile)
        return self._replace(order=order, folds=folds)

    def tile(self, number: fx.Int32) -> tuple[fx.Int32, Tile]:
        """Its index along M, and the tile."""
        (m, n, batch), tile_m = self.order.coord(number), self.tile_m
        rows = RowTile(m * tile_m, (m + 1) * tile_m, batch) if self.table is None else self.table.tile(m)
        return m, Tile(n, batch, rows)

    def likely_first_tile(self, matrices: fx.Int32) -> Tile:
        """This block's, before the kernel ahead has ended. The table is yet to come, so each group counts as a tile."""
        if self.table is None:
            return self.tile(fx.block_idx.y)[1]
        m, n, batch = self.order._replace(tiles_m=matrices).coord(fx.block_idx.y)
        return Tile(n, batch, RowTile(m, m, m))

    @flyc.jit
    def for_each(self, work: Callable[[Tile, bool, State], State], state: State) -> State:
        """Call ``state = work(tile, folded, state)`` for this block's tiles. With flags, only one thread may.

        Tiles of one kind are dealt out in turn. Of a mixture, those in bf16 take longest, so they go first; and each
        round shifts by a block, or a hostile token's tiles would all come to the same few. The others then go to
        whichever block is free, so that a few slow tiles delay no one.
        """
        flags, first, tiles = self.flags, fx.block_idx.y, self.order.tiles
        if flags is None and self.has_one_tile:  # in a loop, split-K would keep the main loop off uniform registers
            if first < tiles:
                _, tile = self.tile(first)
                state = work(tile, True, state) if self.folds else work(tile, False, state)
            return state
        all_fold = flags is not None and (self.folds if self.has_one_tile else flags.any_unfolded[0] == 0)
        has_folded = all_fold and first < self.blocks
        if not all_fold:
            number = place = first
            while number < tiles:
                m, tile = self.tile(number)
                if not self.has_one_tile and self._folds(m, tile):
                    has_folded = True  # so each such tile brings some block to the next loop
                else:
                    state = work(tile, False, state)
                shift = (place > 0).select(-1, fx.grid_dim.y - 1)
                number, place = number + fx.grid_dim.y + shift, place + shift
        if flags is not None and has_folded:
            number = first
            while number < tiles:
                m, tile = self.tile(number)
                if all_fold or self._folds(m, tile):
                    state = work(tile, True, state)
                if all_fold:
                    number += self.blocks
                else:
                    number = fx.grid_dim.y + fx.atomic_add(flags.taken, 1, syncscope=fx.SyncScope.Agent)
        return state

    def _folds(self, m: fx.Int32, tile: Tile) -> fx.Boolean | bool:
        if self.flags is None:
            return False
        return self.flags.tokens[tile.batch, m] & self.flags.rows[tile.rows.matrix, tile.n] != 0


class TileQueue:
    """A block's tiles, by their numbers in it. A barrier of the block must follow its making."""

    def __init__(self, plan: Plan) -> None:
        self._slots = fx.make_smem_tensor((_SLOT_WORDS, _SLOTS), fx.Int32, alignment=8)
        self._pipeline = nvvm.Pipeline(_SLOTS, releases=plan.consumers // 32, sync=False)

    def push(self, number: fx.IntLike, tile: Tile, folded: bool) -> None:
        self._send(number, folded, tile.n, tile.batch, *tile.rows)

    def close(self, number: fx.IntLike) -> None:
        self._send(number, _END, *[0] * (_SLOT_WORDS - 1))  # the consumers load this tile's factors too

    def _send(self, number: fx.IntLike, *words: fx.IntLike) -> None:
        full = self._pipeline.acquire(self._pipeline.at(number))
        fx.get_iter(self._slots[None, number % _SLOTS]).store(fx.Vector.from_elements(words, fx.Int32))
        full.arrive()

    @flyc.jit
    def pop(self, number: fx.Int32) -> tuple[fx.Int32, Tile]:
        """A slot's first word, and its tile. Each consumer warp calls this, as a whole."""
        self._pipeline.wait(self._pipeline.at(number))
        kind, n, batch, first, end, matrix = self._slots[None, number % _SLOTS].load()
        fx.warp_barrier()
        if fx.lane_id() == 0:
            self._pipeline.release(self._pipeline.at(number))
        return kind, Tile(n, batch, RowTile(first, end, matrix))
