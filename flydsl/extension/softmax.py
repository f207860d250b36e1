"""Online softmax: the weights of a row whose logits come a tile at a time, as in FlashAttention."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from .. import expr as fx
from ..expr.memory.tensor import as_tensor
from ..expr.numeric import Operand
from ..expr.refusals import as_kind

__all__ = ["OnlineSoftmax", "SoftmaxState"]

_LOG2_E, _LN_2 = math.log2(math.e), math.log(2)
_LOWEST = -3.4028234663852886e38  # the row_max of no logits: with -inf, a masked logit minus it would be NaN
_LARGEST_LOGIT = 2.0**26  # in units of ln 2. Below it, rounding the maximum changes the weights by 4 times at most

_Rows = TypeVar("_Rows", bound=Operand)


def _exp2(x: _Rows) -> _Rows:
    return fx.exp2(x, fastmath="afn")


class SoftmaxState(NamedTuple, Generic[_Rows]):
    """The running maximum and sum of a softmax, in which a logit ``x`` has the weight ``exp(scale * (x - row_max))``.

    It is an immutable value, which a loop carries: a ``Float32`` for one row, or a vector with a lane for each row. A
    logit of ``-inf`` is masked. The caller keeps the weighted sum, and multiplies it by the factors it is given.

    Attributes:
        row_max: the largest logit so far, or the lowest finite ``Float32``.
        row_sum: the sum of the weights so far.
        scale: a positive number. With ``math.log(2)`` the logits are in units of ln 2, which saves a multiplication.

    Example:
        >>> @flyc.kernel
        ... def attend_kernel(logits, values):
        ...     state, acc = SoftmaxState.empty(), fx.Float32(0)
        ...     for i in range(logits.shape[0]):
        ...         state, factor, [weight] = state.update([logits[i]])
        ...         acc = acc * factor + weight * values[i]
        ...     factor, lse = state.normalize()
        ...     fx.printf("{} {}", acc * factor, fx.exp(lse))
        >>> @flyc.jit
        ... def attend(logits, values):
        ...     attend_kernel(logits, values).launch()
        >>> attend(torch.tensor([1.0, 3.0]).log(), torch.tensor([0.0, 8.0]))
        6.00 4.00
    """

    row_max: _Rows
    row_sum: _Rows
    scale: float = 1.0

    @staticmethod
    def empty(rows: int | None = None, scale: float = 1.0) -> SoftmaxState:
        """The state of no logits: of one row, or of a vector of ``rows``.

        Returns:
            A state whose ``row_sum`` is 0.

        Raises:
            ValueError: if ``scale``, which multiplies the logits, is not positive.
        """
        if not scale > 0:
            raise ValueError(f"a softmax's scale must be positive, got {scale}")
        row_max, row_sum = (fx.Float32(x) if rows is None else fx.full(rows, x, fx.Float32) for x in (_LOWEST, 0))
        return SoftmaxState(row_max, row_sum, scale)

    def weight(self, logit: _Rows) -> _Rows:
        """The weight of a logit, relative to ``row_max``: ``exp((logit - row_max) * scale)``."""
        return _exp2((logit - self.row_max) * (self.scale * _LOG2_E))

    def rebase(self, maximum: _Rows) -> tuple[SoftmaxState[_Rows], _Rows]:
        """The same state with a ``row_max`` of at least ``maximum``, and the factor for what was summed so far."""
        raised = self._replace(row_max=fx.maxnumf(self.row_max, maximum))
        factor = raised.weight(self.row_max)
        return raised._replace(row_sum=self.row_sum * factor), factor

    def update(
        self, logits: Sequence[_Rows], maximum: _Rows | None = None
    ) -> tuple[SoftmaxState[_Rows], _Rows, list[_Rows]]:
        """Take in more logits.

        Args:
            logits: some of the row, each shaped like ``row_max``.
            maximum: by default their own. Threads that share a row give the largest of them all, so that they agree
                on ``row_max`` and can add up their ``row_sum`` at the end.

        Returns:
            The new state, the factor for what was summed so far, and the weight of each logit.
        """
        state, factor = self.rebase(functools.reduce(fx.maxnumf, logits) if maximum is None else maximum)
        weights = [state.weight(logit) for logit in logits]
        return state._replace(row_sum=functools.reduce(operator.add, weights, state.row_sum)), factor, weights

    def merge(self, other: SoftmaxState[_Rows]) -> tuple[SoftmaxState[_Rows], _Rows, _Rows]:
        """Join this state and ``other``, which is that of other logits of the same rows.

        Returns:
            The joint state, the factor for this one's weighted sum, and that for the other's.

        Raises:
            ValueError: if their scales differ.
        """
        if self.scale != as_kind(other, SoftmaxState, "merge(other=...)").scale:
            raise ValueError(f"only states of one scale can be merged, got {self.scale} and {other.scale}")
        state, mine = self.rebase(other.row_max)
        theirs = state.weight(other.row_max)
        return state._replace(row_sum=state.row_sum + other.row_sum * theirs), mine, theirs

    def normalize(self) -> tuple[_Rows, _Rows]:
        """The factor that makes the weighted sum a mean, and the natural log-sum-exp of the scaled logits.

        For a row that is fully masked they are 0 and ``-inf``.
        """
        with fx.fastmath("afn"):
            factor = fx.where(self.row_sum == 0.0, 0.0, 1.0 / self.row_sum)
            return factor, self.row_max * self.scale + fx.log2(self.row_sum) * _LN_2


class OnlineSoftmax:
    """``softmax(scale * S) @ V`` between two tiled MMAs, whose accumulators hold a tile of ``S`` and the result.

    A weight costs one FMA and one ``exp2``, so the rounding of a row's scaled maximum is in all its weights. It
    cancels, but would overflow them if that maximum were beyond about ±4e7, which the CPU back end refuses. So mask
    with ``-inf``, and not with a large number. Whole warps call the methods.

    Args:
        qk: the tiled MMA that makes the scores.
        pv: the one that makes the result. It gives each thread the same rows.
        rows: how many rows of scores the threads hold between them.
        scale: a positive number, static or not.
        axis: 1 if the softmax runs along the N of the accumulators, or 0 if they are transposed and it runs along M.

    Attributes:
        row_max, row_sum: register tensors, with an element for each of this thread's rows. The maximum is scaled and in
            units of ln 2, and the sum is of this thread's own columns.

    Raises:
        ValueError: if the two MMAs give a thread different rows, or a row is spread over several warps.

    Example:
        The scores are read here, where attention would compute ``Q @ K.T``. The values come transposed.

        >>> @flyc.kernel
        ... def attend_kernel(s, v, out):
        ...     atom = fx.make_mma_atom(fx.nvvm.MmaSync(fx.Float16))
        ...     mma = fx.make_tiled_mma(atom, fx.make_layout((1, 1, 1))).get_slice(fx.thread_idx.x)
        ...     scores, acc = mma.make_fragment_C((16, 16)), mma.make_fragment_C((16, 8))
        ...     rP, rV = mma.make_fragment_A((16, 16)), mma.make_fragment_B((8, 16))
        ...     softmax = OnlineSoftmax(mma, mma, rows=16)
        ...     acc.fill(0)
        ...     for tile in range(s.shape[1] // 16):
        ...         scores.store(mma.partition_C(fx.local_tile(s, (16, 16), (0, tile))).load())
        ...         softmax.rescale(acc, softmax.update(scores))
        ...         rP.store(mma.as_operand_A(scores).load())
        ...         rV.store(mma.partition_B(fx.local_tile(v, (8, 16), (0, tile))).load())
        ...         fx.gemm(mma, acc, rP, rV, acc)
        ...     softmax.finalize(acc)
        ...     mma.partition_C(fx.local_tile(out, (16, 8), (0, 0))).store(acc.load())
        >>> @flyc.jit
        ... def attend(s, v, out):
        ...     attend_kernel(s, v, out).launch(block=32)
        >>> attend(s := torch.randn(16, 64), v := torch.rand(8, 64).half(), out := torch.empty(16, 8))
        >>> torch.allclose(out, s.softmax(1) @ v.float().T, atol=1e-3)
        True
    """

    def __init__(
        self, qk: fx.TiledMma, pv: fx.TiledMma, rows: int, scale: float | fx.Float = 1.0, *, axis: int = 1
    ) -> None:
        held = _rows_held(as_kind(qk, fx.TiledMma, "OnlineSoftmax(qk=...)"), rows, axis)
        if held != _rows_held(as_kind(pv, fx.TiledMma, "OnlineSoftmax(pv=...)"), rows, axis):
            raise ValueError(f"the MMAs of a softmax must give each thread the same rows, but {qk} and {pv} do not")
        if fx.Float32(scale).is_static() and not scale > 0:
            raise ValueError(f"a softmax's scale must be positive, got {scale}")
        (fx.Float32(scale) > 0).require("a softmax's scale must be positive")
        self._qk, self._pv, self._axis, self._scale = qk, pv, axis, fx.Float32(scale * _LOG2_E)
        self.row_max, self.row_sum = (fx.make_rmem_tensor(len(held[1]), fx.Float32) for _ in range(2))
        self.row_max.fill(_LOWEST)
        self.row_sum.fill(0)

    def update(self, scores: fx.Tensor) -> fx.Vector:
        """Replace a tile of ``scores`` by their weights, in place.

        This and :meth:`rescale` are apart so that the product of the tile before can still be running during this one.

        Returns:
            The factors that :meth:`rescale` takes, one for each of this thread's rows.

        Raises:
            TypeError: if the scores are not ``Float32``.
            ValueError: if they have another number of rows than this softmax.
        """
        qk, axis = self._qk, self._axis
        if as_tensor(scores, "update(scores=...)").dtype is not fx.Float32:
            raise TypeError(f"a softmax's scores are Float32, got {scores}")
        maximum = qk.reduce_C(scores, "max", axis) * self._scale
        if len(maximum) != fx.size(self.row_max):
            raise ValueError(f"this softmax has {fx.size(self.row_max).text} rows a thread, but got {scores}")
        too_large = fx.isfinite(maximum) & (abs(maximum) > _LARGEST_LOGIT)
        (~too_large.reduce("max")).require("a row's largest scaled score is beyond ±4e7; mask with -inf")
        state, factors = SoftmaxState(self.row_max.load(), self.row_sum.load(), _LN_2).rebase(maximum)
        scores.store(_exp2(fx.fma(scores.load(), self._scale, qk.broadcast_C(-state.row_max, scores, axis))))
        self.row_max.store(state.row_max)
        self.row_sum.store(qk.view_C(scores).load().reduce("add", state.row_sum, axis=axis))
        return factors

    def rescale(self, acc: fx.Tensor, factors: fx.Vector) -> None:
        """Multiply this thread's rows of ``acc``, the second MMA's accumulator, by ``factors`` from :meth:`update`."""
        acc = as_tensor(acc, "OnlineSoftmax's acc")
        acc.store(acc.load() * self._pv.broadcast_C(factors, acc, self._axis))

    def state(self) -> SoftmaxState[fx.Vector]:
        """The state of this thread's rows over all their columns, to merge with that of other keys."""
        row_sum = self._qk.reduce_lanes(self.row_sum.load(), "add", self._axis)
        return SoftmaxState(self.row_max.load(), row_sum, _LN_2)

    def finalize(self, acc: fx.Tensor) -> fx.Vector:
        """Divide ``acc`` by the sums of the weights, and return the log-sum-exp of each of this thread's rows.

        A row that is fully masked gives zeros, and ``-inf``.
        """
        factors, lse = self.state().normalize()
        self.rescale(acc, factors)
        return lse


def _rows_held(mma: fx.TiledMma, rows: int, axis: int) -> tuple[list[int], list[int]]:
    """The first row of each thread, and all the rows of thread 0. The others' follow their first in the same steps."""
    if axis not in (0, 1):
        raise ValueError(f"a softmax's axis is 0 or 1, got {axis!r}")
    tile = list(mma.tile_size_mnk.unpack()[:2])
    if type(rows) is not int or rows < 1 or rows % tile[1 - axis]:
        raise ValueError(f"rows must be a multiple of the {tile[1 - axis]} that {mma} covers, got {rows!r}")
    row_of = (1, 0) if axis else (0, 1)
    threads = fx.composition(fx.make_layout(tile, row_of), mma.tv_layout_C_tiled[0])
    tile[1 - axis] = rows
    held = mma.view_C(mma.get_slice(0).partition_C(fx.make_view(0, fx.make_layout(tile, row_of))))
    return [int(threads(i)) for i in range(fx.size(threads))], [int(i) for i in held[(None, 0) if axis else (0, None)]]
