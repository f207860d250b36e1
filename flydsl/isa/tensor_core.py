"""The arithmetic that ``mma.sync`` and ``wgmma`` share: their input formats, and how they sum."""

from collections.abc import Callable

from ..ir.llvm import Operand, Val, with_element
from .instruction import Machine

ELEMENT_BYTES = {"f16": 2, "bf16": 2, "tf32": 4, "e4m3": 1, "e5m2": 1}
K_BYTES = 32  # of each row of A and B, in every instruction
_EXPONENT = 0x7F800000
_FP8_SUM_BITS = 13  # fraction bits that Hopper's fp8 adder keeps below the largest exponent


def decode(bits: Val, format: str) -> Val:
    """The f32 values of integers that hold ``format``."""
    real = with_element(bits.type, "float")
    if format == "tf32":
        return (bits & -0x2000).bitcast(real)
    if format == "bf16":
        return (bits.to("i32") << 16).bitcast(real)
    if format == "e4m3":  # the same bits in a half are 2^8 too small
        wide = bits.to("i16")
        magnitude = (wide & 0x7F).eq(0x7F).select(wide.code.const(wide.type, 0x7E00), (wide & 0x7F) << 7)
        return decode((wide & 0x80) << 8 | magnitude, "f16") * 256.0
    if format == "e5m2":
        return decode(bits.to("i16") << 8, "f16")
    return bits.bitcast(with_element(bits.type, "half")).to("float")


def rounded_down_sum(m: Machine, c: Val, depth: int, factors: Callable[[Operand], tuple[Val, Val]]) -> Val:
    """``c + sum(a * b for a, b in map(factors, range(depth)))`` on f32 vectors, rounded once, toward zero."""
    total = m.variable(with_element(c.type, "double"), c.to("double"))
    with m.loop(depth) as k:
        a, b = factors(k)
        total.set(total.get() + a.to("double") * b.to("double"))
    return _keep_fraction(total.get(), 52 - 23).to("float")


def fp8_sum(m: Machine, c: Val, depth: int, factors: Callable[[Operand], tuple[Val, Val]]) -> Val:
    """The same sum as Hopper's fp8 ``wgmma`` makes it: each term, and the result, is cut to 13 fraction bits."""
    integer = with_element(c.type, "i32")

    def binade(x: Val) -> Val:
        return (x.bitcast(integer) & _EXPONENT).bitcast(c.type)

    largest = m.variable(c.type, m.intrinsic("maxnum", binade(c), m.const(c.type, 2.0**-100)))
    with m.loop(depth) as k:
        a, b = factors(k)
        term = binade(a) * binade(b)
        largest.set((term > largest.get()).select(term, largest.get()))
    unit = m.intrinsic("minnum", largest.get(), m.const(c.type, 2.0**127)) * 2.0**-_FP8_SUM_BITS
    per_unit = 1.0 / unit
    total = m.variable(c.type, m.intrinsic("trunc", c * per_unit))
    with m.loop(depth) as k:
        a, b = factors(k)
        total.set(total.get() + m.intrinsic("trunc", a * b * per_unit))
    return _keep_fraction(total.get() * unit, 23 - _FP8_SUM_BITS)


def _keep_fraction(x: Val, dropped_bits: int) -> Val:
    integer = with_element(x.type, "i64" if "double" in x.type else "i32")
    return (x.bitcast(integer) & -(1 << dropped_bits)).bitcast(x.type)


def fragment_element(lane: Val, register: int, per_word: int) -> tuple[Val, Val]:
    """The row and first column that a register holds of a 16-row A operand, with ``per_word`` elements in each."""
    return lane // 4 + 8 * (register % 2), per_word * (lane % 4 + 4 * (register // 2))


def unpack_word(word: Val, format: str) -> Val:
    """The elements of a 32-bit register, as an f32 vector."""
    size = ELEMENT_BYTES[format]
    return decode(word.bitcast(f"<{4 // size} x i{8 * size}>"), format)
