"""A thread that also tells the checker what it does."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from ....ir.llvm import Operand, Record, Val
from ....isa.instruction import WAVE, Access, Instruction, Queue, Results
from ..machine import CpuThread
from ..state import SLOT
from . import accesses, clocks, shadow


class CheckedThread(CpuThread):
    prefix = "checked"
    _meetings_order = True

    def enter(self) -> None:
        clocks.begin(self, self.me)

    def leave(self) -> None:
        """To exit is to arrive at the meetings that no longer wait for the thread."""
        state = self.state
        self.commit(Queue.BULK)
        self.drain(Queue.BULK, 0)
        meetings = [state.warp.meeting, state.block.everyone, state.group.cluster]
        before = [(meeting, self._clock_of(meeting), meeting.generation) for meeting in meetings]
        for _, clock, _ in before:
            clocks.release(self, self.me, clock)
        super().leave()
        for meeting, clock, generation in before:
            with self.when(meeting.generation.ne(generation)):
                clocks.adjourn(self, self.me, meeting.address, clock)
        accesses.check_exit(self, self.me)
        accesses.report_blank(self, self.me)

    def touch(self, place: Val, size: Operand, access: Access) -> Val:
        accesses.TOUCH[access](self, self.me, place, size)
        return place

    # Meetings

    def instruction(self, instruction: Instruction, operands: Sequence[Val]) -> Results:
        self._meetings_order = instruction.orders_lanes or self.warp_size == WAVE
        results = super().instruction(instruction, operands)
        self._meetings_order = True
        return results

    def _clock_of(self, meeting: Record) -> Val:
        return clocks.meeting_clock(self, self.me, meeting.address)

    def _arrive(self, meeting: Record, what: str | None, action: Operand) -> None:
        if not self._meetings_order:
            return super()._arrive(meeting, what, action)
        clock = self._clock_of(meeting)
        clocks.attend(self, self.me, clock, bool(what))
        super()._arrive(meeting, what, action)
        clocks.adjourn(self, self.me, meeting.address, clock)

    def first_active(self, value: Val) -> Val:
        clock = clocks.Observer(self.me).meeting(shadow.ACTIVE_LANES + self.thread.linear // self.warp_size)
        clocks.release(self, self.me, clock)
        offer = super().first_active(value)
        clocks.acquire(self, self.me, clock)
        return offer

    def signal(self, barrier: Val, ends_phase: Val) -> None:
        clocks.signal(self, self.me, barrier, ends_phase)

    def observe(self, barrier: Val) -> None:
        clocks.observe(self, self.me, barrier)

    def order(self, ordering: str) -> None:
        """Whatever its address and its scope, an acquire follows all of the group's releases so far."""
        clock = clocks.Observer(self.me).meeting(shadow.ATOMICS, whole_group=True)
        if ordering not in ("relaxed", "release"):
            clocks.acquire(self, self.me, clock)
        if ordering not in ("relaxed", "acquire"):
            clocks.release(self, self.me, clock)

    # Asynchronous work

    def fence_proxy(self) -> None:
        clocks.fence_proxy(self, self.me)

    def _enqueue(self, owner: Record, queue: Queue, function: Val, payload: Val, size: int) -> None:
        if queue not in (Queue.BULK, Queue.WGMMA):  # the others do not read shared memory
            return super()._enqueue(owner, queue, function, payload, size)
        clock = self._clock_of(self.state.warp.meeting) if queue is Queue.WGMMA else clocks.Observer(self.me).clock
        longer = self.alloca(f"[{clocks.REPLAY_HEADER + size} x i8]")
        for i, value in enumerate([function, clocks.snapshot(self, self.me, clock), owner.address]):
            (longer + SLOT * i).store(value)
        self.move(longer + clocks.REPLAY_HEADER, payload, size)
        replay = self._function("replay", ["ptr"], "void", _replay)
        super()._enqueue(owner, queue, replay, longer, clocks.REPLAY_HEADER + size)

    def transfer(self, wakes: Val, body: Callable[..., None], *values: Val) -> None:
        super().transfer(wakes, _Landing(body).land, wakes, *values)


def _replay(m: CheckedThread, payload: Val) -> None:
    clocks.replay(m, m.me, payload)


@dataclass(frozen=True)
class _Landing:
    """A transfer, whose writes are those of its mbarrier and not of a thread."""

    body: Callable[..., None]

    def land(self, m: CheckedThread, barrier: Val, *values: Val) -> None:
        clocks.begin_landing(m, m.me, barrier)
        self.body(m, *values)
        clocks.Observer(m.me).shadow.landing = 0
