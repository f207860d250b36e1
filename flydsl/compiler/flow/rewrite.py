"""The second pass: conditions and loops are handed to ``regions``."""

from __future__ import annotations

import ast
import itertools
from typing import Any

from . import syntax
from .names import Names
from .operators import BUILTINS
from .syntax import BOUND, GIVEN, RUNTIME, called_name, code, expression, walk_scope
from .variables import Usage

_IF = """
{r} = {rt}.If(TEST, {usage})
if {r}.then:
    BODY
if {r}.otherwise():
    if {r}.traced:
        {names} = {r}.bindings
        {forget}
    ORELSE
if {r}.traced:
    {names} = {r}.finish()
    {forget}
"""
_FOR = """
{r} = {rt}.Loop(ITERABLE, {usage})
for TARGET in {r}:
    if {r}.traced:
        {names} = {r}.bindings
    BODY
if {r}.traced:
    {names} = {r}.bindings
    {forget}
"""


def _is_rooted(*nodes: ast.AST) -> bool:
    """Whether an expression cannot move into a lambda, and so stays plain Python."""
    rooted = ast.NamedExpr | ast.Yield | ast.Await
    return any(isinstance(each, rooted) or called_name(each) == "super" for each in walk_scope(nodes))


class Rewriter(ast.NodeTransformer):
    _names: Names

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._locals: set[str] = set()  # of this function and those around it
        self._checked: set[str] = set()

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.ClassDef:
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.FunctionDef:
        outer = dict(vars(self))
        self._names = names = Names(node)
        self._locals = (self._locals | names.own | names.nonlocals) - names.globals
        self._checked = self._checked - names.own - names.nonlocals - names.globals | names.checked
        preamble = [f"global {name}" for name in sorted(names.globals)]
        preamble += [f"nonlocal {name}" for name in sorted(names.nonlocals)]
        preamble += [f"{GIVEN} = [{', '.join(syntax.parameters(node))}]"]
        node.body = code("\n".join(preamble), node) + self._block(node.body)
        vars(self).update(outer)
        return node

    def visit_Global(self, node: ast.stmt) -> ast.stmt:
        """Declarations move to the top of the function, ahead of the generated assignments."""
        return ast.copy_location(ast.Pass(), node)

    visit_Nonlocal = visit_Global

    def _block(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        block = []
        for statement in statements:
            result = self.visit(statement)
            block += result if isinstance(result, list) else [result]
        return block

    def _region(self, template: str, usage: Usage) -> str:
        names = "[" + ", ".join(usage.assigned) + "]"
        forget = " = ".join([*usage.temporary, f"{RUNTIME}.FORGOTTEN"])  # or a later region would carry them
        region = f"{RUNTIME}{next(self._numbers)}"
        return template.format(r=region, rt=RUNTIME, names=names, forget=forget, usage=tuple(usage))

    def visit_If(self, node: Any) -> Any:
        if called_name(node.test) == "const_expr":
            node.test, node.body, node.orelse = self.visit(node.test), self._block(node.body), self._block(node.orelse)
            return node
        template = self._region(_IF, self._names.usage([node.body, node.orelse], node.flag, is_loop=False))
        return code(
            template, node, TEST=self._test(node.test), BODY=self._block(node.body), ORELSE=self._block(node.orelse)
        )

    def visit_For(self, node: Any) -> Any:
        template = self._region(_FOR, self._names.usage([node.body], node.stop, is_loop=True))
        is_range, iterable = called_name(node.iter) == "range", self.visit(node.iter)
        if is_range:
            _redirect(iterable, "call_range")
        return code(template, node, ITERABLE=iterable, TARGET=node.target, BODY=self._block(node.body))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        if not isinstance(node.target, ast.Name):
            return self.generic_visit(node)
        return [*code("X", node, X=self.visit(expression(node.target.id, node))), self.generic_visit(node)]

    def visit_Match(self, node: ast.Match) -> Any:
        """The names in a pattern are no ordinary reads."""
        node.subject = self.visit(node.subject)
        patterns = (each for case in node.cases for each in ast.walk(case.pattern))
        if any(isinstance(each, ast.MatchSingleton) and each.value is not None for each in patterns):
            node.subject = expression(f"{RUNTIME}.matched(X)", node, X=node.subject)
        for case in node.cases:
            case.guard, case.body = case.guard and self.visit(case.guard), self._block(case.body)
        return node

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.ExceptHandler:
        kinds = {getattr(each, "id", None) for each in getattr(node.type, "elts", [node.type])}
        catches_all = not node.type or kinds & {"Exception", "BaseException"}
        swallows = catches_all and not isinstance(node.body[-1], ast.Raise)
        node.type, node.body = node.type and self.visit(node.type), self._block(node.body)
        if swallows:
            node.body[:0] = code(f"{RUNTIME}.reraise_refusal()", node)
        return node

    def visit_Assert(self, node: ast.Assert) -> Any:
        message = self.visit(node.msg) if node.msg else expression(repr(ast.unparse(node.test)), node)
        node.test = expression(f"{RUNTIME}.holds(TEST, lambda: TEXT)", node, TEST=self._test(node.test), TEXT=message)
        return node

    # Expressions

    def visit_Name(self, node: ast.Name) -> Any:
        if not isinstance(node.ctx, ast.Load) or node.id not in self._locals:
            return node
        check = f", {BOUND}{node.id}, {node.id!r}" if node.id in self._checked else ""
        return expression(f"{RUNTIME}.read(X{check})", node, X=node)

    def visit_Lambda(self, node: ast.expr) -> Any:
        outer, self._checked = self._checked, self._checked - syntax.own_names(node)
        self.generic_visit(node)
        self._checked = outer
        return node

    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_Lambda

    def visit_comprehension(self, node: ast.comprehension) -> ast.comprehension:
        self.generic_visit(node)
        node.iter = expression(f"{RUNTIME}.bounded(ITEMS)", node.iter, ITEMS=node.iter)
        return node

    def visit_Call(self, node: ast.Call) -> Any:
        self.generic_visit(node)
        if isinstance(node.func, ast.Name) and node.func.id in BUILTINS:
            if node.func.id in ("any", "all") and (found := _search(node)):
                return found
            _redirect(node, "call_builtin")
        return node

    def _test(self, node: ast.expr) -> ast.expr:
        """An expression of which only the truth matters, so that the operands of ``and`` need no common type."""
        if isinstance(node, ast.BoolOp) and not _is_rooted(*node.values[1:]):
            return self._chain(node, [expression(f"{RUNTIME}.truth(X)", v, X=self._test(v)) for v in node.values])
        return self.visit(node)

    def _chain(self, node: ast.BoolOp, values: list[ast.expr]) -> ast.expr:
        name = "and_" if isinstance(node.op, ast.And) else "or_"
        first, rest = values[0], self._chain(node, values[1:]) if len(values) > 2 else values[1]
        return expression(f"{RUNTIME}.{name}(FIRST, lambda: REST)", node, FIRST=first, REST=rest)

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        if _is_rooted(*node.values[1:]):
            return self.generic_visit(node)
        return self._chain(node, [self.visit(value) for value in node.values])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if not isinstance(node.op, ast.Not):
            return self.generic_visit(node)
        return expression(f"{RUNTIME}.not_(X)", node, X=self._test(node.operand))

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        if _is_rooted(node.body, node.orelse):
            return self.generic_visit(node)
        holes = {"TEST": self._test(node.test), "A": self.visit(node.body), "B": self.visit(node.orelse)}
        return expression(f"{RUNTIME}.choose(TEST, lambda: A, lambda: B)", node, **holes)

    def visit_Compare(self, node: ast.Compare) -> Any:
        """``a < b < c``, with ``b`` evaluated once and ``c`` only if need be."""
        if len(node.ops) == 1 or _is_rooted(*node.comparators):
            self.generic_visit(node)
            return _relation(node.ops[0], node, node.left, node.comparators[0]) if len(node.ops) == 1 else node
        call = expression(f"{RUNTIME}.compare(FIRST)", node, FIRST=self.visit(node.left))
        for op, right in zip(node.ops, node.comparators, strict=True):
            relation = _relation(op, node, expression("a", node), expression("b", node))
            call.args.append(expression("(lambda a, b: R, lambda: RIGHT)", node, R=relation, RIGHT=self.visit(right)))
        return call


def _relation(op: ast.cmpop, at: ast.expr, left: ast.expr, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.Eq | ast.NotEq):
        return expression(f"{RUNTIME}.{'equals' if isinstance(op, ast.Eq) else 'differs'}(A, B)", at, A=left, B=right)
    with_none = any(isinstance(each, ast.Constant) and each.value is None for each in (left, right))
    if isinstance(op, ast.In | ast.NotIn):
        found = expression(f"{RUNTIME}.contains(A, B)", at, A=left, B=right)
    elif isinstance(op, ast.Is | ast.IsNot) and not with_none:
        found = expression(f"{RUNTIME}.identical(A, B)", at, A=left, B=right)
    else:
        return ast.copy_location(ast.Compare(left, [op], [right]), at)
    return found if isinstance(op, ast.In | ast.Is) else expression(f"{RUNTIME}.not_(X)", at, X=found)


def _search(call: ast.Call) -> ast.expr | None:
    """``any(x for t in items)``, with the work for one item as a function, which can be called under a condition."""
    match call:
        case ast.Call(args=[ast.GeneratorExp(element, [loop])], keywords=[]) if not _is_rooted(element, *loop.ifs):
            item, items = f"{RUNTIME}item", loop.iter.args[0]  # type: ignore[attr-defined]  # inside `bounded`
            loop.iter = expression(f"[{item}]", call)
            step = ast.copy_location(ast.ListComp(element, [loop]), call)
            return expression(
                f"{RUNTIME}.search(F, lambda {item}: STEP, ITEMS)", call, F=call.func, STEP=step, ITEMS=items
            )
    return None


def _redirect(call: ast.Call, through: str) -> None:
    """``f(x)`` becomes ``through(f, x)``."""
    call.args.insert(0, call.func)
    call.func = expression(f"{RUNTIME}.{through}", call)
