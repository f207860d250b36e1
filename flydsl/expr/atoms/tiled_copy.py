"""Tiled copies: an atom repeated over threads and values until it covers a tile."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ...keywords import also_keyword
from ...layout import (
    IntTuple,
    IntTupleLike,
    Layout,
    Tile,
    TileLike,
    coalesce,
    composition,
    concat,
    flatten,
    logical_divide,
    make_layout_tv,
    make_tile,
    modes,
    right_inverse,
    size,
    zipped_divide,
)
from ...layout.tree import wrap
from ...layout.view import transform
from ..memory.tensor import Tensor, as_tensor
from ..refusals import as_kind
from ..values.structure import Composite
from .copy_atom import CopyAtom

if TYPE_CHECKING:
    from .tiled_mma import TiledMma

__all__ = [
    "ThrCopy", "TiledCopy", "make_tiled_copy", "make_tiled_copy_A", "make_tiled_copy_B", "make_tiled_copy_C",
    "make_tiled_copy_tv", "tiled_copy_partition_dst", "tiled_copy_partition_src", "tiled_copy_retile",
]  # fmt: skip


def thread_slice(tensor: Tensor, arrange: Callable[[Layout], Layout], thread: IntTupleLike) -> Tensor:
    """One thread's part of a tensor. ``arrange`` turns the tensor's layout into ``(threads, (modes...))``."""
    return transform(as_tensor(tensor, "partitioning"), arrange)[thread, None]


class TiledCopy(Composite):
    """A copy atom, laid out over a tile. Build one with :func:`make_tiled_copy` or one of its variants.

    Attributes:
        tile_mn: the tile.
        layout_tv_tiled: maps (thread, value) to a column-major index in the tile.
        layout_src_tv_tiled, layout_dst_tv_tiled: the same, for what each thread reads and for what it writes.
    """

    def __init__(self, atom: CopyAtom, layout_tv: Layout, tile: Tile) -> None:
        threads, values = (int(size(mode)) for mode in layout_tv)
        if threads % atom._op.threads or values % atom._values:
            raise ValueError(
                f"{atom._op} moves {atom._values} values in each of {atom._op.threads} threads, "
                f"which does not divide the {values} values and {threads} threads of {layout_tv.text}"
            )
        self._atom, self.layout_tv_tiled, self.tile_mn = atom, layout_tv, tile
        self.layout_src_tv_tiled = self._as_seen_by(atom.layout_src_tv)
        self.layout_dst_tv_tiled = self._as_seen_by(atom.layout_dst_tv)

    def _as_seen_by(self, side: Layout) -> Layout:
        """The tiled layout as ``(thread, (AtomV, RestV))``, with each call's part rearranged for one side of it."""
        atom = self._atom
        call, rest = zipped_divide(self.layout_tv_tiled, (atom._op.threads, atom._values))
        thread, value = composition(call, composition(right_inverse(atom.layout_ref_tv), side))
        return concat(coalesce(concat(thread, rest[0])), concat(coalesce(value), coalesce(rest[1])))

    def _partition(self, tensor: Tensor, layout_tv: Layout, thread: IntTupleLike) -> Tensor:
        def arrange(layout: Layout) -> Layout:
            tile, rest = zipped_divide(layout, self.tile_mn)
            threads, values = composition(tile, layout_tv)
            return concat(threads, concat(values, *(modes(rest) if layout.rank > 1 else [rest])))

        return thread_slice(tensor, arrange, thread)

    def _retile(self, fragment: Tensor) -> Tensor:
        """A thread's values in a tile are the fragment's first mode, then repeats of it along the tile's modes."""
        extents = [int(size(mode)) if isinstance(mode, Layout) else mode for mode in self.tile_mn.unpack()]
        first = int(size(as_tensor(fragment, "retile").shape[0]))
        repeats, beyond = [1] * len(extents), logical_divide(self.layout_tv_tiled[1], first)[1]
        for extent, stride in zip(flatten(beyond.shape_tree), flatten(beyond.stride_tree), strict=True):
            for mode in range(len(extents)):  # a leaf may run on from one mode of the tile into the next
                end = math.prod(extents[: mode + 1])
                if extent > 1 and stride < end:
                    taken = min(extent, end // stride)
                    repeats[mode], extent, stride = repeats[mode] * taken, extent // taken, stride * taken

        def arrange(layout: Layout) -> Layout:
            values, rest = zipped_divide(layout, (first, *repeats))
            call, calls = logical_divide(values, self._atom._values)
            return concat(concat(coalesce(call), coalesce(calls)), *modes(rest)[1:])

        return transform(fragment, arrange)

    @also_keyword(thr_idx="tid")
    def get_slice(self, tid: IntTupleLike) -> ThrCopy:
        """The view of thread ``tid``, whose ``partition_S`` and ``partition_D`` give that thread's part of a tensor."""
        return ThrCopy(self, tid)

    thr_slice = get_slice

    def __repr__(self) -> str:
        return f"TiledCopy<{self._atom._op}, {self.layout_tv_tiled.text}, {self.tile_mn.text}>"


class ThrCopy(TiledCopy):
    """A tiled copy as one thread sees it. Its partitions have the shape ``((AtomV, RestV), RestM, RestN, ...)``."""

    @also_keyword(tiled_copy="tiled", thr_idx="tid")
    def __init__(self, tiled: TiledCopy, tid: IntTupleLike) -> None:
        vars(self).update(vars(tiled), thr_idx=tid)

    thr_idx: Any

    @property
    def tiled_copy(self) -> TiledCopy:
        """The view itself, which serves as the whole copy."""
        return self

    def partition_S(self, src: Tensor) -> Tensor:
        """The elements that this thread reads of ``src``.

        Returns:
            A tensor of the shape ``((AtomV, RestV), RestM, RestN, ...)``, which shares the memory of ``src``.

        Example:
            >>> atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
            >>> tiled = fx.make_tiled_copy_tv(atom, fx.make_layout((4, 8), (8, 1)), fx.make_layout((1, 4)))
            >>> mine = tiled.get_slice(9).partition_S(fx.make_identity_tensor((16, 64)))
            >>> mine.shape, mine[0]  # 4 values in each of 4 by 2 tiles, and the first of them
            (IntTuple<((4,1),4,2)>, IntTuple<(1,4)>)
        """
        return self._partition(src, self.layout_src_tv_tiled, self.thr_idx)

    def partition_D(self, dst: Tensor) -> Tensor:
        """The elements that this thread writes of ``dst``. Unless the atom moves values between threads, they are those
        that :meth:`partition_S` gives.
        """
        return self._partition(dst, self.layout_dst_tv_tiled, self.thr_idx)

    @also_keyword(t="frag")
    def retile(self, frag: Tensor) -> Tensor:
        """A view of the MMA fragment ``frag`` in the shape of this copy's partitions."""
        return self._retile(frag)


def make_tiled_copy(copy_atom: CopyAtom, layout_thr_val: Layout, tile_mn: TileLike) -> TiledCopy:
    """The tiled copy with a given thread-value layout. :func:`make_tiled_copy_tv` works that layout out for you.

    Args:
        copy_atom: the atom.
        layout_thr_val: maps ``(thread, value)`` to a column-major index in the tile.
        tile_mn: the tile's shape, or any other tiler.

    Returns:
        A tiled copy, whose :meth:`~TiledCopy.get_slice` gives one thread's view of it.

    Raises:
        TypeError: if ``copy_atom`` is not a :class:`CopyAtom`.
        ValueError: if the layout is not static with two modes, or its threads and values are no multiples of the
            atom's.
    """
    if not isinstance(copy_atom, CopyAtom):
        raise TypeError(f"a tiled copy needs a CopyAtom, from make_copy_atom; got {copy_atom!r}")
    if not (isinstance(layout_thr_val, Layout) and layout_thr_val.rank == 2 and layout_thr_val.is_static):
        raise ValueError(f"a thread-value layout is static and has two modes, got {layout_thr_val}")
    if not isinstance(tile_mn, Tile):
        tile_mn = make_tile(*wrap(Tile(tile_mn).tree))
    return TiledCopy(copy_atom, layout_thr_val, tile_mn)


def make_tiled_copy_tv(atom: CopyAtom, thr_layout: Layout, val_layout: Layout) -> TiledCopy:
    """The tiled copy in which a grid of threads covers a tile, and each thread moves a block of values.

    The tile's extents are those of the grid times those of the block. :func:`copy` has an example of a whole kernel.

    Args:
        atom: the atom.
        thr_layout: maps a place in the grid to a thread. For coalesced accesses, give it stride 1 along the tensor's
            contiguous mode.
        val_layout: maps a place in the block to a value. The values of one call of the atom must be neighbours in
            memory.

    Returns:
        A tiled copy, whose :meth:`~TiledCopy.get_slice` gives one thread's view of it.

    Raises:
        LayoutError: if a layout is not static, or does not number 0, 1, 2, ... once each.
        ValueError: if the threads and the values are no multiples of the atom's.

    Example:
        >>> atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
        >>> fx.make_tiled_copy_tv(atom, fx.make_layout((4, 2), (2, 1)), fx.make_layout((1, 4))).tile_mn
        Tile<[4|8]>

    .. picture:: show(fx.make_layout_tv(fx.make_layout((4, 2), (2, 1)), fx.make_layout((1, 4)))[1], tile=(4, 8))
    """
    tile, layout_tv = make_layout_tv(thr_layout, val_layout)
    return make_tiled_copy(atom, layout_tv, tile)


def _tile_of(tiled_mma: TiledMma, what: str) -> IntTuple:
    from .tiled_mma import TiledMma

    return as_kind(tiled_mma, TiledMma, f"{what}(tiled_mma=...)").tile_size_mnk


def make_tiled_copy_A(copy_atom: CopyAtom, tiled_mma: TiledMma) -> TiledCopy:
    """The tiled copy of ``copy_atom`` that gives each thread its part of the ``(M, K)`` operand of ``tiled_mma``.

    Copy from ``partition_S`` of the tile to :meth:`ThrCopy.retile` of the MMA's fragment.

    Returns:
        A tiled copy whose tile is the ``(M, K)`` of ``tiled_mma``.

    Raises:
        ValueError: if a thread's values of the operand are no multiple of the atom's.

    Example:
        >>> mma = fx.make_tiled_mma(fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float16)), fx.make_layout((2, 2, 1)))
        >>> load = fx.make_tiled_copy_A(fx.make_copy_atom(fx.nvvm.LdMatrix(4), fx.Float16), mma)
        >>> load.get_slice(17).partition_S(fx.make_identity_tensor((32, 16)))[0]  # the row that this lane names
        IntTuple<(1,8)>
    """
    m, _, k = _tile_of(tiled_mma, "make_tiled_copy_A")
    return make_tiled_copy(copy_atom, tiled_mma.tv_layout_A_tiled, (m, k))


def make_tiled_copy_B(copy_atom: CopyAtom, tiled_mma: TiledMma) -> TiledCopy:
    """The tiled copy of ``copy_atom`` that gives each thread its part of the ``(N, K)`` operand of ``tiled_mma``.

    Its use and its errors are as for :func:`make_tiled_copy_A`.
    """
    _, n, k = _tile_of(tiled_mma, "make_tiled_copy_B")
    return make_tiled_copy(copy_atom, tiled_mma.tv_layout_B_tiled, (n, k))


def make_tiled_copy_C(copy_atom: CopyAtom, tiled_mma: TiledMma) -> TiledCopy:
    """The tiled copy of ``copy_atom`` that gives each thread its part of the ``(M, N)`` result of ``tiled_mma``.

    Its use and its errors are as for :func:`make_tiled_copy_A`.
    """
    m, n, _ = _tile_of(tiled_mma, "make_tiled_copy_C")
    return make_tiled_copy(copy_atom, tiled_mma.tv_layout_C_tiled, (m, n))


@also_keyword(thr_int_tuple="thr")
def tiled_copy_partition_src(tiled_copy: TiledCopy, src: Tensor, thr: IntTupleLike) -> Tensor:
    """``tiled_copy.get_slice(thr).partition_S(src)``."""
    tiled_copy = as_kind(tiled_copy, TiledCopy, "tiled_copy_partition_src(tiled_copy=...)")
    return tiled_copy.get_slice(thr).partition_S(src)


@also_keyword(thr_int_tuple="thr")
def tiled_copy_partition_dst(tiled_copy: TiledCopy, dst: Tensor, thr: IntTupleLike) -> Tensor:
    """``tiled_copy.get_slice(thr).partition_D(dst)``."""
    tiled_copy = as_kind(tiled_copy, TiledCopy, "tiled_copy_partition_dst(tiled_copy=...)")
    return tiled_copy.get_slice(thr).partition_D(dst)


def tiled_copy_retile(tiled_copy: TiledCopy, t: Tensor) -> Tensor:
    """:meth:`ThrCopy.retile`, which is the same for every thread."""
    return as_kind(tiled_copy, TiledCopy, "tiled_copy_retile(tiled_copy=...)")._retile(t)
