"""The consumers' loops over K: decode weights in registers, and multiply them by the activations in the ring.

``sums`` is (value, slab). Each loop takes ``count`` stages from the position ``state``, and returns the next position.
"""

from __future__ import annotations

import itertools
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ._packing import PACKET_K, SLAB, bf16_tables, table_origin
from ._plan import LONG_K
from ._ring import Ring


def warpgroup_mma(tokens: int, dtype: Any) -> Any:
    atom = fx.make_mma_atom(nvvm.Wgmma(tokens, dtype, a_in_registers=True))
    return fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1), (0, 0, 0))).get_slice(fx.thread_idx.x % 128)


def _fill(fragment: Any, registers: list[Any]) -> None:
    fragment.store(fx.Vector.from_elements(registers).bitcast(fragment.dtype))


@flyc.jit
def multiply_bf16(sums: Any, ring: Ring, state: Any, count: Any) -> Any:
    """Two fragments take turns, so that one is decoded while the tensor cores read the other."""
    plan, pipeline = ring.plan, ring.pipeline
    mma = warpgroup_mma(plan.tokens, fx.BFloat16)
    tCsB = mma.partition_B(ring.panels(fx.BFloat16))  # (V, 1, k16, panel, stage)
    packets = list(itertools.product(range(plan.packets(False)), range(plan.slabs)))
    groups = [(0,), (1,)] if len(packets) % 2 else [(0, 1)]  # of blocks: a stage must have an even number of turns
    fragments = [mma.make_fragment_A((SLAB, PACKET_K // len(groups))) for _ in range(2)]
    if count <= 0:  # with no wgmma on the way to the last wait, ptxas would serialise them all
        return state
    previous, tables = state, bf16_tables()
    for k in range(count):
        pipeline.wait(state)
        loaded = {place: ring.read(state.stage, *place) for place in packets}
        for turn, ((packet, slab), blocks) in enumerate(itertools.product(packets, groups)):
            fragment = fragments[turn % 2]
            acc = fx.append(fx.group(sums[None, slab], 0, -1), fx.make_layout(1, 0), n=3)
            _fill(fragment, [register for block in blocks for register in loaded[packet, slab].to_bf16(block, tables)])
            nvvm.wgmma_fence()
            for plane in fx.range_constexpr(plan.planes):
                panel = tCsB[None, None, None, packet * plan.planes + plane, state.stage]
                steps = fx.logical_divide(panel, (None, None, 2 * len(blocks)))[None, None, (None, blocks[0])]
                fx.gemm(mma, acc, fragment, steps, acc)
            nvvm.wgmma_commit()
            nvvm.wgmma_wait(1)
            if turn == 0 and (k > 0) & (fx.lane_id() == 0):
                pipeline.release(previous)
        previous, state = state, pipeline.next(state)
    nvvm.wgmma_wait(0)
    if fx.lane_id() == 0:
        pipeline.release(previous)
    return state


@flyc.jit
def multiply_bf16_long(sums: Any, ring: Ring, state: Any, count: Any, spill: Any) -> Any:
    """The same, adding the sums to this thread's ``spill`` in global memory every ``LONG_K`` values."""
    stretch = LONG_K // (PACKET_K * ring.plan.packets(False))
    for start in range(0, count, stretch):
        sums.fill(0)
        state = multiply_bf16(sums, ring, state, fx.min(stretch, count - start))
        if start > 0:
            sums.store(sums.load() + spill.load().reshape(sums.shape))
        if start + stretch < count:
            spill.store(sums.load())
    return state


@flyc.jit
def multiply_e4m3(sums: Any, ring: Ring, state: Any, count: Any, factors: list[list[Any]]) -> Any:
    """Each panel is summed afresh and then added to ``sums``. Meanwhile another warpgroup has the tensor cores."""
    plan, pipeline = ring.plan, ring.pipeline
    chunks = plan.tokens // plan.chunk
    mma = warpgroup_mma(plan.chunk, fx.Float8E4M3FN)
    tCsB = mma.partition_B(ring.panels(fx.Float8E4M3FN))  # (V, chunk, k32, panel, stage)
    fragment, partial = mma.make_fragment_A((SLAB, 2 * PACKET_K)), mma.make_fragment_C((SLAB, plan.chunk))
    totals = fx.logical_divide(sums, (fx.size(partial), None))  # ((value, chunk), slab)
    origins = [[table_origin(factor) for factor in rows] for rows in factors]
    for _ in range(count):
        pipeline.wait(state)
        for panel, slab in itertools.product(fx.range_constexpr(plan.panels), fx.range_constexpr(plan.slabs)):
            packets = [ring.read(state.stage, 2 * panel + i, slab) for i in range(2)]
            _fill(
                fragment,
                [register for p in packets for block in range(2) for register in p.to_e4m3(block, origins[slab])],
            )
            for chunk in fx.range_constexpr(chunks):
                tokens = fx.logical_divide(tCsB, (None, 1))[None, (None, chunk), None, panel, state.stage]
                nvvm.wgmma_fence(sums)
                fx.gemm(mma, partial, fragment, tokens, partial, accumulate=False)
                nvvm.wgmma_commit()
                nvvm.wgmma_wait(0)
                if (panel, slab, chunk) == (plan.panels - 1, plan.slabs - 1, chunks - 1) and fx.lane_id() == 0:
                    pipeline.release(state)
                total = totals[(None, chunk), slab]
                total.store(total.load() + partial.load())
        state = pipeline.next(state)
    return state
