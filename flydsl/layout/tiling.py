"""Divides, which cut a layout into tiles, and products, which repeat one.

Both give a pair for each mode that the tiler acts on: *within a tile* and *which tile*. The ``logical``, ``zipped``,
``tiled`` and ``flat`` forms are the same function with those halves grouped in different ways.
"""

from collections.abc import Callable
from typing import TypeAlias

from flydsl.errors import LayoutError
from flydsl.layout.compose import compose
from flydsl.layout.inverse import complement, gaps
from flydsl.layout.layout import UNIT, Layout, concat, from_flat_modes, join, modes, remembered
from flydsl.layout.leaf import Int, is_const, mul
from flydsl.layout.measure import cosize
from flydsl.layout.simplify import normalize
from flydsl.layout.tile import TileLike, Tiler, by_mode, pair_modes, to_tiler
from flydsl.layout.tree import flatten, map_tree, product
from flydsl.layout.view import LayoutT, transform

_Split: TypeAlias = Callable[[Layout, Layout], Layout]
"""A divide or a product of two plain layouts. The result has two modes."""


@remembered
def _divide(layout: Layout, divisor: Layout) -> Layout:
    if any(is_const(extent, 0) for extent in flatten(divisor.shape_tree)):
        raise LayoutError(f"cannot divide {layout.text}: the tile {divisor.text} is empty")
    try:
        return compose(layout, concat(divisor, complement(divisor, product(layout.shape_tree))))
    except LayoutError as error:
        raise LayoutError(f"cannot divide {layout.text} by {divisor.text}: {error}") from None


def _repeat(block: Layout, tiler: Layout) -> Layout:
    # The last mode of a composition is unbounded, so the complement needs no size.
    holes, span = gaps(block, padded=True)
    return concat(normalize(block), compose(from_flat_modes([*holes, (1, span)]), tiler))


def _unzip(split: _Split, layout: Layout, tiler: Tiler) -> tuple[Layout, Layout]:
    """All the first halves, and all the second halves followed by the modes that ``tiler`` does not reach."""
    if tiler is None:
        return UNIT, layout
    if isinstance(tiler, Layout):
        tile, rest = split(layout, tiler)
        return tile, rest
    pairs, untouched = pair_modes(layout, tiler)
    halves = [_unzip(split, mode, part) for mode, part in pairs]
    return join(tile for tile, _ in halves), join([rest for _, rest in halves] + untouched)


def _logical(split: _Split, x: LayoutT, tiler: TileLike) -> LayoutT:
    return transform(x, lambda layout: by_mode(split, layout, to_tiler(tiler)))


def _regrouped(split: _Split, x: LayoutT, tiler: TileLike, grouping: Callable[[Layout, Layout], Layout]) -> LayoutT:
    return transform(x, lambda layout: grouping(*_unzip(split, layout, to_tiler(tiler))))


def _tiled(tile: Layout, rest: Layout) -> Layout:
    return concat(tile, *rest)


def _flat(tile: Layout, rest: Layout) -> Layout:
    return concat(*tile, *rest)


def logical_divide(layout: LayoutT, divisor: TileLike) -> LayoutT:
    """Cut a layout into tiles: ``R == composition(layout, (divisor, complement(divisor, size(layout))))``.

    Each mode that is divided becomes the pair (place in the tile, which tile). The number of tiles rounds up, so those
    at the edge overhang.

    Args:
        layout: a layout, a composed layout or a tensor.
        divisor: a layout or an integer divides the whole input. A tuple or a :class:`Tile` divides mode by mode, so
            ``(M,N,L)`` by ``(m,n)`` is ``((m,M/m),(n,N/n),L)``.

    Returns:
        The same kind of object as ``layout``.

    Raises:
        LayoutError: if the tile is empty, has more modes than ``layout``, or does not cut its nested modes evenly.

    Example:
        >>> show(fx.logical_divide(fx.make_layout(12), 4))  # each column is a tile
        (4,3):(1,4)
             0  1  2
        0 |  0  4  8
        1 |  1  5  9
        2 |  2  6 10
        3 |  3  7 11
        >>> fx.logical_divide(fx.make_layout((4, 6), (6, 1)), (2, 3))
        Layout<((2,2),(3,2)):((6,12),(1,3))>
    """
    return _logical(_divide, layout, divisor)


def zipped_divide(layout: LayoutT, divisor: TileLike) -> LayoutT:
    """:func:`logical_divide`, with the modes grouped as (place in the tile, which tile): ``((m,n),(M/m,N/n,L))``.

    ``R((i, j), (p, q)) == layout(p * m + i, q * n + j)``. For a tensor, ``R[None, t]`` is tile ``t``.

    ``divisor`` and the errors are as for :func:`logical_divide`.

    Returns:
        The same kind of object as ``layout``.

    Example:
        >>> show(fx.zipped_divide(fx.make_layout((4, 6), (6, 1)), (2, 3)))  # each column is a tile
        ((2,3),(2,2)):((6,1),(12,3))
             0  1  2  3
        0 |  0 12  3 15
        1 |  6 18  9 21
        2 |  1 13  4 16
        3 |  7 19 10 22
        4 |  2 14  5 17
        5 |  8 20 11 23
    """
    return _regrouped(_divide, layout, divisor, concat)


def tiled_divide(layout: LayoutT, divisor: TileLike) -> LayoutT:
    """:func:`logical_divide`, with the modes grouped as ``((m,n),M/m,N/n,L)``.

    ``R((i, j), p, q) == layout(p * m + i, q * n + j)``.

    ``divisor`` and the errors are as for :func:`logical_divide`.

    Returns:
        The same kind of object as ``layout``.

    Example:
        >>> fx.tiled_divide(fx.make_layout((8, 15), (15, 1)), (2, 3))
        Layout<((2,3),4,5):((15,1),30,3)>
    """
    return _regrouped(_divide, layout, divisor, _tiled)


def flat_divide(layout: LayoutT, divisor: TileLike) -> LayoutT:
    """:func:`logical_divide`, with the modes grouped as ``(m,n,M/m,N/n,L)``.

    ``R(i, j, p, q) == layout(p * m + i, q * n + j)``.

    ``divisor`` and the errors are as for :func:`logical_divide`.

    Returns:
        The same kind of object as ``layout``.

    Example:
        >>> fx.flat_divide(fx.make_layout((8, 15), (15, 1)), (2, 3))
        Layout<(2,3,4,5):(15,1,30,3)>
    """
    return _regrouped(_divide, layout, divisor, _flat)


def logical_product(layout: LayoutT, tiler: TileLike) -> LayoutT:
    """Repeat a block: ``R == (layout, composition(complement(layout, size(layout) * cosize(tiler)), tiler))``.

    Mode 0 is the block, and mode 1 picks a copy of it. Padding in the block that is too small to hold a copy stays
    unused.

    Args:
        layout: the block.
        tiler: how the copies are arranged. A tuple or a :class:`Tile` multiplies mode by mode, so ``(M,N,L)`` by
            ``(m,n)`` is ``((M,m),(N,n),L)``.

    Returns:
        The same kind of object as ``layout``.

    Raises:
        LayoutError: if the modes of the block overlap, or the tiler does not fit the holes between them.

    Example:
        >>> show(fx.logical_product(fx.make_layout(2, 2), 4))  # each column is a copy of the block
        (2,(2,2)):(2,(1,4))
            0 1 2 3
        0 | 0 1 4 5
        1 | 2 3 6 7
    """
    return _logical(_repeat, layout, tiler)


def zipped_product(layout: LayoutT, tiler: TileLike) -> LayoutT:
    """:func:`logical_product`, with the modes grouped as (place in the block, which copy): ``((M,N),(m,n,L))``.

    ``layout``, ``tiler`` and the errors are as for :func:`logical_product`.

    Returns:
        The same kind of object as ``layout``.

    Example:
        >>> fx.zipped_product(fx.make_layout((2, 5)), fx.make_layout((3, 4)))
        Layout<((2,5),(3,4)):((1,2),(10,30))>
    """
    return _regrouped(_repeat, layout, tiler, concat)


def tiled_product(layout: LayoutT, tiler: TileLike) -> LayoutT:
    """:func:`logical_product`, with the modes grouped as ``((M,N),m,n,L)``.

    ``layout``, ``tiler`` and the errors are as for :func:`logical_product`.

    Returns:
        The same kind of object as ``layout``.

    Example:
        >>> fx.tiled_product(fx.make_layout((2, 5)), fx.make_layout((3, 4)))
        Layout<((2,5),3,4):((1,2),10,30)>
    """
    return _regrouped(_repeat, layout, tiler, _tiled)


def flat_product(layout: LayoutT, tiler: TileLike) -> LayoutT:
    """:func:`logical_product`, with the modes grouped as ``(M,N,m,n,L)``.

    ``layout``, ``tiler`` and the errors are as for :func:`logical_product`.

    Returns:
        The same kind of object as ``layout``.

    Example:
        >>> fx.flat_product(fx.make_layout((2, 5)), fx.make_layout((3, 4)))
        Layout<(2,5,3,4):(1,2,10,30)>
    """
    return _regrouped(_repeat, layout, tiler, _flat)


def _arrangement(tiler: Tiler, first: Int = 1) -> Layout:
    """``tiler`` as one layout, its modes laid out one after another from the stride ``first``."""
    if tiler is None:
        return UNIT
    if isinstance(tiler, Layout):
        return Layout(tiler.shape_tree, map_tree(lambda stride: mul(stride, first), tiler.stride_tree))
    parts = []
    for mode in tiler:
        parts.append(_arrangement(mode, first))
        first = mul(first, cosize(_arrangement(mode)).tree)
    return concat(*parts)


def _paired_product(block: Layout, tiler: TileLike) -> list[tuple[Layout, Layout]]:
    """For each mode, its part of the block and its part of the repeats. The lower rank is padded with ``1:0``."""
    blocks, repeats = modes(block), modes(_arrangement(to_tiler(tiler)))
    rank = max(len(blocks), len(repeats))
    halves = _repeat(*(concat(*parts, *[UNIT] * (rank - len(parts))) for parts in (blocks, repeats)))
    return [(halves[0], halves[1])] if rank == 1 else list(zip(halves[0], halves[1], strict=True))


def blocked_product(layout: LayoutT, tiler: TileLike) -> LayoutT:
    """Put whole copies of a block side by side. Mode ``i`` is ``(block_i, repeat_i)`` of :func:`logical_product`.

    For a compact ``m`` by ``n`` block, ``R(p * m + i, q * n + j) == layout(i, j) + size(layout) * tiler(p, q)``.

    Args:
        layout: the block.
        tiler: how the copies are arranged. A tuple of counts stands for the column-major layout of that shape.

    Returns:
        The same kind of object as ``layout``, with as many modes as the operand that has more.

    Raises:
        LayoutError: where :func:`logical_product` does.

    Example:
        >>> show(fx.blocked_product(fx.make_layout((2, 2), (2, 1)), (2, 3)))
        ((2,2),(2,3)):((2,4),(1,8))
             0  1  2  3  4  5
        0 |  0  1  8  9 16 17
        1 |  2  3 10 11 18 19
        2 |  4  5 12 13 20 21
        3 |  6  7 14 15 22 23
    """
    return transform(layout, lambda plain: join(concat(a, b) for a, b in _paired_product(plain, tiler)))


def raked_product(layout: LayoutT, tiler: TileLike) -> LayoutT:
    """Interleave copies of a block. Mode ``i`` is ``(repeat_i, block_i)`` of :func:`logical_product`.

    For a compact block and an ``m`` by ``n`` tiler,
    ``R(i * m + p, j * n + q) == layout(i, j) + size(layout) * tiler(p, q)``.

    Args:
        layout: the block.
        tiler: how the copies are arranged. A tuple of counts stands for the column-major layout of that shape.

    Returns:
        The same kind of object as ``layout``, with as many modes as the operand that has more.

    Raises:
        LayoutError: where :func:`logical_product` does.

    Example:
        >>> show(fx.raked_product(fx.make_layout((2, 2), (2, 1)), (2, 3)))
        ((2,2),(3,2)):((4,2),(8,1))
             0  1  2  3  4  5
        0 |  0  8 16  1  9 17
        1 |  4 12 20  5 13 21
        2 |  2 10 18  3 11 19
        3 |  6 14 22  7 15 23
    """
    return transform(layout, lambda plain: join(concat(b, a) for a, b in _paired_product(plain, tiler)))
