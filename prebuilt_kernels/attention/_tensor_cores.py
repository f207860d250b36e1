"""A warp's pass over its keys on NVIDIA's tensor cores, fed by a ring of asynchronous copies.

The heads are the rows of both MMAs, so the logits come out of the first just as the second takes its weights. A quad of
lanes holds head ``lane // 4``. Each warp has a ring of its own, so no warp ever waits for another.
An fp8 cache is widened to f16 in registers, which is exact.
"""

from __future__ import annotations

import functools
import math
from operator import add
from typing import Any, NamedTuple

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ._config import TILE, Plan
from ._operands import Inputs, Piece, Tile, look_up
from ._softmax import LOWEST, Sums, across, advance, exp2, logit_function

_CHUNK, _LINE = 16, 128  # bytes: of a copy or a matrix's row, and of all banks
_QUAD = 4


class _Stage(NamedTuple):
    """A tile of keys and a tile of values in shared memory, each in swizzled panels of one line or less."""

    base: Any
    row_bytes: int

    @property
    def _width(self) -> int:
        return min(self.row_bytes, _LINE)

    def _chunk(self, side: int, token: Any, byte: int, lane_byte: Any) -> Any:
        panel, byte = divmod(side * self.row_bytes + byte, self._width)
        swizzle = fx.Swizzle((self._width // _CHUNK).bit_length() - 1, 4, 3)
        start = self.base + swizzle(token * self._width + byte + lane_byte)
        return (start.aligned(_CHUNK) + panel * TILE * self._width).view(fx.make_layout(_CHUNK, 1))

    def fetch(self, tile: Tile) -> None:
        """Neighbouring lanes copy a whole line of a row."""
        atom, lanes = fx.make_copy_atom(nvvm.CpAsync(8 * _CHUNK), fx.Uint8), self._width // _CHUNK
        row, chunk = divmod(fx.lane_id(), lanes)
        for side in range(2):
            for token in (first + row for first in range(0, TILE, 32 // lanes)):
                source = tile.row(side, token, chunk * _CHUNK)
                for byte in range(0, self.row_bytes, self._width):
                    target = self._chunk(side, token, byte, chunk * _CHUNK)
                    fx.copy(atom, (source + byte).view(target.layout), target, evict_first=True)

    def _matrices(self, side: int, token: Any, chunk: Any) -> list[Any]:
        """Four words for each two chunks of the rows."""
        atom, words = fx.make_copy_atom(nvvm.LdMatrix(4, transpose=side == 1), fx.Uint8), []
        for byte in range(0, self.row_bytes, 2 * _CHUNK):
            fragment = fx.make_rmem_tensor(_CHUNK, fx.Uint8)
            fx.copy_atom_call(atom, self._chunk(side, token, byte, chunk * _CHUNK), fragment)
            words.append(list(fragment.load().bitcast(fx.Int32)))
        return words

    def keys(self, narrow: bool) -> list[Any]:
        """For each 16 columns, the B operands of the first 8 tokens and of the last 8."""
        lane = fx.lane_id()
        loaded = self._matrices(0, lane % 8 + lane // 16 * 8, lane // 8 % 2)
        if narrow:
            return [(_widen(words[i]), _widen(words[i + 2])) for words in loaded for i in range(2)]
        return [(words[:2], words[2:]) for words in loaded]

    def values(self, narrow: bool) -> list[Any]:
        """The B operands of 8 columns each. Those of fp8 come in twos: the even columns of 16, then the odd."""
        lane = fx.lane_id()
        chunks = [words[i : i + 2] for words in self._matrices(1, lane % 16, lane // 16) for i in (0, 2)]
        if not narrow:
            return chunks
        widened = ([_widen(nvvm.byte_permute(word, 0, 0x3120)) for word in chunk] for chunk in chunks)
        return [operand for early, late in widened for operand in zip(early, late, strict=True)]


def make_ring(plan: Plan, inputs: Inputs) -> Any:
    """The warp's stages, as ``(bytes, stages)``."""
    stage_bytes = 2 * TILE * plan.dim * inputs.k.dtype.width // 8
    return fx.make_smem_tensor((stage_bytes, plan.stages, plan.warps), fx.Uint8)[None, None, fx.warp_idx()]


def _widen(word: Any) -> list[Any]:
    """Four e4m3 values as two words of f16."""
    values = fx.Vector.from_elements([word]).bitcast(fx.Float8E4M3FN)
    wide = nvvm.widen_e4m3(values) if flyc.get_backend().target.sm >= 89 else values.to(fx.Float16)
    return list(wide.bitcast(fx.Int32))


def _held(values: Any) -> Any:
    vector = fx.Vector.from_elements(values)
    fragment = fx.make_rmem_tensor(len(vector), vector.dtype)
    fragment.store(vector)
    return fragment


def _mma(dtype: Any, upper: Any, lower: Any, b: Any, sums: Any) -> None:
    """``upper`` and ``lower`` are two words each: the first 8 rows of A, and the last 8."""
    a = _held([upper[0], lower[0], upper[1], lower[1]])
    fx.mma_atom_call(fx.make_mma_atom(nvvm.MmaSync(dtype)), sums, a, _held(b), sums)


def _query(row: Any, dim: int, narrow: bool) -> tuple[Any, Any]:
    """The words of a query in the order of the keys' columns, and the factor that undoes its scaling."""
    member = fx.lane_id() % _QUAD
    if not narrow:
        return tuple((row + 2 * member + first).load(fx.Int32) for first in range(0, dim, 8)), 1.0
    runs = [(row + 4 * member + first).load(fx.T.vec(4, row.dtype)).to(fx.Float32) for first in range(0, dim, 16)]
    # A power of two brings the largest element to 2^14, so that a bf16 query fits f16.
    largest = across(functools.reduce(fx.maxnumf, map(abs, runs)).reduce("max"), fx.maxnumf, 1, _QUAD)
    exponent = fx.max(largest.bitcast(fx.Int32) >> 23, 15) - 14
    up, down = ((biased << 23).bitcast(fx.Float32) for biased in (254 - exponent, exponent))
    return tuple(word for run in runs for word in (run * up).to(fx.Float16).bitcast(fx.Int32)), down


class _Heads:
    """The running softmax of 8 heads. What changes is in fragments.

    They fill only half the rows of an MMA. So that no registers are spent on padding, the lower half holds the same
    heads again, for every other step along the columns.
    """

    def __init__(self, dim: int, inputs: Inputs, piece: Piece, first: int) -> None:
        self._narrow, self._head = inputs.k.dtype.width == 8, first + fx.lane_id() // _QUAD
        self._dtype = fx.Float16 if self._narrow else inputs.k.dtype
        self._query, factor = _query(piece.query(inputs, self._head), dim, self._narrow)
        self._logit = logit_function(inputs, piece, factor)
        self._peak, self._total = _held([fx.Float32(LOWEST)]), _held([fx.Float32(0)])
        self._sums = fx.make_rmem_tensor((4, dim // 16), fx.Float32)
        self._sums.fill(0)

    def weigh(self, keys: list[Any], tokens: Any) -> list[Any]:
        """The weights of a tile, of which only so many tokens count, as two words."""
        products = fx.make_rmem_tensor((4, 2, 2), fx.Float32)  # by the step's parity, and the half of the tokens
        products.fill(0)
        for step, halves in enumerate(keys):
            words = self._query[step // 2 * 4 :]
            for half, b in enumerate(halves):
                _mma(self._dtype, words[:2], words[2:4], b, products[None, step % 2, half])
        left = tokens - fx.lane_id() % _QUAD * 2
        logits = [
            (8 * half + i < left).select(self._logit(products[i, 0, half] + products[2 + i, 1, half]), -math.inf)
            for half in range(2)
            for i in range(2)
        ]
        highest = across(functools.reduce(fx.maxnumf, logits), fx.maxnumf, 1, _QUAD)
        self._peak[0], shrink = advance(self._peak[0], highest)
        weights = fx.Vector.from_elements([exp2(logit - self._peak[0]) for logit in logits])
        self._total[0] = self._total[0] * shrink + weights.reduce("add")
        self._sums.store(self._sums.load() * shrink)
        return list(weights.to(self._dtype).bitcast(fx.Int32))

    def gather(self, weights: list[Any], values: list[Any]) -> None:
        zeros = [fx.Int32(0)] * 2
        for step, b in enumerate(values):
            upper, lower = (zeros, weights) if step % 2 else (weights, zeros)
            _mma(self._dtype, upper, lower, b, self._sums[None, step // 2])

    def result(self) -> Sums:
        held, member = self._sums.load(), fx.lane_id() % _QUAD
        order = (0, 2, 1, 3) if self._narrow else (0, 1)
        runs = [
            (_QUAD * first + len(order) * member, fx.Vector.from_elements([held[first + i] for i in order]))
            for first in range(0, len(held), len(order))
        ]
        return Sums(self._head, self._peak[0], across(self._total[0], add, 1, _QUAD), runs, True)


@flyc.jit
def attend(ring: Any, plan: Plan, inputs: Inputs, piece: Piece) -> list[Sums]:
    """Each step fetches one tile and absorbs an earlier one. Pages are looked up a step before their tile's fetch."""

    def stage(first: Any) -> _Stage:
        number = fx.Int32(fx.Uint32(first - piece.start) // TILE % plan.stages)
        return _Stage(fx.get_iter(ring[None, number]), plan.dim * inputs.k.dtype.width // 8)

    place, lead = look_up(inputs, piece, piece.start), (plan.stages - 1) * TILE
    octets = tuple(_Heads(plan.dim, inputs, piece, first) for first in fx.range_constexpr(0, plan.heads, 8))
    narrow = inputs.k.dtype.width == 8
    for first in range(piece.start - lead, piece.end, TILE):
        if first + lead < piece.end:
            tile, place = Tile.at(inputs, piece, place), look_up(inputs, piece, first + lead + TILE)
            stage(first + lead).fetch(tile)
        nvvm.cp_async_commit()
        if first >= piece.start:
            nvvm.cp_async_wait(plan.stages - 1)
            fx.warp_barrier()
            keys = stage(first).keys(narrow)
            weights = [heads.weigh(keys, piece.end - first) for heads in octets]
            values = stage(first).values(narrow)
            for heads, words in zip(octets, weights, strict=True):
                heads.gather(words, values)
            fx.warp_barrier()  # the next fetch overwrites this stage
    return [heads.result() for heads in octets]
