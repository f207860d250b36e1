"""NVIDIA GPUs: PTX from LLVM, loaded by the driver."""

from typing import Any

from ...ir.target import GPUTarget
from ..backend import Binary, Dump, Program
from ..host import compile_host, split
from .ptx import generate_ptx

__all__ = ["compile", "load"]


def compile(module: Any, target: GPUTarget, dump: Dump | None) -> Binary:
    host, kernels = split(module)
    image = compile_host(host, kernels, target, dump)
    ptx = generate_ptx(kernels, target, dump)
    return Binary(image, ptx.encode(), tuple(kernel.get("sym_name") for kernel in kernels))


def load(binary: Binary, target: GPUTarget, device: int) -> Program:
    from .driver import load_program

    return load_program(binary, device)
