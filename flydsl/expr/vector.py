"""Vectors: immutable per-thread values with a static shape."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, Literal, overload

import numpy as np

from ..ir import builder
from ..ir.builder import Value
from ..ir.types import Syntax, shaped, unshaped
from ..keywords import also_keyword
from ..layout import (
    IntTuple,
    IntTupleLike,
    flatten,
    has_none,
    make_ordered_layout,
    offset_of,
    slice_and_offset,
    to_tree,
)
from ..layout.coordinates import parts_under
from ..layout.layout import call_coord
from ..layout.tree import product, wrap
from . import numeric as n
from .enum import ReductionOp, RoundingMode
from .numeric import Int32, NumericMeta, Operand, literal_type, scalar_type
from .refusals import warn
from .values import semantics
from .values.fast_math import FastMathLike

if TYPE_CHECKING:
    from .memory.tensor import Tensor

MAX_LANES = 1 << 14


class TensorShape(tuple[Any, ...]):
    """The shape of a vector whose lanes are a tensor's elements, first mode fastest. It passes on to results."""


def _static_shape(shape: IntTupleLike) -> tuple[Any, ...]:
    tree = to_tree(shape)
    extents = flatten(tree)
    if not all(type(extent) is int and extent > 0 for extent in extents) or math.prod(extents) > MAX_LANES:
        raise ValueError(f"a vector needs a static shape of 1 to {MAX_LANES} lanes, got {shape!r}")
    if type(shape) is TensorShape and len(extents) > 1:  # with one mode the two orders agree
        return shape
    return tree if type(tree) is tuple else (tree,)


def _extents(shape: tuple[object, ...]) -> tuple[int, ...]:
    return flatten(tuple(shape))


def _index(index: n.OperandLike, extent: int) -> Any:
    """An index that may count from the end, as an ``Int32`` that does not."""
    index = n.as_numeric(index)
    if not isinstance(index, n.Integer):
        raise TypeError(f"a vector's index is an integer, got {index!r}")
    place = (index < 0).select(index + extent, index)
    ((place >= 0) & (place < extent)).require(f"index {{}} is out of range for {extent} lanes", index)
    return Int32(place)


class Vector(Operand):
    """An immutable run-time value of one thread, with a static number of lanes of one type.

    Get one from :meth:`Tensor.load`, :func:`full` or :meth:`from_elements`. Operators, ``.to`` and the maths functions
    work lane by lane, and broadcast as NumPy's do. ``Vector(value, shape, dtype)`` gives the lanes of ``value`` another
    shape, or another type of the same width.

    Attributes:
        dtype: the type of a lane.
        shape: a tuple of static extents.

    Raises:
        TypeError: if ``value`` is not a vector.
        ValueError: if ``shape`` has another number of lanes.

    Example:
        >>> @flyc.jit
        ... def run():
        ...     v = fx.Vector.from_elements([1.0, 4.0, 9.0, 16.0])
        ...     fx.printf("{} {} {}", fx.sqrt(v) + 1, v[2], fx.where(v > 5, v, 0).to(fx.Int32))
        >>> run()
        [2.00, 3.00, 4.00, 5.00] 9.00 [0, 0, 9, 16]
    """

    __slots__ = ("_lanes", "dtype", "shape")
    _lanes: int
    shape: tuple[Any, ...]

    if TYPE_CHECKING:  # whatever the other operand is, the result is a vector

        def _lanewise(self, other: n.OperandLike) -> Vector: ...
        def to(self, dtype: type, *, rounding_mode: RoundingMode | None = None) -> Vector: ...
        def select(self, a: n.OperandLike, b: n.OperandLike) -> Vector: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = __pow__ = _lanewise
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = __rpow__ = _lanewise
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = __lt__ = __le__ = __gt__ = __ge__ = _lanewise
        __rand__ = __ror__ = __rxor__ = __rlshift__ = __rrshift__ = _lanewise

    def __init__(
        self, value: Value | n.OperandLike, shape: IntTupleLike = None, dtype: NumericMeta | None = None
    ) -> None:
        if isinstance(value, Vector):
            value, dtype = (value.bitcast(dtype) if dtype else value)._value, dtype or value.dtype
        if not isinstance(value, Value) or dtype is None:
            raise TypeError(f"Vector rewraps a vector, got {value!r}; see Vector.filled and Vector.from_elements")
        self._value, self.dtype, self._lanes = value, dtype, unshaped(value.type)[1] or 1
        self.shape = (self._lanes,) if shape is None else _static_shape(shape)
        if math.prod(_extents(self.shape)) != self._lanes:
            raise ValueError(f"a vector of {self._lanes} lanes cannot have the shape {self.shape}")

    @staticmethod
    def filled(shape: IntTupleLike, fill_value: n.OperandLike, dtype: NumericMeta) -> Vector:
        """A vector of this ``shape`` and ``dtype`` with ``fill_value`` in every lane, as from :func:`full`.

        Returns:
            A run-time vector, even though its lanes are known.

        Raises:
            ValueError: if the shape is not static, or has more than 16,384 lanes.
            TypeError: if ``fill_value`` is not a scalar.
        """
        shape = _static_shape(shape)
        type = shaped(scalar_type(dtype)._mlir, math.prod(_extents(shape)))
        return Vector(builder.op("vector.broadcast", [dtype(fill_value)._ir()], type), shape, dtype)

    @staticmethod
    def filled_like(template: Vector, fill_value: float | Operand, dtype: NumericMeta | None = None) -> Vector:
        """A vector of ``fill_value``, with the shape of ``template``, and its type unless ``dtype`` is given."""
        return filled_as(template, fill_value, dtype, "filled_like(template=...)")

    @staticmethod
    def zeros_like(template: Vector, dtype: NumericMeta | None = None) -> Vector:
        """A vector of zeros, with the shape of ``template``, and its type unless ``dtype`` is given."""
        return filled_as(template, 0, dtype, "zeros_like(template=...)")

    @staticmethod
    def from_elements(elements: Iterable[n.OperandLike], dtype: NumericMeta | None = None) -> Vector:
        """A flat vector of the scalars ``elements``, converted to ``dtype`` or else to the first one's type.

        Returns:
            A vector whose lane ``i`` is ``elements[i]``.

        Raises:
            ValueError: if there are none, or more than 16,384.
        """
        elements = list(elements)
        _static_shape(len(elements))
        dtype = scalar_type(dtype) if dtype else literal_type(elements[0])
        values = [dtype(element)._ir() for element in elements]
        return Vector(builder.op("vector.from_elements", values, shaped(dtype._mlir, len(values))), None, dtype)

    @staticmethod
    def make_type(shape: int | Sequence[int], dtype: NumericMeta) -> VectorMeta:
        """The type of a flat vector of ``dtype`` with the lanes of ``shape``.

        ``make_type((2, 2), Float32)`` is ``Float32x4``.

        Returns:
            A class, as from :func:`VectorAlias`.

        Raises:
            ValueError: if the shape is not static, or has more than 16,384 lanes.
        """
        return VectorAlias(dtype, math.prod(_extents(_static_shape(shape))))

    @staticmethod
    def load(result_type: type, memref: Tensor, indices: Sequence[IntTupleLike]) -> Vector:
        """Consecutive elements of the tensor ``memref``, from the coordinate ``indices`` on, as a ``result_type``."""
        return as_memref(memref, "Vector.load(memref=...)")._pointer_at(tuple(indices)).load(result_type)

    def store(self, memref: Tensor, indices: Sequence[IntTupleLike], *, alignment: int | None = None) -> None:
        """Write the lanes to consecutive elements of the tensor ``memref``, from the coordinate ``indices`` on.

        ``alignment`` promises that the address is a multiple of so many bytes.
        """
        pointer = as_memref(memref, "Vector.store(memref=...)")._pointer_at(tuple(indices))
        (pointer.aligned(alignment) if alignment else pointer).store(self)

    @property
    def element_type(self) -> NumericMeta:
        """``dtype``."""
        return self.dtype

    @property
    def numel(self) -> int:
        """The number of lanes."""
        return self._lanes

    def _ir(self) -> Value:
        return self._value

    def _kind(self) -> Hashable:
        return Vector, self.dtype, self._lanes

    def _like(self, value: Value, dtype: NumericMeta) -> Vector:
        return Vector(value, self.shape, dtype)

    def _holding(self, value: Value, like: tuple[Any, ...] = ()) -> Vector:
        return self._like(value, self.dtype)

    def __repr__(self) -> str:
        return f"Vector<{self.dtype._name}, {self.shape}>"

    def __bool__(self) -> bool:
        raise RuntimeError(f"a {self!r} has no single truth value: use .select, or .reduce it")

    def __len__(self) -> int:
        return self._lanes

    def __iter__(self) -> Iterator[Any]:
        return (self[lane] for lane in range(self._lanes))

    def _pick(self, select: Callable[[np.ndarray], np.ndarray], warning: str | None) -> np.ndarray:
        """The lanes that ``select`` takes of a row-major array. It warns if it would take others of a tensor."""
        numbers, extents = np.arange(self._lanes), _extents(self.shape)
        lanes = select(numbers.reshape(extents))
        if warning and not np.array_equal(lanes.ravel(), select(numbers.reshape(extents, order="F")).ravel("F")):
            warn(
                f"a vector is row-major, and the tensor that {self!r} stands for has its first mode fastest, so "
                f"{warning}; if row-major is meant, reshape the vector to a plain tuple first"
            )
        return lanes

    def _gather(self, lanes: np.ndarray, shape: IntTupleLike = None) -> Vector:
        return self.shuffle(self, lanes.ravel().tolist()).reshape(shape or lanes.shape)

    @overload
    def __getitem__(self, key: slice) -> Vector: ...
    @overload
    def __getitem__(self, key: IntTupleLike) -> Annotated[Any, Operand]: ...
    def __getitem__(self, key: slice | IntTupleLike) -> Operand:
        """The lane at a static or run-time index, or a vector of several.

        A tensor's first mode is its fastest, so ``t.load()[i, j]`` is not ``t[i, j]``, and warns. Use :meth:`at`.

        Args:
            key: an index, a slice, or a tuple, which is row-major and has ``None`` for a whole axis.

        Returns:
            A scalar for an index, and a :class:`Vector` for a slice.

        Raises:
            IndexError: if a static index is out of range.
            TypeError: if an index is not an integer, or a tuple has both a ``None`` and a run-time index.
        """
        if isinstance(key, slice):
            return self._gather(np.arange(self._lanes)[key])
        key = to_tree(key)
        if type(key) is tuple:
            return self._row_major(flatten(key))
        if type(key) is int:
            if not -self._lanes <= key < self._lanes:
                raise IndexError(f"lane {key} is out of range for a vector of {self._lanes}")
            position = Syntax(f"array<i64: {key % self._lanes}>")
            return self.dtype(builder.op("vector.extract", [self._value], self.dtype._mlir, static_position=position))
        lane = _index(key, self._lanes)
        return self.dtype(builder.op("llvm.extractelement", [self._value, lane._ir()], self.dtype._mlir))

    def _row_major(self, key: tuple[Any, ...]) -> Any:
        extents = _extents(self.shape)
        if len(key) != len(extents):
            raise IndexError(f"a vector of shape {self.shape} takes {len(extents)} indices, got {len(key)}")
        warning = "v[i, j] is not the tensor's [i, j]: write v.at(i, j)" if type(self.shape) is TensorShape else None
        static = tuple(part if type(part) is int else slice(None) for part in key)
        if all(part is None or type(part) is int for part in key):
            lanes = self._pick(lambda numbers: numbers[static], warning)
            return self._gather(lanes) if lanes.shape else self[int(lanes)]
        if any(part is None for part in key):
            raise TypeError("a slice of a vector needs static indices")
        self._pick(lambda numbers: numbers[static].flatten(), warning)
        return self[sum(_index(i, extents[axis]) * math.prod(extents[axis + 1 :]) for axis, i in enumerate(key))]

    def at(self, *coord: int | n.Integer | IntTuple | tuple[object, ...] | None) -> n.Numeric | Vector:
        """The lanes at a coordinate, counted as a tensor counts them: ``t.load().at(i, j)`` is ``t[i, j]``.

        Args:
            coord: an entry for each mode, or one for the whole. An integer may be a run-time value, and ``None`` keeps
                its mode.

        Returns:
            A scalar, or with a ``None`` the vector of that slice: ``t.load().at(None, j)`` is ``t[None, j].load()``.

        Raises:
            LayoutError: if the coordinate is not nested like the shape.
            IndexError: if a static integer is outside its mode. The CPU back end checks a run-time one.
        """
        layout = make_ordered_layout(self.shape, 0)
        key = call_coord(coord, layout.shape_tree)
        fixed = parts_under(key, layout.shape_tree, wildcard=False)
        for i, extent in zip((i for i in flatten(key) if i is not None), map(product, fixed), strict=True):
            if type(i) is not int:
                ((i >= 0) & (i < extent)).require(f"index {{}} is out of range for {extent} lanes", i)
            elif not 0 <= i < extent:
                raise IndexError(f"the coordinate {key} is outside a vector of shape {self.shape}")
        if not has_none(key):
            return self[offset_of(key, layout)]
        part, first = slice_and_offset(layout, key)
        lanes = [self[first + offset_of(i, part)] for i in range(product(part.shape_tree))]
        return Vector.from_elements(lanes).reshape(TensorShape(wrap(part.shape_tree)))

    def reshape(self, shape: IntTupleLike) -> Vector:
        """The same lanes, in the same order, under another ``shape``.

        Returns:
            A new vector. No instruction is needed to make it.

        Raises:
            ValueError: if it has another number of lanes.
        """
        return Vector(self._value, shape, self.dtype)

    @also_keyword(target_shape="shape")
    def broadcast_to(self, shape: IntTupleLike, *, axis: int | None = None) -> Vector:
        """The lanes repeated to fill ``shape``: by NumPy's rules, or along an ``axis`` that :meth:`reduce` took away.

        With ``axis``, the shape of a tensor or of a loaded vector has the tensor's modes. For ``v = t.load()``,
        ``v - v.reduce("max", axis=1).broadcast_to(v.shape, axis=1)`` subtracts from each row of ``t`` its maximum.

        Returns:
            A vector of ``shape`` and of the same type.

        Raises:
            ValueError: if the vector does not fit ``shape``, or what is left of it without ``axis``.
        """
        if axis is not None:
            return self._repeated(TensorShape(wrap(shape.tree)) if isinstance(shape, IntTuple) else shape, axis)
        shape = _static_shape(shape)
        if _extents(shape) == _extents(self.shape):
            return self.reshape(shape)
        of_tensor = TensorShape in (type(shape), type(self.shape))
        warning = f"broadcasting it to {shape} does not follow the tensor's modes: give axis="
        lanes = self._pick(lambda numbers: np.broadcast_to(numbers, _extents(shape)), warning if of_tensor else None)
        return self._gather(lanes, shape)

    def _repeated(self, target: IntTupleLike, axis: int) -> Vector:
        lanes, order = _lanes_along(shape := _static_shape(target), axis)
        if len(self) != lanes[0].size or (len(self.shape) > 1 and tuple(map(product, self.shape)) != lanes.shape[1:]):
            raise ValueError(f"{self!r} is not the shape {shape} without its axis {axis}")
        if len(self.shape) > 1:
            order = "F" if type(self.shape) is TensorShape else "C"
        sources = np.empty(lanes.size, int)
        sources[lanes] = np.arange(len(self)).reshape(lanes.shape[1:], order=order)
        return self._gather(sources, shape)

    @staticmethod
    def _broadcast_all(operands: list[Any]) -> list[Vector]:
        vectors = [operand for operand in operands if isinstance(operand, Vector)]
        shapes = {_extents(vector.shape) for vector in vectors}
        of_tensor = any(type(vector.shape) is TensorShape for vector in vectors)
        shape, *others = [shape for shape in shapes if len(shape) > 1] or shapes
        if not others and shape[1:] != (1,) and len(set(map(len, vectors))) == 1:
            # A flat vector pairs with any of its length. Only with a column is NumPy's outer product what is meant.
            operands = [each.reshape(shape) if isinstance(each, Vector) else each for each in operands]
        else:
            try:
                shape = np.broadcast_shapes(*shapes)
            except ValueError:
                raise ValueError(f"the shapes of {' and '.join(map(repr, vectors))} do not broadcast") from None
        shape = next((vector.shape for vector in vectors if _extents(vector.shape) == shape), shape)
        full = TensorShape(shape) if of_tensor else shape
        return [x.broadcast_to(full) if isinstance(x, Vector) else Vector.filled(full, x, x.dtype) for x in operands]

    def bitcast(self, dtype: NumericMeta) -> Vector:
        """The same bits as a flat vector of ``dtype``. Lane 0 is the low bits.

        Returns:
            A vector with as many lanes as those bits fill.

        Raises:
            ValueError: if they do not make a whole number of such lanes.
        """
        lanes, spare = divmod(self._lanes * self.dtype.width, scalar_type(dtype).width)
        if spare:
            raise ValueError(f"the {self._lanes * self.dtype.width} bits of {self!r} are not whole {dtype.__name__}s")
        type = shaped(dtype._mlir, lanes)
        value = self._value if type == self._value.type else builder.op("llvm.bitcast", [self._value], type)
        return Vector(value, None, dtype)

    def shuffle(self, other: Vector, mask: Sequence[int]) -> Vector:
        """The lanes that ``mask`` lists, numbering this vector's and then ``other``'s.

        Returns:
            A flat vector of ``len(mask)`` lanes.

        Raises:
            TypeError: if the two vectors differ in type.
            IndexError: if ``mask`` is empty, or lists a lane that neither has.
        """
        mask = [operator.index(lane) for lane in mask]
        if other.dtype is not self.dtype:
            raise TypeError(f"shuffle needs vectors of one type, got {self!r} and {other!r}")
        if not mask or not all(0 <= lane < self._lanes + other._lanes for lane in mask):
            raise IndexError(f"a mask must list lanes in 0..{self._lanes + other._lanes - 1}, got {mask}")
        attribute = builder.current().trace.mlir.shuffle_mask(mask)
        type = shaped(self.dtype._mlir, len(mask))
        return Vector(builder.op("vector.shuffle", [self._value, other._value], type, mask=attribute), None, self.dtype)

    def reduce(
        self,
        op: ReductionOp | str,
        init_val: float | Operand | None = None,
        reduction_profile: IntTupleLike = None,
        *,
        axis: int | None = None,
        fastmath: FastMathLike = None,
    ) -> Annotated[Any, n.Numeric | Vector]:
        """Combine all lanes into a scalar, in order, or only those along an ``axis``. No other thread takes part.

        Args:
            op: ``"add"``, ``"mul"``, ``"max"`` or ``"min"``. On floats ``"max"`` skips a NaN, and ``"min"`` propagates
                it.
            init_val: a value to start from. With ``axis`` it may have the shape of the result.
            reduction_profile: has no effect, and warns if it would keep a mode.
            axis: a top-level mode of the shape. The result is a vector of the other modes. For a vector that was
                loaded, these are its tensor's, so ``t.load().reduce("add", axis=1)[i]`` sums ``t[i, None]``.
            fastmath: as for :func:`fastmath`.

        Returns:
            A scalar, or with ``axis`` a vector of the other modes.

        Raises:
            IndexError: if the shape has no such axis.
            ValueError: if ``op`` is unknown, or ``init_val`` is a vector of another size than the result.

        Example:
            >>> @flyc.jit
            ... def run():
            ...     v = fx.Vector.from_elements([1, 2, 3, 4, 5, 6]).reshape((2, 3))
            ...     fx.printf("{} {}", v.reduce("max"), v.reduce("add", axis=1))
            >>> run()
            6 [6, 15]
        """
        if isinstance(reduction_profile, tuple | list | IntTuple) and has_none(reduction_profile):
            warn("reduction_profile is ignored, and all lanes are reduced; give axis= to reduce along one mode")
        parts = list(self) if axis is None else self._slices(axis)
        if init_val is not None:
            parts.insert(0, semantics.unify([init_val, parts[0]], self.dtype)[0])
            if parts[0]._lanes != parts[1]._lanes:
                raise ValueError(f"init_val must be a scalar, or have the shape of the result; got {init_val!r}")
        return functools.reduce(combiner(op, self.dtype, fastmath), parts)

    def _slices(self, axis: int) -> list[Any]:
        lanes, order = _lanes_along(self.shape, axis)
        if lanes.ndim == 1:
            return list(self)
        shape = TensorShape(lanes.shape[1:]) if order == "F" else lanes.shape[1:]
        return [self._gather(each.ravel(order), shape) for each in lanes]


def as_memref(x: Tensor, what: str) -> Tensor:
    if not hasattr(x, "_pointer_at"):  # MLIR's own memrefs have it too
        raise TypeError(f"{what} needs a tensor, got {x!r}")
    return x


def _lanes_along(shape: tuple[Any, ...], axis: int) -> tuple[np.ndarray, Literal["C", "F"]]:
    """The numbers of the lanes, with an axis for each top-level mode and ``axis`` first; and how they are counted."""
    sizes = [product(mode) for mode in shape]
    if type(axis) is not int or not -len(sizes) <= axis < len(sizes):
        raise IndexError(f"a vector of shape {shape} has no axis {axis!r}")
    order: Literal["C", "F"] = "F" if type(shape) is TensorShape else "C"
    return np.moveaxis(np.arange(math.prod(sizes)).reshape(sizes, order=order), axis, 0), order


def combiner(op: ReductionOp | str, dtype: NumericMeta, fastmath: FastMathLike = None) -> Callable[[Any, Any], Any]:
    """One step of :meth:`Vector.reduce`, on two scalars or lane by lane on two vectors."""
    op = ReductionOp(op)
    if dtype.is_float:
        name = {"add": "addf", "mul": "mulf", "max": "maxnumf", "min": "minimumf"}[op]
        return functools.partial(semantics.apply_float, f"arith.{name}", fastmath=fastmath)
    if op in (ReductionOp.ADD, ReductionOp.MUL):
        return getattr(operator, op)
    return functools.partial(semantics.apply, f"arith.{op}{'si' if dtype.signed else 'ui'}")


def concatenate(parts: Sequence[Vector]) -> Vector:
    """The lanes of the vectors, one after another."""
    if len(parts) == 1:
        return parts[0]
    left, right = concatenate(parts[: len(parts) // 2]), concatenate(parts[len(parts) // 2 :])
    return left.shuffle(right, range(len(left) + len(right)))


class VectorMeta(type):
    """The type of the vector types, which also serve as MLIR's."""

    _spec: tuple[NumericMeta, int]

    element_type = property(lambda cls: cls._spec[0])
    shape = property(lambda cls: [cls._spec[1]])

    def __str__(cls) -> str:
        return f"vector<{cls._spec[1]}x{cls._spec[0]}>"


@also_keyword(alias_dtype="dtype")
@functools.cache
def VectorAlias(dtype: NumericMeta, lanes: int) -> VectorMeta:
    """The type of flat vectors of ``lanes`` times ``dtype``. It is built from a scalar, a list or a vector.

    Its constructor takes a ``value``, by default 0, and perhaps a ``shape``. It raises ``TypeError`` for another
    ``dtype``.

    Returns:
        A subclass of :class:`Vector`, which is the same class each time.

    Raises:
        TypeError: if ``dtype`` is not a scalar type.
        ValueError: if ``lanes`` is not a static integer from 1 to 16,384.
    """

    def __init__(
        self: Vector,
        value: n.OperandLike | list[n.OperandLike] = 0,
        shape: IntTupleLike = None,
        dtype: NumericMeta | None = None,
    ) -> None:
        if dtype not in (None, element):
            raise TypeError(f"the lanes of a {name} cannot be of {dtype!r}")
        if isinstance(value, list | tuple):
            value = Vector.from_elements(value, element)
        vector = value.to(element) if isinstance(value, Vector) else Vector.filled(lanes, value, element)
        Vector.__init__(self, vector._value, lanes, element)
        if shape is not None:
            self.shape = self.reshape(shape).shape

    element = dtype
    name, doc = f"{scalar_type(dtype).__name__}x{lanes}", f"A vector of {lanes} :class:`{dtype.__name__}`."
    _static_shape(lanes)
    members = {"__slots__": (), "__init__": __init__, "__doc__": doc, "__module__": __name__, "_spec": (dtype, lanes)}
    alias: Any = VectorMeta(name, (Vector,), members)
    alias.ir_type = alias
    return alias


def value_type(token: object) -> tuple[NumericMeta, int | None]:
    """The element type and the lanes of a scalar type or a vector alias, or of a class that has one as ``ir_type``."""
    token = getattr(token, "ir_type", token) if isinstance(token, type) else token
    return getattr(token, "_spec", None) or (scalar_type(token), None)


def full(shape: IntTupleLike, fill_value: n.OperandLike, dtype: NumericMeta) -> Vector:
    """A vector of the static ``shape`` and the type ``dtype``, with ``fill_value`` in every lane.

    Returns:
        A run-time vector, even though its lanes are known.

    Raises:
        ValueError: if the shape is not static, or has more than 16,384 lanes.
        TypeError: if ``fill_value`` is not a scalar.

    Example:
        >>> @flyc.jit
        ... def run(x):
        ...     fx.printf("{}", fx.full(3, x, fx.Float16))
        >>> run(0.5)
        [0.50, 0.50, 0.50]
    """
    return Vector.filled(shape, fill_value, dtype)


def filled_as(a: Vector | Tensor, value: n.OperandLike, dtype: NumericMeta | None, what: str) -> Vector:
    if not hasattr(a, "shape") or not (dtype or hasattr(a, "dtype")):
        raise TypeError(f"{what} needs a vector or a tensor, got {a!r}")
    return Vector.filled(a.shape, value, dtype or a.dtype)


def full_like(a: Vector | Tensor, fill_value: n.OperandLike, dtype: NumericMeta | None = None) -> Vector:
    """A vector of ``fill_value``, with the shape of ``a``, and its type unless ``dtype`` is given."""
    return filled_as(a, fill_value, dtype, "full_like(a=...)")


def zeros_like(a: Vector | Tensor, dtype: NumericMeta | None = None) -> Vector:
    """A vector of zeros, with the shape of ``a``, and its type unless ``dtype`` is given."""
    return filled_as(a, 0, dtype, "zeros_like(a=...)")


def ones_like(a: Vector | Tensor, dtype: NumericMeta | None = None) -> Vector:
    """A vector of ones, with the shape of ``a``, and its type unless ``dtype`` is given."""
    return filled_as(a, 1, dtype, "ones_like(a=...)")


def empty_like(a: Vector | Tensor, dtype: NumericMeta | None = None) -> Vector:
    """A vector of zeros, as from :func:`zeros_like` with ``a`` and ``dtype``: a vector is never uninitialised."""
    return filled_as(a, 0, dtype, "empty_like(a=...)")


# Float32x4 and its kin: powers of two up to 256 bits, or 128 for elements of a byte or less.
ALIASES = {
    f"{dtype.__name__}x{1 << log}": VectorAlias(dtype, 1 << log)
    for dtype in n.SCALAR_TYPES
    if dtype.width not in (1, 6) and dtype is not n.Index
    for log in range(6)
    if dtype.width << log <= (256 if dtype.width > 8 else 128)
}
__all__ = ["Vector", "VectorAlias", "empty_like", "full", "full_like", "ones_like", "zeros_like"]
