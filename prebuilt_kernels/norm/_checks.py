"""The checks on the arguments of RMSNorm."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from .._tensors import check_device, check_like, check_tensor

MAX_WIDTH = 2**30  # columns are counted in 32 bits
FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def check_forward(x: Any, residual: Any, weight: Any) -> None:
    check_tensor("x", x, FLOATS)
    check_device("x", x.device)
    if not x.ndim or not 0 < x.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"x must have a last axis of 1 to {MAX_WIDTH} elements, got the shape {tuple(x.shape)}")
    dtypes = (x.dtype,) if x.dtype == torch.float32 else (x.dtype, torch.float32)
    check_like("weight", weight, dtypes, x.shape[-1:], "x", x.device)
    if residual is not None:
        check_like("residual", residual, (x.dtype,), x.shape, "x", x.device)


def check_backward(x: Any, weight: Any, dout: Any, dadded: Any, rstd: Any) -> None:
    check_forward(x, dadded, weight)
    check_like("dout", dout, (x.dtype,), x.shape, "x", x.device)
    check_like("rstd", rstd, (torch.float32,), x.shape[:-1], "x", x.device)


def checked_eps(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, float | numbers.Real):
        raise TypeError(f"eps must be a number, got {eps!r}")
    if not float(eps) >= 0:
        raise ValueError(f"eps must be zero or more, got {eps}")
    return float(eps)
