"""Pointers, tensors and register fragments."""

import numpy as np
import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl import CompileError, KernelError
from tests.expr.elementwise import every_value, name_of
from tests.expr.one_kernel import launch


def swizzle(mask, base, shift):
    return fx.static(fx.SwizzleType.get(mask, base, shift))


def poisoned(*shape, device, dtype=torch.int32):
    return torch.full(shape, -99, dtype=dtype, device=device)


def test_known_alignment_and_text():
    seen = []

    @launch(flyc.from_dlpack(torch.zeros(64), assumed_align=16), torch.zeros(3, 4, dtype=torch.float16), 1)
    def kernel(x, y, i):
        p = fx.get_iter(x)
        moved = [p, p + 3, p + 2, p + 3 + 1, p + i, p + i * 2, p + i * 8 - 4, p - i * 4, (p + i).aligned(8)]
        moved += [fx.apply_swizzle(p, swizzle(2, 3, 3)), fx.recast_iter(fx.Uint8, p) + 1]
        seen.extend([[each.alignment for each in moved], str(p), str(p + 1), str(y), str(y[1, None])])
        seen.extend([fx.ptrtoint(p).dtype, fx.ptrtoint(fx.get_dyn_shared()).dtype, str(fx.get_dyn_shared(fx.Int32))])

    assert seen == [
        [16, 4, 8, 16, 4, 8, 16, 16, 8, 8, 1],
        "Pointer<f32, global, align<16>>",
        "Pointer<f32, global>",
        "Tensor<f16, global, (?,?):(?{i64},1)>",
        "Tensor<f16, global, ?:1>",
        fx.Int64,
        fx.Int32,
        "Pointer<i32, shared, align<1024>>",
    ]


def test_pointer_arithmetic(device):
    x, out = torch.arange(16, dtype=torch.int32, device=device), poisoned(12, device=device)

    @launch(flyc.from_dlpack(x, assumed_align=16), out, 3)
    def kernel(x, out, i):
        p, q = fx.get_iter(x), fx.get_iter(out)
        q.store((p + 3).load(fx.Int32x4))
        q[4] = (p + 9 - fx.Uint32(i))[0]
        q[5] = (i + p)[-i + 1]
        q[6] = fx.inttoptr(fx.Int32, fx.ptrtoint(p) + 20).load()
        q[7] = fx.recast_iter(fx.Uint8, p)[4 * i]
        q[8] = fx.ptr_load(fx.add_offset(p, fx.Uint8(i)))
        fx.ptr_store(2.9, q + 9)
        q[10] = p.view(fx.make_layout((4, 4), (4, 1)))[1]

    assert out.tolist() == [3, 4, 5, 6, 6, 1, 5, 3, 3, 2, 4, -99]


def test_offsets_widen_before_they_overflow(device):
    """Only addresses are computed, so no large tensor is needed."""
    out = poisoned(6, device=device, dtype=torch.int64)

    @launch(torch.zeros(1, dtype=torch.float16, device=device), out, 4194305, 2**30)
    def kernel(x, out, rows, wide):
        p = fx.get_iter(x)
        tall = p.view(fx.make_layout((rows, 512), (512, 1)))
        broad = p.view(fx.make_layout((64, wide), (wide, 1)))
        views = [
            tall[rows - 1, None],
            broad[63, None],
            p.view(fx.make_layout((2, 4), (2**31, 1)))[rows % 2, None],
            fx.zipped_divide(broad, (16, 8))[None, (3, 0)],
            fx.zipped_divide(tall, (1, 512))[None, rows - 1],
            (p + wide + wide).view(fx.make_layout(1, 1)),
        ]
        for i, view in enumerate(views):
            out[i] = fx.ptrtoint(fx.get_iter(view)) - fx.ptrtoint(p)

    assert out.tolist() == [2 * elements for elements in (2**31, 63 * 2**30, 2**31, 48 * 2**30, 2**31, 2**31)]


def test_whole_tensors_move_in_logical_order(device):
    x = torch.arange(60, dtype=torch.int32, device=device).reshape(6, 10)[1:5, 2:8]
    out = poisoned(4, 24, device=device)

    @launch(flyc.from_dlpack(x), flyc.from_dlpack(out))
    def kernel(x, out):
        out[0, None] = x.load()
        fragment = fx.make_fragment_like(x)
        fragment.fill(-1)
        fragment[None, 2] = x[None, 5].load()
        fx.memref_store(7, fragment, (3, 0))
        out[1, None].store(fragment.load())
        fx.memref_store_vec(fx.make_view(5, fx.make_layout((4, 6), (6, 1))).load(), out[2, None])
        for i in range(24):
            out[3, i] = x[i]

    fragment = torch.full((4, 6), -1, device=device)
    fragment[:, 2], fragment[3, 0] = x[:, 5], 7
    expected = [x, fragment, 5 + torch.arange(24).reshape(4, 6), x]
    assert out.tolist() == [each.T.flatten().tolist() for each in expected]


def test_a_store_converts_and_a_load_keeps_signedness(device):
    bytes_ = torch.tensor([200, 0, 0], dtype=torch.uint8, device=device)
    halves, flags = poisoned(4, device=device, dtype=torch.bfloat16), torch.tensor([True] + [False] * 4, device=device)

    @launch(bytes_, halves, flags)
    def kernel(bytes_, halves, flags):
        halves[0], halves[1] = bytes_[0], flags[0]
        (fx.get_iter(halves) + 2).store(fx.Int32x2([257, 259]))
        bytes_[1], bytes_[2] = bytes_[0] + 100, halves[0] * 2.0
        flags[1] = bytes_[0] + 56
        (fx.get_iter(flags) + 2).store(~fx.get_iter(flags).load(fx.VectorAlias(fx.Boolean, 3)))

    assert (bytes_.tolist(), halves.tolist()) == ([200, 44, 255], [200, 1, 256, 260])
    assert flags.view(torch.uint8).tolist() == [1, 1, 0, 0, 1]


def test_swizzled_layouts_and_pointers(device):
    out = poisoned(3, 8, 32, device=device)

    @launch(flyc.from_dlpack(out), block=8)
    def kernel(out):
        row, plain = fx.thread_idx.x, fx.make_layout((8, 32), (32, 1))
        tile = fx.make_smem_tensor(fx.make_composed_layout(swizzle(3, 2, 3), plain), fx.Int32)
        tile[row, None] = fx.Vector.from_elements(range(32)) + 32 * row
        fx.barrier()
        start = fx.get_iter(tile)
        out[0, row, None] = start.view(plain)[row, None].load()
        out[1, row, None] = fx.apply_swizzle(start, swizzle(3, 4, 3)).view(plain)[row, None].load()
        for column in range(32):
            out[2, row, column] = tile[row, column]

    i = torch.arange(256)
    assert out.flatten(1).tolist() == [(i ^ (i >> 3 & 0b11100)).tolist(), i.tolist(), i.tolist()]


def test_a_vector_may_not_straddle_the_runs_of_a_swizzled_pointer():
    with pytest.raises(KernelError, match="keeps only 16 bytes together, but these 8 start at byte 12"):

        @launch(torch.zeros(2, dtype=torch.int32))
        def kernel(out):
            start = fx.apply_swizzle(fx.get_iter(fx.make_smem_tensor(256, fx.Int32)), swizzle(3, 4, 3))
            (start + 35).store(fx.Int32x2([1, 2]))


@pytest.mark.parametrize("dtype", [fx.Float32, fx.Float16, fx.Int8, fx.Int4, fx.Float6E3M2FN, fx.Boolean], ids=name_of)
def test_registers_take_run_time_indices(device, dtype):
    out = poisoned(8, 3, 8, device=device)

    @launch(flyc.from_dlpack(out), block=8)
    def kernel(out):
        i = fx.thread_idx.x
        fragment = fx.make_rmem_tensor((4, 2), dtype)
        fragment.store(fx.Vector.from_elements(range(8)))
        fragment[i] = -3
        fragment[None, 1 - i // 4][i % 4] = 0
        out[i, 0, None] = fragment.load()
        out[i, 1, None] = fx.select(fragment, [1, 0]).load()
        for j in range(8):
            out[i, 2, j] = fragment[j]

    for i in range(8):
        held = np.arange(8)
        held[i], held[i ^ 4] = -3, 0
        held = (held != 0).astype(int) if dtype is fx.Boolean else held
        assert out[i].tolist() == [held.tolist(), held.reshape(2, 4).T.ravel().tolist(), held.tolist()]


@pytest.mark.parametrize("dtype", [fx.Float4E2M1FN, fx.Float6E2M3FN], ids=name_of)
def test_packed_elements_can_be_read_one_by_one(device, dtype):
    values = np.resize(every_value(dtype), 64)
    bits = np.unpackbits(values.view(np.uint8)[:, None], axis=1, bitorder="little")[:, : dtype.width]
    out = poisoned(3, 64, device=device, dtype=torch.float32)

    @launch(torch.from_numpy(np.packbits(bits, bitorder="little")).to(device), out, block=64)
    def kernel(packed, out):
        i, start = fx.thread_idx.x, fx.recast_iter(dtype, fx.get_iter(packed))
        out[0, i] = start.view(fx.make_layout(64, 1))[i]
        out[1, i] = (start + 63)[i - 63]
        out[2, i] = start.view(fx.make_layout((8, 8), (1, 8)))[None, i // 8].load()[i % 8]

    assert out.tolist() == [values.astype(np.float32).tolist()] * 3


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x, i: x.load(), TypeError, "needs a static shape.*only at run time.*local_tile.*from_dlpack"),
        (lambda x, i: fx.make_rmem_tensor(4, fx.Int32)[4], IndexError, "at byte 16 of a register tensor of 16"),
        (lambda x, i: fx.make_rmem_tensor(4, fx.Int32)[i], KernelError, "at byte 28 of a register tensor of 16"),
        (lambda x, i: fx.make_rmem_tensor(i, fx.Int32), ValueError, "static layout"),
        (lambda x, i: fx.make_smem_tensor(i, fx.Int32), ValueError, "only at run time.*Constexpr.*get_dyn_shared"),
        (lambda x, i: fx.make_smem_tensor(fx.make_layout(4, -1), fx.Int32), ValueError, "strides of 0 or more"),
        (lambda x, i: fx.make_rmem_tensor(4, fx.Int32).store(fx.Int32x2(0)), ValueError, "2 lanes"),
        (lambda x, i: fx.ptrtoint(fx.get_iter(fx.make_rmem_tensor(4, fx.Int32))), ValueError, "no address"),
        (lambda x, i: fx.recast_iter(fx.Int4, fx.get_iter(x)).store(1), TypeError, "shares its byte"),
        (lambda x, i: fx.recast_iter(fx.get_iter(x), fx.Int8), TypeError, "first argument is the type"),
        (lambda x, i: fx.recast_iter(fx.Int4, fx.get_iter(x)) + i, TypeError, "moves by whole bytes"),
        (lambda x, i: fx.get_iter(x) + 1.5, TypeError, "1.5"),
        (lambda x, i: (fx.get_iter(x) + i).aligned(16).store(0), KernelError, "aligned"),
        (lambda x, i: fx.make_view((0, 0), fx.make_identity_layout((2, 2))).dtype, TypeError, "coordinate tensor"),
        (lambda x, i: fx.make_fragment_like(fx.make_layout(4, 1)), TypeError, "needs a dtype"),
    ],
)
def test_refusals(mistake, error, message):
    with pytest.raises(error, match=message):

        @launch(torch.zeros(16), 7)
        def kernel(x, i):
            mistake(x, i)


def test_the_host_cannot_read_a_tensor():
    @flyc.jit
    def host(x):
        x[0] = 1

    with pytest.raises(CompileError, match="only a kernel can access"):
        host(torch.zeros(1))


def test_blocks_and_threads_share_a_ragged_product(device):
    a, b = (torch.randint(-9, 9, (rows, 6), dtype=torch.int32) for rows in (21, 10))
    c = poisoned(24, 16, device=device)

    @launch(a.to(device), b.to(device), c[:21, :10], grid=(3, 2), block=8)
    def kernel(a, b, c):
        tiler, block, threads = (8, 8, 3), (fx.block_idx.x, fx.block_idx.y, None), fx.make_layout((2, 4), (4, 1))
        gA, gB = fx.local_tile(a, tiler, block, (1, None, 1)), fx.local_tile(b, tiler, block, (None, 1, 1))
        gC, cC = (fx.local_tile(x, tiler, block, (1, 1, None)) for x in (c, fx.make_identity_tensor(c.shape)))
        tCgA = fx.local_partition(gA, threads, fx.thread_idx.x, (1, None))
        tCgB = fx.local_partition(gB, threads, fx.thread_idx.x, (None, 1))
        tCgC, tCcC = (fx.local_partition(x, threads, fx.thread_idx.x) for x in (gC, cC))
        for i in range(4):
            for j in range(2):
                if fx.elem_less(tCcC[i, j], c.shape):
                    tCgC[i, j] = sum(tCgA[i, k, t] * tCgB[j, k, t] for k in (0, 1, 2) for t in (0, 1))

    expected = poisoned(24, 16, device="cpu")
    expected[:21, :10] = a @ b.T
    assert torch.equal(c.cpu(), expected)
