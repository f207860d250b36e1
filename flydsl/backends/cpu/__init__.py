"""The CPU: each GPU thread is a coroutine in native code, and every access is checked."""

from collections.abc import Sequence
from typing import Any

from ...environment import Options
from ...ir.llvm import Module
from ...ir.target import GPUTarget
from .. import bitcode, toolchain
from ..backend import Binary, Dump, OnLoad, Program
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
        generate_ptx(kernels, target, options, dump)  # so that the imitated GPU's code can be read with no GPU
    libraries = bitcode.linked(kernels, (toolchain.VERSIONS[2], *toolchain.host_cpu()))
    return Binary(image, toolchain.native_object(str(code), min(options.opt_level, 1), libraries=libraries), symbols)


def load(binary: Binary, target: GPUTarget, device: int, on_load: OnLoad = ()) -> Program:
    return CpuProgram(binary, on_load)
