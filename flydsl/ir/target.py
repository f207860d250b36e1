"""What a program is compiled for."""

from dataclasses import dataclass

from ..errors import CompileError
from .architectures import FEATURES, architecture

MAX_BLOCK = (1024, 1024, 64)
MAX_BLOCK_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_CLUSTER_BLOCKS = 8
SHARED_ALIGNMENT = 1024
IMITATED_MULTIPROCESSORS = 4  # few, so that small problems take the paths on the CPU that large ones take on a GPU


@dataclass(frozen=True)
class GPUTarget:
    """What a kernel is compiled for. In a trace it is ``flyc.get_backend().target``.

    Attributes:
        backend: ``"cuda"``, ``"rocm"`` or ``"cpu"``.
        arch: the architecture that it compiles for, or on the CPU imitates, such as ``"sm_90a"`` or ``"gfx950"``.
        warp_size: the lanes of a warp, which follow from the architecture.

    Raises:
        ValueError: if the architecture is unknown, or does not go with the other two.

    Example:
        >>> target = flyc.GPUTarget("cuda", "sm_89")
        >>> target.has("cp_async"), target.has("tma"), target.max_shared_bytes
        (True, False, 101376)
    """

    backend: str
    arch: str
    warp_size: int = 0  # by default, and in any case, the architecture's

    def __post_init__(self) -> None:
        known = architecture(self.arch)
        if self.backend not in ("cpu", known.backend):
            raise ValueError(f"the {self.backend} back end cannot compile for {self.arch}")
        if self.warp_size not in (0, known.warp_size):
            raise ValueError(f"a warp of {self.arch} has {known.warp_size} lanes, not {self.warp_size}")
        object.__setattr__(self, "warp_size", known.warp_size)

    def has(self, feature: str) -> bool:
        """Whether kernels for this target can use a ``feature``, as in ``target.has("tma")``.

        Returns:
            A Python ``bool``, so an ``if`` on it is decided while tracing.

        Raises:
            ValueError: if the name is not in the manual's table of features, which the message lists.
        """
        if feature not in FEATURES:
            raise ValueError(f"the features are {', '.join(FEATURES)}; got {feature!r}")
        return feature in architecture(self.arch).features

    def require(self, feature: str, what: str) -> None:
        """Raise a ``CompileError`` that says which architectures ``what`` needs, unless the target has ``feature``."""
        if not self.has(feature):
            raise CompileError(f"{what} needs {FEATURES[feature]}, but the target is {self.arch}")

    @property
    def is_amd(self) -> bool:
        """Whether the architecture is AMD's, and not NVIDIA's."""
        return architecture(self.arch).backend == "rocm"

    @property
    def sm(self) -> int:
        """The compute capability, as in 90; on AMD it is 0."""
        return 0 if self.is_amd else int(self.arch.removeprefix("sm_").removesuffix("a"))

    @property
    def max_shared_bytes(self) -> int:
        """The most shared memory that a block can have."""
        return self.shared_bytes_per_sm - architecture(self.arch).reserved_shared_bytes

    @property
    def shared_bytes_per_sm(self) -> int:
        """The shared memory of an SM, or the LDS of a CU. NVIDIA's driver takes 1 KiB of it for each block."""
        return 1024 * architecture(self.arch).shared_kib

    @property
    def registers_per_sm(self) -> int:
        """The 32-bit registers that the threads of an SM share."""
        return architecture(self.arch).registers

    @property
    def threads_per_sm(self) -> int:
        """The most threads that an SM holds at once."""
        return architecture(self.arch).threads

    @property
    def blocks_per_sm(self) -> int:
        """The most blocks that an SM holds at once."""
        return architecture(self.arch).blocks


def gpu_target(arch: str) -> GPUTarget:
    """The target of a real GPU of this architecture."""
    return GPUTarget(architecture(arch).backend, arch)
