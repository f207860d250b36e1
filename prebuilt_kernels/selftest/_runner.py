"""Running a family in a process of its own, so that whatever becomes of it is a line of the report."""

from __future__ import annotations

import fcntl
import multiprocessing
import signal
import tempfile
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from typing import NamedTuple

import torch

import flydsl.compiler as flyc
from flydsl.autotune import do_bench

from .._operator import Operation
from ._cases import Case, Family, Maker

_WAITING = "waiting for the device"
_START_SECONDS = 120  # to import torch, from what may be a slow disk
_EXIT_SECONDS = 5
_MESSAGE_LENGTH = 300


class Line(NamedTuple):
    """What became of a case."""

    name: str
    verdict: str  # "ok", "WRONG", "ERROR", "CRASH", "HANG" or "not run"
    detail: str
    sizes: tuple[int, ...] = ()


class Settings(NamedTuple):
    make: Maker
    is_timed: bool
    timeout: float  # the seconds that each step of a case may take


def run_families(families: Mapping[str, Family], settings: Settings, jobs: int) -> Iterator[tuple[str, list[Line]]]:
    """In order. ``jobs`` of them compile at once, and take turns on the device."""
    with tempfile.NamedTemporaryFile(prefix="flydsl-selftest-") as lock:
        pool = ThreadPoolExecutor(jobs)
        try:
            results = pool.map(lambda family: _supervise(family, settings, lock.name), families.values())
            yield from zip(families, results, strict=True)
        finally:
            pool.shutdown(cancel_futures=True)


def _supervise(family: Family, settings: Settings, lock: str) -> list[Line]:
    """The child sends the name of each step that it begins, and a line for each case."""
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(family, settings, lock, writer), daemon=True)
    child.start()
    writer.close()
    lines: list[Line] = []
    names, step, limit = list(family), "starting", max(settings.timeout, _START_SECONDS)
    try:
        while len(lines) < len(names):
            if not reader.poll(None if step == _WAITING else limit):  # whoever has the device has a limit of its own
                lines.append(Line(names[len(lines)], "HANG", f"still {step} after {limit:g} s"))
                break
            if isinstance(message := reader.recv(), Line):
                lines.append(message)
            else:
                step, limit = message, settings.timeout
        else:
            child.join(_EXIT_SECONDS)
    except EOFError:
        child.join(_EXIT_SECONDS)
        code = child.exitcode or 0
        cause = f"{signal.strsignal(-code)} (signal {-code})" if code < 0 else f"exit status {code}"
        lines.append(Line(names[len(lines)], "CRASH", f"{cause} while {step}"))
    finally:
        child.kill()
        child.join(_EXIT_SECONDS)
    return lines + [Line(name, "not run", "its process had ended") for name in names[len(lines) :]]


def _child(family: Family, settings: Settings, lock: str, parent: Connection) -> None:
    """After a fault the device refuses all work, so the cases that follow fail with the same error."""
    parent.send("opening the device")
    if settings.make.device.type == "cuda":
        torch.cuda.set_device(settings.make.device)
    for name, build in family.items():
        try:
            parent.send(run_case(name, build, settings, lock, parent.send))
        except Exception as error:
            parent.send(Line(name, "ERROR", _describe(error)))


def run_case(
    name: str, build: Callable[[Maker], Case], settings: Settings, lock: str, begin: Callable[[str], object]
) -> Line:
    begin("compiling")
    torch.manual_seed(0)
    case = build(settings.make)
    with flyc.compile_only():
        case.run()
    with open(lock) as turn:  # the system takes it back from a process that dies
        begin(_WAITING)
        fcntl.flock(turn, fcntl.LOCK_EX)
        begin("running")
        error = case.error(*case.run())
        if not error <= 1:
            return Line(name, "WRONG", f"the error is {error:.3g} times its bound", tuple(case.sizes))
        detail = f"error {error:.2f} of its bound"
        if settings.is_timed:
            begin("timing")
            detail += f"; {_compare(case)}"
            torch.cuda.empty_cache()
    return Line(name, "ok", detail, tuple(case.sizes))


def _compare(case: Case) -> str:
    ours = 1000 * do_bench(case.run, warmup=Operation.replay_after)  # earlier calls may wait for the host
    try:
        theirs = 1000 * do_bench(case.peer)
    except RuntimeError as error:
        return f"{ours:.1f} us; torch's {case.peer_name} failed: {_describe(error)}"
    return f"{ours:6.1f} us, {theirs / ours:.2f}x torch's {case.peer_name} ({theirs:.1f} us)"


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:_MESSAGE_LENGTH]
