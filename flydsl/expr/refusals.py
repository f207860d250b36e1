"""Errors and warnings about the program being traced.

A handler that catches an error which plain Python would not raise is compiled in place of the code that Python would
have run, so none is caught in silence.
"""

from __future__ import annotations

import sys
import warnings
from typing import TypeVar

from ..ir import builder
from ..ir.source import Site, is_users, user_site

_T = TypeVar("_T")
_E = TypeVar("_E", bound=Exception)


def as_kind(x: object, kind: type[_T], what: str) -> _T:
    if not isinstance(x, kind):
        raise TypeError(f"{what} needs a {kind.__name__}, got {x!r}")
    return x


def warn(message: str, site: Site | None = None) -> None:
    """Warn at the user's line, once in each traced function."""
    registry = builder.current().state.setdefault(warn, {})
    warnings.warn_explicit(message, UserWarning, *(site or user_site()), registry=registry)


def refusal(error: _E, *, of_value: bool = False) -> _E:
    """Mark an error that is about to be raised. If the program catches it, it is raised again when the trace ends.

    One ``of_value`` only says that a value is not static. Programs catch that to find out, so it gives a warning.
    """

    def check() -> None:
        catcher = error.__traceback__  # a traceback starts at the frame that caught the exception
        if catcher and is_users(catcher.tb_frame.f_code):
            if not of_value:
                raise error
            warn(
                f"the tracer's refusal is caught here, so the handler runs in every thread ({error}); "
                "to ask whether a scalar is static, use its .is_static()",
                Site(catcher.tb_frame.f_code.co_filename, catcher.tb_lineno),
            )

    if builder.tracing():
        builder.current().state.setdefault(refusal, []).append(error)
        builder.current().later(check)
    return error


def reraise_refusal() -> None:
    """The first statement of a handler for any exception, which is not meant for the tracer's."""
    error = sys.exception()
    if error and builder.tracing() and error in builder.current().state.get(refusal, ()):
        error.__notes__ = [
            "plain Python raises no such exception, so neither `except Exception` nor a jump in `finally` discards it"
        ]
        raise error
