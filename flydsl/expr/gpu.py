"""Threads: their indices, barriers and shuffles."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ..ir import builder
from ..ir.source import user_site
from ..isa.sync import GridBarrier
from ..isa.timers import Clock, SmId
from ..isa.warp import Ballot, Shuffle, WarpSync
from .enum import AddressSpace
from .memory.arena import SharedAllocator
from .memory.shared_memory import get_dyn_shared
from .numeric import (
    Boolean,
    Index,
    Int32,
    Int64,
    Integer,
    Numeric,
    Operand,
    OperandLike,
    OrNumber,
    Uint32,
    Uint64,
    V,
    as_numeric,
)
from .raw.value import ArithValue
from .values.structure import NotANumber
from .vector import Vector

__all__ = [
    "SharedAllocator", "Tuple3D", "ballot", "barrier", "block_dim", "block_idx", "clock", "get_dyn_shared",
    "global_timer", "grid_dim", "grid_sync", "known_block_size", "lane_id", "num_warp_threads", "shuffle_down",
    "shuffle_idx", "shuffle_up", "shuffle_xor", "sm_id", "smem_space", "thread_idx", "warp_barrier", "warp_idx",
]  # fmt: skip


class Tuple3D(NotANumber):
    """The type of :data:`thread_idx` and the like: three ``Int32``, as ``.x``, ``.y`` and ``.z`` or by unpacking.

    Example:
        >>> @flyc.kernel
        ... def where_kernel():
        ...     x, y, z = fx.thread_idx
        ...     fx.printf("thread ({}, {}) of a block that is {} wide", x, y, fx.block_dim.x)
        >>> @flyc.jit
        ... def run():
        ...     where_kernel().launch(block=(1, 2))
        >>> run()
        thread (0, 0) of a block that is 1 wide
        thread (0, 1) of a block that is 1 wide
    """

    _instead = "compare its .x, .y or .z"

    def __init__(self, name: str, op: str) -> None:
        self._name, self._op = name, op

    def _read(self, axis: str) -> Int32:
        kernel = builder.current_kernel(f"fx.{self._name}")
        index = builder.op(self._op, (), "index", dimension=kernel.trace.mlir.dimensions[axis])
        return Int32(builder.op("arith.index_cast", [index], "i32"))

    @property
    def x(self) -> Int32:
        """The value along x."""
        return self._read("x")

    @property
    def y(self) -> Int32:
        """The value along y."""
        return self._read("y")

    @property
    def z(self) -> Int32:
        """The value along z."""
        return self._read("z")

    def __iter__(self) -> Iterator[Int32]:
        return map(self._read, "xyz")

    def __repr__(self) -> str:
        return f"fx.{self._name}"


thread_idx = Tuple3D("thread_idx", "gpu.thread_id")
"""The thread's position in its block."""
block_idx = Tuple3D("block_idx", "gpu.block_id")
"""The block's position in the grid."""
block_dim = Tuple3D("block_dim", "gpu.block_dim")
"""The number of threads in a block."""
grid_dim = Tuple3D("grid_dim", "gpu.grid_dim")
"""The number of blocks in the grid."""


def _raw_index(position: Tuple3D, dimension: str) -> Operand:
    if dimension not in ("x", "y", "z"):
        raise ValueError(f"a dimension is 'x', 'y' or 'z', got {dimension!r}")
    return ArithValue(Index(Uint32(position._read(dimension))))


def thread_id(dimension: str) -> Operand:
    """``thread_idx`` along ``"x"``, ``"y"`` or ``"z"``, as a raw ``index``."""
    return _raw_index(thread_idx, dimension)


def block_id(dimension: str) -> Operand:
    """``block_idx`` along ``"x"``, ``"y"`` or ``"z"``, as a raw ``index``."""
    return _raw_index(block_idx, dimension)


def barrier() -> None:
    """Wait for all threads of the block, as ``__syncthreads()`` does. What they wrote before it, each can read after
    it.

    Every thread of the block must reach the same call. With ``FLYDSL_CHECK=1``, the CPU back end finds a missing
    barrier.

    Example:
        >>> @flyc.kernel
        ... def reverse_kernel(x):
        ...     i = fx.thread_idx.x
        ...     value = x[i]
        ...     fx.barrier()  # every thread has read before any writes
        ...     x[3 - i] = value
        >>> @flyc.jit
        ... def reverse(x):
        ...     reverse_kernel(x).launch(block=4)
        >>> reverse(x := torch.arange(4))
        >>> x
        tensor([3, 2, 1, 0])
    """
    builder.current_kernel("a barrier").op("gpu.barrier")


def warp_barrier() -> None:
    """:func:`barrier` for the lanes of one warp."""
    WarpSync()()


def grid_sync() -> None:
    """:func:`barrier` for the whole grid, which must be launched with ``cooperative=True``. Every thread calls it."""
    builder.current_kernel("fx.gpu.grid_sync").state.setdefault(GridBarrier, user_site())
    GridBarrier()()


def smem_space() -> AddressSpace:
    """``AddressSpace.Shared``."""
    return AddressSpace.Shared


lds_space = smem_space


def num_warp_threads() -> int:
    """The number of lanes in a warp of the target: 32 on NVIDIA and 64 on AMD.

    Outside a trace, the target is that of ``flyc.get_backend()``.
    """
    from ..runtime.device import get_warp_size

    return get_warp_size()


def known_block_size() -> tuple[int, int, int]:
    """The block's size along x, y and z, for use while tracing.

    Returns:
        Three Python ints, where :data:`block_dim` has three ``Int32``.

    Raises:
        RuntimeError: if the launch's block is a run-time value, and the kernel has no ``known_block_size=``.
    """
    size = builder.current_kernel("the block size").attributes.get("fly.block")
    if size is None:
        raise RuntimeError("the block size is a run-time value: launch with a static block, or give known_block_size=")
    return size


def _linear_thread() -> Int32:
    size = builder.current_kernel("a thread's index").attributes.get("fly.block")
    if size and size[1] == size[2] == 1:
        return thread_idx.x
    (x, y, z), (width, height, _) = thread_idx, size or block_dim
    return x + width * (y + height * z)


def lane_id() -> Int32:
    """The thread's position in its warp. The threads of a block are numbered with x fastest.

    Returns:
        A run-time ``Int32``, from 0 to ``num_warp_threads() - 1``.

    Example:
        >>> @flyc.kernel
        ... def where_kernel():
        ...     lane, warp = fx.lane_id(), fx.warp_idx()
        ...     if fx.thread_idx.x == 37:
        ...         fx.printf("lane {} of warp {}", lane, warp)
        >>> @flyc.jit
        ... def run():
        ...     where_kernel().launch(block=64)
        >>> run()
        lane 5 of warp 1
    """
    return _linear_thread() % num_warp_threads()


def warp_idx() -> Int32:
    """The warp's position in its block, in a form that the compiler knows to be the same in all lanes.

    The whole warp must call it.
    """
    return shuffle_idx(_linear_thread() // num_warp_threads(), 0, num_warp_threads())


def sm_id() -> Int32:
    """The SM, or AMD's CU, that runs the thread now, as an ``Int32``. It is for profiling: ``log[i] = fx.sm_id()``.

    The numbers may have gaps, and so reach past the count of SMs. A block that is preempted may move to another.
    """
    return Int32(*SmId()())


def clock() -> Int64:
    """The SM's count of cycles, an ``Int64`` that compares only within one SM. The CPU back end counts nanoseconds.

    It waits for nothing that is in flight, and arithmetic may move across it::

        start = fx.clock()
        pipeline.wait(state)
        waited += fx.clock() - start
    """
    return Int64(*Clock(cycles=True)())


def global_timer() -> Int64:
    """The device's time in nanoseconds, an ``Int64`` that compares across SMs: ``ends[i] = fx.global_timer()``.

    It advances in steps that depend on the GPU, and may be as long as a microsecond.
    """
    return Int64(*Clock(cycles=False)())


def ballot(predicate: OperandLike) -> Integer:
    """Gather a condition from each lane. The whole warp must call it.

    Returns:
        A ``Uint32``, or on AMD a ``Uint64``, whose bit ``i`` is lane ``i``'s ``predicate``.

    Example:
        >>> @flyc.kernel
        ... def vote_kernel(x):
        ...     x[fx.thread_idx.x] = fx.ballot(fx.thread_idx.x < 3)
        >>> @flyc.jit
        ... def vote(x):
        ...     vote_kernel(x).launch(block=32)
        >>> vote(x := torch.empty(32, dtype=torch.int64))
        >>> bin(x[0])
        '0b111'
    """
    lanes = num_warp_threads()
    return (Uint32 if lanes == 32 else Uint64)(*Ballot(lanes)(Boolean(predicate)._ir()))


def _shuffle(mode: str, value: OperandLike, source: OperandLike, width: int | Numeric) -> Any:
    lanes = num_warp_threads()
    width = as_numeric(width)
    if width.is_static() and (not 0 < int(width) <= lanes or int(width) & int(width) - 1):
        raise ValueError(f"a shuffle's width is a power of two up to {lanes}, got {int(width)}")
    # A source outside the group gives an unspecified value, so the width needs no enforcing.
    instruction, origin, value = Shuffle(mode), Int32(source)._ir(), as_numeric(value)
    dtype = value.dtype
    if dtype is Boolean:
        return _shuffle(mode, value.to(Int32), Int32(origin), width).to(Boolean)
    vector = value if isinstance(value, Vector) else Vector.from_elements([value])
    count = len(vector)
    while count * dtype.width % 32:
        count += 1
    words = vector.shuffle(vector, [lane % len(vector) for lane in range(count)]).bitcast(Int32)
    moved = Vector.from_elements([Int32(*instruction(word._ir(), origin)) for word in words]).bitcast(dtype)
    return moved[: len(value)].reshape(value.shape) if isinstance(value, Vector) else moved[0]


def shuffle_xor(value: OrNumber[V], offset: OperandLike, width: int) -> V:
    """Lane ``k`` reads ``value`` from lane ``k ^ offset``. The whole warp must call it.

    For a sum or a maximum over the warp, :func:`~flydsl.extension.coop.warp_reduce` does these steps for you.

    Args:
        value: a scalar or a vector of any type.
        offset: a static or run-time integer.
        width: the lanes in a group. A source outside the lane's own group gives an unspecified value.

    Returns:
        The other lane's value.

    Raises:
        ValueError: if ``width`` is not a power of two up to the size of a warp.

    Example:
        >>> @flyc.kernel
        ... def sum_kernel(x):
        ...     total = x[fx.thread_idx.x]
        ...     for offset in (16, 8, 4, 2, 1):
        ...         total += fx.shuffle_xor(total, offset, 32)
        ...     x[fx.thread_idx.x] = total
        >>> @flyc.jit
        ... def warp_sum(x):
        ...     sum_kernel(x).launch(block=32)
        >>> warp_sum(x := torch.arange(32))
        >>> x[:3]
        tensor([496, 496, 496])
    """
    return _shuffle("bfly", value, offset, width)


def shuffle_up(value: OrNumber[V], offset: OperandLike, width: int) -> V:
    """Lane ``k`` reads ``value`` from lane ``k - offset``. ``width`` and the rest are as for :func:`shuffle_xor`.

    Returns:
        The other lane's value.

    Raises:
        ValueError: if ``width`` is not a power of two up to the size of a warp.
    """
    return _shuffle("up", value, offset, width)


def shuffle_down(value: OrNumber[V], offset: OperandLike, width: int) -> V:
    """Lane ``k`` reads ``value`` from lane ``k + offset``. ``width`` and the rest are as for :func:`shuffle_xor`.

    Returns:
        The other lane's value.

    Raises:
        ValueError: if ``width`` is not a power of two up to the size of a warp.
    """
    return _shuffle("down", value, offset, width)


def shuffle_idx(value: OrNumber[V], lane: OperandLike, width: int) -> V:
    """Each lane reads ``value`` from ``lane``, which counts from the start of the warp and not of the group.

    ``width`` and the rest are as for :func:`shuffle_xor`.

    Returns:
        The other lane's value.

    Raises:
        ValueError: if ``width`` is not a power of two up to the size of a warp.
    """
    return _shuffle("idx", value, lane, width)


def shuffle(value: Operand, offset: Operand | int, width: Numeric | int, mode: str = "xor") -> Operand:
    """The shuffle that ``mode`` names, with a raw result."""
    if mode not in ("xor", "up", "down", "idx"):
        raise ValueError(f"a shuffle's mode is 'xor', 'up', 'down' or 'idx', got {mode!r}")
    return ArithValue(_shuffle("bfly" if mode == "xor" else mode, value, offset, width))
