"""FlyDSL's names for the IR beneath its values. Here a value needs no wrapper, and a static one is its own type."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from .. import layout
from .atoms.copy_atom import CopyAtom, UniversalAtomic, UniversalCopy, make_copy_atom
from .atoms.mma_atom import MmaAtom, UniversalFMA, make_mma_atom
from .atoms.tiled_copy import TiledCopy, make_tiled_copy
from .atoms.tiled_mma import TiledMma, make_tiled_mma
from .memory.pointer import Pointer
from .memory.tensor import Tensor, TensorType, get_iter, make_view
from .numeric import Numeric, Operand, as_numeric
from .vector import Vector

__all__ = [
    "BasisType", "ComposedLayoutType", "CoordTensorType", "CopyAtomType", "CopyOpUniversalAtomicType",
    "CopyOpUniversalCopyType", "IntTupleType", "LayoutType", "MemRefType", "MmaAtomType", "MmaOpUniversalFMAType",
    "TileType", "TiledCopyType", "TiledMmaType", "as_dsl_value", "as_ir_value",
]  # fmt: skip


class _Descriptor(type):
    _describes: Callable[[Any], bool]
    get: Callable[..., Any]

    def __instancecheck__(cls, value: object) -> bool:
        return cls._describes(value)


def _descriptor(name: str, describes: Any, build: Callable[..., Any] | None = None, what: str = "") -> _Descriptor:
    doc = f"``isinstance`` finds {what or f'a :class:`{describes.__name__}`'} to be one."
    namespace: dict[str, Any] = {"__module__": __name__, "__doc__": doc}
    namespace["_describes"] = describes if what else lambda value: isinstance(value, describes)
    if build:
        namespace |= {"get": staticmethod(build), "__doc__": f"{doc} ``.get`` is ``{build.__qualname__}``."}
    return _Descriptor(name, (), namespace)


def _has_memory(value: object) -> bool:
    return isinstance(value, Tensor) and isinstance(get_iter(value), Pointer)


def _is_memref(value: object) -> bool:
    return isinstance(value, TensorType) or _has_memory(value)


def _has_coordinates(value: object) -> bool:
    return isinstance(value, Tensor) and not _has_memory(value)


IntTupleType = _descriptor("IntTupleType", layout.IntTuple, layout.make_int_tuple)
BasisType = _descriptor("BasisType", layout.Basis, layout.Basis)
TileType = _descriptor("TileType", layout.Tile, layout.make_tile)
LayoutType = _descriptor("LayoutType", layout.Layout, layout.make_layout)
ComposedLayoutType = _descriptor("ComposedLayoutType", layout.ComposedLayout, layout.make_composed_layout)
MemRefType = _descriptor("MemRefType", _is_memref, TensorType.get, "a tensor in memory, or its ``.type``,")
CoordTensorType = _descriptor("CoordTensorType", _has_coordinates, make_view, what="a coordinate tensor")
CopyAtomType = _descriptor("CopyAtomType", CopyAtom, make_copy_atom)
MmaAtomType = _descriptor("MmaAtomType", MmaAtom, make_mma_atom)
TiledCopyType = _descriptor("TiledCopyType", TiledCopy, make_tiled_copy)
TiledMmaType = _descriptor("TiledMmaType", TiledMma, make_tiled_mma)
CopyOpUniversalCopyType = _descriptor("CopyOpUniversalCopyType", UniversalCopy, UniversalCopy)
CopyOpUniversalAtomicType = _descriptor("CopyOpUniversalAtomicType", UniversalAtomic, UniversalAtomic)
MmaOpUniversalFMAType = _descriptor("MmaOpUniversalFMAType", UniversalFMA, UniversalFMA)


def as_ir_value(value: object, *, keep_static: bool = False) -> object:
    """Numbers as run-time values, through lists and tuples. With ``keep_static``, Python numbers stay as they are."""
    if type(value) is list or type(value) is tuple:
        return type(value)(as_ir_value(item, keep_static=keep_static) for item in value)
    if isinstance(value, Operand) or (isinstance(value, int | float) and not keep_static):
        return as_numeric(value).ir_value()
    return value


def as_dsl_value(value: object, exemplar: object = None) -> object:
    """Numbers as typed values, through lists and tuples, with the types and shapes of those in ``exemplar``."""
    if type(value) is list or type(value) is tuple:
        exemplars = exemplar if isinstance(exemplar, list | tuple) else [exemplar] * len(value)
        return type(value)(as_dsl_value(item, like) for item, like in zip(value, exemplars, strict=True))
    if not isinstance(value, Operand | int | float):
        return value
    if isinstance(exemplar, Vector):
        return Vector(value, exemplar.shape, exemplar.dtype)
    dtype: Any = exemplar.dtype if isinstance(exemplar, Numeric) else exemplar
    if dtype is None:
        return as_numeric(value)
    return value.to(dtype) if isinstance(value, Operand) else dtype(value)
