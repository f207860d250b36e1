"""From plain weights to Hopper's packed tiles, and back."""

from __future__ import annotations

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from ..._tensors import VECTOR_BYTES, with_aligned_rows
from ...mx._formats import BLOCK, FORMATS, Format
from .._config import ATOM_ROWS
from .._operands import Packed, Part, Plain, in_batches
from .fold import MAX_OUTLIERS, Summary, launch_copy, launch_scan, outlier_bytes
from .packing import PANEL_BYTES, TILE_K, WARPGROUP, PackedFragment, encode, packed_tile_bytes, rows_of, sign_bit


def prepare(weights: Plain, dtype: str) -> Packed:
    (batch, n, blocks), new = weights.scales.shape, weights.data.new_empty
    length = -(-blocks * BLOCK // TILE_K) * packed_tile_bytes(FORMATS[dtype]) // PANEL_BYTES
    result = Packed(
        new((batch, -(-n // ATOM_ROWS), length, PANEL_BYTES)),
        new((batch, n), dtype=torch.float32),
        new((batch, blocks * BLOCK), dtype=torch.bfloat16),
        new((batch, Summary.size(blocks)), dtype=torch.float32),
        new((batch, MAX_OUTLIERS, outlier_bytes(blocks, FORMATS[dtype]))),
    )
    data, scales = with_aligned_rows(weights.data.flatten(0, 1)), weights.scales.flatten(0, 1)
    _pack(data, scales, result.tiles.flatten(0, 1), *result[1:], new((batch, n, 2), dtype=torch.float32), dtype)
    return result


def packed(part: Part) -> Packed:
    return part.b if isinstance(part.b, Packed) else prepare(Plain(*part.b), part.problem.b)


@flyc.jit
def _pack(
    data: fx.Tensor, scales: fx.Tensor, tiles: fx.Tensor, factors: fx.Tensor, columns: fx.Tensor, summary: fx.Tensor,
    outliers: fx.Tensor, scratch: fx.Tensor, dtype: fx.Constexpr[str],
) -> None:  # fmt: skip
    data, scales = (in_batches(matrix, factors.shape[0].unpack()) for matrix in (data, scales))
    launch_scan(data, scales, FORMATS[dtype], factors, columns, summary, scratch)
    launch_copy(data, scales, factors, summary, outliers)
    grid = tiles.shape[0].unpack() * fx.ceildiv(scales.shape[2].unpack(), TILE_K // BLOCK)
    pack_kernel(data, scales, FORMATS[dtype], tiles).launch(grid=grid, block=WARPGROUP)


@flyc.kernel
def pack_kernel(data: fx.Tensor, scales: fx.Tensor, form: Format, tiles: fx.Tensor) -> None:
    """``data`` and ``scales`` are ``[batch, N, ...]``, and ``tiles`` is ``[batch * atoms, bytes / 128, 128]``."""
    thread, (_, n, blocks) = fx.thread_idx.x, scales.shape.unpack()
    atom, k_tile = divmod(fx.block_idx.x, fx.ceildiv(blocks, 2))
    batch, first_row = atom // fx.ceildiv(n, ATOM_ROWS), atom % fx.ceildiv(n, ATOM_ROWS) * ATOM_ROWS
    words, scale_bytes = [], []
    for block in (2 * k_tile, 2 * k_tile + 1):
        rows = []
        for row in rows_of(thread):
            codes, scale = fx.full(form.block_bytes // 4, 0, fx.Int32), fx.Int32(0)
            if first_row + row < n and block < blocks:
                source = fx.get_iter(data[batch, first_row + row, None]) + block * form.block_bytes
                codes = source.aligned(VECTOR_BYTES).load(fx.T.vec(len(codes), fx.Int32))
                scale = fx.Int32(scales[batch, first_row + row, block])
            rows.append(encode(codes, thread, form))
            scale_bytes.append(scale)
        words += [word for pair in zip(*rows, strict=True) for word in pair]
    fragment = PackedFragment(form, words, fx.Vector.from_elements(scale_bytes, fx.Uint8).bitcast(fx.Int32)[0])
    fragment.store(fx.get_iter(tiles[atom, k_tile * (packed_tile_bytes(form) // PANEL_BYTES), None]), thread)


def restore(weights: Packed, form: Format, n: int, k: int) -> Plain:
    """The inverse of :func:`prepare`, in torch."""
    tiles = weights.tiles.flatten(2).unflatten(2, (-1, packed_tile_bytes(form)))
    codes, scales = tiles[..., :-PANEL_BYTES].contiguous(), tiles[..., -PANEL_BYTES:]
    # Axes: batch, atom, k tile, and then warp, row in the warp, thread in the row, b and h as they are stored.
    scales = scales.unflatten(-1, (4, 8, 2, 2)).permute(0, 1, 3, 6, 4, 2, 5)
    if form.name == "fp4":
        words = codes.view(torch.int32)
        words = words & 0x77777777 | sum((words >> sign_bit(i) & 1) << 4 * i + 3 for i in range(8))
        codes = words.view(torch.uint8).unflatten(-1, (4, 8, 4, 2, 2, 4)).permute(0, 1, 3, 7, 4, 2, 6, 8, 5)
    else:
        codes = codes.unflatten(-1, (2, 4, 8, 4, 2, 2, 2, 2)).flip(-1).permute(0, 1, 4, 8, 5, 2, 3, 7, 10, 6, 9)
    data, scales = (x.flatten(5).flatten(1, 4) for x in (codes, scales))
    return Plain(data[:, :n, : k * form.bits // 8].contiguous(), scales[:, :n, : k // BLOCK].contiguous())
