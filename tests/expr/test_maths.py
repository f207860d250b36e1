"""The maths functions against f64, in ulps, and what fastmath changes."""

import math
import re

import ml_dtypes
import numpy as np
import pytest

import flydsl.expr as fx
from flydsl.backends.cuda import maths
from flydsl.backends.lowering import Lowering
from tests.expr.elementwise import FLOATS, INTEGERS, assert_same, edge_values, evaluate, name_of, pairs, wrap

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

# The reference, and the error that NVIDIA documents for f32 or f64, whichever is larger.
UNARY = {
    "absf": (np.abs, 0), "ceil": (np.ceil, 0), "floor": (np.floor, 0), "trunc": (np.trunc, 0),
    "roundeven": (np.rint, 0), "sqrt": (np.sqrt, 0),
    "round": (lambda x: np.copysign(np.trunc(x) + np.sign(x) * (np.abs(x - np.trunc(x)) >= 0.5), x), 0),
    "exp": (np.exp, 3), "exp2": (np.exp2, 2), "expm1": (np.expm1, 1), "log": (np.log, 2), "log2": (np.log2, 2),
    "log10": (np.log10, 2), "log1p": (np.log1p, 1), "rsqrt": (lambda x: 1 / np.sqrt(x), 2), "cbrt": (np.cbrt, 1),
    "sin": (np.sin, 2), "cos": (np.cos, 2), "tan": (np.tan, 4), "asin": (np.arcsin, 4), "acos": (np.arccos, 3),
    "atan": (np.arctan, 2), "sinh": (np.sinh, 3), "cosh": (np.cosh, 2), "tanh": (np.tanh, 2), "asinh": (np.arcsinh, 3),
    "acosh": (np.arccosh, 4), "atanh": (np.arctanh, 3), "erf": (np.vectorize(math.erf), 2),
    "erfc": (np.vectorize(math.erfc), 5),
}  # fmt: skip


def samples(dtype, count=1500):
    rng = np.random.default_rng(0)
    info = ml_dtypes.finfo(dtype.numpy_dtype)
    anywhere = rng.choice([-1, 1], count) * 2.0 ** rng.uniform(info.minexp - info.nmant, info.maxexp, count)
    parts = [anywhere, rng.uniform(-2, 2, count), rng.uniform(-110, 90, count), 1 + rng.normal(0, 1e-3, count // 4)]
    return np.concatenate([np.concatenate(parts).astype(dtype.numpy_dtype), edge_values(dtype)])


def assert_close(got, exact, ulps, what, *inputs):
    """Within ``ulps`` codes of the correctly rounded result, with NaNs and signs in the same places."""
    expected = exact.astype(got.dtype)
    ours, theirs = (np.abs(each).view(f"i{got.itemsize}").astype(np.int64) for each in (got, expected))
    near = (np.abs(ours - theirs) <= ulps) & (np.signbit(got) == np.signbit(expected))
    assert_same(got, expected, what, *inputs, where=~near | np.isnan(got) | np.isnan(expected))


def allowance(ulps, dtype):
    """A 16-bit result is an f32 one, rounded. The reference has an error too, which counts in f64."""
    return min(ulps, 1) if dtype.width == 16 else ulps and ulps + (3 if dtype is fx.Float64 else 1)


@pytest.mark.parametrize(("dtype", "lanes"), [*((dtype, None) for dtype in FLOATS), (fx.Float16, 3)], ids=name_of)
def test_unary_functions(device, dtype, lanes):
    x = samples(dtype)
    results = evaluate(device, {name: getattr(fx.math, name) for name in UNARY}, (dtype, x), lanes=lanes)
    for name, (reference, ulps) in UNARY.items():
        assert results[name][0] is dtype
        assert_close(results[name][1], reference(x.astype(np.float64)), allowance(ulps, dtype), name, x)


def test_nvidias_exp_and_log_algorithms(monkeypatch):
    """Their code runs here on the host, with the C library in place of ``ex2`` and ``lg2``."""
    host, used = Lowering.math, set()

    def hardware(code, name, x, flush=False):
        used.add(name)
        return host(code, name, [x], "")

    monkeypatch.setattr(maths, "_hardware", hardware)
    monkeypatch.setattr(Lowering, "math", lambda code, name, operands, _: maths.evaluate(code, name, operands, False))
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    x = samples(fx.Float32, 50_000)
    functions = {name: getattr(fx.math, name) for name in ("exp", "log", "log2")}
    for name, (_, got) in evaluate("cpu", functions, (fx.Float32, x), lanes=4).items():
        assert_close(got, UNARY[name][0](x.astype(np.float64)), 2 if name == "log2" else 1, name, x)
    assert used == {"exp2", "log2"}


@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_binary_functions(device, dtype):
    random = np.random.default_rng(1).uniform(-6, 6, 20).astype(dtype.numpy_dtype)
    a, b = pairs(np.concatenate([edge_values(dtype), random]))
    x, y = a.astype(np.float64), b.astype(np.float64)
    cases = {
        "powf": (fx.powf, np.power(x, y), 4),
        "**": (lambda a, b: a**b, np.power(x, y), 4),
        "atan2": (fx.atan2, np.arctan2(x, y), 3),
        "copysign": (lambda a, b: fx.copysign(a, fx.isnan(b).select(a, b)), np.copysign(x, np.where(y != y, x, y)), 0),
        "clampf": (lambda a, b: fx.clampf(a, -1.0, 2.5), np.clip(x, -1, 2.5), 0),
        "cube": (lambda a, b: fx.fpowi(a, 3), np.power(x, 3.0), 4),
        "inverse square": (lambda a, b: fx.fpowi(a, -2), np.power(x, -2.0), 4),
        "sincos": (lambda a, b: fx.sincos(a)[1], np.cos(x), 2),
    }
    for name, (_, got) in evaluate(device, {k: case[0] for k, case in cases.items()}, (dtype, a), (dtype, b)).items():
        assert_close(got, cases[name][1], allowance(cases[name][2], dtype), name, a, b)


@pytest.mark.parametrize("lanes", [None, 2])
@pytest.mark.parametrize("dtype", FLOATS, ids=name_of)
def test_fma_rounds_once(device, dtype, lanes):
    """The product ``(1 + eps) * 1.5`` is a tie, and the addend, however small, decides it."""
    info = ml_dtypes.finfo(dtype.numpy_dtype)
    eps, tiny, big = float(info.eps), float(info.smallest_subnormal), 1024.0
    inputs = [(dtype, [1 + eps] * 2), (dtype, [1.5 * big] * 2), (dtype, [-tiny, tiny])]
    _, got = evaluate(device, {"fma": fx.fma}, *inputs, lanes=lanes)["fma"]
    assert got.astype(np.float64).tolist() == [(1.5 + eps) * big, (1.5 + 2 * eps) * big]


@pytest.mark.parametrize("dtype", [*FLOATS, fx.Float8E4M3FN], ids=name_of)
def test_classification_ignores_an_ambient_block(device, dtype):
    x = edge_values(dtype)
    size, least = np.abs(x.astype(np.float64)), float(ml_dtypes.finfo(dtype.numpy_dtype).smallest_normal)
    expected = [np.isnan(size), np.isinf(size), np.isfinite(size), np.isfinite(size) & (size >= least)]
    functions = {f: fx.fastmath("fast")(f) for f in (fx.isnan, fx.isinf, fx.isfinite, fx.isnormal)}
    for (f, (_, got)), answer in zip(evaluate(device, functions, (dtype, x)).items(), expected, strict=True):
        assert_same(got, answer, f, x)


@pytest.mark.parametrize("dtype", INTEGERS, ids=name_of)
def test_bit_counts(device, dtype):
    x, width = edge_values(dtype), dtype.width
    cases = {
        fx.ctpop: int.bit_count,
        fx.ctlz: lambda v: width - v.bit_length(),
        fx.cttz: lambda v: (v & -v).bit_length() - 1 if v else width,
        fx.absi: lambda v: wrap(abs(wrap(v, dtype)), dtype),
    }
    for f, (_, got) in evaluate(device, {f: f for f in cases}, (dtype, x), lanes=2).items():
        assert_same(got, [cases[f](v % (1 << width)) for v in x], f, x)


def test_approximations_stay_close(device):
    x = np.random.default_rng(2).uniform(0.1, 3, 500).astype(np.float32)
    names = ["exp", "exp2", "log", "log2", "sin", "cos", "tanh", "sqrt", "rsqrt"]
    results = evaluate(device, {k: getattr(fx, k) for k in names}, (fx.Float32, x), hints={"fastmath": "afn"})
    for name, (_, got) in results.items():
        exact = UNARY[name][0](x.astype(np.float64))
        np.testing.assert_allclose(got, exact, rtol=2**-10 if name == "tanh" else 1e-6, atol=2e-6, err_msg=name)


def test_the_nearest_fastmath_setting_wins(dumped):
    def nested(x):
        x = x + x
        with fx.fastmath(fx.FastMathFlags.nnan | fx.FastMathFlags.afn):
            x = x + x
            with fx.fastmath(["nsz", "arcp"]):
                x = fx.arith.addf(x + x, x, fastmath="reassoc,contract")
            x = fx.arith.addf(x + x, x, fastmath=fx.FastMathFlags.none)
        return x + x

    inside = ["nnan,afn", "nsz,arcp", "reassoc,contract", "nnan,afn", ""]
    both = {"fastmath": "ninf", "fast_fp_math": True}
    for hints, outside in [({}, ""), ({"fast_fp_math": True}, "fast"), (both, "ninf")]:
        evaluate("cpu", {"nested": nested}, (fx.Float32, [1]), hints=hints)
        flags = re.findall(r"arith.addf %\w+, %\w+ (?:fastmath<(.*?)>)?", dumped("elementwise", "traced.mlir"))
        assert flags == [outside, *inside, outside]


@pytest.mark.parametrize(
    ("function", "flag", "strict", "relaxed"),
    [
        (lambda a, b: a * b + a, "contract", "mul.rn.f32", "fma.rn.f32"),
        (lambda a, b: a / b, "afn", "div.rn.f32", "div.approx"),
        (lambda a, b: a / 3.0, "arcp", "div.rn.f32", "mul."),
        (lambda a, b: fx.sqrt(a), "afn", "sqrt.rn.f32", "sqrt.approx"),
        (lambda a, b: fx.log(a), "afn", "fma.rn.f32", "lg2.approx.ftz"),
        (lambda a, b: fx.exp(a), "fast", "fma.rn.f32", "ex2.approx.ftz"),
    ],
)
def test_flags_change_the_ptx(dumped, function, flag, strict, relaxed):
    inputs = [(fx.Float32, [1])] * 2
    evaluate("cpu", {"strict": function}, *inputs)
    assert strict in dumped("elementwise")
    evaluate("cpu", {"relaxed": fx.fastmath(flag)(function)}, *inputs)
    assert relaxed in dumped("elementwise") and strict not in dumped("elementwise")


def test_without_contract_a_product_is_rounded(device):
    x = np.float32([1 + 2**-12])
    assert evaluate(device, {0: lambda x: x * x - 1.0}, (fx.Float32, x))[0][1].tolist() == [2**-11]


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda x: fx.exp(x.to(fx.Int32)), TypeError, "exp needs floats, got Int32"),
        (fx.ctpop, TypeError, "ctpop needs integers, got Float32"),
        (lambda x: fx.exp(x, fastmath="quick"), ValueError, "got 'quick'"),
    ],
)
def test_refusals(mistake, error, message):
    with pytest.raises(error, match=message):
        evaluate("cpu", {"mistake": mistake}, (fx.Float32, [0]))
