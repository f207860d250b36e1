"""From a Python function to its rewritten twin."""

from __future__ import annotations
import __future__

import ast
import copy
import functools
import linecache
import types
from collections.abc import Callable
from typing import Any

from ...ir.source import Site
from . import regions
from .rewrite import Rewriter
from .syntax import RUNTIME, code

_LAZY_ANNOTATIONS = __future__.annotations.compiler_flag


class Rewritable:
    """A function and its source as of now: the file may change before the function is first traced."""

    def __init__(self, function: Any, decorator: str) -> None:
        if not isinstance(function, types.FunctionType):
            raise TypeError(f"{decorator} goes on a Python function, got {function!r}")
        self.function, self.site = function, Site(function.__code__.co_filename, function.__code__.co_firstlineno)
        linecache.checkcache(self.site.file)
        self._lines = linecache.getlines(self.site.file, function.__globals__)

    def rewritten(self) -> Callable[..., Any]:
        """The twin shares the original's globals and cells. With no source to rewrite, it is the original."""
        original = self.function
        twin_code = _rewrite(original.__code__, "".join(self._lines))
        if twin_code is None:
            return original
        cells = dict(zip(original.__code__.co_freevars, original.__closure__ or (), strict=True))
        closure = tuple({**cells, RUNTIME: types.CellType(regions)}[name] for name in twin_code.co_freevars)
        twin = types.FunctionType(twin_code, original.__globals__, original.__name__, original.__defaults__, closure)
        twin.__kwdefaults__ = original.__kwdefaults__
        return twin


@functools.lru_cache(maxsize=16)
def _definitions(source: str) -> dict[tuple[str, int], tuple[ast.FunctionDef, str | None]]:
    """Each function by its name and first line, with the class around it."""
    found = {}

    def visit(parent: ast.AST, owner: str | None) -> None:
        for node in ast.iter_child_nodes(parent):
            if isinstance(node, ast.FunctionDef):
                found[node.name, min([node.lineno, *(each.lineno for each in node.decorator_list)])] = node, owner
            if not isinstance(node, ast.expr):
                visit(node, node.name if isinstance(node, ast.ClassDef) else owner)

    try:
        visit(ast.parse(source), None)
    except SyntaxError:
        return {}
    return found


@functools.lru_cache(maxsize=1024)
def _compile(name: str, filename: str, line: int, free: tuple[str, ...], source: str) -> types.CodeType | None:
    if (name, line) not in _definitions(source):
        return None
    node, owner = copy.deepcopy(_definitions(source)[name, line])
    node.decorator_list, node.name = [], f"{RUNTIME}function"  # under its own name it would capture itself
    # The enclosing function makes the free variables cells again, and the class mangles private names again.
    wrapper = f"def outer({', '.join((RUNTIME, *free))}):\n BODY"
    module = code(wrapper, node, BODY=[Rewriter().visit(node)])
    module = code(f"class {owner}:\n BODY", node, BODY=module) if owner else module
    compiled = compile(ast.Module(module, []), filename, "exec", dont_inherit=True, flags=_LAZY_ANNOTATIONS)
    while compiled.co_name != node.name:
        compiled = [each for each in compiled.co_consts if isinstance(each, types.CodeType)][-1]
    return compiled


def _rewrite(original: types.CodeType, source: str) -> types.CodeType | None:
    compiled = _compile(original.co_name, original.co_filename, original.co_firstlineno, original.co_freevars, source)
    return compiled and compiled.replace(co_name=original.co_name, co_qualname=original.co_qualname)
