"""Tile schedulers: which tiles of a matrix product each block of a persistent kernel computes, and in what order.

A scheduler is made in the jit function and passed to the kernel. It holds no state, so a producer and its consumers
each walk the same sequence for themselves::

    work = scheduler.first()
    while work.is_valid:
        ...  # the tile (work.m, work.n, work.batch)
        work = scheduler.next(work)

Blocks are told apart by ``block_idx.x``. Those of a cluster that lies along y therefore get the same work.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from .. import compiler as flyc
from .. import expr as fx
from ..expr.memory.tensor import as_tensor
from ..expr.refusals import as_kind

__all__ = ["GroupedScheduler", "GroupedWork", "PersistentScheduler", "StreamKScheduler", "StreamKWork", "Work"]


def _divmod(a: fx.IntLike, b: fx.IntLike) -> tuple[fx.Int32, fx.Int32]:
    """For counts, which spares the instructions that round a negative quotient down."""
    quotient = fx.Int32(fx.Uint32(a) // fx.Uint32(b))
    return quotient, fx.Int32(a - quotient * b)


class Work(NamedTuple):
    """A tile that a :class:`PersistentScheduler` hands out.

    Attributes:
        is_valid: false once the block has had all its tiles.
        number: the tile's place in the scheduler's order.
        m, n, batch: its coordinate, counted in tiles.
    """

    is_valid: fx.Boolean
    number: fx.Int32
    m: fx.Int32
    n: fx.Int32
    batch: fx.Int32


class PersistentScheduler(NamedTuple):
    """Deals the tiles to the blocks in turn. Launch a block for each SM, or any other number.

    Tiles are numbered down a group of ``group_m`` rows, then across, then from group to group. The blocks that run at
    once thus cover about a square of the output, and share their operands in L2.

    Attributes:
        tiles_m, tiles_n, batch: the number of tiles along each mode.
        group_m: the rows of tiles in a group.

    Example:
        >>> @flyc.kernel
        ... def claim_kernel(owners):
        ...     scheduler = PersistentScheduler(3, 2, group_m=2)
        ...     work = scheduler.first()
        ...     while work.is_valid:
        ...         owners[work.m, work.n] = fx.block_idx.x
        ...         work = scheduler.next(work)
        >>> @flyc.jit
        ... def claim(owners):
        ...     claim_kernel(owners).launch(grid=4)
        >>> claim(owners := torch.empty(3, 2, dtype=torch.int32))
        >>> owners.tolist()
        [[0, 2], [1, 3], [0, 1]]
    """

    tiles_m: fx.IntLike
    tiles_n: fx.IntLike
    batch: fx.IntLike = 1
    group_m: fx.IntLike = 8

    @property
    def tiles(self) -> fx.IntLike:
        """How many tiles there are."""
        return self.batch * self.tiles_m * self.tiles_n

    @flyc.jit
    def coord(self, number: fx.IntLike) -> tuple[fx.Int32, fx.Int32, fx.Int32]:
        """``(m, n, batch)`` of the tile with this ``number``. A kernel with a block for each tile needs no more."""
        if (self.tiles_m == 1) & (number < self.tiles_n):  # a kernel this short cannot spare the time to divide
            return fx.Int32(0), fx.Int32(number), fx.Int32(0)
        batch, number = _divmod(number, self.tiles_m * self.tiles_n)
        group, number = _divmod(number, self.group_m * self.tiles_n)
        n, m = _divmod(number, fx.min(self.group_m, self.tiles_m - group * self.group_m))
        return fx.Int32(group * self.group_m + m), n, batch

    @flyc.jit
    def _work(self, number: fx.Int32) -> Work:
        if number < self.tiles:
            return Work(fx.Boolean(True), number, *self.coord(number))
        return Work(fx.Boolean(False), number, *[fx.Int32(0)] * 3)

    def first(self) -> Work:
        """This block's first tile."""
        return self._work(fx.block_idx.x)

    def next(self, work: Work) -> Work:
        """This block's tile after ``work``."""
        return self._work(as_kind(work, Work, "next(work=...)").number + fx.grid_dim.x)


class GroupedWork(NamedTuple):
    """A tile that a :class:`GroupedScheduler` hands out.

    Attributes:
        is_valid: false once the block has had all its tiles.
        number: the tile's place in the scheduler's order.
        group: the group that it belongs to.
        group_start: the number of that group's first tile.
        row: the tile's first row, counted over all groups.
        rows: how many of its rows are the group's. The others belong to the next groups, and must not be stored.
        n: its column, counted in tiles.
    """

    is_valid: fx.Boolean
    number: fx.Int32
    group: fx.Int32
    group_start: fx.Int32
    row: fx.Int32
    rows: fx.Int32
    n: fx.Int32


class GroupedScheduler(NamedTuple):
    """Deals out the tiles of a grouped product, whose groups of rows each meet a matrix of their own.

    The groups' sizes are read on the device, so the host need not know them and one CUDA graph serves any routing.

    Attributes:
        offsets: ``groups + 1`` integers that do not decrease. Group ``g`` has the rows from ``offsets[g]`` up to
            ``offsets[g + 1]``, and may have none.
        tile_m: the rows in a tile.
        tiles_n: the number of tiles along N.
        group_m: as in :class:`PersistentScheduler`, which orders the tiles of each group.

    Example:
        >>> @flyc.kernel
        ... def list_kernel(offsets):
        ...     scheduler = GroupedScheduler(offsets, tile_m=128, tiles_n=1)
        ...     work = scheduler.first()
        ...     while work.is_valid:
        ...         fx.printf("group {}: {} rows from {}", work.group, work.rows, work.row)
        ...         work = scheduler.next(work)
        >>> @flyc.jit
        ... def list_tiles(offsets):
        ...     list_kernel(offsets).launch()
        >>> list_tiles(torch.tensor([0, 200, 200, 230], dtype=torch.int32))
        group 0: 128 rows from 0
        group 0: 72 rows from 128
        group 2: 30 rows from 200
    """

    offsets: fx.Tensor
    tile_m: fx.IntLike
    tiles_n: fx.IntLike
    group_m: fx.IntLike = 8

    @flyc.jit
    def _work(self, number: fx.Int32, group: fx.Int32, group_start: fx.Int32) -> GroupedWork:
        """The search starts at ``group``, so a block reads each offset about once."""
        while group < self.offsets.shape[0] - 1:
            start, end = fx.Int32(self.offsets[group]), fx.Int32(self.offsets[group + 1])
            assert 0 <= start <= end, "the offsets of the groups must not be negative, nor decrease"
            tiles = PersistentScheduler(fx.ceildiv(end - start, self.tile_m), self.tiles_n, 1, self.group_m)
            if number < group_start + tiles.tiles:
                m, n, _ = tiles.coord(number - group_start)
                row = fx.Int32(start + m * self.tile_m)
                rows = fx.Int32(fx.min(end - row, self.tile_m))
                return GroupedWork(fx.Boolean(True), number, group, group_start, row, rows, n)
            group, group_start = group + 1, fx.Int32(group_start + tiles.tiles)
        return GroupedWork(fx.Boolean(False), number, group, group_start, *[fx.Int32(0)] * 3)

    def first(self) -> GroupedWork:
        """This block's first tile."""
        return self._work(fx.block_idx.x, fx.Int32(0), fx.Int32(0))

    def next(self, work: GroupedWork) -> GroupedWork:
        """This block's tile after ``work``."""
        work = as_kind(work, GroupedWork, "next(work=...)")
        return self._work(work.number + fx.grid_dim.x, work.group, work.group_start)


class StreamKWork(NamedTuple):
    """The part of a tile that a :class:`StreamKScheduler` hands out.

    Attributes:
        is_valid, number, m, n, batch: as in :class:`Work`.
        k_start, k_end: the steps along K that this block takes.
    """

    is_valid: fx.Boolean
    number: fx.Int32
    m: fx.Int32
    n: fx.Int32
    batch: fx.Int32
    k_start: fx.Int32
    k_end: fx.Int32


class StreamKScheduler(NamedTuple):
    """Gives every block the same amount of work, however the tiles fill their last wave.

    The steps along K of that wave and of one full wave are divided evenly among the blocks. The other tiles are dealt
    out whole. :meth:`reduce` joins the parts of a tile in a fixed order, so every run gives the same bits. No block
    waits for another, so they need not all be resident.

    Attributes:
        order: the tiles and their order.
        k_tiles: the steps along K in a tile.
        partials: a workspace of the accumulator's type, ``[2 * blocks, tile_m * tile_n]``.
        counters: ``2 * blocks`` of ``Int32``. They must be zero, and a launch leaves them so. Launches that may
            overlap need workspaces of their own.

    Example:
        Four blocks share the sums of three rows. A tile is a row, and a step is an element.

        >>> @flyc.kernel
        ... def sum_kernel(x, out, partials, counters):
        ...     atom, (tiles, steps) = fx.make_mma_atom(fx.UniversalFMA(fx.Float32)), x.shape.unpack()
        ...     mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1))).get_slice(0)
        ...     scheduler = StreamKScheduler(PersistentScheduler(tiles, 1), steps, partials, counters)
        ...     work, acc = scheduler.first(), mma.make_fragment_C((1, 1))
        ...     while work.is_valid:
        ...         acc.fill(0)
        ...         for k in range(work.k_start, work.k_end):
        ...             acc[0] += x[work.m, k]
        ...         if scheduler.reduce(work, acc, mma):
        ...             out[work.m] = acc[0]
        ...         work = scheduler.next(work)
        >>> @flyc.jit
        ... def row_sums(x, out, partials, counters):
        ...     sum_kernel(x, out, partials, counters).launch(grid=4)
        >>> workspace = torch.empty(8, 1), torch.zeros(8, dtype=torch.int32)
        >>> row_sums(torch.arange(24.0).view(3, 8), out := torch.empty(3), *workspace)
        >>> out.tolist()
        [28.0, 92.0, 156.0]
    """

    order: PersistentScheduler
    k_tiles: fx.IntLike
    partials: fx.Tensor
    counters: fx.Tensor

    @property
    def _split_tiles(self) -> fx.Int32:
        """The first tiles, whose steps are numbered in one sequence and cut into a run for each block."""
        tiles, (_, ragged) = self.order.tiles, _divmod(self.order.tiles, fx.grid_dim.x)
        return fx.Int32(fx.where((ragged > 0) & (self.k_tiles > 0), fx.min(tiles, ragged + fx.grid_dim.x), 0))

    def _run_start(self, block: fx.IntLike) -> fx.Int32:
        steps, longer = _divmod(self._split_tiles * self.k_tiles, fx.grid_dim.x)
        return block * steps + fx.min(block, longer)

    def _owner(self, step: fx.Int32) -> fx.Int32:
        """The block whose run holds this step."""
        steps, longer = _divmod(self._split_tiles * self.k_tiles, fx.grid_dim.x)
        in_longer = step < longer * (steps + 1)
        return _divmod(fx.where(in_longer, step, step - longer), steps + fx.Int32(in_longer))[0]

    def _part(self, number: fx.Int32, k_start: fx.IntLike, k_end: fx.IntLike) -> StreamKWork:
        return StreamKWork._make((*self.order._work(number), fx.Int32(k_start), fx.Int32(k_end)))

    @flyc.jit
    def _from_step(self, step: fx.Int32) -> StreamKWork:
        """What is left of this block's run in one tile; or after the run, its first whole tile."""
        end = self._run_start(fx.block_idx.x + 1)
        if step < end:
            number, k_start = _divmod(step, self.k_tiles)
            return self._part(number, k_start, fx.min(self.k_tiles, k_start + end - step))
        return self._part(self._split_tiles + fx.block_idx.x, 0, self.k_tiles)

    def first(self) -> StreamKWork:
        """This block's first part of a tile."""
        return self._from_step(self._run_start(fx.block_idx.x))

    @flyc.jit
    def next(self, work: StreamKWork) -> StreamKWork:
        """This block's part after ``work``."""
        if as_kind(work, StreamKWork, "next(work=...)").number < self._split_tiles:
            return self._from_step(fx.Int32((work.number + 1) * self.k_tiles))
        return self._part(work.number + fx.grid_dim.x, 0, self.k_tiles)

    @flyc.jit
    def reduce(
        self, work: StreamKWork, acc: fx.Tensor, mma: fx.ThrMma, barrier: Callable[[], None] = fx.barrier
    ) -> fx.Boolean:
        """Join the parts of a tile. All the threads of ``mma`` call this, with their accumulators.

        Args:
            work: what ``acc`` is the sum of.
            acc: this thread's fragment.
            mma: this thread's slice of the tiled MMA.
            barrier: makes those threads meet. A warp-specialised kernel passes a function that calls
                :func:`~flydsl.expr.nvvm.named_barrier`.

        Returns:
            True in the block that ends last, where ``acc`` then holds the whole sum, and is to be stored.

        Raises:
            TypeError: if ``partials`` is not of the accumulator's type. A workspace that is too small stops the kernel.
        """
        work, mma = as_kind(work, StreamKWork, "reduce(work=...)"), as_kind(mma, fx.ThrMma, "reduce(mma=...)")
        if self.partials.dtype is not as_tensor(acc, "reduce(acc=...)").dtype:
            raise TypeError(f"partials must be of {acc.dtype.__name__}, like the accumulator; got {self.partials}")
        thread, threads, values = mma.thr_idx, int(fx.size(mma.thr_layout_vmnk)), int(fx.size(acc))
        slots, room = self.partials.shape.unpack()
        assert room >= threads * values, "a row of stream-K's partials must hold a tile"
        assert fx.min(slots, fx.size(self.counters).unpack()) >= 2 * fx.grid_dim.x, "stream-K needs 2 slots a block"
        if (work.k_start == 0) & (work.k_end == self.k_tiles):
            return fx.Boolean(True)
        tile_start = fx.Int32(work.number * self.k_tiles)
        first, last = self._owner(tile_start), self._owner(fx.Int32(tile_start + self.k_tiles - 1))

        def part_of(block: fx.IntLike) -> fx.Tensor:
            """Only the first and the last tile of a run can be shared, so a block has two slots."""
            slot = self.partials[2 * block + fx.Int32(self._run_start(block) < tile_start), None]
            return fx.composition(slot, fx.make_layout((threads, values)))[thread, None]

        part_of(fx.block_idx.x).store(acc.load())
        is_last = fx.make_smem_tensor(1, fx.Boolean)
        counter = fx.get_iter(self.counters) + self.counters.layout(work.number)
        barrier()
        if thread == 0:
            arrived = fx.atomic_add(counter, 1, ordering="acq_rel", syncscope=fx.SyncScope.Agent)
            is_last[0] = arrived == last - first
            if arrived == last - first:
                fx.atomic_store(counter, 0, syncscope=fx.SyncScope.Agent)
        barrier()
        if is_last[0]:
            acc.fill(0)
            for block in range(first, last + 1):
                acc.store(acc.load() + part_of(block).load().reshape(acc.shape))
        return is_last[0]
