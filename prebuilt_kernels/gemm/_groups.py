"""Groups of rows that each meet their own matrix of B, and the table of their tiles that the kernels read.

A small kernel makes the table. A GEMM's block then finds its tile with one load, however many groups are empty, and
whatever the offsets hold, the table's rows lie within the tensors.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._operator import Work
from .._pdl import launch_pdl, wait_for_inputs


class Groups:
    """``index`` holds the end of each matrix's group. Or with ``by_row`` it names each row's matrix, if it has one."""

    def __init__(self, index: torch.Tensor, matrices: int, rows: int, by_row: bool = False) -> None:
        self._index, self.matrices, self.rows, self._by_row = index, matrices, rows, by_row
        self._tables: dict[tuple[range, int], torch.Tensor] = {}

    def table(self, rows: range, tile_m: int, work: Work) -> torch.Tensor:
        """A :class:`TileTable` for some of the rows, which it counts from 0. Products that need the same share it."""
        if (rows, tile_m) not in self._tables:
            most = min(len(rows), len(rows) // tile_m + len(self._index))
            self._tables[rows, tile_m] = table = work.empty(self._index, (1 + most, 3), torch.int32)
            sizes = self.matrices, self.rows, rows.start, len(rows), tile_m
            work.call(_make_table, self._index, table, *sizes, self._by_row)
        return self._tables[rows, tile_m]


class RowTile(NamedTuple):
    """The rows of A from ``first`` up to ``end``, and the matrix of B that they meet."""

    first: fx.Int32
    end: fx.Int32
    matrix: fx.Int32

    def of(self, matrix: fx.Tensor) -> fx.Tensor:
        """These rows of a matrix."""
        layout = fx.make_layout((self.end - self.first, matrix.shape[1]), matrix.stride)
        return fx.get_iter(matrix[self.first, None]).view(layout)


class TileTable(NamedTuple):
    """The count of the tiles, and then a :class:`RowTile` for each, in the order of their rows."""

    entries: fx.Tensor

    @property
    def capacity(self) -> fx.Int32:
        """What a grid is sized by, since the host does not know the count."""
        return fx.Int32(self.entries.shape[0].unpack() - 1)

    @property
    def tiles(self) -> fx.Int32:
        return self.entries[0, 0]

    def tile(self, number: fx.Int32) -> RowTile:
        return RowTile(*(self.entries[1 + number, field] for field in range(3)))

    @flyc.jit
    def find(self, row: fx.Int32) -> RowTile:
        """A row's tile. For a row past the last group, its end is not above the row."""
        low, high = fx.Int32(0), self.tiles  # the tiles before `low` start at or before the row
        while low < high:
            middle = (low + high) // 2
            low, high = (middle + 1, high) if self.tile(middle).first <= row else (low, middle)
        return self.tile(low - 1) if low > 0 else RowTile(low, low, low)

    @flyc.jit
    def find_together(self, row: fx.Int32) -> RowTile:
        """The same in fewer steps, for a whole warp that has the same row. Each lane looks at one tile a step."""
        lanes, low, span = fx.num_warp_threads(), fx.Int32(0), self.tiles
        if span == 0:
            return RowTile(low, low, low)
        while span > 1:
            step = fx.ceildiv(span, lanes)
            mine = fx.lane_id() * step
            is_reached = (self.tile(low + fx.min(mine, span - 1)).first <= row) & (mine < span)
            skipped = fx.Int32(fx.ctpop(fx.ballot(is_reached) >> 1)) * step
            low, span = low + skipped, fx.min(step, span - skipped)
        return self.tile(low)


def traced(table: fx.Tensor | None) -> TileTable | None:
    return None if table is None else TileTable(table)


@flyc.jit
def _make_table(
    index: fx.Tensor, table: fx.Tensor, matrices: fx.Int32, all_rows: fx.Int64, first_row: fx.Int64, rows: fx.Int32,
    tile_m: fx.Int32, by_row: fx.Constexpr[bool],
) -> None:  # fmt: skip
    call = tile_table_kernel(index, table, matrices, all_rows, first_row, rows, tile_m, by_row)
    launch_pdl(call, grid=1, block=fx.num_warp_threads())


@flyc.kernel
def tile_table_kernel(
    index: fx.Tensor, table: fx.Tensor, matrices: fx.Int32, all_rows: fx.Int64, first_row: fx.Int64, rows: fx.Int32,
    tile_m: fx.Int32, by_row: bool,
) -> None:  # fmt: skip
    """One warp, with a lane for each group. An offset that falls counts as the largest one before it."""
    groups, tiles, reached = fx.Int32(index.shape[0].unpack()), fx.Int32(0), fx.Int64(0)
    wait_for_inputs(fx.get_iter(index))
    ahead = index[fx.min(fx.thread_idx.x, groups - 1)]
    for base in range(0, groups, fx.num_warp_threads()):
        group, value = base + fx.thread_idx.x, fx.Int64(ahead)
        ahead = index[fx.min(group + fx.num_warp_threads(), groups - 1)]
        if by_row:
            matrix, start = fx.Int32(value), fx.Int64(group)
            end = start + fx.Int64((group < groups) & (value >= 0) & (value < matrices))
        else:
            matrix, (end, start, largest) = group, fx.coop.warp_scan_with_aggregate(value, "max", init=reached)
            ((start <= value) & (value <= all_rows)).require(
                "offsets must not fall, nor pass the {} rows of a, but offsets[{}] is {}", all_rows, group, value
            )
            reached = fx.max(reached, largest)
        low, high = (fx.Int32(fx.min(fx.max(row - first_row, 0), rows)) for row in (start, end))
        _, number, count = fx.coop.warp_scan_with_aggregate(fx.ceildiv(high - low, tile_m), "add", init=tiles)
        for first in range(low, high, tile_m):
            number += 1
            for field, entry in enumerate(RowTile(fx.Int32(first), fx.min(first + tile_m, high), matrix)):
                table[number, field] = entry
        tiles += count
    if fx.thread_idx.x == 0:
        table[0, 0] = tiles
