"""Step 4: ``cp.async`` loads two steps ahead of the multiplication."""

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .tensor_cores import THREADS, TILE, K, M, make_mma, multiply
from .tiles import my_tiles, row_copy, store_pairs, whole_tiles

STAGES = 3


@flyc.kernel
def cp_async_kernel(a, b, c):
    gA, gB, gC = my_tiles(a, b, c, TILE)
    swizzled = nvvm.make_swizzled_layout((M, K, STAGES), fx.BFloat16)
    sA, sB = fx.make_smem_tensor(swizzled, fx.BFloat16), fx.make_smem_tensor(swizzled, fx.BFloat16)
    load, tiled_mma, steps = row_copy(nvvm.CpAsync(128), THREADS, K), make_mma(), gA.shape[2]
    acc = tiled_mma.get_slice(fx.thread_idx.x).make_fragment_C(gC)
    acc.fill(0)

    def start_loading(step):
        if step < steps:
            fx.copy(load, load.partition_S(gA[None, None, step]), load.partition_D(sA[None, None, step % STAGES]))
            fx.copy(load, load.partition_S(gB[None, None, step]), load.partition_D(sB[None, None, step % STAGES]))
        nvvm.cp_async_commit()  # even an empty group, so that the count of groups in flight stays the same

    for step in fx.range_constexpr(STAGES - 1):
        start_loading(step)
    for step in range(steps):
        nvvm.cp_async_wait(STAGES - 2)
        fx.barrier()  # this step's tiles are in, and all threads are done with those of the step before
        start_loading(step + STAGES - 1)
        multiply(tiled_mma, acc, sA[None, None, step % STAGES], sB[None, None, step % STAGES])
    store_pairs(tiled_mma, acc, gC)


@flyc.jit
def gemm(a, b, c):
    cp_async_kernel(a, b, c).launch(grid=whole_tiles(a, c, TILE), block=THREADS)
