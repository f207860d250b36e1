"""RMSNorm on torch tensors: the checks, and autograd."""

from __future__ import annotations

import numbers
from typing import Any

import torch

from .._tensors import check_device, check_tensor
from ._launch import backward, forward

EPS = 1e-5
MAX_WIDTH = 2**30  # columns are counted in 32 bits
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


def _check_beside(name: str, tensor: Any, x: torch.Tensor, dtypes: tuple[torch.dtype, ...], shape: torch.Size) -> None:
    check_tensor(name, tensor, dtypes)
    check_device(name, tensor.device, "x", x.device)
    if tensor.shape != shape:
        raise ValueError(
            f"{name} must have the shape {tuple(shape)} to go with x of {tuple(x.shape)}, got {tuple(tensor.shape)}"
        )


def _check(x: Any, weight: Any) -> None:
    check_tensor("x", x, _FLOATS)
    check_device("x", x.device)
    if not x.ndim or not 0 < x.shape[-1] <= MAX_WIDTH:
        raise ValueError(f"x must have a last axis of 1 to {MAX_WIDTH} elements, got the shape {tuple(x.shape)}")
    _check_beside(
        "weight", weight, x, (x.dtype,) if x.dtype == torch.float32 else (x.dtype, torch.float32), x.shape[-1:]
    )


def checked_eps(eps: Any) -> float:
    if isinstance(eps, bool) or not isinstance(eps, float | numbers.Real):
        raise TypeError(f"eps must be a number, got {eps!r}")
    if not float(eps) >= 0:
        raise ValueError(f"eps must be zero or more, got {eps}")
    return float(eps)


def rmsnorm_fwd(
    x: torch.Tensor, weight: torch.Tensor, eps: float = EPS, store_rstd: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """:func:`rmsnorm` without autograd. Returns ``(y, rstd)``.

    ``rstd`` is None unless ``store_rstd``; then it is each row's ``rsqrt(mean(x**2) + eps)``, in f32.
    """
    _check(x, weight)
    y, _, rstd = forward(x, None, weight, checked_eps(eps), store_rstd)
    return y, rstd


def rmsnorm_bwd(
    x: torch.Tensor, weight: torch.Tensor, dout: torch.Tensor, rstd: torch.Tensor, eps: float = EPS
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gradients ``(dx, dweight)``, from one pass over ``x`` and ``dout``.

    ``rstd`` is what :func:`rmsnorm_fwd` stored. It holds ``eps`` already, so that argument has no effect.
    """
    _check(x, weight)
    _check_beside("dout", dout, x, (x.dtype,), x.shape)
    _check_beside("rstd", rstd, x, (torch.float32,), x.shape[:-1])
    return backward(x, weight, dout, None, rstd)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float) -> Any:
        y, added, rstd = forward(x, residual, weight, eps, True)
        ctx.save_for_backward(x if added is None else added, weight, rstd)
        ctx.set_materialize_grads(False)
        return y, added

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, dy: torch.Tensor | None, dadded: torch.Tensor | None) -> Any:
        x, weight, rstd = ctx.saved_tensors
        dx, dweight = (dadded, None) if dy is None else backward(x, weight, dy, dadded, rstd)
        return dx, dx if ctx.needs_input_grad[1] else None, dweight, None


def _apply(x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float) -> Any:
    if torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in (x, residual, weight)):
        return _Differentiable.apply(x, residual, weight, checked_eps(eps))
    return forward(x, residual, weight, checked_eps(eps), False)[:2]


def rmsnorm(x: torch.Tensor, weight: torch.Tensor, eps: float = EPS) -> torch.Tensor:
    """``x * rsqrt(mean(x**2) + eps) * weight`` along the last axis, computed in f32 and rounded once. Differentiable.

    Args:
        x: ``[..., N]``, in bf16, f16 or f32.
        weight: ``[N]``, in the type of ``x`` or in f32.
    """
    _check(x, weight)
    return _apply(x, None, weight, eps)[0]


def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float = EPS, prenorm: bool = True
) -> tuple[torch.Tensor, torch.Tensor] | torch.Tensor:
    """:func:`rmsnorm` of ``x + residual``, which is first rounded to their type. Differentiable.

    Returns the result and that sum, or without ``prenorm`` only the result.
    """
    _check(x, weight)
    _check_beside("residual", residual, x, (x.dtype,), x.shape)
    y, added = _apply(x, residual, weight, eps)
    return (y, added) if prenorm else y


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm``, with its arguments and its state, computed by :func:`rmsnorm`."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """Normalise over the last axes of ``x``, which are ``normalized_shape``."""
        check_tensor("x", x, _FLOATS)
        axes = len(self.normalized_shape)
        if x.shape[-axes:] != self.normalized_shape:
            raise ValueError(f"the shape of x must end in {self.normalized_shape}, got {tuple(x.shape)}")
        rows = x.flatten(-axes)
        weight = rows.new_ones(rows.shape[-1]) if self.weight is None else self.weight.flatten()
        y = rmsnorm(rows, weight, torch.finfo(torch.float32).eps if self.eps is None else self.eps)
        return y if axes == 1 else y.view(x.shape)
