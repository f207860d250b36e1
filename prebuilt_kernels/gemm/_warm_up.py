"""``warm_up_gemm``: compiling ahead of time all that serving a weight will need."""

from __future__ import annotations

from typing import Any

import torch

import flydsl.compiler as flyc

from ..mx import MXTensor
from ._api import launch_gemm
from ._product import GatedGemm
from ._weights import PreshuffledWeight


def warm_up_gemm(a: MXTensor | torch.Tensor, b: MXTensor | PreshuffledWeight, **options: Any) -> None:
    """Compile and load what ``launch_gemm(a, b, **options)`` needs, for that M and for every smaller one.

    Nothing is launched, so ``a`` may be uninitialised. Sizes are run-time values: what is compiled is the handful of
    configs that are chosen among as M grows. The code also goes to the disk cache.

    Args:
        a, b, options: as in :func:`launch_gemm`.

    Raises:
        TypeError, ValueError: where :func:`launch_gemm` does.

    Example:
        >>> weight = preshuffle(quantize_mx(torch.randn(64, 128), "fp4"))
        >>> warm_up_gemm(torch.empty(5, 128, dtype=torch.bfloat16), weight, out_dtype=torch.float32)
    """
    with flyc.compile_only():
        out = launch_gemm(a, b, **options)
        if not (out.numel() and b.shape[-1]):
            return
        given = options.get("a_dtype"), out.dtype, None, options.get("exact", False), options.get("config")
        product = GatedGemm(a, b, *given, options.get("activation"))
        part, _ = next(product.parts(out))
        leading = out.shape[:-2].numel() // b.shape[:-2].numel()  # axes of a that join M
        parts = {m: part._replace(problem=part.problem._replace(m=leading * m)) for m in range(1, a.shape[-2] + 1)}
        sizes = {(product.config_for(each), each.problem.m == 1): m for m, each in parts.items()}
        for m in sizes.values():
            rows = (..., slice(m), slice(None))
            smaller = MXTensor(a.data[rows], a.scales[rows], a.dtype) if isinstance(a, MXTensor) else a[rows]
            if options.get("out") is not None:
                options["out"] = out[rows]
            launch_gemm(smaller, b, **options)
