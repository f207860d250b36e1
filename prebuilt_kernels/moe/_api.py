"""``fused_moe``, and its operation."""

from __future__ import annotations

import dataclasses
from typing import Self

import torch

from .._operator import Operation, Operator, Output, Rows, Work
from .._tensors import FLOATS, INDICES, check_device, check_like
from ..gemm import SwiGLU
from ..gemm._activation import (
    ACTIVATION_SCHEMA,
    Activation,
    activation_from_schema,
    activation_to_schema,
    check_activation,
)
from ..gemm._api import with_origins
from ..gemm._checks import check_floats, check_writable, may_stay_float
from ..gemm._product import GatedGemm
from ..gemm._schema import Weight, weight_from_schema, weight_schema, weight_to_schema
from ..gemm._weights import check_weight
from ._permute import permute, unpermute

ROWS_BYTES = 512 << 20  # of workspace, for the experts' inputs and results. The products have their own


def fused_moe(
    x: torch.Tensor,
    gate_up: Weight,
    down: Weight,
    topk_ids: torch.Tensor,
    topk_weights: torch.Tensor,
    *,
    gate_up_bias: torch.Tensor | None = None,
    down_bias: torch.Tensor | None = None,
    activation: Activation = SwiGLU(),  # noqa: B008 (it is immutable)
    a_dtype: str | None = None,
    out: torch.Tensor | None = None,
) -> torch.Tensor:
    """A layer of experts: each token's sum of ``weight * (activation(x @ gate_up.T + bias) @ down.T + bias)``.

    Nothing waits for the device, so one CUDA graph serves any routing. The activation's result and each expert's are
    rounded to the type of ``x``, and the sum is in f32. There is no gradient.

    Args:
        x: ``[T, H]`` of bf16 or f16, or with ``a_dtype`` also f32.
        gate_up: ``[E, 2I, H]``, an :class:`MXTensor` or better a preshuffled one, with gates and up values interleaved.
        down: ``[E, H, I]``, likewise.
        topk_ids: ``[T, k]`` of int32 or int64. An id outside ``[0, E)`` is skipped, and one may repeat.
        topk_weights: ``[T, k]`` of bf16, f16 or f32.
        gate_up_bias, down_bias: ``[E, 2I]`` and ``[E, H]``.
        activation: a :class:`SwiGLU` or a :class:`GeGLU`.
        a_dtype: the format to quantise the inputs of both products to, as in :func:`launch_gemm`.
        out: where to write the result. It must share no memory with an input.

    Returns:
        ``[T, H]``, of the type of ``x``.

    Raises:
        TypeError, ValueError: naming the argument, before anything is written.

    Example:
        >>> gate_up, down = (quantize_mx(torch.randn(8, rows, 64), "fp4") for rows in (128, 64))
        >>> weights, ids = topk_softmax(torch.randn(5, 8), 2)
        >>> fused_moe(torch.randn(5, 64).bfloat16(), gate_up, down, ids, weights).shape
        torch.Size([5, 64])
    """
    arguments = x, gate_up, down, topk_ids, topk_weights, gate_up_bias, down_bias, a_dtype, activation
    return with_origins(_FUSED_MOE.run(arguments, out)[0], gate_up, down)


@dataclasses.dataclass
class FusedMoe(Operation[tuple[torch.Tensor]]):
    schema = (
        f"fused_moe(Tensor x, {weight_schema('gate_up')}, {weight_schema('down')}, Tensor topk_ids, "
        f"Tensor topk_weights, Tensor? gate_up_bias, Tensor? down_bias, str? a_dtype, {ACTIVATION_SCHEMA}) -> Tensor"
    )
    no_gradient = "fused_moe has no gradient: call launch_gemm for each expert, and apply the activation in torch"
    replay_after = 1

    x: torch.Tensor
    gate_up: Weight
    down: Weight
    topk_ids: torch.Tensor
    topk_weights: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    a_dtype: str | None
    activation: Activation

    def check(self) -> None:
        x, gate_up, down = self.x, self.gate_up, self.down
        check_floats("x", x, self.a_dtype)
        for name, weight in (("gate_up", gate_up), ("down", down)):
            check_weight(weight, name)
            check_device(name, weight.device, "x", x.device)
        if x.ndim != 2 or len(gate_up.shape) != 3 or gate_up.shape[2] != x.shape[1]:
            raise ValueError(
                f"x must be [T, H] and gate_up [E, 2I, H], got {tuple(x.shape)} and {tuple(gate_up.shape)}"
            )
        experts, rows, hidden = gate_up.shape
        check_activation(self.activation, rows, "gate_up")
        if down.shape != (experts, hidden, rows // 2):
            raise ValueError(f"down must be {[experts, hidden, rows // 2]} to go with gate_up, got {list(down.shape)}")
        check_like("topk_ids", self.topk_ids, INDICES, (len(x), "k"), "x", x.device)
        check_like("topk_weights", self.topk_weights, FLOATS, self.topk_ids.shape, "topk_ids", x.device)
        for name, bias, weight in (("gate_up", self.gate_up_bias, gate_up), ("down", self.down_bias, down)):
            if bias is not None:
                check_like(f"{name}_bias", bias, FLOATS, weight.shape[:2], name, x.device)

    def outputs(self) -> list[Output]:
        return [Output(self.x.shape, self.x.dtype)]

    def launch(self, results: tuple[torch.Tensor], work: Work) -> None:
        (out,), (experts, hidden, inner), k = results, self.down.shape, self.topk_ids.shape[1]
        inputs = self.x, self.topk_ids, self.topk_weights, self.gate_up_bias, self.down_bias
        check_writable(out, [*(x for x in inputs if x is not None), *self.gate_up._tensors, *self.down._tensors])
        if not (experts and k and out.numel()):
            out.zero_()
            return
        step = max(1, ROWS_BYTES // (k * (hidden + inner) * out.element_size()))
        for tokens in (slice(first, first + step) for first in range(0, len(out), step)):
            self._launch_tokens(tokens, out[tokens], work)

    def _launch_tokens(self, tokens: slice, out: torch.Tensor, work: Work) -> None:
        (experts, hidden, inner), ids = self.down.shape, self.topk_ids[tokens].resolve_neg()

        def product(a: torch.Tensor, b: Weight, bias: torch.Tensor | None, activation: Activation | None) -> GatedGemm:
            return GatedGemm(a, b, self.a_dtype, out.dtype, bias, False, None, activation)

        first = product(self.x[tokens], self.gate_up, self.gate_up_bias, self.activation)
        permuted = permute(self.x[tokens], ids, experts, not first.can_gather(), work)
        rows, sources, positions, groups = permuted
        activated = work.empty(out, (ids.numel(), inner), out.dtype)
        is_copy = positions is not None and sources is None
        results = rows if is_copy else work.empty(out, (ids.numel(), hidden), out.dtype)
        dataclasses.replace(first, a=rows).launch_parts(activated, work, groups, sources)
        product(activated, self.down, self.down_bias, None).launch_parts(results, work, groups)
        unpermute(results, ids, permuted, self.topk_weights[tokens].resolve_neg(), out, work)

    def rows(self) -> Rows:
        return Rows(("x", "topk_ids", "topk_weights"), 1)

    def flops(self) -> int:
        return 6 * self.topk_ids.numel() * self.down.shape[1] * self.down.shape[2]

    def autocast(self) -> tuple[str, ...]:
        return ("x",) if may_stay_float(self.a_dtype) else ()

    def to_schema(self) -> tuple[object, ...]:
        weights = *weight_to_schema(self.gate_up, "gate_up"), *weight_to_schema(self.down, "down")
        others = self.topk_ids, self.topk_weights, self.gate_up_bias, self.down_bias, self.a_dtype
        return self.x, *weights, *others, *activation_to_schema(self.activation)

    @classmethod
    def from_schema(cls, *arguments: object) -> Self:
        weights = weight_from_schema(*arguments[1:5]), weight_from_schema(*arguments[5:9])  # type: ignore[arg-type]
        activation = activation_from_schema(*arguments[-2:])  # type: ignore[arg-type]
        return super().from_schema(arguments[0], *weights, *arguments[9:-2], activation)


_FUSED_MOE = Operator(FusedMoe)
