"""Raw numbers and vectors. Their integers have no sign, and their operators are MLIR's and not Python's.

``x.ir_value()`` and the stable functions of ``fx.arith`` give values with the raw methods and the language's operators.
Everything else gives an :class:`ArithValue` proper, which has MLIR's operators too, and passes them on to its results.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from ...ir import builder
from ...ir.builder import Value
from ...layout import IntTuple
from .. import numeric as n
from ..numeric import NumericMeta, Operand
from ..values import semantics
from ..values.fast_math import FastMathLike
from ..vector import Vector, VectorAlias, VectorMeta, value_type

Number: TypeAlias = Operand | int | float | np.number
NumberType: TypeAlias = NumericMeta | VectorMeta

_COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lshift", "rshift", "and_", "or_", "xor")
_OF_ONE_BIT = {"add": "xor", "sub": "xor", "mul": "and_"}


def signless(dtype: NumericMeta) -> NumericMeta:
    """The class that stands for the MLIR type of ``dtype``."""
    return dtype if dtype.is_float or dtype in (n.Index, n.Boolean) else n.SIGNED[dtype.width]


def type_of(x: Operand) -> NumberType:
    return signless(x.dtype) if x._lanes is None else VectorAlias(signless(x.dtype), x._lanes)


def plain(x: Number | IntTuple, type: NumberType | None = None) -> Any:
    """``x`` as one of the language's own values. A Python number becomes a ``type``; anything else must be one."""
    x = x.tree if isinstance(x, IntTuple) and x.is_leaf else x
    if type is None:
        return n.as_numeric(x)
    dtype, lanes = value_type(type)
    if not isinstance(x, Operand):
        if n.literal_type(x).is_float and dtype.is_integer:
            raise TypeError(f"the float {x!r} cannot stand for an {signless(dtype)}")
        return dtype(x) if lanes is None else Vector.filled(lanes, x, dtype)
    if (signless(x.dtype), x._lanes) != (signless(dtype), lanes):
        raise TypeError(
            f"expected a value of the type {type}, got one of {type_of(x)}; MLIR converts nothing by itself"
        )
    return x.to(dtype)


def immediate(x: object, what: str) -> int:
    """The integer that a Python number, an attribute or a constant holds."""
    if isinstance(x, n.Integer) and not x.is_static():
        function = builder.current()
        if (literal := function.literal(function.as_invariant(x._ir()))) is None:
            raise TypeError(f"{what} must be a constant, got a run-time {x.dtype.__name__}")
        x = x.dtype(int(literal))
    if not isinstance(x, int | np.integer | n.Integer):
        raise TypeError(f"{what} must be a constant integer, got {x!r}")
    return int(x)


def with_sign(x: Operand, signed: bool) -> Any:
    """The same bits as a signed or an unsigned integer."""
    if x.dtype is n.Boolean:
        return -x.to(n.Int32) if signed else x.to(n.Int32)
    if x.dtype.width not in n.UNSIGNED and not signed:
        return (x.to(n.Int32) & (1 << x.dtype.width) - 1).to(n.Uint32)
    return x.to((n.SIGNED if signed else n.UNSIGNED)[x.dtype.width])


def resize(x: Operand, dtype: NumericMeta, signed: bool) -> Any:
    """An integer, extended or truncated."""
    if min(x.dtype.width, dtype.width) >= 8 or x.dtype.width == dtype.width:
        return (x if x.dtype.width >= dtype.width else with_sign(x, signed)).to(dtype)
    how = "trunci" if dtype.width < x.dtype.width else "extsi" if signed else "extui"
    return semantics.apply(f"arith.{how}", x, dtype=dtype)


def reinterpret(x: Operand, type: NumberType) -> Any:
    """The bits of a scalar or a vector, as any type that has as many."""
    dtype, lanes = value_type(type)
    if x.dtype.width * (x._lanes or 1) != dtype.width * (lanes or 1):
        raise TypeError(f"a bitcast keeps the number of bits, so it cannot go from {type_of(x)} to {type}")
    if x._lanes is None and lanes is None:
        return plain(x).bitcast(dtype)
    bits = (plain(x) if x._lanes else Vector.from_elements([x])).bitcast(dtype)
    return bits if lanes else bits[0]


# For each cast: whether it is from and to floats, and what else it asks of the two types.
_CASTS: dict[str, tuple[bool, bool, Callable[[NumericMeta, NumericMeta], bool]]] = {
    "extf": (True, True, lambda old, new: old.width < new.width),
    "truncf": (True, True, lambda old, new: old.width > new.width),
    "extsi": (False, False, lambda old, new: old.width < new.width),
    "extui": (False, False, lambda old, new: old.width < new.width),
    "trunci": (False, False, lambda old, new: old.width > new.width),
    "index_cast": (False, False, lambda old, new: n.Index in (old, new) or old.width == new.width),
    "index_castui": (False, False, lambda old, new: n.Index in (old, new) or old.width == new.width),
    **dict.fromkeys(("sitofp", "uitofp"), (False, True, lambda old, new: True)),
    **dict.fromkeys(("fptosi", "fptoui"), (True, False, lambda old, new: True)),
}


def convert(how: str, x: Number, type: NumberType) -> Any:
    """One of the casts of MLIR's ``arith``, whose name says whether an integer has a sign."""
    value, (dtype, lanes), (from_float, to_float, holds) = plain(x), value_type(type), _CASTS[how]
    if (value.dtype.is_float, dtype.is_float, value._lanes) != (from_float, to_float, lanes) or not holds(
        value.dtype, dtype
    ):
        raise TypeError(f"{how} cannot go from {type_of(value)} to {type}")
    signed = "ui" not in how
    if to_float:
        return (value if from_float else with_sign(value, signed)).to(dtype)
    if from_float:
        value = value.to((n.SIGNED if signed else n.UNSIGNED)[max(8, dtype.width)])
    return resize(value, dtype, signed)


def alike(*values: Number) -> list[Any]:
    """Operands of the first typed value's type. Nothing is promoted, but scalars are broadcast to a vector."""
    dtype = signless(n.literal_type(next((x for x in values if isinstance(x, Operand)), values[0])))
    lanes = [x._lanes if isinstance(x, Operand) else None for x in values]
    types = (dtype if count is None else VectorAlias(dtype, count) for count in lanes)
    return semantics.broadcast(list(map(plain, values, types)))


def _binary(name: str, left: Number, right: Number, signed: bool | None) -> Any:
    """MLIR's operator. ``signed`` is what the raw operand knows of its own sign."""
    a, b = alike(left, right)
    dtype = a.dtype
    if dtype.is_float:
        if name == "floordiv":
            return semantics.apply_float("math.floor", a / b)
        if name == "mod":
            return semantics.apply_float("arith.remf", a, b, least_width=32)
        return semantics.binary(name, a, b)
    if name in _COMPARISONS:
        return semantics.binary(name, *(with_sign(x, signed is not False and dtype.width > 1) for x in (a, b)))
    if name not in ("truediv", "floordiv", "mod", "rshift"):
        return semantics.binary(_OF_ONE_BIT.get(name, name) if dtype is n.Boolean else name, a, b)
    has_sign = dtype is not n.Index and (signed is not False if name in ("floordiv", "mod") else bool(signed))
    a, b = with_sign(a, has_sign), with_sign(b, has_sign)
    if name == "truediv":
        return (a // b).to(dtype) if dtype is n.Index else a / b
    result = semantics.apply("arith.remsi", a, b) if name == "mod" and has_sign else semantics.binary(name, a, b)
    return resize(result, dtype, has_sign)


def _cast_method(how: str, doc: str) -> Callable[[Operand, NumberType], Operand]:
    def method(self: Operand, type: NumberType) -> Operand:
        return ArithValue(convert(how, self, type))

    method.__name__, method.__doc__ = (
        how,
        f"{doc} as a raw value of ``type``. It raises ``TypeError`` if that is no such type.",
    )
    return method


class _Methods:
    """What raw scalars and all vectors have."""

    __slots__ = ()
    dtype: NumericMeta

    type = property(type_of, doc="The MLIR type, a scalar class or a vector alias. It is never an unsigned one.")

    @property
    def is_float(self) -> bool:
        """Whether it holds floats."""
        return self.dtype.is_float

    @property
    def signed(self) -> bool | None:
        """Whether it is signed; ``None`` if that is not known."""
        return self.dtype.signed

    extf = _cast_method("extf", "A wider float,")
    truncf = _cast_method("truncf", "A narrower float,")
    extsi = _cast_method("extsi", "A wider integer, filled with the sign bit,")
    extui = _cast_method("extui", "A wider integer, filled with zeros,")
    trunci = _cast_method("trunci", "The low bits,")
    index_cast = _cast_method("index_cast", "An integer to or from ``index``, with its sign,")

    def with_signedness(self: Any, signed: bool | None) -> Operand:
        """The same bits as a raw value whose operators take them as ``signed``, or else as unsigned."""
        return ArithValue(self, signed)

    def rsqrt(self: Any, *, fastmath: FastMathLike = None) -> Operand:
        """``fx.rsqrt(self, fastmath=fastmath)``."""
        return like(semantics.apply_float("math.rsqrt", plain(self), fastmath=fastmath, least_width=32), self)

    @property
    def owner(self) -> object:
        """The operation that gave this value, on which hints can be set."""
        from .operation import Operation

        return Operation([self])


for _name, _member in vars(_Methods).items():
    if not _name.startswith("_"):
        setattr(Vector, _name, _member)


def _operator(name: str, reflected: bool = False) -> Callable[[Any, object], Any]:
    usual = getattr(Operand, f"__{'r' * reflected}{name.rstrip('_')}__")

    def apply(self: Any, other: object) -> Any:
        if reflected and isinstance(other, Operand) and not isinstance(other, _Raw):  # Python asks a subclass first
            return usual(self._plain(), other)
        if (isinstance(self, _Strict) or isinstance(other, _Strict)) and isinstance(
            other, Operand | int | float | np.number
        ):
            left, right = (other, self) if reflected else (self, other)
            return ArithValue(_binary(name, left, right, self.signed))
        result = usual(self._plain(), other)
        return result if result is NotImplemented else like(result, self)

    return apply


def _staying_raw(name: str) -> Callable[..., Operand]:
    def method(self: Any, *arguments: object, **keywords: object) -> Operand:
        return like(getattr(self._plain(), name)(*arguments, **keywords), self, *arguments)

    return method


class _Raw(_Methods):
    """A value with the raw methods, whose results have them too."""

    __slots__ = ()
    __hash__ = Operand.__hash__
    _plain: Callable[[], Any]

    def bitcast(self: Any, dtype: NumberType) -> Operand:
        is_whole = self._lanes is None or isinstance(dtype, VectorMeta)
        return like(reinterpret(self, dtype) if is_whole else self._plain().bitcast(dtype), self)

    def _holding(self, value: Value, others: tuple[Operand, ...] = ()) -> Operand:
        held = self._plain()._holding(value, others)
        return ArithValue(held, self.signed) if isinstance(self, _Strict) else like(held)


for _name in _ARITHMETIC:
    setattr(_Raw, f"__{_name.rstrip('_')}__", _operator(_name))
    setattr(_Raw, f"__r{_name.rstrip('_')}__", _operator(_name, reflected=True))
for _name in _COMPARISONS:
    setattr(_Raw, f"__{_name}__", _operator(_name))
for _name in ("__neg__", "__abs__", "__invert__", "select", "exp2", "shuffle_xor"):
    setattr(_Raw, _name, _staying_raw(_name))


class _Strict(_Raw):
    """A value with MLIR's operators. It is never static."""

    __slots__ = ()
    _signed: bool | None

    signed = property(lambda self: self._signed)

    def __repr__(self) -> str:
        return f"ArithValue<{self.type}>"


class _RawVector(_Strict, Vector):  # type: ignore[misc]
    __slots__ = ("_signed",)

    def _plain(self) -> Any:
        return Vector(self._value, self.shape, self.dtype)


def _lacking(self: object) -> None:
    raise AttributeError("a raw value holds no other: it is itself the MLIR value")


@functools.cache
def _scalar_class(dtype: NumericMeta, strict: bool) -> Any:
    """A subclass of ``dtype``, so that whatever takes one takes this."""
    members: dict[str, object] = {"__slots__": ("_held", "_signed"), "__module__": __name__, "dtype": dtype}
    members["_plain"], members["__new__"] = lambda self: self._held, lambda _, x=0: dtype(x)
    for name in ("_ir", "is_static", "_known", "_value", "_divisor"):
        members[name] = property(operator.attrgetter(f"_held.{name}"))
    if strict:  # programs tell a raw value from a scalar by these
        members |= dict.fromkeys(("_value", "value", "ir_value"), property(_lacking))
    else:
        members["signed"] = dtype.signed
    members["__reduce__"] = lambda self: (ArithValue, (self._held, self._signed)) if strict else (like, (self._held,))
    return NumericMeta(dtype.__name__, (_Strict if strict else _Raw, dtype), members)


def _scalar(x: n.Numeric, strict: bool) -> Any:
    raw = object.__new__(_scalar_class(x.dtype, strict))
    raw._held = x
    return raw


def like(result: Operand, *sources: object) -> Any:
    """``result`` with the raw methods, and with MLIR's operators if any of ``sources`` has them."""
    if any(isinstance(source, _Strict) for source in sources):
        return ArithValue(result)
    return result if isinstance(result, Vector) else _scalar(plain(result), strict=False)


class _ArithValueMeta(type):
    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _Raw | Vector)


class ArithValue(metaclass=_ArithValueMeta):
    """A number or a vector as a raw value, with MLIR's operators: ``ArithValue(fx.Int32(-8)) >> 28`` is 15.

    ``>>`` is logical, ``%`` has the sign of the dividend, ``/`` takes integers as unsigned, and nothing is promoted.
    ``isinstance`` finds every raw number, and every ``Vector``, to be one.

    Args:
        value: a scalar, a vector or a Python number.
        signed: ``True`` makes ``>>`` and ``/`` signed; ``False`` makes ``//``, ``%`` and comparisons unsigned.
    """

    def __new__(cls, value: Number, signed: bool | None = None) -> Any:
        x = plain(value)
        if x.dtype.width in n.UNSIGNED and x.dtype.is_integer and x.dtype is not n.Index:
            x = with_sign(x, signed is not False)
        x = x._holding(x._ir(), (x,))
        raw = _RawVector(x._ir(), x.shape, x.dtype) if isinstance(x, Vector) else _scalar(x, strict=True)
        raw._signed = signed
        return raw
