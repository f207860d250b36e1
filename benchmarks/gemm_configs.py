"""Times ``launch_gemm`` under many configs, beside what its heuristic expects and chooses. For calibrating that."""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import multiprocessing
from collections.abc import Iterator
from typing import Any

import torch

import flydsl.compiler as flyc
from prebuilt_kernels import GemmConfig, MXTensor, launch_gemm, preshuffle, quantize_mx
from prebuilt_kernels.gemm._config import Problem, make_plan
from prebuilt_kernels.gemm._heuristic import candidates, estimate

from .gemm import FORMATS, SUITES, Shape, check, dequantized, problem_of
from .timing import compare, copies_for


def _shortlist(problem: Problem, multiprocessors: int, count: int) -> Iterator[GemmConfig]:
    """The heuristic's favourites, its choice first, and then neighbours of that which it never considers."""
    ranked = sorted(candidates(problem, multiprocessors), key=lambda config: estimate(config, problem, multiprocessors))
    yield from ranked[:count]
    best = ranked[0]
    for changes in (
        {"wide_stores": False},
        {"stage_k": best.stage_k * 2},
        {"blocks_per_sm": 2},
        {"blocks_per_sm": 2, "split_k": best.split_k * 2},
        {"tile_n": 64, "warpgroups": 1, "blocks_per_sm": 2},
        {"tile_n": 192, "warpgroups": 3},
        {"tile_n": 256, "warpgroups": 4, "split_k": best.split_k * 2},
    ):
        try:
            make_plan(config := dataclasses.replace(best, **changes), problem)
        except ValueError:  # it does not fit
            continue
        yield config


def _operands(shape: Shape, format: str) -> tuple[Any, MXTensor]:
    a, b = (torch.randn(rows, shape[2], device="cuda", dtype=torch.bfloat16) for rows in shape[:2])
    return a if format == "bf16" else quantize_mx(a, format), quantize_mx(b, "fp4")


def _compile(k: int, format: str, config: GemmConfig) -> None:
    """Into the disk cache. Of the sizes, only K bears on the code."""
    with flyc.compile_only():
        a, b = _operands((8, 64, k), format)
        launch_gemm(a, preshuffle(b), config=config)


def _measure(shape: Shape, format: str, configs: list[GemmConfig]) -> dict[str, float]:
    (m, n, k), (a, b) = shape, _operands(shape, format)
    weights, out = [preshuffle(b) for _ in range(copies_for(n * k // 2))], a.data.new_empty(m, n, dtype=torch.bfloat16)
    wide, contenders = (dequantized(a), dequantized(b)), {}
    for config in configs:
        name = "{tile_m}x{tile_n}x{stage_k} g{warpgroups} s{split_k} b{blocks_per_sm}".format(**vars(config))
        name += " fold" * config.fold + " narrow" * (not config.wide_stores)
        contenders[name] = (lambda i, config=config: launch_gemm(a, weights[i], out=out, config=config), len(weights))
        out.fill_(torch.nan)
        check(name, contenders[name][0](0), *wide)
    return compare(contenders, bursts=3)


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks gemm_configs", description=__doc__)
    parser.add_argument("--suite", choices=SUITES, default="batch")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=["fp4", "fp8"], help="of A")
    parser.add_argument("--count", type=int, default=4, help="of the heuristic's own candidates, for each problem")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    card, lists = torch.cuda.get_device_properties(), {}
    for shape, format in itertools.product(SUITES[options.suite], options.formats):
        problem = problem_of(shape, format)
        lists[shape, format] = list(dict.fromkeys(_shortlist(problem, card.multi_processor_count, options.count)))
    with multiprocessing.get_context("spawn").Pool() as pool:
        pool.starmap(
            _compile, {(shape[2], format, c) for (shape, format), configs in lists.items() for c in configs}, 1
        )
    print(f"{card.name}: microseconds, and in brackets thousands of estimated cycles. The chosen config is first.")
    for (shape, format), configs in lists.items():
        times = _measure(shape, format, configs).items()
        cycles = (estimate(config, problem_of(shape, format), card.multi_processor_count) for config in configs)
        cells = (f"{name}: {time:.1f} ({guess / 1000:.0f})" for (name, time), guess in zip(times, cycles, strict=True))
        print(shape, format, "|", " | ".join(cells), flush=True)
