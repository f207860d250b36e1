"""Folding a row's block scales into e4m3 elements and one *factor*, which doubles the tensor cores' rate.

That loses a little. :mod:`.error_model` estimates how much for each token, from what :mod:`.weights` has measured once.
A row that must not fold, of either operand, gets a negative factor, and a tile that holds one runs in bf16.
"""

from .activations import MAX_KEPT, Folding, Workspace, launch_fold
from .error_model import Summary, error_limit, promotion_interval
from .flags import Factors, Flags
from .weights import launch_scan

__all__ = [
    "MAX_KEPT",
    "Factors",
    "Flags",
    "Folding",
    "Summary",
    "Workspace",
    "error_limit",
    "launch_fold",
    "launch_scan",
    "promotion_interval",
]
