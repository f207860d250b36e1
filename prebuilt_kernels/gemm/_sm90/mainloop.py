"""The consumers' bf16 loop over K: decode B in registers, and multiply it by A in shared memory.

``acc`` is (value, atom). A loop takes ``steps`` stages from the position ``state``, and returns the next position.
It starts on the stage *ahead* before it is done with the present one. The last stage is its own stage ahead.
"""

from __future__ import annotations

import itertools

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from flydsl.expr.nvvm import PipelineState

from .._config import ATOM_ROWS
from .packing import TILE_K, WARPGROUP, bf16_tables
from .plan import LONG_K
from .storage import SharedStorage


def warpgroup_mma(tokens: int, dtype: fx.DType = fx.BFloat16) -> fx.ThrMma:
    """The MMA's operand A is our B, and its operand B is our A."""
    atom = fx.make_mma_atom(nvvm.Wgmma(tokens, dtype, a_in_registers=True))
    return fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1))).get_slice(fx.thread_idx.x % WARPGROUP)


def fill(fragment: fx.Tensor, registers: list[fx.Int32]) -> None:
    fragment.store(fx.Vector.from_elements(registers).bitcast(fragment.dtype))


@flyc.jit
def mainloop_bf16(acc: fx.Tensor, smem: SharedStorage, state: PipelineState, steps: fx.Int32) -> PipelineState:
    """Two fragments of B take turns, so that one is decoded while the tensor cores read the other."""
    plan, pipeline, offsets = smem.plan, smem.pipeline, smem.b_offsets()
    mma = warpgroup_mma(plan.tile_m)
    tCsA = mma.partition_B(smem.sA(fx.BFloat16))  # (V, 1, k16, panel, stage)
    share, (k_group, _) = plan.k_tiles(False) // plan.k_groups, smem.warpgroup()
    tiles = list(itertools.product(range(share), range(plan.atoms)))
    halves = [(0,), (1,)] if len(tiles) % 2 else [(0, 1)]  # MX blocks for a turn: a stage needs an even number of turns
    tCrB = [mma.make_fragment_A((ATOM_ROWS, TILE_K // len(halves))) for _ in range(2)]
    if steps <= 0:  # with no wgmma on the way to the last wait, ptxas would serialise them all
        return state
    previous, tables = state, bf16_tables()
    pipeline.wait(state)
    first = smem.load_b(state, *tiles[0], offsets)
    for step in range(steps):
        ahead = pipeline.next(state) if step + 1 < steps else state
        packed = {tiles[0]: first} | {tile: smem.load_b(state, *tile, offsets) for tile in tiles[1:]}
        for turn, ((k_tile, atom), blocks) in enumerate(itertools.product(tiles, halves)):
            tCrC = fx.append(fx.group(acc[None, atom], 0, -1), fx.make_layout(1, 0), n=3)
            fill(tCrB[turn % 2], [word for block in blocks for word in packed[k_tile, atom].to_bf16(block, tables)])
            if turn == len(tiles) * len(halves) - 1:
                pipeline.wait(ahead)
                first = smem.load_b(ahead, *tiles[0], offsets)
            nvvm.wgmma_fence()
            for term in fx.range_constexpr(plan.terms):
                number = (k_group * share + k_tile) * plan.terms + term
                panel = tCsA[None, None, None, number, step if plan.single_token else state.stage]
                fx.gemm(mma, tCrC, tCrB[turn % 2], along_k(panel, 2 * len(blocks), blocks[0]), tCrC)
            nvvm.wgmma_commit()
            nvvm.wgmma_wait(1)
            if turn == 0 and step > 0:
                smem.release(previous)
        previous, state = state, pipeline.next(state)
    nvvm.wgmma_wait(0)
    smem.release(previous)
    return state


def along_k(operand: fx.Tensor, calls: int, part: int) -> fx.Tensor:
    """One part of a (V, rows, K) operand, which is so many calls of the atom long."""
    return fx.logical_divide(operand, (None, None, calls))[None, None, (None, part)]


@flyc.jit
def mainloop_bf16_long(
    acc: fx.Tensor, smem: SharedStorage, state: PipelineState, steps: fx.Int32, spill: fx.Tensor
) -> PipelineState:
    """The same, promoting every ``LONG_K`` values. There are no registers for that, so the total is in ``spill``."""
    plan, interval = smem.plan, LONG_K * smem.plan.k_groups // smem.plan.stage_k
    block = fx.Int64(fx.block_idx.y * plan.split_k + fx.block_idx.x)
    layout = fx.make_layout((4, plan.consumers, fx.size(acc) // 4))  # a warp's 16-byte accesses are contiguous
    total = (fx.get_iter(spill).aligned(16) + block * fx.size(layout)).view(layout)[None, fx.thread_idx.x, None]
    for start in range(0, steps, interval):
        acc.fill(0)
        state = mainloop_bf16(acc, smem, state, fx.min(interval, steps - start))
        if start > 0:
            acc.store(acc.load() + total.load().reshape(acc.shape))
        if start + interval < steps:
            total.store(acc.load())
    return state
