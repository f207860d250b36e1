"""Allocating the results of checked ``[..., N]`` tensors, and calling one host function."""

from __future__ import annotations

from typing import Any

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.runtime.device import device_properties

from .._tensors import VECTOR_BYTES
from ..tuning._choice import choose
from ._backward import launch_backward, launch_sum
from ._config import Config, backward_workers
from ._forward import launch_forward
from ._task import NormTask

Tensor = torch.Tensor


def _matrix(x: Any, config: Config) -> Any:
    """``x`` as ``[M, N]``: a view if its vectors are contiguous and aligned, and else a copy."""
    if x is None:
        return None
    x = x if x.ndim == 2 else x.reshape(-1, x.shape[-1])
    (step, unit), size = x.stride(), x.element_size()
    alignment = min(VECTOR_BYTES, config.lanes * size)
    usable = unit == 1 and not (x.data_ptr() | step * size) % alignment and not x.is_neg()
    return x if usable else x.new_empty(x.shape).copy_(x)


def _vector(x: Tensor, alignment: int) -> Tensor:
    usable = x.stride() == (1,) and not x.data_ptr() % alignment and not x.is_neg()
    return x if usable else x.new_empty(x.shape).copy_(x)


def _choose(x: Tensor, weight: Tensor, backward: bool, residual: Tensor | None) -> Config:
    width, bits = x.shape[-1], 8 * x.element_size()
    return choose(
        NormTask(x.numel() // width, width, backward, bits, residual is not None, weight.dtype != x.dtype), x.device
    )


def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, eps: float, store_rstd: bool, config: Config | None = None
) -> tuple[Tensor, Any, Any]:
    """``(y, x + residual, rstd)``, with None for what is not asked for."""
    y, added = x.new_empty(x.shape), None if residual is None else x.new_empty(x.shape)
    rstd = x.new_empty(x.shape[:-1], dtype=torch.float32) if store_rstd else None
    if x.numel():
        config = config or _choose(x, weight, False, residual)
        matrices = (_matrix(each, config) for each in (x, residual, y, added))
        _run_forward(*matrices, _vector(weight, VECTOR_BYTES), None if rstd is None else rstd.view(-1), eps, config)
    return y, added, rstd


def backward(
    x: Tensor, weight: Tensor, dy: Tensor, dadded: Tensor | None, rstd: Tensor, config: Config | None = None
) -> tuple[Tensor, Tensor]:
    """``(dx, dweight)``."""
    dx, dweight, width = x.new_empty(x.shape), weight.new_empty(weight.shape), x.shape[-1]
    if not x.numel():
        return dx, dweight.zero_()
    config, multiprocessors = config or _choose(x, weight, True, dadded), device_properties(x.device).multiprocessors
    partials = rstd.new_empty((backward_workers(config, x.numel() // width, multiprocessors), width))
    matrices = (_matrix(each, config) for each in (x, dy, dadded, dx))
    _run_backward(*matrices, _vector(weight, VECTOR_BYTES), _vector(rstd.reshape(-1), 4), partials, dweight, config)
    return dx, dweight


@flyc.jit
def _run_forward(
    x: Any, residual: Any, y: Any, added: Any, weight: Any, rstd: Any, eps: fx.Float32, config: fx.Constexpr[Config]
) -> None:
    launch_forward(config, x.shape[0].unpack(), x, residual, weight, y, added, rstd, eps)


@flyc.jit
def _run_backward(
    x: Any,
    dy: Any,
    dadded: Any,
    dx: Any,
    weight: Any,
    rstd: Any,
    partials: Any,
    dweight: Any,
    config: fx.Constexpr[Config],
) -> None:
    rows, workers = x.shape[0].unpack(), partials.shape[0].unpack()
    launch_backward(config, rows, workers, x, weight, dy, dadded, rstd, dx, partials)
    launch_sum(partials, dweight)
