"""The portable kernel: decode a tile of weights into shared memory, and multiply with whatever MMA atom is given."""

from __future__ import annotations

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .._tensors import VECTOR_BYTES
from ..mx._decode import HALF, decode_half_block
from ..mx._formats import BLOCK, Format

_TILE, _THREADS = 64, 128  # each thread brings half a block of each operand
_PROMOTION_BLOCKS = 64  # tensor cores round their sums toward zero, so long ones are cut into stretches


def make_mma(atom: str) -> tuple[Any, Any]:
    """A tiled MMA of 128 threads, and the type of its inputs."""
    op, atoms, dtype = {
        "mma": (nvvm.MmaSync(fx.BFloat16), (2, 2, 1), fx.BFloat16),
        "fma": (fx.UniversalFMA(fx.Float32), (8, 16, 1), fx.Float32),
    }[atom]
    return fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_ordered_layout(atoms, (1, 0, 2))), dtype


def launch_portable(
    atom: str, wide: Any, planes: int, data: Any, scales: Any, form: Format, bias: Any, out: Any
) -> None:
    """``wide`` is bf16 (M, K, planes * batch); ``data``, ``scales`` and ``out`` have the batch first."""
    batch, m, n = out.shape.unpack()
    grid = batch * fx.ceildiv(m, _TILE) * fx.ceildiv(n, _TILE)
    portable_kernel(*make_mma(atom), wide, planes, data, scales, form, bias, out).launch(grid=grid, block=_THREADS)


@flyc.kernel
def portable_kernel(
    tiled_mma: Any, dtype: Any, wide: Any, planes: int, data: Any, scales: Any, form: Format, bias: Any, out: Any
) -> None:
    thread, (batches, m, n), blocks = fx.thread_idx.x, out.shape.unpack(), scales.shape[2].unpack()
    rest, tile_m = divmod(fx.block_idx.x, fx.ceildiv(m, _TILE))
    batch, tile_n = divmod(rest, fx.ceildiv(n, _TILE))

    padded = fx.make_layout((_TILE, BLOCK), (BLOCK + 8, 1))  # so that eight rows fall on different banks
    sA, sB = [fx.make_smem_tensor(padded, dtype) for _ in range(planes)], fx.make_smem_tensor(padded, dtype)
    mma = tiled_mma.get_slice(thread)
    tCrA, tCrB = mma.make_fragment_A(sB), mma.make_fragment_B(sB)
    total, partial = (mma.make_fragment_C((_TILE, _TILE)) for _ in range(2))
    total.fill(0)

    line, half = divmod(thread, 2)
    # Past an edge a thread reads the last row again, and what comes of that is never stored.
    a_row, b_row = fx.min(tile_m * _TILE + line, m - 1), fx.min(tile_n * _TILE + line, n - 1)
    *a_targets, b_target = (fx.get_iter(tile[line, None]) + HALF * half for tile in (*sA, sB))

    for first in range(0, blocks, _PROMOTION_BLOCKS):
        partial.fill(0)
        for block in range(first, fx.min(first + _PROMOTION_BLOCKS, blocks)):
            for plane, target in enumerate(a_targets):
                source = fx.get_iter(wide[a_row, None, plane * batches + batch]) + HALF * (2 * block + half)
                target.store(source.aligned(VECTOR_BYTES).load(fx.T.vec(HALF, fx.BFloat16)))
            b_target.store(
                decode_half_block(data[batch, None, None], scales[batch, None, None], b_row, 2 * block + half, form)
            )
            fx.barrier()
            tCrB.store(mma.partition_B(sB).load())
            for tile in sA:
                tCrA.store(mma.partition_A(tile).load())
                fx.gemm(mma, partial, tCrA, tCrB, partial)
            fx.barrier()
        total.store(total.load() + partial.load())

    tCc = mma.partition_C(fx.make_view((tile_m * _TILE, tile_n * _TILE), fx.make_identity_layout((_TILE, _TILE))))
    for i, value in enumerate(total.load()):
        row, column = tCc[i].unpack()
        if (row < m) & (column < n):
            out[batch, row, column] = value if bias is None else value + fx.Float32(bias[column])
