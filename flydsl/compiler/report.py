"""``flyc.memory_report``: bank conflicts and coalescing, for each line of the kernels that run on the CPU."""

from __future__ import annotations

import contextlib
import linecache
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

from .. import environment


class MemoryLine(NamedTuple):
    """The loads, or the stores, of one source line in one address space.

    Attributes:
        space: ``"shared"`` or ``"global"``.
        access: ``"load"`` or ``"store"``.
        requests: how many times a warp ran one of the line's instructions.
        transactions: wavefronts of shared memory, or 32-byte sectors of global memory.
        ideal: the transactions with no bank conflict, or with perfect coalescing.
    """

    filename: str
    lineno: int
    space: str
    access: str
    requests: int
    transactions: int
    ideal: int

    @property
    def excess(self) -> int:
        """The bank conflicts, or the wasted sectors."""
        return self.transactions - self.ideal


class MemoryReport:
    """What :func:`memory_report` has counted so far. It prints as a table."""

    def __init__(self) -> None:
        self._counts: dict[tuple[str, int, str, str], list[int]] = {}
        self._lock = threading.Lock()

    def _tally(self, site: str, space: str, access: str, *counts: int) -> None:
        filename, _, line = site.rpartition(":")
        with self._lock:
            before = self._counts.get(key := (filename, int(line), space, access), [0, 0, 0])
            self._counts[key] = [old + new for old, new in zip(before, counts, strict=True)]

    @property
    def lines(self) -> list[MemoryLine]:
        """The counts for each line that accessed memory, in the order of the source."""
        return [MemoryLine(*key, *counts) for key, counts in sorted(self._counts.items())]

    def __repr__(self) -> str:
        if not self._counts:
            return "no kernel has loaded or stored on the CPU; those on a GPU are not counted"
        rows = [("line", "access", "requests", "transactions", "ideal", "ratio", "source")]
        for line in self.lines:
            where, what = f"{os.path.basename(line.filename)}:{line.lineno}", f"{line.space} {line.access}"
            counts = str(line.requests), str(line.transactions), str(line.ideal)
            source = linecache.getline(line.filename, line.lineno).strip()
            rows.append((where, what, *counts, f"{line.transactions / line.ideal:.1f}", source))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        cells = (
            [f"{cell:{way}{width}}" for cell, way, width in zip(row, "<<>>>><", widths, strict=True)] for row in rows
        )
        return "\n".join("  ".join(row).rstrip() for row in cells)


@contextlib.contextmanager
def memory_report() -> Iterator[MemoryReport]:
    """A ``with`` block that counts bank conflicts and coalescing, for each source line of the kernels that run in it.

    Only kernels that this thread runs on the CPU count. They are compiled again for it, and run without
    ``FLYDSL_CHECK``.

    Yields:
        A :class:`MemoryReport`, which prints as a table.

    Raises:
        RuntimeError: if another report is counting.

    Example:
        >>> @flyc.kernel
        ... def column_kernel(x):
        ...     x[fx.thread_idx.x, 0] = 1
        >>> @flyc.jit
        ... def column(x):
        ...     column_kernel(x).launch(block=32)
        >>> with flyc.memory_report() as report:
        ...     column(torch.empty(32, 32))
        >>> [(line.access, line.transactions, line.ideal) for line in report.lines]
        [('store', 32, 4)]
    """
    if environment.report_block.get():
        raise RuntimeError("a memory_report is already counting: they do not nest")
    report = MemoryReport()
    token = environment.report_block.set(report._tally)
    try:
        yield report
    finally:
        environment.report_block.reset(token)
