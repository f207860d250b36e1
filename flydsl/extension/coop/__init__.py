"""Reductions and scans over the threads of a warp or of a block."""

from . import universal
from .universal import *  # noqa: F403

__all__ = ["universal"]
__all__ += universal.__all__
