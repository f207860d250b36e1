"""FlyDSL's pointer-level ``launch_gemm``: its checks, and its pointers as the tensors that the kernels take."""

from __future__ import annotations

from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._tensors import VECTOR_BYTES
from ..gemm._gfx950 import MAX_PITCH, Tiling, data_view, launch_gfx950
from ..gemm._gfx950.layout import ROWS, SCALE_ROWS
from ..gemm._mma import Formats, Operand, default_tiling, launch_mma
from ..gemm._result import Result
from ..mx._formats import BLOCK, format_named

_OUTPUTS = {"bf16": fx.BFloat16, "fp16": fx.Float16, "f16": fx.Float16}


@flyc.jit
def launch_gemm(
    arg_c: fx.Pointer,
    arg_a: fx.Pointer,
    arg_b: fx.Pointer,
    arg_scale_a: fx.Pointer,
    arg_scale_b: fx.Pointer,
    i32_m: fx.Int32,
    i32_n: fx.Int32,
    stream: fx.Stream,
    N: fx.Constexpr[int],
    K: fx.Constexpr[int],
    tile_m: fx.Constexpr[int],
    tile_n: fx.Constexpr[int],
    tile_k: fx.Constexpr[int],
    a_dtype: fx.Constexpr[str],
    out_dtype: fx.Constexpr[str],
    b_dtype: fx.Constexpr[str],
    batch: fx.Constexpr[int],
    a_row_stride: fx.Constexpr[int],
    a_batch_stride: fx.Constexpr[int],
    sca_row_stride: fx.Constexpr[int],
    sca_batch_stride: fx.Constexpr[int],
    c_row_stride: fx.Constexpr[int],
    c_batch_stride: fx.Constexpr[int],
    waves_per_eu: fx.Constexpr[int],
    xcd_swizzle: fx.Constexpr[int] = 0,
) -> None:
    """``C = A @ B.T`` on raw pointers, with B and both operands' scales shuffled as for FlyDSL. It is a jit function.

    gfx950 runs its native kernel, and other targets multiply in bf16. A negative stride means dense.

    Args:
        arg_c: ``[M, N]``, which is overwritten.
        arg_a, arg_b: codes as in an ``MXTensor``, aligned to 16 bytes. B is from :func:`shuffle_weight_w4`.
        arg_scale_a, arg_scale_b: from :func:`shuffle_scale_w4`, aligned to 4 bytes. A's have M rounded up to 32 rows.
        i32_m, i32_n: M is any size, and ``i32_n`` equals ``N``.
        stream: the stream to launch on, or ``None`` for the current one.
        N, K: multiples of 32 and of 256. K is at most 2^21.
        tile_m, tile_n: a multiple of 32 and one of 128, each up to 512.
        tile_k: 128 or 256. A tile of A is a multiple of 4 KiB, up to 80 KiB.
        a_dtype: ``"fp4"``, ``"fp6"`` or ``"fp8"``.
        out_dtype: ``"bf16"``, or ``"fp16"`` or ``"f16"``.
        b_dtype: ``"fp4"`` or ``"fp8"``.
        batch: with 1, only ``c_row_stride`` of the strides counts. B and its scales are always dense.
        a_row_stride, a_batch_stride: in bytes, and multiples of 16. Rows are at most 2 MiB apart.
        sca_row_stride, sca_batch_stride: of A's scales, in 4-byte words between groups of 32 rows, and in bytes.
        c_row_stride, c_batch_stride: in elements, and in bytes. No two elements of C may coincide.
        waves_per_eu: a hint for gfx950, if it is positive.
        xcd_swizzle: has no effect.

    Raises:
        TypeError: if a pointer is not from ``flyc.from_c_void_p``, or a static size is not an ``int``.
        ValueError: if a static argument breaks a rule.
        LaunchError: if a run-time one does. The size of the memory behind a pointer cannot be checked.

    Example:
        >>> (a, a_scales, _), (b, b_scales, _) = (per_1x32_f4_quant(torch.ones(rows, 256)) for rows in (32, 128))
        >>> c, b = torch.empty(32, 128, dtype=torch.bfloat16), shuffle_weight_w4(b, 16, False, False)
        >>> scales = [shuffle_scale_w4(each, 1, False) for each in (a_scales, b_scales)]
        >>> pointers = [flyc.from_c_void_p(fx.Uint8, x.data_ptr()) for x in (c, a, b, *scales)]
        >>> launch_gemm(*pointers, 32, 128, None, 128, 256, 32, 128, 256, "fp4", "bf16", "fp4", 1, *[-1] * 6, 0)
        >>> c.unique().item()
        256.0
    """
    _check_integers(
        N=N, K=K, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, batch=batch, a_row_stride=a_row_stride,
        a_batch_stride=a_batch_stride, sca_row_stride=sca_row_stride, sca_batch_stride=sca_batch_stride,
        c_row_stride=c_row_stride, c_batch_stride=c_batch_stride, waves_per_eu=waves_per_eu, xcd_swizzle=xcd_swizzle,
    )  # fmt: skip
    _check_problem(N, K, batch, a_dtype, b_dtype, out_dtype)
    tiling = Tiling(tile_m, tile_n, tile_k, a_dtype, b_dtype).checked()
    (i32_m >= 0).require("i32_m must not be negative, got {}", i32_m)
    (i32_n == N).require(f"i32_n must equal N, which is {N}; got {{}}", i32_n)
    if batch == 1:  # as in FlyDSL
        a_row_stride = a_batch_stride = sca_row_stride = sca_batch_stride = c_batch_stride = -1

    a_bytes, b_bytes = (K // BLOCK * form.block_bytes for form in (tiling.a_form, tiling.b_form))
    m, groups = i32_m, fx.ceildiv(i32_m, SCALE_ROWS)
    a_strides = (
        _stride("a_batch_stride", a_batch_stride, fx.Int64(m) * a_bytes, multiple=VECTOR_BYTES),
        _stride("a_row_stride", a_row_stride, a_bytes, multiple=VECTOR_BYTES, most=MAX_PITCH),
    )
    scale_strides = (
        _stride("sca_batch_stride", sca_batch_stride, fx.Int64(groups) * K, multiple=4),
        _stride("sca_row_stride", sca_row_stride, K // 4, most=MAX_PITCH // 4) * 4,
    )
    c_strides = (
        _stride("c_batch_stride", c_batch_stride, fx.Int64(m) * (2 * N), multiple=2, least=2 * N) // 2,
        _stride("c_row_stride", c_row_stride, N, least=N),
    )
    a = _view("arg_a", arg_a, fx.Uint8, VECTOR_BYTES, (batch, m, a_bytes), a_strides)
    a_scales = _view("arg_scale_a", arg_scale_a, fx.Uint8, 4, (batch, groups, K), scale_strides)
    b = _view("arg_b", arg_b, fx.Uint8, VECTOR_BYTES, (batch, N // ROWS, ROWS * b_bytes), (N * b_bytes, ROWS * b_bytes))
    b_scales = _view("arg_scale_b", arg_scale_b, fx.Uint8, 4, (batch, N // SCALE_ROWS, K), (N * K // BLOCK, K))
    out = _view("arg_c", arg_c, _OUTPUTS[out_dtype], 2, (batch, m, N), c_strides)
    _check_batches_are_apart(batch, m, N, *c_strides)

    target = flyc.get_backend().target
    if not target.has("scaled_mfma"):
        shape = default_tiling(Formats(tiling.a_form, tiling.b_form), target)._replace(wide_stores=False)
        activations, weights = Operand(a, a_scales, tiling.a_form, 4), Operand(data_view(b), b_scales, tiling.b_form, 4)
        return launch_mma(shape, activations, 1, weights, K, Result(out), stream=stream)
    operands = a, a_scales, b, b_scales, Result(out), stream, waves_per_eu if waves_per_eu > 0 else None
    if (fx.ptrtoint(arg_c) | 2 * c_strides[0] | 2 * c_strides[1]) % VECTOR_BYTES == 0:
        launch_gfx950(tiling, *operands)
    else:
        launch_gfx950(tiling._replace(wide_stores=False), *operands)


def _check_integers(**arguments: object) -> None:
    for name, value in arguments.items():
        if type(value) is not int:
            raise TypeError(f"{name} must be an int, got {value!r}")


def _check_problem(n: int, k: int, batch: int, a_dtype: str, b_dtype: str, out_dtype: str) -> None:
    format_named("a_dtype", a_dtype)
    if b_dtype not in ("fp4", "fp8"):
        raise ValueError(f"b_dtype must be 'fp4' or 'fp8', got {b_dtype!r}")
    if out_dtype not in _OUTPUTS:
        raise ValueError(f"out_dtype must be 'bf16', 'fp16' or 'f16', got {out_dtype!r}")
    if n < 1 or n % SCALE_ROWS:
        raise ValueError(f"N must be a positive multiple of {SCALE_ROWS}, got {n}")
    if not 0 < k <= MAX_PITCH or k % 256:
        raise ValueError(f"K must be a positive multiple of 256, up to {MAX_PITCH}; got {k}")
    if batch < 1:
        raise ValueError(f"batch must be positive, got {batch}")


def _stride(name: str, value: int, default: fx.IntLike, *, multiple: int = 1, least: int = 0, most: int = 2**62) -> Any:
    if value < 0:
        return default
    if value % multiple:
        raise ValueError(f"{name} must be a multiple of {multiple}, or negative for the default; got {value}")
    if not least <= value <= most:
        bound = f"at least {least}" if value < least else f"at most {most}"
        raise ValueError(f"{name} must be {bound}, or negative for the default; got {value}")
    return value


def _check_batches_are_apart(batch: int, m: fx.Int32, n: int, batch_stride: fx.IntLike, row_stride: int) -> None:
    """The matrices of C may lie one after another, or side by side within the rows."""
    if batch > 1:
        stacked = fx.Int64(m - 1) * row_stride + n <= batch_stride
        side_by_side = fx.Int64(batch - 1) * batch_stride + n <= row_stride
        message = "c_row_stride and c_batch_stride make the batches of C overlap when M is {}"
        (stacked | side_by_side | (m == 0)).require(message, m)


def _view(
    name: str,
    pointer: fx.Pointer,
    dtype: fx.DType,
    alignment: int,
    shape: tuple[Any, ...],
    strides: tuple[fx.IntLike, ...],
) -> fx.Tensor:
    if not isinstance(pointer, fx.Pointer):
        raise TypeError(f"{name} must be a pointer, from flyc.from_c_void_p; got {pointer!r}")
    address = fx.ptrtoint(pointer)
    ((address != 0) | (shape[1] == 0)).require(f"{name} must not be null")
    (address % alignment == 0).require(f"{name} must be aligned to {alignment} bytes, got the address {{}}", address)
    return fx.recast_iter(dtype, pointer).aligned(alignment).view(fx.make_layout(shape, (*strides, 1)))
