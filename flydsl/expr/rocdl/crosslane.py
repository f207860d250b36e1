"""Exchanges between the lanes of a wave. The active lanes are those that control flow has brought to the call."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, overload

from ...ir.builder import Value
from ...isa import crosslane
from ...keywords import also_keyword
from ..numeric import Boolean, Int32, Int64, NumericMeta, Operand, OrScalar, V, as_numeric
from ..nvvm.operands import static_count
from ..raw.llvm import LLVMStruct, StructType
from ..raw.operation import builder, operation
from ..raw.value import Number, NumberType, immediate, like, plain, resize
from ..vector import Vector, value_type
from .mfma import as_words

__all__ = [
    "ReadfirstlaneOp", "ballot", "ds_bpermute", "permlane16_swap", "permlane32_swap", "readfirstlane", "readlane",
    "update_dpp",
]  # fmt: skip


def _from_words(model: Operand, words: Iterable[Value]) -> Operand:
    """Words as a value of the type and shape of ``model``."""
    vector = Vector.from_elements(map(Int32, words)).bitcast(model.dtype)
    return vector.reshape(model.shape) if isinstance(model, Vector) else vector[0]


def _by_words(move: Callable[..., list[Value]], *values: Any) -> Any:
    """Apply an instruction on words to values of one type, of any size."""
    dtype, is_scalar = values[0].dtype, not isinstance(values[0], Vector)
    if dtype is Boolean or (dtype.width < 32 and dtype.is_integer and is_scalar):
        return _by_words(move, *(value.to(Int32) for value in values)).to(dtype)
    if dtype.width < 32 and is_scalar:
        return _by_words(move, *(Vector.filled(32 // dtype.width, value, dtype) for value in values))[0]
    columns = zip(*map(as_words, values), strict=True)
    return _from_words(values[0], [move(*(word._ir() for word in words))[0] for words in columns])


@also_keyword(res="res_type")
def readfirstlane(res_type: NumberType, src: OrScalar[V]) -> V:
    """``src``, as ``res_type``, from the lowest active lane. The compiler then knows it to be uniform.

    Returns:
        A value of ``res_type``, which is the same in every lane.
    """
    return like(_by_words(crosslane.ReadFirstLane(), as_numeric(src).to(value_type(res_type)[0])), src)


ReadfirstlaneOp = operation(readfirstlane, "ReadfirstlaneOp")


@builder
def readlane(res: NumberType, src: Number, lane: Number) -> Operand:
    """``src`` of one lane, which is the same in the whole wave. That of an inactive lane is undefined."""
    return _by_words(lambda word: crosslane.ReadLane()(word, plain(lane, Int32)._ir()), plain(src, res))


@builder
def ballot(res: NumericMeta, pred: Number) -> Operand:
    """The ``i64`` whose bit ``l`` is set if lane ``l`` is active and the lowest bit of its ``pred`` is set.

    Raises:
        TypeError: if ``res`` is not ``i64``.
    """
    if getattr(res, "width", None) != 64:
        raise TypeError(f"a wave has 64 lanes, so its ballot is an i64; got {res} for res")
    return Int64(crosslane.ActiveBallot()(resize(plain(pred), Boolean, signed=False)._ir())[0])


@builder
def ds_bpermute(res: NumberType, index: Number, src: Number) -> Operand:
    """``src`` of lane ``index // 4 % 64``, or 0 if that lane is inactive."""
    return _by_words(lambda word: crosslane.BackwardPermute()(plain(index, Int32)._ir(), word), plain(src, res))


@builder
def update_dpp(
    res: NumberType, old: Number, src: Number, dpp_ctrl: int, row_mask: int, bank_mask: int, bound_ctrl: bool
) -> Operand:
    """``src`` of the lane that ``dpp_ctrl`` names. ``update_dpp(T.i32, 0, x, 0x111, 15, 15, True)`` shifts by one.

    Args:
        old: what a lane gets if the masks leave it out.
        dpp_ctrl: below 0x100, two bits for each lane of four. Within a row of 16, 0x100 + n reads lane ``l + n``,
            0x110 + n lane ``l - n``, and 0x120 + n rotates. The wave's shifts, the mirrors and the broadcasts work too.
        row_mask: a bit for each row.
        bank_mask: a bit for each four lanes of a row.
        bound_ctrl: whether a source that is missing or inactive gives 0, and not ``old``.

    Raises:
        ValueError: if gfx942 and gfx950 have no such ``dpp_ctrl``, or a mask is out of range.
    """
    control = immediate(dpp_ctrl, "dpp_ctrl")
    if not any(control in codes for codes in crosslane.DPP_SOURCES):
        raise ValueError(f"gfx942 and gfx950 have no dpp_ctrl {control:#x}")
    rows, banks = (static_count(immediate(mask, "a mask"), "a DPP mask", range(16)) for mask in (row_mask, bank_mask))
    instruction = crosslane.UpdateDpp(control, rows, banks, bool(immediate(bound_ctrl, "bound_ctrl")))
    return _by_words(instruction, plain(old, res), plain(src, res))


def _swap(row: int, x: Any, y: Any, src: Number | None) -> Any:
    if isinstance(x, StructType):
        if src is None or len(x.members) != 2:
            raise TypeError(f"permlane{row}_swap takes a struct of two as its type, then two values; got {x}")
        return LLVMStruct(_swap(row, *map(plain, (y, src), x.members), None))  # type: ignore[call-arg,arg-type]
    if src is not None:
        raise TypeError(f"permlane{row}_swap takes two values, or a struct type and then two; got {x!r} first of three")
    x, y = as_numeric(x), as_numeric(y)
    left, right = as_words(x), as_words(y)
    if len(left) != len(right):
        raise TypeError(f"permlane{row}_swap needs values of equal size, got {x!r} and {y!r}")
    pairs = [crosslane.PermlaneSwap(row)(a._ir(), b._ir()) for a, b in zip(left, right, strict=True)]
    return _from_words(x, (first for first, _ in pairs)), _from_words(y, (second for _, second in pairs))


@overload
def permlane16_swap(x: V | float, y: V | float) -> tuple[V, V]: ...
@overload
def permlane16_swap(x: StructType, y: Number, src: Number, fi: bool = ..., bound_control: bool = ...) -> LLVMStruct: ...
def permlane16_swap(
    x: Number | StructType, y: Number, src: Number | None = None, fi: bool = False, bound_control: bool = False
) -> tuple[Operand, Operand] | LLVMStruct:
    """Exchange ``x`` of lanes 16-31 and 48-63 with ``y`` of the lanes 16 below them.

    Both are scalars or vectors of whole 32-bit words. It needs gfx950, and the whole wave. As MLIR spells it, with a
    struct type first and the two values in ``y`` and ``src``, it gives an LLVM struct. ``fi`` and ``bound_control``
    concern inactive lanes, and so have no effect.

    Returns:
        The new ``(x, y)``.

    Raises:
        TypeError: if the two values differ in size.
    """
    return _swap(16, x, y, src)


@overload
def permlane32_swap(x: V | float, y: V | float) -> tuple[V, V]: ...
@overload
def permlane32_swap(x: StructType, y: Number, src: Number, fi: bool = ..., bound_control: bool = ...) -> LLVMStruct: ...
def permlane32_swap(
    x: Number | StructType, y: Number, src: Number | None = None, fi: bool = False, bound_control: bool = False
) -> tuple[Operand, Operand] | LLVMStruct:
    """Exchange ``x`` of lanes 32-63 with ``y`` of lanes 0-31.

    The types, ``src``, ``fi``, ``bound_control`` and the errors are as for :func:`permlane16_swap`.

    Returns:
        The new ``(x, y)``.
    """
    return _swap(32, x, y, src)
