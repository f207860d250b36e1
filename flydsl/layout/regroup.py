"""Picking, grouping and adding the top-level modes of a tuple, a layout or a tensor."""

from collections.abc import Callable, Sequence
from typing import Any, overload

from flydsl.keywords import also_keyword
from flydsl.layout.int_tuple import IntTuple, IntTupleLike
from flydsl.layout.layout import Layout
from flydsl.layout.tree import Tree, mode_of, subtree, to_path, to_static_int, to_tree, tree_text, unwrap, wrap
from flydsl.layout.view import LayoutLike, LayoutT, has_layout, transform


def _rearrange(x: IntTupleLike | LayoutLike, fn: Callable[[Tree], Tree]) -> Any:
    """Apply ``fn`` to a tuple, or to both the shape and the stride of anything that has a layout."""
    if has_layout(x):
        return transform(x, lambda layout: Layout(fn(layout.shape_tree), fn(layout.stride_tree)))
    return IntTuple(fn(to_tree(x)))


def _split(tree: Tree, begin: int, end: int) -> tuple[Tree, Tree, Tree]:
    """The modes before ``begin``, those from ``begin`` up to ``end``, and the others."""
    parts = wrap(tree)
    begin, end = to_static_int(begin, "begin"), to_static_int(end, "end")
    stop = len(parts) if end == -1 else end
    if not 0 <= begin < stop <= len(parts):
        raise IndexError(f"[{begin}, {end}) is not a range of modes of {tree_text(tree)}, which has rank {len(parts)}")
    return parts[:begin], parts[begin:stop], parts[stop:]


@overload
def get_(x: LayoutT, mode: int | Sequence[int]) -> LayoutT: ...
@overload
def get_(x: IntTupleLike, mode: int | Sequence[int]) -> IntTuple: ...
@also_keyword(int_tuple="x")
def get_(x: IntTupleLike | LayoutLike, mode: int | Sequence[int]) -> IntTuple | LayoutLike:
    """The part of the tuple, layout or tensor ``x`` at ``mode``, which is an index or a path of them.

    Returns:
        The same kind of object as ``x``.

    Raises:
        IndexError: if there is no such mode.

    Example:
        >>> fx.get_(fx.make_layout((3, (2, 5))), [1, 0])
        Layout<2:3>
    """
    return _rearrange(x, lambda tree: subtree(tree, mode))


@overload
def take(x: LayoutT, begin: int, end: int) -> LayoutT: ...
@overload
def take(x: IntTupleLike, begin: int, end: int) -> IntTuple: ...
@also_keyword(int_tuple="x")
def take(x: IntTupleLike | LayoutLike, begin: int, end: int) -> IntTuple | LayoutLike:
    """The modes of ``x`` from ``begin`` up to ``end``, where -1 means the rank. A single mode is not wrapped.

    Returns:
        The same kind of object as ``x``.

    Raises:
        IndexError: if the range is empty, or passes the last mode.

    Example:
        >>> fx.take(fx.make_layout((2, 3, 4, 5)), 1, 3)
        Layout<(3,4):(2,6)>
    """
    return _rearrange(x, lambda tree: unwrap(_split(tree, begin, end)[1]))


@overload
def select(x: LayoutT, indices: Sequence[int]) -> LayoutT: ...
@overload
def select(x: IntTupleLike, indices: Sequence[int]) -> IntTuple: ...
@also_keyword(int_tuple="x")
def select(x: IntTupleLike | LayoutLike, indices: Sequence[int]) -> IntTuple | LayoutLike:
    """The modes of ``x`` at ``indices``, in that order. A single mode is not wrapped.

    ``select(T, [1, 0])[j, i] == T[i, j]``, so this transposes a tensor without moving data. To choose between two
    values, use :func:`where`.

    Returns:
        The same kind of object as ``x``.

    Raises:
        IndexError: if there is no such mode.

    Example:
        >>> fx.select(fx.make_layout((4, 8), (8, 1)), [1, 0])
        Layout<(8,4):(1,8)>
    """
    return _rearrange(x, lambda tree: unwrap(mode_of(tree, mode) for mode in to_path(indices)))


@overload
def group(x: LayoutT, begin: int, end: int) -> LayoutT: ...
@overload
def group(x: IntTupleLike, begin: int, end: int) -> IntTuple: ...
@also_keyword(int_tuple="x")
def group(x: IntTupleLike | LayoutLike, begin: int, end: int) -> IntTuple | LayoutLike:
    """``x`` with the modes from ``begin`` up to ``end`` nested into one, so that ``R(i) == x(i)``. -1 means the rank.

    Returns:
        The same kind of object as ``x``.

    Raises:
        IndexError: if the range is empty, or passes the last mode.

    Example:
        >>> fx.group(fx.make_layout((2, 3, 4, 5)), 1, 3)
        Layout<(2,(3,4),5):(1,(2,6),24)>
    """

    def nest(tree: Tree) -> Tree:
        before, inside, after = _split(tree, begin, end)
        return (*before, inside, *after)

    return _rearrange(x, nest)


def _extend(base: IntTupleLike | LayoutLike, elem: IntTupleLike | Layout, n: int | None, *, front: bool) -> Any:
    def extend(tree: Tree, mode: Tree) -> Tree:
        parts = wrap(tree)
        count = 1 if n is None else to_static_int(n, "n") - len(parts)
        if count <= 0:
            return tree
        return (mode,) * count + parts if front else parts + (mode,) * count

    if not has_layout(base):
        return IntTuple(extend(to_tree(base), to_tree(elem)))
    if not isinstance(elem, Layout):
        raise TypeError(f"a mode added to a layout must be a plain layout, got {elem!r}")
    return transform(
        base, lambda x: Layout(extend(x.shape_tree, elem.shape_tree), extend(x.stride_tree, elem.stride_tree))
    )


@overload
def append(base: LayoutT, elem: IntTupleLike | Layout, *, n: int | None = None) -> LayoutT: ...
@overload
def append(base: IntTupleLike, elem: IntTupleLike | Layout, *, n: int | None = None) -> IntTuple: ...
def append(
    base: IntTupleLike | LayoutLike, elem: IntTupleLike | Layout, *, n: int | None = None
) -> IntTuple | LayoutLike:
    """``base`` with ``elem`` as a new last mode: ``R(c..., j) == base(c...) + elem(j)``.

    Args:
        base: a tuple, a layout or a tensor.
        elem: a tuple if ``base`` is one, and otherwise a plain layout.
        n: if given, copies of ``elem`` are added until the rank is ``n``.

    Returns:
        The same kind of object as ``base``.

    Raises:
        TypeError: if a mode for a layout is not a plain layout.

    Example:
        >>> fx.append(fx.make_layout((4, 8)), fx.make_layout(3, 32)), fx.append(8, 1, n=3)
        (Layout<(4,8,3):(1,4,32)>, IntTuple<(8,1,1)>)
    """
    return _extend(base, elem, n, front=False)


@overload
def prepend(base: LayoutT, elem: IntTupleLike | Layout, *, n: int | None = None) -> LayoutT: ...
@overload
def prepend(base: IntTupleLike, elem: IntTupleLike | Layout, *, n: int | None = None) -> IntTuple: ...
def prepend(
    base: IntTupleLike | LayoutLike, elem: IntTupleLike | Layout, *, n: int | None = None
) -> IntTuple | LayoutLike:
    """``base`` with ``elem`` as a new first mode: ``R(j, c...) == elem(j) + base(c...)``.

    If ``n`` is given, copies of ``elem`` are added until the rank is ``n``. Types and errors are as for :func:`append`.

    Returns:
        The same kind of object as ``base``.

    Example:
        >>> fx.prepend(fx.make_layout((4, 8)), fx.make_layout(3, 32))
        Layout<(3,4,8):(32,1,4)>
    """
    return _extend(base, elem, n, front=True)
