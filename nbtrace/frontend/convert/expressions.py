"""Rewrite expressions, so that what overloading cannot see calls a hook.

self.w @ helper(x)    →    hooks.operand(hooks.of(self).w) @ hooks.operand(hooks.callee(helper)(x))
"""

import ast
from collections.abc import Callable, Collection
from typing import Any

from nbtrace.frontend.convert import scoping
from nbtrace.frontend.convert.syntax import ADDED, at, hook, hook_named, later, load

# A longer chain such as `a + b + c` becomes a flat list, since Python's compiler recurses on it.
LONGEST_CHAIN = 16

_OPERATORS: dict[type, str] = {
    **{ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.Mod: "mod"},
    **{ast.FloorDiv: "floordiv", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitXor: "xor"},
    **{ast.BitAnd: "and", ast.BitOr: "or", ast.LShift: "lshift", ast.RShift: "rshift"},
}


def _operand(node: ast.expr, name: str = "operand") -> ast.expr:
    """Python would call an object's special methods unconverted."""
    return node if isinstance(node, ast.Constant) else hook(name, node, node)


def _key(node: ast.expr) -> ast.expr:
    is_plain = any(isinstance(x, ast.Slice | ast.Starred) for x in getattr(node, "elts", [node]))
    return node if is_plain or isinstance(node, ast.Constant) else hook("key", node, node)


def _comparison(origin: ast.AST, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.Is | ast.IsNot):
        return hook("is_" if isinstance(op, ast.Is) else "is_not", origin, left, right)
    if isinstance(op, ast.In | ast.NotIn):
        is_in = hook("contains", origin, left, right)
        return is_in if isinstance(op, ast.In) else hook("not_", origin, is_in)
    return at(ast.Compare(_operand(left), [op], [_operand(right)]), origin)


class Expressions(ast.NodeTransformer):
    """Converts all that needs no statements moved. `convert` takes the inner functions."""

    def __init__(
        self,
        convert: Callable[[Any], Any],
        first_parameter: str | None = None,
        cache_tests: Collection[ast.AST] = (),
        is_class: bool = False,
    ) -> None:
        self._convert, self._first_parameter = convert, first_parameter
        self._cache_tests, self._is_class = cache_tests, is_class

    def _can_wait(self, *nodes: ast.AST) -> bool:
        """Whether expressions may go into lambdas."""
        binds = any(isinstance(node, ast.NamedExpr) for node in scoping.own_nodes(nodes))
        return not (self._is_class or binds or scoping.needs_own_frame(nodes))

    # Definitions

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [hook("callee", x, self.visit(x)) for x in node.decorator_list]
        node.args = self.visit(node.args)
        return self._convert(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        return self._convert(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        Expressions(self._convert, is_class=True).generic_visit(node)
        node.decorator_list.append(at(hook_named("defined"), node))
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node

    # Attributes, subscripts and calls

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name = "of" if isinstance(node.ctx, ast.Load) else "target"
        node.value = hook(name, node.value, self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        name = "indexable" if isinstance(node.ctx, ast.Load) else "indexed_target"
        node.value = hook(name, node.value, self.visit(node.value))
        node.slice = _key(self.visit(node.slice))
        return node

    def visit_Call(self, node: ast.Call, is_used: bool = True) -> ast.AST:
        name = getattr(node.func, "id", None)
        match node:
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(element, loops) as terms, *_]):
                node.args[0] = ast.copy_location(ast.ListComp(element, loops), terms)
        self.generic_visit(node)
        if name == "super" and not node.args and self._first_parameter:
            node.args = [load("__class__"), load(self._first_parameter)]
        if node in self._cache_tests:
            node.args[:2] = [ast.Starred(hook("unless_cached", node, *node.args[:2]), ast.Load())]
        node.func = hook("callee", node.func, node.func, ast.Constant(is_used))
        return node

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        """A call whose result is dropped need not be made to learn that result's type."""
        if not isinstance(node.value, ast.Call):
            return self.generic_visit(node)
        return at(ast.Expr(self.visit_Call(node.value, is_used=False)), node)  # type: ignore[arg-type]

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        node.value = self.visit(node.value)
        node.value = _operand(node.value) if isinstance(node.ctx, ast.Load) else node.value
        return node

    def visit_keyword(self, node: ast.keyword) -> ast.AST:
        node.value = self.visit(node.value) if node.arg else _operand(self.visit(node.value))
        return node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        self.generic_visit(node)
        node.values = [x if k else _operand(x) for k, x in zip(node.keys, node.values, strict=True)]
        node.keys = [key and _key(key) for key in node.keys]
        return node

    def visit_DictComp(self, node: ast.DictComp) -> ast.AST:
        self.generic_visit(node)
        node.key = _key(node.key)
        return node

    def visit_YieldFrom(self, node: ast.YieldFrom) -> ast.AST:
        node.value = _operand(self.visit(node.value))
        return node

    # Text

    def visit_JoinedStr(self, node: ast.JoinedStr) -> ast.AST:
        return hook("joined", node, *map(self.visit, node.values))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> ast.AST:
        value = self.visit(node.value)
        if node.conversion > 0:
            value = hook("text", node, ast.Constant(chr(node.conversion)), value)
        spec = self.visit(node.format_spec) if node.format_spec else ast.Constant("")
        return hook("text", node, ast.Constant("f"), value, spec)

    # Operators

    def _checked(self, node: ast.AST, a: ast.expr, b: ast.expr, test: ast.expr) -> ast.expr:
        """`test`, of the names a and b, unless it finds a cached point."""
        pair = ast.Starred(hook("unless_cached", node, a, b), ast.Load())
        return at(ast.Call(later(at(test, node), "a", "b"), [pair], []), node)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        links = [node]
        while isinstance(links[-1].left, ast.BinOp):
            links.append(links[-1].left)
        if len(links) > LONGEST_CHAIN and self._can_wait(node):
            steps = [
                part
                for link in reversed(links)
                for part in (ast.Constant(_OPERATORS[type(link.op)]), later(self.visit(link.right)))
            ]
            return hook("in_turn", node, self.visit(links[-1].left), *steps)
        self.generic_visit(node)
        if node in self._cache_tests:
            return self._checked(
                node, node.left, node.right, ast.BinOp(load("a"), node.op, load("b"))
            )
        if isinstance(node.op, ast.Mod | ast.MatMult):  # for text, and for pandas
            return hook(
                "binary", node, node.left, ast.Constant(_OPERATORS[type(node.op)]), node.right
            )
        node.left, node.right = (_operand(x, "term") for x in (node.left, node.right))
        return node

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return hook("not_", node, self.test(node.operand))
        node.operand = _operand(self.visit(node.operand), "as_a_whole")
        return node

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        can_wait = self._can_wait(*node.comparators)
        self.generic_visit(node)
        tests = [_comparison(node, load("a"), op, load("b")) for op in node.ops]
        if node in self._cache_tests:
            return self._checked(node, node.left, node.comparators[0], tests[0])
        if len(node.ops) == 1:
            return _comparison(node, node.left, node.ops[0], node.comparators[0])
        if not can_wait:
            node.left, *node.comparators = map(_operand, [node.left, *node.comparators])
            return node
        pairs = zip(tests, node.comparators, strict=True)
        links = [x for test, right in pairs for x in (later(test, "a", "b"), later(right))]
        return hook("chain", node, node.left, *links)

    # What chooses

    def test(self, node: ast.expr) -> ast.expr:
        """Only the truth of each operand counts here, so their types need not agree."""
        if isinstance(node, ast.BoolOp) and self._can_wait(node):
            return self._logic(node, [hook("truth", x, self.test(x)) for x in node.values])
        return _operand(self.visit(node), "as_a_whole")

    def _logic(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        name, result = "and_" if isinstance(node.op, ast.And) else "or_", operands.pop()
        for first in reversed(operands):
            result = hook(name, node, first, later(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if self._can_wait(node):
            return self._logic(node, [*map(self.visit, node.values)])
        node.values = [_operand(self.visit(x)) for x in node.values]
        return node

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        can_wait = self._can_wait(node.body, node.orelse)
        test, then, otherwise = self.test(node.test), self.visit(node.body), self.visit(node.orelse)
        if can_wait:
            return hook("either", node, test, later(then), later(otherwise))
        return at(ast.IfExp(test, then, otherwise), node)

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        """One with one `for` is a loop, unless a function in it could see its variable change."""
        (loop, *others), element = node.generators, node.elt
        names = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
        captures = isinstance(element, ast.GeneratorExp)
        captures |= any(isinstance(x, ast.Lambda) for x in ast.walk(element))
        plain = [name.id for name in names if isinstance(name, ast.Name)]
        is_simple = len(set(plain)) == len(names) and not (others or loop.is_async)
        if captures or not is_simple or not self._can_wait(element, *loop.ifs):
            return self.generic_visit(node)
        unpacks = ast.Constant(len(names) if isinstance(loop.target, ast.Tuple) else None)
        function = later(self.visit(element), *plain)
        tests = (later(self.test(test), *plain) for test in loop.ifs)
        items = self.iterable(loop.iter, loop.target)
        return hook("listed", node, items, function, unpacks, *tests)

    def iterable(self, node: ast.expr, target: ast.expr) -> ast.expr:
        """What a loop runs through. If it unpacks the items, those are iterated in turn."""
        unpacks = isinstance(target, ast.Tuple | ast.List)
        return hook("unpacked" if unpacks else "as_a_whole", node, self.visit(node))

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        node.iter = hook("iterated", node.iter, self.iterable(node.iter, node.target))
        node.target, node.ifs = self.visit(node.target), [_operand(self.test(x)) for x in node.ifs]
        return node

    # Statements that stay where they are

    def value(self, node: ast.expr) -> ast.expr:
        """Of an assignment or a return. An operator's result is new, and may be written next."""
        is_new = isinstance(node, ast.BinOp | ast.UnaryOp)
        return hook("adopted", node, self.visit(node)) if is_new else self.visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.targets, node.value = [*map(self.visit, node.targets)], self.value(node.value)
        if isinstance(node.targets[0], ast.Tuple | ast.List):
            node.value = _operand(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(target := node.target, ast.Name):
            name = ast.Constant(f"i{_OPERATORS[type(node.op)]}")
            return at(
                ast.Assign([target], hook("binary", node, load(target.id), name, node.value)), node
            )
        target.value, node.value = hook("updatable", target, target.value), _operand(node.value)
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        self.generic_visit(node)
        node.exc = node.exc and hook("exception", node, node.exc)
        return node

    def visit_withitem(self, node: ast.withitem) -> ast.AST:
        self.generic_visit(node)
        is_used = ast.Constant(node.optional_vars is not None)
        node.context_expr = hook("managed", node.context_expr, node.context_expr, is_used)
        return node

    def visit_Try(self, node: ast.Try) -> ast.AST:
        return self.guarded(self.generic_visit(node))

    def guarded(self, node: Any) -> ast.Try:
        """A `try` whose handlers see no error that the plain function would not raise."""
        node.body.insert(0, at(ast.Expr(hook("may_handle", node)), node))
        if node.handlers:
            passes = ast.ExceptHandler(
                hook("not_for_handlers", node), None, [at(ast.Raise(), node)]
            )
            node.handlers.insert(0, at(passes, node))
        return node

    def visit_If(self, node: ast.If | ast.While | ast.Assert) -> ast.AST:
        self.generic_visit(node)
        node.test = _operand(node.test)
        return node

    visit_While = visit_Assert = visit_If

    def visit_For(self, node: ast.For) -> ast.AST:
        items, node.iter = node.iter, ast.Constant(None)
        self.generic_visit(node)
        node.iter = self.iterable(items, node.target)
        return node

    def visit_Match(self, node: ast.Match) -> Any:
        return self.match(node, lambda body: self.generic_visit(ast.Module(body, [])).body)  # type: ignore[attr-defined]

    def match(self, node: ast.Match, block: Callable[[Any], Any]) -> list[ast.stmt]:
        """A pattern has no room for a hook, so its dotted names are read beforehand."""
        before = []
        for case in node.cases:
            for pattern in ast.walk(case.pattern):
                if isinstance(pattern, ast.MatchValue) and isinstance(pattern.value, ast.Attribute):
                    name = f"{ADDED}case{pattern.lineno}_{pattern.col_offset}"
                    read = hook("boxed", pattern, later(self.visit(pattern.value)))
                    before.append(at(ast.Assign([ast.Name(name, ast.Store())], read), node))
                    pattern.value = at(ast.Attribute(load(name), "value", ast.Load()), pattern)
            case.guard, case.body = case.guard and self.test(case.guard), block(case.body)
        node.subject = hook("subject", node.subject, self.visit(node.subject))
        return [*before, node]
