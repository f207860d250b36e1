"""Handing out memory while tracing."""

from __future__ import annotations

from ...ir import builder
from ...ir.target import SHARED_ALIGNMENT
from ...keywords import also_keyword
from ...layout import IntTuple
from ..numeric import Integer, Uint8
from .pointer import Pointer, checked_alignment, recast_iter
from .shared_memory import SharedMemory
from .storable import Array, Storage, dsl_align_of, dsl_size_of, round_up

__all__ = ["Arena", "SharedAllocator"]


class Arena:
    """A bump allocator over the memory at ``base_ptr``, which a subclass provides. Nothing is ever freed.

    Args:
        base_alignment: that of ``base_ptr``, in bytes.

    Raises:
        ValueError: if ``base_alignment`` is not a power of two.
    """

    DEFAULT_BASE_ALIGNMENT = 16
    """In bytes."""

    def __init__(self, base_alignment: int = DEFAULT_BASE_ALIGNMENT) -> None:
        self._base_alignment, self._end = checked_alignment(base_alignment), 0

    @property
    def base_ptr(self) -> Pointer:
        """The first byte. It must be aligned for everything that is allocated.

        Raises:
            NotImplementedError: unless a subclass defines it.
        """
        raise NotImplementedError(f"{type(self).__name__} must define base_ptr")

    @property
    def allocated_bytes(self) -> int:
        """The bytes handed out so far, with the padding between them."""
        return self._end

    @also_keyword(storable_or_int="storable_or_nbytes")
    def allocate(self, storable_or_nbytes: type | int | Integer | IntTuple, alignment: int | None = None) -> Storage:
        """Uninitialised ``Storage`` for a type, or for a number of bytes as an ``Array`` of ``Uint8``.

        ``storable_or_nbytes`` is the type or the number. ``alignment`` can only raise the type's own. A number of bytes
        has the arena's base alignment.

        Returns:
            A :class:`Storage`, whose :meth:`~Storage.peek` gives the value or the array.

        Raises:
            TypeError: if the type has no size in memory.
            ValueError: if the number is not static and positive, or ``alignment`` is not a power of two.
        """
        kind = storable_or_nbytes
        if isinstance(kind, int | Integer | IntTuple):
            kind = Array.__class_getitem__((Uint8, kind, self._base_alignment))
        storage, nbytes = Storage.__class_getitem__(kind), dsl_size_of(kind)
        alignment = max(dsl_align_of(kind), 1 if alignment is None else checked_alignment(alignment))
        offset = round_up(self._end, alignment)
        pointer = self._place(offset, nbytes, alignment)
        self._end = offset + nbytes
        return storage(pointer)

    def _place(self, offset: int, nbytes: int, alignment: int) -> Pointer:
        return (recast_iter(Uint8, self.base_ptr) + offset).aligned(alignment)


class SharedAllocator(Arena):
    """The allocator of a block's shared memory, for structs and arrays. A kernel has at most one.

    Args:
        base_alignment: the least alignment of a static allocation, in bytes.
        static: whether each allocation is reserved by itself, apart from the dynamic region. Otherwise allocations are
            carved from that region, which the launch then sizes unless ``smem=`` asks for more.

    Raises:
        RuntimeError: if the kernel has one already.

    Example:
        >>> @fx.struct
        ... class SharedStorage:
        ...     a: fx.Array[fx.Float16, 64 * 32]
        ...     b: fx.Array[fx.Float16, 64 * 32]
        >>> @flyc.kernel
        ... def report_kernel():
        ...     storage = fx.SharedAllocator().allocate(SharedStorage).peek()
        ...     print(storage.b.view(fx.make_layout((64, 32))))
        >>> @flyc.jit
        ... def report():
        ...     report_kernel().launch()
        >>> report()
        Tensor<f16, shared, (64,32):(1,64)>
    """

    def __init__(self, base_alignment: int = Arena.DEFAULT_BASE_ALIGNMENT, *, static: bool = True) -> None:
        super().__init__(base_alignment)
        kernel = builder.current_kernel("fx.SharedAllocator")
        if kernel.state.setdefault(SharedAllocator, self) is not self:
            raise RuntimeError(f"the kernel {kernel.name} already has a SharedAllocator: allocate from that one")
        self._memory, self._static = SharedMemory.of(kernel), static

    @property
    def base_ptr(self) -> Pointer:
        """The start of the dynamic region, with ``static=False``.

        Raises:
            RuntimeError: with ``static=True``, whose allocations have no common base.
        """
        if self._static:
            raise RuntimeError("static allocations have no common base: use fx.SharedAllocator(static=False)")
        return self._memory.dynamic(Uint8)

    def _place(self, offset: int, nbytes: int, alignment: int) -> Pointer:
        if builder.current().state.get(SharedAllocator) is not self:
            raise RuntimeError("a SharedAllocator serves only the kernel that made it")
        if self._static:
            return self._memory.reserve(nbytes, max(alignment, self._base_alignment), Uint8)
        if alignment > SHARED_ALIGNMENT:
            raise ValueError(f"shared memory is aligned to at most {SHARED_ALIGNMENT} bytes, got {alignment}")
        self._memory.least_dynamic_bytes = offset + nbytes
        return super()._place(offset, nbytes, alignment)
