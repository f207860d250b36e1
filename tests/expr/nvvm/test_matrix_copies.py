"""``ldmatrix`` and ``stmatrix``: alone against PTX's description, and as tiled copies around an MMA."""

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm
from tests.expr.atom_support import BF16, E4M3, F16, TF32, needs_sm, noise, poison, product, run, same, small, staged

FORMS = [(count, transpose) for count in (1, 2, 4) for transpose in (False, True)]


def in_registers(matrices, transpose):
    """PTX: four consecutive lanes hold a row, two elements each, and register i holds matrix i."""
    matrices = matrices.reshape(-1, 8, 8)
    return (matrices.mT if transpose else matrices).reshape(-1, 32, 2).permute(1, 0, 2).reshape(32, -1)


@pytest.mark.parametrize(("dtype", "bits"), [(torch.int8, 8), (torch.int16, 16), (torch.int32, 32)])
def test_ldmatrix_alone(device, dtype, bits):
    forms, width = [form for form in FORMS if bits < 32 or not form[1]], 128 // bits

    @flyc.kernel
    def load(rows, out):
        tile, lane = staged(rows, rows.layout), fx.thread_idx.x
        for i, (count, transpose) in enumerate(forms):
            held = fx.make_rmem_tensor(width * count // 4, rows.dtype)
            fx.copy(fx.make_copy_atom(nvvm.LdMatrix(count, transpose), bits), tile[lane, None], held)
            fx.make_view(fx.get_iter(out[i, lane, None]), held.layout).store(held.load())

    rows, out = noise((32, width), dtype, device), poison((len(forms), 32, width), device, dtype)
    run(load, rows, out, block=32)
    for got, (count, transpose) in zip(out.view(torch.int16), forms, strict=True):
        same(got[:, : 2 * count], in_registers(rows.view(torch.int16)[: 8 * count], transpose))


def test_stmatrix_alone(device):
    needs_sm(device, 90)

    @flyc.kernel
    def store(values, out):
        lane = fx.thread_idx.x
        for i, (count, transpose) in enumerate(FORMS):
            tile, held = staged(out[i, None, None], values.layout), fx.make_rmem_tensor(2 * count, fx.Int16)
            held.store(fx.make_view(fx.get_iter(values[lane, None]), held.layout).load())
            fx.copy(fx.make_copy_atom(nvvm.StMatrix(count, transpose), 16), held, tile[lane, None])
            fx.barrier()
            out[i, lane, None].store(tile[lane, None].load())

    values, out = noise((32, 8), torch.int16, device), poison((len(FORMS), 32, 8), device, torch.int16)
    run(store, values, out, block=32)
    for got, (count, transpose) in zip(out, FORMS, strict=True):
        same(in_registers(got[: 8 * count], transpose), values[:, : 2 * count])
        assert (got[8 * count :] == -77).all()


@pytest.mark.parametrize(
    ("dtype", "count_a", "count_b", "transpose", "warps", "tile"),
    [
        (F16, 4, 4, False, (1, 2, 0), (32, 32, 16)),
        (BF16, 4, 4, True, (2, 1, 0), (32, 32, 16)),
        (BF16, 4, 4, False, (1, 2, 0), (None, None, 32)),  # one call spans two steps of K
        (F16, 4, 4, True, (1, 2, 0), (64, 32, 32)),
        (F16, 2, 2, True, (1, 2, 0), None),
        (F16, 1, 1, False, (2, 1, 0), (None, fx.make_layout((8, 2, 2), (1, 16, 8)), None)),
        (TF32, 4, 2, False, (1, 2, 0), None),
        (E4M3, 4, 4, False, (1, 2, 0), (32, 32, 32)),
    ],
    ids=str,
)
def test_ldmatrix_feeds_mma(device, dtype, count_a, count_b, transpose, warps, tile):
    needs_sm(device, 89 if dtype is E4M3 else 80)
    m, n, k = 64, 32, 64 // dtype.itemsize

    @flyc.kernel
    def multiply(a, b, c):
        tiled = fx.make_tiled_mma(fx.make_mma_atom(nvvm.MmaSync(a.dtype)), fx.make_layout((2, 2, 1), warps), tile)
        mma = tiled.get_slice(fx.thread_idx.x)
        rA, rB, acc = mma.make_fragment_A((m, k)), mma.make_fragment_B((n, k)), mma.make_fragment_C(c)
        for x, held, count, make in ((a, rA, count_a, fx.make_tiled_copy_A), (b, rB, count_b, fx.make_tiled_copy_B)):
            shared = staged(x, nvvm.make_swizzled_layout(x.shape.unpack(), x.dtype, int(not transpose)))
            copy = make(fx.make_copy_atom(nvvm.LdMatrix(count, transpose), x.dtype), tiled).get_slice(fx.thread_idx.x)
            fx.copy(copy, copy.partition_S(shared), copy.retile(held))
        acc.fill(0)
        fx.gemm(mma, acc, rA, rB, acc)
        mma.partition_C(c).store(acc.load())

    a, b, c = small((m, k), dtype, device), small((n, k), dtype, device, 1), poison((m, n), device)
    run(multiply, a, b, c, block=128)
    same(c, product(a, b))


@pytest.mark.parametrize(("warpgroup", "count", "transpose"), [(1, 4, 0), (1, 4, 1), (1, 2, 1), (0, 4, 0), (0, 1, 1)])
def test_stmatrix_stores_accumulators(device, warpgroup, count, transpose):
    needs_sm(device, 90)

    @flyc.kernel
    def store(c, out):
        op, atoms = (nvvm.Wgmma(32, fx.Float16), (2, 1, 1)) if warpgroup else (nvvm.MmaSync(fx.Float16), (4, 2, 1))
        tiled = fx.make_tiled_mma(fx.make_mma_atom(op), fx.make_ordered_layout(atoms, 0), (None, 32, None))
        mma = tiled.get_slice(fx.thread_idx.x)
        held = fx.make_fragment_like(mma.make_fragment_C(c), fx.Int16)
        held.store(mma.partition_C(c).load())
        shared = fx.make_smem_tensor(nvvm.make_swizzled_layout((128, 64), fx.Int16, 1 - transpose), fx.Int16)
        copy = fx.make_tiled_copy_C(fx.make_copy_atom(nvvm.StMatrix(count, transpose), 16), tiled)
        copy = copy.get_slice(fx.thread_idx.x)
        fx.copy(copy, copy.retile(held), copy.partition_D(shared))
        fx.barrier()
        for i in range(fx.thread_idx.x, 128 * 64, 256):
            out[i] = shared[i]

    c, out = noise((128, 64), torch.int16, device), poison((128, 64), device, torch.int16)
    run(store, c, out, block=256)
    same(out, c)


def test_rows_must_be_contiguous():
    @flyc.kernel
    def load(x):
        columns = fx.make_smem_tensor((32, 8), fx.Int16)
        atom = fx.make_copy_atom(nvvm.LdMatrix(4), 16)
        fx.copy(atom, columns[fx.thread_idx.x, None], fx.make_rmem_tensor(8, fx.Int16))

    with pytest.raises(ValueError, match="rows of 16 contiguous bytes"):
        run(load, torch.zeros(1), block=32)
    with pytest.raises(ValueError, match="would split values of 32 bits"):
        fx.make_copy_atom(nvvm.LdMatrix(4, transpose=True), fx.Float32)
