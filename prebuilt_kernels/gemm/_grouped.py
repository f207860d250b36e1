"""``grouped_gemm``."""

from __future__ import annotations

import dataclasses
from typing import Self

import torch

import flydsl.compiler as flyc
import flydsl.expr as fx

from .._operator import Operator, Output, Work
from .._pdl import launch_pdl, wait_for_inputs
from .._tensors import FLOATS, INDICES, check_like
from ..mx import MXTensor
from ._activation import ACTIVATION_SCHEMA, Activation
from ._api import with_origins
from ._checks import check_writable
from ._config import GemmConfig
from ._groups import Groups
from ._product import GEMM_SCHEMA, GatedGemm
from ._weights import PreshuffledWeight

_THREADS, _MAX_BLOCKS = 256, 256


def grouped_gemm(
    a: MXTensor | torch.Tensor,
    b: MXTensor | PreshuffledWeight,
    offsets: torch.Tensor,
    *,
    a_dtype: str | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    bias: torch.Tensor | None = None,
    activation: Activation | None = None,
    out: torch.Tensor | None = None,
    exact: bool = False,
    config: GemmConfig | None = None,
) -> torch.Tensor:
    """Multiply each group of rows of ``a`` by its own matrix of ``b``: ``a[rows] @ b[g].T + bias[g]``.

    The offsets are read on the device, so one CUDA graph serves any sizes of groups. There is no gradient.

    Args:
        a: ``[M, K]``, as in :func:`launch_gemm`, whose accuracy this shares.
        b: ``[E, N, K]``, best from :func:`preshuffle`.
        offsets: ``[E]`` of int32 or int64, the end of each group, as in ``torch._grouped_mm``. A group may be empty.
        bias: ``[E, N]``.
        a_dtype, out_dtype, activation, out, exact, config: as in :func:`launch_gemm`.

    Returns:
        ``[M, N]``, or with an ``activation`` ``[M, N / 2]``. Rows from ``offsets[-1]`` on are zeros.

    Raises:
        TypeError, ValueError: naming the argument, before anything is written.
        flydsl.KernelError: on the CPU, if the offsets fall or pass M. A GPU takes each as the largest so far, up to M.

    Example:
        >>> weights = quantize_mx(torch.ones(3, 8, 32), "fp4")
        >>> grouped_gemm(torch.ones(5, 32).bfloat16(), weights, torch.tensor([1, 1, 4]))[:, 0].tolist()
        [32.0, 32.0, 32.0, 32.0, 0.0]
    """
    (result,) = _GROUPED_GEMM.run((a, b, a_dtype, out_dtype, bias, exact, config, activation, offsets), out)
    return with_origins(result, a, b)


@dataclasses.dataclass
class GroupedGemm(GatedGemm):
    schema = f"grouped_gemm({GEMM_SCHEMA}, {ACTIVATION_SCHEMA}, Tensor offsets) -> Tensor"
    no_gradient = "grouped_gemm has no gradient: call launch_gemm for each group"

    offsets: torch.Tensor

    def check_shapes(self) -> None:
        if (len(self.a.shape), len(self.b.shape)) != (2, 3) or self.a.shape[1] != self.b.shape[2]:
            raise ValueError(f"a must be [M, K] and b [E, N, K], got {tuple(self.a.shape)} and {tuple(self.b.shape)}")
        check_like("offsets", self.offsets, INDICES, self.b.shape[:1], "b", self.b.device)
        if self.bias is not None:
            check_like("bias", self.bias, FLOATS, self.b.shape[:2], "b", self.b.device)

    def outputs(self) -> list[Output]:
        return [Output((self.a.shape[0], self.b.shape[1] // (1 + (self.activation is not None))), self.out_dtype)]

    def launch(self, results: tuple[torch.Tensor], work: Work) -> None:
        (out,), offsets = results, self.offsets.resolve_neg()
        check_writable(out, [offsets])
        if not len(offsets):
            out.zero_()
        elif out.numel():
            self.launch_parts(out, work, Groups(offsets, len(offsets), len(out)))
            work.call(_zero_tail, out, offsets)

    def rows(self) -> None:
        return None

    def to_schema(self) -> tuple[object, ...]:
        return *super().to_schema(), self.offsets

    @classmethod
    def from_schema(cls, *arguments: object) -> Self:
        return cls(*vars(GatedGemm.from_schema(*arguments[:-1])).values(), arguments[-1])  # type: ignore[call-arg]


@flyc.jit
def _zero_tail(out: fx.Tensor, offsets: fx.Tensor) -> None:
    launch_pdl(zero_tail_kernel(out, offsets), grid=fx.min(out.shape[0].unpack(), _MAX_BLOCKS), block=_THREADS)


@flyc.kernel
def zero_tail_kernel(out: fx.Tensor, offsets: fx.Tensor) -> None:
    rows, columns = out.shape.unpack()
    wait_for_inputs()
    end = fx.min(fx.max(fx.Int64(offsets[offsets.shape[0] - 1]), 0), rows)
    for row in range(end + fx.block_idx.x, rows, fx.grid_dim.x):
        for column in range(fx.thread_idx.x, columns, _THREADS):
            out[row, column] = 0.0


_GROUPED_GEMM = Operator(GroupedGemm)
