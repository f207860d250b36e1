"""Loops: unrolled by Python, or traced once with the variables that they carry."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from ...expr.numeric import UNSIGNED, Boolean, Index, Int32, Int64, Operand, as_numeric, literal_type
from ...ir import builder
from ...ir.builder import Scope, Value
from .state import NUMBERS, Mismatch, Node, Unbound, agree, join, moving_leaves, unchanged, with_leaves
from .syntax import RESULT
from .variables import Later, Usage, Variables, partly_bound, resolve, zero


class _Range(NamedTuple):
    bounds: tuple[Any, ...]
    as_index: bool  # whether the variable is an Index


FOREVER = _Range((), False)


def repeat() -> Iterator[None]:
    """The iterations of a static ``while``."""
    return itertools.repeat(None)


def call_range(function: Any, *bounds: Any, index: bool = False, **keywords: Any) -> Any:
    """A ``for`` over Python's ``range`` is a run-time loop."""
    if function is not range or not builder.tracing():
        return function(*bounds, **keywords)
    if keywords or not 1 <= len(bounds) <= 3 or not all(literal_type(bound).is_integer for bound in bounds):
        raise TypeError(f"range takes one to three integers, got {(*bounds, *keywords.values())!r}")
    return _Range((0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3], index)


def _iteration_space(space: _Range) -> tuple[Any, Any, Callable[[Any], Any]]:
    """A counter's first value and its limit, and the loop variable as a function of it."""
    kinds = [literal_type(bound) for bound in space.bounds]
    wide = space.as_index or any(kind is not Index and kind.width - bool(kind.signed) > 31 for kind in kinds)
    dtype = Int64 if wide else Int32
    start, stop, step = map(dtype, space.bounds)
    result = Index if space.as_index else dtype
    if step.is_static() and step == 1:
        return start, stop, result
    if step.is_static() and step == 0:
        raise ValueError("the step of a range cannot be zero")
    (step != 0).require("the step of a range cannot be zero")
    low, high, unsigned = (step > 0).select(start, stop), (step > 0).select(stop, start), UNSIGNED[dtype.width]
    trips = (low < high).select(dtype(unsigned(high - low - 1) // unsigned(abs(step))) + 1, 0)
    return dtype(0), trips, lambda counter: result(start + counter * step)


class Loop:
    """Iterating over it runs a Python loop, or if it is ``traced`` the body of a run-time loop, once."""

    def __init__(self, iterable: Any, usage: tuple[Any, ...]) -> None:
        self._iterable, self._usage, self._frame = iterable, Usage(*usage), sys._getframe(1)
        self.traced = isinstance(iterable, _Range)

    def __iter__(self) -> Iterator[Any]:
        return self._trace() if self.traced else self._unroll() if self._usage.flag else iter(self._iterable)

    def _unroll(self) -> Iterator[Any]:
        for item in self._iterable:
            yield item
            if self._frame.f_locals[self._usage.flag or ""] is True:
                return

    def _trace(self) -> Iterator[Any]:
        function, usage = builder.current(), self._usage
        variables = Variables(self._frame, usage, "loop")
        first, limit, variable = _iteration_space(self._iterable) if self._iterable.bounds else (Int32(0), None, Int32)
        body = Scope(function, "run-time loop")
        counter = first.dtype(body.argument(first._ir().type))
        carrier, before = _Carrier(body), variables.record()
        entry = {
            name: carrier.admit(node, name in variables.rebound, name in usage.stored or _is_builtin(name, usage, node))
            for name, node in before.items()
        }
        outer, partly_outside = function.enter(body), partly_bound()
        partly = function.state[partly_bound] = set()
        self.bindings = variables.bind({name: node.map(_inside) for name, node in entry.items()})
        if usage.flag:  # the loop would have ended otherwise
            self.bindings[usage.assigned.index(usage.flag)] = False
        yield variable(counter)
        function.state[partly_bound] = partly_outside | ({RESULT} & partly)
        after, final = variables.record(), {}
        for name in entry | after:
            try:
                if name in entry and name in after:
                    final[name] = join(entry[name], after[name], carrier.connect)
                elif name in entry and name in usage.exposed:
                    raise Mismatch("a value, and on some path through the body none")
                elif name in usage.read_later and name in after and (name == RESULT or name not in partly):
                    final[name] = after[name].map(carrier.export)
            except Mismatch as mismatch:
                if name in usage.exposed or name not in usage.assigned or name == RESULT:
                    raise variables.conflict(name, mismatch) from None
                final[name] = Node(Unbound(variables.conflict(name, mismatch)))
        stop = entry[usage.flag].value.first if usage.flag else None
        results = carrier.finish(outer, first, limit, counter, stop)
        self.bindings = variables.bind({name: resolve(node, results) for name, node in final.items()})


def _is_builtin(name: str, usage: Usage, node: Node) -> bool:
    """A method of a list or a dict may store into it. An object's methods more often just read its settings."""
    return name in usage.called and isinstance(node.value, list | dict)


class _Slot(NamedTuple):
    """A carried atom: as it came, as the body sees it, and the number of its first leaf."""

    original: Any
    inside: Any
    first: int


def _inside(x: Any, _: bool) -> Any:
    return x.inside if isinstance(x, _Slot) else x


class _Carrier:
    """The values that a loop carries from one iteration to the next."""

    def __init__(self, body: Scope) -> None:
        self._body = body
        self._initial: list[Value | None] = []
        self._arguments: list[Value] = []
        self._next: list[Value] = []

    def _add(self, initial: Value | None, type: str) -> Value:
        self._initial.append(initial)
        self._arguments.append(self._body.argument(type))
        self._next.append(self._arguments[-1])
        return self._arguments[-1]

    def admit(self, node: Node, assigned: bool, stored: bool) -> Node:
        """Carry what the body may change. Python numbers are promoted only where it visibly does."""

        def carry(x: Any, mutable: bool) -> Any:
            promoted = as_numeric(x) if type(x) in NUMBERS and (assigned or (mutable and stored)) else x
            is_operand = isinstance(promoted, Operand)
            leaves = moving_leaves(promoted) if assigned or (mutable and (stored or is_operand)) else []
            if not leaves:
                return x
            first, values = len(self._next), [leaf._ir() for leaf in leaves]
            fresh = [leaf._holding(self._add(value, value.type)) for leaf, value in zip(leaves, values, strict=True)]
            return _Slot(x, with_leaves(promoted, fresh), first)

        return node.map(carry)

    def connect(self, slot: Any, last: Any) -> Any:
        """Feed the value at the end of the body into the next iteration."""
        if not isinstance(slot, _Slot):
            if unchanged(slot, last) or (type(slot) not in NUMBERS and not moving_leaves(agree(slot, last)[0])):
                return slot
            raise Mismatch(
                f"{slot!r} and {last!r}; what a helper changes must start as a typed value, such as fx.Int32(0)"
            )
        if last is slot.inside:
            return slot.original
        leaves = moving_leaves(agree(slot.inside, last)[1])
        self._next[slot.first : slot.first + len(leaves)] = [leaf._ir() for leaf in leaves]
        return Later(slot.inside, slot.first, [()] * len(leaves))

    def export(self, x: Any, _: bool) -> Any:
        """Carry out a value that the body is the first to bind."""
        first, leaves = len(self._next), moving_leaves(x)
        for leaf in leaves:
            value = leaf._ir()
            self._add(None, value.type)
            self._next[-1] = value
        return Later(x, first, [(leaf,) for leaf in leaves]) if leaves else x

    def finish(self, outer: Scope, first: Any, limit: Any, counter: Any, stop: int | None) -> list[Value]:
        """Build the loop: an ``scf.for``, or if a flag can end it an ``scf.while``."""
        function, types = self._body.function, [value.type for value in self._next]
        function.op("scf.yield", ([] if stop is None else [(counter + 1)._ir()]) + self._next)
        function.leave(self._body, outer)
        initial = [value or zero(type) for value, type in zip(self._initial, types, strict=True)]
        if stop is None:
            return function.op(
                "scf.for", [first._ir(), limit._ir(), first.dtype(1)._ir(), *initial], types, regions=[self._body]
            )
        test, types = Scope(function, "run-time loop"), [counter._ir().type, *types]
        function.enter(test)
        arguments = [test.argument(type) for type in types]
        going = ~Boolean(arguments[1 + stop]) & (True if limit is None else first.dtype(arguments[0]) < limit)
        function.op("scf.condition", [going._ir(), *arguments])
        function.leave(test, outer)
        return function.op("scf.while", [first._ir(), *initial], types, regions=[test, self._body])[1:]


def listed(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def unlisted(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
