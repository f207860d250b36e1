"""Atomics and fences, on global and shared memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..ir import builder
from ..ir.builder import Value
from ..isa.atomic import Atomic, AtomicLoad, AtomicStore, Fence, VectorAdd
from . import arith
from .control import repeat_until
from .enum import AddressSpace, AtomicOp, MemoryOrder, SyncScope
from .memory.pointer import Pointer, as_pointer, recast_iter
from .numeric import SIGNED, BFloat16, Float16, Float32, Int32, Numeric, NumericMeta, Operand, V
from .vector import Vector, concatenate

__all__ = ["atomic_add", "atomic_cas", "atomic_load", "atomic_rmw", "atomic_store", "fence"]

_Order = MemoryOrder | str
_Scalar = Numeric | float

_NAMES = {AtomicOp.Inc: "uinc_wrap", AtomicOp.Dec: "udec_wrap", AtomicOp.Exchange: "xchg"}


def _address(pointer: Pointer, what: str) -> Value:
    dtype = as_pointer(pointer, what).dtype
    if pointer.address_space == AddressSpace.Register:
        raise ValueError(f"{what} needs global or shared memory, got {pointer}")
    if dtype.width not in ((16, 32, 64) if dtype.is_float else (32, 64)):
        raise TypeError(f"{what} takes 32- and 64-bit integers, and floats of 16 bits or more; got {dtype.__name__}")
    return pointer._address(dtype.width // 8)


def _ordering(ordering: _Order, syncscope: str, *allowed: MemoryOrder) -> str:
    """Sequential consistency is a fence, then the strongest ordering that the access has."""
    ordering = MemoryOrder(ordering)
    if ordering == MemoryOrder.SeqCst:
        fence(ordering, syncscope)
        return allowed[-1].value
    if ordering not in (MemoryOrder.Relaxed, *allowed):
        raise ValueError(f"this access cannot have the ordering {ordering.name}")
    return ordering.value


def _bits(pointer: Pointer, value: _Scalar) -> Any:
    return pointer.dtype(value).bitcast(SIGNED[pointer.dtype.width])


_EITHER_WAY = (MemoryOrder.Acquire, MemoryOrder.Release, MemoryOrder.AcqRel)


def _by_retrying(op: AtomicOp, dtype: NumericMeta) -> Callable[[Numeric, Numeric], Numeric] | None:
    """The operation as a function, if the target has no instruction for it."""
    if dtype.is_float and op in (AtomicOp.Max, AtomicOp.Min):
        return functools.partial(arith.maxnumf if op == AtomicOp.Max else arith.minnumf, fastmath="none")
    if op == AtomicOp.Add and dtype is BFloat16 and not builder.current().trace.target.has("bf16_atomic_add"):
        return functools.partial(arith.addf, fastmath="none")
    return (lambda _, new: new) if op == AtomicOp.Exchange and dtype.width == 16 else None


def _widest_add(pointer: Pointer) -> int:
    """The most bytes that one access can add here, or 0 if it takes one for each element."""
    target = builder.current().trace.target
    if pointer.dtype not in (Float32, Float16, BFloat16):
        return 0
    is_wide = target.has("vector_atomic_add") and pointer.address_space != AddressSpace.Shared
    return min(16 if is_wide else 4, pointer.alignment)


def _add_vector(pointer: Pointer, value: Vector, ordering: _Order, syncscope: str, returns: bool) -> Vector | None:
    target, dtype = builder.current().trace.target, pointer.dtype
    # In shared memory the assembler makes the same loop, but CUDA 13.0's adds the wrong halves of a 64-bit register.
    is_emulated = dtype.width == 16 and pointer.address_space == AddressSpace.Shared
    if not target.is_amd and (is_emulated or (dtype is BFloat16 and not target.has("bf16_atomic_add"))):

        def add(old: Numeric) -> Numeric:
            return arith.addf(Vector.from_elements([old]).bitcast(dtype), value, fastmath="none").bitcast(Int32)[0]

        old = _retry(recast_iter(Int32, pointer), add, ordering, syncscope)
        return Vector.from_elements([old]).bitcast(dtype)
    address = pointer._address(len(value) * dtype.width // 8)
    ordering = _ordering(ordering, syncscope, *_EITHER_WAY)
    returns = returns or ordering not in ("relaxed", "release")
    held = VectorAdd(ordering, syncscope, dtype._mlir, len(value), returns)(address, value._ir())
    return Vector(held[0], None, dtype) if held else None


def _modify_lanes(
    op: AtomicOp, pointer: Pointer, value: Vector, ordering: _Order, syncscope: str, returns: bool
) -> Vector | None:
    """Lane ``i`` goes to ``pointer[i]``, in as few accesses as the target and the known alignment allow."""
    _address(pointer, "an atomic")
    value, olds, done = value.to(pointer.dtype), [], 0
    while done < len(value):
        here = pointer + done
        most = min(_widest_add(here) * 8 // value.dtype.width, len(value) - done) if op == AtomicOp.Add else 1
        count = 1 << max(most, 1).bit_length() - 1
        if count > 1:
            olds.append(_add_vector(here, value[done : done + count], ordering, syncscope, returns))
        else:
            old = modify(op, here, value[done], ordering, syncscope, returns)
            olds.append(Vector.from_elements([old]) if returns else None)
        done += count
    return concatenate([old for old in olds if old is not None]).reshape(value.shape) if returns else None


def _retry(pointer: Pointer, update: Callable[[Numeric], Numeric], ordering: _Order, syncscope: str) -> Numeric:
    """Set the element to ``update(element)`` by compare-and-swap, and return what it held."""

    def attempt(old: Numeric) -> tuple[Numeric, Numeric]:
        seen = atomic_cas(pointer, old, update(old), ordering=ordering, syncscope=syncscope)
        return seen, _bits(pointer, seen) == _bits(pointer, old)

    return repeat_until(attempt, atomic_load(pointer, syncscope=syncscope))


def modify(
    op: AtomicOp, pointer: Pointer, value: Operand | float, ordering: _Order, syncscope: str, returns: bool
) -> Any:
    if isinstance(value, Vector):
        return _modify_lanes(AtomicOp(op), pointer, value, ordering, syncscope, returns)
    op, address, dtype = AtomicOp(op), _address(pointer, "an atomic"), pointer.dtype
    name, operand = _NAMES.get(op, op.name.lower()), dtype(value)
    combine = _by_retrying(op, dtype)
    if combine:
        return _retry(pointer, lambda old: combine(old, operand), ordering, syncscope)
    if dtype.is_float and op not in (AtomicOp.Add, AtomicOp.Exchange):
        raise TypeError(f"the atomics on floats are Add, Max, Min and Exchange; got {op.name} on {dtype.__name__}")
    if op in (AtomicOp.Inc, AtomicOp.Dec) and dtype.width != 32:
        raise TypeError(f"the atomic {op.name} takes 32-bit integers, got {dtype.__name__}")
    if op == AtomicOp.Exchange:
        operand = _bits(pointer, operand)
    elif dtype.is_float or (name in ("max", "min") and not dtype.signed):
        name = ("f" if dtype.is_float else "u") + name
    ordering = _ordering(ordering, syncscope, *_EITHER_WAY)
    returns = returns or op == AtomicOp.Exchange or ordering not in ("relaxed", "release")
    old = Atomic(ordering, syncscope, name, operand.dtype._mlir, returns)(address, operand._ir())
    return operand.dtype(*old).bitcast(dtype) if old else None


def atomic_rmw(
    op: AtomicOp,
    pointer: Pointer,
    value: V | _Scalar,
    *,
    ordering: _Order = "relaxed",
    syncscope: str = SyncScope.System,
) -> V:
    """Set the element at ``pointer`` to ``op(element, value)`` in one step.

    Float ``Max`` and ``Min`` ignore a NaN. On NVIDIA, a ``Float32`` add to global memory flushes subnormals to zero.

    Args:
        op: what to do. Floats take ``Add``, ``Max``, ``Min`` and ``Exchange``, and ``Inc`` and ``Dec`` take 32-bit
            integers.
        pointer: to global or shared memory. Its type is an integer of 32 or 64 bits, or a float of 16 bits or more.
        value: a scalar, or a vector, which updates consecutive elements, each atomically on its own. Floats are added
            several at a time where the target can, if the pointer is known to be aligned.
        ordering: a :class:`MemoryOrder` or its name.
        syncscope: a :class:`SyncScope` that takes in every thread which uses the element.

    Returns:
        What the element, or the elements, held before.

    Raises:
        TypeError: if ``op`` does not take the pointer's type.
        ValueError: if the pointer is to registers, or ``ordering`` or ``syncscope`` is unknown.

    Example:
        >>> @flyc.kernel
        ... def largest_kernel(x, out):
        ...     fx.atomic_rmw(fx.AtomicOp.Max, fx.get_iter(out), x[fx.thread_idx.x])
        >>> @flyc.jit
        ... def largest(x, out):
        ...     largest_kernel(x, out).launch(block=fx.size(x))
        >>> largest(torch.tensor([3, 9, 4]), out := torch.tensor([0]))
        >>> out
        tensor([9])
    """
    return modify(op, pointer, value, ordering, syncscope, returns=True)


def atomic_add(
    pointer: Pointer, value: V | _Scalar, *, ordering: _Order = "relaxed", syncscope: str = SyncScope.System
) -> V:
    """Add ``value`` to the element at ``pointer`` in one step.

    It is :func:`atomic_rmw` with ``AtomicOp.Add``, and has the same ``ordering``, ``syncscope`` and errors.

    Returns:
        What the element held before, or for a vector what the elements held.

    Example:
        >>> @flyc.kernel
        ... def histogram_kernel(values, counts):
        ...     fx.atomic_add(fx.get_iter(counts) + values[fx.thread_idx.x], 1)
        >>> @flyc.jit
        ... def histogram(values, counts):
        ...     histogram_kernel(values, counts).launch(block=fx.size(values))
        >>> histogram(torch.tensor([2, 0, 2, 2]), counts := torch.zeros(3, dtype=torch.int32))
        >>> counts.tolist()
        [1, 0, 3]
    """
    return modify(AtomicOp.Add, pointer, value, ordering, syncscope, returns=True)


def atomic_cas(
    pointer: Pointer,
    expected: _Scalar,
    desired: _Scalar,
    *,
    ordering: _Order = "relaxed",
    syncscope: str = SyncScope.System,
) -> Numeric:
    """Compare and swap: set the element to ``desired`` if it has the bits of ``expected``.

    ``pointer``, ``ordering``, ``syncscope`` and the errors are as for :func:`atomic_rmw`.

    Returns:
        What the element held before. The swap took place if that has the bits of ``expected``.
    """
    address, old, new = _address(pointer, "atomic_cas"), _bits(pointer, expected), _bits(pointer, desired)
    instruction = Atomic(_ordering(ordering, syncscope, *_EITHER_WAY), syncscope, "cas", old.dtype._mlir, True)
    return old.dtype(*instruction(address, old._ir(), new._ir())).bitcast(pointer.dtype)


def atomic_load(pointer: Pointer, *, ordering: _Order = "relaxed", syncscope: str = SyncScope.System) -> Numeric:
    """The element at ``pointer``, which other threads may be writing.

    ``ordering`` and ``syncscope`` are as for :func:`atomic_rmw`.

    Returns:
        A scalar of the pointer's type.

    Raises:
        TypeError: if the pointer's type is not one that :func:`atomic_rmw` takes.
        ValueError: if ``ordering`` is ``"release"`` or ``"acq_rel"``.
    """
    address, bits = _address(pointer, "atomic_load"), pointer.dtype.width
    instruction = AtomicLoad(_ordering(ordering, syncscope, MemoryOrder.Acquire), syncscope, bits)
    return SIGNED[bits](*instruction(address)).bitcast(pointer.dtype)


def atomic_store(
    pointer: Pointer, value: _Scalar, *, ordering: _Order = "relaxed", syncscope: str = SyncScope.System
) -> None:
    """Write ``value`` at ``pointer``, which other threads may be reading.

    ``ordering`` and ``syncscope`` are as for :func:`atomic_rmw`.

    Raises:
        TypeError: if the pointer's type is not one that :func:`atomic_rmw` takes.
        ValueError: if ``ordering`` is ``"acquire"`` or ``"acq_rel"``.
    """
    address = _address(pointer, "atomic_store")
    AtomicStore(_ordering(ordering, syncscope, MemoryOrder.Release), syncscope)(address, _bits(pointer, value)._ir())


def fence(ordering: _Order = "acq_rel", syncscope: str = SyncScope.System) -> None:
    """Order this thread's memory accesses, as seen by the threads in ``syncscope``.

    Raises:
        ValueError: if ``ordering`` is ``"relaxed"``.
    """
    if MemoryOrder(ordering) == MemoryOrder.Relaxed:
        raise ValueError("a relaxed fence would order nothing")
    Fence(MemoryOrder(ordering).value, syncscope)()
