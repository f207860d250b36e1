"""What signatures and type arguments are written with."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any, Generic, TypeAlias, TypeVar

from . import numeric
from .values.structure import Composite
from .vector import Vector, VectorAlias, VectorMeta

__all__ = ["Constexpr", "DType", "IntLike", "Stream", "T", "Types", "ValueLike"]

IntLike: TypeAlias = int | numeric.Integer
"""For annotations: an integer, static or known only at run time."""

ValueLike: TypeAlias = int | float | numeric.Numeric | Vector
"""For annotations: a Python number, a scalar or a vector."""

DType: TypeAlias = numeric.NumericMeta  # a scalar type, such as Float32

_T = TypeVar("_T")

if TYPE_CHECKING:
    Constexpr: TypeAlias = Annotated[_T, "static"]
else:

    class Constexpr(Generic[_T]):
        """Marks a parameter as static: the function sees the Python value, and is compiled anew for each.

        The value is a number, a string, an enum, a type, a layout or a function, or a tuple or a frozen dataclass of
        these. The call raises ``TypeError`` for anything else.

        Example:
            >>> @flyc.jit
            ... def report(n, tile: fx.Constexpr[int]):
            ...     print(repr(n), tile)
            >>> report(1000, 128)
            Int32(?) 128
        """


class Stream(Composite):
    """A stream to launch on. Annotate a jit function's parameter with it, and pass that to ``launch(stream=...)``.

    Args:
        value: a raw handle, or an object with ``.cuda_stream``. ``None`` is the current stream.
    """

    def __init__(self, value: object = None) -> None:
        self.value: Any = value.value if isinstance(value, Stream) else value

    def __repr__(self) -> str:
        return f"Stream({self.value!r})"


class Types:
    """The class of ``T``, the short names for types: ``T.f32``, ``T.i8``, ``T.index``, and vectors like ``T.f32x4``."""

    _scalars = {dtype._name: dtype for dtype in reversed(numeric.SCALAR_TYPES)} | {"index": numeric.Index}

    def vec(self, n: int, elem: numeric.NumericMeta) -> VectorMeta:
        """The type of vectors of ``n`` times ``elem``."""
        return VectorAlias(elem, n)

    def __getattr__(self, name: str) -> Any:
        vector = re.fullmatch(r"(.+)x(\d+)", name)
        if vector and vector[1] in self._scalars:
            return VectorAlias(self._scalars[vector[1]], int(vector[2]))
        if name not in self._scalars:
            raise AttributeError(f"fx.T has no type {name!r}")
        return self._scalars[name]


T = Types()
