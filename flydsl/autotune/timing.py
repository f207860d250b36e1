"""How long a call takes."""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, Self, overload

from .search import C

if TYPE_CHECKING:
    import torch

_GRAPH_MS, _MOST_CALLS = 0.8, 96
_REST = 2  # times the work: a hot card slows down


def check_counts(warmup: int, rep: int) -> None:
    for name, count, least in (("warmup", warmup, 0), ("rep", rep, 1)):
        if type(count) is not int or count < least:
            raise ValueError(f"{name} counts runs, and is an int of at least {least}; got {count!r}")


@overload
def do_bench(fn: Callable[[], object], warmup: int = 5, rep: int = 25, quantiles: None = None) -> float: ...
@overload
def do_bench(
    fn: Callable[[], object], warmup: int = 5, rep: int = 25, quantiles: Sequence[float] = ...
) -> list[float]: ...
def do_bench(
    fn: Callable[[], object], warmup: int = 5, rep: int = 25, quantiles: Sequence[float] | None = None
) -> float | list[float]:
    """Time a function.

    Where there is a GPU, it is timed by events on the current stream, with the L2 cache flushed before each call.
    Elsewhere, and with ``FLYDSL_COMPILE_BACKEND=cpu``, the clock is the host's.

    Args:
        fn: takes no arguments.
        warmup, rep: how many untimed and timed **calls** to make. In Triton's ``do_bench`` these are milliseconds.
        quantiles: numbers from 0 to 1.

    Returns:
        The median in milliseconds, or a list of the ``quantiles``.

    Raises:
        ValueError: if a quantile is out of range.
        RuntimeError: during a graph capture.
    """
    import numpy as np

    from ..runtime.device import choose_device
    from .devices import open_device

    check_counts(warmup, rep)
    if quantiles is not None and not all(0 <= each <= 1 for each in quantiles):
        raise ValueError(f"quantiles are in 0..1, got {quantiles!r}")
    device = open_device(choose_device(None))
    if device.is_capturing():
        raise RuntimeError("do_bench waits for the GPU, which a graph capture forbids")
    times = device.time(fn, warmup + rep, lambda: None, lambda: None)[warmup:]
    return np.quantile(times, 0.5 if quantiles is None else quantiles).tolist()


class GraphTimer(Generic[C]):
    """Times configs as a server runs them: back to back in a CUDA graph. It needs torch.

    In its block, torch's current stream is a new one. On the CPU, the clock is the host's.

    Args:
        run: ``run(config, i)`` makes one call, on the ``i``-th copy of its inputs.
        copies: of the inputs. With enough of them, no call finds its own in L2.
        device: where the calls run.

    Example:
        >>> inputs = torch.ones(4, 1024)
        >>> with GraphTimer(lambda block, i: inputs[i].view(-1, block).sum(1), len(inputs), inputs.device) as timer:
        ...     milliseconds = timer.time(128)
    """

    def __init__(self, run: Callable[[C, int], object], copies: int, device: torch.device) -> None:
        self._run, self._copies, self._device = run, copies, device
        self._undo, self._calls = contextlib.ExitStack(), 0
        self._graphs: dict[tuple[C, int], torch.cuda.CUDAGraph] = {}  # by config and calls; they share a memory pool

    def __enter__(self) -> Self:
        import torch

        if self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            self._undo.enter_context(torch.cuda.device(self._device))
            self._undo.enter_context(torch.cuda.stream(torch.cuda.Stream()))
            self._undo.callback(torch.cuda.synchronize)
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def time(self, config: C) -> float:
        """A new measurement, in milliseconds per call, of a ``config`` that has run before."""
        if self._device.type == "cpu":
            start = time.perf_counter()
            self._run(config, 0)
            return 1000 * (time.perf_counter() - start)
        if not self._calls:  # every graph has as many calls as the first, and so the same overhead
            wanted = min(_GRAPH_MS / self._replay(config, self._copies), _MOST_CALLS)
            self._calls = self._copies * math.ceil(wanted / self._copies)
        return self._replay(config, self._calls)

    def _replay(self, config: C, calls: int) -> float:
        import torch

        if (graph := self._graphs.get((config, calls))) is None:
            graph, pool = torch.cuda.CUDAGraph(), next((each.pool() for each in self._graphs.values()), None)
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                for i in range(calls):
                    self._run(config, i % self._copies)
            finally:
                graph.capture_end()
            self._graphs[config, calls] = graph
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        graph.replay()  # the device is busy with this one while the host launches the next
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        ms = start.elapsed_time(end)
        time.sleep(2 * _REST * ms / 1000)
        return ms / calls
