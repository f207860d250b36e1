"""Ready-made kernels on torch tensors, written in the DSL."""

from .gemm import GemmConfig, PreshuffledWeight, launch_gemm, preshuffle, warm_up_gemm
from .mx import MXTensor, quantize_mx

__all__ = ["GemmConfig", "MXTensor", "PreshuffledWeight", "launch_gemm", "preshuffle", "quantize_mx", "warm_up_gemm"]
