"""The GEMM on sm_120's block-scaled mma.sync: its results, its machine code, and that nothing takes it unchecked."""

import itertools
from contextlib import nullcontext

import pytest
import torch

import flydsl.compiler as flyc
from flydsl.autotune import GraphTimer
from flydsl.ir.target import gpu_target
from flydsl.runtime.device import DeviceProperties
from prebuilt_kernels import GemmConfig, MXTensor, autotuning, explain_gemm, grouped_gemm, launch_gemm, preshuffle
from prebuilt_kernels.gemm import _sm120
from prebuilt_kernels.gemm._task import GemmTask
from prebuilt_kernels.tuning import _choice
from prebuilt_kernels.tuning._lists import short_list
from tests.prebuilt_kernels.gemm_support import check, encode, exactly, normal, operands
from tests.prebuilt_kernels.moe_support import GPT_OSS, check_grouped, grouped_operands

SM120, TIGHT = GemmConfig(kernel="sm120"), 1e-5
RTX_5090 = DeviceProperties(gpu_target("sm_120a"), 170)


def varied(*shape, kind, device, seed=0):
    """Each block has a size of its own, so that no scale will do for another."""
    sizes = 2 ** (1.5 * normal(*shape[:-1], shape[-1] // 32, device=device, seed=seed + 2))
    return encode(normal(*shape, device=device, seed=seed) * sizes.repeat_interleave(32, -1), kind)


@pytest.mark.parametrize(
    ("a", "b", "batch", "fields"),
    [
        ("fp4", "fp4", (2,), {"block_m": 64, "block_n": 64, "block_k": 256}),
        ("fp6", "fp4", (), {"block_m": 32, "block_n": 64, "k_splits": 2}),
        ("fp4", "fp6", (), {"block_m": 32, "block_n": 64, "warps_n": 1}),
    ],
)
def test_products(a, b, batch, fields, sm120):
    """Every edge is ragged, and K ends within a step."""
    x, w = varied(*batch, 69, 672, kind=a, device=sm120), varied(*batch, 75, 672, kind=b, device=sm120, seed=1)
    bias, config = normal(1, 75, device=sm120)[0], GemmConfig(kernel="sm120", **fields)
    check(x, w if batch else preshuffle(w), bound=TIGHT, bias=bias, config=config)


def test_groups_with_an_activation_and_a_float_a(sm120):
    a, b, offsets = grouped_operands([40, 0, 3, 33], 64, 160, device=sm120)
    check_grouped(a, preshuffle(b), offsets, a_dtype="fp8", activation=GPT_OSS, config=SM120)


def test_a_nan_stays_in_its_row_and_extreme_scales_cancel(sm120):
    a, b = operands(9, 8, 64, "fp8", device=sm120)
    a, b = MXTensor(a.data, a.scales + 120, "fp8"), MXTensor(b.data, b.scales - 120, "fp4")
    a.scales[3, 1] = 255
    out, expected = launch_gemm(a, b, out_dtype=torch.float32, config=SM120), exactly(a) @ exactly(b).T
    torch.testing.assert_close(out, expected.float(), equal_nan=True, rtol=1e-5, atol=1e-4)
    assert out.isnan().sum() == 8


@pytest.mark.parametrize(("a", "b"), [("fp8", "fp4"), ("fp4", "fp8")])
def test_there_are_no_bank_conflicts_and_no_wasted_sectors(a, b, monkeypatch):
    """Each operand is read once by ldmatrix, and once a few codes at a time. The shuffle of A's scales is left out."""
    monkeypatch.setenv("ARCH", "sm_120a")
    x, w = operands(32, 64, 256, a, b, device="cpu")
    w, config = preshuffle(w), GemmConfig(kernel="sm120", block_m=32, block_n=64)
    with flyc.memory_report() as report:
        check(x, w, out_dtype=torch.bfloat16, pad=16, config=config)
    lines = [line for line in report.lines if "_gfx950" not in line.filename]
    assert len({(line.space, line.access) for line in lines}) == 4
    assert all(line.transactions == line.ideal for line in lines), report


def test_what_it_cannot_multiply_takes_the_16_bit_kernel(monkeypatch):
    monkeypatch.setenv("ARCH", "sm_121a")
    x, b = torch.zeros(4, 64, dtype=torch.bfloat16), encode(torch.zeros(8, 64), "fp4")
    long = MXTensor(*(torch.zeros(1, n, dtype=torch.uint8) for n in (32784, 2049)), "fp4")
    found = explain_gemm(x, b, a_dtype="fp8", config=SM120)
    assert (found.kernel, found.fp8_share) == ("sm120", 1)
    assert explain_gemm(x, b, a_dtype="fp8", config=found.config).config == found.config
    for pair, options in (((x, b), {}), ((x, b), {"a_dtype": "fp8", "exact": True}), ((long, long), {})):
        assert explain_gemm(*pair, config=SM120, **options).kernel == "mma"


@pytest.mark.parametrize(
    ("arch", "fields", "message"),
    [
        ("sm_100a", {}, "the sm120 kernel, but the device is sm_100a"),
        ("sm_120a", {"block_m": 16}, "multiples of 32"),
        ("sm_120a", {"block_m": 128, "block_n": 256, "stages": 4}, "101376 bytes of shared memory on sm_120a"),
    ],
)
def test_a_config_that_cannot_run(arch, fields, message, monkeypatch):
    monkeypatch.setenv("ARCH", arch)
    with pytest.raises(ValueError, match=message):
        launch_gemm(*operands(4, 8, 64, device="cpu"), config=GemmConfig(kernel="sm120", **fields))


def test_it_is_never_the_default_but_a_quick_search_tries_it():
    for m, a, b in itertools.product((1, 100, 8192), ("fp4", "fp6", "fp8", "bf16"), ("fp4", "fp8")):
        task = GemmTask(1, m, 4096, 4096, a, b)
        assert task.default(RTX_5090).kernel == "mma"
        assert any(config.kernel == "sm120" for config in short_list(task, RTX_5090)) == (a != "bf16")
        assert not _sm120.candidates(task, DeviceProperties(gpu_target("sm_100a"), 148))


def test_a_search_takes_it_only_if_its_sums_are_exact_enough(monkeypatch, tmp_path):
    """An error of 1e-3 is what a narrow adder would give, and is within a bf16 output's own rounding."""
    monkeypatch.setenv("ARCH", "sm_120a")
    monkeypatch.setattr(GraphTimer, "time", lambda self, config: 1.0 if config.kernel == "sm120" else 2.0)
    monkeypatch.setattr(_choice, "short_list", lambda task, device: task.candidates(device)[:2])
    monkeypatch.setattr(_choice.short_list, "cache_clear", lambda: None, raising=False)
    (a, b), launch = operands(8, 8, 64, "fp8", device="cpu"), _sm120.launch
    for error, kernel in ((1e-3, "mma"), (0, "sm120")):
        monkeypatch.setenv("FLYDSL_AUTOTUNE_CACHE_DIR", str(tmp_path / kernel))
        monkeypatch.setattr(_sm120, "launch", lambda part, *rest, e=error: (launch(part, *rest), part.out.mul_(1 + e)))
        with pytest.warns(UserWarning, match="its sums are 1.0e-03 from") if error else nullcontext(), autotuning():
            explain_gemm(a, b)
        assert explain_gemm(a, b).kernel == kernel
    _choice._forget()


@pytest.mark.parametrize("a", ["fp4", "fp8"])
def test_the_largest_tile_does_not_spill(a, ptxas):
    """In a grouped product, which takes the most registers."""
    config = _sm120.choose_config(GemmTask(1, 8192, 8192, 8192, a, "fp4"), RTX_5090, SM120)
    assert (config.block_m, config.block_n, config.k_splits) == (128, 256, 1)
    with flyc.compile_only("sm_120a"):
        x, w, offsets = grouped_operands([8], 8, 64, a)
        infos = flyc.kernel_info(grouped_gemm, x, preshuffle(w), offsets, activation=GPT_OSS, config=config)
    (info,) = (info for info in infos if info.name == "mma_kernel")
    assert info.blocks_per_sm and not info.local_bytes and not info.warnings
    assert ("kind::mxf4." if a == "fp4" else "kind::mxf8f6f4.") in info.assembly


@pytest.mark.parametrize(("stages", "has_pdl"), [(2, False), (6, True)])
def test_pdl_is_only_for_tiles_of_which_an_sm_holds_one(stages, has_pdl, ptxas):
    config = GemmConfig(kernel="sm120", block_m=32, block_n=128, stages=stages)
    with flyc.compile_only("sm_120a"):
        *_, info = flyc.kernel_info(launch_gemm, *operands(8, 8, 64, device="cpu"), config=config)
    assert (info.blocks_per_sm == 1) == ("griddepcontrol" in info.assembly) == has_pdl
