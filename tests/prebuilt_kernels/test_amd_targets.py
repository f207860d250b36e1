"""The kernels that are not written for AMD: right with waves of 64 lanes, and compiled for both of its GPUs."""

import re

import pytest
import torch

import flydsl.compiler as flyc
from prebuilt_kernels import GemmConfig, launch_gemm
from prebuilt_kernels.attention import decode_attention
from prebuilt_kernels.norm import rmsnorm
from tests.prebuilt_kernels import attention_support, gemm_support


def gemm(is_run):
    a, b = gemm_support.operands(70, 67, 96, "bf16", "fp4", device="cpu")
    for config in (None, GemmConfig(kernel="fma")):
        (gemm_support.check if is_run else launch_gemm)(a, b, config=config)


def norm(is_run):
    x, weight, dy = (gemm_support.normal(rows, 3584, seed=i).half() for i, rows in enumerate((5, 1, 5)))
    got, exact = (
        [t.to(dtype, copy=True).requires_grad_() for t in (x, weight[0])] for dtype in (x.dtype, torch.double)
    )
    y, reference = rmsnorm(*got, 1e-6), torch.nn.functional.rms_norm(exact[0], (3584,), exact[1], 1e-6)
    y.backward(dy)
    reference.backward(dy.double())
    if is_run:
        for result, expected in ((y, reference), *((a.grad, b.grad) for a, b in zip(got, exact, strict=True))):
            torch.testing.assert_close(result.double(), expected, rtol=2**-10, atol=1e-5)


def attention(is_run):
    plain = attention_support.make_case("cpu", [0, 5, 300], 10, 2, dim=128)
    paged = attention_support.make_case("cpu", [90, 3], 4, 2, page=16, cache=attention_support.FP8)
    for case in (plain, paged | {"k_scale": 0.5, "v_scale": 2.0, "softcap": 20.0}):
        attention_support.check(case) if is_run else decode_attention(**case)


@pytest.mark.parametrize("work", [gemm, norm, attention])
def test_results(amd, work):
    work(is_run=True)


@pytest.mark.parametrize("work", [gemm, norm, attention])
def test_code_objects_link_and_do_not_spill(amd, linker, dumped, tmp_path, work):
    with flyc.compile_only(amd):
        work(is_run=False)
    listings = [dumped(folder.name) for folder in tmp_path.iterdir()]
    assert listings
    for isa in listings:
        assert f"amdgcn-amd-amdhsa--{amd}" in isa
        assert set(re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", isa)) == {"0"}
