"""The variables around a run-time region, and the values that come out of it."""

from __future__ import annotations

from types import FrameType
from typing import Any, NamedTuple

from ...errors import CompileError
from ...ir import builder
from ...ir.builder import Value
from . import state
from .state import Mismatch, Node, Unbound, moving_leaves, record, with_leaves
from .syntax import RESULT, RUNTIME


class Usage(NamedTuple):
    """What a statement does with the names of its function."""

    assigned: tuple[str, ...]
    mentioned: tuple[str, ...]
    globals: tuple[str, ...]  # those that it assigns
    flag: str | None  # of an if: set in an arm that has jumped. Of a loop: set to end it
    exposed: tuple[str, ...] = ()  # assigned, and perhaps read before that
    read_later: tuple[str, ...] = ()  # assigned, and read outside the statement
    stored: tuple[str, ...] = ()  # stored into, by subscript or attribute
    called: tuple[str, ...] = ()  # has a method called on it


class Variables:
    """The variables that a statement can see or change: locals that it names, and cells of the functions among them."""

    def __init__(self, frame: FrameType, usage: Usage, what: str) -> None:
        if usage.globals:
            raise CompileError(f"the global {usage.globals[0]} cannot be assigned inside a run-time {what}")
        self._frame, self._usage, self.what = frame, usage, f"the run-time {what} on line {frame.f_lineno}"
        self._cells: dict[str, Any] = {}
        self.rebound = set(usage.assigned)
        found, shared = self.record(), frame.f_code.co_cellvars + frame.f_code.co_freevars
        for name, cell, rebound in state.closure_cells(found.values()):
            if not (name in usage.assigned and name in shared):
                key = next((key for key, each in self._cells.items() if each is cell), f"{name} {len(self._cells)}")
                self._cells[key] = cell
                self.rebound |= {key} if rebound else set()

    def record(self) -> dict[str, Node]:
        values = self._frame.f_locals
        found = {name: values[name] for name in self._usage.mentioned if name in values} | self._cells
        return {name: record(value) for name, value in found.items() if not isinstance(value, Unbound)}

    def bind(self, nodes: dict[str, Node]) -> list[Any]:
        """Put containers back as recorded, and return the values of the assigned names."""
        values = {name: node.realize() for name, node in nodes.items()}
        reason = "has no value on some path through " + self.what + "; give it one beforehand"
        return [
            values[name] if name in values else Unbound(UnboundLocalError(f"{_label(name)} {reason}"))
            for name in self._usage.assigned
        ]

    def conflict(self, name: str, mismatch: Mismatch) -> TypeError:
        return TypeError(f"{_label(name)} must keep its type and structure through {self.what}, but is both {mismatch}")


def _label(name: str) -> str:
    return (
        "the returned value"
        if name == RESULT
        else "a carried value"
        if name.startswith(RUNTIME)
        else repr(name.split()[0])
    )


def zero(type: str) -> Value:
    """A placeholder on a path where a variable is never read."""
    return builder.op("llvm.mlir.zero", (), type)


class Later(NamedTuple):
    """An atom whose leaves are results of an operation that does not exist yet."""

    atom: Any
    first: int  # the number of its first result
    like: list[tuple[Any, ...]]  # for each leaf, what flows into it


def resolve(node: Node, results: list[Value]) -> Node:
    def atom(x: Any, _: bool) -> Any:
        if not isinstance(x, Later):
            return x
        leaves = zip(moving_leaves(x.atom), results[x.first :], x.like, strict=False)
        return with_leaves(x.atom, [leaf._holding(value, like) for leaf, value, like in leaves])

    return node.map(atom)


def partly_bound() -> set[str]:
    """The names that some iterations of the innermost run-time loop jump past before they are bound."""
    return builder.current().state.setdefault(partly_bound, set())
