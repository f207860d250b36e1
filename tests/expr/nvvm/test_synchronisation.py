"""``cp.async``, mbarriers, pipelines, named barriers, clusters and the single instructions."""

import re

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from flydsl.runtime.device import device_properties, resident_clusters
from tests.expr.atom_support import needs_sm, noise, poison, run, same


def test_cp_async(device):
    """Each width copies plainly, under a predicate that skips, under one that zeroes, and cut short."""

    @flyc.kernel
    def kernel(x, out):
        lane = fx.thread_idx.x
        tile, pred = fx.make_smem_tensor(out.layout, fx.Int8), fx.make_rmem_tensor(1, fx.Boolean)
        tile[None, None, lane, None].fill(7)
        pred[0] = lane % 3 == 0
        for i, bits in enumerate((32, 64, 128)):
            plain, zeroing = (fx.make_copy_atom(nvvm.CpAsync(bits, fill), 8) for fill in (False, True))
            fx.copy(plain, x[lane, None], tile[i, 0, lane, None])
            fx.copy(plain, x[lane, None], tile[i, 1, lane, None], pred=pred)
            fx.copy(zeroing, x[lane, None], tile[i, 2, lane, None], pred=pred)
            fx.copy(plain, x[lane, None], tile[i, 3, lane, None], src_bytes=lane % (bits // 8 + 1))
            nvvm.cp_async_commit()
        for i in fx.range_constexpr(3):
            nvvm.cp_async_wait(2 - i)
            out[i, None, lane, None].store(tile[i, None, lane, None].load())

    x, out = noise((32, 16), torch.int8, device), poison((3, 4, 32, 16), device, torch.int8)
    run(kernel, x, out, block=32)
    x, lane, byte = x.cpu(), torch.arange(32)[:, None], torch.arange(16)
    for got, size in zip(out, (4, 8, 16), strict=True):
        forms = [x, x.where(lane % 3 == 0, 7), x.where(lane % 3 == 0, 0), x.where(byte < lane % (size + 1), 0)]
        same(got, torch.stack(forms).where(byte < size, 7))


@pytest.mark.parametrize("zero_fill", [False, True])
def test_a_masked_gather_fills_with_zeros_if_its_atom_does(device, zero_fill):
    @flyc.kernel
    def kernel(x, offsets, out):
        tile, pred = fx.make_smem_tensor((4, 2), fx.Int32), fx.make_fragment_like(offsets, fx.Boolean)
        tile.fill(7)
        pred.store(offsets.load() >= 0)
        fx.gather(fx.make_copy_atom(nvvm.CpAsync(128, zero_fill), 32), fx.get_iter(x), offsets, tile, pred=pred)
        nvvm.cp_async_commit()
        nvvm.cp_async_wait()
        out.store(tile.load())

    x, out = torch.arange(8, dtype=torch.int32, device=device), poison((8,), device, torch.int32)
    run(kernel, x, torch.tensor([4, -(2**30)], device=device), out)
    assert out.tolist() == [4, 5, 6, 7] + [0 if zero_fill else 7] * 4


@pytest.mark.parametrize("threads", [1, 32])
def test_cache_hints_change_no_value(device, threads):
    """The destination's run-time part is the same in all lanes, which is what makes ptxas fail a hinted copy."""

    @flyc.kernel
    def kernel(x, out):
        lane, tile = fx.thread_idx.x % threads, fx.make_smem_tensor(out.layout, fx.Int8)
        nvvm.prefetch(fx.get_iter(x) + fx.Int64(1 << 40))
        for i in range(3 + fx.block_idx.x):
            source, target = x[32 * i + lane, None], tile[32 * i + lane, None]
            nvvm.prefetch(fx.get_iter(source))
            fx.copy(fx.make_copy_atom(nvvm.CpAsync(), 8), source, target, evict_first=True)
            nvvm.cp_async_commit()
            nvvm.cp_async_wait()
            out[32 * i + lane, None].store(target.load())

    x, out = noise((96, 16), torch.int8, device), poison((96, 16), device, torch.int8)
    run(kernel, x, out, block=threads)
    same(out.view(3, 32, 16)[:, :threads], x.cpu().view(3, 32, 16)[:, :threads])


def test_an_array_of_mbarriers_has_no_end_to_iterate_to():
    @flyc.kernel
    def kernel(x):
        iter(nvvm.Mbarrier.allocate(2))

    with pytest.raises(TypeError, match="cannot be iterated over"):
        run(kernel, torch.zeros(1))


def test_mbarrier_phases(device):
    """Two warps take turns at doubling and incrementing the same values."""
    needs_sm(device, 90)

    @flyc.kernel
    def kernel(out):
        turns, values = nvvm.Mbarrier.allocate(2), fx.make_smem_tensor(32, fx.Int32)
        warp, lane = fx.warp_idx(), fx.lane_id()
        if lane == 0:
            turns[warp].init(32)
        if warp == 0:
            values[lane] = lane
        fx.barrier()
        for lap in range(5):
            turns[warp].wait(lap % 2 ^ 1 ^ warp)
            values[lane] = 2 * values[lane] if warp == 0 else values[lane] + 1
            turns[1 - warp].arrive()
        if warp == 1:
            out[lane] = values[lane]

    out = poison((32,), device, torch.int32)
    run(kernel, out, block=64)
    same(out, 32 * torch.arange(32) + 31)


@pytest.mark.parametrize(("stages", "blocks"), [(1, 1), (3, 1), (2, 2)])
def test_pipeline(hopper, stages, blocks, dumped, monkeypatch):
    """A producer warpgroup streams rows to a consumer. In a cluster, each block multicasts half of each row."""
    monkeypatch.setenv("FLYDSL_CHECK", "1")
    width = 128 // blocks

    @flyc.kernel
    def kernel(tma, out, rows):
        tiles = fx.make_smem_tensor((width, blocks, stages), fx.Int32)
        ring, state = nvvm.Pipeline(stages, releases=4 * blocks, cluster=blocks > 1), nvvm.PipelineState()
        rank, extra = (nvvm.cluster_rank(), {"multicast": 0b11}) if blocks > 1 else (0, {})
        if fx.warp_idx() >= 4:
            nvvm.setmaxnreg_dec(24)
            if fx.warp_idx() == 4 and nvvm.elect_one():
                for row in range(rows):
                    full = ring.acquire(state, blocks * tma.nbytes)
                    box = tma.box_at(128 * row + width * rank)
                    fx.copy(tma, box, tiles[None, rank, state.stage], mbarrier=full, **extra)
                    state = ring.next(state)
        else:
            total = 0
            for _ in range(rows):
                ring.wait(state)
                total = 3 * total + tiles[None, None, state.stage][fx.thread_idx.x]
                fx.warp_barrier()
                if fx.lane_id() < blocks:
                    ring.release(state, block=fx.lane_id() if blocks > 1 else None)
                state = ring.next(state)
            out[fx.block_idx.x, fx.thread_idx.x] = total
        if blocks > 1:
            nvvm.cluster_barrier()

    @flyc.jit
    def launch(x, out, rows):
        call = kernel(nvvm.make_tma_atom(x, fx.make_layout(width, 1)), out, rows)
        call.launch(grid=blocks, block=256, cluster=(blocks, 1, 1) if blocks > 1 else None)

    x, out = noise((11, 128), torch.int8, "cpu").int(), poison((blocks, 128), hopper, torch.int32)
    launch(x.flatten().to(hopper), out, 11)
    same(out, (x * 3 ** torch.arange(10, -1, -1)[:, None]).sum(0).expand(blocks, -1))
    assert not re.search(r"mbarrier\.\S*\.cluster", dumped("kernel")), "releasing a stage needs no fence"


def test_an_arrival_in_another_block_releases_and_is_acquired_at_the_clusters_scope(device, dumped):
    needs_sm(device, 90)

    @flyc.kernel
    def hand_over(out):
        value, ready, rank = fx.make_smem_tensor(1, fx.Int32), nvvm.Mbarrier.allocate(), nvvm.cluster_rank()
        ready.init(1)
        nvvm.mbarrier_init_fence()
        nvvm.cluster_barrier()
        if rank == 0:  # so the wait is traced before the arrival
            ready.wait(0)
            out[0] = nvvm.cluster_load(fx.get_iter(value), 1) + out[1]
        else:
            value[0], out[1] = 40, 2
            ready.arrive(block=0)
        nvvm.cluster_barrier()

    run(hand_over, out := poison((2,), device, torch.int32), grid=2, block=1, cluster=2)
    assert out.tolist() == [42, 2]
    for text in ("mbarrier.arrive.release.cluster.shared::cluster", "try_wait.parity.acquire.cluster.shared::cta"):
        assert text in dumped("hand_over")


def test_named_barriers(device):
    """Each of two pairs of warps hands values over, with barriers of its own."""

    @flyc.kernel
    def kernel(out):
        box = fx.make_smem_tensor((32, 2), fx.Int32)
        (pair, sends), lane, total = divmod(fx.warp_idx(), 2), fx.lane_id(), 0
        for lap in range(3):
            if sends == 1:
                box[lane, pair] = 100 * pair + lane + lap
                nvvm.named_barrier_arrive(1 + pair, 64)
            else:
                nvvm.named_barrier(1 + pair, 64)
                total = 10 * total + box[31 - lane, pair]
            nvvm.named_barrier(3 + pair, 64)
        if sends == 0:
            out[pair, lane] = total

    out = poison((2, 32), device, torch.int32)
    run(kernel, out, block=128)
    same(out, 111 * (100 * torch.arange(2)[:, None] + torch.arange(31, -1, -1)) + 12)


def test_setmaxnreg_reaches_the_ptx_with_a_bound_on_registers(hopper, dumped):
    @flyc.kernel
    def trade(out):
        if fx.warp_idx() < 4:
            nvvm.setmaxnreg_dec(40)
        else:
            nvvm.setmaxnreg_inc(232)
        out[fx.thread_idx.x] = fx.thread_idx.x

    out = poison((384,), hopper, torch.int32)
    run(trade, out, block=384)
    same(out, torch.arange(384))
    for text in ("setmaxnreg.dec.sync.aligned.u32 40;", "setmaxnreg.inc.sync.aligned.u32 232;", ".minnctapersm 1"):
        assert text in dumped("trade")


@pytest.mark.parametrize(
    ("fitting", "overdrawn", "hints"),
    [
        ((40, 232, 232), (40, 240, 232), {}),
        ((240, 240, 24), (256, 256, 40), {}),
        ((160, 160, 160, 32), (160, 160, 160, 40), {}),
        ((216, 40), (224, 40), {"nvvm.minctasm": 2}),
        ((160, 160, 40), (168, 160, 40), {"nvvm.maxnreg": 120}),
    ],
)
def test_setmaxnreg_cannot_take_more_than_the_block_has(fitting, overdrawn, hints):
    @flyc.kernel
    def trade(out, counts):
        for group in fx.range_constexpr(len(counts)):
            if fx.warp_idx() // 4 == group:
                (nvvm.setmaxnreg_inc if counts[group] > 128 else nvvm.setmaxnreg_dec)(counts[group])
        out[fx.thread_idx.x] = 1

    @flyc.jit
    def launch(out, counts: fx.Constexpr):
        trade(out, counts).launch(grid=3, block=128 * len(counts), value_attrs=hints)

    launch(out := torch.zeros(128 * len(fitting)), fitting)
    assert out.all()
    with pytest.raises(flydsl.KernelError, match=f"at setmaxnreg.* only {sum(fitting) // len(fitting)} "):
        launch(out, overdrawn)


def test_clusters_read_each_other(device):
    needs_sm(device, 90)

    @flyc.kernel
    def kernel(out):
        mine, (x, y, _), lane = fx.make_smem_tensor((4, 32), fx.Int32), fx.block_idx, fx.thread_idx.x
        for i in fx.range_constexpr(4):
            mine[i, lane] = 1000 * (4 * y + x) + 4 * lane + i
        nvvm.cluster_barrier()
        pointer, rank = fx.get_iter(mine[None, lane]), nvvm.cluster_rank()
        wide = nvvm.cluster_load(pointer, rank ^ 1, fx.Int32x4)
        values = [rank, nvvm.cluster_load(pointer, rank ^ 2), wide[0], wide[3]]
        out[y, x, lane, None].store(fx.Vector.from_elements(values))
        nvvm.cluster_barrier()

    out = poison((2, 4, 32, 4), device, torch.int32)
    run(kernel, out, grid=(4, 2), block=32, cluster=(2, 2, 1))
    y, x, lane = torch.meshgrid(*map(torch.arange, (2, 4, 32)), indexing="ij")
    above, beside = 1000 * (4 * (y ^ 1) + x) + 4 * lane, 1000 * (4 * y + (x ^ 1)) + 4 * lane
    same(out, torch.stack([2 * y + x % 2, above, beside, beside + 3], -1))


def test_resident_clusters_on_the_cpu(monkeypatch):
    assert [resident_clusters("cpu", *each) for each in [(1,), (2,), (2, 3), (8,)]] == [4, 2, 6, 1]
    with pytest.raises(ValueError, match=r"size must be an int in 1\.\.8, got 16"):
        resident_clusters("cpu", 16)
    monkeypatch.setenv("ARCH", "gfx950")
    assert resident_clusters("cpu", 1, 2) == 8
    with pytest.raises(ValueError, match="clusters need sm_90 or later, but the target is gfx950"):
        resident_clusters("cpu", 2)


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "blocks_per_sm"), [(2, 1), (3, 1), (4, 1), (8, 1), (4, 2)])
def test_resident_clusters_is_what_runs_at_once(size, blocks_per_sm):
    """Each block counts itself, waits long enough for all that can start to do so, and then reads the count."""
    needs_sm("cuda", 90)

    @flyc.kernel
    def census(started, seen):
        fx.atomic_add(fx.get_iter(started), 1)
        for _ in range(20_000):
            seen[fx.block_idx.x] = fx.atomic_add(fx.get_iter(started), 0)

    target, multiprocessors = device_properties("cuda")
    grid, smem = 4 * size * multiprocessors, target.max_shared_bytes // blocks_per_sm - 2048
    started, seen = (torch.zeros(n, dtype=torch.int32, device="cuda") for n in (1, grid))
    run(census, started, seen, grid=grid, block=1, cluster=size, smem=smem)
    assert seen.min().item() == size * resident_clusters("cuda", size, blocks_per_sm)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_cluster_store_completes_the_receivers_mbarrier(width, device):
    needs_sm(device, 90)

    @flyc.kernel
    def kernel(out):
        lane, rank = fx.thread_idx.x, nvvm.cluster_rank()
        inbox, arrived = fx.make_smem_tensor(32, fx.Float32, alignment=16), nvvm.Mbarrier.allocate()
        if lane == 0:
            arrived.init(1)
            nvvm.mbarrier_init_fence()
            arrived.arrive(expect_bytes=128)
        nvvm.cluster_barrier()
        values = [100 * rank + lane + width - 1 - i for i in range(width)]
        if lane % width == 0:
            value = values[0] if width == 1 else fx.Vector.from_elements(values)
            nvvm.cluster_store(fx.get_iter(inbox) + (32 - width - lane), value, (rank + 1) % 4, arrived)
        arrived.wait(0)
        out[rank, lane] = inbox[lane]

    out = poison((4, 32), device, torch.float32)
    run(kernel, out, grid=4, block=32, cluster=4)
    same(out, 100 * torch.tensor([[3], [0], [1], [2]]) + torch.arange(31, -1, -1))


def test_elect_picks_one_lane_of_each_warp(device):
    needs_sm(device, 90)

    @flyc.kernel
    def kernel(out):
        out[fx.thread_idx.x] = nvvm.elect_one()

    out = poison((96,), device, torch.int32)
    run(kernel, out, block=96)
    same(out.view(3, 32).sum(1), torch.ones(3))


def test_byte_permute(device):
    @flyc.kernel
    def kernel(words, out):
        i = fx.thread_idx.x
        out[i] = nvvm.byte_permute(words[i, 0], words[i, 1], words[i, 2])

    words, out = noise((256, 3), torch.int32, "cpu"), poison((256,), device, torch.int32)
    run(kernel, words.to(device), out, block=256)
    nibbles = words[:, 2:] >> torch.arange(0, 16, 4) & 15
    picked = words.view(torch.int8).gather(1, nibbles & 7)
    same(out.view(torch.int8).view(256, 4), torch.where(nibbles < 8, picked, picked >> 7))


def test_widen_e4m3(device):
    needs_sm(device, 89)

    @flyc.kernel
    def kernel(codes, out):
        out[fx.thread_idx.x, None] = nvvm.widen_e4m3(codes[fx.thread_idx.x, None].load())

    codes = torch.arange(256, dtype=torch.uint8).view(32, 8).view(torch.float8_e4m3fn)
    out = torch.ones(32, 8, dtype=torch.float16, device=device)
    run(kernel, flyc.from_dlpack(codes.to(device)), flyc.from_dlpack(out), block=32)
    torch.testing.assert_close(out.cpu(), codes.half(), rtol=0, atol=0, equal_nan=True)


def test_a_dependent_launch_sees_the_one_before(device):
    needs_sm(device, 90)

    @flyc.kernel
    def step(x, y):
        nvvm.launch_dependents()
        nvvm.grid_dependency_wait()
        y[fx.thread_idx.x] = x[63 - fx.thread_idx.x] + 1

    @flyc.jit
    def launch(x, y, z):
        step(x, y).launch(block=64)
        step(y, z).launch(block=64, dependent=True)

    x, y, z = noise((64,), torch.int16, device), *poison((2, 64), device, torch.int32)
    launch(x, y, z)
    same(z, x.int() + 2)


def test_an_instruction_that_the_target_lacks(monkeypatch):
    monkeypatch.setenv("ARCH", "sm_80")

    @flyc.kernel
    def kernel(x):
        nvvm.cluster_barrier()

    with pytest.raises(flydsl.CompileError, match="needs sm_90 or later, but the target is sm_80"):
        run(kernel, torch.zeros(1))
