"""The trees of additions in which a gradient collects its terms. Several passes regroup those."""

from collections.abc import Callable

from nbtrace.ir import Node, Value
from nbtrace.ops.elementwise import add


def is_cotangent_sum(node: Node) -> bool:
    """A user's own sums keep their order, and the signs of their zeros."""
    return node.op is add and node.is_backward


def terms_of(root: Value, may_open: Callable[[Value], bool]) -> list[Value]:
    """From left to right. A partial sum stays one term, unless `may_open` is true of it."""
    terms, stack = [], [root]
    while stack:
        x = stack.pop()
        if x.node and is_cotangent_sum(x.node) and (x is root or may_open(x)):
            stack += x.node.operands[::-1]
        else:
            terms.append(x)
    return terms
