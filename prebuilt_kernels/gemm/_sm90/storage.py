"""The Hopper kernel's shared memory: the pipeline's stages, the queue of tiles, and room for the epilogue."""

from __future__ import annotations

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .._config import ATOM_ROWS
from .packing import PANEL_BYTES, TILE_K, WARPGROUP, PackedFragment, packed_tile_bytes, thread_offsets
from .plan import Plan
from .scheduler import TileQueue


def a_layout(plan: Plan, dtype: fx.DType, *outer: int) -> fx.ComposedLayout:
    """A panel of A, as (token, k)."""
    return nvvm.make_swizzled_layout((plan.tile_m, 8 * PANEL_BYTES // dtype.width, *outer), dtype)


def b_layout(plan: Plan, *outer: int) -> fx.Layout:
    """A box of B, as (atom, k tile, byte / 128, byte % 128). TMA takes no mode as long as a packed tile."""
    shape = plan.tile_n // ATOM_ROWS, plan.k_tiles(False), packed_tile_bytes(plan.form) // PANEL_BYTES, PANEL_BYTES
    return fx.make_ordered_layout((*shape, *outer), (3, 2, 1, 0, 4, 5)[: 4 + len(outer)])


class SharedStorage:
    """Every thread of the block makes it, which ends with a barrier."""

    def __init__(self, plan: Plan, has_queue: bool) -> None:
        self.plan = plan
        self.stages = fx.get_iter(fx.make_smem_tensor(plan.pipeline_bytes, fx.Uint8, alignment=1024))
        self.epilogue = fx.get_iter(fx.make_smem_tensor(plan.epilogue_bytes, fx.Uint8, alignment=1024))
        self._sB = (self.stages + plan.stages * plan.a_bytes).view(b_layout(plan, 1 + plan.folds, plan.stages))
        if plan.single_token:
            shape = plan.token_bytes // 2 // plan.terms, plan.terms
            self.token = fx.make_smem_tensor(shape, fx.BFloat16, alignment=PANEL_BYTES)
        if has_queue:
            self.tiles = TileQueue(plan)
        if plan.parts_k > 1:
            own = (
                fx.get_iter(fx.make_smem_tensor(plan.inbox_bytes, fx.Uint8, alignment=16)) if plan.inbox_bytes else None
            )
            self.inbox = fx.recast_iter(fx.Float32, self.stages if own is None else own)
            self.parts_arrived = nvvm.Mbarrier.allocate()
            self._expect_parts()
        is_sent_to = plan.split_k > 1 and plan.inbox_bytes > 0  # with no later barrier of the cluster
        self.pipeline = nvvm.Pipeline(plan.stages, releases=plan.consumers // 32, cluster=is_sent_to)

    @flyc.jit
    def _expect_parts(self) -> None:
        plan = self.plan
        if fx.thread_idx.x == 0:
            owned = (plan.subtiles + plan.split_k - 1 - fx.block_idx.x) // plan.split_k
            self.parts_arrived.init(1)
            self.parts_arrived.arrive(expect_bytes=owned * plan.received_bytes)

    def warpgroup(self) -> tuple[fx.IntLike, fx.IntLike]:
        """This consumer's place along K and along N. The whole warp calls this."""
        plan = self.plan
        if plan.k_groups == 1:
            return 0, fx.thread_idx.x // WARPGROUP if plan.n_groups > 1 else 0
        k_group, n_group = divmod(fx.warp_idx() // (WARPGROUP // 32), plan.n_groups)
        return k_group, n_group if plan.n_groups > 1 else 0

    def sA(self, dtype: fx.DType) -> fx.Tensor:
        """The stages of A, in the type of the loop that uses them, as (token, k, panel, stage).

        Of a single token, the last mode is the step along K. The tensor cores want eight rows 16 bytes apart, so they
        get the same values, shifted, for seven other tokens. What they make of those is never stored.
        """
        plan = self.plan
        if not plan.single_token:
            return fx.recast_iter(dtype, self.stages).view(a_layout(plan, dtype, plan.panels, plan.stages))
        length = self.token.shape[0].unpack()
        shape = 8, TILE_K, (plan.terms, plan.k_tiles(False)), length // plan.stage_k
        return fx.get_iter(self.token).view(fx.make_layout(shape, (8, 1, (length, TILE_K), plan.stage_k)))

    def sB(self, state: nvvm.PipelineState, box: int) -> fx.Tensor:
        """One of a stage's boxes of B."""
        return self._sB[None, None, None, None, box, state.stage]

    def b_offsets(self) -> list[fx.Int32]:
        """In bytes, from the first warpgroup's part of a box of B to this thread's part of its own warpgroup's."""
        plan, (k_group, n_group) = self.plan, self.warpgroup()
        start = (n_group * plan.k_groups + k_group) * (plan.b_bytes // plan.warpgroups)
        return [start + offset for offset in thread_offsets(fx.thread_idx.x % WARPGROUP, plan.form)]

    def load_b(self, state: nvvm.PipelineState, k_tile: int, atom: int, offsets: list[fx.Int32]) -> PackedFragment:
        """This thread's part of one packed tile of a stage, given its :meth:`b_offsets`."""
        box, k_tile = divmod(k_tile, self.plan.k_tiles(False))
        tile = self.sB(state, box)[atom, k_tile, None, None]
        return PackedFragment.load(fx.get_iter(tile), offsets, self.plan.form)

    @flyc.jit
    def release(self, state: nvvm.PipelineState) -> None:
        """Each consumer warp calls this, as a whole, once it has read a stage."""
        if fx.lane_id() == 0:
            self.pipeline.release(state)
