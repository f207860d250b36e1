"""What every value of the algebra shares: immutability, structural equality and a text form."""

from collections.abc import Callable
from typing import Any, Self

from flydsl.layout.leaf import is_traced


class Value:
    """An immutable record whose fields are leaves, other values, or nested tuples of those.

    Two values are equal when their fields are. A traced leaf is equal only to itself, since what it holds is not
    known until the kernel runs.
    """

    def __setattr__(self, name: str, value: Any) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable: cannot set {name!r}")

    def __delattr__(self, name: str) -> None:
        raise AttributeError(f"a {type(self).__name__} is immutable: cannot delete {name!r}")

    def __eq__(self, other: object) -> bool:
        if type(other) is not type(self):
            return NotImplemented
        return structural_key(self._fields()) == structural_key(other._fields())

    def __hash__(self) -> int:
        return hash(structural_key(self._fields()))

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self.text}>"

    @property
    def text(self) -> str:
        """The text form, without the name of the class around it."""
        raise NotImplementedError

    @property
    def is_static(self) -> bool:
        """Whether no leaf is traced."""
        return is_static(self._fields())

    def _fields(self) -> tuple[Any, ...]:
        return tuple(vars(self).values())

    def _map_leaves(self, fn: Callable[[Any], Any]) -> Self:
        """The same structure with ``fn`` applied to each traced leaf, field by field and left to right."""
        result = object.__new__(type(self))
        vars(result).update({name: _map_traced(fn, field) for name, field in vars(self).items()})
        return result


def is_static(field: Any) -> bool:
    """Whether a leaf, a value or a nested tuple of those holds no traced integer."""
    if type(field) is tuple:
        return all(type(part) is int or is_static(part) for part in field)
    return field.is_static if isinstance(field, Value) else not is_traced(field)


def structural_key(field: Any) -> Any:
    """``field`` with each traced leaf replaced by its identity, so that ``==`` and ``hash`` trace nothing."""
    if type(field) is tuple:
        return tuple(map(structural_key, field))
    return ("traced", id(field)) if is_traced(field) else field


def _map_traced(fn: Callable[[Any], Any], field: Any) -> Any:
    if type(field) is tuple:
        return tuple(_map_traced(fn, part) for part in field)
    if isinstance(field, Value):
        return field._map_leaves(fn)
    return fn(field) if is_traced(field) else field
