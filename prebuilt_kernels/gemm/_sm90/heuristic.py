"""Choosing a config: the one of a small fixed set that a model of the Hopper kernel expects to end first."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from .._config import ATOM_ROWS, GemmConfig, Problem
from .configs import all_configs, fits, splits, token_tiles
from .packing import TILE_K, packed_tile_bytes
from .plan import make_plan

# (tile_m, tile_n, warpgroups, blocks_per_sm), and stage_k for the bf16 loop and the fp8 one, or 0 if it is not for that
_TILES = {
    (8, 64, 1, 2): (256, 0), (8, 64, 2, 1): (256, 0), (8, 64, 3, 1): (192, 0), (8, 128, 2, 1): (256, 0),
    (8, 192, 3, 1): (192, 0), (8, 64, 1, 4): (192, 0),
    (16, 64, 1, 2): (256, 0), (16, 64, 2, 1): (256, 0), (16, 128, 2, 1): (256, 0), (16, 192, 3, 1): (192, 0),
    (24, 192, 3, 1): (192, 128), (32, 64, 1, 2): (256, 256), (32, 64, 2, 1): (256, 0), (48, 192, 3, 1): (128, 128),
    (64, 64, 1, 2): (128, 128), (64, 64, 2, 1): (256, 0), (64, 128, 2, 1): (0, 128), (64, 192, 3, 1): (128, 128),
    (96, 128, 2, 1): (128, 128), (96, 192, 3, 1): (128, 128), (104, 128, 2, 1): (0, 128),
    (112, 128, 2, 1): (128, 128),
    (128, 64, 1, 1): (128, 128), (128, 128, 2, 1): (128, 128), (128, 192, 3, 1): (128, 128),
    (144, 128, 2, 1): (64, 128), (144, 192, 3, 1): (64, 64), (160, 128, 2, 1): (0, 128), (160, 192, 3, 1): (64, 0),
    (192, 128, 2, 1): (128, 128), (192, 192, 3, 1): (64, 0), (208, 128, 2, 1): (64, 128), (224, 128, 2, 1): (64, 64),
    (256, 128, 2, 1): (64, 64),
}  # fmt: skip
_LONG_K = 7168  # for a block. From here on, with few tokens, longer stages gain more than a late start loses
_SMALL_CLUSTER = 4  # which may beat a larger one that fills the device


class _Loop(NamedTuple):
    """What a warpgroup spends on a packed tile of B."""

    waiting: float  # which other warpgroups can fill
    unpacking: float
    per_token: float


# In cycles of an SM: a least-squares fit to an H100's timings of dense and grouped products.
_BF16, _FP8 = _Loop(152, 138, 1.48), _Loop(80, 100, 0.95)
_PROMOTION = 27  # for each token of a packed tile, over the values of K between promotions
_FOLDING_FP8 = 2.5  # how much longer than fp4 weights
_SHARED_BYTES, _DRAM_BYTES = 280, 1815  # in a cycle: of activations into an SM, and of weights into all
_LAUNCH, _FOLD, _TILE, _SPLIT, _EXCHANGE = 1800, 4700, 2300, 1200, 0.12  # the last for each byte that a block receives
_WARP_K, _IDLE_LANES = 1024, 0.22  # a warp folds so many values of a token, and takes as long for fewer
_OUTPUT = 0.03  # for each of a tile
_ISSUE = 34  # the producer's instructions for a stage, which hold up the consumers on its scheduler
_GPC, _FULL_GPCS = 16, 0.92  # a cluster lies within a GPC of about so many SMs, though some have fewer
_STARVED = 1.42  # how much longer a loop takes if the stage that it reads ahead is the only other one


def _short_list(problem: Problem, sms: int) -> Iterator[GemmConfig]:
    suitable = token_tiles(problem)
    for tile, (bf16_k, fp8_k) in _TILES.items():
        tile_m, tile_n, warpgroups, blocks_per_sm = tile
        unit = TILE_K * warpgroups * ATOM_ROWS // tile_n  # of stage_k
        fewest = min(problem.m, 32 if tile_n == ATOM_ROWS else 96)  # the model leaves out the cost of rereading B
        if unit > TILE_K and problem.tiles(tile_m, tile_n) > sms:  # blocks whose warpgroups split K are not persistent
            continue
        if max(suitable[0] * 3 // 4, fewest) <= tile_m <= suitable[-1]:
            has_subtiles = tile_m % 16 == 0 or tile_m < 32  # of more than 8 tokens, for split-K to deal out
            filling = splits(problem, tile_m, tile_n, sms * blocks_per_sm) if has_subtiles else [1]
            for split_k in sorted({*filling, min(max(filling), _SMALL_CLUSTER)}):
                loops = [(False, bf16_k), (True, fp8_k * problem.may_fold)]
                if unit == 2 * TILE_K and tile_m <= 16 and problem.k >= _LONG_K * split_k:
                    loops.append((False, 2 * bf16_k))
                for fold, stage_k in loops:
                    depth = max(1, stage_k // problem.terms // unit) * unit
                    if stage_k and fits(config := _config(*tile, depth, split_k, fold), problem):
                        yield config


@functools.cache
def _config(
    tile_m: int, tile_n: int, warpgroups: int, blocks_per_sm: int, stage_k: int, split_k: int, fold: bool
) -> GemmConfig:
    return GemmConfig(
        tile_m=tile_m, tile_n=tile_n, warpgroups=warpgroups, blocks_per_sm=blocks_per_sm, stage_k=stage_k,
        split_k=split_k, fold=fold,
    )  # fmt: skip


def estimate(config: GemmConfig, problem: Problem, sms: int) -> float:
    """Cycles for the whole product, supposing that it folds if it may."""
    plan = make_plan(config, problem)
    loop, count = _FP8 if plan.folds else _BF16, problem.tiles(plan.tile_m, plan.tile_n)
    clusters = sms // plan.split_k if plan.split_k <= 2 else int(_FULL_GPCS * sms / _GPC * (_GPC // plan.split_k))
    waves = math.ceil(count / max(1, plan.blocks_per_sm * clusters))

    multiplying = (loop.per_token + plan.folds * _PROMOTION / plan.promotion) * plan.tile_m * plan.terms
    unpacking = loop.unpacking * (_FOLDING_FP8 if plan.folds and problem.b == "fp8" else 1)
    per_stage = plan.k_tiles(plan.folds)
    filling = plan.a_bytes / per_stage / _SHARED_BYTES + _ISSUE / per_stage
    # Blocks that are made to share an SM count as sharing it. If they are too few for that, larger ones do better.
    step = plan.blocks_per_sm * (plan.tile_n // ATOM_ROWS * math.hypot(multiplying, unpacking) + filling)
    steps = math.ceil(problem.k / (TILE_K * per_stage * plan.split_k)) * per_stage
    tile = _TILE + steps * max(step, (loop.waiting + multiplying) / plan.k_groups) * (
        _STARVED if plan.stages == 2 else 1
    )
    tile += _OUTPUT * plan.tile_m * plan.tile_n
    tile += _SPLIT * math.log2(plan.split_k) + _EXCHANGE * plan.owned_subtiles * plan.received_bytes

    reading = problem.batch * problem.n * problem.k / (ATOM_ROWS * TILE_K) * packed_tile_bytes(plan.form) / _DRAM_BYTES
    folding = _FOLD + _IDLE_LANES * problem.batch * problem.m * max(0, _WARP_K - problem.k) / sms
    overlapped = ((waves * tile) ** 4 + reading**4) ** 0.25  # though not wholly
    return _LAUNCH + folding * plan.folds + overlapped


def choose_config(problem: Problem, sms: int) -> GemmConfig:
    """Tiles are multiples of 8 tokens, so the same choice serves eight values of M. A single token is a case apart."""
    return _choose(problem if problem.m == 1 else problem._replace(m=-(-problem.m // 8) * 8), sms)


@functools.lru_cache(maxsize=4096)
def _choose(problem: Problem, sms: int) -> GemmConfig:
    return min(_short_list(problem, sms), key=lambda config: estimate(config, problem, sms))


def candidates(problem: Problem, sms: int) -> list[GemmConfig]:
    """What a search tries, the most promising first."""
    return sorted(
        dict.fromkeys([*all_configs(problem, sms), *_short_list(problem, sms)]),
        key=lambda config: estimate(config, problem, sms),
    )


def gains_from_fp8(problem: Problem, sms: int) -> bool:
    quantised = problem._replace(a="fp8")
    config = choose_config(quantised, sms)
    return config.fold and estimate(config, quantised, sms) < estimate(choose_config(problem, sms), problem, sms)
