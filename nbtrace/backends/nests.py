"""Small tools for the scheduling passes, which rewrite loop nests."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.ir.repeats import once_each

ACCESSES = (loops.load, loops.store, loops.accumulate)

_DIM_ATTRIBUTES = {
    loops.size: "value",
    loops.if_: "nonnegative",
    loops.when: "nonnegative",
    loops.leave: "nonnegative",
    loops.for_: "extent",
}


def with_body(node: Node, nodes: Iterable[Node], **attrs: object) -> Node:
    return with_attrs(node, **attrs, body=node.attrs["body"].replace(nodes=nodes))


def map_steps(graph: Graph, rules: Mapping[Any, Callable[[Node], list[Node]]]) -> Graph:
    """Replace nodes that have no results, through nested loops."""
    nodes = []
    for node in graph.nodes:
        if node.op in (loops.for_, loops.when):
            nodes.append(with_body(node, map_steps(node.attrs["body"], rules).nodes))
        else:
            nodes += rules[node.op](node) if node.op in rules else [node]
    return graph.replace(nodes=nodes)


def map_kernels(graph: Graph, transform: Callable[[Node], Node]) -> Graph:
    """Transform the outermost nodes of each kernel."""
    rule = once_each(lambda kernel: [with_body(kernel, map(transform, kernel.attrs["body"].nodes))])
    return map_steps(graph, {loops.kernel: rule})


def within(nodes: Iterable[Node]) -> Iterator[Node]:
    """Some nodes and all that they hold."""
    return Graph("", (), nodes, ()).walk()


def written_by(step: Node) -> set[Value]:
    """The buffers that a kernel, or another of a program's steps, may write."""
    if step.op is loops.product:
        return set(step.operands[2:])
    if step.op is not loops.kernel:
        is_opaque = step.op in (loops.routine, loops.fourier, loops.host)
        is_store = step.op in (loops.store, loops.accumulate)
        return set(step.operands if is_opaque else step.operands[:is_store])
    body = step.attrs["body"]
    inner = {buffer for node in body.walk() for buffer in written_by(node)}
    return {outer for outer, own in zip(step.operands, body.inputs, strict=True) if own in inner}


def trips(loop: Node) -> Dim:
    """The iterations of a loop, or of a whole part of it."""
    return loop.attrs["part"][1] if "part" in loop.attrs else loop.attrs["extent"]


def own_indices(loop: Node) -> set[Dim]:
    """A loop's index, and if it runs over tiles, those of the loops within one tile."""
    index = loop.attrs["index"]
    parts = (node for node in loop.attrs["body"].walk() if "part" in node.attrs)
    return {
        index,
        *(n.attrs["index"] for n in parts if index.symbols & dims.symbols(n.attrs["part"][0])),
    }


def narrow_lanes(loop: Node) -> int:
    """The lanes of one of the hardware vectors that a step takes."""
    return loop.attrs.get("lanes", 1) // loop.attrs.get("vectors", 1)


def rebuilt(
    nodes: Iterable[Node], values: dict[Value, Value], edit: Callable[[Node], Node]
) -> list[Node]:
    """Copies of what `edit` makes of each node, with operands replaced as `values` says."""
    copies = []
    for original in nodes:
        node = edit(original)
        attrs = dict(node.attrs)
        for name, region in attrs.items() if node.regions else ():
            if isinstance(region, Graph):
                inner = rebuilt(region.nodes, values, edit)
                attrs[name] = region.replace(
                    nodes=inner, outputs=[values.get(v, v) for v in region.outputs]
                )
        copies.append(
            Node(node.op, [values.get(v, v) for v in node.operands], attrs, node.location)
        )
        values.update(zip(original.results, copies[-1].results, strict=True))
    return copies


def dims_used(node: Node) -> Iterator[Dim]:
    """All that a node in a kernel computes from loop indices."""
    if node.op in ACCESSES:
        yield loops.address(node)
    elif node.op in _DIM_ATTRIBUTES:
        yield node.attrs[_DIM_ATTRIBUTES[node.op]]


def with_attrs(node: Node, **attrs: object) -> Node:
    return Node(node.op, node.operands, {**node.attrs, **attrs}, node.location)


def substituted(node: Node, symbols: Mapping[dims.Variable, Dim]) -> Node:
    if node.op in ACCESSES:
        return with_attrs(
            node, index=tuple(dims.substitute(x, symbols) for x in node.attrs["index"])
        )
    name = _DIM_ATTRIBUTES.get(node.op)
    return with_attrs(node, **{name: dims.substitute(node.attrs[name], symbols)}) if name else node


def with_symbols(nodes: Iterable[Node], symbols: Mapping[dims.Variable, Dim]) -> list[Node]:
    """Copies of some nodes, with symbols replaced."""
    return rebuilt(nodes, {}, lambda node: substituted(node, symbols))
