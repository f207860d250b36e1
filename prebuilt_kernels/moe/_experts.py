""":class:`MXExperts`."""

from __future__ import annotations

from typing import Self

import torch
import torch.nn.functional as F
from torch.types import Device

from .._module import MXModule, frozen, pad_last, padded, state_property, weight_property
from .._tensors import FLOATS, autocast_dtype, check_device, check_like, check_tensor
from ..gemm import GeGLU, PreshuffledWeight, SwiGLU, launch_gemm
from ..gemm._activation import Activation, check_activation
from ..gemm._checks import may_stay_float
from ..gemm._schema import Weight, stored
from ..mx import MXTensor
from ._api import FusedMoe, fused_moe

_SWIGLU = SwiGLU()


class MXExperts(MXModule):
    """The experts of one layer, with constant MX weights, run by :func:`fused_moe`.

    A new layer is all zeros, and is there to load a state into. That state has gpt-oss's keys: ``gate_up_proj_blocks``
    of ``[E, 2I, H/32, bytes]``, ``gate_up_proj_scales``, ``gate_up_proj_bias``, and the same for ``down_proj``.

    Where a gradient is needed, each expert is two calls of :func:`launch_gemm`, and the host waits for the routing.
    Gradients reach the input, the routing weights, and the biases once those require one.

    Args:
        num_experts, hidden_size, intermediate_size: E, H and I. The last two are padded to multiples of 32.
        bias: whether the two products have biases.
        device: where the weights are.
        dtype: of the biases.
        weight_dtype: ``"fp4"``, ``"fp6"`` or ``"fp8"``.
        activation, a_dtype: as in :func:`fused_moe`.

    Raises:
        TypeError, ValueError: naming the argument.

    Example:
        >>> gate_up, down = (quantize_mx(torch.randn(8, rows, 64), "fp4") for rows in (128, 64))
        >>> weights, ids = topk_softmax(torch.randn(5, 8), 2)
        >>> MXExperts.from_mx(gate_up, down)(torch.randn(5, 64).bfloat16(), ids, weights).shape
        torch.Size([5, 64])
    """

    gate_up_proj = weight_property("gate_up_proj")
    gate_up_proj_blocks = state_property("gate_up_proj", "blocks")
    gate_up_proj_scales = state_property("gate_up_proj", "scales")
    down_proj = weight_property("down_proj")
    down_proj_blocks = state_property("down_proj", "blocks")
    down_proj_scales = state_property("down_proj", "scales")
    gate_up_proj_bias: torch.nn.Parameter | None
    down_proj_bias: torch.nn.Parameter | None

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        intermediate_size: int,
        bias: bool = True,
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        weight_dtype: str = "fp4",
        activation: Activation = _SWIGLU,
        a_dtype: str | None = None,
    ) -> None:
        super().__init__(weight_dtype, a_dtype)
        check_activation(activation, 0, "")
        self.num_experts, self.hidden_size, self.intermediate_size = num_experts, hidden_size, intermediate_size
        self.activation = activation
        for name, shape in self._shapes().items():
            self._set(name, *self._zeros(name, device))
            setattr(self, f"{name}_bias", frozen(torch.zeros(shape[:2], device=device, dtype=dtype) if bias else None))

    @classmethod
    def from_mx(
        cls,
        gate_up: MXTensor,
        down: MXTensor,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        activation: Activation = _SWIGLU,
        a_dtype: str | None = None,
    ) -> Self:
        """A layer with copies of weights that are quantised already, on their device.

        Args:
            gate_up, down: ``[E, 2I, H]`` and ``[E, H, I]``, of one format.
            gate_up_bias, down_bias, activation, a_dtype: as for :func:`fused_moe`.

        Returns:
            A new layer, whose sizes and format are those of the weights.

        Raises:
            TypeError: if a weight is not an :class:`MXTensor`.
            ValueError: if their shapes, formats or devices do not match.
        """
        for name, weight in (("gate_up", gate_up), ("down", down)):
            if not isinstance(weight, MXTensor):
                raise TypeError(f"{name} must be an MXTensor, got {type(weight).__name__}")
        check_device("down", down.device, "gate_up", gate_up.device)
        if len(down.shape) != 3 or gate_up.shape != (down.shape[0], 2 * down.shape[2], down.shape[1]):
            shapes = f"{tuple(gate_up.shape)} and {tuple(down.shape)}"
            raise ValueError(f"gate_up must be [E, 2I, H] and down [E, H, I], got {shapes}")
        if gate_up.dtype != down.dtype:
            raise ValueError(f"gate_up and down must be of one format, got {gate_up.dtype} and {down.dtype}")
        (experts, hidden, inner), form = down.shape, down.dtype
        layer = cls(experts, hidden, inner, False, "meta", weight_dtype=form, activation=activation, a_dtype=a_dtype)
        for name, weight, bias in (("gate_up", gate_up, gate_up_bias), ("down", down, down_bias)):
            if bias is not None:
                check_like(f"{name}_bias", bias, FLOATS, weight.shape[:2], name, weight.device)
            layer._set(f"{name}_proj", weight.data, weight.scales)
            setattr(layer, f"{name}_proj_bias", frozen(bias))
        return layer

    def forward(self, x: torch.Tensor, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> torch.Tensor:
        """Send each token through its experts, and add up their weighted results.

        Args:
            x: ``[T, H]``. Without ``a_dtype``, f32 is first rounded to bf16.
            topk_ids, topk_weights: as for :func:`fused_moe`.

        Returns:
            ``[T, H]``, in the type of ``x`` or autocast's.

        Raises:
            TypeError, ValueError: if a tensor has another type, shape or device.
            RuntimeError: if the layer is on the ``meta`` device.
        """
        check_tensor("x", x, FLOATS)
        if x.ndim != 2 or x.shape[1] != self.hidden_size:
            raise ValueError(f"x must be [T, {self.hidden_size}], got the shape {tuple(x.shape)}")
        x = x.to(autocast_dtype(x) or x.dtype)
        gate_up, down = self._operand("gate_up_proj", x), self._operand("down_proj", x)
        a = pad_last(x.bfloat16() if x.dtype == torch.float32 and may_stay_float(self.a_dtype) else x, down.shape[1])
        gate_up_bias, down_bias = _padded_bias(self.gate_up_proj_bias, gate_up), _padded_bias(self.down_proj_bias, down)
        operands = a, gate_up, down, topk_ids, topk_weights
        if torch.is_grad_enabled() and any(map(_requires_grad, (x, topk_weights, gate_up_bias, down_bias))):
            y = _expert_by_expert(FusedMoe(*operands, gate_up_bias, down_bias, self.a_dtype, self.activation))
        else:
            y = fused_moe(
                *operands,
                gate_up_bias=gate_up_bias,
                down_bias=down_bias,
                activation=self.activation,
                a_dtype=self.a_dtype,
            )
        return (y if y.shape == x.shape else y[:, : self.hidden_size].contiguous()).to(x.dtype)

    def extra_repr(self) -> str:
        """The constructor's arguments, for printing."""
        names = "num_experts", "hidden_size", "intermediate_size", "weight_dtype", "activation", "a_dtype"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _shapes(self) -> dict[str, tuple[int, ...]]:
        experts, hidden, inner = self.num_experts, self.hidden_size, self.intermediate_size
        return {"gate_up_proj": (experts, 2 * inner, hidden), "down_proj": (experts, hidden, inner)}

    def _padded_rows(self, name: str) -> int:
        """One product's columns are the other's K. A gate of zero gives zero, whatever the activation."""
        return 2 * padded(self.intermediate_size) if name == "gate_up_proj" else padded(self.hidden_size)


def _padded_bias(bias: torch.Tensor | None, weight: PreshuffledWeight) -> torch.Tensor | None:
    return None if bias is None else pad_last(bias, weight.shape[1])


def _requires_grad(x: torch.Tensor | None) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


@torch.compiler.disable(reason="MXExperts reads the routing on the host where a gradient is needed: use no_grad")
def _expert_by_expert(call: FusedMoe) -> torch.Tensor:
    """What ``fused_moe`` computes, from operations that have gradients."""
    call.check()
    x = call.x

    def product(a: torch.Tensor, b: Weight, bias: torch.Tensor | None, expert: int) -> torch.Tensor:
        one = PreshuffledWeight(b.shape[1:], b.dtype, stored(b).part(slice(expert, expert + 1)))
        bias = None if bias is None else bias[expert]
        return launch_gemm(a, one, a_dtype=call.a_dtype, out_dtype=torch.float32, bias=bias)

    # Empty sums keep the result in the graph when no token has an expert here.
    total = torch.zeros_like(x, dtype=torch.float32) + x[:, :0].sum() + call.topk_weights[:, :0].sum()
    for expert in call.topk_ids.unique().tolist():
        if 0 <= expert < call.down.shape[0]:
            tokens, slots = torch.where(call.topk_ids == expert)
            h = _activate(call.activation, product(x[tokens], call.gate_up, call.gate_up_bias, expert))
            y = product(h.to(x.dtype), call.down, call.down_bias, expert)
            total.index_add_(0, tokens, y * call.topk_weights[tokens, slots, None])
    return total


def _activate(activation: Activation, gate_up: torch.Tensor) -> torch.Tensor:
    gate, up = gate_up[:, ::2], gate_up[:, 1::2]
    if isinstance(activation, GeGLU):
        return F.gelu(gate, approximate=activation.approximate) * up
    if activation.limit is not None:
        gate, up = gate.clamp(max=activation.limit), up.clamp(-activation.limit, activation.limit)
    return gate * torch.sigmoid(activation.alpha * gate) * (up + activation.up_offset)
