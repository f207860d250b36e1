"""The consumers' loops over K: decode weights in registers, and multiply them by the activations in the ring.

``sums`` is (value, slab). Each loop takes ``count`` stages from the position ``state``, and returns the next position.
Both start on the stage *ahead* before they are done with the present one. The last stage is its own stage ahead.
"""

from __future__ import annotations

import itertools
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ._packing import PACKET_K, SLAB, Packet, bf16_tables, table_origin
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
    pipeline.wait(state)
    first = ring.read(state.stage, *packets[0])
    for k in range(count):
        ahead = pipeline.next(state) if k + 1 < count else state
        loaded = {packets[0]: first} | {place: ring.read(state.stage, *place) for place in packets[1:]}
        for turn, ((packet, slab), blocks) in enumerate(itertools.product(packets, groups)):
            fragment = fragments[turn % 2]
            acc = fx.append(fx.group(sums[None, slab], 0, -1), fx.make_layout(1, 0), n=3)
            _fill(fragment, [register for block in blocks for register in loaded[packet, slab].to_bf16(block, tables)])
            if turn == len(packets) * len(groups) - 1:
                pipeline.wait(ahead)
                first = ring.read(ahead.stage, *packets[0])
            nvvm.wgmma_fence()
            for plane in fx.range_constexpr(plan.planes):
                panel = tCsB[None, None, None, packet * plan.planes + plane, k if plan.vector else state.stage]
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
    """Each panel is summed afresh, while the next one's weights are decoded, and is then added to ``sums``.

    During that addition another warpgroup has the tensor cores.
    """
    loop, pipeline = _FoldedLoop(sums, ring, factors), ring.pipeline
    laps = 1 + len(loop.turns) % 2  # after which the two fragments are back in their places
    if count <= 0:
        return state
    pipeline.wait(state)
    loop.decode(0, loop.read(0, state.stage, range(2)))
    for k in range(0, count, laps):
        for lap in fx.range_constexpr(laps):
            if lap == 0 or k + lap < count:
                after = pipeline.next(state)
                loop.multiply(lap, state, after if k + lap + 1 < count else state)
                state = after
    return state


class _FoldedLoop:
    """A *turn* is a panel times a slab. Turns are counted on through the laps, and use two fragments alternately."""

    def __init__(self, sums: Any, ring: Ring, factors: list[list[Any]]) -> None:
        plan, self._sums, self._ring = ring.plan, sums, ring
        self.turns = list(itertools.product(range(plan.panels), range(plan.slabs)))
        self._mma = mma = warpgroup_mma(plan.chunk, fx.Float8E4M3FN)
        self._tCsB = mma.partition_B(ring.panels(fx.Float8E4M3FN))  # (V, chunk, k32, panel, stage)
        self._fragments = [mma.make_fragment_A((SLAB, 2 * PACKET_K)) for _ in range(2)]
        self._partial = mma.make_fragment_C((SLAB, plan.chunk))
        self._origins = [[table_origin(factor) for factor in rows] for rows in factors]

    def read(self, turn: int, stage: Any, which: range) -> dict[int, Packet]:
        """Some of a turn's two packets."""
        panel, slab = self.turns[turn % len(self.turns)]
        return {i: self._ring.read(stage, 2 * panel + i, slab) for i in which}

    def decode(self, turn: int, packets: dict[int, Packet]) -> None:
        fragment, origins = self._fragments[turn % 2], self._origins[turn % len(self._origins)]
        for i, packet in packets.items():
            half = fx.logical_divide(fragment, (None, None, 2))[None, None, (None, i)]
            _fill(half, [register for block in range(2) for register in packet.to_e4m3(block, origins)])
        nvvm.schedule_fence(fragment)

    @flyc.jit
    def multiply(self, lap: int, state: Any, ahead: Any) -> None:
        """One stage, with the first turn of the stage ``ahead`` decoded on the way."""
        plan, pipeline, partial = self._ring.plan, self._ring.pipeline, self._partial
        chunks, totals = plan.tokens // plan.chunk, fx.logical_divide(self._sums, (fx.size(partial), None))
        for turn, (panel, slab) in enumerate(self.turns, lap * len(self.turns)):
            is_last = (panel, slab) == self.turns[-1]
            if is_last:
                pipeline.wait(ahead)
            for chunk in fx.range_constexpr(chunks):
                packets = self.read(turn + 1, (ahead if is_last else state).stage, range(chunk, 2, chunks))
                tokens = fx.logical_divide(self._tCsB, (None, 1))[None, (None, chunk), None, panel, state.stage]
                nvvm.wgmma_fence(self._sums)
                fx.gemm(self._mma, partial, self._fragments[turn % 2], tokens, partial, accumulate=False)
                nvvm.wgmma_commit()
                nvvm.schedule_fence()
                self.decode(turn + 1, packets)
                nvvm.wgmma_wait(0)
                if is_last and chunk == chunks - 1 and fx.lane_id() == 0:
                    pipeline.release(state)
                total = totals[(None, chunk), slab]
                total.store(total.load() + partial.load())
