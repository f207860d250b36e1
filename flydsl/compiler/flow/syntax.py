"""Building syntax trees, and asking which names they read and write."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

RUNTIME = "_fly_"  # the name of the `regions` module in rewritten code, and the prefix of every generated name
RESULT = f"{RUNTIME}result"
ITEM = f"{RUNTIME}item"  # the prefix of the names that hold a loop's item until its target is assigned
SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_READ_ONLY_METHODS = {"copy", "count", "get", "index", "items", "keys", "values"}


def code(template: str, at: Any, **holes: Any) -> list[Any]:
    """Statements parsed from ``template`` and placed on the line of ``at``. Holes stand for expressions or blocks."""

    class Fill(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> Any:
            return holes.get(node.id, node)

        def visit_Expr(self, node: ast.Expr) -> Any:
            filled: Any = self.visit(node.value)
            if isinstance(filled, list):
                return filled or ast.copy_location(ast.Pass(), node)
            node.value = filled
            return node

    tree = ast.parse(template)
    node: Any
    for node in ast.walk(tree):
        node.lineno = node.end_lineno = at.lineno
        node.col_offset = node.end_col_offset = at.col_offset
    return Fill().visit(tree).body


def expression(template: str, at: Any, **holes: Any) -> Any:
    return code(template, at, **holes)[0].value


def called_name(node: ast.AST) -> str | None:
    """The last name of the callee, if ``node`` is a call."""
    callee = node.func if isinstance(node, ast.Call) else None
    return getattr(callee, "id", None) or getattr(callee, "attr", None)


def walk_scope(nodes: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """``ast.walk`` that does not enter nested functions and classes."""
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        if not isinstance(node, SCOPES):
            pending += ast.iter_child_nodes(node)


def reads(nodes: Iterable[ast.AST]) -> Iterator[str]:
    """Each occurrence of a name that is read, in nested functions too."""
    for top in nodes:
        for node in ast.walk(top):
            if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                yield node.id
            elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
                yield node.target.id


def writes(nodes: Iterable[ast.AST]) -> set[str]:
    """The names of this scope that are bound."""
    found = list(walk_scope(nodes))
    private = {n for c in found if isinstance(c, _COMPREHENSIONS) for g in c.generators for n in ast.walk(g.target)}
    names = set()
    for node in found:
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load) and node not in private:
            names.add(node.id)
        elif isinstance(node, ast.alias):
            names.add(node.asname or node.name.partition(".")[0])
        elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.MatchAs | ast.MatchStar) and node.name:
            names.add(node.name)
    return names


def mutates(nodes: Iterable[ast.AST]) -> tuple[set[str], set[str]]:
    """The names that are stored into by subscript or attribute, and those that have a method called on them."""
    stored: set[str] = set()
    called: set[str] = set()
    for node in (each for top in nodes for each in ast.walk(top)):
        root: Any
        if isinstance(node, ast.Subscript | ast.Attribute) and not isinstance(node.ctx, ast.Load):
            root, names = node, stored
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr not in _READ_ONLY_METHODS
        ):
            root, names = node.func, called
        else:
            continue
        while isinstance(root, ast.Subscript | ast.Attribute):
            root = root.value
        if isinstance(root, ast.Name):
            names.add(root.id)
    return stored, called


def read_before_written(block: Sequence[ast.stmt], bound: set[str]) -> set[str]:
    """The names whose earlier value ``block`` may read. ``bound`` gains those that it certainly binds."""
    exposed: set[str] = set()
    for node in block:
        if isinstance(node, ast.If):
            exposed |= set(reads([node.test])) - bound
            then, otherwise = set(bound), set(bound)
            exposed |= read_before_written(node.body, then) | read_before_written(node.orelse, otherwise)
            bound |= then & otherwise
        elif isinstance(node, ast.For):
            exposed |= set(reads([node.iter])) - bound | read_before_written(node.body, bound | writes([node.target]))
        elif isinstance(node, ast.With):
            exposed |= set(reads(node.items)) - bound | read_before_written(node.body, bound)
        elif isinstance(node, ast.FunctionDef):
            own = writes(node.body) | {each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg)}
            exposed |= set(reads([node])) - own - bound
            bound.add(node.name)
        else:
            exposed |= set(reads([node])) - bound
            if isinstance(node, ast.Assign):
                bound |= writes(node.targets)
    return exposed
