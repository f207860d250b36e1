"""Arithmetic beyond the operators."""

from __future__ import annotations

import builtins
import enum
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Protocol, TypeAlias, TypeVar, overload

from ..keywords import also_keyword
from . import numeric as n
from .enum import FastMathFlags, RoundingMode
from .numeric import OperandLike, OrNumber, OrScalar, V
from .raw.arith import *
from .raw.arith import _to_raw  # noqa: F401
from .raw.llvm import LLVMPointer, select_pointer
from .raw.operation import lacking, operation
from .raw.value import ArithValue, like, with_sign
from .values import semantics
from .values.fast_math import FastMathLike, fastmath
from .vector import Vector, value_type

__all__ = [
    "ArithValue", "CmpFPredicate", "CmpIPredicate", "FastMathFlags", "RoundingMode", "addf", "ceildiv", "cmpf", "cmpi",
    "constant", "constant_vector", "divf", "fastmath", "index_cast", "max", "maximumf", "maxnumf", "min", "minimumf",
    "minnumf", "mulf", "negf", "select", "shrui", "subf", "where",
]  # fmt: skip

_Nested: TypeAlias = OperandLike | Sequence["_Nested"]
_Choice: TypeAlias = Annotated[Any, LLVMPointer | OperandLike]
_Integer = TypeVar("_Integer", n.Int32, n.Int64, n.Integer)


class _Binary(Protocol):
    __name__: str

    def __call__(self, a: OrScalar[V], b: OrScalar[V], fastmath: FastMathLike = None) -> V: ...


class CmpIPredicate(enum.IntEnum):
    """The comparisons of :func:`cmpi`: ``s`` is signed and ``u`` unsigned."""

    eq, ne, slt, sle, sgt, sge, ult, ule, ugt, uge = range(10)


class CmpFPredicate(enum.IntEnum):
    """The comparisons of :func:`cmpf`. With a NaN, the ordered ones (``O``) are false and the others (``U``) true."""

    AlwaysFalse, OEQ, OGT, OGE, OLT, OLE, ONE, ORD, UEQ, UGT, UGE, ULT, ULE, UNE, UNO, AlwaysTrue = range(16)


def alike(what: str, *values: OperandLike, real: bool = True) -> list[Any]:
    """Operands of the first typed value's type, with no promotion."""
    dtype = n.literal_type(next((value for value in values if isinstance(value, n.Operand)), values[0]))
    if real and not any(isinstance(value, n.Operand) for value in values):
        dtype = n.Float32
    if dtype.is_float != real:
        raise TypeError(f"{what} needs {'floats' if real else 'integers'}, got {dtype.__name__}")
    return semantics.unify(values, dtype)


_BINARY_DOC = """

    Args:
        a, b: float scalars or vectors.
        fastmath: flags for this operation, as :func:`fastmath` gives them to a block.

    Returns:
        A value of the type of ``a``, or of ``b`` if only that has one.

    Raises:
        TypeError: if that is an integer type.
"""


def _float_binary(name: str, doc: str) -> _Binary:
    def function(a: OrScalar[V], b: OrScalar[V], fastmath: FastMathLike = None) -> V:
        return like(semantics.apply_float(f"arith.{name}", *alike(name, a, b), fastmath=fastmath), a, b)

    function.__name__, function.__qualname__, function.__doc__ = name, name, doc + _BINARY_DOC
    return function


addf = _float_binary("addf", "``a + b`` on floats.")
subf = _float_binary("subf", "``a - b`` on floats.")
mulf = _float_binary("mulf", "``a * b`` on floats.")
divf = _float_binary("divf", "``a / b`` on floats.")
maxnumf = _float_binary("maxnumf", "The larger of two floats; a single NaN is ignored.")
minnumf = _float_binary("minnumf", "The smaller of two floats; a single NaN is ignored.")
maximumf = _float_binary("maximumf", "The larger of two floats; NaN propagates.")
minimumf = _float_binary("minimumf", "The smaller of two floats; NaN propagates.")


def negf(a: OrNumber[V], fastmath: FastMathLike = None) -> V:
    """``-a`` on floats."""
    return like(semantics.apply_float("arith.negf", *alike("negf", a), fastmath=fastmath), a)


@also_keyword(predicate="pred")
def cmpi(pred: CmpIPredicate, lhs: OrScalar[V], rhs: OrScalar[V]) -> V:
    """Compare integers, as signed or unsigned by ``pred`` and whatever their types say."""
    result = semantics.compare(CmpIPredicate(pred), *alike("cmpi", *semantics.unify((lhs, rhs)), real=False))
    return like(result, lhs, rhs)


@also_keyword(predicate="pred")
def cmpf(pred: CmpFPredicate, lhs: OrScalar[V], rhs: OrScalar[V]) -> V:
    """Compare floats."""
    result = semantics.compare(CmpFPredicate(pred), *alike("cmpf", *semantics.unify((lhs, rhs))))
    return like(result, lhs, rhs)


@overload
def select(c: OperandLike, a: LLVMPointer, b: LLVMPointer) -> LLVMPointer: ...
@overload
def select(c: OrScalar[V], a: OrScalar[V], b: OrScalar[V]) -> V: ...
def select(c: OperandLike, a: _Choice, b: _Choice) -> LLVMPointer | n.Operand:
    """``c.select(a, b)``. It also chooses between two LLVM pointers."""
    if isinstance(a, LLVMPointer):
        return select_pointer(c, a, b)
    return like(semantics.select(c, a, b), a, b)


@overload
def where(condition: n.Numeric | bool, a: _Integer | int, b: _Integer | int) -> _Integer: ...
@overload
def where(condition: n.Numeric | bool, a: n.Float32 | float, b: n.Float32 | float) -> n.Float32: ...
@overload
def where(condition: OrScalar[V], a: OrScalar[V], b: OrScalar[V]) -> V: ...
def where(condition: OperandLike, a: OperandLike, b: OperandLike) -> n.Operand:
    """``a`` where ``condition`` is true and ``b`` elsewhere, lane by lane, as NumPy's ``where``.

    Each of the three is a scalar or a vector, and they broadcast as the operators' operands do. Both ``a`` and ``b``
    are evaluated, so to guard a load, write ``x[i] if i < n else 0.0`` instead.

    Returns:
        A value of the common type of ``a`` and ``b``.

    Example:
        >>> fx.where(fx.Int32(3) > 2, 1, 0.5)
        Float32(1.0)
    """
    return n.as_numeric(condition).select(a, b)


def constant(v: OperandLike, type: type | None = None, index: bool = False) -> n.Numeric | Vector:
    """``v`` as a scalar or a vector of ``type``."""
    dtype, lanes = value_type(n.Index if index else type or n.literal_type(v))
    return like(dtype(v)) if lanes is None else Vector.filled(lanes, v, dtype)


def shrui(value: OrScalar[V], amount: OrScalar[V], *, is_exact: bool | None = None) -> V:
    """``value`` shifted right by ``amount``, filled with zeros. ``is_exact`` has no effect.

    Returns:
        A value of the type of ``value``.

    Raises:
        TypeError: if that is a float type.
    """
    bits, count = (with_sign(x, False) for x in alike("shrui", n.as_numeric(value), amount, real=False))
    return like((bits >> count).to(n.literal_type(value)), value, amount)


@overload
def ceildiv(lhs: _Integer | int, rhs: _Integer | int) -> _Integer: ...
@overload
def ceildiv(lhs: OrScalar[V], rhs: OrScalar[V]) -> V: ...
def ceildiv(lhs: OperandLike, rhs: OperandLike) -> n.Operand:
    """``lhs / rhs`` on integers, rounded toward plus infinity, for scalars or vectors. No step overflows.

    Returns:
        A value of the operands' common type.

    Raises:
        TypeError: if an operand is a float.

    Example:
        >>> fx.ceildiv(1000, 256)
        Int32(4)
    """
    lhs, rhs = (n.as_numeric(each) for each in (lhs, rhs))
    if lhs.dtype.is_float or rhs.dtype.is_float:
        raise TypeError(f"ceildiv needs integers, got {lhs!r} and {rhs!r}")
    quotient, rest = divmod(lhs, rhs)
    return quotient + (rest != 0).to(quotient.dtype)


def _flat(values: Sequence[_Nested]) -> Iterator[Any]:
    for value in values:
        yield from _flat(value) if isinstance(value, list | tuple) else (value,)


def _extremum(name: str, values: Sequence[_Nested], fastmath: FastMathLike) -> Any:
    flat = list(_flat(values))
    if not flat:
        raise ValueError(f"fx.{name} needs at least one value")
    operands = semantics.unify(flat)
    dtype = operands[0].dtype
    if dtype._is_storage:
        raise TypeError(f"fx.{name} cannot compare {dtype.__name__}: convert it to Float32")

    def order(x: n.Numeric) -> tuple[Any, ...]:
        return math.isnan(x.value) == (name == "max"), x.value, math.copysign(1, x.value)

    def pick(a: n.Operand, b: n.Operand) -> Any:
        if a.is_static() and b.is_static():
            return getattr(builtins, name)(a, b, key=order)
        if dtype.is_float:
            return semantics.apply_float(f"arith.{name}imumf", a, b, fastmath=fastmath)
        return a._holding(semantics.apply(f"arith.{name}{'si' if dtype.signed else 'ui'}", a, b)._ir(), (a, b))

    return functools.reduce(pick, operands)


@overload
def max(*xs: _Integer | int, fastmath: FastMathLike = None) -> _Integer: ...
@overload
def max(*xs: OrScalar[V], fastmath: FastMathLike = None) -> V: ...
@overload
def max(*xs: _Nested, fastmath: FastMathLike = None) -> n.Operand: ...
def max(*xs: _Nested, fastmath: FastMathLike = None) -> n.Operand:
    """The largest of scalars, vectors and nested lists of them, lane by lane and in their common type.

    A NaN propagates, and -0 is less than +0. :func:`maxnumf` ignores a NaN, and :meth:`Vector.reduce` finds the largest
    lane of one vector.

    Args:
        xs: the values.
        fastmath: flags for this operation, as for :func:`fastmath`.

    Returns:
        A scalar of the common type, or a vector if any value is one.

    Raises:
        TypeError: if the type is a float of 8 bits or fewer.
        ValueError: if there are no values.

    Example:
        >>> fx.max(fx.Int32(3), 0.5, -1), fx.max(1.0, float("nan"))
        (Float32(3.0), Float32(nan))
    """
    return _extremum("max", xs, fastmath)


@overload
def min(*xs: _Integer | int, fastmath: FastMathLike = None) -> _Integer: ...
@overload
def min(*xs: OrScalar[V], fastmath: FastMathLike = None) -> V: ...
@overload
def min(*xs: _Nested, fastmath: FastMathLike = None) -> n.Operand: ...
def min(*xs: _Nested, fastmath: FastMathLike = None) -> n.Operand:
    """The smallest of scalars, vectors and nested lists of them. The rules and errors are those of :func:`max`.

    Args:
        xs: the values.
        fastmath: flags for this operation, as for :func:`fastmath`.

    Returns:
        A scalar of the common type, or a vector if any value is one.

    Example:
        >>> fx.min(fx.Int32(3), 7)
        Int32(3)
    """
    return _extremum("min", xs, fastmath)


# MLIR's other spelling, as in AddIOp(a, b).result
_OPERATIONS = """
    AddF AddI AndI Bitcast CeilDivSI CeilDivUI CmpF CmpI DivF DivSI DivUI ExtF ExtSI ExtUI FloorDivSI FPToSI FPToUI
    MaximumF MaxNumF MaxSI MaxUI MinimumF MinNumF MinSI MinUI MulF MulI NegF OrI RemF RemSI RemUI Select ShLI ShRSI
    ShRUI SIToFP SubF SubI TruncF TruncI UIToFP XOrI
"""
globals().update({f"{name}Op": operation(globals()[name.lower()], f"{name}Op") for name in _OPERATIONS.split()})
IndexCastOp, IndexCastUIOp = operation(index_cast, "IndexCastOp"), operation(index_castui, "IndexCastUIOp")
ConstantOp = operation(lambda result, value: constant(value, result), "ConstantOp")
__getattr__ = lacking(__name__)
