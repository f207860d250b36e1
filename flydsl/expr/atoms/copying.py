"""``copy``, ``gather`` and ``scatter``: an atom unrolled over tensors."""

from __future__ import annotations

from typing import Any

from ...layout import IntTupleLike, Layout, coalesce, get_, group, size
from ...layout.view import outer_layout
from ..control import when
from ..memory.pointer import Pointer, as_pointer, recast_iter
from ..memory.tensor import Tensor, as_tensor
from ..numeric import Boolean, Integer, Uint8
from ..vector import Vector
from .copy_atom import CopyAtom
from .tiled_copy import TiledCopy

__all__ = ["copy", "copy_atom_call", "gather", "scatter"]


def _atom(copy_atom: CopyAtom | TiledCopy, what: str) -> CopyAtom:
    atom = copy_atom._atom if isinstance(copy_atom, TiledCopy) else copy_atom
    if not isinstance(atom, CopyAtom):
        raise TypeError(f"{what} needs a CopyAtom or a TiledCopy first, got {copy_atom!r}")
    return atom


def _call(atom: CopyAtom, src: Tensor, dst: Tensor, flag: Boolean | None) -> None:
    atom._op.call(src, dst, flag, **atom._state)


def copy_atom_call(copy_atom: CopyAtom, src: Tensor, dst: Tensor, *, pred: Tensor | None = None) -> None:
    """One instruction, from each operand's first element on. If ``pred[0]`` is false, nothing is read or written."""
    flag = None if pred is None else as_tensor(pred, "pred")[0]
    _call(_atom(copy_atom, "copy_atom_call"), as_tensor(src, "a copy"), as_tensor(dst, "a copy"), flag)


def copy(
    copy_atom: CopyAtom | TiledCopy, src: Tensor, dst: Tensor, *, pred: Tensor | None = None, **state: object
) -> None:
    """Copy ``src`` to ``dst``, with one call of the atom for each group of values in their first mode.

    It unrolls over all modes but the first, and then within the first in the same way. An operand of one mode is one
    call of the atom, **whatever its extent and stride**. A copy never converts, so for that write
    ``dst.store(src.load())``.

    Args:
        copy_atom: an atom, or a tiled copy. Given a tiled copy, this checks that the values of each call are neighbours
            in memory.
        src, dst: one thread's tensors, of the shape ``((AtomV, RestV), Rest...)`` that partitioning gives.
        pred: a ``Boolean`` tensor with a flag for each call, of the shape ``(RestV, Rest...)`` or ``(Rest...)``. Where
            a flag is false, nothing is read or written.
        state: sets the atom's state for this copy, as ``mbarrier=`` does for TMA.

    Raises:
        TypeError: if the two types differ, unless one is an integer of the other's width.
        ValueError: if the shapes do not match, or the values of a call are not neighbours.
        IndexError: if a call of the atom would pass the end of a register tensor.

    Example:
        >>> @flyc.kernel
        ... def copy_kernel(src, dst):
        ...     atom = fx.make_copy_atom(fx.UniversalCopy128b(), fx.Float32)
        ...     tiled = fx.make_tiled_copy_tv(atom, fx.make_layout((4, 2), (2, 1)), fx.make_layout((1, 4)))
        ...     mine = tiled.get_slice(fx.thread_idx.x)
        ...     gS, gD = (fx.local_tile(x, (8, 8), (fx.block_idx.x, 0)) for x in (src, dst))
        ...     fx.copy(tiled, mine.partition_S(gS), mine.partition_D(gD))
        >>> @flyc.jit
        ... def copy(src, dst):
        ...     copy_kernel(src, dst).launch(grid=2, block=8)
        >>> copy(src := torch.randn(16, 8), dst := torch.empty(16, 8))
        >>> torch.equal(src, dst)
        True
    """
    atom, src, dst = _atom(copy_atom, "copy").set_value(state), as_tensor(src, "copy"), as_tensor(dst, "copy")
    if isinstance(copy_atom, TiledCopy) and not atom._op.structured:
        for operand in (src, dst):
            _check_contiguous(atom, operand)
    _unroll(atom, src, dst, None if pred is None else as_tensor(pred, "pred"))


def _check_contiguous(atom: CopyAtom, operand: Tensor) -> None:
    """A partition names the elements of each call, but the instruction moves those that follow the first in memory."""
    call = outer_layout(operand)
    while not call.shape.is_leaf and not (call.is_static_shape and size(call) == atom._values):
        call = call[0]
    if atom._values == 1 or not call.is_static_shape or size(call) != atom._values:
        return
    message = f"{atom._op} moves {atom._values} neighbours in memory, but in this operand they are"
    stride = coalesce(call).stride_tree
    if isinstance(stride, Integer):
        (stride == 1).require(message + " {} apart", stride)
    elif stride != 1:
        raise ValueError(f"{message} laid out as {call.text}: {operand}; use a narrower atom or other values")


def _same_size(a: Tensor | IntTupleLike, b: Tensor | IntTupleLike) -> bool:
    """Whether the sizes are known, while tracing, to be equal."""
    return (size(a) == size(b)) is True


def _unwrapped(tensor: Tensor) -> Tensor:
    while type(tensor.layout.shape_tree) is tuple and tensor.layout.rank == 1:
        tensor = get_(tensor, 0)
    return tensor


def _unroll(atom: CopyAtom, src: Tensor, dst: Tensor, pred: Tensor | None) -> None:
    src, dst = _unwrapped(src), _unwrapped(dst)
    rank, sizes = src.layout.rank, [size(tensor).tree for tensor in (src, dst) if tensor.layout.is_static_shape]
    per_call = [int(size(side[1])) for side in (atom.layout_src_tv, atom.layout_dst_tv)]
    if sizes == per_call and (atom._op.structured or src._run() == dst._run() == atom._values):
        return _call(atom, src, dst, None if pred is None else pred[0])
    if rank != dst.layout.rank:
        raise ValueError(f"copy needs operands of equal rank, got {src} and {dst}")
    if rank == 1:
        if atom._op.structured or (len(set(sizes)) > 1 and min(sizes) > 1):
            raise ValueError(
                f"one call of {atom._op} reads {per_call[0]} values and writes {per_call[1]}, "
                f"but the operands are {src} and {dst}"
            )
        return _call(atom, src, dst, None if pred is None else pred[0])
    sources, targets = group(src, 1, rank), group(dst, 1, rank)
    count = get_(sources, 1)._count("copy, beyond the first mode,")
    if not all(map(_same_size, list(src.shape)[1:], list(dst.shape)[1:])):
        raise ValueError(f"copy needs operands whose modes have equal sizes, got {src} and {dst}")
    for i, flags in enumerate(_split_flags(pred, src, count)):
        _unroll(atom, sources[None, i], targets[None, i], flags)


def _split_flags(pred: Tensor | None, operand: Tensor, count: int) -> list[Any]:
    """The part of ``pred`` for each of the ``count`` slices of an operand."""
    if pred is None or _same_size(pred, 1):
        return [pred] * count
    rank = operand.layout.rank
    if pred.layout.rank == rank and _same_size(group(pred, 1, rank).shape[1], count):
        return [group(pred, 1, rank)[None, i] for i in range(count)]
    if not _same_size(pred, count):
        raise ValueError(f"pred needs one flag for each call of the atom, but is {pred} for the operand {operand}")
    return [Tensor(pred._pointer_at(i), Layout(1, 0)) for i in range(count)]


def _indexed(
    what: str, copy_atom: CopyAtom | TiledCopy, base: Pointer, offsets: Tensor, data: Tensor, pred: Tensor | None
) -> None:
    atom, base = _atom(copy_atom, what), as_pointer(base, f"{what}'s base_iter")
    count, values = as_tensor(offsets, what)._count(what), atom._values
    if as_tensor(data, what)._count(what) != count * values:
        raise ValueError(f"{what} moves {values} values for each of {count} offsets, but the data is {data}")
    if pred is not None and as_tensor(pred, "pred")._count(what) != count:
        raise ValueError(f"{what} needs a flag for each of {count} offsets, got {pred}")
    _check_contiguous(atom, data)
    run = Layout(values, 1)
    for i in range(count):
        flag = None if pred is None else pred[i]
        with when(flag):  # the offset itself may be out of bounds
            near, far = Tensor(data._pointer_at(i * values), run), Tensor(base + offsets[i], run)
            _call(atom, *((far, near) if what == "gather" else (near, far)), None)
        if flag is not None and what == "gather" and getattr(atom._op, "zero_fill", False):
            with when(flag == 0):
                zeros = Vector.filled(atom._op.bit_size // 8, 0, Uint8)
                recast_iter(Uint8, data._pointer_at(i * values)).store(zeros)


def gather(
    copy_atom: CopyAtom, base_iter: Pointer, offset_tensor: Tensor, dst_tensor: Tensor, *, pred: Tensor | None = None
) -> None:
    """For each offset, read the values of one call of the atom from ``base_iter + offset``.

    Args:
        copy_atom: the atom.
        base_iter: the pointer that the offsets count from.
        offset_tensor: offsets in elements, of the shape ``(TV, Rest...)``.
        dst_tensor: where the values go, of the shape ``((AtomV, TV), Rest...)``.
        pred: a flag for each offset. Where it is false, not even the offset is read.

    Raises:
        ValueError: if the sizes do not match.

    Example:
        >>> @flyc.kernel
        ... def route_kernel(table, sources, targets, out):  # out[targets[i]] += table[sources[i]]
        ...     reads, writes = (fx.local_tile(x, 4, fx.thread_idx.x) for x in (sources, targets))
        ...     values = fx.make_rmem_tensor(((1, 4),), fx.Float32)  # one value for each of four offsets
        ...     load = fx.make_copy_atom(fx.UniversalCopy32b(), fx.Float32)
        ...     add = fx.make_copy_atom(fx.UniversalAtomicAdd(fx.Float32), fx.Float32)
        ...     fx.gather(load, fx.get_iter(table), reads, values)
        ...     fx.scatter(add, values, fx.get_iter(out), writes)
        >>> @flyc.jit
        ... def route(table, sources, targets, out):
        ...     route_kernel(table, sources, targets, out).launch(block=1)
        >>> table, out = torch.tensor([1.0, 10.0, 100.0]), torch.zeros(2)
        >>> route(table, torch.tensor([2, 0, 0, 1]), torch.tensor([0, 0, 1, 1]), out)
        >>> out.tolist()
        [101.0, 11.0]
    """
    _indexed("gather", copy_atom, base_iter, offset_tensor, dst_tensor, pred)


def scatter(
    copy_atom: CopyAtom, src_tensor: Tensor, base_iter: Pointer, offset_tensor: Tensor, *, pred: Tensor | None = None
) -> None:
    """The reverse of :func:`gather`. With an atomic atom it accumulates, and offsets may repeat.

    Args:
        copy_atom: the atom.
        src_tensor: the values, of the shape ``((AtomV, TV), Rest...)``.
        base_iter: the pointer that the offsets count from.
        offset_tensor: offsets in elements, of the shape ``(TV, Rest...)``.
        pred: a flag for each offset. Where it is false, nothing is written.

    Raises:
        ValueError: if the sizes do not match.
    """
    _indexed("scatter", copy_atom, base_iter, offset_tensor, src_tensor, pred)
