"""Where ROCm may be installed."""

import os
from pathlib import Path


def roots() -> list[Path]:
    return [Path(root) for root in (os.environ.get("ROCM_PATH"), os.environ.get("ROCM_HOME"), "/opt/rocm") if root]
