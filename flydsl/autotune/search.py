"""The search that ``@autotune`` and the prebuilt kernels share: the trials, the winner, and their saved entry."""

from __future__ import annotations

import contextlib
import functools
import math
import statistics
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Generic, TypeVar

from .. import environment, fork
from ..errors import KernelError
from . import store
from .progress import Progress
from .store import Json, canonical

ONE_AT_A_TIME = fork.Lock()  # two searches would disturb each other's timings
_SECONDS_BETWEEN_SAVES = 2.0
_FINALISTS, _ROUNDS = 3, 5

C = TypeVar("C", bound=Hashable)


class Search(Generic[C]):
    """What is known of one problem's configs on one kind of device. :meth:`SavedResults.search` makes one.

    Attributes:
        trials: for each config that has been tried, its milliseconds or the reason why it has none.
        winner: ``None`` until a config has a time.

    Example:
        >>> milliseconds = {64: 0.3, 128: 0.2}  # in place of do_bench
        >>> search = SavedResults("scale", "cpu").search({"n": 1000}, lambda: [64, 128], lambda block: {"block": block})
        >>> with search.running("scale"):
        ...     search.attempt("timing", search.configs, milliseconds.get)
        >>> search.winner
        128
    """

    def __init__(self, identity: Json, configs: Callable[[], Sequence[C]], encode: Callable[[C], Json]) -> None:
        self._identity, self._configs, self._encode = identity, configs, encode
        self.trials: dict[C, float | str] = {}
        self.winner: C | None = None
        self._foreign: list[Json] = []  # saved trials that mean nothing here, but may to another release
        self._errors: dict[C, Exception] = {}
        self._progress: Progress | None = None
        self._next_save = math.inf

    @functools.cached_property
    def configs(self) -> Sequence[C]:
        """All that may win. A saved config is matched against these, and never run by itself."""
        return self._configs()

    @property
    def times(self) -> dict[C, float]:
        """The milliseconds of the configs that have some, from the quickest on."""
        timed = {config: ms for config, ms in self.trials.items() if not isinstance(ms, str)}
        return dict(sorted(timed.items(), key=lambda item: item[1]))

    def _load(self) -> C | None:
        """Take up the saved trials. Returns the saved winner, if it is still one of the configs."""
        if (entry := store.load_entry(self._identity)) is None:
            return None
        known = {canonical(self._encode(config)): config for config in reversed(self.configs)}
        trials = entry["trials"] if isinstance(entry.get("trials"), list) else []
        names = [canonical(trial.get("config")) if isinstance(trial, dict) else "" for trial in trials]
        for name, trial in zip(names, trials, strict=True):
            if name in known and (result := _saved_result(trial)) is not None:
                self.trials[known[name]] = result
            else:
                self._foreign.append(trial)
        saved = canonical(entry["config"])
        if saved not in known and saved not in names:  # one that was timed and has since been dropped is just old
            store.warn(
                f"ignoring the saved winner {entry['config']} of {self._identity['name']} in "
                f"{environment.tuning_folder()}, which is none of its configs: add it to them, or tune again"
            )
        self.winner = known.get(saved, next(iter(self.times), None))
        return known.get(saved)

    def _save(self) -> None:
        if self.winner is not None:
            trials = [
                {"config": self._encode(config), "skipped" if isinstance(result, str) else "ms": result}
                for config in self.configs
                if (result := self.trials.get(config)) is not None
            ]
            store.save_winner(self._identity, self._encode(self.winner), trials + self._foreign)

    @contextlib.contextmanager
    def running(self, label: str, *, resumable: bool = True) -> Iterator[None]:
        """The block for :meth:`attempt` and :meth:`race`, in which no other thread searches. It saves the winner.

        Args:
            label: names the problem in the progress bar, in the log and in the warning of configs that went wrong.
            resumable: also save the trials along the way and after an error, for the next search to go on from.

        Raises:
            RuntimeError: if configs were tried and none has a time.
        """
        with ONE_AT_A_TIME, contextlib.closing(Progress(label)) as self._progress:
            earlier, is_complete = dict(self.trials), False
            self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES if resumable else math.inf
            try:
                yield
                is_complete = True
            finally:
                self._progress, errors, self._errors = None, self._errors, {}
                if self.trials != earlier and (is_complete or resumable):
                    self._save()
        if tried := [config for config in self.configs if config in self.trials and config not in earlier]:
            self._report(label, tried, errors)

    def attempt(
        self,
        stage: str,
        configs: Iterable[C],
        step: Callable[[C], float | str | None],
        skip: type[Exception] | tuple[type[Exception], ...] = Exception,
    ) -> None:
        """Take the ``configs`` that have no trial yet through one ``stage``, such as ``"checking"`` or ``"timing"``.

        Args:
            step: returns a config's milliseconds, or what is wrong with its output, or ``None`` to pass it on.
            skip: the exceptions that only put a config out of the search.

        Raises:
            RuntimeError: outside :meth:`running`.
            ValueError: if a time is not a finite number.
        """
        if self._progress is None:
            raise RuntimeError("a search makes its attempts inside `with search.running(label):`")
        remaining = [config for config in configs if config not in self.trials]
        for done, config in enumerate(remaining, 1):
            try:
                if (result := step(config)) is not None:
                    self.trials[config] = result if isinstance(result, str) else _checked_ms(result)
                    self.winner = next(iter(self.times), None)
            except skip as error:
                self.trials[config], self._errors[config] = f"{type(error).__name__}: {error}", error
            self._progress.show(stage, done, len(remaining))
            if time.monotonic() > self._next_save:
                self._save()
                self._next_save = time.monotonic() + _SECONDS_BETWEEN_SAVES

    def race(self, default: C, clock: Callable[[C], float]) -> None:
        """Time the three quickest configs and ``default`` by turns, five times each. The least median wins.

        The best of many single timings is often luck, and a card's speed drifts during a search.

        Args:
            default: the config that runs without tuning.
            clock: ``clock(config)`` makes a new measurement, in milliseconds.

        Raises:
            ValueError: if ``clock`` gives no finite time.
        """
        finalists = list(dict.fromkeys([*list(self.times)[:_FINALISTS], default]))
        rounds = [[_checked_ms(clock(config)) for config in finalists] for _ in range(_ROUNDS)]
        self.trials |= zip(finalists, map(statistics.median, zip(*rounds, strict=True)), strict=True)
        self.winner = min(finalists, key=self.times.__getitem__)

    def _report(self, label: str, tried: Sequence[C], errors: dict[C, Exception]) -> None:
        """It is normal for a config not to fit. One that computes something else, or strays, is a bug to tell of."""
        times = self.times
        lines = {c: f"\n  {c!r}: {f'{times[c]:.4g} ms' if c in times else self.trials[c]}" for c in tried}
        if not times:
            raise RuntimeError(f"every config of {label} failed:{''.join(lines.values())}") from errors.get(tried[0])
        environment.logger().info("tuned %s:%s", label, "".join(lines.values()))
        if wrong := [lines[c] for c in tried if c not in times and isinstance(errors.get(c), KernelError | None)]:
            store.warn(f"tuning {label} skipped configs that went wrong:{''.join(wrong)}")


def _checked_ms(ms: float) -> float:
    if not 0 <= float(ms) < math.inf:
        raise ValueError(f"a time is a finite number of milliseconds, got {ms}")
    return float(ms)


def _saved_result(trial: Json) -> float | str | None:
    result = trial.get("ms", trial.get("skipped"))
    if type(result) is int or type(result) is float:  # a tool may have rewritten 1.0 as 1
        return float(result) if 0 < result < 2**53 else None
    return result if isinstance(result, str) else None
