"""A plain Triton GEMM on ``tl.dot_scaled``, fp4 by fp4. N and K are multiples of the tile."""

import triton
import triton.language as tl


@triton.jit
def kernel(a, a_scales, b, b_scales, out, m, n, k, TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr):
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    pairs, blocks = tl.arange(0, TILE_K // 2), tl.arange(0, TILE_K // 32)
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for step in range(k // TILE_K):
        pair, block = step * (TILE_K // 2) + pairs, step * (TILE_K // 32) + blocks[None, :]
        x, x_scale = tl.load(a + rows % m * (k // 2) + pair[None, :]), tl.load(a_scales + rows % m * (k // 32) + block)
        w, w_scale = (
            tl.load(b + columns[None, :] * (k // 2) + pair[:, None]),
            tl.load(b_scales + columns[:, None] * (k // 32) + block),
        )
        total = tl.dot_scaled(x, x_scale, "e2m1", w, w_scale, "e2m1", total)
    tl.store(out + rows * n + columns[None, :], total.to(tl.bfloat16), mask=rows < m)
