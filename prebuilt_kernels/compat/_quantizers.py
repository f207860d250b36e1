"""FlyDSL's quantisers. They are plain torch, since they also return what lies between the floats and the codes."""

from __future__ import annotations

import torch

from ..mx._formats import BLOCK, FORMATS
from ..mx._quantize import FLOATS
from ._elements import FP4X2, e8m0_to_f32, encode, f32_to_e8m0, f32_to_mxfp4, in_groups, pack_fp6_e2m3
from ._shuffles import e8m0_shuffle

_FP8_FLOOR = 1e-30  # under the largest magnitude, and again under the divisor


def _scaled(x: torch.Tensor, divisor: float, floor: float = 0.0) -> tuple[torch.Tensor, torch.Tensor]:
    """The blocks ``[..., K/32, 32]`` over their scales, and those scales ``[..., K/32]``."""
    blocks = in_groups("x", x, FLOATS, BLOCK).detach().float()
    scales = f32_to_e8m0(blocks.abs().amax(-1).clamp(min=floor) / divisor)
    return blocks / e8m0_to_f32(scales).clamp(min=floor)[..., None], scales


def per_1x32_f4_quant(
    x: torch.Tensor, scale: object = None, quant_dtype: torch.dtype = FP4X2, shuffle: bool = False
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantise to MXFP4, with the scales of ``quantize_mx(x, "fp4", rounding="nearest")``.

    Args:
        x: ``[..., K]`` floats, where K is a multiple of 32.
        scale: is ignored, as in FlyDSL.
        quant_dtype: ``torch.float4_e2m1fn_x2`` or ``torch.uint8``. The codes have the first type in either case.
        shuffle: whether to apply :func:`e8m0_shuffle` to the scales.

    Returns:
        Codes ``[..., K/2]``, scales ``[rows, K/32]``, and the scaled, unrounded f32 blocks.

    Raises:
        TypeError, ValueError: for another type, K or ``quant_dtype``.

    Example:
        >>> codes, scales, _ = per_1x32_f4_quant(torch.full((1, 32), 12.0))
        >>> mxfp4_to_f32(codes)[0, 0], e8m0_to_f32(scales)
        (tensor(3.), tensor([[4.]]))
    """
    if quant_dtype not in (FP4X2, torch.uint8):
        raise ValueError(f"quant_dtype must be torch.float4_e2m1fn_x2, got {quant_dtype!r}")
    blocks, scales = _scaled(x, 4.0)
    scales = scales.reshape(x.shape[:-1].numel(), scales.shape[-1])
    return f32_to_mxfp4(blocks.flatten(-2)), e8m0_shuffle(scales) if shuffle else scales, blocks.flatten(0, -2)


def per_1x32_f6_quant(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Quantise to MXFP6 (E2M3), with the scales of ``quantize_mx(x, "fp6", rounding="nearest")``.

    Args:
        x: ``[M, K]`` floats, where K is a multiple of 32.

    Returns:
        Packed and padded codes ``[M, K]``, scales ``[M, K/32]``, and codes of a byte each. All are uint8.

    Raises:
        TypeError, ValueError: for another type or K.

    Example:
        >>> _, scales, codes = per_1x32_f6_quant(torch.full((1, 32), 12.0))
        >>> fp6_e2m3_to_f32(codes)[0, 0], e8m0_to_f32(scales)
        (tensor(3.), tensor([[4.]]))
    """
    blocks, scales = _scaled(x, 4.0)
    codes = encode(blocks, FORMATS["fp6"])
    padded = torch.nn.functional.pad(pack_fp6_e2m3(codes), (0, 8))
    return padded.flatten(-2), scales.view(torch.uint8), codes.flatten(-2)


def per_1x32_f8_quant(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Quantise to MXFP8 (E4M3), with the scales of ``quantize_mx(x, "fp8", rounding="nearest")``.

    Args:
        x: ``[..., K]`` floats, where K is a multiple of 32.

    Returns:
        ``float8_e4m3fn`` codes, and uint8 scales ``[..., K/32]``.

    Raises:
        TypeError, ValueError: for another type or K.

    Example:
        >>> codes, scales = per_1x32_f8_quant(torch.full((1, 32), 12.0))
        >>> codes[0, 0].item(), e8m0_to_f32(scales)
        (384.0, tensor([[0.0312]]))
    """
    largest = FORMATS["fp8"].largest
    blocks, scales = _scaled(x, largest, _FP8_FLOOR)
    return blocks.flatten(-2).clamp(-largest, largest).to(torch.float8_e4m3fn), scales.view(torch.uint8)
