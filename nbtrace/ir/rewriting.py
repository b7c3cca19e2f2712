"""Build graphs, and rewrite them by short local rules."""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any

from nbtrace.ir import bounds, dims
from nbtrace.ir.dims import Dim, Expr, Variable
from nbtrace.ir.graph import Attrs, Graph, Location, Node, Op, Value
from nbtrace.ir.sizes import attribute_symbols, binders, bound_symbols, mentioned

Rule = Callable[["Builder", Node], Value | Sequence[Value] | None]
Pattern = str | float | tuple[Any, ...]


class Builder:
    """Collects nodes. With a rule, it offers each to the rule first, the rule's own nodes too."""

    def __init__(self, rule: Rule | None = None) -> None:
        self.nodes: list[Node] = []
        self.location: Location | None = None
        self._rule = rule

    def emit(self, op: Op | str, /, *operands: Value, **attrs: Any) -> Value:
        """Add a node that has one result."""
        if not all(type(operand) is Value for operand in operands):
            raise TypeError('an operand must be a Value; the op "full" makes a constant one')
        (result,) = self.emit_all(op, operands, attrs)
        return result

    def emit_all(self, op: Op | str, operands: Iterable[Value], attrs: Attrs) -> Sequence[Value]:
        if isinstance(op, str) and op not in Op.by_name:
            raise ValueError(f"there is no op {op!r}, only {', '.join(sorted(Op.by_name))}")
        op = Op.by_name[op] if isinstance(op, str) else op
        return self.add(Node(op, operands, attrs, self.location))

    def add(self, node: Node) -> Sequence[Value]:
        replacement = self._rule(self, node) if self._rule else None
        if replacement is None:
            self.nodes.append(node)
            return node.results
        if not isinstance(replacement, Value | tuple | list):
            raise TypeError(f"a rule must return a Value or None, not {replacement!r}")
        return (replacement,) if isinstance(replacement, Value) else replacement

    def replay(self, nodes: Iterable[Node], values: dict[Value, Value]) -> None:
        """Add nodes with their operands replaced as `values` says, and add their results to it."""
        for node in nodes:
            self.location = node.location
            operands = tuple(values.get(operand, operand) for operand in node.operands)
            same = operands == node.operands
            results = self.add(node if same else Node(node.op, operands, node.attrs, node.location))
            values.update(zip(node.results, results, strict=True))

    def inline(self, graph: Graph, arguments: Iterable[Value]) -> list[Value]:
        """Add a copy of a graph's nodes, and return its outputs."""
        values = dict(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            self.location = node.location
            results = self.emit_all(node.op, [values[v] for v in node.operands], node.attrs)
            values.update(zip(node.results, results, strict=True))
        return [values[output] for output in graph.outputs]


def rewrite(graph: Graph, rule: Rule) -> Graph:
    """Apply `rule(builder, node)` to each node in order, in regions too.

    The rule returns None to keep the node, or its replacement, which it may build with
    `builder.emit`. It sees operands that are already rewritten. Nodes that lose their last use
    stay until `dead_data` removes them.
    """
    return rewrite_level(map_regions(graph, lambda region: rewrite(region, rule)), rule)


def rewrite_level(graph: Graph, rule: Rule | None) -> Graph:
    """`rewrite`, leaving regions alone."""
    builder = Builder(rule)
    values: dict[Value, Value] = {}
    builder.replay(graph.nodes, values)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(v, v) for v in graph.outputs])


def with_replaced(
    graph: Graph,
    chosen: Collection[Node],
    replace: Callable[[Builder, Node, Callable[[Value], Value]], Value],
) -> Graph:
    """With `replace(builder, node, new)` in place of each chosen node, which has one result.

    Unlike a rule, it gets the node as it was, and `new` gives what has become of any earlier value.
    """
    if not chosen:
        return graph
    builder, values = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        if node in chosen:
            builder.location = node.location
            values[node.result] = replace(builder, node, lambda x: values.get(x, x))
        else:
            builder.replay([node], values)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


def map_regions(graph: Graph, transform: Callable[[Graph], Graph]) -> Graph:
    """Transform the regions of a graph's own nodes. Those that share one still do so afterwards."""
    if not any(node.regions for node in graph.nodes):
        return graph
    builder, transform = Builder(), functools.cache(transform)
    values: dict[Value, Value] = {}
    for node in graph.nodes:
        if not node.regions:
            builder.replay([node], values)
            continue
        attrs = {k: transform(v) if isinstance(v, Graph) else v for k, v in node.attrs.items()}
        builder.location = node.location
        results = builder.emit_all(node.op, [values.get(v, v) for v in node.operands], attrs)
        values.update(zip(node.results, results, strict=True))
    return graph.replace(nodes=builder.nodes, outputs=[values.get(v, v) for v in graph.outputs])


def literal(value: Value) -> Any:
    """The NumPy scalar that fills the whole of `value`, or None."""
    node = value.node
    return node.attrs["value"] if node and node.op.name == "full" else None


def match(value: Value, pattern: Pattern) -> dict[str, Value] | None:
    """The values that a pattern's names stand for, or None if it does not fit.

    A string names any value (the same one wherever it recurs), a number fits an array filled with
    that number, and `("multiply", "x", 2)` fits that op's result if its operands fit.
    """
    names: dict[str, Value] = {}

    def fits(value: Value, pattern: Pattern) -> bool:
        if isinstance(pattern, str):
            return names.setdefault(pattern, value) is value
        if not isinstance(pattern, tuple):
            return bool(literal(value) == pattern)
        node = value.node
        return (
            node is not None
            and node.op.name == pattern[0]
            and len(node.operands) == len(pattern) - 1
            and all(map(fits, node.operands, pattern[1:]))
        )

    return names if fits(value, pattern) else None


def needed_nodes(
    nodes: Sequence[Node],
    outputs: Iterable[Value],
    given: Iterable[Value] = (),
    roots: Collection[Node] = (),
) -> list[Node]:
    """The nodes that `outputs` and the nodes in `roots` take, if the `given` values are at hand."""
    known, bound = set(given), binders(nodes)
    wanted, rooted = set(outputs) - known, set(roots)
    kept = []
    for node in reversed(nodes):
        if node in rooted or not wanted.isdisjoint(node.results):
            kept.append(node)
            wanted.update(operand for operand in node.operands if operand not in known)
            rooted.update(bound[x] for x in (mentioned(node) if bound else ()) if x in bound)
    return kept[::-1]


def live_nodes(nodes: Sequence[Node], outputs: Iterable[Value]) -> list[Node]:
    """Those that `outputs` need, and those with effects and what these need."""
    return needed_nodes(nodes, outputs, roots=[node for node in nodes if node.has_effect])


def outline(
    name: str, inputs: Sequence[Value], nodes: Iterable[Node], outputs: Iterable[Value]
) -> Graph:
    """A closed graph made of copies of some nodes, which may read only `inputs` from outside."""
    parameters = [Value(value.type, name=value.name) for value in inputs]
    builder = Builder()
    results = builder.inline(Graph(name, inputs, nodes, outputs), parameters)
    return Graph(name, parameters, builder.nodes, results)


def substitute_sizes(graph: Graph, sizes: Mapping[Variable, Dim]) -> Graph:
    """An array-level graph with symbols replaced throughout."""
    if not sizes:
        return graph
    types = (v.type.with_shape(_substituted(v.type.shape, sizes)) for v in graph.inputs)
    inputs = [Value(type, name=v.name) for v, type in zip(graph.inputs, types, strict=True)]
    values = dict(zip(graph.inputs, inputs, strict=True))
    builder = Builder()
    for node in graph.nodes:
        builder.location = node.location
        attrs = with_sizes(node.attrs, sizes)
        results = builder.emit_all(node.op, [values[v] for v in node.operands], attrs)
        values.update(zip(node.results, results, strict=True))
    return Graph(graph.name, inputs, builder.nodes, [values[v] for v in graph.outputs])


def with_sizes(attrs: Attrs, sizes: Mapping[Variable, Dim]) -> Attrs:
    """A node's attributes with symbols replaced. A loop's index follows its new bound."""
    if not sizes:
        return attrs
    if isinstance(index := attrs.get("index"), Expr) and dims.variable(index) not in sizes:
        most = dims.variable(index).most
        if most is not None and (new := dims.substitute(most, sizes)) != most:
            sizes = {**sizes, dims.variable(index): bounds.loop_index(new + 1)}
    return {name: _substituted(attr, sizes) for name, attr in attrs.items()}


def _substituted(attr: Any, sizes: Mapping[Variable, Dim]) -> Any:
    if isinstance(attr, Expr):
        return dims.substitute(attr, sizes)
    if isinstance(attr, Graph):
        return substitute_sizes(attr, sizes)
    return tuple(_substituted(x, sizes) for x in attr) if type(attr) is tuple else attr


def with_fresh_sizes(graph: Graph) -> Graph:
    """With new symbols for the sizes that it binds, so that it can join a graph that has a copy."""
    return substitute_sizes(graph, {x: fresh_size(x) for x in binders(graph.nodes)})


def fresh_size(like: Variable) -> Expr:
    return dims.late_symbol(dims.UNBOUNDED, like.typical)


def at_step(body: Graph, index: Expr | None, step: Dim) -> Graph:
    """A loop's body with a value for its index, if it has one."""
    return body if index is None else substitute_sizes(body, {dims.variable(index): step})


def free_symbols(graph: Graph) -> list[Variable]:
    """The symbols that a graph uses and none of its nodes binds, oldest first."""
    used = set(attribute_symbols(tuple(value.type.shape for value in graph.inputs)))
    bound: set[Variable] = set()
    for node in graph.walk():
        used |= attribute_symbols(tuple(node.attrs.values()))
        bound |= bound_symbols(node)
    return sorted(used - bound, key=lambda variable: variable.order)
