"""The steps of the GEMM tutorial beside cuBLAS. With no H100 they are checked on the CPU, and nothing is timed."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import torch

from examples.tutorial import STEPS

from .timing import compare, copies_for

ON_HOPPER = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
TOLERANCE = 3e-3  # of a row, norm-wise: rounding to bf16 alone gives 1.7e-3


def run(gemm: Callable[..., Any], operands: list[tuple[torch.Tensor, ...]], number: int) -> None:
    gemm(*operands[number])


def main(argv: list[str]) -> str | None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tutorial", description=__doc__)
    parser.add_argument("--size", type=int, default=4096 if ON_HOPPER else 256, help="M, N and K; a multiple of 256")
    size, device = parser.parse_args(argv).size, "cuda" if ON_HOPPER else "cpu"
    if size < 1 or size % 256:
        parser.error(f"--size must be a positive multiple of 256, got {size}")
    torch.manual_seed(0)
    copies = min(8, copies_for(6 * size**2)) if ON_HOPPER else 1
    operands = [torch.randn(3, size, size, dtype=torch.bfloat16, device=device).unbind() for _ in range(copies)]
    a, b, c = operands[0]
    expected, errors = a.double() @ b.double().T, {}
    gemms = STEPS | {"cuBLAS" if ON_HOPPER else "torch": lambda a, b, c: torch.mm(a, b.T, out=c)}
    for name, gemm in gemms.items():
        gemm(a, b, c.fill_(torch.nan))
        errors[name] = ((c - expected).norm(dim=1) / expected.norm(dim=1)).max().item()
        print(f"{name}, on {device}: the worst row's error is {errors[name]:.1e}", flush=True)
    wrong = [name for name, error in errors.items() if not error < TOLERANCE]

    if ON_HOPPER:
        # The first step takes so long that one set of operands is enough.
        calls = {
            name: (functools.partial(run, gemms[name], operands), copies if i else 1) for i, name in enumerate(gemms)
        }
        times = compare({name: call for name, call in calls.items() if name not in wrong}, bursts=5)
        print(f"\n{torch.cuda.get_device_name()}, M = N = K = {size}\n\n{table(times, 2 * size**3)}")
    return f"Wrong results: {', '.join(wrong)}" if wrong else None


def table(times: dict[str, float], operations: int) -> str:
    lines, before = ["| Step | µs | TFLOPS | Gain | Of cuBLAS |", "|---|---|---|---|---|"], None
    for name, time in times.items():
        gain = f"{before / time:.2f}x" if before and name in STEPS else ""
        lines.append(f"| {name} | {time:.0f} | {operations / time / 1e6:.3g} | {gain} | {times['cuBLAS'] / time:.1%} |")
        before = time
    return "\n".join(lines)
