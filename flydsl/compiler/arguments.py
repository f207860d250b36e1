"""The arguments of a jit function.

Each is described by a *spec*, which is all that the code depends on and so is part of the cache key; the *words* that
are passed at each call; and its device. A spec has a ``struct`` ``format`` for the words, ``trace`` to declare them as
parameters, and ``spans`` for the memory that they cover.
"""

from __future__ import annotations

import dataclasses
import enum
import inspect
import types
import typing
import warnings
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, TypeVar

import numpy as np

from .. import expr
from ..expr import convert
from ..expr import numeric as n
from ..expr.annotations import Constexpr, Stream
from ..expr.pointer import PointerType
from ..ir.builder import Function
from ..layout.value import Value as LayoutValue
from .tensor_arguments import PointerArgument, PointerSpec, TensorArgument, describe_array, read_array

Described = tuple[Any, tuple[Any, ...], int | None]
_Adapter = TypeVar("_Adapter", bound=Callable[..., Any])


@dataclasses.dataclass(frozen=True)
class _NoMemory:
    def spans(self, words: Sequence[Any]) -> list[tuple[int, int]] | None:
        return []


@dataclasses.dataclass(frozen=True)
class StaticSpec(_NoMemory):
    key: Any
    value: Any = dataclasses.field(compare=False)
    format = ""

    def trace(self, function: Function) -> Any:
        return self.value


@dataclasses.dataclass(frozen=True)
class ScalarSpec(_NoMemory):
    dtype: Any

    @property
    def format(self) -> str:
        return "d" if self.dtype in (n.Float32, n.Float64) else "Q" * -(-self.dtype.width // 64)

    def trace(self, function: Function) -> Any:
        return self.dtype(function.parameter(self.dtype._mlir))

    def words(self, value: Any) -> tuple[Any, ...]:
        if self.format == "d":
            return (float(value),)
        bits = convert.encoding(self.dtype(value))
        return tuple(bits >> 64 * i & 2**64 - 1 for i in range(len(self.format)))


@dataclasses.dataclass(frozen=True)
class StreamSpec(_NoMemory):
    """A handle, and whether to use the current stream instead."""

    format = "Qq"

    def trace(self, function: Function) -> Stream:
        handle, is_current = (n.Int64(function.parameter("i64")) for _ in range(2))
        return Stream(is_current.select(function.state[Stream], handle))


@dataclasses.dataclass(frozen=True)
class _AdaptedSpec(_NoMemory):
    dsl_type: Any
    signature: Hashable
    parts: tuple[Any, ...]

    @property
    def format(self) -> str:
        return "".join(part.format for part in self.parts)

    def trace(self, function: Function) -> Any:
        return self.dsl_type.__construct_from_ir_values__([part.trace(function) for part in self.parts])

    def spans(self, words: Sequence[Any]) -> list[tuple[int, int]] | None:
        return None if any(isinstance(part, PointerSpec) for part in self.parts) else []


class JitArgumentRegistry:
    """Teaches jit functions to take further Python types."""

    _adapters: ClassVar[dict[type, tuple[Callable[..., Any], Any]]] = {}

    @classmethod
    def register(cls, py_type: type, *, dsl_type: Any = None) -> Callable[[_Adapter], _Adapter]:
        """A decorator that installs an adapter for ``py_type`` and its subclasses.

        ``adapter(value)`` returns either an argument of a known kind, such as the result of :func:`from_dlpack`, or an
        object with three methods: ``__get_ir_types__()`` lists scalar and pointer types, ``__c_abi_spec__()``
        a number or an address for each, and ``__cache_signature__()`` is whatever else the code depends on. The
        function then sees ``dsl_type.__construct_from_ir_values__(values)``.
        """

        def install(adapter: _Adapter) -> _Adapter:
            if py_type in cls._adapters:
                raise ValueError(f"{py_type.__name__} already has an adapter")
            cls._adapters[py_type] = adapter, dsl_type
            return adapter

        return install


def _describe_adapted(adapted: Any, dsl_type: Any) -> Described:
    if not hasattr(adapted, "__get_ir_types__"):
        return describe(adapted, None)
    described = [
        PointerArgument(kind, value)._describe() if isinstance(kind, PointerType) else _describe_scalar(value, kind)
        for kind, value in zip(adapted.__get_ir_types__(), adapted.__c_abi_spec__(), strict=True)
    ]
    spec = _AdaptedSpec(dsl_type or type(adapted), adapted.__cache_signature__(), tuple(part[0] for part in described))
    return spec, sum((part[1] for part in described), ()), common_device([part[2] for part in described])


def common_device(devices: Sequence[int | None], names: Sequence[str] = ()) -> int | None:
    known = {device for device in devices if device is not None}
    if len(known) > 1:
        places = (
            ("the CPU" if device < 0 else f"cuda:{device}", i) for i, device in enumerate(devices) if device is not None
        )
        listed = ", ".join(f"{names[i] if names else f'part {i}'} is on {place}" for place, i in places)
        raise ValueError(f"all arguments must be on one device, but {listed}")
    return known.pop() if known else None


def static_key(value: Any) -> Any:
    """Equal for equal static values only: 1, 1.0 and True differ, and so do 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(static_key, value)
    if isinstance(value, float):
        return type(value), value.hex()
    if isinstance(value, n.Numeric):
        return type(value), static_key(value.value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type) and isinstance(value, Hashable):
        return type(value), *(static_key(getattr(value, field.name)) for field in dataclasses.fields(value))
    if isinstance(value, types.FunctionType):
        if value.__closure__ or value.__code__.co_names:
            raise TypeError(
                f"a function can be a Constexpr only if it captures nothing and reads no global, got {value!r}"
            )
        return value.__code__, static_key(value.__defaults__)
    if value is None or isinstance(value, int | str | bytes | type | enum.Enum | LayoutValue):
        return type(value), value
    raise TypeError(
        f"a Constexpr is a number, a string, a type, a layout, or a tuple or frozen dataclass of these; got {value!r}"
    )


def _describe_scalar(value: Any, dtype: Any) -> Described:
    if isinstance(value, n.Numeric):
        dtype, value = value.dtype, value._known("an argument outside its own trace")
    elif dtype is None:
        dtype = n.literal_type(value)
    elif dtype.is_integer and isinstance(value, float | np.floating):
        warnings.warn(f"{value!r} is passed for an {dtype.__name__} parameter, and stays a float", stacklevel=5)
        dtype = n.Float32
    elif dtype.is_integer and dtype is not n.Boolean and dtype(value).value != value:
        raise OverflowError(f"{value} does not fit {dtype.__name__}")
    spec = ScalarSpec(dtype)
    return spec, spec.words(value), None


def _describe_stream(value: Any) -> Described:
    stream = Stream(value).value
    handle = getattr(stream, "cuda_stream", stream)
    if handle is not None and (not isinstance(handle, int) or handle < 0):
        raise TypeError(f"a stream is None, a raw handle, or an object with .cuda_stream; got {value!r}")
    return StreamSpec(), (handle or 0, handle is None), getattr(stream, "device_index", None)


def describe(value: Any, kind: Any) -> Described:
    """``kind`` is what :func:`parameter_kinds` makes of the annotation."""
    if kind is Constexpr or isinstance(value, type):
        return StaticSpec(static_key(value), value), (), None
    if kind is Stream or isinstance(value, Stream) or hasattr(value, "cuda_stream"):
        return _describe_stream(value)
    for base in type(value).__mro__:
        if base in JitArgumentRegistry._adapters:
            adapter, dsl_type = JitArgumentRegistry._adapters[base]
            return _describe_adapted(adapter(value), dsl_type)
    if isinstance(value, int | float | np.number | np.bool_ | n.Numeric):
        return _describe_scalar(value, kind)
    if isinstance(value, TensorArgument | PointerArgument):
        return value._describe()
    if array := read_array(value):
        return describe_array(array)
    if value is None:
        return StaticSpec(None, None), (), None
    raise TypeError(
        f"a {type(value).__name__} cannot be passed at run time; if it is static, annotate it as fx.Constexpr"
    )


def parameter_kinds(function: Any) -> dict[str, Any]:
    """For each parameter: ``Constexpr``, ``Stream``, a scalar type, or ``None`` if its annotation decides nothing."""

    def kind(annotation: Any) -> Any:
        if isinstance(annotation, str):
            try:  # what is inside the brackets decides nothing, and may not exist at run time
                annotation = eval(annotation.partition("[")[0].strip("'\""), dict(function.__globals__))
            except (NameError, AttributeError, TypeError, SyntaxError):
                annotation = getattr(expr, annotation.partition("[")[0].rpartition(".")[2], None)
        annotation = typing.get_origin(annotation) or annotation
        is_scalar = isinstance(annotation, n.NumericMeta) and hasattr(annotation, "width")
        return annotation if annotation is Constexpr or annotation is Stream or is_scalar else None

    return {
        name: kind(parameter.annotation)
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items()
    }
