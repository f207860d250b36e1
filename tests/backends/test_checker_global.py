"""FLYDSL_CHECK on global memory, atomics and fences: each kernel is clean as written, and raises with any one slip."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import KernelError
from flydsl.expr import SyncScope, nvvm
from tests.backends.checker_support import on, sides, slips

pytestmark = pytest.mark.usefixtures("checking")


def integers(count=256):
    return torch.zeros(count, dtype=torch.int32)


@pytest.mark.parametrize(
    ("barrier", "narrower", "launch"),
    [
        (fx.warp_barrier, lambda: None, {"block": 32}),
        (fx.barrier, fx.warp_barrier, {"block": 64}),
        (nvvm.cluster_barrier, fx.barrier, {"grid": 2, "block": 32, "cluster": 2}),
        (fx.gpu.grid_sync, fx.barrier, {"grid": 4, "block": 32, "cooperative": True}),
    ],
    ids=["warp", "block", "cluster", "grid"],
)
def test_barriers(barrier, narrower, launch):
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        me, count = fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x, fx.grid_dim.x * fx.block_dim.x
        x[me] = me
        (narrower if slip == "first" else barrier)()
        value = x[count - 1 - me]
        (narrower if slip == "second" else barrier)()
        x[me] = value

    slips(on(kernel, integers(), **launch), first="race on byte .* of a tensor", second="race on byte .* of a tensor")


def test_an_mbarrier():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        ready = nvvm.Mbarrier.allocate()
        if fx.thread_idx.x == 0:
            ready.init(1)
        fx.barrier()
        if fx.thread_idx.x == 0:
            x[0] = 1.0
            ready.arrive()
        else:
            if slip != "no_wait":
                ready.wait(0)
            x[1] = x[0]

    slips(on(kernel, block=2), no_wait="this read .* the write at")


def test_both_sides_are_named_across_blocks():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        (bx, by, _), (tx, ty, _) = fx.block_idx, fx.thread_idx
        if (bx == 1) & (by == 0) & (tx == 2) & (ty == 1):
            x[7] = 1.0
        if (bx == 3) & (by == 2) & (tx == 0) & (ty == 3):
            x[8] = x[7]

    assert sorted(sides(on(kernel, grid=(4, 3), block=(4, 4), cluster=2), "")) == [
        ("x[7] = 1.0", (2, 1, 0), (1, 0, 0)),
        ("x[8] = x[7]", (0, 3, 0), (3, 2, 0)),
    ]


def test_a_write_to_what_every_block_reads():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        value = x[0]
        if fx.block_idx.x == 199:
            x[0 if slip == "in_place" else 1] = value + 1.0
        x[2] = value

    slips(on(kernel, grid=200, block=1), in_place="race on byte 0 of a tensor that spans 256 bytes")


@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_threads_may_repeat_a_store(arch, monkeypatch):
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        target = fx.rocdl.make_buffer_tensor(x) if arch == "gfx950" else x
        target[0] = 1 + {"by_thread": fx.thread_idx.x, "by_block": fx.block_idx.x}.get(slip, 0)

    monkeypatch.setenv("ARCH", arch)
    slips(on(kernel, grid=50, block=2), by_thread="this write .* the write at", by_block="this write .* the write at")


def test_launches_are_ordered_and_memory_behind_a_raw_pointer_is_checked():
    @flyc.kernel
    def kernel(pointer, shift):
        pointer[fx.block_idx.x + shift] += 1.0

    @flyc.jit
    def launch(pointer, slip: fx.Constexpr):
        kernel(pointer, 0).launch(grid=8, block=1)
        kernel(pointer, 1).launch(grid=8, block=2 if slip == "two_threads" else 1)

    x = torch.zeros(9)
    slips(lambda slip: launch(flyc.from_c_void_p(fx.Float32, x.data_ptr()), slip), two_threads="global memory at 0x")


def test_a_dependent_launch():
    @flyc.kernel
    def first(x):
        x[fx.block_idx.x] = 1.0

    @flyc.kernel
    def second(x, slip: fx.Constexpr):
        early = x[1 if slip == "early_read" else 9]  # what the kernel before does not write may be read at any time
        if fx.thread_idx.x == 0 and slip != "no_wait":
            nvvm.grid_dependency_wait()
        fx.barrier()
        x[4 + fx.thread_idx.x] = early + (0 if slip == "no_wait" else x[0])

    @flyc.jit
    def launch(x, slip: fx.Constexpr):
        first(x).launch(grid=2, block=1)
        second(x, slip).launch(block=2, dependent=True)

    slips(
        lambda slip: launch(torch.zeros(16), slip),
        early_read=r"no grid_dependency_wait.*write of the kernel before.*block \(1, 0, 0\)",
        no_wait="byte 16 .* no grid_dependency_wait",
    )


def test_tma():
    @flyc.kernel
    def kernel(tma, x, slip: fx.Constexpr):
        tile, ring = fx.make_smem_tensor(32, fx.Float32), nvvm.Pipeline(1, releases=1)
        mine, state = 32 * fx.block_idx.x, nvvm.PipelineState()
        fx.copy(tma, tma.box_at(mine), tile, mbarrier=ring.acquire(state, tma.nbytes))
        if slip == "source_overwritten":
            x[mine] = 1.0
        ring.wait(state)
        x[mine] = 2.0
        fx.copy(tma, tile, tma.box_at(64 if slip == "same_box" else 64 + mine))
        nvvm.tma_store_commit()
        if slip == "target_read":
            x[mine] = x[64 + mine]
        if slip != "no_wait":
            nvvm.tma_store_wait()

    @flyc.jit
    def launch(x, slip: fx.Constexpr):
        kernel(nvvm.make_tma_atom(x, fx.make_layout(32, 1)), x, slip).launch(grid=2, block=1)

    slips(
        lambda slip: launch(torch.zeros(128), slip),
        source_overwritten="this read .* the write at",
        same_box="this write .* the write at",
        target_read="this write .* the read at",
        no_wait="no wait for this TMA store",
    )


@pytest.mark.parametrize("fences", [False, True], ids=["atomics", "fences"])
@pytest.mark.parametrize("arch", ["sm_90a", "gfx950"])
def test_the_last_block_reads_what_all_wrote(fences, arch, monkeypatch):
    blocks, threads = 40, 4

    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        is_last, counter = fx.make_smem_tensor(1, fx.Boolean), fx.get_iter(x) + 255
        x[fx.block_idx.x * threads + fx.thread_idx.x] = 1
        if slip != "no_barrier":
            fx.barrier()
        if fx.thread_idx.x == 0:
            ordering = {"no_release": "acquire", "no_acquire": "release"}.get(slip, "acq_rel")
            before, after = (SyncScope.Workgroup if slip == s else SyncScope.Agent for s in ("narrow", "narrow_after"))
            if fences:
                if slip != "no_release":
                    fx.fence("release", before)
                ticket = fx.atomic_add(counter, 1)
                if slip != "no_acquire":
                    fx.fence("acquire", after)
            else:
                ticket = fx.atomic_add(counter, 1, ordering=ordering, syncscope=before)
            is_last[0] = ticket == blocks - 1
        fx.barrier()
        if is_last[0]:
            for block in range(blocks):
                x[block * threads + fx.thread_idx.x] += 1

    monkeypatch.setenv("ARCH", arch)
    errors = dict.fromkeys(["no_barrier", "no_release", "no_acquire"], "nothing orders")
    narrow = dict.fromkeys(["narrow", "narrow_after"], "nothing orders") if fences else {"narrow": "scopes"}
    slips(on(kernel, integers(), grid=blocks, block=threads), **errors, **narrow)


@pytest.mark.parametrize(
    ("enough", "too_narrow", "launch"),
    [
        (SyncScope.Wavefront, SyncScope.SingleThread, {"block": 2}),
        (SyncScope.Workgroup, SyncScope.Wavefront, {"block": 33}),
        (SyncScope.Cluster, SyncScope.Workgroup, {"grid": 2, "block": 1, "cluster": 2}),
        (SyncScope.Agent, SyncScope.Cluster, {"grid": 2, "block": 1}),
        (SyncScope.Agent, SyncScope.Cluster, {"grid": 2, "block": 1, "cooperative": True}),
    ],
)
def test_scopes(enough, too_narrow, launch):
    """The first thread sends a message to the last."""

    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        flag, me = fx.get_iter(x) + 1, fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x
        scopes = {name: too_narrow if slip == name else enough for name in ("release", "store", "load", "acquire")}
        if me == 0:
            x[0] = 1
            fx.fence("release", scopes["release"])
            fx.atomic_store(flag, 1, syncscope=scopes["store"])
        elif me == fx.grid_dim.x * fx.block_dim.x - 1:
            while fx.atomic_load(flag, syncscope=scopes["load"]) == 0:
                pass
            fx.fence("acquire", scopes["acquire"])
            x[2] = x[0]

    data, flag = "byte 0 .* nothing orders", "byte 4 .* scopes"
    slips(on(kernel, integers(), **launch), release=data, store=flag, load=flag, acquire=data)


@pytest.mark.parametrize("launch", [{"grid": 3, "block": 1}, {"block": 3}], ids=["blocks", "threads"])
def test_a_message_is_passed_on(launch):
    """The first tells the second, which tells the third. An acquire follows only the releases at its own address."""

    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        me, flags = fx.block_idx.x + fx.thread_idx.x, fx.get_iter(x) + 8

        def await_(flag, ordering):
            while fx.atomic_load(flags + flag, ordering=ordering) == 0:
                pass

        if me == 0:
            fx.atomic_store(flags + 2, 1, ordering="release")
            if slip != "late":
                x[0] = 1
            fx.atomic_store(flags, 1, ordering="release")
            if slip == "late":
                x[0] = 1
        elif me == 1:
            await_(0, "relaxed" if slip in ("relaxed_link", "other_address") else "acquire")
            if slip == "other_address":
                await_(2, "acquire")
            if slip == "overwritten":
                fx.atomic_store(flags, 2)
            fx.atomic_store(flags + 1, 1, ordering="relaxed" if slip == "overwritten" else "release")
        else:
            await_(1, "acquire")
            if slip == "overwritten":
                fx.atomic_load(flags, ordering="acquire")
            x[1] = x[0]

    errors = dict.fromkeys(["late", "relaxed_link", "other_address", "overwritten"], "race on byte 0 ")
    slips(on(kernel, integers(), **launch), **errors)


def test_one_threads_acquire_is_not_anothers():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        if fx.block_idx.x == 0:
            if fx.thread_idx.x == 0:
                x[0] = 1
                fx.atomic_store(fx.get_iter(x) + 1, 1, ordering="release")
            return
        while fx.atomic_load(fx.get_iter(x) + 1) == 0:
            pass
        fx.barrier()
        if fx.thread_idx.x == 0 or slip != "second_does_not":
            fx.fence("acquire")
        x[2 + fx.thread_idx.x] = x[0]

    slips(on(kernel, integers(), grid=2, block=2), second_does_not=r"this read .*thread \(1, 0, 0\) of block \(1,")


def test_a_lock():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        lock = fx.get_iter(x) + 1
        while fx.atomic_cas(lock, 0, 1, ordering="relaxed" if slip == "taken_relaxed" else "acquire") != 0:
            pass
        x[0] += 1
        fx.atomic_store(lock, 0, ordering="relaxed" if slip == "freed_relaxed" else "release")

    slips(on(kernel, integers(), grid=50, block=8), taken_relaxed="race on byte 0 ", freed_relaxed="race on byte 0 ")


def test_a_failed_compare_and_swap_releases_nothing():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        flag = fx.get_iter(x) + 1
        if fx.thread_idx.x == 0:
            x[0] = 1
            fx.atomic_cas(flag, int(slip == "failed"), 1, ordering="release")
        else:
            fx.atomic_load(flag, ordering="acquire")
            x[2] = x[0]

    slips(on(kernel, integers(), block=2), failed="race on byte 0 ")


def test_atomics_beside_plain_accesses():
    @flyc.kernel
    def kernel(x, slip: fx.Constexpr):
        if fx.block_idx.x == 0 and slip == "cleared":
            x[0] = 0
        fx.atomic_add(fx.get_iter(x), 1, syncscope=SyncScope.Agent)
        fx.atomic_add(fx.get_iter(x) + 1 + fx.block_idx.x, 1, syncscope=SyncScope.Workgroup)

    launch = on(kernel, integers(), grid=30, block=64)
    launch("none")
    with pytest.raises(KernelError, match="race on byte 0 "):
        launch("cleared")
