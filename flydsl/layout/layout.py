""":class:`Layout`: a shape and a stride, read as a function from coordinates to offsets."""

import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias, overload

from flydsl.errors import LayoutError
from flydsl.layout.coordinates import column_major, coord_of, inner_product, slice_trees
from flydsl.layout.int_tuple import IntTuple, IntTupleLike, has_none, to_integers
from flydsl.layout.leaf import Dynamic, Int
from flydsl.layout.tree import (
    Key,
    Tree,
    check_depth,
    congruent,
    flatten,
    subtree,
    to_tree,
    tree_depth,
    tree_text,
    unwrap,
    wrap,
)
from flydsl.layout.value import Value, is_static

Mode: TypeAlias = tuple[Int, Any]
"""One leaf of a layout, as ``(extent, stride)``."""


class Layout(Value):
    """The function ``L(c) == sum(c[i] * stride[i])`` on the coordinates of ``shape``. It prints as ``shape:stride``.

    Shape and stride are nested alike. Wherever a coordinate has an integer for a nested mode, that integer counts
    through the mode with its first leaf fastest. ``L[i]`` is mode ``i``, and iterating gives the modes. A layout is
    immutable.

    Attributes:
        shape_tree, stride_tree: the shape and the stride as plain nested tuples.

    Raises:
        LayoutError: if ``shape`` and ``stride`` are not nested alike, or a stride is ``None``.
        IndexError: if ``L[i]`` names no mode.

    Example:
        >>> L = fx.make_layout((3, (2, 5)), (1, (15, 3)))
        >>> L(1, (1, 2)), L(1, 5), L(16)
        (IntTuple<22>, IntTuple<22>, IntTuple<22>)
        >>> L[1]
        Layout<(2,5):(15,3)>

    .. picture:: show("(3,(2,5)):(1,(15,3))")
    """

    shape_tree: Tree
    stride_tree: Tree

    def __init__(self, shape: IntTupleLike, stride: IntTupleLike) -> None:
        shape, stride = to_shape(shape), to_tree(stride)
        if not congruent(shape, stride):
            raise LayoutError(f"shape and stride must be nested alike, got {tree_text(shape)} and {tree_text(stride)}")
        if has_none(stride):
            raise LayoutError(f"a stride cannot hold None, got {tree_text(stride)}")
        vars(self).update(shape_tree=shape, stride_tree=stride)

    @property
    def text(self) -> str:
        """The text form, such as ``(3,5):(5,1)``."""
        return f"{tree_text(self.shape_tree)}:{tree_text(self.stride_tree)}"

    @property
    def shape(self) -> IntTuple:
        """The extent of each mode."""
        return IntTuple(self.shape_tree)

    @property
    def stride(self) -> IntTuple:
        """The step of each mode."""
        return IntTuple(self.stride_tree)

    @property
    def rank(self) -> int:
        """The number of top-level modes."""
        return len(wrap(self.shape_tree))

    @property
    def depth(self) -> int:
        """The number of levels of tuples in the shape."""
        return tree_depth(self.shape_tree)

    @property
    def is_static_shape(self) -> bool:
        """Whether no extent is traced."""
        return is_static(self.shape_tree)

    @property
    def is_static_stride(self) -> bool:
        """Whether no stride is traced."""
        return is_static(self.stride_tree)

    def __getitem__(self, key: Key) -> "Layout":
        return from_trees(subtree(self.shape_tree, key), subtree(self.stride_tree, key))

    def __iter__(self) -> Iterator["Layout"]:
        return iter(modes(self))

    @overload
    def __call__(self, *coord: int | Dynamic) -> IntTuple: ...
    @overload
    def __call__(self, *coord: IntTupleLike) -> "IntTuple | Layout": ...
    def __call__(self, *coord: IntTupleLike) -> "IntTuple | Layout":
        """Apply the layout to ``coord``, as :func:`crd2idx` does, or slice it there, as :func:`slice` does.

        Returns:
            An offset, or if the coordinate holds a ``None`` the layout of those modes.

        Raises:
            LayoutError: if ``coord`` is not nested as the shape is.
        """
        tree = call_coord(coord, self.shape_tree)
        if has_none(tree):
            shape, stride, _ = slice_trees(tree, self.shape_tree, self.stride_tree)
            return from_trees(shape, stride)
        return IntTuple(inner_product(tree, self.shape_tree, self.stride_tree))

    def get_hier_coord(self, index: IntTupleLike) -> IntTuple:
        """The coordinate of the offset ``index``, nested like the shape: ``idx2crd(index, self)``."""
        return IntTuple(coord_of(to_tree(index), self.shape_tree, self.stride_tree))

    def get_flat_coord(self, index: IntTupleLike) -> IntTuple:
        """The coordinate of the offset ``index``: :meth:`get_hier_coord`, flattened."""
        coord = self.get_hier_coord(index)
        return coord if coord.is_leaf else IntTuple(flatten(coord.tree))

    def get_1d_coord(self, index: IntTupleLike) -> IntTuple:
        """The coordinate of the offset ``index``: :meth:`get_hier_coord`, folded into one column-major integer."""
        coord = self.get_hier_coord(index).tree
        return IntTuple(inner_product(coord, self.shape_tree, column_major(self.shape_tree)))


def make_layout(shape: IntTupleLike, stride: IntTupleLike = None) -> Layout:
    """The :class:`Layout` ``shape:stride``.

    Args:
        shape: an extent, or nested tuples of extents. In a kernel or a jit function they may be run-time integers.
        stride: nested as ``shape`` is. By default the layout is compact and column-major, so that ``L(i) == i``.

    Returns:
        A layout, which is static if all its extents and strides are.

    Raises:
        LayoutError: if the two are not nested alike, or an extent is negative.
        TypeError: if an extent or a stride is a float or a ``bool``.

    Example:
        >>> fx.make_layout((2, 3))
        Layout<(2,3):(1,2)>
        >>> show(fx.make_layout((2, 3), (3, 1)))  # row-major
        (2,3):(3,1)
            0 1 2
        0 | 0 1 2
        1 | 3 4 5
    """
    return Layout(shape, column_major(to_shape(shape)) if stride is None else stride)


def to_shape(shape: IntTupleLike) -> Tree:
    """``to_tree(shape)``, checked to hold only extents."""
    tree = to_integers(shape, "a shape")
    if any(type(extent) is int and extent < 0 for extent in flatten(tree)):
        raise LayoutError(f"an extent cannot be negative, got the shape {tree_text(tree)}")
    return tree


def call_coord(arguments: tuple[Any, ...], shape: Tree) -> Tree:
    """The coordinate meant by ``layout(*arguments)``: one argument per mode, or one for the whole layout."""
    coord = to_tree(arguments)
    if len(coord) != 1:
        return coord
    only_mode = type(shape) is tuple and len(shape) == 1 and len(wrap(coord[0])) != 1
    return coord if only_mode else coord[0]


def from_trees(shape: Tree, stride: Tree) -> Layout:
    """The layout of two raw trees that are known to be valid, such as parts of another layout."""
    layout = object.__new__(Layout)
    vars(layout).update(shape_tree=shape, stride_tree=stride)
    return layout


def remembered(function: Callable[[Layout, Layout], Layout]) -> Callable[[Layout, Layout], Layout]:
    """``function`` with its results kept for static layouts, of which an unrolled loop asks the same at every step."""

    @functools.lru_cache(maxsize=4096)
    def of_trees(*trees: Tree) -> Layout:
        return function(from_trees(*trees[:2]), from_trees(*trees[2:]))

    @functools.wraps(function)
    def of_layouts(a: Layout, b: Layout) -> Layout:
        trees = a.shape_tree, a.stride_tree, b.shape_tree, b.stride_tree
        return of_trees(*trees) if is_static(trees) else function(a, b)

    return of_layouts


UNIT = from_trees(1, 0)
"""``1:0``, the layout of a single element."""


def modes(layout: Layout) -> list[Layout]:
    """The top-level modes of ``layout``. A leaf is its own only mode."""
    return list(map(from_trees, wrap(layout.shape_tree), wrap(layout.stride_tree)))


def concat(*layouts: Layout) -> Layout:
    """The layout whose modes are ``layouts``: ``concat(A, B)(i, j) == A(i) + B(j)``."""
    shape = tuple(layout.shape_tree for layout in layouts)
    check_depth(tree_depth(shape))
    return from_trees(shape, tuple(layout.stride_tree for layout in layouts))


def join(layouts: Iterable[Layout]) -> Layout:
    """:func:`concat`, except that a single layout is not wrapped and none at all gives ``1:0``."""
    parts = list(layouts) or [UNIT]
    return parts[0] if len(parts) == 1 else concat(*parts)


def flat_modes(layout: Layout) -> list[Mode]:
    """The leaves of ``layout``, left to right."""
    return list(zip(flatten(layout.shape_tree), flatten(layout.stride_tree), strict=True))


def from_flat_modes(leaves: Iterable[Mode]) -> Layout:
    """The flat layout with these leaves. A single one is not wrapped, and none at all gives ``1:0``."""
    extents, strides = zip(*(list(leaves) or [(1, 0)]), strict=True)
    is_valid = {*map(type, extents + strides)} == {int} and min(extents) >= 0  # as nearly all are
    return (from_trees if is_valid else Layout)(unwrap(extents), unwrap(strides))


def mode_text(mode: Mode) -> str:
    """The text form of one leaf, such as ``4:2``."""
    return from_trees(*mode).text
