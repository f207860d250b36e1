"""The checks on the arguments of attention."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from .._tensors import check_device, check_like, check_tensor, with_aligned_rows
from ._config import TILE
from ._division import SET_UP
from ._operands import Inputs

_HALVES = (torch.bfloat16, torch.float16)
_DIMS = (64, 128, 256)
_MAX_COUNT = 2**30  # of a request's tokens and of a batch's tiles, which the kernel counts in 32 bits


def _number(name: str, x: Any, positive: bool = False) -> float:
    if isinstance(x, bool) or not isinstance(x, numbers.Real):
        raise TypeError(f"{name} must be a number, got {type(x).__name__}")
    if not math.isfinite(x) or (positive and x <= 0):
        raise ValueError(f"{name} must be finite{' and positive' * positive}, got {x}")
    return float(x)


def _cache_scale(name: str, scale: Any, k: torch.Tensor, q: torch.Tensor) -> Any:
    if (scale is None) != (k.dtype == q.dtype):
        raise ValueError(f"{name} must be given if and only if the cache is fp8, and the cache is {k.dtype}")
    if not isinstance(scale, torch.Tensor):
        return 1.0 if scale is None else _number(name, scale)
    scale = scale.reshape(1).expand(k.shape[2]) if scale.numel() == 1 else scale
    check_like(name, scale, (torch.float32,), (k.shape[2],), "q", q.device)
    return scale


def _check_query(q: Any) -> None:
    check_tensor("q", q, _HALVES)
    check_device("q", q.device)
    if q.ndim not in (2, 3) or q.shape[-1] not in _DIMS:
        raise ValueError(f"q must have the shape [B, Hq, D] or [Hq, D] with D in {_DIMS}, got {list(q.shape)}")


def _check_cache(q: torch.Tensor, k: Any, v: Any, table: Any) -> None:
    *batch, heads, dim = q.shape
    outer: tuple[int | str, ...] = (*batch, "L") if table is None else ("pages", "page_size")
    check_like("k", k, (q.dtype, torch.float8_e4m3fn), (*outer, "Hkv", dim), "q", q.device)
    check_like("v", v, (k.dtype,), k.shape, "q", q.device)
    if not k.shape[-2] or heads % k.shape[-2]:
        raise ValueError(f"q's heads must be a multiple of k's, got {heads} and {k.shape[-2]}")


def checked_inputs(q: torch.Tensor, k: Any, v: Any, lengths: Any, table: Any, sinks: Any, *settings: Any) -> Inputs:
    """The checked inputs, with a batch."""
    scale, k_scale, v_scale, softcap, window = settings
    _check_query(q)
    _check_cache(q, k, v, table)
    if q.ndim == 2:
        q, k, v = (q[None], k[None], v[None]) if table is None else (q[None], k, v)
        lengths = lengths[None] if isinstance(lengths, torch.Tensor) and lengths.ndim == 0 else lengths
        table = table[None] if isinstance(table, torch.Tensor) and table.ndim == 1 else table
    batch, heads, dim = q.shape
    if lengths is not None:
        check_like("seq_lens", lengths, (torch.int32,), (batch,), "q", q.device)
    if table is not None:
        check_like("block_table", table, (torch.int32,), (batch, "max_pages"), "q", q.device)
    if sinks is not None:
        check_like("sinks", sinks, (torch.float32,), (heads,), "q", q.device)
    if window is not None and (isinstance(window, bool) or not isinstance(window, numbers.Integral)):
        raise TypeError(f"window must be an int, got {type(window).__name__}")
    if window is not None and window < 1:
        raise ValueError(f"window must be positive, got {window}")
    capacity = k.shape[1] * (1 if table is None else table.shape[1]) if k.shape[0] else 0
    if max(capacity, batch * (capacity // TILE + 1 + SET_UP)) > _MAX_COUNT:
        raise ValueError(f"k must hold at most 2^30 tokens a request and about 2^34 in all, got {batch} x {capacity}")
    scale = dim**-0.5 if scale is None else _number("scale", scale)
    scales = scale, _cache_scale("k_scale", k_scale, k, q), _cache_scale("v_scale", v_scale, k, q)
    softcap = None if softcap is None else _number("softcap", softcap, positive=True)
    table = table if capacity else None  # the kernel reads the first entry of even an empty request
    q, k, v = map(with_aligned_rows, (q, k, v))
    return Inputs(q, k, v, lengths, table, sinks, *scales, softcap, min(int(window or capacity), capacity), capacity)


def check_states(outs: Any, lses: Any) -> None:
    check_tensor("outs", outs, (*_HALVES, torch.float32))
    check_device("outs", outs.device)
    if outs.ndim not in (3, 4) or not outs.shape[-1]:
        raise ValueError(f"outs must have the shape [S, B, Hq, D] or [S, Hq, D] with D > 0, got {list(outs.shape)}")
    check_like("lses", lses, (torch.float32,), outs.shape[:-1], "outs", outs.device)
