"""The examples and the prebuilt kernels run clean under FLYDSL_CHECK, and the Hopper GEMM does not with a wait less."""

import inspect
import runpy
from pathlib import Path

import pytest
import torch

import flydsl.compiler as flyc
from flydsl import KernelError
from flydsl.expr import nvvm
from prebuilt_kernels import GemmConfig, preshuffle, rmsnorm_bwd, rmsnorm_fwd
from prebuilt_kernels.attention import AttentionConfig
from prebuilt_kernels.gemm import _launch
from prebuilt_kernels.gemm._epilogue import Epilogue
from tests.prebuilt_kernels import attention_support
from tests.prebuilt_kernels.gemm_support import check, operands

EXAMPLES = Path(__file__).parents[2] / "examples"
HOPPER = {
    "fold": ("fp4", {"tile_m": 96}),
    "direct": ("fp4", {"tile_m": 96, "wide_stores": False}),
    "split": ("bf16", {"tile_m": 16, "split_k": 2}),
}


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("FLYDSL_CHECK", "1")


def multiply(kind, settings, m=200, n=392, k=1312):
    a, b = operands(m, n, k, kind, device="cpu")
    b = b if settings.get("kernel") in ("mma", "fma") else preshuffle(b)
    check(a, b, out_dtype=torch.bfloat16, config=GemmConfig(**settings))


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_examples(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


@pytest.mark.parametrize("path", HOPPER)
def test_the_hopper_gemm(path):
    multiply(*HOPPER[path])


@pytest.mark.parametrize(
    ("arch", "settings"),
    [
        ("sm_90a", {"kernel": "mma"}),
        ("sm_90a", {"kernel": "fma"}),
        ("gfx950", {"kernel": "gfx950", "tile_m": 32, "use_async_copy": True}),
        ("gfx950", {"kernel": "gfx950", "tile_m": 32, "use_async_copy": False}),
    ],
)
def test_the_other_gemms(arch, settings, monkeypatch):
    monkeypatch.setenv("ARCH", arch)
    multiply("fp4", settings, 35, 136, 800)


@pytest.mark.parametrize(("rows", "width"), [(203, 1024), (43, 4096), (11, 32768)])
def test_rmsnorm(rows, width):
    x, weight = torch.ones(rows, width, dtype=torch.bfloat16), torch.ones(width, dtype=torch.bfloat16)
    y, rstd = rmsnorm_fwd(x, weight, store_rstd=True)
    _, dweight = rmsnorm_bwd(x, weight, x, rstd)
    assert (y == 1).all() and (dweight == rows).all()


@pytest.mark.parametrize(
    ("config", "schedule"), [(None, "cooperative"), (AttentionConfig(tensor_cores=False, warps=4, blocks=4), "split")]
)
def test_attention(config, schedule):
    case = attention_support.make_case("cpu", [3, 900, 0, 40], 8, 2, page=16)
    attention_support.check(case, config=config, schedule=schedule)


@pytest.mark.parametrize(
    ("path", "owner", "name", "caller"),
    [
        ("fold", nvvm, "fence_proxy_async", "_store_staged"),
        ("fold", nvvm, "cp_async_wait", "finish"),
        ("fold", nvvm, "tma_store_wait", "_meet_with_buffers_free"),
        ("fold", nvvm, "wgmma_wait", "multiply_e4m3"),
        ("fold", nvvm.Pipeline, "wait", "multiply_e4m3"),
        ("fold", nvvm.Mbarrier, "wait", "acquire"),
        ("direct", Epilogue, "_meet", "finish"),  # staged stores have a barrier of their own there
        ("fold", Epilogue, "_meet_with_buffers_free", "finish"),
        ("fold", Epilogue, "_meet_with_buffers_free", "_store_staged"),
        ("split", nvvm, "wgmma_wait", "multiply_bf16"),
        ("split", nvvm.Pipeline, "wait", "multiply_bf16"),
        ("split", nvvm, "named_barrier", "_publish"),
        ("split", nvvm, "cluster_barrier", "_publish"),
        ("split", nvvm.Mbarrier, "wait", "_outlast_readers"),
    ],
    ids=lambda value: getattr(value, "__name__", value),
)
def test_the_hopper_gemm_needs_its_barriers_and_waits(path, owner, name, caller, monkeypatch):
    """One function's calls of one of them are left out of the trace."""
    original = getattr(owner, name)

    def mutant(*arguments):
        if caller not in inspect.currentframe().f_back.f_code.co_qualname.split("."):
            original(*arguments)

    monkeypatch.setattr(owner, name, mutant)
    monkeypatch.setattr(_launch, "_run_hopper", flyc.jit(_launch._run_hopper._source.function))
    with pytest.raises(KernelError):
        multiply(*HOPPER[path])
