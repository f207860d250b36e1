""":class:`ComposedLayout`: a layout followed by a function that need not be linear, such as a swizzle."""

from collections.abc import Iterator
from typing import Any, TypeAlias, overload

from flydsl.keywords import also_keyword
from flydsl.layout.coordinates import Widen, inner_product, slice_trees
from flydsl.layout.int_tuple import IntTuple, IntTupleLike, has_none, to_integers
from flydsl.layout.layout import Layout, call_coord, from_trees
from flydsl.layout.leaf import Dynamic
from flydsl.layout.swizzle import CoordSwizzle, CoordSwizzleType, Swizzle, SwizzleType, static
from flydsl.layout.tree import Key, Tree, add_coords, to_tree, tree_text
from flydsl.layout.value import Value


class ComposedLayout(Value):
    """The function ``c -> inner(offset + outer(c))``, in elements. Build one with :func:`make_composed_layout`.

    The algebra acts on ``outer``, which gives the shape. Slicing adds to ``offset``, since nothing can be moved past
    ``inner``.

    Attributes:
        inner: a swizzle, a layout or another composed layout.
        outer: the layout that is applied to a coordinate first.
    """

    inner: "Inner"
    offset_tree: Tree
    outer: "Layout | ComposedLayout"

    def __init__(
        self, inner: "Inner | SwizzleType | CoordSwizzleType", offset: IntTupleLike, outer: "Layout | ComposedLayout"
    ) -> None:
        if isinstance(inner, SwizzleType | CoordSwizzleType):
            inner = static(inner)
        if not isinstance(inner, Swizzle | CoordSwizzle | Layout | ComposedLayout):
            raise TypeError(f"the inner part of a composed layout must be a swizzle or a layout, got {inner!r}")
        if not isinstance(outer, Layout | ComposedLayout):
            raise TypeError(f"the outer part of a composed layout must be a layout, got {outer!r}")
        offset = offset if type(offset) is int else to_integers(offset, "the offset of a composed layout")
        vars(self).update(inner=inner, offset_tree=offset, outer=outer)

    @property
    def text(self) -> str:
        """The text form, such as ``S<2,3,3> o 0 o (8,32):(32,1)``."""
        inner, outer = (f"[{x.text}]" if isinstance(x, ComposedLayout) else x.text for x in (self.inner, self.outer))
        return f"{inner} o {tree_text(self.offset_tree)} o {outer}"

    @property
    def offset(self) -> IntTuple:
        """What is added between ``outer`` and ``inner``."""
        return IntTuple(self.offset_tree)

    @property
    def shape_tree(self) -> Tree:
        """The shape as a plain nested tuple."""
        return self.outer.shape_tree

    @property
    def shape(self) -> IntTuple:
        """The shape of ``outer``."""
        return self.outer.shape

    @property
    def stride(self) -> IntTuple:
        """Raises ``TypeError``: the function is not linear."""
        raise TypeError(f"a composed layout has no stride: {self.text}; its .outer has one")

    @property
    def rank(self) -> int:
        """The number of top-level modes."""
        return self.outer.rank

    @property
    def depth(self) -> int:
        """The number of levels of tuples in the shape."""
        return self.outer.depth

    @property
    def is_static_shape(self) -> bool:
        """Whether no extent is traced."""
        return self.outer.is_static_shape

    @property
    def is_static_stride(self) -> bool:
        """Whether no stride of ``outer`` is traced."""
        return self.outer.is_static_stride

    def with_outer(self, outer: "Layout | ComposedLayout") -> "ComposedLayout":
        """The same ``inner`` and ``offset`` after another ``outer``."""
        return ComposedLayout(self.inner, self.offset_tree, outer)

    def __getitem__(self, key: Key) -> "ComposedLayout":
        return self.with_outer(self.outer[key])

    def __iter__(self) -> Iterator["ComposedLayout"]:
        return map(self.with_outer, self.outer)

    @overload
    def __call__(self, *coord: int | Dynamic) -> IntTuple: ...
    @overload
    def __call__(self, *coord: IntTupleLike) -> "IntTuple | ComposedLayout": ...
    def __call__(self, *coord: IntTupleLike) -> "IntTuple | ComposedLayout":
        """Apply the layout to ``coord``, as :func:`crd2idx` does, or slice it there, as :func:`slice` does.

        Returns:
            An offset, or if the coordinate holds a ``None`` a composed layout.
        """
        tree = call_coord(coord, self.shape_tree)
        return slice_and_offset(self, tree)[0] if has_none(tree) else IntTuple(offset_of(tree, self))


Inner: TypeAlias = Swizzle | CoordSwizzle | Layout | ComposedLayout  # the functions that a layout can be followed by


@also_keyword(offset_or_outer="offset")
def make_composed_layout(
    inner: Inner | SwizzleType | CoordSwizzleType,
    offset: IntTupleLike | Layout | ComposedLayout,
    outer: Layout | ComposedLayout | None = None,
) -> ComposedLayout:
    """The layout ``R(c) == inner(offset + outer(c))``. This is how a swizzle is applied to a tile.

    Args:
        inner: a :class:`Swizzle`, or any other layout.
        offset: is added between the two. It may be left out, as in ``make_composed_layout(inner, outer)``, and is then
            0.
        outer: the layout that gives the shape.

    Returns:
        A composed layout with the shape of ``outer``.

    Raises:
        TypeError: if ``inner`` is neither a swizzle nor a layout, or ``outer`` is not a layout.

    Example:
        >>> tile = fx.make_composed_layout(fx.Swizzle(2, 0, 2), fx.make_layout((4, 4), (4, 1)))
        >>> show(tile)
        S<2,0,2> o 0 o (4,4):(4,1)
             0  1  2  3
        0 |  0  1  2  3
        1 |  5  4  7  6
        2 | 10 11  8  9
        3 | 15 14 13 12
        >>> fx.slice(tile, (2, None))  # row 2
        ComposedLayout<S<2,0,2> o 8 o 4:1>
    """
    offset, last = (0, offset) if outer is None else (offset, outer)
    return ComposedLayout(inner, offset, last)  # type: ignore[arg-type]  # it checks their kinds


def _composed(x: object) -> ComposedLayout:
    if not isinstance(x, ComposedLayout):
        raise TypeError(f"expected a composed layout, got {x!r}")
    return x


@also_keyword(input="layout")
def composed_get_inner(layout: ComposedLayout) -> Inner:
    """``layout.inner``."""
    return _composed(layout).inner


@also_keyword(input="layout")
def composed_get_offset(layout: ComposedLayout) -> IntTuple:
    """``layout.offset``."""
    return _composed(layout).offset


@also_keyword(input="layout")
def composed_get_outer(layout: ComposedLayout) -> Layout | ComposedLayout:
    """``layout.outer``."""
    return _composed(layout).outer


def offset_of(coord: IntTupleLike, layout: Inner, widen: Widen = None) -> Tree:
    """The value of a layout, a composed layout or a swizzle at ``coord``, as a raw tree."""
    if isinstance(layout, Layout):
        return inner_product(to_tree(coord), layout.shape_tree, layout.stride_tree, widen)
    if isinstance(layout, ComposedLayout):
        return offset_of(add_coords(layout.offset_tree, offset_of(coord, layout.outer, widen)), layout.inner, widen)
    if isinstance(layout, Swizzle | CoordSwizzle):
        return layout(coord)
    raise TypeError(f"expected a layout or a swizzle, got {layout!r}")


def slice_and_offset(layout: Layout | ComposedLayout, coord: IntTupleLike, widen: Widen = None) -> tuple[Any, Tree]:
    """The pair ``(S, offset)`` with ``offset + S(c) == layout(coord with c in place of its wildcards)``.

    A composed layout takes the offset into itself, and the one returned is 0.
    """
    if isinstance(layout, Layout):
        shape, stride, offset = slice_trees(to_tree(coord), layout.shape_tree, layout.stride_tree, widen)
        return from_trees(shape, stride), offset
    if isinstance(layout, ComposedLayout):
        outer, offset = slice_and_offset(layout.outer, coord, widen)
        return ComposedLayout(layout.inner, add_coords(layout.offset_tree, offset), outer), 0
    raise TypeError(f"expected a layout, got {layout!r}")
