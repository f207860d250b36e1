"""Hardware instructions, a file per family. Importing a file registers its instructions."""

from . import atomic, bits, cluster, cp_async, matrix, mbarrier, mma, sync, tma, warp, wgmma

__all__ = ["atomic", "bits", "cluster", "cp_async", "matrix", "mbarrier", "mma", "sync", "tma", "warp", "wgmma"]
