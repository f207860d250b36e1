"""What a device is, for choosing a kernel and a grid."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from .. import environment
from ..ir.target import GPUTarget

__all__ = ["DeviceProperties", "device_properties", "gpu_count"]

CPU = -1  # beside the GPUs' ordinals
_IMITATED_MULTIPROCESSORS = 4  # few, so that small problems take the paths that large ones take on a GPU


class DeviceProperties(NamedTuple):
    """What kernels on a device are compiled for, and how many multiprocessors run them."""

    target: GPUTarget
    multiprocessors: int


def gpu_count() -> int:
    """The number of usable GPUs."""
    from ..backends.cuda import driver

    return driver.device_count()


def device_properties(device: Any) -> DeviceProperties:
    """The properties of a ``torch.device``, or of a name such as ``"cpu"`` or ``"cuda:1"``.

    The CPU imitates a small GPU of the architecture in the environment variable ``ARCH``, by default ``sm_90a``.
    """
    kind, _, index = str(device).partition(":")
    if kind not in ("cpu", "cuda"):
        raise ValueError(f"kernels run on 'cpu' and 'cuda' devices, got {device!r}")
    return properties(CPU if kind == "cpu" else int(index) if index else default_gpu(), environment.arch())


def default_gpu() -> int:
    from ..backends.cuda import driver

    return driver.current_device()


@functools.cache
def properties(device: int, arch: str | None) -> DeviceProperties:
    if device == CPU:
        return DeviceProperties(GPUTarget("cpu", arch or environment.DEFAULT_ARCH), _IMITATED_MULTIPROCESSORS)
    from ..backends.cuda import driver

    target = GPUTarget("cuda", arch or driver.architecture(device))
    return DeviceProperties(target, driver.attribute(device, "MULTIPROCESSOR_COUNT"))
