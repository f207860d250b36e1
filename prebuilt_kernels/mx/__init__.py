"""The OCP microscaling formats: blocks of 32 narrow floats that share a power-of-two scale."""

from ._api import quantize_mx
from ._tensor import MXTensor

__all__ = ["MXTensor", "quantize_mx"]
