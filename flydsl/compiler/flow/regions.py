"""What rewritten code calls. Each construct runs as plain Python on static values, and is traced on dynamic ones."""

from ...expr.refusals import reraise_refusal
from .branches import If, choose, truth
from .loops import FOREVER, Loop, bounded, call_range, listed, repeat, unlisted
from .operators import (
    and_,
    call_builtin,
    compare,
    contains,
    differs,
    equals,
    holds,
    identical,
    matched,
    not_,
    or_,
    search,
)
from .variables import FORGOTTEN, read

__all__ = [
    "FOREVER", "FORGOTTEN", "If", "Loop", "and_", "bounded", "call_builtin", "call_range", "choose", "compare",
    "contains", "differs", "equals", "holds", "identical", "listed", "matched", "not_", "or_", "read", "repeat",
    "reraise_refusal", "search", "truth", "unlisted",
]  # fmt: skip
