"""RMSNorm on torch tensors."""

from __future__ import annotations

from typing import Any

import torch

from .._operators import detached, is_traced
from .._tensors import check_tensor
from ._checks import FLOATS, check_backward, check_forward, checked_eps
from ._launch import backward, forward
from ._operators import Differentiable

EPS = 1e-5


def rmsnorm_fwd(
    x: torch.Tensor, weight: torch.Tensor, eps: float = EPS, store_rstd: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """:func:`rmsnorm` without autograd. Returns ``(y, rstd)``.

    ``rstd`` is None unless ``store_rstd``; then it is each row's ``rsqrt(mean(x**2) + eps)``, in f32.
    """
    if is_traced(x):
        y, _, rstd = torch.ops.prebuilt_kernels.rmsnorm(detached(x), None, detached(weight), eps)
        return y, rstd if store_rstd else None
    check_forward(x, None, weight)
    y, _, rstd = forward(x, None, weight, checked_eps(eps), store_rstd)
    return y, rstd


def rmsnorm_bwd(
    x: torch.Tensor, weight: torch.Tensor, dout: torch.Tensor, rstd: torch.Tensor, eps: float = EPS
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients ``(dx, dweight)``, from one pass over ``x`` and ``dout``.

    ``rstd`` is what :func:`rmsnorm_fwd` stored. It holds ``eps`` already, so that argument has no effect.
    """
    if is_traced(x):
        return torch.ops.prebuilt_kernels.rmsnorm_bwd(detached(x), detached(weight), detached(dout), None, rstd)
    check_backward(x, weight, dout, None, rstd)
    return backward(x, weight, dout, None, rstd)


def _apply(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float) -> Any:
    """``(y, x + residual, ...)``."""
    if is_traced(x):
        return torch.ops.prebuilt_kernels.rmsnorm(x, residual, weight, eps)
    check_forward(x, residual, weight)
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, residual, weight)):
        return Differentiable.apply(x, residual, weight, checked_eps(eps))
    return forward(x, residual, weight, checked_eps(eps), False)


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = EPS) -> torch.Tensor:
    """``x * rsqrt(mean(x**2) + eps) * weight`` along the last axis, computed in f32 and rounded once. Differentiable.

    Args:
        x: ``[..., N]``, in bf16, f16 or f32.
        weight: ``[N]``, in the type of ``x`` or in f32.
    """
    return _apply(x, None, weight, eps)[0]


def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = EPS, prenorm: bool = True
) -> tuple[torch.Tensor, torch.Tensor] | torch.Tensor:
    """:func:`rmsnorm` of ``x + residual``, which is first rounded to their type. Differentiable.

    Returns the result and that sum, or without ``prenorm`` only the result.
    """
    check_tensor("x", x, FLOATS)
    check_tensor("residual", residual, (x.dtype,))
    y, added = _apply(x, residual, weight, eps)[:2]
    return (y, added) if prenorm else y


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm``, with its arguments and its state, computed by :func:`rmsnorm`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise over the last axes of ``x``, which are ``normalized_shape``."""
        check_tensor("x", x, FLOATS)
        axes = len(self.normalized_shape)
        if x.shape[-axes:] != self.normalized_shape:
            raise ValueError(f"the shape of x must end in {self.normalized_shape}, got {tuple(x.shape)}")
        rows = x.flatten(-axes)
        weight = rows.new_ones(rows.shape[-1]) if self.weight is None else self.weight.flatten()
        y = rmsnorm(rows, weight, torch.finfo(torch.float32).eps if self.eps is None else self.eps)
        return y if axes == 1 else y.view(x.shape)
