"""examples/flash_attention.py: its results against f64, and the order of its machine code."""

import re

import pytest
import torch

import flydsl.compiler as flyc
from benchmarks import flash_attention as benchmark
from examples.flash_attention import DIM, attention
from tests.prebuilt_kernels.sass_support import disassemble


@pytest.mark.parametrize(("batch", "heads", "tokens"), [(2, 5, 1), (1, 1, 128), (1, 2, 129), (1, 1, 577)])
def test_results(hopper, batch, heads, tokens):
    """One group of heads and a ragged one; one tile, a second with one token, and enough to reuse each stage twice."""
    torch.manual_seed(0)
    padded = torch.full((4, batch, tokens + 1, heads, DIM), torch.nan, dtype=torch.bfloat16, device=hopper)
    q, k, v, out = padded[:, :, :tokens].transpose(2, 3)
    for x, size in ((q, 4), (k, 1), (v, 1)):
        x.copy_(size * torch.randn(x.shape))
    attention(q, k, v, out)
    assert benchmark.error(q, k, v, out) <= 1 and padded[3, :, tokens].isnan().all()


def test_shapes_that_disagree_are_refused():
    q, k = (torch.zeros(1, 1, tokens, DIM, dtype=torch.bfloat16) for tokens in (8, 9))
    with pytest.raises(RuntimeError, match="the shapes must agree"):
        attention(q, k, k, q.clone())


def test_the_benchmark_checks_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(benchmark, "ON_HOPPER", False)
    assert benchmark.main(["--tokens", "70"]) is None and "of its bound" in capsys.readouterr().out
    monkeypatch.setattr(benchmark, "attention", lambda q, k, v, out: out.copy_(v))
    assert "wrong" in benchmark.main(["--tokens", "70"])


def test_the_softmax_overlaps_a_product(ptxas, tmp_path):
    with flyc.compile_only("sm_90a"):
        [info] = flyc.kernel_info(attention, *torch.zeros(4, 1, 1, 8, DIM, dtype=torch.bfloat16))
    assert not info.local_bytes and not info.warnings
    sass = disassemble(info, tmp_path)
    [between_waits] = re.findall(r"DEPBAR\.LE gsb0, 0x1(.*?)DEPBAR\.LE gsb0, 0x0", sass, re.DOTALL)
    assert between_waits.count("MUFU.EX2") >= 64 and between_waits.count("FFMA") >= 64
