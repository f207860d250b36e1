"""``@flyc.jit``: a host function, compiled once for each kind of arguments."""

from __future__ import annotations

import inspect
import struct
import sys
from collections.abc import Callable, Sequence
from typing import Any

from .. import environment
from ..backends import backend_for
from ..expr.annotations import Stream
from ..expr.numeric import Int64
from ..ir import builder
from ..ir.target import GPUTarget
from ..runtime.device import CPU, default_gpu, gpu_count, properties
from .arguments import StaticSpec, common_device, describe
from .decorated import Decorated
from .diagnostics import for_user
from .kernel import check_launched
from .pipeline import compile_module


class JitFunction(Decorated):
    """The result of :func:`jit`.

    Attributes:
        compile_hints: options for the compiler, such as ``{"fastmath": "contract"}``.
    """

    def __init__(self, function: Any) -> None:
        super().__init__(function, "@flyc.jit")
        self.compile_hints: dict[str, Any] = {}
        self._programs: dict[Any, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if builder.tracing():
            return self._source.rewritten()(*args, **kwargs)
        try:
            return self._launch(self._bind(args, kwargs))
        except Exception as error:
            for_user(error)
            raise

    def _describe(self, name: str, value: Any) -> Any:
        if name == "self":
            return StaticSpec(type(value), value), (), None
        try:
            return describe(value, self._kinds[name])
        except (TypeError, ValueError, OverflowError) as error:
            raise type(error)(f"argument {name!r} of {self.__name__}: {error}") from None

    def _launch(self, bound: inspect.BoundArguments) -> None:
        described = [self._describe(name, value) for name, value in bound.arguments.items()]
        specs = tuple(each[0] for each in described)
        device = common_device([each[2] for each in described], list(bound.arguments))
        if device is None:
            device = default_gpu() if gpu_count() else CPU
        target = properties(device, environment.arch()).target
        key = specs, device, target, repr(self.compile_hints), environment.dump_folder()
        if key not in self._programs:
            binary = compile_module(self._trace(bound, specs, target), target)
            packer = struct.Struct("=Q" + "".join(spec.format for spec in specs))
            self._programs[key] = backend_for(target).load(binary, target, device), packer
        program, packer = self._programs[key]
        words = [word for each in described for word in each[1]]
        program(packer.pack(_current_stream(device), *words), _spans(described) if device == CPU else None)

    def _trace(self, bound: inspect.BoundArguments, specs: Sequence[Any], target: GPUTarget) -> Any:
        trace = builder.Trace(target, self.compile_hints)
        with trace.function(self.__name__, False, self._source.site) as host:
            with trace.at(self._source.site):
                host.state[Stream] = Int64(host.parameter("i64"))
                values = {name: spec.trace(host) for name, spec in zip(bound.arguments, specs, strict=True)}
            traced = inspect.BoundArguments(bound.signature, values)
            self._source.rewritten()(*traced.args, **traced.kwargs)
            check_launched(host)
        return trace.module


def _current_stream(device: int) -> int:
    torch = sys.modules.get("torch")
    return torch._C._cuda_getCurrentRawStream(device) if device != CPU and torch and torch.cuda.is_initialized() else 0


def _spans(described: Sequence[Any]) -> list[tuple[int, int]] | None:
    spans = [spec.spans(words) for spec, words, _ in described]
    return None if None in spans else [span for each in spans for span in each]


def jit(func: Callable[..., Any] | None = None) -> Any:
    """Declare a host function, which launches kernels. The tensors' device chooses the back end.

    It is traced once for each combination of static arguments and argument types, so its Python side effects happen
    only then. A call returns nothing, and on a GPU does not wait. Called during another trace it is inlined, takes any
    objects and returns its result: that is how helpers with run-time control flow are written.
    """
    return jit if func is None else JitFunction(func)
