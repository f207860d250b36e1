"""``wgmma``: each type, each layout of shared memory, A in registers, and how fp8 is summed."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.expr.atom_support import BF16, E4M3, E5M2, F16, TF32, poison, product, run, same, small, spread

K_MAJOR, MN_MAJOR = 1, 0


def tile_layout(x, major, row_bytes):
    """Panels of `row_bytes` along the contiguous mode. At 16 bytes there is no swizzle."""
    extents, line = x.shape.unpack(), 8 * row_bytes // x.dtype.width
    along = fx.make_layout((line, extents[major] // line), (1, line * extents[1 - major]))
    across = fx.make_layout(extents[1 - major], line)
    modes = (across, along) if major == K_MAJOR else (along, across)
    plain = fx.make_layout(tuple(mode.shape for mode in modes), tuple(mode.stride for mode in modes))
    if row_bytes == 16:
        return plain
    swizzle = fx.SwizzleType.get((row_bytes // 32).bit_length(), (64 // x.dtype.width).bit_length(), 3)
    return fx.make_composed_layout(fx.static(swizzle), plain)


def shared(x, layout):
    tile = fx.make_smem_tensor(layout, x.dtype)
    spread(x, tile)
    nvvm.fence_proxy_async()
    fx.barrier()
    return tile


def thread_mma(op, warpgroups=(1, 1, 1)):
    return fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_ordered_layout(warpgroups, 0)).get_slice(fx.thread_idx.x)


def multiply(mma, acc, a, b, **state):
    nvvm.wgmma_fence()
    fx.gemm(mma, acc, a, b, acc, **state)
    nvvm.wgmma_commit()
    nvvm.wgmma_wait()


@pytest.mark.parametrize(
    ("a_type", "b_type", "a_major", "b_major", "row_bytes", "n"),
    [
        *((BF16, BF16, major, major, width, 128) for major in (K_MAJOR, MN_MAJOR) for width in (16, 32, 64, 128)),
        (F16, F16, K_MAJOR, MN_MAJOR, 128, 64),
        (F16, F16, MN_MAJOR, K_MAJOR, 64, 8),
        (TF32, TF32, K_MAJOR, K_MAJOR, 128, 32),
        (E4M3, E5M2, K_MAJOR, K_MAJOR, 128, 16),
        (E5M2, E4M3, K_MAJOR, K_MAJOR, 16, 64),
    ],
    ids=str,
)
def test_both_operands_in_shared_memory(hopper, a_type, b_type, a_major, b_major, row_bytes, n):
    @flyc.kernel
    def kernel(a, b, c):
        sA, sB = shared(a, tile_layout(a, a_major, row_bytes)), shared(b, tile_layout(b, b_major, row_bytes))
        mma = thread_mma(nvvm.Wgmma(n, a.dtype, b.dtype), (2, 1, 1))
        acc = mma.make_fragment_C(c)
        acc.fill(3)
        multiply(mma, acc, mma.partition_A(sA), mma.partition_B(sB))
        mma.partition_C(c).store(acc.load())

    k, columns = 128 // a_type.itemsize, 128 if n == 128 else 2 * n
    a, b = small((128, k), a_type, hopper), small((columns, k), b_type, hopper, 1)
    c = poison((128, columns), hopper)
    run(kernel, a, b, c, block=256)
    same(c, product(a, b) + 3)


@pytest.mark.parametrize("dtype", [BF16, F16, TF32, E4M3], ids=str)
def test_a_in_registers(hopper, dtype):
    """A comes by ldmatrix. Two warpgroups share it, and split a K of two panels' B between them."""

    @flyc.kernel
    def kernel(a, b, c):
        sA = shared(a, nvvm.make_swizzled_layout(a.shape.unpack(), a.dtype))
        sB = shared(b, nvvm.make_swizzled_layout(b.shape.unpack(), b.dtype, MN_MAJOR if dtype is F16 else K_MAJOR))
        mma = thread_mma(nvvm.Wgmma(32, a.dtype, a_in_registers=True), (1, 2, 1))
        rA, acc = mma.make_fragment_A(a), mma.make_fragment_C(c)
        copy = fx.make_tiled_copy_A(fx.make_copy_atom(nvvm.LdMatrix(4), a.dtype), mma).get_slice(fx.thread_idx.x)
        fx.copy(copy, copy.partition_S(sA), copy.retile(rA))
        acc.fill(float("nan"))
        multiply(mma, acc, rA, mma.partition_B(sB), accumulate=False)
        mma.partition_C(c).store(acc.load())

    k = 256 // dtype.itemsize
    a, b, c = small((64, k), dtype, hopper), small((64, k), dtype, hopper, 1), poison((64, 64), hopper)
    run(kernel, a, b, c, block=256)
    same(c, product(a, b))


@flyc.kernel
def staged_kernel(a, b, c, unpromoted, steps):
    """`a` and `b` are (rows, K, stages). The sum goes round the stages, with and without promotion into f32."""
    sA, sB = (shared(x, nvvm.make_swizzled_layout(x.shape.unpack(), x.dtype)) for x in (a, b))
    mma = thread_mma(nvvm.Wgmma(8, a.dtype))
    part, running, total = (mma.make_fragment_C(c) for _ in range(3))
    running.fill(float("nan"))
    total.fill(0)
    for step in range(steps):
        stage = (None, None, None, step % a.shape[2].unpack())
        multiply(mma, running, mma.partition_A(sA)[stage], mma.partition_B(sB)[stage], accumulate=step > 0)
        multiply(mma, part, mma.partition_A(sA)[stage], mma.partition_B(sB)[stage], accumulate=False)
        total.store(total.load() + part.load())
    mma.partition_C(c).store(total.load())
    mma.partition_C(unpromoted).store(running.load())


def sums(device, a, b, steps):
    promoted, unpromoted = poison((64, 8), device), poison((64, 8), device)
    run(staged_kernel, a.to(device), b.to(device), promoted, unpromoted, steps, block=128)
    return promoted.cpu(), unpromoted.cpu()


def test_a_run_time_stage_and_accumulate_flag(hopper):
    a, b = small((64, 32, 3), BF16, "cpu"), small((8, 32, 3), BF16, "cpu", 1)
    for got in sums(hopper, a, b, 3):
        same(got, product(a.flatten(1), b.flatten(1)))


def fp8_operands(draw):
    torch.manual_seed(0)
    return draw(64, 128, 2).to(E4M3), draw(8, 128, 2).to(E4M3)


def test_fp8_sums_need_promotion():
    a, b = fp8_operands(torch.rand)
    exact = 64 * product(a.flatten(1), b.flatten(1))  # K is 16384
    promoted, unpromoted = ((got / exact - 1).abs() for got in sums("cpu", a, b, 128))
    assert promoted.max() < 2e-3
    assert unpromoted.min() > 0.1


@pytest.mark.gpu
@pytest.mark.parametrize(("draw", "steps"), [(torch.randn, 1), (torch.randn, 32), (torch.rand, 2), (torch.rand, 128)])
def test_the_fp8_model_truncates_as_the_hardware_does(draw, steps, capsys):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs sm_90a")
    a, b = fp8_operands(draw)
    exact = sum(product(a[..., step % 2], b[..., step % 2]) for step in range(steps))
    (_, model), (_, hardware) = sums("cpu", a, b, steps), sums("cuda", a, b, steps)
    apart, off = (model - hardware).abs().mean(), (hardware - exact).abs().mean()
    with capsys.disabled():
        print(
            f"\nfp8 wgmma, {draw.__name__}, K = {128 * steps}: {(model == hardware).float().mean():.0%} of sums equal; "
            f"the model agrees with the hardware to {min(24, -(apart / exact.abs().mean()).log2()):.1f} bits, "
            f"and the exact sum to {-(off / exact.abs().mean()).log2():.1f}"
        )
    assert apart <= off / 2


def test_a_layout_with_no_descriptor_is_refused():
    @flyc.kernel
    def kernel(a, b):
        mma = thread_mma(nvvm.Wgmma(8, a.dtype))
        sA, sB = shared(a, a.layout), shared(b, b.layout)
        multiply(mma, mma.make_fragment_C((64, 8)), mma.partition_A(sA), mma.partition_B(sB))

    with pytest.raises(ValueError, match="has no descriptor"):
        run(kernel, torch.zeros(64, 16, dtype=F16), torch.zeros(8, 16, dtype=F16), block=128)
