"""The one pass over the activations: a block quantises a token, folds it to e4m3, and estimates its error."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ...._operator import Work
from ...._pdl import launch_pdl, wait_for_inputs
from ...._tensors import VECTOR_BYTES
from ....mx._decode import largest_magnitude
from ....mx._formats import BLOCK, FORMATS, SCALE_BIAS, Format
from ..._groups import TileTable
from ..._operands import Part
from ..._widen import Narrow
from ..packing import SIGNS, pack_e4m3
from .error_model import MAX_EXPONENT, MAX_OUTLIERS, Summary, signal_and_noise
from .flags import LANES, Factors, Flags, Side, launch_flags
from .outliers import block_product, store_products

State = TypeVar("State")
_E4M3 = FORMATS["fp8"]
MAX_KEPT = 1024 * BLOCK  # the values of a row that a block can keep in registers
_LONG_WARPS = 16
_STAGING_BYTES = LANES * 2 * BLOCK  # for each warp
_SPREAD_BYTES = 200 << 10  # of an SM's shared memory


class Workspace(NamedTuple):
    """What the pass writes, with a row for each token of the batch. A row is in e4m3 or bf16 if a tile needs it so."""

    e4m3: fx.Tensor  # bytes, in the order along K that the weights are stored in
    bf16: fx.Tensor  # [1, rows, K]
    factors: fx.Tensor  # [batch, M]
    products: fx.Tensor  # [rows and a tile more, MAX_OUTLIERS]: with the weights' outlier rows, over the factor
    flags: Flags


class Folding(NamedTuple):
    """The static part of a launch."""

    a: Format
    b: Format
    limit: float  # of a token's estimated error
    promotion: int  # the values of K in a partial sum
    tile: tuple[int, int]  # tokens, and rows of weights
    is_long: bool  # whether a row is too long for a block's registers

    def allocate(self, part: Part, table: torch.Tensor | None, work: Work) -> list[torch.Tensor]:
        """The tensors of :class:`Workspace`."""
        out, (batch, m, n, k) = part.out, part.problem[:4]
        return [
            work.empty(out, (batch * m, k), torch.uint8),
            work.empty(out, (1, batch * m, k), torch.bfloat16),
            work.empty(out, (batch, m), torch.float32),
            work.empty(out, (batch * m + self.tile[0], MAX_OUTLIERS), torch.float32),
            work.empty(out, (batch, -(-m // self.tile[0]) if table is None else len(table) - 1), torch.uint8),
            work.empty(out, (len(part.b[0]), -(-n // self.tile[1])), torch.uint8),
            work.empty(out, (2,), torch.int32),
        ]


@flyc.jit
def launch_fold(
    folding: Folding, narrow: Narrow, table: TileTable | None, target: Workspace, row_factors: fx.Tensor,
    columns: fx.Tensor, summary: fx.Tensor, outliers: fx.Tensor, sms: fx.IntLike, widens_all: fx.Boolean | bool = False,
) -> Factors:  # fmt: skip
    """Fill the workspace, given what the scan of the weights found. If it ``widens_all`` tokens, it sets no flags."""
    rows, k = target.e4m3.shape.unpack()
    warps = fx.min(fx.ceildiv(k // BLOCK, LANES), _LONG_WARPS if folding.is_long else LANES)
    # With PDL, blocks crowd onto the first SMs that the kernel before leaves, unless shared memory keeps them apart.
    smem = fx.max(warps * _STAGING_BYTES, fx.Int32(_SPREAD_BYTES // fx.ceildiv(rows, sms)))
    registers = {} if folding.is_long else {"nvvm.maxnreg": 64}
    call = fold_kernel(folding, narrow, table, target, columns, summary, outliers, widens_all)
    launch_pdl(call, grid=rows, block=LANES * warps, smem=smem, value_attrs=registers)
    tokens, weights = map(Side, (target.factors, row_factors), target.flags[:2], folding.tile)
    if not widens_all:
        launch_flags(tokens, weights, target.flags.any_unfolded, table, summary, narrow, target.bf16)
    return Factors(tokens, weights)


class _Block(NamedTuple):
    """One of a token's MX blocks, and what the error model knows of the weights that it meets."""

    number: fx.Int32
    values: fx.Vector  # as bf16
    amax: fx.Float32
    columns: fx.Vector
    allowance: fx.Float32


class _Token:
    """A row's blocks. Each thread keeps one in registers; but a long row is read again for each visit."""

    def __init__(self, read: Callable[[fx.Int32], _Block], blocks: fx.Int32, is_long: bool) -> None:
        self._read, self._blocks, self._kept = read, blocks, None if is_long else read(fx.thread_idx.x)

    @flyc.jit
    def visit(self, step: Callable[[State, _Block], State], state: State) -> State:
        """Whole warps call ``step(state, block)``. Threads past the row's end repeat its last values."""
        if self._kept is not None:
            return step(state, self._kept)
        for first in range(0, self._blocks, fx.block_dim.x):
            state = step(state, self._read(first + fx.thread_idx.x))
        return state


@flyc.kernel
def fold_kernel(
    folding: Folding, narrow: Narrow, table: TileTable | None, target: Workspace, columns: fx.Tensor,
    summary: fx.Tensor, outliers: fx.Tensor, widens_all: fx.Boolean,
) -> None:  # fmt: skip
    row = fx.grid_dim.x - 1 - fx.block_idx.x  # L2 still holds the last rows written, and the GEMM starts with the first
    blocks = fx.Int32(fx.Uint32(target.e4m3.shape[1].unpack()) // BLOCK)
    batch, first = (
        _batch_of(row, fx.Int32(target.factors.shape[1].unpack())),
        BLOCK * fx.min(fx.thread_idx.x, blocks - 1),
    )
    sizes = fx.get_iter(columns[batch, None]).aligned(VECTOR_BYTES)
    if fx.block_idx.x == 0:  # not every block, for they would queue at one slice of L2
        nvvm.prefetch(sizes + first)
        nvvm.prefetch(fx.get_iter(summary) + first // BLOCK)
    wait_for_inputs(*narrow.prefetchable(row, first))
    if row == 0 and fx.thread_idx.x == 0:
        target.flags.counters[0] = target.flags.counters[1] = 0
    if table is not None:
        _, end, batch = table.find_together(row)
        if row >= end:
            return
        sizes = fx.get_iter(columns[batch, None]).aligned(VECTOR_BYTES)
    matrix = Summary.load(summary, batch)

    def read(number: fx.Int32) -> _Block:
        """All its loads are in flight together."""
        place = fx.min(number, blocks - 1)
        weights = (sizes + BLOCK * place).load(fx.T.vec(BLOCK, fx.BFloat16)), matrix.allowance(folding.limit, place)
        (values,) = narrow.to_bf16(row, BLOCK * place)
        return _Block(number, values, fx.Float32(largest_magnitude(values)), *weights)

    token = _Token(read, blocks, folding.is_long)
    amax = _reduce_block(token.visit(lambda most, block: fx.max(most, block.amax), fx.Float32(0)), "max")
    exponent = _factor_exponent(amax)
    inverse = (2 * SCALE_BIAS - exponent << 23).bitcast(fx.Float32)

    def add_slack(slack: fx.Float32, block: _Block) -> fx.Float32:
        """The noise that the signal allows, less the noise."""
        folded, static = block.values * fx.BFloat16(inverse), (folding.a, folding.b, folding.promotion)
        signal, noise = signal_and_noise(folded, block.amax * inverse, block.columns, *static)
        return slack + (block.number < blocks).select(block.allowance * signal - noise, 0.0)

    def store_e4m3(_: None, block: _Block) -> None:
        codes = _to_e4m3(block.values * fx.BFloat16(inverse))
        _store_blocks(target.e4m3[row, None], block.number, codes, is_last=False)

    def store_bf16(_: None, block: _Block) -> None:
        _store_blocks(target.bf16[0, row, None], block.number, block.values, is_last=not folding.is_long)

    def multiply(outlier: fx.IntLike) -> fx.Float32:
        def add(total: fx.Float32, block: _Block) -> fx.Float32:
            place = fx.min(block.number, blocks - 1)
            product = block_product(block.values, outliers[batch, outlier, None], place, blocks, folding.b)
            return total + (block.number < blocks).select(product, 0.0)

        return token.visit(add, fx.Float32(0)) * inverse

    slack = _reduce_block(token.visit(add_slack, fx.Float32(0)), "add")
    folds = (slack >= 0) & fx.isfinite(slack) & (amax * inverse <= _E4M3.largest)
    if fx.thread_idx.x == 0:
        fx.get_iter(target.factors)[row] = folds.select((exponent << 23).bitcast(fx.Float32), -1.0)
    if folds:
        token.visit(store_e4m3, None)
    if ~(folds & matrix.all_tiles_fold) | widens_all:
        token.visit(store_bf16, None)
    if folds & (matrix.outliers > 0):
        store_products(matrix.outliers, multiply, target.products[row, None])


@flyc.jit
def _store_blocks(row: fx.Tensor, block: fx.Int32, values: fx.Vector, is_last: bool) -> None:
    """A warp's blocks change hands in shared memory, so that each store is contiguous. Strided ones took far longer."""
    width, lane = 8 * VECTOR_BYTES // values.dtype.width, fx.lane_id()
    staging = fx.get_dyn_shared(fx.Uint8) + (fx.thread_idx.x - lane) * (_STAGING_BYTES // LANES)
    pieces, start = BLOCK // width, fx.recast_iter(values.dtype, staging).aligned(VECTOR_BYTES)
    swizzle = fx.Swizzle(2, width.bit_length() - 1, 3)
    staged = start.view(fx.make_composed_layout(swizzle, fx.make_layout((width, pieces * LANES))))
    for i in fx.range_constexpr(pieces):
        staged[None, pieces * lane + i].store(values[i * width : (i + 1) * width])
    fx.warp_barrier()
    for i in fx.range_constexpr(pieces):
        piece, k = staged[None, LANES * i + lane].load(), BLOCK * (block - lane) + width * (LANES * i + lane)
        if k < row.shape[0]:
            (fx.get_iter(row) + k).aligned(VECTOR_BYTES).store(piece)
    if not is_last:
        fx.warp_barrier()


@flyc.jit
def _batch_of(row: fx.Int32, m: fx.Int32) -> fx.Int32:
    return fx.Int32(0) if row < m else fx.Int32(fx.Uint32(row) // fx.Uint32(m))


def _factor_exponent(amax: fx.Float32) -> fx.Int32:
    """As a biased exponent, the smallest power of two over which ``amax`` fits e4m3, within the factors' range."""
    needed = (amax.bitcast(fx.Int32) + 0x1FFFFF >> 23) - _E4M3.emax  # a significand over 1.75 carries
    return fx.min(fx.max(needed, SCALE_BIAS - MAX_EXPONENT), SCALE_BIAS + MAX_EXPONENT)


def _to_e4m3(values: fx.Vector) -> fx.Vector:
    """Of each 16 values, the bf16 instruction gives thread q pairs q and q + 4; the fp8 one gives it word q."""
    pairs, placed = values.bitcast(fx.Int32), (values * fx.BFloat16(2.0 ** (_E4M3.bias - 127))).bitcast(fx.Int32)
    words = []
    for q in (0, 1, 2, 3, 8, 9, 10, 11):
        signs = nvvm.byte_permute(pairs[q], pairs[q + 4], 0x7531) & SIGNS
        words.append(pack_e4m3(placed[q], placed[q + 4]) | signs)
    return fx.Vector.from_elements(words).bitcast(fx.Uint8)


@flyc.jit
def _reduce_block(value: fx.Float32, op: str) -> fx.Float32:
    """Over all threads. Zero must change nothing."""
    value, shared = fx.coop.warp_reduce(value, op), fx.make_smem_tensor(LANES, fx.Float32)
    if fx.lane_id() == 0:
        shared[fx.thread_idx.x // LANES] = value
    fx.barrier()
    return fx.coop.warp_reduce(shared[fx.lane_id()] if fx.lane_id() < fx.block_dim.x // LANES else fx.Float32(0), op)
