"""Register tensors: reads of what nothing wrote, and accesses to what a ``wgmma`` in flight holds.

Each byte has a mark. The marks never leave the kernel's own function, so LLVM folds most checks away.
"""

from __future__ import annotations

from ....ir.llvm import Code, Operand, Val
from ....isa.instruction import Queue
from ..runtime import routine
from .shadow import MAX_HOLDS, Observer

BLANK = 1  # nothing has written it
LENT = 2  # a wgmma has held it since it was last written, and may still
TENSOR_SHIFT = 32


class Registers(Val):
    """An address in a register tensor, with that of its marks. ``key`` is the tensor's number, and the offset."""

    __slots__ = ("key", "marks")

    def __init__(self, address: Val, marks: Val, key: Val) -> None:
        super().__init__(address.code, address.type, address.ref)
        self.marks, self.key = marks, key

    def __add__(self, other: Operand) -> Registers:
        step = self.code.const("i64", other, keep=True).to("i64", signed=True)
        return Registers(super().__add__(step), self.marks + step, self.key + step)

    def marked(self, size: int) -> Val:
        """All the marks that the bytes from here on have."""
        return self.code.call("i8", f"llvm.vector.reduce.or.v{size}i8", self.marks.load(f"<{size} x i8>"))

    def mark(self, size: int, mark: int) -> None:
        self.marks.store(self.code.const(f"<{size} x i8>", mark))


@routine("ptr ptr i64 i64 i8")
def check_marks(code: Code, thread: Val, site: Val, key: Val, size: Val, marks: Val) -> None:
    me, offset = Observer(thread), key % (1 << TENSOR_SHIFT)
    me.thread.site = site
    message = "read of {} bytes at byte {} of a register tensor, some of which nothing wrote"
    me.require((marks & BLANK).eq(0), message, size, offset)
    with code.loop(me.strand.hold_count) as i:
        hold = me.strand.holds[i]
        with code.when((hold.serial >= me.strand.waited) & (key < hold.end) & (key + size > hold.start)):
            me.blame("wgmma", hold.site, me.number)
            me.fail("access at byte {} of a register tensor that a wgmma in flight is using", offset)


@routine("ptr i64 i64")
def lend(code: Code, thread: Val, key: Val, size: Val) -> None:
    me = Observer(thread)
    strand, slot = me.strand, code.variable("i64", me.strand.hold_count)
    with code.loop(strand.hold_count) as i:
        hold = strand.holds[i]
        with code.when((hold.serial < strand.waited) | hold.start.eq(key) & hold.end.eq(key + size)):
            slot.set(code.intrinsic("smin", slot.get(), i))
    me.require(slot.get() < MAX_HOLDS, "FLYDSL_CHECK follows up to {} fragments that wgmma is using", MAX_HOLDS)
    hold, strand.hold_count = strand.holds[slot.get()], code.intrinsic("smax", strand.hold_count, slot.get() + 1)
    hold.start, hold.end, hold.serial, hold.site = key, key + size, me.thread.committed[Queue.WGMMA], me.thread.site


@routine("ptr i64")
def take_back(code: Code, thread: Val, keep: Val) -> None:
    me = Observer(thread)
    me.strand.waited = code.intrinsic("smax", me.strand.waited, me.thread.committed[Queue.WGMMA] - keep)
