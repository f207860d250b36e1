"""The complement and the inverses of a layout, all found by reading its modes in the order of their strides."""

from itertools import pairwise
from typing import NamedTuple

from flydsl.errors import LayoutError
from flydsl.layout.coordinates import column_major
from flydsl.layout.int_tuple import IntTupleLike
from flydsl.layout.layout import Layout, Mode, flat_modes, from_flat_modes, mode_text, to_shape
from flydsl.layout.leaf import Condition, Int, at_least_one, div, div_up, is_const, mod, mul, require
from flydsl.layout.measure import cosize
from flydsl.layout.simplify import merge
from flydsl.layout.tree import Basis, product
from flydsl.layout.value import is_static
from flydsl.layout.view import LayoutLike, plain_layout


class _Leaf(NamedTuple):
    """A mode, with the distance ``weight`` between its coordinates in the domain of its layout."""

    extent: Int
    stride: Int
    weight: Int

    def __str__(self) -> str:
        return mode_text((self.extent, self.stride))


def _leaves(layout: Layout, what: str) -> list[_Leaf]:
    """The modes of the coalesced layout."""
    merged = merge(flat_modes(layout))
    if any(isinstance(stride, Basis) for _, stride in merged):
        raise LayoutError(f"{layout.text} has no {what}: its strides must be integers")
    weights = column_major(tuple(extent for extent, _ in merged))
    return [_Leaf(extent, stride, weight) for (extent, stride), weight in zip(merged, weights, strict=True)]


def _by_stride(leaves: list[_Leaf], layout: Layout, what: str) -> list[_Leaf]:
    """``leaves`` sorted by their strides, which must be positive."""
    if len(leaves) > 1 and not all(is_static(leaf.stride) for leaf in leaves):
        raise LayoutError(f"the {what} of {layout.text} needs static strides, to put its modes in order")
    for leaf in leaves:
        _require(leaf.stride > 0, layout, what, f"the stride of its mode {leaf} is not positive")
    return sorted(leaves, key=lambda leaf: leaf.stride) if len(leaves) > 1 else leaves


def _require(condition: Condition, layout: Layout, what: str, reason: str) -> None:
    require(condition, lambda: f"{layout.text} has no {what}: {reason}")


def gaps(layout: Layout, *, padded: bool = False) -> tuple[list[Mode], Int]:
    """The modes that fill the holes of ``layout``, and the span that it covers together with them.

    With ``padded``, a hole too small for a whole copy of the modes below it is left as padding, and is no error.
    """
    leaves = [leaf for leaf in _leaves(layout, "complement") if not is_const(leaf.stride, 0)]
    holes: list[Mode] = []
    span: Int = 1
    below = None
    for leaf in _by_stride(leaves, layout, "complement"):
        if below is not None:
            _require(leaf.stride >= span, layout, "complement", f"its modes {below} and {leaf} interleave or overlap")
            span = at_least_one(span)
            reason = f"the stride of its mode {leaf} is not a multiple of the span of its mode {below}"
            _require(padded or mod(leaf.stride, span) == 0, layout, "complement", reason)
        holes.append((div(leaf.stride, span), span))
        span, below = mul(leaf.extent, leaf.stride), leaf
    return holes, span


def complement(layout: LayoutLike, codomain_size: IntTupleLike = None) -> Layout:
    """The layout ``R`` of the copies of ``layout`` that cover ``[0, codomain_size)``, with increasing strides.

    ``(i, j) -> layout(i) + R(j)`` is a bijection onto ``[0, n)``, where ``n`` is ``codomain_size`` rounded up to whole
    copies.

    Args:
        layout: a plain layout, or a tensor of one. Its modes of stride 0 are ignored.
        codomain_size: by default ``cosize(layout)``.

    Returns:
        A flat layout, each of whose offsets is where a copy starts.

    Raises:
        LayoutError: if modes overlap, or leave a hole that copies cannot fill, or if there are several and a stride is
            not static.
        TypeError: if ``layout`` is composed.

    Example:
        >>> A = fx.make_layout(4, 2)
        >>> fx.complement(A, 24)
        Layout<(2,3):(1,8)>
        >>> show(fx.make_layout((4, (2, 3)), (2, (1, 8))))  # A down, and its complement across
        (4,(2,3)):(2,(1,8))
             0  1  2  3  4  5
        0 |  0  1  8  9 16 17
        1 |  2  3 10 11 18 19
        2 |  4  5 12 13 20 21
        3 |  6  7 14 15 22 23
    """
    plain = plain_layout(layout, "complement")
    holes, span = gaps(plain)
    total = product(to_shape(cosize(plain) if codomain_size is None else codomain_size))
    if not holes:
        return Layout(total, 1)
    return from_flat_modes(merge([*holes, (div_up(total, at_least_one(span)), span)]))


def right_inverse(layout: LayoutLike) -> Layout:
    """The layout with ``layout(R(i)) == i`` for ``i < size(R)``.

    It follows the static modes that chain contiguously from stride 1, and is ``1:0`` if there are none. So its size is
    the number of offsets 0, 1, 2, ... that ``layout`` covers.

    Returns:
        A flat layout from an offset to a column-major index of ``layout``.

    Raises:
        LayoutError: if the strides are bases.
        TypeError: if ``layout`` is composed.

    Example:
        >>> A = fx.make_layout((2, 3), (3, 1))
        >>> R = fx.right_inverse(A)
        >>> R, [int(A(R(i))) for i in range(6)]
        (Layout<(3,2):(2,1)>, [0, 1, 2, 3, 4, 5])
    """
    leaves = _leaves(plain_layout(layout, "right_inverse"), "right inverse")
    chain: list[Mode] = []
    span = 1
    for leaf in sorted((leaf for leaf in leaves if is_static(leaf[:2])), key=lambda leaf: leaf.stride):
        if leaf.stride == span and leaf.extent > 0:
            chain.append((leaf.extent, leaf.weight))
            span *= leaf.extent
    return from_flat_modes(merge(chain))


def left_inverse(layout: LayoutLike) -> Layout:
    """The layout with ``R(layout(i)) == i`` for ``i < size(layout)``.

    Returns:
        A flat layout from an offset to a column-major index of ``layout``.

    Raises:
        LayoutError: if ``layout`` is not injective, or its strides in increasing order do not divide each other.
        TypeError: if ``layout`` is composed.

    Example:
        >>> A = fx.make_layout((2, 3), (8, 1))
        >>> R = fx.left_inverse(A)
        >>> R, [int(R(A(i))) for i in range(6)]
        (Layout<(8,2):(2,1)>, [0, 1, 2, 3, 4, 5])
    """
    plain = plain_layout(layout, "left_inverse")
    leaves = _by_stride(_leaves(plain, "left inverse"), plain, "left inverse")
    if not leaves:
        return from_flat_modes([])
    inverse: list[Mode] = [(leaves[0].stride, 0)]
    for below, above in pairwise(leaves):
        reason = f"its modes {below} and {above} interleave or overlap"
        _require(mul(below.extent, below.stride) <= above.stride, plain, "left inverse", reason)
        reason = f"the stride of its mode {above} is not a multiple of that of its mode {below}"
        _require(above.stride % below.stride == 0, plain, "left inverse", reason)
        inverse.append((above.stride // below.stride, below.weight))
    return from_flat_modes(merge([*inverse, (leaves[-1].extent, leaves[-1].weight)]))
