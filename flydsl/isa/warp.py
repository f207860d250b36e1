"""Exchanges between the lanes of a warp. Every lane that has not exited takes part."""

from dataclasses import dataclass

from ..ir.llvm import Val
from .instruction import WARP, Instruction, Lanes, Machine, Ptx, register


@register
@dataclass(frozen=True)
class Shuffle(Instruction):
    """Operands: a 32-bit word, and a lane or an offset. A source outside the warp gives the lane's own word."""

    name = "shuffle"
    mode: str  # "bfly", "up", "down" or "idx"

    def results(self) -> list[str]:
        return ["i32"]

    def ptx(self, code: Ptx, word: Val, source: Val) -> Val:
        clamp = 0 if self.mode == "up" else WARP - 1
        everyone = code.const("i32", -1)
        return code.call(
            "i32", f"llvm.nvvm.shfl.sync.{self.mode}.i32", everyone, word, source, code.const("i32", clamp)
        )

    def model(self, m: Machine, word: Val, source: Val) -> list[Val]:
        return m.collective(self._exchange, [word, source], results=1)

    def _exchange(self, m: Machine, lanes: Lanes) -> None:
        with m.loop(WARP) as lane:
            b = lanes.operand(lane, 1).to("i64") % WARP
            source = {"bfly": lane ^ b, "up": lane - b, "down": lane + b, "idx": b}[self.mode]
            source = ((source >= 0) & (source < WARP)).select(source, lane)
            lanes.give(lane, 0, lanes.is_live(source).select(lanes.operand(source, 0), -1))


@register
@dataclass(frozen=True)
class Ballot(Instruction):
    """Bit i of the result is lane i's predicate."""

    name = "ballot"

    def results(self) -> list[str]:
        return ["i32"]

    def ptx(self, code: Ptx, predicate: Val) -> Val:
        return code.call("i32", "llvm.nvvm.vote.ballot.sync", code.const("i32", -1), predicate)

    def model(self, m: Machine, predicate: Val) -> list[Val]:
        return m.collective(self._vote, [predicate.to("i32")], results=1)

    def _vote(self, m: Machine, lanes: Lanes) -> None:
        votes = m.variable("i32", 0)
        with m.loop(WARP) as lane, m.when(lanes.is_live(lane)):
            votes.set(votes.get() | lanes.operand(lane, 0) << lane.to("i32"))
        with m.loop(WARP) as lane:
            lanes.give(lane, 0, votes.get())


@register
@dataclass(frozen=True)
class WarpSync(Instruction):
    name = "warp_sync"

    def ptx(self, code: Ptx) -> None:
        code.asm("bar.warp.sync -1;")

    def model(self, m: Machine) -> None:
        m.collective(self._meet, [])

    def _meet(self, m: Machine, lanes: Lanes) -> None:
        pass


@register
@dataclass(frozen=True)
class Elect(Instruction):
    """True in one lane of the warp."""

    name, since = "elect", 90

    def results(self) -> list[str]:
        return ["i1"]

    def ptx(self, code: Ptx) -> Val:
        pair = code.call("{i32, i1}", "llvm.nvvm.elect.sync", code.const("i32", -1))
        return code.emit("i1", f"extractvalue {pair}, 1")

    def model(self, m: Machine) -> Val:
        (live,) = Ballot().model(m, m.const("i1", 1))
        return (live & 0 - live).eq(1 << m.index("lane").to("i32"))


def require_whole_warp(m: Machine, lanes: Lanes, name: str) -> None:
    with m.loop(WARP) as lane:
        m.require(lanes.is_live(lane), f"{name} needs all 32 lanes of the warp, but lane {{}} is not running", lane)
