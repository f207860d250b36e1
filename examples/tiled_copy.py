"""A transpose made of two tiled copies: rows go into shared memory 16 bytes at a time, and columns come out."""

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

TILE = (32, 32)


@flyc.kernel
def transpose_kernel(x, y):
    block, tid = (None, None, fx.block_idx.x, fx.block_idx.y), fx.thread_idx.x
    gX, gY = fx.flat_divide(x, TILE)[block], fx.flat_divide(fx.select(y, (1, 0)), TILE)[block]
    swizzle = fx.static(fx.SwizzleType.get(3, 2, 3))  # spreads a column over the banks, and keeps 4 floats together
    shared = fx.make_smem_tensor(fx.make_composed_layout(swizzle, fx.make_layout(TILE, (32, 1))), fx.Float32)

    # 16 x 8 threads, each with 1 x 4 values
    wide = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
    rows = fx.make_tiled_copy_tv(wide, fx.make_layout((16, 8), (8, 1)), fx.make_layout((1, 4), (4, 1))).get_slice(tid)
    fx.copy(rows, rows.partition_S(gX), rows.partition_D(shared))
    fx.barrier()

    # 32 x 4 threads, a warp to a column
    one = fx.make_copy_atom(fx.UniversalCopy32b(), fx.Float32)
    down = fx.make_tiled_copy_tv(one, fx.make_layout((32, 4), (1, 32)), fx.make_layout((1, 1), (1, 1))).get_slice(tid)
    fx.copy(down, down.partition_S(shared), down.partition_D(gY))


@flyc.jit
def transpose(x: fx.Tensor, y: fx.Tensor):
    """``y = x.T``, for a row-major f32 ``x`` whose extents are multiples of 32."""
    transpose_kernel(x, y).launch(grid=fx.ceil_div(x.shape, TILE), block=128)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, y = torch.randn(96, 160, device=device), torch.full((160, 96), torch.nan, device=device)
    transpose(x, y)
    assert torch.equal(y, x.T)
    print(f"tiled copy on {device}: exact")
