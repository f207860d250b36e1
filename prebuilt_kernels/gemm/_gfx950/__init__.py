"""The GEMM for gfx950 (MI350), whose scaled MFMA multiplies the MX formats as they are."""

from .kernel import launch_gfx950
from .launch import make_tiling, run, takes
from .layout import data_view, scale_view, shuffle, unshuffle
from .tiling import ARCH, MAX_PITCH, Tiling

__all__ = [
    "ARCH", "MAX_PITCH", "Tiling", "data_view", "launch_gfx950", "make_tiling", "run", "scale_view", "shuffle", "takes",
    "unshuffle",
]  # fmt: skip
