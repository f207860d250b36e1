""":class:`MXTensor`."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from typing import ClassVar

import torch

from .._operator import describe
from .._tensors import VECTOR_BYTES, check_device, check_tensor
from ._formats import BLOCK, FORMATS, NAN_SCALE, SCALE_BIAS, format_named

_PACKED = {"fp4": (torch.float4_e2m1fn_x2,), "fp6": (), "fp8": (torch.float8_e4m3fn,)}


def _as_bytes(x: torch.Tensor) -> torch.Tensor:
    return x if x.dtype == torch.uint8 else x.view(torch.uint8)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class MXTensor:
    """Values of shape ``[..., K]``, quantised in blocks of 32 along K.

    Attributes:
        data: uint8. For ``"fp4"`` (E2M1) it is ``[..., K/2]``, with even k in the low nibble. For ``"fp8"`` (E4M3) it
            is ``[..., K]``. For ``"fp6"`` (E2M3) it is ``[..., K]``: each block is a little-endian string of 24 bytes,
            then 8 zeros. The constructor also takes ``float4_e2m1fn_x2``, ``float8_e4m3fn``, and blocks of the shape
            ``[..., K/32, bytes]``.
        scales: uint8 or ``float8_e8m0fnu``, ``[..., K/32]``. Byte ``s`` means ``2 ** (s - 127)``, and 255 NaN.
        dtype: ``"fp4"``, ``"fp6"`` or ``"fp8"``.

    Raises:
        TypeError, ValueError: if the types, the shapes or the devices do not go together.

    Example:
        >>> data, scales = torch.full((16,), 0x72, dtype=torch.uint8), torch.tensor([128], dtype=torch.uint8)
        >>> MXTensor(data, scales, "fp4").dequantize()[:2]
        tensor([ 2., 12.])
    """

    data: torch.Tensor
    scales: torch.Tensor
    dtype: str
    # If the values came from floats that need a gradient: a zero that depends on those, and whose backward raises.
    _origin: ClassVar[torch.Tensor | None] = None

    def __post_init__(self) -> None:
        block_bytes = format_named("dtype", self.dtype).block_bytes
        check_tensor("data", self.data, (torch.uint8, *_PACKED[self.dtype]))
        check_tensor("scales", self.scales, (torch.uint8, torch.float8_e8m0fnu))
        check_device("scales", self.scales.device, "data", self.data.device)
        data, scales = _as_bytes(self.data), _as_bytes(self.scales)
        if scales.ndim and data.ndim > scales.ndim and data.shape == (*scales.shape, block_bytes):
            data = data.flatten(-2)
        if not scales.ndim or data.shape != (*scales.shape[:-1], scales.shape[-1] * block_bytes):
            raise ValueError(
                f"data must have {block_bytes} bytes of {self.dtype} for each of the scales, along the last axis; "
                f"got data of shape {tuple(self.data.shape)} and scales of shape {tuple(scales.shape)}"
            )
        object.__setattr__(self, "data", data)
        object.__setattr__(self, "scales", scales)

    @property
    def shape(self) -> torch.Size:
        """The shape of the values."""
        return torch.Size((*self.scales.shape[:-1], self.scales.shape[-1] * BLOCK))

    @property
    def device(self) -> torch.device:
        """Where the tensors are."""
        return self.data.device

    def to(self, device: torch.device | str | int) -> MXTensor:
        """The same values on another device.

        Args:
            device: as for ``torch.Tensor.to``.

        Returns:
            A new :class:`MXTensor`, which shares its tensors with this one if they are there already.
        """
        device = torch.device(device)
        moved = MXTensor(self.data.to(device), self.scales.to(device), self.dtype)
        if self._origin is not None:
            object.__setattr__(moved, "_origin", self._origin.to(device))
        return moved

    def dequantize(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The values as a float tensor, rounded once. This is plain torch, and the reference for the kernels.

        Args:
            dtype: any float type of torch's.

        Returns:
            A tensor of :attr:`shape` and of ``dtype``, on the same device.

        Raises:
            TypeError: for any other type.
        """
        if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
            raise TypeError(f"dtype must be a float type of torch's, got {dtype!r}")
        wide = torch.float64 if dtype == torch.float64 else torch.float32
        powers = (self.scales.long() + (1023 - SCALE_BIAS) << 52).view(torch.float64)
        powers = powers.masked_fill(self.scales == NAN_SCALE, torch.nan).to(wide)
        values = (FORMATS[self.dtype].values(self._codes()).to(wide) * powers[..., None]).flatten(-2)
        return (values if self._origin is None else values - self._origin).to(dtype)

    @property
    def _tensors(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.data, self.scales

    @property
    def _description(self) -> Hashable:
        """Less than ``describe`` of both, since they are bytes on one device."""
        s = self.scales
        return self.dtype, describe(self.data), type(s), s.shape, s.stride(), s.is_neg(), s.data_ptr() % VECTOR_BYTES

    def _codes(self) -> torch.Tensor:
        """A byte for each value, as ``[..., K/32, 32]``."""
        blocks = self.data.unflatten(-1, (self.scales.shape[-1], FORMATS[self.dtype].block_bytes))
        if self.dtype == "fp4":
            return torch.stack((blocks & 15, blocks >> 4), -1).flatten(-2)
        if self.dtype == "fp6":
            a, b, c = (blocks[..., i:24:3] for i in range(3))
            return torch.stack((a, a >> 6 | b << 2, b >> 4 | c << 4, c >> 2), -1).flatten(-2) & 63
        return blocks

    def __getstate__(self) -> dict[str, object]:
        return {"data": self.data, "scales": self.scales, "dtype": self.dtype}

    def __repr__(self) -> str:
        return f"MXTensor(shape={tuple(self.shape)}, dtype={self.dtype!r}, device='{self.device}')"
