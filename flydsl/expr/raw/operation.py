"""MLIR's two ways to add an operation: ``foo(...)`` gives its result, and ``FooOp(...)`` the operation."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from ...ir.source import user_site
from ..numeric import Operand
from .value import ArithValue

_HINTS = ("alias_scopes", "noalias_scopes", "fastmathFlags")  # each only allows an optimisation


class _Hints(dict[str, object]):
    def __setitem__(self, name: str, attribute: object) -> None:
        if name not in _HINTS:
            raise NotImplementedError(
                f"{user_site()}: the attribute {name} cannot be set; only {', '.join(_HINTS)} can"
            )
        super().__setitem__(name, attribute)


class Operation:
    """An operation that has been added to the program."""

    def __init__(self, results: Iterable[object] = ()) -> None:
        self.results, self.attributes = list(results), _Hints()

    @property
    def result(self) -> object:
        """Its one result."""
        if len(self.results) != 1:
            raise ValueError(f"this operation has {len(self.results)} results, and not one")
        return self.results[0]

    res = result

    @property
    def opview(self) -> Self:
        """The operation itself."""
        return self

    operation = opview


def builder(emit: Callable[..., object]) -> Callable[..., Any]:
    """``emit``, with ``loc=`` and ``ip=``, and with a raw result. An operation's location is always the user's line."""

    @functools.wraps(emit)
    def build(*arguments: object, loc: object = None, ip: Any = None, **keywords: object) -> Any:
        with ip or contextlib.nullcontext():
            result = emit(*arguments, **keywords)
            return ArithValue(result) if isinstance(result, Operand) else result

    return build


def operation(build: Callable[..., object], name: str = "") -> type[Operation]:
    """The class whose constructor calls ``build``, as a :func:`builder`."""

    def __init__(self: Operation, *arguments: object, **keywords: object) -> None:
        result = builder(build)(*arguments, **keywords)
        Operation.__init__(self, [] if result is None else [result])

    return type(name or build.__name__, (Operation,), {"__init__": __init__, "__doc__": build.__doc__})


def lacking(module: str) -> Callable[[str], NoReturn]:
    """The ``__getattr__`` of a module that holds only a part of what its namesake in MLIR does."""

    def __getattr__(name: str) -> NoReturn:
        raise AttributeError(f"{user_site()}: {module.rpartition('.')[2]}.{name} is not supported")

    return __getattr__
