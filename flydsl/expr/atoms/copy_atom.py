"""Copy atoms: one instruction that moves data, and which threads move which values."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Concatenate, ParamSpec, TypeVar

from ...layout import Layout, size
from ..atomic import modify
from ..control import when
from ..enum import AtomicOp, SyncScope
from ..memory.pointer import recast_iter, stored_bits
from ..memory.tensor import Tensor
from ..numeric import Boolean, NumericMeta
from ..vector import Vector, VectorAlias, value_type
from .atom import Atom, Operation

__all__ = [
    "CopyAtom", "UniversalAtomic", "UniversalAtomicAdd", "UniversalAtomicAnd", "UniversalAtomicDec",
    "UniversalAtomicInc", "UniversalAtomicMax", "UniversalAtomicMin", "UniversalAtomicOr", "UniversalCopy",
    "UniversalCopy8b", "UniversalCopy16b", "UniversalCopy32b", "UniversalCopy64b", "UniversalCopy128b",
    "make_copy_atom",
]  # fmt: skip

_First = TypeVar("_First")
_Op = TypeVar("_Op", bound="CopyOp")
_P = ParamSpec("_P")


class CopyOp(Operation):
    """A copy instruction, such as :class:`~flydsl.expr.UniversalCopy` or :class:`~flydsl.expr.nvvm.CpAsync`."""

    bit_size: int  # per thread
    structured = False  # whether one call takes a whole nested tile, and not just a start address

    def layouts(self, val_bits: int) -> tuple[Layout, Layout, Layout]:
        """The (thread, value) layouts of the source, of the destination, and the one that tiled copies refer to.

        :meta private:
        """
        return (Layout((1, self.bit_size // val_bits), (0, 1)),) * 3

    def call(self, src: Tensor, dst: Tensor, pred: Boolean | None, **state: object) -> None:
        """:meth:`move` under a predicate.

        :meta private:
        """
        with when(pred):
            self.move(src, dst, **state)

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        """Trace one instruction.

        :meta private:
        """
        raise NotImplementedError


def can_copy_bits(src: NumericMeta, dst: NumericMeta) -> bool:
    """Whether bits may be copied between these types. Integers may carry the bits of any type of their width."""
    return stored_bits(src) == stored_bits(dst) and (src is dst or src.is_integer or dst.is_integer)


def check_no_conversion(op: CopyOp, src: Tensor, dst: Tensor) -> None:
    if not can_copy_bits(src.dtype, dst.dtype):
        raise TypeError(f"{op} does not convert, but copies {src} to {dst}; use dst.store(src.load()) to convert")


def check_bits_fit(op: CopyOp, src: Tensor, dst: Tensor) -> None:
    """Integers may also carry the bits of a type of another width, unless the shapes suggest a conversion.

    So the side with the narrower elements must be a bare address, or have room for all the bits.
    """
    narrow, wide = sorted((src, dst), key=lambda tensor: stored_bits(tensor.dtype))
    bits = stored_bits(narrow.dtype)
    repacks = bits < stored_bits(wide.dtype) and (src.dtype.is_integer or dst.dtype.is_integer)
    if not (repacks and narrow.layout.is_static_shape and int(size(narrow)) in (1, op.bit_size // bits)):
        check_no_conversion(op, src, dst)


class UniversalCopy(CopyOp):
    """The copy instruction of every target: one thread moves contiguous bits between any address spaces.

    They must be aligned to their size. Where only a tensor argument's address or strides spoil that, the copy is
    narrowed to suit. Nothing is converted.

    Args:
        bit_size: how many bits. A GPU moves up to 128 in one instruction.

    Raises:
        ValueError: if they are not whole bytes.
    """

    def __init__(self, bit_size: int) -> None:
        if type(bit_size) is not int or bit_size < 8 or bit_size % 8:
            raise ValueError(f"a copy moves whole bytes, got {bit_size!r} bits")
        self.bit_size = bit_size

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        check_no_conversion(self, src, dst)
        lanes, spare = divmod(self.bit_size, stored_bits(src.dtype))
        if spare:
            raise TypeError(f"{self} does not move whole elements of {src}")
        alignment = (self.bit_size & -self.bit_size) // 8
        source, target = (tensor._pointer_at()._expecting(alignment) for tensor in (src, dst))
        recast_iter(src.dtype, target).store(source.load(VectorAlias(src.dtype, lanes) if lanes > 1 else None))


class UniversalAtomic(CopyOp):
    """A copy instruction that does ``dst = atomic_op(dst, src)``, with relaxed ordering.

    Args:
        atomic_op: what to do, as for :func:`atomic_rmw`.
        val_type: how to read the bits. With a vector type, such as ``fx.Float32x4``, one call updates that many
            contiguous elements, which must be aligned as for a :class:`UniversalCopy`.
        syncscope: a :class:`SyncScope` that includes every thread which uses the element.
    """

    def __init__(
        self, atomic_op: AtomicOp, val_type: NumericMeta | type[Vector], syncscope: str = SyncScope.System
    ) -> None:
        self._element, self._lanes = value_type(val_type)
        self.atomic_op, self.syncscope = AtomicOp(atomic_op), syncscope
        self.val_type = val_type if self._lanes else self._element

    bit_size = property(lambda self: self._element.width * (self._lanes or 1), doc="The bits that each thread moves.")

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        if (dst.dtype.width, dst.dtype.is_float) != (self._element.width, self._element.is_float):
            raise TypeError(f"{self} cannot update {dst}")
        target = recast_iter(self._element, dst._pointer_at())
        if self._lanes:
            target = target.aligned((self.bit_size & -self.bit_size) // 8)
        value = src._pointer_at().load(VectorAlias(src.dtype, self._lanes)) if self._lanes else src[0]
        modify(self.atomic_op, target, value, "relaxed", self.syncscope, returns=False)


def _preset(cls: Callable[Concatenate[_First, _P], _Op], first: _First, name: str) -> Callable[_P, _Op]:
    preset = functools.partial(cls, first)
    what = f"does ``AtomicOp.{first.name}``" if isinstance(first, AtomicOp) else f"moves {first} bits for each thread"
    preset.__dict__.update(__name__=name, __doc__=f"Make the :class:`{cls.__name__}` instruction that {what}.")
    return preset


UniversalCopy8b, UniversalCopy16b, UniversalCopy32b, UniversalCopy64b, UniversalCopy128b = (
    _preset(UniversalCopy, bits, f"UniversalCopy{bits}b") for bits in (8, 16, 32, 64, 128)
)
(
    UniversalAtomicAdd, UniversalAtomicMax, UniversalAtomicMin, UniversalAtomicAnd, UniversalAtomicOr,
    UniversalAtomicInc, UniversalAtomicDec,
) = (
    _preset(UniversalAtomic, op, f"UniversalAtomic{op.name}") for op in list(AtomicOp)[:7]
)  # fmt: skip


class CopyAtom(Atom):
    """A copy operation on values of ``val_bits`` bits. Build one with :func:`make_copy_atom`.

    Attributes:
        layout_src_tv, layout_dst_tv: map (thread, value) to a position among all the values of one call.
        layout_ref_tv: the one of those two that a tiled copy's layout describes.
    """

    def __init__(self, op: CopyOp, val_bits: int) -> None:
        if val_bits < 1 or op.bit_size % val_bits:
            raise ValueError(f"{op} does not move a whole number of {val_bits}-bit values")
        super().__init__(op)
        self.val_bits, self._values = val_bits, op.bit_size // val_bits
        self.layout_src_tv, self.layout_dst_tv, self.layout_ref_tv = op.layouts(val_bits)


def make_copy_atom(copy_op_type: CopyOp, elem_type: int | type) -> CopyAtom:
    """The atom that moves values of one type with one copy instruction.

    Args:
        copy_op_type: the instruction, such as ``fx.UniversalCopy128b()`` or ``fx.nvvm.CpAsync()``.
        elem_type: a scalar type, or a number of bits. Only the width matters.

    Returns:
        An atom for :func:`copy`, or to lay out over threads with :func:`make_tiled_copy_tv`.

    Raises:
        TypeError: if the first argument is not a copy instruction.
        ValueError: if the instruction does not move a whole number of such values.

    Example:
        >>> atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float16)
        >>> atom.layout_src_tv  # one thread, and eight values
        Layout<(1,8):(0,1)>
    """
    if not isinstance(copy_op_type, CopyOp):
        raise TypeError(f"make_copy_atom needs a copy operation, such as fx.UniversalCopy32b(); got {copy_op_type!r}")
    return CopyAtom(copy_op_type, elem_type if type(elem_type) is int else stored_bits(value_type(elem_type)[0]))
