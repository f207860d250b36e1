"""``append_kv``."""

from __future__ import annotations

import dataclasses
from typing import Self

import torch
from torch import Tensor

from .._operator import Operation, Operator, Output, Work
from .._tensors import FLOATS, INDICES, check_device, check_like, check_tensor, may_overlap, overlaps_itself
from ._append_kernel import Rotation, append
from ._scales import check_cache_scale, for_each_head, tensor_and_number


def append_kv(
    k: Tensor,
    v: Tensor | None,
    k_cache: Tensor,
    v_cache: Tensor | None,
    slots: Tensor,
    *,
    q: Tensor | None = None,
    cos_sin: Tensor | None = None,
    positions: Tensor | None = None,
    interleaved: bool = False,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
) -> Tensor | None:
    """Write new keys and values into the caches, in place. The same launch applies RoPE and quantises them.

    There is no gradient: a backward pass through the result or a cache raises.

    Args:
        k, v: ``[tokens, Hkv, D]`` of bf16 or f16. For a latent cache ``k`` is ``[tokens, D]`` and ``v`` is ``None``.
        k_cache, v_cache: ``[pages, page_size, Hkv, D]``, of ``k``'s type or e4m3. A latent ``k_cache`` is
            ``[pages, page_size, D]``, and ``v_cache`` is then ``None``.
        slots: int32 or int64 ``[tokens]``, each ``page * page_size + offset``. They must differ, except that a token
            with a negative slot is skipped.
        q: ``[tokens, Hq, D]`` to rotate as well. With a latent cache its ``D`` may be another.
        cos_sin: floats of ``[positions, R]``, cosines and then sines. The first ``R`` columns of ``k`` and ``q`` are
            rotated, or with a latent cache the last.
        positions: int32 or int64 ``[tokens]``, the row of ``cos_sin`` for each token.
        interleaved: whether column ``2i`` turns with ``2i + 1``, and not ``i`` with ``i + R / 2``.
        k_scale, v_scale: an e4m3 cache gets ``x / scale``, limited to ±448. They are as :func:`decode_attention`'s.

    Returns:
        A rotated copy of ``q``, or ``None`` without one.

    Raises:
        TypeError, ValueError: naming the argument.
        KernelError: on the CPU, for a slot past the cache or a position outside ``cos_sin``. A GPU skips the one, and
            clamps the other.

    Example:
        >>> k, cache = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).half(), torch.zeros(2, 2, 2).half()
        >>> append_kv(k, None, cache, None, torch.tensor([3, -1]))
        >>> cache[1].tolist()
        [[0.0, 0.0], [1.0, 2.0]]
    """
    (rotated,) = _APPEND.run(
        (k, v, k_cache, v_cache, slots, q, cos_sin, positions, bool(interleaved), k_scale, v_scale)
    )
    return None if q is None else rotated


@dataclasses.dataclass
class Append(Operation[tuple[Tensor | None]]):
    schema = (
        "append_kv(Tensor k, Tensor? v, Tensor(a!) k_cache, Tensor(b!)? v_cache, Tensor slots, Tensor? q, "
        "Tensor? cos_sin, Tensor? positions, bool interleaved, Tensor? k_scales, float? k_scale, Tensor? v_scales, "
        "float? v_scale) -> Tensor"
    )
    no_gradient = "append_kv has no gradient: detach its inputs, or call it under torch.no_grad()"

    k: Tensor
    v: Tensor | None
    k_cache: Tensor
    v_cache: Tensor | None
    slots: Tensor
    q: Tensor | None
    cos_sin: Tensor | None
    positions: Tensor | None
    interleaved: bool
    k_scale: float | Tensor | None
    v_scale: float | Tensor | None

    def check(self) -> None:
        k, v, is_latent = self.k, self.v, self.v is None
        check_tensor("k", k, (torch.bfloat16, torch.float16))
        check_device("k", device := k.device)
        if (self.v_cache is None) != is_latent:
            raise ValueError("v and v_cache must both be given, or for a latent cache both be None")
        if k.ndim != (2 if is_latent else 3) or not all(k.shape[1:]):
            shape = "[tokens, D] since v is None" if is_latent else "[tokens, Hkv, D]"
            raise ValueError(f"k must have the shape {shape}, with no empty token, got {list(k.shape)}")
        check_like(
            "k_cache", self.k_cache, (k.dtype, torch.float8_e4m3fn), ("pages", "page_size", *k.shape[1:]), "k", device
        )
        check_like("slots", self.slots, INDICES, k.shape[:1], "k", device)
        check_cache_scale("k_scale", self.k_scale, self.k_cache, 1 if is_latent else k.shape[1])
        if v is not None and self.v_cache is not None:
            check_like("v", v, (k.dtype,), k.shape, "k", device)
            check_like("v_cache", self.v_cache, (self.k_cache.dtype,), self.k_cache.shape, "k_cache", device)
            check_cache_scale("v_scale", self.v_scale, self.v_cache, k.shape[1])
        elif self.v_scale is not None:
            raise ValueError("v_scale must be None, since a latent cache has no values of its own")
        self._check_rotary()

    def _check_rotary(self) -> None:
        k, q, table = self.k, self.q, self.cos_sin
        if table is None:
            if q is not None or self.positions is not None:
                raise ValueError("cos_sin must be given with q or positions, which serve only the rotation")
            return
        if self.positions is None:
            raise ValueError("positions must be given with cos_sin")
        check_like("cos_sin", table, FLOATS, ("positions", "R"), "k", k.device)
        check_like("positions", self.positions, INDICES, k.shape[:1], "k", k.device)
        if q is not None:
            check_like("q", q, (k.dtype,), (len(k), "Hq", "D" if self.v is None else k.shape[-1]), "k", k.device)
        for name, x in (("k", k), ("q", q)):
            if x is not None and (x.shape[-1] % 2 or table.shape[1] % 2 or not 0 < table.shape[1] <= x.shape[-1]):
                widths = f"{table.shape[1]} and {x.shape[-1]}"
                raise ValueError(f"cos_sin must be 2 to D wide, and {name}'s D and it both even, got {widths}")
        if len(k) and not len(table):
            raise ValueError("cos_sin must have a row for each position, but has none")

    def outputs(self) -> list[Output | None]:
        return [None if self.q is None else Output(self.q.shape, self.q.dtype)]

    def written(self) -> list[tuple[Tensor, ...]]:
        both = (self.k_cache, self.k, self.cos_sin, self.k_scale), (self.v_cache, self.v, self.v_scale)
        return [tuple(x for x in each if isinstance(x, Tensor)) for each in both if each[0] is not None]

    def launch(self, results: tuple[Tensor | None], work: Work) -> None:
        caches = {name: x for name, x in (("k_cache", self.k_cache), ("v_cache", self.v_cache)) if x is not None}
        for name, cache in caches.items():
            if overlaps_itself(cache) or cache.is_neg():
                raise ValueError(f"{name} must not be negated, nor share memory between its own elements")
        if not len(self.k):
            return

        def readable(x: float | Tensor | None) -> float | Tensor | None:
            if not isinstance(x, Tensor):
                return x
            return x.clone() if any(may_overlap(x, cache) for cache in caches.values()) else x.resolve_neg()

        is_latent, dim = self.v is None, self.k.shape[-1]
        k, k_cache = (self.k[:, None], self.k_cache[:, :, None]) if is_latent else (self.k, self.k_cache)
        scales = (for_each_head(scale, k.shape[1]) for scale in (self.k_scale, self.v_scale))
        inputs = map(readable, (k, self.v, self.q, self.slots, self.cos_sin, self.positions, *scales))
        rotation = None if self.cos_sin is None else Rotation(self.cos_sin.shape[1], self.interleaved, is_latent)
        dims = dim, dim if self.q is None else self.q.shape[-1]
        work.call(append, *inputs, k_cache, self.v_cache, *results, dims, rotation)

    def autocast(self) -> tuple[str, ...]:
        return "k", "v", "q"

    def to_schema(self) -> tuple[object, ...]:
        tensors = self.k, self.v, self.k_cache, self.v_cache, self.slots, self.q, self.cos_sin, self.positions
        return *tensors, self.interleaved, *tensor_and_number(self.k_scale), *tensor_and_number(self.v_scale)

    @classmethod
    def from_schema(cls, *arguments: object) -> Self:
        *first, k_scales, k_scale, v_scales, v_scale = arguments
        return super().from_schema(
            *first, k_scale if k_scales is None else k_scales, v_scale if v_scales is None else v_scales
        )


_APPEND = Operator(Append)
