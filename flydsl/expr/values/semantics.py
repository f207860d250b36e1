"""What the operators mean. Each rule is defined here once, for scalars and vectors, folded or not."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ...ir import builder
from ...ir.bindings import mlir
from ...ir.types import Attribute, shaped
from .. import numeric as n
from .fast_math import FastMathLike, flags_attribute

_BITWISE = ("and_", "or_", "xor", "lshift", "rshift")
_COUNTING = ("add", "sub", "mul", "truediv", "floordiv", "mod")  # here a Boolean is an Int32
# The predicate numbers of arith.cmpi, signed and unsigned, and of arith.cmpf.
_PREDICATES = {"eq": (0, 0, 1), "ne": (1, 1, 13), "lt": (2, 6, 4), "le": (3, 7, 5), "gt": (4, 8, 2), "ge": (5, 9, 3)}
_INTEGER_OPS = {"add": "addi", "sub": "subi", "mul": "muli", "and_": "andi", "or_": "ori", "xor": "xori"}
_FLOAT_OPS = {"add": "addf", "sub": "subf", "mul": "mulf", "truediv": "divf"}


@functools.cache
def promote(a: n.NumericMeta, b: n.NumericMeta) -> n.NumericMeta:
    """The common type of two types.

    1. Two integers: the wider. At equal width the unsigned one, and a ``Boolean`` yields to any other.
    2. A float and an integer: the float if it is as wide, else the narrowest of ``Float32``, ``Float64`` that is.
    3. Two floats: the wider; ``Float16`` with ``BFloat16`` is ``Float32``. Two storage formats have none.
    """
    if a is b:
        return a
    if a.is_integer and b.is_integer:
        return max(a, b, key=lambda dtype: (dtype.width, not dtype.signed, dtype is n.Index))
    if a.is_float and b.is_float:
        if a._is_storage and b._is_storage:
            raise ValueError(f"{a.__name__} and {b.__name__} have no common type: convert them to Float32")
        return n.Float32 if a.width == b.width else max(a, b, key=lambda dtype: dtype.width)
    real, whole = (a, b) if a.is_float else (b, a)
    return real if real.width >= whole.width else n.Float32 if whole.width <= 32 else n.Float64


def unify(values: Sequence[n.OperandLike], dtype: n.NumericMeta | None = None) -> list[Any]:
    """The values as operands of one shape and one type: ``dtype``, or else their common type."""
    dtype = dtype or functools.reduce(promote, map(n.literal_type, values))
    return broadcast([x if type(x) is dtype else x.to(dtype) if isinstance(x, n.Operand) else dtype(x) for x in values])


def double_of(x: object) -> n.Numeric | None:
    """A Python float that a run-time condition chose is a ``Float32``, which keeps all 53 bits for ``Float64``.

    They are in a second run-time value, which is dead code unless a conversion asks for it.
    """
    return getattr(x, "_double", None) if type(x) is n.Float32 else None


def is_untyped(x: object) -> bool:
    """Whether ``x`` is a Python number, or a float that stands for one."""
    return isinstance(x, int | float) or double_of(x) is not None


def keep_double(result: n.Operand, compute: Callable[..., Any], *operands: object) -> Any:
    """``result``, which was computed from ``operands``. If they stand for Python's numbers, so does it."""
    if type(result) is n.Float32 and all(map(is_untyped, operands)):
        result._double = compute(*map(n.Float64, operands))
    return result


def broadcast(operands: list[Any]) -> list[Any]:
    vector = next((operand for operand in operands if operand._lanes is not None), None)
    return operands if vector is None else vector._broadcast_all(operands)


def apply(name: str, *operands: n.Operand, dtype: n.NumericMeta | None = None, **attributes: Attribute) -> Any:
    """Trace an operation that works lane by lane, on operands of one shape."""
    first = operands[0]
    dtype = dtype or first.dtype
    values = [operand._ir() for operand in operands]
    return first._like(builder.op(name, values, shaped(dtype._mlir, first._lanes), **attributes), dtype)


def apply_float(name: str, *operands: n.Operand, fastmath: FastMathLike = None, least_width: int = 16) -> Any:
    """The same for a float operation. Types under ``least_width`` bits compute in ``Float32``."""
    dtype = operands[0].dtype
    if dtype.width < least_width:
        return apply_float(name, *(operand.to(n.Float32) for operand in operands), fastmath=fastmath).to(dtype)
    return apply(mlir().float_op(name), *operands, fastmath=flags_attribute(fastmath))


def binary(name: str, left: n.OperandLike, right: n.OperandLike) -> Any:
    types: Any = n.literal_type(left), n.literal_type(right)
    if name in _COUNTING:
        types = tuple(n.Int32 if each is n.Boolean else each for each in types)
    dtype = promote(*types)
    if name in _BITWISE and dtype.is_float:
        raise TypeError(f"bitwise operators need integers, got {left!r} and {right!r}")
    if dtype is n.Boolean and name not in ("and_", "or_", "xor", *_PREDICATES):
        dtype = n.Int32
    if name == "truediv" and dtype.is_integer:
        dtype = n.Float32 if dtype.width <= 32 else n.Float64
    divisor: Any = right.value if isinstance(right, n.Numeric) and right.is_static() else right
    if dtype.is_integer and not isinstance(divisor, n.Operand):
        if name in ("lshift", "rshift") and divisor < 0:
            raise ValueError(f"a shift count cannot be negative, got {divisor}")
        divisor = int(dtype(divisor))
        if name in ("floordiv", "mod") and divisor == 0:
            raise ZeroDivisionError("integer division or modulo by zero")
    else:
        divisor = None
    if name == "pow" and dtype.is_float and n.literal_type(right).is_integer and isinstance(right, int) and right == 2:
        name, right = "mul", left
    a, b = unify((left, right), dtype)
    if a.is_static() and b.is_static():
        return _fold(name, a._value, b._value, dtype)
    if name in _PREDICATES:
        return compare(_PREDICATES[name][2 if dtype.is_float else 0 if dtype.signed else 1], a, b)
    if dtype.is_float:
        result = _real(name, a, b)
        return keep_double(result, functools.partial(_real, name), left, right) if name in _FLOAT_OPS else result
    result = _whole(name, a, b, divisor)
    return result._multiple_of(_divisor(name, a, b)) if result._lanes is None and result is not a else result


def compare(predicate: int, a: n.Operand, b: n.Operand) -> Any:
    if a.dtype._is_storage:
        a, b = a.to(n.Float32), b.to(n.Float32)
    return apply("arith.cmpf" if a.dtype.is_float else "arith.cmpi", a, b, dtype=n.Boolean, predicate=predicate)


def _fold(name: str, a: Any, b: Any, dtype: n.NumericMeta) -> Any:
    if name in _PREDICATES:
        return n.Boolean(getattr(operator, name)(a, b))
    if dtype.is_float:
        with np.errstate(all="ignore"):  # IEEE's answers, as at run time
            return dtype(getattr(operator, name)(np.float64(a), np.float64(b)))
    if name == "pow":
        return dtype(pow(a, b, 1 << dtype.width) if b >= 0 else a ** (b % 2) if abs(a) == 1 else 0)
    return dtype(getattr(operator, name)(a, min(b, dtype.width) if name in ("lshift", "rshift") else b))


def _real(name: str, a: n.Operand, b: n.Operand) -> Any:
    if name in _FLOAT_OPS:
        return apply_float(f"arith.{_FLOAT_OPS[name]}", a, b)
    if a.dtype.width < 32:
        return _real(name, a.to(n.Float32), b.to(n.Float32)).to(a.dtype)
    if name == "pow":
        return apply_float("math.powf", a, b)
    rest = apply_float("arith.remf", a, b)
    wraps = (rest != 0) & ((rest < 0) ^ (b < 0))
    if name == "mod":
        return apply_float("math.copysign", wraps.select(rest + b, rest), b)
    quotient = apply_float("math.roundeven", (a - rest) / b) - wraps
    return (b == 0).select(a / b, apply_float("math.copysign", quotient, a / b))


def _whole(name: str, a: n.Operand, b: n.Operand, known: int | None) -> Any:
    """``known`` is the value of ``b``, if it is static."""
    dtype = a.dtype
    if name in _INTEGER_OPS:
        return apply(f"arith.{_INTEGER_OPS[name]}", a, b)
    if name == "pow":
        return _power(a, b, known)
    if name in ("lshift", "rshift"):
        return _shift(name, a, b, known)
    if known and known > 0 and known & known - 1 == 0:
        return a >> dtype(known.bit_length() - 1) if name == "floordiv" else a & dtype(known - 1)
    if not dtype.signed:
        return apply("arith.divui" if name == "floordiv" else "arith.remui", a, b)
    rest, zero = apply("arith.remsi", a, b), dtype(0)
    wraps = rest < zero if known and known > 0 else (rest != zero) & ((rest ^ b) < zero)
    return apply("arith.divsi", a, b) - wraps.to(dtype) if name == "floordiv" else wraps.select(rest + b, rest)


def _shift(name: str, a: Any, count: Any, known: int | None) -> Any:
    """As in Python, a count of the width or more shifts everything out."""
    dtype = a.dtype
    op = "arith.shli" if name == "lshift" else "arith.shrsi" if dtype.signed else "arith.shrui"
    if known is not None and known < dtype.width:
        return apply(op, a, count)
    if dtype.width == 128 and a._lanes:  # LLVM takes what follows for one of x86's vector shifts, and aborts
        return a.from_elements(_shift(name, *lane, known) for lane in zip(a, count, strict=True)).reshape(a.shape)
    inside = apply("arith.cmpi", *unify((count, dtype.width), dtype), dtype=n.Boolean, predicate=_PREDICATES["lt"][1])
    if op == "arith.shrsi":
        return apply(op, a, inside.select(count, dtype(dtype.width - 1)))
    return inside.select(apply(op, a, count), dtype(0))


def _power(base: n.Operand, exponent: n.Operand, known: int | None) -> Any:
    """By squaring. A negative exponent gives the quotient truncated toward zero."""
    dtype = base.dtype
    one = dtype(1)
    result, square = unify((one, base))[0].ir_value()._plain(), base
    for bit in range(known.bit_length() if known is not None and known >= 0 else dtype.width):
        result = (exponent >> dtype(bit) & one).select(result * square, result)
        square = square * square
    return ((exponent < dtype(0)) & (absolute(base) != one)).select(dtype(0), result) if dtype.signed else result


def _divisor(name: str, a: n.Integer, b: n.Integer) -> int:
    """What is known to divide the result of an integer operation."""
    x, y = a.divisibility, b.divisibility
    if name in ("add", "sub", "mod"):
        return math.gcd(x, y)
    if name == "mul":
        return x * y if x * y < 2**62 else 1
    if name == "lshift":
        return x << b._value if b.is_static() and x << min(b._value, 64) < 2**62 else x & -x
    if name == "and_":
        return max(x & -x, y & -y)
    return (x | y) & -(x | y) if name in ("or_", "xor") else 1


def _signed_number(x: n.Operand, what: str) -> None:
    if x.dtype is n.Boolean:
        raise TypeError(f"a Boolean has no {what}: use ~ or `not`, or convert it to Int32")


def negate(x: n.Operand) -> Any:
    _signed_number(x, "negation")
    if x.is_static():
        return x.dtype(-x._value)
    return keep_double(apply_float("arith.negf", x), negate, x) if x.dtype.is_float else x.dtype(0) - x


def absolute(x: n.Operand) -> Any:
    _signed_number(x, "absolute value")
    if x.is_static():
        return x.dtype(abs(x._value))
    if x.dtype.is_float:
        return keep_double(apply_float("math.absf", x), absolute, x)
    return apply("math.absi", x) if x.dtype.signed else x


def select(condition: n.OperandLike, a: n.OperandLike, b: n.OperandLike) -> Any:
    condition, (a, b) = n.as_numeric(condition).to(n.Boolean), unify((a, b))
    if condition.is_static():
        return a if condition else b
    if condition._lanes is not None:
        a, b, condition = broadcast([a, b, condition])
    value = builder.op("arith.select", [condition._ir(), a._ir(), b._ir()], shaped(a.dtype._mlir, a._lanes))
    return a._holding(value, (a, b))
