"""The pass that turns activations into what the tensor cores read: bf16, or e4m3 where the product is folded."""

from __future__ import annotations

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._overlap import launch_overlapped, wait_for_inputs
from .._tensors import VECTOR_BYTES
from ..mx._decode import BOTH, HALF, load_half_block, place, power_of_two, unbias
from ..mx._formats import SCALE_BIAS, Format
from ._fold import all_fold, headroom, top_scale

_THREADS = 256


def launch_widen(
    data: Any, scales: Any, form: Format | None, wide: Any, factors: Any = None, verdicts: Any = None
) -> None:
    """Fill ``wide``, which is bf16 ``[planes, rows, K]``, from an MX matrix or with no format from a Float16 one.

    A Float16 has more digits than a bf16, so it becomes two *planes* that add up to it. If there are verdicts and all
    agree, each row of ``wide`` gets K bytes of e4m3 instead.
    """
    _, rows, k = wide.shape.unpack()
    grid = fx.ceildiv(rows * (k // HALF), _THREADS)
    launch_overlapped(widen_kernel(data, scales, form, wide, factors, verdicts), grid=grid, block=_THREADS)


@flyc.kernel
def widen_kernel(data: Any, scales: Any, form: Format | None, wide: Any, factors: Any, verdicts: Any) -> None:
    _, rows, k = wide.shape.unpack()
    index = fx.Uint32(fx.min(fx.block_idx.x * _THREADS + fx.thread_idx.x, rows * (k // HALF) - 1))  # the last is redone
    row, half = map(fx.Int32, divmod(index, fx.Uint32(k // HALF)))
    source, target = fx.get_iter(data[row, None]), fx.get_iter(wide[0, row, None])
    wait_for_inputs()
    if form is None:
        values = (source + HALF * half).aligned(VECTOR_BYTES).load(fx.T.vec(HALF, fx.Float16)).to(fx.Float32)
        high = values.to(fx.BFloat16)
        low = fx.isfinite(values).select(values - high, 0.0)
        for plane, part in enumerate((high, low)):
            (target + plane * wide.stride[0] + HALF * half).aligned(VECTOR_BYTES).store(part)
        return
    placed, scale = place(load_half_block(source, half, form), form), scales[row, half // 2]
    factor = None if factors is None else factors[row]
    if verdicts is not None and all_fold(verdicts):
        folded = _to_e4m3(placed, scale - top_scale(factor, form) + headroom(form))
        (fx.recast_iter(fx.Uint8, target) + HALF * half).aligned(VECTOR_BYTES).store(folded)
    else:
        (target + HALF * half).aligned(VECTOR_BYTES).store(unbias(placed, form) * power_of_two(scale))


def _to_e4m3(placed: Any, exponent: Any) -> Any:
    """Sixteen placed E2 codes times ``2 ** exponent``, as e4m3 bytes in the order that the weights are stored in.

    A placed E2 code is 2^126 too small and a placed e4m3 code 2^120, hence the 6. The weights are stored for the bf16
    instruction, where a thread holds pairs q and q + 4 of these eight; the fp8 one gives it bytes 4q to 4q + 3.
    """
    exponent = fx.min(fx.max(exponent, -8), 8)  # a block of zeros may have any scale
    pairs = (placed * power_of_two(SCALE_BIAS + exponent + 6)).bitcast(fx.Int32)
    codes = (pairs << 4 & 0x7F00 * BOTH | pairs & fx.Int32(0x8000 * BOTH)).bitcast(fx.Uint8)
    return codes.shuffle(codes, [4 * pair + byte for q in range(4) for pair in (q, q + 4) for byte in (1, 3)])
