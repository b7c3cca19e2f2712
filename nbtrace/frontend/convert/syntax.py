"""Small pieces of syntax that the rewrites build."""

import ast
from typing import Any

# The closure variable through which converted code reaches the hooks, and the prefix of the names
# that conversion adds.
HOOKS, ADDED = "__nbtrace__", "_nbtrace_"


def load(name: str) -> ast.expr:
    return ast.Name(name, ast.Load())


def hook_named(name: str) -> ast.expr:
    return ast.Attribute(load(HOOKS), name, ast.Load())


def at(node: Any, origin: Any) -> Any:
    """Put a node on the first line of `origin`, which a traceback then shows."""
    ast.copy_location(node, origin)
    if hasattr(node, "lineno") and node.end_lineno != node.lineno:
        node.end_lineno, node.end_col_offset = node.lineno, node.col_offset
    return node


def hook(name: str, origin: Any, *arguments: ast.expr) -> ast.expr:
    """A call of a hook."""
    return at(ast.Call(hook_named(name), list(arguments), []), origin)


def signature(*names: str) -> ast.arguments:
    return ast.arguments([], [ast.arg(name) for name in names], None, [], [], None, [])


def later(node: ast.expr, *parameters: str) -> ast.expr:
    """A lambda that evaluates an expression."""
    return at(ast.Lambda(signature(*parameters), node), node)


def copied(root: Any) -> Any:
    """A deep copy, made without recursion: a sum of 5,000 terms is a tree 5,000 deep."""
    pending: list[Any] = []

    def shallow(x: Any) -> Any:
        if isinstance(x, list):
            return [*map(shallow, x)]
        if isinstance(x, ast.AST):
            pending.append(new := type(x).__new__(type(x)))
            vars(new).update(vars(x))
            return new
        return x

    root = shallow(root)
    while pending:
        for name, field in ast.iter_fields(node := pending.pop()):
            setattr(node, name, shallow(field))
    return root
