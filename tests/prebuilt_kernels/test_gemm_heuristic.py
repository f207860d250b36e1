"""The choice of a config, and what ptxas makes of the configs that are chosen."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import flydsl.compiler as flyc
from flydsl.runtime.device import device_properties
from prebuilt_kernels import GemmConfig, MXTensor, launch_gemm, preshuffle, quantize_mx
from prebuilt_kernels.gemm._config import Problem
from prebuilt_kernels.gemm._sm90.heuristic import candidates, choose_config
from prebuilt_kernels.gemm._sm90.plan import make_plan
from tests.prebuilt_kernels.gemm_support import operands
from tests.prebuilt_kernels.sass_support import main_loops

H100 = 132


def problem(m, n=8192, k=8192, may_fold=True):
    return Problem(1, m, n, k, "fp4" if may_fold else "bf16", "fp4")


@settings(max_examples=300, derandomize=True, deadline=None)
@given(
    st.integers(1, 4), st.integers(1, 20000), st.integers(1, 40000), st.integers(1, 20000),
    st.sampled_from(list(itertools.product(["fp4", "fp8", "bf16", "f16"], ["fp4", "fp8"], [False, True]))),
    st.sampled_from(["narrow", "16-bit", "f32"]), st.sampled_from([4, 78, 114, H100]),
)  # fmt: skip
def test_every_problem_gets_a_config_that_fits(batch, m, n, blocks, formats, out, multiprocessors):
    task = Problem(batch, m, n, 32 * blocks, *formats, out)
    config = choose_config(task, multiprocessors)
    plan = make_plan(config, task)
    assert (
        plan.pipeline_bytes + plan.token_bytes + plan.epilogue_bytes + plan.inbox_bytes + 16 * plan.stages + 1024
        <= 227 * 1024
    )
    assert plan.parts_k == 1 or task.tiles(config.tile_m, config.tile_n) * config.split_k <= 2 * multiprocessors
    assert config in candidates(task, multiprocessors)  # or a saved winner would not outlive the heuristic


@pytest.mark.parametrize(("m", "n", "k"), [(1, 8192, 8192), (24, 4096, 14336), (100, 5760, 2880), (777, 14336, 4096)])
def test_most_of_the_card_gets_work(m, n, k):
    config = choose_config(problem(m, n, k), H100)
    assert problem(m, n, k).tiles(config.tile_m, config.tile_n) * config.split_k >= H100 * 2 / 3


def test_an_sm_has_room_for_no_more_than_its_share_of_the_blocks(ptxas):
    """After another kernel they would crowd onto some SMs, which timing one product back to back does not show."""
    config = GemmConfig(tile_m=8, tile_n=64, warpgroups=1, blocks_per_sm=3)
    for share in (1, 2, 3):
        a, b = operands(8, 64 * share * device_properties("cpu").multiprocessors, 64, "bf16", device="cpu")
        assert flyc.kernel_info(launch_gemm, a, b, config=config)[-1].blocks_per_sm == share


def test_more_tiles_than_a_grid_holds_get_persistent_blocks():
    task = Problem(70000, 64, 64, 65536, "bf16", "fp4")
    assert make_plan(choose_config(task, H100), task).parts_k == 1


@pytest.mark.parametrize(("k", "subtile_m", "stages"), [(2880, 64, 3), (8192, 32, 4)])
def test_only_a_short_k_gives_up_its_fourth_stage_for_larger_subtiles(k, subtile_m, stages):
    plan = make_plan(GemmConfig(stage_k=128), problem(128, k=k))
    assert (plan.folds, plan.subtile_m, plan.stages) == (True, subtile_m, stages)


def test_all_batch_sizes_share_a_few_configs():
    assert len({choose_config(problem(m), H100) for m in range(1, 8193, 8)}) <= 20


@pytest.mark.parametrize(
    ("m", "k", "dtype"),
    [
        (1, 8192, "fp8"),
        (16, 8192, "bf16"),
        (64, 8192, "fp4"),
        (64, 8192, "bf16"),
        (128, 8192, "fp6"),
        (512, 28672, "fp4"),
        (8192, 8192, "fp4"),
        (5133, 32768, "bf16"),
    ],
)
def test_ptxas_neither_spills_nor_serialises_wgmma(m, k, dtype, ptxas, tmp_path):
    config = choose_config(problem(m, k=k, may_fold=dtype in ("fp4", "fp6")), H100)
    a, b = operands(min(m, 8), 64, k, dtype, device="cpu")
    *passes, gemm = flyc.kernel_info(launch_gemm, a, preshuffle(b), out_dtype=torch.bfloat16, config=config)
    assert gemm.name == "hopper_kernel" and not any(each.warnings for each in (gemm, *passes))
    assert not any(each.spill_bytes for each in passes)
    assert gemm.spill_bytes <= 16 * (config.fold and config.tile_m == 256)
    loops = [text for text in map("".join, main_loops(gemm, tmp_path)) if "GMMA" in text]
    assert loops and not any("LDL" in loop or "STL" in loop for loop in loops)
    assert all(loop.count("R2UR") < loop.count("GMMA") for loop in loops)  # its descriptors stay in uniform registers


@pytest.mark.parametrize("arch", ["sm_90a", "sm_80"])
def test_tensors_past_32_bits_compile(arch):
    """Their extents are Int64, so they have code of their own. Nothing here touches their memory."""

    def untouched(rows, k):
        return MXTensor(*(torch.empty(rows, k // n, dtype=torch.uint8) for n in (2, 32)), "fp4")

    with flyc.compile_only(arch):
        assert launch_gemm(untouched(66000, 64), untouched(33000, 64)).numel() > 2**31
        wide = torch.empty(2**16, 2**15, dtype=torch.bfloat16)
        assert quantize_mx(wide, "fp6").data.numel() == 2**31
        assert launch_gemm(wide, untouched(64, 2**15)).shape == (2**16, 64)
        if arch == "sm_90a":
            assert launch_gemm(untouched(256, 2**19), preshuffle(untouched(2**13, 2**19))).shape == (256, 2**13)
