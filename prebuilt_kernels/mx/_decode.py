"""Decoding MX values to bf16 inside a kernel, two at a time.

A code's bits, put in the same fields of a bf16, read as its value times ``2 ** (bias - 127)``, subnormal codes
included. So decoding is a few shifts and two exact multiplications.
"""

from __future__ import annotations

from typing import Any

import flydsl.expr as fx

from ._formats import BLOCK, NAN_SCALE, Format

HALF = BLOCK // 2  # the values that one thread decodes: few enough that a warp's stores coalesce
BOTH = 0x10001  # multiplies a 16-bit pattern into both halves of a word


def first_byte(half: Any, form: Format) -> Any:
    return half // 2 * form.block_bytes + half % 2 * (HALF * form.bits // 8)


def load_half_block(row: Any, half: Any, form: Format) -> Any:
    """The words that hold values ``16 * half`` and on, from the 16-byte aligned pointer to a row."""
    nbytes = HALF * form.bits // 8
    start = row + first_byte(half, form)
    return fx.recast_iter(fx.Int32, start).aligned(nbytes & -nbytes).load(fx.T.vec(nbytes // 4, fx.Int32))


def place(words: Any, form: Format) -> Any:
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


def unbias(placed: Any, form: Format) -> Any:
    """The values of placed codes."""
    return placed * fx.BFloat16(2.0 ** (127 - form.bias))


def power_of_two(scale: Any) -> Any:
    """An E8M0 byte as a bf16. Byte 0 is subnormal there."""
    bits = (scale == NAN_SCALE).select(0x7FC0, fx.max(fx.Int32(scale) << 7, 0x40))
    return fx.Int16(bits).bitcast(fx.BFloat16)


def decode_half_block(data: Any, scales: Any, row: Any, half: Any, form: Format) -> Any:
    """Values ``16 * half`` and on of a row of an MX matrix, as bf16. They are exact wherever they are normal."""
    line = data[row, None]  # its blocks need not be adjacent
    words = load_half_block(fx.get_iter(line) + fx.crd2idx(first_byte(half, form), line.layout), 0, form)
    return unbias(place(words, form), form) * power_of_two(scales[row, half // 2])
