"""A type checker, and so an editor, sees what each public name is."""

import importlib
import re
import subprocess
import sys
from pathlib import Path

MODULES = {
    "fx": "flydsl.expr",
    "fx.nvvm": "flydsl.expr.nvvm",
    "fx.rocdl": "flydsl.expr.rocdl",
    "fx.coop": "flydsl.extension.coop",
    "fx.random": "flydsl.extension.random",
    "flyc": "flydsl.compiler",
}
# An unused `type: ignore` is an error, so each one says that its line is refused.
PROGRAM = """
from typing import assert_type

import flydsl.compiler as flyc
import flydsl.expr as fx

@flyc.kernel
def kernel(t: fx.Tensor, four: fx.Float32x4, n: fx.Constexpr[int]) -> None:
    assert_type(n, int)
    assert_type(fx.slice(t, (None, 0)), fx.Tensor)
    assert_type(fx.thread_idx.x.to(fx.Float32), fx.Float32)
    assert_type(fx.exp2(2 * t.load() + four).to(fx.Float16), fx.Vector)
    assert_type(fx.elem_less(fx.select(t.shape, [1, 0]), (4, 4)), fx.Boolean)
    assert_type(fx.UniversalCopy128b(), fx.UniversalCopy)
    assert_type(fx.sqrt(2.0), fx.Numeric)
    assert_type(fx.fma(fx.Float32(2), t.load(), 1.0), fx.Vector)
    assert_type(fx.isnan(four).select(0, four)[:2], fx.Vector)
    assert_type(fx.min(fx.ceildiv(fx.block_idx.x, n), 4), fx.Int32)
    assert_type(fx.max(fx.Int32(3), 0.5), fx.Numeric)
    assert_type(fx.where(fx.Boolean(True), 1, 0.5), fx.Float32)
    assert_type(fx.coop.warp_reduce(fx.lane_id().bitcast(fx.Float32), "max"), fx.Float32)
    t.store(fx.atomic_add(fx.get_iter(t), 1.0))  # type: ignore[arg-type]
    t.store(t)  # type: ignore[arg-type]
    fx.exp2(four, fast=True)  # type: ignore[call-arg]

assert_type(kernel(), flyc.KernelCall)
"""
# Reading the installed packages would be slow. An unknown type among the operands would match every argument.
NUMPY = """
from typing import Any

class number: ...
class bool_: ...
def __getattr__(name: str) -> Any: ...
"""


def test_mypy_knows_every_name_and_no_other(tmp_path):
    names = [f"{alias}.{name}" for alias, home in MODULES.items() for name in importlib.import_module(home).__all__]
    names.remove("fx.Constexpr")  # it has a meaning only in an annotation
    lines = [*PROGRAM.splitlines(), *(f"{alias}.misspelt  # type: ignore[attr-defined]" for alias in MODULES)]
    program = tmp_path / "program.py"
    program.write_text("\n".join([*lines, *(f"reveal_type({name})" for name in names)]))
    (tmp_path / "numpy.pyi").write_text(NUMPY)

    quick = ["--no-site-packages", "--ignore-missing-imports", "--follow-imports=silent", "--cache-dir=/dev/null"]
    command = [sys.executable, "-m", "mypy", "--config-file=", "--warn-unused-ignores", *quick, program]
    report = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True).stdout

    assert not [line for line in report.splitlines() if ": error:" in line]
    revealed = re.findall(r'Revealed type is "(.*)"', report)
    assert not [name for name, kind in zip(names, revealed, strict=True) if kind == "Any"]
