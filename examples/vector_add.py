"""``c = a + b`` for vectors of any length, compiled once: a block takes a tile, and masks what lies past the end."""

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

THREADS, VALUES = 256, 4


@flyc.kernel
def vector_add_kernel(a, b, c):
    indices = fx.make_view(0, fx.make_identity_layout(fx.size(c)))
    tile = fx.make_layout((THREADS, VALUES), (1, THREADS))  # (thread, value) to an index: neighbours read neighbours
    mine = (fx.thread_idx.x, None), fx.block_idx.x
    tA, tB, tC, tI = (fx.logical_divide(x, tile)[mine] for x in (a, b, c, indices))
    for i in fx.range_constexpr(VALUES):
        if tI[i] < fx.size(c):
            tC[i] = tA[i] + tB[i]


@flyc.jit
def vector_add(a: fx.Tensor, b: fx.Tensor, c: fx.Tensor):
    """``c = a + b``, for three vectors of one length."""
    vector_add_kernel(a, b, c).launch(grid=fx.ceil_div(fx.size(c), THREADS * VALUES), block=THREADS)


if __name__ == "__main__":
    device = "cuda" if torch.cuda.is_available() else "cpu"
    for length in (1, 1024, 100_003):
        a, b = torch.randn(2, length, device=device)
        buffer = torch.full((length + 1,), torch.nan, device=device)
        vector_add(a, b, buffer[:length])
        assert torch.equal(buffer[:length], a + b) and buffer[length].isnan()
        print(f"vector add of {length} on {device}: exact")
