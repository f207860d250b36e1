"""Timing calls as a server makes them: back to back in a graph, on inputs that are not in L2."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable

import torch

_GRAPH_MS, _MOST_CALLS = 0.8, 96
_REST = 2  # times the work: a hot card slows down

Call = Callable[[int], object]
Clock = Callable[[], float]
"""Measures again, in milliseconds per call."""


class Stopwatch(contextlib.ExitStack):
    """While it is open, work goes to a stream of its own."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device, self._calls = device, 0
        self._graphs: list[torch.cuda.CUDAGraph] = []  # they share one pool of memory, which lives while any does

    def __enter__(self) -> Stopwatch:
        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            self.enter_context(torch.cuda.device(self._device))
            self.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            self.callback(torch.cuda.synchronize)
        return self

    def clock(self, call: Call, copies: int) -> Clock:
        """``call(i)`` has run before. Every graph has as many calls as the first, and so the same overhead."""
        if self._device.type == "cpu":
            return lambda: _on_host(call)
        if not self._calls:
            wanted = min(_GRAPH_MS / self._graph(call, copies, copies)(), _MOST_CALLS)
            self._calls = copies * math.ceil(wanted / copies)
        return self._graph(call, copies, self._calls)

    def _graph(self, call: Call, copies: int, calls: int) -> Clock:
        graph = torch.cuda.CUDAGraph()
        graph.capture_begin(pool=self._graphs[0].pool() if self._graphs else None, capture_error_mode="thread_local")
        try:
            for i in range(calls):
                call(i % copies)
        finally:
            graph.capture_end()
        self._graphs.append(graph)

        def replay() -> float:
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            graph.replay()  # the device is busy with this one while the host launches the next
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            ms = start.elapsed_time(end)
            time.sleep(2 * _REST * ms / 1000)
            return ms / calls

        return replay


def _on_host(call: Call) -> float:
    start = time.perf_counter()
    call(0)
    return 1000 * (time.perf_counter() - start)
