"""FLYDSL_CHECK beside compute-sanitizer on planted bugs, and the memory report beside ncu on transposes.

The second half of each needs an NVIDIA GPU, and the two tools on the PATH.
"""

from __future__ import annotations

import argparse
import contextlib
import csv
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any
from unittest import mock

import flydsl.compiler as flyc
from flydsl import KernelError

from .checker_kernels import BUGS, TRANSPOSES, Cpu, Gpu, run_planted, run_transpose

CASES = [*BUGS.items(), *(("none", tool) for tool in dict.fromkeys(BUGS.values()))]
COUNTERS = {  # by the space, the access and the attribute of a MemoryLine
    ("shared", "load", "transactions"): "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_ld.sum",
    ("shared", "load", "excess"): "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_ld.sum",
    ("shared", "store", "transactions"): "l1tex__data_pipe_lsu_wavefronts_mem_shared_op_st.sum",
    ("shared", "store", "excess"): "l1tex__data_bank_conflicts_pipe_lsu_mem_shared_op_st.sum",
    ("global", "load", "transactions"): "l1tex__t_sectors_pipe_lsu_mem_global_op_ld.sum",
    ("global", "store", "transactions"): "l1tex__t_sectors_pipe_lsu_mem_global_op_st.sum",
}
_HEADINGS = "ld wavefronts", "ld conflicts", "st wavefronts", "st conflicts", "ld sectors", "st sectors"
_READY = "the GPU is ready"


def our_verdict(bug: str) -> str:
    try:
        with mock.patch.dict(os.environ, FLYDSL_CHECK="1"):
            run_planted(bug, Cpu())
    except KernelError:
        return "found"
    return "clean"


def our_counts(name: str) -> list[int]:
    with flyc.memory_report() as report:
        run_transpose(name, Cpu())
    return [
        sum(getattr(line, count) for line in report.lines if (line.space, line.access) == (space, access))
        for space, access, count in COUNTERS
    ]


def sanitizer_verdict(bug: str, tool: str, deadline: float) -> str:
    command = ["compute-sanitizer", "--tool", tool, "--report-api-errors", "no", "--print-limit", "3"]
    if bug == "unwritten shared memory" and "--initcheck-address-space" in _run([command[0], "--help"], deadline)[0]:
        command += "--initcheck-address-space", "all"  # older versions check only global memory
    output, succeeded = _run([*command, *_launching(bug)], deadline)
    summary = re.search(r"(?:ERROR|RACECHECK) SUMMARY: (\d+)", output.partition(_READY)[2])
    if summary and int(summary[1]):
        finding = re.search(r"^=+ (?!COMPUTE-SANITIZER)(\S.*)", output, re.MULTILINE)
        return f"found   {finding and finding[1][:70]}"
    if summary and succeeded:
        return "clean"
    raise RuntimeError(f"{tool} on {bug!r}:\n{output}")


def ncu_counts(deadline: float) -> list[list[int]]:
    command = ["ncu", "--clock-control", "none", "--csv", "--print-units", "base"]
    output, succeeded = _run([*command, "--metrics", ",".join(COUNTERS.values()), *_launching("transposes")], deadline)
    rows = csv.DictReader(line for line in output.splitlines() if line.startswith('"'))
    with contextlib.suppress(KeyError, ValueError):
        values = {(int(row["ID"]), row["Metric Name"]): float(row["Metric Value"].replace(",", "")) for row in rows}
        if succeeded:
            return [[round(values[i, metric]) for metric in COUNTERS.values()] for i in range(len(TRANSPOSES))]
    raise RuntimeError(f"ncu:\n{output}")


def _launching(what: str) -> list[str]:
    return [sys.executable, "-m", "benchmarks", "checker", "--launch", what]


def _run(command: Sequence[str], deadline: float) -> tuple[str, bool]:
    """A command's output, and whether it succeeded in time."""
    pipes: Any = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    child = subprocess.Popen(command, cwd=Path(__file__).parents[1], start_new_session=True, **pipes)
    try:
        output = child.communicate(timeout=deadline - time.monotonic())[0]
    except subprocess.TimeoutExpired as expired:
        os.killpg(child.pid, signal.SIGKILL)
        output = (expired.output or b"") + b"\nstopped at the timeout"
    return output.decode(errors="replace").strip(), child.returncode == 0


def _launch(what: str) -> None:
    gpu = Gpu()
    print(_READY, flush=True)
    if what in (*BUGS, "none"):
        return run_planted(what, gpu)
    for name in TRANSPOSES:
        run_transpose(name, gpu)


def _result(future: Future[Any], failed: Any) -> Any:
    return failed if future.exception() else future.result()


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks checker", description=__doc__)
    parser.add_argument("--timeout", type=float, default=40, help="the seconds after which the tools are stopped")
    parser.add_argument("--launch", choices=[*BUGS, "none", "transposes"], help="only run this on the GPU")
    options = parser.parse_args(argv)
    if options.launch:
        _launch(options.launch)
        return 0

    deadline = time.monotonic() + options.timeout
    with ThreadPoolExecutor(len(CASES) + 1) as pool, ThreadPoolExecutor(1) as in_turn:
        profile = pool.submit(ncu_counts, deadline)
        verdicts = [in_turn.submit(our_verdict, bug) for bug, _ in CASES]
        counts = [in_turn.submit(our_counts, name) for name in TRANSPOSES]
        wait([profile], options.timeout / 3)  # so that no other process disturbs the counters
        their_verdicts = [pool.submit(sanitizer_verdict, bug, tool, deadline) for bug, tool in CASES]

    failures = [error for each in (*verdicts, *counts, profile, *their_verdicts) if (error := each.exception())]
    for text in dict.fromkeys(f"{type(error).__name__}: {error}" for error in failures):
        print(text, end="\n\n")
    print(f"{'planted bug':26}{'FLYDSL_CHECK':14}compute-sanitizer")
    for (bug, tool), ours, theirs in zip(CASES, verdicts, their_verdicts, strict=True):
        print(f"{bug:26}{_result(ours, 'failed'):14}{tool:11}{_result(theirs, 'failed')}")
    print(f"\n{'transpose: ours / ncu':22}" + "".join(f"{heading:>17}" for heading in _HEADINGS))
    unknown = ["-"] * len(COUNTERS)
    for name, ours, theirs in zip(TRANSPOSES, counts, _result(profile, [unknown] * len(TRANSPOSES)), strict=True):
        cells = (f"{our} / {their}" for our, their in zip(_result(ours, unknown), theirs, strict=True))
        print(f"{name:22}" + "".join(f"{cell:>17}" for cell in cells))
    return int(bool(failures))
