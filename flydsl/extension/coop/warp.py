"""Collectives over groups of ``width`` neighbouring lanes. The whole warp calls them; vectors go lane by lane."""

import math
import operator
from collections.abc import Callable
from typing import Any

from ... import expr as fx
from ...expr.enum import ReductionOp
from ...expr.numeric import Numeric, NumericMeta, Operand, V
from ...expr.vector import Vector

Op = ReductionOp | str
Value = Operand | float


def combiner(op: Op) -> Callable[[Operand, Operand], Any]:
    functions: dict[str, Any] = {"add": operator.add, "mul": operator.mul, "max": fx.max, "min": fx.min}
    return functions[ReductionOp(op)]


def identity(op: Op, dtype: NumericMeta) -> Numeric:
    if dtype.is_float:
        least, most = -math.inf, math.inf
    else:
        least = -(1 << dtype.width - 1) if dtype.signed else 0
        most = least + (1 << dtype.width) - 1
    return dtype({"add": 0, "mul": 1, "max": least, "min": most}[ReductionOp(op)])


def _group_width(width: int | None) -> int:
    lanes = fx.num_warp_threads()
    if width is not None and (type(width) is not int or not 0 < width <= lanes or width & width - 1):
        raise ValueError(f"a group's width is a Python int and a power of two up to {lanes}, got {width!r}")
    return width or lanes


def _distances(width: int) -> list[int]:
    return [1 << step for step in range(width.bit_length() - 1)]


def warp_reduce(value: V | float, op: Op, *, width: int | None = None) -> V:
    """Combine one value from each lane of the warp. The whole warp must call it.

    Args:
        value: a scalar, or a vector, whose lanes are reduced separately.
        op: ``"add"``, ``"mul"``, ``"max"`` or ``"min"``, or a :class:`~flydsl.expr.ReductionOp`. On floats the last two
            propagate NaN.
        width: splits the warp into independent groups of so many lanes.

    Returns:
        The group's total, with the same bits in each of its lanes.

    Raises:
        ValueError: if ``width`` is not a power of two up to the size of a warp.

    Example:
        >>> @flyc.kernel
        ... def max_kernel(x):
        ...     x[fx.thread_idx.x] = fx.coop.warp_reduce(x[fx.thread_idx.x], "max", width=4)
        >>> @flyc.jit
        ... def run(x):
        ...     max_kernel(x).launch(block=32)
        >>> run(x := torch.arange(32))
        >>> x[:8]
        tensor([3, 3, 3, 3, 7, 7, 7, 7])
    """
    value, combine, width = fx.as_numeric(value), combiner(op), _group_width(width)
    for distance in _distances(width):
        value = combine(value, fx.shuffle_xor(value, distance, width))
    return value


def warp_scan_with_aggregate(
    value: V | float, op: Op, *, width: int | None = None, init: Value | None = None
) -> tuple[V, V, V]:
    """Both prefix scans and the total: the group's values combined up to this lane, before it, and in all.

    Both scans start from ``init``, or else from the identity of ``op``. The aggregate leaves ``init`` out. ``value``,
    ``width`` and the errors are as for :func:`warp_reduce`.

    Returns:
        ``(inclusive, exclusive, aggregate)``.
    """
    inclusive, width = _prefixes(value, op, width)
    aggregate = fx.shuffle_idx(inclusive, fx.lane_id() | width - 1, width)
    return _from(init, op, inclusive), _exclusive(inclusive, op, width, init), aggregate


def warp_scan(value: V | float, op: Op, *, width: int | None = None, init: Value | None = None) -> tuple[V, V]:
    """Both prefix scans of a warp: the group's values combined up to this lane, and before it.

    Both scans start from ``init``. ``value``, ``op``, ``width`` and the errors are as for :func:`warp_reduce`.

    Returns:
        ``(inclusive, exclusive)``.
    """
    inclusive, width = _prefixes(value, op, width)
    return _from(init, op, inclusive), _exclusive(inclusive, op, width, init)


def warp_inclusive_scan(value: V | float, op: Op, *, width: int | None = None, init: Value | None = None) -> V:
    """The prefix scan of a warp: ``init`` and the group's values up to this lane's, combined.

    ``value``, ``op``, ``width`` and the errors are as for :func:`warp_reduce`.

    Returns:
        This lane's prefix, in the type and the shape of ``value``.

    Example:
        >>> @flyc.kernel
        ... def scan_kernel(x):
        ...     x[fx.thread_idx.x] = fx.coop.warp_inclusive_scan(x[fx.thread_idx.x], "add")
        >>> @flyc.jit
        ... def run(x):
        ...     scan_kernel(x).launch(block=32)
        >>> run(x := torch.arange(32))
        >>> x[:6]
        tensor([ 0,  1,  3,  6, 10, 15])
    """
    return _from(init, op, _prefixes(value, op, width)[0])


def warp_exclusive_scan(value: V | float, op: Op, *, width: int | None = None, init: Value | None = None) -> V:
    """``init`` and the group's values before this lane's, combined. The first lane gets ``init``, or the identity.

    ``value``, ``op``, ``width`` and the errors are as for :func:`warp_reduce`.

    Returns:
        This lane's prefix, in the type and the shape of ``value``.
    """
    inclusive, width = _prefixes(value, op, width)
    return _exclusive(inclusive, op, width, init)


def _prefixes(value: V | float, op: Op, width: int | None) -> tuple[V, int]:
    value, combine, width = fx.as_numeric(value), combiner(op), _group_width(width)
    position = fx.lane_id() % width
    for distance in _distances(width):
        value = (position >= distance).select(combine(fx.shuffle_up(value, distance, width), value), value)
    return value, width


def _like(value: Operand, init: Value) -> Operand:
    return init.to(value.dtype) if isinstance(init, Vector) else value.dtype(init)


def _from(init: Value | None, op: Op, value: V) -> V:
    return value if init is None else combiner(op)(_like(value, init), value)


def _exclusive(inclusive: V, op: Op, width: int, init: Value | None) -> V:
    first = identity(op, inclusive.dtype) if init is None else _like(inclusive, init)
    return (fx.lane_id() % width == 0).select(first, _from(init, op, fx.shuffle_up(inclusive, 1, width)))
