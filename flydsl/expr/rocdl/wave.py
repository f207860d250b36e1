"""Waits, barriers, and hints for the instruction scheduler."""

from __future__ import annotations

from ...ir import builder
from ...isa import wave
from .. import enum, gpu
from ..nvvm.operands import static_count

__all__ = [
    "SyncScope", "asyncmark", "disable_xdl_arb_stall", "iglp_opt", "s_barrier", "s_nop", "s_setprio", "s_waitcnt",
    "sched_barrier", "sched_dsrd", "sched_dswr", "sched_group_barrier", "sched_mfma", "sched_vmem", "wait_asyncmark",
]  # fmt: skip

mask_mfma, mask_vmem_rd, mask_dsrd, mask_dswr = 0x8, 0x20, 0x100, 0x200
_MASKS, _COUNTS = range(1 << 11), range(1 << 16)


class SyncScope(enum.SyncScope):
    """``fx.SyncScope``, and the scopes that order accesses to one address space only."""

    OneAs = "one-as"
    AgentOneAs = "agent-one-as"
    WorkgroupOneAs = "workgroup-one-as"
    WavefrontOneAs = "wavefront-one-as"
    SingleThreadOneAs = "singlethread-one-as"


def _on_amd(what: str) -> bool:
    return builder.current_kernel(what).trace.target.is_amd


def s_waitcnt(
    bitfield: int | None = None, *, vmcnt: int | None = None, lgkmcnt: int | None = None, expcnt: int | None = None
) -> None:
    """Wait until the wave has at most so many accesses in flight. ``s_waitcnt(0)`` waits for all. NVIDIA ignores it.

    Args:
        bitfield: the instruction's own encoding of the three counts.
        vmcnt: accesses to global memory, loads into LDS among them.
        lgkmcnt: accesses to LDS.
        expcnt: exports.

    Raises:
        TypeError: if there is both a bitfield and a count.
        ValueError: if a count is out of range.
    """
    if bitfield is not None:
        if (vmcnt, lgkmcnt, expcnt) != (None, None, None):
            raise TypeError("s_waitcnt takes a bitfield or named counters, not both")
        bits = static_count(bitfield, "s_waitcnt's bitfield", range(1 << 16))
        vmcnt, lgkmcnt, expcnt = bits & 15 | bits >> 14 << 4, bits >> 8 & 15, bits >> 4 & 7
    given = (
        ("vmcnt", vmcnt, wave.MAX_VMCNT),
        ("lgkmcnt", lgkmcnt, wave.MAX_LGKMCNT),
        ("expcnt", expcnt, wave.MAX_EXPCNT),
    )
    counts = [most if count is None else static_count(count, name, range(most + 1)) for name, count, most in given]
    if _on_amd("s_waitcnt"):
        wave.WaitCount(*counts)()


def asyncmark() -> None:
    """Close the group of ``cdna4``'s asynchronous loads that the wave has issued since the last one."""
    wave.AsyncMark()()


def wait_asyncmark(count: int = 0) -> None:
    """Wait until at most ``count`` of the wave's groups are in flight. Other waves' loads need a barrier too.

    Raises:
        ValueError: if an argument is not a static int in range.
    """
    wave.WaitAsyncMark(static_count(count, "count", _COUNTS))()


def s_barrier() -> None:
    """``fx.barrier()`` without its waits: loads into LDS stay in flight, unless :func:`s_waitcnt` comes first."""
    if _on_amd("s_barrier"):
        wave.BareBarrier()()
    else:
        gpu.barrier()


def s_setprio(priority: int) -> None:
    """Set the wave's ``priority``, 0 to 3, among those that share its SIMD. Of 4 to 15, the low two bits count.

    Raises:
        ValueError: if it is not a static int under 16.
    """
    wave.SchedulingHint("s.setprio", (static_count(priority, "a priority", range(16)),))()


def s_nop(count: int) -> None:
    """Idle for ``count + 1`` wait states, at most 16.

    Raises:
        ValueError: if ``count`` is not a static int from 0 to 15.
    """
    wave.SchedulingHint("s.nop", (static_count(count, "s_nop's count", range(16)),))()


def iglp_opt(variant: int) -> None:
    """Have LLVM interleave this block's MFMAs with its other instructions, by its strategy number ``variant``.

    Raises:
        ValueError: if that is not a static 0, 1, 2 or 3.
    """
    wave.SchedulingHint("iglp.opt", (static_count(variant, "iglp_opt's strategy", range(4)),))()


def disable_xdl_arb_stall() -> None:
    """A hint for later GPUs than gfx950, which does nothing here."""


def sched_barrier(mask: int) -> None:
    """Let only the kinds of instruction in ``mask`` be moved across this point.

    If accesses to LDS may not, a lane of an AMD wave then sees what the others stored there before. ``mask_mfma``,
    ``mask_vmem_rd``, ``mask_dsrd`` and ``mask_dswr`` name the bits for MFMAs, for reads of global memory, and for reads
    and writes of LDS.

    Raises:
        ValueError: if an argument is not a static int in range.
    """
    wave.SchedulingHint("sched.barrier", (static_count(mask, "a scheduling mask", _MASKS),))()


def sched_group_barrier(mask: int, size: int, group_id: int) -> None:
    """Ask for ``size`` instructions of the kinds in ``mask`` next, in the pipeline that ``group_id`` numbers.

    Raises:
        ValueError: if an argument is not a static int in range.
    """
    counts = static_count(size, "a group's size", _COUNTS), static_count(group_id, "group_id", _COUNTS)
    wave.SchedulingHint("sched.group.barrier", (static_count(mask, "a scheduling mask", _MASKS), *counts))()


def sched_mfma(cnt: int) -> None:
    """Have the compiler schedule ``cnt`` MFMAs next. The errors are as for :func:`sched_group_barrier`."""
    sched_group_barrier(mask_mfma, cnt, 0)


def sched_vmem(cnt: int) -> None:
    """Have the compiler schedule ``cnt`` reads of global memory next. The errors are as for
    :func:`sched_group_barrier`.
    """
    sched_group_barrier(mask_vmem_rd, cnt, 0)


def sched_dsrd(cnt: int) -> None:
    """Have the compiler schedule ``cnt`` reads of LDS next. The errors are as for :func:`sched_group_barrier`."""
    sched_group_barrier(mask_dsrd, cnt, 0)


def sched_dswr(cnt: int) -> None:
    """Have the compiler schedule ``cnt`` writes to LDS next. The errors are as for :func:`sched_group_barrier`."""
    sched_group_barrier(mask_dswr, cnt, 0)
