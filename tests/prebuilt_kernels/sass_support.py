"""Reading what ptxas made of a kernel."""

import re
import shutil
import subprocess

import pytest

from flydsl.backends.cuda import toolkit


def disassemble(info, folder):
    nvdisasm = shutil.which("nvdisasm") or toolkit.find("bin/nvdisasm", "bin/nvdisasm") or pytest.skip("needs nvdisasm")
    (cubin := folder / "kernels.cubin").write_bytes(info.cubin)
    listing = subprocess.run([nvdisasm, "--print-code", cubin], capture_output=True, text=True, check=True).stdout
    return listing.partition(f"\n.text.{info.name}:")[2].partition("\n.text.")[0]


def main_loops(info, folder):
    """The lines of each innermost loop. Short ones, such as waits, do not count, nor jumps from past the end."""
    lines = disassemble(info, folder).rpartition("EXIT")[0].splitlines()
    labels = {line[:-1]: i for i, line in enumerate(lines) if line.startswith(".L_")}
    jumps = ((i, re.search(r"BRA.*\((\.L_\w+)\)", line)) for i, line in enumerate(lines))
    loops = [(labels[to[1]], i) for i, to in jumps if to and labels.get(to[1], i) < i - 32]
    return [lines[start:end] for start, end in loops if sum(start <= a and b <= end for a, b in loops) == 1]


def spills_in_main_loops(info, folder):
    loops = main_loops(info, folder) if info.local_bytes else []
    return [line for loop in loops for line in loop if re.search(r"\b(LDL|STL)\b", line)]
