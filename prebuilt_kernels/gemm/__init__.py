"""Matrix products with MX weights."""

from ._api import launch_gemm
from ._config import GemmConfig
from ._warm_up import warm_up_gemm
from ._weights import PreshuffledWeight, preshuffle

__all__ = ["GemmConfig", "PreshuffledWeight", "launch_gemm", "preshuffle", "warm_up_gemm"]
