"""``quantize_mx``, and its operator."""

from __future__ import annotations

import torch

from .._operators import detached, is_traced
from .._tensors import check_device, check_tensor
from ._formats import BLOCK, format_named
from ._quantize import FLOATS, allocate, quantize
from ._tensor import MXTensor

_ROUNDINGS = ("floor", "ceil", "nearest")


def quantize_mx(x: torch.Tensor, dtype: str, *, rounding: str = "floor") -> MXTensor:
    """Quantise ``[..., K]`` floats to ``"fp4"``, ``"fp6"`` or ``"fp8"``, in blocks of 32 along K.

    Elements round to nearest even and saturate. A block that holds NaN or Inf gets the NaN scale.

    Args:
        rounding: picks each block's scale from its largest magnitude. ``"floor"`` is the OCP rule,
            ``floor(log2(amax)) - emax``; ``"ceil"`` is the smallest scale that clips nothing; ``"nearest"`` is
            FlyDSL's.
    """
    if is_traced(x):
        data, scales = torch.ops.prebuilt_kernels.quantize_mx(detached(x), dtype, rounding)
    else:
        _check(x, dtype, rounding)
        data, scales = quantize(x, dtype, rounding)
    return MXTensor(data, scales, dtype)


def _check(x: torch.Tensor, dtype: str, rounding: str) -> None:
    format_named("dtype", dtype)
    check_tensor("x", x, FLOATS)
    check_device("x", x.device)
    if rounding not in _ROUNDINGS:
        raise ValueError(f"rounding must be 'floor', 'ceil' or 'nearest', got {rounding!r}")
    if not x.ndim or x.shape[-1] % BLOCK:
        raise ValueError(f"the last axis of x must be a multiple of {BLOCK}, got the shape {tuple(x.shape)}")


@torch.library.custom_op("prebuilt_kernels::quantize_mx", mutates_args=())
def _operator(x: torch.Tensor, dtype: str, rounding: str) -> tuple[torch.Tensor, torch.Tensor]:
    _check(x, dtype, rounding)
    return quantize(x, dtype, rounding)


@_operator.register_fake
def _(x: torch.Tensor, dtype: str, rounding: str) -> tuple[torch.Tensor, torch.Tensor]:
    _check(x, dtype, rounding)
    return allocate(x, dtype)
