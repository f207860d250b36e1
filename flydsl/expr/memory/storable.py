"""Types that have a place in memory: their size and alignment, and reading and writing them through a byte pointer.

A type joins in by defining four class methods: ``__dsl_size_of__()``, ``__dsl_align_of__()``,
``__peek_from_ptr__(ptr)`` and ``__poke_into_ptr__(ptr, value)``.
"""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, TypeVar

from ...layout import ComposedLayout, IntTuple, Layout, to_tree
from ..annotations import IntLike, ValueLike
from ..numeric import Integer, NumericMeta, Uint8, scalar_type
from ..values.structure import Composite, leaves_of
from .pointer import Pointer, as_pointer, checked_alignment, natural_alignment, recast_iter, stored_bits

if TYPE_CHECKING:
    from .tensor import Tensor

__all__ = ["Align", "Array", "Storage", "dsl_align_of", "dsl_size_of", "peek_from_ptr", "poke_into_ptr"]

_T = TypeVar("_T")


def type_name(kind: object) -> str:
    return getattr(kind, "__name__", None) or repr(kind)


def round_up(offset: int, alignment: int) -> int:
    return -(-offset // alignment) * alignment


class _Scalar:
    """The protocol, on behalf of a scalar type."""

    def __init__(self, dtype: NumericMeta) -> None:
        self._dtype = dtype

    def __dsl_size_of__(self) -> int:
        return self._dtype.width // 8

    __dsl_align_of__ = __dsl_size_of__

    def __peek_from_ptr__(self, ptr: Pointer) -> Any:
        return recast_iter(self._dtype, ptr).load()

    def __poke_into_ptr__(self, ptr: Pointer, value: object) -> None:
        recast_iter(self._dtype, ptr).store(self._dtype(value))


def _storable(x: object) -> Any:
    kind = x if isinstance(x, type) else type(x)
    if hasattr(x, "__dsl_size_of__"):
        return x
    if isinstance(kind, NumericMeta) and getattr(kind, "width", 0) >= 8:
        return _Scalar(kind)
    raise TypeError(
        f"{type_name(x)} has no size in memory; scalars of whole bytes do, and fx.Array, structs and unions of them"
    )


def dsl_size_of(dsl_type: object) -> int:
    """The bytes that ``dsl_type`` takes in memory. A value stands for its type.

    Returns:
        A Python ``int``, which counts a struct's padding.

    Raises:
        TypeError: unless it is a scalar of whole bytes, or an array, a struct or a union.
    """
    return _storable(dsl_type).__dsl_size_of__()


def dsl_align_of(dsl_type: object) -> int:
    """The alignment of ``dsl_type`` in memory, in bytes. A value stands for its type.

    Returns:
        A Python ``int``, which is a power of two.

    Raises:
        TypeError: where :func:`dsl_size_of` does.
    """
    return _storable(dsl_type).__dsl_align_of__()


def _bytes_at(dsl_type: type, ptr: Pointer) -> Pointer:
    return recast_iter(Uint8, as_pointer(ptr, f"a {type_name(dsl_type)} in memory")).aligned(dsl_align_of(dsl_type))


def peek_from_ptr(dsl_type: type[_T], ptr: Pointer) -> _T:
    """Read a value of that type at ``ptr``, which must be aligned for it. The pointer's element type is ignored."""
    return _storable(dsl_type).__peek_from_ptr__(_bytes_at(dsl_type, ptr))


def poke_into_ptr(dsl_type: type, ptr: Pointer, value: object) -> None:
    """Write ``value`` as that type at ``ptr``, which must be aligned for it."""
    _storable(dsl_type).__poke_into_ptr__(_bytes_at(dsl_type, ptr), value)


@functools.cache
def _instantiate(template: type, arguments: str, **attributes: object) -> Any:
    namespace = {"__module__": template.__module__, "__doc__": template.__doc__, **attributes}
    return type(f"{template.__name__}[{arguments}]", (template,), namespace)


def _parameter(cls: type, name: str, usage: str) -> Any:
    if not hasattr(cls, name):
        raise TypeError(f"fx.{cls.__name__} needs its parameters: write {usage}")
    return getattr(cls, name)


def _at_least(alignment: int, natural: int, what: type) -> int:
    if checked_alignment(alignment) < natural:
        raise ValueError(f"{type_name(what)} needs an alignment of at least {natural} bytes, got {alignment}")
    return alignment


class Array(Composite):
    """``Array[E, N]`` or ``Array[E, N, align]``: ``N`` scalars of type ``E`` in a row.

    Peeking one loads nothing. It gives an instance with ``.ptr``, ``a[i]``, ``a[i] = v`` and ``.view(layout)``.

    Raises:
        TypeError: if ``E`` is not a scalar type.
        ValueError: if ``N`` is not static and positive, or ``align`` is not a power of two of at least an element's
            size.
        IndexError: if a static index is out of range.
    """

    dtype: ClassVar[NumericMeta]
    size: ClassVar[int]
    align: ClassVar[int]

    def __class_getitem__(cls, parameters: tuple[Any, ...]) -> Any:
        if not isinstance(parameters, tuple) or len(parameters) not in (2, 3):
            raise TypeError(f"write fx.Array[dtype, size] or fx.Array[dtype, size, align], got {parameters!r}")
        dtype, size = scalar_type(parameters[0]), to_tree(parameters[1])
        if type(size) is not int or size < 1:
            raise ValueError(f"an array's size is a static, positive integer, got {parameters[1]!r}")
        natural = natural_alignment(dtype)
        align = _at_least(parameters[2], natural, dtype) if parameters[2:] else natural
        shown = f"{dtype.__name__}, {size}" + f", {align}" * (align != natural)
        return _instantiate(Array, shown, dtype=dtype, size=size, align=align)

    def __init__(self, ptr: Pointer) -> None:
        self.ptr = recast_iter(_parameter(type(self), "dtype", "fx.Array[dtype, size]"), ptr)

    @classmethod
    def __dsl_size_of__(cls) -> int:
        return -(-_parameter(cls, "size", "fx.Array[dtype, size]") * stored_bits(cls.dtype) // 8)

    @classmethod
    def __dsl_align_of__(cls) -> int:
        return _parameter(cls, "align", "fx.Array[dtype, size]")

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Array:
        return cls(ptr)

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: object) -> None:
        raise TypeError(f"an {cls.__name__} cannot be written whole: peek it, and assign to its elements")

    def _checked(self, index: IntLike | IntTuple, count: int = 1) -> Any:
        index, message = to_tree(index), f"index {{}} is out of range for an {type(self).__name__}"
        if isinstance(index, Integer):
            ((index >= 0) & (index <= self.size - count)).require(message, index)
        elif type(index) is int and not 0 <= index <= self.size - count:
            raise IndexError(message.format(index))
        return index

    def __getitem__(self, index: IntLike | IntTuple) -> Any:
        return self.ptr[self._checked(index)]

    def __setitem__(self, index: IntLike | IntTuple, value: ValueLike) -> None:
        self.ptr[self._checked(index, getattr(value, "numel", 1))] = value

    def __len__(self) -> int:
        return self.size

    def view(self, layout: Layout | ComposedLayout) -> Tensor:
        """The tensor of these elements under ``layout``."""
        return self.ptr.view(layout)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.ptr!r})"


class Align:
    """``Align[T, A]``: the type ``T``, placed on a multiple of ``A`` bytes. Its size and its values are ``T``'s.

    Raises:
        TypeError: unless it is given a type and a number.
        ValueError: if ``A`` is not a power of two, or is less than the alignment of ``T``.
    """

    dtype: ClassVar[Any]
    align: ClassVar[int]

    def __class_getitem__(cls, parameters: tuple[type, int]) -> Any:
        if not isinstance(parameters, tuple) or len(parameters) != 2:
            raise TypeError(f"write fx.Align[type, bytes], got {parameters!r}")
        inner, align = parameters
        _at_least(align, dsl_align_of(inner), inner)
        return _instantiate(Align, f"{type_name(inner)}, {align}", dtype=unaligned(inner), align=align)

    @classmethod
    def __dsl_size_of__(cls) -> int:
        return dsl_size_of(_parameter(cls, "dtype", "fx.Align[type, bytes]"))

    @classmethod
    def __dsl_align_of__(cls) -> int:
        return _parameter(cls, "align", "fx.Align[type, bytes]")

    @classmethod
    def __peek_from_ptr__(cls, ptr: Pointer) -> Any:
        return peek_from_ptr(cls.dtype, ptr)

    @classmethod
    def __poke_into_ptr__(cls, ptr: Pointer, value: object) -> None:
        poke_into_ptr(cls.dtype, ptr, value)


def unaligned(kind: object) -> Any:
    """The type of the values of ``kind``."""
    return getattr(kind, "dtype", kind) if isinstance(kind, type) and issubclass(kind, Align) else kind


class Storage(Composite):
    """``Storage[T](ptr)``: the address of a ``T``. For a struct or a union, ``.field`` is the field's ``Storage``.

    Raises:
        TypeError: if ``T`` is left out, or has no size in memory.
    """

    _type: ClassVar[Any]

    def __class_getitem__(cls, dsl_type: type) -> Any:
        dsl_size_of(dsl_type)
        return _instantiate(Storage, type_name(dsl_type), _type=dsl_type)

    def __init__(self, ptr: Pointer) -> None:
        vars(self)["_ptr"] = _bytes_at(_parameter(type(self), "_type", "fx.Storage[type]"), ptr)

    def peek(self) -> Annotated[Any, object]:
        """The value that is here now. A struct is read field by field.

        Returns:
            A value of the storage's type. For an :class:`Array` it refers to the memory, and nothing is loaded.

        Raises:
            TypeError: for a union, of which only a field has a value.
        """
        return peek_from_ptr(self._type, self._ptr)

    def poke(self, value: object) -> None:
        """Write ``value`` here, as the storage's type.

        Raises:
            TypeError: for a union or an array, which cannot be written whole.
        """
        poke_into_ptr(self._type, self._ptr, value)

    def __getattr__(self, name: str) -> Any:
        places: Any = getattr(unaligned(self._type), "_places", dict)() if not name.startswith("__") else {}
        if name not in places:
            known = f"; its fields are {', '.join(places)}" if places else ""
            raise AttributeError(f"a {type(self).__name__} has no field {name!r}{known}")
        kind, offset = places[name]
        return Storage.__class_getitem__(kind)(self._ptr + offset)

    def __setattr__(self, name: str, value: object) -> None:
        """Only a view of memory may take a field's place, as in ``s.tile = s.tile.peek()``. That writes nothing."""
        leaves = leaves_of(value)
        if not (leaves and all(isinstance(leaf, Pointer) for leaf in leaves)):
            raise AttributeError(f"a {type(self).__name__} is an address: write to it with .{name}.poke(value)")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._ptr!r})"
