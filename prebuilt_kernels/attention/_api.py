"""The public functions: check the arguments, choose a plan, and launch."""

from __future__ import annotations

import math
import numbers
from typing import Any

import torch

from flydsl.runtime.device import device_properties

from .._tensors import check_device, check_tensor, has_aligned_rows, may_overlap, overlaps_itself, with_aligned_rows
from ._config import TILE, AttentionConfig, choose_config, make_plan
from ._decode import decode, warps_per_share, workspace_size
from ._division import LEAST_SHARE, SET_UP
from ._merge import merge_states
from ._operands import Inputs

_HALVES = (torch.bfloat16, torch.float16)
_DIMS = (64, 128, 256)
_SCHEDULES = ("auto", "cooperative", "split")
_MAX_COUNT = 2**30  # of a request's tokens and of a batch's tiles, which the kernel counts in 32 bits


def _check(name: str, x: Any, dtypes: tuple[torch.dtype, ...], shape: tuple[int | str, ...], q: torch.Tensor) -> None:
    """A string in ``shape`` stands for any extent."""
    check_tensor(name, x, dtypes)
    check_device(name, x.device, "q", q.device)
    if x.ndim != len(shape) or any(want != got for want, got in zip(shape, x.shape, strict=True) if type(want) is int):
        raise ValueError(f"{name} must have the shape [{', '.join(map(str, shape))}], got {list(x.shape)}")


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
    _check(name, scale, (torch.float32,), (k.shape[2],), q)
    return scale


def _check_cache(q: torch.Tensor, k: Any, v: Any, table: Any) -> None:
    *batch, heads, dim = q.shape
    outer: tuple[int | str, ...] = (*batch, "L") if table is None else ("pages", "page_size")
    _check("k", k, (q.dtype, torch.float8_e4m3fn), (*outer, "Hkv", dim), q)
    _check("v", v, (k.dtype,), tuple(k.shape), q)
    if not k.shape[-2] or heads % k.shape[-2]:
        raise ValueError(f"q's heads must be a multiple of k's, got {heads} and {k.shape[-2]}")


def _gather(q: torch.Tensor, k: Any, v: Any, lengths: Any, table: Any, sinks: Any, *settings: Any) -> Inputs:
    """The checked inputs, with a batch."""
    scale, k_scale, v_scale, softcap, window = settings
    _check_cache(q, k, v, table)
    if q.ndim == 2:
        q, k, v = (q[None], k[None], v[None]) if table is None else (q[None], k, v)
        lengths = lengths[None] if isinstance(lengths, torch.Tensor) and lengths.ndim == 0 else lengths
        table = table[None] if isinstance(table, torch.Tensor) and table.ndim == 1 else table
    batch, heads, dim = q.shape
    if lengths is not None:
        _check("seq_lens", lengths, (torch.int32,), (batch,), q)
    if table is not None:
        _check("block_table", table, (torch.int32,), (batch, "max_pages"), q)
    if sinks is not None:
        _check("sinks", sinks, (torch.float32,), (heads,), q)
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


def _launch(inputs: Inputs, out: torch.Tensor, lse: Any, schedule: str, config: AttentionConfig | None) -> None:
    (batch, heads, dim), kv_heads = out.shape, inputs.k.shape[2]
    (target, multiprocessors), row_bytes = device_properties(out.device), dim * inputs.k.element_size()
    config = config or choose_config(row_bytes, target)
    plan = make_plan(config, dim, row_bytes, heads // kv_heads, schedule, target)
    if out.numel():
        shares = multiprocessors * config.blocks * config.warps // warps_per_share(heads, kv_heads, plan)
        most_units = batch * (SET_UP + -(-inputs.window // TILE))
        shares = max(1, min(shares, -(-most_units // LEAST_SHARE)))
        workspace = out.new_empty(workspace_size(shares, heads, dim), dtype=torch.float32)
        decode(*inputs, out, lse, workspace, shares, plan)


def decode_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor | None = None,
    *,
    block_table: torch.Tensor | None = None,
    scale: float | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    schedule: str = "auto",
    out: torch.Tensor | None = None,
    config: AttentionConfig | None = None,
) -> Any:
    """``softmax(scale * q @ k.T) @ v`` for one token of each request. A request with no tokens gives zeros.

    Args:
        q: ``[B, Hq, D]``, or ``[Hq, D]`` for a single request; bf16 or f16. ``D`` is 64, 128 or 256.
        k, v: ``[B, L, Hkv, D]`` (``[L, Hkv, D]`` for a single request), or with ``block_table``
            ``[pages, page_size, Hkv, D]``. They have ``q``'s type or are e4m3. ``Hq`` is a multiple of ``Hkv``.
        seq_lens: int32 ``[B]``, on the device. By default, all that the cache or the table can hold.
        block_table: int32 ``[B, max_pages]``, the pages of each request.
        scale: by default ``D ** -0.5``.
        k_scale, v_scale: the factors of an e4m3 cache: a number, or an f32 tensor of one element or of ``[Hkv]``.
        window: attend to only so many of the last tokens.
        softcap: ``c`` maps each scaled score ``s`` to ``c * tanh(s / c)``.
        sinks: f32 ``[Hq]``, one more logit in each head's denominator.
        return_lse: return ``(out, lse)``, where ``lse`` is the natural log of each denominator, in f32.
        schedule: ``"cooperative"`` is one launch, ``"split"`` is a decode and then a merge, and ``"auto"`` chooses.
        out: where to write; it has ``q``'s shape and type.
        config: overrides the built-in choice.
    """
    check_tensor("q", q, _HALVES)
    check_device("q", q.device)
    if q.ndim not in (2, 3) or q.shape[-1] not in _DIMS:
        raise ValueError(f"q must have the shape [B, Hq, D] or [Hq, D] with D in {_DIMS}, got {list(q.shape)}")
    if schedule not in _SCHEDULES:
        raise ValueError(f"schedule must be one of {_SCHEDULES}, got {schedule!r}")
    if not isinstance(config, AttentionConfig | None):
        raise TypeError(f"config must be an AttentionConfig, got {type(config).__name__}")
    inputs = _gather(q, k, v, seq_lens, block_table, sinks, scale, k_scale, v_scale, softcap, window)
    direct = False
    if out is not None:
        _check("out", out, (q.dtype,), tuple(q.shape), q)
        if overlaps_itself(out):
            raise ValueError(f"out must not overlap itself, but has the strides {out.stride()}")
        direct = has_aligned_rows(out) and not any(may_overlap(out, x) for x in inputs if isinstance(x, torch.Tensor))
    result = out if direct and out is not None else q.new_empty(q.shape)
    lse = q.new_empty(inputs.q.shape[:2], dtype=torch.float32) if return_lse else None
    _launch(inputs, result if q.ndim == 3 else result[None], lse, schedule, config)
    if out is not None and not direct:
        result = out.copy_(result)
    return result if lse is None else (result, lse.view(q.shape[:-1]))


def merge_attention_states(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The ``(out, lse)`` of attention over the union of ``S`` disjoint sets of keys, given those over each.

    ``outs`` is ``[S, B, Hq, D]`` or ``[S, Hq, D]``, in bf16, f16 or f32, and ``lses`` is f32 without the ``D``. A part
    whose ``lse`` is -inf is empty, and its ``out`` is ignored.
    """
    check_tensor("outs", outs, (*_HALVES, torch.float32))
    check_tensor("lses", lses, (torch.float32,))
    check_device("outs", outs.device)
    check_device("lses", lses.device, "outs", outs.device)
    if outs.ndim not in (3, 4) or not outs.shape[-1]:
        raise ValueError(f"outs must have the shape [S, B, Hq, D] or [S, Hq, D] with D > 0, got {list(outs.shape)}")
    if lses.shape != outs.shape[:-1]:
        raise ValueError(f"lses must have the shape {list(outs.shape[:-1])}, got {list(lses.shape)}")
    out, lse = outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
    merge_states(outs.flatten(1, -2), lses.flatten(1), out.flatten(0, -2), lse.flatten())
    return out, lse
