"""What Python's scoping rules say of some statements."""

import ast
from collections.abc import Iterable, Iterator

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_LOOPS = (ast.For, ast.While)

# These look at the frame that calls them.
_REFLECTIVE = ("locals", "vars", "eval", "exec", "dir")


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """All but the bodies of inner functions and classes, and the targets of comprehensions."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        hidden = "body" if isinstance(node, (*_FUNCTIONS, ast.ClassDef)) else ""
        hidden = "target" if isinstance(node, ast.comprehension) else hidden
        for name, field in ast.iter_fields(node):
            children = field if isinstance(field, list) else [field]
            stack += [x for x in children if isinstance(x, ast.AST) and name != hidden]


def assigned(roots: Iterable[ast.AST]) -> set[str]:
    names = set()
    for node in own_nodes(roots):
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                names.add(name)
            case ast.alias(name, other):
                names.add(other or name.partition(".")[0])
            case ast.MatchMapping(rest=str(name)):
                names.add(name)
            case ast.stmt() | ast.ExceptHandler() | ast.pattern():
                names.update(filter(None, [getattr(node, "name", None)]))
    return names


def declared(roots: Iterable[ast.AST], kind: type[ast.Global | ast.Nonlocal]) -> set[str]:
    return {name for node in own_nodes(roots) if isinstance(node, kind) for name in node.names}


def jumps(statement: ast.AST) -> bool:
    """Whether a `return`, a `break` or a `continue` inside it may leave it."""
    nodes = list(own_nodes([statement]))
    inner = {x for loop in nodes if isinstance(loop, _LOOPS) for x in own_nodes(loop.body)}
    return any(
        isinstance(x, ast.Return) or (isinstance(x, ast.Break | ast.Continue) and x not in inner)
        for x in nodes
    )


def needs_own_frame(roots: Iterable[ast.AST]) -> bool:
    """Whether code would mean something else inside an inner function."""
    for node in own_nodes(roots):
        match node:
            case ast.Yield() | ast.YieldFrom() | ast.Await() | ast.TryStar():
                return True
            case ast.Call(ast.Name(name), args) if name in _REFLECTIVE:
                if not args or name in ("eval", "exec"):
                    return True
            case ast.Try(finalbody=last) if any(map(jumps, last)):
                return True
    return False
