"""Turning activations into what the tensor cores read: bf16, or e4m3 where the product is folded."""

from __future__ import annotations

from typing import Any, NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from .._overlap import launch_overlapped, wait_for_inputs
from .._tensors import VECTOR_BYTES
from ..mx._decode import BOTH, HALF, first_byte, load_half_block, place, power_of_two, unbias
from ..mx._formats import SCALE_BIAS, Format
from ..mx._quantize import load_floats, round_to_format
from ._fold import all_fold, headroom, top_scale
from ._packing import SIGNS, e4m3_table, table_origin

_THREADS = 256


class Narrow(NamedTuple):
    """A traced matrix that is not yet bf16: an MX one, floats to round to a format, or with no format Float16."""

    data: Any
    scales: Any
    form: Format | None

    @property
    def planes(self) -> int:
        """A Float16 has more digits than a bf16, so it becomes two *planes* that add up to it."""
        return 1 if self.form else 2

    def pointers(self, row: Any, half: Any) -> list[Any]:
        """To what :meth:`load` reads."""
        if self.form is None or self.scales is None:
            return [fx.get_iter(self.data[row, None]) + HALF * half]
        scales = self.scales[row, None]
        codes = fx.get_iter(self.data[row, None]) + first_byte(half, self.form)
        return [codes, fx.get_iter(scales) + fx.crd2idx(half // 2, scales.layout)]

    def load(self, row: Any, half: Any) -> tuple[Any, Any]:
        """Values ``16 * half`` and on of a row, and what else their block has to say: its scale, or its other half."""
        source = fx.get_iter(self.data[row, None])
        if self.form is None:
            return load_floats(source + HALF * half, HALF), None
        if self.scales is None:
            return load_floats(source + HALF * half, HALF), load_floats(source + HALF * (half ^ 1), HALF)
        return load_half_block(source, half, self.form), self.scales[row, half // 2]

    def to_bf16(self, values: Any, rest: Any) -> list[Any]:
        """The planes of what :meth:`load` gave."""
        if self.form is None:
            high = values.to(fx.BFloat16)
            return [high, fx.isfinite(values).select(values - high, 0.0).to(fx.BFloat16)]
        if self.scales is None:
            return [round_to_format(values, rest, self.form)]
        return [unbias(place(values, self.form), self.form) * power_of_two(rest)]


def launch_widen(narrow: Narrow, wide: Any, factors: Any = None, verdicts: Any = None) -> None:
    """Fill ``wide``, which is bf16 ``[planes, rows, K]``.

    If there are verdicts and all agree, each row of ``wide`` gets K bytes of e4m3 instead.
    """
    _, rows, k = wide.shape.unpack()
    grid = fx.ceildiv(rows * (k // HALF), _THREADS)
    launch_overlapped(widen_kernel(narrow, wide, factors, verdicts), grid=grid, block=_THREADS)


@flyc.kernel
def widen_kernel(narrow: Narrow, wide: Any, factors: Any, verdicts: Any) -> None:
    _, rows, k = wide.shape.unpack()
    index = fx.Uint32(fx.min(fx.block_idx.x * _THREADS + fx.thread_idx.x, rows * (k // HALF) - 1))  # the last is redone
    row, half = map(fx.Int32, divmod(index, fx.Uint32(k // HALF)))
    target = fx.get_iter(wide[0, row, None])
    wait_for_inputs(*narrow.pointers(row, half))
    loaded = narrow.load(row, half)
    if verdicts is not None and all_fold(verdicts):
        folded = _to_e4m3(*loaded, factors[row], narrow.form)
        (fx.recast_iter(fx.Uint8, target) + HALF * half).aligned(VECTOR_BYTES).store(folded)
    else:
        for plane, values in enumerate(narrow.to_bf16(*loaded)):
            (target + plane * wide.stride[0] + HALF * half).aligned(VECTOR_BYTES).store(values)


def _to_e4m3(words: Any, scale: Any, factor: Any, form: Any) -> Any:
    """Sixteen codes times their scale over the row's factor, as e4m3 bytes in the order that the weights are stored in.

    That is for the bf16 instruction, where a thread holds pairs q and q + 4 of these eight; the fp8 one gives it bytes
    4q to 4q + 3. A placed E2 code is 2^126 too small and a placed e4m3 code 2^120, hence the 6.
    """
    if form.name == "fp4":
        return _look_up(words, e4m3_table(table_origin(factor), fx.Int32(scale)))
    exponent = fx.min(fx.max(scale - top_scale(factor, form) + headroom(form), -8), 8)  # zeros may have any scale
    pairs = (place(words, form) * power_of_two(SCALE_BIAS + exponent + 6)).bitcast(fx.Int32)
    codes = (pairs << 4 & 0x7F00 * BOTH | pairs & fx.Int32(0x8000 * BOTH)).bitcast(fx.Uint8)
    return codes.shuffle(codes, [4 * pair + byte for q in range(4) for pair in (q, q + 4) for byte in (1, 3)])


def _look_up(words: Any, table: list[Any]) -> Any:
    """fp4 has few enough magnitudes for a byte permute. Others zip the pairs, and the signs of even and odd nibbles."""
    zips, folded = (0x5140, 0x7362), []
    for word in (nvvm.byte_permute(words[0], words[1], selector) for selector in zips):
        magnitudes = word & 0x77777777
        for quad, selector in zip((magnitudes, fx.shrui(magnitudes, 16)), zips, strict=True):
            signs = nvvm.byte_permute(word << 4, word, selector) & SIGNS
            folded.append(nvvm.byte_permute(table[0], table[1], quad) | signs)
    return fx.Vector.from_elements(folded).bitcast(fx.Uint8)
