"""Choosing a jit function's config by timing. The attribute ``flydsl.autotune`` is the decorator of that name."""

# `import flydsl` runs this, so these three modules load the compiler only when they are used.
from .config import Config
from .decorator import autotune
from .timing import do_bench

__all__ = ["Config", "autotune", "do_bench"]
