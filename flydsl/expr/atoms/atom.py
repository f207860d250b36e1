"""What copy atoms and MMA atoms share: an operation, and the state that goes with each call of it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Self, TypeVar

from ...layout import Layout
from ..values.structure import Composite

__all__ = ["atom_set_value"]

_Atom = TypeVar("_Atom", bound="Atom")


class Operation(Composite):
    """One instruction, described for the partitioning functions."""

    threads = 1
    fields: tuple[str, ...] = ()  # the state that it accepts

    def __repr__(self) -> str:
        shown = (
            getattr(value, "__name__", None) or repr(value) for name, value in vars(self).items() if name[0] != "_"
        )
        return f"{type(self).__name__}({', '.join(shown)})"


class Atom(Composite):
    """A :class:`~flydsl.expr.CopyAtom` or an :class:`~flydsl.expr.MmaAtom`."""

    _op: Any

    def __init__(self, op: Operation) -> None:
        self._op = op
        self._state: dict[str, Any] = {}

    @property
    def thr_layout(self) -> Layout:
        """The threads that take part in one call."""
        return Layout(self._op.threads, int(self._op.threads > 1))

    thr_id = thr_layout

    def set_value(self, field: str | Mapping[str, object], value: object = None) -> Self:
        """The same atom with a ``field`` of its state set to ``value``. ``field`` may also be a dict of several.

        Returns:
            A new atom. This one is unchanged.

        Raises:
            ValueError: if the instruction has no such field.
        """
        changes = {field: value} if isinstance(field, str) else dict(field)
        for name in changes:
            if name not in self._op.fields:
                raise ValueError(f"{self._op} has no state {name!r}; it has {', '.join(self._op.fields) or 'none'}")
        return self._with(_state=self._state | changes) if changes else self

    def __repr__(self) -> str:
        return f"{type(self).__name__}<{self._op}>"


def atom_set_value(atom: _Atom, field: str, value: object) -> _Atom:
    """``atom.set_value(field, value)``."""
    if not isinstance(atom, Atom):
        raise TypeError(f"atom_set_value(atom=...) needs a CopyAtom or an MmaAtom, got {atom!r}")
    return atom.set_value(field, value)
