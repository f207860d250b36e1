"""Vectors: lanes, shapes, broadcasting and reductions."""

import math

import numpy as np
import pytest
import torch

import flydsl.expr as fx
from flydsl import KernelError
from tests.expr.one_kernel import launch

V = np.arange(1, 13)
CASES = [
    (lambda v, i: v[::-3], V[::-3]),
    (lambda v, i: v.reshape((3, 4))[1, None], V.reshape(3, 4)[1]),
    (lambda v, i: v.reshape((3, (2, 2)))[None, (1, 0)], V.reshape(3, 2, 2)[:, 1, 0]),
    (lambda v, i: [v[i], v[-i], v[-1], v[fx.Uint8(i)], v[fx.Int64(i)]], [3, 11, 12, 3, 3]),
    (lambda v, i: [v.reshape((3, 4))[i, -1], v.reshape((3, 4))[1, -i], v.reshape((3, 4))[2, 1]], [12, 7, 10]),
    (lambda v, i: list(v), V),
    (lambda v, i: v[:3].reshape((3, 1)) * v[4:8].reshape((1, 4)), V[:3, None] * V[4:8]),
    (lambda v, i: v[:3].reshape((3, 1)) * v[4:7], V[:3, None] * V[4:7]),
    (lambda v, i: v.reshape((3, 4)) - v[:4], V.reshape(3, 4) - V[:4]),
    (lambda v, i: v.reshape((3, 4)) + v, 2 * V),
    (lambda v, i: v[:4].reshape((2, 2, 1)) + v[:4], 2 * V[:4]),
    (lambda v, i: v[:2].broadcast_to((3, 2)), np.broadcast_to(V[:2], (3, 2))),
    (lambda v, i: v[:2].shuffle(v[7:], [6, 0, 2, 2]), [12, 1, 8, 8]),
    (lambda v, i: v[:1].shuffle(v[5:6], [1, 0]), [6, 1]),
    (lambda v, i: v[:4].shuffle(v[4:8], [0, 4, 1, 5, 2, 6, 3, 7]), [1, 5, 2, 6, 3, 7, 4, 8]),
    (lambda v, i: (v % 3).select(v, -i), np.where(V % 3, V, -2)),
    (lambda v, i: (i > 5).select(v, 100 - v), 100 - V),
    (lambda v, i: v.to(fx.Uint8).bitcast(fx.Int32), V.astype("u1").view("i4")),
    (lambda v, i: v[:2].bitcast(fx.Int16), [1, 0, 2, 0]),
    (lambda v, i: (v[:8] > 5).bitcast(fx.Uint8), [0b11100000]),
    (lambda v, i: v[:8].to(fx.Int4).bitcast(fx.Int32).bitcast(fx.Int4), [1, 2, 3, 4, 5, 6, 7, -8]),
    (lambda v, i: [v.reduce(op) for op in fx.ReductionOp], [78, math.factorial(12), 12, 1]),
    (lambda v, i: [v.reduce("add", 100), (v - 3).to(fx.Uint8).reduce("max"), (v > 11).reduce("max")], [178, 255, 1]),
    (lambda v, i: [(v > 4).reduce("add"), v[:1].reduce("mul"), (v / 4).reduce("add") * 2], [8, 1, 39]),
    (lambda v, i: fx.Int32x4(7) + fx.Int32x4([1, 2, 3, i]) + fx.Int32x4(v[:4]), [9, 11, 13, 13]),
    (lambda v, i: fx.ones_like(v) + fx.zeros_like(v) + fx.empty_like(v) + fx.full_like(v, i), [3] * 12),
    (lambda v, i: fx.Vector.from_elements([1.5, -2, 3], fx.BFloat16) * fx.full(3, 2, fx.Float16), [3, -4, 6]),
    (lambda v, i: [fx.Vector.from_elements(range(200), t)[i + 190] for t in (fx.Uint8, fx.Float16)], [192, 192]),
    (lambda v, i: [fx.Vector.from_elements([k % 3 == 0 for k in range(200)])[i + k] for k in (190, 191)], [1, 0]),
    (lambda v, i: [fx.Vector.from_elements(range(200), fx.Int4)[i + k] for k in (190, 189, 3)], [0, -1, 5]),
    (lambda v, i: [fx.Vector.from_elements([v[3]] * 3)[1], fx.Vector.from_elements([v[2], v[0]])[i - 1]], [4, 1]),
]


def test_against_numpy(device):
    out = torch.full((len(CASES), 12), -99, dtype=torch.int32, device=device)

    @launch(torch.tensor(V, dtype=torch.int32, device=device), out, 2)
    def kernel(x, out, i):
        v = fx.Vector.load(fx.VectorAlias(fx.Int32, 12), x, [0])
        for row, (function, _) in enumerate(CASES):
            fx.Vector.from_elements(function(v, i), fx.Int32).store(out, [row, 0])

    for row, (_, expected) in enumerate(CASES):
        expected = np.ravel(expected).tolist()
        assert out[row].tolist() == expected + [-99] * (12 - len(expected)), row


def test_float_max_skips_nan_and_min_propagates_it(device):
    x = torch.tensor([1, math.nan, 3, 2], device=device)

    @launch(x)
    def kernel(x):
        v = fx.get_iter(x).load(fx.Float32x4)
        x[0], x[1] = v.reduce("max"), v.reduce("min")

    assert x[0] == 3 and x[1].isnan()


@pytest.mark.parametrize("shape", [(4, 1), (2, 2)])
def test_conversions_keep_the_shape(device, shape):
    """Inside, they work on flat bitcasts, with which a column would broadcast to a square."""
    conversions = [
        lambda v: v.to(fx.Float8E4M3FN),
        lambda v: v.to(fx.Float8E8M0FNU),
        lambda v: v.to(fx.Float4E2M1FN).to(fx.Float32),
        lambda v: v.to(fx.Float64).to(fx.BFloat16),
        lambda v: (v * 2).to(fx.Int64).to(fx.BFloat16) / 2,
        lambda v: v.to(fx.Float16, rounding_mode=fx.RoundingMode.upward),
        lambda v: fx.rocdl.cdna4.cvt_sr_f32_to_bf16(v, v.to(fx.Int32)),
    ]
    x, out = torch.tensor([0.5, 1, 2, 4], device=device), torch.zeros(len(conversions), 4, device=device)
    shapes = []

    @launch(x, out)
    def kernel(x, out):
        for row, convert in enumerate(conversions):
            converted = convert(fx.get_iter(x).load(fx.Float32x4).reshape(shape))
            shapes.append(converted.shape)
            converted.store(out, [row, 0])

    assert set(shapes) == {shape} and (out == x).all()


def test_shapes_survive():
    seen = []

    @launch(torch.zeros(1))
    def kernel(x):
        v = fx.full(((2, 2), 3), x[0], fx.Float32)
        seen.extend([v + 1, 1 + v, v > v, v.to(fx.Int8), fx.exp(v), v[:3] * v, fx.Vector(v), v.bitcast(fx.Int64)])

    assert [v.shape for v in seen] == [((2, 2), 3)] * 6 + [(12,), (6,)]
    assert (repr(seen[2]), seen[0].numel, len(seen[0])) == ("Vector<i1, ((2, 2), 3)>", 12, 12)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda v, i: v[4], IndexError, "lane 4 is out of range"),
        (lambda v, i: v[i], KernelError, "index 7 is out of range for 4 lanes"),
        (lambda v, i: v.reshape((2, 2))[0, i - 4], KernelError, "index 3 is out of range for 2 lanes"),
        (lambda v, i: v + v[:3], ValueError, "do not broadcast"),
        (lambda v, i: v.reshape((3, 2)), ValueError, "cannot have the shape"),
        (lambda v, i: v[:3].bitcast(fx.Int64), ValueError, "not whole Int64s"),
        (lambda v, i: v.shuffle(v, [8]), IndexError, r"lanes in 0\.\.7"),
        (lambda v, i: bool(v), RuntimeError, "no single truth value"),
        (lambda v, i: fx.full(i, 0, fx.Int32), ValueError, "static shape"),
        (lambda v, i: fx.Int32x2([1, 2, 3]), ValueError, "3 lanes cannot have the shape"),
    ],
)
def test_refusals(mistake, error, message):
    with pytest.raises(error, match=message):

        @launch(torch.zeros(4), 7)
        def kernel(x, i):
            mistake(fx.get_iter(x).load(fx.Float32x4), i)
