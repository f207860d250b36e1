"""Where ROCm may be installed."""

import functools
import os
import re
import shutil
import subprocess
from pathlib import Path


def roots() -> list[Path]:
    return [Path(root) for root in (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), "/opt/rocm") if root]


def find_tool(name: str, oldest: int) -> str | None:
    """One of LLVM's: ROCm's, or else that on the PATH, a distribution's numbered ones coming first and newest first."""
    numbered = [path for folder in os.get_exec_path() for path in Path(folder).glob(f"{name}-[0-9][0-9]")]
    numbered.sort(key=lambda path: path.name, reverse=True)
    candidates = [*(root / "llvm/bin" / name for root in roots()), *numbered, name]
    installed = filter(None, map(shutil.which, map(str, candidates)))
    return next((tool for tool in installed if not _is_older(tool, oldest)), None)


@functools.cache
def _is_older(tool: str, major: int) -> bool:
    version = re.search(rb"(?:LLVM version|LLD) (\d+)", subprocess.run([tool, "--version"], capture_output=True).stdout)
    return version is not None and int(version[1]) < major
