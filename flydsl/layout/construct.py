"""Layouts built from a shape, from an order of its modes, or after another layout."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from flydsl.errors import LayoutError
from flydsl.layout.compose import compose
from flydsl.layout.coordinates import column_major, parts_under
from flydsl.layout.int_tuple import IntTupleLike, ceil_div, to_integers
from flydsl.layout.inverse import right_inverse
from flydsl.layout.layout import Layout, concat, flat_modes, modes, to_shape
from flydsl.layout.leaf import Int, is_const, mul
from flydsl.layout.tiling import blocked_product, raked_product, tiled_product
from flydsl.layout.tree import E, Tree, flatten, product, tree_text, unflatten, wrap
from flydsl.layout.view import LayoutLike, LayoutT, outer_layout, plain_layout


def _compact_strides(parts: Sequence[Tree], keys: Sequence[Any]) -> list[Tree]:
    """Strides that start each part after all those with a smaller key, column-major inside it."""
    strides: list[Tree] = [None] * len(parts)
    first: Int = 1
    previous: tuple[Tree, ...] = ()
    for _, group in groupby(sorted(range(len(parts)), key=keys.__getitem__), key=keys.__getitem__):
        first, tied = mul(first, product(previous)), list(group)
        for i in tied:
            strides[i] = column_major(parts[i], first)
        previous = tuple(parts[i] for i in tied)
    return strides


def make_ordered_layout(shape: IntTupleLike, order: IntTupleLike) -> Layout:
    """The compact layout in which a mode's stride is the product of the sizes of all modes with a smaller ``order``.

    Args:
        shape: the extents.
        order: a number for each mode, the smallest for the fastest. So ``(0, 1)`` is column-major and ``(1, 0)`` is
            row-major. One number may cover a nested mode, which is then column-major inside. Run-time numbers sort
            last, by position.

    Returns:
        A layout of ``shape`` that takes each offset below its size once.

    Raises:
        LayoutError: if ``order`` is not nested as ``shape`` is.

    Example:
        >>> fx.make_ordered_layout((4, 8), (1, 0))
        Layout<(4,8):(8,1)>
        >>> fx.make_ordered_layout((2, 3, 4), (2, 0, 1))
        Layout<(2,3,4):(12,1,3)>
    """
    shape, order = to_shape(shape), to_integers(order, "an order")
    try:
        parts = parts_under(order, shape, wildcard=False)
    except LayoutError:
        raise LayoutError(f"the order {tree_text(order)} does not fit the shape {tree_text(shape)}") from None
    keys = [(0, key) if type(key) is int else (1, i) for i, key in enumerate(flatten(order))]
    return Layout(shape, unflatten(_compact_strides(parts, keys), order))


def make_identity_layout(shape: IntTupleLike) -> Layout:
    """The layout ``R(c) == c`` on ``shape``, which maps to coordinates, not offsets. Each stride is a :class:`Basis`.

    Tile it as you tile the data, and a thread can tell which of its elements lie outside the matrix.

    Returns:
        A layout for :func:`make_view`. :func:`make_identity_tensor` takes both steps.

    Raises:
        LayoutError: if an extent is negative.

    Example:
        >>> tiles = fx.flat_divide(fx.make_identity_layout((5, 6)), (4, 4))
        >>> tiles
        Layout<(4,4,2,2):(1E0,1E1,4E0,4E1)>
        >>> tiles(2, 1, 1, 0)  # element (2, 1) of tile (1, 0)
        IntTuple<(6,1)>
    """

    def bases(tree: Tree, path: tuple[int, ...]) -> Tree:
        return tuple(bases(part, (*path, i)) for i, part in enumerate(tree)) if type(tree) is tuple else E(path)

    shape = to_shape(shape)
    return Layout(shape, bases(shape, ()))


def make_layout_like(ref: LayoutLike) -> Layout:
    """The compact layout of the shape of ``ref`` whose strides are in the same order as those of ``ref``.

    Strides that are not static integers come last. Ties go by position, so no two coordinates share an offset.

    Returns:
        A plain layout, even if ``ref`` is a tensor or is swizzled.

    Example:
        >>> fx.make_layout_like(fx.make_layout((4, 8), (1000, 2)))
        Layout<(4,8):(8,1)>
    """
    layout = outer_layout(ref)
    keys = [
        (0, stride, not is_const(extent, 1), i) if type(stride) is int else (1, i)
        for i, (extent, stride) in enumerate(flat_modes(layout))
    ]
    return Layout(layout.shape_tree, unflatten(_compact_strides(flatten(layout.shape_tree), keys), layout.shape_tree))


def make_fragment_layout_like(tensor: LayoutLike) -> Layout:
    """The compact layout for a copy of ``tensor`` in registers.

    Mode 0, the values of one instruction, comes first and is column-major. The others keep the order of their strides:
    ``R == tiled_product(make_layout(shape of mode 0), make_layout_like(other modes))``.

    Returns:
        A plain, static layout of the same size.

    Raises:
        LayoutError: if the shape is not static.

    Example:
        >>> fx.make_fragment_layout_like(fx.make_layout((4, 2, 3), (100, 1000, 1)))
        Layout<(4,2,3):(1,12,4)>
    """
    layout = outer_layout(tensor)
    if not layout.is_static_shape:
        raise LayoutError(f"a fragment needs a static shape, got {tree_text(layout.shape_tree)}; take a tile first")
    if layout.rank <= 1:
        return make_ordered_layout(layout.shape_tree, 0)
    values, *others = modes(layout)
    return tiled_product(make_ordered_layout(values.shape_tree, 0), make_layout_like(concat(*others)))


def tile_to_shape(block: LayoutT, trg_shape: IntTupleLike, ord_shape: IntTupleLike) -> LayoutT:
    """Repeat ``block`` until it covers a shape.

    ``R == blocked_product(block, make_ordered_layout(ceil_div(trg_shape, shape(block)), ord_shape))``.

    Args:
        block: the layout to repeat. It may be swizzled.
        trg_shape: the shape to cover. It may have more modes than ``block``.
        ord_shape: the order in which the copies are laid out, as for :func:`make_ordered_layout`.

    Returns:
        The same kind of object as ``block``, with a mode for each mode of ``trg_shape``.

    Raises:
        LayoutError: if ``block`` has more modes than ``trg_shape``.

    Example:
        >>> show(fx.tile_to_shape(fx.make_layout((2, 2), (2, 1)), (4, 6), (1, 0)))
        ((2,2),(2,3)):((2,12),(1,4))
             0  1  2  3  4  5
        0 |  0  1  4  5  8  9
        1 |  2  3  6  7 10 11
        2 | 12 13 16 17 20 21
        3 | 14 15 18 19 22 23
    """
    layout, target = outer_layout(block), to_shape(trg_shape)
    if layout.rank > len(wrap(target)):
        raise LayoutError(f"the block {layout.text} has more modes than the target shape {tree_text(target)}")
    counts = ceil_div(tuple(map(product, wrap(target))), tuple(map(product, wrap(layout.shape_tree))))
    return blocked_product(block, make_ordered_layout(counts, ord_shape))


def make_layout_tv(thr_layout: Layout, val_layout: Layout) -> tuple[tuple[int, ...], Layout]:
    """The thread-value (TV) layout for a grid of threads that each hold a block of values.

    With ``P = raked_product(thr_layout, val_layout)``, the law is ``P(layout_tv(t, v)) == t + size(thr_layout) * v``.

    Args:
        thr_layout: maps a place in the grid to a thread.
        val_layout: maps a place in a thread's block to a value.

    Returns:
        ``(tiler_mn, layout_tv)``, the shape of the tile that the threads cover, and the layout from ``(thread, value)``
        to a column-major index in that tile.

    Raises:
        LayoutError: if a layout is not static, or does not number 0, 1, 2, ... once each.

    Example:
        >>> fx.make_layout_tv(fx.make_ordered_layout((4, 4), (1, 0)), fx.make_ordered_layout((1, 4), (1, 0)))
        ((4, 16), Layout<((4,4),4):((16,1),4)>)

    .. picture:: show("((4,4),4):((16,1),4)", tile=(4, 16))
    """
    threads, values = (plain_layout(x, "make_layout_tv") for x in (thr_layout, val_layout))
    for layout in (threads, values):
        if not layout.is_static:
            raise LayoutError(f"make_layout_tv needs static layouts, got {layout.text}")
        if product(right_inverse(layout).shape_tree) != product(layout.shape_tree):
            raise LayoutError(f"make_layout_tv needs layouts that number 0, 1, 2, ... once each, got {layout.text}")
    tile = raked_product(threads, values)
    counts = (product(threads.shape_tree), product(values.shape_tree))
    return tuple(map(product, wrap(tile.shape_tree))), compose(right_inverse(tile), make_ordered_layout(counts, 0))
