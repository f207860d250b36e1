"""Happens-before: the native routines that carry clocks through barriers, mbarriers, fences and asynchronous work."""

from ctypes import sizeof

from ....ir.llvm import Code, Operand, Record, Val
from ..runtime import ThreadState, routine
from ..state import Rendezvous, Thread
from .shadow import (
    BLOCK,
    CLUSTER,
    GRID,
    MAX_SNAPSHOTS,
    MBARRIERS_PER_BLOCK,
    MEETINGS,
    NAMED,
    STRIDE,
    WARPS,
    Cell,
    Shadow,
)

REPLAY_HEADER = 24  # ahead of a deferred call's values: its function, its clock, and the thread that waits for it


class Observer(ThreadState):
    """The checker's records, as a thread reaches them."""

    def __init__(self, address: Val) -> None:
        super().__init__(address)
        self.shadow = Record(Shadow, self.group.shadow)
        self.number = (address.to("i64") - self.group.threads.to("i64")) // sizeof(Thread)
        self.clock = self.clock_of(self.number)

    def clock_of(self, number: Val) -> Val:
        return self.shadow.clocks + number * self.shadow.clock_bytes

    def meeting(self, slot: Operand, whole_group: bool = False) -> Val:
        return self.shadow.meetings + self.shadow.clock_bytes * (
            slot + (0 if whole_group else self.block.rank * MEETINGS)
        )

    def offset_of(self, place: Val) -> Val:
        """From the start of the group's shared memory."""
        return place.to("i64") - self.group.shared.to("i64")

    def mbarrier(self, number: Val) -> tuple[Val, Val]:
        """The clock of all arrivals so far, and that of the phases that are over."""
        arrived = self.shadow.mbarriers + 2 * (number - 1) * self.shadow.clock_bytes
        return arrived, arrived + self.shadow.clock_bytes


def time_in(clock: Val, component: Val) -> Val:
    return (clock + 4 * component).load("i32")


def _tick(clock: Val, component: Val) -> None:
    (clock + 4 * component).store(time_in(clock, component) + 1)


@routine("ptr ptr i64")
def join(code: Code, clock: Val, other: Val, nbytes: Val) -> None:
    with code.loop(nbytes // (4 * STRIDE)) as i:
        mine, theirs = (each + 4 * STRIDE * i for each in (clock, other))
        mine.store(code.intrinsic("smax", *(each.load(f"<{STRIDE} x i32>") for each in (mine, theirs))))


@routine("ptr")
def begin(code: Code, thread: Val) -> None:
    """The group's first thread, which runs before the others, forgets the group before."""
    me = Observer(thread)
    shadow, blocks = me.shadow, me.launch.cluster_blocks
    with code.when(me.number.eq(0)):
        code.fill(shadow.clocks, 0, shadow.threads * shadow.clock_bytes)
        code.fill(shadow.meetings, 0, blocks * MEETINGS * shadow.clock_bytes)
        code.fill(shadow.mbarriers, 0, 2 * shadow.mbarrier_count * shadow.clock_bytes)
        code.fill(shadow.cells, 0, blocks * me.launch.shared_stride * sizeof(Cell))
        code.fill(shadow.mbarrier_numbers, 0, blocks * me.launch.shared_stride)
        shadow.read_count = shadow.mbarrier_count = shadow.snapshot_count = shadow.free_snapshot = 0
    _tick(me.clock, me.number)


@routine("ptr ptr")
def release(code: Code, thread: Val, clock: Val) -> None:
    me = Observer(thread)
    join(code, clock, me.clock, me.shadow.clock_bytes)
    _tick(me.clock, me.number)


@routine("ptr ptr")
def acquire(code: Code, thread: Val, clock: Val) -> None:
    me = Observer(thread)
    join(code, me.clock, clock, me.shadow.clock_bytes)


@routine("ptr ptr", "ptr")
def meeting_clock(code: Code, thread: Val, meeting: Val) -> None:
    me = Observer(thread)
    for known, clock in (
        (me.warp.meeting, me.meeting(WARPS + me.thread.linear // me.launch.warp_size)),
        (me.block.everyone, me.meeting(BLOCK)),
        (me.group.cluster, me.meeting(CLUSTER, whole_group=True)),
        (me.group.grid, me.meeting(GRID, whole_group=True)),
    ):
        with code.when(meeting.eq(known.address)):
            code.ret(clock)
    code.ret(me.meeting(NAMED + (meeting.to("i64") - me.block.barriers.address.to("i64")) // sizeof(Rendezvous)))


@routine("ptr ptr i1")
def attend(code: Code, thread: Val, clock: Val, waits: Val) -> None:
    me = Observer(thread)
    release(code, thread, clock)
    (me.shadow.waiting + 8 * me.number).store(waits.select(clock, 0))


@routine("ptr ptr ptr")
def adjourn(code: Code, thread: Val, meeting: Val, clock: Val) -> None:
    """If a meeting has just ended, give its clock to the threads that waited there."""
    me = Observer(thread)
    with code.when(Record(Rendezvous, meeting).arrived.eq(0)):
        with code.loop(me.shadow.threads) as number:
            waits_at = me.shadow.waiting + 8 * number
            with code.when(waits_at.load("ptr").eq(clock)):
                join(code, me.clock_of(number), clock, me.shadow.clock_bytes)
                waits_at.store(code.const("ptr", 0))
        code.fill(clock, 0, me.shadow.clock_bytes)


@routine("ptr")
def fence_proxy(code: Code, thread: Val) -> None:
    """The fence covers every write that happens before it, whoever made it."""
    me = Observer(thread)
    fenced = 4 * me.shadow.fenced
    join(code, me.clock + fenced, me.clock, me.shadow.clock_bytes - fenced)
    _tick(me.clock, me.number)


# Mbarriers


@routine("ptr ptr", "i64")
def mbarrier_number(code: Code, thread: Val, barrier: Val) -> None:
    """They are numbered from 1, as they are first used."""
    me = Observer(thread)
    shadow, known = me.shadow, me.shadow.mbarrier_numbers + me.offset_of(barrier)
    with code.when(known.load("i64").eq(0)):
        has_room = shadow.mbarrier_count < MBARRIERS_PER_BLOCK * me.launch.cluster_blocks
        me.require(has_room, "FLYDSL_CHECK follows up to {} mbarriers for each block", MBARRIERS_PER_BLOCK)
        shadow.mbarrier_count += 1
        known.store(shadow.mbarrier_count)
    code.ret(known.load("i64"))


@routine("ptr ptr")
def begin_landing(code: Code, thread: Val, barrier: Val) -> None:
    me, number = Observer(thread), mbarrier_number(code, thread, barrier)
    me.shadow.landing = number
    _tick(me.mbarrier(number)[0], me.shadow.fenced - number)


@routine("ptr ptr i1")
def signal(code: Code, thread: Val, barrier: Val, ends_phase: Val) -> None:
    me = Observer(thread)
    arrived, over = me.mbarrier(mbarrier_number(code, thread, barrier))
    with code.when(me.shadow.landing.eq(0)):  # a copy vouches only for its own bytes
        release(code, thread, arrived)
    with code.when(ends_phase):
        code.move(over, arrived, me.shadow.clock_bytes)


@routine("ptr ptr")
def observe(code: Code, thread: Val, barrier: Val) -> None:
    acquire(code, thread, Observer(thread).mbarrier(mbarrier_number(code, thread, barrier))[1])


# Asynchronous reads


@routine("ptr ptr", "ptr")
def snapshot(code: Code, thread: Val, clock: Val) -> None:
    """A copy of a clock, which lasts until :func:`replay`."""
    me = Observer(thread)
    shadow = me.shadow
    with code.when(shadow.free_snapshot.eq(0)):
        message = "FLYDSL_CHECK follows up to {} asynchronous reads in flight"
        me.require(shadow.snapshot_count < MAX_SNAPSHOTS, message, MAX_SNAPSHOTS)
        shadow.free_snapshot = shadow.snapshots + shadow.snapshot_count * shadow.clock_bytes
        shadow.free_snapshot.store(code.const("ptr", 0))
        shadow.snapshot_count += 1
    copy = shadow.free_snapshot
    shadow.free_snapshot = copy.load("ptr")
    code.move(copy, clock, shadow.clock_bytes)
    _tick(me.clock, me.number)
    code.ret(copy)


@routine("ptr ptr")
def replay(code: Code, thread: Val, payload: Val) -> None:
    """Run a deferred call, whose reads last from its issue to the wait for it."""
    shadow = Observer(thread).shadow
    body, shadow.issued, shadow.waiter = ((payload + at).load("ptr") for at in range(0, REPLAY_HEADER, 8))
    code.call("void", body, thread, payload + REPLAY_HEADER)
    shadow.issued.store(shadow.free_snapshot)
    shadow.free_snapshot, shadow.issued = shadow.issued, 0
