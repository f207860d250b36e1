"""Launching one product on gfx950: choose the tiling, shuffle the activations' scales, and multiply."""

from __future__ import annotations

from typing import Any

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._config import GemmConfig
from .._operands import Activations, Shuffled, in_batches
from .kernel import launch_gfx950
from .layout import empty_scales, launch_scale_shuffle
from .tiling import MAX_PITCH, Tiling


def takes(a: Activations, k: int) -> bool:
    """Whether the kernel can read the flat ``a``: MX data, whose tiles are within reach of 32-bit offsets."""
    return a.format is not None and max(k, 0 if a.scales is None else a.data.stride(0)) <= MAX_PITCH


def make_tiling(config: GemmConfig, a: str, b: str, wide: bool) -> Tiling:
    """``wide`` says whether the output can be stored 16 bytes at a time."""
    tile = config.tile_m, config.tile_n, config.tile_k
    tiling = Tiling(*tile, a, b, config.use_async_copy, wide and config.wide_stores).checked()
    if not tiling.fits_registers:
        raise ValueError(f"config needs more registers than a thread can have: {config}")
    return tiling


def run(tiling: Tiling, a: Activations, b: Shuffled, bias: torch.Tensor | None, out: torch.Tensor) -> None:
    shuffled = empty_scales(a.data, out.shape[0], out.shape[1], a.data.shape[1] // tiling.a_form.block_bytes)
    _run_gfx950(a.data, a.scales, shuffled, *b, bias, out, tiling)


@flyc.jit
def _run_gfx950(
    data: Any, scales: Any, shuffled: Any, b_data: Any, b_scales: Any, bias: Any, out: Any, tiling: fx.Constexpr[Tiling]
) -> None:
    batch = out.shape[0].unpack()
    launch_scale_shuffle(in_batches(scales, batch), shuffled)
    launch_gfx950(tiling, in_batches(data, batch), shuffled, b_data, b_scales, bias, out)
