"""The docstrings that the API reference shows. ``make docs`` checks their references, and that each name is listed."""

import ast
import doctest
import enum
import fnmatch
import inspect
import re
import runpy
import sys
import textwrap
import types
from functools import partial
from pathlib import Path

import pytest
import torch

import flydsl
import flydsl.compiler as flyc
import flydsl.expr as fx
from flydsl.environment import DEFAULT_ARCH
from flydsl.ir.architectures import ARCHITECTURES
from flydsl.isa.instruction import Instruction
from flydsl.viz import show

DOCS = Path(__file__).parents[1] / "docs"
SOURCES = tuple(str(DOCS.parent / package) for package in ("flydsl", "prebuilt_kernels"))
api = types.SimpleNamespace(**runpy.run_path(str(DOCS / "api_names.py")))
PYTHONS_OWN = "partial(", "Create a new function"
PREBUILT = [module for module in api.PUBLIC if module.startswith("prebuilt_kernels")]


def entries(module):
    """The name, the object and the docstring of each entry, the members of classes included."""
    for name, value in api.public_names()[module].items():
        yield name, value, api.description(module, name) or ""
        for member, method in api.members(value).items() if inspect.isclass(value) else ():
            yield f"{name}.{member}", method, api.member_docstring(value, member) or ""


def described(docstring, section):
    """The names that a section describes, as in ``a, b: what they are``."""
    body = re.search(rf"^{section}:\n((?:    .*\n?)+)", docstring, re.MULTILINE)
    heads = re.findall(r"^    (\S[^:\n]*)", body[1], re.MULTILINE) if body else []
    return {name.strip(" *") for head in heads for name in head.split(",")}


def arguments(value):
    return {each.name for each in api.parameters(value)} if callable(getattr(value, "__func__", value)) else set()


def listed(page):
    """The module, the name and the directive's options of each entry that a page of the reference chooses."""
    for module, body in re.findall(r"^\.\. api:: (\S+)\n((?:(?:   .*)?\n)*)", page.read_text(), re.MULTILINE):
        words, options = re.sub(r":.*", "", body).split() or ["*"], dict(re.findall(r":([\w-]+): ?(.*)", body))
        for name in api.public_names()[module]:
            if any(
                fnmatch.fnmatchcase(name, word) or ("." in word and word == api.home(module, name)) for word in words
            ):
                yield module, name, options


def mentioned(docstring):
    """The names that a docstring describes in a section, or sets as code in its text. Examples do not count."""
    text = docstring.partition("\nExample:")[0]
    code = re.findall(r"\w+", " ".join(text.split("``")[1::2]))
    return {*code, *described(text, "Args"), *described(text, "Attributes")}


def raised(function, depth=1):
    """The exceptions that a function or a constructor raises itself, or through its module's private functions."""
    if inspect.isclass(function):
        for constructor in map(vars(function).get, ("__init__", "__post_init__", "__class_getitem__")):
            yield from raised(api.function_of(constructor), depth) if constructor else ()
    elif inspect.isfunction(function) and inspect.getfile(function).startswith(SOURCES) and function.__name__[0] != "<":
        for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
            match node:
                case ast.Raise(ast.Call(ast.Name(name))) if name.endswith("Error"):
                    yield name
                case ast.Call(ast.Name(name)) if depth and name[0] == "_":
                    yield from raised(function.__globals__.get(name), depth - 1)


def full_entries(module):
    """All but those that may be short: the low-level names, the vector types and the classes that are only results."""
    short = {name for home, name, _ in listed(DOCS / "api/lowlevel.md") if home == module}
    short |= {name for _, name, options in listed(DOCS / "api/vectors.md") if "names-only" in options}
    return [each for each in entries(module) if each[0].partition(".")[0] not in short and each[0] not in api.RESULTS]


def instructions(value):
    """Those that the source of a function or a class traces, itself or through its module's private functions."""
    function = api.function_of(value)
    scope = vars(sys.modules[function.__module__])
    for first, second in set(re.findall(r"(?<![\w.])(\w+)(?:\.(\w+))?\(", inspect.getsource(function))):
        called = getattr(scope.get(first), second, None) if second else scope.get(first)
        if inspect.isclass(called) and issubclass(called, Instruction):
            yield called
        elif first[0] == "_" and inspect.isfunction(called) and called is not function:
            yield from instructions(called)


def architectures(label):
    vendors = {"all": ("cuda", "rocm"), "nvidia": ("cuda",), "amd": ("rocm",)}
    return {
        name for name, arch in ARCHITECTURES.items() if label in arch.features or arch.backend in vendors.get(label, ())
    }


def test_a_section_is_read_to_its_end():
    text = "Does.\n\nArgs:\n    a, *b: one\n        and: more\n    c: two\n\nRaises:\n    d: never"
    assert described(text, "Args") == {"a", "b", "c"}


@pytest.mark.parametrize("module", api.PUBLIC)
def test_every_name_has_a_docstring(module):
    assert not [name for name, _, text in entries(module) if not text or text.startswith((f"{name}(", *PYTHONS_OWN))]


@pytest.mark.parametrize("module", api.PUBLIC)
def test_every_documented_argument_exists(module):
    strays = {name: described(text, "Args") - arguments(value) for name, value, text in entries(module)}
    assert not {name: stray for name, stray in strays.items() if stray}


@pytest.mark.parametrize("module", api.PUBLIC)
def test_every_argument_is_mentioned(module):
    lacking = {
        name: arguments(value) - mentioned(text)
        for name, value, text in full_entries(module)
        if not isinstance(value, enum.EnumType)
    }
    assert not {name: missing for name, missing in lacking.items() if missing}


@pytest.mark.parametrize("module", api.PUBLIC)
def test_every_result_is_described(module):
    """A docstring with no sections may leave that to its first line, if the signature names the result's type."""
    lacking = []
    for name, value, text in full_entries(module):
        if callable(getattr(value, "__func__", value)) and inspect.isfunction(function := api.function_of(value)):
            result, sections = str(function.__annotations__["return"]), set(re.findall(r"^(\w+):$", text, re.MULTILINE))
            is_due = result.endswith("Any") or (sections and not re.fullmatch(r"None|.*Iterator\[None\]", result))
            lacking += [name] * bool(is_due and not sections & {"Returns", "Yields"})
    assert not lacking


@pytest.mark.parametrize("module", api.PUBLIC)
def test_every_exception_is_named(module):
    lacking = {
        name: {error for error in raised(api.function_of(value)) if error not in text}
        for name, value, text in full_entries(module)
        if not isinstance(value, partial) and not re.search(r"errors\s+are|and\s+errors", text)  # see another entry
    }
    assert not {name: missing for name, missing in lacking.items() if missing}


@pytest.mark.parametrize("page", ["nvvm", "rocdl"])
def test_the_targets_of_an_entry_have_its_instructions(page):
    checked = 0
    for module, name, options in listed(DOCS / f"api/{page}.md"):
        if name in ("s_barrier", "s_waitcnt"):  # which trace theirs only for AMD
            continue
        labelled = architectures(options["targets"])
        for instruction in instructions(api.public_names()[module][name]):
            if instruction.needs:
                assert labelled == architectures(instruction.needs), name
            assert hasattr(instruction, "ptx") or not labelled & architectures("nvidia"), name
            assert hasattr(instruction, "amdgpu") or not labelled & architectures("amd"), name
            checked += 1
    assert checked > 10


@pytest.mark.parametrize("module", api.PUBLIC)
def test_the_examples(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FLYDSL_COMPILE_BACKEND", "cpu")  # even where a call has no tensor, and there is a GPU
    imports = {"torch": torch, "flydsl": flydsl, "flyc": flyc, "fx": fx, "show": show}
    own = {} if module == "flydsl.expr" else api.public_names()[module]
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for text, name in {text: name for name, _, text in entries(module)}.items():
        assert "Example:" not in text or ">>>" in text, f"the example of {name} cannot be run"
        asked = re.search(r"Run this with ``ARCH=(\w+)", text)
        monkeypatch.setenv("ARCH", asked[1] if asked else DEFAULT_ARCH)
        monkeypatch.setitem(sys.modules, "example", scope := types.ModuleType("example"))
        runner.run(doctest.DocTestParser().get_doctest(text, vars(scope) | own | imports, name, module, 0))
    assert not runner.failures


@pytest.mark.parametrize("module", PREBUILT)
def test_every_argument_of_a_prebuilt_function_is_documented(module):
    lacking = {
        name: arguments(value) - described(text, "Args") - described(text, "Attributes")
        for name, value, text in entries(module)
        if name not in api.RESULTS
    }
    assert not {name: missing for name, missing in lacking.items() if missing}


@pytest.mark.parametrize("module", PREBUILT)
def test_every_prebuilt_function_has_an_example(module):
    functions = [name for name, value in api.public_names()[module].items() if not inspect.isclass(value)]
    assert not [name for name in functions if ">>>" not in api.description(module, name)]
