"""The public function."""

from __future__ import annotations

from typing import Annotated, Any

import torch

from ..._operator import Operator
from .config import PrefillConfig
from .operation import Prefill

_PREFILL = Operator(Prefill)


def prefill_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    seq_lens: torch.Tensor | None = None,
    *,
    causal: bool = True,
    cu_seqlens_q: torch.Tensor | None = None,
    cu_seqlens_k: torch.Tensor | None = None,
    block_table: torch.Tensor | None = None,
    seq_starts: torch.Tensor | None = None,
    q_lens: torch.Tensor | None = None,
    scale: float | None = None,
    k_scale: float | torch.Tensor | None = None,
    v_scale: float | torch.Tensor | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    return_lse: bool = False,
    out: torch.Tensor | None = None,
    config: PrefillConfig | None = None,
) -> Annotated[Any, torch.Tensor | tuple[torch.Tensor, torch.Tensor]]:
    """``softmax(scale * q @ k.T) @ v`` for any number of queries a request, which are the last of its tokens.

    Lengths, offsets and tables are int32 or int64, on the device. There is no gradient: a backward pass raises.

    Args:
        q: ``[B, T, Hq, D]``, or with ``cu_seqlens_q`` ``[tokens, Hq, D]``; bf16 or f16. ``D`` is 64, 80, 96, 128, 192
            or 256.
        k, v: ``[B, L, Hkv, D]``; with ``cu_seqlens_k`` ``[tokens, Hkv, D]``; or with ``block_table``
            ``[pages, page_size, Hkv, D]``. They have ``q``'s type or are e4m3. ``Hq`` is a multiple of ``Hkv``, for
            GQA. With a ``D`` of 192, that of ``v`` may be 128.
        seq_lens: ``[B]``, each request's keys, counting those of its queries. By default, all that it has room for.
        causal: whether a query sees no key after its own. The mask is aligned to the bottom right.
        cu_seqlens_q, cu_seqlens_k: ``[B + 1]``, where each request starts in a packed tensor and where the last ends.
        block_table: ``[B, max_pages]``, the pages of each request.
        seq_starts: ``[B]``. The keys before these are left padding.
        q_lens: ``[B]``. The queries from these on are right padding.
        scale: by default ``D ** -0.5``.
        k_scale, v_scale: the factors of an e4m3 cache: a number, or a float tensor of one element or of ``[Hkv]``.
        window: a query sees only its own key and the ``window - 1`` before it. It needs ``causal``.
        softcap: ``c`` maps each scaled score ``s`` to ``c * tanh(s / c)``.
        sinks: ``[Hq]`` floats, one more logit in each head's denominator.
        return_lse: also return the natural log of each denominator, in f32, with ``q``'s shape without ``D``.
        out: where to write.
        config: overrides the built-in choice.

    Returns:
        ``out``, or ``(out, lse)``. ``out`` has ``q``'s type and shape, but ``v``'s head size. It is zeros for padding,
        and for a query that sees no key.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device, before anything is written.
        flydsl.KernelError: on the CPU, for a length, an offset or a page that does not fit. A GPU clamps it.

    Example:
        >>> q = torch.zeros(1, 4, 2, 64).bfloat16()  # zeros weigh alike all the tokens that a query sees
        >>> k = v = torch.arange(4).bfloat16()[:, None, None].repeat(1, 1, 1, 64)  # token t holds t
        >>> prefill_attention(q, k, v)[0, :, 0, 0].tolist()
        [0.0, 0.5, 1.0, 1.5]
    """
    lengths = cu_seqlens_q, cu_seqlens_k, q_lens, seq_lens, seq_starts
    settings = scale, k_scale, v_scale, softcap, window, causal, return_lse, config
    results = _PREFILL.run((q, k, v, *lengths, block_table, sinks, *settings), out)
    return results if return_lse else results[0]
