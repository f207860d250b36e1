"""Tensors and pointers that are made from their types."""

from __future__ import annotations

from collections.abc import Sequence

from ...layout import ComposedLayout, Layout
from ..enum import AddressSpace, TargetAddressSpace
from ..memory.pointer import Pointer, PointerType, recast_iter
from ..memory.tensor import Tensor, TensorType, make_rmem_tensor
from ..numeric import Int16, Int32, Operand
from ..rocdl.buffer import make_buffer_ptr
from .llvm import DESCRIPTOR_FLAGS, GLOBAL, LLVMPointer, pointer_of
from .value import immediate, plain

__all__ = ["make_ptr", "memref_alloca"]


def memref_alloca(memref_type: TensorType, layout: Layout | ComposedLayout) -> Tensor:
    """:func:`make_rmem_tensor`, of a type from ``MemRefType.get(dtype, layout, AddressSpace.Register)``.

    Raises:
        ValueError: the type is not in registers, or has another layout.
    """
    if not isinstance(memref_type, TensorType):
        raise TypeError(f"memref_alloca(memref_type=...) needs a type from MemRefType.get, got {memref_type!r}")
    if not isinstance(layout, Layout | ComposedLayout):
        raise TypeError(f"memref_alloca(layout=...) needs a layout, got {layout!r}")
    if memref_type.address_space != AddressSpace.Register or memref_type.layout.text != layout.text:
        raise ValueError(f"memref_alloca needs a type in registers with the layout {layout.text}, got {memref_type}")
    return make_rmem_tensor(layout, memref_type.element_type)


def make_ptr(result_type: PointerType, args: Sequence[Pointer | LLVMPointer | Operand | int]) -> Pointer:
    """``fx.rocdl.make_buffer_ptr``, from the fields of a descriptor.

    Args:
        result_type: a pointer type in ``flydsl._mlir.dialects.fly_rocdl.TargetAddressSpace.BufferDesc``.
        args: a global pointer, the stride 0, the limit in bytes, and the flags ``0x27000``.

    Raises:
        ValueError: the type is not a buffer's, or the stride or the flags are not those of a raw buffer.
    """
    match args:
        case [base, Operand() | int() as stride, Operand() | int() as nbytes, Operand() | int() as flags]:
            fields = immediate(plain(stride, Int16), "a stride"), immediate(plain(flags, Int32), "a buffer's flags")
            if result_type.address_space is TargetAddressSpace.BufferDesc and fields == (0, DESCRIPTOR_FLAGS):
                return recast_iter(result_type, make_buffer_ptr(pointer_of(base, GLOBAL), nbytes))
    raise ValueError(
        f"make_ptr makes only raw buffer pointers, of [pointer, 0, bytes, {DESCRIPTOR_FLAGS:#x}]; "
        f"got {result_type} and {list(args)}"
    )
