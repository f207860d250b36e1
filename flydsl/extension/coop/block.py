"""Collectives over a block. Every thread calls them, and a barrier must come before their storage is used again."""

from __future__ import annotations

import enum
import functools
import itertools
import math
from collections.abc import Hashable, Iterable
from typing import Any, ClassVar

from ... import compiler as flyc
from ... import expr as fx
from ...expr.numeric import Integer, Numeric, NumericMeta, V, scalar_type
from ...expr.vector import Vector
from ...ir import builder
from ...ir.target import MAX_BLOCK_THREADS
from .warp import Op, Value, combiner, warp_reduce, warp_scan_with_aggregate

_NARROWEST_WARP = 32  # sizes the storage, which may be declared before the target is known


class BlockReduceAlgorithm(enum.Enum):
    """How :class:`BlockReduce` works. The last two members are not implemented.

    With ``WARP_REDUCTIONS``, the default, each warp reduces by itself: it takes one barrier, and a slot for each warp.
    With ``RAKING`` the first warp reduces everything: it takes two barriers, and a slot for each thread.
    """

    WARP_REDUCTIONS = enum.auto()
    RAKING = enum.auto()
    RAKING_COMMUTATIVE_ONLY = enum.auto()
    WARP_REDUCTIONS_NONDETERMINISTIC = enum.auto()


class BlockScanAlgorithm(enum.Enum):
    """How :class:`BlockScan` works. Only ``WARP_SCANS`` is implemented."""

    WARP_SCANS = enum.auto()
    RAKING = enum.auto()
    RAKING_MEMOIZE = enum.auto()


_Algorithm = BlockReduceAlgorithm | BlockScanAlgorithm


@functools.cache
def _specialization(cls: type, *parameters: Hashable) -> Any:
    return cls(*parameters)


class _Collective:
    _algorithms: ClassVar[tuple[_Algorithm, ...]]  # those that are implemented, the default first

    def __class_getitem__(cls, parameters: object) -> Any:
        if not isinstance(parameters, tuple) or len(parameters) not in (2, 3):
            raise TypeError(f"write {cls.__name__}[dtype, block_size], then perhaps an algorithm; got {parameters!r}")
        dtype, size, algorithm, *_ = *parameters, None
        extents = tuple(size) if isinstance(size, tuple | list) else (size,)
        threads = math.prod(extents) if all(type(extent) is int and extent > 0 for extent in extents) else 0
        if not 0 < len(extents) <= 3 or not 0 < threads <= MAX_BLOCK_THREADS or threads & threads - 1:
            raise ValueError(
                f"block_size is an int or (x, y, z), in all a power of two up to {MAX_BLOCK_THREADS}; got {size!r}"
            )
        default = cls._algorithms[0]
        algorithm = default if algorithm is None else algorithm
        if not isinstance(algorithm, type(default)):
            raise TypeError(f"{cls.__name__}'s algorithm is a {type(default).__name__}, got {algorithm!r}")
        if algorithm not in cls._algorithms:
            raise NotImplementedError(f"{algorithm} is not implemented; use {' or '.join(map(str, cls._algorithms))}")
        return _specialization(cls, scalar_type(dtype), (*extents, 1, 1)[:3], algorithm)  # type: ignore[arg-type]

    def __init__(self, dtype: NumericMeta, block_size: tuple[int, int, int], algorithm: _Algorithm) -> None:
        self.dtype, self.block_size, self.algorithm = dtype, block_size, algorithm
        self.block_threads = threads = math.prod(block_size)
        slots = threads if algorithm is BlockReduceAlgorithm.RAKING else max(1, threads // _NARROWEST_WARP)
        self._slots = fx.Array.__class_getitem__((dtype, slots))
        self.SharedStorage = fx.Struct.__class_getitem__(slice("slots", self._slots))

    @property
    def warp_threads(self) -> int:
        """The threads of a warp that take part."""
        return min(self.block_threads, fx.num_warp_threads() if builder.tracing() else _NARROWEST_WARP)

    @property
    def num_warps(self) -> int:
        """The warps of the block."""
        return self.block_threads // self.warp_threads

    def __repr__(self) -> str:
        return f"{type(self).__name__}[{self.dtype.__name__}, {self.block_size}, {self.algorithm.name}]"

    def _thread(self) -> Integer:
        """The thread's linear index, once the launch is seen to have the right number of them."""
        message = f"{self} needs a block of {self.block_threads} threads, but the launch has {{}}"
        size: Iterable[fx.IntLike]
        try:
            size = fx.known_block_size()
        except RuntimeError:
            size = fx.block_dim
        width, height, depth = size
        threads = fx.Int32(width * height * depth)
        if threads.is_static() and threads != self.block_threads:
            raise ValueError(message.format(int(threads)))
        (threads == self.block_threads).require(message, threads)
        x, y, z = fx.thread_idx
        return x + width * (y + height * z)

    def _items(self, value: Value) -> list[Numeric]:
        return [self.dtype(item) for item in (value if isinstance(value, Vector) else [value])]

    def _slots_of(self, storage: fx.Struct) -> Any:
        if not isinstance(storage, self.SharedStorage):
            raise TypeError(f"storage= is allocator.allocate({self}.SharedStorage).peek(), got {storage!r}")
        return storage.slots

    @flyc.jit
    def _warp_totals(self, total: Numeric, thread: Integer, slots: fx.Array) -> Numeric:
        """Every group of ``num_warps`` lanes gets the totals of all warps, in order."""
        if thread % self.warp_threads == 0:
            slots[thread // self.warp_threads] = total
        fx.barrier()
        return slots[thread % self.num_warps]


class BlockReduce(_Collective):
    """Combines one value from each thread of the block. ``BlockReduce[dtype, block_size, algorithm]`` makes one.

    ``block_size`` is an ``int`` or ``(x, y, z)``, in all a power of two. ``algorithm`` is a
    :class:`BlockReduceAlgorithm`, and may be left out. :class:`GroupReduce` takes other sizes of block, and needs no
    storage of yours.

    Attributes:
        SharedStorage: the :class:`~flydsl.expr.Struct` to allocate for a call's ``storage``.

    Raises:
        TypeError: if ``dtype`` is not a scalar type, or ``algorithm`` is not one of this class's.
        ValueError: if ``block_size`` is not a power of two up to 1024.
        NotImplementedError: if the algorithm is not implemented.

    Example:
        >>> Sum = fx.coop.BlockReduce[fx.Float32, 128]
        >>> @flyc.kernel
        ... def normalise_kernel(x):
        ...     storage = fx.SharedAllocator().allocate(Sum.SharedStorage).peek()
        ...     x[fx.thread_idx.x] /= Sum(x[fx.thread_idx.x], "add", storage=storage)
        >>> @flyc.jit
        ... def normalise(x):
        ...     normalise_kernel(x).launch(block=128)
        >>> normalise(x := torch.ones(128))
        >>> x[0].item()
        0.0078125
    """

    _algorithms = BlockReduceAlgorithm.WARP_REDUCTIONS, BlockReduceAlgorithm.RAKING

    def __call__(self, value: Value, op: Op, *, storage: fx.Struct) -> Numeric:
        """Combine every thread's ``value``. Every thread of the block must call it.

        Args:
            value: a scalar, or a vector, whose lanes are combined too.
            op: as for :func:`warp_reduce`.
            storage: ``allocator.allocate(self.SharedStorage).peek()``. A barrier must come before it is used again.

        Returns:
            The block's total, as a ``dtype``, in every thread.

        Raises:
            TypeError: if ``storage`` is anything else.
            ValueError: if the launch has a static block of another size.
        """
        thread, slots = self._thread(), self._slots_of(storage)
        total = functools.reduce(combiner(op), self._items(value))
        if self.num_warps > 1 and self.algorithm is BlockReduceAlgorithm.RAKING:
            return self._rake(total, op, thread, slots)
        total = warp_reduce(total, op, width=self.warp_threads)
        if self.num_warps > 1:
            total = warp_reduce(self._warp_totals(total, thread, slots), op, width=self.num_warps)
        return self.dtype(total)

    @flyc.jit
    def _rake(self, value: Numeric, op: Op, thread: Integer, slots: fx.Array) -> Numeric:
        slots[thread] = value
        fx.barrier()
        if thread < self.warp_threads:
            column = [slots[thread + start] for start in fx.range_constexpr(0, self.block_threads, self.warp_threads)]
            slots[thread] = warp_reduce(functools.reduce(combiner(op), column), op)
        fx.barrier()
        return slots[0]


class BlockScan(_Collective):
    """``S = BlockScan[dtype, block_size]``: prefixes in the order of the linear thread index, x fastest.

    ``block_size`` is a power of two. An ``algorithm`` may follow it, but only ``WARP_SCANS`` is implemented. A vector
    ``value`` holds the thread's consecutive items. ``storage`` is as for :class:`BlockReduce`. The scans start from
    ``init``, which the aggregate leaves out.

    Raises:
        TypeError: if ``dtype`` is not a scalar type, or ``algorithm`` is not one of this class's.
        ValueError: if ``block_size`` is not a power of two up to 1024.
        NotImplementedError: if the algorithm is not implemented.

    Example:
        >>> Scan = fx.coop.BlockScan[fx.Int32, 64]
        >>> @flyc.kernel
        ... def offsets_kernel(counts):
        ...     storage = fx.SharedAllocator().allocate(Scan.SharedStorage).peek()
        ...     counts[fx.thread_idx.x] = Scan.exclusive(counts[fx.thread_idx.x], "add", storage=storage)
        >>> @flyc.jit
        ... def offsets(counts):
        ...     offsets_kernel(counts).launch(block=64)
        >>> offsets(counts := torch.full([64], 3))
        >>> counts[[0, 1, 2, 63]]
        tensor([  0,   3,   6, 189])
    """

    _algorithms = (BlockScanAlgorithm.WARP_SCANS,)

    def inclusive(
        self, value: V | Numeric | float, op: Op, *, storage: fx.Struct, init: Numeric | float | None = None
    ) -> V:
        """Each item, combined with all before it. Every thread of the block must call it.

        Args:
            value: a scalar, or a vector of this thread's consecutive items.
            op: as for :func:`warp_reduce`.
            storage: ``allocator.allocate(S.SharedStorage).peek()``. A barrier must come before it is used again.
            init: a value that comes before the first item.

        Returns:
            The prefixes of this thread's items, in the shape of ``value``.

        Raises:
            TypeError: if ``storage`` is anything else.
            ValueError: if the launch has a static block of another size.
        """
        return self.inclusive_with_aggregate(value, op, storage=storage, init=init)[0]

    def exclusive(
        self, value: V | Numeric | float, op: Op, *, storage: fx.Struct, init: Numeric | float | None = None
    ) -> V:
        """For each item, all before it combined. The first gets ``init``, or the identity of ``op``.

        ``value``, ``storage`` and the errors are as for :meth:`inclusive`.

        Returns:
            The prefixes of this thread's items, in the shape of ``value``.
        """
        return self.exclusive_with_aggregate(value, op, storage=storage, init=init)[0]

    def inclusive_with_aggregate(
        self, value: V | Numeric | float, op: Op, *, storage: fx.Struct, init: Numeric | float | None = None
    ) -> tuple[V, Numeric]:
        """:meth:`inclusive`, with the same ``value``, ``op``, ``storage`` and ``init``, and the block's total too.

        Returns:
            ``(prefixes, total)``. The total leaves ``init`` out.
        """
        prefixes, aggregate = self._scan(value, op, storage, init)
        return self._shaped(prefixes[1:], value), aggregate

    def exclusive_with_aggregate(
        self, value: V | Numeric | float, op: Op, *, storage: fx.Struct, init: Numeric | float | None = None
    ) -> tuple[V, Numeric]:
        """:meth:`exclusive`, with the same ``value``, ``op``, ``storage`` and ``init``, and the block's total too.

        Returns:
            ``(prefixes, total)``. The total leaves ``init`` out.
        """
        prefixes, aggregate = self._scan(value, op, storage, init)
        return self._shaped(prefixes[:-1], value), aggregate

    def _shaped(self, items: list[Numeric], like: Value) -> Any:
        if isinstance(like, Vector):
            return Vector.from_elements(items, self.dtype).reshape(like.shape)
        return self.dtype(items[0])

    def _scan(
        self, value: Value, op: Op, storage: fx.Struct, init: Numeric | float | None
    ) -> tuple[list[Numeric], Numeric]:
        """The prefixes before each of the thread's items and after the last, and the aggregate."""
        thread, slots, combine = self._thread(), self._slots_of(storage), combiner(op)
        own = list(itertools.accumulate(self._items(value), combine))
        _, before, aggregate = warp_scan_with_aggregate(own[-1], op, width=self.warp_threads, init=init)
        if self.num_warps > 1:
            totals = self._warp_totals(aggregate, thread, slots)
            _, earlier_warps, aggregate = warp_scan_with_aggregate(totals, op, width=self.num_warps)
            before = combine(fx.shuffle_idx(earlier_warps, thread // self.warp_threads, self.warp_threads), before)
        return [before, *(combine(before, each) for each in own)], self.dtype(aggregate)
