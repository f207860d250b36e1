"""Folding a row's block scales into e4m3 elements, which doubles the tensor cores' rate.

Let ``top`` be a row's largest scale. Each code times ``2 ** (scale - top + headroom)`` is an e4m3 number as long as
no non-zero block lies more than 11 binades under the top, and what is left of the scales is one *factor* per row.

Exact operands are not enough. Between promotions, 128 values apart, the fp8 tensor cores cut every product to 13 bits
below the running sum, and with same-signed data those losses add up. They grow with the *drop* of a block's scale under
the largest of its 128 values. So a row folds only if ``2 ** drop - 1`` is small on average, as it is for Gaussian data
and is not for data with outliers. A product is folded only if every row of both operands does.
"""

from __future__ import annotations

import math
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from ..mx._decode import load_half_block
from ..mx._formats import BLOCK, NAN_SCALE, SCALE_BIAS, Format
from ._overlap import launch_overlapped, wait_for_inputs

PROMOTION_K = 128
MAX_SPAN = 11
_MAX_EXPONENT = 50  # of a top scale, so that no product of factors leaves f32's range
_ROUGHNESS = 0.75  # the largest mean of 2 ** drop - 1; Gaussian rows have about 0.22
VERDICTS = 128  # blocks in the scan, each of which writes a byte: a warp reads them all in one load
_WARPS, _LANES = 16, 32


def headroom(form: Format) -> int:
    """The binades by which the top block's values are raised."""
    return int(math.log2(448 / form.largest))


def all_fold(verdicts: Any) -> Any:
    """Whether every row folds. The whole warp calls this."""
    mine = fx.recast_iter(fx.Int32, fx.get_iter(verdicts)).aligned(4)[fx.lane_id()]
    return fx.ballot(mine != 0x01010101) == 0


def top_scale(factor: Any, form: Format) -> Any:
    return (factor.bitcast(fx.Int32) >> 23) + headroom(form)


def launch_scan(data: Any, scales: Any, form: Format, factors: Any, verdicts: Any, others: Any = None) -> None:
    """Write each row's factor, NaN if the row holds one, and the verdicts, which are joined with ``others``."""
    launch_overlapped(scan_kernel(data, scales, form, factors, verdicts, others), grid=VERDICTS, block=_WARPS * _LANES)


@flyc.kernel
def scan_kernel(data: Any, scales: Any, form: Format, factors: Any, verdicts: Any, others: Any) -> None:
    wait_for_inputs()
    block, warp = fx.block_idx.x, fx.warp_idx()
    folds = True if others is None else others[block] != 0
    for row in range(block + VERDICTS * warp, scales.shape[0], VERDICTS * _WARPS):
        factor, row_folds = _scan_row(fx.get_iter(data[row, None]), scales[row, None], form)
        folds &= row_folds
        if fx.lane_id() == 0:
            factors[row] = factor
    votes = fx.make_smem_tensor(_WARPS, fx.Boolean)
    if fx.lane_id() == 0:
        votes[warp] = folds
    fx.barrier()
    if fx.thread_idx.x == 0:
        verdicts[block] = votes.load().reduce("min")


@flyc.jit
def _scan_row(row: Any, scales: Any, form: Format) -> tuple[Any, Any]:
    """Each lane takes the four blocks between two promotions at a time."""
    count, group = fx.size(scales).unpack(), PROMOTION_K // BLOCK
    top, bottom, roughness = 0, NAN_SCALE, 0.0
    for first in range(fx.lane_id() * group, count, _LANES * group):
        blocks = [fx.min(first + i, count - 1) for i in fx.range_constexpr(group)]
        found = [fx.Int32(scales[block]) for block in blocks]
        local_top = fx.max(found)
        for i, (block, scale) in enumerate(zip(blocks, found, strict=True)):
            if form.name == "fp8":
                top = NAN_SCALE if _holds_nan(row, block, form) else top
            elif first + i < count and (scale != 0 or not _is_zero(row, block, form)):
                bottom = fx.min(bottom, scale)
                roughness += (1 << fx.min(local_top - scale, MAX_SPAN)) - 1
        top = fx.max(top, local_top)
    for offset in (1, 2, 4, 8, 16):
        top = fx.max(top, fx.shuffle_xor(top, offset, _LANES))
        bottom = fx.min(bottom, fx.shuffle_xor(bottom, offset, _LANES))
        roughness += fx.shuffle_xor(roughness, offset, _LANES)
    if top == NAN_SCALE:  # every output that the row feeds is NaN, folded or not
        return fx.Float32(math.nan), form.name != "fp8"
    top = SCALE_BIAS if bottom == NAN_SCALE else top  # all zeros
    fits = top - bottom <= MAX_SPAN and abs(top - SCALE_BIAS) <= _MAX_EXPONENT and roughness <= _ROUGHNESS * count
    factor = (top - headroom(form) << 23).bitcast(fx.Float32) if fits else 1.0
    return factor, fits and form.name != "fp8"


def _words(row: Any, block: Any, form: Format) -> list[Any]:
    return [word for half in range(2) for word in load_half_block(row, 2 * block + half, form)]


def _is_zero(row: Any, block: Any, form: Format) -> Any:
    """The quantiser gives scale 0 to a block of zeros, of either sign. Those fold under any top."""
    signs = sum(1 << bit for bit in range(form.bits - 1, BLOCK * form.bits, form.bits))
    magnitudes = [word & fx.Int32(~signs >> 32 * i) for i, word in enumerate(_words(row, block, form))]
    return fx.Vector.from_elements(magnitudes).bitcast(fx.Uint32).reduce("max") == 0


def _holds_nan(row: Any, block: Any, form: Format) -> Any:
    carries = (fx.Vector.from_elements(_words(row, block, form)) & 0x7F7F7F7F) + 0x01010101 & fx.Int32(0x80808080)
    return carries.bitcast(fx.Uint32).reduce("max") != 0
