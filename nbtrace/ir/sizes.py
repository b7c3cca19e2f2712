"""Sizes that only the running program finds, such as the length of `x[mask]`.

A node *declares* such a size: it binds the symbol for the rest of its graph, or checks something
of it. A later node that mentions the symbol depends on that node, though no operand says so.

No graph's input or output mentions a size that the graph itself binds. An array of such a size
crosses that boundary in the corner of a larger one, beside its size as a number.
"""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from nbtrace.ir import dims
from nbtrace.ir.dims import Expr, Variable
from nbtrace.ir.graph import Node, Value


def attribute_symbols(attr: Any) -> frozenset[Variable]:
    """The symbols in an attribute that is not a region."""
    found = _NO_SYMBOLS
    for x in attr if isinstance(attr, tuple) else (attr,):
        if isinstance(x, Expr):
            found |= x.symbols
        elif isinstance(x, tuple):
            found |= attribute_symbols(x)
    return found


_NO_SYMBOLS = frozenset[Variable]()


def bound_symbols(node: Node) -> frozenset[Variable]:
    return attribute_symbols(tuple(map(node.attrs.get, node.op.binds)))


def late_sizes(values: Iterable[Value]) -> set[Variable]:
    """Those in these values' shapes."""
    return {x for value in values for x in dims.symbols(*value.type.shape) if x.is_late}


def declared(nodes: Iterable[Node]) -> set[Variable]:
    own = (attribute_symbols(node.attrs[node.op.declares]) for node in nodes if node.op.declares)
    return {x for symbols in own for x in symbols if x.is_late}


def binders(nodes: Iterable[Node]) -> dict[Variable, Node]:
    return {dims.variable(n.attrs["symbol"]): n for n in nodes if is_binder(n)}


def is_binder(node: Node) -> bool:
    return node.op.declares in node.op.binds


def mentioned(node: Node) -> set[Variable]:
    """The late sizes that a node reads, in its regions too."""
    inner = [node, *(x for region in node.regions for x in region.walk())]
    own = (attribute_symbols(tuple(x.attrs.values())) for x in inner if not is_binder(x))
    return {x for symbols in own for x in symbols if x.is_late} | late_sizes(node.operands)


def size_dependences(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Pairs of a node that declares a size, and a later one that relies on it."""
    latest: dict[Variable, Node] = {}
    for node in nodes:
        if latest:
            yield from ((latest[x], node) for x in mentioned(node) if x in latest)
        latest |= dict.fromkeys(declared([node]), node)
