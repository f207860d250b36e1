"""The second pass: conditions and loops are handed to ``regions``."""

from __future__ import annotations

import ast
import collections
import itertools
from typing import Any

from .jumps import lower_jumps
from .syntax import (
    ITEM,
    RUNTIME,
    SCOPES,
    called_name,
    code,
    expression,
    mutates,
    read_before_written,
    reads,
    walk_scope,
    writes,
)
from .variables import Usage

_IF = """
{r} = {rt}.If(TEST, {usage})
if {r}.then:
    BODY
if {r}.otherwise():
    if {r}.traced:
        {names} = {r}.bindings
    ORELSE
if {r}.traced:
    {names} = {r}.finish()
"""
_FOR = """
{r} = {rt}.Loop(ITERABLE, {usage})
for TARGET in {r}:
    if {r}.traced:
        {names} = {r}.bindings
    BODY
if {r}.traced:
    {names} = {r}.bindings
"""


def _has_walrus(*nodes: ast.AST) -> bool:
    """Such an expression cannot move into a lambda, so it stays plain Python."""
    return any(isinstance(each, ast.NamedExpr | ast.Yield | ast.Await) for each in walk_scope(nodes))


class Rewriter(ast.NodeTransformer):
    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._reads: collections.Counter[str] = collections.Counter()
        self._closures: list[ast.AST] = []
        self._globals: set[str] = set()

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        outer = self._reads, self._closures, self._globals
        declarations = [each for each in walk_scope(node.body) if isinstance(each, ast.Global | ast.Nonlocal)]
        lower_jumps(node)
        self._reads = collections.Counter(reads(node.body))
        self._closures = [each for each in walk_scope(node.body) if isinstance(each, SCOPES)]
        self._globals = {name for each in declarations if isinstance(each, ast.Global) for name in each.names}
        node.body = declarations + self._block(node.body)
        self._reads, self._closures, self._globals = outer
        return node

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        """Declarations move to the top of the function, ahead of the generated assignments."""
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        visited = map(self.visit, statements)
        return [each for result in visited for each in (result if isinstance(result, list) else [result])]

    def _region(self, template: str, usage: Usage) -> str:
        names = "[" + ", ".join(usage.assigned) + "]"
        return template.format(r=f"{RUNTIME}{next(self._numbers)}", rt=RUNTIME, names=names, usage=tuple(usage))

    def _usage(self, block: list[ast.stmt], flag: str | None) -> Usage:
        assigned = {name for name in writes(block) if not name.startswith(ITEM)}
        return Usage(
            assigned=tuple(sorted(assigned - self._globals)),
            mentioned=tuple(sorted(assigned | {name for name in reads(block) if not name.startswith(RUNTIME)})),
            globals=tuple(sorted(assigned & self._globals)),
            flag=flag,
        )

    def visit_If(self, node: Any) -> Any:
        if called_name(node.test) == "const_expr":
            node.body, node.orelse = self._block(node.body), self._block(node.orelse)
            return node
        template = self._region(_IF, self._usage(node.body + node.orelse, node.flag))
        return code(
            template, node, TEST=self._test(node.test), BODY=self._block(node.body), ORELSE=self._block(node.orelse)
        )

    def visit_For(self, node: Any) -> Any:
        usage, inside = self._usage(node.body, node.stop), set(walk_scope(node.body))
        exposed = read_before_written(node.body, set()) | set(reads(c for c in self._closures if c not in inside))
        stored, called = mutates(node.body)
        usage = usage._replace(
            exposed=tuple(sorted(exposed.intersection(usage.assigned))),
            read_later=tuple(sorted((self._reads - collections.Counter(reads(node.body))).keys() & usage.assigned)),
            stored=tuple(sorted(stored)),
            called=tuple(sorted(called)),
        )
        iterable = self.visit(node.iter)
        if called_name(iterable) == "range":
            iterable.args.insert(0, iterable.func)
            iterable.func = expression(f"{RUNTIME}.call_range", node)
        return code(self._region(_FOR, usage), node, ITERABLE=iterable, TARGET=node.target, BODY=self._block(node.body))

    def visit_Assert(self, node: ast.Assert) -> Any:
        message = self.visit(node.msg) if node.msg else expression(repr(ast.unparse(node.test)), node)
        node.test = expression(f"{RUNTIME}.holds(TEST, lambda: TEXT)", node, TEST=self._test(node.test), TEXT=message)
        return node

    # Expressions

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that the operands of ``and`` need no common type."""
        if isinstance(node, ast.BoolOp) and not _has_walrus(*node.values[1:]):
            return self._chain(node, [expression(f"{RUNTIME}.truth(X)", v, X=self._test(v)) for v in node.values])
        return self.visit(node)

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        first, rest = values[0], self._chain(node, values[1:]) if len(values) > 2 else values[1]
        return expression(f"{RUNTIME}.{name}(FIRST, lambda: REST)", node, FIRST=first, REST=rest)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if _has_walrus(*node.values[1:]):
            return self.generic_visit(node)
        return self._chain(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return expression(f"{RUNTIME}.not_(X)", node, X=self._test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _has_walrus(node.body, node.orelse):
            return self.generic_visit(node)
        holes = {"TEST": self._test(node.test), "A": self.visit(node.body), "B": self.visit(node.orelse)}
        return expression(f"{RUNTIME}.choose(TEST, lambda: A, lambda: B)", node, **holes)

    def visit_Compare(self, node: ast.Compare) -> Any:
        """``a < b < c``, with ``b`` evaluated once and ``c`` only if need be."""
        if len(node.ops) == 1 or _has_walrus(*node.comparators):
            return self.generic_visit(node)
        call = expression(f"{RUNTIME}.compare(FIRST)", node, FIRST=self.visit(node.left))
        for op, right in zip(node.ops, node.comparators, strict=True):
            link = expression("(lambda a, b: a < b, lambda: RIGHT)", node, RIGHT=self.visit(right))
            link.elts[0].body.ops = [op]
            call.args.append(link)
        return call
