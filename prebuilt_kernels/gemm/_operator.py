"""``launch_gemm`` as a torch operator, which takes flat tensors and plain values."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .._operators import config_from_text, config_to_text, detached, field_names
from ..mx import MXTensor
from ..mx._formats import BLOCK
from ._checks import check_out, result_shape
from ._config import GemmConfig
from ._operands import Packed, Plain, Shuffled
from ._product import product
from ._weights import PreshuffledWeight, check_weight

_LAYOUTS: dict[str, Any] = {"plain": Plain, "packed": Packed, "shuffled": Shuffled}
_FIELDS = field_names(GemmConfig)


def traced_product(
    a: Any, b: Any, a_dtype: Any, out_dtype: Any, bias: Any, out: Any, exact: Any, config: Any
) -> torch.Tensor:
    check_weight(b, (MXTensor, PreshuffledWeight))
    activations = (a.data, a.scales, a.dtype) if isinstance(a, MXTensor) else (detached(a), None, None)
    if isinstance(b, MXTensor):
        tensors, layout = [b.data, b.scales], None
    else:
        tensors = list(b._tensors)
        layout = [name for name, kind in _LAYOUTS.items() if isinstance(b._tensors, kind)][0]  # noqa: RUF015
    options = a_dtype, out_dtype, detached(bias), bool(exact), config_to_text(config, GemmConfig, _FIELDS)
    result = torch.ops.prebuilt_kernels.launch_gemm(*activations, tensors, layout, list(b.shape), b.dtype, *options)
    if out is None:
        return result
    check_out(out, out_dtype, tuple(result.shape), result.device)
    return out.copy_(result)


@torch.library.custom_op("prebuilt_kernels::launch_gemm", mutates_args=())
def _operator(
    a: torch.Tensor,
    a_scales: torch.Tensor | None,
    a_format: str | None,
    b: Sequence[torch.Tensor],
    b_layout: str | None,
    b_shape: Sequence[int],
    b_format: str,
    a_dtype: str | None,
    out_dtype: torch.dtype,
    bias: torch.Tensor | None,
    exact: bool,
    config: str | None,
) -> torch.Tensor:
    activations = a if a_scales is None else MXTensor(a, a_scales, str(a_format))
    weight: MXTensor | PreshuffledWeight
    if b_layout is None:
        weight = MXTensor(b[0], b[1], b_format)
    else:
        weight = PreshuffledWeight(torch.Size(b_shape), b_format, _LAYOUTS[b_layout](*b))
    return product(activations, weight, a_dtype, out_dtype, bias, None, exact, config_from_text(config, GemmConfig))


@_operator.register_fake
def _(
    a: Any, a_scales: Any, a_format: Any, b: Any, b_layout: Any, b_shape: Any, b_format: Any, a_dtype: Any,
    out_dtype: Any, bias: Any, exact: Any, config: Any,
) -> torch.Tensor:  # fmt: skip
    shape = a.shape if a_scales is None else (*a_scales.shape[:-1], a_scales.shape[-1] * BLOCK)
    return a.new_empty(result_shape(shape, b_shape), dtype=out_dtype)
