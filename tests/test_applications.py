"""The examples that are whole programs: two ranks, and a Llama. On the CPU they run under the checker."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import llama as benchmark

ROOT = Path(__file__).parents[1]


def test_two_ranks_agree_with_one_process():
    command = [sys.executable, ROOT / "examples/distributed/parallel.py"]
    variables = os.environ | {"PYTHONPATH": str(ROOT), "FLYDSL_CHECK": "1"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("2 ranks over gloo") == 3


@pytest.fixture
def llama(monkeypatch):
    monkeypatch.setenv("FLYDSL_CHECK", "1")
    monkeypatch.syspath_prepend(ROOT / "examples/llama")
    return importlib.import_module("generate")


def tiny(llama, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 256, "intermediate_size": 160, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = llama.transformers.LlamaConfig(
        vocab_size=100, num_hidden_layers=2, initializer_range=0.08, tie_word_embeddings=True, **sizes, **options
    )
    model = llama.transformers.LlamaForCausalLM(config).eval()
    for name, parameter in model.named_parameters():
        parameter.data = (parameter.data.uniform_(0.5, 1.5) if "norm" in name else parameter.data).bfloat16()
    return model


@torch.no_grad()
def test_the_llama_matches_transformers_with_dequantised_weights(llama, device):
    original, prompt = tiny(llama).to(device), torch.tensor([3, 14, 15, 92, 65, 35], device=device)
    steps = list(llama.generate(llama.convert(original, 10, "fp4"), prompt, 4))
    assert llama.difference(original, prompt, steps) > 2 * llama.TOLERANCE  # the weights as they were
    assert llama.difference(llama.dequantize(original, "fp4"), prompt, steps) < llama.TOLERANCE


def test_a_model_that_it_would_get_wrong_is_refused(llama):
    with pytest.raises(ValueError, match="no biases"):
        llama.convert(tiny(llama, attention_bias=True), 10, "fp4")


def test_the_two_models_of_the_benchmark_agree(monkeypatch):
    monkeypatch.setattr(benchmark, "DEVICE", "cpu")
    assert benchmark.main(["--batches", "3", "--context", "20"]) is None
