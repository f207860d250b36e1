"""Hopper's layout of B, and its decoding in registers.

B is ``wgmma``'s *first* operand, which may come from registers, so it reaches the tensor cores without ever being
widened in memory. It is stored in *packed tiles* of one atom's 64 rows by 64 values of K, in fragment order.
Thread ``t`` of a warpgroup holds, of rows ``r = 16 * (t // 32) + t % 32 // 4`` and ``r + 8``, the pairs at
``k = 8 * j + 2 * (t % 4)``. A tile has, for its two MX blocks ``b`` and those two rows ``h``:

- fp4: at ``16 * t``, a word for each ``(b, h)``. Nibble i is the magnitude of the thread's value i, ready to index a
  byte permute. The sign of value i is bit ``8 * i + 7``, and that of value 4 + i is bit ``8 * i + 3``.
- fp8: at ``2048 * b + 16 * t``, a word for each (pair of pairs, ``h``), with the first pair in the odd bytes.
- after the codes, at ``4 * (t // 4)``, a scale for each ``(b, h)``.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ..._tensors import VECTOR_BYTES
from ...mx._decode import BOTH, unbias
from ...mx._formats import BLOCK, FORMATS, SCALE_BIAS, Format
from .._config import ATOM_ROWS

WARPGROUP, TILE_K = 128, 64
PANEL_BYTES = PANEL_K = 128  # a swizzled row of shared memory, and the values of e4m3 in it
_SCALE_BYTES = ATOM_ROWS * TILE_K // BLOCK
MAX_SPAN = 11  # binades under a row's top scale, down to which every fp4 code folds to a normal e4m3 number
SIGNS = fx.Int32(0x80808080)
# The eight fp4 magnitudes as bytes: the high and the low halves of their bf16 codes, and their e4m3 codes.
_BF16_HIGH, _BF16_LOW, _E4M3 = (0x3F3F3F00, 0x40404040), (0xC0800000, 0xC0804000), (0x3C383000, 0x4C484440)
_E4M3_BINADE = (0x08080800, 0x08080808)  # doubles each but zero

Table = tuple[fx.IntLike, fx.IntLike]  # eight bytes, for a byte permute to choose from


def packed_tile_bytes(form: Format) -> int:
    return ATOM_ROWS * TILE_K * form.bits // 8 + _SCALE_BYTES


def rows_of(thread: fx.Int32) -> list[fx.Int32]:
    """The two rows of an atom that a thread of a warpgroup holds, in B and in the accumulator."""
    return [thread // 32 * 16 + thread % 32 // 4 + 8 * h for h in range(2)]


def thread_offsets(thread: fx.Int32, form: Format) -> list[fx.Int32]:
    """In bytes, where a thread's first four words lie in a packed tile, and its word of scales."""
    return [VECTOR_BYTES * thread, packed_tile_bytes(form) - _SCALE_BYTES + thread // 4 * 4]


def _pointers(tile: fx.Pointer, offsets: list[fx.Int32], form: Format) -> tuple[list[fx.Pointer], fx.Pointer]:
    """Pointers to a thread's groups of four words, and to its word of scales."""
    codes, scales = (fx.recast_iter(fx.Int32, tile + offset) for offset in offsets)
    return [codes.aligned(VECTOR_BYTES) + 4 * WARPGROUP * i for i in range(form.bits // 4)], scales.aligned(4)


class PackedFragment(NamedTuple):
    """A thread's part of a packed tile."""

    form: Format
    words: list[fx.Int32]
    scales: fx.Int32

    @staticmethod
    def load(pointer: fx.Pointer, offsets: list[fx.Int32], form: Format) -> PackedFragment:
        groups, scales = _pointers(pointer, offsets, form)
        return PackedFragment(form, [word for group in groups for word in group.load(fx.T.i32x4)], scales.load())

    @flyc.jit
    def store(self, pointer: fx.Pointer, thread: fx.Int32) -> None:
        groups, scales = _pointers(pointer, thread_offsets(thread, self.form), self.form)
        for i, group in enumerate(groups):
            group.store(fx.Vector.from_elements(self.words[4 * i : 4 * i + 4]))
        if thread % 4 == 0:
            scales.store(self.scales)

    def to_bf16(self, block: int, tables: list[Table]) -> list[fx.Int32]:
        """The eight registers of a block, in the order of two k16 instructions."""
        rows = []
        for h in range(2):
            # Two scales at a time become bf16, where scale 0 is subnormal. Rows with a NaN scale end up NaN by factor.
            both = ((self.scales << 7 if h == 0 else self.scales >> 1) & 0x7F80 * BOTH).bitcast(fx.Int32)
            powers = fx.maxnumf(fx.Int32x1(both).bitcast(fx.BFloat16), 2.0**-127)
            rows.append((self._values(block, h, tables) * powers[block]).bitcast(fx.Int32))
        return [row[pair] for pair in range(4) for row in rows]

    def _values(self, block: int, h: int, tables: list[Table]) -> fx.Vector:
        pairs = []
        if self.form.name == "fp8":
            for word in self.words[4 * block + h :: 2][:2]:
                pairs += [x >> 4 & 0x7F0 * BOTH | x & fx.Int32(0x8000 * BOTH) for x in (word, word << 8)]
            return unbias(fx.Vector.from_elements(pairs).bitcast(fx.BFloat16), self.form)
        for magnitudes, signs in _quads(self.words[2 * block + h]):
            high, low = (nvvm.byte_permute(first, last, magnitudes) for first, last in tables)
            pairs += [nvvm.byte_permute(low, high | signs, selector) for selector in (0x5140, 0x7362)]
        return fx.Vector.from_elements(pairs).bitcast(fx.BFloat16)

    def to_e4m3(self, block: int, origins: list[list[fx.Int32]]) -> list[fx.Int32]:
        """The four registers of a block, folded, given each row's :func:`fold_origin`."""
        fold, rows = self._fold_fp4 if self.form.name == "fp4" else self._fold_fp8, []
        for h, origin in enumerate(origins):
            rows.append(fold(block, h, origin, nvvm.byte_permute(self.scales, 0, 0x4440 + 2 * block + h)))
        return [row[quad] for quad in range(2) for row in rows]

    def _fold_fp4(self, block: int, h: int, origin: list[fx.Int32], scale: fx.Int32) -> list[fx.Int32]:
        """The scale goes into the table, and costs nothing per value. Zero stays zero under any scale."""
        low, high = (start + scale * binade for start, binade in zip(origin, _E4M3_BINADE, strict=True))
        return [nvvm.byte_permute(low, high, quad) | signs for quad, signs in _quads(self.words[2 * block + h])]

    def _fold_fp8(self, block: int, h: int, origin: list[fx.Int32], scale: fx.Int32) -> list[fx.Int32]:
        exponent = fx.min(fx.max(origin[0] + scale, 0), SCALE_BIAS)  # zeros may have any scale
        power, folded = fx.Int32x1(exponent * (BOTH << 7)).bitcast(fx.BFloat16), []
        for word in self.words[4 * block + h :: 2][:2]:
            placed = [fx.Int32x1(x & 0x7F0 * BOTH).bitcast(fx.BFloat16) for x in (word >> 4, word << 4)]
            first, second = ((pair * power).bitcast(fx.Int32)[0] for pair in placed)
            folded.append(pack_e4m3(first, second) | nvvm.byte_permute(word, word, 0x2031) & SIGNS)
        return folded


def bf16_tables() -> list[Table]:
    """The first word of each seems to differ between lanes: ptxas would copy a constant to a register at every use."""
    either = 0x3210 | fx.lane_id() & 4
    return [(nvvm.byte_permute(first, first, either), last) for first, last in (_BF16_HIGH, _BF16_LOW)]


def headroom(form: Format) -> int:
    """The binades by which folding raises the values under a row's top scale."""
    return int(math.log2(FORMATS["fp8"].largest / form.largest))


def fold_origin(factor: fx.Float32, form: Format) -> list[fx.Int32]:
    """What folds a block with scale 0 of a row with this factor: for fp4 a table, and for fp8 a biased exponent.

    The table's bytes borrow from each other here, and pay back once a scale in range is added.
    """
    exponent = -(factor.bitcast(fx.Int32) >> 23)
    if form.name == "fp8":
        return [exponent + SCALE_BIAS]
    return [exponent * binade + table for table, binade in zip(_E4M3, _E4M3_BINADE, strict=True)]


def pack_e4m3(first: fx.Int32, second: fx.Int32) -> fx.Int32:
    """Four e4m3 codes, without their signs, from two pairs that are placed in the fields of a bf16. Ties round up."""
    return nvvm.byte_permute(16 * first + 0x80 * BOTH, 16 * second + 0x80 * BOTH, 0x7531)


def _quads(word: fx.Int32) -> list[tuple[fx.Int32, fx.Int32]]:
    """For each four fp4 values of a word: a byte permute's selector, and their signs as the top bits of bytes."""
    magnitudes = word & 0x77777777
    return [(magnitudes, word & SIGNS), (_high_half(magnitudes), word << 4 & SIGNS)]


def _high_half(word: fx.Int32) -> fx.Int32:
    """In both halves, if as an f16 it is finite and not negative. Decoding is short of integer ALUs, so this adds 0."""
    high = fx.Int32x1(word).bitcast(fx.Float16)[1]
    return (fx.Vector.from_elements([high, high]) + fx.Float16(0.0)).bitcast(fx.Int32)[0]


def encode(block: fx.Vector, thread: fx.Int32, form: Format) -> list[fx.Int32]:
    """A thread's words, of the words of one row's MX block."""
    q = thread % 4
    if form.name == "fp4":
        mine = (block >> 8 * q).to(fx.Uint8).bitcast(fx.Int32)[0]
        return [mine & 0x77777777 | sum((mine >> 4 * i + 3 & 1) << sign_bit(i) for i in range(8))]
    codes = (fx.where(q < 2, block[0::2], block[1::2]) >> 16 * (q % 2)).to(fx.Uint16).bitcast(fx.Uint8)
    return list(codes.shuffle(codes, [2, 0, 3, 1, 6, 4, 7, 5]).bitcast(fx.Int32))


def sign_bit(value: int) -> int:
    """Where a word of fp4 has the sign of each of its values."""
    return 8 * value + 7 if value < 4 else 8 * (value - 4) + 3
