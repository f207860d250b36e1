"""What ``preshuffle`` measures of the weights: each row's factor, each column's size, and a summary of each matrix."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable

import flydsl.compiler as flyc
import flydsl.expr as fx

from ....mx._decode import HALF, decode, decode_half_block, dot, load_codes
from ....mx._formats import BLOCK, NAN_SCALE, SCALE_BIAS, Format
from ..packing import MAX_SPAN, PANEL_K, TILE_K, headroom
from .error_model import MAX_EXPONENT, MAX_WEIGHT_ROUNDING, SUBNORMAL_STEP, Summary, trust
from .flags import LANES

_MAX_DROP = 6  # binades under the largest scale of a panel: the columns' sizes do not show a lone outlier
_MAX_IMBALANCE = 0.4  # the mean of a row's signs. With positive activations its output would dominate, and err most
_BY_CHANCE = 36.0  # the coherence that six standard deviations give a short row
_MAX_ALIKE = 0.25  # the mean squared correlation of adjacent rows' signs
_MAX_OUTLIER_NORM = 2.0**100  # so that its product with a folded token stays in f32's range
_ROW_WARPS, _THREADS = 4, 512
_HALVES = TILE_K // HALF  # that a block of the column kernel takes of each row


def launch_scan(
    data: fx.Tensor,
    scales: fx.Tensor,
    form: Format,
    factors: fx.Tensor,
    columns: fx.Tensor,
    summary: fx.Tensor,
    scratch: fx.Tensor,
) -> None:
    """``data`` and ``scales`` are ``[batch, N, ...]``, and ``scratch`` is f32 ``[batch, N, 2]``."""
    batch, n, blocks = scales.shape.unpack()
    rows = row_scan_kernel(data, scales, form, factors, scratch)
    rows.launch(grid=fx.ceildiv(batch * n, _ROW_WARPS), block=_ROW_WARPS * LANES)
    k_tiles = batch * fx.ceildiv(blocks * BLOCK, TILE_K)
    column_scan_kernel(data, scales, form, factors, columns, summary).launch(grid=k_tiles, block=_THREADS)
    coherence_kernel(factors, scratch, summary).launch(grid=batch, block=_THREADS)


@flyc.kernel
def row_scan_kernel(data: fx.Tensor, scales: fx.Tensor, form: Format, factors: fx.Tensor, scratch: fx.Tensor) -> None:
    """A warp finds a row's factor, which is NaN if the row holds one; and its sum of squares and its coherence."""
    batches, n, blocks = scales.shape.unpack()
    batch, row = divmod(fx.block_idx.x * _ROW_WARPS + fx.warp_idx(), n)
    if batch >= batches:
        return
    top, bottom, drop = map(fx.Int32, (0, NAN_SCALE, 0))
    energy, signs, nonzero = fx.Float64(0), fx.Float32(0), fx.Float32(0)
    for first in range(0, blocks, LANES):
        block = fx.min(first + fx.lane_id(), blocks - 1)
        codes, scale = fx.get_iter(data[batch, row, None]), fx.Int32(scales[batch, row, block])
        squares, count = fx.Float32(0), fx.Float32(0)
        if block == first + fx.lane_id():
            values = decode(load_codes(codes + block * form.block_bytes, BLOCK, form), form)
            sign = _signs(values)
            squares, count, signs = dot(values, values), dot(sign, sign), signs + dot(sign, fx.ones_like(sign))
        largest = fx.coop.warp_reduce((count > 0).select(scale, 0), "max", width=PANEL_K // BLOCK)
        if count > 0:  # zeros fold under any scale
            top, bottom, drop = fx.max(top, scale), fx.min(bottom, scale), fx.max(drop, largest - scale)
        power = (fx.Int64(1023 + 2 * (scale - SCALE_BIAS)) << 52).bitcast(fx.Float64)
        energy, nonzero = energy + (scale == NAN_SCALE).select(math.nan, power) * squares, nonzero + count
    top, bottom, drop = map(fx.coop.warp_reduce, (top, bottom, drop), ("max", "min", "max"))
    energy = fx.coop.warp_reduce(energy, "add")
    signs, nonzero = (fx.coop.warp_reduce(total, "add") for total in (signs, nonzero))

    exponent = (nonzero > 0).select(top - headroom(form), SCALE_BIAS)
    folds = (top - bottom <= MAX_SPAN) & (drop <= _MAX_DROP) & (abs(exponent - SCALE_BIAS) <= MAX_EXPONENT)
    coherence = signs * signs / fx.maxnumf(nonzero, 1.0)
    folds &= coherence <= fx.maxnumf(_MAX_IMBALANCE**2 * nonzero, _BY_CHANCE)
    factor = folds.select((exponent << 23).bitcast(fx.Float32), -1.0)
    if fx.lane_id() == 0:
        factors[batch, row] = fx.isnan(energy).select(math.nan, factor)
        scratch[batch, row, 0] = fx.sqrt(energy)
        scratch[batch, row, 1] = coherence


@flyc.kernel
def coherence_kernel(factors: fx.Tensor, scratch: fx.Tensor, summary: fx.Tensor) -> None:
    """Only the rows that fold have an error, so only they count, each by its sum of squares."""
    batch, totals = fx.block_idx.x, fx.full(3, 0, fx.Float64)
    for row in range(fx.thread_idx.x, factors.shape[1].unpack(), _THREADS):
        factor, norm, coherence = factors[batch, row], fx.Float64(scratch[batch, row, 0]), scratch[batch, row, 1]
        energy = (factor > 0).select(norm * norm, 0.0)
        unfolded = (factor < 0).select((norm < _MAX_OUTLIER_NORM).select(1.0, math.inf), 0.0)
        totals += fx.Vector.from_elements([energy, energy * coherence, unfolded], fx.Float64)
    total = _over_rows(totals, "add", lanes=1)
    if fx.thread_idx.x == 0:
        energy, coherent, unfolded = (total(i, 0) for i in range(3))
        summary[batch, 0], summary[batch, 1] = fx.minnumf(energy / coherent, 1.0), unfolded


@flyc.kernel
def column_scan_kernel(
    data: fx.Tensor, scales: fx.Tensor, form: Format, factors: fx.Tensor, columns: fx.Tensor, summary: fx.Tensor
) -> None:
    """A block finds the root mean squares of 64 columns, over the rows that fold, and their trust.

    It writes NaN, with which no token folds, where the error model does not hold: if folding rounds a column by too
    much, or if the rows have their signs in common, so that a token could make all its terms positive.
    """
    _, n, blocks = scales.shape.unpack()
    batch, k_tile = divmod(fx.block_idx.x, fx.ceildiv(blocks * BLOCK, TILE_K))
    pair, half = fx.thread_idx.x // _HALVES, k_tile * _HALVES + fx.thread_idx.x % _HALVES
    squares = largest = lost = fx.full(HALF, 0, fx.Float32)
    alike = fx.full(2, 0, fx.Float32)
    for first in range(0, n, 2 * _THREADS // _HALVES):
        signs = []
        for i in fx.range_constexpr(2):
            row, place = fx.min(first + 2 * pair + i, n - 1), fx.min(half, 2 * blocks - 1)
            counts = (factors[batch, row] > 0) & (row == first + 2 * pair + i) & (place == half)
            decoded = decode_half_block(data[batch, None, None], scales[batch, None, None], row, place, form)
            values, factor = counts.select(decoded, 0.0), counts.select(factors[batch, row], 1.0)
            folded = values * fx.BFloat16(1 / factor)
            squares, largest = squares + _square(values), fx.maxnumf(largest, _square(values))
            if form.name == "fp8":
                lost += _square(_rounding_error(folded) * fx.BFloat16(factor))
            signs.append(_signs(folded))
        agreement = signs[0] * signs[1]
        totals = dot(agreement, fx.ones_like(agreement)), dot(agreement, agreement)
        net, count = (fx.coop.warp_reduce(total, "add", width=_HALVES) for total in totals)
        alike += fx.Vector.from_elements([net * net - count, count * count])  # by chance, net * net would be count

    parts = (squares, "add"), (lost, "add"), (largest, "max"), (alike, "add")
    *by_column, by_block = (_over_rows(values, op, _HALVES) for values, op in parts)
    column, (lane, i) = k_tile * TILE_K + fx.thread_idx.x, divmod(fx.thread_idx.x, HALF)
    if (fx.thread_idx.x < TILE_K) & (column < blocks * BLOCK):  # whole warps, each with a block of columns
        square, loss, most = (total(i, lane) for total in by_column)
        holds = (loss <= MAX_WEIGHT_ROUNDING**2 * square) & (by_block(0, 0) <= _MAX_ALIKE * by_block(1, 0))
        columns[batch, column] = holds.select(fx.sqrt(square / n), math.nan)
        concentration = fx.coop.warp_reduce((square > 0).select(most / square, 0.0), "max")
        if fx.lane_id() == 0:
            summary[batch, Summary.size(column // BLOCK)] = trust(concentration)


@flyc.jit
def _over_rows(values: fx.Vector, op: str, lanes: int) -> Callable[[fx.Int32, fx.Int32], fx.Numeric]:
    """Reduce over the threads whose indices agree modulo ``lanes``. The result gives value i of such a lane."""
    combine = fx.max if op == "max" else operator.add
    for log in fx.range_constexpr(lanes.bit_length() - 1, LANES.bit_length() - 1):
        values = combine(values, fx.Vector.from_elements([fx.shuffle_xor(value, 1 << log, LANES) for value in values]))
    shared = fx.make_smem_tensor((len(values), lanes, _THREADS // LANES), values.dtype)
    if fx.lane_id() < lanes:
        shared[None, fx.lane_id(), fx.thread_idx.x // LANES].store(values)
    fx.barrier()
    return lambda i, lane: shared[i, lane, None].load().reduce(op)


def _square(values: fx.Vector) -> fx.Vector:
    return values.to(fx.Float32) * values.to(fx.Float32)


def _signs(codes: fx.Vector) -> fx.Vector:
    """1, 0 or -1, for values that e4m3 could hold."""
    return fx.clampf(codes * fx.BFloat16(1 / SUBNORMAL_STEP), -1.0, 1.0)


def _rounding_error(folded: fx.Vector) -> fx.Vector:
    """Adding a bf16 whose last place is the step of e4m3's subnormals rounds to that step."""
    small, magic = fx.minnumf(abs(folded), 8 * SUBNORMAL_STEP), fx.BFloat16(128 * SUBNORMAL_STEP)
    return small - (small + magic - magic)
