"""From a traced module to a binary, with each stage dumped on request."""

from __future__ import annotations

import itertools
from pathlib import Path
from typing import Any

from .. import environment
from ..backends import Binary, backend_for
from ..backends.backend import Dump
from ..ir.bindings import mlir, module_text
from ..ir.reader import functions
from ..ir.target import GPUTarget


def compile_module(module: Any, target: GPUTarget) -> Binary:
    folder = environment.dump_folder()
    dump = _dumper(folder, module) if folder else None
    if dump:
        dump("traced.mlir", module_text(module))
    mlir().optimize(module)
    if dump:
        dump("optimized.mlir", module_text(module))
    return backend_for(target).compile(module, target, dump)


def _dumper(root: Path, module: Any) -> Dump:
    """Writes numbered files into the folder of each kernel in the module, or of the host function if it has none."""
    everything = functions(module)
    folders = [root / each.get("sym_name") for each in [f for f in everything if f.get("fly.kernel")] or everything]
    numbers = itertools.count()
    for folder in folders:
        folder.mkdir(parents=True, exist_ok=True)
        for stale in folder.glob("[0-9][0-9]_*"):
            stale.unlink(missing_ok=True)

    def dump(name: str, text: str) -> None:
        number = next(numbers)
        for folder in folders:
            (folder / f"{number:02}_{name}").write_text(text, encoding="utf-8")

    return dump
