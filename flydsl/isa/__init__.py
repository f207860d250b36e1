"""Hardware instructions, a file per family. Importing a file registers its instructions."""

from . import atomic, bits, buffer, cluster, cp_async, matrix, mbarrier, mfma, mma, sync, tma, warp, wave, wgmma

__all__ = [
    "atomic", "bits", "buffer", "cluster", "cp_async", "matrix", "mbarrier", "mfma", "mma", "sync", "tma", "warp",
    "wave", "wgmma",
]  # fmt: skip
