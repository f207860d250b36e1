"""The operators on every type: folded, on run-time scalars and on vectors, against Python and NumPy."""

import itertools
import math
import operator

import numpy as np
import pytest

import flydsl.expr as fx
from tests.expr.elementwise import FLOATS, INTEGERS, assert_same, edge_values, evaluate, name_of, pairs, wrap

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]


@pytest.mark.parametrize(
    ("a", "b", "common"),
    [
        (fx.Int8, fx.Int8, fx.Int8),
        (fx.Int8, fx.Int16, fx.Int16),
        (fx.Uint8, fx.Uint64, fx.Uint64),
        (fx.Int32, fx.Uint32, fx.Uint32),
        (fx.Int16, fx.Uint32, fx.Uint32),
        (fx.Int64, fx.Uint32, fx.Int64),
        (fx.Float16, fx.Int16, fx.Float16),
        (fx.BFloat16, fx.Int32, fx.Float32),
        (fx.Float32, fx.Uint64, fx.Float64),
        (fx.Float16, fx.Int128, fx.Float64),
        (fx.Float16, fx.BFloat16, fx.Float32),
        (fx.Float32, fx.Float64, fx.Float64),
        (fx.Float8E5M2, fx.BFloat16, fx.BFloat16),
        (fx.Boolean, fx.Boolean, fx.Int32),
        (fx.Boolean, fx.Int8, fx.Int32),
        (fx.Boolean, fx.Float16, fx.Float32),
        (fx.Float16, float, fx.Float32),
        (fx.Uint8, int, fx.Int32),
        (fx.Int8, bool, fx.Int32),
    ],
    ids=name_of,
)
def test_promotion(a, b, common):
    assert (a(1) + b(1)).dtype is (b(1) * a(1)).dtype is common


def test_result_types_and_literals():
    assert (fx.Int32(1) + 2**31).dtype is fx.Int64
    assert [(dtype(1) / dtype(2)).dtype for dtype in (fx.Int8, fx.Uint32, fx.Int64)] == [fx.Float32] * 2 + [fx.Float64]
    assert (fx.Boolean(True) ^ fx.Boolean(True)).dtype is (~fx.Boolean(True)).dtype is fx.Boolean
    assert (fx.Float64(1) * 0.1).value == 0.1
    assert fx.Boolean(True).select(fx.Int8(1), 2.0).dtype is fx.Float32
    assert (np.float32(2) * fx.Int32(3)).value == 6


def integer_power(a, b, dtype):
    return pow(a, b, 1 << dtype.width) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0


@pytest.mark.parametrize(("dtype", "lanes"), [*itertools.product(INTEGERS, [None, 3]), (fx.Int128, 1)], ids=name_of)
def test_integer_operators_are_pythons(device, dtype, lanes):
    def nonzero(b):
        return (b == 0).select(dtype(1), b)

    def count(b):
        return (b < 0).select(dtype(0), b)

    same = [operator.add, operator.sub, operator.mul, operator.and_, operator.or_, operator.xor, *COMPARISONS]
    cases = {op.__name__: (op, op) for op in same} | {
        "neg": (lambda a, b: -a,) * 2,
        "abs": (lambda a, b: abs(a),) * 2,
        "invert": (lambda a, b: ~a,) * 2,
        "max": (fx.max, max),
        "min": (fx.min, min),
        "floordiv": (lambda a, b: a // nonzero(b), lambda a, b: a // (b or 1)),
        "mod": (lambda a, b: a % nonzero(b), lambda a, b: a % (b or 1)),
        "ceildiv": (lambda a, b: fx.ceildiv(a, nonzero(b)), lambda a, b: -(-a // (b or 1))),
        "lshift": (lambda a, b: a << count(b), lambda a, b: a << min(max(b, 0), 200)),
        "rshift": (lambda a, b: a >> count(b), lambda a, b: a >> min(max(b, 0), 200)),
        "shrui": (lambda a, b: fx.shrui(a, 1), lambda a, b: a % (1 << dtype.width) >> 1),
        "cube": (lambda a, b: a ** dtype(3), lambda a, b: a**3),
    }
    if dtype.width <= (8 if lanes else 32):
        cases["pow"] = operator.pow, lambda a, b: integer_power(a, b, dtype)
    for k in (1, 4, 3, *[-1, -4] * dtype.signed) if dtype.width < 128 or not lanes else ():
        cases[f"// {k}"] = lambda a, b, k=k: a // dtype(k), lambda a, b, k=k: a // k
        cases[f"% {k}"] = lambda a, b, k=k: a % dtype(k), lambda a, b, k=k: a % k
    a, b = pairs(edge_values(dtype))
    results = evaluate(device, {name: ours for name, (ours, _) in cases.items()}, (dtype, a), (dtype, b), lanes=lanes)
    for name, (ours, python) in cases.items():
        result_type, got = results[name]
        assert result_type is (fx.Boolean if ours in COMPARISONS else dtype), name
        expected = [wrap(python(x, y), result_type) for x, y in zip(a, b, strict=True)]
        assert_same(got, expected, name, a, b)
        if lanes is None:
            folded = [ours(dtype(x), dtype(y)).value for x, y in zip(a, b, strict=True)]
            assert_same(folded, expected, f"folded {name}", a, b)


def signed_extremum(pick):
    """NaN propagates, and -0 is less than +0."""
    return lambda a, b: np.where(a == b, np.copysign(a, pick(np.copysign(1, a), np.copysign(1, b))), pick(a, b))


@pytest.mark.parametrize("lanes", [None, 2, 5])
@pytest.mark.parametrize("dtype", [*FLOATS, fx.Float8E5M2], ids=name_of)
def test_float_operators_are_numpys(device, dtype, lanes):
    same = [operator.add, operator.sub, operator.mul, operator.truediv, *COMPARISONS]
    same += [operator.floordiv, operator.mod] * (lanes != 5)
    cases = {op.__name__: (op, op) for op in same} | {"neg": (lambda a, b: -a,) * 2, "abs": (lambda a, b: abs(a),) * 2}
    if dtype.width > 8:
        cases |= {"max": (fx.max, signed_extremum(np.maximum)), "min": (fx.min, signed_extremum(np.minimum))}
    a, b = pairs(edge_values(dtype))
    results = evaluate(device, {name: ours for name, (ours, _) in cases.items()}, (dtype, a), (dtype, b), lanes=lanes)
    wide = np.float64 if dtype is fx.Float64 else np.float32
    for name, (ours, numpy) in cases.items():
        result_type, got = results[name]
        assert result_type is (fx.Boolean if ours in COMPARISONS else dtype), name
        expected = numpy(a.astype(wide), b.astype(wide))
        assert_same(got, expected, name, a, b)
        if lanes is None:
            folded = [ours(dtype(float(x)), dtype(float(y))).value for x, y in zip(a, b, strict=True)]
            assert_same(got, folded, f"folded {name}", a, b)


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_maxnumf_and_minnumf_ignore_one_nan(device, dtype):
    a, b = pairs(edge_values(dtype))
    x, y = a.astype(np.float64), b.astype(np.float64)
    functions = {"max": fx.maxnumf, "min": fx.arith.minnumf, "floor": lambda a, b: fx.maxnumf(a, -math.inf)}
    for lanes in (None, 2):
        results = evaluate(device, functions, (dtype, a), (dtype, b), lanes=lanes)
        for name, expected in {"max": np.fmax(x, y), "min": np.fmin(x, y), "floor": np.fmax(x, -np.inf)}.items():
            assert results[name][0] is dtype
            assert_same(results[name][1], expected, name, a, b, where=(x != 0) | (y != 0))


@pytest.mark.parametrize("lanes", [None, 3, 8])
def test_booleans(device, lanes):
    same = [operator.and_, operator.or_, operator.xor, operator.add, operator.sub, operator.mul, *COMPARISONS]
    cases = {op.__name__: (op, op) for op in same} | {
        "not": (lambda a, b: ~a, lambda a, b: not a),
        "select": (lambda a, b: a.select(b, ~b), operator.eq),
        "max": (fx.max, max),
    }
    a, b = pairs([0, 1])
    functions = {name: ours for name, (ours, _) in cases.items()}
    for name, (_, got) in evaluate(device, functions, (fx.Boolean, a), (fx.Boolean, b), lanes=lanes).items():
        assert_same(got, list(map(cases[name][1], a, b)), name, a, b)


def test_named_comparisons(device):
    ints, reals = fx.arith.CmpIPredicate, fx.arith.CmpFPredicate
    functions = {
        "ult": lambda i, x: fx.arith.cmpi(ints.ult, i, 1),
        "slt": lambda i, x: fx.arith.cmpi(ints.slt, i.to(fx.Uint32), 1),
        "ULT": lambda i, x: fx.arith.cmpf(reals.ULT, x, 1.0),
        "ONE": lambda i, x: fx.arith.cmpf(reals.ONE, x, 1.0),
    }
    results = evaluate(device, functions, (fx.Int32, [-1, 0, 1]), (fx.Float32, [math.nan, 0, 1]))
    assert [got for _, got in results.values()] == [[0, 1, 0], [1, 1, 0], [1, 1, 0], [0, 1, 0]]


def test_known_faults_folded_or_not(device):
    cases = [
        (lambda n: n(-7) // 2, -4),
        (lambda n: n(-7) % 2, 1),
        (lambda n: n(-5).to(fx.Float32) % 3.0, 1.0),
        (lambda n: fx.ceildiv(n(-36), 5), -7),
        (lambda n: fx.ceildiv(n(2**31 - 1), 2), 2**30),
        (lambda n: fx.Int8(n(200)), -56),
    ]
    functions = {i: lambda zero, f=f: f(lambda k: zero + k) for i, (f, _) in enumerate(cases)}
    for (function, answer), (_, got) in zip(cases, evaluate(device, functions, (fx.Int32, [0])).values(), strict=True):
        assert function(fx.Int32).value == got[0] == answer


def test_divisibility_is_tracked_and_true(device):
    cases = {
        "?{div=8}": lambda x: x * 8,
        "?{div=4}": lambda x: x * 8 + 12,
        "?{div=48}": lambda x: (x * 8) * (x * 6),
        "?{div=2}": lambda x: x * 8 % 6,
        "?{div=16}": lambda x: fx.max(x << 4, 32),
        "?{div=3}": lambda x: (x > 0).select(x * 6, 9),
        "?{div=32}": lambda x: x & -32,
        "?{i64 div=6}": lambda x: fx.Int64(x * 6),
        "?{div=64}": lambda x: fx.Int32(fx.Int64(x) * 64),
        "?": lambda x: x * 8 // 2,
    }
    wrapping = {"unsigned": lambda x: fx.Uint32(x * 6), "narrow": lambda x: fx.Int8(x) * fx.Int8(6)}
    seen = {}
    functions = {name: lambda x, k=name, f=f: seen.setdefault(k, f(x)) for name, f in (cases | wrapping).items()}
    for name, (_, got) in evaluate(device, functions, (fx.Int32, range(-50, 50))).items():
        assert all(x % seen[name].divisibility == 0 for x in got), name
        assert name in wrapping or str(fx.make_int_tuple(seen[name])) == f"IntTuple<{name}>"


def test_text_and_attributes():
    assert (str(fx.Int32(5)), repr(fx.Int32(5)), repr(fx.Float32(0.1))) == ("?", "Int32(5)", "Float32(0.1)")
    assert (fx.Int8.width, fx.Int8.log_width, fx.Int8.signed, fx.Float16.signed) == (8, 3, True, None)
    assert (fx.Float16.numpy_dtype, fx.Int64.zero.value, fx.as_numeric(True).dtype) == (np.float16, 0, fx.Boolean)
    assert ([4, 5][fx.Int8(1)], fx.Float32(2.5).to(int), fx.max([1, [7, 3]], 2.0).value) == (5, 2, 7.0)


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: fx.Float32(1) & 1, TypeError, "need integers"),
        (lambda: -fx.Boolean(True), TypeError, "no negation"),
        (lambda: abs(fx.Boolean(True)), TypeError, "no absolute value"),
        (lambda: fx.Float8E5M2(1) + fx.Float8E4M3FN(1), ValueError, "no common type"),
        (lambda: fx.Int32(1) // 0, ZeroDivisionError, "by zero"),
        (lambda: fx.Uint32(1) << -1, ValueError, "cannot be negative, got -1"),
        (lambda: fx.max(fx.Float8E5M2(1), fx.Float8E5M2(2)), TypeError, "cannot compare Float8E5M2"),
        (lambda: fx.ceildiv(1.5, 2), TypeError, "needs integers"),
    ],
)
def test_refusals(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


@pytest.mark.parametrize("use", [bool, int, float, operator.index])
def test_a_run_time_value_is_no_python_number(use):
    with pytest.raises(RuntimeError, match="a run-time Int32 cannot be used as"):
        evaluate("cpu", {"use": use}, (fx.Int32, [0]))
