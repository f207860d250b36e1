"""A tuned function: which config a call gets, and running it."""

from __future__ import annotations

import contextlib
import copy
import functools
import statistics
import types
from collections.abc import Hashable, Sequence
from typing import Any, Self, cast

from .. import environment
from ..compiler.arguments.pytorch import eager
from ..compiler.compiled import compile_only
from ..compiler.diagnostics import for_user
from ..compiler.jit import JitFunction
from ..compiler.pipeline import checked_hints
from ..ir import builder
from . import store
from .call import Call, Parameters
from .config import Config, Hook
from .devices import Memory
from .identity import artifact_identity, encode, source_digest, winner_identity
from .options import Options, checked_configs
from .outcome import Vote
from .search import ONE_AT_A_TIME, Search
from .state import State
from .store import Json, canonical, warn

_MAX_KEYS = 4096  # beyond which a winner is read from disk again
_UNKNOWN = Config()


class Autotuner:
    """The result of ``@autotune``. The jit function is ``fn``, for calling with a config of one's own."""

    __name__: str

    def __init__(self, function: JitFunction, options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.fn, self._options, self._parameters = function, options, Parameters(function)
        for option in ("key", "reset_to_zero", "restore_value", "outputs"):
            if unknown := [name for name in getattr(options, option) or () if name not in self._parameters]:
                raise ValueError(f"{option} names {unknown[0]!r}, which is no parameter of {self.__name__}")
        self._chosen: dict[Hashable, Config | None] = {}  # None stands for the default
        self._warm: dict[Hashable, tuple[JitFunction, dict[str, Any]]] = {}
        self._hinted: dict[str, JitFunction] = {}
        self._tuned: frozenset[str] = frozenset()  # the parameters that any config has set

    def __get__(self, instance: object, owner: type | None = None) -> Self | types.MethodType:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> str:
        return self.fn.__qualname__

    def __repr__(self) -> str:
        return f"<Autotuner of {self.fn!r}>"

    @eager
    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if builder.tracing():
            raise RuntimeError(
                f"{self.__name__} cannot be tuned inside a trace: call {self.__name__}.fn with a config's arguments, "
                "or tune the outer function"
            )
        try:
            is_usual = not (environment.compile_only() or environment.flag("FLYDSL_AUTOTUNE"))
            glance = is_usual and self._parameters.glance(args, kwargs, self._tuned.union(self._options.key))
            glance = glance and (glance, environment.arch(), repr(self.fn.compile_hints))
            if warm := self._warm.get(glance):
                return warm[0](*args, **warm[1], **kwargs)
            return self._call(Call(self._parameters, args, kwargs), glance)
        except Exception as error:
            for_user(error)
            raise

    def _call(self, call: Call, glance: Hashable) -> object:
        """The general path. Where a launch is all that such calls need, it leaves one under ``glance``."""
        if environment.compile_only():
            self._compile_all(call)
            return None
        if (config := self._choose(call)) is None:
            return self._run_untuned(call)
        result = self._run(call, config)
        is_bare = glance and not (config.pre_hook or self._options.reset_to_zero)
        if is_bare and (config is self._options.default or config is self._chosen.get(self._quick_key(call))):
            if len(self._warm) >= _MAX_KEYS:
                self._warm.clear()
            self._warm[glance] = self._function_for(config), _injected(call, config)
        return result

    # Choosing

    def _choose(self, call: Call) -> Config | None:
        """``None`` if that takes a search, and a graph is being captured."""
        is_forced = environment.flag("FLYDSL_AUTOTUNE") and not call.is_capturing()
        if not is_forced and (known := self._chosen.get(self._quick_key(call), _UNKNOWN)) is not _UNKNOWN:
            return known or self._default(call)
        with ONE_AT_A_TIME:
            configs = self._candidates(call)
            if not is_forced and (key := self._quick_key(call)) in self._chosen:  # by another thread, meanwhile
                return self._chosen[key] or self._default(call)
            config = None if is_forced else self._new_search(call, configs)._load() or self._artifact(call, configs)
            if is_forced or (config is None and self._options.default is None):
                if call.is_capturing():
                    return None
                config = self._search(call, configs)
                self._warm.clear()
                if is_forced:
                    store.save_artifact(self._artifact_identity(call), _encoded(call, config))
            self._chosen[self._quick_key(call)] = config
            if len(self._chosen) > _MAX_KEYS:
                del self._chosen[next(iter(self._chosen))]
        return config or self._default(call)

    def _key_names(self, call: Call) -> list[str]:
        """A tuned parameter that the caller sets is part of the problem."""
        return [*self._options.key, *sorted(self._tuned.intersection(call.given))]

    def _quick_key(self, call: Call) -> Hashable:
        return call.quick_key(self._key_names(call)), environment.arch(), repr(self.fn.compile_hints)

    def _winner_identity(self, call: Call) -> Json:
        key = call.key(self._key_names(call), self.fn.compile_hints)
        return winner_identity(self.__name__, key, call.ordinal, self._source_digest)

    @functools.cached_property
    def _source_digest(self) -> str:
        return source_digest(self.fn._source.function)

    def _artifact_identity(self, call: Call) -> Json:
        key = call.key(self._key_names(call), self.fn.compile_hints)
        return artifact_identity(self._options.artifact_name, key, call.ordinal)

    def _default(self, call: Call) -> Config | None:
        default = self._options.default
        if not callable(default):
            return default
        if not isinstance(config := default(*call.args, **call.kwargs), Config):
            raise TypeError(f"default must return a Config, got {config!r}")
        return config

    def _candidates(self, call: Call) -> list[Config]:
        configs, prune = self._options.configs, self._options.prune_configs_by
        if callable(configs):
            configs = checked_configs(configs(*call.args, **call.kwargs), "the result of configs")
        self._tuned = self._tuned.union(*(each.all_kwargs() for each in configs))
        if unknown := sorted({name for each in configs for name in each.all_kwargs() if name not in self._parameters}):
            raise TypeError(f"a config sets {unknown[0]!r}, which is no parameter of {self.__name__}")
        if prune:
            configs = checked_configs(prune(list(configs), dict(call.named)), "the result of prune_configs_by")
        distinct: dict[Hashable, Config] = {}
        for each in configs:
            distinct.setdefault((canonical(_encoded(call, each)), id(each.pre_hook)), each)
        return list(distinct.values())

    def _new_search(self, call: Call, configs: Sequence[Config]) -> Search[Config]:
        return Search(self._winner_identity(call), lambda: configs, functools.partial(_encoded, call))

    def _artifact(self, call: Call, configs: Sequence[Config]) -> Config | None:
        """Unlike a saved winner, it need not be one of ``configs``."""
        identity = self._artifact_identity(call)
        if (saved := store.load_artifact(identity)) is None:
            return None
        try:
            config = _among(configs, call, saved) or Config.from_dict({k: _decoded(v) for k, v in saved.items()})
            checked_hints(config.compiler_opts())
            if overridden := sorted(call.given.keys() & saved.keys()):
                raise ValueError(f"it would override the argument {overridden[0]!r}")
            self.fn._bind(call.args, _keywords(call, config))
        except (TypeError, ValueError) as error:
            warn(f"ignoring the tuning artifact {store.artifact_path(identity)}: {error}")
            return None
        return config

    # Searching

    def _search(self, call: Call, configs: Sequence[Config]) -> Config:
        options, search = self._options, self._new_search(call, configs)
        self.fn._bind(call.args, _keywords(call, configs[0]))  # the caller's mistake is not every config's
        if call.opaque:
            warn(f"tuning {self.__name__} can neither restore nor check the memory behind {', '.join(call.opaque)}")
        outputs = None if options.outputs is None else call.paths(options.outputs, "outputs")
        updated = call.paths(options.restore_value, "restore_value")
        state = State(call.memories(), call.zeroed(options.reset_to_zero), updated, outputs)
        reference, vote = self._default(call), Vote()

        def watch(config: Config) -> None:
            state.watch(functools.partial(self._rehearse, call, config))

        def check(config: Config) -> None:
            vote.cast(config, state.outcome(functools.partial(self._rehearse, call, config)))

        # Part of a search is not saved, since the next call would take its winner as final.
        with search.running(self.__name__, resumable=False), contextlib.ExitStack() as undo:
            undo.callback(state.restore)
            for stage, step in (("compiling", watch), ("checking", check)):
                try:
                    if reference:
                        step(reference)
                except Exception:  # a default that does not run has no say
                    reference = None
                search.attempt(stage, configs, step)
            wrong = vote.close(reference)
            search.attempt("timing", configs, lambda config: wrong.get(config) or self._time(call, state, config))
        return cast(Config, search.winner)

    def _rehearse(self, call: Call, config: Config) -> None:
        _call_hooks(call, config, config.pre_hook, self._options.pre_hook)
        self._launch(call, config)
        _call_hooks(call, config, self._options.post_hook)

    def _time(self, call: Call, state: State, config: Config) -> float:
        options = self._options

        def whole() -> None:
            state.rewind()
            self._rehearse(call, config)

        def prepare() -> None:
            state.rewind()
            _call_hooks(call, config, config.pre_hook, options.pre_hook)

        if options.do_bench:
            return float(options.do_bench(whole, warmup=options.warmup, rep=options.rep))
        launch = functools.partial(self._launch, call, config)
        finish = functools.partial(_call_hooks, call, config, options.post_hook)
        return statistics.median(
            call.device.time(launch, options.warmup + options.rep, prepare, finish)[options.warmup :]
        )

    # Running

    def _function_for(self, config: Config) -> JitFunction:
        """Hints go on a twin of the function, which other threads may be calling."""
        if not config.compiler_opts():
            return self.fn
        hints = self.fn.compile_hints | config.compiler_opts()
        if (name := repr(hints)) not in self._hinted:
            twin = copy.copy(self.fn)
            twin.compile_hints = hints
            self._hinted[name] = twin
        return self._hinted[name]

    def _launch(self, call: Call, config: Config) -> object:
        return self._function_for(config)(*call.args, **_keywords(call, config))

    def _run(self, call: Call, config: Config) -> object:
        for path in call.zeroed(self._options.reset_to_zero):
            Memory(call.arrays[path], call.device).zero()
        _call_hooks(call, config, config.pre_hook)
        return self._launch(call, config)

    def _run_untuned(self, call: Call) -> object:
        config = self._that_compile(call, self._candidates(call), enough=1)[0]
        warn(
            f"{self.__name__} cannot be tuned during a graph capture, so the graph holds {config!r}, untimed and "
            "unchecked; call it once before the capture"
        )
        return self._run(call, config)

    def _compile_all(self, call: Call) -> None:
        """Which config will win on the real device is not known yet."""
        configs = [*filter(None, [self._default(call)]), *self._candidates(call)]
        self._that_compile(call, configs, enough=len(configs))

    def _that_compile(self, call: Call, configs: Sequence[Config], enough: int) -> list[Config]:
        found, failures = [], []
        for config in configs:
            try:
                with compile_only():
                    self._launch(call, config)
                found.append(config)
            except Exception as error:
                failures.append(f"\n  {config!r}: {type(error).__name__}: {error}")
            if len(found) == enough:
                break
        if not found:
            raise RuntimeError(f"every config of {self.__name__} failed:{''.join(failures)}")
        return found


def _injected(call: Call, config: Config) -> dict[str, Any]:
    """No config overrides what the caller passed."""
    return {name: value for name, value in config.all_kwargs().items() if name not in call.given}


def _keywords(call: Call, config: Config) -> dict[str, Any]:
    return _injected(call, config) | call.kwargs


def _call_hooks(call: Call, config: Config, *hooks: Hook | None) -> None:
    for hook in filter(None, hooks):
        hook(call.named | _keywords(call, config))


def _encoded(call: Call, config: Config) -> Json:
    return {name: encode(value) for name, value in config.to_dict().items() if name not in call.given}


def _decoded(value: object) -> object:
    if isinstance(value, dict):
        raise ValueError(f"{value} stands for a Python object that none of the configs holds")
    return tuple(map(_decoded, value)) if isinstance(value, list) else value


def _among(configs: Sequence[Config], call: Call, saved: Json) -> Config | None:
    """The config that was saved so. It has what JSON cannot hold: types, tuples and its hook."""
    return next((each for each in configs if canonical(_encoded(call, each)) == canonical(saved)), None)
