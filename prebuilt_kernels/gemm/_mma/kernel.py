"""The kernel: each warp reads its own weights, and multiplies them by activations that the block shares.

It computes the transposed product, ``B @ A.T``, so a tile may have as few as 8 tokens, or 16 on AMD. A block takes one
tile, or under split-K a part of its K. Its warps may divide each stage's K again.
"""

from __future__ import annotations

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.extension.schedulers import PersistentScheduler

from ..._pdl import has_pdl, wait_for_inputs
from .._groups import RowTile
from .._result import Result
from .epilogue import store_tile
from .mainloop import Mainloop, Multiplier
from .multiplier import Bf16Multiplier
from .operands import Operand, StagedOperand
from .tiling import LONG_K, Formats, Tiling


def launch_mma(
    tiling: Tiling, a: Operand, terms: int, b: Operand, k: fx.IntLike, result: Result, stream: fx.Stream | None = None,
    multiplier: type[Multiplier] = Bf16Multiplier,
) -> None:  # fmt: skip
    """``a`` has ``terms`` times the result's batch. With a table, its scales have a matrix for each tile."""
    scheduler = result.scheduler(tiling.m, tiling.n)
    # Under PDL, blocks crowd onto the first SMs to have room, and leave the others idle. That can double the time.
    pdl = has_pdl() and tiling.blocks_in_shared_memory(Formats(a.form, b.form, terms), flyc.get_backend().target) == 1
    mma_kernel(tiling, scheduler, a, terms, b, fx.Int32(k), result, pdl, multiplier).launch(
        grid=(scheduler.tiles, result.splits), block=tiling.warps * fx.num_warp_threads(), dependent=pdl, stream=stream
    )


@flyc.kernel
def mma_kernel(
    tiling: Tiling, scheduler: PersistentScheduler, a: Operand, terms: int, b: Operand, k: fx.Int32, result: Result,
    pdl: bool, kind: type[Multiplier],
) -> None:  # fmt: skip
    if result.table is not None:
        if pdl:
            wait_for_inputs()
        scheduler = scheduler._replace(tiles_m=result.table.tiles)
        if fx.block_idx.x >= scheduler.tiles:
            return
    tile_m, tile_n, batch = scheduler.coord(fx.block_idx.x)
    rows, column = result.rows(batch, tile_m, tiling.m), tile_n * tiling.n
    first, end, k = result.k_range(k, tiling.k)

    formats = Formats(a.form, b.form, terms)
    shared = fx.get_iter(fx.make_smem_tensor(tiling.shared_bytes(formats), fx.Uint8, alignment=1024))
    a_bytes, sA = tiling.operand_bytes(tiling.m, a.form), []
    scale_matrix = None if result.table is None else tile_m  # a group may start within 32 rows of shuffled scales
    for term in fx.range_constexpr(terms):
        tokens = rows._replace(matrix=term * scheduler.batch + batch)
        sA.append(StagedOperand(tiling, a, tokens, k, tiling.m, 1, shared + term * a_bytes, scale_matrix))
    weights = RowTile(column, fx.Int32(result.n), rows.matrix)
    sB = StagedOperand(tiling, b, weights, k, tiling.n, tiling.warps_n, shared + terms * a_bytes)
    if result.table is None and pdl:  # the first weights come to L2 while the kernel before is ending
        for stage in fx.range_constexpr(tiling.stages - 1):
            for copy, tile in sB.tiles(first + stage):
                copy.prefetch(tile)
        wait_for_inputs()

    multiplier = kind(tiling, sA, sB)
    mainloop = Mainloop(tiling, [sB, *sA], tiling.stage_bytes(formats), multiplier)
    acc = multiplier.mma.make_fragment_C((tiling.warp_n, tiling.m))
    acc.fill(0)
    if tiling.promotes:
        partial, interval = fx.make_fragment_like(acc), LONG_K * tiling.warps_k // tiling.k
        for start in range(first, end, interval):
            partial.fill(0)
            mainloop.run(partial, start, fx.min(start + interval, end))
            acc.store(acc.load() + partial.load())
    else:
        mainloop.run(acc, first, end)
    store_tile(tiling, multiplier.mma, acc, shared, result, batch, rows, column)
