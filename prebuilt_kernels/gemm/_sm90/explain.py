"""How much of a product folds on Hopper, and why the rest does not."""

from __future__ import annotations

from typing import Any

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from ..._operator import DIRECT
from .._config import ATOM_ROWS, GemmConfig
from .._operands import Packed, Part
from .._widen import Narrow
from .fold import Flags, Folding, Summary, Workspace, launch_fold
from .heuristic import choose_config
from .launch import make_folding, plan_for
from .weights import packed


def explain(part: Part, config: GemmConfig, is_given: bool) -> tuple[int, list[str]]:
    """The count is by the flags that the GEMM would read."""
    plan = plan_for(part, config)
    if not plan.folds:
        return 0, [_why_not(part, config, is_given)]
    (_, m, n), b, folding = part.problem[:3], packed(part), make_folding(part, plan)
    *_, factors, _, by_token, by_row, _ = workspace = folding.allocate(part, None, DIRECT)
    _fold(part.a.data, part.a.scales, *b[1:], *workspace, folding)
    tokens = by_token.cpu().repeat_interleave(plan.tile_m, 1)[:, :m].sum(1)
    rows = by_row.cpu().repeat_interleave(plan.tile_n, 1)[:, :n]
    unfolded = b.factors.cpu() < torch.finfo(torch.float32).tiny  # negative, or an outlier's number
    return int(tokens @ (rows * ~unfolded).sum(1)), _causes(factors.cpu() < 0, unfolded, b, folding.limit)


def _why_not(part: Part, config: GemmConfig, is_given: bool) -> str:
    if config.fold and config.tile_n < ATOM_ROWS * config.warpgroups:
        return "the config's warpgroups split K, which only the bf16 loop does"
    if config.fold:
        return "the config leaves too few registers or too little shared memory for the fp8 loop"
    if is_given:
        return "the config has fold=False"
    if config != choose_config(part.problem, part.sms):
        return "a saved tuning result has fold=False"
    return f"bf16 is as quick at this size (M = {part.problem.m})"


def _causes(tokens: torch.Tensor, rows: torch.Tensor, b: Packed, limit: float) -> list[str]:
    """Why these tokens and these rows of ``b`` do not fold, each ``[batch, rows]``."""
    coherence, unfolded, *trust = b.summary.cpu().T
    tokens = tokens & ~rows.all(1, keepdim=True)  # with no weights that fold, no token does
    # Where the baseline alone takes most of the limit, ordinary tokens fail too.
    summary: Any = Summary._make((coherence, unfolded, torch.stack(trust)))  # of tensors, for all blocks at once
    has_room = summary.allowance(0.7 * limit, slice(None)).mean(0) > 0
    is_modelled = ~b.columns.cpu().isnan().any(1)
    causes = []
    if rows.any():
        causes.append(f"scales are far apart or extreme, or the values have mostly one sign, in {_some(rows, 'b')}")
    if tokens[~has_room].any():
        causes.append("b has too few rows, or rows of mostly one sign, for the errors to average out")
    if tokens[has_room & ~is_modelled].any():
        causes.append("b's rows share their signs, or e4m3 would round some of its columns too much")
    if (own := tokens & (has_room & is_modelled)[:, None]).any():
        causes.append(f"outliers, extreme or non-finite values would make the error too large in {_some(own, 'a')}")
    return causes


def _some(rows: torch.Tensor, name: str) -> str:
    matrix, row = rows.nonzero()[0].tolist()
    first = f"row {row}" + f" of matrix {matrix}" * (len(rows) > 1)
    return f"{int(rows.sum())} of {rows.numel()} rows of {name} (first in {first})"


@flyc.jit
def _fold(
    data: fx.Tensor, scales: fx.Tensor | None, row_factors: fx.Tensor, columns: fx.Tensor, summary: fx.Tensor,
    outliers: fx.Tensor, e4m3: fx.Tensor, bf16: fx.Tensor, factors: fx.Tensor, products: fx.Tensor,
    token_flags: fx.Tensor, row_flags: fx.Tensor, counters: fx.Tensor, folding: fx.Constexpr[Folding],
) -> None:  # fmt: skip
    workspace = Workspace(e4m3, bf16, factors, products, Flags(token_flags, row_flags, counters))
    scanned = row_factors, columns, summary, outliers
    launch_fold(folding, Narrow(data, scales, folding.a), None, workspace, *scanned, sms=1)
