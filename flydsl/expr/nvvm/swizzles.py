"""The swizzles of shared memory that TMA and ``wgmma`` understand."""

from __future__ import annotations

from ...layout import ComposedLayout, Layout, Swizzle, make_composed_layout
from ..atoms.atom import Operation
from ..memory.pointer import Pointer
from ..memory.tensor import Tensor
from ..numeric import Integer, NumericMeta, scalar_type

__all__ = ["make_swizzled_layout"]

ROW_BYTES = (32, 64, 128)


def _swizzle(row_bytes: int, dtype: NumericMeta) -> Swizzle:
    return Swizzle((row_bytes // 16).bit_length() - 1, (128 // dtype.width).bit_length() - 1, 3)


def make_swizzled_layout(shape: tuple[int, ...], dtype: NumericMeta, contiguous_mode: int = 1) -> ComposedLayout:
    """The swizzled layout of shared memory that TMA writes, and that ``wgmma`` and ``ldmatrix`` read with no bank
    conflict.

    The contiguous mode is cut into panels of 128, 64 or 32 bytes, the widest that divides it.

    Args:
        shape: ``(rows, columns)``, and then any further modes, such as the stages of a pipeline.
        dtype: the type of the elements.
        contiguous_mode: 1 for row-major tiles, or 0 for column-major ones.

    Returns:
        A layout for :func:`~flydsl.expr.make_smem_tensor` and :func:`make_tma_atom`, with the modes of ``shape``.

    Raises:
        ValueError: if the contiguous mode is no multiple of 32 bytes, or the other is no multiple of 8.

    Example:
        >>> make_swizzled_layout((128, 64, 3), fx.BFloat16)
        ComposedLayout<S<3,3,3> o 0 o (128,64,3):(64,1,8192)>
    """
    if contiguous_mode not in (0, 1) or len(shape) < 2:
        raise ValueError(
            f"a swizzled tile has two modes or more, 0 or 1 being contiguous; got {shape}, {contiguous_mode}"
        )
    length, rows = shape[contiguous_mode], shape[1 - contiguous_mode]
    fitting = [width for width in ROW_BYTES if length * scalar_type(dtype).width % (8 * width) == 0]
    if not fitting or rows % 8:
        raise ValueError(
            f"a swizzled tile has a multiple of 8 rows of a multiple of 32 bytes; got {shape} of {dtype.__name__}"
        )
    panel = 8 * fitting[-1] // dtype.width
    along = (length, 1) if length == panel else ((panel, length // panel), (1, panel * rows))
    modes, step = [(rows, panel), along] if contiguous_mode else [along, (rows, panel)], rows * length
    for extent in shape[2:]:
        modes.append((extent, step))
        step *= extent
    return make_composed_layout(_swizzle(fitting[-1], dtype), Layout(*zip(*modes, strict=True)))


def take_apart(
    layout: Layout | ComposedLayout, dtype: NumericMeta, what: str | Operation
) -> tuple[Layout, int | Integer, int]:
    """A tile's plain layout, its offset before the swizzle, and the bytes in a swizzled row (16 for no swizzle)."""
    if isinstance(layout, Layout):
        return layout, 0, 16
    for width in (16, *ROW_BYTES):
        if isinstance(layout.outer, Layout) and layout.inner == _swizzle(width, dtype):
            return layout.outer, layout.offset_tree, width
    known = ", ".join(_swizzle(width, dtype).text for width in ROW_BYTES)
    raise ValueError(
        f"{what} knows the swizzles {known} for {dtype.__name__}, got {layout.text}; see make_swizzled_layout"
    )


def tile_start(tensor: Tensor, what: str | Operation) -> tuple[Pointer, Layout, int]:
    """A shared tile's unswizzled start, its plain layout, and the bytes in a swizzled row.

    The hardware swizzles addresses and the layout swizzles offsets, so they agree only on an aligned base.
    """
    plain, offset, width = take_apart(tensor.layout, tensor.dtype, what)
    if tensor._pointer._swizzle is not None:
        raise ValueError(f"{what} needs the swizzle in the layout and not in the pointer: see make_swizzled_layout")
    if width > 16 and tensor.alignment < 8 * width:
        raise ValueError(
            f"{what} needs this swizzled tile's pointer aligned to {8 * width} bytes, but it is {tensor._pointer}"
        )
    return tensor._pointer + offset, plain, width
