"""Tensors: a pointer, or a coordinate, seen through a layout."""

from __future__ import annotations

import math
from typing import Annotated, Any, NamedTuple, overload

from ...ir import builder
from ...keywords import also_keyword
from ...layout import (
    ComposedLayout,
    IntTuple,
    IntTupleLike,
    Layout,
    Swizzle,
    View,
    add_coords,
    coalesce,
    flatten,
    make_fragment_layout_like,
    make_identity_layout,
    make_ordered_layout,
    offset_of,
    slice_and_offset,
    to_tree,
    tree_text,
)
from ...layout.leaf import divides
from ...layout.tree import map_tree, wrap
from ...layout.view import outer_layout
from ..annotations import IntLike, ValueLike
from ..enum import AddressSpace
from ..numeric import Boolean, Int64, Numeric, NumericMeta, scalar_type
from ..values.structure import Composite, NotANumber
from ..vector import TensorShape, Vector, VectorAlias, concatenate
from .pointer import Pointer, natural_alignment, stored_bits

__all__ = [
    "Tensor", "add_offset", "get_iter", "get_layout", "make_fragment_like", "make_identity_tensor", "make_rmem_tensor",
    "make_view", "memref_load", "memref_load_vec", "memref_store", "memref_store_vec",
]  # fmt: skip

_REGISTER_ALIGNMENT = 16


class TensorType(NamedTuple):
    """All of a tensor in memory but its address."""

    element_type: NumericMeta
    layout: Layout | ComposedLayout
    address_space: AddressSpace
    alignment: int

    @staticmethod
    def get(
        elem_ty: NumericMeta,
        layout: Layout | ComposedLayout,
        address_space: int = AddressSpace.Register,
        alignment: int | None = None,
    ) -> TensorType:
        """The type of a tensor that is by default in registers, and aligned to its element."""
        dtype = scalar_type(elem_ty)
        return TensorType(dtype, layout, AddressSpace(address_space), alignment or natural_alignment(dtype))


class Tensor(View, Composite, NotANumber):
    """A pointer seen through a layout: element ``c`` is at ``pointer + layout(c)``.

    A jit function sees each torch tensor as one, and :func:`make_view` builds others. Every operation of the layout
    algebra takes a tensor, and returns one that shares its memory.

    ``t[i, j]`` reads an element, and ``t[i, j] = v`` converts ``v`` and writes it. With a ``None`` in the coordinate,
    as in ``t[i, None]``, the result is a slice. A single integer counts through the **whole** tensor with the first
    mode fastest, so ``t[i]`` is not a row. Negative indices do not wrap. The CPU back end checks bounds, and a GPU does
    not.

    A *coordinate tensor*, as from :func:`make_identity_tensor`, has no memory, and its elements are coordinates.

    Attributes:
        layout: a :class:`Layout` or a :class:`ComposedLayout`.

    Raises:
        LayoutError: if a coordinate is not nested as the shape is.
        IndexError: if a static index is outside a register tensor.
        CompileError: if a jit function, and not a kernel, reads or writes an argument's elements.

    Example:
        >>> @flyc.kernel
        ... def diagonal_kernel(x):
        ...     row = x[fx.thread_idx.x, None]
        ...     row[fx.thread_idx.x] = 1
        >>> @flyc.jit
        ... def diagonal(x):
        ...     diagonal_kernel(x).launch(block=x.shape[0])
        >>> diagonal(x := torch.zeros(2, 3))
        >>> x.tolist()
        [[1.0, 0.0, 0.0], [0.0, 1.0, 0.0]]
    """

    _iterator: Any
    layout: Any
    _instead = "compare an element, or its .load()"

    def __init__(self, tensor: Tensor | Pointer | IntTupleLike, layout: Layout | ComposedLayout | None = None) -> None:
        self._iterator, self.layout = tensor, layout
        if layout is None:
            whole = as_tensor(tensor, "Tensor")
            self._iterator, self.layout = whole._iterator, whole.layout

    @property
    def shape(self) -> IntTuple:
        """The layout's shape. ``m, n = t.shape.unpack()`` gives the extents as Python ints or run-time integers."""
        return self.layout.shape

    @property
    def stride(self) -> IntTuple:
        """The layout's stride."""
        return self.layout.stride

    @property
    def dtype(self) -> NumericMeta:
        """The elements' type. A coordinate tensor has none, and raises ``TypeError``."""
        return self._pointer.dtype

    @property
    def address_space(self) -> AddressSpace:
        """Where the elements are."""
        return self._pointer.address_space

    @property
    def alignment(self) -> int:
        """The known alignment of the iterator, in bytes."""
        return self._pointer.alignment

    element_type = value_type = dtype
    memspace = address_space

    @property
    def type(self) -> TensorType:
        """The ``element_type``, the ``layout``, the ``address_space`` and the ``alignment``."""
        return TensorType(self.dtype, self.layout, self.address_space, self.alignment)

    @property
    def leading_dim(self) -> int | None:
        """The first top-level mode whose stride is a static 1, or ``None`` if there is none."""
        strides = wrap(self.layout.stride_tree)
        return next((mode for mode, stride in enumerate(strides) if type(stride) is int and stride == 1), None)

    @property
    def _pointer(self) -> Pointer:
        if not isinstance(self._iterator, Pointer):
            raise TypeError(f"{self} is a coordinate tensor: it has no memory and no element type")
        return self._iterator

    def __repr__(self) -> str:
        origin = self._iterator._text() if isinstance(self._iterator, Pointer) else tree_text(self._iterator)
        return f"Tensor<{origin}, {self.layout.text}>"

    def _rebind(self, layout: Layout | ComposedLayout, offset: IntTupleLike = 0) -> Tensor:
        return Tensor(_advanced(self._iterator, offset), layout)

    def _widen(self, leaf: IntLike) -> Any:
        is_global = isinstance(self._iterator, Pointer) and self._iterator.address_space <= AddressSpace.Global
        return Int64(leaf) if is_global else leaf

    def _coord(self, key: IntTupleLike) -> Any:
        coord = to_tree(key)
        return (
            coord[0]
            if type(coord) is tuple and len(coord) == 1 and type(self.layout.shape_tree) is not tuple
            else coord
        )

    def _offset(self, key: IntTupleLike) -> Any:
        return offset_of(self._coord(key), self.layout, self._widen)

    def _pointer_at(self, key: Any = 0) -> Pointer:
        return self._pointer + self._offset(key)

    def __getitem__(self, key: IntTupleLike) -> Any:
        coord = self._coord(key)
        if any(part is None for part in flatten(coord)):
            return self._rebind(*slice_and_offset(self.layout, coord, self._widen))
        if isinstance(self._iterator, Pointer):
            return self._iterator[self._offset(coord)]
        return IntTuple(add_coords(self._iterator, offset_of(coord, self.layout)))

    def __setitem__(self, key: IntTupleLike, value: ValueLike) -> None:
        if any(part is None for part in flatten(self._coord(key))):
            self[key].store(value)
        elif isinstance(value, Vector):
            raise TypeError(f"one element cannot hold {value!r}: store it to a slice, or use its .store method")
        else:
            self._pointer[self._offset(key)] = value

    def __bool__(self) -> bool:
        if isinstance(self._iterator, Pointer) and self.dtype is Boolean:
            raise TypeError(f"{self} has no single truth value: test one of its elements")
        return True  # as in `if bias:`, for an argument that may be None

    def __iter__(self) -> Any:
        return (self[i] for i in range(self._count("iterating")))

    def _count(self, what: str) -> int:
        if not self.layout.is_static_shape:
            raise TypeError(
                f"{what} needs a static shape, but each ? in {self} is known only at run time; take a tile with "
                "fx.local_tile, loop over range(), or pass the tensor as flyc.from_dlpack(x) to compile for its shape"
            )
        return math.prod(flatten(self.layout.shape_tree))

    def _run(self) -> int:
        """How many elements, in logical order, one access can move. They must fill whole bytes."""
        run, per_byte = self._adjacent(), 8 // math.gcd(8, stored_bits(self.dtype))
        if per_byte == 1 or run % per_byte:
            return run if per_byte == 1 else 1
        starts = [self._offset(i) for i in range(0, self._count("an access"), run)]
        return run if self._pointer._bits % 8 == 0 and all(divides(per_byte, start) for start in starts) else 1

    def _adjacent(self) -> int:
        """How many elements, in logical order, always lie next to each other in memory."""
        flat = coalesce(outer_layout(self))
        extents, strides = flatten(flat.shape_tree), flatten(flat.stride_tree)
        run = extents[0] if type(strides[0]) is int and strides[0] == 1 else 1
        if self._pointer._swizzle is not None:
            return 1
        if isinstance(self.layout, ComposedLayout):
            if not (isinstance(self.layout.inner, Swizzle) and isinstance(self.layout.outer, Layout)):
                return 1
            starts = [x if type(x) is int else x.divisibility for x in (self.layout.offset_tree, *strides[1:])]
            return math.gcd(run, 1 << self.layout.inner.base, *starts)
        return run

    def load(self) -> Vector:
        """Read all elements, as a vector of the tensor's shape whose lane ``i`` is ``self[i]``.

        Neighbours in memory are read up to 16 bytes at a time where they are aligned. :meth:`Vector.at` takes the
        tensor's coordinates.

        Returns:
            A :class:`Vector` of the tensor's type.

        Raises:
            TypeError: if the shape is not static. Take a tile first.

        Example:
            >>> @flyc.kernel
            ... def double_kernel(x):
            ...     mine = fx.local_tile(x, 4, fx.thread_idx.x)
            ...     mine.store(mine.load() * 2)
            >>> @flyc.jit
            ... def double(x):
            ...     double_kernel(x).launch(block=2)
            >>> double(x := torch.arange(8))
            >>> x
            tensor([ 0,  2,  4,  6,  8, 10, 12, 14])
        """
        count, shape = self._count("loading a whole tensor"), TensorShape(wrap(self.layout.shape_tree))
        if not isinstance(self._iterator, Pointer):
            return Vector.from_elements([element.tree for element in self]).reshape(shape)
        run = self._run()
        if run == 1:
            return Vector.from_elements(self).reshape(shape)
        piece = VectorAlias(self.dtype, run)
        return concatenate([self._pointer_at(i).load(piece) for i in range(0, count, run)]).reshape(shape)

    @also_keyword(vector="value")
    def store(self, value: Vector) -> None:
        """Set ``self[i]`` to lane ``i`` of ``value``, converted to the element type. A scalar fills the tensor.

        Raises:
            TypeError: if the shape is not static.
            ValueError: if the vector has another number of lanes.
        """
        count, run = self._count("storing a whole tensor"), self._run()
        value = value.to(self.dtype) if isinstance(value, Vector) else Vector.filled(count, value, self.dtype)
        if len(value) != count:
            raise ValueError(f"cannot store {len(value)} lanes in {self}, which has {count} elements")
        for i in range(0, count, run):
            self._pointer[self._offset(i)] = value[i] if run == 1 else value if run == count else value[i : i + run]

    def fill(self, value: ValueLike) -> None:
        """Set every element to the scalar ``value``, converted to the element type.

        Raises:
            TypeError: if the shape is not static.
        """
        self.store(self.dtype(value))


def as_tensor(x: object, what: str) -> Tensor:
    if not isinstance(x, Tensor):
        raise TypeError(f"{what} needs a tensor, got {x!r}")
    return x


def make_view(iter: Pointer | IntTupleLike, layout: Layout | ComposedLayout) -> Tensor:
    """The tensor whose element ``c`` is at ``iter + layout(c)``. It reshapes a tensor without moving data.

    Args:
        iter: a pointer, as from :func:`get_iter`. An integer or a tuple gives a coordinate tensor.
        layout: a plain or a composed layout, in elements.

    Returns:
        A tensor over the memory at ``iter``.

    Raises:
        TypeError: if ``layout`` is not a layout.

    Example:
        >>> @flyc.kernel
        ... def read_kernel(x):
        ...     matrix = fx.make_view(fx.get_iter(x), fx.make_layout((2, 3), (3, 1)))
        ...     fx.printf("{}", matrix[1, None].load())
        >>> @flyc.jit
        ... def read(x):
        ...     read_kernel(x).launch()
        >>> read(torch.arange(6))
        [3, 4, 5]
    """
    if not isinstance(layout, Layout | ComposedLayout):
        raise TypeError(f"make_view needs a layout, got {layout!r}")
    return Tensor(iter if isinstance(iter, Pointer) else to_tree(iter), layout)


def make_identity_tensor(shape: IntTupleLike) -> Tensor:
    """The coordinate tensor of a ``shape``: ``t[c] == c``. Tiled as the data is, it says where each element is.

    Returns:
        A tensor with no memory, whose elements are :class:`IntTuple` objects.

    Raises:
        LayoutError: if an extent is negative.

    Example:
        >>> where = fx.local_tile(fx.make_identity_tensor((100, 60)), (32, 32), (3, 1))
        >>> where[5, 0], fx.elem_less(where[5, 0], (100, 60))
        (IntTuple<(101,32)>, Boolean(False))
    """
    layout = make_identity_layout(shape)
    return Tensor(map_tree(lambda _: 0, layout.shape_tree), layout)


@also_keyword(memref="tensor")
def get_iter(tensor: Tensor) -> Annotated[Any, Pointer | IntTuple]:
    """A tensor's :class:`Pointer`, or a coordinate tensor's origin.

    Returns:
        A :class:`Pointer`, or for a coordinate tensor an :class:`IntTuple`.

    Raises:
        TypeError: if ``tensor`` is not a tensor.

    Example:
        >>> @flyc.jit
        ... def report(x):
        ...     print(fx.get_iter(x))
        >>> report(torch.zeros(4))
        Pointer<f32, global>
    """
    iterator = as_tensor(tensor, "get_iter")._iterator
    return iterator if isinstance(iterator, Pointer) else IntTuple(iterator)


@also_keyword(memref="tensor")
def get_layout(tensor: Tensor) -> Layout | ComposedLayout:
    """``tensor.layout``."""
    return as_tensor(tensor, "get_layout").layout


def _advanced(iterator: Pointer | IntTupleLike, offset: IntTupleLike) -> Any:
    step = to_tree(offset)
    return iterator + step if isinstance(iterator, Pointer) else add_coords(to_tree(iterator), step)


@overload
def add_offset(ptr: Pointer, offset: IntTupleLike) -> Pointer: ...
@overload
def add_offset(ptr: IntTupleLike, offset: IntTupleLike) -> IntTuple: ...
def add_offset(ptr: Pointer | IntTupleLike, offset: IntTupleLike) -> Pointer | IntTuple:
    """Advance a pointer by elements, or a coordinate tensor's origin by a coordinate."""
    moved = _advanced(ptr, offset)
    return moved if isinstance(moved, Pointer) else IntTuple(moved)


def storage_bytes(shape_or_layout: IntTupleLike | Layout | ComposedLayout, dtype: NumericMeta) -> tuple[Any, int]:
    """The layout of a new tensor, and the bytes that it takes."""
    layout = shape_or_layout
    if not isinstance(layout, Layout | ComposedLayout):
        layout = make_ordered_layout(layout, 0)
    outer = outer_layout(layout)
    modes = list(zip(flatten(outer.shape_tree), flatten(outer.stride_tree), strict=True))
    if not layout.is_static:
        raise ValueError(
            f"a new tensor needs a static layout, but each ? in {layout.text} is known only at run time; pass the size "
            "as an fx.Constexpr, or for shared memory view fx.get_dyn_shared(dtype) and give the launch smem="
        )
    if not all(type(stride) is int and stride >= 0 for _, stride in modes):
        raise ValueError(f"a new tensor needs a static layout with strides of 0 or more, got {layout.text}")
    elements = 1 + sum(max(extent - 1, 0) * stride for extent, stride in modes)
    if isinstance(layout, ComposedLayout):
        if not isinstance(layout.inner, Swizzle):
            raise ValueError(f"a new tensor's layout may be composed only with a swizzle, got {layout.text}")
        period = 1 << layout.inner.base + layout.inner.mask
        elements = -(-(elements + layout.offset_tree) // period) * period
    return layout, -(-elements * stored_bits(scalar_type(dtype)) // 8)


def make_rmem_tensor(shape_or_layout: IntTupleLike | Layout | ComposedLayout, dtype: NumericMeta) -> Tensor:
    """An uninitialised tensor in the thread's own registers, which is also called a fragment.

    It stays in registers as long as every index into it is static, so loop over it with :func:`range_constexpr`.

    Args:
        shape_or_layout: a static shape, which is laid out column-major, or a static layout.
        dtype: the type of the elements.

    Returns:
        A tensor that only this thread sees.

    Raises:
        ValueError: if the layout is not static, or takes more than 512 KiB.

    Example:
        >>> @flyc.jit
        ... def run():
        ...     acc = fx.make_rmem_tensor(3, fx.Int32)
        ...     acc.fill(0)
        ...     for k in range(4):
        ...         acc[1] += k
        ...     fx.printf("{}", acc.load())
        >>> run()
        [0, 6, 0]
    """
    layout, nbytes = storage_bytes(shape_or_layout, dtype)
    if nbytes > builder.MAX_REGISTER_BYTES:
        limit = builder.MAX_REGISTER_BYTES
        raise ValueError(f"a register tensor has at most {limit} bytes, but {layout.text} takes {nbytes}")
    base = builder.current().registers(nbytes)
    return Tensor(Pointer(scalar_type(dtype), AddressSpace.Register, base, _REGISTER_ALIGNMENT, _extent=nbytes), layout)


def make_fragment_like(tensor: Tensor | Layout | ComposedLayout, dtype: NumericMeta | None = None) -> Tensor:
    """An uninitialised register tensor of the same shape as ``tensor``, laid out by :func:`make_fragment_layout_like`.

    Args:
        tensor: a tensor or a layout, of a static shape.
        dtype: the type of the elements. By default it is the tensor's.

    Returns:
        A tensor in the thread's own registers.

    Raises:
        LayoutError: if the shape is not static.
        TypeError: if there is no ``dtype``, and ``tensor`` has none.
        ValueError: if it would take more than 512 KiB.

    Example:
        >>> @flyc.jit
        ... def report(x):
        ...     print(fx.make_fragment_like(fx.local_tile(x, (2, 4), (0, 0)), fx.Float16))
        >>> report(torch.zeros(64, 64))
        Tensor<f16, register, (2,4):(1,2)>
    """
    if dtype is None:
        if not (isinstance(tensor, Tensor) and isinstance(tensor._iterator, Pointer)):
            raise TypeError(f"make_fragment_like needs a dtype, since {tensor} has none")
        dtype = tensor.dtype
    return make_rmem_tensor(make_fragment_layout_like(outer_layout(tensor)), dtype)


def memref_load(memref: Tensor, indices: IntTupleLike) -> Annotated[Any, Numeric | Tensor | IntTuple]:
    """``memref[indices]``."""
    return as_tensor(memref, "memref_load")[indices]


def memref_store(value: ValueLike, memref: Tensor, indices: IntTupleLike) -> None:
    """``memref[indices] = value``."""
    as_tensor(memref, "memref_store")[indices] = value


def memref_load_vec(memref: Tensor) -> Vector:
    """``memref.load()``."""
    return as_tensor(memref, "memref_load_vec").load()


def memref_store_vec(vector: Vector, memref: Tensor) -> None:
    """``memref.store(vector)``."""
    as_tensor(memref, "memref_store_vec").store(vector)
