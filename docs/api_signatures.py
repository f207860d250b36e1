"""Signatures for the API reference, with each type as the source spells it.

An evaluated annotation has lost its aliases, so they are read from the syntax tree. A public name becomes a link to its
entry. So does a class or an alias that is not public but has a docstring, and those are collected in ``HELPER_TYPES``.
Any other alias is replaced by its definition, a type variable by its bound, and ``Annotated[Any, X]`` by ``X``.
"""

import ast
import builtins
import copy
import dataclasses
import inspect
import sys
import types
from typing import Any, TypeVar, get_overloads

from api_names import PACKAGES, Assignment, assignment, function_of, parameters, public_names, syntax

HELPER_TYPES: dict[str, type | Assignment] = {}
# How a result follows from the operands is for type checkers. A reader finds it under Returns.
_PLAINLY = {"OrNumber[V]": "OperandLike", "OrScalar[V]": "OperandLike", "V": "Operand", "Operand": "Numeric | Vector"}
_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


def public_path(name: str, value: object) -> str | None:
    """The full name of the entry for an object, which is looked for under ``name`` first."""
    entries = [(key, module) for module, names in public_names().items() for key in names if names[key] is value]
    return next((f"{module}.{key}" for key, module in sorted(entries, key=lambda entry: entry[0] != name)), None)


class _Qualifier(ast.NodeTransformer):
    """Rewrites an annotation of ``module`` with full names. Sphinx shows only the last part of one after a ``~``."""

    def __init__(self, module: str, expanding: tuple[str, ...] = ()) -> None:
        self.module, self.expanding = module, expanding

    def visit(self, node: ast.AST) -> ast.AST:
        if plain := _PLAINLY.get(ast.unparse(node).removeprefix("n.")):
            return _Qualifier("flydsl.expr.arith").visit(ast.parse(plain, mode="eval").body)
        return super().visit(node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        """A union, in which two aliases may have brought in the same member."""
        left, right = (ast.unparse(self.visit(side)) for side in (node.left, node.right))
        return ast.Name(left if right in left.split(" | ") else f"{left} | {right}")

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return self.visit(ast.parse(node.value, mode="eval").body) if isinstance(node.value, str) else node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if ast.unparse(node.value) == "Literal":
            return ast.Subscript(ast.Name("~typing.Literal"), node.slice)
        if ast.unparse(node.value) == "Annotated":
            return self.visit(node.slice.elts[1])
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        try:
            owner = eval(ast.unparse(node.value), vars(sys.modules[self.module]))
        except NameError:  # a library that only type checkers import
            return node
        is_ours = inspect.ismodule(owner) and owner.__name__.partition(".")[0] in PACKAGES
        return self._named(owner.__name__, node.attr) if is_ours else node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in self.expanding:
            return ast.Constant(...)
        if hasattr(sys.modules[self.module], node.id):
            return self._named(self.module, node.id)
        if hasattr(builtins, node.id):
            return ast.Name(f"~builtins.{node.id}")
        return ast.Name(f"~{next((m for m in public_names() if node.id in public_names()[m]), 'typing')}.{node.id}")

    def _named(self, module: str, name: str) -> ast.AST:
        value = getattr(sys.modules[module], name)
        if path := public_path("DType" if name == "NumericMeta" else name, value):  # the second is the low-level name
            return ast.Name(f"~{path}")
        if found := assignment(module, name):
            if found.docstring and not name.startswith("_"):
                return _helper(f"{found.module}.{name}", found)
            return _Qualifier(found.module, (*self.expanding, name)).definition(found)
        if isinstance(value, types.UnionType):  # another library's alias
            return self.visit(ast.parse(repr(value), mode="eval").body)
        package = value.__module__.partition(".")[0]
        if package in PACKAGES:
            return _helper(f"{value.__module__}.{value.__name__}", value)
        return ast.Name(f"torch.{name}" if package == "torch" else f"~{value.__module__}.{name}")

    def definition(self, found: Assignment) -> ast.AST:
        node = copy.deepcopy(found.value)
        if not isinstance(node, ast.Call):
            return self.visit(node)
        is_variable = isinstance(getattr(sys.modules[found.module], found.name), TypeVar)
        bounds = [*node.args[1:], *(each.value for each in node.keywords if each.arg == "bound")] if is_variable else []
        return ast.Name(" | ".join(ast.unparse(self.visit(each)) for each in bounds) or f"~typing.{found.name[1:]}")


def _helper(path: str, definition: type | Assignment) -> ast.AST:
    HELPER_TYPES[path] = definition
    return ast.Name(f"~{path}")


def _annotation(node: ast.expr, module: str) -> str:
    return ast.unparse(_Qualifier(module).visit(copy.deepcopy(node)))


def alias_definition(found: Assignment) -> str:
    return ast.unparse(_Qualifier(found.module).definition(found))


def _definition(function: Any) -> ast.FunctionDef | None:
    """``None`` for a lambda, or a function that Python generated."""
    code, module = getattr(function, "__code__", None), function.__module__
    if code is None or module.partition(".")[0] not in PACKAGES or not code.co_filename.endswith(".py"):
        return None
    functions = (node for node in ast.walk(syntax(module)) if isinstance(node, ast.FunctionDef))
    return next((f for f in functions if min(x.lineno for x in [f, *f.decorator_list]) == code.co_firstlineno), None)


def _fields(cls: type) -> dict[str, ast.AnnAssign]:
    (found,) = (node for node in syntax(cls.__module__).body if getattr(node, "name", "") == cls.__name__)
    return {node.target.id: node for node in found.body if isinstance(node, ast.AnnAssign)}


def _declarations(value: Any) -> tuple[str, dict[str, ast.expr | None], dict[str, ast.expr | None]]:
    """The module that defines a callable, and there the annotation and the default of each parameter."""
    function = function_of(value)
    if inspect.isclass(function):
        for constructor in map(function_of, filter(inspect.isfunction, (function.__init__, function.__new__))):
            if node := _definition(constructor):
                return constructor.__module__, *_arguments(node)
        if not (dataclasses.is_dataclass(function) or hasattr(function, "_fields")):
            return function.__module__, {}, {}
        fields = _fields(function).values()
        return function.__module__, {f.target.id: f.annotation for f in fields}, {f.target.id: f.value for f in fields}
    node = _definition(function)
    return function.__module__, *(_arguments(node) if node else ({}, {}))


def _arguments(node: ast.FunctionDef) -> tuple[dict[str, ast.expr | None], dict[str, ast.expr | None]]:
    given, positional = node.args, [*node.args.posonlyargs, *node.args.args]
    every = filter(None, [*positional, given.vararg, *given.kwonlyargs, given.kwarg])
    defaults = [*zip(positional[::-1], given.defaults[::-1], strict=False)]
    defaults += zip(given.kwonlyargs, given.kw_defaults, strict=True)
    annotations = {each.arg: each.annotation for each in every} | {"return": node.returns}
    return annotations, {each.arg: default for each, default in defaults}


def _default(value: object, written: ast.expr | None) -> str:
    """A constant's value says more than its name, but ``SyncScope.System`` says more than ``''``."""
    if isinstance(written, ast.Attribute | ast.Call):
        return ast.unparse(written)
    return "..." if repr(value).startswith("<") else repr(value)


def result_type(value: Any) -> str | None:
    module, annotations, _ = _declarations(value)
    node = annotations.get("return")
    if node and ast.unparse(node) == "Any" and (overloads := get_overloads(function_of(value))):
        return " | ".join(dict.fromkeys(_annotation(_definition(each).returns, module) for each in overloads))
    if node and inspect.isgeneratorfunction(function_of(value)) and hasattr(value, "__wrapped__"):  # a context manager
        return f"~contextlib.AbstractContextManager[{_annotation(node.slice, module)}]"
    return node and _annotation(node, module)


def property_type(cls: type, name: str, member: Any) -> str | None:
    """What its function returns. For a lambda, it is the type that the class or a base declares for the name."""
    declared = (base for base in cls.__mro__ if name in inspect.get_annotations(base))
    if (result := result_type(member)) or not (base := next(declared, None)):
        return result
    return _annotation(_fields(base)[name].annotation, base.__module__)


def signature(value: Any) -> str:
    """What follows the name of a function, a method or a class, as in ``(x: int, *, fast: bool = False) -> None``."""
    module, annotations, defaults = _declarations(value)
    parts: list[str] = []
    for each in parameters(value):
        if each.kind is each.KEYWORD_ONLY and not any(part.startswith("*") for part in parts):
            parts.append("*")
        parts.append(_STARS.get(each.kind, "") + each.name)
        if node := annotations.get(each.name):
            parts[-1] += f": {_annotation(node, module)}"
        if each.default is not each.empty:
            parts[-1] += f" = {_default(each.default, defaults.get(each.name))}"
    if inspect.isclass(value):
        return f"({', '.join(parts)})" if parts else ""
    made = function_of(value)  # by a preset, if it is a class
    result = f"~{public_path(made.__name__, made)}" if inspect.isclass(made) else result_type(value)
    return f"({', '.join(parts)})" + (f" -> {result}" if result else "")
