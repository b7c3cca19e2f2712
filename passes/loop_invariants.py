"""Move out of a loop the work that is the same in every step.

    scan %h, %w {                      %0 = exp %w
      %0 = exp %w              →       scan %h, %0 {
      %1 = multiply %h, %0               %1 = multiply %h, %0
    }                                  }

Views stay inside, where they cost nothing. `dead_data` removes what the body no longer reads.
"""

from collections.abc import Iterator, Sequence

from nbtrace.control.all_steps import of_own_sizes, reads_index
from nbtrace.control.repeat import LOOPS, while_
from nbtrace.ir import Builder, Graph, Node, Value, rewrite
from nbtrace.ir.rewriting import needed_nodes, outline
from nbtrace.passes.statements import is_free


def loop_invariants(graph: Graph) -> Graph:
    return rewrite(graph, _hoist)


def _within(node: Node) -> Iterator[Node]:
    return Graph("", (), [node], ()).walk()


def _hoist(builder: Builder, node: Node) -> Sequence[Value] | None:
    if node.op not in LOOPS:
        return None
    body, first = node.attrs["body"], node.attrs["carries"] + node.attrs.get("slices", 0)
    invariant = set(body.inputs[first:])
    waiting = of_own_sizes(body)
    moved: list[Node] = []
    staying: list[Node] = []
    for inner in body.nodes:
        # An inner `while` might never end, in a loop that is never entered.
        may_move = not inner.has_effect and all(n.op is not while_ for n in _within(inner))
        may_move = may_move and inner not in waiting
        is_invariant = may_move and invariant.issuperset(inner.operands)
        is_invariant = is_invariant and not reads_index(inner, node.attrs.get("index"))
        if is_invariant:
            invariant.update(inner.results)
        (moved if is_invariant and not is_free(inner) else staying).append(inner)
    if not moved:
        return None
    hoisted = [result for inner in moved for result in inner.results]
    before = Graph("", body.inputs[first:], needed_nodes(body.nodes, hoisted), hoisted)
    constants = builder.inline(before, node.operands[first:])
    builder.location = node.location
    rest = outline(body.name, [*body.inputs, *hoisted], staying, body.outputs)
    return builder.emit_all(node.op, [*node.operands, *constants], {**node.attrs, "body": rest})
