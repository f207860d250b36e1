"""The variables around a run-time region."""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Iterable
from types import CellType, FrameType, MemberDescriptorType
from typing import Any, NamedTuple

from ...errors import CompileError
from ...expr.numeric import Boolean
from ...expr.refusals import refusal
from ...ir import builder
from ..cache.bytecode import names_in
from ..diagnostics import DROPPED_ATTRIBUTES
from .aliases import Aliases
from .atoms import Mismatch, Unbound
from .hidden import Surroundings
from .identity import Identities, StandIn
from .state import Node, Recorder, is_container, realize
from .syntax import GIVEN, RESULT, RUNTIME, Path
from .untracked import Untracked

FORGOTTEN = Unbound(UnboundLocalError, "this variable has no value outside the run-time region that set it", lost=False)


class Usage(NamedTuple):
    """What a statement does with the names of its function."""

    assigned: tuple[str, ...] = ()  # those whose values may be read afterwards
    temporary: tuple[str, ...] = ()  # the other assigned names
    mentioned: tuple[str, ...] = ()  # the names that are only read, and globals
    exposed: tuple[str, ...] = ()  # assigned, and perhaps read before that
    checked: tuple[str, ...] = ()  # assigned, and somewhere in the function perhaps read before they are bound
    flag: str | None = None  # of an if: set in an arm that has jumped. Of a loop: set to end it
    stores: tuple[Path, ...] = ()  # of a loop: the items and attributes that it visibly changes
    subscripts: tuple[tuple[str, tuple[str, ...]], ...] = ()  # of a loop: see syntax.fixed_subscripts
    cleans_up: bool = False  # whether the function has a `finally`, which reads variables after a return
    yields: bool = False


class Variables:
    """All that a statement can change: the names that it assigns, and the containers and cells that it can reach.

    Attributes:
        rebound: the keys, in a snapshot, of the cells that functions may assign to.
        made: the stand-ins that the last :meth:`bind` made.
    """

    def __init__(self, frame: FrameType, usage: Usage, what: str, *reached: object) -> None:
        self.frame, self.usage, self.what = frame, usage, f"the run-time {what} on line {frame.f_lineno}"
        if usage.yields:
            raise CompileError(f"a generator cannot yield inside {self.what}: its caller would run there unawares")
        self._around = around = Surroundings()
        values = frame.f_locals
        self._fixed: dict[str, Any] = {}  # a key is a variable's name, and after a space whatever makes it unique
        for name in (*usage.mentioned, *usage.assigned):
            if name in values:
                self._add(name, values[name])
        self._add("", reached)
        if around.keyword_defaults:  # one that no variable holds is the function's own, such as its cache
            held = self.reached(list(values))
            self._add("", tuple(x for x in around.keyword_defaults if id(x) in held))
        around.watch(frame.f_globals, [name for name in usage.mentioned if name not in values])
        around.explore()
        cells = {f"{name} {key}": cell for key, (name, cell) in around.cells.items() if not self._assigns(name, cell)}
        self._fixed |= cells
        self.rebound = list(cells)
        self._untracked = Untracked(around, frame, (*usage.assigned, *usage.temporary))

    def _add(self, name: str, value: object) -> None:
        """Each container gets a key of its own, since a name that leads to it now may not do so later."""
        nodes = self._around.record.nodes
        known, snapshot = len(nodes), self._around.record(value)
        self._around.explore()
        if isinstance(snapshot, Node) and name in self.usage.mentioned:
            self._fixed[name] = value
        label = name if isinstance(snapshot, Node) else ""
        self._fixed |= {f"{label} {key}": nodes[key].value for key in list(nodes)[known:]}

    def _assigns(self, name: str, cell: CellType) -> bool:
        """Whether a cell is the very variable that the statement assigns, and not a namesake."""
        contents = cell.cell_contents
        if name not in self.usage.assigned or self.frame.f_locals.get(name, cell) is not contents:
            return False
        cell.cell_contents = cell
        same = self.frame.f_locals[name] is cell
        cell.cell_contents = contents
        return same

    def record(self) -> dict[str, Any]:
        """A snapshot of each variable that is bound."""
        values, record = self.frame.f_locals, Recorder()
        bound = {name: values[name] for name in self.usage.assigned if name in values}
        bound = {name: x for name, x in bound.items() if not isinstance(x, Unbound) or x.lost}
        for name, x in bound.items():  # a copy of a container that cannot be read must not be read either
            if is_container(type(x)) and not name.startswith(RUNTIME) and (message := _conflict(x)):
                bound[name] = Unbound(CompileError, message)
        return {name: record(x) for name, x in (bound | self._fixed).items()}

    def check(self) -> None:
        self._around.check(self.what)
        self._untracked.check(self.what)

    def reachable_items(self) -> dict[int, set[int]]:
        """By the ``id`` of a list or a dict: the positions that the statement can reach, where that is known."""
        values, rebound, found = self.frame.f_locals, {name for name, _ in self._around.cells.values()}, {}
        numbers = {
            name: x for name in self.usage.mentioned if type(x := values.get(name)) is int and name not in rebound
        }
        for name, keys in self.usage.subscripts:
            items = values.get(name, ())
            if type(items) in (list, dict) and id(items) not in self._around.record.shared and name not in rebound:
                with contextlib.suppress(NameError, IndexError, ValueError):  # a key is not static, or names no item
                    place = [*items].index if type(items) is dict else range(len(items)).__getitem__
                    found[id(items)] = {place(eval(key, {"__builtins__": {}}, numbers)) for key in keys}
        return found

    def may_drop(self, x: object, attribute: str) -> bool:
        """Whether an attribute that only one path sets can be deleted, so that to read it afterwards is an error."""
        everything = Surroundings()
        for frame, _ in traceback.walk_stack(self.frame):
            if RUNTIME in frame.f_code.co_freevars:
                everything.mentioned.append(names := names_in(frame.f_code))
                everything.record(list(frame.f_locals.values()))
                everything.watch(frame.f_globals, names.globals)
        everything.explore()
        kind = type(x)
        has_default = hasattr(kind, attribute) and not isinstance(getattr(kind, attribute), MemberDescriptorType)
        if has_default or hasattr(kind, "__getattr__") or everything.may_look_for(attribute):
            return False
        DROPPED_ATTRIBUTES.setdefault(kind, {})[attribute] = self.what
        return True

    def bind(self, snapshots: dict[str, Any]) -> list[Any]:
        """Put containers back as recorded, and return the values of the assigned names."""
        self.made: list[StandIn] = []
        self.values = values = {name: realize(snapshot, self.made) for name, snapshot in snapshots.items()}
        Identities.current().add(self.made, self.what)
        copies = [each for each in self.made if is_container(type(each.value)) and not isinstance(each.value, tuple)]
        if copies:
            changing = {*self.usage.assigned, *self.usage.temporary}
            others = [name for name in self.frame.f_locals if name == GIVEN or not name.startswith(RUNTIME)]
            kept = [values.get(name) for name in self.usage.assigned if not name.startswith(RUNTIME)]
            Aliases.current().add(copies, self.reached(set(others) - changing, kept), self.what)
        return [values[name] if name in values else self.unbound(name, lost=False) for name in self.usage.assigned]

    def reached(self, names: Iterable[str], *more: object) -> dict[int, Any]:
        """The mutable containers that some local variables lead to, by ``id``."""
        record, values = Recorder(), self.frame.f_locals
        record((*map(values.get, names), *more))
        return record.nodes

    def unbound(self, name: str, lost: bool = True) -> Unbound:
        message = f"{_label(name)} has no value on some path through {self.what}; give it one beforehand"
        return Unbound(UnboundLocalError, message, lost)

    def conflict(self, name: str, mismatch: Mismatch, deferred: bool) -> Unbound:
        """Raise for a variable whose versions disagree; or if it is ``deferred``, when it is next read."""
        message = f"{_label(name)} must keep its type and structure through {self.what}, but is both {mismatch}"
        if not deferred or name not in self.usage.assigned or name.startswith(RUNTIME):
            raise TypeError(message) from None
        return Unbound(TypeError, message)


def _label(name: str) -> str:
    name = name.partition(" ")[0]
    if name.startswith(RESULT):
        return "the returned value"
    return repr(name) if name and not name.startswith(RUNTIME) else "a carried value"


def read(value: object, bound: object = True, name: str = "") -> Any:
    """Every read of a local variable passes through here. ``bound`` says whether this thread has assigned it."""
    if type(value) is Unbound:
        raise refusal(value.error(value.message))
    if isinstance(bound, Boolean):
        bound.require(f"the variable {name!r} is read before it has a value")
    if is_container(type(value)) and (message := _conflict(value)):
        raise refusal(CompileError(message))
    return value


def _conflict(value: object) -> str | None:
    aliases = builder.current().state.get(Aliases) if builder.tracing() else None
    return aliases.conflict(value) if aliases else None
