"""What the checker remembers about one group of blocks.

A *clock* is a vector of times. It has a component for each thread; one for each mbarrier, which counts the copies that
have landed on it; and a second one for each thread, the time up to which a proxy fence has covered its writes. An
access happens before whoever holds a clock that has reached the access's time in the access's component.
"""

from collections.abc import Callable
from ctypes import Structure, c_int8, c_int16, c_int32, c_int64, c_void_p, sizeof

from ....ir.target import MAX_BLOCK_THREADS
from ....isa.instruction import WARP
from ..state import Launch

IN_FLIGHT = 2**31 - 1  # the time of a write that has not landed, which no clock reaches
MAX_READS = 1 << 22  # after so many, the earlier ones are forgotten
MAX_SNAPSHOTS = 1 << 14
MBARRIERS_PER_BLOCK = 256
STRIDE = 16  # the components that are handled at once

# The clocks of a block's meetings. Those of the whole group are its first block's.
_WARPS = MAX_BLOCK_THREADS // WARP
NAMED, WARPS, ACTIVE_LANES = 0, 16, 16 + _WARPS
BLOCK, CLUSTER, GRID, ATOMICS, MEETINGS = range(ACTIVE_LANES + _WARPS, ACTIVE_LANES + _WARPS + 5)


class Event(Structure):
    """An access. ``thread`` is its number in the group."""

    _fields_ = (("site", c_void_p), ("time", c_int32), ("component", c_int16), ("thread", c_int16))


class Read(Structure):
    """A link of a list of reads, or of atomics. Lists never change, so neighbouring bytes share them."""

    _fields_ = (("event", Event), ("next", c_int32))


class Cell(Structure):
    """A byte of shared memory: its last plain write, and since then a list for each kind of access that may overlap."""

    _fields_ = (("write", Event), ("lists", c_int32 * 3), ("written", c_int8), ("unfenced", c_int8))


class Shadow(Structure):
    """While asynchronous work completes, ``issued`` is the clock it started with, or ``landing`` its mbarrier."""

    _fields_ = (
        *((name, c_void_p) for name in ("clocks", "meetings", "mbarriers", "snapshots", "cells", "reads")),
        *((name, c_void_p) for name in ("waiting", "mbarrier_numbers", "free_snapshot", "issued", "waiter")),
        *((name, c_int64) for name in ("threads", "fenced", "clock_bytes", "landing")),
        *((name, c_int64) for name in ("read_count", "mbarrier_count", "snapshot_count", "blank_offset")),
        ("blank", Event),  # the first read of a byte that nothing wrote
        ("other", Event),  # the other side of the fault
        ("other_did", c_void_p),
    )


def make_shadow(launch: Launch, allocate: Callable[[int], int]) -> Shadow:
    shadow, blocks = Shadow.from_address(allocate(sizeof(Shadow))), launch.cluster_blocks
    shadow.threads = launch.block_threads * blocks
    padded, mbarriers = -(-shadow.threads // STRIDE) * STRIDE, MBARRIERS_PER_BLOCK * blocks
    shadow.fenced, shadow.clock_bytes = padded + mbarriers, 4 * (2 * padded + mbarriers)
    shadow.clocks, shadow.meetings, shadow.mbarriers, shadow.snapshots = (
        allocate(count * shadow.clock_bytes)
        for count in (shadow.threads, blocks * MEETINGS, 2 * mbarriers, MAX_SNAPSHOTS)
    )
    shadow.cells, shadow.reads = (
        allocate(blocks * launch.shared_stride * sizeof(Cell)),
        allocate(MAX_READS * sizeof(Read)),
    )
    shadow.waiting, shadow.mbarrier_numbers = allocate(8 * shadow.threads), allocate(blocks * launch.shared_stride)
    return shadow
