"""The environment variables, which are read afresh at each call of a jit function."""

import os
from pathlib import Path

__all__: list[str] = []

DEFAULT_ARCH = "sm_90a"


def flag(name: str, default: bool = False) -> bool:
    value = os.environ.get(name, "")
    return value.lower() in ("1", "true", "yes", "on") if value else default


def arch() -> str | None:
    """``ARCH``, unless it names a CPU: build tools set the same variable to ``x86_64`` and the like."""
    value = os.environ.get("ARCH", "").lower()
    return value if value.startswith(("sm", "gfx")) else None


def dump_folder() -> Path | None:
    return Path(os.environ.get("FLYDSL_DUMP_DIR") or "~/.flydsl/debug").expanduser() if flag("FLYDSL_DUMP_IR") else None
