"""Attention as torch operators."""

from __future__ import annotations

from typing import Any

import torch

from .._operators import config_from_text, config_to_text, detached, field_names
from .._tensors import check_like
from ._config import AttentionConfig
from ._launch import attend, merge

_FIELDS = field_names(AttentionConfig)


def traced_attend(arguments: tuple[Any, ...], return_lse: bool, schedule: str, out: Any, config: Any) -> Any:
    *tensors, scale, k_scale, v_scale, softcap, window = [detached(each) for each in arguments]
    factors = (*_tensor_or_number(k_scale), *_tensor_or_number(v_scale))
    options = softcap, window, bool(return_lse), schedule, config_to_text(config, AttentionConfig, _FIELDS)
    result, *lse = torch.ops.prebuilt_kernels.decode_attention(*tensors, scale, *factors, *options)
    if out is not None:
        check_like("out", out, (result.dtype,), result.shape, "q", result.device)
        result = out.copy_(result)
    return (result, lse[0]) if return_lse else result


def _tensor_or_number(x: Any) -> tuple[Any, Any]:
    return (x, None) if isinstance(x, torch.Tensor) else (None, x)


@torch.library.custom_op("prebuilt_kernels::decode_attention", mutates_args=())
def _decode(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor | None,
    block_table: torch.Tensor | None,
    sinks: torch.Tensor | None,
    scale: float | None,
    k_scales: torch.Tensor | None,
    k_scale: float | None,
    v_scales: torch.Tensor | None,
    v_scale: float | None,
    softcap: float | None,
    window: int | None,
    return_lse: bool,
    schedule: str,
    config: str | None,
) -> list[torch.Tensor]:
    factors = k_scale if k_scales is None else k_scales, v_scale if v_scales is None else v_scales
    arguments = q, k, v, seq_lens, block_table, sinks, scale, *factors, softcap, window
    result = attend(arguments, return_lse, schedule, None, config_from_text(config, AttentionConfig))
    return list(result) if return_lse else [result]


@_decode.register_fake
def _(q: torch.Tensor, *arguments: Any) -> list[torch.Tensor]:
    *_, return_lse, _, _ = arguments
    return [q.new_empty(q.shape), q.new_empty(q.shape[:-1], dtype=torch.float32)][: 1 + return_lse]


_merge = torch.library.custom_op("prebuilt_kernels::merge_attention_states", merge, mutates_args=())


@_merge.register_fake
def _(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return outs.new_empty(outs.shape[1:]), lses.new_empty(lses.shape[1:])
