"""Asynchronous copies from global to shared memory."""

from dataclasses import dataclass

from ..ir.llvm import Val
from .instruction import Access, Instruction, Machine, Ptx, Queue, register


@register
@dataclass(frozen=True)
class CpAsync(Instruction):
    """Operands: destination, source, and how many bytes to read. The rest of ``size`` is filled with zeros."""

    name = "cp_async"
    size: int

    def ptx(self, code: Ptx, destination: Val, source: Val, read: Val) -> None:
        cache = "cg" if self.size == 16 else "ca"
        code.asm(f"cp.async.{cache}.shared.global [$0], [$1], {self.size}, $2;", destination, source, read)

    def model(self, m: Machine, destination: Val, source: Val, read: Val) -> None:
        m.compute(self._issue, "void", destination, source, read)

    def _issue(self, m: Machine, destination: Val, source: Val, read: Val) -> None:
        m.require((read >= 0) & (read <= self.size), f"a cp.async of {self.size} bytes cannot read {{}}", read)
        with m.when(read > 0):
            m.memory(source, read.to("i64"), self.size)
        target = m.shared(destination, self.size, self.size)
        m.fill(m.touch(target, self.size, Access.ASYNC_WRITE), 0xFF, self.size)  # undefined until the wait
        m.defer(Queue.CP_ASYNC, self._complete, target, source.to("ptr"), read.to("i64"))

    def _complete(self, m: Machine, target: Val, source: Val, read: Val) -> None:
        m.fill(m.touch(target, self.size, Access.LANDING), 0, self.size)
        m.move(target, source, read)


@register
@dataclass(frozen=True)
class CpAsyncCommit(Instruction):
    name = "cp_async_commit"

    def ptx(self, code: Ptx) -> None:
        code.asm("cp.async.commit_group;")

    def model(self, m: Machine) -> None:
        m.commit(Queue.CP_ASYNC)


@register
@dataclass(frozen=True)
class CpAsyncWait(Instruction):
    name = "cp_async_wait"
    pending: int

    def ptx(self, code: Ptx) -> None:
        code.asm(f"cp.async.wait_group {self.pending};")

    def model(self, m: Machine) -> None:
        m.drain(Queue.CP_ASYNC, self.pending)
