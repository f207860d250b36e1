"""Folding a row's block scales into e4m3 elements and one *factor*, which doubles the tensor cores' rate.

That loses a little. :mod:`.error_model` estimates how much for each token, from what :mod:`.weights` has measured once.
A row that must not fold, of either operand, gets a negative factor, and a tile that holds one runs in bf16. But if the
weights have only a few such rows, those are :mod:`.outliers`.
"""

from .activations import MAX_KEPT, Folding, Workspace, launch_fold
from .error_model import MAX_OUTLIERS, Summary, error_limit, promotion_interval
from .flags import Factors, Flags
from .outliers import is_outlier, launch_copy, outlier_bytes
from .weights import launch_scan

__all__ = [
    "MAX_KEPT",
    "MAX_OUTLIERS",
    "Factors",
    "Flags",
    "Folding",
    "Summary",
    "Workspace",
    "error_limit",
    "is_outlier",
    "launch_copy",
    "launch_fold",
    "launch_scan",
    "outlier_bytes",
    "promotion_interval",
]
