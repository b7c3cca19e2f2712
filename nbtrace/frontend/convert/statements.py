"""Rewrite a function's statements, so that hooks decide whether and how often each block runs.

    if x > 0:                      def then():
        y = x               →          nonlocal y
        break                          y = x
                                       return hooks.BREAKS
                                   return hooks.if_(x > 0, then, None)

A block becomes a function that returns how it was left. What follows a statement that may jump is a
further function, which `block` runs unless it has jumped.
"""

import ast
import functools
import itertools
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from nbtrace.frontend.convert import memos, scoping
from nbtrace.frontend.convert.expressions import Expressions
from nbtrace.frontend.convert.syntax import ADDED, at, hook, hook_named, load, signature

Block = list[ast.stmt]


class _Statements:
    """Converts one function's body. `as_value` says whether a block returns how it was left."""

    def __init__(self, function: ast.FunctionDef, expressions: Expressions) -> None:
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
        result = hook("result", body[-1], at(ast.Call(load(definition.name), [], []), body[0]))
        return [*head, definition, at(ast.Return(result), body[-1])]

    def _declarations(self, names: set[str]) -> Block:
        groups = (ast.Global, names & self._globals), (ast.Nonlocal, names - self._globals)
        return [kind(sorted(group)) for kind, group in groups if group]

    def _definition(self, body: Block, *parameters: str) -> Any:
        """A function that runs a block, with the variables of the one that it was cut from."""
        head = self._declarations(scoping.assigned(body))
        return self._named(head + self._block(body, as_value=True), body[0], *parameters)

    def _named(self, statements: Block, origin: ast.AST, *parameters: str) -> Any:
        name = f"{ADDED}{next(self._numbers)}"
        return at(ast.FunctionDef(name, signature(*parameters), statements, []), origin)

    def _block(self, body: Block, as_value: bool) -> Block:
        ends = [i + 1 for i, statement in enumerate(body[:-1]) if scoping.jumps(statement)]
        if not ends or not as_value:
            return [x for part in body for x in self._statement(part, as_value)] or [ast.Pass()]
        bounds = itertools.pairwise([0, *ends, len(body)])
        parts = [self._definition(body[start:stop]) for start, stop in bounds]
        run = hook("block", body[0], *(load(part.name) for part in parts))
        return [*parts, at(ast.Return(run), body[0])]

    def _called(self, name: str, node: ast.stmt, leaves: bool, *parts: Any) -> Iterator[ast.stmt]:
        """Each part is an expression, a definition, or a block, which may be empty."""
        arguments = []
        for part in parts:
            if isinstance(part, list):
                part = self._definition(part) if part else ast.Constant(None)
            if isinstance(part, ast.FunctionDef):
                yield part
                part = load(part.name)
            arguments.append(part)
        yield at((ast.Return if leaves else ast.Expr)(hook(name, node, *arguments)), node)

    def _statement(self, node: ast.stmt, as_value: bool) -> Iterator[ast.stmt]:
        expressions, leaves = self._expressions, scoping.jumps(node)
        match node:
            case ast.Global() | ast.Nonlocal() | ast.AnnAssign(value=None):
                pass
            case ast.AnnAssign(target, value=ast.expr() as value):
                yield expressions.visit(at(ast.Assign([target], value), node))
            case ast.Return(value):
                value = expressions.value(value) if value else ast.Constant(None)
                yield at(ast.Return(hook("returns", node, value) if as_value else value), node)
            case ast.Break() | ast.Continue():
                code = "BREAKS" if isinstance(node, ast.Break) else "CONTINUES"
                yield at(ast.Return(hook_named(code)), node)
            case ast.Assert(test, message) if not sys.flags.optimize:
                error = at(ast.Call(load("AssertionError"), [message] if message else [], []), node)
                fails = at(ast.UnaryOp(ast.Not(), test), node)
                yield from self._statement(
                    at(ast.If(fails, [at(ast.Raise(error), node)], []), node), False
                )
            case ast.If(test, then, otherwise):
                yield from self._called(
                    "if_", node, leaves, expressions.test(test), then, otherwise
                )
            case ast.While(test, body, otherwise):
                head = self._declarations(scoping.assigned([test]))
                condition = self._named([*head, at(ast.Return(expressions.test(test)), test)], test)
                yield from self._called("while_", node, leaves, condition, body, otherwise)
            case ast.For(target, items, body, otherwise):
                take = at(ast.Assign([target], load(f"{ADDED}item")), node)
                step = self._definition([take, *body], f"{ADDED}item")
                yield from self._called(
                    "for_", node, leaves, expressions.iterable(items, target), step, otherwise
                )
            case ast.Try():
                yield self._try(node, as_value)
            case ast.With(items, body):
                node.items, node.body = (
                    [*map(expressions.visit, items)],
                    self._block(body, as_value),
                )
                yield node
            case ast.Match():
                yield from expressions.match(node, lambda body: self._block(body, as_value))
            case _:
                yield expressions.visit(node)

    def _try(self, node: ast.Try, as_value: bool) -> ast.stmt:
        for handler in node.handlers:
            handler.type = handler.type and self._expressions.visit(handler.type)
            handler.body = self._block(handler.body, as_value)
        node.finalbody = node.finalbody and self._block(node.finalbody, as_value)
        if not node.orelse:
            node.body = self._block(node.body, as_value)
            return self._expressions.guarded(node)
        leaves, left = any(map(scoping.jumps, node.body + node.orelse)), f"{ADDED}left"
        attempt = self._definition(node.body)
        run = at(ast.Call(load(attempt.name), [], []), node)
        node.body = [attempt, at(ast.Assign([ast.Name(left, ast.Store())], run), node)]
        node.orelse = [*self._called("proceed", node, leaves, load(left), node.orelse)]
        return self._expressions.guarded(node)


def converted(function: Any, stored: frozenset[str]) -> Any:
    """Convert a `def` or a lambda, of a file that stores to these names.

    A generator, say, keeps its statements, which then cannot be staged.
    """
    positional: Sequence[ast.arg] = [*function.args.posonlyargs, *function.args.args]
    is_lambda = isinstance(function, ast.Lambda)
    expressions = Expressions(
        functools.partial(converted, stored=stored),
        positional[0].arg if positional else None,
        () if is_lambda or not stored else memos.cache_tests(function, stored),
    )
    if is_lambda:
        function.body = expressions.visit(function.body)
    elif scoping.needs_own_frame(function.body):
        function.body = expressions.generic_visit(ast.Module(function.body, [])).body  # type: ignore[attr-defined]
    else:
        function.body = _Statements(function, expressions).body()
    return function
