"""Triton's kernels for MXFP4 weights. Each is left out if its package is not installed."""

from __future__ import annotations

import importlib.util
from typing import Any

import torch

from .timing import Call


def for_format(format: str, activations: list[Any], weights: list[Any], out: torch.Tensor) -> dict[str, Call]:
    if format == "fp4" and importlib.util.find_spec("triton"):
        return {"dot_scaled": _dot_scaled(activations, weights, out)}
    if format == "bf16" and importlib.util.find_spec("triton_kernels"):
        return {"matmul_ogs": _matmul_ogs(activations, weights)}
    return {}


def _dot_scaled(activations: list[Any], weights: list[Any], out: torch.Tensor) -> Call:
    from .triton_dot_scaled import kernel

    (m, n), k = out.shape, weights[0].shape[1]

    def grid(tile: dict[str, int]) -> tuple[int, int]:
        return -(-m // tile["TILE_M"]), n // tile["TILE_N"]

    def call(i: int) -> torch.Tensor:
        a, b = activations[i], weights[i]
        kernel[grid](a.data, a.scales, b.data, b.scales, out, m, n, k)
        return out

    return call


def _matmul_ogs(activations: list[Any], weights: list[Any]) -> Call:
    """On its Hopper layouts. At small M its own heuristic leaves most of the card idle, so K is split by force."""
    from triton_kernels.matmul_ogs import PrecisionConfig, matmul_ogs
    from triton_kernels.matmul_ogs_details import opt_flags
    from triton_kernels.tensor import FP4, convert_layout, wrap_torch_tensor
    from triton_kernels.tensor_details import layout

    def prepare(b: Any) -> tuple[Any, Any]:
        values, value_options = layout.make_default_matmul_mxfp4_w_layout(mx_axis=1)
        scales, scale_options = layout.make_default_matmul_mxfp4_w_scale_layout(mx_axis=1, num_warps=8)
        data = convert_layout(wrap_torch_tensor(b.data[None].mT, dtype=FP4), values, **value_options)
        return data, PrecisionConfig(
            weight_scale=convert_layout(wrap_torch_tensor(b.scales[None].mT), scales, **scale_options)
        )

    m = len(activations[0])
    opt_flags.reset_opt_flags_constraints()
    opt_flags.update_opt_flags_constraints({"split_k": 4 if m <= 64 else 2} if m < 256 else {})
    prepared = [prepare(b) for b in weights]
    return lambda i: matmul_ogs(activations[i][None], prepared[i][0], None, precision_config=prepared[i][1])[0]
