"""Target-neutral programs in FlyDSL's own style, with none of the names that this package adds."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import arith, const_expr, gpu, range_constexpr
from flydsl.expr.typing import Int32, T


@flyc.kernel
def vector_add_kernel(A: fx.Tensor, B: fx.Tensor, C: fx.Tensor, block_dim: fx.Constexpr[int], width: fx.Constexpr[int]):
    bid, tid = fx.block_idx.x, fx.thread_idx.x

    def mine(tensor):
        tile = fx.slice(fx.logical_divide(tensor, fx.make_layout(block_dim * width, 1)), (None, bid))
        return fx.slice(fx.logical_divide(tile, fx.make_layout(width, 1)), (None, tid))

    atom = fx.make_copy_atom(fx.UniversalCopy(32 * width), fx.Float32)
    rA, rB, rC = (fx.make_rmem_tensor(fx.make_layout(width, 1), fx.Float32) for _ in range_constexpr(3))
    fx.copy_atom_call(atom, mine(A), rA)
    fx.copy_atom_call(atom, mine(B), rB)
    fx.memref_store_vec(fx.arith.addf(fx.memref_load_vec(rA), fx.memref_load_vec(rB)), rC)
    fx.copy_atom_call(atom, rC, mine(C))


@flyc.jit
def vector_add(
    A: fx.Tensor,
    B: fx.Tensor,
    C,
    n: fx.Int32,
    width: fx.Constexpr[int],
    stream: fx.Stream = fx.Stream(None),  # noqa: B008
):
    grid_x = (n + 64 * width - 1) // (64 * width)
    vector_add_kernel(A, B, C, 64, width).launch(grid=(grid_x, 1, 1), block=[64, 1, 1], stream=stream)


@pytest.mark.parametrize("width", [1, 4])
def test_vector_add(device, width):
    torch.manual_seed(0)
    a, b = torch.randn(2, 768, device=device)
    c = torch.full_like(a, torch.nan)
    vector_add(flyc.from_dlpack(a).mark_layout_dynamic(leading_dim=0, divisibility=4), b, c, 768, width)
    assert torch.equal(c, a + b)


def build_softmax(columns, threads=128):
    @fx.struct
    class SharedStorage:
        partial: fx.Array[fx.Float32, threads // 32, 16]

    @flyc.kernel(known_block_size=[threads, 1, 1])
    def softmax_kernel(X: fx.Tensor, Y: fx.Tensor):
        row, tid, wave_size = fx.block_idx.x, fx.thread_idx.x, fx.num_warp_threads()
        partial = fx.SharedAllocator().allocate(SharedStorage).peek().partial.view(fx.make_layout(threads // 32, 1))
        fast = arith.FastMathFlags.contract

        def block_reduce(value, mode):
            def combine(a, b):
                return a.maximumf(b) if const_expr(mode == "max") else a.addf(b, fastmath=fast)

            for step in range_constexpr(wave_size.bit_length() - 1):
                value = combine(value, value.shuffle_xor(1 << step, wave_size))
            if tid % wave_size == 0:
                fx.memref_store(value, partial, tid // wave_size)
            gpu.barrier()
            value = fx.memref_load(partial, 0)
            for wave in range_constexpr(1, threads // wave_size):
                value = combine(value, fx.memref_load(partial, wave))
            gpu.barrier()
            return value

        largest = fx.Float32(float("-inf"))
        for column in range(tid, columns, threads):
            largest = fx.arith.maxnumf(largest, X[row, column])
        largest = block_reduce(largest, "max")
        total = 0.0
        for column in range(tid, columns, threads):
            total = total + ((X[row, column] - largest) * 1.4426950408889634).exp2()
        total = block_reduce(total, "sum")
        for column in range(tid, columns, threads):
            Y[row, column] = fx.math.exp(X[row, column] - largest) / total

    @flyc.jit
    def launch(X: fx.Tensor, Y: fx.Tensor, m_in: Int32, stream: fx.Stream = fx.Stream(None)):  # noqa: B008
        softmax_kernel(X, Y).launch(grid=(fx.Index(m_in), 1, 1), block=(threads, 1, 1), stream=stream.value)

    return launch


def test_softmax_with_a_shared_block_reduction(device):
    torch.manual_seed(0)
    x = torch.randn(3, 300, device=device)
    y = torch.full_like(x, torch.nan)
    build_softmax(300)(x, y, 3)
    torch.testing.assert_close(y.double(), x.double().softmax(1), rtol=2e-6, atol=0)


@flyc.kernel
def moments_kernel(X: fx.Tensor, Out: fx.Tensor, n: fx.Int32):
    zeros, none = arith.constant(0.0, type=T.f32x4), arith.constant(0, type=T.i32)
    for i, state in range(fx.Index(0), fx.Index(n), fx.Index(4), init=[zeros, none.ir_value()]):
        chunk = fx.Vector.load(T.vec(4, T.f32), X, [i])
        negative = arith.cmpf(arith.CmpFPredicate.OLT, chunk[0], arith.constant(0.0, type=T.f32))
        count = arith.select(negative, fx.Int32(state[1]) + 1, state[1])
        results = yield [arith.addf(state[0], arith.mulf(chunk, chunk)), count.ir_value()]
    for _, state in range(0, n, 1, init=[fx.Float32(1.0)]):
        doubled = yield [state[0] * 2.0]
    if arith.cmpi(arith.CmpIPredicate.eq, fx.thread_idx.x, fx.Int32(0)):
        Out[0] = fx.Vector(results[0]).reduce(fx.ReductionOp.ADD)
        Out[1] = fx.Int32(results[1]).to(fx.Float32)
        Out[2] = doubled


@flyc.jit
def moments(X: fx.Tensor, Out: fx.Tensor, n: fx.Int32):
    moments_kernel(X, Out, n).launch(grid=(1, 1, 1), block=(2, 1, 1))


@pytest.mark.parametrize("n", [0, 20])
def test_loops_with_explicit_carried_values(device, n):
    x, out = torch.arange(-9.0, 15, device=device), torch.full((3,), torch.nan, device=device)
    moments(x, out, n)
    assert out.tolist() == [x[:n].square().sum().item(), (x[:n:4] < 0).sum().item(), 2**n]
