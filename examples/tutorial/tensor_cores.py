"""Step 3: ``ldmatrix`` and ``mma.sync``, on swizzled tiles."""

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .tiles import my_tiles, row_copy, store_pairs, whole_tiles

TILE = M, N, K = 128, 128, 64
THREADS = 128


def make_mma():
    """Four warps, each with a 64 x 64 share of the tile."""
    atom = fx.make_mma_atom(nvvm.MmaSync(fx.BFloat16))
    return fx.make_tiled_mma(atom, fx.make_layout((2, 2, 1), (1, 2, 0)), (32, 32, 16))


def multiply(tiled_mma, acc, sA, sB):
    """``acc += sA @ sB.T``, 16 values of K at a time."""
    ldmatrix, mma = fx.make_copy_atom(nvvm.LdMatrix(4), fx.BFloat16), tiled_mma.get_slice(fx.thread_idx.x)
    read_a = fx.make_tiled_copy_A(ldmatrix, tiled_mma).get_slice(fx.thread_idx.x)
    read_b = fx.make_tiled_copy_B(ldmatrix, tiled_mma).get_slice(fx.thread_idx.x)
    rA, rB = mma.make_fragment_A(sA), mma.make_fragment_B(sB)
    for k in fx.range_constexpr(K // 16):
        fx.copy(ldmatrix, read_a.partition_S(sA)[None, None, k], read_a.retile(rA)[None, None, k])
        fx.copy(ldmatrix, read_b.partition_S(sB)[None, None, k], read_b.retile(rB)[None, None, k])
        fx.gemm(mma, acc, rA[None, None, k], rB[None, None, k], acc)


@flyc.kernel
def tensor_cores_kernel(a, b, c):
    gA, gB, gC = my_tiles(a, b, c, TILE)
    swizzled = nvvm.make_swizzled_layout((M, K), fx.BFloat16)
    sA, sB = fx.make_smem_tensor(swizzled, fx.BFloat16), fx.make_smem_tensor(swizzled, fx.BFloat16)
    load, tiled_mma = row_copy(fx.UniversalCopy128b(), THREADS, K), make_mma()
    acc = tiled_mma.get_slice(fx.thread_idx.x).make_fragment_C(gC)
    acc.fill(0)

    for step in range(gA.shape[2]):
        fx.copy(load, load.partition_S(gA[None, None, step]), load.partition_D(sA))
        fx.copy(load, load.partition_S(gB[None, None, step]), load.partition_D(sB))
        fx.barrier()
        multiply(tiled_mma, acc, sA, sB)
        fx.barrier()
    store_pairs(tiled_mma, acc, gC)


@flyc.jit
def gemm(a, b, c):
    tensor_cores_kernel(a, b, c).launch(grid=whole_tiles(a, c, TILE), block=THREADS)
