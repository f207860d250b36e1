"""RMSNorm on torch tensors."""

from __future__ import annotations

import torch

from .._tensors import FLOATS, check_tensor
from ._operations import BACKWARD, FORWARD

EPS = 1e-5


def rmsnorm_fwd(
    x: torch.Tensor, weight: torch.Tensor | None, eps: float = EPS, store_rstd: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """:func:`rmsnorm`, which can also keep what :func:`rmsnorm_bwd` needs.

    Args:
        x, weight, eps: as for :func:`rmsnorm`.
        store_rstd: whether to keep each row's ``rsqrt(mean(x**2) + eps)``.

    Returns:
        ``(y, rstd)``, where ``rstd`` is f32, or ``None`` without ``store_rstd``.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device.

    Example:
        >>> rmsnorm_fwd(torch.tensor([[1.0, -7.0]]), torch.ones(2), store_rstd=True)
        (tensor([[ 0.2000, -1.4000]]), tensor([0.2000]))
    """
    y, _, rstd = FORWARD.run((x, None, weight, eps, store_rstd))
    return y, rstd if store_rstd else None


def rmsnorm_bwd(
    x: torch.Tensor, weight: torch.Tensor | None, dout: torch.Tensor, rstd: torch.Tensor, eps: float = EPS
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The gradients of :func:`rmsnorm`, from one pass over ``x`` and ``dout``. They have no gradient themselves.

    Args:
        x, weight: those of the forward pass.
        dout: the gradient of its result.
        rstd: what :func:`rmsnorm_fwd` stored.
        eps: has no effect, since ``rstd`` holds it already.

    Returns:
        ``(dx, dweight)``, in the types of ``x`` and ``weight``. With no weight, ``dweight`` is ``None``.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device.

    Example:
        >>> x, weight = torch.tensor([[1.0, -7.0]]), torch.ones(2)
        >>> y, rstd = rmsnorm_fwd(x, weight, store_rstd=True)
        >>> rmsnorm_bwd(x, weight, torch.ones(1, 2), rstd)
        (tensor([[0.2240, 0.0320]]), tensor([ 0.2000, -1.4000]))
    """
    dx, dweight = BACKWARD.run((x, weight, dout, None, rstd))
    return dx, None if weight is None else dweight


def rmsnorm(x: torch.Tensor, weight: torch.Tensor | None, eps: float = EPS) -> torch.Tensor:
    """``x * rsqrt(mean(x**2) + eps) * weight`` along the last axis, computed in f32 and rounded once.

    ``x`` and ``weight`` have gradients.

    Args:
        x: ``[..., N]``, in bf16, f16 or f32.
        weight: ``[N]``, in any of those types, or ``None`` for ones.
        eps: is added to the mean.

    Returns:
        A tensor of the shape and the type of ``x``.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device.

    Example:
        >>> rmsnorm(torch.tensor([[1.0, -7.0]]), torch.ones(2))
        tensor([[ 0.2000, -1.4000]])
    """
    return FORWARD.run((x, None, weight, eps, False))[0]


def fused_add_rmsnorm(
    x: torch.Tensor, residual: torch.Tensor | None, weight: torch.Tensor | None, eps: float = EPS, prenorm: bool = True
) -> tuple[torch.Tensor, torch.Tensor] | torch.Tensor:
    """:func:`rmsnorm` of ``x + residual``, in one kernel. All three tensors have gradients.

    The sum is first rounded to the type that torch gives it, so an f32 residual stays f32.

    Args:
        x, weight, eps: as for :func:`rmsnorm`.
        residual: of the shape of ``x``, in bf16, f16 or f32. With ``None``, the sum is ``x`` itself.
        prenorm: whether to return the sum too.

    Returns:
        ``(y, x + residual)``, or without ``prenorm`` only ``y``, which has the type of ``x``.

    Raises:
        TypeError, ValueError: for a wrong type, shape or device.

    Example:
        >>> fused_add_rmsnorm(torch.tensor([[0.0, -8.0]]), torch.ones(1, 2), torch.ones(2))
        (tensor([[ 0.2000, -1.4000]]), tensor([[ 1., -7.]]))
    """
    y, added, _ = FORWARD.run((x, residual, weight, eps, False))
    return (y, x if residual is None or added is None else added) if prenorm else y


class RMSNorm(torch.nn.RMSNorm):
    """``torch.nn.RMSNorm``, with its arguments and its state, computed by :func:`rmsnorm`.

    Args:
        normalized_shape: the last axes of the input, which are normalised together.
        eps: is added to the mean square. By default it is the machine epsilon of f32.
        elementwise_affine: whether the layer has a ``weight``.
        device, dtype: those of the weight.

    Example:
        >>> layer = RMSNorm(2)
        >>> layer(torch.tensor([[1.0, -7.0]])).sum().backward()
        >>> layer.weight.grad
        tensor([ 0.2000, -1.4000])
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        """The input, normalised over its last axes and multiplied by the weight.

        Args:
            x: a tensor whose shape ends in ``normalized_shape``.

        Returns:
            A tensor of the shape and the type of ``x``.

        Raises:
            TypeError, ValueError: if ``x`` has another type, shape or device.
        """
        check_tensor("x", x, FLOATS)
        axes = len(self.normalized_shape)
        if x.shape[-axes:] != self.normalized_shape:
            raise ValueError(f"the shape of x must end in {self.normalized_shape}, got {tuple(x.shape)}")
        rows, weight = x.flatten(-axes), None if self.weight is None else self.weight.flatten()
        y = rmsnorm(rows, weight, torch.finfo(torch.float32).eps if self.eps is None else self.eps)
        return y if axes == 1 else y.view(x.shape)
