"""``mla_decode``: the decode kernel, on one KV head whose values are the start of its keys."""

from __future__ import annotations

import dataclasses
from typing import Self

import torch
from torch import Tensor

from .._operator import Operation, Operator, Output, Rows, Work, config_from_text, config_to_text, field_names
from .._tensors import INDICES, check_device, check_like, check_tensor, with_aligned_rows
from ._config import AttentionConfig
from ._operations import MOST_TOKENS, Decode
from ._scales import check_cache_scale, check_number, tensor_and_number

_DIM, _VALUE_DIMS = 576, range(64, 513, 64)
_FIELDS = field_names(AttentionConfig)


def mla_decode(
    q: Tensor,
    cache: Tensor,
    seq_lens: Tensor,
    *,
    block_table: Tensor,
    scale: float,
    value_dim: int = 512,
    k_scale: float | Tensor | None = None,
    return_lse: bool = False,
    out: Tensor | None = None,
    config: AttentionConfig | None = None,
) -> Tensor | tuple[Tensor, ...]:
    """:func:`decode_attention` for DeepSeek's multi-head latent attention (MLA), where all heads share one cache.

    A token's key is its whole row, and its value is the first ``value_dim`` elements. There is no gradient.

    Args:
        q: ``[B, Hq, 576]``, or ``[B, T, Hq, 576]`` for up to 16 tokens of each request; bf16 or f16.
        cache: ``[pages, page_size, 576]``, of ``q``'s type or e4m3.
        seq_lens: int32 or int64 ``[B]``, which count the queries' own tokens.
        block_table: int32 or int64 ``[B, max_pages]``, the pages of each request.
        scale: multiplies the scores. It is the model's, and not ``576 ** -0.5``.
        value_dim: a multiple of 64, up to 512.
        k_scale: the factor of an e4m3 cache: a number, or a float tensor of one element.
        return_lse: return ``(out, lse)``, where ``lse`` is the natural log of each denominator, in f32.
        out: where to write.
        config: overrides the built-in choice.

    Returns:
        ``out``, or ``(out, lse)``. ``out`` has ``q``'s shape and type, but rows of ``value_dim``. It is zeros for a
        query that sees no key.

    Raises:
        TypeError, ValueError: naming the argument.
        KernelError: on the CPU, for a length or a page that the cache does not have. A GPU clamps it.

    Example:
        >>> q = torch.zeros(1, 2, 576).half()  # zeros weigh all tokens alike
        >>> cache = torch.arange(32).half().view(2, 16, 1).repeat(1, 1, 576)  # slot s holds s
        >>> out = mla_decode(q, cache, torch.tensor([5]), block_table=torch.tensor([[1]]), scale=192**-0.5)
        >>> out.shape, out[0, 0, 0].item()  # the mean of slots 16 to 20
        (torch.Size([1, 2, 512]), 18.0)
    """
    if isinstance(value_dim, bool) or not isinstance(value_dim, int | torch.SymInt):
        raise TypeError(f"value_dim must be an int, got {value_dim!r}")
    results = _MLA.run((q, cache, seq_lens, block_table, scale, value_dim, bool(return_lse), k_scale, config), out)
    return results if return_lse else results[0]


@dataclasses.dataclass
class MlaDecode(Operation[tuple[Tensor, ...]]):
    schema = (
        "mla_decode(Tensor q, Tensor cache, Tensor seq_lens, Tensor block_table, float scale, int value_dim, "
        "bool return_lse, Tensor? k_scales, float? k_scale, str? config) -> Tensor[]"
    )
    no_gradient = "mla_decode has no gradient: detach its inputs, or call it under torch.no_grad()"

    q: Tensor
    cache: Tensor
    seq_lens: Tensor
    block_table: Tensor
    scale: float
    value_dim: int
    return_lse: bool
    k_scale: float | Tensor | None
    config: AttentionConfig | None

    def check(self) -> None:
        check_tensor("q", q := self.q, (torch.bfloat16, torch.float16))
        check_device("q", q.device)
        if q.ndim not in (3, 4) or q.shape[-1] != _DIM or (q.ndim == 4 and q.shape[1] > MOST_TOKENS):
            shapes = f"[B, Hq, {_DIM}] or [B, T, Hq, {_DIM}] with T up to {MOST_TOKENS}"
            raise ValueError(f"q must have the shape {shapes}, got {list(q.shape)}")
        check_like("cache", self.cache, (q.dtype, torch.float8_e4m3fn), ("pages", "page_size", _DIM), "q", q.device)
        check_like("seq_lens", self.seq_lens, INDICES, q.shape[:1], "q", q.device)
        check_like("block_table", self.block_table, INDICES, (len(q), "max_pages"), "q", q.device)
        check_cache_scale("k_scale", self.k_scale, self.cache, 1)
        if self.scale is None:
            raise TypeError("scale must be a number, got None")
        check_number("scale", self.scale)
        if self.value_dim not in _VALUE_DIMS:
            raise ValueError(f"value_dim must be a multiple of 64 from 64 to 512, got {self.value_dim}")
        if not isinstance(self.config, AttentionConfig | None):
            raise TypeError(f"config must be an AttentionConfig, got {type(self.config).__name__}")

    def outputs(self) -> list[Output]:
        rows = self.q.shape[:-1]
        return [Output((*rows, self.value_dim), self.q.dtype), Output(rows, torch.float32)][: 1 + self.return_lse]

    def launch(self, results: tuple[Tensor, ...], work: Work) -> None:
        k = with_aligned_rows(self.cache)[:, :, None]
        tensors = self.q, k, k[..., : self.value_dim], self.seq_lens, self.block_table, None
        scales = self.scale, self.k_scale, self.k_scale
        Decode(*tensors, *scales, return_lse=self.return_lse, config=self.config).launch(results, work)

    def rows(self) -> Rows:
        return Rows(("q", "seq_lens", "block_table"), 1)

    def flops(self) -> int:
        """As if every request were as long as it can be."""
        return 2 * (self.q.numel() // _DIM) * (_DIM + self.value_dim) * self.cache.shape[1] * self.block_table.shape[1]

    def autocast(self) -> tuple[str, ...]:
        return "q", "cache"

    def to_schema(self) -> tuple[object, ...]:
        first = self.q, self.cache, self.seq_lens, self.block_table, self.scale, self.value_dim, self.return_lse
        return *first, *tensor_and_number(self.k_scale), config_to_text(self.config, AttentionConfig, _FIELDS)

    @classmethod
    def from_schema(cls, *arguments: object) -> Self:
        *first, k_scales, k_scale, config = arguments
        k_scale = k_scale if k_scales is None else k_scales
        return super().from_schema(*first, k_scale, config_from_text(config, AttentionConfig))


_MLA = Operator(MlaDecode)
