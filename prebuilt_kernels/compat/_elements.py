"""Conversions and packings of single elements, with no block scaling. All are plain torch."""

from __future__ import annotations

import torch

from .._tensors import check_tensor
from ..mx._formats import FORMATS, NAN_SCALE, Format
from ..mx._quantize import FLOATS

FP4X2, E8M0 = torch.float4_e2m1fn_x2, torch.float8_e8m0fnu
_HALF_BINADE = 0x400000  # the top fraction bit of an f32


def in_groups(name: str, x: torch.Tensor, dtypes: tuple[torch.dtype, ...], size: int) -> torch.Tensor:
    """``x``, checked, with its last axis cut into groups of ``size``.

    It is made contiguous, and so is what is computed from it: the GEMM takes a pointer to that, and no strides.
    """
    check_tensor(name, x, dtypes)
    if not x.ndim or x.shape[-1] % size:
        raise ValueError(f"the last axis of {name} must be a multiple of {size}, got the shape {tuple(x.shape)}")
    return x.contiguous().unflatten(-1, (x.shape[-1] // size, size))


def encode(x: torch.Tensor, form: Format) -> torch.Tensor:
    """The fp4 or fp6 code of each f32, a byte each: rounded to nearest even, saturating. A NaN becomes a zero."""
    magnitude = x.abs().nan_to_num().clamp(max=form.largest)
    binade = (magnitude >= 2).int() + (magnitude >= 4).int()
    steps = (magnitude * 2**form.fraction_bits / (1 << binade)).round().int()
    return (steps + (binade << form.fraction_bits) | x.signbit().int() << form.bits - 1).to(torch.uint8)


def pack_uint4(uint8_data: torch.Tensor) -> torch.Tensor:
    """Two 4-bit codes to a byte along the last axis, the first in the low nibble.

    Args:
        uint8_data: the codes, with an even last axis.

    Returns:
        A uint8 tensor whose last axis is half as long.

    Raises:
        TypeError, ValueError: unless the codes are uint8 with an even last axis.

    Example:
        >>> hex(pack_uint4(torch.tensor([2, 7], dtype=torch.uint8)))
        '0x72'
    """
    low, high = in_groups("uint8_data", uint8_data, (torch.uint8,), 2).unbind(-1)
    return low & 15 | high << 4


def pack_fp6_e2m3(x_unpacked: torch.Tensor) -> torch.Tensor:
    """Four 6-bit codes to three bytes along the last axis, as a little-endian bit string with no padding.

    Args:
        x_unpacked: uint8, whose last axis is a multiple of 4.

    Returns:
        A uint8 tensor whose last axis is three quarters as long.

    Raises:
        TypeError, ValueError: for another type or length.

    Example:
        >>> pack_fp6_e2m3(torch.tensor([63, 0, 0, 63], dtype=torch.uint8)).tolist()
        [63, 0, 252]
    """
    a, b, c, d = (in_groups("x_unpacked", x_unpacked, (torch.uint8,), 4) & 63).unbind(-1)
    return torch.stack((a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2), -1).flatten(-2)


def f32_to_mxfp4(x: torch.Tensor) -> torch.Tensor:
    """Floats as packed ``float4_e2m1fn_x2``, rounded to nearest even and saturating.

    Args:
        x: bf16, f16 or f32, with an even last axis.

    Returns:
        A tensor whose last axis is half as long.

    Raises:
        TypeError, ValueError: for another type, or an odd last axis.

    Example:
        >>> hex(f32_to_mxfp4(torch.tensor([1.0, 100.0])).view(torch.uint8))
        '0x72'
    """
    return pack_uint4(encode(in_groups("x", x, FLOATS, 2).flatten(-2).float(), FORMATS["fp4"])).view(FP4X2)


def mxfp4_to_f32(x: torch.Tensor) -> torch.Tensor:
    """The values of packed fp4: two for each byte of the last axis.

    Args:
        x: uint8 or ``float4_e2m1fn_x2``.

    Returns:
        An f32 tensor whose last axis is twice as long.

    Raises:
        TypeError: for another type.

    Example:
        >>> mxfp4_to_f32(torch.tensor([0x72], dtype=torch.uint8))
        tensor([1., 6.])
    """
    check_tensor("x", x, (torch.uint8, FP4X2))
    pairs = in_groups("x", x.view(torch.uint8), (torch.uint8,), 1)
    return FORMATS["fp4"].values(torch.cat((pairs & 15, pairs >> 4), -1).flatten(-2))


def fp6_e2m3_to_f32(x_unpacked: torch.Tensor) -> torch.Tensor:
    """The values of fp6 codes that take a byte each.

    Args:
        x_unpacked: uint8.

    Returns:
        An f32 tensor of the same shape.

    Raises:
        TypeError: for another type.

    Example:
        >>> fp6_e2m3_to_f32(torch.tensor([1, 31, 63], dtype=torch.uint8))
        tensor([ 0.1250,  7.5000, -7.5000])
    """
    check_tensor("x_unpacked", x_unpacked, (torch.uint8,))
    return FORMATS["fp6"].values(x_unpacked)


def f32_to_e8m0(x: torch.Tensor) -> torch.Tensor:
    """The power of two nearest to each magnitude. 1.5 rounds up; Inf and NaN give NaN.

    Args:
        x: bf16, f16 or f32.

    Returns:
        A ``float8_e8m0fnu`` tensor of the same shape.

    Raises:
        TypeError: for another type.

    Example:
        >>> f32_to_e8m0(torch.tensor([1.4, 1.5, -8.0])).float()
        tensor([1., 2., 8.])
    """
    check_tensor("x", x, FLOATS)
    bits = x.float().view(torch.int32).long() & 0x7FFFFFFF
    exponent = (bits + _HALF_BINADE >> 23).masked_fill(bits == _HALF_BINADE, 0)  # the one tie that rounds down
    return exponent.clamp(max=NAN_SCALE).to(torch.uint8).view(E8M0)


def e8m0_to_f32(scale_e8m0_biased: torch.Tensor) -> torch.Tensor:
    """``2 ** (s - 127)`` for each byte ``s``, and NaN for 255.

    Args:
        scale_e8m0_biased: uint8 or ``float8_e8m0fnu``.

    Returns:
        An f32 tensor of the same shape.

    Raises:
        TypeError: for another type.

    Example:
        >>> e8m0_to_f32(torch.tensor([126, 130, 255], dtype=torch.uint8))
        tensor([0.5000, 8.0000,    nan])
    """
    check_tensor("scale_e8m0_biased", scale_e8m0_biased, (torch.uint8, E8M0))
    return scale_e8m0_biased.view(E8M0).float()
