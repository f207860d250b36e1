"""``flyc.compile``, and compiling without launching."""

from __future__ import annotations

import contextlib
import functools
import operator
import types
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, NoReturn

from .. import environment
from ..ir import builder
from ..ir.target import GPUTarget, gpu_target
from ..keywords import also_keyword
from ..runtime.device import current_target
from .arguments.kinds import StaticSpec, describe
from .arguments.pytorch import eager, hide_from_dynamo, refuse_recording
from .arguments.tensors import PointerArgument, PointerSpec, TensorArgument, TensorSpec, read_array
from .cache.conditions import Source
from .diagnostics import for_user
from .jit import JitFunction
from .launcher import write_launcher
from .pipeline import checked_hints
from .specialization import Call, Specialization


class CompiledFunction:
    """One specialisation of a jit function, called with all of its arguments by position.

    What is passed for a static parameter is ignored, and so are changes to outside values and to the environment. On a
    GPU the tensors' types, devices and unit strides are taken on trust, and so is that none is a negated view.
    A pointer may be given as its bare address.
    """

    def __init__(self, name: str, code: Specialization, call: Call, skipped: int) -> None:
        self._name, self._code = name, code
        self._parameters = [(each.name, each.kind, each.spec) for each in call.arguments]
        source, names = Source(), [f"a{i}" for i in range(skipped, len(call.arguments))]
        values = "None, " * skipped + "".join(f"{name}, " for name in names)
        quick = "False" if code.program.enter is None else f"{source(write_launcher(code, call))}({values})"
        lines = [
            f"try: {quick} or {source(self._call)}({values})",
            f"except Exception as error: {source(for_user)}(error); raise",
        ]
        self._dispatcher = source.define(", ".join([*names, "/"] if names else []), lines)
        self._dispatcher.__qualname__ = name
        hide_from_dynamo(self._dispatcher)

    if TYPE_CHECKING:

        def __call__(self, *args: object) -> None: ...

    else:
        __call__ = property(operator.attrgetter("_dispatcher"))

    def _call(self, *values: object) -> None:
        refuse_recording(self._name)
        words: list[Any] = []
        for (name, kind, spec), value in zip(self._parameters, values, strict=True):
            if isinstance(spec, StaticSpec):
                continue
            if isinstance(spec, PointerSpec) and type(value) is int:
                value = PointerArgument(spec.type, value)
            array = value._memory() if isinstance(value, TensorArgument) else read_array(value)
            if isinstance(spec, TensorSpec) and array:
                found, device = spec.words(array), array.device
            else:
                actual, found, device = describe(value, getattr(spec, "dtype", kind))
                found = found if actual == spec else None
            if found is None or device not in (None, self._code.device):
                raise TypeError(
                    f"argument {name!r} of {self._name} differs in type, layout or device from the one that it was "
                    "compiled for; call the jit function itself, or compile it again"
                )
            words += found
        self._code.launch(words)

    def __deepcopy__(self, memo: object = None) -> CompiledFunction:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> NoReturn:
        raise TypeError(f"{self!r} is code loaded into this process: pickle the jit function, and compile it there")

    def __repr__(self) -> str:
        return f"<CompiledFunction {self._name}>"


class _Compile:
    """Compile a jit function for these arguments, run it once, and return a form of it that is quicker to call.

    ``compile[hints](...)`` first merges ``hints`` into ``jit_fn.compile_hints``, for good.

    Args:
        jit_fn: the jit function.
        args: all its arguments, by position.

    Returns:
        A :class:`CompiledFunction`. It is ``None`` within :func:`compile_only`, and with no arguments it is ``jit_fn``.

    Raises:
        TypeError: if ``jit_fn`` is not a jit function.

    Example:
        >>> @flyc.jit
        ... def report(n):
        ...     fx.printf("{}", n)
        >>> quick = flyc.compile(report, 1)
        1
        >>> quick(2)
        2
    """

    def __getitem__(self, hints: Mapping[str, Any]) -> Callable[..., Any]:
        return functools.partial(self._compile, checked_hints(hints))

    @also_keyword(func="jit_fn")
    def __call__(
        self, jit_fn: Callable[..., object], *args: object
    ) -> Annotated[Any, CompiledFunction | JitFunction | None]:
        return self._compile({}, jit_fn, *args)

    @eager
    @also_keyword(func="jit_fn")
    def _compile(self, hints: dict[str, Any], jit_fn: Callable[..., object], *args: object) -> Any:
        function, bound = (jit_fn.__func__, [jit_fn.__self__]) if isinstance(jit_fn, types.MethodType) else (jit_fn, [])
        if not isinstance(function, JitFunction):
            raise TypeError(f"flyc.compile takes a @flyc.jit function, got {jit_fn!r}")
        function.compile_hints.update(hints)
        if not args:
            return jit_fn
        if builder.tracing():
            raise RuntimeError("flyc.compile cannot be used during a trace: call the function instead")
        try:
            if not environment.compile_only():
                refuse_recording(function.__name__)
            call = function._describe(list(function._bind((*bound, *args), {}).arguments.values()))
            code = function._specialize(call)
            if code is None or environment.compile_only():
                return None
            code.launch(call.words)
        except Exception as error:
            for_user(error)
            raise
        compiled = CompiledFunction(function.__name__, code, call, len(bound))
        if any(each.kind >= each.VAR_POSITIONAL for each in function._signature.parameters.values()):
            compiled._dispatcher = _binding(function, compiled._dispatcher, len(bound))
        return compiled


def _binding(function: JitFunction, dispatcher: Callable[..., None], skipped: int) -> Callable[..., None]:
    """For a signature with ``*args`` or keywords, whose parameters do not match the positions."""
    return lambda *args: dispatcher(*[*function._bind((None,) * skipped + args, {}).arguments.values()][skipped:])


compile = _Compile()


@contextlib.contextmanager
def compile_only(arch: str | None = None) -> Iterator[None]:
    """A ``with`` block in which this thread's calls of jit functions compile and load their code, but launch nothing.

    No memory is touched, so torch's ``meta`` tensors will do.

    Args:
        arch: an architecture, such as ``"sm_90a"``. CPU tensors then stand in for that GPU's, and the code goes to the
            disk cache, so no GPU is needed. By default it is that of an enclosing block, or else the tensors' own.

    Raises:
        ValueError: if the architecture is unknown.

    Example:
        >>> @flyc.kernel
        ... def clear_kernel(x):
        ...     x[fx.thread_idx.x] = 0
        >>> @flyc.jit
        ... def clear(x):
        ...     clear_kernel(x).launch(block=2)
        >>> with flyc.compile_only("sm_90a"):
        ...     clear(x := torch.ones(2))
        >>> x
        tensor([1., 1.])
    """
    block = environment.compile_only_block
    token = block.set(gpu_target(arch).arch if arch else block.get() or "")
    try:
        yield
    finally:
        block.reset(token)


class Backend(NamedTuple):
    """What :func:`~flydsl.compiler.get_backend` returns. Its ``target`` is a :class:`~flydsl.compiler.GPUTarget`."""

    target: GPUTarget


def get_backend(name: str | None = None, *, arch: str | None = None) -> Backend:
    """The back end that is being compiled for. Its ``.target`` says what the architecture has.

    Outside a trace, it is the back end of a call whose arguments choose none. This function selects nothing.

    Args:
        name: ``"cuda"``, ``"rocm"`` or ``"cpu"``, to describe that back end instead.
        arch: an architecture, such as ``"sm_90a"``, to describe that one instead.

    Returns:
        An object whose ``target`` is a :class:`GPUTarget`.

    Raises:
        ValueError: if the architecture is unknown, or is not one of that back end's.

    Example:
        >>> target = flyc.get_backend(arch="gfx950").target
        >>> target.warp_size, target.has("tma")
        (64, False)
    """
    if name is None and arch is None:
        return Backend(current_target())
    target = gpu_target(arch or current_target().arch)
    return Backend(GPUTarget(name or target.backend, target.arch))


def compile_backend_name() -> str:
    """``"cuda"``, ``"rocm"`` or ``"cpu"``: the name of :func:`get_backend`'s back end."""
    return get_backend().target.backend
