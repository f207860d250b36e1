"""Markers for control flow, and the run-time regions that the library builds for itself."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, SupportsIndex, TypeVar

from ..errors import CompileError
from ..ir import builder
from .numeric import Boolean, Operand, OperandLike

__all__ = ["const_expr", "range_constexpr"]

_T = TypeVar("_T")


def const_expr(x: _T) -> _T:
    """Mark the condition of an ``if`` or a ``while`` as static, so that the statement stays plain Python.

    An ``if`` on a static value needs no mark. A ``while`` without it is a run-time loop.

    Returns:
        ``x`` itself.

    Example:
        >>> @flyc.jit
        ... def halve():
        ...     width = 4
        ...     while fx.const_expr(width > 1):
        ...         width //= 2
        ...         print(width)
        >>> halve()
        2
        1
    """
    return x


def range_constexpr(*bounds: SupportsIndex) -> range:
    """A ``range`` whose loop is unrolled while tracing. In a kernel, a loop over ``range`` itself runs at run time.

    The variable is a Python ``int``, so it can index a list, and a register tensor that it indexes stays in registers.

    Args:
        bounds: static integers, as for ``range``.

    Returns:
        Python's own ``range(*bounds)``.

    Raises:
        CompileError: if there are more than 250,000 steps.
        RuntimeError: if a bound is a run-time value.

    Example:
        >>> @flyc.jit
        ... def loops():
        ...     for i in fx.range_constexpr(2):
        ...         print("unrolled", i)
        ...     for j in range(2):
        ...         print("traced once", repr(j))
        >>> loops()
        unrolled 0
        unrolled 1
        traced once Int32(?)
    """
    steps = range(*bounds)
    if builder.tracing() and steps[builder.MAX_OPERATIONS :]:
        raise CompileError(f"a loop unrolls at most {builder.MAX_OPERATIONS} times, got {steps}; use range(...) itself")
    return steps


@contextlib.contextmanager
def when(condition: OperandLike | None) -> Iterator[None]:
    """Run the body's operations only where ``condition`` holds. No value comes out of it."""
    if condition is None:
        yield
        return
    function = builder.current()
    test, then, otherwise = Boolean(condition)._ir(), *(builder.Scope(function, "predicated region") for _ in range(2))
    outer = function.enter(then)
    yield
    for scope in (then, otherwise):
        if scope is otherwise:
            function.enter(otherwise)
        function.op("scf.yield")
        function.leave(scope, outer)
    function.op("scf.if", [test], regions=[then, otherwise])


def repeat_until(step: Callable[[Any], tuple[Any, Any]], state: Operand) -> Any:
    """Do ``state, done = step(state)`` until it is done, and return the last state, a scalar."""
    function, initial = builder.current(), state._ir()
    before, after = (builder.Scope(function, "retry loop") for _ in range(2))
    outer = function.enter(before)
    following, done = step(state._holding(before.argument(initial.type)))
    function.op("scf.condition", [(~done)._ir(), following._ir()])
    function.leave(before, outer)
    function.enter(after)
    function.op("scf.yield", [after.argument(initial.type)])
    function.leave(after, outer)
    return state._holding(function.op("scf.while", [initial], [initial.type], regions=[before, after])[0])
