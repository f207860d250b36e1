"""From global memory to a swizzled tile of shared memory, with the edges masked."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm


class TileCopy:
    """A block's copy of one tile after another of a matrix of bytes. What lies outside ``limit`` becomes zeros.

    A thread moves pieces of ``size`` bytes. On NVIDIA :meth:`start` is ``cp.async``. On AMD it loads into registers,
    and :meth:`land` stores those.
    """

    def __init__(
        self, matrix: fx.Tensor, limit: tuple[fx.Int32, fx.Int32], tile: fx.Tensor, threads: int, size: int
    ) -> None:
        rows, width = shape = tuple(int(fx.size(mode)) for mode in tile.shape)
        self._limit, self._width, self._size = limit, width, size
        self._is_amd = flyc.get_backend().target.is_amd
        # Adjacent threads take adjacent pieces, which in shuffled codes are those of adjacent rows.
        run = 1 if matrix.shape[0].is_leaf else int(matrix.shape[0][0])
        across = min(width // size, threads // run)
        down = math.gcd(threads // across, rows)
        order = fx.make_layout(((run, down // run), across), ((1, run * across), run))
        op = fx.UniversalCopy(8 * size) if self._is_amd else nvvm.CpAsync(8 * size)
        self._atom = fx.make_copy_atom(op, fx.Uint8)
        copy = fx.make_tiled_copy_tv(self._atom, order, fx.make_layout((1, size))).get_slice(fx.thread_idx.x)
        self._is_active = down * across == threads or fx.thread_idx.x < down * across

        self._sources = copy.partition_S(fx.local_tile(matrix, shape, (0, None)))  # (byte, down, across, tile)
        self._targets, self._coords = copy.partition_D(tile), copy.partition_S(fx.make_identity_tensor(shape))
        self._pieces = tuple(itertools.product(range(rows // down), range(width // size // across)))
        self._staged = fx.make_rmem_tensor((size // 4, len(self._pieces)), fx.Int32)

    def _locate(self, number: fx.IntLike) -> Iterator[tuple[fx.Pointer, fx.Boolean]]:
        """Each piece of a tile, and whether it is inside. All are relative to the first, which saves registers."""
        sources, (rows, width) = self._sources[None, None, None, number], self._limit
        first_row, first_byte = self._coords[0].unpack()
        for piece in self._pieces:
            row, byte = self._coords.layout(0, *piece).unpack()
            inside = (first_byte + byte < width - number * self._width) & self._is_active
            yield fx.get_iter(sources[(None, *piece)]).aligned(self._size), row < fx.where(inside, rows - first_row, 0)

    def prefetch(self, number: fx.IntLike) -> None:
        for source, _ in self._locate(number):
            nvvm.prefetch(source)

    @flyc.jit
    def start(self, number: fx.IntLike, stage: fx.IntLike) -> None:
        """``stage`` is an offset in bytes."""
        run, sources = fx.make_layout(self._size), tuple(self._locate(number))
        if self._is_amd:
            self._staged.fill(0)
            for i, (source, is_inside) in enumerate(sources):
                if is_inside:
                    self._staged[None, i] = source.load(fx.T.vec(self._size // 4, fx.Int32))
        elif self._is_active:
            for piece, (source, is_inside) in zip(self._pieces, sources, strict=True):
                target = swizzled_address(self._targets, (0, *piece)) + stage
                fx.copy(self._atom, source.view(run), target.view(run), src_bytes=fx.where(is_inside, self._size, 0))

    @flyc.jit
    def land(self) -> None:
        if self._is_active:
            for i, piece in enumerate(self._pieces):
                target = swizzled_address(self._targets, (0, *piece)).aligned(self._size)
                fx.recast_iter(fx.Int32, target).store(self._staged[None, i].load())


def swizzled_address(tensor: fx.Tensor, coord: int | tuple[int, ...]) -> fx.Pointer:
    """Of an element of a swizzled tensor. Whole periods of the swizzle stay outside it, and cost no register."""
    layout, swizzle = tensor.layout, tensor.layout.inner
    periods, rest = divmod(int(layout.outer(coord)), period := 1 << swizzle.mask + swizzle.base + swizzle.shift)
    return fx.get_iter(tensor) + swizzle(layout.offset.unpack() + rest) + periods * period
