"""From an accumulator to the output: reduce over split-K, apply the factors, bias and activation, and store.

The accumulator is the transpose of the output, (row of B, token). It leaves in subtiles, of one atom by some tokens.
"""

from __future__ import annotations

import itertools
import math
from typing import NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from flydsl.extension.epilogue import TmaEpilogue, store_masked

from ..._tensors import VECTOR_BYTES
from .._activation import Activation
from .._config import ATOM_ROWS
from .fold import MAX_OUTLIERS, is_outlier
from .mainloop import warpgroup_mma
from .packing import WARPGROUP, rows_of
from .plan import Plan
from .scheduler import Tile
from .split_k import SplitK
from .storage import SharedStorage

_FIRST_WARPGROUP = 1  # its named barrier
_ROOMY_M = 192  # tokens in a tile. With 128, rematerialising the addresses made the bf16 loop 5 to 8% slower


class Output(NamedTuple):
    tensor: fx.Tensor  # (columns, M, batch)
    tma: nvvm.TmaAtom | None
    bias: fx.Tensor | None  # (N), or with groups (matrix, N)
    activation: Activation | None
    is_grouped: bool
    row_factors: fx.Tensor  # (matrix, N)
    token_factors: fx.Tensor | None  # (batch, M)
    products: fx.Tensor | None  # (batch * M, outlier row)
    spill: fx.Tensor | None  # for each block, an f32 tile

    def bias_of(self, tile: Tile) -> fx.Tensor | None:
        return self.bias[tile.rows.matrix, None] if self.bias is not None and self.is_grouped else self.bias


def subtile_shape(plan: Plan, activation: Activation | None) -> tuple[int, int]:
    """In the output: (column, token)."""
    return ATOM_ROWS if activation is None else ATOM_ROWS // 2, plan.subtile_m


class Epilogue:
    def __init__(self, smem: SharedStorage, output: Output, thread: fx.Int32) -> None:
        plan, self._plan, self._smem, self.output = smem.plan, smem.plan, smem, output
        self._n_group, self._split_k = smem.warpgroup()[1], SplitK(smem) if plan.parts_k > 1 else None
        self._warpgroup, self._thread = divmod(thread, WARPGROUP)
        self._mma, self._tma = warpgroup_mma(plan.subtile_m), None
        if output.tma is not None:
            block = fx.make_tiled_mma(self._mma.mma_atom, fx.make_layout((plan.warpgroups, 1, 1)))
            consumer = block.get_slice(thread)
            self._tma = TmaEpilogue(
                output.tma, consumer, storage=smem.epilogue, first_barrier=_FIRST_WARPGROUP, buffers=plan.buffers
            )
        end = fx.recast_iter(fx.Float32, smem.epilogue + plan.epilogue_bytes)
        self._token_factors = end - (self._warpgroup + 1) * plan.tile_m

    def rematerialised(self) -> Epilogue:
        """With addresses worked out here, by way of a shuffle, if a tile is so large that they would be spilled."""
        if self._plan.tile_m <= _ROOMY_M:
            return self
        return Epilogue(self._smem, self.output, fx.shuffle_idx(fx.thread_idx.x, fx.lane_id(), 32))

    def _first_row(self, tile: Tile, atom: int) -> fx.Int32:
        return tile.n * self._plan.tile_n + (self._n_group * self._plan.atoms + atom) * ATOM_ROWS

    def _per_row(self, tile: Tile, vector: fx.Tensor) -> list[fx.Vector]:
        """A vector's elements for this thread's two rows of each atom. Rows past the edge are never stored."""
        last, starts = self.output.row_factors.shape[1] - 1, [self._first_row(tile, i) for i in range(self._plan.atoms)]
        pairs = ([vector[fx.min(start + row, last)] for row in rows_of(self._thread)] for start in starts)
        return [fx.Vector.from_elements(pair, fx.Float32) for pair in pairs]

    def row_factors(self, tile: Tile) -> list[fx.Vector]:
        return self._per_row(tile, self.output.row_factors[tile.rows.matrix, None])

    @flyc.jit
    def prefetch(self, tile: Tile, folded: bool) -> None:
        """Start fetching the bias and the tokens' factors, which :meth:`store` needs."""
        if (bias := self.output.bias_of(tile)) is not None:
            row = self._first_row(tile, 0) + self._thread * self._plan.atoms // 2
            nvvm.prefetch(fx.get_iter(bias) + fx.crd2idx(row, bias.layout))
        if folded and self.output.token_factors is not None:
            factors, one = self.output.token_factors[tile.batch, None], fx.make_layout(1)
            atom = fx.make_copy_atom(nvvm.CpAsync(32), fx.Float32)
            for first in fx.range_constexpr(0, self._plan.tile_m, WARPGROUP):
                if (token := first + self._thread) < self._plan.tile_m:
                    source = fx.get_iter(factors) + fx.min(tile.rows.first + token, factors.shape[0] - 1)
                    fx.copy(atom, source.view(one), (self._token_factors + token).view(one))
            nvvm.cp_async_commit()

    @flyc.jit
    def store(self, acc: fx.Tensor, tile: Tile, factors: list[fx.Vector], folded: bool) -> None:
        plan, output, mma, split_k = self._plan, self.output, self._mma, self._split_k
        biases = None if (bias := output.bias_of(tile)) is None else self._per_row(tile, bias)
        if folded:
            factors = [self._take_products(acc[None, atom], tile, pair) for atom, pair in enumerate(factors)]
            nvvm.cp_async_wait()
        else:  # all that is left of a factor is whether its row holds a NaN
            factors = [fx.where(fx.isnan(pair), pair, 1.0) for pair in factors]
        if self._tma is not None and split_k is None:
            self._tma.acquire()
        elif folded:
            self._warpgroup_barrier()

        tCrC = fx.logical_divide(acc, (plan.subtile_m // 2, None))  # ((value, subtile), atom)
        tCsF = mma.partition_C(self._token_factors.view(fx.make_layout((ATOM_ROWS, plan.tile_m), (0, 1))))
        subtiles = list(itertools.product(range(plan.atoms), range(plan.tile_m // plan.subtile_m)))
        if split_k is not None:
            split_k.exchange([tCrC[(None, m), atom] for atom, m in subtiles])
        for number, (atom, m) in enumerate(subtiles):
            if split_k is None or split_k.owns(number):
                values = tCrC[(None, m), atom].load().reshape(plan.subtile_m // 2)
                if split_k is not None:
                    values = split_k.total(number, values)
                if folded:
                    values *= tCsF[None, 0, m].load().reshape(len(values))
                factor = self._along_rows(factors[atom])
                values = values * factor if biases is None else fx.fma(values, factor, self._along_rows(biases[atom]))
                column = self._first_row(tile, atom)
                if output.activation is not None:
                    values, column = output.activation._apply(*self._gate_and_up(values)), column >> 1
                buffer = number * math.gcd(plan.n_groups, plan.split_k) // plan.split_k % plan.buffers
                self._store_subtile(values, tile, column, tile.rows.first + m * plan.subtile_m, buffer)

        if folded and split_k is None:
            self._warpgroup_barrier()  # the next tile's factors overwrite these

    @flyc.jit
    def _take_products(self, acc: fx.Tensor, tile: Tile, factors: fx.Vector) -> fx.Vector:
        """In an atom's outlier rows, the pass over A has made the sums. Their factors are then 1."""
        plan, products, outliers = self._plan, self.output.products, is_outlier(factors)
        if products is not None and outliers[0] | outliers[1]:
            start = fx.get_iter(products[tile.batch * self.output.tensor.shape[1].unpack() + tile.rows.first, None])
            mma, layout = warpgroup_mma(plan.tile_m), fx.make_layout((ATOM_ROWS, plan.tile_m), (0, MAX_OUTLIERS))
            for h, number in enumerate(factors.bitcast(fx.Int32)):
                if outliers[h]:
                    sums = mma.view_C(mma.partition_C((start + number).view(layout)))[h, None].load()
                    row = mma.view_C(fx.append(fx.group(acc, 0, -1), fx.make_layout(1, 0), n=3))[h, None]
                    row.store(sums if plan.split_k == 1 else fx.where(fx.block_idx.x == 0, sums, 0.0))
        return fx.where(outliers, 1.0, factors)

    @flyc.jit
    def _store_subtile(self, values: fx.Vector, tile: Tile, column: fx.Int32, token: fx.Int32, buffer: int) -> None:
        output, tma = self.output, self._tma
        gC = output.tensor[None, None, tile.batch]
        if output.is_grouped:
            gC = fx.get_iter(gC).view(fx.make_layout((gC.shape[0], tile.rows.end), gC.stride))
        if tma is None or output.tma is None:
            cC = fx.make_view((column, token), fx.make_identity_layout(subtile_shape(self._plan, output.activation)))
            return store_masked(values, gC, self._partition(cC))
        if output.activation is None:
            tma.stage(values, buffer)
        else:
            self._partition(tma.buffers[buffer]).store(values)
        if not output.is_grouped or token + self._plan.subtile_m <= tile.rows.end:
            tma.flush(output.tma.box_at(column, token, tile.batch), buffer)
        else:
            tma.acquire()
            self._store_part(tma.buffers[buffer], gC, column, token)

    @flyc.jit
    def _store_part(self, sC: fx.Tensor, gC: fx.Tensor, column: fx.Int32, token: fx.Int32) -> None:
        """At the end of a group, where TMA would overwrite the next one's rows."""
        width = 8 * VECTOR_BYTES // gC.dtype.width
        pieces = subtile_shape(self._plan, self.output.activation)[0] // width
        first, piece = divmod(self._thread, pieces)
        if column + width * piece < gC.shape[0]:
            for row in range(first, fx.min(gC.shape[1] - token, self._plan.subtile_m), WARPGROUP // pieces):
                target = fx.get_iter(gC[None, token + row]) + column + width * piece
                target.aligned(VECTOR_BYTES).store(fx.local_tile(sC[None, row], width, piece).load())

    def _gate_and_up(self, values: fx.Vector) -> tuple[fx.Vector, fx.Vector]:
        """A thread holds rows r and r + 8, and the one 4 lanes on the rows after those. Each takes one of the pairs."""
        is_up = self._thread & 4 != 0
        upper, lower = (values.shuffle(values, [i for i in range(len(values)) if i // 2 % 2 == h]) for h in range(2))
        theirs = fx.shuffle_xor(fx.where(is_up, upper, lower), 4, 32)
        return fx.where(is_up, theirs, upper), fx.where(is_up, lower, theirs)

    def _partition(self, subtile: fx.Tensor) -> fx.Tensor:
        """This thread's part of a subtile of the output."""
        if self.output.activation is None:
            return self._mma.partition_C(subtile)
        # ((token pair, is_up, pair of rows, warp), (token, 8 tokens)), after `_gate_and_up`
        layout_tv = fx.make_layout(((4, 2, 4, 4), (2, self._plan.subtile_m // 8)), ((64, 4, 1, 8), (32, 256)))
        return fx.composition(subtile, layout_tv)[self._thread, None]

    def drain(self) -> None:
        if self._tma is not None:
            self._tma.drain()

    def _warpgroup_barrier(self) -> None:
        nvvm.named_barrier(_FIRST_WARPGROUP + self._warpgroup, WARPGROUP)

    def _along_rows(self, pair: fx.Vector) -> fx.Vector:
        subtile = self._mma.partition_C(fx.make_identity_tensor((ATOM_ROWS, self._plan.subtile_m)))
        return self._mma.broadcast_C(pair, subtile, axis=1).reshape(self._plan.subtile_m // 2)
