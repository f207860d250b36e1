"""The tensor memory accelerator: one thread copies a whole box between global and shared memory."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import Any

from ...errors import CompileError
from ...ir import builder, types
from ...isa import tma
from ...layout import ComposedLayout, E, Layout, coalesce, flatten, offset_of, select
from ..atoms.copy_atom import CopyAtom, CopyOp, can_copy_bits
from ..enum import AddressSpace
from ..memory.pointer import Pointer
from ..memory.tensor import Tensor, as_tensor, make_view
from ..numeric import Int32, Int64, Integer, NumericMeta
from ..values.structure import Composite, Leaf
from .operands import address_in, static_count
from .pipeline import Mbarrier
from .swizzles import take_apart, tile_start

__all__ = ["TmaAtom", "make_tma_atom", "tma_store_commit", "tma_store_wait"]

_MAX_BOX = 256
_Panels = list[tuple[builder.Value, list[builder.Value]]]


class _TensorMap(Leaf):
    def __init__(self, value: builder.Value) -> None:
        self._value = value

    def _ir(self) -> builder.Value:
        return self._value

    def _kind(self) -> Hashable:
        return _TensorMap

    def _holding(self, value: builder.Value, like: tuple[object, ...] = ()) -> _TensorMap:
        return _TensorMap(value)


class _Row:
    """The bytes in a row of the tensor, as the host function knows them."""

    def __init__(self, nbytes: Integer) -> None:
        self._nbytes = nbytes

    def require_whole_pieces(self) -> None:
        """The hardware would overwrite what follows a row, up to the next 16 bytes, and say nothing."""
        with builder.current().trace.on_host():
            message = "a TMA store writes 16 bytes at a time, so the tensor's rows must be a multiple of that; got {}"
            (self._nbytes % 16 == 0).require(message, self._nbytes)


class _Box(Composite):
    """A tile in shared memory, and the panels that it is cut into. The hardware copies one panel at a time.

    Attributes:
        tile: the tile's layout, as it was given.
        layout: the same without its swizzle.
        coords: from the tile to the tensor's coordinates.
        panel: one panel's extent along each mode of the tensor.
        order: the tensor's modes as the tensor map has them, contiguous mode first.
        starts: where each panel starts, as an index into the tile.
    """

    def __init__(self, tile: Layout | ComposedLayout, layout: Layout, modes: Sequence[int], rank: int) -> None:
        self.tile, self.layout, self.size = tile, layout, math.prod(flatten(layout.shape_tree))
        parts = [layout[i] for i in range(layout.rank)]
        nested = [part for part in parts if part.depth]
        if len(nested) > 1 or any((part.depth, part.rank, part.stride_tree[0]) != (1, 2, 1) for part in nested):
            raise ValueError(
                f"a TMA box is flat, except that its contiguous mode may be (panel, panels); got {layout.text}"
            )
        extents, strides = flatten(layout.shape_tree), flatten(layout.stride_tree)
        steps = [math.prod(extents[:i]) for i in range(len(extents))]
        by_stride = sorted(range(len(extents)), key=strides.__getitem__)
        if coalesce(select(Layout(extents, strides), by_stride)) != Layout(self.size, 1):
            raise ValueError(f"a TMA box is compact, with extents up to {_MAX_BOX}; got {layout.text}")
        self.panel_size = nested[0].stride_tree[1] if nested and nested[0].shape_tree[1] > 1 else self.size
        self._leaves = list(zip(extents, strides, steps, strict=True))
        self.starts = [0]
        for extent, stride, step in self._leaves:
            if stride >= self.panel_size:
                self.starts = [start + i * step for i in range(extent) for start in self.starts]

        self.panel, pitches = [1] * rank, [1] * rank
        for mode, part in zip(modes, parts, strict=True):
            pitches[mode] = flatten(part.stride_tree)[0]
            self.panel[mode] = flatten(part.shape_tree)[0] if pitches[mode] < self.panel_size else 1
        self.order = sorted(range(rank), key=lambda mode: (self.panel[mode] == 1, pitches[mode]))
        left_out = [mode for mode in range(rank) if mode not in modes]
        sizes = [math.prod(flatten(part.shape_tree)) for part in parts] + [1] * len(left_out)
        self.coords = Layout(tuple(sizes), tuple(map(E, (*modes, *left_out))))

    def fits(self, tile: Layout) -> bool:
        """Whether a tile has these panels. They may lie further apart, as in some of the rows of a taller tile."""
        tile = coalesce(tile)
        if not tile.is_static or math.prod(flatten(tile.shape_tree)) != self.size:
            return False
        strides = [offset_of(step, tile) if stride >= self.panel_size else stride for _, stride, step in self._leaves]
        return tile == coalesce(Layout(flatten(self.layout.shape_tree), tuple(strides)))


class Tma(CopyOp):
    structured, fields = True, ("mbarrier", "multicast", "evict_first", "reduce")

    def __init__(self, tensor_map: _TensorMap, box: _Box, row_bytes: int, dtype: NumericMeta, row: _Row) -> None:
        self.box, self._map, self._box, self._row_bytes = box.layout, tensor_map, box, row_bytes
        self._dtype, self._row = dtype, row

    bit_size = property(lambda self: self._box.size * self._dtype.width)

    def origins(self, coords: Tensor) -> list[list[builder.Value]]:
        """The first coordinate of each panel of a box of the coordinate tensor, contiguous mode first."""
        if isinstance(coords._iterator, Pointer):
            raise TypeError(
                f"TMA addresses global memory by coordinates: use the atom's .coords or .box_at, not {coords}"
            )
        box = make_view((*flatten(coords[0].tree), *[0] * tma.MAX_RANK), self._box.coords)
        corners = [box[start].tree for start in self._box.starts]
        return [[Int32(corner[mode])._ir() for mode in self._box.order] for corner in corners]

    def _panels(self, coords: Tensor, tile: Tensor) -> _Panels:
        """Each panel's address in shared memory and its origin in the tensor."""
        origins, (pointer, plain, row_bytes) = self.origins(coords), tile_start(tile, "TMA")
        if not self._box.fits(plain) or (row_bytes, tile.dtype.width) != (self._row_bytes, self._dtype.width):
            raise ValueError(
                f"this TMA atom was made for boxes of {self._dtype.width}-bit elements laid out as {self.box.text} "
                f"in rows swizzled over {self._row_bytes} bytes; got {tile}"
            )
        if not can_copy_bits(self._dtype, tile.dtype):
            raise TypeError(
                f"TMA does not convert, but its tensor holds {self._dtype.__name__} and the tile "
                f"{tile.dtype.__name__}; give the tile the tensor's type, or fx.recast_iter it to keep the bits"
            )
        if (coalesce(coords.layout) == coalesce(self._box.coords)) is not True:
            raise ValueError(
                f"TMA copies a box of neighbouring coordinates, laid out as {self._box.coords.text}; got {coords}"
            )
        starts = (pointer + offset_of(start, plain) for start in self._box.starts)
        return list(zip((address_in(AddressSpace.Shared, start, "TMA") for start in starts), origins, strict=True))

    def move(self, src: Tensor, dst: Tensor, **state: Any) -> None:
        if isinstance(dst._iterator, Pointer) and dst.address_space == AddressSpace.Shared:
            self._load(self._panels(src, dst), **state)
        else:
            self._store(self._panels(dst, src), src.dtype, **state)

    def _load(
        self,
        panels: _Panels,
        mbarrier: Mbarrier | None = None,
        multicast: int | Integer | None = None,
        evict_first: bool = False,
        reduce: str | None = None,
    ) -> None:
        if reduce is not None:
            raise ValueError("a TMA load takes no reduce: only a store to global memory can add")
        if not isinstance(mbarrier, Mbarrier):
            raise TypeError(f"a TMA load needs mbarrier=, the Mbarrier that it signals; got {mbarrier!r}")
        load = tma.TmaLoad(len(self._box.order), multicast is not None, bool(evict_first))
        mask = Int32(0 if multicast is None else multicast)
        for address, origin in panels:
            load(address, self._map._ir(), mbarrier._address(), mask._ir(), *origin)

    def _store(self, panels: _Panels, dtype: NumericMeta, reduce: str | None = None, **state: object) -> None:
        if state:
            raise ValueError(
                f"a TMA store takes no {', '.join(state)}: it ends with tma_store_commit and tma_store_wait"
            )
        if reduce not in (None, "add"):
            raise ValueError(f'a TMA store takes reduce="add" or None, got {reduce!r}')
        if reduce and (dtype._mlir != self._dtype._mlir or dtype._mlir not in tma.ADDABLE):
            raise TypeError(
                "TMA adds Float16, BFloat16, Float32, and integers of 32 or 64 bits, to their own type; "
                f"got a tile of {dtype.__name__} and a tensor of {self._dtype.__name__}"
            )
        self._row.require_whole_pieces()
        for address, origin in panels:
            tma.TmaStore(len(origin), dtype._mlir if reduce else "")(address, self._map._ir(), *origin)


class TmaAtom(CopyAtom):
    """The copy atom of :func:`make_tma_atom`. Its global operand is a box of coordinates, and not of memory.

    ``fx.copy(atom, box, tile, mbarrier=barrier)`` loads: what lies outside the tensor reads as zero, and the barrier is
    told of ``nbytes``. ``multicast=mask`` sends the box to those blocks of the cluster, and ``evict_first=True`` marks
    data that is read once. ``fx.copy(atom, tile, box)`` stores, and skips what lies outside; with ``reduce="add"`` it
    adds each element atomically to the tensor's. One thread issues a copy, which is one instruction for each swizzled
    panel of the box.

    Along the contiguous mode, a box must start at a multiple of 16 bytes, and a tensor that is stored to must end at
    one: the hardware would overwrite what follows each row. The CPU back end checks the first, and every launch the
    second.

    Attributes:
        coords: the coordinate tensor of the whole tensor, to be divided into boxes.
        nbytes: the size of one box, with all its panels.
        dtype, box_layout: the elements' type, and the layout of a box in shared memory.
    """

    def __init__(self, op: Tma, extents: tuple[int | Integer, ...]) -> None:
        super().__init__(op, op._dtype.width)
        self.coords = Tensor((0,) * len(extents), Layout(extents, tuple(map(E, range(len(extents))))))
        self.nbytes, self.dtype, self.box_layout = op.bit_size // 8, op._dtype, op._box.tile

    def box_at(self, *origin: int | Integer) -> Tensor:
        """The box whose first element has the coordinate ``origin`` in the tensor.

        Returns:
            A coordinate tensor, which is the global operand of a copy.

        Raises:
            ValueError: unless there is one index for each of the tensor's modes.
        """
        if len(origin) != self.coords.layout.rank:
            raise ValueError(f"the tensor has {self.coords.layout.rank} modes, but the origin has {len(origin)}")
        return make_view(origin, self._op._box.coords)

    def prefetch(self, box: Tensor | None = None) -> None:
        """Start bringing a ``box`` into L2, or with no box the atom's descriptor into its cache."""
        for origin in [[]] if box is None else self._op.origins(as_tensor(box, "prefetch(box=...)")):
            tma.TmaPrefetch()(self._op._map._ir(), *origin)


def _checked_box(tensor: Tensor, box_layout: Layout | ComposedLayout, modes: Sequence[int] | None) -> tuple[_Box, int]:
    """The box, and the bytes in its swizzled rows."""
    plain, _, row_bytes = take_apart(box_layout, tensor.dtype, "TMA")
    rank, nbytes = tensor.layout.rank, tensor.dtype.width // 8
    if tensor.layout.depth > 1 or not plain.rank <= rank <= tma.MAX_RANK or not plain.is_static:
        raise ValueError(
            f"TMA needs a flat tensor of up to {tma.MAX_RANK} modes and a static box of no more; "
            f"got {tensor} and {plain.text}"
        )
    modes = tuple(range(plain.rank) if modes is None else modes)
    if len(modes) != plain.rank or len({mode for mode in modes if type(mode) is int} & set(range(rank))) != len(modes):
        raise ValueError(
            f"modes names a different mode of the tensor, from 0 to {rank - 1}, for each of the box's {plain.rank}; "
            f"got {modes}"
        )
    box = _Box(box_layout, plain, modes, rank)
    if max(box.panel) > _MAX_BOX:
        raise ValueError(f"a TMA box is compact, with extents up to {_MAX_BOX}; got {plain.text}")
    row = box.panel[box.order[0]] * nbytes
    if nbytes not in (1, 2, 4, 8) or row % 16 or (row_bytes > 16 and row != row_bytes):
        raise ValueError(
            f"a TMA box's rows are a multiple of 16 bytes, or as wide as its swizzle; "
            f"got {row} bytes in {box_layout.text}"
        )
    if len(box.starts) > 1 and box.panel_size * nbytes % 128:
        raise ValueError(f"the panels of a TMA box are a multiple of 128 bytes apart; got {box_layout.text}")
    return box, row_bytes


def make_tma_atom(
    tensor: Tensor, box_layout: Layout | ComposedLayout, *, modes: Sequence[int] | None = None
) -> TmaAtom:
    """The atom with which the Tensor Memory Accelerator (TMA) copies boxes of a global tensor, from or to shared
    memory.

    Call it in the ``@flyc.jit`` function, and pass the atom to the kernel. :class:`TmaAtom` says how to copy with it.

    Args:
        tensor: up to five modes. Its address, and its strides but one, must be multiples of 16 bytes.
        box_layout: the compact layout of one box in shared memory, plain or from :func:`make_swizzled_layout`. Its
            contiguous mode must be the tensor's too, and may span several swizzled panels.
        modes: the tensor's mode for each mode of the box; by default the first ones. A box has extent 1 in the others.
            So ``(2, 3)`` gives ``(tokens, dim)`` boxes of a ``(batch, heads, tokens, dim)`` tensor.

    Returns:
        An atom that serves for both loads and stores.

    Raises:
        ValueError: if TMA cannot copy such a box. What depends on the tensor's address and strides is a
            ``LaunchError``.
        CompileError: in a kernel.

    Example:
        >>> @flyc.kernel
        ... def load_kernel(tma):
        ...     tile = fx.make_smem_tensor(tma.box_layout, tma.dtype, alignment=128)
        ...     pipeline, state = Pipeline(stages=1, releases=1), PipelineState()
        ...     fx.copy(tma, tma.box_at(2, 4), tile, mbarrier=pipeline.acquire(state, tma.nbytes))
        ...     pipeline.wait(state)
        ...     fx.printf("{} {}", tile[0, None].load(), tile[1, None].load())  # the second row is outside
        >>> @flyc.jit
        ... def load(x):
        ...     load_kernel(make_tma_atom(x, fx.make_layout((2, 4), (4, 1)))).launch()
        >>> load(torch.arange(24, dtype=torch.int32).view(3, 8))
        [20, 21, 22, 23] [0, 0, 0, 0]
    """
    function, dtype = builder.current(), as_tensor(tensor, "make_tma_atom").dtype
    if function.is_kernel:
        raise CompileError("make_tma_atom runs on the host: call it in the @flyc.jit function, and pass the atom in")
    tma.TmaStore(1).check(function.trace.target)
    box, row_bytes = _checked_box(tensor, box_layout, modes)
    extents, strides, nbytes = flatten(tensor.layout.shape_tree), flatten(tensor.stride.tree), dtype.width // 8
    lead, *others = box.order
    ((Int64(strides[lead]) == 1) | (Int64(extents[lead]) <= 1)).require(
        f"TMA needs mode {lead} of the tensor contiguous, as it is in the box; its stride is {{}}", strides[lead]
    )
    numbers = [Int64(extents[mode]) for mode in box.order] + [Int64(strides[mode]) * nbytes for mode in others]
    attributes: dict[str, types.Attribute] = {
        "box": [box.panel[mode] for mode in box.order],
        "element": dtype._mlir,
        "swizzle_bytes": row_bytes,
    }
    value = builder.op(
        "fly.tensor_map", [tensor._pointer._ir(), *(x._ir() for x in numbers)], types.TENSOR_MAP, **attributes
    )
    return TmaAtom(Tma(_TensorMap(value), box, row_bytes, dtype, _Row(numbers[0] * nbytes)), extents)


def tma_store_commit() -> None:
    """Close the group of TMA stores that this thread has issued since the last one."""
    tma.BulkCommit()()


def tma_store_wait(pending: int = 0, *, read_only: bool = True) -> None:
    """Wait until at most ``pending`` groups still read shared memory, or without ``read_only`` still write.

    Raises:
        ValueError: if ``pending`` is not a static int from 0 to 63.
    """
    tma.BulkWait(static_count(pending, "pending", range(64)), read_only)()
