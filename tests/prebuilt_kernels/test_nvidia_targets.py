"""The self-test's calls on GPUs that CI lacks: assembled at a model's sizes, and run small on the CPU back end."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.runtime import device
from prebuilt_kernels.selftest._cases import FAMILIES, Maker
from tests.prebuilt_kernels.sass_support import spills_in_main_loops

SMS = {"sm_80": 108, "sm_86": 82, "sm_89": 128, "sm_90a": 132, "sm_100a": 148, "sm_120a": 170}
# Between them these launch every kernel. The first are those that are short of registers or of shared memory.
LARGE = [("gemm", "fp8 x fp4"), ("rmsnorm", "backward"), ("decode", "bf16 cache"), ("prefill", "bf16")]
ALL = [
    *LARGE, ("quantize", "fp8"), ("gemm", "backward"), ("moe", "router"), ("moe", "few tokens"),
    ("rmsnorm", "forward"), ("decode", "append_kv"),
]  # fmt: skip
RUN = ["sm_80", "sm_120a"]  # the oldest and the newest


class Uninitialised(Maker):
    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype)


@pytest.mark.parametrize("arch", SMS)
def test_the_default_kernels_assemble_fit_and_keep_spills_out_of_their_main_loops(arch, ptxas, monkeypatch, tmp_path):
    monkeypatch.setattr(device, "IMITATED_MULTIPROCESSORS", SMS[arch])
    with flyc.compile_only(arch):
        for family, name in ALL if arch in RUN else LARGE:
            infos = flyc.kernel_info(FAMILIES[family][name](Uninitialised(torch.device("cpu"), is_small=False)).run)
            assert infos
            for info in infos:
                assert f".target {arch}\n" in info.assembly and info.blocks_per_sm and not info.warnings, info
                assert not spills_in_main_loops(info, tmp_path), info


def test_a_spill_in_a_loop_is_found(ptxas, tmp_path):
    @flyc.kernel
    def crowded(x):
        sums = fx.full(48, 0.0, fx.Float32)
        for row in range(x.shape[0]):
            sums = sums * sums + x[row, fx.thread_idx.x]
            sums += fx.Vector.from_elements([x[row, i] for i in fx.range_constexpr(48)])
        x[0, fx.thread_idx.x] = sums.reduce("add")

    @flyc.jit
    def launch(x):
        crowded(x).launch(block=32, value_attrs={"nvvm.maxnreg": 32})

    assert spills_in_main_loops(*flyc.kernel_info(launch, torch.empty(9, 48)), tmp_path)


@pytest.mark.parametrize("arch", RUN)
def test_the_default_kernels_are_right(arch, monkeypatch, poisoned):
    monkeypatch.setenv("ARCH", arch)
    for family, name in [*ALL, ("decode", "MLA")]:
        torch.manual_seed(0)
        case = FAMILIES[family][name](Maker(torch.device("cpu"), is_small=True))
        assert case.error(*case.run()) <= 1, (family, name)
        results = case.run()  # a replay
        assert case.error(*results) <= 1, (family, name)
        for i, result in enumerate(results):  # a row in the middle of each becomes its neighbour
            wrong = result.clone()
            rows = wrong.flatten(0, -2) if wrong.ndim > 1 else wrong
            rows[len(rows) // 2] = rows[len(rows) // 2 - 1]
            assert case.error(*results[:i], wrong, *results[i + 1 :]) > 1, (family, name, i)
        case.peer()
