"""The accuracy contract, on the data that tensor cores find hard, and the decision whether to fold."""

import pytest
import torch

from prebuilt_kernels import GemmConfig, MXTensor, launch_gemm, preshuffle
from tests.prebuilt_kernels.gemm_support import assert_close, check, encode, exactly, normal, operands

SMALL = GemmConfig(tile_m=16, tile_n=64, warpgroups=1)


def by_block(x, exponents):
    return x * (2.0 ** torch.as_tensor(exponents, device=x.device)).repeat(
        x.shape[-1] // 32 // len(exponents)
    ).repeat_interleave(32)


def with_outliers(x, size=200, every=501):
    x[:, ::every] *= size
    return x


def folded(a, b):
    """Whether the fp8 loop ran: it alone reads the weights' factors, so changing those shows in its result."""
    b = preshuffle(b)
    first = check(a, b, config=SMALL)
    b._tensors.factors.mul_(1.5)
    return not torch.equal(first, launch_gemm(a, b, out_dtype=torch.float32, config=SMALL))


DATA = {
    "normal": (lambda x: x, lambda w: w, True),
    "tiny by huge": (lambda x: x * 2.0**-45, lambda w: w * 2.0**45, True),
    "rows of any size": (lambda x: x * 3.0 ** torch.arange(len(x), device=x.device)[:, None], lambda w: w, True),
    "positive activations": (torch.abs, lambda w: w, True),
    "blocks of zeros": (
        lambda x: x * (torch.arange(x.shape[1], device=x.device) % 160 >= 64),
        lambda w: -w * (torch.arange(w.shape[1], device=w.device) % 96 >= 32),
        True,
    ),
    "a slow drift over 8 binades": (
        lambda x: by_block(x, [i // 8 for i in range(64)]),
        lambda w: by_block(w, [-(i // 8) for i in range(64)]),
        True,
    ),
    "same-signed": (torch.abs, torch.abs, False),
    "same-signed steps": (
        lambda x: by_block(x.abs() + 4, [0, 0, 0, -2]),
        lambda w: by_block(w.abs() + 4, [0, 0, 0, -2]),
        False,
    ),
    "outliers in a": (with_outliers, lambda w: w, False),
    "outliers in b": (lambda x: x, with_outliers, False),
    "40 binades in a": (lambda x: by_block(x, [i // 4 * 40 // 15 for i in range(64)]), lambda w: w, False),
    "40 binades that cancel": (
        lambda x: by_block(x, [i * 40 // 63 for i in range(64)]),
        lambda w: by_block(w, [-(i * 40 // 63) for i in range(64)]),
        False,
    ),
    "near the ends of f32": (lambda x: x * 2.0**-120, lambda w: w * 2.0**120, False),
}


@pytest.mark.parametrize("dtype", ["fp4", "fp6"])
@pytest.mark.parametrize("kind", DATA)
def test_the_fold_is_taken_only_where_it_is_accurate(hopper, dtype, kind):
    shape_a, shape_b, folds = DATA[kind]
    a, b = (
        encode(shape_a(normal(12, 2048, device=hopper)), dtype),
        encode(shape_b(normal(70, 2048, device=hopper)), "fp4"),
    )
    assert folded(a, b) == folds


@pytest.mark.parametrize("dtype", ["fp4", "fp6"])
def test_every_code_folds_exactly_down_to_the_end_of_the_span(hopper, dtype):
    """Each group of 128 lies one binade lower, and meets weights in that group alone."""
    steps = torch.arange(12, device=hopper).repeat_interleave(128)
    codes = encode(torch.linspace(-7.5, 7.5, 128, device=hopper).roll(1).view(32, 4).T.reshape(1, 128), dtype)
    ramp = encode(exactly(codes).float().repeat(1, 12) * 2.0**-steps, dtype)
    signs = torch.where(torch.arange(1536, device=hopper) % 3 == 0, -1.0, 1.0) * torch.sign(
        normal(12, 1536, device=hopper)
    )
    windows = encode(signs * (steps == torch.arange(12, device=hopper)[:, None]), "fp4")
    for a, b in [(ramp, windows)] + [(windows, ramp)] * (dtype == "fp4"):
        assert folded(a, b)
        assert torch.equal(check(a, b, config=SMALL).double(), exactly(a) @ exactly(b).T)


def test_one_row_that_cannot_fold_is_enough(hopper):
    x = normal(2100, 1024, device=hopper)  # more rows than the scan has warps
    x[2077, 5] = 1e6
    assert not folded(encode(x, "fp4"), encode(normal(8, 1024, device=hopper), "fp4"))


def test_exact_keeps_off_the_fp8_tensor_cores(hopper, dumped):
    check(*operands(12, 70, 2048, device=hopper), bound=2e-5, exact=True, config=SMALL)
    assert "e4m3.e4m3" not in dumped("hopper_kernel")


@pytest.mark.parametrize(
    ("dtype", "kernel"), [("fp6", "hopper"), ("fp8", "hopper"), ("f16", "hopper"), ("bf16", "mma")]
)
def test_same_signed_sums_at_long_k(hopper, dtype, kernel):
    k = 548608 if hopper == "cuda" else 50016
    a, b = encode(normal(3, k, device=hopper).abs(), dtype), encode(normal(9, k, device=hopper).abs(), "fp4")
    check(a, b, config=SMALL if kernel == "hopper" else GemmConfig(kernel=kernel))


def test_f16_keeps_all_its_digits(device):
    a = (1 + torch.arange(1024, device=device) / 1024).half().view(32, 32)
    out = launch_gemm(a, encode(torch.eye(32, device=device) * 2.0**40, "fp4"), out_dtype=torch.float32)
    assert torch.equal(out, a.float() * 2.0**40)


@pytest.mark.parametrize(
    ("a", "b", "kernel"), [("fp4", "fp4", "hopper"), ("fp8", "fp8", "hopper"), ("fp8", "fp8", "mma")]
)
def test_a_nan_reaches_the_outputs_that_it_feeds_and_no_others(hopper, a, b, kernel):
    x, w = normal(12, 2048, device=hopper), normal(70, 2048, device=hopper)
    x[3, 100], w[65, 2000] = torch.inf, torch.nan
    x[:, 1984:2016] = 0  # NaN times zero
    a, b = encode(x, a), encode(w, b)
    if b.dtype == "fp8":
        a.data[7, 9], b.data[2, 33] = 0x7F, 0xFF
    out = launch_gemm(a, b, out_dtype=torch.float32, config=SMALL if kernel == "hopper" else GemmConfig(kernel=kernel))
    reference = exactly(a) @ exactly(b).T
    assert torch.equal(out.isnan(), reference.isnan())
    assert_close(out.nan_to_num(), reference.nan_to_num())


EXTREME = [
    (315904, 384, 1792),
    (4736, 2432, 321280),
    (512, 3072, 428288),
    (256, 6784, 394496),
    (3584, 6912, 548608),
    (14848, 12672, 10496),
    (66000, 33000, 64),
]


def random_mx(rows, k, dtype):
    data = torch.randint(256, (rows, k // 2 if dtype == "fp4" else k), dtype=torch.uint8, device="cuda")
    scales = torch.randint(120, 122, (rows, k // 32), dtype=torch.uint8, device="cuda")
    return MXTensor(data if dtype == "fp4" else data.bitwise_and_(0xF7), scales, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["fp4", "fp8"])
def test_extreme_shapes_within_a_gibibyte_of_workspace(dtype):
    """The last has more than 2^31 outputs, and the fifth about as many values in a and more in b."""
    for m, n, k in EXTREME:
        a, b = random_mx(m, k, dtype), random_mx(n, k, "fp4")
        weight = preshuffle(b) if dtype == "fp4" else b
        out = torch.full((m, n), torch.nan, device="cuda", dtype=torch.bfloat16)
        torch.cuda.reset_peak_memory_stats()
        launch_gemm(a, weight, out=out)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 2**30
        assert out.sum(1, dtype=torch.float32).isfinite().all()
        rows, columns = (
            torch.linspace(0, size - 1, count, device="cuda").long() for size, count in ((m, 37), (n, 131))
        )
        x, w = (exactly(MXTensor(t.data[picked], t.scales[picked], t.dtype)) for t, picked in ((a, rows), (b, columns)))
        assert_close(out[rows][:, columns], x @ w.T)
