"""What gfx950 adds."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ...ir.builder import Value
from ...isa import mfma, wave
from ...isa.instruction import WAVE
from ...layout import Layout, recast_layout
from ..annotations import ValueLike
from ..atoms.copy_atom import CopyOp, _preset, check_no_conversion
from ..atoms.mma_atom import MmaOp
from ..enum import AddressSpace
from ..math import isfinite
from ..memory.pointer import recast_iter
from ..memory.tensor import Tensor
from ..numeric import BFloat16, Float32, Int16, Int32, NumericMeta, as_numeric
from ..nvvm.operands import address_in, static_count
from ..values.convert import reinterpret
from ..vector import Vector
from .buffer import make_buffer_ptr
from .copies import BufferCopyLDS
from .mfma import FORMATS, accumulator_layout, as_words, multiply, operand_layout

__all__ = [
    "BufferLoadAsyncLDS", "BufferLoadAsyncLDS32b", "BufferLoadAsyncLDS96b", "BufferLoadAsyncLDS128b",
    "GlobalLoadAsyncLDS", "GlobalLoadAsyncLDS32b", "GlobalLoadAsyncLDS96b", "GlobalLoadAsyncLDS128b", "LDSReadTrans",
    "LDSReadTrans4_64b", "LDSReadTrans6_96b", "LDSReadTrans8_64b", "LDSReadTrans16_64b", "MFMAScale",
    "MFMA_Scale", "cvt_sr_f32_to_bf16",
]  # fmt: skip

_SCALED = [dtype for dtype, name in FORMATS.items() if mfma.FORMATS[name].scaled_code is not None]
_ONES = 0x7F7F7F7F


class MFMA_Scale(MmaOp):
    """The 16 x 16 x 128 or 32 x 32 x 64 MFMA on any two of the fp8, fp6 and fp4 types, with a scale for 32 values of K.

    The states ``scale_a`` and ``scale_b`` are 32-bit words, of which ``opsel_a`` and ``opsel_b`` pick a byte ``e``.
    That of lane ``l`` multiplies block ``l // m`` of row ``l % m`` by ``2 ** (e - 127)``. A scale that is not set is 1.

    Args:
        m, n, k: one of those two shapes.
        elem_ty_a, elem_ty_b: the types of A and B. By default B's is A's.
        elem_ty_acc: only ``Float32``.
        opsel_a, opsel_b: from 0 to 3.

    Raises:
        ValueError: for another shape.
        TypeError: for another type.
    """

    threads, fields = WAVE, ("scale_a", "scale_b")

    def __init__(
        self,
        m: int,
        n: int,
        k: int,
        elem_ty_a: NumericMeta,
        elem_ty_b: NumericMeta | None = None,
        elem_ty_acc: NumericMeta | None = None,
        *,
        opsel_a: int = 0,
        opsel_b: int = 0,
    ) -> None:
        a, b = elem_ty_a, elem_ty_b or elem_ty_a
        if (m, n, k) not in ((16, 16, 128), (32, 32, 64)):
            raise ValueError(f"the scaled MFMAs are (16, 16, 128) and (32, 32, 64), got {(m, n, k)}")
        if a not in _SCALED or b not in _SCALED or elem_ty_acc not in (None, Float32):
            names = ", ".join(dtype.__name__ for dtype in _SCALED)
            raise TypeError(f"a scaled MFMA sums {names} in Float32; got {a!r} and {b!r} in {elem_ty_acc or Float32!r}")
        self.m, self.n, self.k, self.elem_ty_a, self.elem_ty_b = m, n, k, a, b
        self._opsel = static_count(opsel_a, "opsel_a", range(4)), static_count(opsel_b, "opsel_b", range(4))
        self._shape, self._dtypes = (m, n, k), (a, b, Float32)
        halves = Layout(((m, WAVE // m), (16, 2)), ((1, 16 * m), (m, k // 2 * m)))  # a lane of fp8 has two runs along K
        first, second = (halves if dtype.width == 8 else operand_layout(m, k) for dtype in (a, b))
        self._layouts = first, second, accumulator_layout(m)

    def call(self, d: Tensor, a: Tensor, b: Tensor, c: Tensor, first: bool, **state: object) -> None:
        scales = [_scale(name, state.get(name, _ONES)) for name in self.fields] if state else []
        formats = FORMATS[self.elem_ty_a], FORMATS[self.elem_ty_b]
        instruction = mfma.ScaledMfma(self.m, self.k, *formats, self._opsel, bool(scales))
        d.store(multiply(instruction, a.load(), b.load(), c.load(), *scales))


def _scale(name: str, word: object) -> Value:
    word = as_numeric(word)
    if isinstance(word, Vector) and len(word) * word.dtype.width == 32:
        return as_words(word)[0]._ir()
    if isinstance(word, Vector) or not word.dtype.is_integer:
        raise TypeError(f"{name} is an integer or a vector of 32 bits, got {word!r}")
    return Int32(word)._ir()


class BufferLoadAsyncLDS(BufferCopyLDS):
    """``BufferCopyLDS`` of 32, 96 or 128 bits, whose data is there after ``asyncmark`` and ``wait_asyncmark``.

    ``s_waitcnt`` waits for it too. With 96 bits the lanes are still 16 bytes apart.

    Args:
        bit_size: 32 for each thread, or on gfx950 96 or 128.

    Raises:
        ValueError: for another size.
    """

    _sizes = (32, 96, 128)


class GlobalLoadAsyncLDS(BufferLoadAsyncLDS):
    """:class:`BufferLoadAsyncLDS` from a plain tensor in global memory, with no range check and no state.

    Args:
        bit_size: 32 for each thread, or on gfx950 96 or 128.

    Raises:
        ValueError: for another size.
    """

    fields, _unchecked = (), True

    def _source(self, src: Tensor, state: dict[str, Any]) -> Any:
        address_in(AddressSpace.Global, src._pointer_at(), self)
        return make_buffer_ptr(src._pointer_at())


class LDSReadTrans(CopyOp):
    """A read from shared memory that transposes values of ``trans_granularity`` bits among 16 lanes.

    Each lane names ``bit_size`` bits: 64 for values of 4, 8 or 16 bits, and 96 for those of 6. Of all that 16 lanes
    name, in order, lane ``l`` gets the values ``l``, ``l + 16`` and so on. The whole wave must take part.

    Raises:
        ValueError: for another pair of sizes.
    """

    threads = 16

    def __init__(self, trans_granularity: int, bit_size: int) -> None:
        if (trans_granularity, bit_size) not in ((4, 64), (8, 64), (16, 64), (6, 96)):
            raise ValueError(
                f"LDSReadTrans takes (4, 64), (8, 64), (16, 64) or (6, 96), got {(trans_granularity, bit_size)}"
            )
        self.trans_granularity, self.bit_size = trans_granularity, bit_size

    def layouts(self, val_bits: int) -> tuple[Layout, Layout, Layout]:
        value, bits = self.trans_granularity, self.bit_size
        if value % val_bits:
            raise ValueError(f"{self} would split values of {val_bits} bits")
        named = recast_layout(Layout((16, bits), (bits, 1)), 1, val_bits)
        held = recast_layout(Layout((16, (value, bits // value)), (value, (1, 16 * value))), 1, val_bits)
        return named, held, held

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        check_no_conversion(self, src, dst)
        instruction = wave.ReadTransposed(self.trans_granularity, self.bit_size // 32)
        (words,) = instruction(address_in(AddressSpace.Shared, src._pointer_at(), self))
        recast_iter(Int32, dst._pointer_at()).store(Vector(words, None, Int32))


def cvt_sr_f32_to_bf16(x: ValueLike, rand: ValueLike) -> BFloat16 | Vector:
    """``x`` rounded from ``Float32`` to ``BFloat16`` stochastically: the nearer neighbour is the likelier.

    The high 16 of the 32 random bits in ``rand`` are added to the bits that are dropped. This is integer arithmetic on
    every target, so the same ``rand`` need not give the same result as gfx950's own instruction.

    Returns:
        A ``BFloat16``.
    """
    x, rand = as_numeric(x).to(Float32), as_numeric(rand).to(Int32)
    rounded = (reinterpret(x, Int32) + (rand >> 16 & 0xFFFF) >> 16).to(Int16)  # unlike .bitcast, it keeps the shape
    return isfinite(x).select(reinterpret(rounded, BFloat16), x.to(BFloat16))


def _read_preset(value_bits: int, bits: int) -> Callable[[], LDSReadTrans]:
    def preset() -> LDSReadTrans:
        return LDSReadTrans(value_bits, bits)

    preset.__name__ = f"LDSReadTrans{value_bits}_{bits}b"
    preset.__doc__ = f"The :class:`LDSReadTrans` in which each lane reads {bits} bits, as {value_bits}-bit values."
    return preset


MFMAScale = MFMA_Scale
LDSReadTrans4_64b, LDSReadTrans8_64b, LDSReadTrans16_64b = (_read_preset(bits, 64) for bits in (4, 8, 16))
LDSReadTrans6_96b = _read_preset(6, 96)
BufferLoadAsyncLDS32b, BufferLoadAsyncLDS96b, BufferLoadAsyncLDS128b = (
    _preset(BufferLoadAsyncLDS, bits, f"BufferLoadAsyncLDS{bits}b") for bits in (32, 96, 128)
)
GlobalLoadAsyncLDS32b, GlobalLoadAsyncLDS96b, GlobalLoadAsyncLDS128b = (
    _preset(GlobalLoadAsyncLDS, bits, f"GlobalLoadAsyncLDS{bits}b") for bits in (32, 96, 128)
)
