"""``warm_up_gemm``: compiling ahead of time all that serving a weight will need."""

from __future__ import annotations

from typing import Any

import torch

import flydsl.compiler as flyc

from ..mx import MXTensor
from ..tuning._choice import choose
from ._api import launch_gemm
from ._launch import describe
from ._operands import Activations
from ._product import make_request
from ._weights import PreshuffledWeight


def warm_up_gemm(a: MXTensor | torch.Tensor, b: MXTensor | PreshuffledWeight, **options: Any) -> None:
    """Compile and load what ``launch_gemm(a, b, **options)`` needs, for that M and for every smaller one.

    Nothing is launched, so ``a`` may be uninitialised. Sizes are run-time values: what is compiled is the handful of
    configs that are chosen among as M grows. The code also goes to the disk cache.
    """
    with flyc.compile_only():
        out = launch_gemm(a, b, **options)
        if not out.numel():
            return
        request = make_request(b, options.get("exact", False), options.get("config"))
        mx = isinstance(a, MXTensor)
        activations = Activations(a.data, None, str(a.dtype) if mx else options.get("a_dtype"))
        batch = b.shape[0] if len(b.shape) == 3 else 1
        task = describe(request, activations, out.reshape(batch, -1, out.shape[-1]))
        leading = task.m // a.shape[-2]  # axes of a that join M
        tasks = {m: task._replace(m=leading * m) for m in range(1, a.shape[-2] + 1)}
        sizes = {(choose(each, out.device), each.problem.lone_token): m for m, each in tasks.items()}
        for m in sizes.values():
            rows = (..., slice(m), slice(None))
            part = MXTensor(a.data[rows], a.scales[rows], a.dtype) if isinstance(a, MXTensor) else a[rows]
            if options.get("out") is not None:
                options["out"] = out[rows]
            launch_gemm(part, b, **options)
