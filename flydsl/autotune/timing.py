"""How long a call takes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any


def check_counts(warmup: int, rep: int) -> None:
    for name, count, least in (("warmup", warmup, 0), ("rep", rep, 1)):
        if type(count) is not int or count < least:
            raise ValueError(f"{name} counts runs, and is an int of at least {least}; got {count!r}")


def do_bench(fn: Callable[[], object], warmup: int = 5, rep: int = 25, quantiles: Sequence[float] | None = None) -> Any:
    """The median milliseconds of ``rep`` calls of ``fn`` after ``warmup`` others, or a list of the ``quantiles``.

    Where there is a GPU, it is timed by events on the current stream, with the L2 cache flushed before each call.
    Elsewhere, and with ``FLYDSL_COMPILE_BACKEND=cpu``, the clock is the host's.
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
