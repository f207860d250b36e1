"""The MMA atom of a wave, and the same instructions on vectors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Annotated, Any

from ...ir import builder
from ...ir.builder import Value
from ...isa import mfma
from ...isa.instruction import WAVE
from ...layout import Layout
from .. import numeric as n
from ..atoms.mma_atom import MmaOp
from ..memory.tensor import Tensor
from ..numeric import NumericMeta
from ..nvvm.operands import static_count
from ..raw.operation import Operation
from ..raw.value import ArithValue, Number, NumberType, immediate, plain
from ..vector import Vector, VectorAlias, value_type

__all__ = [
    "MFMA", "mfma_f32_16x16x16bf16_1k", "mfma_f32_16x16x16f16", "mfma_f32_16x16x32_bf16", "mfma_f32_16x16x32_f16",
    "mfma_f32_16x16x32_fp8_fp8", "mfma_f32_32x32x8bf16_1k", "mfma_f32_32x32x8f16", "mfma_f32_32x32x16_bf16",
    "mfma_f32_32x32x16_f16", "mfma_i32_16x16x32_i8", "mfma_scale_f32_16x16x128_f8f6f4",
    "mfma_scale_f32_32x32x64_f8f6f4",
]  # fmt: skip

FORMATS: dict[NumericMeta, str] = {
    n.Float32: "f32", n.Float16: "f16", n.BFloat16: "bf16", n.Int8: "i8", n.Float8E4M3FNUZ: "e4m3fnuz",
    n.Float8E5M2FNUZ: "e5m2fnuz", n.Float8E4M3FN: "e4m3", n.Float8E5M2: "e5m2", n.Float6E2M3FN: "e2m3",
    n.Float6E3M2FN: "e3m2", n.Float4E2M1FN: "e2m1",
}  # fmt: skip


def native_fp8() -> NumericMeta:
    """What the target's instructions mean by fp8."""
    return n.Float8E4M3FNUZ if builder.current().trace.target.has("fp8_fnuz") else n.Float8E4M3FN


def operand_layout(edge: int, k: int) -> Layout:
    """Lane ``l`` holds row ``l % edge``, and the run along K that ``l // edge`` numbers."""
    values = edge * k // WAVE
    return Layout(((edge, WAVE // edge), values), ((1, edge * values), edge))


def accumulator_layout(edge: int) -> Layout:
    groups = WAVE // edge
    return Layout(((edge, groups), (4, edge * edge // 256)), ((edge, 4), (1, 4 * groups)))


def as_words(value: Number) -> Vector:
    value = n.as_numeric(value)
    return (value if isinstance(value, Vector) else Vector.from_elements([value])).bitcast(n.Int32)


def multiply(instruction: mfma.Mfma, a: Number, b: Number, c: Vector, *scales: Value) -> Vector:
    return Vector(instruction(as_words(a)._ir(), as_words(b)._ir(), c._ir(), *scales)[0], None, c.dtype)


class MFMA(MmaOp):
    """A wave's matrix instruction, of shape 16 x 16 x K or 32 x 32 x K/2, for :func:`~flydsl.expr.make_mma_atom`.

    Args:
        m, n: both 16, or both 32.
        k: at 16 x 16, it is 4 for ``Float32``; 16, or on gfx950 also 32, for ``Float16`` and ``BFloat16``; 32 for fp8;
            and 32, or on gfx950 also 64, for ``Int8``.
        elem_ty_ab: the type of A and B. On gfx942, fp8 is FNUZ.
        elem_ty_acc: the accumulator is ``Float32``, but for ``Int8`` it must be given as ``Int32``.

    Raises:
        ValueError: if there is no instruction of that shape.
        TypeError: if no instruction takes those types, or sums them in that type.

    Example:
        >>> fx.make_mma_atom(MFMA(16, 16, 16, fx.Float16)).layout_C_tv
        Layout<((16,4),(4,1)):((16,4),(1,16))>
    """

    threads = WAVE

    def __init__(self, m: int, n: int, k: int, elem_ty_ab: NumericMeta, elem_ty_acc: NumericMeta | None = None) -> None:
        self.m, self.n, self.k, self.elem_ty_ab = m, n, k, elem_ty_ab
        self._shape, self._dtypes = (m, n, k), (elem_ty_ab, elem_ty_ab, _accumulator(elem_ty_ab, elem_ty_acc))
        format = FORMATS[elem_ty_ab]
        lane_bits = (32,) if format == "f32" else (64, 128) if format in ("f16", "bf16", "i8") else (64,)
        shapes = [(edge, edge, bits * WAVE // elem_ty_ab.width // edge) for bits in lane_bits for edge in (16, 32)]
        if (m, n, k) not in shapes:
            raise ValueError(f"the MFMAs on {elem_ty_ab.__name__} are {', '.join(map(str, shapes))}; got {(m, n, k)}")
        self._instruction = mfma.Mfma(m, k, format, format)
        self._layouts = operand_layout(m, k), operand_layout(m, k), accumulator_layout(m)

    def call(self, d: Tensor, a: Tensor, b: Tensor, c: Tensor, first: bool, **state: object) -> None:
        d.store(multiply(self._instruction, a.load(), b.load(), c.load()))


def _accumulator(inputs: NumericMeta, given: NumericMeta | None) -> NumericMeta:
    if inputs not in FORMATS or inputs.width < 8:
        names = ", ".join(dtype.__name__ for dtype in FORMATS if dtype.width >= 8)
        raise TypeError(f"MFMA takes {names}; got {inputs!r}. For narrower types, see cdna4.MFMA_Scale")
    needed = n.Int32 if inputs is n.Int8 else n.Float32
    if (given or n.Float32) is not needed:
        shown = getattr(given or n.Float32, "__name__", repr(given))
        raise TypeError(f"MFMA sums {inputs.__name__} in {needed.__name__}, got {shown} for elem_ty_acc")
    return needed


def _on_vectors(
    name: str, edge: int, k: int, dtype: NumericMeta | None
) -> Callable[[NumberType, Sequence[Number]], Vector]:
    def function(result_type: NumberType, operands: Sequence[Number]) -> Vector:
        a, b, c, *modifiers = operands
        if len(modifiers) > 3 or any(immediate(each, "a modifier") for each in modifiers):
            raise ValueError(f"{name} supports only cbsz = abid = blgp = 0, got {modifiers}")
        op = MFMA(edge, edge, k, dtype or native_fp8(), n.Int32 if dtype is n.Int8 else None)
        sums, words = (op._dtypes[2], edge * edge // WAVE), edge * k // WAVE * op._dtypes[0].width // 32
        if not isinstance(c, Vector) or not value_type(result_type) == (c.dtype, len(c)) == sums:
            raise TypeError(f"{name} accumulates in {sums[1]} x {sums[0].__name__}, got {result_type!r} and {c!r}")
        if not len(as_words(a)) == len(as_words(b)) == words:
            raise TypeError(f"{name} takes {32 * words} bits of A and of B, got {a!r} and {b!r}")
        return multiply(op._instruction, a, b, c)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = f"The {edge}x{edge}x{k} :class:`MFMA` on vectors: ``operands`` is ``[a, b, c]``."
    return function


def scaled_product(
    edge: int, a: Vector, b: Vector, c: Vector, formats: Sequence[int], opsel: Sequence[int], scales: Sequence[Number]
) -> Vector:
    """The f8f6f4 MFMA on the formats with these codes. With no ``scales`` it is the unscaled instruction."""
    codes = {format.scaled_code: name for name, format in mfma.FORMATS.items()}
    names = [codes[static_count(code, "a format, in cbsz or blgp,", range(5))] for code in formats]
    first, second = (static_count(byte, "opsel", range(4)) for byte in opsel)
    sides = []
    for side, name in zip((a, b), names, strict=True):
        words, needed = as_words(side), mfma.FORMATS[name].bits
        if len(words) < needed:
            raise TypeError(f"a lane holds {needed} words of {name} for a scaled MFMA, got {side!r}")
        sides.append(words[:needed])
    instruction = mfma.ScaledMfma(edge, 2048 // edge, names[0], names[1], (first, second), bool(scales))
    sums = plain(c, VectorAlias(n.Float32, edge * edge // WAVE))
    return multiply(instruction, sides[0], sides[1], sums, *(plain(scale, n.Int32)._ir() for scale in scales))


def _is_zero(word: Number) -> bool:
    return builder.current().literal(plain(word, n.Int32)._ir()) == "0"


def _scaled_on_vectors(edge: int) -> Callable[..., Any]:
    name = f"mfma_scale_f32_{edge}x{edge}x{2048 // edge}_f8f6f4"

    def function(
        result_type: NumberType, operands: Annotated[Any, Sequence[Number] | Vector], *rest: Number
    ) -> Vector | Operation:
        if rest:  # MLIR's own spelling
            return Operation([function(result_type, [operands, *rest])])
        if len(operands) != 9:
            raise ValueError(f"{name} takes nine operands, got {len(operands)}")
        a, b, c, cbsz, blgp, opsel_a, scale_a, opsel_b, scale_b = operands
        fields = [immediate(each, "cbsz, blgp or opsel") for each in (cbsz, blgp, opsel_a, opsel_b)]
        scales = [] if _is_zero(scale_a) and _is_zero(scale_b) else [scale_a, scale_b]
        return ArithValue(plain(scaled_product(edge, a, b, c, fields[:2], fields[2:], scales), result_type))

    function.__name__ = function.__qualname__ = name
    function.__doc__ = """``cdna4.MFMA_Scale`` on ``[a, b, c, cbsz, blgp, opsel_a, scale_a, opsel_b, scale_b]``.

    ``cbsz`` and ``blgp`` are the formats of A and B: 0 E4M3, 1 E5M2, 2 E2M3, 3 E3M2, 4 E2M1. Surplus words of ``a`` and
    ``b`` are ignored. As in LLVM, two scales that are the constant 0 mean no scaling.
    """
    return function


mfma_scale_f32_16x16x128_f8f6f4, mfma_scale_f32_32x32x64_f8f6f4 = _scaled_on_vectors(16), _scaled_on_vectors(32)
mfma_f32_16x16x16f16 = _on_vectors("mfma_f32_16x16x16f16", 16, 16, n.Float16)
mfma_f32_16x16x16bf16_1k = _on_vectors("mfma_f32_16x16x16bf16_1k", 16, 16, n.BFloat16)
mfma_f32_16x16x32_f16 = _on_vectors("mfma_f32_16x16x32_f16", 16, 32, n.Float16)
mfma_f32_16x16x32_bf16 = _on_vectors("mfma_f32_16x16x32_bf16", 16, 32, n.BFloat16)
mfma_f32_16x16x32_fp8_fp8 = _on_vectors("mfma_f32_16x16x32_fp8_fp8", 16, 32, None)
mfma_f32_32x32x8f16 = _on_vectors("mfma_f32_32x32x8f16", 32, 8, n.Float16)
mfma_f32_32x32x8bf16_1k = _on_vectors("mfma_f32_32x32x8bf16_1k", 32, 8, n.BFloat16)
mfma_f32_32x32x16_f16 = _on_vectors("mfma_f32_32x32x16_f16", 32, 16, n.Float16)
mfma_f32_32x32x16_bf16 = _on_vectors("mfma_f32_32x32x16_bf16", 32, 16, n.BFloat16)
mfma_i32_16x16x32_i8 = _on_vectors("mfma_i32_16x16x32_i8", 16, 32, n.Int8)
