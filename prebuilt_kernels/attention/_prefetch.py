"""Starting a share's first tiles on their way to L2 while the kernel before is still ending.

That kernel may yet write the lengths and the table, so what is read of them here is a guess. A wrong one costs nothing
but the gain: it is clamped, and it is used only to prefetch.
"""

from __future__ import annotations

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import nvvm

from ._config import TILE, Plan
from ._division import find_share, read_request
from ._operands import Inputs, Piece, Tile, look_up

_LINE = 128
_BLOCK_BYTES = 192 << 10  # half an H100's L2, over all its multiprocessors
_MOST_TILES = 4


class _Guess:
    """A tensor that is read atomically, which also keeps the old values out of L1."""

    def __init__(self, tensor: Any) -> None:
        self._tensor = tensor

    def __getitem__(self, index: Any) -> Any:
        pointer = fx.get_iter(self._tensor) + fx.crd2idx(index, self._tensor.layout)
        return fx.atomic_load(pointer, syncscope=fx.SyncScope.Agent)


@flyc.jit
def prefetch_share(plan: Plan, inputs: Inputs, share: Any, shares: Any, kv_head: Any) -> None:
    lengths, table = (None if x is None else _Guess(x) for x in (inputs.lengths, inputs.table))
    guess = inputs._replace(lengths=lengths, table=table)
    batch, row_bytes = inputs.q.shape[0].unpack(), plan.dim * inputs.k.dtype.width // 8
    tiles = min(max(_BLOCK_BYTES // (plan.warps * 2 * TILE * row_bytes), 1), _MOST_TILES)
    size, number, at = find_share(guess, share, shares)
    while number < batch:
        request = read_request(guess, number)
        if at + request.units > share * size:
            start, stop = request.token_at(share * size - at), request.token_at((share + 1) * size - at)
            piece = Piece(number, start, stop, kv_head, None, None)
            for place in [look_up(guess, piece, start + i * TILE) for i in fx.range_constexpr(tiles)]:
                tile = Tile.at(inputs, piece, place)
                row = (tile.bases[0] if fx.lane_id() < TILE else tile.bases[1]) + tile.offset
                for byte in fx.range_constexpr(0, row_bytes, _LINE):
                    nvvm.prefetch(row + byte)
            break
        number, at = number + 1, at + request.units
