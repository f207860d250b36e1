"""The default and quick tuning beside a full search, on shapes that the short lists were not made from."""

from __future__ import annotations

import argparse
import functools
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from collections.abc import Iterable
from typing import Any

import torch

import flydsl.compiler as flyc
from flydsl.runtime.device import device_properties
from prebuilt_kernels import autotuning
from prebuilt_kernels.attention._task import AttentionTask
from prebuilt_kernels.gemm._task import GemmTask
from prebuilt_kernels.tuning._choice import MODES, tune

from .timing import compare

_WEIGHTS = (
    (8192, 8192), (4096, 4096), (14336, 4096), (4096, 14336), (6144, 4096), (5760, 2880), (2048, 2048), (28672, 4096)
)  # fmt: skip
_TOKENS = (8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_DECODES = (
    (1, 32, 8, 32768), (16, 32, 8, 4096), (128, 64, 8, 1024), (1, 32, 32, 4096), (4, 32, 8, 1024), (24, 28, 4, 6144),
    (1, 32, 8, 2048), (256, 32, 8, 512), (8, 16, 2, 16384), (64, 32, 32, 512), (32, 64, 4, 2048), (2, 8, 1, 65536),
    (48, 40, 8, 3072), (8, 32, 8, 256), (96, 24, 8, 768), (4, 40, 40, 2048),
)  # fmt: skip
_PRODUCTS = [(m, n, k) for n, k in _WEIGHTS for m in _TOKENS]
_FEW_PRODUCTS = ((8, 8192, 8192), (8, 14336, 4096), (32, 8192, 8192), (256, 4096, 4096), (2048, 14336, 4096))


def _products(a: str, b: str, shapes: Iterable[tuple[int, int, int]]) -> list[Any]:
    return [GemmTask(1, *shape, a, b) for shape in shapes]


SEEN = [
    *_products("fp4", "fp4", _PRODUCTS[::2]),
    *_products("bf16", "fp4", _PRODUCTS[1::2]),
    *(AttentionTask(*shape) for shape in _DECODES),
    *(AttentionTask(*shape, cache="fp8") for shape in _DECODES[:8]),
    *(AttentionTask(*shape, dim, cache) for shape in _DECODES[:5] for dim in (64, 256) for cache in ("16-bit", "fp8")),
    *_products("bf16", "fp8", _FEW_PRODUCTS),
    *_products("f16", "fp4", _FEW_PRODUCTS),
    *_products("f16", "fp8", _FEW_PRODUCTS),
]
_UNSEEN_DECODES = (
    (1, 64, 8, 16384), (3, 32, 4, 8192), (12, 48, 8, 2048), (32, 32, 8, 1536), (192, 16, 2, 1024), (6, 16, 16, 3072),
    (64, 28, 4, 4096), (2, 24, 8, 768),
)  # fmt: skip
UNSEEN = [
    *_products("fp4", "fp4", [(4, 7168, 5120), (48, 10240, 8192), (192, 5120, 13824), (1536, 3584, 3584)]),
    *_products("bf16", "fp4", [(1, 11008, 4096), (24, 3072, 9216), (96, 18944, 3584), (640, 7168, 7168)]),
    *(AttentionTask(*shape) for shape in _UNSEEN_DECODES),
]


def _code(task: Any, config: Any) -> tuple[Any, Any]:
    """The smallest task and config that compile to the same code."""
    if isinstance(task, GemmTask):
        return task._replace(m=8, n=64, k=256), config
    group = 16 if task.heads > 8 * task.kv_heads else 8
    return task._replace(batch=2, heads=2 * group, kv_heads=2, length=32), type(config)(
        True, config.warps, 1, config.stages
    )


@functools.cache
def _example(task: Any) -> Any:
    return task.example(torch.device("cuda", 0))


def _compile(task: Any, config: Any) -> float:
    example, start = _example(task), time.perf_counter()
    with flyc.compile_only():
        example.run(config, 0)
    return time.perf_counter() - start


def compile_all(tasks: Iterable[Any]) -> dict[Any, float]:
    """Into the disk cache, on every core. Returns the seconds that each code took."""
    card = device_properties("cuda")
    codes = list(dict.fromkeys(_code(task, config) for task in tasks for config in task.bucket().candidates(card)))
    with multiprocessing.get_context("spawn").Pool() as pool:
        return dict(zip(codes, pool.starmap(_compile, codes, 1), strict=True))


def _judge(task: Any, compiling: dict[Any, float], device: torch.device) -> tuple[str, list[float]]:
    """Each mode starts from no results. The winners are then timed afresh, at the task's own size."""
    configs, cells = {"default": task.default(device_properties(device))}, []
    with flyc.compile_only():  # so that neither mode pays for loading the other's code
        for config in task.bucket().candidates(device_properties(device)):
            _example(_code(task, config)[0]).run(config, 0)
    for mode in MODES:
        with tempfile.TemporaryDirectory() as os.environ["FLYDSL_AUTOTUNE_CACHE_DIR"], autotuning(mode):
            start = time.perf_counter()
            record = tune(task, device, mode)
            timing = time.perf_counter() - start
        configs[mode] = record.winner
        cells.append((len(record.trials), timing, sum(map(compiling.get, {_code(task, c) for c in record.trials}))))
    example = task.example(device)
    times = compare({c: (functools.partial(example.run, c), example.copies) for c in configs.values()}, bursts=5)
    default, quick, full = (times[config] for config in configs.values())
    (few, *short), (many, *long) = cells
    ratios = [full / default, full / quick, sum(short) / sum(long)]
    seconds = " | ".join(f"{timing:.2f} + {compiled:.0f}" for timing, compiled in (short, long))
    name = ", ".join(map(str, task[1:5] if isinstance(task, GemmTask) else task[:4]))
    return f"| {name} | {full:.1f} | {ratios[0]:.3f} | {ratios[1]:.3f} | {few} of {many} | {seconds} |", ratios


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks tuning", description=__doc__)
    parser.add_argument("--record", action="store_true", help="instead, search the shapes that the lists are made from")
    options = parser.parse_args(argv)
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    device, start = torch.device("cuda", 0), time.perf_counter()
    compiling = compile_all(SEEN if options.record else UNSEEN)
    print(f"{torch.cuda.get_device_name()}: {len(compiling)} configs compiled in {time.perf_counter() - start:.0f} s")
    if options.record:
        for task in SEEN:
            record = tune(task, device, "full")
            print(task, f"{record.times[record.candidates[0]] / record.times[record.winner]:.2f}x", flush=True)
        return print("Now run: python -m prebuilt_kernels.tune lists")
    print(
        "| Shape | Full, us | Default | Quick | Configs | Quick: timing + compiling, s | Full, s |\n" + "|---" * 7 + "|"
    )
    for operation, tasks in itertools.groupby(UNSEEN, lambda task: task.operation):
        rows, ratios = zip(*(_judge(task, compiling, device) for task in tasks), strict=True)
        default, quick, cost = zip(*ratios, strict=True)
        print(*rows, sep="\n")
        print(
            f"{operation}: the default has {statistics.geometric_mean(default):.3f} of full's speed, and quick "
            f"{statistics.geometric_mean(quick):.3f}, at worst {min(quick):.3f}, in {statistics.mean(cost):.2f} of its "
            f"time, at worst {max(cost):.2f}",
            flush=True,
        )
