"""Put a barrier wherever one thread of a block could touch what another has just written or read.

    for j across=threads {             for j across=threads { store %row[j] }
      store %row[j] }          →       sync
    for j across=threads {             for j across=threads { load %row[n-1-j] }
      load %row[n-1-j] }

Outside the loops across threads, all threads read and the first one writes.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

from nbtrace.backends.cuda.code import inside, is_private, is_spread, sites
from nbtrace.backends.cuda.storage import owner, varying_symbols
from nbtrace.backends.nests import ACCESSES, map_steps, with_body
from nbtrace.ir import Graph, Node, Value, loops
from nbtrace.ir.dims import Variable


class _Touch(NamedTuple):
    """Touches with the same owner need no barrier between them, unless that is None."""

    owner: Hashable
    writes: bool


# By buffer. Checks touch None, the status, so that errors of two kinds come in their order.
_Touches = dict[Value | None, set[_Touch]]


def barriers(graph: Graph) -> Graph:
    def rule(kernel: Node) -> list[Node]:
        if "thread" in kernel.attrs or kernel.attrs["threads"] == 1:
            return [kernel]
        return [with_body(kernel, _with_barriers(inside(kernel), {}, varying_symbols(kernel)))]

    return map_steps(graph, {loops.kernel: rule})


def _touches(node: Node, varying: frozenset[Variable]) -> _Touches:
    touches: _Touches = defaultdict(set)
    for site in sites([node], [*ACCESSES, loops.check]):
        writes = site.node.op is not loops.load
        if site.node.op is loops.check:
            touches[None].add(_Touch(site.node.attrs["error"], writes))
        elif not is_private(site.buffer):
            who = owner(site, varying) if site.spread else "the first" if writes else "all"
            touches[site.buffer].add(_Touch(who, writes))
    return touches


def _conflict(earlier: _Touches, later: _Touches, buffers: Iterable[Value | None]) -> bool:
    return any(
        (a.writes or b.writes) and (a.owner is None or a.owner != b.owner)
        for buffer in buffers
        for a in earlier.get(buffer, ())
        for b in later[buffer]
    )


def _with_barriers(
    nodes: Sequence[Node], pending: _Touches, varying: frozenset[Variable]
) -> list[Node]:
    """`pending` has the touches since the last barrier, and is kept up to date."""
    result = []
    for node in nodes:
        touches = _touches(node, varying)
        if _conflict(pending, touches, touches):
            result.append(Node(loops.sync, (), {}, node.location))
            pending.clear()
        if node.op is loops.for_ and not is_spread(node):
            last: _Touches = {}
            body = _with_barriers(inside(node), last, varying)
            # Independent iterations have their own parts of the operands, but reuse the scratch.
            is_ordered = node.attrs["kind"] == loops.SEQUENTIAL
            if _conflict(last, touches, [b for b in touches if is_ordered or (b and b.node)]):
                body.append(Node(loops.sync, (), {}, node.location))
                last.clear()
            may_leave = any(inner.op is loops.leave for inner in body)  # before any barrier in it
            node, touches = with_body(node, body), touches if may_leave else last
        result.append(node)
        for buffer, own in touches.items():
            pending.setdefault(buffer, set()).update(own)
    return result
