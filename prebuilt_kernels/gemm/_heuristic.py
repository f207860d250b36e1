"""Choosing a config: the one of a small fixed set that a model of the Hopper kernel expects to end first."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from ._config import GemmConfig, Problem, make_plan, tiles
from ._packing import LINE, PACKET_K, SLAB, packet_lines

# (tile_m, tile_n, stage_k, blocks_per_sm)
_TILES = (
    (8, 64, 256, 2), (16, 64, 256, 2), (32, 64, 256, 2), (64, 64, 128, 2), (96, 128, 128, 1), (128, 128, 128, 1),
    (192, 128, 64, 1), (256, 128, 64, 1),
)  # fmt: skip
_SPLITS = (1, 2, 3, 4, 6, 8)

# In cycles of a multiprocessor, fitted to an H100 at N = K = 8192. `python -m benchmarks gemm_configs` sets the
# estimates beside measurements.
_LEAST_PACKET, _PACKET_START = 215, 50  # a packet takes at least the one, and the other beyond its multiplications
_L2_BYTES, _DRAM_BYTES = 36, 1750  # that reach one multiprocessor, and all of them, in a cycle
_TILE_START, _OUTPUT, _SPLIT, _SCAN = 1000, 0.07, 1500, 3500
_FOLDED_EFFICIENCY, _EXCHANGE = 0.87, 0.2  # the last for each output of a split tile
_STRANDED = 0.1  # the share of multiprocessors that clusters of more than two leave without work


def candidates(problem: Problem, multiprocessors: int) -> Iterator[GemmConfig]:
    for tile_m, tile_n, stage_k, resident in _TILES:
        for split_k in _SPLITS:
            if split_k == 1 or tiles(problem, tile_m, tile_n) * split_k <= 2 * multiprocessors:
                for fold in (False, True)[: 1 + (problem.may_fold and min(problem.m, tile_m) > 32)]:
                    yield _config(tile_m, tile_n, resident, max(64, stage_k // problem.planes), split_k, fold)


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
    slabs, packet_bytes = plan.rows // SLAB, packet_lines(plan.form) * LINE
    activation_bytes = plan.panel_bytes * (0.5 if plan.folds else plan.planes)
    multiplying = plan.tokens * (1 / _FOLDED_EFFICIENCY if plan.folds else 2 * plan.planes)
    packet = max(multiplying + _PACKET_START, _LEAST_PACKET / (1 + plan.folds))
    step = plan.resident * max(slabs * packet, (activation_bytes + slabs * packet_bytes) / _L2_BYTES)
    per_stage = plan.packets(plan.folds)
    steps = -(-problem.k // (PACKET_K * per_stage * plan.splits)) * per_stage
    tile = steps * step + _TILE_START + _OUTPUT * plan.rows * plan.tokens
    tile += (_SPLIT + _EXCHANGE * plan.rows * plan.tokens) * (plan.splits > 1)
    at_once = max(1, int(plan.resident * multiprocessors * (1 - _STRANDED * (plan.splits > 2))) // plan.splits)
    waves = -(-tiles(problem, plan.tokens, plan.rows) // at_once)
    reading = problem.batch * problem.n * problem.k / (SLAB * PACKET_K) * packet_bytes / _DRAM_BYTES
    # Between configs that are both bound by memory, the one with more slack is the better.
    return max(waves * tile, reading) + 0.1 * waves * tile + _SCAN * plan.folds


def choose_config(problem: Problem, multiprocessors: int) -> GemmConfig:
    return _choose(problem._replace(m=-(-problem.m // 8) * 8), multiprocessors)  # tiles are multiples of 8


@functools.lru_cache(maxsize=4096)
def _choose(problem: Problem, multiprocessors: int) -> GemmConfig:
    return min(candidates(problem, multiprocessors), key=lambda config: estimate(config, problem, multiprocessors))
