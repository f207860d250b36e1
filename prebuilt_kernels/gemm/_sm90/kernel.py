"""The Hopper kernel: a producer thread feeds a pipeline by TMA, and consumer warpgroups decode B and run ``wgmma``.

It computes the transposed product, ``B @ A.T``. The weights B are then the operand that ``wgmma`` takes from registers,
and a tile may have as few as 8 tokens. Blocks are persistent; or with few tiles, the blocks of a cluster split K.
"""

from __future__ import annotations

from typing import NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from flydsl.expr.nvvm import PipelineState

from ...mx._formats import BLOCK
from .._config import ATOM_ROWS
from .._widen import Narrow
from .epilogue import Epilogue, Output
from .mainloop import mainloop_bf16, mainloop_bf16_long
from .mainloop_fp8 import mainloop_fp8
from .packing import PANEL_BYTES, TILE_K
from .plan import Plan
from .scheduler import Tile, TileScheduler
from .storage import SharedStorage

_PREFETCH_BYTES, _FEW_BOXES = 64 << 10, 2  # for an SM: its first loads queue behind them
_FEW_TOKENS = 64  # in a tile. A group that gets tiles so small has mostly just one


class Inputs(NamedTuple):
    tma_b: nvvm.TmaAtom  # (batch * atoms, k tile, byte / 128, byte % 128)
    tma_a: list[nvvm.TmaAtom]  # (M, K, terms * batch): as bf16, and if the plan folds as e4m3
    token: Narrow | None  # a single one, which takes the place of tma_a
    batch: fx.Int32
    atoms: fx.Int32  # in each matrix of B
    k: fx.Int32


@flyc.kernel
def hopper_kernel(plan: Plan, scheduler: TileScheduler, inputs: Inputs, output: Output) -> None:
    # With PDL, all of this overlaps the end of the kernel before.
    if fx.thread_idx.x == plan.consumers:
        for atom in (inputs.tma_b, *inputs.tma_a):
            atom.prefetch()
    if inputs.token is not None:
        _prefetch_token(plan, inputs.token, inputs.k)
    smem = SharedStorage(plan, scheduler.flags is not None)
    if scheduler.table is None or plan.tile_m <= _FEW_TOKENS:
        _prefetch_b(plan, scheduler, inputs, output)
    nvvm.grid_dependency_wait()

    scheduler = scheduler.started()
    if inputs.token is not None:
        _widen_token(smem, inputs.token, inputs.k)
    warp = fx.warp_idx()
    if warp >= plan.consumers // 32:
        if plan.consumer_registers:
            nvvm.setmaxnreg_dec(plan.producer_registers)
        if warp == plan.consumers // 32 and nvvm.elect_one():
            _producer(smem, scheduler, inputs)
    else:
        if plan.consumer_registers:
            nvvm.setmaxnreg_inc(plan.consumer_registers)
        _consumer(smem, scheduler, inputs, Epilogue(smem, output, fx.thread_idx.x))


def _producer(smem: SharedStorage, scheduler: TileScheduler, inputs: Inputs) -> None:
    """The next kernel may start once the last load is issued. Its prefetches then keep memory busy."""
    is_b_read_once = scheduler.order.tiles_m == 1 if scheduler.table is None else smem.plan.tile_m <= _FEW_TOKENS

    def load(tile: Tile, folded: bool, position: tuple[fx.IntLike, PipelineState]) -> tuple[fx.IntLike, PipelineState]:
        number, state = position
        if scheduler.flags is not None:
            smem.tiles.push(number, tile, folded)
        return number + 1, _load_tile(smem, inputs, is_b_read_once, tile, folded, state)

    count, _ = scheduler.for_each(load, (0, PipelineState()))
    nvvm.launch_dependents()
    if scheduler.flags is not None:
        smem.tiles.close(count)


@flyc.jit
def _consumer(smem: SharedStorage, scheduler: TileScheduler, inputs: Inputs, epilogue: Epilogue) -> None:
    def compute(tile: Tile, folded: bool, state: PipelineState) -> PipelineState:
        factors = epilogue.row_factors(tile)
        acc, state = _multiply(smem, inputs, epilogue, tile, folded, factors, state)
        epilogue.store(acc, tile, factors, folded)
        return state

    state = PipelineState()
    if scheduler.flags is None:
        scheduler.for_each(compute, state)
    else:
        number = fx.Int32(0)
        kind, tile = smem.tiles.pop(number)
        factors = epilogue.row_factors(tile)
        for folded in (False, True):  # one loop for both kinds of tile would spill registers
            while kind == int(folded):
                acc, state = _multiply(smem, inputs, epilogue, tile, folded, factors, state)
                kind, following = smem.tiles.pop(number + 1)
                ahead = epilogue.row_factors(following)  # the fp8 loop cannot start without them
                epilogue.rematerialised().store(acc, tile, factors, folded)
                number, tile, factors = number + 1, following, ahead
    epilogue.drain()


@flyc.jit
def _load_tile(
    smem: SharedStorage, inputs: Inputs, is_b_read_once: fx.Boolean | bool, tile: Tile, folded: bool,
    state: PipelineState,
) -> PipelineState:  # fmt: skip
    plan, sA = smem.plan, smem.sA(fx.Float8E4M3FN if folded else fx.BFloat16)
    boxes, panel_k = 1 + folded, PANEL_BYTES if folded else PANEL_BYTES // 2
    for step in range(*_steps(plan, inputs.k, folded)):
        full = smem.pipeline.acquire(state, plan.a_bytes + boxes * plan.b_bytes)
        for box in fx.range_constexpr(boxes):
            gB, sB = _b_box(plan, inputs, tile, step * boxes + box), smem.sB(state, box)
            if is_b_read_once:
                fx.copy(inputs.tma_b, gB, sB, mbarrier=full, evict_first=True)
            else:
                fx.copy(inputs.tma_b, gB, sB, mbarrier=full)
        for panel in fx.range_constexpr(0 if plan.single_token else plan.panels):
            tma_a, (k_tile, term) = inputs.tma_a[folded], divmod(panel, plan.terms)
            k = step * boxes * plan.stage_k + k_tile * panel_k
            gA = tma_a.box_at(tile.rows.first, k, term * inputs.batch + tile.batch)
            fx.copy(tma_a, gA, sA[None, None, panel, state.stage], mbarrier=full)
        state = smem.pipeline.next(state)
    return state


def _multiply(
    smem: SharedStorage, inputs: Inputs, epilogue: Epilogue, tile: Tile, folded: bool, factors: list[fx.Vector],
    state: PipelineState,
) -> tuple[fx.Tensor, PipelineState]:  # fmt: skip
    plan, (first, end) = smem.plan, _steps(smem.plan, inputs.k, folded)
    epilogue.prefetch(tile, folded)
    acc = fx.make_rmem_tensor((plan.tile_m // 2, plan.atoms), fx.Float32)
    acc.fill(0)
    if folded:
        return acc, mainloop_fp8(acc, smem, state, end - first, factors)
    if plan.long_k:
        return acc, mainloop_bf16_long(acc, smem, state, end - first, epilogue.output.spill)
    return acc, mainloop_bf16(acc, smem, state, end - first)


def _steps(plan: Plan, k: fx.Int32, folded: bool) -> tuple[fx.Int32, fx.Int32]:
    """The range of stages along K that this block takes: all of them, or under split-K an even part."""
    together, split = plan.stages_together(folded), fx.block_idx.x if plan.split_k > 1 else 0
    total = fx.ceildiv(k, TILE_K * plan.k_tiles(folded) * together)
    return total * split // plan.split_k * together, total * (split + 1) // plan.split_k * together


def _b_box(plan: Plan, inputs: Inputs, tile: Tile, box: fx.IntLike) -> fx.Tensor:
    atom = tile.rows.matrix * inputs.atoms + tile.n * (plan.tile_n // ATOM_ROWS)
    return inputs.tma_b.box_at(atom, box * plan.k_tiles(False), 0, 0)


# The prologue


@flyc.jit
def _prefetch_b(plan: Plan, scheduler: TileScheduler, inputs: Inputs, output: Output) -> None:
    """Start the first of B on its way to L2. Unlike a load, that is safe before the kernel ahead has ended."""
    # Outside the branch: values that LLVM reused from inside it would keep the main loop off uniform registers.
    first, end = (step * (1 + plan.folds) for step in _steps(plan, inputs.k, plan.folds))
    count = max(1, _PREFETCH_BYTES // plan.blocks_per_sm // plan.b_bytes)
    if plan.tile_m <= _FEW_TOKENS and not plan.folds:  # no long pass over A gives it time for more
        count = min(count, _FEW_BOXES)
    factors, tokens = output.row_factors, output.tensor.shape[1].unpack()
    matrices = fx.Int32(factors.shape[0].unpack())
    if fx.thread_idx.x == 0 and (scheduler.table is None or tokens >= matrices // 2):  # or most groups are empty
        tile = scheduler.likely_first_tile(matrices)
        for row in fx.range_constexpr(0, plan.tile_n * plan.folds, PANEL_BYTES // 4):
            nvvm.prefetch(fx.get_iter(factors[tile.rows.matrix, None]) + tile.n * plan.tile_n + row)
        for box in range(first, fx.min(first + count, end)):
            inputs.tma_b.prefetch(_b_box(plan, inputs, tile, box))


@flyc.jit
def _prefetch_token(plan: Plan, token: Narrow, k: fx.Int32) -> None:
    per_line = TILE_K // BLOCK  # the blocks in 128 bytes of bf16
    if (fx.block_idx.x == 0) & (fx.block_idx.y == 0):
        for block in range(per_line * fx.thread_idx.x, k // BLOCK, per_line * plan.threads):
            for pointer in token.pointers(0, BLOCK * block):
                nvvm.prefetch(pointer)


@flyc.jit
def _widen_token(smem: SharedStorage, token: Narrow, k: fx.Int32) -> None:
    """Widen this block's part of a single token into shared memory, which saves a launch, and pad it with zeros.

    All threads do this before they take their roles: later, these loads would queue behind those of B.
    """
    plan = smem.plan
    first, end = (step * (plan.stage_k // BLOCK) for step in _steps(plan, k, False))
    for block in range(first + fx.thread_idx.x, end + TILE_K // BLOCK, plan.threads):
        terms = [fx.full(BLOCK, 0.0, fx.BFloat16)] * plan.terms
        if block < fx.min(end, k // BLOCK):
            terms = token.to_bf16(0, BLOCK * block)
        for term, values in enumerate(terms):
            fx.local_tile(smem.token[None, term], BLOCK, block - first).store(values)
    nvvm.fence_proxy_async()
    fx.barrier()
