"""FlyDSL's builders: launchers for one width, which write into the caller's tensors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._tensors import VECTOR_BYTES
from ._api import EPS
from ._backward import launch_backward
from ._checks import MAX_WIDTH, checked_eps
from ._config import Problem, choose_backward, choose_forward
from ._forward import launch_forward

_TYPES = {"f32": fx.Float32, "f16": fx.Float16, "bf16": fx.BFloat16}
_BACKWARD_BLOCKS = 256  # a launcher is not tied to a device, so its grid cannot follow one
_CURRENT = fx.Stream(None)


def _types(width: Any, dtype_str: str, weight_dtype_str: str | None) -> tuple[Any, Any]:
    if type(width) is not int or not 0 < width <= MAX_WIDTH:
        raise ValueError(f"N must be an int from 1 to {MAX_WIDTH}, got {width!r}")
    if dtype_str not in _TYPES:
        raise ValueError(f"dtype_str must be 'f32', 'f16' or 'bf16', got {dtype_str!r}")
    if weight_dtype_str not in (None, dtype_str, "f32"):
        raise ValueError(f"weight_dtype_str must be {dtype_str!r}, as dtype_str is, or 'f32'; got {weight_dtype_str!r}")
    return _TYPES[dtype_str], _TYPES[weight_dtype_str or dtype_str]


def _check(name: str, tensor: Any, dtype: Any, rows: Any = None, width: int | None = None) -> None:
    """A vector of ``width`` elements or of at least ``rows``, or a matrix of both."""
    rank = (rows is not None) + (width is not None)
    if getattr(tensor, "dtype", None) is not dtype or tensor.layout.rank != rank:
        raise TypeError(f"{name} must be a {rank}-dimensional tensor of {dtype.__name__}, got {tensor!r}")
    first, last, step = (each.unpack() for each in (tensor.shape[0], tensor.shape[rank - 1], tensor.stride[rank - 1]))
    if rows is not None:
        ((rows >= 0) & (rows <= first)).require(f"m_in is {{}}, but {name} has {{}} rows", rows, first)
    if width is not None:
        fx.Boolean(last == width).require(f"the last axis of {name} must have {width} elements, got {{}}", last)
    fx.Boolean((step == 1) | (last <= 1)).require(f"the last axis of {name} must have stride 1, got {{}}", step)


@flyc.jit
def _by_alignment(problem: Problem, tensors: tuple[Any, ...], launch: Callable[[Problem], None]) -> None:
    """Trace ``launch`` for whole vectors and for single elements, and pick one at each call."""
    misaligned: Any = False
    for tensor in tensors if problem.lanes > 1 else ():
        size = tensor.dtype.width // 8
        step = tensor.stride[0].unpack() * size if tensor.layout.rank == 2 else 0
        misaligned |= (fx.ptrtoint(fx.get_iter(tensor)) | step) % min(VECTOR_BYTES, problem.lanes * size) != 0
    if misaligned:
        launch(problem._replace(aligned=False))
    else:
        launch(problem)


def build_rmsnorm_module(
    N: int,
    dtype_str: str,
    store_rstd: bool = False,
    eps: float = EPS,
    BLOCK_THREADS: int = 256,
    weight_dtype_str: str | None = None,
) -> Any:
    """A ``@flyc.jit`` launcher of ``(Input, Gamma, Output, [Rstd,] m_in, stream)``, for the first ``m_in`` rows.

    The types are ``"f32"``, ``"f16"`` or ``"bf16"``. ``BLOCK_THREADS`` has no effect: the block follows from ``N``.
    """
    (dtype, weight_dtype), eps = _types(N, dtype_str, weight_dtype_str), checked_eps(eps)

    def trace(x: Any, weight: Any, y: Any, rstd: Any, rows: Any, stream: Any) -> None:
        _check("Input", x, dtype, rows, N)
        _check("Gamma", weight, weight_dtype, width=N)
        _check("Output", y, dtype, rows, N)
        if store_rstd:
            _check("Rstd", rstd, fx.Float32, rows)

        def launch(problem: Problem) -> None:
            config = choose_forward(problem, flyc.get_backend().target)
            launch_forward(config, rows, x, None, weight, y, None, rstd, eps, stream=stream)

        _by_alignment(Problem(N, dtype.width // 8, 1, weight_dtype is not dtype), (x, weight, y), launch)

    @flyc.jit
    def launch_rmsnorm(Input: Any, Gamma: Any, Output: Any, m_in: fx.Int32, stream: fx.Stream = _CURRENT) -> None:
        trace(Input, Gamma, Output, None, m_in, stream)

    @flyc.jit
    def launch_rmsnorm_with_rstd(
        Input: Any, Gamma: Any, Output: Any, Rstd: Any, m_in: fx.Int32, stream: fx.Stream = _CURRENT
    ) -> None:
        trace(Input, Gamma, Output, Rstd, m_in, stream)

    return launch_rmsnorm_with_rstd if store_rstd else launch_rmsnorm


def build_rmsnorm_bwd_module(N: int, dtype_str: str, weight_dtype_str: str | None = None) -> Any:
    """A ``@flyc.jit`` launcher of ``(Input, Gamma, DY, Rstd, DX, DWeight, m_in, stream)``.

    It **adds** to the f32 ``DWeight``, atomically, so the last bits can differ between runs.
    """
    dtype, weight_dtype = _types(N, dtype_str, weight_dtype_str)

    @flyc.jit
    def launch_rmsnorm_bwd(
        Input: Any, Gamma: Any, DY: Any, Rstd: Any, DX: Any, DWeight: Any, m_in: fx.Int32, stream: fx.Stream = _CURRENT
    ) -> None:
        for name, matrix in (("Input", Input), ("DY", DY), ("DX", DX)):
            _check(name, matrix, dtype, m_in, N)
        _check("Gamma", Gamma, weight_dtype, width=N)
        _check("Rstd", Rstd, fx.Float32, m_in)
        _check("DWeight", DWeight, fx.Float32, width=N)

        def launch(problem: Problem) -> None:
            config = choose_backward(problem, flyc.get_backend().target)
            workers = fx.min(fx.ceildiv(m_in, config.teams), _BACKWARD_BLOCKS // config.cluster)
            launch_backward(config, m_in, workers, Input, Gamma, DY, None, Rstd, DX, DWeight, stream=stream)

        _by_alignment(Problem(N, dtype.width // 8, 2), (Input, Gamma, DY, DX), launch)

    return launch_rmsnorm_bwd
