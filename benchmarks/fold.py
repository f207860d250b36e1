"""How much of a real model runs on the fp8 tensor cores, how large the error is there, and what falling back costs."""

from __future__ import annotations

import argparse
import functools
import itertools
from collections.abc import Callable
from pathlib import Path

import torch

from prebuilt_kernels import GemmConfig, explain_gemm, launch_gemm, preshuffle, quantize_mx

from . import capture
from .timing import compare, copies_for

FORMATS = (("fp4", "fp4"), ("fp6", "fp4"), ("fp8", "fp4"), ("fp8", "fp8"))  # of A and of B
OUTPUTS = {"bf16": torch.bfloat16, "f32": torch.float32}
_TILE = GemmConfig(tile_m=128, tile_n=128, stage_k=128)  # at these layers' small sizes the default may not fold
_SIZE = 8192


def _print_row(*cells: object) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def shares(model: str, device: str) -> None:
    """Over every Linear, by its multiplications. The CPU decides as a GPU does."""
    totals = dict.fromkeys(itertools.product(FORMATS, OUTPUTS), 0.0)
    whole, layers = dict.fromkeys(totals, 0), capture.record(model)
    for layer in layers.values():
        weights = {b: preshuffle(quantize_mx(layer.w.to(device), b)) for b in ("fp4", "fp8")}
        for (a, b), out in totals:
            found = explain_gemm(layer.x.to(device), weights[b], a_dtype=a, out_dtype=OUTPUTS[out], config=_TILE)
            totals[(a, b), out] += found.fp8_share * layer.w.numel()
            whole[(a, b), out] += found.fp8_share == 1
    size = sum(layer.w.numel() for layer in layers.values())
    _print_row("A x B", *(f"{out} output: share, layers of {len(layers)} that fold whole" for out in OUTPUTS))
    for formats in FORMATS:
        _print_row(" x ".join(formats), *(f"{totals[formats, o] / size:.1%}, {whole[formats, o]}" for o in OUTPUTS))


def errors(layers: dict[str, capture.Layer]) -> None:
    """The worst row's norm-wise error, less that of rounding the reference to the output's type; and the share."""
    _print_row("Layer", "Outlier", *(f"{a} x {b}, {out}" for (a, b), out in itertools.product(FORMATS, OUTPUTS)))
    for name, layer in layers.items():
        cells = []
        for (a_dtype, b_dtype), dtype in itertools.product(FORMATS, OUTPUTS.values()):
            a, b = quantize_mx(layer.x, a_dtype), quantize_mx(layer.w, b_dtype)
            exact = a.dequantize(torch.float64) @ b.dequantize(torch.float64).T
            results = launch_gemm(a, b, out_dtype=dtype, config=_TILE), exact.to(dtype)
            ours, rounding = ((result - exact).norm(dim=1) / exact.norm(dim=1) for result in results)
            share = explain_gemm(a, b, out_dtype=dtype, config=_TILE).fp8_share
            cells.append(f"{(ours - rounding).max():.1e} ({share:.0%})")
        _print_row(name, f"{layer.outlier:.0f}", *cells)


def fallback(layer: capture.Layer, m: int) -> None:
    """Microseconds with MXFP8 from bf16, as ever more of the data needs bf16."""
    x, w = layer.stretched(m, _SIZE, _SIZE)
    w[:, 0], count = 0, copies_for((m + _SIZE) * _SIZE // 2)

    def contender(tokens: slice, rows: slice, batch: int = 1, **options: bool) -> tuple[Callable[[int], object], int]:
        a, b, out = x.clone(), w.clone(), x.new_empty(batch, m // batch, _SIZE)
        a[tokens, 0] = b[rows, 1] = 2.0**20  # an outlier that meets zero weights, and one among the weights
        inputs = [a.view(batch, -1, _SIZE).clone() for _ in range(count)]
        stack = quantize_mx(torch.stack([b, *[w] * (batch - 1)]), "fp4")
        weights = [preshuffle(stack) for _ in range(count)]
        call = functools.partial(launch_gemm, a_dtype="fp8", out=out, **options)
        return lambda i: call(inputs[i], weights[i]), count

    none, one, every = slice(0), slice(m // 2, m // 2 + 1), slice(None)
    contenders = {
        "Nothing": contender(none, none),
        "One token": contender(one, none),
        "One row of B": contender(none, one),
        "Nine rows of B": contender(none, slice(0, 9 * 512, 512)),
        "Every token": contender(every, none),
        "exact=True": contender(none, none, exact=True),
        "Stack of 4: nothing": contender(none, none, batch=4),
        "Stack of 4: one matrix": contender(none, every, batch=4),
    }
    _print_row(f"M = {m}", *(f"{name}: {time:.1f}" for name, time in compare(contenders).items()))


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks fold", description=__doc__)
    parser.add_argument("tables", nargs="+", choices=("shares", "errors", "fallback"))
    parser.add_argument("--model", default=capture.MODEL, help="for the shares, which need no GPU")
    parser.add_argument("--data", type=Path, default=capture.PATH, help="the layers; captured first if it is missing")
    options = parser.parse_args(argv)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    if device == "cpu" and "fallback" in options.tables:
        parser.error("timing needs an NVIDIA GPU")
    print(torch.cuda.get_device_name() if device == "cuda" else "The CPU back end")
    if "shares" in options.tables:
        shares(options.model, device)
    if "errors" in options.tables:
        errors(capture.load(options.data, device))
    if "fallback" in options.tables:
        for m in (64, 128, 256, 512, 1024, _SIZE):
            fallback(capture.load(options.data, device)["gate"], m)
