"""Where a function's source comes from, and programs whose size or shape could defeat the rewriter."""

import linecache
import runpy
import subprocess
import sys

import pytest

import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.compiler.flow import source as rewriting


def cell(source, name):
    """Run source as IPython does."""
    linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
    namespace = {"fx": fx}
    exec(compile(source, name, "exec"), namespace)
    return namespace["f"]


def test_notebook_cells_and_long_functions(same):
    returns = "".join(f"    if x == {i - 90}: return y + {i}\n    y = x * {i}\n" for i in range(100))
    chain = "".join(f"    elif x == {i - 140}: y = {i}\n" for i in range(150))
    same(
        cell(f"def f(x):\n    y = 0\n{returns}    return y\n", "<cell 1>"),
        cell(f"def f(x):\n    if x > 20: y = 0\n{chain}    else: y = -x\n    return y\n", "<cell 2>"),
        cell("import math\ndef f(x):\n    return math.prod([2, 3]) if x else 0", "<cell 3>"),
    )


class Base:
    def offset(self):
        return 100


class Scaler(Base):
    __factor = 3

    @flyc.jit
    def apply(self, x):
        if x > 0:
            return x * self.__factor + super().offset()
        return x


def test_methods_and_the_original_function(same):
    code = Scaler.apply.__wrapped__.__code__
    same(lambda x: Scaler().apply(x), expected=lambda x: x * 3 + 100 if x > 0 else x)
    assert Scaler.apply.__wrapped__.__code__ is code
    assert Scaler.apply.__wrapped__(Scaler(), 2) == 106


def test_a_function_with_no_source(same, run):
    namespace = {}
    exec("def straight(x): return x + 1\ndef branching(x): return 1 if x else 2", namespace)
    same(namespace["straight"])
    with pytest.raises(RuntimeError, match=r"(?s)Python bool.*the source of branching is missing"):
        run(namespace["branching"])


def test_a_file_that_is_edited_after_import(same, run, tmp_path):
    source = "def f(x):\n    return {} if x else 2\n\ndef g(x):\n    return {} if x else 4\n"
    seen, unseen = tmp_path / "seen.py", tmp_path / "unseen.py"
    modules = []
    for path in (seen, unseen):
        path.write_text(source.format(1, 3))
        modules.append(runpy.run_path(str(path)))
    flyc.jit(modules[0]["f"])
    for path in (seen, unseen):
        path.write_text(source.format(111, 333))
    same(modules[0]["f"], modules[0]["g"], runpy.run_path(str(seen))["g"])
    with pytest.raises(RuntimeError, match="has changed since it was imported"):
        run(modules[1]["f"])


def test_rewritten_code_comes_from_disk_and_is_never_stale(tmp_path, monkeypatch):
    def load(value):
        path.write_text(f"def f(x):\n    return {value} if x else 2\n")
        return runpy.run_path(str(path))["f"]

    def in_a_new_process(function):
        rewriting._twin.cache_clear()
        rewriting._versions.pop(str(path), None)
        return rewriting.Rewritable(function, "@flyc.jit").rewritten()

    def counting(*args, original=rewriting._rewrite):
        rewrites.append(args)
        return original(*args)

    path, rewrites = tmp_path / "edited.py", []
    monkeypatch.setattr(rewriting, "_rewrite", counting)
    monkeypatch.setenv("FLYDSL_RUNTIME_CACHE_DIR", str(tmp_path / "cache"))
    old = load(1)
    first, second = in_a_new_process(old), in_a_new_process(old)
    assert first.__code__ == second.__code__ != old.__code__ and second(True) == 1 and len(rewrites) == 1
    (entry,) = (tmp_path / "cache/python").iterdir()
    entry.write_bytes(entry.read_bytes()[:-1])
    assert in_a_new_process(old)(True) == 1 and len(rewrites) == 2
    assert in_a_new_process(load(111))(True) == 111 and len(rewrites) == 3
    assert in_a_new_process(old) is old  # the file's entry is not what this function does


@pytest.mark.parametrize("device", ["cpu"])
def test_tracing_is_linear_in_predicated_statements(run):
    def calls(n):
        """Counted and not timed, so that a busy machine cannot fail the test."""
        counts = []

        def unrolled(x):
            values, events = [x + i for i in fx.range_constexpr(n)], iter(range(10**9))
            sys.setprofile(lambda *_: next(events))
            for i in fx.range_constexpr(n):
                if x > i:
                    values[i] += 1
            sys.setprofile(None)
            counts.append(next(events))
            return values[0]

        try:
            run(unrolled)
        finally:
            sys.setprofile(None)
        return counts[0]

    assert calls(200) < 11 * calls(20)


def test_a_program_on_the_command_line():
    program = """
import flydsl.compiler as flyc, flydsl.expr as fx
@flyc.jit
def show(n):
    if n > 2:
        fx.printf("{} is large", n)
show(2), show(3)
"""
    done = subprocess.run([sys.executable, "-c", program, "an argument"], capture_output=True, text=True, check=True)
    assert done.stdout == "3 is large\n"
