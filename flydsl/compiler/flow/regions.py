"""What rewritten code calls. Each construct runs as plain Python on static values, and is traced on dynamic ones."""

from .branches import If, choose, truth
from .loops import FOREVER, Loop, call_range, listed, repeat, unlisted
from .operators import and_, call_builtin, compare, contains, differs, equals, holds, matched, not_, or_, search
from .variables import read

__all__ = [
    "FOREVER", "If", "Loop", "and_", "call_builtin", "call_range", "choose", "compare", "contains", "differs",
    "equals", "holds", "listed", "matched", "not_", "or_", "read", "repeat", "search", "truth", "unlisted",
]  # fmt: skip
