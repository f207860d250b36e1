""":class:`MXLinear`."""

from __future__ import annotations

from typing import Self

import torch
from torch.types import Device

from ._module import MXModule, frozen, pad_last, padded, state_property, weight_property
from ._tensors import FLOATS, autocast_dtype, check_like, check_tensor
from .gemm import launch_gemm
from .gemm._activation import Activation
from .gemm._checks import may_stay_float
from .mx import MXTensor, quantize_mx


class MXLinear(MXModule):
    """An ``nn.Linear`` with a constant MX weight. Gradients reach its input, and its bias once that requires one.

    A new layer is all zeros, and is there to load a state into. That state is the same on every device, and is in
    gpt-oss's layout: uint8 ``blocks`` of ``[N, K/32, bytes]``, uint8 ``scales`` of ``[N, K/32]``, and any ``bias``.

    Args:
        in_features: K, the size of an input. If it is no multiple of 32, the weight is padded to one, in the state too.
        out_features: N, the size of an output.
        bias, device: as for ``nn.Linear``.
        weight_dtype: ``"fp4"``, ``"fp6"`` or ``"fp8"``.
        a_dtype: the format to quantise each input to, as in :func:`launch_gemm`.
        dtype: of the bias.

    Raises:
        ValueError: if ``weight_dtype`` or ``a_dtype`` is not a format.

    Example:
        >>> layer = MXLinear.from_linear(torch.nn.Linear(128, 64), "fp4")
        >>> {name: tuple(tensor.shape) for name, tensor in layer.state_dict().items()}
        {'blocks': (64, 4, 16), 'scales': (64, 4), 'bias': (64,)}
    """

    weight = weight_property("weight")
    blocks = state_property("weight", "blocks")
    scales = state_property("weight", "scales")

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_dtype: str = "fp4",
        a_dtype: str | None = None,
    ) -> None:
        super().__init__(weight_dtype, a_dtype)
        self.in_features, self.out_features = in_features, out_features
        self._set("weight", *self._zeros("weight", device))
        self.bias = frozen(torch.zeros(out_features, device=device, dtype=dtype) if bias else None)

    @classmethod
    def from_linear(
        cls, linear: torch.nn.Linear, weight_dtype: str = "fp4", *, a_dtype: str | None = None, rounding: str = "floor"
    ) -> Self:
        """A copy of ``linear`` on its device, with the weight quantised by :func:`quantize_mx`.

        Args:
            linear: the layer to copy.
            weight_dtype, a_dtype: as for the constructor.
            rounding: as in :func:`quantize_mx`.

        Returns:
            A new layer. ``linear`` is unchanged.

        Raises:
            TypeError: if ``linear`` is not a ``torch.nn.Linear``.
            ValueError: if a format or ``rounding`` is unknown.
        """
        if not isinstance(linear, torch.nn.Linear):
            raise TypeError(f"linear must be a torch.nn.Linear, got {type(linear).__name__}")
        sizes, bias = (linear.in_features, linear.out_features), linear.bias
        layer = cls(*sizes, bias is not None, "meta", linear.weight.dtype, weight_dtype=weight_dtype, a_dtype=a_dtype)
        if not linear.weight.is_meta:
            weight = pad_last(linear.weight.detach(), padded(linear.in_features))
            layer._fill(quantize_mx(weight, weight_dtype, rounding=rounding), bias)
        return layer

    @classmethod
    def from_mx(cls, weight: MXTensor, bias: torch.Tensor | None = None, *, a_dtype: str | None = None) -> Self:
        """A layer with a copy of an ``[N, K]`` weight that is quantised already, on the weight's device.

        Args:
            weight: the weight.
            bias: ``[N]``.
            a_dtype: as for the constructor.

        Returns:
            A new layer, which has a bias only if one is given.

        Raises:
            TypeError: if ``weight`` is not an :class:`MXTensor`.
            ValueError: if it is not a matrix.
        """
        if not isinstance(weight, MXTensor):
            raise TypeError(f"weight must be an MXTensor, got {type(weight).__name__}")
        if len(weight.shape) != 2:
            raise ValueError(f"weight must be [N, K], got the shape {tuple(weight.shape)}")
        layer = cls(weight.shape[1], weight.shape[0], False, "meta", weight_dtype=weight.dtype, a_dtype=a_dtype)
        layer._fill(weight, bias)
        return layer

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """``x @ weight.T + bias``, by :func:`launch_gemm`.

        Args:
            x: ``[..., K]``. Without ``a_dtype``, f32 is first rounded to bf16.

        Returns:
            ``[..., N]``, in the type of ``x`` or autocast's.

        Raises:
            TypeError, ValueError: if ``x`` has another type, shape or device.
            RuntimeError: if the layer is on the ``meta`` device, or a tensor of its state was written in place.
        """
        return linear(self, x, self.in_features, self.bias)

    def extra_repr(self) -> str:
        """The constructor's arguments, for printing."""
        sizes = f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}"
        return f"{sizes}, weight_dtype={self.weight_dtype!r}, a_dtype={self.a_dtype!r}"

    def _fill(self, weight: MXTensor, bias: torch.Tensor | None) -> None:
        if bias is not None:
            check_like("bias", bias, FLOATS, (self.out_features,), "weight", weight.device)
            self.bias = frozen(bias)
        self._set("weight", weight.data, weight.scales)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        return {"weight": (self.out_features, self.in_features)}


def linear(
    module: MXModule, x: torch.Tensor, k: int, bias: torch.Tensor | None = None, activation: Activation | None = None
) -> torch.Tensor:
    """The product of ``x`` with the module's ``weight``, which has ``k`` columns before its padding."""
    check_tensor("x", x, FLOATS)
    weight = module._operand("weight", x)
    if not x.ndim or x.shape[-1] != k:
        raise ValueError(f"the last axis of x must have {k} elements, got {tuple(x.shape)}")
    if (dtype := autocast_dtype(x)) is not None:
        x = x.to(dtype)
    a = x.bfloat16() if x.dtype == torch.float32 and may_stay_float(module.a_dtype) else x
    rows = pad_last(a if x.ndim > 1 else a[None], weight.shape[1])
    y = launch_gemm(rows, weight, a_dtype=module.a_dtype, out_dtype=x.dtype, bias=bias, activation=activation)
    return y if x.ndim > 1 else y[0]
