"""Step 2: tiles in shared memory, and 8 x 8 outputs for each thread."""

import flydsl.compiler as flyc
import flydsl.expr as fx

from .tiles import my_tiles, row_copy, whole_tiles

TILE = M, N, K = 128, 128, 16
THREADS = 256


@flyc.kernel
def shared_memory_kernel(a, b, c):
    gA, gB, gC = my_tiles(a, b, c, TILE)
    padded = fx.make_layout((M, K), (K + 8, 1))  # so that neighbouring rows start in different banks
    sA, sB = fx.make_smem_tensor(padded, fx.BFloat16), fx.make_smem_tensor(padded, fx.BFloat16)
    load = row_copy(fx.UniversalCopy128b(), THREADS, K)

    atom = fx.make_mma_atom(fx.UniversalFMA(fx.Float32))
    mma = fx.make_tiled_mma(atom, fx.make_ordered_layout((16, 16, 1), (1, 0, 2))).get_slice(fx.thread_idx.x)
    rA, rB, acc = mma.make_fragment_A(sA), mma.make_fragment_B(sB), mma.make_fragment_C(gC)  # acc is 8 x 8
    acc.fill(0)

    for step in range(gA.shape[2]):
        fx.copy(load, load.partition_S(gA[None, None, step]), load.partition_D(sA))
        fx.copy(load, load.partition_S(gB[None, None, step]), load.partition_D(sB))
        fx.barrier()
        rA.store(mma.partition_A(sA).load())
        rB.store(mma.partition_B(sB).load())
        fx.gemm(mma, acc, rA, rB, acc)
        fx.barrier()
    mma.partition_C(gC).store(acc.load())


@flyc.jit
def gemm(a, b, c):
    shared_memory_kernel(a, b, c).launch(grid=whole_tiles(a, c, TILE), block=THREADS)
