"""The MFMA atoms against plain products. The models follow AMD's formulas, so this checks the atoms' layouts."""

import ml_dtypes
import numpy as np
import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import rocdl
from tests.expr.atom_support import poison, product, run, same, small

FP8, BF8, FP6, BF6, FP4 = fx.Float8E4M3FN, fx.Float8E5M2, fx.Float6E2M3FN, fx.Float6E3M2FN, fx.Float4E2M1FN
ONE = fx.make_layout((1, 1, 1), (0, 0, 0))


@flyc.kernel
def tiled_product(tiled_mma, dtype, a, b, c):
    mma = tiled_mma.get_slice(fx.thread_idx.x)
    tCa, tCb, tCc = mma.partition_A(a), mma.partition_B(b), mma.partition_C(c)
    rA, rB, rC = fx.make_fragment_like(tCa, dtype), fx.make_fragment_like(tCb, dtype), fx.make_fragment_like(tCc)
    for fragment, source in ((rA, tCa), (rB, tCb), (rC, tCc)):
        fragment.store(source.load())
    fx.gemm(mma, rC, rA, rB, rC)
    tCc.store(rC.load())


def check_product(edge, k, dtype):
    sums = torch.int32 if dtype is fx.Int8 else torch.float32
    op = rocdl.MFMA(edge, edge, k, dtype, fx.Int32 if dtype is fx.Int8 else None)
    tiled_mma = fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_layout((1, 2, 1), (0, 1, 0)))
    a, b, c = (
        small(shape, sums, "cpu", i) for i, shape in enumerate([(edge, 2 * k), (2 * edge, 2 * k), (edge, 2 * edge)])
    )
    expected = product(a, b) + c
    run(lambda *tensors: tiled_product(tiled_mma, dtype, *tensors), a, b, c, block=128)
    same(c, expected)


@pytest.mark.parametrize(
    ("edge", "k", "dtype", "mnemonic"),
    [
        (16, 16, fx.Float16, "f32_16x16x16_f16"),
        (32, 8, fx.BFloat16, "f32_32x32x8_bf16"),
        (16, 4, fx.Float32, "f32_16x16x4_f32"),
        (32, 2, fx.Float32, "f32_32x32x2_f32"),
        (16, 32, fx.Int8, "i32_16x16x32_i8"),
        (16, 32, fx.Float8E4M3FNUZ, "f32_16x16x32_fp8_fp8"),
        (32, 16, fx.Float8E5M2FNUZ, "f32_32x32x16_bf8_bf8"),
    ],
)
def test_gfx942(monkeypatch, dumped, edge, k, dtype, mnemonic):
    monkeypatch.setenv("ARCH", "gfx942")
    check_product(edge, k, dtype)
    assert dumped("tiled_product").count(f"v_mfma_{mnemonic} ") == 2


@pytest.mark.parametrize(
    ("edge", "k", "dtype", "mnemonic"),
    [
        (16, 32, fx.BFloat16, "f32_16x16x32_bf16"),
        (32, 16, fx.Float16, "f32_32x32x16_f16"),
        (32, 32, fx.Int8, "i32_32x32x32_i8"),
        (16, 32, FP8, "f32_16x16x32_fp8_fp8"),
    ],
)
def test_gfx950(gfx950, dumped, edge, k, dtype, mnemonic):
    check_product(edge, k, dtype)
    assert dumped("tiled_product").count(f"v_mfma_{mnemonic} ") == 2


def fragments(dtype, layout, edge, k, rng):
    """A random matrix, and each lane's words of it as the atom's layout places them."""
    codes = rng.integers(0, 1 << dtype.width, (edge, k), dtype=np.uint8)
    values = codes.view(dtype.numpy_dtype).astype(np.float64)
    codes[~(np.abs(values) < 64)] = 0
    held = [[int(codes.flatten("F")[int(layout(lane, v))]) for v in range(32)] for lane in range(64)]
    packed = b"".join(
        sum(c << dtype.width * v for v, c in enumerate(row)).to_bytes(4 * dtype.width, "little") for row in held
    )
    words = torch.frombuffer(bytearray(packed), dtype=torch.int32).view(64, -1)
    return codes.view(dtype.numpy_dtype).astype(np.float64), words


@flyc.kernel
def scaled_product(atom, states, a, b, scales, c):
    lane = fx.thread_idx.x
    rA, rB, rC = (fx.make_fragment_like(x[lane, None]) for x in (a, b, c))
    rA.store(a[lane, None].load())
    rB.store(b[lane, None].load())
    rC.fill(0.5)
    fx.gemm(atom, rC, rA, rB, rC, **{name: scales[i, lane] for i, name in enumerate(states)})
    c[lane, None].store(rC.load())


@pytest.mark.parametrize(
    ("edge", "first", "second", "opsel", "states"),
    [
        (16, FP4, FP4, (0, 3), ("scale_a", "scale_b")),
        (16, FP8, FP4, (1, 2), ("scale_a", "scale_b")),
        (16, FP6, BF8, (3, 1), ("scale_a", "scale_b")),
        (32, FP8, BF6, (2, 0), ("scale_a", "scale_b")),
        (32, FP4, FP8, (1, 1), ("scale_a",)),
        (16, BF6, FP8, (2, 1), ()),
    ],
)
def test_scaled(gfx950, dumped, edge, first, second, opsel, states):
    k, rng = 2048 // edge, np.random.default_rng(0)
    atom = fx.make_mma_atom(rocdl.cdna4.MFMA_Scale(edge, edge, k, first, second, opsel_a=opsel[0], opsel_b=opsel[1]))
    (a, a_words), (b, b_words) = (
        fragments(*x, edge, k, rng) for x in ((first, atom.layout_A_tv), (second, atom.layout_B_tv))
    )
    scales = rng.integers(120, 134, (2, 64, 4), dtype=np.uint8)
    scales[0, 5] = 255  # NaN, for one block of row 5
    for matrix, lanes, byte, _ in zip((a, b), scales, opsel, states, strict=False):
        matrix *= lanes[:, byte].view(ml_dtypes.float8_e8m0fnu).astype(np.float64).reshape(-1, edge).T.repeat(32, 1)
    c, words = poison((64, edge * edge // 64), "cpu"), torch.from_numpy(scales.view(np.int32)[..., 0])
    run(lambda *tensors: scaled_product(atom, states, *tensors), a_words, b_words, words, c, block=64)
    places = [[int(atom.layout_C_tv(lane, v)) for v in range(len(c[0]))] for lane in range(64)]
    expected = (a @ b.T + 0.5).flatten("F")[places]
    same(c, torch.from_numpy(expected))
    assert c.isnan().sum() == edge * bool(states)
    (line,) = (line for line in dumped("scaled_product").splitlines() if "v_mfma" in line)
    assert ("v_mfma_scale" in line) == bool(states)
    for bit, name in enumerate(("op_sel", "op_sel_hi") if states else ()):
        bits = [byte >> bit & 1 for byte in opsel]
        assert f"{name}:[{bits[0]},{bits[1]},0]" in line if any(bits) else f"{name}:[1" not in line


def test_two_scale_bytes_of_zero_are_not_taken_for_no_scaling(gfx950, dumped):
    @flyc.kernel
    def tiny(c):
        ones, sums = fx.make_rmem_tensor(4, fx.Int32), fx.make_rmem_tensor(4, fx.Float32)
        ones.fill(0x22222222)
        sums.fill(0)
        fx.gemm(fx.make_mma_atom(rocdl.cdna4.MFMAScale(16, 16, 128, FP4)), sums, ones, ones, sums, scale_a=0, scale_b=0)
        c[fx.thread_idx.x] = sums[0]

    run(tiny, c := poison((64,), "cpu"), block=64)
    assert (c == 0).all() and "v_mfma_scale" in dumped("tiny")


def test_on_vectors(amd):
    @flyc.kernel
    def kernel(a, b, c):
        group, row = divmod(fx.thread_idx.x, 16)
        left, right = ((fx.get_iter(x[row, None]) + 4 * group).load(fx.Float16x4) for x in (a, b))
        for i, value in enumerate(rocdl.mfma_f32_16x16x16f16(fx.Float32x4, [left, right, fx.Float32x4(1), 0, 0, 0])):
            c[4 * group + i, row] = value

    a, b, c = small((16, 16), torch.float16, "cpu"), small((16, 16), torch.float16, "cpu", 1), poison((16, 16), "cpu")
    run(kernel, a, b, c, block=64)
    same(c, product(a, b) + 1)
    with pytest.raises(flydsl.KernelError, match="MFMA needs all 64 lanes of the warp, but lane 32"):
        run(kernel, a, b, c, block=32)


@pytest.mark.parametrize(
    ("arch", "op", "message"),
    [
        ("sm_90a", rocdl.MFMA(16, 16, 16, fx.Float16), "mfma is AMD's, but the target is sm_90a"),
        ("gfx950", fx.nvvm.MmaSync(fx.Float16), "mma_sync is NVIDIA's, but the target is gfx950"),
        ("gfx942", rocdl.MFMA(16, 16, 32, fx.Float16), "16x16x32 MFMA on f16 needs gfx950"),
        ("gfx942", rocdl.MFMA(16, 16, 32, FP8), "FNUZ types on gfx942"),
        ("gfx950", rocdl.MFMA(16, 16, 32, fx.Float8E4M3FNUZ), "this is e4m3fnuz on gfx950"),
        ("gfx942", rocdl.cdna4.MFMA_Scale(16, 16, 128, FP8), "mfma_scale needs gfx950"),
    ],
)
def test_an_instruction_that_the_target_lacks(monkeypatch, arch, op, message):
    monkeypatch.setenv("ARCH", arch)
    tiled_mma, (m, n, k) = fx.make_tiled_mma(fx.make_mma_atom(op), ONE), op._shape
    with pytest.raises(flydsl.CompileError, match=message):
        run(
            lambda *x: tiled_product(tiled_mma, op._dtypes[0], *x),
            *map(torch.zeros, [(m, k), (n, k), (m, n)]),
            block=64,
        )


def test_atoms_that_do_not_exist():
    with pytest.raises(ValueError, match=r"MFMAs on Float16 are \(16, 16, 16\).*got \(16, 16, 8\)"):
        rocdl.MFMA(16, 16, 8, fx.Float16)
    with pytest.raises(TypeError, match="sums Int8 in Int32, got Float32"):
        rocdl.MFMA(16, 16, 32, fx.Int8)
    with pytest.raises(TypeError, match="MFMA_Scale"):
        rocdl.MFMA(16, 16, 128, FP4)
    with pytest.raises(ValueError, match="opsel_b must be a static int from 0 to 3, got 4"):
        rocdl.cdna4.MFMA_Scale(16, 16, 128, FP4, opsel_b=4)
