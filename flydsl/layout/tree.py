"""Nested tuples of leaves: the raw form in which the algebra computes.

A *tree* is a leaf or a plain ``tuple`` of trees. A leaf is an ``int``, a traced integer, the wildcard ``None`` or a
:class:`Basis`. :func:`to_tree` is the one door from user input to this form.
"""

import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import zip_longest
from typing import Any, SupportsIndex, TypeAlias

from flydsl.errors import LayoutError
from flydsl.layout.leaf import Int, add, is_const, is_traced, mul
from flydsl.layout.value import Value

Tree: TypeAlias = Any
"""A leaf, or a plain nested ``tuple`` of leaves. Its nesting is known only while tracing."""

Key: TypeAlias = SupportsIndex | Sequence[SupportsIndex] | slice
"""A mode, a path of modes, or a Python slice of the modes."""

MAX_DEPTH = 64
"""The deepest nesting of a tuple, a layout or a tile."""


class TreeValue(Value):
    """A value that is nothing but one tree, and converts to it."""

    tree: Tree

    @property
    def rank(self) -> int:
        """The number of top-level modes, which is 1 for a leaf."""
        return len(wrap(self.tree))

    @property
    def depth(self) -> int:
        """The number of levels of tuples, which is 0 for a leaf."""
        return tree_depth(self.tree)


class Basis(Value):
    """A stride that adds ``value`` to one component of a coordinate. It prints as ``4E1``, which adds 4 to component 1.

    A layout with such strides maps to coordinates instead of offsets.

    Args:
        value: the step.
        modes: the component, or the path to it in a nested coordinate.

    Raises:
        LayoutError: if the path is empty, or has a negative mode.

    Example:
        >>> fx.make_layout((3, 5), (fx.Basis(2, 1), fx.Basis(1, 0)))(1, 4)  # (i, j) to (j, 2 * i)
        IntTuple<(4,2)>
    """

    value: Int
    path: tuple[int, ...]

    def __init__(self, value: Int, modes: int | Sequence[int]) -> None:
        path = to_path(modes)
        if not path or min(path) < 0:
            raise LayoutError(f"a Basis needs one or more non-negative modes, got {list(path)}")
        vars(self).update(value=to_int(value, "the value of a Basis"), path=path)

    @property
    def modes(self) -> list[int]:
        """The path of the component, outermost mode first."""
        return list(self.path)

    @property
    def text(self) -> str:
        """The value, then ``E`` and a mode for each step of the path: ``4E1E0``."""
        return tree_text(self.value) + "".join(f"E{mode}" for mode in self.path)

    def __repr__(self) -> str:
        return self.text

    def __mul__(self, factor: Int) -> "Basis":
        return Basis(mul(self.value, to_int(factor, "the factor of a Basis")), self.path)

    __rmul__ = __mul__


def E(*modes: int | Sequence[int]) -> Basis | int:
    """The unit :class:`Basis` at the path ``modes``: ``E(0, 1) == E([0, 1]) == Basis(1, [0, 1])``, and ``E() == 1``.

    Returns:
        A :class:`Basis`, or with no modes the integer 1.

    Raises:
        LayoutError: if a mode is negative.

    Example:
        >>> fx.make_layout((3, 5), (fx.E(0), 4 * fx.E(1)))
        Layout<(3,5):(1E0,4E1)>
    """
    path = flatten(to_tree(modes))
    return Basis(1, path) if path else 1


def to_tree(x: object, level: int = 0) -> Tree:
    """The raw form of an ``IntTuple``, a nested list or tuple, or a leaf. Static scalars become ints."""
    if type(x) is int or x is None:
        return x
    if isinstance(x, tuple | list):
        check_depth(level + 1)
        return tuple([part if type(part) is int else to_tree(part, level + 1) for part in x])
    if isinstance(x, TreeValue):
        return to_tree(x.tree, level)
    if is_traced(x):
        traced: Int = x
        return int(traced) if traced.is_static() else traced._plain()
    if isinstance(x, Basis):
        return x
    if isinstance(x, bool) or not hasattr(x, "__index__"):
        hint = "; write None for `:`" if x is Ellipsis or isinstance(x, slice) else ""
        raise TypeError(f"a leaf must be an integer, None or a Basis, got {x!r} ({type(x).__name__}){hint}")
    return operator.index(x)


def to_int(x: object, what: str) -> Int:
    """``x`` as an ``int`` or a traced integer. ``what`` names it in the error."""
    leaf = to_tree(x)
    if type(leaf) is not int and not is_traced(leaf):
        raise TypeError(f"{what} must be an integer, got {tree_text(leaf)}")
    return leaf


def to_static_int(x: object, what: str) -> int:
    """``x`` as an ``int``. ``what`` names it in the error."""
    leaf = to_tree(x)
    if type(leaf) is not int:
        raise TypeError(f"{what} must be a static integer, got {tree_text(leaf)}")
    return leaf


def to_path(modes: object) -> tuple[int, ...]:
    """A mode number, or a sequence of them, as a tuple of ints."""
    return tuple(to_static_int(mode, "a mode number") for mode in wrap(to_tree(modes)))


def check_depth(levels: int) -> None:
    """Refuse nesting deeper than :data:`MAX_DEPTH`."""
    if levels > MAX_DEPTH:
        raise LayoutError(f"tuples, layouts and tiles nest at most {MAX_DEPTH} levels deep")


def tree_text(tree: Tree) -> str:
    """The text form of a tree: ``(3,(*,?{i64 div=8}))``."""
    if type(tree) is tuple:
        return f"({','.join(map(tree_text, tree))})"
    if tree is None:
        return "*"
    if is_traced(tree):
        facts = ["i64"] if tree.width == 64 else []
        facts += [f"div={tree.divisibility}"] if tree.divisibility > 1 else []
        return f"?{{{' '.join(facts)}}}" if facts else "?"
    return str(tree)


def wrap(tree: Tree) -> tuple[Tree, ...]:
    """The top-level modes of ``tree``. A leaf is its own only mode."""
    return tree if type(tree) is tuple else (tree,)


def unwrap(parts: Iterable[Tree]) -> Tree:
    """The tuple of ``parts``, or the part itself when there is just one."""
    parts = tuple(parts)
    return parts[0] if len(parts) == 1 else parts


def flatten(tree: Tree) -> tuple[Any, ...]:
    """The leaves of ``tree``, left to right."""
    if type(tree) is not tuple:
        return (tree,)
    leaves: list[Any] = []
    for part in tree:
        if type(part) is tuple:
            leaves += flatten(part)
        else:
            leaves.append(part)
    return tuple(leaves)


def unflatten(parts: Iterable[Tree], like: Tree) -> Tree:
    """``like`` with its leaves replaced by ``parts``, in order: ``unflatten(flatten(t), t) == t``."""
    supply = iter(parts)
    return map_tree(lambda _: next(supply), like)


def map_tree(fn: Callable[[Any], Tree], tree: Tree) -> Tree:
    """``tree`` with ``fn`` applied to each leaf, left to right."""
    return tuple([map_tree(fn, part) for part in tree]) if type(tree) is tuple else fn(tree)


def tree_depth(tree: Tree) -> int:
    """The number of levels of tuples, which is 0 for a leaf."""
    return 1 + max(map(tree_depth, tree), default=0) if type(tree) is tuple else 0


def congruent(a: Tree, b: Tree) -> bool:
    """Whether two trees are nested alike."""
    if type(a) is tuple and type(b) is tuple:
        return len(a) == len(b) and all(map(congruent, a, b))
    return type(a) is not tuple and type(b) is not tuple


def product(tree: Tree) -> Int:
    """The product of all leaves."""
    return reduce(mul, map(product, tree), 1) if type(tree) is tuple else tree


def mode_of(tree: Tree, mode: int) -> Tree:
    """Top-level mode number ``mode``, counted from the end if negative."""
    parts = wrap(tree)
    if not -len(parts) <= mode < len(parts):
        raise IndexError(f"mode {mode} is out of range for {tree_text(tree)}, which has rank {len(parts)}")
    return parts[mode]


def subtree(tree: Tree, key: Key) -> Tree:
    """The part of ``tree`` that ``key`` names: a mode, a path of modes, or a Python slice of the modes."""
    if isinstance(key, slice):
        return wrap(tree)[key]
    return reduce(mode_of, to_path(key), tree)


def coord_at(path: Sequence[int], value: Int) -> Tree:
    """The shortest coordinate that holds ``value`` at ``path`` and zero elsewhere."""
    for mode in reversed(path):
        value = (0,) * mode + (value,)
    return value


def add_coords(a: Tree, b: Tree) -> Tree:
    """The sum of two offsets or two coordinates. The int 0 and missing trailing modes stand for zeros."""
    if type(a) is not tuple and type(b) is not tuple:
        return a + b if type(a) is int and type(b) is int else add(a, b)
    if type(a) is tuple and type(b) is tuple:
        return tuple([add_coords(x, y) for x, y in zip_longest(a, b, fillvalue=0)])
    if is_const(a, 0) or is_const(b, 0):
        return a if type(a) is tuple else b
    raise LayoutError(f"cannot add an offset and a coordinate: {tree_text(a)} + {tree_text(b)}")
