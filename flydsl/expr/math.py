"""Maths functions, on scalars and vectors. The result has the first operand's type; 16-bit floats compute in f32."""

from __future__ import annotations

import math
from typing import Any, Protocol

import ml_dtypes

from . import arith
from . import numeric as n
from .numeric import OperandLike, OrNumber, OrScalar, V
from .values import semantics
from .values.fast_math import FastMathLike

__all__ = [
    "absf", "absi", "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "cbrt", "ceil", "clampf", "copysign",
    "cos", "cosh", "ctlz", "ctpop", "cttz", "erf", "erfc", "exp", "exp2", "expm1", "floor", "fma", "fpowi", "ipowi",
    "isfinite", "isinf", "isnan", "isnormal", "log", "log1p", "log2", "log10", "powf", "round", "roundeven", "rsqrt",
    "sin", "sincos", "sinh", "sqrt", "tan", "tanh", "trunc",
]  # fmt: skip


class _Unary(Protocol):
    __name__: str

    def __call__(self, x: OrNumber[V], *, fastmath: FastMathLike = None) -> V: ...


def _apply(name: str, *operands: OperandLike, fastmath: FastMathLike, least_width: int = 32) -> Any:
    op = "fly.erfc" if name == "erfc" else f"math.{name}"  # math.erfc came after LLVM 19
    return semantics.apply_float(op, *arith.alike(name, *operands), fastmath=fastmath, least_width=least_width)


_UNARY_DOC = """

    Args:
        x: a float scalar or vector. A Python number counts as a ``Float32``.
        fastmath: flags for this operation, as :func:`fastmath` gives them to a block.

    Returns:
        A value of the type and the shape of ``x``.

    Raises:
        TypeError: if ``x`` has an integer type.
"""


def _unary(name: str, doc: str) -> _Unary:
    def function(x: OrNumber[V], *, fastmath: FastMathLike = None) -> V:
        return _apply(name, x, fastmath=fastmath)

    summary, _, example = doc.partition("\n")
    function.__name__, function.__qualname__, function.__doc__ = name, name, summary + _UNARY_DOC + example
    return function


absf = _unary("absf", "The magnitude of a float.")
ceil = _unary("ceil", "Round toward plus infinity.")
floor = _unary("floor", "Round toward minus infinity.")
trunc = _unary("trunc", "Round toward zero.")
round = _unary("round", "Round to the nearest integer, ties away from zero.")
roundeven = _unary("roundeven", "Round to the nearest integer, ties to even.")
exp = _unary(
    "exp",
    """``e ** x``.

    Example:
        >>> @flyc.jit
        ... def softmax():
        ...     x = fx.Vector.from_elements([1.0, 2.0, 3.0])
        ...     weights = fx.exp(x - x.reduce("max"))
        ...     fx.printf("{}", weights / weights.reduce("add"))
        >>> softmax()
        [0.09, 0.24, 0.67]
    """,
)
exp2 = _unary("exp2", "``2 ** x``.")
expm1 = _unary("expm1", "``e ** x - 1``, accurate near 0.")
log = _unary("log", "The natural logarithm.")
log2 = _unary("log2", "The logarithm to base 2.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "``log(1 + x)``, accurate near 0.")
sqrt = _unary("sqrt", "The square root.")
rsqrt = _unary("rsqrt", "``1 / sqrt(x)``.")
cbrt = _unary("cbrt", "The cube root.")
sin = _unary("sin", "The sine.")
cos = _unary("cos", "The cosine.")
tan = _unary("tan", "The tangent.")
asin = _unary("asin", "The inverse sine.")
acos = _unary("acos", "The inverse cosine.")
atan = _unary("atan", "The inverse tangent.")
sinh = _unary("sinh", "The hyperbolic sine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
tanh = _unary("tanh", "The hyperbolic tangent.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
erf = _unary("erf", "The error function.")
erfc = _unary("erfc", "``1 - erf(x)``, accurate for large ``x``.")


def sincos(x: OrNumber[V], *, fastmath: FastMathLike = None) -> tuple[V, V]:
    """The sine and the cosine of ``x``, each with these ``fastmath`` flags.

    Returns:
        ``(sin(x), cos(x))``.

    Raises:
        TypeError: if ``x`` has an integer type.
    """
    return sin(x, fastmath=fastmath), cos(x, fastmath=fastmath)


def powf(base: OrScalar[V], exp: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """``base ** exp`` on floats.

    ``fastmath`` gives flags for this operation, as :func:`fastmath` does for a block.

    Returns:
        A value of the type of the first operand that has one.

    Raises:
        TypeError: if that is an integer type.
    """
    return _apply("powf", base, exp, fastmath=fastmath)


def fpowi(base: OrScalar[V], exp: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """``base ** exp`` for a float ``base`` and an integer ``exp``.

    ``fastmath`` gives flags for this operation, as :func:`fastmath` does for a block.

    Returns:
        A value of the type of ``base``.

    Raises:
        TypeError: if ``base`` has an integer type, or ``exp`` a float type.
    """
    (base,), (exp,) = arith.alike("fpowi", base), arith.alike("fpowi's exponent", exp, real=False)
    real = n.Float64 if base.dtype is n.Float64 else n.Float32
    size = powf(abs(base).to(real), exp, fastmath=fastmath).to(base.dtype)
    return (exp & 1).select(copysign(size, base), size)


def ipowi(base: OrScalar[V], exp: OrScalar[V]) -> V:
    """``base ** exp`` on integers. It wraps; a negative power is truncated toward zero.

    Returns:
        A value of the type of the first operand that has one.

    Raises:
        TypeError: if that is a float type.
    """
    base, exp = arith.alike("ipowi", base, exp, real=False)
    return base**exp


def atan2(y: OrScalar[V], x: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """The angle of the point ``(x, y)``.

    ``fastmath`` gives flags for this operation, as :func:`fastmath` does for a block.

    Returns:
        Radians from -π to π, in the type of the first operand that has one.

    Raises:
        TypeError: if that is an integer type.
    """
    return _apply("atan2", y, x, fastmath=fastmath)


def copysign(mag: OrScalar[V], sign: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """The magnitude of ``mag`` with the sign of ``sign``.

    ``fastmath`` gives flags for this operation, as :func:`fastmath` does for a block.

    Returns:
        A value of the type of the first operand that has one.

    Raises:
        TypeError: if that is an integer type.
    """
    return _apply("copysign", mag, sign, fastmath=fastmath)


def fma(a: OrScalar[V], b: OrScalar[V], c: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """``a * b + c`` on floats, rounded once. Without it or :func:`fastmath`, a product and a sum round twice.

    ``fastmath`` gives flags for this operation, as :func:`fastmath` does for a block.

    Returns:
        A value of the type of the first operand that has one.

    Raises:
        TypeError: if that is an integer type.

    Example:
        >>> @flyc.jit
        ... def compare(x):
        ...     fx.printf("{:g} {:g}", x * x - 1, fx.fma(x, x, -1))
        >>> compare(1 + 2**-12)
        0.000488281 0.000488341
    """
    return _apply("fma", a, b, c, fastmath=fastmath, least_width=16)


def clampf(x: OrScalar[V], lo: OrScalar[V], hi: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """``x`` limited to ``[lo, hi]``. NaN propagates.

    ``fastmath`` gives flags for this operation, as :func:`fastmath` does for a block.

    Returns:
        A value of the type of the first operand that has one.

    Raises:
        TypeError: if that is an integer type.
    """
    x, lo, hi = arith.alike("clampf", x, lo, hi)
    return arith.maximumf(arith.minimumf(x, hi, fastmath), lo, fastmath)


def absi(x: OrNumber[V]) -> V:
    """The magnitude of the integer ``x``.

    Returns:
        A value of the type and the shape of ``x``.

    Raises:
        TypeError: if ``x`` has a float type.
    """
    return abs(*arith.alike("absi", x, real=False))


def ctlz(x: OrNumber[V]) -> V:
    """The number of leading zero bits in the integer ``x``.

    Returns:
        A value of the type and the shape of ``x``.

    Raises:
        TypeError: if ``x`` has a float type.
    """
    return semantics.apply("math.ctlz", *arith.alike("ctlz", x, real=False))


def cttz(x: OrNumber[V]) -> V:
    """The number of trailing zero bits in the integer ``x``.

    Returns:
        A value of the type and the shape of ``x``.

    Raises:
        TypeError: if ``x`` has a float type.
    """
    return semantics.apply("math.cttz", *arith.alike("cttz", x, real=False))


def ctpop(x: OrNumber[V]) -> V:
    """The number of one bits in the integer ``x``.

    Returns:
        A value of the type and the shape of ``x``.

    Raises:
        TypeError: if ``x`` has a float type.
    """
    return semantics.apply("math.ctpop", *arith.alike("ctpop", x, real=False))


def _size(what: str, x: OperandLike) -> Any:
    """``|x|``, with no leave to assume what the caller is about to ask."""
    (x,) = arith.alike(what, x)
    return absf(x.to(n.Float64 if x.dtype is n.Float64 else n.Float32), fastmath="none")


def isnan(x: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """Whether the float ``x`` is NaN. ``fastmath`` has no effect.

    Returns:
        A ``Boolean``, or for a vector a vector of them.

    Raises:
        TypeError: if ``x`` has an integer type.
    """
    (x,) = arith.alike("isnan", x)
    return x != x


def isinf(x: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """Whether the float ``x`` is infinite. ``fastmath`` has no effect.

    Returns:
        A ``Boolean``, or for a vector a vector of them.

    Raises:
        TypeError: if ``x`` has an integer type.
    """
    return _size("isinf", x) == math.inf


def isfinite(x: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """Whether the float ``x`` is neither infinite nor NaN. ``fastmath`` has no effect.

    Returns:
        A ``Boolean``, or for a vector a vector of them.

    Raises:
        TypeError: if ``x`` has an integer type.
    """
    return _size("isfinite", x) < math.inf


def isnormal(x: OrScalar[V], *, fastmath: FastMathLike = None) -> V:
    """Whether the float ``x`` is finite, and neither zero nor subnormal. ``fastmath`` has no effect.

    Returns:
        A ``Boolean``, or for a vector a vector of them.

    Raises:
        TypeError: if ``x`` has an integer type.
    """
    (x,) = arith.alike("isnormal", x)
    return isfinite(x) & (_size("isnormal", x) >= float(ml_dtypes.finfo(x.dtype.numpy_dtype).smallest_normal))
