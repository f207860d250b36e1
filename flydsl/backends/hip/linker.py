"""Linking an object into a code object that HIP can load."""

import subprocess
import tempfile
from pathlib import Path

from ...errors import CompileError
from .rocm import find_tool

_OLDEST = 15  # to read version 5 of code objects


def find() -> str | None:
    return find_tool("ld.lld", _OLDEST)


def link(image: bytes) -> bytes:
    linker = find()
    if linker is None:
        raise CompileError(
            f"code for AMD GPUs is linked by ld.lld {_OLDEST} or later, which was not found: "
            "set ROCM_PATH to a ROCm installation, or put LLVM's lld on the PATH"
        )
    with tempfile.TemporaryDirectory(prefix="flydsl-") as folder:
        source, result = Path(folder, "kernels.o"), Path(folder, "kernels.hsaco")
        source.write_bytes(image)
        done = subprocess.run([linker, "-shared", "--no-undefined", source, "-o", result], capture_output=True)
        if done.returncode:
            raise CompileError(f"{linker} cannot link the kernels: {done.stderr.decode(errors='replace').strip()}")
        return result.read_bytes()
