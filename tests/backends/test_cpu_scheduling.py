"""The CPU is as unhelpful as a GPU may be: work is done late, and fresh memory is poisoned."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.expr.atom_support import poison, run, same, staged


def test_fresh_memory_is_poisoned_in_every_block():
    @flyc.kernel
    def kernel(out):
        dynamic = fx.make_view(fx.get_dyn_shared(fx.Float32), fx.make_layout(4, 1))
        for i, fresh in enumerate([fx.make_smem_tensor(4, fx.BFloat16), dynamic, fx.make_rmem_tensor(4, fx.Float16)]):
            out[fx.block_idx.x, i, None].store(fresh.load())
            fresh.fill(1)

    out = torch.zeros(40, 3, 4)
    run(kernel, out, grid=40, smem=16)
    assert out.isnan().all()


def test_a_missing_barrier():
    @flyc.kernel
    def kernel(out, careful):
        tile = fx.make_smem_tensor(64, fx.Float32)
        tile[fx.thread_idx.x] = fx.thread_idx.x
        if careful:
            fx.barrier()
        out[fx.thread_idx.x] = tile[63 - fx.thread_idx.x]

    for careful in (True, False):
        run(kernel, out := torch.zeros(64), careful, block=64)
        assert torch.equal(out, torch.arange(63.0, -1, -1)) == careful


@pytest.mark.parametrize(("commit", "pending", "right"), [(True, 0, True), (True, 1, False), (False, 0, False)])
def test_cp_async_lands_at_the_wait(commit, pending, right):
    @flyc.kernel
    def kernel(x, out):
        tile = fx.make_smem_tensor(4, fx.Float32)
        fx.copy(fx.make_copy_atom(nvvm.CpAsync(), 32), x, tile)
        if commit:
            nvvm.cp_async_commit()
        nvvm.cp_async_wait(pending)
        fx.barrier()
        out.store(tile.load())

    run(kernel, x := torch.arange(4.0), out := torch.zeros(4))
    same(out, x if right else poison((4,), "cpu"))


@flyc.kernel
def relay(load, store, rows, slip: fx.Constexpr):
    """One thread brings rows into a single stage, and another sends them on."""
    tile, ring, state = fx.make_smem_tensor(32, fx.Float32), nvvm.Pipeline(1, releases=1), nvvm.PipelineState()
    for row in range(rows):
        if fx.thread_idx.x == 0:
            fx.copy(load, load.box_at(32 * row), tile, mbarrier=ring.acquire(state, load.nbytes))
        else:
            if slip != "no wait for the load":
                ring.wait(state)
            fx.copy(store, tile, store.box_at(32 * row))
            nvvm.tma_store_commit()
            nvvm.tma_store_wait(int(slip == "early release"))
            ring.wait(state)
            ring.release(state)
        state = ring.next(state)


@pytest.mark.parametrize("slip", ["none", "no wait for the load", "early release"])
def test_tma_reads_and_writes_late(slip):
    @flyc.jit
    def launch(x, out):
        relay(*(nvvm.make_tma_atom(t, fx.make_layout(32, 1)) for t in (x, out)), 3, slip).launch(block=2)

    launch(x := torch.arange(96.0), out := torch.zeros(96))
    assert torch.equal(out, x) == (slip == "none")


@pytest.mark.parametrize("slip", ["none", "no wait", "shared memory reused", "registers reused"])
def test_wgmma_reads_and_writes_at_the_wait(slip):
    @flyc.kernel
    def kernel(b, c):
        atom = fx.make_mma_atom(nvvm.Wgmma(8, fx.Float16, a_in_registers=True))
        mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1), (0, 0, 0))).get_slice(fx.thread_idx.x)
        sB = staged(b, nvvm.make_swizzled_layout((8, 16), fx.Float16))
        rA, acc = mma.make_fragment_A((64, 16)), mma.make_fragment_C(c)
        rA.fill(1)
        acc.fill(0)
        nvvm.wgmma_fence()
        fx.gemm(mma, acc, rA, mma.partition_B(sB), acc)
        nvvm.wgmma_commit()
        if slip == "shared memory reused":
            sB[fx.thread_idx.x] = 0
        if slip == "registers reused":
            rA.fill(0)
        nvvm.wgmma_wait(int(slip == "no wait"))
        mma.partition_C(c).store(acc.load())

    run(kernel, torch.ones(8, 16, dtype=torch.float16), c := poison((64, 8), "cpu"), block=128)
    assert (c == 16).all() if slip == "none" else (c < 16).all()


def test_barriers_do_not_wait_for_warps_that_have_exited(device):
    """One warp leaves before the others arrive, and one after some have."""

    @flyc.kernel
    def kernel(out):
        tile, tid = fx.make_smem_tensor(128, fx.Int32), fx.thread_idx.x
        if 32 <= tid < 96:
            tile[tid] = tid
            fx.barrier()
            out[tid - 32] = tile[127 - tid]

    run(kernel, out := poison((64,), device, torch.int32), block=128)
    same(out, torch.arange(95, 31, -1))


def test_a_thread_that_spins_lets_the_others_run(device):
    """Warps go in reverse order, each waiting for its turn."""

    @flyc.kernel
    def kernel(turn, out):
        if fx.lane_id() == 0:
            mine = 3 - fx.thread_idx.x // 32
            while fx.atomic_load(fx.get_iter(turn), ordering="acquire") != mine:
                pass
            out[0] = 10 * out[0] + fx.thread_idx.x // 32
            fx.atomic_store(fx.get_iter(turn), mine + 1, ordering="release")

    turn, out = (torch.zeros(1, dtype=torch.int32, device=device) for _ in range(2))
    run(kernel, turn, out, block=128)
    assert out.item() == 3210


@pytest.mark.parametrize("check", "01")
def test_the_lanes_of_a_wave_stay_on_one_trip_of_a_loop(check, gfx950, monkeypatch):
    @flyc.kernel
    def kernel(out):
        lane = fx.thread_idx.x
        for i in range(3):
            out[i, lane] = fx.rocdl.readfirstlane(fx.Int32, 10 * i + lane)
            if lane < 2:
                fx.rocdl.s_waitcnt(0)

    monkeypatch.setenv("FLYDSL_CHECK", check)
    run(kernel, out := poison((3, 4), "cpu", torch.int32), block=4)
    assert out.tolist() == [[0] * 4, [10] * 4, [20] * 4]


def test_a_wave_waits_for_its_lane_that_spins(gfx950):
    """The second wave sends a value, after a meeting of its own lanes."""

    @flyc.kernel
    def kernel(flag, out):
        me, value = fx.thread_idx.x, fx.Int32(0)
        if me == 0:
            while value == 0:
                value = fx.atomic_load(fx.get_iter(flag))
        out[me] = fx.rocdl.readfirstlane(fx.Int32, value)
        if me == 64:
            fx.atomic_store(fx.get_iter(flag), 7)

    run(kernel, torch.zeros(1, dtype=torch.int32), out := poison((128,), "cpu", torch.int32), block=128)
    assert out.tolist() == [7] * 64 + [0] * 64
