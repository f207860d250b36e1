"""Tokens per second of examples/llama, with the sizes of Llama 3 8B and random weights, beside bf16 torch.

Both run in CUDA graphs, hold the same values, and feed each step's token to the next. The context stays at one length,
so torch's attention needs no mask. With no GPU, a tiny model is checked and nothing is timed.
"""

from __future__ import annotations

import argparse
import functools
from typing import Any, NamedTuple

import torch
from torch.nn import functional

from examples.llama.model import Llama, Sizes
from prebuilt_kernels import quantize_mx

from .timing import compare

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
STEPS = 4  # in a graph
TOLERANCE = 0.1  # both models round to bf16 some ten times in each layer; a wrong kernel would be off by about 1


class Config(NamedTuple):
    sizes: Sizes
    intermediate: int
    vocabulary: int


LLAMA_8B = Config(Sizes(layers=32, heads=32, kv_heads=8, head_dim=128, eps=1e-5), 14336, 128256)
TINY = Config(Sizes(layers=2, heads=2, kv_heads=1, head_dim=64, eps=1e-5), 192, 100)


class TorchLlama(Llama):
    """cuBLAS on the dequantised weights, with torch's own RMSNorm and attention. It decodes at the cache's end."""

    def linear(self, weight: torch.Tensor) -> Any:
        return functools.partial(
            functional.linear, weight=quantize_mx(weight, self.weight_dtype).dequantize(weight.dtype)
        )

    def add_and_normalize(self, x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> Any:
        added = x + residual
        return functional.rms_norm(added, weight.shape, weight, self.sizes.eps), added

    def attend(self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, requests: Any, lengths: Any) -> Any:
        cache = keys.transpose(1, 2), values.transpose(1, 2)
        return functional.scaled_dot_product_attention(q[:, :, None], *cache, enable_gqa=True)[:, :, 0]


def random_state(config: Config) -> dict[str, torch.Tensor]:
    (layers, heads, kv_heads, head_dim, _), wide, vocabulary = config
    width, narrow = heads * head_dim, kv_heads * head_dim
    projections = {
        "self_attn.q": (width, width), "self_attn.k": (narrow, width), "self_attn.v": (narrow, width),
        "self_attn.o": (width, width), "mlp.gate": (wide, width), "mlp.up": (wide, width), "mlp.down": (width, wide),
    }  # fmt: skip

    def normal(*shape: int, mean: float = 0, deviation: float | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=torch.bfloat16, device=DEVICE).normal_(mean, deviation or shape[-1] ** -0.5)

    state = {
        "model.embed_tokens.weight": normal(vocabulary, width, deviation=1),
        "model.norm.weight": normal(width, mean=1),
        "lm_head.weight": normal(vocabulary, width),
    }
    for prefix in (f"model.layers.{i}" for i in range(layers)):
        state |= {f"{prefix}.{name}_proj.weight": normal(*shape) for name, shape in projections.items()}
        state |= {f"{prefix}.{name}_layernorm.weight": normal(width, mean=1) for name in ("input", "post_attention")}
    return state


def rotary(length: int, head_dim: int) -> tuple[torch.Tensor, torch.Tensor]:
    angles = torch.outer(torch.arange(length), 500_000 ** -(torch.arange(0, head_dim, 2) / head_dim)).repeat(1, 2)
    return angles.cos(), angles.sin()


def measure(models: dict[str, Llama], batch: int, context: int) -> tuple[float, dict[str, float]]:
    """How far apart the two models' logits are, and each one's microseconds for a step."""
    cache = models["ours"].new_cache(batch, context).normal_()
    requests = torch.arange(batch, dtype=torch.int32, device=DEVICE)
    first, positions = requests.long() % len(models["ours"].embedding), torch.full_like(requests, context - 1)
    got, expected = (model(first, requests, positions, cache).float() for model in models.values())
    error = ((got - expected).norm(dim=-1) / expected.norm(dim=-1)).max().item()

    def decode(model: Llama, _: int) -> None:
        tokens = first
        for _ in range(STEPS):
            tokens = model(tokens, requests, positions, cache).argmax(-1)

    contenders = {name: (functools.partial(decode, model), 1) for name, model in models.items()}
    return error, {name: time / STEPS for name, time in compare(contenders).items()} if DEVICE == "cuda" else {}


@torch.no_grad()
def main(argv: list[str]) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks llama", description=__doc__)
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 16])
    parser.add_argument("--context", type=int, default=1024, help="the tokens in each request's cache")
    parser.add_argument("--weights", choices=("fp4", "fp8"), default="fp4")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    config = LLAMA_8B if DEVICE == "cuda" else TINY
    arguments = config.sizes, random_state(config), rotary(options.context, config.sizes.head_dim), options.weights
    models = {"ours": Llama(*arguments), "torch": TorchLlama(*arguments)}
    del arguments

    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}." if DEVICE == "cuda" else "No GPU.")
    print(f"Tokens per second with {options.context} in each cache.\n")
    print(f"| Batch | {options.weights} weights | bf16 torch | Ratio | The logits differ by |\n|---|---|---|---|---|")
    for batch in options.batches:
        error, times = measure(models, batch, options.context)
        rates = [batch / time * 1e6 for time in times.values()]
        cells = f"{rates[0]:.0f} | {rates[1]:.0f} | {rates[0] / rates[1]:.2f}" if rates else " | | "
        print(f"| {batch} | {cells} | {error:.1%} |", flush=True)
        if not error < TOLERANCE:
            return "The two models disagree, so those figures do not count."
    return None
