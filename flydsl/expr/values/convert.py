"""Conversions between scalar types. Every float conversion rounds once, and agrees with ``ml_dtypes``."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from ...ir import builder
from ...isa.fp8 import NarrowToFp8, WidenFp8
from .. import numeric as n
from ..enum import RoundingMode
from . import semantics
from .fast_math import fastmath

_FLOATS = float, np.floating
_NUMBERS = int, float, np.number, np.bool_


def fold(x: object, dtype: n.NumericMeta) -> Any:
    """The Python number that ``dtype`` holds for the Python number ``x``."""
    if not isinstance(x, _NUMBERS):
        raise TypeError(f"cannot convert {x!r} ({type(x).__name__}) to {dtype.__name__}")
    if dtype.width == 1:
        return bool(x)
    if dtype.is_float:
        if isinstance(x, int | np.integer) and dtype.width < 64:
            x = _odd_f64(int(x))
        with np.errstate(all="ignore"):
            return float(dtype.numpy_dtype(x if dtype.width >= 32 else _odd_f32(float(x))))
    low = -(1 << dtype.width - 1) if dtype.signed else 0
    if isinstance(x, _FLOATS):
        return 0 if math.isnan(x) else int(min(max(float(x), low), low + (1 << dtype.width) - 1))
    return (int(x) - low) % (1 << dtype.width) + low


def _odd_f64(x: int) -> float:
    dropped = max(0, abs(x).bit_length() - 53)
    return math.copysign((abs(x) >> dropped | (x % (1 << dropped) != 0)) << dropped, x)


def _odd_f32(x: float) -> Any:
    """``x`` rounded to odd, after which rounding to a narrower float is as good as rounding ``x`` itself."""
    near = np.float32(x)
    if float(near) == x or math.isnan(x):
        return near
    return (near.view(np.uint32) - np.uint32(abs(float(near)) > abs(x)) | np.uint32(1)).view(np.float32)


def encoding(x: n.Numeric) -> int:
    """The encoding of a static scalar."""
    dtype = x.dtype
    if dtype.is_integer:
        return x._value % (1 << dtype.width)
    return int(np.array(x._value).astype(dtype.numpy_dtype).view(f"u{max(1, dtype.width // 8)}"))


def constant(x: n.Numeric) -> builder.Value:
    literal = hex(encoding(x)) if x.dtype._mlir[0] != "i" else str(encoding(x))
    return builder.current().constant(literal, x.dtype._mlir)


def reinterpret(x: n.Operand, dtype: n.NumericMeta) -> Any:
    if x.dtype.width != dtype.width:
        raise ValueError(f"bitcast needs types of equal width, got {x.dtype.__name__} and {dtype.__name__}")
    if isinstance(x, n.Numeric) and x.is_static():
        if dtype.is_integer:
            return dtype(encoding(x))
        number = float(np.array(encoding(x), f"u{max(1, dtype.width // 8)}").view(dtype.numpy_dtype))
        if not math.isnan(number):  # a NaN's payload would not survive in a Python float
            return dtype(number)
    return x._like(x._ir(), dtype) if x.dtype._mlir == dtype._mlir else semantics.apply("arith.bitcast", x, dtype=dtype)


def cast(x: Any, dtype: n.NumericMeta, rounding_mode: RoundingMode | None = None) -> Any:
    x, source = x._plain(), x.dtype
    if rounding_mode is not None:
        if not (source.is_float and dtype.is_float):
            raise TypeError(f"a rounding mode is for casts between floats, not {source.__name__} to {dtype.__name__}")
        if x.is_static():
            raise ValueError(f"a rounding mode is for run-time values, but {x!r} is static")
    if (double := semantics.double_of(x)) is not None and dtype in (n.Float32, n.Float64):
        return double if dtype is n.Float64 else dtype(x._value)
    if source is dtype:
        return x
    if x.is_static():
        return dtype(x._value)
    if source.is_integer and dtype.is_integer and dtype is not n.Boolean:
        return _resize(x, dtype)
    if x._lanes is not None and x.shape != (x._lanes,):
        # What follows mixes x with its bitcast, which is flat: with a column, the two would broadcast to a square.
        return cast(x.reshape(x._lanes), dtype, rounding_mode).reshape(x.shape)
    with fastmath("none"):
        if rounding_mode in (None, RoundingMode.to_nearest_even) or dtype.width > max(source.width, 16):
            return _nearest(x, dtype)
        return _directed(x, dtype, RoundingMode(rounding_mode))


def _nearest(x: n.Operand, dtype: n.NumericMeta) -> Any:
    source = x.dtype
    if format := _cvt_format(source):
        return _widen_by_cvt(x, dtype, format)
    if source._is_storage:
        return _decode(x).to(dtype)
    if dtype is n.Boolean:
        return x != source(0)
    if dtype.is_integer:
        if dtype.width == 128:
            return _to_128_bits(x.to(n.Float64), dtype)
        wide = x if source.width >= 32 else x.to(n.Float32)
        return semantics.apply("arith.fptosi" if dtype.signed else "arith.fptoui", wide, dtype=dtype)
    if source.is_integer:
        if source.width == 128 or (source.width > 16 and dtype in (n.BFloat16, n.Float8E8M0FNU)):
            return _from_long_integer(x, dtype)
        if dtype.width < 32:  # what Float32 cannot hold exactly overflows anyway
            return x.to(n.Float32).to(dtype)
        return semantics.apply("arith.sitofp" if source.signed else "arith.uitofp", x, dtype=dtype)
    if dtype.width < 32 and source is not n.Float32:
        return (_round_to_odd(x) if source is n.Float64 else x.to(n.Float32)).to(dtype)
    if format := _cvt_format(dtype):
        return _narrow_by_cvt(x, dtype, format)
    if dtype._is_storage:
        return _encode(x, dtype)
    return semantics.apply("arith.extf" if dtype.width > source.width else "arith.truncf", x, dtype=dtype)


def _resize(x: n.Operand, dtype: n.NumericMeta) -> Any:
    source = x.dtype
    if dtype.width == source.width:
        result = x._like(x._ir(), dtype)
    else:
        how = "trunci" if dtype.width < source.width else "extsi" if source.signed else "extui"
        result = semantics.apply(f"arith.{how}", x, dtype=dtype)
    if not isinstance(x, n.Integer):
        return result
    keeps_value = dtype.signed and dtype.width > source.width
    return result._multiple_of(x.divisibility if keeps_value else x.divisibility & -x.divisibility)


def _from_long_integer(x: n.Operand, dtype: n.NumericMeta) -> Any:
    """Convert the leading bits, rounded to odd, and scale them."""
    real, word = (n.Float64, n.Uint64) if dtype is n.Float64 else (n.Float32, n.Uint32)
    size, kept = abs(x).to(n.UNSIGNED[x.dtype.width]), word.width if dtype is real else 24
    dropped = x.dtype.width - kept - semantics.apply("math.ctlz", size).to(n.Int32)
    dropped = (dropped > 0).select(dropped, 0).to(word)
    leading = size >> dropped
    info = ml_dtypes.finfo(real.numpy_dtype)
    scale = (dropped + (1 - info.minexp) << info.nmant).bitcast(real)
    value = (leading | (leading << dropped != size)).to(word).to(real) * scale
    return (x < 0).select(-value, value).to(dtype)


def _to_128_bits(x: n.Operand, dtype: n.NumericMeta) -> Any:
    """By halves: LLVM would call a routine that not every process has."""
    size = abs(x)
    high = (size * 2.0**-64).to(n.Uint64)
    low = (size - high.to(n.Float64) * 2.0**64).to(n.Uint64)
    whole = high.to(dtype) << 64 | low.to(dtype)
    least, most = dtype(-math.inf), dtype(math.inf)
    return (x <= float(least)).select(least, (x >= float(most)).select(most, (x < 0).select(-whole, whole)))


def _round_to_odd(x: n.Operand) -> Any:
    near = semantics.apply("arith.truncf", x, dtype=n.Float32)
    odd = (near.bitcast(n.Int32) - (abs(near) > abs(x)) | 1).bitcast(n.Float32)
    return ((near < x) | (near > x)).select(odd, near)


def code_of(x: n.Operand) -> Any:
    """The encoding of a float, or a 4-bit integer, in an integer of at least 32 bits."""
    if x.dtype.width <= 8:
        return semantics.apply("arith.extui", x, dtype=n.Int32)
    return x.bitcast(n.SIGNED[x.dtype.width]).to(n.SIGNED[max(32, x.dtype.width)])


def from_code(code: n.Operand, dtype: n.NumericMeta) -> Any:
    """The value whose encoding is the low bits of ``code``."""
    if dtype.width <= 8:
        return semantics.apply("arith.trunci", code, dtype=dtype)
    return code.to(n.SIGNED[dtype.width]).bitcast(dtype)


def _directed(x: n.Operand, dtype: n.NumericMeta, mode: RoundingMode) -> Any:
    """Round the magnitude to nearest, then step to the neighbouring code where that went the wrong way."""
    x = x.to(n.Float64 if x.dtype is n.Float64 else n.Float32)
    size, largest = abs(x), float(ml_dtypes.finfo(dtype.numpy_dtype).max)
    if mode == RoundingMode.to_nearest_away:  # setting the last bit moves a tie outward, and nothing across one
        return ((size > 0) & (size < math.inf)).select(from_code(code_of(x) | 1, x.dtype), x).to(dtype)
    outward = x > 0 if mode == RoundingMode.upward else x < 0 if mode == RoundingMode.downward else n.Boolean(False)
    near = size.to(dtype)
    got, code = near.to(x.dtype), code_of(near)
    stepped = from_code(code + (outward & (got < size)) - (~outward & (got > size) & (code != 0)), dtype)
    beyond = (outward | (size == math.inf)).select(x.dtype(math.inf), largest)
    return semantics.apply_float("math.copysign", (size > largest).select(beyond, stepped.to(x.dtype)), x).to(dtype)


class _Format(NamedTuple):
    """A storage format, as ``ml_dtypes`` describes it. Codes here have no sign bit."""

    fraction_bits: int
    bias: int
    largest: int  # the code of the largest finite value
    overflow: int  # what a larger value becomes
    nan: int
    signed_zero: bool


@functools.cache
def _format(dtype: n.NumericMeta) -> _Format:
    info = ml_dtypes.finfo(dtype.numpy_dtype)
    largest, overflow, nan, zero = (encoding(dtype(x)) for x in (float(info.max), math.inf, math.nan, -0.0))
    return _Format(info.nmant, 1 - info.minexp, largest, overflow, nan, zero != 0)


def _decode(x: n.Operand) -> Any:
    code, dtype = code_of(x), x.dtype
    if dtype is n.Float8E8M0FNU:
        return (code == 255).select(math.nan, (code == 0).select(2.0**-127, (code << 23).bitcast(n.Float32)))
    form, sign_bit = _format(dtype), 1 << dtype.width - 1
    magnitude = code & sign_bit - 1
    # Placed in an f32's fields, normal and subnormal codes alike are too small by the difference of the biases.
    value = ((code & sign_bit) << 32 - dtype.width | magnitude << 23 - form.fraction_bits).bitcast(n.Float32)
    value = value * 2.0 ** (127 - form.bias)
    if not form.signed_zero:
        return (code == sign_bit).select(math.nan, value)
    if math.isinf(dtype(math.inf).value):
        value = (magnitude == form.overflow).select((code >= sign_bit).select(-math.inf, math.inf), value)
        return (magnitude > form.overflow).select(math.nan, value)
    return (magnitude > form.largest).select(math.nan, value) if form.largest < sign_bit - 1 else value


def _encode(x: n.Operand, dtype: n.NumericMeta) -> Any:
    bits = x.bitcast(n.Int32)
    size = bits & 0x7FFFFFFF
    if dtype is n.Float8E8M0FNU:
        code = (size < 0x600000).select(0, size + 0x400000 >> 23)
        return from_code(((bits <= 0) | (size >= 0x7F400000)).select(255, code), dtype)
    form = _format(dtype)
    dropped = 23 - form.fraction_bits
    normal = size - (127 - form.bias << 23) + ((1 << dropped - 1) - 1) + (size >> dropped & 1) >> dropped
    # Adding a float whose last place is the subnormals' spacing rounds to that spacing.
    magic = n.Float32(2.0 ** (24 - form.bias - form.fraction_bits))
    rounded = size.bitcast(n.Float32) + magic
    code = (size < 128 - form.bias << 23).select(rounded.bitcast(n.Int32) - magic.bitcast(n.Int32), normal)
    code = (size > 0x7F800000).select(form.nan, (code > form.largest).select(form.overflow, code))
    sign = bits >> 32 - dtype.width & 1 << dtype.width - 1
    # Where a format has no NaN, form.nan is -0: a NaN becomes the zero of the other sign.
    return from_code(code ^ sign if form.signed_zero else (code == 0).select(0, code | sign), dtype)


def _cvt_format(dtype: n.NumericMeta) -> str | None:
    """PTX's name for an fp8 type, if the code that is being traced has an instruction to convert it."""
    formats: dict[n.NumericMeta, str] = {n.Float8E4M3FN: "e4m3", n.Float8E5M2: "e5m2"}
    format, function = formats.get(dtype), builder.current()
    return format if format and function.is_kernel and function.trace.target.has("fp8_cvt") else None


def _widen_by_cvt(x: n.Operand, dtype: n.NumericMeta, format: str) -> Any:
    """Each NaN becomes the one that :func:`_decode` gives."""
    half = x._like(WidenFp8(format, x._lanes or 0)(x._ir())[0], n.Float16)
    wide = half if dtype is n.Float16 else half.to(n.Float32)
    return (half != half).select(wide.dtype(math.nan), wide).to(dtype)


def _narrow_by_cvt(x: n.Operand, dtype: n.NumericMeta, format: str) -> Any:
    """The instruction saturates, and may drop a NaN's sign. So it gets no sign, and nothing that overflows.

    The limits are the ties above the largest values, which go to even.
    """
    bits: Any
    form, size, bits = _format(dtype), abs(x), x.bitcast(n.Int32)
    if format == "e4m3":  # it overflows to NaN, of which it has only one
        size, mask = (size <= 464.0).select(size, math.nan), 0x80
    else:
        fits, special = size < 61440.0, (x != x).select(form.nan << 24, form.overflow << 24)
        size, bits, mask = fits.select(size, 0.0), bits & -(2**31) | fits.select(0, special), 0xFF
    codes = x._like(NarrowToFp8(format, x._lanes or 0)(size._ir())[0], n.Uint8)
    top = (bits >> 24).to(n.Uint8) if x._lanes is None else bits.bitcast(n.Uint8)[3::4]
    return (codes & n.Uint8(0x7F) | top & n.Uint8(mask)).bitcast(dtype)
