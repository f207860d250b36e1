"""Which relaxations a float operation is granted."""

import contextlib
from collections.abc import Collection, Iterator
from contextvars import ContextVar
from typing import TypeAlias

from ...ir import builder
from ...ir.types import Syntax
from ..enum import FastMathFlags

__all__ = ["fastmath"]

FastMathLike: TypeAlias = FastMathFlags | bool | str | Collection[FastMathFlags | str] | None
"""For annotations: flags, their names, or ``True`` for all. ``None`` leaves the choice to the surroundings."""

_block: ContextVar[FastMathFlags | None] = ContextVar("fastmath", default=None)


def parse_flags(flags: object) -> FastMathFlags:
    if isinstance(flags, FastMathFlags):
        return flags
    if isinstance(flags, bool):
        return FastMathFlags.fast if flags else FastMathFlags.none
    if isinstance(flags, str) and "," not in flags:
        if flags.strip() not in FastMathFlags.__members__:
            raise ValueError(f"fastmath flags are {', '.join(FastMathFlags.__members__)}; got {flags!r}")
        return FastMathFlags[flags.strip()]
    if not isinstance(flags, str | list | tuple | set | frozenset):
        raise TypeError(f"fastmath flags are FastMathFlags, names, or a collection of them; got {flags!r}")
    combined = FastMathFlags.none
    for flag in flags.split(",") if isinstance(flags, str) else flags:
        combined |= parse_flags(flag)
    return combined


@contextlib.contextmanager
def fastmath(flags: FastMathLike) -> Iterator[None]:
    """A ``with`` block whose float operations may be relaxed by ``flags``, in place of any outer setting.

    An operation's own ``fastmath=`` keyword comes first, then the innermost block, then the compile hints ``fastmath``
    and ``fast_fp_math``. With none of these, nothing is relaxed.

    Args:
        flags: :class:`FastMathFlags`, their names with commas between, or ``True`` for all.

    Raises:
        ValueError: if a name is unknown.
        TypeError: if ``flags`` is none of those.

    Example:
        >>> @flyc.jit
        ... def sigmoid(x):
        ...     with fx.fastmath("contract,afn"):  # the exponential and the division may be approximate
        ...         fx.printf("{}", 1 / (1 + fx.exp(-x)))
        >>> sigmoid(1.0)
        0.73
    """
    token = _block.set(parse_flags(flags))
    try:
        yield
    finally:
        _block.reset(token)


def _names(flags: object) -> str:
    return ",".join(str(flag.name) for flag in parse_flags(flags)) or "none"


def current_fastmath() -> str | None:
    """The flags that a ``with fastmath`` block or a compile hint has set here, if one has."""
    hints = builder.current().trace.hints if builder.tracing() else {}
    settings = (_block.get(), hints.get("fastmath"), bool(hints.get("fast_fp_math")) or None)
    return next((_names(setting) for setting in settings if setting is not None), None)


def flags_attribute(own: FastMathLike = None) -> Syntax:
    return Syntax(f"#arith.fastmath<{current_fastmath() or 'none' if own is None else _names(own)}>")
