"""What the API reference lists: names, members and docstrings. The tests use it too, so it needs no Sphinx."""

import ast
import functools
import importlib
import inspect
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

PUBLIC = (
    "flydsl", "flydsl.autotune", "flydsl.compiler", "flydsl.expr", "flydsl.compiler.extern_link",
    "flydsl.compiler.protocol", "flydsl.expr.arith", "flydsl.expr.extern", "flydsl.expr.nvvm", "flydsl.expr.rocdl",
    "flydsl.expr.rocdl.cdna3", "flydsl.expr.rocdl.cdna4", "flydsl.extension.coop", "flydsl.extension.random",
    "flydsl.extension.epilogue", "flydsl.extension.schedulers", "flydsl.extension.softmax",
    "flydsl.runtime.device", "flydsl.viz", "prebuilt_kernels", "prebuilt_kernels.compat", "prebuilt_kernels.hf",
)  # fmt: skip

PACKAGES = "flydsl", "prebuilt_kernels"
# Users get these from a function or a subscript, so their constructors are left out.
RESULTS = {
    "Autotuner", "BlockReduce", "BlockScan", "ComposedLayout", "CompiledFunction", "CopyAtom", "GemmExplanation",
    "GroupReduce", "JitFunction", "KernelCall", "KernelFunction", "KernelInfo", "MemoryLine", "MemoryReport", "MmaAtom",
    "Picture", "Pointer", "PreshuffledWeight", "Search", "Tensor", "TensorArgument", "ThrCopy", "ThrMma", "TiledCopy",
    "TiledMma", "TmaAtom", "Tuple3D",
}  # fmt: skip
_METHODS = types.FunctionType, property, functools.cached_property, classmethod, staticmethod


@functools.cache
def public_names() -> dict[str, dict[str, Any]]:
    """Each module's objects by name. One that several modules offer under one name belongs to the first."""
    names: dict[str, dict[str, Any]] = {}
    for path in PUBLIC:
        module = importlib.import_module(path)
        offered = {name: getattr(module, name) for name in module.__all__ if name != "__version__"}
        names[path] = {
            name: value
            for name, value in offered.items()
            if not inspect.ismodule(value) and not any(earlier.get(name) is value for earlier in names.values())
        }
    return names


class Assignment(NamedTuple):
    """The statement that gives a constant or a type alias its value, and the string under it."""

    module: str
    name: str
    value: ast.expr
    line: int
    docstring: str | None


@functools.cache
def syntax(module: str) -> ast.Module:
    return ast.parse(inspect.getsource(sys.modules[module]))


@functools.cache
def assignment(module: str, name: str) -> Assignment | None:
    """Where the global ``name`` of one of our modules is assigned. Imports are followed to the module that has it."""
    value = getattr(sys.modules[module], name)
    others = [each for each in sorted(sys.modules) if each.partition(".")[0] in PACKAGES]
    for holder in (each for each in [module, *others] if vars(sys.modules[each]).get(name) is value):
        body = syntax(holder).body
        for statement, following in zip(body, [*body[1:], None], strict=True):
            match statement:
                case ast.Assign([target], assigned) | ast.AnnAssign(target, value=ast.expr() as assigned):
                    if name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                        text = following and ast.get_docstring(ast.Module([following], []))
                        return Assignment(holder, name, assigned, statement.lineno, text)
    return None


def function_of(value: Any) -> Any:
    """The function or class whose source defines a wrapped function, a preset, a property or a callable object."""
    value = inspect.unwrap(getattr(value, "__func__", value))
    if isinstance(value, property):
        return value.fget
    if isinstance(value, functools.partial | functools.cached_property):
        return value.func
    return value if inspect.isclass(value) or inspect.isroutine(value) else inspect.unwrap(type(value).__call__)


def home(module: str, name: str) -> str:
    """The module that defines a public name."""
    value = public_names()[module][name]
    return function_of(value).__module__ if callable(value) else assignment(module, name).module


def description(module: str, name: str) -> str | None:
    """The docstring of a public name. That of a constant is under its assignment, or else is its class's."""
    value = public_names()[module][name]
    if isinstance(value, functools.partial) and inspect.isclass(value.func):
        rest = ", ".join(f"``{each.name}``" for each in parameters(value))
        return value.__doc__ + (f" See there for {rest}." if rest else "")
    return (not callable(value) and assignment(module, name).docstring) or own_docstring(value)


def own_docstring(value: Any) -> str | None:
    text = getattr(value, "__func__", value).__doc__
    return text and inspect.cleandoc(text)


def member_docstring(cls: type, name: str) -> str | None:
    """The member's own, or that of what it overrides."""
    return next(filter(None, (own_docstring(vars(base)[name]) for base in cls.__mro__ if name in vars(base))), None)


def members(cls: type) -> dict[str, Any]:
    """The methods and properties that are listed under a class: its own, and those of our bases that have no entry.

    Of the special methods, those with a docstring count. Those marked ``:meta private:`` do not.
    """
    public = [value for names in public_names().values() for value in names.values() if inspect.isclass(value)]
    shown = {each for base in cls.__mro__[1:] if base in public for each in base.__mro__}
    found: dict[str, Any] = {}
    for base in cls.__mro__:
        if base not in shown and base.__module__.partition(".")[0] in PACKAGES:
            found |= {name: member for name, member in vars(base).items() if name not in found}
    return {
        name: member
        for name, member in found.items()
        if isinstance(member, _METHODS) or (callable(member) and hasattr(member, "__wrapped__"))
        if not name.startswith("_") or (name in ("__call__", "__getitem__") and callable(member) and member.__doc__)
        if ":meta private:" not in (member_docstring(cls, name) or "")
    }


def parameters(value: Callable[..., object]) -> list[inspect.Parameter]:
    """Of a function, a method or a class's constructor, without ``self``. A class that has none gives none."""
    if inspect.isclass(value) and not any(map(inspect.isfunction, (value.__init__, value.__new__))):
        return []
    if Protocol in getattr(value, "__bases__", ()):
        return []
    listed = list(inspect.signature(value.__func__ if isinstance(value, classmethod) else value).parameters.values())
    return [each for each in listed[isinstance(value, classmethod) :] if each.name != "self" and each.name[0] != "_"]
