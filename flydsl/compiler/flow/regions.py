"""What rewritten code calls. Each construct runs as plain Python on static values, and is traced on dynamic ones."""

from .branches import If, and_, choose, compare, holds, not_, or_, truth
from .loops import FOREVER, Loop, call_range, listed, repeat, unlisted

__all__ = [
    "FOREVER",
    "If",
    "Loop",
    "and_",
    "call_range",
    "choose",
    "compare",
    "holds",
    "listed",
    "not_",
    "or_",
    "repeat",
    "truth",
    "unlisted",
]
