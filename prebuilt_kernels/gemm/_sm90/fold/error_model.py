"""The error that folding adds to a row of the output. docs/gemm.md gives the measurements behind the constants.

A token's values ``a[k]`` meet weights whose root mean square down column ``k`` is ``c[k]``. So a typical term of an
output is ``t[k] = a[k] * c[k]``, and unless the terms cancel the outputs' mean square is ``sum(t ** 2)``: the *signal*.
The *noise* is the mean square of two losses:

- Rounding. Far under its row's largest value, a folded one is subnormal in e4m3, and loses up to half of ``2 ** -9``.
- Truncation. Between two promotions, the tensor cores cut each term to 13 bits below the largest term or running sum.

Losses of random sign add in squares, as the signal does. Weights of one sign make them add up, so the noise counts
``coherence`` times: the mean over the weights' rows of ``sum(sign) ** 2 / sum(abs(sign))``, or 1 for random signs.
And these are means over many outputs. Where a few weights dominate a column, the error is that of a few outputs, and
may be several times its mean. So the column's signal counts only in part: its ``trust``.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import flydsl.expr as fx

from ....mx._decode import dot
from ....mx._formats import BLOCK, Format

MAX_EXPONENT = 50  # of a factor, so that a sum times one of them stays in f32's range
SUBNORMAL_STEP = 2.0**-9  # of e4m3
MAX_OUTLIERS = 8  # rows of a matrix that may be multiplied apart. With more, their tiles run in bf16
MAX_WEIGHT_ROUNDING = 1e-4  # of a column, relative to its size; the limit below leaves room for it

_LIMIT, _BF16_LIMIT = 3.5e-4, 6e-4  # for the estimate, where the error must be under 5e-4
_WIDE = 4096  # rows of weights
_BASELINE = 0.8e-4  # what cutting the sums themselves loses, whatever the data
_UNIT = 0.7 * 2.0**-13  # the last place of a sum, over its size: 0.7 is the mean of a binade's start over a value in it
_SAMPLE = (2, 3, 12, 13, 22, 23, 24, 25)  # of a block's terms. No one term loses much, so a few can stand for all
_UNDERFLOW = 2.0**-120  # noise that any non-zero block has, so that a signal too small to square does not pass


class Summary(NamedTuple):
    """What the model knows of a matrix of weights, beside its columns' sizes: the parts of a row of f32."""

    inverse_coherence: fx.Float32
    unfolded: fx.Float32  # how many of its rows do not fold, or inf if one is too large to be multiplied apart
    trust: fx.Pointer  # for each block of columns

    @staticmethod
    def size(blocks: int) -> int:
        return 2 + blocks

    @staticmethod
    def load(summaries: fx.Tensor, batch: fx.Int32) -> Summary:
        return Summary(summaries[batch, 0], summaries[batch, 1], fx.get_iter(summaries[batch, None]) + 2)

    @property
    def all_tiles_fold(self) -> fx.Boolean:
        return self.unfolded <= MAX_OUTLIERS

    @property
    def outliers(self) -> fx.Int32:
        return fx.Int32(self.all_tiles_fold.select(self.unfolded, 0.0))

    def allowance(self, limit: float, block: fx.Int32) -> fx.Float32:
        """The noise that a block's signal pays for, as a multiple of that. It may be negative."""
        return limit**2 * self.inverse_coherence * self.trust[block] - _BASELINE**2


def trust(concentration: fx.Float32) -> fx.Float32:
    """For columns in which one row has at most this share of the sum of squares."""
    spread = 1 + 2 * fx.sqrt(concentration) + 4 * concentration
    return 1 / (spread * spread)


def error_limit(bf16_output: bool) -> float:
    """A bf16 output's own rounding is 1.7e-3. An independent error of up to 1.4e-3 adds less than 5e-4 to that."""
    return _BF16_LIMIT if bf16_output else _LIMIT


def promotion_interval(a: Format, b: Format, n: int, bf16_output: bool) -> int:
    """The values of K that the tensor cores may sum by themselves.

    This guards against what no estimate sees: a token that is aligned with one row of the weights, so that its terms
    have one sign, and their losses add up in an output that dominates. They grow quickly with the interval, and with
    the terms' bits. In a wide layer no one output dominates.
    """
    if a.fraction_bits + b.fraction_bits > 4:
        return 64
    return 256 if bf16_output and b.name == "fp4" and n >= _WIDE else 128


def signal_and_noise(
    values: fx.Vector, amax: fx.Float32, columns: fx.Vector, a: Format, b: Format, promotion: int
) -> tuple[fx.Float32, fx.Float32]:
    """Of a block of ``a`` over its row's factor. Adjacent lanes hold adjacent blocks, and the whole warp calls this."""
    terms = values * columns
    signal = dot(terms, terms)

    is_exact = amax >= SUBNORMAL_STEP * a.largest / a.smallest
    step = is_exact.select(0.0, fx.minnumf(amax, SUBNORMAL_STEP / math.sqrt(8)))
    rounding = step * step * dot(columns, columns)

    # A small term is lost whole, and a larger one loses a part of the unit, unless all its few bits lie above that.
    running = fx.coop.warp_inclusive_scan(signal, "add", width=promotion // BLOCK)
    most = fx.BFloat16(fx.sqrt(running, fastmath="fast") * (_UNIT / math.sqrt(3)))
    sample, slope = abs(terms.shuffle(terms, _SAMPLE)), 2.0 ** -(a.fraction_bits + b.fraction_bits + 2)
    lost = fx.minnumf(sample, fx.maxnumf(fx.fma(sample, fx.BFloat16(-slope), most), 0.0))
    truncation = dot(lost, lost) * (BLOCK / len(_SAMPLE))
    return signal, rounding + truncation + (amax > 0).select(_UNDERFLOW, 0.0)
