"""The public functions."""

from __future__ import annotations

from typing import Annotated, Any

import torch

from .._operator import Operator
from ._config import AttentionConfig
from ._operations import Decode, Merge

_DECODE, _MERGE = Operator(Decode), Operator(Merge)


def decode_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor | None = None,
    *,
    block_table: torch.Tensor | None = None,
    seq_starts: torch.Tensor | None = None,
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
) -> Annotated[Any, torch.Tensor | tuple[torch.Tensor, torch.Tensor]]:
    """``softmax(scale * q @ k.T) @ v`` for the last tokens of each request. A query that sees no key gives zeros.

    There is no gradient: a backward pass through the result raises.

    Args:
        q: ``[B, Hq, D]``, or ``[Hq, D]`` for a single request; bf16 or f16. ``[B, T, Hq, D]`` has up to 16 tokens
            of each request, which are in the cache already and see no later one. ``D`` is 64, 80, 96, 128, 192, 256
            or 512.
        k, v: ``[B, L, Hkv, D]`` (``[L, Hkv, D]`` for a single request), or with ``block_table``
            ``[pages, page_size, Hkv, D]``. They have ``q``'s type or are e4m3. ``Hq`` is a multiple of ``Hkv``, for
            GQA.
        seq_lens: int32 or int64 ``[B]``, on the device. By default, all that the cache or the table can hold.
        block_table: int32 or int64 ``[B, max_pages]``, the pages of each request.
        seq_starts: int32 or int64 ``[B]``. The keys before it are left padding, which ``seq_lens`` counts too.
        scale: by default ``D ** -0.5``.
        k_scale, v_scale: the factors of an e4m3 cache: a number, or a float tensor of one element or of ``[Hkv]``.
        window: a query sees only so many tokens, its own included.
        softcap: ``c`` maps each scaled score ``s`` to ``c * tanh(s / c)``.
        sinks: ``[Hq]`` floats, one more logit in each head's denominator.
        return_lse: return ``(out, lse)``, where ``lse`` is the natural log of each denominator, in f32.
        schedule: ``"cooperative"`` is one launch, ``"split"`` is a decode and then a merge, and ``"auto"`` chooses.
        out: where to write; it has ``q``'s shape and type.
        config: overrides the built-in choice.

    Returns:
        ``out``, which has the shape and the type of ``q``, or ``(out, lse)``.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device, before anything is written.
        KernelError: on the CPU, for a length or a page that the cache does not have. A GPU clamps it.

    Example:
        >>> q = torch.zeros(2, 8, 64).bfloat16()  # GQA: 8 query heads on 2 KV heads. Zeros weigh all tokens alike
        >>> k = v = torch.arange(16).bfloat16()[:, None, None].repeat(2, 1, 2, 64)  # token t holds t
        >>> decode_attention(q, k, v, torch.tensor([16, 5], dtype=torch.int32))[:, 0, 0].tolist()
        [7.5, 2.0]
    """
    settings = scale, k_scale, v_scale, softcap, window, return_lse, schedule, config, seq_starts
    results = _DECODE.run((q, k, v, seq_lens, block_table, sinks, *settings), out)
    return results if return_lse else results[0]


def merge_attention_states(outs: torch.Tensor, lses: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Join the results of attention over ``S`` disjoint sets of keys into the result over all of them.

    There is no gradient.

    Args:
        outs: the results, stacked as ``[S, B, T, Hq, D]``, ``[S, B, Hq, D]`` or ``[S, Hq, D]``, in bf16, f16 or f32.
        lses: their log-sum-exps, in f32 and without the ``D``. A part whose ``lse`` is -inf or +inf is empty, and its
            ``out`` is ignored.

    Returns:
        ``(out, lse)``, without the ``S``.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device.

    Example:
        >>> outs = torch.stack([torch.zeros(1, 64), torch.ones(1, 64)])
        >>> out, lse = merge_attention_states(outs, torch.tensor([[1.0], [3.0]]).log())
        >>> out[0, 0], lse.exp()
        (tensor(0.7500), tensor([4.]))
    """
    return _MERGE.run((outs, lses))
