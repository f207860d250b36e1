"""Rewriting a layout without changing the function that it is."""

from collections.abc import Iterable

from flydsl.errors import LayoutError
from flydsl.layout.layout import UNIT, Layout, Mode, concat, flat_modes, from_flat_modes, join, modes
from flydsl.layout.leaf import is_const, mul
from flydsl.layout.measure import Shaped, shape_of
from flydsl.layout.tree import Tree, tree_text
from flydsl.layout.value import is_static
from flydsl.layout.view import LayoutT, transform


def coalesce(layout: LayoutT, pattern: Shaped = None) -> LayoutT:
    """The flat layout with the fewest modes such that ``R(i) == layout(i)`` for ``i < size(layout)``.

    Static modes of extent 1 are dropped, and static neighbours ``s0:d0`` and ``s1:d1`` merge when ``s0 * d0 == d1``.

    Args:
        layout: a layout, a composed layout or a tensor.
        pattern: if given, each part of ``layout`` under one of its leaves is coalesced on its own. Only its nesting
            matters.

    Returns:
        The same kind of object as ``layout``, and of the same size.

    Raises:
        LayoutError: if ``pattern`` has more modes than ``layout``.

    Example:
        >>> L = fx.make_layout((2, (1, 6)), (1, (6, 2)))
        >>> fx.coalesce(L), fx.coalesce(L, (1, 1))
        (Layout<12:1>, Layout<(2,6):(1,2)>)
    """
    return transform(layout, lambda plain: _coalesce(plain, shape_of(pattern)))


def _coalesce(layout: Layout, pattern: Tree) -> Layout:
    if type(pattern) is not tuple:
        return from_flat_modes(merge(flat_modes(layout)))
    parts = modes(layout)
    if len(pattern) > len(parts):
        raise LayoutError(f"the pattern {tree_text(pattern)} has more modes than {layout.text}")
    return concat(*map(_coalesce, parts, pattern), *parts[len(pattern) :])


def merge(leaves: Iterable[Mode], *, keep_last: bool = False) -> list[Mode]:
    """Drop extent-1 modes and merge contiguous neighbours.

    With ``keep_last`` the last mode counts even at extent 1, so the function is also unchanged past its size.
    """
    leaves = list(leaves)
    merged: list[Mode] = []
    for position, (extent, stride) in enumerate(leaves, 1):
        if is_const(extent, 1) and not (keep_last and position == len(leaves)):
            continue
        if merged and is_static((merged[-1], extent, stride)) and mul(*merged[-1]) == stride:
            merged[-1] = (merged[-1][0] * extent, merged[-1][1])
        else:
            merged.append((extent, stride))
    return merged


def normalize(layout: Layout) -> Layout:
    """``layout`` in the form that a composition has: stride 0 at extent 1, and no tuple of a single mode."""
    if type(layout.shape_tree) is tuple:
        return join(map(normalize, modes(layout)))
    return UNIT if is_const(layout.shape_tree, 1) else layout
