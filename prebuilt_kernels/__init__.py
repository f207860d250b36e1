"""Ready-made kernels on torch tensors, written in the DSL."""

from .gemm import GemmConfig, PreshuffledWeight, launch_gemm, preshuffle, warm_up_gemm
from .mx import MXTensor, quantize_mx
from .norm import (
    RMSNorm,
    build_rmsnorm_bwd_module,
    build_rmsnorm_module,
    fused_add_rmsnorm,
    rmsnorm,
    rmsnorm_bwd,
    rmsnorm_fwd,
)

__all__ = [
    "GemmConfig",
    "MXTensor",
    "PreshuffledWeight",
    "RMSNorm",
    "build_rmsnorm_bwd_module",
    "build_rmsnorm_module",
    "fused_add_rmsnorm",
    "launch_gemm",
    "preshuffle",
    "quantize_mx",
    "rmsnorm",
    "rmsnorm_bwd",
    "rmsnorm_fwd",
    "warm_up_gemm",
]
