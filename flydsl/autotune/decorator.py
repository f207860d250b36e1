"""``@autotune``."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, TypeVar

from .config import Config, Hook

if TYPE_CHECKING:
    from ..compiler.jit import JitFunction
    from .any_function import Autotuner

_Option = TypeVar("_Option")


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
) -> Callable[[JitFunction], Autotuner]:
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

    Returns:
        A decorator, which gives an :class:`~flydsl.autotune.Autotuner`.

    Raises:
        TypeError: if it is written as a bare ``@autotune``, or not above ``@flyc.jit``, or an option is not of its
            kind.
        ValueError: if ``configs`` is empty, or an option is out of range or names a parameter that the function lacks.

    Example:
        >>> @flyc.kernel
        ... def fill_kernel(x):
        ...     i = fx.block_idx.x * fx.block_dim.x + fx.thread_idx.x
        ...     if i < fx.size(x):
        ...         x[i] = i
        >>> @autotune([Config(block=64), Config(block=256)], key=["x"])
        ... @flyc.jit
        ... def fill(x, block: fx.Constexpr[int]):
        ...     fill_kernel(x).launch(grid=fx.ceil_div(fx.size(x), block), block=block)
        >>> fill(x := torch.empty(1000))
        >>> x[-1]
        tensor(999.)
    """
    from ..compiler.jit import JitFunction
    from .any_function import Autotuner

    if hasattr(configs, "compile_hints"):
        raise TypeError("autotune needs its configs: write @autotune(configs=[...]) above @flyc.jit")
    configs, key, outputs = _reusable(configs), _reusable(key), _reusable(outputs)
    reset_to_zero, restore_value = _reusable(reset_to_zero), _reusable(restore_value)

    def decorate(function: JitFunction) -> Autotuner:
        if not isinstance(function, JitFunction):
            raise TypeError(f"@autotune goes above @flyc.jit, but was given {function!r}")
        return Autotuner(
            function, configs, key, warmup, rep, prune_configs_by, reset_to_zero, restore_value, pre_hook, post_hook,
            do_bench, default, artifact_name, outputs=outputs,
        )  # fmt: skip

    return decorate


def _reusable(option: _Option) -> _Option:
    """One decorator may be applied to several functions, but a generator serves only once."""
    return list(option) if isinstance(option, Iterator) else option  # type: ignore[return-value]
