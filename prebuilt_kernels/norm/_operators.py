"""RMSNorm as torch operators, and its derivative: for those, and without the dispatcher for eager calls."""

from __future__ import annotations

from typing import Any

import torch

from .._operators import is_traced
from ._checks import check_backward, check_forward, checked_eps
from ._launch import backward, forward


@torch.library.custom_op("prebuilt_kernels::rmsnorm", mutates_args=())
def _forward(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """``(y, x + residual, rstd)``. An operator cannot return ``None``, so with no residual the sum is empty."""
    check_forward(x, residual, weight)
    y, added, rstd = forward(x, residual, weight, checked_eps(eps), True)
    return y, x.new_empty(0) if added is None else added, rstd


@_forward.register_fake
def _(x: Any, residual: Any, weight: Any, eps: Any) -> tuple[torch.Tensor, ...]:
    added = x.new_empty(0 if residual is None else x.shape)
    return x.new_empty(x.shape), added, x.new_empty(x.shape[:-1], dtype=torch.float32)


@torch.library.custom_op("prebuilt_kernels::rmsnorm_bwd", mutates_args=())
def _backward(
    x: torch.Tensor, weight: torch.Tensor, dout: torch.Tensor, dadded: torch.Tensor | None, rstd: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    check_backward(x, weight, dout, dadded, rstd)
    return backward(x, weight, dout, dadded, rstd)


@_backward.register_fake
def _(x: Any, weight: Any, dout: Any, dadded: Any, rstd: Any) -> tuple[torch.Tensor, ...]:
    return x.new_empty(x.shape), weight.new_empty(weight.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    (x, residual, weight, _), (_, added, rstd) = inputs, output
    ctx.is_fused = residual is not None
    ctx.save_for_backward(added if ctx.is_fused else x, weight, rstd)
    ctx.set_materialize_grads(False)


@torch.autograd.function.once_differentiable
def _gradients(ctx: Any, *of_outputs: Any) -> Any:
    (x, weight, rstd), (dy, dadded, *_) = ctx.saved_tensors, of_outputs
    run, dadded = _backward if is_traced(x) else backward, dadded if ctx.is_fused else None
    dx, dweight = (dadded, None) if dy is None else run(x, weight, dy, dadded, rstd)
    return dx, dx if ctx.needs_input_grad[1] else None, dweight, None


def _save_for_operator(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, ...]) -> None:
    _save(ctx, inputs, output)
    ctx.mark_non_differentiable(*output[1 + ctx.is_fused :])


_forward.register_autograd(_gradients, setup_context=_save_for_operator)


class Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor, eps: float) -> Any:
        output = forward(x, residual, weight, eps, True)
        _save(ctx, (x, residual, weight, eps), output)
        return output[:2]

    backward: Any = staticmethod(_gradients)
