"""FlyDSL's ``Autotuner``, which tunes any Python function."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import NoReturn

from ..compiler.decorated import Decorated
from ..compiler.jit import JitFunction
from . import store, tuner
from .call import Call
from .config import Config, Hook
from .options import Options, checked_configs, checked_names
from .store import Json

_Arguments = tuple[object, ...]


class _Untraced(JitFunction):
    """A Python function in the place of a jit function. It runs as it is."""

    def __init__(self, function: Callable[..., object]) -> None:
        Decorated.__init__(self, function, "Autotuner")
        self.compile_hints = {}
        self._dispatcher = function

    def __deepcopy__(self, memo: object = None) -> NoReturn:
        raise TypeError(f"a config's compile hints need a @flyc.jit function, and {self.__name__} is a plain one")

    __copy__ = __deepcopy__


class Autotuner(tuner.Autotuner):
    """What :func:`~flydsl.autotune` makes, for a jit function or for a plain one, whose result a call returns.

    The arguments are the decorator's, with ``do_bench_fn`` for its ``do_bench``. A search restores and compares the
    tensors among a call's arguments, and no others.

    Raises:
        TypeError: if ``fn`` is not a function, or an option is not of its kind.
        ValueError: if an option names a parameter that ``fn`` lacks.

    Example:
        >>> def add_up(x, out, block):
        ...     out.copy_(x.view(-1, block).sum(1).sum())
        >>> tuned = Autotuner(add_up, [flydsl.Config(block=64), flydsl.Config(block=128)], key=["x"])
        >>> tuned(torch.ones(1024), out := torch.zeros(()))
        >>> out
        tensor(1024.)
    """

    def __init__(
        self,
        fn: Callable[..., object],
        configs: Iterable[Config] | Callable[..., Iterable[Config]],
        key: Iterable[str] | None = None,
        warmup: int = 5,
        rep: int = 25,
        prune_configs_by: Callable[..., Iterable[Config]] | None = None,
        reset_to_zero: Iterable[str] | None = None,
        restore_value: Iterable[str] | None = None,
        pre_hook: Hook | None = None,
        post_hook: Hook | None = None,
        do_bench_fn: Callable[..., float] | None = None,
        default: Config | Callable[..., Config] | None = None,
        artifact_name: str | None = None,
        *,
        outputs: Iterable[str] | None = None,
    ) -> None:
        options = Options(
            configs=configs if callable(configs) else checked_configs(configs, "configs"),
            key=checked_names(key, "key"),
            warmup=warmup,
            rep=rep,
            prune_configs_by=prune_configs_by,
            reset_to_zero=checked_names(reset_to_zero, "reset_to_zero"),
            restore_value=checked_names(restore_value, "restore_value"),
            pre_hook=pre_hook,
            post_hook=post_hook,
            do_bench=do_bench_fn,
            default=default,
            artifact_name=artifact_name,
            outputs=None if outputs is None else checked_names(outputs, "outputs"),
        )
        super().__init__(fn if isinstance(fn, JitFunction) else _Untraced(fn), options)

    # FlyDSL's library reads the members below, private though most are, to find a winner without running anything.

    @property
    def cache(self) -> dict[str, Config]:
        """The saved winners, under keys that mean nothing to a caller. It is read from disk at each use."""
        winners = {}
        for entry in store.load_entries(self.__name__):
            with contextlib.suppress(ValueError):  # it holds an object that JSON only names
                config = {name: tuner._decoded(value) for name, value in entry["config"].items()}
                winners[store.digest(entry["identity"])] = Config.from_dict(config)
        return winners

    @property
    def _cache_file(self) -> Path:
        return store._winners_path(self.__name__)

    def _bound(self, args: _Arguments, kwargs: Mapping[str, object]) -> Call:
        call = Call(self._parameters, args, dict(kwargs))
        self._candidates(call)  # the key depends on which parameters they set
        return call

    def _make_key(self, args: _Arguments, kwargs: Mapping[str, object]) -> str:
        return store.digest(self._winner_identity(self._bound(args, kwargs)))

    def _artifact_ref(
        self, args: _Arguments, kwargs: Mapping[str, object], required: bool = False
    ) -> tuple[Path, Json] | None:
        identity = self._artifact_identity(self._bound(args, kwargs))
        path = store.artifact_path(identity)
        return (path, identity) if path else None

    def _load_artifact(
        self, artifact: tuple[Path, Json] | None, args: _Arguments, kwargs: Mapping[str, object]
    ) -> Config | None:
        call = self._bound(args, kwargs)
        return self._artifact(call, self._candidates(call)) if artifact else None
