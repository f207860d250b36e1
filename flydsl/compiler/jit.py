"""``@flyc.jit``: a host function, compiled once for each kind of arguments."""

from __future__ import annotations

import contextlib
import copy
import functools
import gc
import inspect
import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, overload

from .. import environment, fork
from ..expr.annotations import Constexpr, Stream
from ..expr.numeric import Int64
from ..ir import builder
from ..ir.bindings import module_text
from ..runtime.device import choose_device, properties
from .arguments.kinds import StaticSpec, common_device, describe, static_values, warn_of_mismatch
from .arguments.pytorch import eager, refuse_recording
from .arguments.writes import written_pointers
from .cache.guards import watch
from .cache.stale import check_same, warn_unguarded
from .decorated import Decorated
from .diagnostics import add_context
from .kernel import check_launched
from .launcher import Launcher, variant, write_dispatcher, write_launcher
from .pipeline import Programs, checked_hints
from .specialization import Argument, Call, Specialization

# What is forgotten beyond these bounds costs a trace when it is next needed.
_MAX_KEYS = 4096
_MAX_VARIANTS = 256  # of one key, which differ in outside values or in `self`
_MAX_LAUNCHERS = 16  # tried in turn for one combination of Constexpr values

# Within `compile_only`, what takes the calls of jit functions in place of the compiler.
interceptor: ContextVar[Callable[[JitFunction, Call], None] | None] = ContextVar("interceptor", default=None)


class JitFunction(Decorated):
    """The result of :func:`jit`. Calling it compiles the function if it must, and runs it.

    A call raises ``TypeError`` for an argument that cannot be passed, and any error of the trace. It raises
    :class:`~flydsl.CompileError` if the target cannot run the code, :class:`~flydsl.LaunchError` if a launch is
    refused, and on the CPU :class:`~flydsl.KernelError` if a kernel does something undefined.

    Attributes:
        compile_hints: options for the compiler, such as ``{"fastmath": "contract"}``.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function, "@flyc.jit")
        self.compile_hints: dict[str, Any] = {}
        self._warned_of: set[str] = set()
        self._specializations: dict[Any, tuple[Specialization, ...]] = {}
        self._launchers: dict[Any, tuple[Launcher, ...]] = {}
        self._lock = fork.Lock()

    if TYPE_CHECKING:

        def __call__(self, *args: object, **kwargs: object) -> Any: ...

    else:
        __call__ = property(operator.attrgetter("_dispatcher"))  # spares each call a Python frame

    @functools.cached_property
    @eager
    def _dispatcher(self) -> Callable[..., Any]:
        keyed = [
            name
            for name, parameter in self._signature.parameters.items()
            if (name == "self" or self._kinds[name] is Constexpr) and parameter.kind is not parameter.VAR_KEYWORD
        ]
        return write_dispatcher(self._source.function, keyed, self._launchers, self._inline, self._call)

    def __deepcopy__(self, memo: object = None) -> JitFunction:
        """The same function, with hints of its own."""
        twin = JitFunction(self._source.function)
        twin.compile_hints = copy.deepcopy(self.compile_hints)
        return twin

    __copy__ = __deepcopy__

    def _inline(self, values: Sequence[Any]) -> Any:
        bound = inspect.BoundArguments(self._signature, dict(zip(self._signature.parameters, values, strict=True)))
        return self._source.rewritten()(*bound.args, **bound.kwargs)

    @eager
    def _call(self, key: Hashable, values: Sequence[Any]) -> None:
        """The general path. It leaves a launcher under ``key`` for the next call."""
        if not environment.compile_only():
            refuse_recording(self.__name__)
        call = self._describe(values)
        if intercept := interceptor.get():
            return intercept(self, call)
        code = self._specialize(call)
        if code is None or environment.compile_only():
            return
        if code.text is None:  # or each call must come this way, to be traced again
            kind = variant(call)
            with self._lock:
                if kind not in code.launchers:
                    code.launchers[kind] = write_launcher(code, call, self)
                _remember(self._launchers, key, code.launchers[kind], _MAX_LAUNCHERS)
        code.launch(call.words)

    def _describe(self, values: Sequence[Any]) -> Call:
        arguments = []
        for (name, kind), value in zip(self._kinds.items(), values, strict=True):
            try:
                described = (StaticSpec(type(value), None), (), None) if name == "self" else describe(value, kind)
            except (TypeError, ValueError, OverflowError) as error:
                add_context(error, f"argument {name!r} of {self.__name__}")
                raise
            arguments.append(Argument(name, value, kind, *described))
        device = choose_device(common_device([each.device for each in arguments], list(self._kinds)))
        return Call(arguments, device, properties(device, environment.arch()).target)

    def _specialize(self, call: Call) -> Specialization | None:
        """The code for a call, or ``None`` if it is for a GPU that is not here and has only gone to the disk cache."""
        options, specs = environment.options(), tuple(argument.spec for argument in call.arguments)
        key = specs, call.device, call.target, options, repr(self.compile_hints), repr(environment.hints_block.get())
        with self._lock:
            for code in self._specializations.get(key, ()):
                if code.guards.hold(call.instance):
                    self._check_current(code, call)
                    code.program_for(call.words)  # where launching is off, nothing else would compile it
                    return code
            hints = self._hints()
            roots = [self._source.function, *static_values(specs)]
            with _collector_paused():
                trace, guards = watch(lambda: self._trace(call, hints), roots, call.instance)
                warn_unguarded(self.__name__, self._source.site, guards.unguarded, self._warned_of)
                writes, text = written_pointers(trace), module_text(trace.module) if options.watch == "check" else None
                programs = Programs(trace, call.device, options, self.__name__)
                program = programs.start(trace.module, call.words)
            if program is None:
                return None
            code = Specialization(call, programs, guards, hints, writes)
            code.text = text
            _remember(self._specializations, key, code, _MAX_VARIANTS)
            return code

    def _hints(self) -> dict[str, Any]:
        return copy.deepcopy(checked_hints(self.compile_hints) | checked_hints(environment.hints_block.get() or {}))

    def _check_current(self, code: Specialization, call: Call) -> None:
        """Under ``FLYDSL_CHECK``, raises unless a new trace gives the module that ``code`` was compiled from."""
        if code.text is not None:
            with _collector_paused():
                check_same(self.__name__, code.text, module_text(self._trace(call, code.hints).module))

    def _trace(self, call: Call, hints: dict[str, Any]) -> builder.Trace:
        trace = builder.Trace(call.target, hints)
        with trace.function(self.__name__, False, self._source.site) as host:
            with trace.at(self._source.site):
                host.state[Stream] = Int64(host.parameter("i64"))
                values = [each.value if each.name == "self" else each.spec.trace(host) for each in call.arguments]
            for argument, value in zip(call.arguments, values, strict=True):
                warn_of_mismatch(self._source.function, argument.name, value)
            self._inline(values)
            check_launched(host)
        return trace


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """A trace makes enough objects to set off a full collection, which with torch loaded takes about 0.1 s."""
    was_running = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_running:
            gc.enable()


def _remember(table: dict[Any, tuple[Any, ...]], key: Hashable, item: object, limit: int) -> None:
    """Put ``item`` first under ``key``. Readers take no lock, so a key's tuple is replaced and never changed."""
    try:
        table[key] = (item, *(each for each in table.get(key, ()) if each is not item))[:limit]
    except TypeError:  # a static value that cannot be hashed always takes the general path
        return
    if len(table) > _MAX_KEYS:
        del table[next(iter(table))]


@overload
def jit(func: Callable[..., object]) -> JitFunction: ...
@overload
def jit(func: None = None) -> Callable[[Callable[..., object]], JitFunction]: ...
def jit(func: Callable[..., object] | None = None) -> Any:
    """Declare a host function, which launches kernels. The device of its tensors chooses the back end.

    The function is traced once for each combination of static arguments and argument types, and again when an outside
    value that it read has changed. Its Python side effects happen only then. A call returns nothing, and on a GPU it
    does not wait.

    When it is called during another trace, the function is inlined, takes any objects and returns its result. That is
    how to write a kernel's helper that branches or loops on run-time values.

    Args:
        func: the function. Its tensors and numbers are run-time values, unless they are annotated with
            :class:`~flydsl.expr.Constexpr`.

    Returns:
        A :class:`JitFunction`.

    Example:
        >>> @flyc.jit
        ... def report(x, n):
        ...     print("traced with", x.layout, repr(n))
        ...     fx.printf("called with {} {}", x.layout, n)
        >>> report(torch.zeros(2, 3), 7)
        traced with Layout<(?,?):(?{i64},1)> Int32(?)
        called with (2,3):(3,1) 7
        >>> report(torch.zeros(4, 5), 8)
        called with (4,5):(5,1) 8
    """
    return jit if func is None else JitFunction(func)
