"""The operations of MLIR's ``arith`` that the stable API lacks. Their results are raw, and they promote nothing."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import numeric as n
from ..numeric import Operand
from ..values import semantics
from ..values.fast_math import FastMathLike
from ..vector import value_type
from .operation import builder
from .value import ArithValue, Number, NumberType, alike, convert, plain, reinterpret, resize, with_sign

__all__ = [
    "addi", "andi", "bitcast", "ceildivsi", "ceildivui", "constant_vector", "divsi", "divui", "extf", "extsi", "extui",
    "floordivsi", "fptosi", "fptoui", "index", "index_cast", "index_castui", "maxsi", "maxui", "minsi", "minui", "muli",
    "ori", "remf", "remsi", "remui", "shli", "shrsi", "sitofp", "subi", "trunc_f", "truncf", "trunci", "uitofp",
    "unwrap", "xori",
]  # fmt: skip


def _named(function: Callable[..., Operand], name: str, doc: str) -> Callable[..., Any]:
    function.__name__, function.__qualname__, function.__doc__ = name, name, doc
    return builder(function)


def _on_integers(name: str, compute: Callable[[Any, Any], Operand] | None = None) -> Callable[..., Any]:
    def function(lhs: Number, rhs: Number, *, overflow_flags: object = None) -> Operand:
        a, b = alike(lhs, rhs)
        if a.dtype.is_float:
            raise TypeError(f"{name} needs integers, got {a.dtype}")
        if compute is None:
            return semantics.apply(f"arith.{name}", a, b)
        signed = not name.endswith("ui")
        return resize(compute(with_sign(a, signed), with_sign(b, signed)), a.dtype, signed)

    return _named(function, name, f"MLIR's ``arith.{name}``.")


def _ceiling(a: n.Integer, b: n.Integer) -> Operand:
    return a // b + (a % b != 0).to(a.dtype)


def _cast(name: str) -> Callable[..., Any]:
    def function(out: NumberType, in_: Number, *, fastmath: object = None) -> Operand:
        return reinterpret(plain(in_), out) if name == "bitcast" else convert(name, in_, out)

    return _named(function, name, f"MLIR's ``arith.{name}``: ``in_`` as a raw value of the type ``out``.")


# Python's operators keep what is known to divide their results, and so the alignment of addresses.
addi = _on_integers("addi", lambda a, b: a + b)
subi = _on_integers("subi", lambda a, b: a - b)
muli = _on_integers("muli", lambda a, b: a * b)
floordivsi = _on_integers("floordivsi", lambda a, b: a // b)
ceildivsi, ceildivui = _on_integers("ceildivsi", _ceiling), _on_integers("ceildivui", _ceiling)
andi, ori, xori, shli, shrsi = map(_on_integers, ("andi", "ori", "xori", "shli", "shrsi"))
divsi, divui, remsi, remui = map(_on_integers, ("divsi", "divui", "remsi", "remui"))
minsi, minui, maxsi, maxui = map(_on_integers, ("minsi", "minui", "maxsi", "maxui"))

extf, truncf, extsi, extui, trunci, bitcast = map(_cast, ("extf", "truncf", "extsi", "extui", "trunci", "bitcast"))
sitofp, uitofp, fptosi, fptoui = map(_cast, ("sitofp", "uitofp", "fptosi", "fptoui"))
index_cast, index_castui, trunc_f = _cast("index_cast"), _cast("index_castui"), truncf


@builder
def remf(lhs: Number, rhs: Number, *, fastmath: FastMathLike = None) -> Operand:
    """MLIR's ``arith.remf``, which is C's ``fmod``."""
    return semantics.apply_float("arith.remf", *alike(lhs, rhs), fastmath=fastmath, least_width=32)


@builder
def index(value: int) -> Operand:
    """A constant of the type ``index``."""
    return plain(value, n.Index)


@builder
def constant_vector(element_value: int | float, vector_type: NumberType) -> Operand:
    """A raw vector with a number in every lane, as in ``fx.constant_vector(0.0, fx.T.f32x4)``.

    Raises:
        TypeError: if the type is not that of a vector.
    """
    if value_type(vector_type)[1] is None:
        raise TypeError(f"constant_vector needs a vector type, got {vector_type}")
    return plain(element_value, vector_type)


def unwrap(val: object, *, type: NumberType | None = None, index: bool = False) -> Any:
    """A scalar, or a Python number of ``type``, as a raw value. Any other value is returned as it is."""
    if isinstance(val, int | float):
        return ArithValue(plain(val, n.Index if index else type))
    if isinstance(val, n.Numeric) and hasattr(val, "ir_value"):
        return ArithValue(val, val.dtype.signed)
    return val


_to_raw = unwrap
