"""The CPU: each GPU thread is a coroutine in native code, and every access is checked."""

from collections.abc import Sequence
from typing import Any

from ...environment import Options
from ...ir.llvm import Module
from ...ir.target import GPUTarget
from .. import toolchain
from ..backend import Binary, Dump, Program
from ..cuda.ptx import generate_ptx
from ..host import compile_host, split
from .launch import CpuProgram
from .machine import emit_kernel

__all__ = ["compile", "fingerprint", "load"]


def fingerprint(text: str) -> Sequence[object]:
    return toolchain.VERSIONS, toolchain.host_cpu()


def compile(module: Any, target: GPUTarget, options: Options, dump: Dump | None) -> Binary:
    host, kernels = split(module)
    image, code = compile_host(host, kernels, target, dump), Module()
    symbols = tuple(emit_kernel(code, kernel) for kernel in kernels)
    if dump:
        dump("cpu.ll", str(code))
        generate_ptx(kernels, target, dump)  # so that the imitated GPU's code can be read with no GPU
    return Binary(image, toolchain.native_object(str(code), level=min(options.opt_level, 1)), symbols)


def load(binary: Binary, target: GPUTarget, device: int) -> Program:
    return CpuProgram(binary)
