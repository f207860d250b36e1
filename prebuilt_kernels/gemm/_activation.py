"""The gated activations that a product's epilogue can apply."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import flydsl.expr as fx

ACTIVATION_SCHEMA = "str? activation, float[] activation_parameters"


@dataclasses.dataclass(frozen=True)
class SwiGLU:
    """``gate * sigmoid(alpha * gate) * (up + up_offset)``, as the ``activation`` of a product.

    Row ``2j`` of the weight is a gate and row ``2j + 1`` its up value, so the output has half as many columns.

    Args:
        alpha: with 1 the gate goes through SiLU.
        limit: if given, ``gate`` is first cut to at most this, and ``up`` to within plus or minus this.
        up_offset: is added after that.

    Raises:
        TypeError, ValueError: if a value is not a finite number, or ``limit`` is not positive.

    Example:
        >>> x, weight = torch.ones(1, 32).bfloat16(), quantize_mx(torch.ones(2, 32), "fp4")  # gate and up are 32
        >>> launch_gemm(x, weight, activation=SwiGLU()).item()
        1024.0
        >>> launch_gemm(x, weight, activation=SwiGLU(alpha=1.702, limit=7.0, up_offset=1.0)).item()  # gpt-oss's
        56.0
    """

    alpha: float = 1.0
    limit: float | None = None
    up_offset: float = 0.0

    def __post_init__(self) -> None:
        limit = 1.0 if self.limit is None else self.limit
        for name, value in (("alpha", self.alpha), ("limit", limit), ("up_offset", self.up_offset)):
            if not isinstance(value, int | float):
                raise TypeError(f"{name} must be a number, got {value!r}")
            if not -math.inf < value < math.inf:
                raise ValueError(f"{name} must be finite, got {value!r}")
        if limit <= 0:
            raise ValueError(f"limit must be positive, or None for no limit; got {limit!r}")

    def _apply(self, gate: fx.Vector, up: fx.Vector) -> fx.Vector:
        if self.limit is not None:  # these pass a NaN on
            gate, up = fx.min(gate, float(self.limit)), fx.max(fx.min(up, float(self.limit)), -float(self.limit))
        return gate * _sigmoid(gate, self.alpha) * (up + self.up_offset if self.up_offset else up)


@dataclasses.dataclass(frozen=True)
class GeGLU:
    """``gelu(gate) * up``, as the ``activation`` of a product. The rows are interleaved as for :class:`SwiGLU`.

    Args:
        approximate: ``"tanh"`` or ``"none"``, as in ``torch.nn.functional.gelu``.

    Raises:
        ValueError: if ``approximate`` is neither of those.

    Example:
        >>> weight = quantize_mx(torch.tensor([[1.0], [2.0]]).expand(2, 32), "fp4")
        >>> launch_gemm(torch.eye(1, 32).bfloat16(), weight, activation=GeGLU(), out_dtype=torch.float32)  # Gemma's
        tensor([[1.6824]])
    """

    approximate: str = "tanh"

    def __post_init__(self) -> None:
        if self.approximate not in ("tanh", "none"):
            raise ValueError(f"approximate must be 'tanh' or 'none', got {self.approximate!r}")

    def _apply(self, gate: fx.Vector, up: fx.Vector) -> fx.Vector:
        if self.approximate == "none":
            return 0.5 * gate * fx.erfc(gate * -math.sqrt(0.5)) * up
        return gate * _sigmoid(gate * (gate * gate * 0.044715 + 1.0), math.sqrt(8 / math.pi)) * up


Activation = SwiGLU | GeGLU


def _sigmoid(x: fx.Vector, factor: float) -> fx.Vector:
    """sigmoid(factor * x), by rsqrt: a division would spend further instructions on subnormal quotients."""
    with fx.fastmath("afn"):
        root = fx.rsqrt(1.0 + fx.exp2(x * (-factor * math.log2(math.e))))
    return root * root


def check_activation(activation: object, rows: int, name: str) -> None:
    if not isinstance(activation, SwiGLU | GeGLU):
        raise TypeError(f"activation must be a SwiGLU or a GeGLU, got {activation!r}")
    if rows % 2:
        raise ValueError(f"with an activation, {name} has a gate row and an up row for each output; got {rows} rows")


def activation_to_schema(activation: Activation | None) -> tuple[str | None, list[float]]:
    if activation is None:
        return None, []
    check_activation(activation, 0, "")
    if isinstance(activation, GeGLU):
        return activation.approximate, []
    limit = [] if activation.limit is None else [float(activation.limit)]
    return "swiglu", [float(activation.alpha), float(activation.up_offset), *limit]


def activation_from_schema(name: str | None, parameters: Sequence[float]) -> Activation | None:
    if name != "swiglu":
        return None if name is None else GeGLU(name)
    alpha, up_offset, *limit = parameters
    return SwiGLU(alpha, limit[0] if limit else None, up_offset)
