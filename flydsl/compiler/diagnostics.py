"""Errors as the user should see them: at their own line, without the compiler's frames."""

import linecache
import re
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType, TracebackType

from .. import environment
from ..expr.numeric import SCALAR_TYPES
from ..ir.source import Site, is_users

WITHOUT_SOURCE: weakref.WeakSet[CodeType] = weakref.WeakSet()  # decorated functions that could not be rewritten
# For each class, the attributes that an instance had on one path only through a run-time region, and that region.
DROPPED_ATTRIBUTES: weakref.WeakKeyDictionary[type, dict[str, str]] = weakref.WeakKeyDictionary()


def for_user(error: Exception) -> Exception:
    """Drop this package's frames from the traceback. If the error is this package's, name the user's line in it."""
    entries = list(_entries(error.__traceback__))
    own = [entry for entry in entries if is_users(entry.tb_frame.f_code)]
    raised_here = own and (own[-1] is not entries[-1] or isinstance(error, RecursionError) or _indexes_scalar(error))
    if raised_here and len(error.args) == 1 and isinstance(error.args[0], str) and not hasattr(error, "_site"):
        site = error._site = Site(own[-1].tb_frame.f_code.co_filename, own[-1].tb_lineno)  # type: ignore[attr-defined]
        line = linecache.getline(*site).strip()
        notes = [f"at {site}: {line}", *_explanations(error, own[-1].tb_frame, line)]
        error.args = ("\n  ".join([error.args[0], *notes]),)
    if isinstance(error, AttributeError) and (
        what := DROPPED_ATTRIBUTES.get(type(error.obj), {}).get(error.name or "")
    ):
        error.add_note(f"it is set on only some paths through {what}; give it a value of that type beforehand")
    if environment.flag("FLYDSL_DEBUG_SHOW_STACKTRACE"):
        return error
    shortened = None
    for entry in reversed(own):
        shortened = TracebackType(shortened, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return error.with_traceback(shortened)


def add_context(error: Exception, context: str) -> None:
    """Say where an error arose. It may be of a class of the user's, so it is changed and not made anew."""
    if error.args == (str(error),):
        error.args = (f"{context}: {error}",)
    else:
        error.add_note(context)


def _entries(entry: TracebackType | None) -> Iterator[TracebackType]:
    while entry is not None:
        yield entry
        entry = entry.tb_next


def _indexes_scalar(error: Exception) -> bool:
    """Scalars have no ``__getitem__`` that could refuse, since Python and NumPy would then take them for sequences."""
    found = type(error) is TypeError and re.match(
        r"'(\w+)' object (is not subscriptable|does not support item)", str(error)
    )
    return bool(found and any(dtype.__name__ == found[1] for dtype in SCALAR_TYPES))


def _explanations(error: Exception, frame: FrameType, line: str) -> Iterator[str]:
    if isinstance(error, RecursionError):
        yield "both arms of a run-time `if` are traced, so only a static condition can end a recursion"
    if _indexes_scalar(error):
        yield "a tensor's x[i] is one element, whatever its rank: write x[i, j], or x[i, None] for a row"
    if not re.search(r"run-time \w+ cannot|static", error.args[0]):
        return
    if frame.f_code in WITHOUT_SOURCE:
        yield (
            f"the source of {frame.f_code.co_name} is missing, or has changed since it was imported, "
            "so its control flow is plain Python; define it with `def` in a file or a notebook cell"
        )
    for name in dict.fromkeys(re.findall(r"\w+", line)):
        if origin := getattr(getattr(frame.f_locals.get(name), "_value", None), "origin", None):
            yield f"{name!r} is a run-time value because it depends on {origin}"
