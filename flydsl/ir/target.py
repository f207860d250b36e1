"""What a program is compiled for."""

import re
from dataclasses import dataclass

# The most shared memory that one block may ask for, in KiB (CUDA programming guide, compute capability tables).
_SHARED_KIB = {80: 163, 87: 163, 90: 227, 100: 227, 103: 227, 110: 227}
_SHARED_KIB_OTHERWISE = 99

MAX_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER_BLOCKS = 8
SHARED_ALIGNMENT = 1024
IMITATED_MULTIPROCESSORS = 4  # few, so that small problems take the paths on the CPU that large ones take on a GPU


@dataclass(frozen=True)
class GPUTarget:
    """A back end (``"cuda"`` or ``"cpu"``) and the architecture that it compiles for, or imitates."""

    backend: str
    arch: str
    warp_size: int = 32

    def __post_init__(self) -> None:
        if not re.fullmatch(r"sm_\d{2,3}a?", self.arch) or self.sm < 80:
            raise ValueError(f"the architecture must be sm_80 or later, as in 'sm_90a'; got {self.arch!r}")

    @property
    def sm(self) -> int:
        """The compute capability, as in 90."""
        return int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        return 1024 * _SHARED_KIB.get(self.sm, _SHARED_KIB_OTHERWISE)
