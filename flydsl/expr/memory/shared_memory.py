"""A block's shared memory: the static allocations come first, and the dynamic region follows them."""

from __future__ import annotations

from ...errors import CompileError
from ...ir import builder, types
from ...ir.target import SHARED_ALIGNMENT
from ...layout import ComposedLayout, IntTupleLike, Layout
from ..enum import AddressSpace
from ..numeric import Int8, NumericMeta, scalar_type
from .pointer import Pointer, checked_alignment, natural_alignment
from .tensor import Tensor, storage_bytes

__all__ = ["get_dyn_shared", "make_smem_tensor"]


class SharedMemory:
    """What one kernel has taken."""

    def __init__(self, function: builder.Function) -> None:
        self._function = function
        self.static_bytes = 0
        self.least_dynamic_bytes = 0  # what the launch must provide, and does by default

    @staticmethod
    def of(function: builder.Function) -> SharedMemory:
        return function.state.setdefault(SharedMemory, SharedMemory(function))

    @property
    def dynamic_offset(self) -> int:
        return -(-self.static_bytes // SHARED_ALIGNMENT) * SHARED_ALIGNMENT

    def reserve(self, nbytes: int, alignment: int, dtype: NumericMeta) -> Pointer:
        if checked_alignment(alignment) > SHARED_ALIGNMENT:
            raise ValueError(f"shared memory is aligned to at most {SHARED_ALIGNMENT} bytes, got {alignment}")
        offset, target = -(-self.static_bytes // alignment) * alignment, self._function.trace.target
        self.static_bytes = offset + nbytes
        if self.static_bytes > target.max_shared_bytes:
            raise CompileError(
                f"a block has at most {target.max_shared_bytes} bytes of shared memory on {target.arch}, "
                f"but these {nbytes} bring it to {self.static_bytes}"
            )
        return self.at(offset, alignment, dtype)

    def at(self, offset: int, alignment: int, dtype: NumericMeta) -> Pointer:
        return Pointer(
            dtype, AddressSpace.Shared, builder.op("fly.shared_memory", (), types.SHARED, offset=offset), alignment
        )

    def dynamic(self, dtype: NumericMeta) -> Pointer:
        base = builder.op("fly.shared_memory", (), types.SHARED)
        self._function.later(lambda: self._function.amend(base, "offset", self.dynamic_offset))
        return Pointer(dtype, AddressSpace.Shared, base, SHARED_ALIGNMENT)


def _current() -> SharedMemory:
    return SharedMemory.of(builder.current_kernel("shared memory"))


def get_dyn_shared(dtype: NumericMeta | None = None) -> Pointer:
    """A pointer to the dynamic shared memory, whose size ``launch(smem=...)`` gives. It is aligned to 1024 bytes.

    Args:
        dtype: the type that it points to. By default it is ``Int8``.

    Returns:
        A pointer to its first byte, past all static allocations. :func:`make_view` makes a tensor of it.

    Example:
        >>> @flyc.kernel
        ... def reverse_kernel(x):
        ...     n, i = fx.size(x), fx.thread_idx.x
        ...     staged = fx.make_view(fx.get_dyn_shared(x.dtype), fx.make_layout(n))
        ...     staged[i] = x[i]
        ...     fx.barrier()
        ...     x[i] = staged[n - 1 - i]
        >>> @flyc.jit
        ... def reverse(x):
        ...     reverse_kernel(x).launch(block=fx.size(x), smem=4 * fx.size(x))
        >>> reverse(x := torch.arange(3.0))
        >>> x
        tensor([2., 1., 0.])
    """
    return _current().dynamic(scalar_type(dtype or Int8))


def make_smem_tensor(
    shape_or_layout: IntTupleLike | Layout | ComposedLayout, dtype: NumericMeta, alignment: int | None = None
) -> Tensor:
    """An uninitialised tensor in the block's shared memory. The launch accounts for its size by itself.

    Args:
        shape_or_layout: a static shape, which is laid out column-major, or a static layout, which may be swizzled.
        dtype: the type of the elements.
        alignment: in bytes. The default suits any instruction: 1024 under a swizzle, else 128, or 16 if the tensor is
            smaller than that.

    Returns:
        A tensor that every thread of the block sees.

    Raises:
        ValueError: if the layout is not static. For a run-time size, use :func:`get_dyn_shared`.
        CompileError: if the block would have more shared memory than the target allows.

    Example:
        >>> @flyc.kernel
        ... def transpose_kernel(x):
        ...     tile = fx.make_smem_tensor((2, 2), x.dtype)
        ...     i, j, _ = fx.thread_idx
        ...     tile[i, j] = x[i, j]
        ...     fx.barrier()
        ...     x[i, j] = tile[j, i]
        >>> @flyc.jit
        ... def transpose(x):
        ...     transpose_kernel(x).launch(block=(2, 2))
        >>> transpose(x := torch.tensor([[1, 2], [3, 4]]))
        >>> x.tolist()
        [[1, 3], [2, 4]]
    """
    layout, nbytes = storage_bytes(shape_or_layout, dtype)
    usual = SHARED_ALIGNMENT if isinstance(layout, ComposedLayout) else 128 if nbytes >= 128 else 16
    return Tensor(_current().reserve(nbytes, max(alignment or usual, natural_alignment(dtype)), dtype), layout)
