"""The memory report's side of a run: kernels log their lanes' accesses, and Python gathers them into requests.

Lanes do not run in step here. Accesses belong to one *request* if they are one warp's, by one instruction, on the same
trip of each loop around it.
"""

from __future__ import annotations

import contextlib
import ctypes
from collections.abc import Callable, Iterator, Sequence
from ctypes import CFUNCTYPE, Structure, c_int8, c_int32, c_void_p, sizeof

import numpy as np

from ...environment import Tally
from ...ir.llvm import Code, Operand, Record, Val
from ...ir.target import GPUTarget
from ...isa.instruction import Access, Instruction, Results
from . import costs
from .machine import CpuThread
from .runtime import ThreadState, routine
from .state import Group, integers, pointers, text_at

_WIDEST = 16  # the bytes that a lane moves in one instruction
_BATCH = 1 << 18  # entries that are worth a call into Python
_IS_STORE = {Access.READ: False, Access.WRITE: True, Access.ASYNC_WRITE: True}


class Entry(Structure):
    _fields_ = (
        *integers("request", "site", "address"),
        *((name, c_int8) for name in ("lane", "size", "is_shared", "is_store")),
    )


class Log(Structure):
    _fields_ = (*integers("count", "capacity"), *pointers("entries", "flush"))


def _mix(key: Val, value: Operand) -> Val:
    """A hash of the two, in 64 bits."""
    mixed = (key ^ value) * 0x2545F4914F6CDD1D
    return (mixed ^ mixed >> 32) * 0x2545F4914F6CDD1D


@routine("ptr i64 ptr i64 i64 i8")
def log_access(code: Code, thread: Val, step: Val, place: Val, size: Val, width: Val, is_store: Val) -> None:
    """The GPU moves it in pieces of ``width`` bytes, each in a request of its own."""
    me = ThreadState(thread)
    log, is_shared = Record(Log, me.group.log), me.is_shared(place)
    request = _mix(_mix(step, me.group.number), me.thread.warp.to("i64"))
    with code.loop((size + width - 1) // width) as piece:
        with code.when(log.count.eq(log.capacity)):
            grown = code.call("ptr", "realloc", log.entries, (2 * log.count + _BATCH) * sizeof(Entry))
            me.require(grown.ne(0), "the memory report has run out of memory")
            log.entries, log.capacity = grown, 2 * log.count + _BATCH
        entry, done = Record(Entry, log.entries + log.count * sizeof(Entry)), piece * width
        entry.request, entry.site, entry.lane = _mix(request, piece), me.thread.site, me.thread.lane
        entry.address = is_shared.select(me.offset_of(place), place.to("i64")) + done
        entry.size, entry.is_shared, entry.is_store = code.intrinsic("smin", size - done, width), is_shared, is_store
        log.count += 1


class CountingThread(CpuThread):
    """It logs in the kernel's own function only, so work that completes later is not counted again."""

    prefix = "counting"
    _trips: Val | None = None  # a hash of the trips of the loops around here, or None where nothing is logged
    _width = _WIDEST

    def enter(self) -> None:
        log, is_first = Record(Log, self.state.group.log), self.me.eq(self.state.group.threads)
        with self.when(is_first & (log.count >= _BATCH)):
            self.require(self.call("i32", log.flush).ne(0), "the memory report has run out of memory")
        self._trips = self.const("i64", 1)

    @contextlib.contextmanager
    def forever(self) -> Iterator[str]:
        outer = self._trips
        trip = self.variable("i64", 0)
        with super().forever() as end:
            if outer is not None:
                trip.set(trip.get() + 1)
                self._trips = _mix(outer, trip.get())
            yield end
        self._trips = outer

    def _access(self, address: Val, type: str, align: int, access: Access) -> Val:
        self._width = min(align, _WIDEST)
        return super()._access(address, type, align, access)

    def instruction(self, instruction: Instruction, operands: Sequence[Val]) -> Results:
        trips, self._trips, self._width = self._trips, self._trips if instruction.by_lanes else None, _WIDEST
        results = super().instruction(instruction, operands)
        self._trips = trips
        return results

    def compute(self, body: Callable[..., Val | None], result: str, *values: Val) -> Val:
        if self._trips is None:
            return super().compute(body, result, *values)
        value = body(self, *values)
        return Val(self, "void", "") if value is None else value

    def touch(self, place: Val, size: Operand, access: Access) -> Val:
        if self._trips is not None and access in _IS_STORE:
            log_access(self, self.me, _mix(self._trips, len(self._lines)), place, size, self._width, _IS_STORE[access])
        return place


@contextlib.contextmanager
def recording(group: Group, target: GPUTarget, tally: Tally | None) -> Iterator[None]:
    """Give a worker a log. It is emptied between groups, and at the end of a launch that has had no fault."""

    def flush() -> None:
        if log.count and tally:  # code from flyc.compile may outlive the report
            raw = (ctypes.c_byte * (log.count * sizeof(Entry))).from_address(log.entries)
            _count(np.frombuffer(raw, np.dtype(Entry)), target, tally)
        log.count = 0

    @CFUNCTYPE(c_int32)
    def try_flush() -> bool:
        with contextlib.suppress(MemoryError):
            flush()
        return not log.count

    log = Log(flush=ctypes.cast(try_flush, c_void_p))
    group.log = ctypes.addressof(log)
    try:
        yield
        flush()
    finally:
        ctypes.CDLL(None).free(c_void_p(log.entries))


def _count(entries: np.ndarray, target: GPUTarget, tally: Tally) -> None:
    kinds = entries["site"] << 2 | entries["is_shared"] << 1 | entries["is_store"]
    for kind in np.unique(kinds).tolist():
        part, site, is_shared, is_store = entries[kinds == kind], kind >> 2, kind & 2, kind & 1
        distinct, requests = np.unique(part["request"], return_inverse=True)
        accesses = requests, part["address"], part["size"].astype(int)
        cost = costs.wavefronts(*accesses, part["lane"], target) if is_shared else costs.sectors(*accesses)
        tally(text_at(site), "shared" if is_shared else "global", "store" if is_store else "load", len(distinct), *cost)
