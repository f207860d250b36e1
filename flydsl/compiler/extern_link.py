"""Giving extern functions their code."""

import base64
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..expr.extern import ExternFunction

__all__ = ["link_extern"]

_MAGIC = b"BC\xc0\xde", b"\xde\xc0\x17\x0b"  # bare bitcode, and bitcode in a wrapper


def link_extern(
    extern: ExternFunction,
    *,
    bitcode_path: str | os.PathLike[str] | None = None,
    module_init_fn: Callable[[Any], object] | None = None,
) -> ExternFunction:
    """Give an extern function its code, as LLVM bitcode that is linked into each kernel that calls it.

    Args:
        extern: the declaration, from :class:`~flydsl.expr.extern.ffi`.
        bitcode_path: a file such as ``clang -c -emit-llvm`` writes. It is read now.
        module_init_fn: ``module_init_fn(handle)`` runs once for each loaded module that has such a kernel, before its
            first launch. On CUDA the handle is the ``CUmodule`` as an integer. On the CPU, ``handle[name]`` is the
            address of a global variable.

    Returns:
        A new function, which kernels call in place of ``extern``.

    Raises:
        TypeError: if ``extern`` is not from ``ffi``, or ``module_init_fn`` cannot be called.
        ValueError: if the file is not LLVM bitcode.
        FileNotFoundError: if there is no such file.

    Example:
        >>> import pathlib, llvmlite.binding as llvm
        >>> from flydsl.expr.extern import ffi
        >>> code = llvm.parse_assembly("define i32 @triple(i32 %x) { %y = mul i32 %x, 3  ret i32 %y }")
        >>> _ = pathlib.Path("triple.bc").write_bytes(code.as_bitcode())
        >>> triple = link_extern(ffi("triple", ["int32"], "int32"), bitcode_path="triple.bc")
        >>> @flyc.kernel
        ... def triple_kernel(x):
        ...     fx.printf("{}", triple(x))
        >>> @flyc.jit
        ... def run(x):
        ...     triple_kernel(x).launch()
        >>> run(14)
        42
    """
    if not isinstance(extern, ExternFunction):
        raise TypeError(f"link_extern needs the result of ffi(...), got {extern!r}")
    if module_init_fn is not None and not callable(module_init_fn):
        raise TypeError(f"module_init_fn must be callable, got {module_init_fn!r}")
    library = extern._library
    if bitcode_path is not None:
        bitcode = Path(bitcode_path).read_bytes()
        if not bitcode.startswith(_MAGIC):
            raise ValueError(f"{bitcode_path} is not LLVM bitcode; `clang -c -emit-llvm` and `llvm-as` write that")
        library = Path(bitcode_path).name, base64.b64encode(bitcode).decode()
    return dataclasses.replace(extern, _library=library, _on_load=module_init_fn or extern._on_load)
