""":class:`IntTuple`, the public face of a tree, and arithmetic on trees."""

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

from flydsl.errors import LayoutError
from flydsl.keywords import also_keyword
from flydsl.layout import leaf
from flydsl.layout.leaf import Condition, Dynamic, Int, all_of, any_of, choose, div_up, is_traced, require
from flydsl.layout.tree import (
    Basis,
    Key,
    Tree,
    TreeValue,
    flatten,
    product,
    subtree,
    to_tree,
    tree_text,
    wrap,
)
from flydsl.layout.value import is_static, same, structural_key


def _forward(op: Callable[[Any, Any], Any], *, reflected: bool = False) -> Callable[["IntTuple", Any], Any]:
    """The method that applies ``op`` to the value of a leaf."""

    def method(self: "IntTuple", other: object) -> Any:
        mine, theirs = self._value(), other._value() if isinstance(other, IntTuple) else other
        return op(theirs, mine) if reflected else op(mine, theirs)

    return method


class IntTuple(TreeValue):
    """A leaf or a nested tuple of leaves: a shape, a stride or a coordinate.

    A leaf takes part in arithmetic and ordering as its value does, and a static one serves wherever Python wants an
    ``int``. A tuple iterates over its modes. ``==`` compares nesting and leaves, also with ints and tuples;
    ``8`` and ``(8,)`` differ.

    Args:
        elems: a leaf, or nested tuples of leaves.

    Raises:
        TypeError: if a leaf is not an integer, ``None`` or a :class:`Basis`.

    Example:
        >>> shape = fx.make_layout((3, (2, 5))).shape
        >>> shape[1], shape[0] + 1, shape.unpack()
        (IntTuple<(2,5)>, 4, (3, (2, 5)))
    """

    def __init__(self, elems: "IntTupleLike") -> None:
        vars(self)["tree"] = to_tree(elems)

    @property
    def text(self) -> str:
        """The text form, such as ``(3,(2,5))``."""
        return tree_text(self.tree)

    @property
    def is_leaf(self) -> bool:
        """Whether this is a single leaf and not a tuple."""
        return type(self.tree) is not tuple

    def unpack(self) -> Tree:
        """The leaves as Python ints and run-time integers, as in ``m, n = x.shape.unpack()``.

        Returns:
            A nested Python tuple, or for a leaf its bare value.
        """
        return self.tree

    to_py_value = unpack

    def __getitem__(self, key: Key) -> "IntTuple":
        return IntTuple(subtree(self.tree, key))

    def __iter__(self) -> Iterator["IntTuple"]:
        return map(IntTuple, self._modes())

    def __len__(self) -> int:
        return len(self._modes())

    def __bool__(self) -> bool:
        return bool(self.tree)

    def __eq__(self, other: object) -> Condition:
        try:
            return same(self.tree, to_tree(other))
        except TypeError:
            return self.tree == other if self.is_leaf else NotImplemented  # a leaf and a float, for one

    def __hash__(self) -> int:
        return hash(structural_key(self.tree))

    def __index__(self) -> int:
        if type(self.tree) is not int:
            raise TypeError(f"only a static leaf converts to an int, got {self}")
        return self.tree

    __int__ = __index__

    def __neg__(self) -> Any:
        return -1 * self._value()

    __add__, __radd__ = _forward(operator.add), _forward(operator.add, reflected=True)
    __sub__, __rsub__ = _forward(operator.sub), _forward(operator.sub, reflected=True)
    __mul__, __rmul__ = _forward(operator.mul), _forward(operator.mul, reflected=True)
    __truediv__, __rtruediv__ = _forward(operator.truediv), _forward(operator.truediv, reflected=True)
    __floordiv__, __rfloordiv__ = _forward(operator.floordiv), _forward(operator.floordiv, reflected=True)
    __mod__, __rmod__ = _forward(operator.mod), _forward(operator.mod, reflected=True)
    __pow__, __rpow__ = _forward(operator.pow), _forward(operator.pow, reflected=True)
    __and__, __rand__ = _forward(operator.and_), _forward(operator.and_, reflected=True)
    __or__, __ror__ = _forward(operator.or_), _forward(operator.or_, reflected=True)
    __xor__, __rxor__ = _forward(operator.xor), _forward(operator.xor, reflected=True)
    __lshift__, __rlshift__ = _forward(operator.lshift), _forward(operator.lshift, reflected=True)
    __rshift__, __rrshift__ = _forward(operator.rshift), _forward(operator.rshift, reflected=True)
    __lt__, __le__ = _forward(operator.lt), _forward(operator.le)
    __gt__, __ge__ = _forward(operator.gt), _forward(operator.ge)

    def _value(self) -> Any:
        if not self.is_leaf:
            raise TypeError(f"operators need a leaf, got {self}; int_tuple_add and its kin work leaf by leaf")
        return self.tree

    def _modes(self) -> tuple[Tree, ...]:
        if self.is_leaf:
            raise TypeError(f"{self} is a leaf: it has no length and cannot be iterated over")
        return self.tree


IntTupleLike: TypeAlias = int | Dynamic | Basis | IntTuple | Sequence["IntTupleLike"] | None
"""For annotations: a shape, a stride or a coordinate, as an :class:`IntTuple` or as plain nested tuples."""


def make_int_tuple(elems: IntTupleLike) -> IntTuple:
    """The :class:`IntTuple` of a leaf or of nested tuples and lists."""
    return IntTuple(elems)


def _tuple_of(modes: tuple[Any, ...]) -> IntTuple:
    return modes[0] if len(modes) == 1 and isinstance(modes[0], IntTuple) else IntTuple(modes)


def make_shape(*shape: IntTupleLike) -> IntTuple:
    """The tuple of the extents in ``shape``. A sole :class:`IntTuple` is returned as it is.

    Returns:
        An :class:`IntTuple`. A plain Python tuple serves wherever one is taken.

    Example:
        >>> fx.make_shape(3, (2, 5))
        IntTuple<(3,(2,5))>
    """
    return _tuple_of(shape)


def make_stride(*stride: IntTupleLike) -> IntTuple:
    """The tuple of the strides in ``stride``. A sole :class:`IntTuple` is returned as it is.

    Returns:
        An :class:`IntTuple`, for :func:`make_layout`.

    Example:
        >>> fx.make_layout(fx.make_shape(4, 8), fx.make_stride(8, 1))
        Layout<(4,8):(8,1)>
    """
    return _tuple_of(stride)


def make_coord(*coord: IntTupleLike) -> IntTuple:
    """The tuple of the indices in ``coord``. A sole :class:`IntTuple` is returned as it is.

    Returns:
        An :class:`IntTuple`, with which to index or slice a layout or a tensor.

    Example:
        >>> fx.make_layout((4, 8), (8, 1))(fx.make_coord(2, 3))
        IntTuple<19>
    """
    return _tuple_of(coord)


@also_keyword(int_tuple="t")
def get_scalar(t: IntTupleLike) -> Int:
    """The value of the single leaf of ``t``. Anything but an :class:`IntTuple` is returned as it is.

    Raises:
        LayoutError: if ``t`` has several leaves, or none.
    """
    if not isinstance(t, IntTuple):
        return t
    leaves = flatten(t.tree)
    if len(leaves) != 1:
        raise LayoutError(f"get_scalar needs exactly one leaf, got {t.text}")
    return leaves[0]


@also_keyword(input="t")
def get_leaves(t: IntTupleLike, dynamic_only: bool = False) -> tuple[Int, ...]:
    """The leaves of ``t`` as a flat Python tuple, or only those that are traced."""
    return tuple(x for x in flatten(to_tree(t)) if not (dynamic_only and is_static(x)))


def has_none(t: IntTupleLike) -> bool:
    """Whether any leaf of ``t`` is the wildcard."""
    return any(x is None for x in flatten(to_tree(t)))


def to_integers(t: IntTupleLike, what: str) -> Tree:
    """``to_tree(t)``, checked to hold neither a wildcard nor a Basis. ``what`` names it in the error."""
    tree = to_tree(t)
    if any(x is None or isinstance(x, Basis) for x in flatten(tree)):
        raise LayoutError(f"{what} must hold only integers, got {tree_text(tree)}")
    return tree


def _leafwise(op: Callable[[Any, Any], Any], a: Tree, b: Tree, *, pad: bool = False) -> Tree:
    """``op`` at each leaf. A leaf pairs with every leaf of a tuple; with ``pad``, missing modes are 0."""
    if type(a) is not tuple and type(b) is not tuple:
        return op(a, b)
    left = a if type(a) is tuple else (a,) * len(b)
    right = b if type(b) is tuple else (b,) * len(a)
    if len(left) != len(right) and not pad:
        raise LayoutError(f"the ranks of {tree_text(a)} and {tree_text(b)} differ")
    return tuple(_leafwise(op, x, y, pad=pad) for x, y in zip_longest(left, right, fillvalue=0))


def _truncating_div(a: Int, b: Int) -> Int:
    quotient = leaf.div(a, b)
    floored = all_of([leaf.mod(a, b) != 0, quotient < 0])
    return choose(floored, quotient + 1, quotient)


def _truncating_mod(a: Int, b: Int) -> Int:
    return 0 if leaf.divides(b, a) else leaf.sub(a, leaf.mul(_truncating_div(a, b), b))


def int_tuple_add(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``lhs + rhs``, leaf by leaf. Missing trailing modes count as 0."""
    return IntTuple(_leafwise(leaf.add, to_tree(lhs), to_tree(rhs), pad=True))


def int_tuple_sub(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``lhs - rhs``, leaf by leaf. Missing trailing modes count as 0."""
    return IntTuple(_leafwise(leaf.sub, to_tree(lhs), to_tree(rhs), pad=True))


def int_tuple_mul(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``lhs * rhs``, leaf by leaf."""
    return IntTuple(_leafwise(leaf.mul, to_tree(lhs), to_tree(rhs)))


def int_tuple_div(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``lhs / rhs``, leaf by leaf, rounded towards zero."""
    return IntTuple(_leafwise(_truncating_div, to_integers(lhs, "a dividend"), to_integers(rhs, "a divisor")))


def int_tuple_mod(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``lhs - int_tuple_div(lhs, rhs) * rhs``, leaf by leaf."""
    return IntTuple(_leafwise(_truncating_mod, to_integers(lhs, "a dividend"), to_integers(rhs, "a divisor")))


@also_keyword(int_tuple="t")
def int_tuple_product(t: IntTupleLike) -> IntTuple:
    """The product of all leaves."""
    return IntTuple(product(to_integers(t, "a product")))


@also_keyword(int_tuple="t")
def int_tuple_product_each(t: IntTupleLike) -> IntTuple:
    """The product of each top-level mode: ``((2,3),4)`` gives ``(6,4)``, and a leaf gives itself."""
    tree = to_integers(t, "a product")
    return IntTuple(tuple(map(product, tree)) if type(tree) is tuple else tree)


def int_tuple_product_like(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """The products of the parts of ``lhs``, nested like ``rhs``.

    Raises:
        LayoutError: if the two differ in rank.
    """

    def like(tree: Tree, guide: Tree) -> Tree:
        if type(guide) is not tuple:
            return product(tree)
        if len(wrap(tree)) != len(guide):
            raise LayoutError(f"the ranks of {tree_text(tree)} and {tree_text(guide)} differ")
        return tuple(map(like, wrap(tree), guide))

    return IntTuple(like(to_integers(lhs, "a product"), to_tree(rhs)))


def _divide_shape(op: Callable[[Int, Int], Int], a: Tree, b: Tree) -> Tree:
    """Divide mode by mode, keeping surplus modes of ``a``. A leaf ``b`` is used up left to right."""
    if type(a) is not tuple:
        divisor = product(b)
        if not is_traced(divisor) and divisor < 1:
            raise LayoutError(f"a divisor must be positive, got {tree_text(b)}")
        return op(a, divisor)
    if type(b) is tuple:
        if len(b) > len(a):
            raise LayoutError(f"the divisor {tree_text(b)} has more modes than {tree_text(a)}")
        return tuple(_divide_shape(op, x, y) for x, y in zip_longest(a, b, fillvalue=1))
    quotients = []
    for mode in a:
        quotients.append(_divide_shape(op, mode, b))
        if not leaf.is_const(b, 1):
            b = op(b, leaf.at_least_one(product(mode)))
    return tuple(quotients)


def ceil_div(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``ceil(lhs / rhs)``, on integers or on shapes. It gives the number of tiles, or the size of a grid.

    Two tuples divide mode by mode, and surplus modes of ``lhs`` are kept. A single divisor is used up from left to
    right. For scalars and vectors, :func:`ceildiv` gives a result of their own type.

    Returns:
        An :class:`IntTuple` that is nested as ``lhs`` is.

    Raises:
        LayoutError: if a static divisor is not positive, or ``rhs`` has more modes than ``lhs``.

    Example:
        >>> fx.ceil_div(1000, 256), fx.ceil_div((100, 60), (32, 32)), fx.ceil_div((4, 6), 8)
        (IntTuple<4>, IntTuple<(4,2)>, IntTuple<(1,3)>)
    """
    return IntTuple(_divide_shape(div_up, to_integers(lhs, "a dividend"), to_integers(rhs, "a divisor")))


def shape_div(lhs: IntTupleLike, rhs: IntTupleLike) -> IntTuple:
    """``lhs / rhs`` as by :func:`ceil_div`, where at each step one side must divide the other.

    Returns:
        An :class:`IntTuple` that is nested as ``lhs`` is.

    Raises:
        LayoutError: if neither divides the other.

    Example:
        >>> fx.shape_div((4, 6), 8)
        IntTuple<(1,3)>
    """

    def exact(a: Int, b: Int) -> Int:
        require(
            any_of([leaf.mod(a, b) == 0, leaf.mod(b, leaf.at_least_one(a)) == 0]),
            lambda: f"shape_div needs one side to divide the other, got {tree_text(a)} and {tree_text(b)}",
        )
        return div_up(a, b)

    return IntTuple(_divide_shape(exact, to_integers(lhs, "a dividend"), to_integers(rhs, "a divisor")))


def elem_less(lhs: IntTupleLike, rhs: IntTupleLike) -> Condition:
    """Whether ``lhs < rhs`` at every leaf. As in any coordinate, missing trailing modes of ``lhs`` are 0."""

    def less(a: Tree, b: Tree) -> Condition:
        if type(a) is not tuple and type(b) is not tuple:
            return a < b
        parts = () if leaf.is_const(a, 0) else wrap(a)
        if len(parts) > len(wrap(b)) or (type(a) is not tuple and parts and len(b) > 1):
            raise LayoutError(f"elem_less needs operands nested alike, got {tree_text(a)} and {tree_text(b)}")
        return all_of(less(x, y) for x, y in zip_longest(parts, wrap(b), fillvalue=0))

    return less(to_integers(lhs, "an operand of elem_less"), to_integers(rhs, "an operand of elem_less"))


def equal(lhs: IntTupleLike, rhs: IntTupleLike) -> Condition:
    """Whether ``lhs`` and ``rhs`` are nested alike and equal at every leaf."""
    return same(to_tree(lhs), to_tree(rhs))
