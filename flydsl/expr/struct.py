"""Structs and unions: named fields that travel as one value, and lie in memory by C's rules."""

from __future__ import annotations

import functools
import inspect
import sys
import typing
from collections.abc import Hashable, Iterable
from dataclasses import FrozenInstanceError
from typing import Any, ClassVar, Self

from ..keywords import also_keyword
from .annotations import Constexpr
from .memory.arena import Arena
from .memory.pointer import Pointer
from .memory.storable import (
    Align,
    Array,
    Storage,
    dsl_align_of,
    dsl_size_of,
    peek_from_ptr,
    poke_into_ptr,
    round_up,
    type_name,
    unaligned,
)
from .numeric import Numeric, NumericMeta, as_numeric
from .values.structure import Composite, leaves_of
from .vector import Vector

__all__ = [
    "Align", "Arena", "Array", "Storage", "Struct", "Union", "dsl_align_of", "dsl_size_of", "is_composite_type",
    "is_specializable_struct_type", "is_struct_type", "peek_from_ptr", "poke_into_ptr", "struct", "union",
]  # fmt: skip

_RESERVED = ("replace", "peek", "poke")


def _is_constexpr(kind: object) -> bool:
    return (typing.get_origin(kind) or kind) is Constexpr


class _Record:
    """The fields of a struct or a union, and their places in memory."""

    _members: ClassVar[dict[str, Any]] = {}

    def __class_getitem__(cls: Any, fields: object) -> Any:
        named = []
        for number, field in enumerate(fields if isinstance(fields, tuple) else (fields,)):
            is_named = isinstance(field, slice)
            named.append((_field_name(field.start), field.stop) if is_named else (f"_{number}", field))
        return _inline(cls, tuple(named))

    @classmethod
    def _places(cls) -> dict[str, tuple[Any, int]]:
        """The type and the offset of each field that takes space."""
        places, end = {}, 0
        for name, kind in cls._members.items():
            if not _is_constexpr(kind):
                try:
                    offset = 0 if issubclass(cls, Union) else round_up(end, dsl_align_of(kind))
                    places[name], end = (kind, offset), offset + dsl_size_of(kind)
                except TypeError as error:
                    raise TypeError(f"field {name!r} of {cls.__name__}: {error}") from None
        return places

    @classmethod
    def __dsl_align_of__(cls) -> int:
        return max((dsl_align_of(kind) for kind, _ in cls._places().values()), default=1)

    @classmethod
    def __dsl_size_of__(cls) -> int:
        end = max((offset + dsl_size_of(kind) for kind, offset in cls._places().values()), default=0)
        return round_up(end, cls.__dsl_align_of__())


class Struct(_Record, Composite):
    """The base of structs. ``Struct["a": T, U]`` is one with the fields ``a`` and ``_1``; see also :func:`struct`.

    Instances are frozen. Every field is given at construction, in ``args`` or ``kwargs``, and is converted to its type.

    Raises:
        TypeError: if a field is missing or unknown.
        ValueError: if two fields have one name, or a name starts with ``_`` or is ``replace``, ``peek`` or ``poke``.
    """

    # The values of Constexpr fields are attributes of a subclass, so they are part of an instance's type.
    _generic: ClassVar[Any] = None
    _constants: ClassVar[dict[str, Any]] = {}

    def __new__(cls, /, *args: object, **kwargs: object) -> Self:
        try:
            given = _signature(tuple(cls._members)).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise TypeError(f"{cls.__name__}(): {error}") from None
        values = {name: cls._converted(name, value) for name, value in given.items()}
        constants = {name: values.pop(name) for name, kind in cls._members.items() if _is_constexpr(kind)}
        instance = object.__new__(_specialized(cls._generic or cls, constants) if constants else cls)
        vars(instance).update(values)
        return instance

    @classmethod
    def _converted(cls, name: str, value: object) -> Any:
        try:
            return _convert(unaligned(cls._members[name]), value)
        except TypeError as error:
            raise TypeError(f"field {name!r} of {cls.__name__}: {error}") from None

    def _values(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._members}

    def replace(self, /, **changes: object) -> Self:
        """A copy with the ``changes``, which give new values by the fields' names.

        Returns:
            An instance of the same struct.

        Raises:
            TypeError: if there is no such field.
        """
        return type(self)(**self._values() | changes)

    def __copy__(self) -> Self:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __setattr__(self, name: str, value: object = None) -> None:
        raise FrozenInstanceError(f"a {type(self).__name__} is frozen: use .replace({name}=...) for a changed copy")

    __delattr__ = __setattr__

    def __eq__(self, other: object) -> Any:
        if type(other) is not type(self):
            return NotImplemented
        equal = (value == vars(other)[name] for name, value in vars(self).items())
        return functools.reduce(lambda a, b: a & b, equal, True)

    def __ne__(self, other: object) -> Any:
        equal = self.__eq__(other)
        return equal if equal is NotImplemented else equal ^ True

    def __hash__(self) -> int:
        return hash((type(self), *vars(self).values()))

    def __cache_signature__(self) -> Hashable:
        """What code depends on: the type, which holds the ``Constexpr`` fields, and the same of the structs within."""
        return type(self), *(value.__cache_signature__() for value in vars(self).values() if isinstance(value, Struct))

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Self:
        if is_specializable_struct_type(cls) and not cls._constants:
            raise TypeError(f"memory does not hold the Constexpr fields of {cls.__name__}: use the type of an instance")
        stored = {name: peek_from_ptr(kind, ptr + offset) for name, (kind, offset) in cls._places().items()}
        return cls(**stored, **cls._constants)

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: object) -> None:
        value = _convert(cls, value)
        for name, (kind, offset) in cls._places().items():
            poke_into_ptr(kind, ptr + offset, getattr(value, name))


class Union(_Record):
    """The base of unions, whose fields all start at byte 0. ``Union["a": T, "b": U]`` is one; see also :func:`union`.

    A union has no values: its fields are reached through a :class:`Storage`.

    Raises:
        TypeError: if it is called, whatever the ``args`` and ``kwargs``.
    """

    def __new__(cls, /, *args: object, **kwargs: object) -> Self:
        raise TypeError(f"the union {cls.__name__} has no value: peek or poke one field of its Storage")

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Self:
        return cls()

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: object) -> None:
        cls()


@functools.cache
def _signature(names: tuple[str, ...]) -> inspect.Signature:
    return inspect.Signature([inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names])


def _convert(kind: Any, value: object) -> Any:
    if _is_constexpr(kind):
        (expected,) = typing.get_args(kind) or (object,)
        expected = typing.get_origin(expected) or expected
        is_class = isinstance(expected, type) and expected is not Any
        if is_class and (not isinstance(value, expected) or (expected is int and isinstance(value, bool))):
            raise TypeError(f"expected a static {expected.__name__}, got {value!r}")
        if not isinstance(value, Hashable) or not all(leaf.is_static() for leaf in leaves_of(value)):
            raise TypeError(f"a Constexpr is static and immutable, got {value!r}")
        return value
    if isinstance(kind, NumericMeta) and hasattr(kind, "width"):
        return kind(value)
    if issubclass(kind, Vector) and kind is not Vector:
        return kind(value)
    value = as_numeric(value) if isinstance(kind, NumericMeta) else value
    if not isinstance(value, kind):
        package = type(value).__module__.partition(".")[0]  # tells a torch.Tensor from a traced one
        raise TypeError(f"expected a {kind.__name__}, got a {package}.{type(value).__name__}")
    return value


def _exactly(value: object) -> Any:
    """Tells apart what ``==`` does not: 1, 1.0 and True, or 0.0 and -0.0."""
    if isinstance(value, tuple):
        return type(value), *map(_exactly, value)
    if isinstance(value, Numeric):
        return type(value), _exactly(value.value)
    return type(value), value.hex() if isinstance(value, float) else value


def _specialized(generic: Any, constants: dict[str, Any]) -> Any:
    key = _exactly(tuple(constants.values()))
    if key not in generic._specializations:
        name = f"{generic.__name__}[{', '.join(f'{name}={value!r}' for name, value in constants.items())}]"
        namespace = {name: staticmethod(value) for name, value in constants.items()}  # so that no function is bound
        known = {"_generic": generic, "_constants": constants, "__module__": generic.__module__}
        generic._specializations.setdefault(key, type(name, (generic,), namespace | known))
    return generic._specializations[key]


def _field_name(name: object) -> str:
    if not isinstance(name, str) or not name.isidentifier() or name.startswith("_") or name in _RESERVED:
        raise ValueError(
            f"a field's name is an identifier, without a leading _ and none of {', '.join(_RESERVED)}; got {name!r}"
        )
    return name


def _define(name: str, bases: tuple[type, ...], fields: Iterable[tuple[str, object]], **namespace: object) -> Any:
    members: dict[str, Any] = {}
    for field, kind in fields:
        if field in members:
            raise ValueError(f"{name} has two fields named {field!r}")
        if not (isinstance(kind, type) or _is_constexpr(kind)) or kind in (int, float, bool):
            raise TypeError(
                f"field {field!r} of {name} needs a type of the language, such as fx.Int32 or fx.Constexpr[int]; "
                f"got {type_name(kind)}"
            )
        members[field] = kind
    return type(name, bases, {"_members": members, "_specializations": {}, **namespace})


@functools.cache
def _inline(base: type, fields: tuple[tuple[str, Any], ...]) -> Any:
    listed = ", ".join(f"{name}: {type_name(kind)}" for name, kind in fields)
    return _define(f"{base.__name__}[{listed}]", (base,), fields, __module__=__name__)


def _declare(base: type, cls: type) -> Any:
    """Called by a decorator, whose caller's variables are what annotations in strings refer to."""
    if not isinstance(cls, type):
        raise TypeError(f"@fx.{base.__name__.lower()} goes on a class, got {cls!r}")
    frame = sys._getframe(2)
    scope = {**frame.f_locals, **vars(cls)}
    own = inspect.get_annotations(cls, globals=frame.f_globals, locals=scope, eval_str=True)
    fields = getattr(cls, "_members", {}) | {_field_name(name): kind for name, kind in own.items()}
    about = {name: getattr(cls, name) for name in ("__module__", "__qualname__", "__doc__")}
    return _define(cls.__name__, (cls, base), fields.items(), **about)


def struct(cls: type) -> type[Struct]:
    """A decorator that makes ``cls`` a :class:`Struct`, whose fields are its annotations. Its methods are kept.

    A ``Constexpr[T]`` field takes no space: its value is part of the instance's type.

    Returns:
        A new class of the same name.

    Raises:
        TypeError: if ``cls`` is not a class.
        ValueError: if a field has a name that :class:`Struct` refuses.

    Example:
        >>> @fx.struct
        ... class Stats:
        ...     count: fx.Int8
        ...     total: fx.Float32
        >>> Stats(1, total=0.5).replace(count=7), fx.dsl_size_of(Stats)
        (Stats(count=Int8(7), total=Float32(0.5)), 8)
    """
    return _declare(Struct, cls)


def union(cls: type) -> type[Union]:
    """A decorator that makes ``cls`` a :class:`Union`, whose fields are its annotations.

    Returns:
        A new class of the same name.

    Raises:
        TypeError: if ``cls`` is not a class.
        ValueError: if a field has a name that :class:`Struct` refuses.
    """
    return _declare(Union, cls)


@also_keyword(obj="x")
def is_composite_type(x: object) -> bool:
    """Whether ``x`` is a struct type or a union type."""
    return isinstance(x, type) and issubclass(x, _Record) and x not in (Struct, Union)


@also_keyword(obj="x")
def is_struct_type(x: object) -> bool:
    """Whether ``x`` is a struct type."""
    return isinstance(x, type) and issubclass(x, Struct) and is_composite_type(x)


@also_keyword(tp="x")
def is_specializable_struct_type(x: object) -> bool:
    """Whether ``x`` is a struct type with a ``Constexpr`` field."""
    return isinstance(x, type) and issubclass(x, Struct) and any(map(_is_constexpr, x._members.values()))
