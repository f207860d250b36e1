"""Clusters of blocks, which run together and reach each other's shared memory."""

from dataclasses import dataclass

from ..ir.llvm import Val
from ..ir.types import SHARED
from . import mbarrier
from .instruction import Access, Instruction, Machine, Ptx, register, registers


@register
@dataclass(frozen=True)
class ClusterRank(Instruction):
    name, needs = "cluster_rank", "clusters"

    def results(self) -> list[str]:
        return ["i32"]

    def ptx(self, code: Ptx) -> Val:
        return code.call("i32", "llvm.nvvm.read.ptx.sreg.cluster.ctarank")

    def model(self, m: Machine) -> Val:
        return m.index("rank").to("i32")


@register
@dataclass(frozen=True)
class ClusterBarrier(Instruction):
    name, needs = "cluster_barrier", "clusters"

    def ptx(self, code: Ptx) -> None:
        code.asm("barrier.cluster.arrive; barrier.cluster.wait;")

    def model(self, m: Machine) -> None:
        m.cluster_barrier()


@register
@dataclass(frozen=True)
class MapShared(Instruction):
    """Operands: a shared address, and the rank of the block whose copy of it is wanted."""

    name, needs = "mapa", "clusters"

    def results(self) -> list[str]:
        return [SHARED]

    def ptx(self, code: Ptx, address: Val, rank: Val) -> Val:
        (mapped,) = code.asm("mapa.shared::cluster.u32 $0, $1, $2;", address, rank, results=["i32"], pure=True)
        return mapped.to(address.type)

    def model(self, m: Machine, address: Val, rank: Val) -> Val:
        return m.in_block(address, rank)


@register
@dataclass(frozen=True)
class ClusterLoad(Instruction):
    """Load 32-bit words through an address from ``mapa``."""

    name, needs = "ld_cluster", "clusters"
    words: int

    def results(self) -> list[str]:
        return ["i32"] * self.words

    def ptx(self, code: Ptx, address: Val) -> list[Val]:
        shape, outputs = (f".v{self.words}", registers(0, self.words)) if self.words > 1 else ("", "$0")
        return code.asm(f"ld.shared::cluster{shape}.b32 {outputs}, [${self.words}];", address, results=self.results())

    def model(self, m: Machine, address: Val) -> list[Val]:
        source = m.touch(m.shared(address, 4 * self.words, 4 * self.words), 4 * self.words, Access.READ)
        return [(source + 4 * i).load("i32") for i in range(self.words)]


@register
@dataclass(frozen=True)
class ClusterStore(Instruction):
    """``st.async``. Operands: an address from ``mapa``, an mbarrier in the same block, and 1, 2 or 4 32-bit words."""

    name, needs = "st_async", "clusters"

    def ptx(self, code: Ptx, address: Val, barrier: Val, *words: Val) -> None:
        shape, inputs = (f".v{len(words)}", registers(2, len(words))) if len(words) > 1 else ("", "$2")
        name = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{shape}.b32"
        code.asm(f"{name} [$0], {inputs}, [$1];", address, barrier, *words)

    def model(self, m: Machine, address: Val, barrier: Val, *words: Val) -> None:
        signal, size = mbarrier.locate(m, barrier), 4 * len(words)
        target = m.deliver(m.shared(address, size, size), size, signal)
        for i, word in enumerate(words):
            (target + 4 * i).store(word)
        mbarrier.update(m, signal, 0, -size)
