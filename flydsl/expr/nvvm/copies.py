"""The copy atoms of Ampere: ``cp.async`` and ``ldmatrix``, and Hopper's ``stmatrix``."""

from __future__ import annotations

from typing import Any

from ...ir.builder import Value
from ...isa import cp_async, matrix
from ...layout import Layout, recast_layout
from ..atoms.copy_atom import CopyOp, check_no_conversion
from ..enum import AddressSpace
from ..memory.pointer import Pointer
from ..memory.tensor import Tensor
from ..numeric import Boolean, Int32
from ..vector import Vector
from .operands import address_in, static_count, words

__all__ = ["CpAsync", "LdMatrix", "StMatrix", "cp_async_commit", "cp_async_wait", "prefetch"]


class CpAsync(CopyOp):
    """``cp.async``: an asynchronous copy from global to shared memory, for :func:`~flydsl.expr.make_copy_atom`.

    Two keywords of :func:`~flydsl.expr.copy` set its state. ``src_bytes=n`` reads only so many bytes and fills the rest
    with zeros, and ``evict_first=True`` marks data that is read once.

    Args:
        bit_size: 32, 64 or 128, for each thread.
        zero_fill: whether a false predicate writes zeros instead of skipping the copy.

    Raises:
        ValueError: for another size.

    Example:
        >>> @flyc.kernel
        ... def load_kernel(x):
        ...     tile = fx.make_smem_tensor(4, fx.Float32)
        ...     fx.copy(fx.make_copy_atom(CpAsync(128), fx.Float32), fx.local_tile(x, 4, 1), tile)
        ...     cp_async_commit()
        ...     cp_async_wait(0)
        ...     fx.printf("{}", tile.load())
        >>> @flyc.jit
        ... def load(x):
        ...     load_kernel(x).launch()
        >>> load(torch.arange(8.0))
        [4.00, 5.00, 6.00, 7.00]
    """

    fields = ("src_bytes", "evict_first")

    def __init__(self, bit_size: int = 128, zero_fill: bool = False) -> None:
        if bit_size not in (32, 64, 128):
            raise ValueError(f"cp.async moves 32, 64 or 128 bits, got {bit_size!r}")
        self.bit_size, self.zero_fill = bit_size, zero_fill

    def call(self, src: Tensor, dst: Tensor, pred: Boolean | None, **state: Any) -> None:
        if pred is not None and self.zero_fill:
            state["src_bytes"] = pred.select(state.get("src_bytes", self.bit_size // 8), 0)
            pred = None
        super().call(src, dst, pred, **state)

    def move(self, src: Tensor, dst: Tensor, **state: Any) -> None:
        check_no_conversion(self, src, dst)
        target = address_in(AddressSpace.Shared, dst._pointer_at(), self)
        source = address_in(AddressSpace.Global, src._pointer_at(), self)
        read = Int32(state.get("src_bytes", self.bit_size // 8))
        cp_async.CpAsync(self.bit_size // 8, bool(state.get("evict_first")))(target, source, read._ir())


def prefetch(pointer: Pointer) -> None:
    """Start bringing the 128-byte line of global memory at ``pointer`` into L2. The address need not be valid.

    Raises:
        TypeError: if the pointer is to any other memory.
    """
    cp_async.Prefetch()(address_in(AddressSpace.Global, pointer, "prefetch"))


def cp_async_commit() -> None:
    """Close the group of :class:`CpAsync` copies that this thread has issued since the last one."""
    cp_async.CpAsyncCommit()()


def cp_async_wait(pending: int = 0) -> None:
    """Wait until at most ``pending`` of this thread's groups are in flight. Others' copies need a barrier too.

    Raises:
        ValueError: if ``pending`` is not a static int from 0 to 63.
    """
    cp_async.CpAsyncWait(static_count(pending, "pending", range(64)))()


class _MatrixCopy(CopyOp):
    threads, structured = 32, True

    def __init__(self, count: int = 4, transpose: bool = False) -> None:
        if count not in (1, 2, 4):
            raise ValueError(f"{type(self).__name__} moves 1, 2 or 4 matrices, got {count!r}")
        self.count, self.transpose = count, bool(transpose)

    bit_size = property(lambda self: 32 * self.count, doc="The bits that each thread moves.")

    def _sides(self, val_bits: int) -> tuple[Layout, Layout]:
        """The layouts of memory and of the registers. A lane names a row of 128 bits, and holds 32 of each matrix."""
        if val_bits > 32 or (self.transpose and val_bits > 16):
            raise ValueError(f"{self} would split values of {val_bits} bits")
        rows = Layout(((8 * self.count, 4 // self.count), 128), ((128, 0), 1))
        held = Layout((32, (32, self.count)), (32, (1, 1024)))
        if self.transpose:
            held = Layout(((4, 8), (16, 2, self.count)), ((256, 16), (1, 128, 1024)))
        return recast_layout(rows, 1, val_bits), recast_layout(held, 1, val_bits)

    def _row(self, tensor: Tensor) -> Value:
        if tensor._run() * tensor.dtype.width % 128:
            raise ValueError(
                f"{self} needs rows of 16 contiguous bytes in shared memory, but this thread's is {tensor}"
            )
        return address_in(AddressSpace.Shared, tensor._pointer_at(), self)


class LdMatrix(_MatrixCopy):
    """``ldmatrix``: a warp loads matrices of 8 rows of 16 bytes from shared memory into MMA fragments.

    Build its tiled copy from the MMA that it serves, with :func:`~flydsl.expr.make_tiled_copy_A` or ``_B``.

    Args:
        count: 1, 2 or 4 matrices. Each gives a thread one register.
        transpose: for 16-bit tiles that are contiguous along M or N.

    Raises:
        ValueError: for another count.

    Example:
        >>> @flyc.kernel
        ... def load_kernel(out):
        ...     lane, tile = fx.thread_idx.x, fx.make_smem_tensor(fx.make_layout((16, 16), (16, 1)), fx.Float16)
        ...     for i in range(lane, 256, 32):
        ...         tile[i // 16, i % 16] = i
        ...     fx.barrier()
        ...     mma = fx.make_tiled_mma(fx.make_mma_atom(MmaSync(fx.Float16)), fx.make_layout((1, 1, 1)))
        ...     copy = fx.make_tiled_copy_A(fx.make_copy_atom(LdMatrix(4), fx.Float16), mma).get_slice(lane)
        ...     fragment = mma.make_fragment_A(tile)
        ...     fx.copy(copy, copy.partition_S(tile), copy.retile(fragment))
        ...     for i in fx.range_constexpr(8):
        ...         out[lane, i] = fragment[i]
        >>> @flyc.jit
        ... def load(out):
        ...     load_kernel(out).launch(block=32)
        >>> load(out := torch.empty(32, 8, dtype=torch.int32))
        >>> out[0].tolist()  # lane 0 has pairs from rows 0 and 8
        [0, 1, 128, 129, 8, 9, 136, 137]
    """

    def layouts(self, val_bits: int) -> tuple[Layout, Layout, Layout]:
        rows, held = self._sides(val_bits)
        return rows, held, held

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        check_no_conversion(self, src, dst)
        loaded = matrix.LoadMatrix(self.count, self.transpose)(self._row(src))
        dst.store(Vector.from_elements(map(Int32, loaded)).bitcast(dst.dtype))


class StMatrix(_MatrixCopy):
    """``stmatrix``: a warp stores MMA fragments to shared memory, as matrices of 8 rows of 16 bytes.

    It is the reverse of :class:`LdMatrix`, and has the same ``count`` and ``transpose``.

    Raises:
        ValueError: if ``count`` is not 1, 2 or 4.
    """

    def layouts(self, val_bits: int) -> tuple[Layout, Layout, Layout]:
        rows, held = self._sides(val_bits)
        return held, rows, held

    def move(self, src: Tensor, dst: Tensor, **state: object) -> None:
        check_no_conversion(self, src, dst)
        matrix.StoreMatrix(self.count, self.transpose)(self._row(dst), *words(src))
