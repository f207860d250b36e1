"""Spellings that FlyDSL has deprecated, kept so that its programs run. Nothing else in the package uses them."""

from collections.abc import Callable
from typing import Any

from ..keywords import also_keyword
from ..layout import IntTupleLike, get_, get_scalar
from . import arith, gpu, math
from .numeric import Index, Operand

__all__ = ["get"]


def get(int_tuple: IntTupleLike, mode: int) -> IntTupleLike:
    """Deprecated: write ``t[mode].unpack()``. The leaf as a run-time ``Index``; on a Python sequence, its item."""
    if isinstance(int_tuple, tuple | list):
        return int_tuple[mode]
    return Index(get_scalar(get_(int_tuple, mode))).ir_value()


# x.maximumf(y) is fx.maximumf(x, y), and so on.
_function: Callable[..., Any]
for _function in (arith.shrui, math.exp2, gpu.shuffle_xor):
    setattr(Operand, _function.__name__, _function)
for _function in (arith.maximumf, arith.minimumf, arith.addf):
    setattr(Operand, _function.__name__, also_keyword(other="b")(_function))
