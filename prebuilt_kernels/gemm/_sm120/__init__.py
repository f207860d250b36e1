"""The GEMM for sm_120 and sm_121, whose block-scaled ``mma.sync`` multiplies the MX formats as they are.

It is the kernel of ``_mma`` with another multiplier. It has never run on hardware, so it is no default: a config
names it, or a search has checked it on the card.
"""

from .._gfx950 import prepare
from .heuristic import candidates, choose_config, takes
from .launch import explain, launch

__all__ = ["candidates", "choose_config", "explain", "launch", "prepare", "takes"]
