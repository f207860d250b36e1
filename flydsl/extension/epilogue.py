"""The end of a product: from the accumulator to global memory, by TMA or an element at a time."""

from __future__ import annotations

import itertools
from collections.abc import Callable

from .. import compiler as flyc
from .. import expr as fx
from ..expr import nvvm
from ..expr.memory.tensor import as_tensor
from ..expr.refusals import as_kind

__all__ = ["TmaEpilogue", "store_masked"]

_WARPGROUP, _ROWS = 128, 64  # the threads of a wgmma, and the rows of its accumulator


class TmaEpilogue:
    """Stores accumulators by TMA, a *subtile* of 64 rows at a time, while the kernel goes on to its next tile.

    Each warpgroup has buffers in shared memory, and fills one while TMA reads the others. Whatever lies outside the
    output is skipped. Every thread of the MMA makes the epilogue and calls its methods, :meth:`drain` last.

    Args:
        atom: the output's TMA atom, whose box is the subtile: 64 rows by a multiple of 8 columns, with either mode
            contiguous.
        mma: this thread's slice of a tiled MMA of :class:`~flydsl.expr.nvvm.Wgmma` atoms.
        storage: where the buffers lie, if not in shared memory of their own. It points to ``buffers * atom.nbytes``
            bytes for each warpgroup of ``mma``, aligned to 1024.
        first_barrier: warpgroup ``i`` of the block uses the named barrier ``first_barrier + i``.
        buffers: how many each warpgroup has, at least 2. With one for each subtile, a tile's stores never wait for TMA.

    Attributes:
        buffers: this warpgroup's, each laid out as a box.

    Raises:
        ValueError: if the MMA is not of that form, or there are fewer than 2 buffers.

    Example:
        >>> @flyc.kernel
        ... def store_kernel(tma_c):
        ...     atom = fx.make_mma_atom(fx.nvvm.Wgmma(128, fx.BFloat16))
        ...     mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1))).get_slice(fx.thread_idx.x)
        ...     epilogue, acc = TmaEpilogue(tma_c, mma), mma.make_fragment_C((64, 128))
        ...     acc.fill(9)  # in place of a main loop
        ...     gC = fx.local_tile(tma_c.coords, (64, 128), (fx.block_idx.x, 0))
        ...     epilogue.store(acc, gC, lambda values, coords: fx.min(values, 6.0))
        ...     epilogue.drain()
        >>> @flyc.jit
        ... def store(c):
        ...     tma_c = fx.nvvm.make_tma_atom(c, fx.nvvm.make_swizzled_layout((64, 64), c.dtype))
        ...     store_kernel(tma_c).launch(grid=fx.ceil_div(c.shape[0], 64), block=128)
        >>> store(c := torch.empty(100, 120, dtype=torch.float16))
        >>> c.unique().tolist()
        [6.0]
    """

    def __init__(
        self, atom: nvvm.TmaAtom, mma: fx.ThrMma, *, storage: fx.Pointer | None = None, first_barrier: int = 1,
        buffers: int = 2,
    ) -> None:  # fmt: skip
        if not isinstance(mma, fx.ThrMma) or fx.size(mma.thr_layout_vmnk[0]) != _WARPGROUP:
            raise ValueError(f"TmaEpilogue needs a thread's slice of a tiled MMA of Wgmma atoms, got {mma!r}")
        if buffers < 2:
            raise ValueError(f"TmaEpilogue needs at least 2 buffers, got {buffers}")
        self._atom, self._mma = as_kind(atom, nvvm.TmaAtom, "TmaEpilogue(atom=...)"), mma
        self._barrier, self._thread = first_barrier + fx.thread_idx.x // _WARPGROUP, mma.thr_idx % _WARPGROUP
        if storage is None:
            nbytes = buffers * atom.nbytes * int(fx.size(mma.thr_layout_vmnk)) // _WARPGROUP
            storage = fx.get_iter(fx.make_smem_tensor(nbytes, fx.Uint8, alignment=1024))
        start = fx.recast_iter(fx.Uint8, storage) + mma.thr_idx // _WARPGROUP * (buffers * atom.nbytes)
        self.buffers = [
            fx.make_view(fx.recast_iter(atom.dtype, start + i * atom.nbytes), atom.box_layout) for i in range(buffers)
        ]

    def store(
        self,
        acc: fx.Tensor | tuple[fx.Tensor, ...],
        tile: fx.Tensor,
        function: Callable[..., fx.Vector] | None = None,
    ) -> None:
        """Store a tile. On return the accumulator is free, though the last stores may still be on their way.

        Args:
            acc: this thread's fragment, or several of one shape, such as the two halves of a SwiGLU.
            tile: the part of ``atom.coords`` that it goes to.
            function: is called for each subtile with this thread's values of each fragment, as flat vectors, and then
                a tensor of their coordinates in the output. Those may lie outside it. It returns the values to store.

        Raises:
            ValueError: if the shapes disagree, the MMA permutes its tile, or several fragments come with no function.
        """
        if any(isinstance(mode, fx.Layout) for mode in self._mma.permutation_mnk.unpack()[:2]):
            raise ValueError(f"TmaEpilogue needs an MMA that does not permute rows or columns, got {self._mma!r}")
        fragments = [as_tensor(each, "store(acc=...)") for each in (acc if isinstance(acc, tuple) else [acc])]
        tCgC = self._mma.partition_C(tile)
        if len(fragments) != 1 and function is None:
            raise ValueError(f"{len(fragments)} accumulators need a function that makes one vector of them")
        if any(_extents(x) != _extents(tCgC) for x in fragments) or _extents(tCgC)[0] % (self._columns // 2):
            raise ValueError(
                f"the accumulators must have the shape of this thread's part of the tile, {tCgC.shape.text}, and "
                f"subtiles of {self._columns} columns must divide the MMA's; got {', '.join(map(str, fragments))}"
            )
        box = fx.composition(tile.layout, (_ROWS, self._columns))
        subtiles = zip(*map(self._subtiles, (tCgC, *fragments)), strict=True)
        self.acquire()
        for buffer, (coords, *parts) in zip(itertools.cycle(range(len(self.buffers))), subtiles):
            vectors = [part.load().reshape(self._columns // 2) for part in parts]
            values = function(*vectors, coords) if function else vectors[0]
            # The thread that issues the store is the warpgroup's first, whose first value is the subtile's corner.
            self.stage(values, buffer)
            self.flush(fx.make_view(coords[0], box), buffer)

    def _subtiles(self, fragment: fx.Tensor) -> list[fx.Tensor]:
        divided = fx.logical_divide(fragment, (self._columns // 2, None, None))  # ((value, subtile), M, N)
        values, rows, columns = _extents(fragment)
        places = itertools.product(range(rows), range(columns), range(values // (self._columns // 2)))
        return [divided[(None, subtile), m, n] for m, n, subtile in places]

    def acquire(self) -> None:
        """Wait until all of this warpgroup's buffers are free. It is also a barrier of the warpgroup."""
        self.drain()
        nvvm.named_barrier(self._barrier, _WARPGROUP)

    def stage(self, values: fx.Vector, buffer: int) -> None:
        """Write a subtile to ``buffers[buffer]``. :meth:`store` does this and then :meth:`flush` for each subtile.

        A kernel that cannot store the whole subtile calls :meth:`acquire` next, and copies the part that it wants.

        Args:
            values: this thread's part of a ``wgmma`` accumulator as wide as the subtile.
            buffer: its index. After :meth:`acquire` it may be any, and from then on they must be taken in turn.
        """
        sC = self.buffers[buffer]
        atom = fx.make_mma_atom(nvvm.Wgmma(self._columns, fx.BFloat16))  # the inputs' type does not show in C's layout
        mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1))).get_slice(self._thread)
        if sC.dtype.width != 16:
            return mma.partition_C(sC).store(values)
        stmatrix = nvvm.StMatrix(2 if self._columns % 16 else 4, transpose=self._is_column_major)
        copy = fx.make_tiled_copy_C(fx.make_copy_atom(stmatrix, sC.dtype), mma).get_slice(self._thread)
        rC = fx.make_rmem_tensor(copy.partition_S(sC).shape, sC.dtype)
        rC.store(values)
        fx.copy(copy, rC, copy.partition_D(sC))

    def flush(self, box: fx.Tensor, buffer: int) -> None:
        """Store a subtile by TMA.

        Args:
            box: where it goes, as from ``atom.box_at``.
            buffer: the one that :meth:`stage` has filled, or the kernel itself in a layout of its own.
        """
        nvvm.fence_proxy_async()
        self._wait(len(self.buffers) - 2)
        nvvm.named_barrier(self._barrier, _WARPGROUP)  # the subtile is whole, and the next buffer is free
        self._issue(self.buffers[buffer], box)

    @property
    def _columns(self) -> int:
        shape = _extents(self._atom.box_layout)
        if len(shape) != 2 or shape[0] != _ROWS or shape[1] % 8:
            raise ValueError(f"TmaEpilogue needs a box of {_ROWS} rows by a multiple of 8 columns, got {tuple(shape)}")
        return shape[1]

    @property
    def _is_column_major(self) -> bool:
        return int(self._atom.box_layout(1, 0)) == 1

    @flyc.jit
    def _issue(self, sC: fx.Tensor, box: fx.Tensor) -> None:
        if self._thread == 0:
            fx.copy(self._atom, sC, box)
            nvvm.tma_store_commit()

    def drain(self) -> None:
        """Wait until TMA has read the buffers. A kernel must do so before it ends."""
        self._wait(0)

    @flyc.jit
    def _wait(self, pending: int) -> None:
        if self._thread == 0:
            nvvm.tma_store_wait(pending)


@flyc.jit
def store_masked(values: fx.Vector, out: fx.Tensor, coords: fx.Tensor) -> None:
    """Store an accumulator an element at a time, and skip what lies outside ``out``. Any MMA, strides and target do.

    Args:
        values: this thread's values, as from ``acc.load()``.
        out: the whole matrix, or a view of it that ends where the stores must.
        coords: the coordinate in ``out`` of each value.

    Raises:
        ValueError: if there are not as many values as coordinates.

    Example:
        >>> @flyc.kernel
        ... def ones_kernel(c):
        ...     mma = fx.make_tiled_mma(fx.make_mma_atom(fx.UniversalFMA(fx.Float32)), fx.make_layout((2, 2, 1)))
        ...     tile = fx.local_tile(fx.make_identity_tensor(c.shape), (4, 4), (0, 0))
        ...     coords = mma.get_slice(fx.thread_idx.x).partition_C(tile)
        ...     store_masked(fx.full(4, 1, fx.Float32), c, coords)
        >>> @flyc.jit
        ... def ones(c):
        ...     ones_kernel(c).launch(block=4)
        >>> ones((whole := torch.zeros(3, 4))[:2, :3])
        >>> whole.int().tolist()
        [[1, 1, 1, 0], [1, 1, 1, 0], [0, 0, 0, 0]]
    """
    rows, columns = as_tensor(out, "store_masked(out=...)").shape.unpack()
    if len(values) != int(fx.size(coords)):
        raise ValueError(f"there are {fx.size(coords).text} coordinates, but {len(values)} values")
    for coord, value in zip(coords, values, strict=True):
        row, column = coord.unpack()
        if (row < rows) & (column < columns):
            out[row, column] = value


def _extents(tensor: fx.Tensor | fx.Layout | fx.ComposedLayout) -> list[int]:
    return [int(fx.size(mode)) for mode in tensor.shape]
