"""Attention on real tensors: check, choose a plan, allocate, and launch."""

from __future__ import annotations

from typing import Any

import torch

from flydsl.runtime.device import device_properties

from .._tensors import check_like, has_aligned_rows, may_overlap, overlaps_itself
from ..tuning._choice import choose
from ._checks import check_states, checked_inputs
from ._config import TILE, AttentionConfig, make_plan
from ._decode import decode, warps_per_share, workspace_size
from ._division import LEAST_SHARE, SET_UP
from ._merge import merge_states
from ._operands import Inputs
from ._task import AttentionTask

_SCHEDULES = ("auto", "cooperative", "split")


def attend(arguments: tuple[Any, ...], return_lse: bool, schedule: str, out: Any, config: Any) -> Any:
    """``arguments`` are those of :func:`checked_inputs`."""
    if schedule not in _SCHEDULES:
        raise ValueError(f"schedule must be one of {_SCHEDULES}, got {schedule!r}")
    if not isinstance(config, AttentionConfig | None):
        raise TypeError(f"config must be an AttentionConfig, got {type(config).__name__}")
    inputs, q = checked_inputs(*arguments), arguments[0]
    direct = False
    if out is not None:
        check_like("out", out, (q.dtype,), q.shape, "q", q.device)
        if overlaps_itself(out):
            raise ValueError(f"out must not overlap itself, but has the strides {out.stride()}")
        direct = has_aligned_rows(out) and not any(may_overlap(out, x) for x in inputs if isinstance(x, torch.Tensor))
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old values
    result = out if direct and out is not None else q.new_empty(q.shape)
    lse = q.new_empty(inputs.q.shape[:2], dtype=torch.float32) if return_lse else None
    _launch(inputs, result if q.ndim == 3 else result[None], lse, schedule, config)
    if out is not None and not direct:
        result = out.copy_(result)
    return result if lse is None else (result, lse.view(q.shape[:-1]))


def _launch(inputs: Inputs, out: torch.Tensor, lse: Any, schedule: str, config: AttentionConfig | None) -> None:
    (batch, heads, dim), kv_heads = out.shape, inputs.k.shape[2]
    task = AttentionTask(
        batch, heads, kv_heads, inputs.window, dim, "fp8" if inputs.k.element_size() == 1 else "16-bit"
    )
    target, multiprocessors = properties = device_properties(out.device)
    config = config or (choose(task, out.device) if out.numel() else task.default(properties))
    plan = make_plan(config, dim, task.row_bytes, heads // kv_heads, schedule, target)
    if out.numel():
        shares = multiprocessors * config.blocks * config.warps // warps_per_share(heads, kv_heads, plan)
        most_units = batch * (SET_UP + -(-inputs.window // TILE))
        shares = max(1, min(shares, -(-most_units // LEAST_SHARE)))
        workspace = out.new_empty(workspace_size(shares, heads, dim), dtype=torch.float32)
        decode(*inputs, out, lse, workspace, shares, plan)


def merge(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    check_states(outs, lses)
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    merge_states(outs.flatten(1, -2), lses.flatten(1), out.flatten(0, -2), lse.flatten())
    return out, lse
