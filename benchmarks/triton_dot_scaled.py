"""A plain Triton GEMM on ``tl.dot_scaled``, fp4 by fp4, autotuned for each M. N and K are multiples of the tile."""

import triton
import triton.language as tl


def _suited(configs, arguments, **_):
    tallest = min(256, max(16, arguments["m"]))
    return [config for config in configs if tallest // 2 <= config.kwargs["TILE_M"] <= tallest]


CONFIGS = [
    triton.Config({"TILE_M": m, "TILE_N": n, "TILE_K": k}, num_warps=warps, num_stages=3)
    for m, n, k, warps in [
        *((m, n, k, 4) for m in (16, 32, 64) for n, k in ((32, 256), (32, 512), (64, 256))),
        (128, 64, 128, 4), (128, 128, 128, 4), (128, 128, 128, 8), (128, 256, 128, 8), (256, 128, 128, 8),
    ]
]  # fmt: skip


@triton.autotune(CONFIGS, key=["m"], prune_configs_by={"early_config_prune": _suited})
@triton.jit(do_not_specialize=["m"])
def kernel(
    a, a_scales, b, b_scales, out, m, N: tl.constexpr, K: tl.constexpr,
    TILE_M: tl.constexpr, TILE_N: tl.constexpr, TILE_K: tl.constexpr,
):  # fmt: skip
    rows = tl.program_id(0) * TILE_M + tl.arange(0, TILE_M)[:, None]
    columns = tl.program_id(1) * TILE_N + tl.arange(0, TILE_N)
    pairs, blocks = tl.arange(0, TILE_K // 2), tl.arange(0, TILE_K // 32)[None, :]
    x, x_scale = a + rows % m * (K // 2) + pairs[None, :], a_scales + rows % m * (K // 32) + blocks
    w, w_scale = b + columns[None, :] * (K // 2) + pairs[:, None], b_scales + columns[:, None] * (K // 32) + blocks
    total = tl.zeros((TILE_M, TILE_N), tl.float32)
    for _ in range(K // TILE_K):
        total = tl.dot_scaled(tl.load(x), tl.load(x_scale), "e2m1", tl.load(w), tl.load(w_scale), "e2m1", total)
        x, w, x_scale, w_scale = x + TILE_K // 2, w + TILE_K // 2, x_scale + TILE_K // 32, w_scale + TILE_K // 32
    tl.store(out + rows * N + columns[None, :], total.to(tl.bfloat16), mask=rows < m)
