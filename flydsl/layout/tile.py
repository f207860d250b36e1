""":class:`Tile`, and the one reading of ints, tuples, layouts and tiles as tilers."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from flydsl.errors import LayoutError
from flydsl.layout.int_tuple import IntTuple
from flydsl.layout.layout import Layout, join, modes, to_shape
from flydsl.layout.leaf import Dynamic
from flydsl.layout.tree import Key, Tree, check_depth, map_tree, subtree, tree_text
from flydsl.layout.value import Value

Tiler: TypeAlias = Any
"""A :class:`Layout`, ``None`` or a tuple of tilers: what :func:`to_tiler` returns."""


class Tile(Value):
    """A tiler that acts on a layout mode by mode.

    Each of the ``modes`` is a layout, an integer ``n`` (meaning ``n:1``), ``None`` (leave that mode alone) or a tuple
    of those. A tile that is a single leaf acts on the whole layout.

    Raises:
        TypeError: for a mode of another kind.
    """

    tree: Tree

    def __init__(self, modes: "TileLike") -> None:
        vars(self)["tree"] = _tile_tree(modes, 0)

    @property
    def text(self) -> str:
        """The text form, such as ``[16|*|(2,2):(1,4)]``."""
        return _tile_text(self.tree)

    def unpack(self) -> Tree:
        """The modes as plain layouts, integers and ``None``.

        Returns:
            A nested Python tuple, or for a leaf its bare mode.
        """
        return self.tree

    def __getitem__(self, key: Key) -> "Tile":
        return Tile(subtree(self.tree, key))


TileLike: TypeAlias = int | Dynamic | IntTuple | Layout | Tile | Sequence["TileLike"] | None
"""For annotations: a tiler, in any of the forms that the divides and products take."""


def make_tile(*modes: TileLike) -> Tile:
    """The :class:`Tile` with these ``modes``. A single argument acts on the whole layout.

    A plain tuple serves as a tiler too.

    Returns:
        A tiler for :func:`composition`, :func:`local_tile` and the divides.

    Raises:
        TypeError: for a mode that :class:`Tile` does not take.

    Example:
        >>> tile = fx.make_tile(2, fx.make_layout(4, 2))  # 2 rows, and every other column of 8
        >>> tile, fx.composition(fx.make_layout((8, 8), (8, 1)), tile)
        (Tile<[2|4:2]>, Layout<(2,4):(8,2)>)
    """
    return Tile(modes[0] if len(modes) == 1 else modes)


def _tile_tree(x: Tree, level: int) -> Tree:
    if isinstance(x, Tile | IntTuple):
        x = x.tree
    if isinstance(x, tuple | list):
        check_depth(level + 1)
        return tuple(_tile_tree(mode, level + 1) for mode in x)
    if x is None or isinstance(x, Layout):
        return x
    try:
        return to_shape(x)
    except TypeError:
        raise TypeError(f"a tiler is an integer, a plain layout, None or a tuple of those, got {x!r}") from None


def _tile_text(tree: Tree) -> str:
    if type(tree) is tuple:
        return f"[{'|'.join(map(_tile_text, tree))}]"
    return tree.text if isinstance(tree, Layout) else tree_text(tree)


def to_tiler(x: TileLike) -> Tiler:
    """An int, a tuple, a layout or a tile as a tree whose leaves are layouts or ``None``."""
    return map_tree(lambda mode: mode if mode is None or isinstance(mode, Layout) else Layout(mode, 1), Tile(x).tree)


def pair_modes(layout: Layout, tiler: tuple[Tiler, ...]) -> tuple[list[tuple[Layout, Tiler]], list[Layout]]:
    """Each mode of ``tiler`` with the mode of ``layout`` that it acts on, and the modes that it does not reach."""
    parts = modes(layout)
    if len(tiler) > len(parts):
        raise LayoutError(f"the tiler {_tile_text(tiler)} has {len(tiler)} modes, but {layout.text} has {len(parts)}")
    return list(zip(parts, tiler, strict=False)), parts[len(tiler) :]


def by_mode(op: Callable[[Layout, Layout], Layout], layout: Layout, tiler: Tiler) -> Layout:
    """Apply ``op`` wherever ``tiler`` has a layout, and keep the other modes."""
    if tiler is None:
        return layout
    if isinstance(tiler, Layout):
        return op(layout, tiler)
    pairs, rest = pair_modes(layout, tiler)
    return join([by_mode(op, mode, part) for mode, part in pairs] + rest)
