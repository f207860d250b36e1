"""FlyDSL's shuffles: permutations of bytes that keep a tensor's shape and type."""

from __future__ import annotations

import torch

from .._tensors import check_tensor
from ..gemm._gfx950.layout import CHUNK, ROWS, SCALE_COLUMNS, SCALE_ROWS
from ._elements import E8M0

_PADDED_ROWS = 256


def _bytes(name: str, x: torch.Tensor, ranks: tuple[int, ...], rows: int, columns: int) -> torch.Tensor:
    """The bytes of a matrix or of a batch of them, which must come in whole groups of so many rows and columns."""
    if not isinstance(x, torch.Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, got {type(x).__name__}")
    if x.ndim not in ranks or x.shape[-2] % rows or x.shape[-1] * x.element_size() % columns:
        raise ValueError(
            f"{name} must have {' or '.join(map(str, ranks))} axes, a multiple of {rows} rows, and a multiple of "
            f"{columns} bytes in a row; got the shape {tuple(x.shape)} of {x.dtype}"
        )
    return (x if x.element_size() == 1 else x.contiguous()).view(torch.uint8)


def _permuted(x: torch.Tensor, rows: tuple[int, ...], columns: tuple[int, ...], order: tuple[int, ...]) -> torch.Tensor:
    """A copy of ``x``, cut into the axes (rest, ``*rows``, rest, ``*columns``) and with those put in ``order``."""
    cut = x.flatten(0, -2).unflatten(1, (-1, *columns)).unflatten(0, (-1, *rows))
    return cut.permute(order).clone(memory_format=torch.contiguous_format).view(x.shape)


def _interleaved(experts: torch.Tensor) -> torch.Tensor:
    """``[E, N, R]``, with the two halves of N dealt out in turns of 16 rows."""
    return experts.unflatten(1, (2, -1, ROWS)).transpose(1, 2).flatten(1, 3)


def shuffle_weight_w4(src: torch.Tensor, NLane: int, gate_up: bool, moe_gemm: bool) -> torch.Tensor:
    """Put the 16-byte chunks of neighbouring rows side by side. The GEMM takes
    ``shuffle_weight_w4(b, 16, False, False)``.

    Args:
        src: codes of the shape ``[N, R]``, or ``[E, N, R]``.
        NLane: how many rows go side by side, a power of two up to 64.
        gate_up: whether, with ``moe_gemm``, the two halves of each expert's rows are first interleaved, 16 at a time.
        moe_gemm: whether ``src`` must have the axis of experts.

    Returns:
        A tensor of the same shape and type.

    Raises:
        ValueError: unless the rows are a multiple of ``NLane``, and R of 16 bytes.
        TypeError: if ``src`` is not a tensor.

    Example:
        >>> shuffle_weight_w4(torch.arange(64).byte().view(2, 32), 2, False, False)[:, ::16].tolist()
        [[0, 32], [16, 48]]
    """
    if type(NLane) is not int or NLane not in (1, 2, 4, 8, 16, 32, 64):
        raise ValueError(f"NLane must be a power of two up to 64, got {NLane!r}")
    interleaves = gate_up and moe_gemm
    data = _bytes("src", src, (3,) if moe_gemm else (2, 3), max(NLane, 2 * ROWS * bool(interleaves)), CHUNK)
    return _permuted(_interleaved(data) if interleaves else data, (NLane,), (CHUNK,), (0, 2, 1, 3)).view(src.dtype)


def shuffle_weight(x: torch.Tensor, layout: tuple[int, int] = (16, 16), use_int4: bool = False) -> torch.Tensor:
    """The GEMM's shuffle of a weight, on the bytes of any type.

    Args:
        x: ``[N, K]`` or ``[E, N, K]``, with multiples of 16 rows and of 16 bytes a row.
        layout, use_int4: must have their defaults.

    Returns:
        A tensor of the same shape and type.

    Raises:
        ValueError: for another shape, or other options.
        TypeError: if ``x`` is not a tensor.

    Example:
        >>> shuffle_weight(torch.arange(128, dtype=torch.int32).view(16, 8))[0].tolist()
        [0, 1, 2, 3, 8, 9, 10, 11]
    """
    if tuple(layout) != (16, 16) or use_int4:
        raise ValueError(f"layout must be (16, 16) and use_int4 false, got {layout!r} and {use_int4!r}")
    return _permuted(_bytes("x", x, (2, 3), ROWS, CHUNK), (ROWS,), (CHUNK,), (0, 2, 1, 3)).view(x.dtype)


def shuffle_scale_w4(src: torch.Tensor, experts_cnt: int, gate_up: bool) -> torch.Tensor:
    """Reorder scales in groups of 32 rows by 8 columns. The GEMM takes ``shuffle_scale_w4(scales, 1, False)``.

    Args:
        src: ``[experts * rows, K/32]`` of uint8 or ``float8_e8m0fnu``. It is not padded.
        experts_cnt: the number of experts.
        gate_up: as in :func:`shuffle_weight_w4`.

    Returns:
        A tensor of the same shape and type.

    Raises:
        ValueError: unless each expert has multiples of 32 rows and of 8 columns.
        TypeError: unless it is of uint8 or ``float8_e8m0fnu``.

    Example:
        >>> shuffle_scale_w4(torch.arange(256).byte().view(32, 8), 1, False)[0].tolist()
        [0, 128, 4, 132, 8, 136, 12, 140]
    """
    check_tensor("src", src, (torch.uint8, E8M0))
    if type(experts_cnt) is not int or experts_cnt < 1:
        raise ValueError(f"experts_cnt must be a positive int, got {experts_cnt!r}")
    experts = _bytes("src", src, (2,), experts_cnt * SCALE_ROWS, SCALE_COLUMNS).unflatten(0, (experts_cnt, -1))
    shuffled = _permuted(_interleaved(experts) if gate_up else experts, (2, ROWS), (2, 4), (0, 3, 5, 2, 4, 1))
    return shuffled.view(src.shape).view(src.dtype)


def e8m0_shuffle(scale: torch.Tensor) -> torch.Tensor:
    """:func:`shuffle_scale_w4`, after padding with zeros to multiples of 256 rows and 8 columns.

    Args:
        scale: ``[rows, K/32]`` of uint8 or ``float8_e8m0fnu``.

    Returns:
        A matrix of the padded shape, and of the same type.

    Raises:
        TypeError: for another type.
        ValueError: if it is not a matrix.

    Example:
        >>> e8m0_shuffle(torch.ones(3, 2, dtype=torch.uint8)).shape
        torch.Size([256, 8])
    """
    check_tensor("scale", scale, (torch.uint8, E8M0))
    if scale.ndim != 2:
        raise ValueError(f"scale must be a matrix, [rows, K/32]; reshape it from {tuple(scale.shape)}")
    data = scale.view(torch.uint8)
    padded = torch.nn.functional.pad(data, (0, -data.shape[1] % SCALE_COLUMNS, 0, -data.shape[0] % _PADDED_ROWS))
    return shuffle_scale_w4(padded, 1, False).view(scale.dtype)
