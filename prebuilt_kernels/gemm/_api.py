"""``launch_gemm``: the checks on its arguments, and the shapes that it accepts."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from flydsl.runtime.device import device_properties

from .._tensors import check_device, check_tensor, may_overlap, overlaps_itself
from ..mx import MXTensor
from ..mx._formats import format_named
from ..mx._quantize import FLOATS
from ._config import GemmConfig
from ._launch import Request
from ._operands import Activations, Packed, Shuffled
from ._parts import multiply
from ._portable import default_atom
from ._weights import PreshuffledWeight, batched, check_weight, default_kernel

_OUTPUTS = (torch.bfloat16, torch.float16, torch.float32)


def launch_gemm(
    a: MXTensor | torch.Tensor,
    b: MXTensor | PreshuffledWeight,
    *,
    a_dtype: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    exact: bool = False,
    config: GemmConfig | None = None,
) -> torch.Tensor:
    """``a @ b.T + bias``, on the current stream, with the same bits on every run.

    No operand is rounded again. With f32 output, each row is within 5e-4, norm-wise, of the exact product.

    Args:
        a: ``[..., M, K]``. An :class:`MXTensor`; or a float tensor, which ``a_dtype`` quantises; or with no
            ``a_dtype`` a bf16 or f16 tensor, which is used as it is.
        b: ``[N, K]`` or ``[batch, N, K]``, fp4 or fp8, best from :func:`preshuffle`. A batch broadcasts against ``a``.
        a_dtype: ``"fp4"``, ``"fp6"`` or ``"fp8"``.
        out_dtype: bf16, f16 or f32.
        bias: ``[N]``, of any of those types.
        out: where to write the result. It must be of ``out_dtype``, and share no memory with an input.
        exact: keeps off the fp8 tensor cores, whose sums have fewer bits.
        config: in place of the tuned choice.
    """
    check_weight(b, (MXTensor, PreshuffledWeight))
    activations = _check_activations(a, a_dtype)
    check_device("a", a.device, "b", b.device)
    shape = _result_shape(a.shape, b.shape)
    weights = batched(b) if isinstance(b, MXTensor) else b._tensors
    if out_dtype not in _OUTPUTS:
        raise TypeError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, got {out_dtype!r}")
    request = make_request(b, exact, config)
    if bias is not None:
        _check_like("bias", bias, _OUTPUTS, shape[-1:], b.device)
        bias = bias.resolve_neg()
    if out is None:
        out = torch.empty(shape, dtype=out_dtype, device=b.device)
    else:
        if isinstance(out, torch.Tensor) and out.dtype != out_dtype:
            raise TypeError(f"out must be of {out_dtype}, which is out_dtype, got {out.dtype}")
        _check_like("out", out, (out_dtype,), shape, b.device)
        inputs = (x for x in (activations.data, activations.scales, bias, *weights) if x is not None)
        if overlaps_itself(out) or any(may_overlap(out, x) for x in inputs):
            raise ValueError("out must not share memory with an input, nor between its own elements")
        if out.is_neg():
            raise ValueError("out must not be a lazily negated view")
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old values
    if not request.k:  # an empty sum
        out.detach().copy_(out.new_zeros(()) if bias is None else bias.detach())
    elif math.prod(shape):
        for part, result in _as_batches(activations, out, weights[0].shape[0]):
            multiply(request, part, weights, bias, result)
    return out


def make_request(b: MXTensor | PreshuffledWeight, exact: bool, config: GemmConfig | None) -> Request:
    if config is not None and not isinstance(config, GemmConfig):
        raise TypeError(f"config must be a GemmConfig or None, got {type(config).__name__}")
    target, multiprocessors = device_properties(b.device)
    kernel = config.kernel if config else default_kernel(target.arch)
    if kernel not in (default_kernel(target.arch), default_atom(target.arch), "fma"):
        name = "Hopper" if kernel == "hopper" else kernel
        raise ValueError(f"config asks for the {name} kernel, but the device is {target.arch}")
    if kernel == "hopper" and isinstance(getattr(b, "_tensors", None), Shuffled):
        raise ValueError("b is preshuffled for gfx950, but this runs the Hopper kernel: pass b.unshuffle()")
    if kernel != "hopper" and isinstance(getattr(b, "_tensors", None), Packed):
        raise ValueError(f"b is preshuffled for the Hopper kernel, but this runs {kernel!r}: pass b.unshuffle()")
    return Request(kernel, b.dtype, b.shape[-1], bool(exact), config, multiprocessors)


def _check_activations(a: Any, a_dtype: str | None) -> Activations:
    if a_dtype is not None:
        format_named("a_dtype", a_dtype)
    if isinstance(a, MXTensor):
        if a_dtype not in (None, a.dtype):
            raise ValueError(f"a_dtype is {a_dtype!r}, but a is already quantised to {a.dtype!r}")
        return Activations(a.data, a.scales, a.dtype)
    if not isinstance(a, torch.Tensor):
        raise TypeError(f"a must be an MXTensor or a torch.Tensor, got {type(a).__name__}")
    check_tensor("a" if a_dtype else "a, with no a_dtype,", a, FLOATS if a_dtype else FLOATS[:2])
    return Activations(a, None, a_dtype)


def _result_shape(a: torch.Size, b: torch.Size) -> tuple[int, ...]:
    if len(a) < 2 or a[-1] != b[-1]:
        raise ValueError(f"a must be [..., M, K] with the K of b, which is {tuple(b)}; got the shape {tuple(a)}")
    if len(b) == 2:
        return *a[:-1], b[0]
    own = a[-3] if len(a) > 2 else 1
    if own != b[0] and 1 not in (own, b[0]):
        raise ValueError(f"the batch of a must be 1 or that of b, which is {tuple(b)}; got the shape {tuple(a)}")
    return *a[:-3], b[0] if own == 1 else own, a[-2], b[1]


def _check_like(
    name: str, x: torch.Tensor, dtypes: tuple[torch.dtype, ...], shape: tuple[int, ...], device: torch.device
) -> None:
    check_tensor(name, x, dtypes)
    check_device(name, x.device, "b", device)
    if x.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, got {tuple(x.shape)}")


def _as_batches(a: Activations, out: torch.Tensor, batch: int) -> Any:
    """Views of ``a`` and ``out`` as ``[batch, M, ...]``. Leading axes join M if they can, or are looped over."""
    tensors = [out, a.data] if a.scales is None else [out, a.data, a.scales]
    if batch == 1:
        try:
            views = [x.view(1, -1, x.shape[-1]) for x in tensors]
        except RuntimeError:
            tensors = [x.unsqueeze(-3) for x in tensors]
        else:
            return [(Activations(views[1], views[2] if views[2:] else None, a.format), views[0])]
    leading = tensors[0].shape[:-2]
    tensors = [x.expand(*leading, -1, -1) for x in tensors]
    parts = ([x[index] for x in tensors] for index in itertools.product(*map(range, leading[:-1])))
    return ((Activations(data, scales[0] if scales else None, a.format), result) for result, data, *scales in parts)
