"""Launching a product: quantise a float A, shuffle its scales, multiply, and join the parts of a split K."""

from __future__ import annotations

import math

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from ..._operator import Work
from ..._tensors import with_aligned_rows
from ...mx._formats import BLOCK, FORMATS
from ...mx._quantize import quantize
from .._activation import Activation
from .._config import GemmConfig
from .._gfx950.layout import codes_and_scales, launch_scale_shuffle, scales_shape
from .._groups import traced
from .._mma import Operand, launch_mma
from .._mma.heuristic import tiling_of
from .._mma.tiling import Tiling
from .._operands import Part, Plain, in_batches
from .._result import Result, empty_partials
from .multiplier import ScaledMultiplier


def explain(part: Part, config: GemmConfig, is_given: bool) -> tuple[int, list[str]]:
    return math.prod(part.problem[:3]), []


def launch(part: Part, config: GemmConfig, work: Work) -> None:
    (problem, a, b), tiling = part[:3], tiling_of(config, part.problem)
    table = part.tile_table(tiling.m, work)
    data, scales = quantize(a.data, problem.a, "floor", work) if a.scales is None else (a.data, a.scales)
    matrices = (problem.batch, problem.m) if table is None else (len(table) - 1, tiling.m)
    a_shuffled = work.empty(part.out, scales_shape(*matrices, problem.k // BLOCK), torch.uint8)
    b_shuffled = work.empty(part.out, scales_shape(*b[1].shape), torch.uint8) if isinstance(b, Plain) else None
    operands = data, scales, a_shuffled, with_aligned_rows(b[0]), b[1], b_shuffled
    outputs = part.out, part.bias, table, empty_partials(part, config.k_splits or 1, work)
    work.call(_launch, *operands, *outputs, (tiling, problem.a, problem.b, part.activation))


@flyc.jit
def _launch(
    data: fx.Tensor, scales: fx.Tensor, a_shuffled: fx.Tensor, b_data: fx.Tensor, b_scales: fx.Tensor,
    b_shuffled: fx.Tensor | None, out: fx.Tensor, bias: fx.Tensor | None, table: fx.Tensor | None,
    partials: fx.Tensor | None, static: fx.Constexpr[tuple[Tiling, str, str, Activation | None]],
) -> None:  # fmt: skip
    """Codes are read where they are. Plain scales are shuffled first, since their rows need not be aligned."""
    tiling, a_format, b_format, activation = static
    forms, result = (FORMATS[a_format], FORMATS[b_format]), Result(out, bias, activation, traced(table))
    b = Operand(*codes_and_scales(b_data, b_scales, b_shuffled), forms[1])
    launch_scale_shuffle(in_batches(scales, result.batch), a_shuffled, result.table)
    a, k = Operand(in_batches(data, result.batch), a_shuffled, forms[0]), BLOCK * scales.shape[1].unpack()
    first = tiling if partials is None else tiling._replace(wide_stores=True)
    launch_mma(first, a, 1, b, k, result.split(partials), multiplier=ScaledMultiplier)
    result.launch_reduce(partials, tiling.wide_stores)
