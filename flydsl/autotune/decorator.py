"""``@autotune``, and the checks of its options."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Iterable
from typing import Any

from .config import Config, Hook
from .timing import check_counts


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments of :func:`autotune`."""

    configs: list[Config] | Callable[..., Iterable[Config]]
    key: tuple[str, ...]
    warmup: int
    rep: int
    prune_configs_by: Callable[..., Iterable[Config]] | None
    reset_to_zero: tuple[str, ...]
    restore_value: tuple[str, ...]
    pre_hook: Hook | None
    post_hook: Hook | None
    do_bench: Callable[..., float] | None
    default: Config | Callable[..., Config] | None
    artifact_name: str | None
    outputs: tuple[str, ...] | None

    def __post_init__(self) -> None:
        check_counts(self.warmup, self.rep)
        for name in ("prune_configs_by", "pre_hook", "post_hook", "do_bench"):
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"{name} is a function, got {value!r}")
        if not (self.default is None or isinstance(self.default, Config) or callable(self.default)):
            raise TypeError(f"default is a Config or a function that returns one, got {self.default!r}")
        label = self.artifact_name
        if label is not None and not (isinstance(label, str) and re.fullmatch(r"[A-Za-z0-9._-]{1,64}", label)):
            raise ValueError(f"artifact_name is 1 to 64 letters, digits, '.', '_' or '-'; got {label!r}")


def checked_configs(configs: Any, what: str) -> list[Config]:
    listed = list(configs) if isinstance(configs, Iterable) else None
    if listed is None or not all(isinstance(each, Config) for each in listed):
        raise TypeError(f"{what} must be a list of Config, got {configs!r}")
    if not listed:
        raise ValueError(f"{what} must hold at least one Config, but is empty")
    return listed


def _names(names: Any, what: str) -> tuple[str, ...]:
    listed = tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (None,)
    if names is not None and not all(isinstance(each, str) for each in listed):
        raise TypeError(f"{what} is a list of parameters' names, got {names!r}")
    return tuple(filter(None, listed))


def autotune(
    configs: Iterable[Config] | Callable[..., Iterable[Config]],
    key: Iterable[str] | None = None,
    warmup: int = 5,
    rep: int = 25,
    prune_configs_by: Callable[..., Iterable[Config]] | None = None,
    reset_to_zero: Iterable[str] | None = None,
    restore_value: Iterable[str] | None = None,
    pre_hook: Hook | None = None,
    post_hook: Hook | None = None,
    do_bench: Callable[..., float] | None = None,
    default: Config | Callable[..., Config] | None = None,
    artifact_name: str | None = None,
    *,
    outputs: Iterable[str] | None = None,
) -> Callable[[Any], Any]:
    """A decorator, above ``@flyc.jit``, that supplies the function's tuned parameters.

    A call takes the remembered winner, else a matching artifact, else ``default``, else it searches: it checks each
    config's output, times those that are right, and saves the quickest. ``FLYDSL_AUTOTUNE=1`` makes every call search.

    Args:
        configs: the candidates, or a function of the call's arguments that returns them.
        key: the parameters whose values choose among winners. A tensor contributes its shape.
        warmup, rep: how many untimed and timed runs each config gets.
        prune_configs_by: ``prune_configs_by(configs, named_args)`` returns those that are worth trying.
        reset_to_zero: tensors that are zeroed before every run, the real one included.
        restore_value: tensors that the function both reads and writes.
        pre_hook, post_hook: called around each run of a search, with a dict of all the arguments by name.
        do_bench: stands in for :func:`~flydsl.autotune.do_bench`, as ``do_bench(fn, warmup=warmup, rep=rep)``.
        default: a config, or a function of the call's arguments that returns one, to use rather than search.
        artifact_name: names the winners that are kept in ``FLYDSL_AUTOTUNE_CONFIG_DIR``.
        outputs: the tensors on which configs must agree. By default, all that any config writes.
    """
    from .tuner import Autotuner

    if hasattr(configs, "compile_hints"):
        raise TypeError("autotune needs its configs: write @autotune(configs=[...]) above @flyc.jit")
    options = Options(
        configs=configs if callable(configs) else checked_configs(configs, "configs"),
        key=_names(key, "key"),
        warmup=warmup,
        rep=rep,
        prune_configs_by=prune_configs_by,
        reset_to_zero=_names(reset_to_zero, "reset_to_zero"),
        restore_value=_names(restore_value, "restore_value"),
        pre_hook=pre_hook,
        post_hook=post_hook,
        do_bench=do_bench,
        default=default,
        artifact_name=artifact_name,
        outputs=None if outputs is None else _names(outputs, "outputs"),
    )
    return lambda function: Autotuner(function, options)
