"""Step 1: a thread for each output."""

import flydsl.compiler as flyc
import flydsl.expr as fx


@flyc.kernel
def naive_kernel(a, b, c):
    row, column = 16 * fx.block_idx.y + fx.thread_idx.y, 16 * fx.block_idx.x + fx.thread_idx.x
    if row < c.shape[0] and column < c.shape[1]:
        total = 0.0
        for k in range(a.shape[1]):
            total += fx.Float32(a[row, k]) * fx.Float32(b[column, k])
        c[row, column] = total


@flyc.jit
def gemm(a, b, c):
    grid = fx.ceil_div((c.shape[1], c.shape[0]), (16, 16))
    naive_kernel(a, b, c).launch(grid=grid, block=(16, 16))
