"""The comparisons of the layout algebra, with the language's ``Boolean`` for their result."""

from ... import layout
from ..numeric import Boolean

__all__ = ["elem_less", "equal"]


def elem_less(lhs: layout.IntTupleLike, rhs: layout.IntTupleLike) -> Boolean:
    """Whether each leaf of ``lhs`` is less than its counterpart in ``rhs``. It tests that a coordinate is inside a
    shape.

    Returns:
        A ``Boolean``, which is static if all leaves are.

    Raises:
        LayoutError: if the two are not nested alike.

    Example:
        >>> fx.elem_less((4, 5), (5, 6)), fx.elem_less((6, 1), (5, 6))
        (Boolean(True), Boolean(False))
    """
    return Boolean(layout.elem_less(lhs, rhs))


def equal(lhs: layout.IntTupleLike, rhs: layout.IntTupleLike) -> Boolean:
    """Whether ``lhs`` and ``rhs`` are nested alike, and equal at every leaf.

    Returns:
        A ``Boolean``, which is static if all leaves are.

    Example:
        >>> fx.equal((4, 8), (4, 8)), fx.equal(8, (8,))
        (Boolean(True), Boolean(False))
    """
    return Boolean(layout.equal(lhs, rhs))
