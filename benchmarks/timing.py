"""Timing GPU work so that two contenders can be compared to within a few percent."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable, Mapping

import torch

ROTATED_BYTES = 256 << 20  # several times the L2, so that no call finds its inputs there
_GRAPH_MICROSECONDS = 2500  # shorter graphs are off by up to 15%
_REST_SECONDS = 0.04  # a hot card slows by 12%

Call = Callable[[int], object]
"""Runs the work once, on the input set with this number."""


def copies_for(nbytes: int) -> int:
    """How many input sets of this size to rotate over."""
    return max(1, math.ceil(ROTATED_BYTES / nbytes))


class _Graph:
    def __init__(self, call: Call, copies: int) -> None:
        call(0)  # compiles
        self._capture(call, copies, copies)
        once = min(self.replay() for _ in range(2))
        self._capture(call, copies, copies * math.ceil(_GRAPH_MICROSECONDS / once / copies))
        self.replay()

    def _capture(self, call: Call, copies: int, calls: int) -> None:
        self._graph, self._calls = torch.cuda.CUDAGraph(), calls
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(stream):
            self._graph.capture_begin()
            try:
                for i in range(calls):
                    call(i % copies)
            finally:
                self._graph.capture_end()

    def replay(self) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / self._calls


def sample(contenders: Mapping[str, tuple[Call, int]], bursts: int) -> dict[str, list[float]]:
    """The microseconds per call in each burst of each contender, given with its number of input sets.

    Each is captured in a CUDA graph, and the graphs are replayed in turn with a rest before each.
    """
    graphs = {name: _Graph(*contender) for name, contender in contenders.items()}
    times: dict[str, list[float]] = {name: [] for name in graphs}
    for _ in range(bursts):
        for name, graph in graphs.items():
            time.sleep(_REST_SECONDS)
            times[name].append(graph.replay())
    return times


def compare(contenders: Mapping[str, tuple[Call, int]], bursts: int = 7) -> dict[str, float]:
    """The medians of :func:`sample`."""
    return {name: statistics.median(each) for name, each in sample(contenders, bursts).items()}
