"""Noticing in half a microsecond that none of some hundred dicts and functions has been touched.

A kernel that is spread over several modules reads hundreds of globals, and to compare them one by one would take longer
than its launch. But CPython stamps a dict at each change, and a function holds its code and defaults in its own fields,
so one gather of those words tells that all is as it was. Which words they are is found by trial. Where there are none,
as for dicts from Python 3.14 on, :func:`can_watch` says no, and the guards are checked one by one.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import sys
import types
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

FUNCTION_FIELDS = ("__code__", "__defaults__", "__kwdefaults__")
_fields = operator.attrgetter(*FUNCTION_FIELDS)
_WORD = ctypes.sizeof(ctypes.c_size_t)
_HEADER_WORDS = object.__basicsize__ // _WORD  # the reference count and the type


def _words(start: int, count: int) -> np.ndarray:
    return np.asarray((ctypes.c_size_t * count).from_address(start))


def _changed_by(sample: Any, change: Callable[[], None]) -> set[int]:
    words = _words(id(sample), type(sample).__basicsize__ // _WORD)
    before = words.copy()
    change()
    return {i for i in range(_HEADER_WORDS, len(words)) if words[i] != before[i]}


@functools.cache
def _telling_words() -> dict[type, set[int]]:
    """For a type, the words of an instance of which one changes whenever the instance does."""
    if sys.implementation.name != "cpython":
        return {}
    table, function, values = {"key": 0}, (lambda x=0: x), ((lambda: None).__code__, (1,), {"y": 1})
    fields = [
        _changed_by(function, functools.partial(setattr, function, name, value))
        for name, value in zip(FUNCTION_FIELDS, values, strict=True)
    ]
    stamp = _changed_by(table, functools.partial(table.__setitem__, "key", 1))
    return {dict: stamp, types.FunctionType: set().union(*fields) if all(fields) else set()}


def can_watch(owner: Any) -> bool:
    return bool(_telling_words().get(type(owner)))


class Tripwire:
    """``holds()`` is ``condition()``, which depends on the ``owners`` alone and is asked only after one has changed."""

    def __init__(self, owners: Iterable[Any], condition: Callable[[], bool]) -> None:
        self._owners, self._condition = list({id(owner): owner for owner in owners}.values()), condition
        places = np.array([id(owner) // _WORD + i for owner in self._owners for i in _telling_words()[type(owner)]])
        first, last = int(places.min()), int(places.max())
        # A view that spans them all, of which only these words are ever read. The owners are alive, and never move.
        self._memory, self._places = _words(first * _WORD, last - first + 1), places - first
        self._seen: tuple[bytes, list[Any]] = b"", []

    def holds(self) -> bool:
        return self._memory[self._places].tobytes() == self._seen[0] or self._ask()

    def _ask(self) -> bool:
        # The fields' values are kept, so that no other object can take the address of one.
        words = self._memory[self._places].tobytes()
        values = [_fields(owner) for owner in self._owners if type(owner) is not dict]
        if holds := self._condition():
            self._seen = words, values
        return holds
