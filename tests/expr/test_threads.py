"""Thread indices, barriers, shuffles and votes."""

import numpy as np
import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from tests.expr.elementwise import BLOCK, FLOATS, INTEGERS, assert_same, edge_values, evaluate, every_value
from tests.expr.one_kernel import launch


@pytest.mark.parametrize("static", [True, False])
def test_indices_in_three_dimensions(device, static):
    out = torch.full((2, 1, 3, 4, 3, 5, 8), -1, dtype=torch.int32, device=device)

    @flyc.kernel
    def indices(out):
        (x, y, z), block = fx.thread_idx, fx.block_idx
        for i, value in enumerate([fx.lane_id(), fx.warp_idx(), *fx.block_dim, *fx.grid_dim]):
            out[block.z, block.y, block.x, z, y, x, i] = value

    @flyc.jit
    def host(out, width):
        indices(out).launch(grid=(3, 1, 2), block=(5 if static else width, 3, 4))

    host(out, 5)
    assert out.reshape(6, 60, 8).tolist() == [[[i % 32, i // 32, 5, 3, 4, 3, 1, 2] for i in range(60)]] * 6


def test_barriers_order_shared_memory(device):
    out = torch.full((2, 96), -1, dtype=torch.int32, device=device)
    seen = []

    @launch(out, block=96)
    def kernel(out):
        seen.extend([fx.known_block_size(), fx.num_warp_threads()])
        i, shared = fx.thread_idx.x, fx.make_smem_tensor(96, fx.Int32)
        shared[i] = i
        fx.warp_barrier()
        out[0, i] = shared[i ^ 31]
        fx.barrier()
        out[1, i] = shared[95 - i]

    assert out.tolist() == [[i ^ 31 for i in range(96)], list(range(95, -1, -1))]
    assert seen == [(96, 1, 1), 32]


@pytest.mark.parametrize("lanes", [None, 3])
def test_shuffles_keep_every_type(device, lanes):
    step = lanes or 1
    count, rng = BLOCK * step, np.random.default_rng(0)
    inputs = [(dtype, rng.choice(every_value(dtype), count)) for dtype in (fx.Float8E5M2, fx.Float6E2M3FN)]
    inputs += [(dtype, rng.choice(edge_values(dtype), count)) for dtype in FLOATS]
    inputs += [(t, list(rng.choice(np.array(edge_values(t), object), count))) for t in (fx.Boolean, *INTEGERS)]
    functions = {i: lambda *xs, i=i: fx.shuffle_xor(xs[i], 5, 32) for i in range(len(inputs))}
    for i, (dtype, got) in evaluate(device, functions, *inputs, lanes=lanes).items():
        assert dtype is inputs[i][0]
        assert_same(got, [inputs[i][1][(k // step ^ 5) * step + k % step] for k in range(count)], dtype)


def test_shuffle_directions_and_widths(device):
    k = np.arange(BLOCK)
    functions, sources = {}, {}
    for width in (2, 8, 32):
        for offset in (1, width - 1):
            for shuffle, source in (
                (fx.shuffle_xor, k ^ offset),
                (fx.shuffle_up, k - offset),
                (fx.shuffle_down, k + offset),
            ):
                key = shuffle.__name__, width, offset
                functions[key], sources[key] = lambda x, f=shuffle, o=offset, w=width: f(x, o, w), source
        functions["idx", width] = lambda x, w=width: fx.shuffle_idx(x, fx.lane_id() | w - 1, w)
        sources["idx", width] = k | width - 1
    for key, (_, got) in evaluate(device, functions, (fx.Int32, k)).items():
        assert_same(got, sources[key], key, k, where=sources[key] // key[1] == k // key[1])


def test_a_partial_warp_votes_and_shuffles(device):
    out = torch.full((2, 40), -1, dtype=torch.int64, device=device)

    @launch(out, block=40)
    def kernel(out):
        i = fx.thread_idx.x
        out[0, i] = fx.ballot(i % 3 == 1)
        out[1, i] = fx.shuffle_xor(i, 7, 8)

    first, second = (sum(1 << i % 32 for i in warp if i % 3 == 1) for warp in (range(32), range(32, 40)))
    assert out.tolist() == [[first] * 32 + [second] * 8, [i ^ 7 for i in range(40)]]


@pytest.mark.parametrize("width", [0, 12, 64])
def test_a_bad_width_is_refused(width):
    with pytest.raises(ValueError, match=f"power of two up to 32, got {width}"):
        evaluate("cpu", {"shuffle": lambda x: fx.shuffle_xor(x, 1, width)}, (fx.Int32, [0]))
