"""FlyDSL's builders: launchers for one width, which write into the caller's tensors."""

from __future__ import annotations

from collections.abc import Callable

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.expr import Tensor

from .._pdl import launch_pdl
from .._tensors import VECTOR_BYTES
from ._api import EPS
from ._backward import rmsnorm_backward
from ._config import MAX_WIDTH, Problem, choose_backward, choose_forward
from ._forward import launch_forward
from ._operations import check_eps

_TYPES = {"f32": fx.Float32, "f16": fx.Float16, "bf16": fx.BFloat16}
_BACKWARD_BLOCKS = 256  # a launcher is not tied to a device, so its grid cannot follow one
_CURRENT = fx.Stream(None)


def _types(width: int, dtype_str: str, weight_dtype_str: str | None) -> tuple[fx.DType, fx.DType]:
    if type(width) is not int or not 0 < width <= MAX_WIDTH:
        raise ValueError(f"N must be an int from 1 to {MAX_WIDTH}, got {width!r}")
    if dtype_str not in _TYPES:
        raise ValueError(f"dtype_str must be 'f32', 'f16' or 'bf16', got {dtype_str!r}")
    if weight_dtype_str not in (None, dtype_str, "f32"):
        raise ValueError(f"weight_dtype_str must be {dtype_str!r}, as dtype_str is, or 'f32'; got {weight_dtype_str!r}")
    return _TYPES[dtype_str], _TYPES[weight_dtype_str or dtype_str]


def _check(name: str, tensor: object, dtype: fx.DType, rows: fx.Int32 | None = None, width: int | None = None) -> None:
    """A vector of ``width`` elements or of at least ``rows``, or a matrix of both."""
    rank = (rows is not None) + (width is not None)
    if not isinstance(tensor, Tensor) or tensor.dtype is not dtype or tensor.layout.rank != rank:
        raise TypeError(f"{name} must be a {rank}-dimensional tensor of {dtype.__name__}, got {tensor!r}")
    first, last, step = (each.unpack() for each in (tensor.shape[0], tensor.shape[rank - 1], tensor.stride[rank - 1]))
    if rows is not None:
        ((rows >= 0) & (rows <= first)).require(f"m_in is {{}}, but {name} has {{}} rows", rows, first)
    if width is not None:
        fx.Boolean(last == width).require(f"the last axis of {name} must have {width} elements, got {{}}", last)
    fx.Boolean((step == 1) | (last <= 1)).require(f"the last axis of {name} must have stride 1, got {{}}", step)


def _head(matrix: Tensor, rows: fx.Int32) -> Tensor:
    """The kernels take the shape of all their matrices from the first."""
    return fx.get_iter(matrix).view(fx.make_layout((rows, matrix.shape[1]), matrix.stride))


@flyc.jit
def _by_alignment(problem: Problem, tensors: tuple[Tensor, ...], launch: Callable[[Problem], None]) -> None:
    """Trace ``launch`` for whole vectors and for single elements, and pick one at each call."""
    misaligned: bool | fx.Boolean = False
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
) -> flyc.JitFunction:
    """FlyDSL's builder of the forward pass of RMSNorm, for one width.

    Args:
        N: the width of a row.
        dtype_str: ``"f32"``, ``"f16"`` or ``"bf16"``, the type of the input and the output.
        store_rstd: whether the launcher also writes each row's ``rsqrt(mean(x**2) + eps)`` to the f32 ``Rstd``.
        eps: is added to the mean.
        BLOCK_THREADS: has no effect, since the block follows from ``N``.
        weight_dtype_str: the type of ``Gamma``. By default it is ``dtype_str``.

    Returns:
        A ``@flyc.jit`` launcher of ``(Input, Gamma, Output, [Rstd,] m_in, stream)``, for the first ``m_in`` rows.

    Raises:
        ValueError: if ``N`` is out of range, the weight's type is neither ``dtype_str`` nor ``"f32"``, or a type is
            unknown.
        TypeError: from the launcher, if a tensor has another type or rank.

    Example:
        >>> launch = build_rmsnorm_module(2, "f32")
        >>> launch(torch.tensor([[1.0, -7.0]]), torch.ones(2), y := torch.empty(1, 2), 1)
        >>> y
        tensor([[ 0.2000, -1.4000]])
    """
    dtype, weight_dtype = _types(N, dtype_str, weight_dtype_str)
    check_eps(eps)

    def trace(x: Tensor, weight: Tensor, y: Tensor, rstd: Tensor | None, rows: fx.Int32, stream: fx.Stream) -> None:
        _check("Input", x, dtype, rows, N)
        _check("Gamma", weight, weight_dtype, width=N)
        _check("Output", y, dtype, rows, N)
        if store_rstd:
            _check("Rstd", rstd, fx.Float32, rows)

        def launch(problem: Problem) -> None:
            config = choose_forward(problem, flyc.get_backend().target)
            launch_forward(_head(x, rows), None, y, None, weight, rstd, float(eps), config, stream)

        _by_alignment(Problem(N, dtype.width // 8, 1, weight_dtype is not dtype), (x, weight, y), launch)

    @flyc.jit
    def launch_rmsnorm(
        Input: Tensor, Gamma: Tensor, Output: Tensor, m_in: fx.Int32, stream: fx.Stream = _CURRENT
    ) -> None:
        trace(Input, Gamma, Output, None, m_in, stream)

    @flyc.jit
    def launch_rmsnorm_with_rstd(
        Input: Tensor, Gamma: Tensor, Output: Tensor, Rstd: Tensor, m_in: fx.Int32, stream: fx.Stream = _CURRENT
    ) -> None:
        trace(Input, Gamma, Output, Rstd, m_in, stream)

    return launch_rmsnorm_with_rstd if store_rstd else launch_rmsnorm


def build_rmsnorm_bwd_module(N: int, dtype_str: str, weight_dtype_str: str | None = None) -> flyc.JitFunction:
    """FlyDSL's builder of the backward pass of RMSNorm, for one width.

    Args:
        N, dtype_str, weight_dtype_str: as for :func:`build_rmsnorm_module`.

    Returns:
        A ``@flyc.jit`` launcher of ``(Input, Gamma, DY, Rstd, DX, DWeight, m_in, stream)``. It **adds** to the f32
        ``DWeight``, atomically, so the last bits can differ between runs.

    Raises:
        ValueError: if ``N`` is out of range, the weight's type is neither ``dtype_str`` nor ``"f32"``, or a type is
            unknown.
        TypeError: from the launcher, if a tensor has another type or rank.

    Example:
        >>> x, rstd, dx, dweight = torch.tensor([[1.0, -7.0]]), torch.tensor([0.2]), torch.empty(1, 2), torch.zeros(2)
        >>> build_rmsnorm_bwd_module(2, "f32")(x, torch.ones(2), torch.ones(1, 2), rstd, dx, dweight, 1)
        >>> dx, dweight
        (tensor([[0.2240, 0.0320]]), tensor([ 0.2000, -1.4000]))
    """
    dtype, weight_dtype = _types(N, dtype_str, weight_dtype_str)

    @flyc.jit
    def launch_rmsnorm_bwd(
        Input: Tensor,
        Gamma: Tensor,
        DY: Tensor,
        Rstd: Tensor,
        DX: Tensor,
        DWeight: Tensor,
        m_in: fx.Int32,
        stream: fx.Stream = _CURRENT,
    ) -> None:
        for name, matrix in (("Input", Input), ("DY", DY), ("DX", DX)):
            _check(name, matrix, dtype, m_in, N)
        _check("Gamma", Gamma, weight_dtype, width=N)
        _check("Rstd", Rstd, fx.Float32, m_in)
        _check("DWeight", DWeight, fx.Float32, width=N)

        def launch(problem: Problem) -> None:
            config = choose_backward(problem, flyc.get_backend().target)
            clusters = fx.min(fx.ceildiv(m_in, config.teams), _BACKWARD_BLOCKS // config.cluster)
            call = rmsnorm_backward(config, _head(Input, m_in), Gamma, DY, None, Rstd, DX, DWeight)
            launch_pdl(call, stream=stream, **config.launch_options(clusters))

        _by_alignment(Problem(N, dtype.width // 8, 2), (Input, Gamma, DY, DX), launch)

    return launch_rmsnorm_bwd
