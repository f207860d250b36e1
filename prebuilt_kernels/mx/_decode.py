"""Decoding MX values to bf16 inside a kernel, two at a time.

A code's bits, put in the same fields of a bf16, read as its value times ``2 ** (bias - 127)``, subnormal codes
included. So decoding is a few shifts and two exact multiplications.
"""

from __future__ import annotations

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ._formats import BLOCK, NAN_SCALE, Format

HALF = BLOCK // 2  # the values that one thread decodes: few enough that a warp's stores coalesce
BOTH = 0x10001  # multiplies a 16-bit pattern into both halves of a word


def first_byte(first: fx.IntLike, form: Format) -> fx.Int32:
    """Where in a row the value ``first`` starts, which is a multiple of 8."""
    block, value = divmod(fx.Uint32(first), BLOCK)
    return fx.Int32(block * form.block_bytes + value // 8 * form.bits)


def load_codes(pointer: fx.Pointer, count: int, form: Format) -> fx.Vector:
    """The words that hold ``count`` values, which start at a multiple of ``count`` in a 16-byte aligned row."""
    nbytes = form.block_bytes if count == BLOCK else count * form.bits // 8
    words = fx.recast_iter(fx.Int32, pointer).aligned(min(16, nbytes & -nbytes)).load(fx.T.vec(nbytes // 4, fx.Int32))
    return words[: count * form.bits // 32]


def decode(words: fx.Vector, form: Format) -> fx.Vector:
    """The values of the codes in ``words``, as bf16."""
    if form.name == "fp8" and flyc.get_backend().target.has("fp8_cvt"):
        return nvvm.widen_e4m3(words.bitcast(form.element)).to(fx.BFloat16)
    if form.name == "fp4" and not flyc.get_backend().target.is_amd:
        return unbias(_place_fp4(words), form)
    return unbias(_place(words, form), form)


def _place_fp4(words: fx.Vector) -> fx.Vector:
    """As :func:`_place`, in half the instructions. One multiplication copies a code to both of its fields."""
    nibbles = zip(words & 0x0F0F0F0F, words >> 4 & 0x0F0F0F0F, strict=True)
    pairs = [nvvm.byte_permute(even, odd, 0x8480 + 0x0101 * byte) for even, odd in nibbles for byte in range(4)]
    return (fx.Vector.from_elements(pairs) * (1 << 6 | 1 << 12) & fx.Int32(0x81C0 * BOTH)).bitcast(fx.BFloat16)


def _place(words: fx.Vector, form: Format) -> fx.Vector:
    """The codes in ``words``, each in the fields of a bf16."""
    bits, codes = form.bits, []
    for start in range(0, 32 * len(words), 2 * bits):
        word, shift = divmod(start, 32)
        pair = fx.shrui(words[word], shift)
        codes.append(pair | words[word + 1] << 32 - shift if shift + 2 * bits > 32 else pair)
    pairs, mask = fx.Vector.from_elements(codes), (1 << bits) - 1
    pairs = pairs & mask | pairs << 16 - bits & mask << 16
    magnitudes = (pairs & (mask >> 1) * BOTH) << 7 - form.fraction_bits
    if form.name == "fp8":  # only the NaN code carries out of the exponent when one is added
        magnitudes |= (magnitudes + 0x10 * BOTH & 0x800 * BOTH) * 15
    return (magnitudes | pairs << 16 - bits & fx.Int32(0x8000 * BOTH)).bitcast(fx.BFloat16)


def unbias(placed: fx.Vector, form: Format) -> fx.Vector:
    """The values of placed codes."""
    return placed * fx.BFloat16(2.0 ** (127 - form.bias))


def power_of_two(scale: fx.Numeric) -> fx.BFloat16:
    """An E8M0 byte as a bf16. Byte 0 is subnormal there."""
    bits = fx.where(scale == NAN_SCALE, 0x7FC0, fx.max(fx.Int32(scale) << 7, 0x40))
    return fx.Int16(bits).bitcast(fx.BFloat16)


def largest_magnitude(values: fx.Vector) -> fx.Float32 | fx.Float64:
    """NaN if there is one. bf16 values are compared two to an instruction, in which their ``abs`` is not free."""
    if values.dtype is fx.BFloat16:
        values = fx.max(fx.max(*_pairs(values)), -fx.min(*_pairs(values))).to(fx.Float32)
    return fx.max(*abs(values))


def dot(x: fx.Vector, y: fx.Vector) -> fx.Float32:
    """To within a few percent: bf16 values are multiplied and added in their own type, two to an instruction."""
    acc = x[:2] * y[:2]
    for a, b in zip(_pairs(x)[1:], _pairs(y)[1:], strict=True):
        acc = fx.fma(a, b, acc)
    return acc.to(fx.Float32).reduce("add")


def _pairs(values: fx.Vector) -> list[fx.Vector]:
    return [values[i : i + 2] for i in range(0, len(values), 2)]


def decode_half_block(data: fx.Tensor, scales: fx.Tensor, row: fx.IntLike, half: fx.Int32, form: Format) -> fx.Vector:
    """Values ``16 * half`` and on of a row of an MX matrix, as bf16. They are exact wherever they are normal."""
    codes = data[row, None]  # its blocks need not be adjacent
    words = load_codes(fx.get_iter(codes) + fx.crd2idx(first_byte(HALF * half, form), codes.layout), HALF, form)
    return decode(words, form) * power_of_two(scales[row, half // 2])
