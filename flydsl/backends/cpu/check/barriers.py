"""Meetings of threads: how they pass clocks on, and that a block's barrier is reached by all."""

from ctypes import sizeof

from ....ir.llvm import Code, Record, Val
from ..runtime import routine
from ..state import Rendezvous
from .clocks import refer, release
from .shadow import BLOCK, CLUSTER, GRID, NAMED, WARPS, Observer, Pool, Strand

_PARTIAL = "only some threads of the block reach this barrier"


@routine("ptr ptr", "ptr")
def pool_of(code: Code, thread: Val, meeting: Val) -> None:
    me = Observer(thread)
    for known, pool in (
        (me.warp.meeting, lambda: me.pool(WARPS + me.thread.linear // me.launch.warp_size)),
        (me.block.everyone, lambda: me.pool(BLOCK)),
        (me.group.cluster, lambda: me.pool(CLUSTER, whole_group=True)),
        (me.group.grid, lambda: me.pool(GRID, whole_group=True)),
    ):
        with code.when(meeting.eq(known.address)):
            code.ret(pool())
    code.ret(me.pool(NAMED + (meeting.to("i64") - me.block.barriers.address.to("i64")) // sizeof(Rendezvous)))


@routine("ptr ptr i1")
def attend(code: Code, thread: Val, address: Val, learns: Val) -> None:
    strand, pool = Observer(thread).strand, Record(Pool, address)
    release(code, thread, address)
    with code.when(learns):
        strand.next_waiting, pool.waiting, strand.is_waiting = pool.waiting, strand.address, 1


@routine("ptr ptr")
def adjourn(code: Code, thread: Val, address: Val) -> None:
    """Give a pool's vector to the threads that waited for it, and empty the pool."""
    pool = Record(Pool, address)
    with code.forever() as end:
        code.branch(pool.waiting.ne(0), end)
        strand = Record(Strand, pool.waiting)
        refer(code, thread, strand.clock.pointer("vector"), pool.vector)
        pool.waiting, strand.is_waiting, strand.needs_everyone = strand.next_waiting, 0, 0
    refer(code, thread, pool.pointer("vector"), 0)


@routine("ptr ptr")
def adjourn_for(code: Code, thread: Val, pool: Val) -> None:
    """The same, unless a lane that went on before this one has done it."""
    me = Observer(thread)
    with code.when(me.strand.is_waiting.ne(0)):
        adjourn(code, thread, pool)


@routine("ptr")
def reach_block_barrier(code: Code, thread: Val) -> None:
    me = Observer(thread)
    everyone, threads = me.block.everyone, me.launch.block_threads
    with code.when(everyone.expected < threads), code.loop(threads) as i:
        peer = me.peer(me.block.rank * threads + i)
        with code.when(peer.thread.done.ne(0)):
            _refuse(me, peer, "exit from the kernel")
    with code.when(everyone.arrived > 0):
        peer = Observer(everyone.latest)
        with code.when(peer.strand.needs_everyone.ne(0) & peer.thread.site.ne(me.thread.site)):
            _refuse(peer, me, "barrier")
    me.strand.needs_everyone = 1


@routine("ptr")
def skip_block_barrier(code: Code, thread: Val) -> None:
    """The thread is about to exit."""
    me = Observer(thread)
    with code.when(me.block.everyone.arrived > 0):
        peer = Observer(me.block.everyone.latest)
        with code.when(peer.strand.needs_everyone.ne(0)):
            _refuse(peer, me, "exit from the kernel")


def _refuse(waiter: Observer, absent: Observer, did: str) -> None:
    waiter.blame(did, absent.thread.site, absent.number)
    waiter.fail(_PARTIAL)
