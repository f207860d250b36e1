"""Happens-before through atomics and fences, which is the only kind that leads from one group to another.

They leave clocks as they are, and build a graph. An address has a sequence of releases; a release has a snapshot of its
thread's clock, which covers some acquires; and an acquire points into a sequence. The graph is searched only for an
access that a clock alone does not order.
"""

from ctypes import sizeof

from ....ir.llvm import Code, Record, Val
from ....isa.instruction import Scope
from ..runtime import routine
from . import clocks
from .clocks import time_in, vector_at
from .shadow import (
    IN_FLIGHT,
    Acquire,
    Cell,
    Clock,
    Finding,
    Lead,
    Observer,
    Release,
    Snapshot,
    assign,
    each_link,
    rewind,
)


@routine("ptr i64 i64 i64 i64", "i64")
def distance(code: Code, thread: Val, group: Val, a: Val, other_group: Val, b: Val) -> None:
    """The narrowest scope that holds two threads."""
    launch = Observer(thread).launch
    with code.when(group.ne(other_group)):
        code.ret(Scope.DEVICE)
    block, warp = launch.block_threads, launch.warp_size
    with code.when((a // block).ne(b // block)):
        code.ret(launch.cooperative.ne(0).select(code.const("i64", Scope.DEVICE), Scope.CLUSTER))
    with code.when((a % block // warp).ne(b % block // warp)):
        code.ret(Scope.BLOCK)
    code.ret(a.ne(b).select(code.const("i64", Scope.WARP), Scope.THREAD))


# Building the graph


@routine("ptr", "ptr")
def take_snapshot(code: Code, thread: Val) -> None:
    me = Observer(thread)
    shadow, vector = me.shadow, vector_at(me.clock.vector)
    with code.when(vector.lasting_copy.eq(0)):
        vector.lasting_copy = clocks.new_vector(code, thread, shadow.lasting.address)
        clocks.join_vectors(me, vector_at(vector.lasting_copy), vector)
    snapshot = me.new(Snapshot, shadow.lasting)
    assign(snapshot.clock, me.clock)
    snapshot.clock.vector, snapshot.group, snapshot.acquires = vector.lasting_copy, me.group.number, shadow.acquires
    me.clock.time += 1
    code.ret(snapshot.address)


@routine("ptr ptr i64")
def acquire_from(code: Code, thread: Val, release: Val, scope: Val) -> None:
    me = Observer(thread)
    latest = Record(Acquire, me.strand.last_acquire)
    with code.when(latest.address.ne(0)), code.when(latest.release.eq(release) & (latest.scope >= scope)):
        code.ret()  # the thread is spinning
    acquire = me.new(Acquire, me.shadow.lasting)
    acquire.release, acquire.scope, acquire.next = release, scope, me.shadow.acquires
    acquire.group, acquire.thread, acquire.time = me.group.number, me.number, me.clock.time
    me.shadow.acquires = me.strand.last_acquire = acquire.address


@routine("ptr ptr i64 i1")
def read_from(code: Code, thread: Val, cell: Val, scope: Val, acquires: Val) -> None:
    """An atomic reads. What it does not acquire itself, a later fence may."""
    me, release = Observer(thread), Record(Cell, cell).release
    with code.when(release.eq(0)):
        code.ret()
    with code.when(acquires):
        acquire_from(code, thread, release, scope)
        code.ret()
    latest = Record(Acquire, me.strand.seen)
    with code.when(latest.address.ne(0)), code.when(latest.release.eq(release) & (latest.scope >= scope)):
        code.ret()
    seen = me.new(Acquire, me.shadow.passing)
    seen.release, seen.scope, seen.next, me.strand.seen = release, scope, latest.address, seen.address


@routine("ptr ptr ptr i64")
def publish(code: Code, thread: Val, address: Val, snapshot: Val, scope: Val) -> None:
    me, cell = Observer(thread), Record(Cell, address)
    release = me.new(Release, me.shadow.lasting)
    release.snapshot, release.previous, release.scope, release.narrowest = snapshot, cell.release, scope, scope
    with code.when(cell.release.ne(0)):
        release.narrowest = code.intrinsic("smin", scope, Record(Release, cell.release).narrowest)
    cell.release, me.shadow.has_released = release.address, 1


@routine("ptr ptr i64 i1 i1")
def write_to(code: Code, thread: Val, address: Val, scope: Val, releases: Val, has_read: Val) -> None:
    """An atomic writes. It carries the thread's earlier fences, or with ``releases`` all that the thread has done."""
    me, cell = Observer(thread), Record(Cell, address)
    with code.when(~has_read & cell.release.ne(0)):  # another thread's store ends the sequence
        last = Record(Snapshot, Record(Release, cell.release).snapshot)
        cell.release = (last.group.eq(me.group.number) & last.clock.thread.eq(me.number)).select(cell.release, 0)
    with code.when(releases):
        publish(code, thread, address, take_snapshot(code, thread), scope)
        code.ret()
    wider = code.variable("ptr", 0)
    with code.loop(scope + 1) as i:
        snapshot = me.strand.fences[scope - i]
        with code.when(snapshot.ne(wider.get())):
            publish(code, thread, address, snapshot, scope - i)
        wider.set(snapshot)


@routine("ptr i64 i1 i1")
def fence(code: Code, thread: Val, scope: Val, acquires: Val, releases: Val) -> None:
    me = Observer(thread)
    with code.when(acquires):
        with each_link(Acquire, me.strand.seen) as seen:
            acquire_from(code, thread, seen.release, code.intrinsic("smin", seen.scope, scope))
        me.strand.seen = scope.eq(Scope.DEVICE).select(code.const("ptr", 0), me.strand.seen)
    with code.when(releases):
        snapshot = take_snapshot(code, thread)
        with code.loop(scope + 1) as narrower:
            me.strand.fences[narrower] = snapshot


# Searching it


@routine("ptr ptr ptr")
def add_lead(code: Code, thread: Val, release: Val, acquire: Val) -> None:
    me = Observer(thread)
    search = me.shadow.search
    lead = me.new(Lead, search.heap)
    lead.release, lead.acquire = release, acquire
    tail = Record(Lead, search.last_lead).pointer("next")
    search.first_lead.eq(0).select(search.pointer("first_lead"), tail).store(lead.address)
    search.last_lead = lead.address


@routine("ptr i64", "ptr")
def known_of(code: Code, thread: Val, group: Val) -> None:
    """The vector of all that the search has found in a group."""
    search = Observer(thread).shadow.search
    finding = Record(Finding, search.findings + group * sizeof(Finding))
    with code.when(finding.search.ne(search.number)):
        finding.search, finding.vector = search.number, clocks.new_vector(code, thread, search.heap.address)
    code.ret(finding.vector)


def _covers(me: Observer, clock: Record, acquire: Record) -> Val:
    return time_in(me, clock, acquire.thread) >= acquire.time


@routine("ptr ptr")
def aim(code: Code, thread: Val, address: Val) -> None:
    """Have the search start from the acquires that a clock covers. It goes on if it started from none but those."""
    me, clock = Observer(thread), Record(Clock, address)
    search, acquires, version = me.shadow.search, me.shadow.acquires, vector_at(clock.vector).version
    asker = search.asker
    is_same = asker.thread.eq(clock.thread) & asker.time.eq(clock.time) & search.version.eq(version)
    with code.when(is_same & search.acquires.eq(acquires) & search.number.ne(0)):
        code.ret()
    assign(asker, clock)
    search.version, search.acquires = version, acquires
    with each_link(Acquire, acquires) as acquire, code.when(acquire.searched_by.eq(search.number)):
        search.number = _covers(me, clock, acquire).select(search.number, 0)
    with code.when(search.number.eq(0)):
        search.number = code.emit("i64", f"atomicrmw add {me.ledger.pointer('searches')}, i64 1 monotonic") + 1
        search.first_lead = 0
        rewind(search.heap)
    with each_link(Acquire, acquires) as acquire:
        is_new = acquire.searched_by.ne(search.number)
        with code.when(is_new & _covers(me, clock, acquire)):
            acquire.searched_by = search.number
            add_lead(code, thread, acquire.release, acquire.address)


@routine("ptr", "i1")
def follow_lead(code: Code, thread: Val) -> None:
    """Visit one release. Returns whether there was any left."""
    me = Observer(thread)
    search = me.shadow.search
    lead = Record(Lead, search.first_lead)
    with code.when(lead.address.eq(0)):
        code.ret(0)
    search.first_lead = lead.next
    release, by = Record(Release, lead.release), Record(Acquire, lead.acquire)
    with code.when(by.scope.eq(Scope.DEVICE) & release.narrowest.eq(Scope.DEVICE)):  # so all acquires find the same
        with code.when(
            release.searched_by.eq(search.number)
        ):  # other workers may overwrite this, which costs only time
            code.ret(1)
        release.searched_by = search.number
    snapshot = Record(Snapshot, release.snapshot)
    clock, known = snapshot.clock, vector_at(known_of(code, thread, snapshot.group))
    apart = distance(code, thread, snapshot.group, clock.thread, by.group, by.thread)
    with code.when((apart <= release.scope) & (apart <= by.scope) & (known.times[clock.thread] < clock.time)):
        with each_link(Acquire, snapshot.acquires) as acquire:
            is_new = known.times[acquire.thread] < acquire.time
            with code.when(is_new & _covers(me, clock, acquire)):
                add_lead(code, thread, acquire.release, acquire.address)
        clocks.join_vectors(me, known, vector_at(clock.vector))
        clocks.raise_own_times(me, known, clock)
    with code.when(release.previous.ne(0)):
        add_lead(code, thread, release.previous, by.address)
    code.ret(1)


@routine("ptr ptr i64 i64 i32", "i1")
def leads_to(code: Code, thread: Val, clock: Val, group: Val, component: Val, time: Val) -> None:
    """Whether atomics order a time in some group before a clock of this one."""
    aim(code, thread, clock)
    known = vector_at(known_of(code, thread, group))
    with code.forever() as end:
        code.branch(known.times[component] < time, end)
        code.branch(follow_lead(code, thread), end)
    code.ret(known.times[component] >= time)


@routine("ptr")
def catch_up(code: Code, thread: Val) -> None:
    """Add to the thread's clock what atomics have told it of its own group."""
    me = Observer(thread)
    with code.when(me.shadow.acquires.ne(0)):
        leads_to(code, thread, me.clock.address, me.group.number, me.number, IN_FLIGHT)
        mine = vector_at(clocks.unshare(code, thread, me.clock.pointer("vector")))
        clocks.join_vectors(me, mine, vector_at(known_of(code, thread, me.group.number)))
