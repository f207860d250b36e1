"""Single instructions: barriers, clusters, registers, dependent launch, byte permutes and conversions."""

from __future__ import annotations

import math
from typing import Annotated, Any

from ...errors import CompileError
from ...ir import builder
from ...isa import bits, cluster, fp8, sync, warp
from ..enum import AddressSpace
from ..memory.pointer import Pointer, as_pointer
from ..numeric import Boolean, Float8E4M3FN, Float16, Int32, Integer, NumericMeta, Operand
from ..vector import Vector, value_type
from .operands import address_in, static_count

__all__ = [
    "byte_permute", "cluster_barrier", "cluster_load", "cluster_rank", "elect_one", "fence_proxy_async",
    "grid_dependency_wait", "launch_dependents", "named_barrier", "named_barrier_arrive", "setmaxnreg_dec",
    "setmaxnreg_inc", "widen_e4m3",
]  # fmt: skip


def named_barrier(number: int | Integer, threads: int | Integer) -> None:
    """``bar.sync``: wait at a barrier for only some of the block's warps.

    Args:
        number: which barrier, from 1 to 15. Barrier 0 is that of :func:`~flydsl.expr.barrier`.
        threads: how many threads take part, a multiple of 32.

    Raises:
        ValueError: if a static argument is out of range.

    Example:
        >>> @flyc.kernel
        ... def hand_over_kernel():
        ...     slot = fx.make_smem_tensor(32, fx.Int32)
        ...     if fx.warp_idx() == 0:
        ...         slot[fx.lane_id()] = 100 + fx.lane_id()
        ...         named_barrier_arrive(1, 64)
        ...     elif fx.warp_idx() == 1:  # the other two warps take no part
        ...         named_barrier(1, 64)
        ...         if elect_one():
        ...             fx.printf("{}", slot[7])
        >>> @flyc.jit
        ... def hand_over():
        ...     hand_over_kernel().launch(block=128)
        >>> hand_over()
        107
    """
    _named_barrier(number, threads, wait=True)


def named_barrier_arrive(number: int | Integer, threads: int | Integer) -> None:
    """``bar.arrive``: count towards the :func:`named_barrier` of this ``number`` and ``threads``, without waiting.

    Raises:
        ValueError: if a static argument is out of range.
    """
    _named_barrier(number, threads, wait=False)


def _named_barrier(number: int | Integer, threads: int | Integer, wait: bool) -> None:
    for value, what, allowed in ((number, "a barrier's number", range(16)), (threads, "threads", range(32, 1025, 32))):
        if Int32(value).is_static():
            static_count(int(value), what, allowed)
    sync.NamedBarrier(wait)(Int32(number)._ir(), Int32(threads)._ir())


def elect_one() -> Boolean:
    """A flag that is true in one lane of the warp, which must call it as a whole."""
    return Boolean(*warp.Elect()())


def fence_proxy_async() -> None:
    """Make this thread's writes to shared memory visible to TMA and ``wgmma``. A barrier must follow."""
    sync.FenceProxyAsync()()


def _registers_at_entry(warps: int, most: int) -> int:
    """A thread's, if an SM holds so many warps. Each quarter of an SM has 512 a lane, and deals them in eights."""
    return 8 * min(512 // math.ceil(warps / 4) // 8, math.ceil(most / 8))


def _setmaxnreg(increase: bool, count: int) -> None:
    attributes = builder.current_kernel("setmaxnreg").attributes
    if "fly.block" not in attributes:
        raise CompileError("setmaxnreg needs a static block size")
    attributes.setdefault("fly.min_blocks", 1)  # without a cap on registers at entry, ptxas ignores the instruction
    warps = attributes["fly.min_blocks"] * math.ceil(math.prod(attributes["fly.block"]) / 32)
    at_entry = _registers_at_entry(warps, attributes.get("fly.max_registers", 256))
    sync.SetMaxRegisters(increase, static_count(count, "a register count", range(24, 257, 8)), at_entry)()


def setmaxnreg_dec(count: int) -> None:
    """Give up registers, down to ``count`` a thread. A whole warpgroup calls it.

    Raises:
        ValueError: if ``count`` is not a multiple of 8 from 24 to 256.
        CompileError: if the block's size is not static.
    """
    _setmaxnreg(False, count)


def setmaxnreg_inc(count: int) -> None:
    """Take registers that other warpgroups gave up, up to ``count`` a thread. A whole warpgroup calls it.

    The counts of all warpgroups must add up to no more than they started with: for three, 3 * 168 = 40 + 2 * 232.
    Otherwise a GPU hangs, and the CPU back end raises ``KernelError``.

    Raises:
        ValueError: if ``count`` is not a multiple of 8 from 24 to 256.
        CompileError: if the block's size is not static.
    """
    _setmaxnreg(True, count)


def cluster_rank() -> Integer:
    """The block's position in its cluster, x fastest."""
    return Int32(*cluster.ClusterRank()())


def cluster_barrier() -> None:
    """Wait for all threads of the cluster. What they wrote before it, each can read after it."""
    cluster.ClusterBarrier()()


def cluster_load(
    pointer: Pointer, block: int | Integer, dtype: NumericMeta | type[Vector] | None = None
) -> Annotated[Any, Operand]:
    """A value read from the shared memory of another block of the cluster.

    Args:
        pointer: the place, as an address in this block's own shared memory.
        block: the other block's :func:`cluster_rank`.
        dtype: a scalar or a vector type, by default the pointer's.

    Returns:
        A scalar or a vector of ``dtype``.

    Raises:
        TypeError: unless the type has 4, 8 or 16 bytes. The address must be aligned to that.

    Example:
        >>> @flyc.kernel
        ... def swap_kernel(x):
        ...     slot = fx.make_smem_tensor(1, x.dtype)
        ...     slot[0] = x[fx.block_idx.x]
        ...     cluster_barrier()
        ...     x[fx.block_idx.x] = cluster_load(fx.get_iter(slot), cluster_rank() ^ 1)
        ...     cluster_barrier()  # no block may end while another reads its shared memory
        >>> @flyc.jit
        ... def swap(x):
        ...     swap_kernel(x).launch(grid=4, cluster=2)
        >>> swap(x := torch.arange(4.0))
        >>> x
        tensor([1., 0., 3., 2.])
    """
    element, lanes = value_type(dtype or as_pointer(pointer, "cluster_load(pointer=...)").dtype)
    if element.width * (lanes or 1) not in (32, 64, 128):
        raise TypeError(f"cluster_load reads 4, 8 or 16 bytes, got {lanes or 1} x {element.__name__}")
    (remote,) = cluster.MapShared()(address_in(AddressSpace.Shared, pointer, "cluster_load"), Int32(block)._ir())
    loaded = cluster.ClusterLoad(element.width * (lanes or 1) // 32)(remote)
    vector = Vector.from_elements(map(Int32, loaded)).bitcast(element)
    return vector if lanes else vector[0]


def grid_dependency_wait() -> None:
    """Wait until the kernel before this one in the stream is complete, and its writes are visible.

    A kernel launched with ``dependent=True`` may start before that, which is programmatic dependent launch (PDL). It
    must call this before it touches memory that earlier work uses.

    Example:
        >>> @flyc.kernel
        ... def double_kernel(x):
        ...     grid_dependency_wait()
        ...     launch_dependents()  # the next kernel sets itself up while this one runs
        ...     x[fx.thread_idx.x] *= 2
        >>> @flyc.jit
        ... def quadruple(x):
        ...     for _ in fx.range_constexpr(2):
        ...         double_kernel(x).launch(block=3, dependent=True)
        >>> quadruple(x := torch.arange(3))
        >>> x
        tensor([0, 4, 8])
    """
    sync.GridDependency("wait")()


def launch_dependents() -> None:
    """Let the next kernel start early, once every block of this one has called this or has ended.

    That kernel must be launched with ``dependent=True``. This publishes no writes: see :func:`grid_dependency_wait`.
    """
    sync.GridDependency("launch_dependents")()


def byte_permute(low: int | Integer, high: int | Integer, selector: int | Integer) -> Int32:
    """``prmt``: byte ``i`` of the ``Int32`` result is the byte of ``high:low`` that nibble ``i`` of ``selector`` names.

    A nibble of 8 or more spreads that byte's sign bit instead.

    Returns:
        The four bytes that the low 16 bits of ``selector`` choose.

    Example:
        >>> @flyc.kernel
        ... def interleave_kernel():
        ...     fx.printf("{:x}", byte_permute(0x33221100, 0x77665544, 0x5140))
        >>> @flyc.jit
        ... def interleave():
        ...     interleave_kernel().launch()
        >>> interleave()
        55114400
    """
    return Int32(*bits.BytePermute()(*(Int32(word)._ir() for word in (low, high, selector))))


def widen_e4m3(values: Vector) -> Vector:
    """``values.to(Float16)`` at one instruction a pair, for a multiple of four ``Float8E4M3FN``.

    Unlike ``.to``, it spends nothing on giving a NaN the same bits on every target.

    Returns:
        A vector of as many ``Float16``.

    Raises:
        TypeError: for any other vector.
    """
    if not isinstance(values, Vector) or values.dtype is not Float8E4M3FN or len(values) % 4:
        raise TypeError(f"widen_e4m3 takes a vector of Float8E4M3FN whose length is a multiple of 4, got {values!r}")
    return Vector(fp8.WidenFp8("e4m3", len(values))(values._ir())[0], values.shape, Float16)
