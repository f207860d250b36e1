"""Tensors and pointers as arguments of a jit function."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from ... import environment
from ...expr import numeric as n
from ...expr.enum import AddressSpace
from ...expr.memory.pointer import POINTER_TYPES, Pointer, PointerType, checked_alignment, natural_alignment
from ...expr.memory.tensor import Tensor
from ...ir.builder import Function
from ...layout import Layout
from ...runtime.device import CPU, gpu_driver
from .dlpack import Array, Producer, read_dlpack
from .pytorch import address_of, is_tensor

Ints = int | list[int] | tuple[int, ...]

NARROW = 2**31 - 2**24  # sizes under this fit an Int32, with room for a ragged edge's overhang
_BY_NAME = {
    np.dtype(dtype.numpy_dtype).name: dtype
    for dtype in reversed(n.SCALAR_TYPES)
    if dtype.numpy_dtype and dtype.width not in (4, 6)
}


@functools.cache
def _element_type(dtype: Hashable) -> Any:
    name = str(dtype).removeprefix("torch.")
    if name not in _BY_NAME:
        raise TypeError(f"tensors of {dtype} are not supported; view packed data as uint8")
    return _BY_NAME[name]


def read_array(x: object) -> Array | None:
    """The memory of a torch tensor, a NumPy array or any DLPack producer."""
    if is_tensor(x):
        if x.is_meta and environment.compile_only():
            return Array(0, _element_type(x.dtype), tuple(x.shape), x.stride(), None, x)
        return Array(address_of(x), _element_type(x.dtype), tuple(x.shape), x.stride(), x.get_device(), x)
    if isinstance(x, np.ndarray):
        if any(stride % x.itemsize for stride in x.strides):
            raise TypeError(f"an array's strides must be whole elements, got {x.strides} bytes for {x.dtype}")
        strides = tuple(stride // x.itemsize for stride in x.strides)
        return Array(x.ctypes.data, _element_type(x.dtype), x.shape, strides, CPU, x, not x.flags.writeable)
    return read_dlpack(x) if hasattr(x, "__dlpack__") else None


class RunTime(NamedTuple):
    """An extent or a stride that is passed at each call."""

    width: int
    divisibility: int = 1


class TensorSpec(NamedTuple):
    """What a tensor argument's code depends on."""

    dtype: n.NumericMeta
    alignment: int
    shape: tuple[int | RunTime, ...]
    strides: tuple[int | RunTime, ...]
    read_only: bool

    @property
    def format(self) -> str:
        return "Q" + "q" * sum(isinstance(leaf, RunTime) for leaf in self.shape + self.strides)

    def trace(self, function: Function) -> Tensor:
        def leaf(x: int | RunTime) -> Any:
            return (
                n.SIGNED[x.width](function.parameter(f"i{x.width}"))._multiple_of(x.divisibility)
                if isinstance(x, RunTime)
                else x
            )

        pointer = PointerSpec(PointerType(self.dtype, AddressSpace.Global, self.alignment)).trace(function)
        shape, strides = (tuple(map(leaf, leaves)) for leaves in (self.shape, self.strides))
        return Tensor(pointer, Layout(shape, strides) if len(shape) > 1 else Layout(*shape or (1,), *strides or (0,)))

    def words(self, array: Array) -> tuple[int, ...] | None:
        """The words of an array, if code for this spec suits it."""
        same_kind = (array.dtype, len(array.shape)) == (self.dtype, len(self.shape))
        if not same_kind or array.address % self.alignment or array.read_only > self.read_only:
            return None
        pairs = list(zip(self.shape + self.strides, array.shape + array.strides, strict=True))
        widths = [_extent_width(array)] * len(self.shape) + [_stride_width(array)] * len(self.shape)
        for i, (leaf, value) in enumerate(pairs):
            unused = i >= len(self.shape) and array.shape[i - len(self.shape)] <= 1
            fits = (
                value % leaf.divisibility == 0 and leaf.width >= widths[i] if type(leaf) is RunTime else leaf == value
            )
            if not (fits or unused):
                return None
        return array.word, *(value for leaf, value in pairs if isinstance(leaf, RunTime))

    def spans(self, words: Sequence[Any]) -> list[tuple[int, int]]:
        address, *rest = words
        leaves = [rest.pop(0) if isinstance(leaf, RunTime) else leaf for leaf in self.shape + self.strides]
        shape, size = leaves[: len(self.shape)], natural_alignment(self.dtype)
        reaches = [(extent - 1) * stride * size for extent, stride in zip(shape, leaves[len(shape) :], strict=True)]
        return (
            []
            if 0 in shape
            else [(address + sum(r for r in reaches if r < 0), address + sum(r for r in reaches if r > 0) + size)]
        )


class PointerSpec(NamedTuple):
    type: PointerType

    @property
    def format(self) -> str:
        return "Q"

    def trace(self, function: Function) -> Pointer:
        kind, space = self.type, AddressSpace(self.type.address_space)  # type: ignore[arg-type]
        return Pointer(kind.element_type, space, function.parameter(POINTER_TYPES[space]), kind.alignment)

    def spans(self, words: Sequence[Any]) -> None:
        """Unknown."""


def _check_aligned(address: int, alignment: int) -> None:
    if address % alignment:
        raise ValueError(f"the address {address:#x} is not aligned to {alignment} bytes")


def _extent_width(array: Array) -> int:
    return 32 if math.prod(array.shape) < NARROW and max(array.shape, default=0) < NARROW else 64


def _stride_width(array: Array) -> int:
    reach = sum(max(extent, 1) * abs(stride) for extent, stride in zip(array.shape, array.strides, strict=True))
    return 32 if reach < NARROW else 64


@functools.cache
def _bare_spec(dtype: n.NumericMeta, rank: int, unit: int, width: int, read_only: bool) -> TensorSpec:
    strides = tuple(1 if axis == unit else RunTime(64) for axis in range(rank))
    return TensorSpec(dtype, natural_alignment(dtype), (RunTime(width),) * rank, strides, read_only)


def describe_array(array: Array) -> tuple[TensorSpec, tuple[int, ...], int | None]:
    """A bare tensor: all is passed at run time, but for its first unit stride."""
    strides = array.strides
    unit = strides.index(1) if 1 in strides else len(strides)
    spec = _bare_spec(array.dtype, len(strides), unit, _extent_width(array), array.read_only)
    _check_aligned(array.address, spec.alignment)
    return spec, (array.word, *array.shape, *strides[:unit], *strides[unit + 1 :]), array.device


class TensorArgument:
    """What :func:`from_dlpack` returns: a tensor whose extents and strides are static until marked otherwise."""

    def __init__(self, tensor: Producer, assumed_align: int | None = None, use_32bit_stride: bool = False) -> None:
        array = read_array(tensor)
        if array is None:
            raise TypeError(f"expected a torch tensor, a NumPy array or a DLPack producer, got {type(tensor).__name__}")
        self._array, self._alignment = array, checked_alignment(assumed_align or natural_alignment(array.dtype))
        _check_aligned(array.address, self._alignment)
        self._stride_width = _stride_width(array) if use_32bit_stride else 64
        self._shape: list[int | RunTime] = list(array.shape)
        self._strides: list[int | RunTime] = list(array.strides)
        self._described: tuple[TensorSpec, tuple[int, ...], int | None] | None = None

    def _mark(
        self,
        leaves: list[int | RunTime],
        values: Sequence[int],
        width: int,
        dims: Ints,
        divisibility: Ints,
    ) -> Self:
        dims = list(dims) if isinstance(dims, list | tuple) else [dims]
        divisors = list(divisibility) if isinstance(divisibility, list | tuple) else [divisibility] * len(dims)
        if len(divisors) != len(dims) or not all(type(d) is int and -len(values) <= d < len(values) for d in dims):
            raise ValueError(f"expected axes under {len(values)}, each with a divisibility; got {dims} and {divisors}")
        for dim, divisor in zip(dims, divisors, strict=True):
            if type(divisor) is not int or divisor < 1 or divisor & divisor - 1:
                raise ValueError(f"a divisibility is a power of two, got {divisor!r}")
            # The stride of an axis of extent 1 is never used, so it can be anything.
            if values[dim] % divisor and (leaves is self._shape or self._array.shape[dim] > 1):
                raise ValueError(f"axis {dim} has the value {values[dim]}, which {divisor} does not divide")
        for dim, divisor in zip(dims, divisors, strict=True):
            leaves[dim] = RunTime(width, divisor)
        self._described = None
        return self

    def mark_shape_dynamic(self, dims: Ints, divisibility: Ints = 1) -> Self:
        """Pass the extents of the axes ``dims`` at run time, as multiples of ``divisibility``.

        Returns:
            ``self``, so that calls can be chained.

        Raises:
            ValueError: if there is no such axis, or a divisibility is not a power of two that divides the value.
        """
        return self._mark(self._shape, self._array.shape, _extent_width(self._array), dims, divisibility)

    def mark_stride_dynamic(self, dims: Ints, divisibility: Ints = 1) -> Self:
        """Pass the strides of the axes ``dims`` at run time, as multiples of ``divisibility``.

        Returns:
            ``self``, so that calls can be chained.

        Raises:
            ValueError: if there is no such axis, or a divisibility is not a power of two that divides the value.
        """
        return self._mark(self._strides, self._array.strides, self._stride_width, dims, divisibility)

    def mark_layout_dynamic(self, leading_dim: int | None = None, divisibility: int = 1) -> Self:
        """Pass all extents and strides at run time, but for one stride of 1.

        Args:
            leading_dim: the axis whose stride stays static. By default, the first whose stride is 1, if there is one.
            divisibility: a power of two that divides the other strides.

        Returns:
            ``self``, so that calls can be chained.

        Raises:
            RuntimeError: if the stride of ``leading_dim`` is not 1.
        """
        strides = self._array.strides
        axes = list(range(len(strides)))
        if leading_dim is None and 1 in strides:
            leading_dim = strides.index(1)
        if leading_dim is not None and (not -len(axes) <= leading_dim < len(axes) or strides[leading_dim] != 1):
            raise RuntimeError(
                f"the leading axis must have stride 1, but axis {leading_dim} of the strides {strides} does not"
            )
        self.mark_stride_dynamic(
            [axis for axis in axes if leading_dim is None or axis != axes[leading_dim]], divisibility
        )
        if leading_dim is not None:
            self._strides[leading_dim] = 1
        return self.mark_shape_dynamic(axes)

    def __cache_signature__(self) -> TensorSpec:
        return self._describe()[0]

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _shape=[*self._shape], _strides=[*self._strides])
        return twin

    def __setstate__(self, state: dict[str, object]) -> None:
        """A deep or unpickled copy wraps a copy of the tensor, which lies elsewhere."""
        vars(self).update(state)
        old, new = self._array, read_array(self._array.owner)
        if new is None or new.strides != old.strides:
            raise ValueError(f"the copy of a wrapped tensor has lost its strides {old.strides}: wrap the copy anew")
        _check_aligned(new.address, self._alignment)
        self._array, self._described = new, None

    def _memory(self) -> Array:
        array = self._array
        if is_tensor(array.owner) and array.owner.data_ptr() != array.address:
            raise ValueError("the tensor has been given other memory since it was wrapped: wrap it again")
        return array

    def _describe(self) -> tuple[TensorSpec, tuple[int, ...], int | None]:
        array = self._memory()
        if self._described is None:
            pairs = zip(self._shape + self._strides, array.shape + array.strides, strict=True)
            words = (array.word, *[value for leaf, value in pairs if type(leaf) is RunTime])
            spec = TensorSpec(array.dtype, self._alignment, tuple(self._shape), tuple(self._strides), array.read_only)
            self._described = spec, words, array.device
        return self._described


def from_dlpack(
    tensor: Producer, *, assumed_align: int | None = None, use_32bit_stride: bool = False
) -> TensorArgument:
    """Wrap a tensor argument so that its extents and strides are static. A bare tensor's are run-time values.

    The jit function is then compiled for each shape, and the kernel can use the extents as Python ints.

    Args:
        tensor: a torch tensor, a NumPy array or any DLPack producer.
        assumed_align: the alignment of its address in bytes, which the kernel may rely on.
        use_32bit_stride: whether strides that are marked as dynamic are passed in 32 bits, and not in 64.

    Returns:
        An object to pass to a jit function in place of ``tensor``, whose memory it shares.

    Raises:
        TypeError: if ``tensor`` is none of those.
        ValueError: if its address is no multiple of ``assumed_align``.

    Example:
        >>> @flyc.jit
        ... def report(x):
        ...     print(x.layout)
        >>> report(flyc.from_dlpack(torch.zeros(4, 8)))
        Layout<(4,8):(8,1)>
        >>> report(flyc.from_dlpack(torch.zeros(4, 8)).mark_shape_dynamic(0, divisibility=4))
        Layout<(?{div=4},8):(8,1)>
    """
    return TensorArgument(tensor, assumed_align, use_32bit_stride)


def from_torch_tensor(
    tensor: Producer, *, assumed_align: int | None = None, use_32bit_stride: bool = False
) -> TensorArgument:
    """:func:`from_dlpack` under another name, with the same ``tensor``, ``assumed_align`` and ``use_32bit_stride``."""
    return TensorArgument(tensor, assumed_align, use_32bit_stride)


class PointerArgument:
    """A raw address. The memory behind it has no known size, so the CPU back end cannot check accesses to it."""

    def __init__(self, kind: PointerType, address: int) -> None:
        if kind.address_space not in (AddressSpace.Generic, AddressSpace.Global):
            raise ValueError(f"an argument points to global memory, not to {kind.address_space.name.lower()} memory")
        _check_aligned(address, kind.alignment)
        self._spec, self._address = PointerSpec(kind), address

    def _describe(self) -> tuple[PointerSpec, tuple[int], int | None]:
        device = gpu_driver().device_of(self._address) if self._address else None
        return self._spec, (self._address,), CPU if device is None and self._address else device


def from_c_void_p(
    element_type: n.NumericMeta,
    pointer: int | ctypes.c_void_p | None,
    *,
    address_space: AddressSpace = AddressSpace.Global,
    assumed_align: int | None = None,
) -> PointerArgument:
    """Wrap a raw address, which the jit function then sees as a :class:`~flydsl.expr.Pointer`.

    Args:
        element_type: the type that it points to.
        pointer: the address, as an int or a ``ctypes.c_void_p``. ``None`` is the null pointer.
        address_space: where it points.
        assumed_align: its alignment in bytes. By default it is the element's.

    Returns:
        An object to pass to a jit function. It does not keep the memory alive.

    Raises:
        TypeError: if ``pointer`` is not an address.
        ValueError: if the address space is not global memory.

    Example:
        >>> @flyc.kernel
        ... def set_kernel(pointer):
        ...     pointer[1] = 7
        >>> @flyc.jit
        ... def set_second(pointer):
        ...     set_kernel(pointer).launch()
        >>> x = torch.zeros(2)
        >>> set_second(flyc.from_c_void_p(fx.Float32, x.data_ptr()))
        >>> x
        tensor([0., 7.])
    """
    address = pointer.value if isinstance(pointer, ctypes.c_void_p) else pointer
    if address is not None and (type(address) is not int or not 0 <= address < 2**64):
        raise TypeError(f"a pointer is an int, a ctypes.c_void_p or None; got {pointer!r}")
    return PointerArgument(PointerType.get(element_type, address_space, assumed_align), address or 0)
