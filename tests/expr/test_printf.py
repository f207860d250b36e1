"""fx.printf, in kernels and on the host."""

import ctypes
import math

import pytest
import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

TEXT = 'say "hi" 100% %d %s %n \\n \\41 {x} {{ } $0 \t größe ✓ 漢'


@pytest.fixture
def printed(device, capfd):
    """The lines that a body prints as a kernel. It is given a run-time zero."""

    def run(body, threads=1):
        kernel = flyc.kernel(body)

        @flyc.jit
        def host(_, zero):
            kernel(zero).launch(block=threads)

        capfd.readouterr()
        host(torch.zeros(1, device=device), 0)
        if device == "cuda":
            torch.cuda.synchronize()
            ctypes.CDLL(None).fflush(None)
        return capfd.readouterr().out.splitlines()

    return run


def test_text_stays_text(printed):
    def body(zero):
        fx.printf(TEXT)
        fx.printf(TEXT + "{}%{}", zero, TEXT + "{}")
        fx.printf("")
        fx.printf("{} a\0b")

    assert printed(body) == [TEXT, f"{TEXT}0%{TEXT}{{}}", "", "{} a\\0b"]


def test_every_scalar_type(printed):
    integers = [fx.Int4, fx.Int8, fx.Int16, fx.Int32, fx.Int64, fx.Int128, fx.Uint8, fx.Uint32, fx.Uint64, fx.Uint128]
    ends = {t: (-(2 ** (t.width - 1)), 2 ** (t.width - 1) - 1) if t.signed else (0, 2**t.width - 1) for t in integers}
    floats = [fx.Float16, fx.BFloat16, fx.Float32, fx.Float64, fx.Float8E4M3FN, fx.Float6E2M3FN, fx.Float4E2M1FN]

    def body(zero):
        for dtype, (least, most) in ends.items():
            fx.printf("{} {} {}", dtype(least) + dtype(zero), dtype(most) + dtype(zero), dtype(least))
        for dtype in floats:
            fx.printf("{} {}", (zero - 1.5).to(dtype), dtype(-1.5))
        fx.printf("{} {} {}", zero == 0, zero == 1, fx.Boolean(True))
        fx.printf("{} {} {} {}", zero + math.inf, zero / zero, zero + 2.0**70, zero + 0.126)
        fx.printf("{} {} {} {}", 1.5, True, None, (1, "a"))

    assert printed(body) == [
        *(f"{least} {most} {least}" for least, most in ends.values()),
        *["-1.50 -1.50"] * len(floats),
        "1 0 1",
        f"inf nan {2**70}.00 0.13",
        "1.5 True None (1, 'a')",
    ]


def test_compound_values(printed):
    def body(zero):
        layout = fx.make_layout((zero + 3, (2, 5)), (fx.Int64(zero + 5) * 2, (zero + 7, 1)))
        swizzle = fx.static(fx.SwizzleType.get(2, 3, 3))
        fx.printf("{} {}", fx.Float32x2([zero, 2]), fx.Vector.filled(1, zero - 1, fx.Int8))
        fx.printf("{} {} {}", layout, layout.shape, fx.make_layout((3, 5), (5, 1)))
        fx.printf("{}", fx.make_composed_layout(swizzle, zero + 64, layout))
        fx.printf("{}", fx.make_view((zero + 1, 2), fx.make_layout((zero + 4, 8), (fx.E(0) * (zero + 9), fx.E(1)))))
        fx.printf("{} {}", [zero, (zero + 1,), {"k": zero}], fx.Struct["a" : fx.Int32, "b" : fx.Float32](zero, 1).b)
        fx.printf("{}", fx.inttoptr(fx.Float32, zero + 0xBEE0))

    assert printed(body) == [
        "[0.00, 2.00] [-1]",
        "(3,(2,5)):(10,(7,1)) (3,(2,5)) (3,5):(5,1)",
        "S<2,3,3> o 64 o (3,(2,5)):(10,(7,1))",
        "Tensor<(1,2), (4,8):(9E0,1E1)>",
        "[0, (1,), {'k': 0}] 1.00",
        "0xbee0",
    ]


def test_more_arguments_than_vprintf_takes(printed):
    def body(zero):
        for count in (32, 33, 70):
            fx.printf("<{}>", fx.Vector.from_elements([zero + i for i in fx.range_constexpr(count)]))

    assert printed(body) == [f"<{list(range(count))}>" for count in (32, 33, 70)]


def test_each_thread_that_gets_there_prints(printed):
    def body(zero):
        for i in range(fx.thread_idx.x % 3):
            fx.printf("{} {}", fx.thread_idx.x, i)

    assert sorted(printed(body, 40)) == sorted(f"{thread} {i}" for thread in range(40) for i in range(thread % 3))


def test_host_and_cpu_lines_are_in_order_with_pythons(capsys):
    @flyc.kernel
    def kernel(pair):
        fx.printf("kernel {}", pair)

    @fx.struct
    class Pair:
        a: fx.Int32
        b: fx.Float32

    @flyc.jit
    def host(tensor, x):
        fx.printf("host {} {}", tensor, x)
        kernel(Pair(x, x)).launch()
        fx.printf("done")

    for x in (1, 2):
        print("before")
        host(torch.zeros(x + 1, 3), x)
    assert capsys.readouterr().out.splitlines() == [
        line
        for x in (1, 2)
        for line in (
            "before",
            f"host Tensor<f32, global, ({x + 1},3):(3,1)> {x}",
            f"kernel Pair(a={x}, b={x}.00)",
            "done",
        )
    ]


def test_a_format_must_fit_its_arguments():
    with pytest.raises(ValueError, match=r"'{} {:d}' has 1 {} for 2 arguments"):
        fx.printf("{} {:d}", 1, 2)
    with pytest.raises(TypeError, match="the format, a string; got 3"):
        fx.printf(3)
