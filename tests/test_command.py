"""The ``flydsl`` command."""

import pkgutil
import subprocess
import sys
import tomllib
from pathlib import Path

import llvmlite
import pytest

from flydsl.__main__ import main
from flydsl.ir import bindings
from flydsl.viz import show

ROOT = Path(__file__).parents[1]


def test_the_script_is_declared():
    assert (
        pkgutil.resolve_name(tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]["flydsl"])
        is main
    )


def test_show_prints_or_saves(tmp_path, capsys):
    assert main(["show", "(2,2):(2,1)", "--tile", "(1, 4)"]) == 0
    assert main(["show", "(4,8):(1,4)", "--bits", "16", "-o", str(tmp_path / "x.svg")]) == 0
    assert capsys.readouterr().out.endswith("0 | T0V0 T0V1 T1V0 T1V1\n")
    assert (tmp_path / "x.svg").read_text() == show("(4,8):(1,4)", bits=16).svg()


@pytest.mark.parametrize(
    ("layout", "file", "message"),
    [
        ("(4,8", "x.svg", "not a layout"),
        ("(999,999)", "x.svg", "too large"),
        ("4:1", "x.png", "must end in .svg"),
        ("4:1", "missing/x.svg", "No such file"),
    ],
)
def test_a_refusal_writes_nothing(layout, file, message, tmp_path, capsys):
    assert main(["show", layout, "-o", str(tmp_path / file)]) == 2
    out, err = capsys.readouterr()
    assert message in err
    assert not out and not list(tmp_path.iterdir())


def test_a_reader_may_leave_early():
    command = [sys.executable, "-m", "flydsl", "show", "(128,128):(100000,1)"]  # more than a pipe holds
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"(128,128):(100000,1)\n"
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 0


def info(capsys):
    assert main(["info"]) == 0
    return dict(line.split(None, 1) for line in capsys.readouterr().out.splitlines() if line.startswith(" "))


def test_info(device, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "1")
    lines = info(capsys)
    assert "multiprocessors" in lines["cpu" if str(device) == "cpu" else "cuda:0"]
    assert (lines["cache"], lines["llvmlite"]) == (str(tmp_path), llvmlite.__version__)


def test_info_goes_on_past_what_is_broken(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "flydsl.backends.toolchain", None)
    monkeypatch.setenv("FLYDSL_RUNTIME_ENABLE_CACHE", "0")
    lines = info(capsys)
    assert lines["LLVM"].startswith("error: ")
    assert lines["MLIR"] == bindings.version()
    assert lines["cache"] == "off"
