"""What a device is, for choosing a kernel and a grid."""

from __future__ import annotations

import functools
import os
import sys
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple

from .. import environment
from ..ir import builder
from ..ir.target import IMITATED_MULTIPROCESSORS, MAX_CLUSTER_BLOCKS, GPUTarget, gpu_target

if TYPE_CHECKING:
    import torch
    from torch import UntypedStorage

__all__ = [
    "DeviceProperties", "device_properties", "get_rocm_arch", "get_warp_size", "gpu_count", "is_rdna_arch",
    "resident_clusters",
]  # fmt: skip

CPU = -1  # beside the GPUs' ordinals
_MAX_BLOCKS_PER_SM = 32

cuda_is_imitated = False  # under `flydsl run`, where "cuda" names the CPU
# The memory of the imitated GPU's tensors whose ``data_ptr()`` has been taken. An integer argument may point into it.
exposed_storages: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()


class DeviceProperties(NamedTuple):
    """What kernels on a device are compiled for, and how large it is.

    Attributes:
        target: the architecture.
        multiprocessors: how many SMs run the kernels.
    """

    target: GPUTarget
    multiprocessors: int


@functools.cache
def gpu_driver() -> Any:
    """The driver of this process's GPUs: that of torch's build if torch is loaded, else whichever finds any."""
    from ..backends.cuda import driver as cuda

    version = getattr(sys.modules.get("torch"), "version", None)
    for_amd = getattr(version, "hip", None)
    if not for_amd and (getattr(version, "cuda", None) or cuda.device_count()):
        return cuda
    from ..backends.hip import driver as hip

    return hip if for_amd or hip.device_count() else cuda


@functools.cache
def gpu_count() -> int:
    """The number of usable GPUs."""
    return gpu_driver().device_count()


def device_properties(device: torch.device | str) -> DeviceProperties:
    """The properties of a ``torch.device``, or of a name such as ``"cpu"`` or ``"cuda:1"``.

    The CPU imitates a small GPU of the architecture in the environment variable ``ARCH``, by default ``sm_90a``.

    Returns:
        The architecture that kernels for it are compiled for, and the number of its SMs.

    Raises:
        ValueError: for any other kind of device.
    """
    return properties(ordinal(device), environment.arch())


def resident_clusters(device: torch.device | str, size: int, blocks_per_sm: int = 1) -> int:
    """How many clusters run at once, which is the grid of a persistent kernel, in clusters.

    A cluster lies within one GPC, and those differ in their SMs from card to card. So the driver is asked, once. The
    clusters often have fewer blocks in all than there are SMs.

    Args:
        device: as for :func:`device_properties`.
        size: the blocks in a cluster, up to 8. With 1, it counts plain blocks, on any target.
        blocks_per_sm: how many blocks the kernel's registers and shared memory let an SM hold, up to 32.

    Returns:
        The number of clusters. On the CPU it is what the imitated SMs would hold, and at least 1.

    Raises:
        ValueError: if a number is out of range, or the target has no clusters.

    Example:
        >>> grid = 2 * resident_clusters("cpu", 2)
        >>> grid <= device_properties("cpu").multiprocessors
        True
    """
    for name, value, most in (("size", size, MAX_CLUSTER_BLOCKS), ("blocks_per_sm", blocks_per_sm, _MAX_BLOCKS_PER_SM)):
        if type(value) is not int or not 1 <= value <= most:
            raise ValueError(f"{name} must be an int in 1..{most}, got {value!r}")
    index, (target, multiprocessors) = ordinal(device), device_properties(device)
    if size > 1 and not target.has("clusters"):
        raise ValueError(f"clusters need sm_90 or later, but the target is {target.arch}")
    if size == 1 or index == CPU:
        return max(1, multiprocessors * blocks_per_sm // size)
    return gpu_driver().resident_clusters(index, size, blocks_per_sm)


def ordinal(device: torch.device | str) -> int:
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"kernels run on 'cpu' and 'cuda' devices, got {device!r}")
    return CPU if kind == "cpu" or cuda_is_imitated else int(index) if index else default_gpu()


def get_rocm_arch() -> str:
    """An AMD architecture's name: ``FLYDSL_GPU_ARCH``, ``HSA_OVERRIDE_GFX_VERSION``, ``ARCH``, the GPU's, or gfx942.

    This is for programs written for FlyDSL. It chooses no target: ``flyc.get_backend().target`` is the one in use.
    """
    name = (os.environ.get("FLYDSL_GPU_ARCH") or os.environ.get("HSA_OVERRIDE_GFX_VERSION") or "").lower()
    if not name:
        on_amd = gpu_count() and gpu_driver().BACKEND == "rocm"
        name = environment.arch() or (gpu_driver().architecture(default_gpu()) if on_amd else "")
        return name if name.startswith("gfx") else "gfx942"
    version = name.split(".")
    if len(version) == 3 and all(map(str.isdecimal, version)):
        return "gfx{}{:x}{:x}".format(*map(int, version))
    return name


def is_rdna_arch(arch: str | None = None) -> bool:
    """Whether an AMD architecture, by default :func:`get_rocm_arch`, is of the RDNA family."""
    return (arch or get_rocm_arch()).lower().startswith(("gfx10", "gfx11", "gfx120"))


def get_warp_size(arch: str | None = None) -> int:
    """The number of lanes in a warp, or wave.

    Args:
        arch: an architecture's name. By default it is the target's, as for ``fx.num_warp_threads()``.

    Returns:
        32 on NVIDIA's GPUs and on gfx10 to gfx12, and otherwise 64.

    Example:
        >>> get_warp_size("gfx950"), get_warp_size("gfx1100"), get_warp_size("sm_90a")
        (64, 32, 32)
    """
    if arch is None:
        return current_target().warp_size
    return 32 if arch.lower().startswith(("sm", "gfx10", "gfx11", "gfx12")) else 64


def current_target() -> GPUTarget:
    """That of the trace in progress; outside one, that of a call whose arguments choose none."""
    if builder.tracing():
        return builder.current().trace.target
    return properties(CPU if environment.cross_compiling() else choose_device(None), environment.arch()).target


def _torch_on_gpu() -> Any:
    """torch, if the program has imported it and used a GPU through it."""
    torch = sys.modules.get("torch")
    return torch if torch and torch.cuda.is_initialized() else None


def default_gpu() -> int:
    """The current device: torch's, which may have no context yet, or else the driver's."""
    if torch := _torch_on_gpu():
        return torch.cuda.current_device()
    return gpu_driver().current_device()


def choose_device(of_arguments: int | None) -> int:
    """Where a call runs, given where its arguments are, if anywhere."""
    asked = environment.backend()
    if of_arguments is None:
        on_gpu = not environment.cross_compiling() and (asked == "cuda" or (asked is None and gpu_count()))
        return default_gpu() if on_gpu else CPU
    found = "cpu" if of_arguments == CPU else "cuda"
    if asked not in (None, found) and not environment.cross_compiling():
        raise ValueError(f"the environment asks for the {asked} back end, but the arguments are on a {found} device")
    return of_arguments


def stream_getter(device: int) -> Callable[[int], int]:
    """The quickest function from ``device`` to the handle of torch's current stream on it."""
    torch = _torch_on_gpu()
    return torch._C._cuda_getCurrentRawStream if torch and device != CPU else _current_stream


def _current_stream(device: int) -> int:
    torch = device != CPU and _torch_on_gpu()
    return torch._C._cuda_getCurrentRawStream(device) if torch else 0


def properties(device: int, arch: str | None) -> DeviceProperties:
    if device == CPU and environment.cross_compiling():
        return DeviceProperties(gpu_target(str(arch)), IMITATED_MULTIPROCESSORS)
    return _properties(device, arch)


@functools.cache
def _properties(device: int, arch: str | None) -> DeviceProperties:
    if device == CPU:
        return DeviceProperties(GPUTarget("cpu", arch or environment.DEFAULT_ARCH), IMITATED_MULTIPROCESSORS)
    driver = gpu_driver()
    target = GPUTarget(driver.BACKEND, arch or driver.architecture(device))
    return DeviceProperties(target, driver.multiprocessors(device))
