"""Find where a function asks whether it has seen its argument before.

    if np.array_equal(p, self.last):    →    if np.array_equal(*hooks.unless_cached(p, self.last)):

On a hit such a function returns what it has stored, which has no gradient. The sign of it is a test
for equality between a parameter and something that the same file stores to; or between any value
and the place that the function stores it in.
"""

import ast
from collections.abc import Collection, Iterable

from nbtrace.frontend.convert import scoping

_EQUALITIES = ("array_equal", "array_equiv", "allclose", "isclose", "equal", "not_equal")
_DISTANCES = ("abs", "absolute", "fabs", "norm")
_COPIES = (
    *("array", "asarray", "atleast_1d", "copy", "ravel", "flatten", "round"),
    *("tuple", "list", "float", "str", "repr"),
)
_STORES = ("append", "update", "setdefault", "extend")


def _last_name(node: ast.AST) -> str:
    """That of `x`, `a.x` or `a.x[i]`."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return getattr(node, "id", None) or getattr(node, "attr", "")


def _parameters(function: ast.FunctionDef) -> set[str]:
    return {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}


def stored_names(module: ast.Module) -> frozenset[str]:
    """The attributes and outer variables that a file's functions change, constructors aside."""
    names: set[str] = set()
    for function in ast.walk(module):
        if not isinstance(function, ast.FunctionDef) or function.name.endswith("init__"):
            continue
        outer = scoping.declared(function.body, ast.Global)
        outer |= scoping.declared(function.body, ast.Nonlocal)
        own = scoping.assigned(function.body) | _parameters(function)
        names |= outer
        for node in scoping.own_nodes(function.body):
            match node:
                case ast.Attribute(attr=name, ctx=ast.Store()):
                    names.add(name)
                case ast.Subscript(holder, ast.Constant(str()), ast.Store()):
                    names.add(_last_name(holder))
                case ast.Subscript(holder, ctx=ast.Store()) | ast.Call(ast.Attribute(holder)):
                    is_store = not isinstance(node, ast.Call) or _last_name(node.func) in _STORES
                    is_own = isinstance(holder, ast.Name) and holder.id in own
                    names |= {_last_name(holder)} if is_store and not is_own else set()
    return frozenset(names)


def _mentions(node: ast.AST, names: Collection[str]) -> bool:
    return any(_last_name(x) in names for x in ast.walk(node))


def _is_copy_of(node: ast.AST, names: Collection[str]) -> bool:
    match node:
        case ast.Name(name):
            return name in names
        case ast.Subscript(whole) | ast.Starred(whole) | ast.FormattedValue(whole):
            return _is_copy_of(whole, names)
        case ast.Tuple(parts) | ast.List(parts) | ast.JoinedStr(parts):
            return any(_is_copy_of(part, names) for part in parts)
        case ast.Call(function, args) if _last_name(function) in _COPIES:
            parts = [*args[:1], getattr(function, "value", function)]
            return any(_is_copy_of(part, names) for part in parts)
    return False


def _calls_in(test: ast.AST) -> list[ast.Call]:
    """Those whose truth is all that it uses."""
    match test:
        case ast.UnaryOp(ast.Not(), operand):
            return _calls_in(operand)
        case ast.BoolOp(values=parts):
            return [call for part in parts for call in _calls_in(part)]
    return [test] if isinstance(test, ast.Call) else []


def _tests(nodes: Iterable[ast.AST]) -> Iterable[tuple[ast.AST, ast.expr, ast.expr]]:
    for node in nodes:
        match node:
            case ast.Compare(a, [ast.Eq() | ast.NotEq()], [b]):
                yield node, a, b
            case ast.Call(function, [a, b, *_]) if _last_name(function) in _EQUALITIES:
                yield node, a, b
            case ast.Call(function, [ast.BinOp(a, ast.Sub(), b) as gap, *_]):
                yield from [(gap, a, b)] * (_last_name(function) in ("any", "count_nonzero"))
            case ast.If(test) | ast.IfExp(test):  # a helper may make the comparison
                yield from ((x, x.args[0], x.args[1]) for x in _calls_in(test) if len(x.args) == 2)
            case ast.Compare(distance):
                for call in ast.walk(distance):
                    match call:
                        case ast.Call(function, [ast.BinOp(a, ast.Sub(), b) as gap, *_]):
                            yield from [(gap, a, b)] * (_last_name(function) in _DISTANCES)


def cache_tests(function: ast.FunctionDef, stored: frozenset[str]) -> set[ast.AST]:
    """The comparisons, calls and differences that may be such a test."""
    nodes, given, state = [*scoping.own_nodes(function.body)], _parameters(function), {*stored}
    kept: set[tuple[str, str]] = set()  # the name of a store's place, and of what goes there
    for node in reversed(nodes):  # in the order of the source
        if isinstance(node, ast.For) and _mentions(node.iter, state):
            state |= scoping.assigned([node.target])
        elif isinstance(node, ast.Assign):
            targets = scoping.assigned(node.targets)
            kept |= {
                (place, name)
                for target in node.targets
                for place in {*map(_last_name, ast.walk(target))} & stored
                for name in {*map(_last_name, ast.walk(node.value))} - {""}
            }
            if _is_copy_of(node.value, given - state):
                given |= targets
            elif isinstance(node.value, ast.Attribute | ast.Subscript | ast.Name | ast.Call):
                is_lookup = _last_name(getattr(node.value, "func", node.value)) in (*state, "get")
                state |= targets if is_lookup and _mentions(node.value, state) else set()
    return {
        test
        for test, a, b in _tests(nodes)
        if not any(isinstance(x, ast.Starred) for x in (a, b))
        and any(
            (_is_copy_of(x, given) and _mentions(y, state))
            or (_last_name(y), _last_name(x)) in kept
            for x, y in ((a, b), (b, a))
        )
    }
