"""Folding a row's block scales into e4m3 elements, which doubles the tensor cores' rate.

Let ``top`` be a row's largest scale. Each code times ``2 ** (scale - top + headroom)`` is an e4m3 number as long as no
non-zero block lies more than 11 binades under the top, and what is left of the scales is one *factor* per row.

Exact operands are not enough. Between promotions, 128 values apart, the fp8 tensor cores cut every product to 13 bits
below the running sum. So two more things are asked of a row:

- The losses grow with the *drop* of a block's scale under the largest of its 128 values, so no drop may be large, and
  ``2 ** drop - 1`` must be small on average. It is for Gaussian data, and is not for data with outliers.
- The losses cancel only if the products have both signs, so a row of weights must have both about equally often.

A product is folded only if every row of both operands passes. The scan decides that on the device.
"""

from __future__ import annotations

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._overlap import launch_overlapped, wait_for_inputs
from ..mx._decode import load_half_block
from ..mx._formats import BLOCK, NAN_SCALE, SCALE_BIAS, Format

VERDICTS = 128  # blocks in the scan, each of which writes a byte: a warp reads them all in one load
# Small blocks fit beside the kernel before; but the smaller, the more of them crowd onto an idle multiprocessor.
_MIN_WARPS, _MAX_WARPS, _LANES = 4, 32, 32
_GROUP = 128 // BLOCK  # blocks between two promotions
_MAX_SPAN, _MAX_DROP = 11, 6
_MAX_EXPONENT = 50  # of a top scale, so that no product of factors leaves f32's range
_MAX_ROUGHNESS = 0.75  # the mean of 2 ** drop - 1; Gaussian rows have 0.2 to 0.4
_MAX_IMBALANCE = 0.25  # the mean of the signs of the non-zero values


def headroom(form: Format) -> int:
    """The binades by which the top block's values are raised."""
    return int(math.log2(448 / form.largest))


def all_fold(verdicts: Any) -> Any:
    """Whether every row folds. The whole warp calls this."""
    mine = fx.recast_iter(fx.Int32, fx.get_iter(verdicts)).aligned(4)[fx.lane_id()]
    return fx.ballot(mine != 0x01010101) == 0


def top_scale(factor: Any, form: Format) -> Any:
    return (factor.bitcast(fx.Int32) >> 23) + headroom(form)


def launch_scan(data: Any, scales: Any, form: Format, factors: Any, verdicts: Any, of_weights: Any = None) -> None:
    """Write each row's factor, which is NaN if the row holds one, and the verdicts.

    Activations come with the verdicts ``of_weights``, which join theirs. With none, these rows are the weights.
    """
    call = scan_kernel(data, scales, form, factors, verdicts, of_weights)
    warps = fx.min(fx.max(fx.ceildiv(scales.shape[0].unpack(), VERDICTS), _MIN_WARPS), _MAX_WARPS)
    launch_overlapped(call, grid=VERDICTS, block=warps * _LANES)


@flyc.kernel
def scan_kernel(data: Any, scales: Any, form: Format, factors: Any, verdicts: Any, of_weights: Any) -> None:
    block, warp, warps = fx.block_idx.x, fx.warp_idx(), fx.block_dim.x // _LANES
    (rows, count), first = scales.shape.unpack(), block + VERDICTS * warp
    start = fx.crd2idx((fx.min(first, rows - 1), fx.min(_GROUP * fx.lane_id(), count - 1)), scales.layout)
    wait_for_inputs(fx.get_iter(scales) + start, *([] if of_weights is None else [fx.get_iter(of_weights)]))
    folds = True
    for row in range(first, rows, VERDICTS * warps):
        codes = fx.get_iter(data[row, None])
        top, fits = _scan_scales(codes, scales[row, None], count, form)
        if form.name == "fp8":
            top, fits = NAN_SCALE if _holds_nan(codes, count, form) else top, False
        elif of_weights is None:
            fits &= _is_balanced(codes, count, form)
        factor = fits.select((top - headroom(form) << 23).bitcast(fx.Float32), 1.0) if form.name != "fp8" else 1.0
        folds &= fits | (top == NAN_SCALE)  # every output that such a row feeds is NaN, folded or not
        if fx.lane_id() == 0:
            factors[row] = (top == NAN_SCALE).select(math.nan, factor)
    votes = fx.make_smem_tensor(_MAX_WARPS, fx.Boolean)
    if fx.lane_id() == 0:
        votes[warp] = folds
    fx.barrier()
    agreed = fx.ballot(~votes[fx.lane_id() % warps]) == 0
    if fx.thread_idx.x == 0:
        verdicts[block] = agreed if of_weights is None else agreed & (of_weights[block] != 0)


@flyc.jit
def _scan_scales(codes: Any, scales: Any, count: Any, form: Format) -> tuple[Any, Any]:
    """A row's top scale, and whether its scales allow it to fold. Each lane takes a group of blocks at a time."""
    top, bottom, roughness = 0, NAN_SCALE, 0.0
    for first in range(fx.lane_id() * _GROUP, count, _LANES * _GROUP):
        group = [fx.Int32(scales[fx.min(first + i, count - 1)]) for i in fx.range_constexpr(_GROUP)]
        top = fx.max(top, group)
        for i, scale in enumerate(group):
            # The quantiser gives scale 0 to a block of zeros, which folds under any top.
            if first + i < count and (scale != 0 or _any_set(_block(codes, first + i, form) & ~_signs(form))):
                bottom = fx.min(bottom, scale)
                drop = fx.max(group) - scale
                roughness += (drop > _MAX_DROP).select(math.inf, (1 << drop) - 1)
    top, bottom, roughness = map(fx.coop.warp_reduce, (top, bottom, roughness), ("max", "min", "add"))
    top = ((bottom == NAN_SCALE) & (top == 0)).select(SCALE_BIAS, top)  # all zeros
    in_range = (top - bottom <= _MAX_SPAN) & (abs(top - SCALE_BIAS) <= _MAX_EXPONENT)
    return top, in_range & (roughness <= _MAX_ROUGHNESS * count)


@flyc.jit
def _is_balanced(codes: Any, count: Any, form: Format) -> Any:
    nonzero, negative = 0.0, 0.0
    for block in range(fx.lane_id(), count, _LANES):
        words = _block(codes, block, form)
        marks = (words << 1 | words << 2 | words << 3) & _signs(form)  # the sign bits of the non-zero fp4 codes
        nonzero += fx.ctpop(marks).reduce("add")
        negative += fx.ctpop(marks & words).reduce("add")
    nonzero, negative = (fx.coop.warp_reduce(total, "add") for total in (nonzero, negative))
    return abs(nonzero - 2 * negative) <= _MAX_IMBALANCE * nonzero


@flyc.jit
def _holds_nan(codes: Any, count: Any, form: Format) -> Any:
    found = False
    for block in range(fx.lane_id(), count, _LANES):
        found |= _any_set((_block(codes, block, form) & ~_signs(form)) + 0x01010101 & _signs(form))
    return fx.ballot(found) != 0


def _block(codes: Any, block: Any, form: Format) -> Any:
    return fx.Vector.from_elements(
        [word for half in range(2) for word in load_half_block(codes, 2 * block + half, form)]
    )


def _signs(form: Format) -> Any:
    """The sign bits in the words of a block."""
    bits = sum(1 << bit for bit in range(form.bits - 1, BLOCK * form.bits, form.bits))
    return fx.Vector.from_elements([fx.Int32(bits >> 32 * word) for word in range(form.bits)])


def _any_set(words: Any) -> Any:
    return words.bitcast(fx.Uint32).reduce("max") != 0
