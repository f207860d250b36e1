"""Reading an array's description from its DLPack capsule."""

import ctypes
import math
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any, NamedTuple

from ..expr import numeric as n
from ..runtime.device import CPU

_HOST_DEVICES, _GPU_DEVICES = (1, 3, 11), (2, 10, 13)  # DLDeviceType: CPU and pinned; CUDA, ROCm and managed
_TYPES = {  # by DLDataTypeCode and bits
    **{(0, bits): n.SIGNED[bits] for bits in (8, 16, 32, 64)},
    **{(1, bits): n.UNSIGNED[bits] for bits in (8, 16, 32, 64)},
    (2, 16): n.Float16, (2, 32): n.Float32, (2, 64): n.Float64, (4, 16): n.BFloat16, (6, 8): n.Boolean,
    (8, 8): n.Float8E4M3, (9, 8): n.Float8E4M3B11FNUZ, (10, 8): n.Float8E4M3FN, (11, 8): n.Float8E4M3FNUZ,
    (12, 8): n.Float8E5M2, (13, 8): n.Float8E5M2FNUZ, (14, 8): n.Float8E8M0FNU,
}  # fmt: skip


class Array(NamedTuple):
    """Memory, as any producer describes it. Strides count elements."""

    address: int
    dtype: Any
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    device: int | None  # None for a tensor that has no memory
    owner: Any  # keeps the memory alive
    read_only: bool = False


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def read_dlpack(producer: Any) -> Array:
    capsule = producer.__dlpack__()
    tensor = _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.device_type not in _HOST_DEVICES + _GPU_DEVICES:
        raise TypeError(
            f"kernels run on the CPU, CUDA and ROCm, but this array has DLPack's device type {tensor.device_type}"
        )
    if (tensor.code, tensor.bits) not in _TYPES or tensor.lanes != 1:
        raise TypeError(f"no scalar type matches DLPack's code {tensor.code} of {tensor.lanes} x {tensor.bits} bits")
    shape = tuple(tensor.shape[: tensor.ndim])
    strides = (
        tensor.strides[: tensor.ndim] if tensor.strides else (math.prod(shape[i + 1 :]) for i in range(len(shape)))
    )
    device = CPU if tensor.device_type in _HOST_DEVICES else tensor.device_id
    return Array(
        (tensor.data or 0) + tensor.byte_offset,
        _TYPES[tensor.code, tensor.bits],
        shape,
        tuple(strides),
        device,
        capsule,
    )
