"""A weight as four arguments of an operator, which takes only tensors and plain values."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from .._tensors import VECTOR_BYTES
from ..mx import MXTensor
from ..mx._formats import BLOCK
from ._operands import Packed, Plain, Shuffled, Weights
from ._sm90.fold import MAX_OUTLIERS, Summary
from ._weights import PreshuffledWeight, batched, check_weight

_LAYOUTS: dict[str, Callable[..., Weights]] = {"plain": Plain, "packed": Packed, "shuffled": Shuffled}

Weight = MXTensor | PreshuffledWeight


def weight_schema(name: str) -> str:
    return f"Tensor[] {name}, str? {name}_layout, SymInt[] {name}_shape, str {name}_format"


def weight_to_schema(b: Weight, name: str = "b") -> tuple[list[torch.Tensor], str | None, list[int], str]:
    check_weight(b, name)
    layout = None if isinstance(b, MXTensor) else type(b._tensors).__name__.lower()
    return list(b._tensors), layout, list(b.shape), b.dtype


def weight_from_schema(tensors: Sequence[torch.Tensor], layout: str | None, shape: Sequence[int], dtype: str) -> Weight:
    if layout is None:
        return MXTensor(tensors[0], tensors[1], dtype)
    if layout == "packed" and len(tensors) < len(Packed._fields):
        tensors = [*tensors[:2], *_unmeasured(tensors[1], shape[-1])]
    return PreshuffledWeight(torch.Size(shape), dtype, _LAYOUTS[layout](*tensors))


def _unmeasured(factors: torch.Tensor, k: int) -> list[torch.Tensor]:
    """A program that the first release exported lacks what the error model needs. With NaN for that, nothing folds."""
    shapes = {torch.bfloat16: (len(factors), k), torch.float32: (len(factors), Summary.size(k // BLOCK))}
    unread = factors.new_empty((len(factors), MAX_OUTLIERS, VECTOR_BYTES), dtype=torch.uint8)
    return [*(factors.new_full(shape, torch.nan, dtype=dtype) for dtype, shape in shapes.items()), unread]


def stored(b: Weight) -> Weights:
    """The tensors as the launchers take them."""
    return batched(b) if isinstance(b, MXTensor) else b._tensors
