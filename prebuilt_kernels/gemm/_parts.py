"""Cutting a product into parts, each with one batch axis and a bounded workspace."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import torch

from ._config import ATOM_ROWS
from ._operands import Activations, Plain, Weights

# With the 39 MB at most that the Hopper kernel spills long sums to, these keep the workspace under 1 GiB.
ACTIVATION_BYTES, WEIGHT_BYTES = 640 << 20, 280 << 20


class Operands(NamedTuple):
    a: Activations
    b: Weights
    bias: torch.Tensor | None
    out: torch.Tensor
    first_row: int = 0  # of a, in the whole product


class Cutter(NamedTuple):
    k: int
    is_gated: bool  # whether two rows of b make a column of the output
    is_grouped: bool  # whether every part needs all the matrices of b

    def parts(self, whole: Operands) -> Iterator[Operands]:
        for a, out in _as_batches(whole.a, whole.out, 1 if self.is_grouped else len(whole.b[0])):
            for part in self._by_weights(whole._replace(a=a, out=out)):
                yield from self._by_tokens(part)

    def _by_weights(self, whole: Operands) -> Iterator[Operands]:
        a, b, bias, out, _ = whole
        if not isinstance(b, Plain):
            yield whole
            return
        (batch, _, n), per_column = out.shape, 1 + self.is_gated
        column_bytes = b.row_workspace() * per_column * (len(b.data) if self.is_grouped else 1)
        for batches, columns in _slices(batch, -(-n // ATOM_ROWS) * ATOM_ROWS, column_bytes, WEIGHT_BYTES):
            if columns.start < n:
                rows = slice(per_column * columns.start, per_column * columns.stop)
                part = b.part(slice(None) if self.is_grouped else batches, rows)
                yield Operands(
                    a.part(batches), part, None if bias is None else bias[..., rows], out[batches, :, columns]
                )

    def _by_tokens(self, whole: Operands) -> Iterator[Operands]:
        a, b, bias, out, _ = whole
        (batch, m, _), row_bytes = out.shape, a.row_workspace(self.k)
        if batch * m * row_bytes <= ACTIVATION_BYTES:
            yield whole
            return
        for batches, rows in _slices(batch, m, row_bytes, ACTIVATION_BYTES):
            part = b if self.is_grouped else b.part(batches)
            yield Operands(a.part(batches, rows), part, bias, out[batches, rows], rows.start)


def _as_batches(a: Activations, out: torch.Tensor, batch: int) -> Iterator[tuple[Activations, torch.Tensor]]:
    """Views of ``a`` and ``out`` as ``[batch, M, ...]``. Leading axes join M if they can, or are looped over."""
    tensors = [out, a.data] if a.scales is None else [out, a.data, a.scales]
    if batch == 1:
        try:
            tensors = [x.view(1, -1, x.shape[-1]) for x in tensors]
        except RuntimeError:
            tensors = [x.unsqueeze(-3) for x in tensors]
    leading = tensors[0].shape[:-2]
    for index in itertools.product(*map(range, leading[:-1])):
        result, data, *scales = (x.expand(*leading, -1, -1)[index] for x in tensors)
        yield a._replace(data=data, scales=scales[0] if scales else None), result


def _slices(batch: int, rows: int, row_bytes: int, budget: int) -> Iterator[tuple[slice, slice]]:
    """Parts of the batch and of the rows that each fit the budget, or are a single row."""
    most = budget // row_bytes if row_bytes else batch * rows
    if most < rows:
        most = most // 256 * 256 or most // 8 * 8 or max(most, 1)  # whole tiles, and aligned slices of the output
    group = max(1, most // rows)
    for first, row in itertools.product(range(0, batch, group), range(0, rows, most)):
        yield slice(first, first + group), slice(row, row + most)
