"""The gated activations and grouped_gemm, on each of the GEMM's kernels."""

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
from prebuilt_kernels import (
    GeGLU,
    GemmConfig,
    MXTensor,
    SwiGLU,
    explain_gemm,
    grouped_gemm,
    launch_gemm,
    preshuffle,
    quantize_mx,
)
from prebuilt_kernels.gemm import _parts
from tests.prebuilt_kernels.gemm_support import assert_close, encode, exactly, normal, operands
from tests.prebuilt_kernels.moe_support import GPT_OSS, activate, check_grouped, grouped_operands

SIZES = [0, 70, 1, 0, 64, 9, 0]  # empty groups at both ends; whole, ragged and several tiles
TIGHT = 2e-5
SMALL = GemmConfig(tile_m=8, tile_n=64, warpgroups=1, fold=False)
FMA = GemmConfig(kernel="fma")


@pytest.mark.parametrize(
    ("activation", "out_dtype", "n", "config"),
    [
        (SwiGLU(), torch.float32, 144, GemmConfig(tile_m=32, split_k=2)),
        (GeGLU(), torch.float16, 142, SMALL),  # rows that TMA cannot store
        (GeGLU("none"), torch.float32, 142, GemmConfig(kernel="mma")),
    ],
)
def test_an_activation_of_a_batch(activation, out_dtype, n, config, hopper):
    a, b = operands(35, n, 160, "bf16", device=hopper, batch=(2,))
    a, bias = a / 4, normal(1, n, device=hopper)[0]
    out = launch_gemm(a, b, bias=bias, activation=activation, out_dtype=out_dtype, config=config)
    assert_close(out, activate(exactly(a) @ exactly(b).mT + bias.double(), activation), TIGHT)


def test_the_limit_passes_a_nan_on_and_huge_gates_do_not_overflow(device):
    gates = torch.tensor([torch.nan, 1.0, -1e30, 1e30, -100.0, 0.0], device=device)
    ups = torch.tensor([1.0, torch.nan, 1e30, -1e30, 3.0, 3.0], device=device)
    bias, (a, b) = torch.stack([gates, ups], 1).flatten(), operands(2, 12, 0, "bf16", device=device)
    out = launch_gemm(a, b, bias=bias, activation=GPT_OSS, out_dtype=torch.float32, config=FMA)
    torch.testing.assert_close(out, activate(bias, GPT_OSS).expand(2, 6), equal_nan=True)


@pytest.mark.parametrize(
    ("a", "b", "activation", "out_dtype", "config"),
    [
        ("bf16", "fp4", GPT_OSS, torch.bfloat16, GemmConfig(tile_m=64, tile_n=256)),
        ("f16", "fp8", None, torch.float32, GemmConfig(tile_m=16, split_k=2)),
        ("fp8", "fp4", None, torch.bfloat16, GemmConfig(tile_m=112)),  # a whole subtile, and part of one
        ("bf16", "fp4", GPT_OSS, torch.bfloat16, GemmConfig(tile_m=24, tile_n=192, warpgroups=3)),
    ],
)
def test_groups_on_hopper(a, b, activation, out_dtype, config, hopper):
    a, b, offsets = grouped_operands(SIZES, 272, 160, a, b, device=hopper)
    bias = normal(len(SIZES), 272, device=hopper)
    check_grouped(a, preshuffle(b), offsets, bias=bias, activation=activation, out_dtype=out_dtype, config=config)


def test_only_the_tiles_of_a_hostile_token_or_expert_leave_the_fp8_loop(hopper):
    """Factors that are too large by half show which loop a tile took: the bf16 one does not use them."""
    x, w = normal(150, 288, device=hopper), normal(4, 256, 288, device=hopper, seed=1)
    x[75, 0], w[3, 130:139, 0] = 2.0**80, 2.0**20
    a, b, config = quantize_mx(x, "fp8"), preshuffle(quantize_mx(w, "fp4")), GemmConfig(tile_m=32)
    offsets = torch.tensor([40, 40, 110, 147], device=hopper)
    right = check_grouped(a, b, offsets, config=config).clone()
    b._tensors.factors.mul_(1.5)
    in_bf16 = grouped_gemm(a, b, offsets, out_dtype=torch.float32, config=config) == right
    expected = torch.zeros_like(in_bf16)
    expected[72:104] = expected[110:, 128:] = expected[147:] = True
    assert torch.equal(in_bf16.unflatten(1, (2, 128)).all(2), expected[:, ::128])


@pytest.mark.parametrize(
    ("arch", "a", "activation", "out_dtype", "config"),
    [
        ("gfx950", "fp8", None, torch.bfloat16, GemmConfig(kernel="gfx950", tile_m=64)),
        ("gfx950", "fp4", GPT_OSS, torch.bfloat16, GemmConfig(kernel="gfx950", tile_m=32)),
        ("gfx950", "bf16", GPT_OSS, torch.float32, None),  # the MFMA kernel, on shuffled weights
        ("sm_80", "f16", None, torch.float16, None),
    ],
)
def test_groups_on_other_gpus(arch, a, activation, out_dtype, config, monkeypatch):
    monkeypatch.setenv("ARCH", arch)
    a, b, offsets = grouped_operands(SIZES, 144, 160, a)
    bias = normal(len(SIZES), 144).half()
    check_grouped(a, preshuffle(b), offsets, bias=bias, activation=activation, out_dtype=out_dtype, config=config)


@pytest.mark.parametrize("sizes", [[0], [1], [0, 0, 0], [0, 33, 0], [i % 3 for i in range(70)]])
def test_awkward_groups(sizes, hopper):
    a, b, offsets = grouped_operands(sizes, 8, 32, device=hopper, tail=len(sizes) - 1)
    check_grouped(a, b, offsets.long(), bound=TIGHT, config=SMALL)


def test_no_groups_and_an_empty_sum(device):
    a, b, offsets = grouped_operands([2, 0, 1], 8, 0, device=device)
    check_grouped(a, b, offsets, bias=normal(3, 8, device=device), config=FMA)
    none = MXTensor(b.data[:0], b.scales[:0], "fp4")
    assert torch.equal(grouped_gemm(a, none, offsets[:0]), torch.zeros(6, 8, device=device))


def test_a_product_in_parts(device, monkeypatch):
    monkeypatch.setattr(_parts, "ACTIVATION_BYTES", 4000)
    monkeypatch.setattr(_parts, "WEIGHT_BYTES", 10000)
    a, b, offsets = grouped_operands([20, 0, 31], 44, 32, "f16", device=device)
    b = MXTensor(b.data, b.scales.mT.contiguous().mT, "fp4")  # so that the kernel needs a copy
    check_grouped(a, b, offsets, bias=normal(3, 44, device=device), activation=GPT_OSS, config=FMA)


@pytest.mark.parametrize("offsets", [[5, 3, 8], [2, 4, 12], [-1, 4, 8], [2, 2**32 + 3, 2**32 + 4]])
def test_offsets_that_fall_or_pass_m(offsets, hopper):
    a, b, _ = grouped_operands([2, 3, 4], 8, 32, device=hopper, tail=2)
    offsets = torch.tensor(offsets, device=hopper)
    if hopper == "cpu":
        with pytest.raises(flydsl.KernelError, match="offsets must not fall, nor pass the 11 rows of a"):
            grouped_gemm(a, b, offsets, out_dtype=torch.float32, config=SMALL)
    else:
        expected = check_grouped(a, b, offsets.cummax(0).values.clamp(0, 11), config=SMALL)
        assert torch.equal(grouped_gemm(a, b, offsets, out_dtype=torch.float32, config=SMALL), expected)


@pytest.mark.gpu
def test_a_stack_of_weights_over_4_gib():
    experts, n, k = 130, 8192, 8192
    few = quantize_mx(normal(2, n, k, device="cuda") / 64, "fp4")
    which = (torch.arange(experts, device="cuda") == experts - 1).long()
    b, a = preshuffle(MXTensor(few.data[which], few.scales[which], "fp4")), encode(normal(9, k, device="cuda"), "bf16")
    expected = torch.cat([exactly(a[:4]) @ exactly(few)[0].T, exactly(a[4:]) @ exactly(few)[1].T])
    assert_close(grouped_gemm(a, b, (4 + 5 * which).int(), out_dtype=torch.float32), expected)


def test_explain_counts_the_rows_of_b():
    a, b = operands(16, 256, 256, "fp8", device="cpu")
    assert explain_gemm(a, b, activation=GPT_OSS, config=GemmConfig(tile_m=16)).fp8_share == 1


def test_the_largest_tile_neither_spills_in_earnest_nor_serialises(ptxas):
    a, b, offsets = grouped_operands([4, 4], 128, 64, "fp8")
    options = {"bias": torch.ones(2, 128), "activation": GPT_OSS, "config": GemmConfig(tile_m=256)}
    for kernel in flyc.kernel_info(grouped_gemm, a, preshuffle(b), offsets, **options):
        assert not kernel.warnings and kernel.spill_bytes <= 64 * (kernel.name == "hopper_kernel"), kernel


def call(**changes):
    a, b, offsets = grouped_operands([2, 3], 8, 32)
    return lambda: grouped_gemm(**{"a": a, "b": b, "offsets": offsets} | changes)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: SwiGLU(limit=0), ValueError, "limit must be positive"),
        (lambda: SwiGLU(alpha=float("nan")), ValueError, "alpha must be finite"),
        (lambda: SwiGLU(up_offset="1"), TypeError, "up_offset must be a number"),
        (lambda: GeGLU("erf"), ValueError, "approximate must be"),
        (lambda: launch_gemm(*operands(2, 7, 32, device="cpu"), activation=GeGLU()), ValueError, "got 7 rows"),
        (lambda: launch_gemm(*operands(2, 8, 32, device="cpu"), activation="silu"), TypeError, "must be a SwiGLU or"),
        (lambda: call(offsets=torch.ones(3).int())(), ValueError, r"offsets must have the shape \[2\]"),
        (lambda: call(offsets=torch.ones(2))(), TypeError, "offsets must be of"),
        (lambda: call(bias=torch.ones(8))(), ValueError, r"bias must have the shape \[2, 8\]"),
        (lambda: call(a=torch.ones(1, 8, 32).half())(), ValueError, r"a must be \[M, K\]"),
    ],
)
def test_bad_arguments_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
