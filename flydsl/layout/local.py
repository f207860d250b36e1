"""One block's tile of a tensor, and one thread's elements of it: the two ways to slice a zipped divide."""

from typing import TypeVar

from flydsl.errors import LayoutError
from flydsl.layout.indexing import slice
from flydsl.layout.int_tuple import IntTupleLike
from flydsl.layout.inverse import right_inverse
from flydsl.layout.layout import Layout, concat, modes
from flydsl.layout.tile import TileLike, Tiler, pair_modes, to_tiler
from flydsl.layout.tiling import zipped_divide
from flydsl.layout.tree import Tree, product, to_int, to_tree, tree_text, wrap
from flydsl.layout.view import View, outer_layout, plain_layout, transform

_View = TypeVar("_View", bound=View)


def local_tile(tensor: _View, tiler: TileLike, coord: IntTupleLike, proj: IntTupleLike = None) -> _View:
    """The tile of ``tensor`` at ``coord``: ``zipped_divide(tensor, tiler)[(None, ...), coord]``.

    For the tiler ``(m, n)``, ``local_tile(T, (m, n), (p, q))[i, j] == T[p * m + i, q * n + j]``. Tiles at the edge
    overhang.

    Args:
        tensor: a tensor, of memory or of coordinates.
        tiler: the tile's extent in each of the leading modes, or any other tiler.
        coord: which tile in each mode, then which element in the modes that ``tiler`` does not reach. A mode that is
            ``None`` or left out is kept, after the tile's own. A single integer counts through all the tiles.
        proj: for each mode of ``tiler`` and ``coord``, 1 to use it or ``None`` to leave it out. So one ``(M, N, K)``
            tiler serves the three operands of a GEMM.

    Returns:
        A tensor that shares the memory of ``tensor``.

    Raises:
        LayoutError: if ``tiler``, ``coord`` or ``proj`` has more modes than there are to act on.
        TypeError: if ``tensor`` is a layout, which has nowhere to keep the offset.

    Example:
        >>> a = fx.make_identity_tensor((512, 256))
        >>> fx.local_tile(a, (128, 32), (3, 1))  # it starts at row 384 and column 32
        Tensor<(384,32), (128,32):(1E0,1E1)>
        >>> fx.local_tile(a, (128, 64, 32), (3, 1, None), proj=(1, None, 1))  # every tile along K
        Tensor<(384,0), (128,32,8):(1E0,1E1,32E1)>
    """
    tiler, where = to_tiler(tiler), to_tree(coord)
    if proj is not None:
        tiler, where = _project(tiler, proj, "tiler"), _project(where, proj, "coordinate")
    tiles = _divided(tensor, tiler, "local_tile")
    inside, rest = outer_layout(tiles)
    if type(where) is tuple:
        if len(where) > rest.rank:
            counts = tree_text(rest.shape_tree)
            raise LayoutError(f"the coordinate {tree_text(where)} has more modes than the grid of tiles, {counts}")
        where += (None,) * (rest.rank - len(where))
    return slice(tiles, ((None,) * inside.rank, where))


def local_partition(tensor: _View, thread_layout: Layout, index: IntTupleLike, proj: IntTupleLike = None) -> _View:
    """The elements of ``tensor`` that fall to one thread, when a grid of threads is laid over it again and again.

    For ``m`` by ``n`` threads, ``local_partition(T, L, L(p, q))[i, j] == T[p + i * m, q + j * n]``. The last elements
    overhang if the grid does not divide the tensor.

    Args:
        tensor: a tensor, of memory or of coordinates. Modes that ``thread_layout`` does not reach are kept.
        thread_layout: maps a place in the grid to a thread, and numbers the threads 0, 1, 2, ... once each.
        index: the thread.
        proj: for each mode of ``thread_layout``, 1 to use it or ``None`` to leave it out. Threads that differ only in a
            mode that is left out get the same elements.

    Returns:
        A tensor that shares the memory of ``tensor``.

    Raises:
        LayoutError: if ``thread_layout`` is not static, or skips or repeats a thread.
        TypeError: if ``tensor`` is a layout, which has nowhere to keep the offset.

    Example:
        >>> threads = fx.make_layout((4, 8), (8, 1))
        >>> fx.local_partition(fx.make_identity_tensor((16, 64)), threads, 10)  # from (1, 2), in steps of 4 and 8
        Tensor<(1,2), (4,8):(4E0,8E1)>
    """
    threads = plain_layout(thread_layout, "local_partition")
    if not threads.is_static or product(right_inverse(threads).shape_tree) != product(threads.shape_tree):
        raise LayoutError(f"a thread layout is static and numbers 0, 1, 2, ... once each, got {threads.text}")
    axes = tuple(modes(threads)) if proj is None else _project(tuple(modes(threads)), proj, "thread layout")
    place = tuple(axis.get_1d_coord(to_int(index, "a thread's index")).tree for axis in axes)
    tiles = _divided(tensor, to_tiler([product(axis.shape_tree) for axis in axes]), "local_partition")
    return slice(tiles, (place, (None,) * outer_layout(tiles)[1].rank))


def _project(parts: Tree, proj: IntTupleLike, what: str) -> tuple[Tree, ...]:
    used = wrap(to_tree(proj))
    if not all(flag is None or (type(flag) is int and flag == 1) for flag in used) or 1 not in used:
        raise LayoutError(f"proj has 1 for each mode to use and None for the others, got {tree_text(used)}")
    if len(used) != len(wrap(parts)):
        raise LayoutError(f"proj {tree_text(used)} has {len(used)} modes, but the {what} has {len(wrap(parts))}")
    return tuple(part for part, flag in zip(wrap(parts), used, strict=True) if flag)


def _divided(tensor: _View, tiler: Tiler, operation: str) -> _View:
    """``zipped_divide``, in which each half is a tuple of modes even if it has only one."""
    if not isinstance(tensor, View):
        raise TypeError(f"{operation} needs a tensor, since a layout has nowhere to keep the offset; got {tensor!r}")

    def divide(layout: Layout) -> Layout:
        if type(tiler) is not tuple:
            tile, rest = zipped_divide(layout, tiler)
            return concat(concat(*tile), concat(*rest))
        pairs, untouched = pair_modes(layout, tiler)
        halves = [zipped_divide(mode, part) for mode, part in pairs]
        return concat(concat(*(tile for tile, _ in halves)), concat(*(rest for _, rest in halves), *untouched))

    return transform(tensor, divide)
