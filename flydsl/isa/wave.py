"""AMD's instructions on a wave: exchanges between lanes, waits, and hints to the compiler's scheduler."""

from dataclasses import dataclass

from ..ir.llvm import Val
from .instruction import WAVE, Amdgpu, Instruction, Lanes, Machine, Ptx, Queue, register
from .warp import require_whole_warp

MAX_VMCNT, MAX_LGKMCNT, MAX_EXPCNT = 63, 15, 7


@register
@dataclass(frozen=True)
class ReadFirstLane(Instruction):
    """The word of the lowest lane that takes part."""

    name = "readfirstlane"

    def results(self) -> list[str]:
        return ["i32"]

    def amdgpu(self, code: Amdgpu, word: Val) -> Val:
        return code.amdgcn("i32", "readfirstlane.i32", word)

    def ptx(self, code: Ptx, word: Val) -> Val:
        (active,) = code.asm("activemask.b32 $0;", results=["i32"])
        first = code.intrinsic("cttz", active, code.const("i1", 0))
        return code.call("i32", "llvm.nvvm.shfl.sync.idx.i32", active, word, first, code.const("i32", 31))

    def model(self, m: Machine, word: Val) -> Val:
        return m.first_active(word.to("i64")).to("i32")


@register
@dataclass(frozen=True)
class PermlaneSwap(Instruction):
    """Seen as rows of ``row`` lanes, the odd rows of the first word change places with the even rows of the second."""

    name, only = "permlane_swap", "gfx950"
    row: int

    def results(self) -> list[str]:
        return ["i32", "i32"]

    def amdgpu(self, code: Amdgpu, x: Val, y: Val) -> list[Val]:
        no = code.const("i1", 0)
        pair = code.amdgcn("{i32, i32}", f"permlane{self.row}.swap", x, y, no, no)
        return [code.emit("i32", f"extractvalue {pair}, {i}") for i in range(2)]

    def model(self, m: Machine, x: Val, y: Val) -> list[Val]:
        return m.collective(self._swap, [x, y], results=2)

    def _swap(self, m: Machine, lanes: Lanes) -> None:
        require_whole_warp(m, lanes, f"permlane{self.row}_swap")
        with m.loop(WAVE) as lane:
            even, other = (lane & self.row).eq(0), lane ^ self.row
            lanes.give(lane, 0, even.select(lanes.operand(lane, 0), lanes.operand(other, 1)))
            lanes.give(lane, 1, even.select(lanes.operand(other, 0), lanes.operand(lane, 1)))


@register
@dataclass(frozen=True)
class WaitCount(Instruction):
    name = "s_waitcnt"
    vmcnt: int
    lgkmcnt: int
    expcnt: int

    def amdgpu(self, code: Amdgpu) -> None:
        high, low = divmod(self.vmcnt, 16)
        code.amdgcn("void", "s.waitcnt", low | self.expcnt << 4 | self.lgkmcnt << 8 | high << 14)

    def model(self, m: Machine) -> None:
        m.drain(Queue.VMEM, self.vmcnt)
        m.first_active(m.const("i64", 0))  # a wave waits as one, so its lanes now see what the others wrote


@register
@dataclass(frozen=True)
class BareBarrier(Instruction):
    """The block's barrier, with none of the waits that make memory consistent across it."""

    name = "s_barrier"

    def amdgpu(self, code: Amdgpu) -> None:
        code.amdgcn("void", "s.barrier")

    def model(self, m: Machine) -> None:
        m.meet_block()


@register
@dataclass(frozen=True)
class SchedulingHint(Instruction):
    name = "scheduling_hint"
    intrinsic: str  # "sched.barrier", "sched.group.barrier" or "s.setprio"
    arguments: tuple[int, ...]

    def amdgpu(self, code: Amdgpu) -> None:
        type = "i16" if self.intrinsic == "s.setprio" else "i32"
        code.amdgcn("void", self.intrinsic, *(code.const(type, argument) for argument in self.arguments))

    def ptx(self, code: Ptx) -> None:
        pass

    def model(self, m: Machine) -> None:
        pass
