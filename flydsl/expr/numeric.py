"""Scalar types, and the operators that scalars and vectors share. The rules are in ``semantics`` and ``convert``."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias, TypeVar, overload

import ml_dtypes
import numpy as np

from ..ir import builder
from ..ir.builder import Value
from ..ir.source import is_users
from ..keywords import also_keyword
from ..layout import Dynamic, IntTuple
from .enum import RoundingMode
from .refusals import refusal
from .values import convert, semantics
from .values.structure import Leaf

__all__ = [
    "BFloat16", "Boolean", "Float", "Float4E2M1FN", "Float6E2M3FN", "Float6E3M2FN", "Float8E4M3", "Float8E4M3B11FNUZ",
    "Float8E4M3FN", "Float8E4M3FNUZ", "Float8E5M2", "Float8E5M2FNUZ", "Float8E8M0FNU", "Float16", "Float32", "Float64",
    "Index", "Int4", "Int8", "Int16", "Int32", "Int64", "Int128", "Integer", "Numeric", "NumericMeta", "Uint8",
    "Uint16", "Uint32", "Uint64", "Uint128", "as_numeric",
]  # fmt: skip

_T = TypeVar("_T", bound="Numeric | int | float")


def _operator(name: str, reflected: bool = False) -> Callable[[Any, Any], Any]:
    def apply(self: Operand, other: object) -> Any:
        if not isinstance(other, Operand | int | float | np.number | np.bool_):
            if not (isinstance(other, IntTuple) and other.is_leaf):
                return NotImplemented
            other = other.tree
        return semantics.binary(name, other, self) if reflected else semantics.binary(name, self, other)

    return apply


def _equality(name: str) -> Callable[[Any, object], Any]:
    """Where neither operand has an answer Python compares identities, which for a number is silently false."""
    compare = _operator(name)

    def apply(self: Operand, other: object) -> Any:
        answer, kind = compare(self, other), type(other)
        if answer is NotImplemented and (isinstance(other, numbers.Number) or hasattr(kind, "__array__")):
            answer = getattr(other, f"__{name}__")(self)
            if answer is NotImplemented:
                remedy = "convert it with int(), float() or .tolist()"
                raise refusal(
                    TypeError(f"{self!r} cannot be compared with an object of type {kind.__name__}: {remedy}")
                )
        return answer

    return apply


def _both(name: str) -> tuple[Callable[[Any, Any], Any], Callable[[Any, Any], Any]]:
    return _operator(name), _operator(name, reflected=True)


class Operand(Leaf):
    """A scalar or a vector."""

    __slots__ = ("_value",)
    __array_ufunc__ = None  # NumPy scalars defer to the operators below
    _value: Any
    dtype: NumericMeta
    _lanes: int | None = None

    def _like(self, value: Value, dtype: NumericMeta) -> Any:
        """An operand of this shape."""
        return dtype(value)

    def _plain(self) -> Self:
        """This value, or if it is a raw one the value that it stands for."""
        return self

    __add__, __radd__ = _both("add")
    __sub__, __rsub__ = _both("sub")
    __mul__, __rmul__ = _both("mul")
    __truediv__, __rtruediv__ = _both("truediv")
    __floordiv__, __rfloordiv__ = _both("floordiv")
    __mod__, __rmod__ = _both("mod")
    __pow__, __rpow__ = _both("pow")
    __lshift__, __rlshift__ = _both("lshift")
    __rshift__, __rrshift__ = _both("rshift")
    __and__, __rand__ = _both("and_")
    __or__, __ror__ = _both("or_")
    __xor__, __rxor__ = _both("xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = _equality("eq"), _equality("ne")

    def __hash__(self) -> int:
        if not self.is_static():  # a look-up would compare objects, and silently miss an equal value
            message = (
                f"a run-time {self.dtype.__name__} cannot be a key of a dict or a member of a set; "
                "compare it with ==, or index a tensor or a Vector"
            )
            raise refusal(TypeError(message), of_value=True)
        return hash(self._value)

    def __divmod__(self, other: OperandLike) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: OperandLike) -> tuple[Any, Any]:
        return other // self, other % self

    def __pos__(self) -> Self:
        return self

    def __neg__(self) -> Self:
        return semantics.negate(self)

    def __abs__(self) -> Self:
        return semantics.absolute(self)

    def __invert__(self) -> Self:
        return self ^ self.dtype(-1)

    def to(self, dtype: type, *, rounding_mode: RoundingMode | None = None) -> Annotated[Any, Operand | int | float]:
        """The value as the scalar type ``dtype``, lane by lane.

        A static scalar also converts to ``int``, ``float`` and ``bool``. Integers extend by the source's signedness, or
        wrap. Floats become integers toward zero, saturating, with NaN as 0. Floats round to nearest even unless
        ``rounding_mode`` says otherwise.

        Returns:
            A value of the type ``dtype``, and of the same shape.

        Raises:
            TypeError: if ``dtype`` is no such type, or ``rounding_mode`` is given for a cast that is not between
                floats.
            ValueError: if ``rounding_mode`` is given for a static value.
        """
        is_python = dtype in (int, float, bool)
        return dtype(self) if is_python else convert.cast(self, scalar_type(dtype), rounding_mode)

    def bitcast(self, dtype: NumericMeta) -> Operand:
        """The same bits as the type ``dtype``.

        Returns:
            A scalar of that type.

        Raises:
            ValueError: if its width differs.

        Example:
            >>> hex(fx.Float32(1).bitcast(fx.Uint32))
            '0x3f800000'
        """
        return convert.reinterpret(self, scalar_type(dtype))

    @also_keyword(true_value="a", false_value="b")
    def select(self, a: OperandLike, b: OperandLike) -> Operand:
        """``a`` where this is true, else ``b``. Both are evaluated, and converted to their common type.

        Returns:
            A value of that type. It is a vector if any of the three is.
        """
        return semantics.keep_double(semantics.select(self, a, b), self.select, a, b)

    def ir_value(self) -> Self:
        """An equivalent run-time value, which also has the methods of a raw value, such as ``.type``.

        Returns:
            A run-time value of the same type and shape, even if this one is static.
        """
        from .raw.value import like

        return like(self._holding(self._ir(), (self,)), self)


OperandLike: TypeAlias = int | float | Operand | IntTuple | np.number | np.bool_
"""For annotations: what the operators take. An ``IntTuple`` must be a leaf."""


class NumericMeta(type):
    """The type of the scalar types.

    Attributes:
        width: the number of bits.
        signed: ``None`` for floats.
        numpy_dtype: the NumPy or ``ml_dtypes`` counterpart, if there is one.
    """

    width: int
    signed: bool | None
    numpy_dtype: Any
    _name: str  # as in "bf16"
    _mlir: str  # the type of its SSA values; storage formats are held as integers

    @property
    def log_width(cls) -> int:
        """The base-2 log of ``width``, rounded up."""
        return (cls.width - 1).bit_length()

    @property
    def is_float(cls) -> bool:
        """Whether this is a float type."""
        return cls.signed is None

    @property
    def is_integer(cls) -> bool:
        """Whether this is an integer type, or ``Boolean``."""
        return cls.signed is not None

    @property
    def zero(cls) -> Numeric:
        """A static zero of this type."""
        return cls(0)

    @property
    def ir_type(cls) -> NumericMeta:
        """The type itself, for programs that expect an MLIR type here."""
        return cls

    _is_storage = property(lambda cls: cls.signed is None and cls.width <= 8)

    def __str__(cls) -> str:
        """The type as MLIR writes it."""
        if not hasattr(cls, "width"):
            return repr(cls)
        return "index" if Index in cls.__mro__ else cls._name if cls.is_float else cls._mlir


class Numeric(Operand, metaclass=NumericMeta):
    """The base of the scalar types. ``Type(x)`` converts ``x``, and Python's operators work on the result.

    A scalar is *static* if its value is known while tracing, and otherwise a *run-time* value, which prints as ``?``.
    In arithmetic, a Python ``int`` counts as an ``Int32`` and a ``float`` as a ``Float32``.

    Raises:
        TypeError: if ``x`` is not a number.
        RuntimeError: if Python needs a run-time value as an ``int``, a ``float`` or a ``bool``.

    Example:
        >>> fx.Int32(-7) // 2, fx.Int8(200), fx.Float16(0.5) * 3.0, fx.Float32(2.7).to(fx.Int32)
        (Int32(-4), Int8(-56), Float32(1.5), Int32(2))
    """

    __slots__ = ()

    def __init__(self, x: OperandLike | Value = 0) -> None:
        if isinstance(x, Value):
            self._value = x
            return
        if isinstance(x, IntTuple) and x.is_leaf:
            x = x.tree
        if isinstance(x, Numeric):
            x = x._value if x.is_static() else convert.cast(x, self.dtype)._value
        self._value = x if isinstance(x, Value) else convert.fold(x, self.dtype)

    if TYPE_CHECKING:

        @overload
        def to(self, dtype: type[_T], *, rounding_mode: RoundingMode | None = None) -> _T: ...
        @overload
        def to(self, dtype: NumericMeta, *, rounding_mode: RoundingMode | None = None) -> Any: ...
        def to(self, dtype: type, *, rounding_mode: RoundingMode | None = None) -> Any: ...
        @overload
        def bitcast(self, dtype: type[V]) -> V: ...
        @overload
        def bitcast(self, dtype: NumericMeta) -> Any: ...
        def bitcast(self, dtype: type) -> Any: ...
        def select(self, a: OrScalar[V], b: OrScalar[V]) -> V: ...

    else:
        dtype = property(type, doc="The value's scalar type.")

    @staticmethod
    def from_ir_type(ir_type: NumericMeta) -> NumericMeta:
        """The scalar type for the MLIR type ``ir_type``. MLIR's integers have no sign, so it is a signed one."""
        dtype = scalar_type(ir_type)
        return SIGNED[dtype.width] if dtype in UNSIGNED.values() else dtype

    @staticmethod
    def from_python_value(value: float | Numeric) -> Numeric:
        """The Python number ``value`` as a static scalar, by :func:`as_numeric`."""
        return as_numeric(value)

    @property
    def value(self) -> int | float | Self:
        """The Python number, or for a dynamic scalar the scalar itself."""
        return self._value if self.is_static() else self

    def is_static(self) -> bool:
        return not isinstance(self._value, Value)

    def _ir(self) -> Value:
        return convert.constant(self) if self.is_static() else self._value

    def _kind(self) -> Hashable:
        return self.dtype

    def _holding(self, value: Value, like: tuple[Any, ...] = ()) -> Any:
        return self.dtype(value)

    def _known(self, use: str) -> Any:
        if not self.is_static():
            raise refusal(RuntimeError(f"a run-time {self.dtype.__name__} cannot be used as {use}"), of_value=True)
        return self._value

    def __bool__(self) -> bool:
        hint = (
            "`if`, `while`, `and` and `or` take one only in a @flyc.kernel or @flyc.jit function; "
            "const_expr, `match`, sorting and a comprehension's `if` never do; or use .select"
        )
        return bool(self._known(f"a Python bool: {hint}"))

    def __int__(self) -> int:
        return int(self._known("a Python int: convert it with .to(fx.Int32)"))

    def __float__(self) -> float:
        return float(self._known("a Python float: convert it with .to(fx.Float32), and use fx.math on it"))

    def __str__(self) -> str:
        return "?"

    def __repr__(self) -> str:
        shown = self._value if self.is_static() else "?"
        return f"{self.dtype.__name__}({np.float32(shown) if self.dtype is Float32 and self.is_static() else shown!s})"


# For functions that work lane by lane. ``f(x: OrNumber[V]) -> V`` keeps the type of ``x``.
# ``f(a: OrScalar[V], b: OrScalar[V]) -> V`` gives a vector if an operand is one, and otherwise a scalar of some type.
if TYPE_CHECKING:
    import typing_extensions

    V = typing_extensions.TypeVar("V", bound=Operand, default=Numeric)
else:
    V = TypeVar("V", bound=Operand)
OrNumber: TypeAlias = V | int | float | IntTuple | np.number | np.bool_
OrScalar: TypeAlias = V | Numeric | int | float | IntTuple | np.number | np.bool_


class Integer(Numeric, Dynamic):
    """The base of the integer types. ``Type(x)`` converts ``x``.

    They wrap on overflow, and ``//`` and ``%`` are Python's.
    """

    __slots__ = ("_divisor",)
    _divisor: int

    def __init__(self, x: OperandLike | Value = 0) -> None:
        if type(x) is Value:  # the result of every traced operation
            self._value, self._divisor = x, 1
            return
        if isinstance(x, IntTuple) and x.is_leaf:
            x = x.tree
        if isinstance(x, Integer) and not x.is_static():
            x = convert.cast(x, self.dtype)
            self._value, self._divisor = x._value, x._divisor
        else:
            super().__init__(x)
            self._divisor = 1

    @property
    def divisibility(self) -> int:
        """A number that is known to divide this one."""
        return abs(self._value) if self.is_static() else self._divisor

    def _multiple_of(self, divisor: int) -> Any:
        """Record a fact about a scalar that has just been made.

        Only powers of two survive wrapping, which is the daily work of unsigned and of narrow integers.
        """
        self._divisor = (divisor if self.dtype.signed and self.dtype.width >= 32 else divisor & -divisor) or 1
        return self

    def _holding(self, value: Value, like: tuple[Any, ...] = ()) -> Any:
        return self.dtype(value)._multiple_of(math.gcd(*(each.divisibility for each in like)))

    def __index__(self) -> int:
        hint = "an index into a Python sequence, or a bound of range_constexpr; index a tensor or a Vector instead"
        return operator.index(self._known(hint))


class Float(Numeric):
    """The base of the float types. ``Type(x)`` converts ``x``.

    Those of 8 bits or fewer are storage formats, and compute through ``Float32``.
    """

    __slots__ = ("_double",)  # see semantics.double_of
    _double: Numeric

    def __new__(cls, x: object = 0) -> Self:
        """FlyDSL's programs wrap a vector in the type of its lanes. The language itself counts on getting a scalar."""
        if isinstance(x, Operand) and x._lanes and x.dtype is cls and is_users(sys._getframe(1).f_code):
            return x  # type: ignore[return-value]
        return super().__new__(cls)


class Boolean(Integer):
    """A truth value. ``Boolean(x)`` tests ``x != 0``. It takes a byte in memory."""

    __slots__ = ()
    width, signed, numpy_dtype, _name, _mlir = 1, False, np.bool_, "i1", "i1"
    if not TYPE_CHECKING:  # which would lose the constructor's signature
        __init__ = also_keyword(a="x")(Integer.__init__)

    def require(self, message: str, *details: OperandLike) -> None:
        """State that this holds. Host functions and the CPU back end check it, and a GPU does not.

        Args:
            message: the text of the ``LaunchError`` on the host, or of the ``KernelError`` in a kernel.
            details: up to three integers, which fill the message's ``{}``.

        Raises:
            ValueError: if there are more than three details, or the message has a field that none fills.

        Example:
            >>> @flyc.jit
            ... def run(n):
            ...     (n % 8 == 0).require("n must be a multiple of 8, got {}", n)
            >>> run(12)
            Traceback (most recent call last):
            flydsl.errors.LaunchError: ...n must be a multiple of 8, got 12...
        """
        if not details:
            message = message.replace("{", "{{").replace("}", "}}")
        if len(details) > 3:
            raise ValueError(f"a requirement's message takes at most 3 details, got {len(details)}")
        try:
            message.format(*[0] * len(details))  # a malformed message fails now, and not when it is needed
        except (LookupError, ValueError):
            raise ValueError(
                f"a requirement's message has a {{}} for each detail and no more, got {message!r}"
            ) from None
        if not (self.is_static() and self._value):
            operands = [self._ir(), *(Int64(detail)._ir() for detail in details)]
            builder.current().op("fly.require", operands, (), {"message": message})


def _integer(name: str, width: int, signed: bool) -> Any:
    numpy_name = f"{'' if signed else 'u'}int{width}"
    numpy_dtype = getattr(np, numpy_name, None) or getattr(ml_dtypes, numpy_name, None)
    short, doc = f"{'i' if signed else 'u'}{width}", f"{'A signed' if signed else 'An unsigned'} {width}-bit integer."
    return _define(
        name, Integer, doc, width=width, signed=signed, numpy_dtype=numpy_dtype, _name=short, _mlir=f"i{width}"
    )


def _float(name: str, short: str, numpy_dtype: type[np.generic]) -> Any:
    info = ml_dtypes.finfo(numpy_dtype)
    doc = f"A float of {info.bits} bits: {info.nexp} of exponent and {info.nmant} of fraction."
    mlir = short if info.bits > 8 else f"i{info.bits}"
    return _define(name, Float, doc, width=info.bits, signed=None, numpy_dtype=numpy_dtype, _name=short, _mlir=mlir)


def _define(name: str, base: type, doc: str, **attributes: object) -> Any:
    doc += f" ``{name}(x)`` converts ``x``, as :meth:`~Numeric.to` does."
    return NumericMeta(name, (base,), {"__slots__": (), "__doc__": doc, "__module__": __name__, **attributes})


if TYPE_CHECKING:
    # fmt: off
    class Int4(Integer): ...
    class Int8(Integer): ...
    class Int16(Integer): ...
    class Int32(Integer): ...
    class Int64(Integer): ...
    class Int128(Integer): ...
    class Uint8(Integer): ...
    class Uint16(Integer): ...
    class Uint32(Integer): ...
    class Uint64(Integer): ...
    class Uint128(Integer): ...
    class Index(Integer): ...
    class Float16(Float): ...
    class BFloat16(Float): ...
    class Float32(Float): ...
    class Float64(Float): ...
    class Float8E5M2(Float): ...
    class Float8E5M2FNUZ(Float): ...
    class Float8E4M3(Float): ...
    class Float8E4M3FN(Float): ...
    class Float8E4M3FNUZ(Float): ...
    class Float8E4M3B11FNUZ(Float): ...
    class Float8E8M0FNU(Float): ...
    class Float6E2M3FN(Float): ...
    class Float6E3M2FN(Float): ...
    class Float4E2M1FN(Float): ...
    # fmt: on
else:
    Int4, Int8, Int16, Int32, Int64, Int128 = (_integer(f"Int{n}", n, True) for n in (4, 8, 16, 32, 64, 128))
    Uint8, Uint16, Uint32, Uint64, Uint128 = (_integer(f"Uint{n}", n, False) for n in (8, 16, 32, 64, 128))
    Index = _integer("Index", 64, False)
    Float16 = _float("Float16", "f16", np.float16)
    BFloat16 = _float("BFloat16", "bf16", ml_dtypes.bfloat16)
    Float32 = _float("Float32", "f32", np.float32)
    Float64 = _float("Float64", "f64", np.float64)
    Float8E5M2 = _float("Float8E5M2", "f8E5M2", ml_dtypes.float8_e5m2)
    Float8E5M2FNUZ = _float("Float8E5M2FNUZ", "f8E5M2FNUZ", ml_dtypes.float8_e5m2fnuz)
    Float8E4M3 = _float("Float8E4M3", "f8E4M3", ml_dtypes.float8_e4m3)
    Float8E4M3FN = _float("Float8E4M3FN", "f8E4M3FN", ml_dtypes.float8_e4m3fn)
    Float8E4M3FNUZ = _float("Float8E4M3FNUZ", "f8E4M3FNUZ", ml_dtypes.float8_e4m3fnuz)
    Float8E4M3B11FNUZ = _float("Float8E4M3B11FNUZ", "f8E4M3B11FNUZ", ml_dtypes.float8_e4m3b11fnuz)
    Float8E8M0FNU = _float("Float8E8M0FNU", "f8E8M0FNU", ml_dtypes.float8_e8m0fnu)
    Float6E2M3FN = _float("Float6E2M3FN", "f6E2M3FN", ml_dtypes.float6_e2m3fn)
    Float6E3M2FN = _float("Float6E3M2FN", "f6E3M2FN", ml_dtypes.float6_e3m2fn)
    Float4E2M1FN = _float("Float4E2M1FN", "f4E2M1FN", ml_dtypes.float4_e2m1fn)

SCALAR_TYPES: list[Any] = [*Integer.__subclasses__(), *Float.__subclasses__()]
SIGNED = {dtype.width: dtype for dtype in (Int4, Int8, Int16, Int32, Int64, Int128)}
UNSIGNED = {dtype.width: dtype for dtype in (Uint8, Uint16, Uint32, Uint64, Uint128)}
_LITERALS = (
    (-(2**31), 2**31, Int32),
    (-(2**63), 2**63, Int64),
    (0, 2**64, Uint64),
    (-(2**127), 2**127, Int128),
    (0, 2**128, Uint128),
)


def scalar_type(dtype: object) -> NumericMeta:
    if not (isinstance(dtype, NumericMeta) and hasattr(dtype, "width")):
        raise TypeError(f"expected a scalar type such as fx.Float32, got {dtype!r}")
    return vars(dtype).get("dtype", dtype)  # the class of a raw value stands for its scalar type


def literal_type(x: object) -> NumericMeta:
    """The type of a scalar, of a vector's lanes, or of a Python number."""
    if isinstance(x, Operand):
        return x.dtype
    if isinstance(x, bool | np.bool_):
        return Boolean
    if isinstance(x, int | np.integer):
        for low, high, dtype in _LITERALS:
            if low <= x < high:
                return dtype
        raise OverflowError(f"an integer has at most 128 bits, but this one has {int(x).bit_length()}; write a float")
    if isinstance(x, float | np.floating):
        return Float32
    if isinstance(x, IntTuple) and x.is_leaf:
        return literal_type(x.tree)
    raise TypeError(f"expected a number, got {x!r} ({type(x).__name__})")


@overload
def as_numeric(value: OrNumber[V]) -> V: ...
@overload
def as_numeric(value: object) -> Operand: ...
@also_keyword(obj="value")
def as_numeric(value: object) -> Operand:
    """A Python number as a static scalar. A typed ``value`` stays as it is.

    Returns:
        A ``Boolean`` for a ``bool`` and a ``Float32`` for a ``float``. An ``int`` gives an ``Int32``, or a wider
        integer if it needs one.

    Raises:
        TypeError: if it is not a number.
        OverflowError: if an integer has more than 128 bits.
    """
    return value._plain() if isinstance(value, Operand) else literal_type(value)(value)
