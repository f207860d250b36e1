"""Mbarriers, and the ring of stages between a producer and its consumers that is built from them."""

from __future__ import annotations

from typing import NamedTuple, NoReturn

from ...ir.builder import Value, current_kernel
from ...isa import cluster, cp_async, mbarrier
from ..control import when
from ..enum import AddressSpace, SyncScope
from ..gpu import barrier, thread_idx
from ..memory.pointer import Pointer, recast_iter
from ..memory.shared_memory import make_smem_tensor
from ..numeric import Int32, Int64, Integer, Numeric, Uint32
from ..refusals import as_kind
from ..values.structure import Composite
from ..vector import Vector
from .hardware import cluster_barrier
from .operands import address_in, static_count

__all__ = ["Mbarrier", "Pipeline", "PipelineState", "cluster_store", "cp_async_mbarrier_arrive", "mbarrier_init_fence"]


class Mbarrier(Composite):
    """A barrier in 8 bytes of shared memory. A *phase* ends when all its arrivals, and all the bytes announced, are in.

    ``barrier[i]`` is the ``i``-th of an array that starts here.

    Args:
        pointer: to those bytes.
    """

    def __init__(self, pointer: Pointer) -> None:
        self._pointer = recast_iter(Int64, pointer)

    @staticmethod
    def allocate(count: int = 1) -> Mbarrier:
        """The first of ``count`` new barriers. They are not initialised."""
        return Mbarrier(make_smem_tensor(count, Int64, alignment=8)._pointer)

    def __getitem__(self, index: int | Integer) -> Mbarrier:
        return Mbarrier(self._pointer + index)

    def __iter__(self) -> NoReturn:
        raise TypeError("an Mbarrier does not know how many follow it, and cannot be iterated over: index it")

    def _address(self) -> Value:
        return address_in(AddressSpace.Shared, self._pointer, "an mbarrier")

    def init(self, arrivals: int | Integer) -> None:
        """Start phase 0, and set how many ``arrivals`` each phase takes.

        One thread does this; then come :func:`mbarrier_init_fence` and a barrier.
        """
        mbarrier.MbarrierInit()(self._address(), Int32(arrivals)._ir())

    def arrive(
        self, *, expect_bytes: int | Integer | None = None, block: int | Integer | None = None, scope: str | None = None
    ) -> None:
        """Count one arrival, and announce that TMA will bring ``expect_bytes``. ``block`` picks another of the cluster.

        Whoever waits for the phase sees what this thread wrote before. With ``block``, that takes a slow fence here,
        and makes all the kernel's waits acquire at the cluster's scope. ``scope=fx.SyncScope.Workgroup`` spares both,
        and tells the other block only that this thread's earlier *reads* are done::

            filled.arrive(block=peer)  # the peer may read what was written
            drained.arrive(block=peer, scope=fx.SyncScope.Workgroup)  # the peer may overwrite what was read

        Raises:
            ValueError: if ``scope`` is given, and is neither ``Workgroup`` nor ``Cluster``.
        """
        if scope not in (None, SyncScope.Workgroup, SyncScope.Cluster):
            raise ValueError(f"an arrival's scope is fx.SyncScope.Workgroup or fx.SyncScope.Cluster, got {scope!r}")
        remote = block is not None
        if cluster_scope := remote and scope != SyncScope.Workgroup:  # only its own block can wait at an mbarrier
            current_kernel("an mbarrier").attributes["fly.cluster_arrivals"] = True
        address = self._address() if block is None else cluster.MapShared()(self._address(), Int32(block)._ir())[0]
        nbytes = [] if expect_bytes is None else [Int32(expect_bytes)._ir()]
        mbarrier.MbarrierArrive(remote, cluster_scope)(address, *nbytes)

    def wait(self, parity: int | Integer) -> None:
        """Wait until the phase with this ``parity`` has ended. On a new barrier, parity 1 counts as ended."""
        mbarrier.MbarrierWait()(self._address(), Int32(parity)._ir())


def mbarrier_init_fence() -> None:
    """Make this thread's :meth:`Mbarrier.init` calls visible to TMA and to the cluster."""
    mbarrier.MbarrierInitFence()()


def cp_async_mbarrier_arrive(mbarrier: Mbarrier, *, noinc: bool = False) -> None:
    """Arrive at ``mbarrier`` once all of this thread's earlier :class:`CpAsync` copies have landed. It does not wait.

    Whoever waits for the phase may then read the copies, which need no :func:`cp_async_commit`::

        fx.copy(atom, source, target)
        cp_async_mbarrier_arrive(full, noinc=True)  # in each of the 128 threads, after full.init(128)

    Args:
        mbarrier: one of this block's.
        noinc: whether this is one of the arrivals that :meth:`Mbarrier.init` counted. Otherwise it comes on top of
            them, and the thread's own :meth:`Mbarrier.arrive` follows it.

    Raises:
        TypeError: if ``mbarrier`` is not an :class:`Mbarrier`.
    """
    if not isinstance(mbarrier, Mbarrier):
        raise TypeError(f"cp_async_mbarrier_arrive needs an Mbarrier, got {mbarrier!r}")
    cp_async.CpAsyncArrive(bool(noinc))(mbarrier._address())


def cluster_store(pointer: Pointer, value: Numeric | Vector | float, block: int | Integer, mbarrier: Mbarrier) -> None:
    """Send 32-bit elements to the shared memory of a block of the cluster, and tell its ``mbarrier`` of their bytes.

    Unlike :func:`cluster_barrier`, this publishes no other write. It does say that the thread's earlier reads are done.

    Args:
        pointer, mbarrier: as addresses in this block's own shared memory. Those of the other block are used.
        value: a scalar, or a vector of 2 or 4, to whose size the address is aligned. It gets the pointer's type.
        block: the other block's :func:`cluster_rank`.

    Raises:
        TypeError: if the pointer's type does not have 32 bits, or the vector has another length.
    """
    address = address_in(AddressSpace.Shared, pointer, "cluster_store")
    if pointer.dtype.width != 32:
        raise TypeError(f"cluster_store writes a 32-bit element, got {pointer}")
    elements = list(value) if isinstance(value, Vector) else [value]
    if len(elements) not in (1, 2, 4):
        raise TypeError(f"cluster_store writes 1, 2 or 4 elements, got {len(elements)}")
    arrived = as_kind(mbarrier, Mbarrier, "cluster_store(mbarrier=...)")._address()
    target, signal = (cluster.MapShared()(each, Int32(block)._ir())[0] for each in (address, arrived))
    cluster.ClusterStore()(target, signal, *(pointer.dtype(each).bitcast(Int32)._ir() for each in elements))


class PipelineState(NamedTuple):
    """A position in a :class:`Pipeline`. Each side starts from ``PipelineState()``.

    Attributes:
        stage: the index of the stage.
        phase: the parity of the number of times that the stages have wrapped round.
    """

    stage: int | Integer = 0
    phase: int | Integer = 0


def _stage(state: PipelineState, method: str) -> int | Integer:
    return as_kind(state, PipelineState, f"Pipeline.{method}(state=...)").stage


class Pipeline(Composite):
    """The barriers of a multistage pipeline between a producer and its consumers: a full and an empty one for each
    stage.

    Every thread of the block constructs it, which ends with a barrier. The producer does ``acquire``, copies, and steps
    on. A consumer does ``wait``, computes, does ``release``, and steps on::

        state = PipelineState()
        for k in range(steps):
            fx.copy(tma, boxes[None, k], tiles[None, None, state.stage], mbarrier=pipeline.acquire(state, tma.nbytes))
            state = pipeline.next(state)

    With several producers, each does ``acquire`` for the bytes of its own TMA loads. One that uses :class:`CpAsync`
    does ``acquire`` with no bytes, copies, and then ``commit``. :func:`make_tma_atom` has an example with TMA.

    Args:
        stages: from 1 to 64.
        releases: how many calls of :meth:`release` free a stage.
        cluster: whether other blocks of the cluster signal this pipeline, and so must be waited for as well.
        producers: how many threads fill each stage.
        sync: whether to end with the barrier. Of several pipelines that are made together, only the last needs to.

    Raises:
        ValueError: if ``stages`` or ``producers`` is not a static int in range.

    Example:
        >>> @flyc.kernel
        ... def relay_kernel(x, total):
        ...     slots = fx.make_smem_tensor(2, x.dtype)
        ...     pipeline, state = Pipeline(stages=2, releases=1), PipelineState()
        ...     if fx.thread_idx.x == 0:  # the producer
        ...         for i in range(5):
        ...             full = pipeline.acquire(state)
        ...             slots[state.stage] = x[i]
        ...             full.arrive()
        ...             state = pipeline.next(state)
        ...     elif fx.thread_idx.x == 32:  # the consumer, in another warp
        ...         for _ in range(5):
        ...             pipeline.wait(state)
        ...             total[0] += slots[state.stage]
        ...             pipeline.release(state)
        ...             state = pipeline.next(state)
        >>> @flyc.jit
        ... def relay(x, total):
        ...     relay_kernel(x, total).launch(block=64)
        >>> relay(torch.arange(5.0), total := torch.zeros(1))
        >>> total
        tensor([10.])
    """

    def __init__(
        self, stages: int, releases: int, *, cluster: bool = False, producers: int = 1, sync: bool = True
    ) -> None:
        self.stages = static_count(stages, "stages", range(1, 65))
        self._full, self._empty = Mbarrier.allocate(stages), Mbarrier.allocate(stages)
        x, y, z = thread_idx
        with when(x | y | z == 0):
            for stage in range(stages):
                self._full[stage].init(static_count(producers, "producers", range(1, 1025)))
                self._empty[stage].init(releases)
            mbarrier_init_fence()
        if sync:
            (cluster_barrier if cluster else barrier)()

    def at(self, index: int | Integer) -> PipelineState:
        """The position after ``index`` steps from the start, which must not be negative."""
        lap, stage = divmod(Uint32(index), self.stages)
        return PipelineState(Int32(stage), Int32(lap % 2))

    def next(self, state: PipelineState) -> PipelineState:
        """The position after ``state``."""
        stage = Int32(_stage(state, "next")) + 1
        wraps = stage == self.stages
        return PipelineState(wraps.select(0, stage), Int32(state.phase) ^ wraps)

    def acquire(self, state: PipelineState, nbytes: int | Integer | None = None) -> Mbarrier:
        """In each producer, wait until the stage at ``state`` is free.

        Without ``nbytes`` the producer has yet to arrive: by :meth:`commit` after :class:`CpAsync` copies, or by
        :meth:`Mbarrier.arrive` after ordinary stores.

        Returns:
            The stage's full barrier, for the producer's TMA loads of ``nbytes`` in all.
        """
        self._empty[_stage(state, "acquire")].wait(state.phase ^ 1)
        if nbytes is not None:
            self._full[state.stage].arrive(expect_bytes=nbytes)
        return self._full[state.stage]

    def commit(self, state: PipelineState) -> None:
        """Say that this producer's part of the stage at ``state`` is full once its :class:`CpAsync` copies land."""
        cp_async_mbarrier_arrive(self._full[_stage(state, "commit")], noinc=True)

    def wait(self, state: PipelineState) -> None:
        """In each consumer, wait until the stage at ``state`` is full."""
        self._full[_stage(state, "wait")].wait(state.phase)

    def release(self, state: PipelineState, *, block: int | Integer | None = None) -> None:
        """Tell this block's producer, or that of another ``block``, that this consumer has read the stage at ``state``.

        It costs no fence, and so publishes none of this thread's writes to another block.
        """
        self._empty[_stage(state, "release")].arrive(block=block, scope=SyncScope.Workgroup)
