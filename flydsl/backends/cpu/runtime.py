"""The native routines that kernels call on the CPU: faults, checks on memory, meetings and deferred work."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

from ...ir.llvm import Code, Module, Operand, Record, Val
from ...isa.instruction import Queue
from ..host import MAX_DETAILS
from .state import POLLS_KEPT, RANK_SHIFT, Backlog, Block, Deferred, Group, Launch, Rendezvous, Thread, Warp

ANY_TAG = -1
FOREVER = 2**62
_NULL_PAGE = 4096


class ThreadState:
    """The records that a thread can reach."""

    def __init__(self, address: Val) -> None:
        self.address, self.thread = address, Record(Thread, address)

    warp = property(lambda self: Record(Warp, self.thread.warp))
    block = property(lambda self: Record(Block, self.thread.block))
    group = property(lambda self: Record(Group, self.thread.group))
    launch = property(lambda self: Record(Launch, self.thread.launch))

    def offset_of(self, place: Val) -> Val:
        """From the start of the group's shared memory."""
        return place.to("i64") - self.group.shared.to("i64")

    def is_shared(self, place: Val) -> Val:
        offset = self.offset_of(place)
        return (offset >= 0) & (offset < self.launch.cluster_blocks * self.launch.shared_stride)

    def span(self, index: Val) -> tuple[Val, Val]:
        """Where one of the call's arguments starts and ends."""
        bounds = self.launch.spans + 16 * index
        return bounds.load("i64"), (bounds + 8).load("i64")

    def require(self, condition: Val, message: str, *details: Operand) -> None:
        with self.address.code.when(~condition):
            self.fail(message, *details)

    def fail(self, message: str | Val, *details: Operand) -> None:
        code = self.address.code
        text = code.string(message) if isinstance(message, str) else message
        fault(code, self.address, text, *details, *[0] * (MAX_DETAILS - len(details)))
        code.terminate("unreachable")


class Routine:
    """A function of the runtime library. Calling this object emits a call to it."""

    ALL: list[Routine] = []  # noqa: RUF012

    def __init__(self, body: Callable[..., None], result: str, parameters: str) -> None:
        self.symbol, self._body = f"flydsl_{body.__name__}", body
        self._result, self._parameters = result, parameters.split()
        self.ALL.append(self)

    def __call__(self, code: Code, *arguments: Operand) -> Val:
        values = [code.const(type, value) for type, value in zip(self._parameters, arguments, strict=True)]
        return code.call(self._result, self.symbol, *values)

    def define(self, module: Module) -> None:
        with Code(module, self.symbol, self._parameters, self._result, tail="noinline nounwind") as code:
            self._body(code, *code.arguments)


def routine(parameters: str, result: str = "void") -> Callable[[Callable[..., None]], Routine]:
    return lambda body: Routine(body, result, parameters)


@routine("ptr ptr" + " i64" * MAX_DETAILS)
def fault(code: Code, thread: Val, message: Val, *details: Val) -> None:
    """Record what went wrong, and abandon the group."""
    group = ThreadState(thread).group
    group.culprit, group.message = thread, message
    for i, detail in enumerate(details):
        group.details[i] = detail
    code.call("void", "_longjmp", group.escape.address, code.const("i32", 1))


@routine("ptr i64", "ptr")
def frame(code: Code, thread: Val, size: Val) -> None:
    """Memory for a thread's coroutine."""
    state, size = ThreadState(thread), (size + 63) & -64
    group, launch = state.group, state.launch
    with code.when(group.frames.eq(0)):
        group.frames = code.call("ptr", "aligned_alloc", 64, size * launch.block_threads * launch.cluster_blocks)
        state.require(group.frames.ne(0), "there is no memory for {} bytes of registers in each thread", size)
    code.ret(group.frames + size * (state.block.rank * launch.block_threads + state.thread.linear))


# Memory


@routine("ptr i64 i64 i64", "ptr")
def shared_access(code: Code, thread: Val, address: Val, size: Val, align: Val) -> None:
    state = ThreadState(thread)
    launch, owner = state.launch, address.ashr(RANK_SHIFT)
    mapped = (owner > 0) & (owner <= launch.cluster_blocks)
    offset = mapped.select(address & (1 << RANK_SHIFT) - 1, address)
    block = Record(Block, mapped.select(state.group.blocks[owner - 1].address, state.thread.block))
    message = "out-of-bounds access of {} bytes at offset {} of shared memory, which has {} bytes"
    state.require((offset >= 0) & (offset <= launch.shared_bytes - size), message, size, offset, launch.shared_bytes)
    message = "misaligned access at offset {} of shared memory: it must be a multiple of {}"
    state.require((offset & align - 1).eq(0), message, offset, align)
    message = "access to the shared memory of block {} of the cluster, which has exited"
    state.require(~mapped | (block.everyone.expected > 0), message, block.rank)
    code.ret(block.shared + offset)


@routine("ptr i64 i64 i64 i64")
def global_access(code: Code, thread: Val, root: Val, address: Val, size: Val, align: Val) -> None:
    """The access must lie in the argument that holds ``root``, or in any argument if none does."""
    state = ThreadState(thread)
    launch = state.launch
    found = code.variable("i1", (launch.span_count < 0) & (address >= _NULL_PAGE))
    with code.loop(launch.span_count) as i:
        start, end = state.span(i)
        inside = (address >= start) & (address <= end - size)
        with code.when((root >= start) & (root < end)):
            message = "out-of-bounds access of {} bytes at byte {} of a tensor that spans {} bytes"
            state.require(inside, message, size, address - start, end - start)
        found.set(found.get() | inside)
    state.require(found.get(), "out-of-bounds access of {} bytes at {:#x}, which is in no argument", size, address)
    message = "misaligned access of {} bytes at {:#x}: the address must be a multiple of {}"
    state.require((address & align - 1).eq(0), message, size, address, align)


# Meetings


def _settle(code: Code, meeting: Record) -> None:
    with code.when((meeting.arrived > 0) & (meeting.arrived >= meeting.expected)):
        with code.when(meeting.action.ne(0)):
            code.call("void", meeting.action, meeting.latest)
        meeting.arrived, meeting.generation = 0, meeting.generation + 1


@routine("ptr ptr ptr ptr")
def arrive(code: Code, thread: Val, address: Val, action: Val, waits_for: Val) -> None:
    """Join a meeting. If ``waits_for`` describes it, the thread's next suspension lasts until it is over."""
    state, meeting = ThreadState(thread), Record(Rendezvous, address)
    message = "the lanes of a warp have diverged: they are at different warp-wide instructions"
    state.require(meeting.arrived.eq(0) | meeting.action.eq(action), message)
    with code.when(waits_for.ne(0)):
        me = state.thread
        me.watch, me.seen, me.waits_for = meeting.pointer("generation"), meeting.generation & 0xFF, waits_for
    meeting.action, meeting.latest, meeting.arrived = action, thread, meeting.arrived + 1
    _settle(code, meeting)


@routine("ptr")
def leave(code: Code, thread: Val) -> None:
    """A thread that exits is no longer waited for."""
    state = ThreadState(thread)
    complete(code, state.thread.backlog.address, Queue.BULK, FOREVER)
    state.thread.done = 1
    state.warp.live = state.warp.live & ~(1 << state.thread.lane)
    for meeting in (state.warp.meeting, state.block.everyone, state.group.cluster):
        meeting.expected = meeting.expected - 1
        _settle(code, meeting)


@routine("ptr i64 i64")
def note_poll(code: Code, thread: Val, address: Val, value: Val) -> None:
    """A thread spins when an atomic gives it what it gave a moment ago."""
    me = ThreadState(thread).thread
    with code.loop(POLLS_KEPT) as i, code.when(me.polled_addresses[i].eq(address)):
        me.spinning, me.polled_values[i] = me.polled_values[i].eq(value), value
        code.ret()
    oldest = me.polls % POLLS_KEPT
    me.polled_addresses[oldest], me.polled_values[oldest], me.polls = address, value, me.polls + 1


# Deferred work


@routine("ptr i64 i64", "i1")
def complete(code: Code, address: Val, tag: Val, before: Val) -> None:
    """Run and drop the calls with this tag whose serial is under ``before``. Returns whether there were any."""
    backlog = Record(Backlog, address)
    used, read, kept = backlog.used, code.variable("i64", 0), code.variable("i64", 0)
    with code.forever() as end:
        code.branch(read.get() < used, end)
        entry = Record(Deferred, backlog.entries + read.get())
        size, due = entry.size, (tag.eq(ANY_TAG) | entry.tag.eq(tag)) & (entry.serial < before)
        with code.when(due):
            owner: Any = Record(Thread, entry.thread)
            site, owner.site = owner.site, entry.site  # a fault is the issuing line's
            code.call("void", entry.body, entry.thread, entry.address + ctypes.sizeof(Deferred))
            owner.site = site
        with code.when(~due):
            code.move(backlog.entries + kept.get(), entry.address, size)
            kept.set(kept.get() + size)
        read.set(read.get() + size)
    backlog.used = kept.get()
    code.ret(kept.get() < used)


@routine("ptr ptr i64 i64 ptr ptr i64")
def defer(code: Code, thread: Val, address: Val, tag: Val, serial: Val, body: Val, values: Val, nbytes: Val) -> None:
    backlog, size = Record(Backlog, address), nbytes + ctypes.sizeof(Deferred)
    with code.when(backlog.used + size > backlog.capacity):
        complete(code, address, ANY_TAG, FOREVER)
    entry = Record(Deferred, backlog.entries + backlog.used)
    entry.size, entry.tag, entry.serial = size, tag, serial
    entry.body, entry.thread, entry.site = body, thread, Record(Thread, thread).site
    code.move(entry.address + ctypes.sizeof(Deferred), values, nbytes)
    backlog.used = backlog.used + size
