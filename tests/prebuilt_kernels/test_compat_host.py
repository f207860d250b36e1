"""FlyDSL's host functions, against its formulas, ml_dtypes and our own quantiser."""

import ml_dtypes
import numpy as np
import pytest
import torch

from prebuilt_kernels import MXTensor, compat, quantize_mx
from tests.prebuilt_kernels.gemm_support import normal


def raw(x):
    return x.view(torch.uint8)


def random_bytes(*shape):
    return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


def every_binade():
    """Blocks from subnormal to huge, a block of zeros of both signs, and blocks that are all ties."""
    x = normal(270, 96) * 2.0 ** torch.arange(-148, 122, dtype=torch.float64)[:, None]
    x[0], x[1] = torch.zeros(96).copysign(x[100]), (torch.arange(96) - 48) / 8
    x[2] = (torch.arange(96) - 48) / 16 * 2.0**-3
    return x.float()


def test_fp4_conversions_are_those_of_ml_dtypes():
    x = torch.cat([torch.arange(-1024, 1024) / 128, normal(1, 512)[0] * 3, torch.tensor([-0.0, 1e30])])
    expected = x.numpy().astype(ml_dtypes.float4_e2m1fn)
    packed = compat.f32_to_mxfp4(x)
    assert packed.dtype == torch.float4_e2m1fn_x2
    assert np.array_equal(raw(packed).numpy(), expected.view(np.uint8)[::2] | expected.view(np.uint8)[1::2] << 4)
    assert compat.mxfp4_to_f32(packed).numpy().tobytes() == expected.astype(np.float32).tobytes()


def test_fp6_codes_and_their_packing():
    codes = torch.arange(64, dtype=torch.uint8)
    expected = codes.numpy().view(ml_dtypes.float6_e2m3fn).astype(np.float32)
    assert compat.fp6_e2m3_to_f32(codes).numpy().tobytes() == expected.tobytes()
    assert compat.pack_fp6_e2m3(codes[1:5] | 0xC0).tolist() == [0x81, 0x30, 0x10]
    string = sum(code << 6 * code for code in range(64))
    assert bytes(compat.pack_fp6_e2m3(codes).tolist()) == string.to_bytes(48, "little")
    assert compat.pack_uint4(codes[:4].view(2, 2)).tolist() == [[0x10], [0x32]]


def test_e8m0_rounds_to_nearest():
    tie = 2.0**-127
    cases = {0.0: 0, tie: 0, tie * 1.001: 1, 1.0: 127, 1.499: 127, 1.5: 128, -3.0: 129, 3e38: 255, torch.inf: 255}
    assert raw(compat.f32_to_e8m0(torch.tensor([*cases, torch.nan]))).tolist() == [*cases.values(), 255]
    values = compat.e8m0_to_f32(torch.arange(256, dtype=torch.uint8))
    assert values[:255].tolist() == [2.0 ** (s - 127) for s in range(255)]
    assert values[255].isnan()


@pytest.mark.parametrize("dtype", ["fp4", "fp6", "fp8"])
def test_the_quantisers_agree_with_the_kernel(device, dtype):
    x = every_binade().to(device)
    if dtype == "fp8":  # its divisor has a floor, which the next test is about
        x = torch.cat([x[:3], x[70:]])
    codes, scales, *_ = getattr(compat, f"per_1x32_f{dtype[2]}_quant")(x)
    ours, theirs = quantize_mx(x, dtype, rounding="nearest"), MXTensor(codes, scales, dtype)
    assert torch.equal(theirs.scales, ours.scales)
    assert torch.equal(theirs.data, ours.data)
    assert theirs.scales[0].tolist() == [18 if dtype == "fp8" else 0] * 3


def test_the_fp8_divisor_is_at_least_1e_minus_30():
    codes, scales = compat.per_1x32_f8_quant(torch.full((2, 1, 32), 3e-30))
    assert (codes.dtype, scales.dtype, scales.shape) == (torch.float8_e4m3fn, torch.uint8, (2, 1, 1))
    assert (codes.float() == 3).all()


def test_the_third_results():
    x = normal(2, 3, 64).bfloat16()
    codes, scales, scaled = compat.per_1x32_f4_quant(x)
    assert (codes.shape, scales.shape, scales.dtype) == ((2, 3, 32), (6, 2), torch.float8_e8m0fnu)
    assert torch.equal(scaled * compat.e8m0_to_f32(scales).view(12, 1), x.float().view(12, 32))
    assert torch.equal(raw(compat.per_1x32_f4_quant(x, shuffle=True)[1]), raw(compat.e8m0_shuffle(scales)))
    padded, scales, unpacked = compat.per_1x32_f6_quant(x[0])
    values = compat.fp6_e2m3_to_f32(unpacked) * compat.e8m0_to_f32(scales).repeat_interleave(32, 1)
    assert torch.equal(values, MXTensor(padded, scales, "fp6").dequantize())


@pytest.mark.parametrize("name", ["per_1x32_f4_quant", "per_1x32_f6_quant", "per_1x32_f8_quant", "f32_to_mxfp4"])
def test_the_codes_of_a_transposed_matrix_lie_row_by_row(name):
    """The GEMM is given only their address."""
    x = normal(64, 6).T
    codes, expected = (getattr(compat, name)(each) for each in (x, x.contiguous()))
    codes, expected = (raw(each[0] if isinstance(each, tuple) else each) for each in (codes, expected))
    assert codes.is_contiguous() and torch.equal(codes, expected)


def test_strided_codes_are_packed_and_unpacked():
    packed = random_bytes(8, 6).T
    assert compat.pack_uint4(packed).is_contiguous() and compat.pack_fp6_e2m3(packed).is_contiguous()
    values = compat.mxfp4_to_f32(packed.view(torch.float4_e2m1fn_x2))
    assert torch.equal(raw(compat.f32_to_mxfp4(values)), packed)


def grid(x):
    return torch.meshgrid(*map(torch.arange, x.shape[-2:]), indexing="ij")


def weight_place(n, b, width, lanes=16):
    return n // lanes * lanes * width + b // 16 * 16 * lanes + n % lanes * 16 + b % 16


def scale_place(r, j, width):
    return r // 32 * 32 * width + j // 8 * 256 + j % 4 * 64 + r % 16 * 4 + j // 4 % 2 * 2 + r // 16 % 2


def gate_up_row(row, rows):
    half, i = row // (rows // 2), row % (rows // 2)
    return 32 * (i // 16) + 16 * half + i % 16


def test_the_weight_shuffles_follow_the_formula():
    assert weight_place(17, 35, 128) == 2579
    experts = random_bytes(2, 96, 128)
    n, b = grid(experts)
    for lanes in (16, 32):
        shuffled = compat.shuffle_weight_w4(experts[0].view(torch.float4_e2m1fn_x2), lanes, True, False)
        assert (shuffled.shape, shuffled.dtype) == ((96, 128), torch.float4_e2m1fn_x2)
        assert torch.equal(raw(shuffled).flatten()[weight_place(n, b, 128, lanes)], experts[0])
    for gate_up in (False, True):
        place = weight_place(gate_up_row(n, 96) if gate_up else n, b, 128)
        assert torch.equal(compat.shuffle_weight_w4(experts, 16, gate_up, True).flatten(1)[:, place], experts)
    halves = compat.shuffle_weight(experts[0].view(torch.float16))
    assert halves.shape == (96, 64)
    assert torch.equal(raw(halves).flatten()[weight_place(n, b, 128)], experts[0])


def test_the_scale_shuffles_follow_the_formula():
    assert scale_place(49, 13, 16) == 839
    experts = random_bytes(3, 96, 16)
    r, j = grid(experts)
    for gate_up in (False, True):
        shuffled = compat.shuffle_scale_w4(experts.flatten(0, 1), 3, gate_up)
        assert shuffled.shape == (288, 16)
        assert torch.equal(shuffled.view(3, -1)[:, scale_place(gate_up_row(r, 96) if gate_up else r, j, 16)], experts)
    ragged = experts[0, :49, :13]
    padded = compat.e8m0_shuffle(ragged)
    assert padded.shape == (256, 16)
    assert torch.equal(padded.flatten()[scale_place(*grid(ragged), 16)], ragged)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: compat.e8m0_shuffle(torch.zeros(2, 3, 4).byte()),
            ValueError,
            r"a matrix.*reshape it from \(2, 3, 4\)",
        ),
        (lambda: compat.shuffle_scale_w4(random_bytes(48, 8), 1, False), ValueError, r"32 rows.*\(48, 8\)"),
        (lambda: compat.shuffle_scale_w4(random_bytes(32, 90), 1, False), ValueError, r"8 bytes.*\(32, 90\)"),
        (lambda: compat.shuffle_scale_w4(random_bytes(32, 8), 2, False), ValueError, "64 rows"),
        (lambda: compat.shuffle_weight_w4(random_bytes(24, 64), 16, False, False), ValueError, "16 rows"),
        (lambda: compat.shuffle_weight_w4(random_bytes(16, 64), 16, False, True), ValueError, "3 axes"),
        (lambda: compat.shuffle_weight(random_bytes(16, 64), use_int4=True), ValueError, "use_int4"),
        (lambda: compat.per_1x32_f4_quant(torch.ones(2, 48)), ValueError, r"multiple of 32.*\(2, 48\)"),
        (lambda: compat.per_1x32_f8_quant(random_bytes(2, 32)), TypeError, "x must be of.*uint8"),
        (lambda: compat.pack_fp6_e2m3(random_bytes(6)), ValueError, "multiple of 4"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
