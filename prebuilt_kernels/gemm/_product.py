"""``launch_gemm`` as an operation."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator
from typing import Self

import torch

from flydsl.runtime.device import device_properties

from .._operator import Gradient, Operation, Output, Rows, Work, config_from_text, config_to_text, field_names
from .._tensors import FLOATS, check_device, check_like, has_aligned_rows
from ..mx import MXTensor
from ..mx._formats import BLOCK, FORMATS
from ..mx._fp6 import product_format
from ..tuning._choice import choose
from . import _gfx950, _mma, _sm120
from ._activation import ACTIVATION_SCHEMA, Activation, activation_from_schema, activation_to_schema, check_activation
from ._backward import product_gradient
from ._checks import check_activations, check_writable, may_stay_float, result_shape
from ._config import GemmConfig
from ._groups import Groups
from ._kernels import KERNELS, TUNED, default_kernel
from ._operands import Activations, Packed, Part, Plain, Shuffled
from ._parts import Cutter, Operands
from ._schema import Weight, stored, weight_from_schema, weight_schema, weight_to_schema
from ._task import GemmTask, output_kind
from ._weights import check_weight

_FIELDS = field_names(GemmConfig)
GEMM_SCHEMA = (
    f"Tensor a, Tensor? a_scales, str? a_format, {weight_schema('b')}, str? a_dtype, ScalarType out_dtype, "
    "Tensor? bias, bool exact, str? config"
)


@dataclasses.dataclass
class Gemm(Operation[tuple[torch.Tensor]]):
    schema = f"launch_gemm({GEMM_SCHEMA}) -> Tensor"
    replay_after = 1  # its launchers are the slowest

    a: MXTensor | torch.Tensor
    b: Weight
    a_dtype: str | None
    out_dtype: torch.dtype
    bias: torch.Tensor | None
    exact: bool
    config: GemmConfig | None

    def check(self) -> None:
        check_weight(self.b)
        check_activations(self.a, self.a_dtype)
        check_device("a", self.a.device, "b", self.b.device)
        self.check_shapes()
        if self.out_dtype not in FLOATS:
            raise TypeError(f"out_dtype must be torch.bfloat16, torch.float16 or torch.float32, got {self.out_dtype!r}")
        if not isinstance(self.config, GemmConfig | None):
            raise TypeError(f"config must be a GemmConfig or None, got {type(self.config).__name__}")

    def check_shapes(self) -> None:
        result_shape(self.a.shape, self.b.shape)
        if self.bias is not None:
            check_like("bias", self.bias, FLOATS, self.b.shape[-2:-1], "b", self.b.device)

    def gated_by(self) -> Activation | None:
        return None

    def outputs(self) -> list[Output]:
        return [Output(result_shape(self.a.shape, self.b.shape), self.out_dtype)]

    def allocate(self, out: torch.Tensor | None = None) -> tuple[torch.Tensor]:
        if isinstance(out, torch.Tensor) and out.dtype != self.out_dtype:
            raise TypeError(f"out must be of {self.out_dtype}, which is out_dtype, got {out.dtype}")
        return super().allocate(out)

    def launch(self, results: tuple[torch.Tensor], work: Work) -> None:
        self.launch_parts(results[0], work)

    def launch_parts(
        self, out: torch.Tensor, work: Work, groups: Groups | None = None, sources: torch.Tensor | None = None
    ) -> None:
        """With ``sources`` it multiplies ``a[sources]``, which needs :meth:`can_gather`."""
        for part, config in self.parts(out, groups, sources):
            KERNELS[config.kernel].launch(part, config, work)
            del part  # and with it any copy of a, before the next is made

    def can_gather(self) -> bool:
        """Hopper's pass that quantises ``a`` reads its rows in any order at no cost."""
        return self.a_dtype in FORMATS and self.kernel() == "hopper"

    def kernel(self) -> str:
        """The name of the one that the config asks for, or else the device's own."""
        arch, layout = device_properties(self.b.device).target.arch, type(self.b._tensors)
        kernel = self.config.kernel if self.config else default_kernel(arch)
        kernel = _mma.kernel_name(arch) if kernel == "fma" else kernel
        is_scaled = kernel == "sm120" and device_properties(self.b.device).target.has("scaled_mma")
        if not is_scaled and kernel not in (default_kernel(arch), _mma.kernel_name(arch)):
            raise ValueError(
                f"config asks for the {kernel.replace('hopper', 'Hopper')} kernel, but the device is {arch}"
            )
        if kernel == "hopper" and layout is Shuffled:
            raise ValueError(
                "b is preshuffled for gfx950 or 'mma', but this runs the Hopper kernel: pass b.unshuffle()"
            )
        if kernel != "hopper" and layout is Packed:
            raise ValueError(f"b is preshuffled for the Hopper kernel, but this runs {kernel!r}: pass b.unshuffle()")
        return kernel

    def parts(
        self, out: torch.Tensor, groups: Groups | None = None, sources: torch.Tensor | None = None
    ) -> Iterator[tuple[Part, GemmConfig]]:
        """The launches of a checked product. An empty one has none."""
        x, b, kernel, k = self.a, stored(self.b), self.kernel(), self.b.shape[-1]
        a = Activations(x.data, x.scales, x.dtype) if isinstance(x, MXTensor) else Activations(x, None, self.a_dtype)
        check_writable(out, [each for each in (a.data, a.scales, self.bias, *self.b._tensors) if each is not None])
        if not out.numel():
            return
        if not k:  # an empty sum is that of a block of zeros
            a, k = Activations(out.new_zeros((*x.shape[:-1], BLOCK), dtype=torch.bfloat16), None, None), BLOCK
            sizes = len(b[0]), self.b.shape[-2], FORMATS[self.b.dtype].block_bytes
            b = Plain(data := out.new_zeros(sizes, dtype=torch.uint8), data[..., :1])
        elif a.format == "auto":
            a = a._replace(format="fp8" if self._gains_from_fp8(kernel, out, groups) else None)
        whole = Operands(a._replace(sources=sources), b, None if self.bias is None else self.bias.resolve_neg(), out)
        for operands in Cutter(k, self.gated_by() is not None, groups is not None).parts(whole):
            yield self._part(operands, k, groups)

    def _gains_from_fp8(self, kernel: str, out: torch.Tensor, groups: Groups | None) -> bool:
        """By the sizes and the default configs alone, so that tuning does not change what is computed."""
        batch, (n, k) = 1 if groups else self.b.shape[:-2].numel(), self.b.shape[-2:]
        format = "bf16" if self.a.dtype == torch.bfloat16 else "f16"
        task = GemmTask(batch, out.shape[:-1].numel() // batch, n, k, format, product_format(self.b.dtype))
        task, sms = task.as_batch(groups.matrices) if groups else task, device_properties(out.device).multiprocessors
        return kernel in TUNED and not self.exact and TUNED[kernel].gains_from_fp8(task, sms)

    def _part(self, operands: Operands, k: int, groups: Groups | None) -> tuple[Part, GemmConfig]:
        (a, b, bias, out, first_row), activation = operands, self.gated_by()
        (batch, m, n), format = out.shape, a.format or ("bf16" if a.data.dtype == torch.bfloat16 else "f16")
        kind = output_kind(n, out.element_size(), has_aligned_rows(out))
        b_format = product_format(self.b.dtype)
        task = GemmTask(batch, m, n if activation is None else 2 * n, k, format, b_format, bool(self.exact), kind)
        sms = device_properties(out.device).multiprocessors
        part = Part(task, a.flat(), b, bias, out, sms, activation, groups, first_row)
        return part, self.config_for(part)

    def config_for(self, part: Part) -> GemmConfig:
        """The given or tuned one, with its open fields filled in; or the 16-bit kernel's, if only that can run."""
        task, device = GemmTask(*part.problem), device_properties(part.out.device)
        typical = task if part.groups is None else task.as_batch(part.groups.matrices)
        config = self.config or choose(typical, part.out.device)
        if config.kernel == "sm120" and _sm120.takes(task):
            return _sm120.choose_config(typical, device, config)
        if config.kernel == "sm120" or (config.kernel == "gfx950" and not _gfx950.takes(part)):
            return _mma.choose_config(typical, device)
        if self.config and config.kernel not in TUNED:
            return _mma.choose_config(typical, device, config)
        return config

    def gradient(self, results: tuple[torch.Tensor]) -> Gradient | None:
        return product_gradient(self.b)

    def rows(self) -> Rows | None:
        """With a batch of weights, only the axes in front of the batch."""
        axes = len(self.a.shape) - (1 if len(self.b.shape) == 2 else 3)
        return Rows(("a", "a_scales"), axes) if axes >= 0 else None

    def flops(self) -> int:
        return 2 * math.prod(self.outputs()[0].shape[:-1]) * self.b.shape[-2] * self.b.shape[-1]

    def autocast(self) -> tuple[str, ...]:
        return ("a",) if may_stay_float(self.a_dtype) else ()

    def to_schema(self) -> tuple[object, ...]:
        a = (self.a.data, self.a.scales, self.a.dtype) if isinstance(self.a, MXTensor) else (self.a, None, None)
        config = config_to_text(self.config, GemmConfig, _FIELDS)
        return *a, *weight_to_schema(self.b), self.a_dtype, self.out_dtype, self.bias, bool(self.exact), config

    @classmethod
    def from_schema(cls, *arguments: object) -> Self:
        data, scales, format, *weight, a_dtype, out_dtype, bias, exact, config = arguments
        a = data if scales is None else MXTensor(data, scales, format)  # type: ignore[arg-type]
        b = weight_from_schema(*weight)  # type: ignore[arg-type]
        return super().from_schema(a, b, a_dtype, out_dtype, bias, exact, config_from_text(config, GemmConfig))


@dataclasses.dataclass
class GatedGemm(Gemm):
    schema = f"gated_gemm({GEMM_SCHEMA}, {ACTIVATION_SCHEMA}) -> Tensor"
    no_gradient = "launch_gemm has no gradient with an activation: leave that out, and apply it to the result"

    activation: Activation | None

    def check(self) -> None:
        super().check()
        if self.activation is not None:
            check_activation(self.activation, self.b.shape[-2], "b")

    def gated_by(self) -> Activation | None:
        return self.activation

    def outputs(self) -> list[Output]:
        *leading, n = result_shape(self.a.shape, self.b.shape)
        return [Output((*leading, n if self.activation is None else n // 2), self.out_dtype)]

    def gradient(self, results: tuple[torch.Tensor]) -> None:
        return None

    def to_schema(self) -> tuple[object, ...]:
        return *super().to_schema(), *activation_to_schema(self.activation)

    @classmethod
    def from_schema(cls, *arguments: object) -> Self:
        activation = activation_from_schema(*arguments[-2:])  # type: ignore[arg-type]
        return cls(*vars(Gemm.from_schema(*arguments[:-2])).values(), activation)  # type: ignore[call-arg]
