"""The examples and the prebuilt kernels run clean under FLYDSL_CHECK, and no kernel does with a barrier or wait less.

A barrier may be idle for one shape or config, so it is enough that one of its package's cases needs it.
"""

import ast
import functools
import linecache
import re
import runpy

import pytest
import torch

from prebuilt_kernels import (
    AttentionConfig,
    GemmConfig,
    PrefillConfig,
    build_rmsnorm_bwd_module,
    merge_attention_states,
    preshuffle,
    quantize_mx,
    rmsnorm_bwd,
    rmsnorm_fwd,
    topk_softmax,
)
from prebuilt_kernels._operator import DIRECT
from prebuilt_kernels.gemm._backward.operations import BIAS_GRADIENT
from prebuilt_kernels.hf._plain import gemv
from prebuilt_kernels.moe import _permute
from tests.prebuilt_kernels import (
    append_support,
    attention_support,
    gemm_support,
    moe_support,
    mutation_support,
    prefill_support,
)
from tests.prebuilt_kernels.mutation_support import ROOT

EXAMPLES = ROOT.parent / "examples"
SYNCHRONISING = re.compile(r"(?<!sched_)barrier$|wait|_sync$|fence_proxy|acquire|Pipeline$")
FOR_SPEED = "named_barrier(_TURN"  # warpgroups take turns on the tensor cores, and share no data


@pytest.fixture(autouse=True)
def checking(monkeypatch):
    monkeypatch.setenv("FLYDSL_CHECK", "1")


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_examples(name, monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)
    runpy.run_path(str(EXAMPLES / name), run_name="__main__")


def multiply(kind, m, n, k, **settings):
    a, b = gemm_support.operands(m, n, k, kind, device="cpu")
    b = b if settings.get("kernel") in ("mma", "mfma", "fma") else preshuffle(b)
    gemm_support.check(a, b, out_dtype=torch.bfloat16, config=GemmConfig(**settings))


def fall_back(k, m=2):
    """One matrix has a token that needs bf16 and two outlier rows. The other has so many that their tile needs it."""
    x, w = gemm_support.normal(2, m, k), gemm_support.normal(2, 128, k, seed=1)
    x[0, 1, 0], w[0, [3, 100], 0], w[1, 5:14, 0] = 2.0**80, 2.0**20, 2.0**20
    a, b = quantize_mx(x, "fp8"), quantize_mx(w, "fp4")
    gemm_support.check(a, b, out_dtype=torch.bfloat16, config=GemmConfig(tile_m=8))


def differentiate(m, n, k):
    a, b = gemm_support.operands(m, n, k, "f16", device="cpu")
    gemm_support.check_gradients(a, preshuffle(b), bias=torch.zeros(n))


def multiply_groups(**settings):
    """A ragged subtile lies between two that take the same buffer."""
    operands = moe_support.grouped_operands([40, 0, 70], 256, 64)
    config = GemmConfig(**{"tile_m": 96, "tile_n": 256} | settings)
    moe_support.check_grouped(*operands, activation=moe_support.GPT_OSS, out_dtype=torch.bfloat16, config=config)


def route(tokens):
    """The layer without its products, so that each token comes back as it was."""
    x = gemm_support.normal(tokens, 260)
    weights, ids = topk_softmax(x[:, :8], 4)
    permuted = _permute.permute(x, ids, 8, True, DIRECT)
    _permute.unpermute(permuted.rows, ids, permuted, weights, out := torch.empty_like(x), DIRECT)
    torch.testing.assert_close(out, x)
    if tokens > 1:
        assert torch.equal(x[_permute.permute(x, ids, 8, False, DIRECT).sources], permuted.rows)


def normalise(rows, width, atomically=False):
    x, weight = torch.ones(rows, width, dtype=torch.bfloat16), torch.ones(width, dtype=torch.bfloat16)
    y, rstd = rmsnorm_fwd(x, weight, store_rstd=True)
    if atomically:
        _atomic_backward(width)(x, weight, x, rstd, torch.empty_like(x), dweight := torch.zeros(width), rows)
    else:
        _, dweight = rmsnorm_bwd(x, weight, x, rstd)
    assert (y == 1).all() and ((dweight - rows).abs() < 0.01).all()


@functools.cache
def _atomic_backward(width):
    return build_rmsnorm_bwd_module(width, "bf16")


def attend(fp8=False, **options):
    case = attention_support.make_case(
        "cpu", [3, 900, 0, 40], 8, 2, page=16, cache=attention_support.FP8 if fp8 else None
    )
    if fp8:
        case |= {"k_scale": 1.0, "v_scale": 1.0}
    out, lse = attention_support.check(case, **options)
    assert torch.equal(merge_attention_states(torch.stack([out, out]), torch.stack([lse, lse]))[0], out)


def prefill(kernel, tile_m):
    """A block takes more tiles than it has stages, whole and ragged."""
    requests = prefill_support.make_requests([(tile_m, tile_m), *[(2, 5)] * 13], 1, 1)
    prefill_support.check(requests, packed=True, config=PrefillConfig(kernel, tile_m, tile_n=32))


def append_and_attend_to_latents():
    append_support.check(append_support.make_case("cpu", 9, 6, 2, 64, 32))
    attention_support.check_mla(attention_support.make_mla_case("cpu", [3, 400], 16))


def sum_columns():
    assert (BIAS_GRADIENT.run((torch.ones(300, 70), torch.float32))[0] == 300).all()


def multiply_a_vector():
    assert (gemv(torch.ones(264).half(), torch.ones(5, 264).half(), None) == 264).all()


def quantise(kind):
    x = torch.ones(70, 96)
    assert torch.equal(preshuffle(quantize_mx(x, kind)).unshuffle().dequantize(torch.float32), x)


def on(arch, function, *arguments, **options):
    return arch, functools.partial(function, *arguments, **options)


FEW_WARPS = {"block_k": 128, "warps_n": 2, "warps_k": 1}
WITH_PDL = {**FEW_WARPS, "stages": 4}  # with 48 tokens, which leaves an SM no room for a second block
CASES = {
    "gemm": [
        on("sm_90a", multiply, "fp4", 200, 392, 1312, tile_m=96),  # folded; a block takes several tiles
        on("sm_90a", multiply, "fp8", 8, 4096, 1568, tile_m=8, stage_k=512),  # a partial sum takes two panels
        on("sm_90a", multiply, "fp8", 8, 4096, 1568, tile_m=8, tile_n=192, warpgroups=3),
        on("sm_90a", fall_back, 288),
        on("sm_90a", multiply, "fp4", 200, 392, 1312, tile_m=96, wide_stores=False),
        on("sm_90a", multiply, "f16", 200, 392, 544, tile_m=120),
        on("sm_90a", multiply, "fp4", 16, 136, 544, tile_m=16, split_k=2, wide_stores=False),
        on("sm_90a", multiply, "bf16", 16, 136, 544, tile_m=16, tile_n=64, stage_k=128, split_k=2),
        on("sm_90a", multiply, "bf16", 96, 128, 288, tile_m=96, split_k=2),  # the sums are sent over the stages
        on("sm_90a", multiply, "fp4", 1, 136, 2848, tile_m=8, stage_k=256, fold=False),  # one kernel
        on("sm_90a", multiply, "bf16", 8, 128, 16672, tile_m=8),  # its sums spill
        on("sm_90a", multiply, "bf16", 8, 64, 33056, tile_m=8, tile_n=64, stage_k=512),  # those of both warpgroups
        on("sm_90a", fall_back, 32800),  # rows too long for registers
        on("sm_120a", multiply, "fp4", 35, 72, 1184, kernel="mma", block_m=48, block_n=32, k_splits=2, **WITH_PDL),
        on("sm_120a", multiply, "fp4", 67, 72, 416, kernel="sm120", block_m=64, block_n=64, stages=2),
        on("gfx942", multiply, "fp4", 35, 72, 416, kernel="mfma", block_m=16, block_n=32, **FEW_WARPS),
        on("gfx950", multiply, "fp4", 35, 136, 800, kernel="gfx950", tile_m=32, use_async_copy=True),
        on("gfx950", multiply, "fp4", 35, 136, 800, kernel="gfx950", tile_m=32, use_async_copy=False),
        on("sm_90a", differentiate, 5, 136, 96),  # two terms of three steps, which is more than the stages
        on("sm_90a", multiply_groups),
        on("sm_90a", fall_back, 64, 100),  # more tiles than their queue holds
        on("sm_120a", multiply_groups, kernel="mma", block_m=48, block_n=32, **WITH_PDL),
    ],
    "hf": [on("sm_90a", multiply_a_vector)],
    "moe": [on("sm_90a", route, tokens) for tokens in (1, 20, 260)],
    "norm": [
        on("sm_90a", normalise, 203, 1024),  # several teams in a block
        on("sm_90a", normalise, 43, 1024, atomically=True),
        on("sm_90a", normalise, 7, 65536),  # a cluster for each row
        on("gfx942", normalise, 11, 32768),  # rows are streamed
    ],
    "attention": [
        on("sm_90a", attend, schedule="cooperative"),
        on("sm_90a", attend, schedule="split", fp8=True),
        on("gfx942", attend, schedule="cooperative"),
        on("sm_90a", attend, config=AttentionConfig(tensor_cores=False, warps=4, blocks=4)),
        on("sm_90a", prefill, "wgmma", 128),
        on("sm_90a", prefill, "mma", 64),
        on("sm_90a", append_and_attend_to_latents),
    ],
    "_column_sum.py": [on("sm_90a", sum_columns), on("sm_90a", normalise, 203, 1024)],
    "mx": [on("sm_90a", quantise, "fp6")],
}


def find(folder):
    """The names of the kernels in a folder, and the places that synchronise."""
    kernels, places = set(), set()
    for path in [folder] if folder.is_file() else folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef) and "flyc.kernel" in map(ast.unparse, node.decorator_list):
                kernels.add(node.name)
            if (
                isinstance(node, ast.Call)
                and SYNCHRONISING.search(ast.unparse(node.func))
                and "sync=False" not in ast.unparse(node)
            ):
                places.add((path, node.lineno))
    return kernels, places


def test_every_package_that_has_kernels_has_cases():
    assert find(ROOT)[0] == set().union(*(find(ROOT / package)[0] for package in CASES))


@pytest.mark.parametrize("package", CASES)
def test_kernels_run_clean_and_need_each_barrier_and_wait(package, monkeypatch):
    mutation_support.install(monkeypatch)
    needed = set()
    for arch, run in CASES[package]:
        monkeypatch.setenv("ARCH", arch)
        needed |= mutation_support.caught(run, skip=needed)
    chains = {chain for chain in mutation_support.switches if chain[0][0].is_relative_to(ROOT / package)}
    kernels, places = find(ROOT / package)
    assert not kernels - mutation_support.traced_kernels, "no case runs these kernels"
    assert not places - {place for chain in chains for place in chain}, "no case traces these lines"
    needed |= {chain for chain in chains if FOR_SPEED in linecache.getline(str(chain[-1][0]), chain[-1][1])}
    survivors = "\n".join(" > ".join(f"{path.name}:{line}" for path, line in chain) for chain in chains - needed)
    assert not survivors, f"no case needs:\n{survivors}"
