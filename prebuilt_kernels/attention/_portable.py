"""A warp's pass over its keys with only what every target has: vector loads, shuffles and multiply-adds."""

from __future__ import annotations

import functools
import math
from operator import add
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from ._config import TILE, Plan
from ._operands import Inputs, Piece, Tile, look_up
from ._softmax import LOWEST, Sums, across, advance, exp2, logit_function

_RUN = 8  # the columns that a lane holds
_LOADS = 4  # keys, and as many values, that a lane has in flight


def _dot(key: Any, query: Any) -> Any:
    with fx.fastmath("contract"):
        return functools.reduce(add, (x * y for x, y in zip(key.to(fx.Float32), query, strict=True)))


@flyc.jit
def attend(plan: Plan, inputs: Inputs, piece: Piece) -> list[Sums]:
    """A team of lanes spans a row. Each team keeps a softmax of its own tokens, and they are joined at the end."""
    lanes, width = fx.num_warp_threads(), plan.dim // _RUN
    teams, (team, member) = lanes // width, divmod(fx.lane_id(), width)
    loads, heads, column = min(_LOADS, TILE // teams), fx.range_constexpr(plan.heads), member * _RUN
    run, byte = fx.T.vec(_RUN, inputs.k.dtype), column * (inputs.k.dtype.width // 8)
    place, logit = look_up(inputs, piece, piece.start), logit_function(inputs, piece)
    queries = tuple(
        (piece.query(inputs, h) + column).load(fx.T.vec(_RUN, inputs.q.dtype)).to(fx.Float32) for h in heads
    )
    peak, total, sums = (fx.make_rmem_tensor(shape, fx.Float32) for shape in (*[plan.heads] * 2, (_RUN, plan.heads)))
    peak.fill(LOWEST)
    total.fill(0)
    sums.fill(0)

    for first in range(piece.start, piece.end, loads * teams):
        tile, tokens = Tile.at(inputs, piece, place), [i * teams + team for i in fx.range_constexpr(loads)]
        place = look_up(inputs, piece, first + loads * teams)
        keys, values = ([tile.row(side, t, byte).load(run) for t in tokens] for side in (0, 1))
        for h in heads:
            products = [across(_dot(key, queries[h]), add, 1, width) for key in keys]
            logits = [
                (first + t < piece.end).select(logit(x), -math.inf) for t, x in zip(tokens, products, strict=True)
            ]
            peak[h], shrink = advance(peak[h], functools.reduce(fx.maxnumf, logits))
            weights = [exp2(x - peak[h]) for x in logits]
            total[h] = sum(weights, total[h] * shrink)
            with fx.fastmath("contract"):
                terms = (value.to(fx.Float32) * weight for value, weight in zip(values, weights, strict=True))
                sums[None, h] = sum(terms, sums[None, h].load() * shrink)

    def joined(h: int) -> Sums:
        highest, shrink = advance(peak[h], across(peak[h], fx.maxnumf, width, lanes))
        weight, outputs = (across(x * shrink, add, width, lanes) for x in (total[h], sums[None, h].load()))
        return Sums(h, highest, weight, [(column, outputs)], team == 0)

    return [joined(h) for h in heads]
