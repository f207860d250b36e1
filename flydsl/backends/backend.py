"""The interface that every back end implements."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from ..ir.target import GPUTarget

Dump = Callable[[str, str], None]  # receives a stage's file name and its text
Span = tuple[int, int]  # the addresses [start, end) that an argument covers
Program = Callable[[bytes, Sequence[Span] | None], None]


@dataclass(frozen=True)
class Binary:
    """Everything that compiling a module produces."""

    host: bytes  # an object file that defines `main`
    device: bytes
    kernels: tuple[str, ...]  # the symbols in `device`, in the order in which `main` numbers them


class Backend(Protocol):
    def compile(self, module: Any, target: GPUTarget, dump: Dump | None) -> Binary:
        """Compile a verified MLIR module. This needs no device."""

    def load(self, binary: Binary, target: GPUTarget, device: int) -> Program:
        """Make a binary callable, with its packed arguments and the memory that they cover (``None``: unknown)."""


def backend_for(target: GPUTarget) -> Backend:
    return importlib.import_module(f"{__package__}.{target.backend}")
