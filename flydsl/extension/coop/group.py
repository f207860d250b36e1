"""A reduction over a group of threads that may be part of a warp, several warps, or span the blocks of a cluster."""

from __future__ import annotations

import functools
from typing import NamedTuple

from ... import compiler as flyc
from ... import expr as fx
from ...expr import nvvm
from ...expr.numeric import scalar_type
from ...ir.target import MAX_CLUSTER_BLOCKS
from .warp import combiner, identity, warp_reduce


class GroupReduce(NamedTuple):
    """Reduces over each group of neighbouring threads, as a norm or a softmax does along each of a block's rows.

    :meth:`allocate` makes one, and calling it reduces. Every thread of the block, or of the cluster, makes both calls.
    The block is one-dimensional.

    Example:
        >>> @flyc.kernel
        ... def centre_kernel(x):
        ...     row_reduce = fx.coop.GroupReduce.allocate(fx.Float32, threads=96, groups=2)
        ...     place = divmod(fx.thread_idx.x, 96)
        ...     x[place] -= row_reduce(x[place], "add") / 96
        >>> @flyc.jit
        ... def centre(x):
        ...     centre_kernel(x).launch(block=192)
        >>> centre(x := torch.arange(192.0).view(2, 96))
        >>> x[:, 0]
        tensor([-47.5000, -47.5000])
    """

    dtype: fx.DType
    threads: int
    groups: int
    cluster: int
    slots: fx.Tensor | None
    arrived: nvvm.Mbarrier | None

    @staticmethod
    def allocate(dtype: fx.DType, threads: int, groups: int = 1, cluster: int = 1) -> GroupReduce:
        """Take the shared memory that a reduction needs.

        In a cluster this ends with a cluster barrier, so start loads before it.

        Args:
            dtype: the type in which values are combined.
            threads: a group's threads in each block: a power of two under a warp, or whole warps.
            groups: the groups in a block, which has ``threads * groups`` threads.
            cluster: the blocks of the launch's cluster. With more than one, a group is whole warps in each of them,
                and ``dtype`` has 32 bits.

        Returns:
            The reduction, which is then called as ``reduce(value, op)``.

        Raises:
            ValueError: if the numbers break these rules, or the launch has another block size.
        """
        dtype, lanes = scalar_type(dtype), fx.num_warp_threads()
        if not all(type(n) is int and n > 0 for n in (threads, groups, cluster)) or cluster > MAX_CLUSTER_BLOCKS:
            raise ValueError(
                f"threads, groups and cluster are positive ints, the last at most {MAX_CLUSTER_BLOCKS}; "
                f"got {threads!r}, {groups!r} and {cluster!r}"
            )
        if threads % lanes and (lanes % threads or cluster > 1):
            raise ValueError(f"a group is whole warps of {lanes}, or with no cluster divides one; got {threads}")
        if cluster > 1 and dtype.width != 32:
            raise ValueError(f"a cluster exchanges values of 32 bits, got {dtype.__name__}")
        if (block := tuple(fx.known_block_size())) != (threads * groups, 1, 1):
            raise ValueError(f"{groups} groups of {threads} threads need a block of {threads * groups}, got {block}")
        arrived, warps = _cluster_mbarriers() if cluster > 1 else None, max(1, threads // lanes) * cluster
        slots = fx.make_smem_tensor((warps, groups, 2), dtype) if warps > 1 else None
        return GroupReduce(dtype, threads, groups, cluster, slots, arrived)

    @flyc.jit
    def __call__(self, value: fx.ValueLike, op: fx.ReductionOp | str, turn: fx.IntLike | None = None) -> fx.Numeric:
        """Combine the scalar ``value`` over the thread's group.

        Args:
            value: this thread's part.
            op: as for :func:`warp_reduce`.
            turn: in a kernel that reduces more than once, counts the calls from 0. They alternate between two sets of
                slots, and no warp gets two turns ahead of another, so no barrier is needed between them.

        Returns:
            The group's total, in the type given to :meth:`allocate`, with the same bits in each of its threads.
        """
        lanes, lane, repeats, turn = fx.num_warp_threads(), fx.lane_id(), turn is not None, 0 if turn is None else turn
        total = warp_reduce(self.dtype(value), op, width=min(lanes, self.threads))
        if self.slots is None:
            return total
        group, member = divmod(fx.thread_idx.x, self.threads) if self.groups > 1 else (0, fx.thread_idx.x)
        slots, warp = self.slots[None, group, turn & 1], member // lanes
        count = fx.size(slots).unpack()
        if self.arrived is None:
            if lane == 0:
                slots[warp] = total
            fx.barrier()
        else:
            arrived, mine = self.arrived[turn & 1], nvvm.cluster_rank() * (self.threads // lanes) + warp
            if fx.thread_idx.x == 0:
                arrived.arrive(expect_bytes=4 * count * self.groups)
            if repeats:
                fx.warp_barrier()  # the stores below also say that every lane has read the last turn's slots
            if lane < self.cluster:
                nvvm.cluster_store(fx.get_iter(slots) + mine, total, lane, arrived)
            arrived.wait(turn >> 1 & 1)
        width, nothing = min(lanes, 1 << (count - 1).bit_length()), identity(op, self.dtype)
        places = [lane % width + first for first in range(0, count, width)]
        totals = [fx.where(place < count, slots[fx.min(place, count - 1)], nothing) for place in places]
        return warp_reduce(functools.reduce(combiner(op), totals), op, width=width)


@flyc.jit
def _cluster_mbarriers() -> nvvm.Mbarrier:
    arrived = nvvm.Mbarrier.allocate(2)
    if fx.thread_idx.x < 2:
        arrived[fx.thread_idx.x].init(1)
        nvvm.mbarrier_init_fence()
    nvvm.cluster_barrier()
    return arrived
