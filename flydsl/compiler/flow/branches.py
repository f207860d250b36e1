"""``if`` statements and conditional expressions."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from ...expr import semantics
from ...expr.numeric import Boolean, Numeric, literal_type
from ...ir import builder
from ...ir.builder import Scope, Value
from ...layout import IntTuple
from .state import NUMBERS, Mismatch, Node, Unbound, agree, join, moving_leaves, record, unchanged
from .syntax import RESULT
from .variables import Later, Usage, Variables, partly_bound, resolve, zero


def truth(x: Any) -> Any:
    """A Python bool, or a dynamic ``Boolean``."""
    x = x.tree if isinstance(x, IntTuple) and x.is_leaf else x
    return Boolean(x) if isinstance(x, Numeric) and not x.is_static() else bool(x)


class _Branch:
    """An ``scf.if`` under construction."""

    def __init__(self, condition: Any) -> None:
        self._function, self._condition = builder.current(), condition._ir()
        self._arms = [Scope(self._function, "run-time if") for _ in range(2)]
        self._outer = self._function.enter(self._arms[0])
        self._yields: list[tuple[Any, Any]] = []

    def switch(self) -> None:
        self._function.leave(self._arms[0], self._outer)
        self._function.enter(self._arms[1])

    def close(self) -> None:
        self._function.leave(self._arms[1], self._outer)

    @contextlib.contextmanager
    def reopened(self, arm: int) -> Iterator[None]:
        self._function.enter(self._arms[arm])
        yield
        self._function.leave(self._arms[arm], self._outer)

    def both(self, x: Any, y: Any) -> Any:
        if unchanged(x, y):
            return x
        x, y = agree(x, y)
        return self._add(x, list(zip(moving_leaves(x), moving_leaves(y), strict=True)))

    def only(self, arm: int, x: Any) -> Any:
        """A value that matters only after one arm."""
        return self._add(x, [(leaf, None) if arm == 0 else (None, leaf) for leaf in moving_leaves(x)])

    def _add(self, atom: Any, pairs: list[tuple[Any, Any]]) -> Any:
        self._yields += pairs
        like = [tuple(leaf for leaf in pair if leaf is not None) for pair in pairs]
        return Later(atom, len(self._yields) - len(pairs), like) if pairs else atom

    def finish(self) -> list[Value]:
        values: list[list[Any]] = []
        for arm in range(2):
            with self.reopened(arm):
                values.append([None if pair[arm] is None else pair[arm]._ir() for pair in self._yields])
        types = [(a or b).type for a, b in zip(*values, strict=True)]
        for arm in range(2):
            with self.reopened(arm):
                self._function.op(
                    "scf.yield", [value or zero(type) for value, type in zip(values[arm], types, strict=True)]
                )
        return self._function.op("scf.if", [self._condition], types, regions=self._arms)


class If:
    """``then`` and ``otherwise()`` say whether to run each arm. Both run if the statement is ``traced``."""

    def __init__(self, test: Any, usage: tuple[Any, ...]) -> None:
        condition = truth(test)
        self.traced, self.then = isinstance(condition, Boolean), condition is not False
        if self.traced:
            self._usage = Usage(*usage)
            self._variables = Variables(sys._getframe(1), self._usage, "if")
            self._before, self._branch = self._variables.record(), _Branch(condition)

    def otherwise(self) -> bool:
        if self.traced:
            self._first = self._variables.record()
            self.bindings = self._variables.bind(self._before)
            self._branch.switch()
        return self.traced or not self.then

    def finish(self) -> list[Any]:
        arms, merged = (self._first, self._variables.record()), {}
        self._branch.close()
        jumped = [self._usage.flag in arm and arm[self._usage.flag or ""].value is True for arm in arms]
        for name in arms[0] | arms[1]:
            if name in arms[0] and name in arms[1]:
                try:
                    merged[name] = join(arms[0][name], arms[1][name], self._branch.both)
                except Mismatch as mismatch:
                    if name not in self._usage.assigned or name == RESULT:
                        raise self._variables.conflict(name, mismatch) from None
                    merged[name] = Node(Unbound(self._variables.conflict(name, mismatch)))
                continue
            arm = int(name in arms[1])
            if name == RESULT or jumped[1 - arm]:
                merged[name] = arms[arm][name].map(lambda x, _, arm=arm: self._branch.only(arm, x))  # type: ignore[misc]
                partly_bound().add(name)
        results = self._branch.finish()
        return self._variables.bind({name: resolve(node, results) for name, node in merged.items()})


def choose(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any], promote: bool = False) -> Any:
    """``then() if test else otherwise()``. Only the chosen side's operations run."""
    condition = truth(test)
    if not isinstance(condition, Boolean):
        return then() if condition else otherwise()
    branch = _Branch(condition)
    a = record(then())
    branch.switch()
    b = record(otherwise())
    branch.close()
    if promote and all(isinstance(x.value, (Numeric, *NUMBERS)) for x in (a, b)):
        dtype = semantics.promote(literal_type(a.value), literal_type(b.value))
        for arm, node in enumerate((a, b)):
            with branch.reopened(arm):
                node.value = dtype(node.value)
    try:
        merged = join(a, b, branch.both)
    except Mismatch as mismatch:
        raise TypeError(f"both sides of a run-time choice need the same type and structure, got {mismatch}") from None
    return resolve(merged, branch.finish()).realize()


def and_(left: Any, right: Callable[[], Any]) -> Any:
    return choose(left, right, lambda: left, promote=True)


def or_(left: Any, right: Callable[[], Any]) -> Any:
    return choose(left, lambda: left, right, promote=True)


def not_(x: Any) -> Any:
    condition = truth(x)
    return ~condition if isinstance(condition, Boolean) else not condition


def compare(left: Any, *links: tuple[Callable[[Any, Any], Any], Callable[[], Any]]) -> Any:
    (relation, operand), rest = links[0], links[1:]
    right = operand()
    return and_(relation(left, right), lambda: compare(right, *rest)) if rest else relation(left, right)


def holds(test: Any, message: Callable[[], Any]) -> bool:
    """For ``assert``. A run-time condition becomes a requirement, which the CPU back end checks."""
    condition = truth(test)
    if isinstance(condition, Boolean):
        condition.require(f"assertion failed: {message()}")
    return condition is not False
