"""The online softmax. Logits are kept in units of ln 2, so that each weight costs one ``exp2``."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import flydsl.expr as fx

from ._operands import Inputs, Piece, for_head

LOG2_E, LN_2 = math.log2(math.e), math.log(2)
LOWEST = -3.4e38  # the peak of no logits; -inf would make NaN of its difference with itself


class Sums(NamedTuple):
    """A thread's part of one head's result, before the division: ``total`` and ``runs`` are relative to ``peak``."""

    head: Any  # in the piece
    peak: Any
    total: Any
    runs: Sequence[tuple[Any, Any]]  # the first column and the vector of each run of outputs
    writes: Any  # false in a thread that holds a copy of another's


def exp2(x: Any) -> Any:
    return fx.exp2(x, fastmath="afn")


def _tanh(x: Any) -> Any:
    """The hardware's has 11 bits, too few for a logit that a cap of 50 multiplies."""
    square = x * x
    near_zero = x * (1.0 + square * (square * (2 / 15) - 1 / 3))
    with fx.fastmath("afn"):
        return (square < 0.01).select(near_zero, 1.0 - 2.0 / (exp2(x * (2 * LOG2_E)) + 1.0))


def logit_function(inputs: Inputs, piece: Piece, factor: Any = 1.0) -> Callable[[Any], Any]:
    """From the product of a key and a query, which ``factor`` restores to its true size, to the logit."""
    scale = inputs.scale * for_head(inputs.k_scale, piece) * factor
    if inputs.softcap is None:
        return lambda product: product * (scale * LOG2_E)
    inner = scale / inputs.softcap
    return lambda product: _tanh(product * inner) * (inputs.softcap * LOG2_E)


def advance(peak: Any, highest: Any, unit: float = 1.0) -> tuple[Any, Any]:
    """The new peak, and the factor for sums that were relative to the old one. ``unit`` is the logits' in ln 2."""
    new = fx.maxnumf(peak, highest)
    return new, exp2((peak - new) * unit)


def normalize(peak: Any, total: Any, unit: float = 1.0) -> tuple[Any, Any]:
    """The factor that makes outputs of weighted sums, and the natural log-sum-exp: 0 and -inf if there are no keys."""
    with fx.fastmath("afn"):
        return (total == 0.0).select(0.0, 1.0 / total), peak * (unit * LN_2) + fx.log2(total) * LN_2


def across(value: Any, combine: Callable[[Any, Any], Any], first: int, end: int) -> Any:
    """Combine the lanes whose numbers differ only in the bits from ``first`` up to ``end``, both powers of two."""
    for bit in range(first.bit_length() - 1, end.bit_length() - 1):
        value = combine(value, fx.shuffle_xor(value, 1 << bit, fx.num_warp_threads()))
    return value
