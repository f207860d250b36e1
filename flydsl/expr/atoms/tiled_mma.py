"""Tiled MMAs: an atom repeated over threads until it covers a tile."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar

from ...keywords import also_keyword
from ...layout import (
    Basis,
    IntTuple,
    IntTupleLike,
    Layout,
    Tile,
    TileLike,
    coalesce,
    composition,
    concat,
    flatten,
    left_inverse,
    logical_divide,
    make_fragment_layout_like,
    make_identity_layout,
    make_layout,
    make_ordered_layout,
    make_tile,
    modes,
    offset_of,
    right_inverse,
    size,
    zipped_divide,
)
from ...layout.layout import flat_modes, from_flat_modes
from ...layout.view import outer_layout, transform
from ..enum import MmaOperand, ReductionOp
from ..gpu import num_warp_threads, shuffle_xor
from ..memory.tensor import Tensor, as_tensor, make_rmem_tensor, make_view
from ..numeric import Numeric
from ..refusals import as_kind
from ..values.structure import Composite
from ..vector import TensorShape, Vector, combiner
from .mma_atom import MmaAtom
from .tiled_copy import thread_slice

__all__ = [
    "ThrMma",
    "TiledMma",
    "make_tiled_mma",
    "mma_make_fragment",
    "tiled_mma_partition",
    "tiled_mma_partition_shape",
]

_AXES = {MmaOperand.A: (0, 2), MmaOperand.B: (1, 2), MmaOperand.C: (0, 1), MmaOperand.D: (0, 1)}

_Value = TypeVar("_Value", bound=Numeric | Vector)
_Shaped: TypeAlias = Tensor | Layout | IntTupleLike


class TiledMma(Composite):
    """An MMA atom, laid out over threads. Build one with :func:`make_tiled_mma`.

    Attributes:
        atom_layout: maps a position ``(m, n, k)`` among the atoms to that atom's number.
        thr_layout_vmnk: maps ``(lane, m, n, k)`` to a thread.
        permutation_mnk: for each axis, the layout that operands are first divided by.
        tile_size_mnk: the extents that one round of the atoms covers.
    """

    def __init__(self, atom: MmaAtom, atom_layout: Layout, permutation: tuple[TileLike, ...]) -> None:
        threads, counts = atom._op.threads, [int(size(mode)) for mode in atom_layout]
        least = [extent * count for extent, count in zip(atom._op._shape, counts, strict=True)]
        tilers = [extent if mode is None else mode for mode, extent in zip(permutation, least, strict=True)]
        self._atom, self._counts, self._tilers = atom, counts, tuple(tilers)
        self.atom_layout, self.permutation_mnk = atom_layout, make_tile(*tilers)
        self.tile_size_mnk = IntTuple([size(tiler) for tiler in tilers])
        self.thr_layout_vmnk = concat(atom.thr_layout, *composition(Layout(1, threads), atom_layout))
        if any(extent % unit for extent, unit in zip(self.tile_size_mnk.tree, least, strict=True)):
            raise ValueError(
                f"the tile {self.tile_size_mnk.text} must be a multiple of what the atoms cover, {tuple(least)}"
            )

    def _arranged(self, operand: MmaOperand, layout: Layout) -> Layout:
        """An operand's layout as ``((lane, (atom row, atom column)), (V, RestRows, RestColumns, ...))``."""
        if layout.rank < 2:
            raise ValueError(f"operand {operand.name} of an MMA has two modes or more, got {layout.text}")
        op, axes = self._atom._op, _AXES[operand]
        permuted = logical_divide(layout, tuple(self._tilers[axis] for axis in axes))
        call, calls = zipped_divide(permuted, tuple(op._shape[axis] for axis in axes))
        lanes, values = composition(call, op._layouts[min(operand, 2)])
        atoms, rest = zipped_divide(calls, tuple(self._counts[axis] for axis in axes))
        return concat(concat(lanes, atoms), concat(values, *rest))

    def _partition(self, operand: MmaOperand, tensor: Tensor, thread: IntTupleLike) -> Tensor:
        lane, *position = (self.thr_layout_vmnk.get_hier_coord(thread)).tree
        flat = [
            offset_of(coord, make_ordered_layout(mode.shape, 0))
            for coord, mode in zip(position, modes(self.thr_layout_vmnk)[1:], strict=True)
        ]
        place = (lane, tuple(flat[axis] for axis in _AXES[operand]))
        return thread_slice(tensor, lambda layout: self._arranged(operand, layout), place)

    def _tv_layout(self, operand: MmaOperand, tile: Layout | None = None) -> Layout:
        axes = _AXES[operand]
        tile = tile or make_layout([self.tile_size_mnk.tree[axis] for axis in axes])
        (lanes, atoms), (values, *rest) = self._arranged(operand, tile)
        by_axis = [atoms[axes.index(axis)] if axis in axes else Layout(self._counts[axis], 0) for axis in range(3)]
        threads = composition(concat(lanes, *by_axis), right_inverse(self.thr_layout_vmnk))
        return concat(threads, concat(values, concat(*rest)))

    @property
    def mma_atom(self) -> MmaAtom:
        """The atom that is repeated."""
        return self._atom

    @property
    def tv_layout_A_tiled(self) -> Layout:
        """(thread, value) to the ``(M, K)`` tile."""
        return self._tv_layout(MmaOperand.A)

    @property
    def tv_layout_B_tiled(self) -> Layout:
        """(thread, value) to the ``(N, K)`` tile."""
        return self._tv_layout(MmaOperand.B)

    @property
    def tv_layout_C_tiled(self) -> Layout:
        """(thread, value) to the ``(M, N)`` tile."""
        return self._tv_layout(MmaOperand.C)

    def _fragment(self, operand: MmaOperand, tile: _Shaped, stages: int | None) -> Tensor:
        layout = outer_layout(tile) if isinstance(tile, Tensor | Layout) else make_ordered_layout(tile, 0)
        fragment = make_fragment_layout_like(
            self._arranged(operand, layout if stages is None else concat(*modes(layout)[:2]))[1]
        )
        if stages is not None:
            fragment = concat(*fragment, Layout(stages, size(fragment)))
        return make_rmem_tensor(fragment, self._atom._op._dtypes[min(operand, 2)])

    def make_fragment_A(self, a: _Shaped, *, stages: int | None = None) -> Tensor:
        """Registers for a thread's part of the **unpartitioned** ``(M, K)`` tile ``a``: a tensor, layout or shape.

        With ``stages``, only the first two modes of ``a`` count, and a last mode of that extent is added.
        """
        return self._fragment(MmaOperand.A, a, stages)

    def make_fragment_B(self, b: _Shaped, *, stages: int | None = None) -> Tensor:
        """Registers for a thread's part of the ``(N, K)`` tile ``b``, with ``stages`` as in :meth:`make_fragment_A`."""
        return self._fragment(MmaOperand.B, b, stages)

    def make_fragment_C(self, c: _Shaped, *, stages: int | None = None) -> Tensor:
        """Registers for a thread's part of the ``(M, N)`` tile ``c``, with ``stages`` as in :meth:`make_fragment_A`."""
        return self._fragment(MmaOperand.C, c, stages)

    def _directions(self) -> tuple[Layout, Layout]:
        """The atom's lanes and values, as layouts whose strides say whether each leaf runs along M or along N."""
        op = self._atom._op
        lanes, values = composition(make_identity_layout(op._shape[:2]), op._layouts[2])
        return lanes, values

    def _accumulator(self, fragment: Tensor, what: str) -> Layout:
        layout, values = outer_layout(as_tensor(fragment, what)), size(self._atom.layout_C_tv[1])
        if layout.rank < 3 or not layout.is_static_shape or size(layout[0]) != values:
            raise ValueError(f"{what} needs a ({values.text}, M, N) fragment or partition of C, got {fragment}")
        return layout

    def view_C(self, fragment: Tensor) -> Tensor:
        """A ``(V, M, N, ...)`` fragment or partition of C, as this thread's ``(rows, columns, ...)`` of the tile.

        Elements ``[i, j]`` with the same ``i`` lie in one row of the tile, and with the same ``j`` in one column. To
        know which, view the partition of a :func:`make_identity_tensor` in the same way.

        Returns:
            A tensor that shares the memory of ``fragment``.

        Raises:
            ValueError: if ``fragment`` is not shaped as this MMA's accumulators are.
        """
        self._accumulator(fragment, "view_C")
        rows, columns = (_leaves_along(self._directions()[1], axis) for axis in (0, 1))

        def arrange(layout: Layout) -> Layout:
            values, m, n, *rest = layout
            return concat(concat(composition(values, rows), m), concat(composition(values, columns), n), *rest)

        return transform(fragment, arrange)

    def reduce_lanes(self, value: _Value, op: ReductionOp | str, axis: int) -> _Value:
        """Combine ``value`` over the lanes that share rows of C (``axis=1``) or columns (``axis=0``).

        It is a scalar or a vector, and they all get the result. The whole warp calls this, and ``op`` is as in
        :meth:`Vector.reduce`.

        Returns:
            A value of the type and the shape of ``value``.

        Raises:
            TypeError: if ``value`` is a Python number, or no number at all.
            ValueError: if those threads are in several warps, or the atoms split K and so hold partial sums.
        """
        if not isinstance(value, Numeric | Vector):
            raise TypeError(f"reduce_lanes(value=...) needs a typed scalar or a vector, got {value!r}")
        name = "MN"[_checked_axis(axis)]
        if self._counts[2] > 1:
            raise ValueError(f"the atoms of {self} split K, so its accumulators are partial sums: add them up first")
        sharing = concat(_leaves_along(self._directions()[0], axis), self.thr_layout_vmnk[1 + axis])
        width, combine = num_warp_threads(), combiner(op, value.dtype)
        for extent, stride in flat_modes(coalesce(sharing)):
            if extent > 1 and width % (extent * stride):
                raise ValueError(
                    f"a reduction along {name} needs its threads in one warp, a power of two apart, but in {self} they "
                    f"are {coalesce(sharing).text}; place the atoms along the other axis"
                )
            for bit in range(extent.bit_length() - 1):
                value = combine(value, shuffle_xor(value, stride << bit, width))
        return value

    def reduce_C(self, fragment: Tensor, op: ReductionOp | str, axis: int) -> Vector:
        """Reduce a tile by ``op``, along N (``axis=1``) or M (``axis=0``). Each thread has a ``fragment`` of it.

        A fragment's shape is ``(V, M, N)``. This is :meth:`Vector.reduce` within the thread and then
        :meth:`reduce_lanes`.

        Returns:
            A vector with a lane for each of this thread's rows (or columns), in the order of :meth:`view_C`.

        Raises:
            ValueError: for another ``axis``, and where :meth:`reduce_lanes` does.
        """
        return self.reduce_lanes(self.view_C(fragment).load().reduce(op, axis=_checked_axis(axis)), op, axis)

    def broadcast_C(self, values: Vector, fragment: Tensor, axis: int) -> Vector:
        """The reverse of :meth:`reduce_C`: a vector like ``fragment.load()``, with each row's (or column's) value::

            acc.store(acc.load() / mma.broadcast_C(mma.reduce_C(acc, "add", 1), acc, 1))  # each row adds up to 1

        Args:
            values, axis: the result of :meth:`reduce_C`, and the axis that it took.
            fragment: gives the shape.

        Returns:
            A vector of the shape of ``fragment`` and the type of ``values``.

        Raises:
            ValueError: if ``values`` does not have a lane for each of this thread's rows (or columns).
        """
        shape = self._accumulator(fragment, "broadcast_C").shape
        lanes = self.view_C(make_view(0, make_layout(shape)))
        spread = values.broadcast_to(lanes.shape, axis=_checked_axis(axis))
        order = [int(lane) for lane in lanes]
        return spread.shuffle(spread, sorted(range(len(order)), key=order.__getitem__)).reshape(TensorShape(shape.tree))

    def as_operand_A(self, acc: Tensor, source: TiledMma | None = None) -> Tensor:
        """A view of an accumulator ``C`` as this MMA's ``(V, M, K)`` first operand, for the product ``C @ B.T``.

        No value leaves its thread. That suits ``mma.sync`` and ``wgmma`` on 16-bit types, with all atoms along M::

            tOrP = pv.make_fragment_A((TILE_M, TILE_N))
            tOrP.store(pv.as_operand_A(scores, qk).load())  # converts to the operand's type

        Args:
            acc: a ``(V, M, N)`` fragment.
            source: the MMA that made it; by default this one.

        Returns:
            A tensor in the registers of ``acc``, and of its type.

        Raises:
            ValueError: if a thread would need values that another holds.
        """
        return self._as_operand(MmaOperand.A, acc, source or self)

    def as_operand_B(self, acc: Tensor, source: TiledMma | None = None) -> Tensor:
        """A view of the accumulator ``acc`` as the ``(V, N, K)`` second operand, for the product ``A @ C``.

        That suits MFMA. ``source`` and the errors are as for :meth:`as_operand_A`.
        """
        return self._as_operand(MmaOperand.B, acc, source or self)

    def _as_operand(self, operand: MmaOperand, acc: Tensor, source: TiledMma) -> Tensor:
        what = f"as_operand_{operand.name}"
        layout = as_kind(source, TiledMma, f"{what}(source=...)")._accumulator(acc, what)
        if source._counts[2] > 1:
            raise ValueError(f"the atoms of {source} split K, so its accumulators are partial sums: add them up first")
        tile = make_layout([size(layout[1 + i]) * source._atom._op._shape[i] * source._counts[i] for i in (0, 1)])
        seen = tile if operand == MmaOperand.A else concat(tile[1], tile[0])
        least = tuple(self.tile_size_mnk.tree[axis] for axis in _AXES[operand])
        if any(extent % unit for extent, unit in zip(seen.shape_tree, least, strict=True)):
            raise ValueError(f"{self} takes {operand.name} in multiples of {least}, but got {seen.shape_tree}")
        holders, held = source._tv_layout(MmaOperand.C, tile)
        users, used = self._tv_layout(operand, seen)
        if _image(holders) != _image(users) or sorted(_image(held)) != sorted(_image(used)):
            raise ValueError(
                f"operand {operand.name} of {self} needs values in other threads than those where {source} leaves "
                "them; transpose both products, permute K, or go through shared memory"
            )
        order = composition(left_inverse(held), concat(used[0], *used[1]))
        return transform(acc, lambda whole: concat(*composition(concat(*modes(whole)[:3]), order), *modes(whole)[3:]))

    @also_keyword(thr_idx="tid")
    def get_slice(self, tid: IntTupleLike) -> ThrMma:
        """The view of thread ``tid``, whose ``partition_A``, ``_B`` and ``_C`` give its part of an operand."""
        return ThrMma(self, tid)

    thr_slice = get_slice

    def __repr__(self) -> str:
        return f"TiledMma<{self._atom._op}, {self.atom_layout.text}, {self.permutation_mnk.text}>"


def _checked_axis(axis: int) -> int:
    if type(axis) is not int or axis not in (0, 1):
        raise ValueError(f"an accumulator's axis is 0 for M or 1 for N, got {axis!r}")
    return axis


def _leaves_along(directions: Layout, axis: int) -> Layout:
    """The indices of a layout of coordinates at which only that component differs from 0."""
    leaves = zip(flat_modes(directions), flatten(make_layout(directions.shape).stride_tree), strict=True)
    return from_flat_modes(
        (extent, index) for (extent, step), index in leaves if isinstance(step, Basis) and step.path == (axis,)
    )


def _image(layout: Layout) -> list[int]:
    return [offset_of(i, layout) for i in range(size(layout))]


class ThrMma(TiledMma):
    """A tiled MMA as one thread sees it."""

    @also_keyword(tiled_mma="tiled", thr_idx="tid")
    def __init__(self, tiled: TiledMma, tid: IntTupleLike) -> None:
        vars(self).update(vars(tiled), thr_idx=tid)

    thr_idx: Any

    @property
    def tiled_mma(self) -> TiledMma:
        """The view itself, which serves as the whole MMA."""
        return self

    def partition_A(self, a: Tensor) -> Tensor:
        """This thread's ``(V, RestM, RestK, ...)`` of the ``(M, K, ...)`` tensor ``a``."""
        return self._partition(MmaOperand.A, a, self.thr_idx)

    def partition_B(self, b: Tensor) -> Tensor:
        """This thread's ``(V, RestN, RestK, ...)`` of the ``(N, K, ...)`` tensor ``b``."""
        return self._partition(MmaOperand.B, b, self.thr_idx)

    def partition_C(self, c: Tensor) -> Tensor:
        """This thread's ``(V, RestM, RestN, ...)`` of the ``(M, N, ...)`` tensor ``c``.

        Returns:
            A tensor that shares the memory of ``c``, and is indexed as the accumulator is.

        Example:
            >>> mma = fx.make_tiled_mma(fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float16)), fx.make_layout((1, 1, 1)))
            >>> mine = mma.get_slice(5).partition_C(fx.make_identity_tensor((16, 8)))
            >>> [each.unpack() for each in mine]
            [(1, 2), (1, 3), (9, 2), (9, 3)]
        """
        return self._partition(MmaOperand.C, c, self.thr_idx)


def make_tiled_mma(
    mma_atom: MmaAtom, atom_layout: Layout, permutation: Tile | Sequence[TileLike] | None = None
) -> TiledMma:
    """Repeat an MMA atom over more threads, and so over a larger tile. :func:`gemm` has an example of a whole kernel.

    Args:
        mma_atom: the atom.
        atom_layout: a static layout of how many atoms lie along ``(M, N, K)``. The atom at ``(m, n, k)`` has the
            threads ``lane + threads * atom_layout(m, n, k)``. Atoms at different K hold partial sums.
        permutation: for each of M, N and K, ``None``, a larger extent for the tile, or a layout that reorders the axis.

    Returns:
        A tiled MMA, whose :meth:`~TiledMma.get_slice` gives one thread's view of it.

    Raises:
        TypeError: if ``mma_atom`` is not an :class:`MmaAtom`.
        ValueError: if ``atom_layout`` does not number 0, 1, 2, ... once each, or the tile is no multiple of what the
            atoms cover.

    Example:
        >>> atom = fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float16))  # one warp, on 16 x 8 x 16
        >>> fx.make_tiled_mma(atom, fx.make_layout((2, 2, 1))).tile_size_mnk  # four warps
        IntTuple<(32,16,16)>
    """
    if not isinstance(mma_atom, MmaAtom):
        raise TypeError(f"make_tiled_mma needs an MmaAtom, from make_mma_atom; got {mma_atom!r}")
    if not (isinstance(atom_layout, Layout) and atom_layout.is_static and atom_layout.rank <= 3):
        raise ValueError(f"atom_layout must be a static (M, N, K) layout, got {atom_layout}")
    if size(right_inverse(atom_layout)) != size(atom_layout):
        raise ValueError(
            f"atom_layout must number the atoms 0, 1, 2, ... with no gaps or repeats, got {atom_layout.text}"
        )
    tilers = permutation.unpack() if isinstance(permutation, Tile) else permutation or ()
    if len(tilers) > 3:
        raise ValueError(f"permutation has an entry for each of M, N and K at most, got {len(tilers)}")
    padded = concat(*atom_layout, *[Layout(1, 0)] * (3 - atom_layout.rank))
    return TiledMma(mma_atom, padded, (*tilers, None, None, None)[:3])


def tiled_mma_partition(operand_id: MmaOperand, tiled_mma: TiledMma, t: Tensor, coord: IntTupleLike) -> Tensor:
    """The part of operand ``t`` that the thread ``coord`` holds."""
    tiled_mma = as_kind(tiled_mma, TiledMma, "tiled_mma_partition(tiled_mma=...)")
    return tiled_mma._partition(MmaOperand(operand_id), t, *flatten(IntTuple(coord).tree))


def tiled_mma_partition_shape(operand_id: MmaOperand, tiled_mma: TiledMma, shape: IntTupleLike) -> IntTuple:
    """The shape of a thread's part of an operand of this shape."""
    tiled_mma = as_kind(tiled_mma, TiledMma, "tiled_mma_partition_shape(tiled_mma=...)")
    return tiled_mma._arranged(MmaOperand(operand_id), make_ordered_layout(shape, 0))[1].shape


def mma_make_fragment(
    operand_id: MmaOperand, tiled_mma: TiledMma, input: _Shaped, *, stages: int | None = None
) -> Tensor:
    """``make_fragment_A``, ``_B`` or ``_C``, by operand."""
    tiled_mma = as_kind(tiled_mma, TiledMma, "mma_make_fragment(tiled_mma=...)")
    return tiled_mma._fragment(MmaOperand(operand_id), input, stages)
