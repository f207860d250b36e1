"""An operand in shared memory: its tiles are copied to the stages as they are stored, and read a block at a time.

The four lanes that share a row of a 16-bit MMA's operand each take one MX block of a *step* of 128 values. That
permutes K, but alike in A and in B. A lane's values then lie together, under one scale, and an access moves 16 bytes.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx

from ..._tensors import VECTOR_BYTES
from ...mx._formats import BLOCK, Format
from .._gfx950.layout import ROWS, SCALE_ROWS, STEP_K, scale_view
from .._groups import RowTile
from .copying import TileCopy, swizzled_address
from .decode import Block, decoder
from .tiling import Tiling, row_bytes, scale_bytes

_LANES_K = STEP_K // BLOCK


class Operand(NamedTuple):
    """``data`` is ``[matrix, row, byte]``, plain or a view of shuffled codes. With no ``form`` it holds bf16."""

    data: fx.Tensor
    scales: fx.Tensor | None = None  # shuffled
    form: Format | None = None
    scale_alignment: int = VECTOR_BYTES

    @staticmethod
    def of_bf16(x: fx.Tensor) -> Operand:
        """From (row, k, matrix)."""
        (rows, k, matrices), (pitch, _, outer) = x.shape.unpack(), x.stride.unpack()
        layout = fx.make_layout((matrices, rows, 2 * k), (2 * fx.Int64(outer), 2 * fx.Int64(pitch), 1))
        return Operand(fx.recast_iter(fx.Uint8, fx.get_iter(x)).view(layout))


class StagedOperand:
    """The stages of ``rows`` of an operand, up to ``k``. The first is at ``shared``, and the others at offsets from it.

    A stage has room for ``height`` rows, which ``warps`` divide among them. In it :attr:`data` is (row, byte), and
    :attr:`scales` is (row, block). If ``rows`` have a matrix of scales to themselves, ``scale_matrix`` is its number.
    """

    def __init__(
        self, tiling: Tiling, operand: Operand, rows: RowTile, k: fx.Int32, height: int, warps: int, shared: fx.Pointer,
        scale_matrix: fx.Int32 | None = None,
    ) -> None:  # fmt: skip
        self._tiling, self.form, threads = tiling, operand.form, tiling.warps * fx.num_warp_threads()
        step, steps, count = row_bytes(operand.form, STEP_K), tiling.k // STEP_K, rows.end - rows.first
        gData = _from_row(operand.data[rows.matrix, None, None], rows.first)
        self.data = shared.view((_plain_stage if gData.shape[0].is_leaf else _shuffled_stage)(height, step, steps))
        self.copies = [TileCopy(gData, (count, row_bytes(operand.form, k)), self.data, threads, VECTOR_BYTES)]
        self._tCsData = self._partition(self.data, warps)
        if operand.scales is None:
            return

        groups, size = height // SCALE_ROWS, scale_bytes(tiling.k)
        plain = (shared + height * step * steps).view(fx.make_layout((1, groups, size), (0, size, 1)))
        sScales, self.scales = (
            fx.get_iter(plain).view(fx.make_composed_layout(fx.Swizzle(1, 5, 2), view[0, None, None].layout))
            for view in (plain, scale_view(plain))
        )
        if scale_matrix is None:
            gScales = _from_row(operand.scales[rows.matrix, None, None], rows.first // SCALE_ROWS)
        else:
            gScales = operand.scales[scale_matrix, None, None]
        limit = fx.ceildiv(count, SCALE_ROWS), scale_bytes(k)
        self.copies.append(TileCopy(gScales, limit, sScales, threads, operand.scale_alignment))
        self._tCsScales = self._partition(self.scales, warps, block_bytes=1)

    def _partition(self, stage: fx.Tensor, warps: int, block_bytes: int | None = None) -> fx.Tensor:
        """This lane's (byte of a block, row, step)."""
        tiling, block_bytes = self._tiling, block_bytes or row_bytes(self.form, BLOCK)
        warp_n, warp_k = tiling.warp_coord()
        part = int(fx.size(stage.shape[0])) // warps, block_bytes * _LANES_K * tiling.steps
        order = (0, 1) if flyc.get_backend().target.is_amd else (1, 0)
        lanes = fx.make_ordered_layout((fx.num_warp_threads() // _LANES_K, _LANES_K), order)
        atom = fx.make_copy_atom(fx.UniversalCopy(8), fx.Uint8)
        copy = fx.make_tiled_copy_tv(atom, lanes, fx.make_layout((1, block_bytes))).get_slice(fx.lane_id())
        return copy.partition_S(fx.local_tile(stage, part, (warp_n if warps > 1 else 0, warp_k)))

    def tiles(self, k_tile: fx.IntLike) -> list[tuple[TileCopy, fx.IntLike]]:
        """Each copy, with the number of its tile. Stages of a single step share their scales two by two."""
        scales = k_tile >> 1 if self._tiling.k == STEP_K else k_tile
        return list(zip(self.copies, (k_tile, scales), strict=False))

    def scales_offset(self, stage: fx.IntLike, k_tile: fx.IntLike) -> fx.IntLike:
        """From :attr:`scales` to those of a tile, which may be the second of two that share them."""
        return stage + 2 * (k_tile & 1) if self._tiling.k == STEP_K else stage

    def blocks(self, stage: fx.IntLike, k_tile: fx.IntLike, step: int) -> list[Block]:
        """This lane's block of each of its rows."""

        def chunk(row: int, i: int, dtype: fx.DType = fx.Int32) -> fx.Vector:
            pointer = swizzled_address(self._tCsData, (VECTOR_BYTES * i, row, step)) + stage
            return pointer.aligned(VECTOR_BYTES).load(fx.Int32x4).bitcast(dtype)

        def block(row: int) -> Block:
            if self.form is None:
                return functools.partial(chunk, row, dtype=fx.BFloat16)
            words = [word for i in range(self.form.block_bytes // VECTOR_BYTES) for word in chunk(row, i)]
            offset = self.scales_offset(stage, k_tile)
            scale = (swizzled_address(self._tCsScales, (0, row, step)) + offset).load()
            return decoder(fx.Vector.from_elements(words), scale, self.form)

        return [block(row) for row in range(int(fx.size(self._tCsData.shape[1])))]


# A stage is (row, byte), of rows that are `steps` times `step` bytes long. A line of global memory stays together in
# it, and is swizzled within itself, so that lanes that are served together fall on different banks. On NVIDIA those
# read a chunk of each block of two rows. With ldmatrix, and on AMD, they read the same chunk of 8 or 16 rows.


def _plain_stage(rows: int, step: int, steps: int) -> fx.ComposedLayout:
    target, chunks = flyc.get_backend().target, (step // VECTOR_BYTES).bit_length() - 1
    lanes = 4 if target.has("wide_lds_load") else 3  # as a logarithm, like chunks
    bits, shift = (min(chunks, lanes), max(chunks, lanes)) if target.is_amd or chunks <= lanes else (2, 3)
    layout = fx.make_layout((rows, (step, steps)), (step, (1, rows * step)))
    return fx.make_composed_layout(fx.Swizzle(bits, 4, shift), layout)


def _shuffled_stage(rows: int, step: int, steps: int) -> fx.ComposedLayout:
    chunks = step // VECTOR_BYTES
    layout = fx.make_ordered_layout(((ROWS, rows // ROWS), (VECTOR_BYTES, chunks * steps)), ((1, 3), (0, 2)))
    return fx.make_composed_layout(fx.Swizzle(2, 5, chunks.bit_length()), layout)


def _from_row(matrix: fx.Tensor, first: fx.Int32) -> fx.Tensor:
    return fx.get_iter(matrix[first, None]).view(matrix.layout)
