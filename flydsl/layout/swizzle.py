"""Swizzles: permutations that XOR one bit field into another, to spread accesses over memory banks."""

from collections.abc import Sequence
from typing import Self, TypeVar, overload

from flydsl.errors import LayoutError
from flydsl.keywords import also_keyword
from flydsl.layout.int_tuple import IntTupleLike
from flydsl.layout.leaf import Int, is_const
from flydsl.layout.tree import Tree, add_coords, coord_at, subtree, to_int, to_path, to_static_int, to_tree, tree_text
from flydsl.layout.value import Value

_Value = TypeVar("_Value", bound=Value)


def _bit_count(x: object, name: str) -> int:
    count = to_static_int(x, f"the {name} of a swizzle")
    if count < 0:
        raise LayoutError(f"the {name} of a swizzle cannot be negative, got {count}")
    return count


class _SwizzleFields(Value):
    mask: int
    base: int
    shift: int

    def __init__(self, mask: int, base: int, shift: int) -> None:
        vars(self).update(
            mask=_bit_count(mask, "mask"), base=_bit_count(base, "base"), shift=_bit_count(shift, "shift")
        )
        if self.mask and not self.shift:
            raise LayoutError(f"{self.text} is not a permutation: with a shift of 0 it clears its bits")

    @property
    def text(self) -> str:
        """The text form ``S<mask,base,shift>``."""
        return f"S<{self.mask},{self.base},{self.shift}>"


class Swizzle(_SwizzleFields):
    """The permutation ``x ^ ((x >> shift) & (((1 << mask) - 1) << base))`` of offsets, which is CuTe's
    ``Swizzle<B,M,S>``.

    It spreads the rows of a tile over the banks of shared memory. Apply it to a layout with
    :func:`make_composed_layout`. For rows of ``2**k`` elements, ``shift`` is usually ``k - base``.

    Args:
        mask: how many bits change. Each run moves within its aligned group of ``2**mask`` runs.
        base: how many low bits stay as they are. So runs of ``2**base`` elements stay together.
        shift: how far above the changed bits those that are XORed into them lie.

    Raises:
        LayoutError: if a number is negative, or ``shift`` is 0 and ``mask`` is not.

    Example:
        >>> swizzle = fx.Swizzle(3, 0, 3)
        >>> [swizzle(8 * row) for row in range(8)]  # column 0 of a tile with rows of 8
        [0, 9, 18, 27, 36, 45, 54, 63]

    .. picture:: show("S<3,0,3> o (8,8):(8,1)", bits=128)
    """

    def __call__(self, offset: IntTupleLike) -> Int:
        """The swizzled value of ``offset``, which is an ``int`` or a traced integer.

        Returns:
            An integer of the same kind.
        """
        x = to_int(offset, "the argument of a swizzle")
        return x ^ ((x >> self.shift) & (((1 << self.mask) - 1) << self.base)) if self.mask else x


class SwizzleType(_SwizzleFields):
    """The description of a :class:`Swizzle`, which :func:`static` turns into one.

    Raises:
        LayoutError: for numbers that :class:`Swizzle` refuses.
    """

    @classmethod
    def get(cls, mask: int, base: int, shift: int) -> Self:
        """The type of the swizzle with these bit counts."""
        return cls(mask, base, shift)


class _CoordSwizzleFields(Value):
    mask: int
    base_row: int
    mode_row: tuple[int, ...]
    base_col: int
    mode_col: tuple[int, ...]

    def __init__(
        self, mask: int, base_row: int, mode_row: Sequence[int], base_col: int, mode_col: Sequence[int]
    ) -> None:
        vars(self).update(
            mask=_bit_count(mask, "mask"),
            base_row=_bit_count(base_row, "row base"),
            mode_row=tuple(_bit_count(mode, "row mode") for mode in to_path(mode_row)),
            base_col=_bit_count(base_col, "column base"),
            mode_col=tuple(_bit_count(mode, "column mode") for mode in to_path(mode_col)),
        )

    @property
    def text(self) -> str:
        """The text form ``CS<mask,base_row,[mode_row],base_col,[mode_col]>``."""
        row, col = (",".join(map(str, path)) for path in (self.mode_row, self.mode_col))
        return f"CS<{self.mask},{self.base_row},[{row}],{self.base_col},[{col}]>"


class CoordSwizzle(_CoordSwizzleFields):
    """The permutation ``col ^= ((row >> base_row) & ((1 << mask) - 1)) << base_col`` of coordinates.

    ``row`` and ``col`` are the components at the paths ``mode_row`` and ``mode_col``.

    Raises:
        LayoutError: if a bit count or a mode is negative.

    Example:
        >>> fx.CoordSwizzle(2, 0, [0], 0, [1])((3, 1))
        (3, 2)
    """

    def __call__(self, coord: IntTupleLike) -> Tree:
        """The swizzled value of ``coord``.

        Returns:
            A Python tuple that is nested as ``coord`` is.

        Raises:
            LayoutError: if it is an offset and not a coordinate.
        """
        tree = to_tree(coord)
        if not self.mask:
            return tree
        if type(tree) is not tuple and not is_const(tree, 0):
            raise LayoutError(f"{self.text} acts on coordinates, got the offset {tree_text(tree)}")
        tree = add_coords(tree, add_coords(coord_at(self.mode_row, 0), coord_at(self.mode_col, 0)))
        row = to_int(subtree(tree, self.mode_row), "the row of a swizzle")
        col = to_int(subtree(tree, self.mode_col), "the column of a swizzle")
        return _replace(tree, self.mode_col, col ^ (((row >> self.base_row) & ((1 << self.mask) - 1)) << self.base_col))


class CoordSwizzleType(_CoordSwizzleFields):
    """The description of a :class:`CoordSwizzle`, which :func:`static` turns into one."""

    @classmethod
    def get(cls, mask: int, base_row: int, mode_row: Sequence[int], base_col: int, mode_col: Sequence[int]) -> Self:
        """The type of the coordinate swizzle with these bit counts and paths."""
        return cls(mask, base_row, mode_row, base_col, mode_col)


def _replace(tree: Tree, path: tuple[int, ...], value: Int) -> Tree:
    if not path:
        return value
    return tuple(_replace(part, path[1:], value) if mode == path[0] else part for mode, part in enumerate(tree))


@overload
def static(x: SwizzleType) -> Swizzle: ...
@overload
def static(x: CoordSwizzleType) -> CoordSwizzle: ...
@overload
def static(x: _Value) -> _Value: ...
@also_keyword(result_type="x")
def static(x: Value) -> Value:
    """The one value of a fully static type. A static tuple, layout, tile or swizzle is its own type.

    Raises:
        TypeError: if it is none of those.
        LayoutError: if a leaf is a run-time value.
    """
    if isinstance(x, SwizzleType):
        return Swizzle(*x._fields())
    if isinstance(x, CoordSwizzleType):
        return CoordSwizzle(*x._fields())
    if not isinstance(x, Value):
        raise TypeError(f"static needs a swizzle type or a static tuple, layout or tile, got {x!r}")
    if not x.is_static:
        raise LayoutError(f"static needs a value without run-time leaves, got {x}")
    return x
