"""The same memory, counted in elements of another width."""

import math
from collections.abc import Callable
from typing import Any, SupportsIndex, TypeAlias, TypeVar

from flydsl.errors import LayoutError
from flydsl.layout.composed import ComposedLayout
from flydsl.layout.layout import Layout, Mode, flat_modes, mode_text
from flydsl.layout.leaf import Int, div, div_up, is_const, is_traced, mod, mul, require
from flydsl.layout.swizzle import Swizzle
from flydsl.layout.tree import Basis, to_static_int, tree_text, unflatten

Recast = TypeVar("Recast", Layout, ComposedLayout, Swizzle)
Bits: TypeAlias = SupportsIndex | type  # a count, or a scalar type


def recast_layout(layout: Recast, old_type_bits: Bits, new_type_bits: Bits) -> Recast:
    """The layout of the same memory, counted in elements of another width.

    Narrowing by ``f`` multiplies the extent of a unit-stride mode, and every other stride, by ``f``. Widening by ``f``
    turns ``s:d`` into ``ceil(s / ceil(f/d)) : ceil(d/f)``. A swizzle's base moves by ``log2(f)``. If neither width
    divides the other, the layout is narrowed to their greatest common divisor first.

    Args:
        layout: a layout, a composed layout or a swizzle.
        old_type_bits, new_type_bits: numbers of bits, or scalar types.

    Returns:
        The same kind of object as ``layout``.

    Raises:
        LayoutError: if an offset or a run-time stride is not a whole number of the new elements, or a swizzle would
            move parts of one.
        TypeError: if ``layout`` is neither a layout nor a :class:`Swizzle`.

    Example:
        >>> fx.recast_layout(fx.make_layout((4, 8), (8, 1)), fx.Float16, fx.Float32)
        Layout<(4,4):(4,1)>
    """
    old, new = _bits(old_type_bits), _bits(new_type_bits)
    common = math.gcd(old, new)
    return _recast(layout, old // common, new // common)


def _bits(x: Bits) -> int:
    bits = to_static_int(x if is_traced(x) else getattr(x, "width", x), "the width of an element")
    if bits < 1:
        raise LayoutError(f"the width of an element must be positive, got {bits}")
    return bits


def _recast(x: object, narrow: int, widen: int) -> Any:
    """Cut each element into ``narrow`` parts, then join ``widen`` parts into one."""
    if not isinstance(x, Layout | ComposedLayout | Swizzle):
        raise TypeError(f"recast_layout needs a layout or a swizzle of offsets, got {x!r}")
    if narrow == widen:
        return x
    if isinstance(x, Swizzle):
        return _recast_swizzle(x, narrow, widen)
    if isinstance(x, ComposedLayout):
        if type(x.offset_tree) is tuple:
            raise LayoutError(f"cannot recast {x.text}: its offset is a coordinate")
        offset = _exact(mul(x.offset_tree, narrow), widen, f"the offset of {x.text}")
        return ComposedLayout(_recast(x.inner, narrow, widen), offset, _recast(x.outer, narrow, widen))
    leaves = [_rescale(_widen, _rescale(_narrow, mode, narrow), widen) for mode in flat_modes(x)]
    extents, strides = [extent for extent, _ in leaves], [stride for _, stride in leaves]
    return Layout(unflatten(extents, x.shape_tree), unflatten(strides, x.shape_tree))


def _rescale(rule: Callable[[Int, Int, int], Mode], mode: Mode, factor: int) -> Mode:
    """Apply ``rule`` to a mode, or to the value of its stride if that is a basis."""
    extent, stride = mode
    if factor == 1 or is_const(stride, 0):
        return mode
    if isinstance(stride, Basis):
        extent, value = _rescale(rule, (extent, stride.value), factor)
        return extent, Basis(value, stride.path)
    return rule(extent, stride, factor)


def _narrow(extent: Int, stride: Int, factor: int) -> Mode:
    return (mul(extent, factor), 1) if is_const(stride, 1) else (extent, mul(stride, factor))


def _widen(extent: Int, stride: Int, factor: int) -> Mode:
    if is_traced(stride):
        return extent, _exact(stride, factor, f"the stride of the mode {mode_text((extent, stride))}")
    step = div_up(abs(stride), factor)
    return div_up(extent, div_up(factor, abs(stride))), step if stride > 0 else -step


def _exact(count: Int, factor: int, what: str) -> Int:
    require(
        mod(count, factor) == 0,
        lambda: f"cannot recast: {what} is not a whole number of the new elements ({tree_text(count)} / {factor})",
    )
    return div(count, factor)


def _recast_swizzle(swizzle: Swizzle, narrow: int, widen: int) -> Swizzle:
    if not swizzle.mask:
        return swizzle
    if narrow.bit_count() != 1 or widen.bit_count() != 1:
        raise LayoutError(
            f"cannot recast {swizzle.text}: the ratio of the widths, {narrow}/{widen}, is no power of two"
        )
    base = swizzle.base + narrow.bit_length() - widen.bit_length()
    if base < 0:
        raise LayoutError(f"cannot recast {swizzle.text}: it would move parts of an element {widen} times as wide")
    return Swizzle(swizzle.mask, base, swizzle.shift)
