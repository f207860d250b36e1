"""Copying each token to a row for each of its experts, sorted by expert; and summing the experts' results back.

A *pair* is a token and one of its k slots. The sort is a stable counting sort, so every run gives the same order.
"""

from __future__ import annotations

from typing import NamedTuple

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._operator import Work
from .._pdl import launch_pdl, wait_for_inputs
from .._tensors import VECTOR_BYTES, has_aligned_rows, with_aligned_rows
from ..gemm._groups import Groups

_CHUNK = 256  # pairs that a block ranks
_FEW_PAIRS = 1024  # so few that each token's block can count them all, which saves two launches
_THREADS, _MAX_THREADS = 128, 1024
_SLOTS = 4  # whose rows a thread loads at once


class Permuted(NamedTuple):
    """A row for each pair, sorted by expert: ``rows[sources]``, or just ``rows``. Those of no pair stay unwritten."""

    rows: torch.Tensor
    sources: torch.Tensor | None
    positions: torch.Tensor | None  # of each pair among them, or -1. A single token's is its slot
    groups: Groups


def permute(x: torch.Tensor, ids: torch.Tensor, experts: int, copies: bool, work: Work) -> Permuted:
    """Unless it ``copies`` the tokens, it only lists them, for a product that gathers."""
    pairs, x = ids.numel(), with_aligned_rows(x)
    if len(x) == 1:  # each slot is a group of its own, and nothing needs sorting or copying
        return Permuted(x.expand(pairs, -1), None, None, Groups(ids[0], experts, pairs, by_row=True))
    target = work.empty(x, (pairs, x.shape[1]), x.dtype) if copies else work.empty(x, (pairs,), torch.int32)
    positions, ends = (work.empty(x, shape, torch.int32) for shape in [tuple(ids.shape), (experts,)])
    ranks = counts = None
    if pairs > _FEW_PAIRS:
        ranks, counts = (work.empty(x, shape, torch.int32) for shape in [(pairs,), (-(-pairs // _CHUNK), experts)])
    work.call(_launch_permute, x if copies else None, ids, target, positions, ends, ranks, counts)
    rows, sources = (target, None) if copies else (x, target)
    return Permuted(rows, sources, positions, Groups(ends, experts, pairs))


@flyc.jit
def _launch_permute(
    x: fx.Tensor | None, ids: fx.Tensor, target: fx.Tensor, positions: fx.Tensor, ends: fx.Tensor,
    ranks: fx.Tensor | None, counts: fx.Tensor | None,
) -> None:  # fmt: skip
    lanes = fx.num_warp_threads()
    if counts is not None:
        launch_pdl(rank_kernel(ids, ranks, counts), grid=counts.shape[0].unpack(), block=_CHUNK)
        launch_pdl(scan_kernel(counts, ends), grid=ends.shape[0].unpack(), block=lanes)
    threads: fx.IntLike = _CHUNK if counts is None else lanes
    if x is not None:
        row_bytes = x.shape[1].unpack() * (x.dtype.width // 8)
        threads = fx.min(fx.ceildiv(row_bytes, VECTOR_BYTES * lanes) * lanes, _MAX_THREADS)
    call = gather_kernel(x, ids, ranks, counts, ends, target, positions)
    launch_pdl(call, grid=ids.shape[0].unpack(), block=threads)


def _expert_of(ids: fx.Tensor, pair: fx.IntLike, experts: fx.Int32) -> fx.Int32:
    """An id that is skipped becomes ``experts``, and so sorts last."""
    expert = ids[divmod(pair, ids.shape[1].unpack())]
    return fx.Int32(fx.where((expert >= 0) & (expert < experts), expert, experts))


@flyc.kernel
def rank_kernel(ids: fx.Tensor, ranks: fx.Tensor, counts: fx.Tensor) -> None:
    """A pair's rank among its expert's in its chunk; and for each expert, the chunk's pairs of it or of a lower one."""
    chunk, thread, experts = fx.block_idx.x, fx.thread_idx.x, fx.Int32(counts.shape[1].unpack())
    pair, pairs, shared = (
        chunk * _CHUNK + thread,
        ranks.shape[0].unpack(),
        fx.make_smem_tensor((8, _CHUNK // 8), fx.Int32),
    )
    wait_for_inputs()
    shared[thread] = mine = _expert_of(ids, pair, experts) if pair < pairs else experts
    fx.barrier()
    rank, numbers = fx.Int32(0), fx.Vector.from_elements(range(8), fx.Int32)
    for i in range(fx.ceildiv(thread, 8)):
        rank += ((shared[None, i].load() == mine) & (numbers + 8 * i < thread)).to(fx.Int32).reduce("add")
    if pair < pairs:
        ranks[pair] = rank
    for expert in range(thread, experts, _CHUNK):
        count = fx.Int32(0)
        for i in range(_CHUNK // 8):
            count += (shared[None, i].load() <= expert).to(fx.Int32).reduce("add")
        counts[chunk, expert] = count


@flyc.kernel
def scan_kernel(counts: fx.Tensor, ends: fx.Tensor) -> None:
    """A warp replaces an expert's counts by their sums over the chunks before. Their total is its group's end."""
    expert, chunks, total = fx.block_idx.x, counts.shape[0].unpack(), fx.Int32(0)
    wait_for_inputs()
    for base in range(0, chunks, fx.num_warp_threads()):
        chunk = base + fx.thread_idx.x
        count = counts[chunk, expert] if chunk < chunks else fx.Int32(0)
        _, before, added = fx.coop.warp_scan_with_aggregate(count, "add", init=total)
        if chunk < chunks:
            counts[chunk, expert] = before
        total += added
    if fx.thread_idx.x == 0:
        ends[expert] = total


@flyc.kernel
def gather_kernel(
    x: fx.Tensor | None, ids: fx.Tensor, ranks: fx.Tensor | None, counts: fx.Tensor | None, ends: fx.Tensor,
    target: fx.Tensor, positions: fx.Tensor,
) -> None:  # fmt: skip
    """A block finds the positions of a token's pairs, and copies the token to them; or with no ``x``, its number."""
    token, k = fx.block_idx.x, positions.shape[1].unpack()
    source = None if x is None else _vectors(x[token, None])
    wait_for_inputs(*([] if source is None else [fx.get_iter(source[None, fx.thread_idx.x])]))
    if ranks is None or counts is None:
        _place_by_counting(ids, ends, positions)
    else:
        _place_by_ranks(ids, ranks, counts, ends, positions)
    fx.barrier()
    if source is None:
        for slot in range(fx.thread_idx.x, k, fx.block_dim.x):
            if (position := positions[token, slot]) >= 0:
                target[position] = token
    else:
        for i in range(fx.thread_idx.x, source.shape[1].unpack(), fx.block_dim.x):
            values = source[None, i].load()
            for slot in range(k):
                if (position := positions[token, slot]) >= 0:
                    _vectors(target[position, None])[None, i].store(values)


@flyc.jit
def _place_by_ranks(ids: fx.Tensor, ranks: fx.Tensor, counts: fx.Tensor, ends: fx.Tensor, positions: fx.Tensor) -> None:
    token, k, experts = fx.block_idx.x, ids.shape[1].unpack(), fx.Int32(ends.shape[0].unpack())
    for slot in range(fx.thread_idx.x, k, fx.block_dim.x):
        pair, position = token * k + slot, fx.Int32(-1)
        expert, chunk = _expert_of(ids, pair, experts), pair // _CHUNK
        if expert < experts:
            position = ranks[pair] + counts[chunk, expert]
            if expert > 0:  # and the lower experts' pairs in this chunk and in later ones
                position += ends[expert - 1] - counts[chunk, expert - 1]
        positions[token, slot] = position


@flyc.jit
def _place_by_counting(ids: fx.Tensor, ends: fx.Tensor, positions: fx.Tensor) -> None:
    """A warp counts the pairs that sort before one of the token's. The blocks also share out the groups' ends."""
    token, (tokens, k), experts = fx.block_idx.x, ids.shape.unpack(), fx.Int32(ends.shape[0].unpack())
    lanes, shared = fx.num_warp_threads(), fx.make_smem_tensor(_FEW_PAIRS, fx.Int32)
    for pair in range(fx.thread_idx.x, tokens * k, fx.block_dim.x):
        shared[pair] = _expert_of(ids, pair, experts)
    fx.barrier()
    for job in range(fx.warp_idx(), k + fx.ceildiv(fx.max(experts - token, 0), tokens), fx.block_dim.x // lanes):
        is_pair, count = job < k, fx.Int32(0)
        pair = token * k + job if is_pair else tokens * k
        expert = shared[pair] if is_pair else fx.Int32(token + (job - k) * tokens)
        for other in range(fx.lane_id(), tokens * k, lanes):
            count += fx.Int32(shared[other] < expert + fx.Int32(other < pair))
        count = fx.coop.warp_reduce(count, "add")
        if is_pair and fx.lane_id() == 0:
            positions[token, job] = fx.where(expert < experts, count, -1)
        elif fx.lane_id() == 0:
            ends[expert] = count


def _vectors(row: fx.Tensor, is_aligned: bool = True) -> fx.Tensor:
    """A row as (value, vector of 16 bytes)."""
    width = 8 * VECTOR_BYTES // row.dtype.width
    pointer, step = (
        (fx.get_iter(row).aligned(VECTOR_BYTES), 1) if is_aligned else (fx.get_iter(row), row.stride.unpack())
    )
    return pointer.view(fx.make_layout((width, fx.size(row).unpack() // width), (step, width * step)))


def unpermute(
    rows: torch.Tensor, ids: torch.Tensor, permuted: Permuted, weights: torch.Tensor, out: torch.Tensor, work: Work
) -> None:
    """``out[token] = sum(weights[token, slot] * rows[position])``, in f32 and in the slots' order."""
    is_single, experts = permuted.positions is None, permuted.groups.matrices
    routing = (ids, experts) if is_single else (permuted.positions, None)
    work.call(_launch_unpermute, rows, *routing, weights, out, has_aligned_rows(out))


@flyc.jit
def _launch_unpermute(
    rows: fx.Tensor, routing: fx.Tensor, experts: int | None, weights: fx.Tensor, out: fx.Tensor,
    is_aligned: fx.Constexpr[bool],
) -> None:  # fmt: skip
    tokens, hidden = out.shape.unpack()
    grid = tokens, fx.ceildiv(hidden, _THREADS * 8 * VECTOR_BYTES // out.dtype.width)
    launch_pdl(weighted_sum_kernel(rows, routing, experts, weights, out, is_aligned), grid=grid, block=_THREADS)


@flyc.kernel
def weighted_sum_kernel(
    rows: fx.Tensor, routing: fx.Tensor, experts: fx.Int32 | None, weights: fx.Tensor, out: fx.Tensor, is_aligned: bool
) -> None:
    """``routing`` has the pairs' positions; or with ``experts``, the ids of a single token."""
    token, i, k = fx.block_idx.x, fx.block_idx.y * _THREADS + fx.thread_idx.x, fx.Int32(routing.shape[1].unpack())
    target = _vectors(out[token, None], is_aligned)

    def term(slot: fx.IntLike) -> fx.Vector:
        """With no branch, so that the loads of several slots are in flight together."""
        place = fx.min(slot, k - 1)
        position = routing[token, place] if experts is None else place
        is_used = position >= 0 if experts is None else _expert_of(routing, place, experts) < experts
        values = _vectors(rows[fx.max(position, 0), None])[None, i].load().to(fx.Float32)
        return fx.where(is_used & (slot < k), values * fx.Float32(weights[token, place]), 0.0)

    wait_for_inputs()
    if i < target.shape[1]:
        acc = fx.full(fx.size(target.shape[0]), 0, fx.Float32)
        for first in range(0, k, _SLOTS):
            acc = sum([term(first + slot) for slot in range(_SLOTS)], acc)
        target[None, i].store(acc)
