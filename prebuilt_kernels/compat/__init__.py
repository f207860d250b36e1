"""FlyDSL's GEMM and host functions under their own names, for programs and data that were made for it."""

from ._elements import (
    e8m0_to_f32,
    f32_to_e8m0,
    f32_to_mxfp4,
    fp6_e2m3_to_f32,
    mxfp4_to_f32,
    pack_fp6_e2m3,
    pack_uint4,
)
from ._gemm import launch_gemm
from ._quantizers import per_1x32_f4_quant, per_1x32_f6_quant, per_1x32_f8_quant
from ._shuffles import e8m0_shuffle, shuffle_scale_w4, shuffle_weight, shuffle_weight_w4

__all__ = [
    "e8m0_shuffle", "e8m0_to_f32", "f32_to_e8m0", "f32_to_mxfp4", "fp6_e2m3_to_f32", "launch_gemm", "mxfp4_to_f32",
    "pack_fp6_e2m3", "pack_uint4", "per_1x32_f4_quant", "per_1x32_f6_quant", "per_1x32_f8_quant", "shuffle_scale_w4",
    "shuffle_weight", "shuffle_weight_w4",
]  # fmt: skip
