"""Split-K: the blocks of a cluster, and the warpgroups of a block, each sum a part of K for the same tile.

The blocks own the tile's subtiles in turn. The others send their sums to the owner's shared memory by ``st.async``.
"""

from __future__ import annotations

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .packing import WARPGROUP
from .storage import SharedStorage


class SplitK:
    """Its methods take the number of one of this warpgroup's subtiles."""

    def __init__(self, smem: SharedStorage) -> None:
        plan, self._plan, self._arrived = smem.plan, smem.plan, smem.parts_arrived
        self._k_group, self._n_group = smem.warpgroup()
        shape = 4, WARPGROUP, plan.subtile_m // 8, plan.parts_k - 1, plan.owned_subtiles
        self._inbox = smem.inbox.view(fx.make_layout(shape))[None, fx.thread_idx.x % WARPGROUP, None, None, None]

    def _place(self, subtile: int) -> tuple[fx.IntLike, fx.IntLike]:
        """The subtile's slot in its owner's inbox, and that block."""
        return divmod(subtile * self._plan.n_groups + self._n_group, self._plan.split_k)

    def owns(self, subtile: int) -> fx.Boolean:
        return (fx.block_idx.x == self._place(subtile)[1]) & (self._k_group == 0)

    @flyc.jit
    def exchange(self, subtiles: list[fx.Tensor]) -> None:
        """All consumers call this, with their accumulators."""
        plan = self._plan
        if not plan.inbox_bytes:
            nvvm.cluster_barrier()  # after which no block reads its stages
        for number, values in enumerate(subtiles):
            if ~self.owns(number):
                slot, block = self._place(number)
                part = ((fx.block_idx.x - block) * plan.k_groups + self._k_group - 1) % plan.parts_k
                for i in fx.range_constexpr(plan.subtile_m // 8):
                    target = fx.get_iter(self._inbox[None, i, part, slot]).aligned(16)
                    nvvm.cluster_store(target, fx.local_tile(values, 4, i).load(), block, self._arrived)
        if self._k_group == 0:
            self._arrived.wait(0)

    def total(self, subtile: int, own: fx.Vector) -> fx.Vector:
        """For its owner. The order of the sum is fixed, so every run gives the same bits."""
        others = self._inbox[None, None, None, self._place(subtile)[0]]
        return sum((others[None, None, part].load().reshape(len(own)) for part in range(self._plan.parts_k - 1)), own)
