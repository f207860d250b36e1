"""Structs, unions, arrays and the allocators. C's layout comes from ctypes."""

import ctypes
import random
from dataclasses import FrozenInstanceError

import numpy as np
import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr.struct import Storage


@fx.struct
class Pair:
    count: fx.Int32
    total: "fx.Float32"

    def plus(self, x):
        return Pair(self.count + 1, self.total + x)


@fx.struct
class Cfg:
    n: fx.Constexpr[int]
    scale: fx.Float32


@fx.union
class Word:
    real: fx.Float32
    bits: fx.Uint32
    parts: fx.Array[fx.Uint8, 4]


@fx.struct
class Mixed:
    tag: fx.Int8
    wide: fx.Float64
    pair: Pair
    half: fx.Align[fx.Int16, 16]


def run(body, *args, block=1, **launch):
    kernel = flyc.kernel(body)

    @flyc.jit
    def host(a, b):
        kernel(*[a, b][: len(args)]).launch(block=block, **launch)

    host(*(*args, None, None)[:2])


def random_record(rng, depth):
    """A type, and its twin in ctypes."""
    scalars = {
        fx.Int8: ctypes.c_int8,
        fx.BFloat16: ctypes.c_int16,
        fx.Float32: ctypes.c_float,
        fx.Int64: ctypes.c_int64,
    }
    dtype, kind = rng.choice(list(scalars)), rng.randrange(2) if depth == 0 else rng.randrange(depth // 2 * 2, 4)
    if kind < 2:
        count = rng.randint(1, 5)
        return (fx.Array[dtype, count], scalars[dtype] * count) if kind else (dtype, scalars[dtype])
    fields = {f"f{i}": random_record(rng, depth - 1) for i in range(rng.randint(1, 4))}
    ours, base = (fx.Struct, ctypes.Structure) if kind == 2 else (fx.Union, ctypes.Union)
    twin = type("Twin", (base,), {"_fields_": [(name, each[1]) for name, each in fields.items()]})
    return ours[tuple(slice(name, each[0]) for name, each in fields.items())], twin


def test_sizes_and_alignments_are_those_of_c():
    rng = random.Random(0)
    for _ in range(200):
        ours, twin = random_record(rng, 2)
        assert (fx.dsl_size_of(ours), fx.dsl_align_of(ours)) == (ctypes.sizeof(twin), ctypes.alignment(twin)), ours


def test_arrays_and_overridden_alignment():
    array = fx.Array[fx.Float16, 10, 16]
    assert array is fx.Array[fx.Float16, 10, 16] and fx.Array[fx.Int32, 3] is fx.Array[fx.Int32, 3, 4]
    assert (array.dtype, array.size, array.align, fx.dsl_size_of(array)) == (fx.Float16, 10, 16, 20)
    assert [fx.dsl_size_of(fx.Array[fx.Int4, n]) for n in (1, 3, 8)] == [1, 2, 4]
    assert fx.dsl_size_of(fx.Array[fx.Boolean, 9]) == 9
    assert (fx.dsl_size_of(fx.Align[fx.Int32, 64]), fx.dsl_align_of(fx.Align[fx.Int32, 64])) == (4, 64)
    assert (fx.dsl_size_of(Mixed), fx.dsl_align_of(Mixed), fx.dsl_size_of(Cfg)) == (48, 16, 4)


@pytest.mark.parametrize("kind", [fx.Boolean, fx.Int4, fx.Float6E2M3FN, fx.Vector, fx.Pointer, fx.Tensor, fx.Float])
def test_what_has_no_size(kind):
    with pytest.raises(TypeError, match=f"field 'x' of .*{kind.__name__} has no size"):
        fx.dsl_size_of(fx.Struct["x":kind])


def test_instances_convert_their_fields_and_are_frozen():
    pair = Pair(3, total=2)
    assert repr(pair) == "Pair(count=Int32(3), total=Float32(2.0))"
    assert pair.replace(count=4) == Pair(4, 2.0) != pair
    assert pair.plus(0.5) == Pair(4, 2.5) and len({pair, Pair(3, 2)}) == 1
    with pytest.raises(FrozenInstanceError, match="replace"):
        pair.count = 1
    inline = fx.Struct["a" : fx.Int8, fx.Int64]
    assert inline is fx.Struct["a" : fx.Int8, fx.Int64]
    assert (inline(200, 2).a.value, repr(inline(1, _1=2)._1)) == (-56, "Int64(2)")


def test_constexpr_fields_specialise_the_class():
    four = Cfg(n=4, scale=1)
    assert type(four).__name__ == "Cfg[n=4]" and type(four.n) is int and isinstance(four, Cfg)
    assert type(four) is type(Cfg(5, 2).replace(n=4)) is not type(Cfg(5, 1))
    anything = fx.Struct["x" : fx.Constexpr]
    assert len({type(anything(x)) for x in (1, 1.0, True, (1,), (True,), 0.0, -0.0)}) == 7
    assert anything(lambda x: x + 1).x(1) == 2


def test_predicates():
    kinds = (Pair, Cfg, Word, fx.Int32, Pair(1, 2))
    assert [fx.is_struct_type(kind) for kind in kinds] == [True, True, False, False, False]
    assert [fx.is_composite_type(kind) for kind in kinds] == [True, True, True, False, False]
    assert [fx.is_specializable_struct_type(kind) for kind in kinds] == [False, True, False, False, False]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: Pair(1), TypeError, r"Pair\(\): missing .* 'total'"),
        (lambda: Pair(1, 2).replace(sum=3), TypeError, "'sum'"),
        (lambda: Pair("one", 2), TypeError, "field 'count' of Pair"),
        (lambda: Cfg(4.0, 1), TypeError, "field 'n' of Cfg: expected a static int, got 4.0"),
        (lambda: Mixed(1, 2, (3, 4), 5), TypeError, "field 'pair' of Mixed: expected a Pair"),
        (lambda: fx.Struct["t" : fx.Tensor](torch.zeros(1)), TypeError, "field 't'.* got a torch.Tensor"),
        (lambda: Word(1.0), TypeError, "union Word has no value"),
        (lambda: fx.Struct["peek" : fx.Int32], ValueError, "got 'peek'"),
        (lambda: fx.Struct["_x" : fx.Int32], ValueError, "got '_x'"),
        (lambda: fx.Struct["x" : fx.Int32, "x" : fx.Int8], ValueError, "two fields named 'x'"),
        (lambda: fx.Struct["x":int], TypeError, "such as fx.Int32"),
        (lambda: fx.Align[fx.Int64, 4], ValueError, "at least 8 bytes, got 4"),
        (lambda: fx.Align[fx.Int8, 12], ValueError, "power of two, got 12"),
        (lambda: fx.Array[fx.Int8, 0], ValueError, "positive integer, got 0"),
        (lambda: fx.dsl_size_of(fx.Array), TypeError, "needs its parameters"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_fields_lie_where_c_puts_them(device):
    class Global(fx.Arena):
        def __init__(self, tensor):
            super().__init__()
            self._tensor = tensor

        base_ptr = property(lambda self: fx.get_iter(self._tensor))

    def body(memory, out):
        arena = Global(memory)
        arena.allocate(fx.Int8).poke(7)
        mixed, word = arena.allocate(Mixed), arena.allocate(Word)
        assert isinstance(mixed, Storage[Mixed]) and arena.allocated_bytes == 68
        mixed.poke(Mixed(-1, 0.1, Pair(5, 1.5), 300))
        mixed.pair.count.poke(mixed.peek().pair.count + 1)
        word.real.poke(-2.0)
        out[0], out[1], out[2] = word.bits.peek(), word.parts.peek()[3], mixed.half.peek()

    memory, out = torch.full((72,), 0xEE, dtype=torch.uint8, device=device), torch.full((3,), -1, device=device)
    run(body, memory, out)
    expected = np.full(72, 0xEE, np.uint8)
    fields = {0: np.int8(7), 16: np.int8(-1), 24: np.float64(0.1), 32: np.int32(6), 36: np.float32(1.5)}
    for offset, value in (fields | {48: np.int16(300), 64: np.float32(-2)}).items():
        expected[offset : offset + value.nbytes] = list(value.tobytes())
    assert memory.tolist() == expected.tolist()
    assert out.tolist() == [0xC0000000, 0xC0, 300]


@pytest.mark.parametrize("static", [True, False])
def test_shared_allocations_do_not_overlap(device, static):
    @fx.struct
    class Shared:
        flag: fx.Int8
        tile: fx.Array[fx.Int32, 64, 128]
        pair: Pair

    def body(out):
        thread, allocator = fx.thread_idx.x, fx.SharedAllocator(static=static)
        raw, shared = allocator.allocate(3).peek(), allocator.allocate(Shared)
        last, other = allocator.allocate(fx.Int64, alignment=512), fx.make_smem_tensor(64, fx.Int32)
        assert allocator.allocated_bytes == 1024 + 8
        tile = shared.tile.peek()
        tile[thread], other[thread] = thread, 1000
        if thread == 0:
            raw[0], raw[2] = 1, 2
            shared.flag.poke(4)
            shared.pair.poke(Pair(8, 16))
            last.poke(32)
        fx.barrier()
        whole = shared.peek()
        scalars = raw[0] + raw[2] + whole.flag + whole.pair.count + whole.pair.total.to(fx.Int32) + last.peek()
        transposed = whole.tile.view(fx.make_layout((8, 8), (8, 1)))
        out[thread] = transposed[thread] + 100 * scalars + other[thread] + fx.ptrtoint(tile.ptr + thread * 32) % 128

    out = torch.full((64,), -1, device=device)
    run(body, out, block=64)
    assert torch.equal(out.cpu(), torch.arange(64).view(8, 8).T.flatten() + 7300)


def test_a_class_of_ones_own_is_storable(device):
    class Complex(tuple):
        __dsl_size_of__ = __dsl_align_of__ = classmethod(lambda cls: 8)

        @classmethod
        def __peek_from_ptr__(cls, ptr):
            return cls(ptr.load(fx.Float32x2))

        @classmethod
        def __poke_into_ptr__(cls, ptr, value):
            fx.recast_iter(fx.Float32, ptr).store(fx.Float32x2(list(value)))

    def body(x):
        place = fx.Storage[fx.Struct["scale" : fx.Float32, "z":Complex]](fx.get_iter(x))
        value = place.peek()
        place.z.poke([-value.z[1] * value.scale, value.z[0] * value.scale])

    x = torch.tensor([2.0, 99, 3, 4], device=device)
    run(body, x)
    assert x.tolist() == [2, 99, -8, 6]


def test_structs_enter_kernels_and_go_through_control_flow(device):
    @fx.struct
    class Job:
        source: fx.Tensor
        cfg: Cfg

    @flyc.kernel
    def positives(job, start, out):
        seen = start
        for i in range(job.cfg.n):
            if job.source[i] > 0:
                seen = seen.plus(job.source[i] * job.cfg.scale)
        out[0], out[1] = seen.count, seen.total

    @flyc.jit
    def host(source, scale, out):
        positives(Job(source, Cfg(4, scale)), Pair(10, 0), out).launch()

    out = torch.full((2,), torch.nan, device=device)
    host(torch.tensor([1.0, -5, 2, 4, 100], device=device), 0.5, out)
    assert out.tolist() == [13, 3.5]


def test_structs_are_arguments_of_jit_functions(device, capsys):
    @fx.struct
    class Both:
        cfg: Cfg
        pair: Pair

    @flyc.kernel
    def kernel(both, fixed, out):
        out[0] = both.cfg.n * both.cfg.scale + both.pair.count * both.pair.total + fixed.count

    @flyc.jit
    def host(both: Both, fixed: fx.Constexpr, out):
        print(both.cfg.n, int(fixed.count))
        kernel(both, fixed, out).launch()

    out = torch.full((1,), torch.nan, device=device)
    for n, scale, count, fixed in ((4, 0.5, 3, 100), (4, 2, -1, 100), (5, 2, -1, 100), (4, 1, 1, 200), (4, 1, 1, 100)):
        host(Both(Cfg(n, scale), Pair(count, 0.25)), Pair(fixed, 0), out)
        assert out.item() == n * scale + count * 0.25 + fixed
    assert capsys.readouterr().out.splitlines() == ["4 100", "5 100", "4 200"]


def test_a_method_that_reads_a_changed_variable_is_traced_again():
    @fx.struct
    class Scaled:
        x: fx.Int32

        def value(self):
            return self.x * factor

    @flyc.kernel
    def kernel(scaled, out):
        out[0] = scaled.value() + offset.count

    @flyc.jit
    def host(scaled, out):
        kernel(scaled, out).launch()

    out = torch.zeros(1)
    for factor, offset in ((2, Pair(0, 0)), (3, Pair(0, 0)), (3, Pair(1, 0))):
        host(Scaled(10), out)
        assert out.item() == 10 * factor + int(offset.count)


def test_an_array_of_packed_elements_takes_any_index(device):
    packed, out = torch.tensor([0x21, 0xF3], dtype=torch.uint8, device=device), torch.zeros(4, device=device)

    @flyc.kernel
    def kernel(packed, out):
        out[fx.thread_idx.x] = fx.Array[fx.Int4, 4](fx.get_iter(packed))[fx.thread_idx.x]

    @flyc.jit
    def host(packed, out):
        kernel(packed, out).launch(block=4)

    host(packed, out)
    assert out.tolist() == [1, 2, 3, -1]


def test_mistakes_in_kernels():
    def twice():
        fx.SharedAllocator(), fx.SharedAllocator()

    def base():
        fx.SharedAllocator().base_ptr  # noqa: B018

    def empty():
        fx.SharedAllocator().allocate(0)

    def assigned():
        fx.SharedAllocator().allocate(Pair).count = 1

    def misspelt():
        fx.SharedAllocator().allocate(Pair).sum.peek()

    def whole_union():
        fx.SharedAllocator().allocate(Word).peek()

    def past_the_end():
        fx.SharedAllocator().allocate(Word).parts.peek()[4]

    def into_the_next_field():
        fx.SharedAllocator().allocate(fx.Struct["a" : fx.Array[fx.Int32, 1], Pair]).a.peek()[fx.thread_idx.x + 1] = 0

    def dynamic():
        fx.SharedAllocator(static=False).allocate(100)

    for body, error, message in (
        (twice, RuntimeError, "already has a SharedAllocator"),
        (base, RuntimeError, "static=False"),
        (empty, ValueError, "positive integer, got 0"),
        (assigned, AttributeError, r"\.count\.poke"),
        (misspelt, AttributeError, "no field 'sum'; its fields are count, total"),
        (whole_union, TypeError, "one field of its Storage"),
        (past_the_end, IndexError, r"index 4 is out of range for an Array\[Uint8, 4\]"),
        (into_the_next_field, flydsl.KernelError, r"index 1 is out of range for an Array\[Int32, 1\]"),
        (dynamic, ValueError, "at least 100 bytes, got 64"),
    ):
        with pytest.raises(error, match=message) as caught:
            run_on_cpu(flyc.kernel(body), torch.zeros(1))
        assert __file__ in str(caught.value)


def run_on_cpu(kernel, tensor):
    @flyc.jit
    def host(_):
        kernel().launch(smem=64)

    host(tensor)
