"""``@flyc.kernel``: a function that every thread of a grid runs."""

from __future__ import annotations

import functools
import inspect
import math
import re
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, Protocol, overload

from .. import environment
from ..errors import CompileError
from ..expr.annotations import IntLike, Stream
from ..expr.enum import AddressSpace
from ..expr.memory.shared_memory import SharedMemory
from ..expr.numeric import Boolean, Int32, Int64, NumericMeta, literal_type
from ..expr.values.structure import Leaf, map_leaves
from ..ir import builder
from ..ir.builder import Function, Value
from ..ir.source import user_site
from ..ir.target import MAX_BLOCK, MAX_BLOCK_THREADS, MAX_CLUSTER_BLOCKS, MAX_GRID
from ..ir.types import TENSOR_MAP, TENSOR_MAP_BYTES, unshaped
from ..isa.sync import GridBarrier
from ..layout import IntTuple
from .decorated import Decorated

MAX_PARAMETER_BYTES = 32764
_MAX_NAME = 200  # it also names a folder
_RESERVED = {"WARP_SZ", "function_name", "inlined_at", "shared_memory", "vprintf"}
_LAUNCH_BOUNDS = {
    "nvvm.minctasm": "fly.min_blocks",
    "nvvm.maxnreg": "fly.max_registers",
    "rocdl.waves_per_eu": "fly.waves_per_eu",
}

Sizes = IntLike | IntTuple | Sequence[IntLike | IntTuple]  # along x, or along x, y and z
Hints = dict[str, object]


class CudaStream(Protocol):
    """A stream of torch's, or one like it."""

    @property
    def cuda_stream(self) -> int: ...


class KernelFunction(Decorated):
    """The result of :func:`kernel`. Calling it records the arguments, and ``.launch`` on the result runs it."""

    def __init__(self, function: Callable[..., None], name: str | None, known_block_size: Sequence[int] | None) -> None:
        super().__init__(function, "@flyc.kernel")
        size = tuple(known_block_size) if isinstance(known_block_size, list | tuple) else known_block_size
        if size is not None and not (
            isinstance(size, tuple) and len(size) == 3 and all(type(x) is int and x > 0 for x in size)
        ):
            raise ValueError(f"known_block_size is three positive ints, got {known_block_size!r}")
        if not isinstance(name, str | None):
            raise TypeError(f"a kernel's name is a string, got {name!r}")
        # FlyDSL's programs assign to both, while their jit function is traced.
        self._func, self._known_block_size = SimpleNamespace(__name__=name or self.__name__), size

    def __call__(
        self, *args: object, unit_attrs: Sequence[str] | None = None, value_attrs: Hints | None = None, **kwargs: object
    ) -> KernelCall:
        if not builder.tracing() or builder.current().is_kernel:
            raise RuntimeError(
                f"the kernel {self.__name__} can be called and launched only in a @flyc.jit function, on the host"
            )
        return KernelCall(self, self._bind(args, kwargs), value_attrs or {})


class KernelCall:
    """A kernel with its arguments, which is what calling a :func:`kernel` returns. It runs when it is launched."""

    def __init__(self, kernel: KernelFunction, bound: inspect.BoundArguments, hints: dict[str, Any]) -> None:
        self._kernel, self._bound, self._hints = kernel, bound, hints
        self._traces: dict[tuple[Any, ...], tuple[Function, list[Value]]] = {}
        builder.current().state.setdefault(KernelCall, {})[self] = user_site()
        builder.current().state.setdefault(KernelFunction, []).append(self)

    def _add_hint(self, name: str, value: Any) -> None:
        """One more of ``value_attrs``, even if the kernel has been launched."""
        self._hints = self._hints | {name: value}
        for kernel, _ in self._traces.values() if name in _LAUNCH_BOUNDS and value else ():
            kernel.set_attribute(_LAUNCH_BOUNDS[name], int(value))

    def launch(
        self,
        *,
        grid: Sizes = (1, 1, 1),
        block: Sizes = (1, 1, 1),
        smem: IntLike | None = None,
        stream: Stream | CudaStream | IntLike | None = None,
        cluster: Sizes | None = None,
        dependent: bool = False,
        cooperative: bool = False,
        unit_attrs: Sequence[str] | None = None,
        value_attrs: Hints | None = None,
    ) -> None:
        """Trace the kernel, and have the host function launch it. An empty grid launches nothing.

        Args:
            grid, block: one to three sizes, static or not. A static block is known inside the kernel.
            smem: the bytes of dynamic shared memory.
            stream: by default, torch's current stream on the tensors' device.
            cluster: the static size of a cluster of blocks (sm_90).
            dependent: programmatic dependent launch (PDL, sm_90): the kernel may start before the one ahead of it in
                the stream has ended. It must call ``fx.nvvm.grid_dependency_wait()`` before it touches memory that
                earlier work uses. ``FLYDSL_PDL=0`` makes it an ordinary launch.
            cooperative: makes all blocks resident together, as ``fx.gpu.grid_sync()`` needs. A grid of more than
                :meth:`resident_blocks` raises ``LaunchError``.
            value_attrs: hints. ``"nvvm.minctasm"``, ``"nvvm.maxnreg"`` and ``"rocdl.waves_per_eu"`` bound the registers
                on their vendor's GPUs; others are ignored.
            unit_attrs: is accepted for FlyDSL's programs, and has no effect.

        Raises:
            ValueError: if ``cooperative`` comes with ``cluster`` or ``dependent``, or a static size is out of range.
                For a run-time size the call raises ``LaunchError``.
            CompileError: if the target has no clusters or no PDL, and one is asked for.

        Example:
            >>> @flyc.kernel
            ... def number_kernel(x):
            ...     x[fx.block_idx.x, fx.thread_idx.x] = 10 * fx.block_idx.x + fx.thread_idx.x
            >>> @flyc.jit
            ... def number(x):
            ...     number_kernel(x).launch(grid=x.shape[0], block=x.shape[1])
            >>> number(x := torch.empty(2, 3))
            >>> x.tolist()
            [[0.0, 1.0, 2.0], [10.0, 11.0, 12.0]]
        """
        host = builder.current()
        host.state[KernelCall].pop(self, None)
        grid, block = _sizes("grid", grid, 0, MAX_GRID), _sizes("block", block, 1, MAX_BLOCK)
        if cooperative and (cluster is not None or dependent):
            raise ValueError("a cooperative launch takes neither cluster= nor dependent=")
        if cluster is not None:
            host.trace.target.require("clusters", "a launch in clusters")
        if dependent:
            host.trace.target.require("pdl", "a dependent launch")
        kernel, arguments = self._traced(host, block, value_attrs)
        if GridBarrier in kernel.state and not cooperative:
            raise CompileError(f"{kernel.state[GridBarrier]}: fx.gpu.grid_sync needs .launch(cooperative=True)")
        stream = Stream(stream).value
        handle = host.state[Stream] if stream is None else Int64(getattr(stream, "cuda_stream", stream))
        numbers = [*grid, *block, _shared_bytes(SharedMemory.of(kernel), smem), handle]
        settings = {"kernel": kernel.name, "cluster": _cluster(cluster), "cooperative": bool(cooperative)}
        settings["dependent"] = bool(dependent) and environment.pdl()
        host.op("fly.launch", [*(number._ir() for number in numbers), *arguments], (), settings)

    def resident_blocks(self, *, block: Sizes, smem: IntLike | None = None, value_attrs: Hints | None = None) -> Int32:
        """How many blocks of this kernel the device holds at once.

        ``block``, ``smem``, ``value_attrs`` and their errors are as for :meth:`launch`, which then runs the very code
        that was measured.

        Returns:
            A run-time ``Int32``, which can be the launch's ``grid``.
        """
        host, block = builder.current(), _sizes("block", block, 1, MAX_BLOCK)
        host.state[KernelCall].pop(self, None)
        kernel, _ = self._traced(host, block, value_attrs)
        operands = [number._ir() for number in (*block, _shared_bytes(SharedMemory.of(kernel), smem))]
        return Int32(Int64(*host.op("fly.resident_blocks", operands, ["i64"], {"kernel": kernel.name})))

    def _traced(self, host: Function, block: list[Any], value_attrs: Hints | None) -> tuple[Function, list[Value]]:
        hints = {
            "nvvm.maxnreg": host.trace.hints.get("maxnreg"),
            "rocdl.waves_per_eu": host.trace.hints.get("waves_per_eu"),
        }
        hints |= self._hints | (value_attrs or {})
        attributes: dict[str, Any] = {
            _LAUNCH_BOUNDS[key]: int(value) for key, value in hints.items() if key in _LAUNCH_BOUNDS and value
        }
        if size := self._block_size(block):
            attributes["fly.block"] = size
        if (key := tuple(attributes.items())) not in self._traces:
            self._traces[key] = self._trace(host, attributes)
        return self._traces[key]

    def _block_size(self, block: list[Any]) -> tuple[int, ...] | None:
        size: Any = self._kernel._known_block_size and tuple(self._kernel._known_block_size)
        if all(extent.is_static() for extent in block):
            if size not in (None, tuple(map(int, block))):
                raise ValueError(
                    f"the kernel is declared with known_block_size={size}, but the block is {tuple(map(int, block))}"
                )
            size = tuple(map(int, block))
        elif size:
            same = (block[0] == size[0]) & (block[1] == size[1]) & (block[2] == size[2])
            same.require(
                f"the kernel is declared with known_block_size={size}, but the block is ({{}}, {{}}, {{}})", *block
            )
        if size and math.prod(size) > MAX_BLOCK_THREADS:
            raise ValueError(f"a block has at most {MAX_BLOCK_THREADS} threads, got {size}")
        return size

    def _trace(self, host: Function, attributes: dict[str, Any]) -> tuple[Function, list[Value]]:
        """The traced kernel, and the host's values for its parameters."""
        decorated, arguments = self._kernel, []

        def collect(leaf: Leaf) -> Any:
            if getattr(leaf, "address_space", None) is AddressSpace.Register:
                raise TypeError("a register tensor cannot be passed to a kernel; pass its .load() instead")
            if not leaf.is_static():
                arguments.append(leaf._ir())
            return leaf

        given = dict(self._bound.arguments)
        for name, value in given.items():
            if isinstance(kind := decorated._kinds[name], NumericMeta) and isinstance(value, int | float):
                given[name] = kind(value)
                if kind.is_integer and kind is not Boolean and given[name].value != value:
                    error = OverflowError if isinstance(value, int) else ValueError
                    raise error(f"argument {name!r} of {decorated.__name__}: {value} does not fit {kind.__name__}")
        map_leaves(given, collect)
        if (nbytes := sum(map(_parameter_bytes, arguments))) > MAX_PARAMETER_BYTES:
            raise CompileError(
                f"a kernel's arguments take at most {MAX_PARAMETER_BYTES} bytes, but these take {nbytes}"
            )
        types = (value.type for value in arguments)
        with host.trace.function(_symbol(decorated._func.__name__), True, decorated._source.site) as kernel:
            kernel.attributes.update(attributes)
            with host.trace.at(decorated._source.site):
                seen = map_leaves(
                    given, lambda x: x if x.is_static() else x._holding(kernel.parameter(next(types)), (x,))
                )
            bound = inspect.BoundArguments(self._bound.signature, seen)
            if decorated._source.rewritten()(*bound.args, **bound.kwargs) is not None:
                raise TypeError(f"the kernel {decorated.__name__} cannot return a value: store it to a tensor")
        return kernel, arguments


def _symbol(name: str) -> str:
    """The name that profilers show: as given, unless PTX would refuse it or has another use for it."""
    symbol = re.sub(r"\W", "_", name, flags=re.ASCII)[:_MAX_NAME]
    return symbol if re.match("_?[A-Za-z]", symbol) and symbol not in _RESERVED else f"kernel_{symbol}"


def _parameter_bytes(value: Value) -> int:
    return TENSOR_MAP_BYTES if value.type == TENSOR_MAP else 8 * (unshaped(value.type)[1] or 1)


def _sizes(what: str, given: Sizes, least: int, limits: tuple[int, ...]) -> list[Any]:
    """Three ``Int64`` values. The static ones are checked now, and the others at each launch."""
    given = given.tree if isinstance(given, IntTuple) else given
    listed: list[Any] = list(given) if isinstance(given, list | tuple) else [given]
    if not 1 <= len(listed) <= 3 or not all(literal_type(size).is_integer for size in listed):
        raise ValueError(f"{what} is one to three integers, got {given!r}")
    sizes = [Int64(size) for size in (*listed, 1, 1)[:3]]
    for size, axis, limit in zip(sizes, "xyz", limits, strict=True):
        if size.is_static() and not least <= int(size) <= limit:
            raise ValueError(f"{what}.{axis} must be in {least}..{limit}, got {int(size)}")
    return sizes


def _cluster(given: Sizes | None) -> tuple[int, ...]:
    sizes = () if given is None else tuple(map(int, _sizes("cluster", given, 1, (MAX_CLUSTER_BLOCKS,) * 3)))
    if math.prod(sizes) > MAX_CLUSTER_BLOCKS:
        raise ValueError(f"a cluster has at most {MAX_CLUSTER_BLOCKS} blocks, got {sizes}")
    return sizes


def _shared_bytes(memory: SharedMemory, smem: IntLike | None) -> Any:
    dynamic = Int64(memory.least_dynamic_bytes if smem is None else smem)
    enough, message = (
        dynamic >= memory.least_dynamic_bytes,
        f"smem must be at least {memory.least_dynamic_bytes} bytes, got {{}}",
    )
    if enough.is_static() and not enough:
        raise ValueError(message.format(int(dynamic)))
    enough.require(message, dynamic)
    total = (dynamic > 0).select(dynamic + memory.dynamic_offset, memory.static_bytes)
    target = builder.current().trace.target
    if total.is_static() and int(total) > target.max_shared_bytes:
        raise CompileError(
            f"a block has at most {target.max_shared_bytes} bytes of shared memory on {target.arch}, but "
            f"this asks for {int(total)}"
        )
    return total


def check_launched(host: Function) -> None:
    for call, site in host.state.get(KernelCall, {}).items():
        raise CompileError(
            f"{site}: the kernel {call._kernel.__name__} is called but never launched; add .launch(grid=..., block=...)"
        )


@overload
def kernel(
    func: Callable[..., None], *, name: str | None = None, known_block_size: Sequence[int] | None = None
) -> KernelFunction: ...
@overload
def kernel(
    func: None = None, *, name: str | None = None, known_block_size: Sequence[int] | None = None
) -> Callable[[Callable[..., None]], KernelFunction]: ...
def kernel(
    func: Callable[..., None] | None = None, *, name: str | None = None, known_block_size: Sequence[int] | None = None
) -> Any:
    """Declare a kernel, which is the function that each GPU thread runs.

    A :func:`jit` function launches it with ``kernel(args).launch(grid=..., block=...)``. Its arguments may be any
    traced values, and containers of them. What is static on the host stays static in the kernel. It returns nothing.

    Args:
        func: the function.
        name: the kernel's symbol, which profilers show. By default it is the function's name.
        known_block_size: ``(x, y, z)``, which every launch must match. A launch with a static block needs none.

    Returns:
        A :class:`KernelFunction`.

    Raises:
        ValueError: if ``known_block_size`` is not three positive ints.
        TypeError: if ``name`` is not a string.

    Example:
        >>> @flyc.kernel
        ... def add_kernel(a, b, out):
        ...     i = 128 * fx.block_idx.x + fx.thread_idx.x
        ...     if i < fx.size(out):
        ...         out[i] = a[i] + b[i]
        >>> @flyc.jit
        ... def add(a, b, out):
        ...     add_kernel(a, b, out).launch(grid=fx.ceil_div(fx.size(out), 128), block=128)
        >>> add(torch.arange(3.0), torch.ones(3), out := torch.empty(3))
        >>> out
        tensor([1., 2., 3.])
    """
    if func is None:
        return functools.partial(kernel, name=name, known_block_size=known_block_size)
    return KernelFunction(func, name, known_block_size)
