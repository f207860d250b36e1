"""RMSNorm, forward and backward."""

from ._api import RMSNorm, fused_add_rmsnorm, rmsnorm, rmsnorm_bwd, rmsnorm_fwd
from ._builders import build_rmsnorm_bwd_module, build_rmsnorm_module

__all__ = [
    "RMSNorm", "build_rmsnorm_bwd_module", "build_rmsnorm_module", "fused_add_rmsnorm", "rmsnorm", "rmsnorm_bwd",
    "rmsnorm_fwd",
]  # fmt: skip
