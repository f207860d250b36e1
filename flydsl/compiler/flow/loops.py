"""Loops: unrolled by Python, or traced once with the variables that they carry."""

from __future__ import annotations

import dataclasses
import itertools
import operator
import sys
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any, NamedTuple, TypeVar

from ...errors import CompileError
from ...expr.annotations import IntLike
from ...expr.numeric import (
    UNSIGNED,
    Boolean,
    Float32,
    Float64,
    Index,
    Int32,
    Int64,
    Integer,
    Numeric,
    NumericMeta,
    Operand,
    literal_type,
)
from ...expr.refusals import refusal
from ...expr.values import semantics
from ...ir import builder
from ...ir.builder import Scope, Value
from ...ir.source import Site
from .aliases import Aliases, ambiguous
from .atoms import NUMBERS, Later, Mismatch, Unbound, agree, moving_leaves, typed, unchanged, with_leaves, zero
from .identity import Identities, StandIn
from .state import Joiner, Node, Recorder, has_changed, map_atoms
from .syntax import ANY_ITEM, METHOD, RESULT, Path
from .variables import Usage, Variables

_T = TypeVar("_T")


class _Range(NamedTuple):
    bounds: tuple[Any, ...]
    as_index: bool  # whether the variable is an Index


FOREVER = _Range((), False)
# Of an unrolled loop whose length is not known at the start. A step that a run-time `break` may skip is slow to trace.
MAX_STEPS, MAX_GUARDED_STEPS = 500_000, 4096


def repeat() -> Iterator[None]:
    """The iterations of a static ``while``."""
    return itertools.repeat(None)


def bounded(iterable: Iterable[_T]) -> Iterable[_T]:
    """The items of a loop that Python runs while tracing, which must end."""
    if not builder.tracing() or type(iterable) in (tuple, range):
        return iterable
    limit, items = MAX_STEPS + _known_length(iterable), iter(iterable)

    def rest() -> Iterator[_T]:
        for _ in items:
            raise _endless(f"{MAX_STEPS} times")
        yield from ()

    return itertools.chain(itertools.islice(items, limit), rest())


def _known_length(iterable: object) -> int:
    return operator.length_hint(iterable) if type(iterable).__module__ == "builtins" else 0


def _endless(limit: str) -> CompileError:
    remedy = "a `for` over range(...), or a `while` without const_expr, runs at run time"
    return refusal(CompileError(f"a loop unrolls at most {limit}, and this one has not ended; {remedy}"))


def call_range(function: Callable[..., object], *bounds: IntLike, index: bool = False, **keywords: object) -> Any:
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
    start, stop, step = space.bounds
    if type(stop) is int and max(kinds[0].width, kinds[2].width) <= 32:  # such steps never get that far
        stop = max(-sys.maxsize, min(stop, sys.maxsize))
    start, stop, step = (_narrowed(bound, dtype) for bound in (start, stop, step))
    result = Index if space.as_index else dtype
    if step.is_static() and step == 1:
        return start, stop, result
    if step.is_static() and step == 0:
        raise ValueError("the step of a range cannot be zero")
    (step != 0).require("the step of a range cannot be zero")
    low, high, unsigned = (step > 0).select(start, stop), (step > 0).select(stop, start), UNSIGNED[dtype.width]
    trips = (low < high).select(dtype(unsigned(high - low - 1) // unsigned(abs(step))) + 1, 0)
    if step.is_static() and abs(int(step)) > 2:
        return dtype(0), trips, lambda counter: result(start + counter * step)
    first = trips & dtype(1 << dtype.width - 1)  # if the count has wrapped, the counter needs its negative values too
    base = start - first * step
    return first, trips - first, lambda counter: result(base + counter * step)


def _narrowed(bound: IntLike, dtype: NumericMeta) -> Numeric:
    narrow, kind = dtype(bound), literal_type(bound)
    if kind.width - bool(kind.signed) >= dtype.width:
        fits = (kind(narrow) == bound) & (kind.signed or kind is Index or narrow >= 0)
        message = f"a bound of this range does not fit {dtype.__name__}, the type of its variable"
        if fits.is_static() and not fits:
            raise OverflowError(f"{message}: got {bound!r}")
        fits.require(message)
    return narrow


class Loop:
    """Iterating over it runs a Python loop, or if it is ``traced`` the body of a run-time loop, once."""

    def __init__(self, iterable: Any, usage: tuple[Any, ...]) -> None:
        self._iterable, self._usage, self.traced = iterable, Usage(*usage), isinstance(iterable, _Range)

    def __iter__(self) -> Iterator[Any]:
        return (self._trace if self.traced else self._unroll)(sys._getframe(1))

    def _unroll(self, frame: FrameType) -> Iterator[Any]:
        steps = builder.current().trace.unrolling if builder.tracing() else {}
        site, flag = Site(frame.f_code.co_filename, frame.f_lineno), self._usage.flag
        guarded = MAX_GUARDED_STEPS + _known_length(self._iterable) if flag else 0
        try:
            for steps[site], item in enumerate(bounded(self._iterable), 1):
                yield item
                if (stop := frame.f_locals[flag] if flag else False) is True:
                    return
                if stop is not False and (guarded := guarded - 1) < 0:
                    raise _endless(f"{MAX_GUARDED_STEPS} times after a run-time `break` or `return`")
        finally:
            steps.pop(site, None)

    def _trace(self, frame: FrameType) -> Iterator[Any]:
        usage, variables = self._usage, Variables(frame, self._usage, "loop")
        first, limit, variable = _iteration_space(self._iterable) if self._iterable.bounds else (Int32(0), None, Int32)
        known = (identities := Identities.current()).open_loop()
        carrier = Carrier(variables, first)
        self.bindings = variables.bind({name: _inside(x) for name, x in carrier.entry.items()})
        at_start = Recorder()
        at_start(tuple(variables.values.values()))
        if usage.flag:  # the loop would have ended otherwise
            self.bindings[usage.assigned.index(usage.flag)] = False
        index = variable(carrier.counter)
        index._ir().origin = f"the variable of {variables.what}; fx.range_constexpr unrolls a loop"
        yield index
        variables.check()
        changed = [node.value for node in at_start.nodes.values() if has_changed(node, node.value)]
        after = variables.record()
        if limit is None or (first.is_static() and limit.is_static() and first < limit):
            carrier.overwrite(after)
        final = {name: self._merge(name, after, carrier) for name in carrier.entry | after}
        carrier.finish(limit, carrier.entry[usage.flag].first if usage.flag else None)
        self.bindings = variables.bind(final)
        identities.close_loop(variables.made, *known)
        for container in changed:  # a later iteration may find it under another name
            sources = [node.value for node in carrier.copies if any(each is container for each in node.sources)]
            if any(id(each) in Aliases.current() for each in (container, *sources)):
                raise refusal(CompileError(ambiguous(container, variables.what)))

    def _merge(self, name: str, after: dict[str, Any], carrier: Carrier) -> Any:
        usage, variables = self._usage, carrier.variables
        last = after[name] if name in after else variables.unbound(name)
        if name not in carrier.entry:
            if isinstance(last, Unbound):
                return last if name in after else variables.unbound(name, lost=name in usage.checked)
            if name not in usage.checked and not name.startswith(RESULT):
                return variables.unbound(name, lost=False)
            carrier.previous(name, last)
        start = carrier.entry[name]
        if isinstance(start, Unbound):
            return start
        if isinstance(last, Unbound):
            if name in usage.exposed:
                raise last.error(last.message)
            return last
        try:
            return carrier.join(start, last)
        except Mismatch as mismatch:
            return variables.conflict(name, mismatch, deferred=name not in usage.exposed)


def _remedy(first: object, last: object) -> str:
    """For a scalar that enters a loop's body with one type, and leaves it with another."""
    if not (isinstance(first, Numeric) and isinstance(last, Numeric)):
        return ""
    start = "0.0" if last.dtype is Float32 else f"fx.{last.dtype.__name__}(0)"
    return f"; start from a value such as {start}, or convert the new one with .to(fx.{first.dtype.__name__})"


@dataclasses.dataclass(eq=False)
class _Slot:
    """A carried atom: as it came, as the body sees it, and the number of its first leaf."""

    original: Any
    inside: Any
    first: int

    def __repr__(self) -> str:
        return repr(self.inside)


def _inside(snapshot: object) -> Any:
    if not isinstance(snapshot, Node):
        return snapshot.inside if isinstance(snapshot, _Slot) else snapshot
    items = list(snapshot.items)
    for i in snapshot.places_of(Node, _Slot):
        items[i] = _inside(items[i])
    return snapshot.holding(items)


class Carrier:
    """A run-time loop under construction, and the values that it carries from one iteration to the next.

    Attributes:
        entry: a snapshot of the variables before the loop, with a slot for each atom that is carried.
    """

    def __init__(self, variables: Variables, first: Integer) -> None:
        self.variables, self._first, self._function = variables, first, builder.current()
        self._body = Scope(self._function, "run-time loop")
        self.counter = first.dtype(self._body.argument(first._ir().type))
        self._initial: list[Value | None] = []
        self._next: list[Value] = []
        self._results: list[Value] = []
        self._origin = f"how often {variables.what} repeats"
        self._admitted: dict[Node, Node] = {}
        self._made: list[StandIn] = []
        self._reachable = variables.reachable_items()
        self.join = Joiner(self._connect, variables.may_drop)
        before, usage = variables.record(), variables.usage
        paths = [*usage.stores, *((key, ANY_ITEM) for key in variables.rebound)]
        self._stored = {place for path in paths for place in self._replaced(before.get(path[0] or ""), path[1:])}
        self.entry = {name: self._carry(x) if name in usage.assigned else self._admit(x) for name, x in before.items()}
        Identities.current().add(self._made, variables.what)
        self._enclosing, self._function.state[Carrier] = self._function.state.get(Carrier), self
        self._outer = self._function.enter(self._body)

    @staticmethod
    def around(frame: FrameType) -> Carrier | None:
        """The innermost run-time loop, if it is in this frame."""
        carrier = builder.current().state.get(Carrier)
        return carrier if carrier and carrier.variables.frame is frame else None

    @property
    def copies(self) -> list[Node]:
        return [node for node in self.join.joined.values() if node.sources and node.mutable]

    def _places(self, node: Node) -> Iterable[int]:
        """The positions of the items that the body can reach."""
        known = self._reachable.get(id(node.value))
        return range(len(node.items)) if known is None else sorted({*known, *node.places_of(Node)})

    def _replaced(self, snapshot: object, path: Path) -> Iterator[tuple[Node, int]]:
        """The places in containers that a store along this path may change."""
        if not isinstance(snapshot, Node):
            return
        if path == (METHOD,):  # of a list or a dict, it may store. An object's methods more often just read settings
            path = (ANY_ITEM,) if isinstance(snapshot.value, list | dict) else ("",)
        for i in self._places(snapshot):
            if path[0] is ANY_ITEM or path[0] == snapshot.keys[i]:
                yield from self._replaced(snapshot.items[i], path[1:]) if path[1:] else [(snapshot, i)]

    def _admit(self, snapshot: object) -> Any:
        """Carry what the body visibly stores into a container, and its scalars and vectors, which a helper may."""
        if not isinstance(snapshot, Node):
            return snapshot
        if snapshot not in self._admitted:
            frozen = getattr(getattr(snapshot.value, "__dataclass_params__", None), "frozen", False)
            fixed = frozen or not snapshot.mutable or id(snapshot.value) in Aliases.current()
            items = list(snapshot.items)
            for i in self._places(snapshot):
                changes = (snapshot, i) in self._stored or (isinstance(items[i], Operand) and not fixed)
                items[i] = self._carry(items[i]) if changes else self._admit(items[i])
            self._admitted[snapshot] = snapshot.holding(items)
        return self._admitted[snapshot]

    def _carry(self, snapshot: object, initialised: bool = True) -> Any:
        """Carry all of a value that the body may replace. Its containers may have other names, so they are copied."""

        def slot(x: object) -> Any:
            promoted = typed(x, literal_type(x)) if type(x) in NUMBERS else x
            first, fresh = len(self._next), []
            for leaf in moving_leaves(promoted):
                value = leaf._ir()
                self._initial.append(value if initialised else None)
                self._next.append(argument := self._body.argument(value.type))
                argument.origin = self._origin
                if initialised:
                    self._function.carried[argument] = value
                fresh.append(leaf._holding(argument))
            if not fresh:
                return x
            self._made.append(StandIn(inside := with_leaves(promoted, fresh), (x,)))
            return _Slot(x, inside, first)

        return map_atoms(snapshot, slot, copied=True)

    def previous(self, name: str, like: object) -> Any:
        """What earlier iterations left in a variable that was unbound before the loop, and is now ``like``."""
        if name not in self.entry:
            outer = self._enclosing
            if outer and outer.variables.frame is self.variables.frame:
                self.entry[name] = self._carry(outer.previous(name, like))
            else:
                self.entry[name] = self._carry(like, initialised=False)
        return _inside(self.entry[name])

    def overwrite(self, after: dict[str, object]) -> None:
        """The body runs at least once, so a variable that it always assigns needs no usable value before it."""
        for name, last in after.items():
            if isinstance(self.entry.get(name), Unbound) and not isinstance(last, Unbound):
                self.entry[name] = self._carry(last, initialised=False)

    def _connect(self, slot: object, last: object) -> Any:
        """Feed the value at the end of the body into the next iteration."""
        if not isinstance(slot, _Slot):
            if unchanged(slot, last) or (type(slot) not in NUMBERS and not moving_leaves(agree(slot, last)[0])):
                return slot
            hint = "in a container, a helper can change only typed scalars, such as fx.Int32(0), and vectors"
            raise Mismatch(f"{slot!r} and {last!r}; {hint}")
        if last is slot.inside and self._initial[slot.first]:
            return slot.original
        for leaf in moving_leaves(slot.inside):
            if site := self._function.invariants.get(leaf._ir()):
                raise refusal(TypeError(f"{site}: this needs a constant, but {self.variables.what} changes the value"))
        try:
            result, fed = agree(slot.inside, last)
        except Mismatch as mismatch:
            raise Mismatch(f"{mismatch}{_remedy(slot.inside, last)}") from None
        leaves = moving_leaves(fed) if semantics.double_of(slot.inside) is None else [fed, fed.to(Float64)]
        self._next[slot.first : slot.first + len(leaves)] = [leaf._ir() for leaf in leaves]
        like = [()] * len(moving_leaves(result))
        return Later(result, self._results, slot.first, like, self._origin, (slot.inside, last))

    def finish(self, limit: Any, stop: int | None) -> None:
        """Build the loop: an ``scf.for``, or if the flag in slot ``stop`` can end it an ``scf.while``."""
        function, first, types = self._function, self._first, [value.type for value in self._next]
        function.op("scf.yield", ([] if stop is None else [(self.counter + 1)._ir()]) + self._next)
        function.leave(self._body, self._outer)
        function.state[Carrier] = self._enclosing
        initial = [value or zero(type) for value, type in zip(self._initial, types, strict=True)]
        if stop is None:
            bounds = [first._ir(), limit._ir(), first.dtype(1)._ir()]
            self._results += function.op("scf.for", bounds + initial, types, regions=[self._body])
            return
        test, types = Scope(function, "run-time loop"), [first._ir().type, *types]
        function.enter(test)
        arguments = [test.argument(type) for type in types]
        going = ~Boolean(arguments[1 + stop]) & (True if limit is None else first.dtype(arguments[0]) < limit)
        function.op("scf.condition", [going._ir(), *arguments])
        function.leave(test, self._outer)
        self._results += function.op("scf.while", [first._ir(), *initial], types, regions=[test, self._body])[1:]


def listed(values: object) -> list[Any]:
    return list(values) if isinstance(values, list | tuple) else [values]


def unlisted(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else values
