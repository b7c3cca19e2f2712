"""Rewrite a function's syntax tree, so that what overloading cannot see calls a hook.

    self.w @ helper(x)      →      hooks.of(self).w @ hooks.callee(helper)(x)

    if x > 0:                      def then():
        y = x               →          nonlocal y
        break                          y = x
                                       return hooks.py.BREAKS
                                   return hooks.py.if_(x > 0, then, None)

A block becomes a function that returns how it was left. What follows a statement that may jump is a
further function, which `block` runs unless it has jumped.
"""

import ast
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from nbtrace.frontend.python import scoping

# The closure variable through which converted code reaches the hooks, and the prefix of the names
# that conversion adds.
HOOKS, ADDED = "__nbtrace__", "_nbtrace_"

_METHODS: dict[type, str] = {
    **{ast.Add: "__add__", ast.Sub: "__sub__", ast.Mult: "__mul__", ast.Div: "__truediv__"},
    **{ast.Pow: "__pow__", ast.MatMult: "__matmul__"},
}
_REPORTING = ("print", "debug", "info", "warning", "warn", "error")

Block = list[ast.stmt]


def _name(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def _member(path: str) -> ast.expr:
    node = _name(HOOKS)
    for name in path.split("."):
        node = ast.Attribute(node, name, ast.Load())
    return node


def _at(node: Any, origin: Any) -> Any:
    """On the first line of `origin`, which a traceback then shows."""
    ast.copy_location(node, origin)
    if hasattr(node, "lineno") and node.end_lineno != node.lineno:
        node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return node


def _hook(path: str, origin: Any, *arguments: ast.expr) -> ast.expr:
    return _at(ast.Call(_member(path), list(arguments), []), origin)


def _parameters(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def _later(node: ast.expr, *parameters: str) -> ast.expr:
    return _at(ast.Lambda(_parameters(*parameters), node), node)


def _comparison(origin: ast.AST, left: ast.expr, op: ast.cmpop, right: ast.expr) -> ast.expr:
    if isinstance(op, ast.Is | ast.IsNot):
        return _hook("py.is_" if isinstance(op, ast.Is) else "py.is_not", origin, left, right)
    if isinstance(op, ast.Eq | ast.NotEq | ast.In | ast.NotIn):
        left, right = (_hook("py.looked_at", side, side) for side in (left, right))
    if isinstance(op, ast.In | ast.NotIn):
        right = _hook("py.iterated", right, right)
    return _at(ast.Compare(left, [op], [right]), origin)


class _Expressions(ast.NodeTransformer):
    """Converts all that needs no statements moved, and hands inner functions to `converted`."""

    def __init__(self, first_parameter: str | None, is_class: bool = False) -> None:
        self._first_parameter, self._is_class = first_parameter, is_class

    def _can_wait(self, *nodes: ast.AST) -> bool:
        """Whether expressions may go into lambdas."""
        binds = any(isinstance(node, ast.NamedExpr) for node in scoping.own_nodes(nodes))
        return not (self._is_class or binds or scoping.needs_own_frame(nodes))

    def visit_FunctionDef(self, node: ast.FunctionDef) -> ast.AST:
        node.decorator_list = [*map(self.visit, node.decorator_list)]
        node.args = self.visit(node.args)
        return converted(node)

    def visit_AsyncFunctionDef(self, node: ast.AsyncFunctionDef) -> ast.AST:
        return node

    def visit_Lambda(self, node: ast.Lambda) -> ast.AST:
        node.args = self.visit(node.args)
        return converted(node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        _Expressions(None, is_class=True).generic_visit(node)
        node.decorator_list.append(_at(_member("defined"), node))
        return node

    def visit_arg(self, node: ast.arg) -> ast.AST:
        return node

    def visit_match_case(self, node: ast.match_case) -> ast.AST:
        """A pattern's dotted names must stay as they are."""
        node.guard = node.guard and self.visit(node.guard)
        node.body = [*map(self.visit, node.body)]
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        node.value = _hook("of", node.value, self.visit(node.value))
        return node

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        self.generic_visit(node)
        node.value = _hook("py.indexable", node.value, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None) or getattr(node.func, "attr", None)
        reports = name in _REPORTING and self._can_wait(node)
        match node:
            case ast.Call(ast.Name("sum"), [ast.GeneratorExp(element, loops) as terms, *_]):
                node.args[0] = ast.copy_location(ast.ListComp(element, loops), terms)
        self.generic_visit(node)
        match node:
            case ast.Call(ast.Name("super"), []) if self._first_parameter:
                node.args = [_name("__class__"), _name(self._first_parameter)]
        node.func = _hook("callee", node.func, node.func)
        match name, node.args:
            case "type", [only] if not (node.keywords or isinstance(only, ast.Starred)):
                return _hook("py.type_of", node, node.func, only)
        return _hook("py.reported", node, _later(node)) if reports else node

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        self.generic_visit(node)
        if method := _METHODS.get(type(node.op)):
            node.left = _hook("py.operand", node.left, node.left, ast.Constant(method))
        return node

    def visit_ListComp(self, node: ast.ListComp) -> ast.AST:
        """One that maps is a loop, unless a function in it could see its variable change."""
        (loop, *others), element = node.generators, node.elt
        names = loop.target.elts if isinstance(loop.target, ast.Tuple) else [loop.target]
        captures = isinstance(element, ast.GeneratorExp)
        captures |= any(isinstance(x, ast.Lambda) for x in ast.walk(element))
        plain = [name.id for name in names if isinstance(name, ast.Name)]
        is_simple = len(set(plain)) == len(names) and not (others or loop.ifs or loop.is_async)
        if captures or not is_simple or not self._can_wait(element):
            return self.generic_visit(node)
        unpacks = ast.Constant(len(names) if isinstance(loop.target, ast.Tuple) else None)
        function = _later(self.visit(element), *plain)
        return _hook("py.listed", node, self.visit(loop.iter), function, unpacks)

    def visit_comprehension(self, node: ast.comprehension) -> ast.AST:
        self.generic_visit(node)
        node.iter = _hook("py.iterated", node.iter, node.iter)
        return node

    def value(self, node: ast.expr) -> ast.expr:
        """Of an assignment or a return. An operator's result is new, and may be written next."""
        is_new = isinstance(node, ast.BinOp | ast.UnaryOp)
        return _hook("py.adopted", node, self.visit(node)) if is_new else self.visit(node)

    def visit_Assign(self, node: ast.Assign) -> ast.AST:
        node.targets, node.value = [*map(self.visit, node.targets)], self.value(node.value)
        return node

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST:
        self.generic_visit(node)
        if isinstance(target := node.target, ast.Subscript):
            target.value = _hook("py.updatable", target, target.value)
        elif isinstance(target, ast.Name):
            node.value = _hook("py.augmented", node, _name(target.id), node.value)
        return node

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        can_wait = node.exc and self._can_wait(node.exc)
        self.generic_visit(node)
        if node.exc and can_wait:
            node.exc = _hook("py.exception", node, _later(node.exc))
        return node

    def test(self, node: ast.expr) -> ast.expr:
        """Only the truth of each operand counts here, so their types need not agree."""
        if isinstance(node, ast.BoolOp) and self._can_wait(node):
            return self._logic(node, [_hook("py.truth", x, self.test(x)) for x in node.values])
        return self.visit(node)

    def _logic(self, node: ast.BoolOp, operands: list[ast.expr]) -> ast.expr:
        hook, result = "py.and_" if isinstance(node.op, ast.And) else "py.or_", operands.pop()
        for operand in reversed(operands):
            result = _hook(hook, node, operand, _later(result))
        return result

    def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
        if not self._can_wait(node):
            return self.generic_visit(node)
        return self._logic(node, [*map(self.visit, node.values)])

    def visit_UnaryOp(self, node: ast.UnaryOp) -> ast.AST:
        if isinstance(node.op, ast.Not):
            return _hook("py.not_", node, self.test(node.operand))
        return self.generic_visit(node)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        if not self._can_wait(node.body, node.orelse):
            return self.generic_visit(node)
        sides = (_later(self.visit(side)) for side in (node.body, node.orelse))
        return _hook("py.either", node, self.test(node.test), *sides)

    def visit_Compare(self, node: ast.Compare) -> ast.AST:
        can_wait = self._can_wait(*node.comparators)
        self.generic_visit(node)
        if len(node.ops) == 1:
            return _comparison(node, node.left, node.ops[0], node.comparators[0])
        if not can_wait:
            return node
        links: list[ast.expr] = []
        for op, right in zip(node.ops, node.comparators, strict=True):
            comparison = _comparison(node, _name("a"), op, _name("b"))
            links += [_later(comparison, "a", "b"), _later(right)]
        return _hook("py.chain", node, node.left, *links)


class _Statements:
    """Converts one function's body. `as_value` says whether a block returns how it was left."""

    def __init__(self, function: ast.FunctionDef, expressions: _Expressions) -> None:
        self._function, self._expressions, self._numbers = function, expressions, itertools.count()
        self._globals = scoping.declared(function.body, ast.Global)
        self._nonlocals = scoping.declared(function.body, ast.Nonlocal)

    def body(self) -> Block:
        function, body = self._function, self._function.body
        parameters = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        own = scoping.assigned(body) - self._globals - self._nonlocals - parameters
        # An annotation makes a name local, though only inner functions assign to it.
        head = self._declarations(self._globals | self._nonlocals)
        head += [
            ast.AnnAssign(ast.Name(x, ast.Store()), ast.Constant(0), None, 1) for x in sorted(own)
        ]
        if not any(scoping.jumps(x) for x in body if not isinstance(x, ast.Return)):
            return head + self._block(body, as_value=False)
        definition = self._definition(body)
        result = _hook(
            "py.result", body[-1], _at(ast.Call(_name(definition.name), [], []), body[0])
        )
        return [*head, definition, _at(ast.Return(result), body[-1])]

    def _declarations(self, names: set[str]) -> Block:
        groups = (ast.Global, names & self._globals), (ast.Nonlocal, names - self._globals)
        return [kind(sorted(group)) for kind, group in groups if group]

    def _definition(self, body: Block, *parameters: str) -> Any:
        """A function that runs a block, with the variables of the one that it was cut from."""
        head = self._declarations(scoping.assigned(body))
        return self._named(head + self._block(body, as_value=True), body[0], *parameters)

    def _named(self, statements: Block, origin: ast.AST, *parameters: str) -> Any:
        name = f"{ADDED}{next(self._numbers)}"
        return _at(ast.FunctionDef(name, _parameters(*parameters), statements, []), origin)

    def _block(self, body: Block, as_value: bool) -> Block:
        ends = [i + 1 for i, statement in enumerate(body[:-1]) if scoping.jumps(statement)]
        if not ends or not as_value:
            return [x for part in body for x in self._statement(part, as_value)] or [ast.Pass()]
        bounds = itertools.pairwise([0, *ends, len(body)])
        parts = [self._definition(body[start:stop]) for start, stop in bounds]
        run = _hook("py.block", body[0], *(_name(part.name) for part in parts))
        return [*parts, _at(ast.Return(run), body[0])]

    def _called(self, hook: str, node: ast.stmt, leaves: bool, *parts: Any) -> Iterator[ast.stmt]:
        """Each part is an expression, a definition, or a block, which may be empty."""
        arguments = []
        for part in parts:
            if isinstance(part, list):
                part = self._definition(part) if part else ast.Constant(None)
            if isinstance(part, ast.FunctionDef):
                yield part
                part = _name(part.name)
            arguments.append(part)
        yield _at((ast.Return if leaves else ast.Expr)(_hook(hook, node, *arguments)), node)

    def _statement(self, node: ast.stmt, as_value: bool) -> Iterator[ast.stmt]:
        expressions, leaves = self._expressions, scoping.jumps(node)
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                pass
            case ast.AnnAssign(target, value=ast.expr() as value):
                yield expressions.visit(_at(ast.Assign([target], value), node))
            case ast.Return(value):
                value = expressions.value(value) if value else ast.Constant(None)
                yield _at(ast.Return(_hook("py.returns", node, value) if as_value else value), node)
            case ast.Break() | ast.Continue():
                code = "py.BREAKS" if isinstance(node, ast.Break) else "py.CONTINUES"
                yield _at(ast.Return(_member(code)), node)
            case ast.Assert(test, message) if not sys.flags.optimize:
                error = _at(
                    ast.Call(_name("AssertionError"), [message] if message else [], []), node
                )
                fails = _at(ast.UnaryOp(ast.Not(), test), node)
                yield from self._statement(
                    _at(ast.If(fails, [_at(ast.Raise(error), node)], []), node), False
                )
            case ast.If(test, then, otherwise):
                yield from self._called(
                    "py.if_", node, leaves, expressions.test(test), then, otherwise
                )
            case ast.While(test, body, otherwise):
                head = self._declarations(scoping.assigned([test]))
                condition = self._named(
                    [*head, _at(ast.Return(expressions.test(test)), test)], test
                )
                yield from self._called("py.while_", node, leaves, condition, body, otherwise)
            case ast.For(target, items, body, otherwise):
                take = _at(ast.Assign([target], _name(f"{ADDED}item")), node)
                step = self._definition([take, *body], f"{ADDED}item")
                yield from self._called(
                    "py.for_", node, leaves, expressions.visit(items), step, otherwise
                )
            case ast.Try():
                yield from self._try(node, as_value)
            case ast.With(items, body):
                for item in map(expressions.visit, items):
                    item.context_expr = _hook("py.managed", item.context_expr, item.context_expr)
                node.body = self._block(body, as_value)
                yield node
            case ast.Match(subject, cases):
                node.subject = _hook("py.subject", subject, expressions.visit(subject))
                for case in cases:
                    case.guard = case.guard and expressions.visit(case.guard)
                    case.body = self._block(case.body, as_value)
                yield node
            case _:
                yield expressions.visit(node)

    def _try(self, node: ast.Try, as_value: bool) -> Iterator[ast.stmt]:
        caught: list[ast.expr] = []
        for handler in node.handlers:
            handler.type = handler.type and self._expressions.visit(handler.type)
            handler.body = self._block(handler.body, as_value)
            caught.append(handler.type or _name("BaseException"))
        node.finalbody = node.finalbody and self._block(node.finalbody, as_value)
        if not caught:
            node.body = self._block(node.body, as_value)
            yield node
            return
        leaves, left = any(map(scoping.jumps, node.body + node.orelse)), f"{ADDED}left"
        yield (attempt := self._definition(node.body))
        kinds = _later(_at(ast.Tuple(caught, ast.Load()), node))
        run = _hook("py.try_", node, _name(attempt.name), kinds)
        node.body = [_at(ast.Assign([ast.Name(left, ast.Store())], run), node)]
        node.orelse = [*self._called("py.proceed", node, leaves, _name(left), node.orelse)]
        yield node


def converted(function: Any) -> Any:
    """A `def` or a lambda. A generator, say, keeps its statements, which then cannot be staged."""
    positional: Sequence[ast.arg] = [*function.args.posonlyargs, *function.args.args]
    expressions = _Expressions(positional[0].arg if positional else None)
    if isinstance(function, ast.Lambda):
        function.body = expressions.visit(function.body)
    elif scoping.needs_own_frame(function.body):
        function.body = [*map(expressions.visit, function.body)]
    else:
        function.body = _Statements(function, expressions).body()
    return function
