"""Choosing a config: the one of a small fixed set that a model of the Hopper kernel expects to end first."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ._config import GemmConfig, Problem, make_plan, tiles
from ._packing import LINE, PACKET_K, SLAB, packet_lines

# (tile_m, tile_n, blocks_per_sm), and stage_k for the bf16 loop and for the fp8 one
_TILES = {
    (8, 64, 2): (256,), (16, 64, 2): (256,), (32, 64, 2): (256, 256), (64, 64, 2): (128, 128), (96, 128, 1): (128, 128),
    (128, 64, 2): (64, 64), (128, 128, 1): (128, 128), (128, 192, 1): (64, 64), (192, 128, 1): (128, 128),
    (256, 128, 1): (64, 64),
}  # fmt: skip
_SPLITS = (1, 2, 3, 4, 6, 8)


class _Loop(NamedTuple):
    """What a warpgroup spends on a packet of weights."""

    waiting: float  # which other warpgroups can fill
    unpacking: float
    per_token: float


# In cycles of a multiprocessor: a least-squares fit to an H100's timings from `python -m benchmarks tuning --record`.
_BF16, _FP8 = _Loop(258, 151, 1.74), _Loop(161, 97, 1.14)
_SHARED_BYTES, _DRAM_BYTES = 237, 2040  # in a cycle: of activations into a multiprocessor, and of weights into all
_LAUNCH, _SCAN, _TILE, _SPLIT, _EXCHANGE = 1500, 4000, 2080, 1040, 0.26  # the last for each output of a split tile
_STRANDED = 0.1  # the share of multiprocessors that clusters of more than two leave without work


def candidates(problem: Problem, multiprocessors: int) -> Iterator[GemmConfig]:
    for (tile_m, tile_n, resident), stage_ks in _TILES.items():
        for split_k in _SPLITS:
            if split_k == 1 or tiles(problem, tile_m, tile_n) * split_k <= 2 * multiprocessors:
                for fold, stage_k in enumerate(stage_ks[: 1 + (problem.may_fold and problem.m > 16)]):
                    yield _config(tile_m, tile_n, resident, max(64, stage_k // problem.planes), split_k, bool(fold))


@functools.cache
def _config(tile_m: int, tile_n: int, resident: int, stage_k: int, split_k: int, fold: bool) -> GemmConfig:
    return GemmConfig(
        tile_m=tile_m,
        tile_n=tile_n,
        warpgroups=tile_n // SLAB,
        stage_k=stage_k,
        split_k=split_k,
        blocks_per_sm=resident,
        fold=fold,
    )


def estimate(config: GemmConfig, problem: Problem, multiprocessors: int) -> float:
    """Cycles for the whole product, supposing that it folds if it may."""
    plan = make_plan(config, problem)
    loop, count = _FP8 if plan.folds else _BF16, tiles(problem, plan.tokens, plan.rows)
    usable = multiprocessors * (1 - _STRANDED * (plan.splits > 2))
    waves = math.ceil(count / max(1, int(plan.resident * usable) // plan.splits))
    blocks = min(plan.resident, math.ceil(count * plan.splits / usable))  # on the busiest multiprocessor

    multiplying = loop.per_token * plan.tokens * plan.planes
    filling = plan.panel_bytes * (0.5 if plan.folds else plan.planes) / _SHARED_BYTES
    step = blocks * (plan.rows // SLAB * math.hypot(multiplying, loop.unpacking) + filling)
    per_stage = plan.packets(plan.folds)
    steps = math.ceil(problem.k / (PACKET_K * per_stage * plan.splits)) * per_stage
    tile = _TILE + steps * max(step, loop.waiting + multiplying)
    tile += (_SPLIT + _EXCHANGE * plan.rows * plan.tokens) * (plan.splits > 1)

    packets = problem.batch * problem.n * problem.k / (SLAB * PACKET_K)
    reading = packets * packet_lines(plan.form) * LINE / _DRAM_BYTES
    return _LAUNCH + _SCAN * plan.folds + ((waves * tile) ** 4 + reading**4) ** 0.25  # they overlap, though not wholly


def choose_config(problem: Problem, multiprocessors: int) -> GemmConfig:
    return _choose(problem._replace(m=-(-problem.m // 8) * 8), multiprocessors)  # tiles are multiples of 8


@functools.lru_cache(maxsize=4096)
def _choose(problem: Problem, multiprocessors: int) -> GemmConfig:
    return min(candidates(problem, multiprocessors), key=lambda config: estimate(config, problem, multiprocessors))
