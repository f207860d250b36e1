"""The Python state around a run-time region: recording it, putting it back, and joining two versions of it."""

from __future__ import annotations

import copy
import dataclasses
import dis
import enum
import functools
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

from ...expr import semantics
from ...expr.enum import AddressSpace
from ...expr.numeric import Boolean, Numeric, literal_type
from ...expr.structure import kind_of, leaves_of, map_leaves
from ...ir.source import is_internal

_OPAQUE_PACKAGES = sys.stdlib_module_names | {"flydsl", "numpy", "torch"}
NUMBERS = (bool, int, float)


class Unbound:
    """Stands in for a variable that has no usable value after a region. Any use raises, and says why."""

    _error: Exception

    def __init__(self, error: Exception) -> None:
        self.__dict__["_error"] = error

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise self._error

    __getattr__ = __setattr__ = __repr__ = __str__ = __format__ = _refuse


for _name in "bool call getitem setitem iter len index int float neg pos abs invert eq ne lt le gt ge".split():  # noqa: SIM905
    setattr(Unbound, f"__{_name}__", Unbound._refuse)
for _name in "add sub mul truediv floordiv mod pow lshift rshift and or xor".split():  # noqa: SIM905
    setattr(Unbound, f"__{_name}__", Unbound._refuse)
    setattr(Unbound, f"__r{_name}__", Unbound._refuse)


class Mismatch(Exception):
    """Two versions of a variable cannot be one run-time value."""


@dataclasses.dataclass
class Node:
    """A value as it was at one moment. A container has the nodes of its items; anything else is an *atom*."""

    value: Any
    items: dict[Any, Node] | None = None
    is_new: bool = False  # whether `value` is only a pattern for a container yet to be made

    def atoms(self) -> Iterator[Node]:
        if self.items is None:
            yield self
        for item in (self.items or {}).values():
            yield from item.atoms()

    def map(self, fn: Callable[[Any, bool], Any], mutable: bool = False) -> Node:
        """The node with each atom replaced by ``fn(atom, whether it is inside a mutable container)``."""
        if self.items is None:
            return Node(fn(self.value, mutable))
        mutable |= not isinstance(self.value, tuple)
        return Node(self.value, {key: item.map(fn, mutable) for key, item in self.items.items()}, self.is_new)

    def realize(self) -> Any:
        """The value, with every mutable container in it set to the contents recorded here."""
        if self.items is None:
            return self.value
        target, items = self.value, {key: item.realize() for key, item in self.items.items()}
        current = _items(target) or {}
        if (
            current.keys() == items.keys()
            and all(current[key] is item for key, item in items.items())
            and not self.is_new
        ):
            return target
        if isinstance(target, tuple):
            return getattr(target, "_make", tuple)(items.values())
        target = copy.copy(target) if self.is_new else target
        if isinstance(target, list):
            target[:] = items.values()
        elif isinstance(target, types.CellType):
            target.cell_contents = items[0]
        else:
            contents = target if isinstance(target, dict) else vars(target)
            contents.clear()
            contents.update(items)
        return target


def _items(x: Any) -> dict[Any, Any] | None:
    if isinstance(x, tuple | list):
        return dict(enumerate(x))
    if isinstance(x, dict):
        return x
    if isinstance(x, types.CellType):
        return {0: x.cell_contents}
    kind = type(x)
    own = kind.__module__.partition(".")[0] not in _OPAQUE_PACKAGES and not hasattr(kind, "_map_leaves")
    if kind is types.SimpleNamespace or (own and not isinstance(x, type)):
        return getattr(x, "__dict__", None)
    return None


def record(x: Any, path: tuple[int, ...] = ()) -> Node:
    items = None if id(x) in path or isinstance(x, enum.Enum) else _items(x)
    return Node(x, items if items is None else {key: record(item, (*path, id(x))) for key, item in items.items()})


@functools.lru_cache(maxsize=1024)
def _rebound_cells(code: types.CodeType) -> set[str]:
    own = {each.argval for each in dis.get_instructions(code) if each.opname == "STORE_DEREF"}
    return own.union(*(_rebound_cells(each) for each in code.co_consts if isinstance(each, types.CodeType)))


def closure_cells(nodes: Iterable[Node]) -> Iterator[tuple[str, types.CellType, bool]]:
    """The bound cells that functions among these values can reach, with their names and whether any is assigned to."""
    pending, seen = list(nodes), set()
    while pending:
        for atom in pending.pop().atoms():
            function = atom.value if isinstance(atom.value, Unbound) else getattr(atom.value, "__wrapped__", atom.value)
            if (
                not isinstance(function, types.FunctionType)
                or function in seen
                or is_internal(function.__code__.co_filename)
            ):
                continue
            seen.add(function)
            for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                if _is_bound(cell):
                    yield name, cell, name in _rebound_cells(function.__code__)
                    pending.append(record(cell.cell_contents))


def _is_bound(cell: types.CellType) -> bool:
    try:
        cell.cell_contents  # noqa: B018
    except ValueError:
        return False
    return True


def join(a: Node, b: Node, atoms: Callable[[Any, Any], Any]) -> Node:
    """The node that has the structure of both, and ``atoms(x, y)`` for each pair of atoms."""
    if a.items is None and b.items is None:
        return Node(atoms(a.value, b.value))
    if a.items is None or b.items is None or type(a.value) is not type(b.value) or a.items.keys() != b.items.keys():
        raise Mismatch(f"{_describe(a)} and {_describe(b)}")
    return Node(
        a.value, {key: join(item, b.items[key], atoms) for key, item in a.items.items()}, a.value is not b.value
    )


def _describe(node: Node) -> str:
    kind = type(node.value).__name__
    if node.items is None:
        return kind if isinstance(node.value, Numeric) else repr(node.value)
    return (
        f"a {kind} of {len(node.items)}"
        if isinstance(node.value, tuple | list)
        else f"a {kind} with the keys {list(node.items)}"
    )


def movable(leaf: Any) -> bool:
    """Whether a leaf can pass through a region. A pointer to registers cannot, since it would lose its bounds."""
    return getattr(leaf, "address_space", None) is not AddressSpace.Register


def moving_leaves(atom: Any) -> list[Any]:
    return [] if isinstance(atom, Unbound) else [leaf for leaf in leaves_of(atom) if movable(leaf)]


def with_leaves(atom: Any, leaves: Iterable[Any]) -> Any:
    fresh = iter(leaves)
    return map_leaves(atom, lambda leaf: next(fresh) if movable(leaf) else leaf)


def unchanged(x: Any, y: Any) -> bool:
    if isinstance(x, Numeric) and isinstance(y, Numeric) and x.is_static() and y.is_static():
        return x.dtype is y.dtype and repr(x.value) == repr(y.value)
    return x is y or (type(x) is type(y) and type(x) in (*NUMBERS, str) and repr(x) == repr(y))


def agree(x: Any, y: Any) -> tuple[Any, Any]:
    """Two atoms as values of one kind. A Python number takes the other's type, if that holds it."""
    if type(x) in NUMBERS and type(y) in NUMBERS:
        return tuple(semantics.unify((x, y)))
    x, y = _adapt(x, y), _adapt(y, x)
    comparable = bool(leaves_of(x)) or hasattr(type(x), "_map_leaves")
    if type(x) in NUMBERS or type(y) in NUMBERS or not comparable or kind_of(x) != kind_of(y):
        raise Mismatch(f"{_describe(Node(x))} and {_describe(Node(y))}")
    return x, y


def _adapt(x: Any, like: Any) -> Any:
    if type(x) not in NUMBERS or not isinstance(like, Numeric):
        return x
    dtype = like.dtype
    holds = dtype.is_float if type(x) is float else dtype(x).value == x and (dtype is not Boolean or type(x) is bool)
    return dtype(x) if holds else literal_type(x)(x)
