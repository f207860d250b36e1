"""One GEMM kernel for any MMA atom: the atom says which thread holds which element, and partitioning does the rest."""

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

TILE_M, TILE_N, TILE_K = 32, 32, 16


@flyc.kernel
def gemm_kernel(tiled_mma, a, b, c):
    mma, (row, column, _) = tiled_mma.get_slice(fx.thread_idx.x), fx.block_idx
    gA = fx.flat_divide(a, (TILE_M, TILE_K))[None, None, row, None]  # (TILE_M, TILE_K, steps)
    gB = fx.flat_divide(b, (TILE_N, TILE_K))[None, None, column, None]
    gC = fx.flat_divide(c, (TILE_M, TILE_N))[None, None, row, column]
    rA, rB = mma.make_fragment_A((TILE_M, TILE_K)), mma.make_fragment_B((TILE_N, TILE_K))
    acc = mma.make_fragment_C(gC)
    acc.fill(0)
    for k in range(gA.shape[2]):
        rA.store(mma.partition_A(gA[None, None, k]).load())  # a store converts to the atom's type
        rB.store(mma.partition_B(gB[None, None, k]).load())
        fx.gemm(mma, acc, rA, rB, acc)
    mma.partition_C(gC).store(acc.load())


@flyc.jit
def gemm(a: fx.Tensor, b: fx.Tensor, c: fx.Tensor, tensor_cores: fx.Constexpr[bool]):
    """``c = a @ b.T``, for extents that are multiples of the tile's."""
    op, atoms = (fx.nvvm.MmaSync(fx.Float16), (2, 2, 1)) if tensor_cores else (fx.UniversalFMA(fx.Float32), (16, 8, 1))
    tiled_mma = fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_ordered_layout(atoms, (0, 1, 2)))
    gemm_kernel(tiled_mma, a, b, c).launch(grid=fx.ceil_div(c.shape, (TILE_M, TILE_N)), block=128)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    a, b = (torch.randn(rows, 80, device=device).half() for rows in (64, 96))
    for tensor_cores in (False, True):
        c = torch.full((64, 96), torch.nan, device=device)
        gemm(a, b, c, tensor_cores)
        error = (c - a.double() @ b.double().T).abs().max().item()
        print(f"tiled MMA with {'mma.sync' if tensor_cores else 'FMA'} on {device}: largest error {error:.1e}")
        assert error < 1e-4
