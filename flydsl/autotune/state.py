"""The tensors of a call during a search: kept as the caller gave them, and watched for what each run writes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping

import numpy as np

from .devices import Memory, bits
from .outcome import Outcome, Written, tolerance

Run = Callable[[], object]


class State:
    """Each collection holds names of ``tensors``.

    Args:
        zeroed: those that every run starts from zero.
        updated: those that are known to be both read and written.
        outputs: those to compare, or ``None`` for all that are written.
    """

    def __init__(
        self,
        tensors: Mapping[str, Memory],
        zeroed: Collection[str] = (),
        updated: Collection[str] = (),
        outputs: Collection[str] | None = None,
    ) -> None:
        self._tensors, self._zeroed, self._outputs = tensors, zeroed, outputs
        self._updated = [name for name in updated if tensors[name].is_writable()]
        self._written: set[str] = set()
        self._tolerance = tolerance([each.dtype for each in tensors.values() if each.is_float])
        self._zero()
        self._given = {name: each.read() for name, each in tensors.items()}

    def _zero(self) -> None:
        for name in self._zeroed:
            self._tensors[name].zero()

    def rewind(self) -> None:
        """Undo a run that has been seen before."""
        for name in self._written.union(self._updated).difference(self._zeroed):
            self._tensors[name].write(self._given[name])
        self._zero()

    def restore(self) -> set[str]:
        """Undo any run. Returns the tensors that it changed. No other is written to, for it may be read-only."""
        changed = {name for name, given in self._given.items() if self._differs(name, given)}
        for name in changed:
            self._tensors[name].write(self._given[name])
        return changed

    def _differs(self, name: str, values: np.ndarray) -> bool:
        return not np.array_equal(bits(self._tensors[name].read()), bits(values))

    def watch(self, run: Run) -> None:
        """Learn which tensors ``run`` writes."""
        is_first = not self._written
        try:
            run()
        finally:
            self._written |= self.restore()
        if is_first and self._outputs is None:
            self._find_unchanged_outputs(run)

    def _find_unchanged_outputs(self, run: Run) -> None:
        """An output that already held the answer looks like an input, until it is made to hold something else.

        A float is moved by one ulp at most. An integer may be an index, so it is touched only as a last resort.
        """
        known = {*self._written, *self._zeroed, *self._updated}
        suspects = [name for name, each in self._tensors.items() if name not in known and each.is_writable()]
        for name in sorted(suspects, key=lambda name: self._tensors[name].is_float)[::-1]:
            tensor, given = self._tensors[name], self._given[name]
            if self._written and not tensor.is_float:
                return
            altered = (bits(given) ^ 1).view(given.dtype) if tensor.is_float else np.zeros_like(given)
            tensor.write(altered)
            try:
                run()
                if self._differs(name, altered):
                    self._written.add(name)
            except Exception:  # it took offence at the values, so it reads them
                continue
            finally:
                self.restore()

    def outcome(self, run: Run) -> Outcome:
        """What ``run`` makes of the caller's tensors, and of the same with the outputs cleared."""
        compared = [
            name for name in self._tensors if name in (self._written if self._outputs is None else self._outputs)
        ]
        cleared = {
            name: _cleared(self._given[name], self._tensors[name].is_float, i)
            for i, name in enumerate(compared)
            if name not in self._zeroed and name not in self._updated and self._tensors[name].is_writable()
        }
        first = self._results(run, {}, compared)
        second = self._results(run, cleared, compared) if cleared else first
        tensors, changes = {}, 0
        for name in compared:
            touched = bits(first[name]) != bits(self._given[name])
            changes += int(np.count_nonzero(touched))
            touched |= bits(second[name]) != bits(cleared[name]) if name in cleared else True
            tensors[name] = Written((first[name], second[name]), touched, self._tensors[name].is_float)
        return Outcome(tensors, changes, self._tolerance)

    def _results(self, run: Run, start: Mapping[str, np.ndarray], names: list[str]) -> dict[str, np.ndarray]:
        try:
            for name, values in start.items():
                self._tensors[name].write(values)
            run()
            return {name: self._tensors[name].read() for name in names}
        finally:
            self.restore()


def _cleared(given: np.ndarray, is_float: bool, number: int) -> np.ndarray:
    """Differs from ``given`` everywhere, so an element that keeps its value from both was never written.

    The values are tame, since the kernel may read them: 0 or 1, or a small float that is another for each tensor.
    """
    usual, other = (np.array(value, given.dtype) for value in ((3 + number, 1) if is_float else (0, 1)))
    return np.where(bits(given) == bits(usual), bits(other), bits(usual)).view(given.dtype)
