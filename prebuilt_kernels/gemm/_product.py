"""A product on real tensors: replayed if one like it has run, and else checked and brought to the launchers' shapes."""

from __future__ import annotations

import itertools
import math
from typing import Any

import torch

from flydsl.runtime.device import device_properties

from .._replay import DIRECT, Recording, Replay, describe
from .._tensors import check_device, check_like
from ..mx import MXTensor
from ..tuning._choice import is_tuning, listeners
from ._checks import OUTPUTS, check_activations, check_out, check_writable, result_shape
from ._config import GemmConfig
from ._launch import Request
from ._operands import Activations, Packed, Shuffled
from ._parts import multiply
from ._portable import default_atom
from ._weights import PreshuffledWeight, batched, check_weight, default_kernel

_MAX_REPLAYS = 4096
_replays: dict[Any, Replay] = {}


def forget_replays() -> None:
    """Make each product choose its config again."""
    _replays.clear()


listeners.append(forget_replays)


def product(a: Any, b: Any, a_dtype: Any, out_dtype: Any, bias: Any, out: Any, exact: Any, config: Any) -> torch.Tensor:
    """The key holds all that the checks and the choice of a config read, except what a replay looks at itself.

    That is whether ``out`` overlaps an input, and the environment.
    """
    try:
        key: Any = b._description, a_dtype, out_dtype, exact, config, out is None or describe(out)
        if isinstance(a, MXTensor):
            key += a.dtype, describe(a.data), describe(a.scales)
            addresses = [a.data.data_ptr(), a.scales.data_ptr()]
        else:
            key += None, None, describe(a)
            addresses = [a.data_ptr()]
        if bias is not None:
            key += (describe(bias),)
            addresses.append(bias.data_ptr())
        for x in b._tensors:
            addresses.append(x.data_ptr())
        replay = _replays.get(key)
    except (AttributeError, TypeError, RuntimeError):  # b is not preshuffled, or the checks will say what is wrong
        key = replay = None
    if replay is not None and (result := replay.run(addresses, out)) is not None:
        return result
    return _check_and_multiply(a, b, a_dtype, out_dtype, bias, out, exact, config, key)


def _check_and_multiply(
    a: Any, b: Any, a_dtype: Any, out_dtype: Any, bias: Any, out: Any, exact: Any, config: Any, key: Any
) -> torch.Tensor:
    """Leaves a replay under ``key``, if there is one."""
    check_weight(b, (MXTensor, PreshuffledWeight))
    activations = check_activations(a, a_dtype)
    check_device("a", a.device, "b", b.device)
    shape = result_shape(a.shape, b.shape)
    weights = batched(b) if isinstance(b, MXTensor) else b._tensors
    if out_dtype not in OUTPUTS:
        raise TypeError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, got {out_dtype!r}")
    request = make_request(b, exact, config)
    if bias is not None:
        check_like("bias", bias, OUTPUTS, shape[-1:], "b", b.device)
    inputs = [x for x in (activations.data, activations.scales, bias, *weights) if x is not None]
    if out is None:
        out = torch.empty(shape, dtype=out_dtype, device=b.device)
    else:
        check_out(out, out_dtype, shape, b.device)
        check_writable(out, inputs)
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved the old values
    bias = None if bias is None else bias.resolve_neg()
    if not request.k:  # an empty sum
        out.detach().copy_(out.new_zeros(()) if bias is None else bias.detach())
    elif math.prod(shape):
        work = DIRECT if key is None or (config is None and is_tuning()) else Recording(inputs, out)
        for part, result in _as_batches(activations, out, weights[0].shape[0]):
            multiply(request, part, weights, bias, result, work)
        if isinstance(work, Recording) and (replay := work.replay()):
            if len(_replays) >= _MAX_REPLAYS:
                forget_replays()
            _replays[key] = replay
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
