"""Turning activations into bf16, exactly, for the tensor cores."""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._operator import Work
from .._pdl import launch_pdl, wait_for_inputs
from .._tensors import VECTOR_BYTES
from ..mx._decode import HALF, decode, first_byte, load_codes, power_of_two
from ..mx._formats import BLOCK, FORMATS, Format
from ..mx._quantize import load_floats, round_to_format
from ._operands import Part

_THREADS = 256


class Narrow(NamedTuple):
    """A traced matrix that is not yet bf16: an MX one, floats to round to a format, or with no format Float16."""

    data: fx.Tensor
    scales: fx.Tensor | None
    form: Format | None
    sources: fx.Tensor | None = None  # each row's place in data, if the matrix is gathered

    @property
    def terms(self) -> int:
        """A Float16 has more digits than a bf16, so it becomes two terms that add up to it."""
        return 1 if self.form else 2

    @property
    def piece(self) -> int:
        """The values that a thread widens at a time: one store's worth, unless those do not fill whole words."""
        return HALF if self.scales is not None and self.form == FORMATS["fp6"] else VECTOR_BYTES // 2

    def pointers(self, row: fx.IntLike, first: fx.IntLike) -> list[fx.Pointer]:
        """To what :meth:`to_bf16` reads."""
        if self.sources is not None:  # the entry of a row of no group is unwritten
            row = fx.Int32(fx.min(fx.Uint32(self.sources[row]), fx.Uint32(self.data.shape[0].unpack() - 1)))
        if self.form is None or self.scales is None:
            return [fx.get_iter(self.data[row, None]) + first]
        codes, scales = fx.get_iter(self.data[row, None]), self.scales[row, None]
        block = fx.Int32(fx.Uint32(first) // BLOCK)
        return [codes + first_byte(first, self.form), fx.get_iter(scales) + fx.crd2idx(block, scales.layout)]

    def prefetchable(self, row: fx.IntLike, first: fx.IntLike) -> list[fx.Pointer]:
        """Those of :meth:`pointers` that are known before the kernel ahead has ended."""
        return self.pointers(row, first) if self.sources is None else []

    def to_bf16(self, row: fx.IntLike, first: fx.IntLike, count: int = BLOCK) -> list[fx.Vector]:
        """The terms of a block, or of a :attr:`piece`. For pieces the whole warp calls this, with adjacent ones."""
        source, *scale = self.pointers(row, first)
        if self.form is None:
            values = load_floats(source, count)
            high = values.to(fx.BFloat16)
            return [high, fx.isfinite(values).select(values - high, 0.0).to(fx.BFloat16)]
        if not scale:
            return [round_to_format(source, count, self.form)]
        words, power = load_codes(source, count, self.form), power_of_two(scale[0].load())
        return [decode(words, self.form) * power]


def empty_bf16(part: Part, work: Work) -> torch.Tensor | None:
    """Room for the widened A, ``[terms, batch * M, K]``, unless it is bf16 already."""
    problem = part.problem
    shape = problem.terms, problem.batch * problem.m, problem.k
    return None if problem.a == "bf16" else work.empty(part.out, shape, torch.bfloat16)


def widened(narrow: Narrow, wide: fx.Tensor | None, batch: fx.IntLike) -> fx.Tensor:
    """Launch the widening into ``wide``, if there is one, and return A as bf16 (M, K, terms * batch)."""
    if wide is None:
        return batch_last(narrow.data, batch)
    _, rows, k = wide.shape.unpack()
    launch_pdl(widen_kernel(narrow, wide), grid=fx.ceildiv(rows * (k // narrow.piece), _THREADS), block=_THREADS)
    return batch_last(wide[0, None, None], batch, narrow.terms)


def batch_last(matrix: fx.Tensor, batch: fx.IntLike, terms: int = 1) -> fx.Tensor:
    """``[batch * M, K]``, and the terms that follow it, as (M, K, terms * batch)."""
    (total, k), step = matrix.shape.unpack(), matrix.stride[0].unpack()
    m = total // batch
    return fx.get_iter(matrix).view(fx.make_layout((m, k, terms * batch), (step, 1, fx.Int64(m) * step)))


@flyc.kernel
def widen_kernel(narrow: Narrow, wide: fx.Tensor) -> None:
    _, rows, k = wide.shape.unpack()
    index = clamp_piece(narrow, fx.block_idx.x * _THREADS + fx.thread_idx.x, rows * (k // narrow.piece))
    row, piece = map(fx.Int32, divmod(fx.Uint32(index), fx.Uint32(k // narrow.piece)))
    wait_for_inputs(*narrow.prefetchable(row, narrow.piece * piece))
    widen_pieces(narrow, wide, row, piece)


def clamp_piece(narrow: Narrow, piece: fx.Int32, pieces: fx.Int32) -> fx.Int32:
    """Threads past the end do the last block again."""
    per_block = BLOCK // narrow.piece
    return fx.min(piece, pieces - per_block + (piece & per_block - 1))


def widen_pieces(narrow: Narrow, wide: fx.Tensor, row: fx.Int32, *pieces: fx.Int32) -> None:
    """All are loaded before any is stored."""
    widened = [narrow.to_bf16(row, narrow.piece * piece, narrow.piece) for piece in pieces]
    for piece, terms in zip(pieces, widened, strict=True):
        for term, values in enumerate(terms):
            (fx.get_iter(wide[term, row, None]) + narrow.piece * piece).aligned(VECTOR_BYTES).store(values)
