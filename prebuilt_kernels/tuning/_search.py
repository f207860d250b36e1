"""The search: check each config against the default's output, time it, and let the leaders race again."""

from __future__ import annotations

import contextlib
import functools
import statistics
import time
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from flydsl.autotune import Progress
from flydsl.errors import CompileError, KernelError, LaunchError

from ._record import Record
from ._stopwatch import Stopwatch

_TOLERANCE = 2e-2  # of a row, norm-wise: configs differ by the rounding of 16-bit results
_FINALISTS, _ROUNDS = 3, 5
_SECONDS_BETWEEN_SAVES = 2.0


def search(record: Record, configs: Sequence[Any], device: torch.device) -> None:
    """Add trials of ``configs`` to the record. It is saved along the way, so an interrupted search can go on."""
    task, default = record.task, record.candidates[0]
    label = f"{task.operation} {'x'.join(str(size) for size in task._asdict().values() if type(size) is int)}"
    with torch.no_grad(), Stopwatch(device) as stopwatch, contextlib.closing(Progress(label)) as progress:
        example = task.example(device)
        expected = [x.clone() for x in example.run(default, 0)]
        clock = functools.cache(lambda config: stopwatch.clock(functools.partial(example.run, config), example.copies))
        saved = time.monotonic()
        try:
            for done, config in enumerate(configs, 1):
                try:
                    wrong = _objection(example.run(config, 0), expected)
                    record.trials[config] = wrong or clock(config)()
                except (CompileError, KernelError, LaunchError) as error:
                    if isinstance(error, LaunchError):
                        example.run(default, 0)  # which raises as well, unless the device is still usable
                    record.trials[config] = f"{type(error).__name__}: {error}"
                    wrong = str(error) if isinstance(error, KernelError) else None
                if wrong:
                    warnings.warn(f"tuning {label} skipped {config}, which went wrong: {wrong}", stacklevel=2)
                progress.show("timing", done, len(configs))
                if time.monotonic() > saved + _SECONDS_BETWEEN_SAVES:
                    _save(record)
                    saved = time.monotonic()
            finalists = dict.fromkeys([*list(record.times)[:_FINALISTS], default])
            rounds = [[clock(config)() for config in finalists] for _ in range(_ROUNDS)]
        except BaseException:
            _save(record)
            raise
    medians = dict(zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True))
    record.trials |= medians
    record.save(min(medians, key=medians.__getitem__))


def _save(record: Record) -> None:
    if record.times:
        record.save(next(iter(record.times)))


def _objection(outputs: Sequence[torch.Tensor], expected: Sequence[torch.Tensor]) -> str | None:
    """The outputs are poisoned afterwards: the next config may be given the same memory."""
    wrong = 0
    for found, right in zip(outputs, expected, strict=True):
        error, size = (torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in (found - right, right))
        wrong += int((~(error <= _TOLERANCE * size + _TOLERANCE * size.mean() / 8)).sum())
        found.fill_(torch.nan)
    return f"{wrong} rows differ from the default's" if wrong else None
