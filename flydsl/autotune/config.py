"""One point of a search."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

Hook = Callable[[dict[str, Any]], object]
"""A function of a dict that has the call's arguments by name."""


class Config:
    """Values for a jit function's tuned parameters.

    Attributes:
        kwargs: passed to the function by keyword.
        num_warps: passed likewise, unless it is ``None``.
        waves_per_eu, maxnreg: compile hints.
        pre_hook: called before every run of this config, with a dict of all the arguments by name. It is never saved.

    Raises:
        TypeError: if ``pre_hook`` cannot be called.
    """

    def __init__(
        self,
        *,
        num_warps: int | None = None,
        waves_per_eu: int | None = None,
        maxnreg: int | None = None,
        pre_hook: Hook | None = None,
        **kwargs: object,
    ) -> None:
        if pre_hook is not None and not callable(pre_hook):
            raise TypeError(f"a config's pre_hook is a function of the arguments' dict, got {pre_hook!r}")
        self.kwargs: dict[str, Any] = kwargs
        self.num_warps, self.waves_per_eu, self.maxnreg, self.pre_hook = num_warps, waves_per_eu, maxnreg, pre_hook

    def all_kwargs(self) -> dict[str, object]:
        """The keyword arguments that the function receives."""
        return self.kwargs | _given(num_warps=self.num_warps)

    def compiler_opts(self) -> dict[str, int]:
        """The compile hints."""
        return _given(waves_per_eu=self.waves_per_eu, maxnreg=self.maxnreg)

    def to_dict(self) -> dict[str, object]:
        """The keyword arguments and the hints in one dict."""
        return self.all_kwargs() | self.compiler_opts()

    @classmethod
    def from_dict(cls, d: Mapping[str, Any]) -> Config:
        """The config that the dict ``d`` describes: the inverse of :meth:`to_dict`."""
        return cls(**d)

    def __repr__(self) -> str:
        return f"Config({', '.join(f'{name}={value!r}' for name, value in self.to_dict().items())})"


def _given(**values: int | None) -> dict[str, int]:
    return {name: value for name, value in values.items() if value is not None}
