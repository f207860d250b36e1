"""Outlier rows: where only a few rows of the weights cannot fold, they are multiplied apart, and their tiles fold.

The pass over A has each token in registers, so it takes the token's dot products with a copy of those rows, in f32.
The GEMM's epilogue puts them in place of its own sums. It knows such a row by its factor, whose bits are the row's
number among the outliers.
"""

from __future__ import annotations

from collections.abc import Callable

import flydsl.compiler as flyc
import flydsl.expr as fx

from ...._tensors import VECTOR_BYTES
from ....mx._decode import decode, load_codes, power_of_two
from ....mx._formats import BLOCK, Format
from .error_model import MAX_OUTLIERS, Summary
from .flags import LANES

_THREADS = 512


def outlier_bytes(blocks: int, form: Format) -> int:
    """Of the copy of a row: its codes, and then its scales."""
    return blocks * form.block_bytes + -(-blocks // VECTOR_BYTES) * VECTOR_BYTES


def launch_copy(data: fx.Tensor, scales: fx.Tensor, factors: fx.Tensor, summary: fx.Tensor, copies: fx.Tensor) -> None:
    """After the scan of the weights. ``copies`` is ``[batch, MAX_OUTLIERS, bytes]``."""
    outlier_kernel(data, scales, factors, summary, copies).launch(grid=copies.shape[0].unpack(), block=_THREADS)


@flyc.kernel
def outlier_kernel(
    data: fx.Tensor, scales: fx.Tensor, factors: fx.Tensor, summary: fx.Tensor, copies: fx.Tensor
) -> None:
    """A block numbers a matrix's outlier rows, and copies them. No result depends on their order."""
    batch, thread, (_, n, code_bytes) = fx.block_idx.x, fx.thread_idx.x, data.shape.unpack()
    count, rows = Summary.load(summary, batch).outliers, fx.make_smem_tensor(MAX_OUTLIERS, fx.Int32)
    found = fx.get_iter(fx.make_smem_tensor(1, fx.Int32))
    if count == 0:
        return
    if thread == 0:
        found[0] = 0
    fx.barrier()
    for row in range(thread, n, _THREADS):
        if factors[batch, row] < 0:
            taken = fx.Int32(fx.atomic_add(found, 1))
            rows[taken], factors[batch, row] = row, taken.bitcast(fx.Float32)
    fx.barrier()
    for number in range(count):
        source = fx.Int32(rows[number])
        for byte in range(thread, code_bytes, _THREADS):
            copies[batch, number, byte] = data[batch, source, byte]
        for block in range(thread, scales.shape[2].unpack(), _THREADS):
            copies[batch, number, code_bytes + block] = scales[batch, source, block]


def block_product(values: fx.Vector, copy: fx.Tensor, block: fx.Int32, blocks: fx.Int32, form: Format) -> fx.Float32:
    """Of one MX block of a token and of an outlier row. Each term has at most 8 bits, so it is exact in bf16."""
    codes = load_codes(fx.get_iter(copy) + block * form.block_bytes, BLOCK, form)
    weights = decode(codes, form) * power_of_two(copy[blocks * form.block_bytes + block])
    return (values * weights).to(fx.Float32).reduce("add")


@flyc.jit
def store_products(count: fx.Int32, own_part: Callable[[fx.IntLike], fx.Float32], products: fx.Tensor) -> None:
    """All threads add up their parts of a token's product with each outlier row, in a fixed order."""
    sums = fx.make_smem_tensor((MAX_OUTLIERS, LANES), fx.Float32)  # (row, warp)
    for number in range(count):
        part = fx.coop.warp_reduce(own_part(number), "add")
        if fx.lane_id() == 0:
            sums[number, fx.thread_idx.x // LANES] = part
    fx.barrier()
    if fx.thread_idx.x < count:
        total = fx.Float32(0)
        for warp in range(fx.block_dim.x // LANES):
            total += sums[fx.thread_idx.x, warp]
        products[fx.thread_idx.x] = total


def is_outlier(factors: fx.Vector) -> fx.Vector:
    return factors.bitcast(fx.Uint32) < MAX_OUTLIERS
