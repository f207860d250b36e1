"""The native routines that hold each access to shared memory against the earlier ones."""

from ctypes import sizeof
from typing import Any

from ....ir.llvm import Code, Record, Val
from ....isa.instruction import Access, Queue
from ..runtime import Routine, ThreadState, routine
from ..state import Deferred, Thread
from .clocks import Observer, time_in
from .shadow import BLOCK, IN_FLIGHT, MAX_READS, Cell, Event, Read

_LISTS = {Access.READ: "read", Access.ATOMIC_READ: "atomic read", Access.ATOMIC_WRITE: "atomic write"}
_WRITES = (Access.WRITE, Access.ASYNC_WRITE)
_CONFLICTS = {
    Access.READ: [Access.ATOMIC_WRITE],
    Access.ATOMIC_WRITE: [Access.READ],
    **{access: list(_LISTS) for access in _WRITES},
}
_NAMES = {**_LISTS, Access.WRITE: "write", Access.ASYNC_WRITE: "asynchronous write"}
_OUTLIVED = "race on byte {} of shared memory: the block may exit while another block accesses it"
_UNFENCED = "TMA or wgmma reads byte {} of shared memory, but no fence_proxy_async lies between the write and this read"


class _Accessor(Observer):
    """One access: who makes it, when, and what is known to happen before it."""

    def __init__(self, code: Code, thread: Val, access: Access) -> None:
        super().__init__(thread)
        self._code, self._access, shadow = code, access, self.shadow
        self._is_async = shadow.issued.ne(0)
        self._known = self._is_async.select(shadow.issued, self.clock)
        owner = Observer(self._is_async.select(shadow.waiter, thread))
        self.event = event = code.record(Event)
        event.site, event.thread, event.component = self.thread.site, owner.number, owner.number
        event.time = IN_FLIGHT if access is Access.ASYNC_WRITE else time_in(owner.clock, owner.number)
        with code.when(shadow.landing.ne(0)):
            component = shadow.fenced - shadow.landing
            event.component, event.time = component, time_in(self.mbarrier(shadow.landing)[0], component)
        # The lists that the byte before had, and the link that it was given.
        self._seen = {kind: code.variable("i32", -1) for kind in _LISTS}
        self._link = code.variable("i32", 0)

    def cell(self, offset: Val) -> Any:
        return Record(Cell, self.shadow.cells + offset * sizeof(Cell))

    def _read(self, link: Val) -> Any:
        return Record(Read, self.shadow.reads + link.to("i64") * sizeof(Read))

    def _copy(self, event: Record, source: Record) -> None:
        self._code.move(event.address, source.address, sizeof(Event))

    def _follows(self, event: Record, clock: Val) -> Val:
        return time_in(clock, event.component.to("i64")) >= event.time

    def _require(self, condition: Val, offset: Val, other: Record, did: str, message: str = "") -> None:
        message = (
            message
            or f"race on byte {{}} of shared memory: nothing orders this {_NAMES[self._access]} and another access"
        )
        with self._code.when(~condition):
            self._copy(self.shadow.other, other)
            self.shadow.other_did = self._code.string(did)
            self.require(condition, message, offset % self.launch.shared_stride)

    def check(self, cell: Record, offset: Val) -> None:
        code, write = self._code, cell.write
        self._require(write.time.ne(IN_FLIGHT), offset, write, "asynchronous write, which is still in flight,")
        self._require(self._follows(write, self._known), offset, write, "write")
        if self._access is Access.READ:
            with code.when(self._is_async & cell.unfenced.ne(0)):
                is_fenced = self._follows(write, self._known + 4 * self.shadow.fenced)
                self._require(is_fenced, offset, write, "write", _UNFENCED)
        for kind in _CONFLICTS.get(self._access, ()):
            self._check_list(cell, offset, kind, self._known)

    def check_exit(self, cell: Record, offset: Val) -> None:
        """Only the block's own threads are sure to be done with its memory."""
        clock, write = self.meeting(BLOCK), cell.write
        is_remote = (write.thread.to("i64") // self.launch.block_threads).ne(self.block.rank)
        self._require(~is_remote | self._follows(write, clock), offset, write, "write", _OUTLIVED)
        self._check_list(cell, offset, Access.READ, clock, _OUTLIVED)

    def _check_list(self, cell: Record, offset: Val, kind: Access, clock: Val, message: str = "") -> None:
        code = self._code
        with code.when(cell.lists[kind].ne(self._seen[kind].get())):
            self._seen[kind].set(cell.lists[kind])
            link = code.variable("i32", cell.lists[kind])
            with code.forever() as end:
                code.branch(link.get().ne(0), end)
                read = self._read(link.get())
                self._require(self._follows(read.event, clock), offset, read.event, _LISTS[kind], message)
                link.set(read.next)

    def record(self, cell: Any, offset: Val) -> None:
        code, shadow, access = self._code, self.shadow, self._access
        if access not in _LISTS:
            code.fill(cell.address, 0, sizeof(Cell))
            self._copy(cell.write, self.event)
            cell.written, cell.unfenced = 1, shadow.landing.eq(0)
            return
        if access is Access.ATOMIC_WRITE:
            cell.written = 1
        with code.when(cell.written.eq(0)), code.when(shadow.blank.site.eq(0)):
            self._copy(shadow.blank, self.event)
            shadow.blank_offset = offset % self.launch.shared_stride
        with code.when(cell.lists[access].ne(self._seen[access].get())):
            self._seen[access].set(cell.lists[access])
            shadow.read_count += 1
            self._link.set(shadow.read_count.to("i32"))
            read = self._read(self._link.get())
            self._copy(read.event, self.event)
            read.next = cell.lists[access]
        cell.lists[access] = self._link.get()


def _routine_for(access: Access) -> Routine:
    def touch(code: Code, thread: Val, place: Val, size: Val) -> None:
        me = _Accessor(code, thread, access)
        start, total = me.offset_of(place), me.launch.cluster_blocks * me.launch.shared_stride
        with code.when((start < 0) | (start >= total)):  # global memory
            code.ret()
        with code.when(me.shadow.read_count + size >= MAX_READS):
            me.shadow.read_count = 0
            with code.loop(total) as offset:
                code.fill(me.cell(offset).pointer("lists"), 0, Cell.lists.size)
        with code.loop(size) as i:
            cell = me.cell(start + i)
            if access is not Access.LANDING:
                me.check(cell, start + i)
            me.record(cell, start + i)

    touch.__name__ = f"touch_{access.name.lower()}"
    return Routine(touch, "void", "ptr ptr i64")


TOUCH = {access: _routine_for(access) for access in Access}


@routine("ptr")
def check_exit(code: Code, thread: Val) -> None:
    """A ``wgmma`` that is never waited for would go unchecked, and a block's memory goes with its last thread."""
    me = _Accessor(code, thread, Access.WRITE)
    backlog, at = me.thread.backlog, code.variable("i64", 0)
    with code.forever() as end:
        code.branch(at.get() < backlog.used, end)
        entry = Record(Deferred, backlog.entries + at.get())
        with code.when(entry.tag.eq(Queue.WGMMA)):
            me.thread.site = entry.site
            me.require(code.const("i1", 0), "the thread exited with no wait for this wgmma")
        at.set(at.get() + entry.size)
    with code.when(me.block.everyone.expected.eq(0) & (me.launch.cluster_blocks > 1)):
        start = me.offset_of(me.block.shared)
        with code.loop(me.launch.shared_bytes) as i:
            me.check_exit(me.cell(start + i), start + i)


@routine("ptr")
def report_blank(code: Code, thread: Val) -> None:
    """A read of what nothing wrote waits for the group's end, since a later write would show it to be a race."""
    me = Observer(thread)
    blank = me.shadow.blank
    with code.when(me.group.cluster.expected.eq(0) & blank.site.ne(0)):
        reader = ThreadState(me.group.threads + blank.thread.to("i64") * sizeof(Thread))
        reader.thread.site = blank.site
        reader.require(
            code.const("i1", 0), "read of byte {} of shared memory, which nothing wrote", me.shadow.blank_offset
        )
