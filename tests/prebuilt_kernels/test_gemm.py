"""launch_gemm's kernels, each path at sizes that are ragged on every side."""

import re

import pytest
import torch

from prebuilt_kernels import GemmConfig, MXTensor, launch_gemm, preshuffle
from tests.prebuilt_kernels.gemm_support import assert_close, check, encode, exactly, normal, operands

TIGHT = 2e-5  # for short sums of Gaussian data, far inside the contract


@pytest.mark.parametrize(
    ("a", "b", "m"),
    [
        ("fp4", "fp4", 1), ("fp4", "fp4", 288), ("fp6", "fp4", 19), ("fp6", "fp4", 130), ("fp8", "fp4", 50),
        ("bf16", "fp4", 13), ("bf16", "fp8", 288), ("f16", "fp4", 70), ("fp4", "fp8", 7), ("f16", "fp8", 300),
    ],
)  # fmt: skip
def test_the_default_config(device, a, b, m):
    a, b = operands(m, 200, 1056, a, b, device=device)
    check(a, preshuffle(b), bound=TIGHT, out_dtype=torch.bfloat16 if m % 2 == 0 else torch.float32)


@pytest.mark.parametrize(
    ("a", "out_dtype", "settings"),
    [
        ("fp4", torch.bfloat16, {"tile_m": 256}),
        ("fp6", torch.float16, {"tile_m": 192, "split_k": 2}),
        ("fp4", torch.float32, {"tile_m": 128, "tile_n": 256, "split_k": 3}),
        ("fp4", torch.float32, {"tile_m": 128, "tile_n": 192, "warpgroups": 3}),  # too few registers for whole chunks
        ("fp4", torch.bfloat16, {"tile_m": 96, "stage_k": 128, "wide_stores": False}),
        ("fp6", torch.bfloat16, {"tile_m": 8, "tile_n": 64, "warpgroups": 1, "split_k": 8, "stage_k": 256}),
        ("fp8", torch.bfloat16, {"tile_m": 144, "stage_k": 128}),  # subtiles of 24 tokens
        ("bf16", torch.float16, {"tile_m": 40, "tile_n": 192, "warpgroups": 3, "stage_k": 192, "split_k": 2}),
        ("fp8", torch.bfloat16, {"tile_m": 16, "stage_k": 256, "blocks_per_sm": 2}),
        ("bf16", torch.float16, {"tile_m": 64, "tile_n": 256, "warpgroups": 4, "split_k": 4, "stage_k": 128}),
        ("bf16", torch.bfloat16, {"tile_m": 16, "tile_n": 64, "split_k": 3, "stage_k": 256}),  # warpgroups split K too
        ("f16", torch.float32, {"tile_m": 40, "warpgroups": 4, "stage_k": 128}),  # and they alone, over the stages
    ],
)
def test_hopper_configs_with_a_batch_and_a_bias(hopper, a, out_dtype, settings):
    a, b = operands(2 * settings["tile_m"] + 3, 264, 544, a, device=hopper, batch=(2,))
    bias = normal(2, 264, device=hopper).T[:, 0].to(out_dtype) * 30
    check(a, preshuffle(b), bound=TIGHT, out_dtype=out_dtype, bias=bias, config=GemmConfig(**settings))


@pytest.mark.parametrize(
    ("a", "b", "k", "settings", "kernels"),
    [
        ("fp4", "fp4", 2848, {"stage_k": 256, "split_k": 3}, 1),
        ("fp6", "fp8", 96, {"stage_k": 128, "split_k": 2}, 1),  # one block has no share of K
        ("fp8", "fp4", 16384, {}, 1),
        ("f16", "fp4", 1312, {"tile_n": 64, "warpgroups": 3, "stage_k": 192}, 1),
        ("f16", "fp4", 8160, {"stage_k": 128, "blocks_per_sm": 2}, 1),
        ("f16", "fp4", 8224, {"stage_k": 128, "blocks_per_sm": 2}, 2),
    ],
)
def test_one_token_takes_one_kernel_if_it_fits_in_shared_memory(hopper, a, b, k, settings, kernels, dumped):
    a, b = operands(1, 648, k, a, b, device=hopper)
    check(a, preshuffle(b), bound=4 * TIGHT, config=GemmConfig(tile_m=8, fold=False, **settings))
    assert dumped("hopper_kernel").count(".entry") == kernels


def test_the_hopper_kernel_uses_both_tensor_core_types_and_stores_by_tma(hopper, dumped):
    check(*operands(256, 128, 1024, device=hopper), out_dtype=torch.bfloat16, config=GemmConfig())
    ptx = dumped("hopper_kernel")
    for instruction in ("k32.f32.e4m3.e4m3", "k16.f32.bf16.bf16", "stmatrix", "cp.async.bulk.tensor.3d.global.shared"):
        assert instruction in ptx
    overlapped = re.findall(r"(?s)wgmma.commit_group(.*?)wgmma.wait_group", ptx)
    assert any(re.search(r"(?s)pmevent.*prmt.*pmevent", between) for between in overlapped), "no decoding is fenced in"


@pytest.mark.parametrize(("n", "k", "pad"), [(1, 32, 8), (65, 2880, 8), (64, 64, 1)])
def test_narrow_and_misaligned_outputs(device, n, k, pad):
    check(*operands(5, n, k, "bf16", device=device), bound=TIGHT, out_dtype=torch.bfloat16, pad=pad)


def test_an_aligned_row_that_ends_inside_16_bytes_leaves_its_neighbours_alone(device):
    buffer = torch.zeros(5, 72, dtype=torch.bfloat16, device=device)
    a, b = operands(5, 67, 64, "bf16", device=device)
    assert_close(launch_gemm(a, b, out=buffer[:, :67]), exactly(a) @ exactly(b).T)
    assert not buffer[:, 67:].any()


@pytest.mark.parametrize("dtype", ["fp4", "fp8"])
@pytest.mark.parametrize("shape", [(1, 32), (130, 2880), (3, 65, 96), (0, 64)])
def test_unshuffle_gives_every_bit_back(device, dtype, shape):
    *rows, k = shape
    data, scales = (
        torch.randint(256, (*rows, n), dtype=torch.uint8, device=device) for n in (k // (1 + (dtype == "fp4")), k // 32)
    )
    back = preshuffle(MXTensor(data, scales, dtype)).unshuffle()
    assert back.dtype == dtype
    assert torch.equal(back.data, data)
    assert torch.equal(back.scales, scales)


def test_a_preshuffled_weight_is_at_most_5_percent_larger():
    b = encode(normal(2880, 2880), "fp4")
    assert sum(x.nbytes for x in preshuffle(b)._tensors) <= 1.05 * (b.data.nbytes + b.scales.nbytes)


@pytest.mark.parametrize("dtype", ["fp4", "fp8"])
@pytest.mark.parametrize("kernel", ["hopper", "mma"])
def test_every_code_is_decoded_exactly_under_every_scale(hopper, dtype, kernel):
    """Times the identity. Scale 0 is 2^-127, which a shift into the exponent gets wrong."""
    data = torch.arange(256, dtype=torch.uint8, device=hopper).repeat(255, 1)
    data[data % 128 == 127] &= 0xFF if dtype == "fp4" else 0x80  # no NaN
    scales = torch.arange(255, dtype=torch.uint8, device=hopper)[:, None].expand(255, 16 if dtype == "fp4" else 8)
    tensor = MXTensor(data, scales, dtype)
    values, identity = exactly(tensor), torch.eye(tensor.shape[1], device=hopper)
    is_normal = ((values.abs() >= 2.0**-126) | (values == 0)) & (values.abs().amax(1, keepdim=True) < 2.0**128)
    config = GemmConfig(kernel=kernel)
    as_weights = launch_gemm(identity.bfloat16(), tensor, out_dtype=torch.float32, config=config).T
    as_activations = launch_gemm(tensor, encode(identity, "fp4"), out_dtype=torch.float32, config=config)
    assert is_normal[0].any()
    assert torch.equal(as_weights[is_normal].double(), values[is_normal])
    assert torch.equal(as_activations[is_normal].double(), values[is_normal])
