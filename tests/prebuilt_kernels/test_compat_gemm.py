"""FlyDSL's pointer-level launch_gemm, called as its users call it."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.errors import LaunchError
from prebuilt_kernels import MXTensor, compat
from tests.prebuilt_kernels.gemm_support import assert_close, exactly, normal

STRIDES = ("a_row_stride", "a_batch_stride", "sca_row_stride", "sca_batch_stride", "c_row_stride", "c_batch_stride")


def quantised(x, dtype):
    """The codes of the rows of `x`, the shuffled scales of those rows padded to 32, and the values."""
    padded = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 32))
    codes, scales = (t.view(torch.uint8) for t in getattr(compat, f"per_1x32_f{dtype[2]}_quant")(padded)[:2])
    values = exactly(MXTensor(codes, scales, dtype))[: len(x)]
    return codes[: len(x)], compat.shuffle_scale_w4(scales, 1, False), values


def problem(m, n, k, a_dtype, b_dtype, device="cpu", seed=0):
    spread = 2.0 ** (normal(m + n, k // 32, device=device) * 2).round().repeat_interleave(32, 1)
    a, a_scales, x = quantised(normal(m, k, device=device, seed=seed) * spread[:m], a_dtype)
    b, b_scales, w = quantised(normal(n, k, device=device, seed=seed + 1) * spread[m:] / 256, b_dtype)
    return a, compat.shuffle_weight_w4(b, 16, False, False), a_scales, b_scales, x @ w.T


def pointer(x, offset=0):
    return flyc.from_c_void_p(fx.Uint8, x.data_ptr() + offset)


def arguments(out, operands, m, n, k, tile, a_dtype, b_dtype):
    names = ("arg_c", "arg_a", "arg_b", "arg_scale_a", "arg_scale_b")
    return {
        **dict(zip(names, map(pointer, (out, *operands)), strict=True)),
        "i32_m": m,
        "i32_n": n,
        "stream": torch.cuda.current_stream() if out.is_cuda else None,
        "N": n,
        "K": k,
        **dict(zip(("tile_m", "tile_n", "tile_k"), tile, strict=True)),
        "a_dtype": a_dtype,
        "out_dtype": "bf16" if out.dtype == torch.bfloat16 else "fp16",
        "b_dtype": b_dtype,
        "batch": 1,
        **dict.fromkeys(STRIDES, -1),
        "waves_per_eu": 0,
    }


def check_one(device, m, tile, a_dtype, b_dtype):
    *operands, reference = problem(m, 256, 768, a_dtype, b_dtype, device)
    buffer = torch.full((m + 1, 256), torch.nan, dtype=torch.bfloat16, device=device)
    compat.launch_gemm(*arguments(buffer, operands, m, 256, 768, tile, a_dtype, b_dtype).values())
    assert_close(buffer[:m], reference, 2e-5)
    assert buffer[m].isnan().all()


@pytest.mark.parametrize(("arch", "a_dtype", "b_dtype"), [("gfx950", "fp4", "fp4"), ("gfx942", "fp8", "fp8")])
def test_flydsl_data_on_amd(monkeypatch, arch, a_dtype, b_dtype):
    monkeypatch.setenv("ARCH", arch)
    check_one("cpu", 77, (64, 128, 128), a_dtype, b_dtype)


def test_flydsl_data_on_nvidia(device):
    check_one(device, 77, (64, 128, 128), "fp6", "fp4")


@pytest.mark.parametrize("arch", ["gfx950", "sm_90a"])
def test_a_strided_batch(monkeypatch, arch):
    """A and C are [M, batch, ...]. The rows of C are not aligned, and every gap in the inputs holds NaN."""
    monkeypatch.setenv("ARCH", arch)
    m, n, k = 40, 128, 512
    a, b, a_scales, b_scales, reference = map(
        torch.stack, zip(*(problem(m, n, k, "fp8", "fp8", seed=seed) for seed in (0, 5)), strict=True)
    )
    a = torch.nn.functional.pad(a.transpose(0, 1), (0, 16), value=255).contiguous()
    a_scales = torch.nn.functional.pad(a_scales.view(2, 2, k), (0, 4, 0, 1), value=255)
    buffer = torch.full((m, 2, n + 3), torch.nan, dtype=torch.float16)
    strides = (a.stride(0), a.stride(1), a_scales.stride(1) // 4, a_scales.stride(0), 2 * (n + 3), 2 * (n + 3))
    given = arguments(buffer, (a, b, a_scales, b_scales), m, n, k, (32, 128, 256), "fp8", "fp8")
    compat.launch_gemm(**given | dict(zip(STRIDES, strides, strict=True)) | {"batch": 2, "waves_per_eu": 2})
    assert_close(buffer[..., :n].transpose(0, 1), reference, 2e-5)
    assert buffer[..., n:].isnan().all()


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"K": 384}, ValueError, "K must be a positive multiple of 256.*384"),
        ({"N": 100}, ValueError, "N must be.*100"),
        ({"tile_m": 48}, ValueError, "tile_m must be a multiple of 32.*48"),
        ({"tile_n": 64}, ValueError, "tile_n must be a multiple of 128.*64"),
        ({"tile_k": 512}, ValueError, "tile_k must be 128 or 256, got 512"),
        ({"tile_m": 32, "tile_k": 128}, ValueError, "multiple of 4096 bytes.*2048"),
        ({"tile_m": 64.0}, TypeError, "tile_m must be an int"),
        ({"a_dtype": "int4"}, ValueError, "a_dtype must be.*'int4'"),
        ({"b_dtype": "fp6"}, ValueError, "b_dtype must be.*'fp6'"),
        ({"out_dtype": "f32"}, ValueError, "out_dtype must be.*'f32'"),
        ({"batch": 0}, ValueError, "batch must be positive"),
        ({"c_row_stride": 64}, ValueError, "c_row_stride must be at least 128.*64"),
        ({"batch": 2, "a_row_stride": 136}, ValueError, "a_row_stride must be a multiple of 16.*136"),
        ({"batch": 2, "a_row_stride": 2**30}, ValueError, "a_row_stride must be at most"),
        ({"batch": 2, "c_batch_stride": 512}, LaunchError, "batches of C overlap when M is 4"),
        ({"i32_n": 256}, LaunchError, "i32_n must equal N, which is 128; got 256"),
        ({"i32_m": -1}, LaunchError, "i32_m must not be negative"),
        ({"arg_a": 8}, LaunchError, "arg_a must be aligned to 16 bytes"),
        ({"arg_scale_b": 2}, LaunchError, "arg_scale_b must be aligned to 4 bytes"),
    ],
)
def test_bad_arguments_are_named_before_anything_is_written(change, error, message):
    inputs, out = torch.full((2**16,), 127, dtype=torch.uint8), torch.zeros(8, 128, dtype=torch.bfloat16)
    change = {name: pointer(inputs, value) if name.startswith("arg_") else value for name, value in change.items()}
    with pytest.raises(error, match=message):
        compat.launch_gemm(**arguments(out, [inputs] * 4, 4, 128, 256, (64, 128, 256), "fp4", "fp4") | change)
    assert not out.any()
