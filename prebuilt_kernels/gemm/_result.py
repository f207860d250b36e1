"""A product's output as the kernels with a block for each tile see it, and split-K for those kernels.

Under split-K the blocks along ``y`` each leave their part of the sum in a workspace. A second kernel adds the parts in
a fixed order, so no block waits for another and there are no counters to reset.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.extension.schedulers import PersistentScheduler

from .._operator import Work
from .._pdl import launch_pdl, wait_for_inputs
from .._tensors import VECTOR_BYTES
from ._activation import Activation
from ._groups import RowTile, TileTable
from ._operands import Part

_THREADS, _LONGEST_PIECE = 128, 16


class Result(NamedTuple):
    out: fx.Tensor  # [splits * batch, M, columns]
    bias: fx.Tensor | None = None  # [N], or with a table [matrices, N]
    activation: Activation | None = None
    table: TileTable | None = None
    splits: fx.IntLike = 1
    rows_of_b: fx.IntLike | None = None  # under split-K, where out is padded

    @property
    def is_split(self) -> bool:
        return self.rows_of_b is not None

    @property
    def batch(self) -> fx.IntLike:
        return self.out.shape[0].unpack() // self.splits

    @property
    def n(self) -> fx.IntLike:
        """The rows of each matrix of B."""
        return self.out.shape[2].unpack() * self._per_column if self.rows_of_b is None else self.rows_of_b

    @property
    def _per_column(self) -> int:
        return 1 if self.activation is None else 2

    @property
    def piece(self) -> int:
        """The sums that become 16 bytes of the output."""
        return 8 * VECTOR_BYTES // self.out.dtype.width * self._per_column

    def tiles_m(self, tile_m: int) -> fx.IntLike:
        """With a table, the blocks whose tile along M is past its count have nothing to do."""
        return fx.ceildiv(self.out.shape[1].unpack(), tile_m) if self.table is None else self.table.capacity

    def scheduler(self, tile_m: int, tile_n: int) -> PersistentScheduler:
        tiles_m, tiles_n = self.tiles_m(tile_m), fx.ceildiv(self.n, tile_n)
        return PersistentScheduler(fx.Int32(tiles_m), fx.Int32(tiles_n), fx.Int32(self.batch))

    def blocks(self, tile_m: int, tile_n: int) -> fx.IntLike:
        return self.batch * self.tiles_m(tile_m) * fx.ceildiv(self.n, tile_n)

    def my_tile(self, tile_m: int, tile_n: int) -> tuple[fx.Int32, fx.Int32, fx.Int32]:
        """This block's batch, and its tile along M and along N."""
        rest, m = divmod(fx.block_idx.x, self.tiles_m(tile_m))
        batch, n = divmod(rest, fx.ceildiv(self.n, tile_n))
        return batch, m, n

    def k_tiles(self, count: fx.Int32) -> tuple[fx.Int32, fx.Int32]:
        """This block's range of the tiles along K."""
        if not self.is_split:
            return fx.Int32(0), count
        first, end = (fx.Int32(fx.Uint32(count * (fx.block_idx.y + i)) // fx.Uint32(self.splits)) for i in range(2))
        return first, end

    def k_range(self, k: fx.Int32, tile_k: int) -> tuple[fx.Int32, fx.Int32, fx.Int32]:
        """:meth:`k_tiles`, and where this block's K ends: a pipeline runs on past that, and copies zeros."""
        first, end = self.k_tiles(fx.ceildiv(k, tile_k))
        return first, end, fx.min(k, end * tile_k)

    def matrix(self, batch: fx.Int32) -> fx.Tensor:
        """Where this block's sums go."""
        return self.out[batch * self.splits + fx.block_idx.y if self.is_split else batch, None, None]

    def rows(self, batch: fx.Int32, m: fx.Int32, tile_m: int) -> RowTile:
        if self.table is not None:
            return self.table.tile(m)
        return RowTile(m * tile_m, fx.Int32(fx.min((m + 1) * tile_m, self.out.shape[1].unpack())), batch)

    def bias_of(self, matrix: fx.Int32) -> fx.Tensor | None:
        return self.bias if self.bias is None or self.table is None else self.bias[matrix, None]

    @flyc.jit
    def store(
        self, sums: fx.Vector, place: tuple[fx.Int32, fx.Int32, fx.Int32], matrix: fx.Int32, is_wide: bool
    ) -> None:
        """Finish a :attr:`piece`, which starts at (batch, row of A, row of B). Wide stores need aligned, whole ones."""
        batch, row, first = place
        if (bias := self.bias_of(matrix)) is not None:
            places = [fx.min(first + i, self.n - 1) for i in fx.range_constexpr(len(sums))]
            sums += fx.Vector.from_elements([bias[i] for i in places], fx.Float32)
        if self.activation is not None:
            sums, first = self.activation._apply(sums[0::2], sums[1::2]), first >> 1
        out, columns = self.matrix(batch)[row, None], self.out.shape[2].unpack()
        if not is_wide:
            for i, value in enumerate(sums):
                if first + i < columns:
                    out[first + i] = value
        elif first < columns:
            (fx.get_iter(out) + first).aligned(VECTOR_BYTES).store(sums.to(out.dtype))

    def split(self, partials: fx.Tensor | None) -> Result:
        """What the GEMM writes, given :func:`empty_partials`."""
        if partials is None:
            return self
        splits = fx.Int32(partials.shape[0].unpack() // self.batch)
        return Result(partials, None, None, self.table, splits, self.n)

    def launch_reduce(self, partials: fx.Tensor | None, is_wide: bool) -> None:
        if partials is not None:
            pieces = self.batch * self.out.shape[1].unpack() * fx.ceildiv(self.n, self.piece)
            launch_pdl(split_k_kernel(self, partials, is_wide), grid=fx.ceildiv(pieces, _THREADS), block=_THREADS)


def empty_partials(part: Part, splits: int, work: Work) -> torch.Tensor | None:
    """Room for the parts of the sums, ``[batch * splits, M, N]`` in whole pieces, if K is split."""
    batch, m, n = part.problem[:3]
    shape = batch * splits, m, -(-n // _LONGEST_PIECE) * _LONGEST_PIECE
    return None if splits == 1 else work.empty(part.out, shape, torch.float32)


@flyc.kernel
def split_k_kernel(result: Result, partials: fx.Tensor, is_wide: bool) -> None:
    """A thread for each piece of the output."""
    batches, m, _ = map(fx.Int32, result.out.shape.unpack())
    splits, width = fx.Int32(partials.shape[0].unpack()) // batches, result.piece
    rest, piece = divmod(fx.Uint32(fx.block_idx.x * _THREADS + fx.thread_idx.x), fx.Uint32(fx.ceildiv(result.n, width)))
    (batch, row), first = map(fx.Int32, divmod(rest, fx.Uint32(m))), fx.Int32(piece) * width
    wait_for_inputs()
    rows = RowTile(fx.Int32(0), m, batch) if result.table is None else result.table.find(row)
    if (batch < batches) & (row < rows.end):
        sums = fx.full(width, 0.0, fx.Float32)
        for split in range(batch * splits, (batch + 1) * splits):
            sums += (
                (fx.get_iter(partials[split, row, None]) + first)
                .aligned(VECTOR_BYTES)
                .load(fx.T.vec(width, fx.Float32))
            )
        result.store(sums, (batch, row, first), rows.matrix, is_wide)
