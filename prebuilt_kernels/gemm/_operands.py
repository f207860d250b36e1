"""The operands of a product as the launchers see them: flat tensors, with the batch first."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl.expr as fx

from .._operator import Work
from .._tensors import has_aligned_rows, with_aligned_rows
from ._activation import Activation
from ._config import Problem
from ._groups import Groups


def _is_dense(x: torch.Tensor) -> bool:
    return x.is_contiguous() and has_aligned_rows(x)


class Activations(NamedTuple):
    """An MX matrix; or with no scales a float one, which is to be quantised if it has a format."""

    data: torch.Tensor
    scales: torch.Tensor | None
    format: str | None
    sources: torch.Tensor | None = None  # each row's place in data, if A is gathered. Only Hopper's passes do that

    def row_workspace(self, k: int) -> int:
        """An upper bound on the bytes for a row: widened, quantised or folded, and copied if it is not dense."""
        made = 3 * k + k // 32 + 36 if self.format else 4 * k if self.data.dtype == torch.float16 else 0
        return made + (0 if _is_dense(self.data) else k * self.data.element_size())

    def part(self, batches: slice, rows: slice = slice(None)) -> Activations:
        if self.sources is not None:
            return self._replace(sources=self.sources[rows])
        scales = None if self.scales is None else self.scales[batches, rows]
        return Activations(self.data[batches, rows], scales, self.format)

    def flat(self) -> Activations:
        """As ``[batch * M, ...]``, with aligned rows."""
        scales = None if self.scales is None else self.scales.flatten(0, 1)
        return self._replace(data=with_aligned_rows(self.data.flatten(0, 1)), scales=scales)


class Plain(NamedTuple):
    """Weights as an ``MXTensor`` stores them."""

    data: torch.Tensor
    scales: torch.Tensor

    def row_workspace(self) -> int:
        """An upper bound on the bytes for a row: packed, and copied if it is not dense."""
        copies = 1 + (not (_is_dense(self.data) and self.scales.is_contiguous()))
        return copies * (self.data.shape[2] + self.scales.shape[2] + 104)

    def part(self, batches: slice, rows: slice = slice(None)) -> Plain:
        return Plain(self.data[batches, rows], self.scales[batches, rows])


class Packed(NamedTuple):
    """Weights in Hopper's layout."""

    tiles: torch.Tensor  # uint8 [batch, atoms, bytes / 128, 128]
    factors: torch.Tensor  # f32 [batch, N]: negative if a row needs bf16, NaN if it holds one, or an outlier's number
    columns: torch.Tensor  # bf16 [batch, K], and
    summary: torch.Tensor  # f32 [batch, 2 + K / 32]: what the error model knows of the weights
    outliers: torch.Tensor  # uint8 [batch, 8, bytes]: copies of the rows that do not fold, if they are so few

    def part(self, batches: slice) -> Packed:
        return Packed(*(x[batches] for x in self))


class Shuffled(NamedTuple):
    """Weights in gfx950's layout, which the kernels on ``mma.sync`` and MFMA also read."""

    data: torch.Tensor
    scales: torch.Tensor

    def part(self, batches: slice) -> Shuffled:
        return Shuffled(self.data[batches], self.scales[batches])


Weights = Plain | Packed | Shuffled


class Part(NamedTuple):
    """One launch of a product: ``out[batch, M, N] = activation(a @ b.T + bias)``. ``a`` is flat; nothing is empty."""

    problem: Problem
    a: Activations
    b: Weights
    bias: torch.Tensor | None  # [N], or with groups [matrices, N]
    out: torch.Tensor
    sms: int
    activation: Activation | None
    groups: Groups | None  # with which the batch is 1
    first_row: int

    def tile_table(self, tile_m: int, work: Work) -> torch.Tensor | None:
        rows = range(self.first_row, self.first_row + self.problem.m)
        return None if self.groups is None else self.groups.table(rows, tile_m, work)


def in_batches(matrix: fx.Tensor, batch: fx.IntLike) -> fx.Tensor:
    """A traced ``[batch * rows, columns]`` as ``[batch, rows, columns]``."""
    (total, columns), (step, unit) = matrix.shape.unpack(), matrix.stride.unpack()
    rows = total // batch
    return fx.make_view(
        fx.get_iter(matrix), fx.make_layout((batch, rows, columns), (fx.Int64(rows) * step, step, unit))
    )
