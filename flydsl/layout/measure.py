"""Questions about a tuple, a layout or a tensor: its shape, its rank and how far it reaches."""

from functools import reduce
from typing import TypeAlias

from flydsl.keywords import also_keyword
from flydsl.layout.coordinates import inner_product
from flydsl.layout.int_tuple import IntTuple, IntTupleLike, int_tuple_product
from flydsl.layout.layout import Layout, flat_modes
from flydsl.layout.leaf import add
from flydsl.layout.tile import Tile, TileLike, to_tiler
from flydsl.layout.tree import Tree, add_coords, map_tree, product, to_tree, tree_depth, wrap
from flydsl.layout.view import LayoutLike, View, has_layout, outer_layout

Shaped: TypeAlias = IntTupleLike | TileLike | LayoutLike  # all that has a shape


def shape_of(x: Shaped) -> Tree:
    """The raw shape of a layout, a tensor or a tile. A tuple is its own shape."""
    if isinstance(x, Tile):
        return map_tree(lambda mode: None if mode is None else product(mode.shape_tree), to_tiler(x))
    return outer_layout(x).shape_tree if has_layout(x) else to_tree(x)


@also_keyword(layout="x")
def get_shape(x: Shaped) -> IntTuple:
    """The shape of the layout or tensor ``x``. A tuple is its own shape.

    Returns:
        An :class:`IntTuple`, whose ``.unpack()`` gives a Python tuple.

    Example:
        >>> fx.get_shape(fx.make_layout((3, (2, 5))))
        IntTuple<(3,(2,5))>
    """
    return IntTuple(shape_of(x))


@also_keyword(layout="x")
def get_stride(x: Layout | View) -> IntTuple:
    """The stride of the layout or tensor ``x``.

    Returns:
        An :class:`IntTuple` that is nested as the shape is.

    Raises:
        TypeError: if the layout is composed, and so has none.

    Example:
        >>> fx.get_stride(fx.make_layout((3, (2, 5))))
        IntTuple<(1,(3,6))>
    """
    if not has_layout(x):
        raise TypeError(f"expected a layout or a tensor, got {x!r}")
    return (x.layout if isinstance(x, View) else x).stride


@also_keyword(int_or_tuple="x")
def rank(x: Shaped) -> int:
    """The number of top-level modes of the tuple, layout or tensor ``x``: 1 for a leaf.

    Returns:
        A Python ``int``, even if the extents are run-time values.

    Example:
        >>> fx.rank((3, (2, 5))), fx.rank(8)
        (2, 1)
    """
    return len(wrap(shape_of(x)))


@also_keyword(int_or_tuple="x")
def depth(x: Shaped) -> int:
    """The number of levels of tuples in the shape of ``x``: 0 for a leaf.

    Returns:
        A Python ``int``, even if the extents are run-time values.

    Example:
        >>> fx.depth((3, (2, 5))), fx.depth(8)
        (2, 0)
    """
    return tree_depth(shape_of(x))


@also_keyword(int_tuple="x")
def size(x: Shaped) -> IntTuple:
    """The number of coordinates of the shape, layout or tensor ``x``: the product of its extents.

    Returns:
        An :class:`IntTuple` of one leaf, which takes part in arithmetic and comparisons. ``.unpack()`` gives the Python
        ``int``, or the run-time integer.

    Example:
        >>> n = fx.size(fx.make_layout((3, (2, 5))))
        >>> n, n.unpack(), n // 2
        (IntTuple<30>, 30, 15)
    """
    return int_tuple_product(shape_of(x))


def coshape(layout: LayoutLike) -> IntTuple:
    """``1 + sum((extent - 1) * stride)`` over the modes of ``layout``, for each component of the codomain.

    A composed layout is measured by its outer layout.

    Returns:
        An :class:`IntTuple`, which is one leaf if the strides are integers.

    Example:
        >>> fx.coshape(fx.make_layout((4, 8), (fx.E(0), 2 * fx.E(1))))
        IntTuple<(4,15)>
    """
    reaches = (inner_product(extent - 1, extent, stride) for extent, stride in flat_modes(outer_layout(layout)))
    return IntTuple(map_tree(lambda reach: add(reach, 1), reduce(add_coords, reaches, 0)))


def coprofile(layout: LayoutLike) -> IntTuple:
    """The zero of the codomain of ``layout``: nested like :func:`coshape`, and filled with zeros.

    Returns:
        An :class:`IntTuple`, which is a single 0 if the strides are integers.

    Example:
        >>> fx.coprofile(fx.make_identity_layout((4, 8))), fx.coprofile(fx.make_layout((4, 8)))
        (IntTuple<(0,0)>, IntTuple<0>)
    """
    plain = outer_layout(layout)
    return IntTuple(inner_product(0, plain.shape_tree, plain.stride_tree))


def cosize(layout: LayoutLike) -> IntTuple:
    """``size(coshape(layout))``. If no stride is negative, that is one past the largest offset.

    Returns:
        An :class:`IntTuple` of one leaf, as from :func:`size`.

    Example:
        >>> padded = fx.make_layout((4, 8), (9, 1))
        >>> fx.size(padded), fx.cosize(padded)
        (IntTuple<32>, IntTuple<35>)
    """
    return size(coshape(layout))
