"""Python's operators and built-in functions that would ask a run-time value for its truth."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any

from ...expr.numeric import Boolean, Float32, Float64, Int32, Int64, Numeric
from .atoms import NUMBERS
from .branches import choose, is_dynamic, scalar, truth

BUILTINS = ("bool", "float", "int", "max", "min")


def and_(left: Any, right: Callable[[], Any]) -> Any:
    condition = truth(left)
    if isinstance(condition, Boolean):
        return choose(condition, right, lambda: left, promote=True)
    return right() if condition else left


def or_(left: Any, right: Callable[[], Any]) -> Any:
    condition = truth(left)
    if isinstance(condition, Boolean):
        return choose(condition, lambda: left, right, promote=True)
    return left if condition else right()


def not_(x: Any) -> Any:
    condition = truth(x)
    return ~condition if isinstance(condition, Boolean) else not condition


def compare(left: Any, *links: tuple[Callable[[Any, Any], Any], Callable[[], Any]]) -> Any:
    (relation, operand), rest = links[0], links[1:]
    right = operand()
    return and_(relation(left, right), lambda: compare(right, *rest)) if rest else relation(left, right)


def contains(x: Any, collection: Any) -> Any:
    """``x in collection``. Left to Python, a set would look for the traced object, and silently not find it."""
    if isinstance(collection, tuple | list | set | frozenset | dict | range | type({}.keys())):
        searched = [x] if isinstance(collection, range) else [x, *collection]
        if any(is_dynamic(scalar(each)) for each in searched):
            return functools.reduce(operator.or_, (truth(scalar(x) == scalar(each)) for each in collection), False)
    return x in collection


def holds(test: Any, message: Callable[[], Any]) -> bool:
    """For ``assert``. A run-time condition becomes a requirement, which the CPU back end checks."""
    condition = truth(test)
    if isinstance(condition, Boolean):
        condition.require(f"assertion failed: {message()}")
    return condition is not False


def call_builtin(function: Any, /, *args: Any, **keywords: Any) -> Any:
    """A call of one of :data:`BUILTINS`, unless the name has been given another meaning."""
    if (function is min or function is max) and args and keywords.keys() <= {"key", "default"}:
        items = list(args[0] if len(args) == 1 else args)
        return _extreme(function is max, items, keywords.get("key")) if items else function(items, **keywords)
    if len(args) == 1 and not keywords:
        x = scalar(args[0])
        if is_dynamic(x) and function is bool:
            return truth(x)
        if is_dynamic(x) and (function is int or function is float):
            keeps = x.dtype.is_integer == (function is int) and x.dtype.width >= 32
            return x if keeps else x.to(((Float32, Float64), (Int32, Int64))[function is int][x.dtype.width > 32])
    return function(*args, **keywords)


def _extreme(largest: bool, items: list[Any], key: Callable[[Any], Any] | None) -> Any:
    """The first of the least, or of the largest, items."""
    pairs = [(key(item) if key else item, item) for item in items]
    best = pairs[0]
    for pair in pairs[1:]:
        better = truth(scalar(pair[0]) > scalar(best[0]) if largest else scalar(pair[0]) < scalar(best[0]))
        both = [_pick(better, new, old) for new, old in zip(pair[not key :], best[not key :], strict=True)]
        best = both[0], both[-1]
    return best[1]


def _pick(condition: Any, a: Any, b: Any) -> Any:
    if isinstance(condition, Boolean) and all(isinstance(scalar(x), (Numeric, *NUMBERS)) for x in (a, b)):
        return condition.select(scalar(a), scalar(b))
    return choose(condition, lambda: a, lambda: b)
