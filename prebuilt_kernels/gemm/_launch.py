"""Running a checked product: cut it into parts whose workspace is bounded, and launch the kernels of each."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.runtime.device import device_properties

from .._tensors import has_aligned_rows, with_aligned_rows
from ..mx import quantize_mx
from ..mx._formats import FORMATS
from ._config import GemmConfig, Problem, choose_config, make_plan, tiles
from ._epilogue import Output
from ._fold import VERDICTS, launch_scan
from ._hopper import launch_hopper
from ._plan import Plan
from ._portable import launch_portable
from ._weights import HOPPER, Packed, Plain, pack
from ._widen import launch_widen

# Together with the Hopper kernel's spill area, these keep the workspace under 1 GiB.
ACTIVATION_BYTES, WEIGHT_BYTES = 640 << 20, 320 << 20
_MAX_CLUSTERS = 65535


class Activations(NamedTuple):
    """``[batch, M, ...]``: an MX matrix; or with no scales a float one, which is first quantised if it has a format."""

    data: torch.Tensor
    scales: torch.Tensor | None
    format: str | None

    @property
    def planes(self) -> int:
        return 2 if self.format is None and self.data.dtype == torch.float16 else 1

    def workspace_per_value(self) -> int:
        """The bytes of the widened values, of a quantised form, and of a dense copy if the rows are not aligned."""
        used_in_place = self.format is None and self.planes == 1
        quantised = self.format is not None and self.scales is None
        dense = self.data.is_contiguous() and has_aligned_rows(self.data)
        return (0 if used_in_place else 2 * self.planes) + 2 * quantised + (0 if dense else self.data.element_size())


def multiply(
    a: Activations,
    b: Plain | Packed,
    weights: str,
    k: int,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    exact: bool,
    config: GemmConfig | None,
) -> None:
    """``out[batch, M, N] = a @ b.T + bias``. Nothing is empty."""
    properties = device_properties(out.device)
    kernel = config.kernel if config else "hopper" if properties.target.arch == HOPPER else "mma"
    if kernel == "hopper" and properties.target.arch != HOPPER:
        raise ValueError(f"config asks for the Hopper kernel, but the device is {properties.target.arch}")
    if isinstance(b, Packed) and kernel != "hopper":
        raise ValueError(f"b is preshuffled for the Hopper kernel, but this runs {kernel!r}: pass b.unshuffle()")

    def by_rows(a: Activations, b: Any, bias: torch.Tensor | None, out: torch.Tensor) -> None:
        for batches, rows in _parts(out.shape[0], out.shape[1], k * a.workspace_per_value(), ACTIVATION_BYTES):
            part_a, part_b, part_out = a, b, out
            if batches is not None:
                part_a = Activations(
                    a.data[batches, rows], None if a.scales is None else a.scales[batches, rows], a.format
                )
                part_b, part_out = (
                    b._replace(**{name: x[batches] for name, x in b._asdict().items() if x.ndim > 1}),
                    out[batches, rows],
                )
            if kernel == "hopper":
                _hopper(_flat(part_a), part_b, weights, k, bias, part_out, exact, config, properties.multiprocessors)
            else:
                _portable(_flat(part_a), part_b, weights, k, bias, part_out, kernel)

    if isinstance(b, Packed):
        return by_rows(a, b, bias, out)
    copies = (kernel == "hopper") + (not (b.data.is_contiguous() and has_aligned_rows(b.data)))
    for batches, rows in _parts(
        out.shape[0], out.shape[2], copies * (b.data.shape[2] + b.scales.shape[2] + 80), WEIGHT_BYTES
    ):
        batches, rows = batches or slice(None), rows or slice(None)
        part = Plain(b.data[batches, rows], b.scales[batches, rows])
        by_rows(
            Activations(a.data[batches], None if a.scales is None else a.scales[batches], a.format),
            pack(part, weights) if kernel == "hopper" else part._replace(data=with_aligned_rows(part.data)),
            None if bias is None else bias[rows],
            out[batches, :, rows],
        )


def _parts(batch: int, rows: int, row_bytes: int, budget: int) -> Iterator[tuple[Any, Any]]:
    """Slices of the batch and of the rows that each fit the budget, or ``(None, None)`` if the whole does."""
    most = budget // row_bytes if row_bytes else batch * rows
    if most >= batch * rows:
        yield None, None
        return
    most = max(1, most // 256 * 256 or most // 8 * 8 or most)  # whole tiles, and aligned slices of the output
    group = max(1, most // rows)
    for first, row in itertools.product(range(0, batch, group), range(0, rows, most)):
        yield slice(first, first + group), slice(row, row + most)


def _flat(a: Activations) -> Activations:
    """As ``[batch * M, ...]``, quantised if it is to be, and with aligned rows."""
    data = a.data.flatten(0, 1)
    if a.scales is not None:
        return Activations(with_aligned_rows(data), a.scales.flatten(0, 1), a.format)
    if a.format is None:
        return Activations(with_aligned_rows(data), None, None)
    quantised = quantize_mx(data, a.format)
    return Activations(quantised.data, quantised.scales, a.format)


def _wide(a: Activations, k: int) -> torch.Tensor | None:
    """The workspace for the widened activations, unless they are bf16 already."""
    if a.format is None and a.planes == 1:
        return None
    return torch.empty((a.planes, a.data.shape[0], k), dtype=torch.bfloat16, device=a.data.device)


def _widened(
    data: Any, scales: Any, format: str | None, wide: Any, batch: Any, factors: Any = None, verdicts: Any = None
) -> Any:
    """Trace the widening, and return the activations as bf16 (M, K, planes * batch)."""
    if wide is not None:
        launch_widen(data, scales, FORMATS[format] if format else None, wide, factors, verdicts)
    planes, matrix = (1, data) if wide is None else (1 if format else 2, wide[0, None, None])
    (total, k), step = matrix.shape.unpack(), matrix.stride[0].unpack()
    m = total // batch
    return fx.get_iter(matrix).view(fx.make_layout((m, k, planes * batch), (step, 1, fx.Int64(m) * step)))


def _portable(
    a: Activations, b: Plain, weights: str, k: int, bias: torch.Tensor | None, out: torch.Tensor, atom: str
) -> None:
    _portable_host(a.data, a.scales, _wide(a, k), b.data, b.scales, bias, out, (a.format, a.planes, weights, atom))


@flyc.jit
def _portable_host(
    data: Any, scales: Any, wide: Any, b_data: Any, b_scales: Any, bias: Any, out: Any, static: fx.Constexpr[tuple]
) -> None:
    format, planes, weights, atom = static
    activations = _widened(data, scales, format, wide, out.shape[0].unpack())
    launch_portable(atom, activations, planes, b_data, b_scales, FORMATS[weights], bias, out)


def _hopper(
    a: Activations,
    b: Packed,
    weights: str,
    k: int,
    bias: torch.Tensor | None,
    out: torch.Tensor,
    exact: bool,
    config: GemmConfig | None,
    multiprocessors: int,
) -> None:
    batch, m, n = out.shape
    may_fold = not exact and weights == "fp4" and a.format in ("fp4", "fp6")
    problem = Problem(batch, m, n, k, weights, a.planes, may_fold, out.element_size() * has_aligned_rows(out))
    config = config or choose_config(problem, multiprocessors)
    plan, blocks = make_plan(config, problem), tiles(problem, config.tile_m, config.tile_n)
    if plan.splits == 1:
        blocks = min(blocks, multiprocessors * plan.resident)
    elif blocks > _MAX_CLUSTERS:
        raise ValueError(f"config splits K, which is for at most {_MAX_CLUSTERS} tiles, but there are {blocks}")
    scan = spill = None
    if plan.folds:
        scan = torch.empty(VERDICTS // 4 + batch * m, dtype=torch.float32, device=out.device)
    if plan.long:
        spill = torch.empty(blocks * plan.splits * plan.rows * plan.tokens, dtype=torch.float32, device=out.device)
    _hopper_host(a.data, a.scales, _wide(a, k), scan, *b, bias, out, spill, blocks, (a.format, plan))


@flyc.jit
def _hopper_host(
    data: Any,
    scales: Any,
    wide: Any,
    scan: Any,
    packets: Any,
    row_factors: Any,
    row_verdicts: Any,
    bias: Any,
    out: Any,
    spill: Any,
    blocks: fx.Int32,
    static: fx.Constexpr[tuple[str | None, Plan]],
) -> None:
    format, plan = static
    batch, verdicts, factors = out.shape[0].unpack(), None, None
    if plan.folds:
        verdicts = fx.recast_iter(fx.Uint8, fx.get_iter(scan)).view(fx.make_layout(VERDICTS, 1))
        factors = (fx.get_iter(scan) + VERDICTS // 4).view(fx.make_layout(data.shape[0], 1))
        launch_scan(data, scales, FORMATS[str(format)], factors, verdicts, row_verdicts)
    activations = _widened(data, scales, format, wide, batch, factors, verdicts)
    (_, slabs, *rest), strides = packets.shape.unpack(), packets.stride.unpack()
    stacked = fx.get_iter(packets).view(fx.make_layout((batch * slabs, *rest), strides[1:]))
    output = Output(fx.select(out, (2, 1, 0)), None, bias, row_factors, factors)
    launch_hopper(plan, activations, stacked, output, verdicts, spill, blocks)
