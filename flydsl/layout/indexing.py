"""Evaluating a layout at a coordinate, going back from an offset, and fixing some of its modes."""

from typing import overload

from flydsl.layout.composed import ComposedLayout, offset_of, slice_and_offset
from flydsl.layout.coordinates import parts_under
from flydsl.layout.int_tuple import IntTuple, IntTupleLike
from flydsl.layout.layout import Layout, from_trees, join
from flydsl.layout.swizzle import CoordSwizzle, Swizzle
from flydsl.layout.tree import to_tree, unwrap
from flydsl.layout.view import LayoutLike, LayoutT, View, has_layout, plain_layout, transform


def crd2idx(crd: IntTupleLike, layout: LayoutLike | Swizzle | CoordSwizzle) -> IntTuple:
    """``layout(crd)``: the inner product of a coordinate and the stride.

    Args:
        crd: a coordinate. An integer given for a nested mode is split with the first mode fastest, and no modulo is
            taken on the last part.
        layout: a layout, a composed layout, a swizzle or a tensor.

    Returns:
        An offset, or a coordinate if the strides are bases.

    Raises:
        LayoutError: if ``crd`` is not nested as the shape is.

    Example:
        >>> L = fx.make_layout((4, 8), (8, 1))
        >>> fx.crd2idx((1, 2), L), fx.crd2idx(9, L)
        (IntTuple<10>, IntTuple<10>)
    """
    if isinstance(layout, View):
        return IntTuple(offset_of(crd, layout.layout, layout._widen))
    return IntTuple(offset_of(crd, layout))


def idx2crd(index: IntTupleLike, layout: LayoutLike) -> IntTuple:
    """The coordinate at the offset ``index``. Its leaves are ``(index // stride) % extent``, nested like the shape.

    For a compact layout, ``crd2idx(idx2crd(i, L), L) == i``.

    Returns:
        An :class:`IntTuple`, whose ``.unpack()`` gives a Python tuple.

    Raises:
        TypeError: if ``layout`` is composed.

    Example:
        >>> fx.idx2crd(22, fx.make_layout((3, (2, 5)), (1, (15, 3))))
        IntTuple<(1,(1,2))>
    """
    return plain_layout(layout, "idx2crd").get_hier_coord(index)


def get_flat_coord(index: IntTupleLike, layout: LayoutLike) -> IntTuple:
    """The coordinate at the offset ``index`` of ``layout``, as from :func:`idx2crd` but with no nesting.

    Returns:
        An :class:`IntTuple` with an integer for each leaf of the shape.

    Raises:
        TypeError: if ``layout`` is composed.

    Example:
        >>> fx.get_flat_coord(22, fx.make_layout((3, (2, 5)), (1, (15, 3))))
        IntTuple<(1,1,2)>
    """
    return plain_layout(layout, "get_flat_coord").get_flat_coord(index)


def get_1d_coord(index: IntTupleLike, layout: LayoutLike) -> IntTuple:
    """The coordinate of :func:`idx2crd`, as one column-major integer. For a compact layout, ``layout(R) == index``.

    Returns:
        An :class:`IntTuple` of one leaf.

    Raises:
        TypeError: if ``layout`` is composed.

    Example:
        >>> fx.get_1d_coord(10, fx.make_layout((4, 8), (8, 1)))
        IntTuple<9>
    """
    return plain_layout(layout, "get_1d_coord").get_1d_coord(index)


@overload
def slice(src: LayoutT, coord: IntTupleLike) -> LayoutT: ...
@overload
def slice(src: IntTupleLike, coord: IntTupleLike) -> IntTuple: ...
def slice(src: IntTupleLike | LayoutLike, coord: IntTupleLike) -> IntTuple | LayoutLike:
    """The modes of a tuple, a layout or a tensor that lie under the ``None`` leaves of ``coord``.

    They become the top-level modes, in order, and a single one is not wrapped. For a tensor or a composed layout,
    ``slice(T, (i, None))[j] == T[i, j]``. A plain layout has nowhere to keep the offset of ``i``, and drops it.

    Args:
        src: a tuple, a layout or a tensor. For a tensor, ``src[coord]`` does the same.
        coord: an integer for each mode to fix, and ``None`` for each to keep.

    Returns:
        The same kind of object as ``src``.

    Raises:
        LayoutError: if ``coord`` is not nested as the shape is.

    Example:
        >>> fx.slice(fx.make_layout((3, (2, 5)), (1, (15, 3))), (None, (0, None)))
        Layout<(3,5):(1,3)>
    """
    if isinstance(src, View):
        return src._rebind(*slice_and_offset(src.layout, coord, src._widen))
    if isinstance(src, Layout | ComposedLayout):
        return slice_and_offset(src, coord)[0]
    return IntTuple(unwrap(parts_under(to_tree(coord), to_tree(src), wildcard=True)))


@overload
def dice(src: LayoutT, coord: IntTupleLike) -> LayoutT: ...
@overload
def dice(src: IntTupleLike, coord: IntTupleLike) -> IntTuple: ...
def dice(src: IntTupleLike | LayoutLike, coord: IntTupleLike) -> IntTuple | LayoutLike:
    """The modes of ``src`` that :func:`slice` drops: those under the integer leaves of ``coord``.

    Returns:
        The same kind of object as ``src``.

    Raises:
        LayoutError: if ``coord`` is not nested as the shape is.

    Example:
        >>> fx.dice(fx.make_layout((2, 3, 4)), (1, None, 1))
        Layout<(2,4):(1,6)>
    """
    guide = to_tree(coord)

    def fixed_modes(layout: Layout) -> Layout:
        shapes, strides = (parts_under(guide, x, wildcard=False) for x in (layout.shape_tree, layout.stride_tree))
        return join(map(from_trees, shapes, strides))

    if has_layout(src):
        return transform(src, fixed_modes)
    return IntTuple(unwrap(parts_under(guide, to_tree(src), wildcard=False)))
