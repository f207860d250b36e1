"""The arguments of a jit function.

Each is described by a *spec*, which is all that the code depends on and so is part of the cache key; the *words* that
are passed at each call; and its device. A spec has a ``struct`` ``format`` for the words, ``trace`` to declare them as
parameters, and ``spans`` for the memory that they cover.
"""

from __future__ import annotations

import dataclasses
import inspect
import sys
import traceback
import typing
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, ClassVar, Protocol, TypeVar

import numpy as np

from ... import expr
from ...expr import numeric as n
from ...expr.annotations import Constexpr, Stream
from ...expr.memory.pointer import Pointer, PointerType
from ...expr.memory.tensor import Tensor
from ...expr.struct import Struct
from ...expr.values import convert
from ...ir.builder import Function
from ...ir.source import is_internal
from ...runtime.device import exposed_storages
from ..cache.conditions import static_key
from .dlpack import Producer
from .tensors import PointerArgument, TensorArgument, describe_array, read_array

Described = tuple[Any, tuple[Any, ...], int | None]
Kind = type | None  # what an annotation decides: see `parameter_kinds`
Number = int | float | np.number | np.bool_ | n.Numeric
_Adapter = TypeVar("_Adapter", bound=Callable[..., object])


class Spec(Protocol):
    """A spec that is made of others lists them as ``parts``, in the order of their words."""

    @property
    def format(self) -> str: ...

    def trace(self, function: Function) -> Any: ...

    def spans(self, words: Sequence[Any]) -> list[tuple[int, int]] | None: ...


@dataclasses.dataclass(frozen=True)
class _NoMemory:
    def spans(self, words: Sequence[Any]) -> list[tuple[int, int]] | None:
        return []


@dataclasses.dataclass(frozen=True)
class StaticSpec(_NoMemory):
    key: object
    value: Any = dataclasses.field(compare=False)
    format = ""

    def trace(self, function: Function) -> Any:
        return self.value


@dataclasses.dataclass(frozen=True)
class ScalarSpec:
    dtype: Any

    @property
    def format(self) -> str:
        if self.dtype.signed and self.dtype.width <= 64:
            return "q"
        return "d" if self.dtype in (n.Float32, n.Float64) else "Q" * -(-self.dtype.width // 64)

    def trace(self, function: Function) -> Any:
        return self.dtype(function.parameter(self.dtype._mlir))

    def spans(self, words: Sequence[Any]) -> list[tuple[int, int]] | None:
        """Under ``flydsl run``, the tensor whose address this is."""
        if self.dtype.width != 64 or self.dtype.is_float:
            return []
        spans = [(each.data_ptr(), each.data_ptr() + each.nbytes()) for each in exposed_storages]
        return [(start, end) for start, end in spans if start <= words[0] < end]

    def words(self, value: Number) -> tuple[Any, ...]:
        if self.format == "d":
            return (float(value),)
        if self.format == "q":
            return (int(value),)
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
class _GroupSpec(_NoMemory):
    """A tuple, a list or a dict of arguments, such as ``*args`` and ``**kwargs`` collect."""

    type: Any
    keys: Any
    parts: tuple[Any, ...]

    @property
    def format(self) -> str:
        return "".join(part.format for part in self.parts)

    def trace(self, function: Function) -> Any:
        values = [part.trace(function) for part in self.parts]
        if self.type is dict:
            return dict(zip(self.keys, values, strict=True))
        return getattr(self.type, "_make", self.type)(values)


class _AdaptedSpec(_GroupSpec):
    """``keys`` is the adapter's cache signature."""

    def trace(self, function: Function) -> Any:
        return self.type.__construct_from_ir_values__([part.trace(function) for part in self.parts])


class _StructSpec(_GroupSpec):
    """``type`` holds the struct's Constexpr fields, and ``keys`` names the others."""

    def trace(self, function: Function) -> Any:
        fields = {name: part.trace(function) for name, part in zip(self.keys, self.parts, strict=True)}
        return self.type(**fields, **self.type._constants)


class _Owning(int):
    """A word that keeps an adapter's result alive, and with it any memory that the adapter allocated."""

    owner: object


def static_values(specs: Iterable[Any]) -> Iterator[Any]:
    """The Python objects that a trace receives as they are."""
    for spec in specs:
        yield spec.value if isinstance(spec, StaticSpec) else getattr(spec, "type", None)
        yield from static_values(getattr(spec, "parts", ()))


class JitArgumentRegistry:
    """Teaches jit functions to take further Python types."""

    _adapters: ClassVar[dict[type, tuple[Callable[..., Any], Any]]] = {}
    _dsl_types: ClassVar[dict[type, type]] = {}

    @classmethod
    def register(cls, py_type: type, *, dsl_type: type | None = None) -> Callable[[_Adapter], _Adapter]:
        """A decorator that installs an adapter for ``py_type`` and its subclasses.

        ``adapter(value)`` returns either an argument of a known kind, such as the result of :func:`from_dlpack`, or an
        object with three methods: ``__get_ir_types__()`` lists scalar and pointer types, ``__c_abi_spec__()``
        a number or an address for each, and ``__cache_signature__()`` is whatever else the code depends on. The
        function then sees ``dsl_type.__construct_from_ir_values__(values)``.

        Raises:
            ValueError: if ``py_type`` has an adapter already.
        """

        def install(adapter: _Adapter) -> _Adapter:
            if py_type in cls._adapters:
                raise ValueError(f"{py_type.__name__} already has an adapter")
            cls._adapters[py_type] = adapter, dsl_type
            if isinstance(adapter, type) and dsl_type is not None:
                cls.register_jit_arg(adapter, dsl_type)
            return adapter

        return install

    @classmethod
    def get(cls, py_type: type) -> tuple[Callable[..., object], type | None] | tuple[None, None]:
        """The adapter for a type, and the type that the function then sees; or two ``None`` if there is no adapter.

        Python's numbers, torch's tensors and NumPy's arrays have one from the start.

        Returns:
            ``(adapter, dsl_type)``.

        Example:
            >>> flyc.JitArgumentRegistry.get(torch.Tensor)[1] is fx.Tensor
            True
        """
        arrays = np.ndarray, getattr(sys.modules.get("torch"), "Tensor", np.ndarray)
        known: dict[type, tuple[Callable[..., object], type | None]] = dict.fromkeys(arrays, (_dynamic, Tensor))
        known |= {kind: (n.literal_type(kind()),) * 2 for kind in (bool, int, float)} | cls._adapters
        return next((known[base] for base in py_type.__mro__ if base in known), (None, None))

    @classmethod
    def register_jit_arg(cls, jit_arg: type, dsl_type: type) -> None:
        """Have functions see a ``dsl_type`` for an argument of the class ``jit_arg``, which has the three methods."""
        cls._dsl_types[jit_arg] = dsl_type

    @classmethod
    def get_dsl_type(cls, jit_arg: type) -> type | None:
        """What :meth:`register_jit_arg` or :meth:`register` has paired with this class, if anything."""
        return cls._dsl_types.get(jit_arg)


JitArgumentRegistry.register_jit_arg(TensorArgument, Tensor)


def _dynamic(array: Producer) -> TensorArgument:
    return TensorArgument(array).mark_layout_dynamic()


def adapter_for(value: object) -> tuple[Callable[..., Any], Any] | None:
    adapters = JitArgumentRegistry._adapters
    return next((adapters[base] for base in type(value).__mro__ if base in adapters), None) if adapters else None


def _describe_group(kind: type[_GroupSpec], type: type, keys: Hashable, described: list[Described]) -> Described:
    spec = kind(type, keys, tuple(part[0] for part in described))
    return spec, sum((part[1] for part in described), ()), common_device([part[2] for part in described])


def _describe_adapted(adapted: Any, dsl_type: type | None) -> Described:
    if hasattr(adapted, "__get_ir_types__"):
        parts = [
            PointerArgument(kind, word)._describe() if isinstance(kind, PointerType) else _describe_scalar(word, kind)
            for kind, word in zip(adapted.__get_ir_types__(), adapted.__c_abi_spec__(), strict=True)
        ]
        signature = adapted.__cache_signature__()
        dsl_type = dsl_type or JitArgumentRegistry.get_dsl_type(type(adapted)) or type(adapted)
        spec, words, device = _describe_group(_AdaptedSpec, dsl_type, signature, parts)
    else:
        spec, words, device = describe(adapted, None)
    for i, word in enumerate(words):
        if type(word) is int:
            owning = _Owning(word)
            owning.owner = adapted
            return spec, (*words[:i], owning, *words[i + 1 :]), device
    return spec, words, device


def common_device(devices: Sequence[int | None], names: Sequence[str] = ()) -> int | None:
    known = {device for device in devices if device is not None}
    if len(known) > 1:
        places = (
            ("the CPU" if device < 0 else f"cuda:{device}", i) for i, device in enumerate(devices) if device is not None
        )
        listed = ", ".join(f"{names[i] if names else f'part {i}'} is on {place}" for place, i in places)
        raise ValueError(f"all arguments must be on one device, but {listed}")
    return known.pop() if known else None


def _describe_scalar(value: Number, dtype: Kind) -> Described:
    if isinstance(value, n.Numeric):
        dtype, value = value.dtype, value._known("an argument outside its own trace")
    elif not isinstance(dtype, n.NumericMeta):
        dtype = n.literal_type(value)
    elif dtype.is_integer and isinstance(value, float | np.floating):
        warnings.warn(
            f"{value!r} is passed for an {dtype.__name__} parameter, and stays a float", stacklevel=_user_level()
        )
        dtype = n.Float32
    elif dtype.is_integer and dtype is not n.Boolean and dtype(value).value != value:
        raise OverflowError(f"{value} does not fit {dtype.__name__}")
    spec = ScalarSpec(dtype)
    return spec, spec.words(value), None


def _describe_stream(value: object) -> Described:
    stream = Stream(value).value
    handle = getattr(stream, "cuda_stream", stream)
    if handle is not None and (not isinstance(handle, int) or handle < 0):
        raise TypeError(f"a stream is None, a raw handle, or an object with .cuda_stream; got {value!r}")
    return StreamSpec(), (handle or 0, handle is None), getattr(stream, "device_index", None)


def describe(value: Any, kind: Kind) -> Described:
    """``kind`` is what :func:`parameter_kinds` makes of the annotation."""
    if type(value) is dict and all(type(key) is str for key in value):
        return _describe_group(_GroupSpec, dict, tuple(value), [describe(part, kind) for part in value.values()])
    if kind is Constexpr or isinstance(value, type):
        return StaticSpec(static_key(value), value), (), None
    if adapter := adapter_for(value):
        return _describe_adapted(adapter[0](value), adapter[1])
    if isinstance(value, Struct):
        parts = [describe(part, None) for part in vars(value).values()]
        return _describe_group(_StructSpec, type(value), tuple(vars(value)), parts)
    if isinstance(value, TensorArgument | PointerArgument):
        return value._describe()
    if kind is Stream or isinstance(value, Stream) or hasattr(value, "cuda_stream"):
        return _describe_stream(value)
    if isinstance(value, int | float | np.number | np.bool_ | n.Numeric):
        return _describe_scalar(value, kind)
    if type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return _describe_group(_GroupSpec, type(value), None, [describe(part, kind) for part in value])
    if hasattr(value, "__get_ir_types__"):
        return _describe_adapted(value, None)
    if array := read_array(value):
        return describe_array(array)
    if value is None:
        return StaticSpec(None, None), (), None
    raise TypeError(
        f"a {type(value).__name__} cannot be passed at run time; if it is static, annotate it as fx.Constexpr"
    )


def _annotated_class(function: FunctionType, annotation: object) -> Any:
    if isinstance(annotation, str):
        try:  # what is inside the brackets decides nothing, and may not exist at run time
            annotation = eval(annotation.partition("[")[0].strip("'\""), dict(function.__globals__))
        except (NameError, AttributeError, TypeError, SyntaxError):
            annotation = getattr(expr, annotation.partition("[")[0].rpartition(".")[2], None)
    return typing.get_origin(annotation) or annotation


def parameter_kinds(function: FunctionType) -> dict[str, Any]:
    """For each parameter: ``Constexpr``, ``Stream``, a scalar type, or ``None`` if its annotation decides nothing."""

    def kind(annotation: object) -> Any:
        is_scalar = isinstance(annotation, n.NumericMeta) and hasattr(annotation, "width")
        return annotation if annotation is Constexpr or annotation is Stream or is_scalar else None

    return {
        name: kind(_annotated_class(function, parameter.annotation))
        for name, parameter in inspect.signature(function, follow_wrapped=False).parameters.items()
    }


def warn_of_mismatch(function: FunctionType, name: str, traced: object) -> None:
    """An annotation that is at odds with the value is advisory: the value decides."""
    expected = _annotated_class(function, function.__annotations__.get(name))
    for family in (Tensor, Pointer, n.Numeric):
        is_annotated = isinstance(expected, type) and issubclass(expected, family)
        if is_annotated and isinstance(traced, Tensor | Pointer | n.Numeric) and not isinstance(traced, family):
            message = f"argument {name!r} of {function.__name__} is annotated as {expected.__name__}"
            warnings.warn(f"{message}, but is a {type(traced).__name__}", stacklevel=_user_level())


def _user_level() -> int:
    """The ``stacklevel`` at which the caller's warning names the user's line."""
    frames = traceback.walk_stack(sys._getframe(1))
    return next((i for i, (frame, _) in enumerate(frames, 1) if not is_internal(frame.f_code.co_filename)), 1)
