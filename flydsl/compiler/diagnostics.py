"""Errors as the user should see them: at their own line, without the compiler's frames."""

import linecache
from collections.abc import Iterator
from types import TracebackType

from .. import environment
from ..ir.source import Site, is_internal


def for_user(error: Exception) -> Exception:
    """Drop this package's frames from the traceback. If the error is this package's, name the user's line in it."""
    entries = list(_entries(error.__traceback__))
    own = [entry for entry in entries if not is_internal(entry.tb_frame.f_code.co_filename)]
    raised_here = is_internal(entries[-1].tb_frame.f_code.co_filename)
    if own and raised_here and len(error.args) == 1 and isinstance(error.args[0], str) and not hasattr(error, "_site"):
        site = error._site = Site(own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno)  # type: ignore[attr-defined]
        error.args = (f"{error.args[0]}\n  at {site}: {linecache.getline(*site).strip()}",)
    if environment.flag("FLYDSL_DEBUG_SHOW_STACKTRACE"):
        return error
    shortened = None
    for entry in reversed(own):
        shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(shortened)


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next
