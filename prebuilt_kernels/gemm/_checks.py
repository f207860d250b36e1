"""The checks on the arguments of ``launch_gemm``."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._tensors import check_like, check_tensor, may_overlap, overlaps_itself
from ..mx import MXTensor
from ..mx._formats import format_named
from ..mx._quantize import FLOATS
from ._operands import Activations

OUTPUTS = (torch.bfloat16, torch.float16, torch.float32)


def check_activations(a: Any, a_dtype: str | None) -> Activations:
    if a_dtype is not None:
        format_named("a_dtype", a_dtype)
    if isinstance(a, MXTensor):
        if a_dtype not in (None, a.dtype):
            raise ValueError(f"a_dtype is {a_dtype!r}, but a is already quantised to {a.dtype!r}")
        return Activations(a.data, a.scales, a.dtype)
    if not isinstance(a, torch.Tensor):
        raise TypeError(f"a must be an MXTensor or a torch.Tensor, got {type(a).__name__}")
    check_tensor("a" if a_dtype else "a, with no a_dtype,", a, FLOATS if a_dtype else FLOATS[:2])
    return Activations(a, None, a_dtype)


def result_shape(a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    if len(a) < 2 or a[-1] != b[-1]:
        raise ValueError(f"a must be [..., M, K] with the K of b, which is {tuple(b)}; got the shape {tuple(a)}")
    if len(b) == 2:
        return *a[:-1], b[0]
    own = a[-3] if len(a) > 2 else 1
    if own != b[0] and 1 not in (own, b[0]):
        raise ValueError(f"the batch of a must be 1 or that of b, which is {tuple(b)}; got the shape {tuple(a)}")
    return *a[:-3], b[0] if own == 1 else own, a[-2], b[1]


def check_out(out: Any, dtype: torch.dtype, shape: tuple[int, ...], device: torch.device) -> None:
    if isinstance(out, torch.Tensor) and out.dtype != dtype:
        raise TypeError(f"out must be of {dtype}, which is out_dtype, got {out.dtype}")
    check_like("out", out, (dtype,), shape, "b", device)


def check_writable(out: torch.Tensor, inputs: Sequence[torch.Tensor]) -> None:
    if overlaps_itself(out) or any(may_overlap(out, x) for x in inputs):
        raise ValueError("out must not share memory with an input, nor between its own elements")
    if out.is_neg():
        raise ValueError("out must not be a lazily negated view")
