"""Insert a `copy` wherever a value needs memory of its own. Lowering relies on these.

    %0 = transpose %x                  %0 = transpose %x
    return %0, %x              →       %1 = copy %0
                                       %2 = copy %x
                                       return %1, %2

Each output is computed into its own buffer, but for the history of a loop's carry. A loop's
operands are in memory, and a product's are views of memory. An op that works in place owns its
operand, and loops and branches note in `in_place` which of theirs they do. And as in NumPy, a
reshape that merges the axes of a view copies it, which keeps every address linear in the loop
indices.
"""

import functools
from collections.abc import Collection, Mapping

from nbtrace.control.cond import cond
from nbtrace.control.repeat import LOOPS, sized
from nbtrace.control.scan import scan
from nbtrace.ir import Builder, Graph, Node, Value, dims
from nbtrace.ir.rewriting import rewrite_level
from nbtrace.ops.elementwise import copy
from nbtrace.ops.fused import invoke
from nbtrace.ops.reductions import broadcast
from nbtrace.ops.shapes import merges_axes, reshape
from nbtrace.ops.sizes import stow, unstow
from nbtrace.ops.slicing import slice_
from nbtrace.ops.sources import constant
from nbtrace.passes import carries
from nbtrace.passes.donation import donated
from nbtrace.passes.ownership import Lifetimes, overwritten, reads_first, reads_of_latest, versions
from nbtrace.passes.statements import is_opaque, is_stored, is_whole_product, source_of

# A carry of no more elements than this is better off copied from register to register.
TINY_CARRY = 12


def explicit_copies(graph: Graph) -> Graph:
    graph, writable = donated(_with_regions(graph))
    return _with_copies(graph, {}, writable)


def _with_regions(graph: Graph) -> Graph:
    """With the copies in its regions, from the innermost outwards."""

    function = functools.cache(lambda body: _with_copies(body, {}, ()))

    def rule(builder: Builder, node: Node) -> tuple[Value, ...] | None:
        if node.op is invoke:
            body = function(node.attrs["body"])
            builder.nodes.append(Node(invoke, node.operands, {"body": body}, node.location))
            return builder.nodes[-1].results
        if node.op not in (*LOOPS, cond, sized):
            return None
        regions = {k: _with_regions(v) for k, v in node.attrs.items() if isinstance(v, Graph)}
        histories = {}
        if node.op is scan:
            histories = carries.histories(regions["body"], node.attrs["carries"])
        pairs = [(i, j) for i, j in _in_place(node, [*regions.values()]) if j not in histories]
        skipped = node.op not in LOOPS  # its first operand is no input of its regions
        attrs = dict(node.attrs, **({"in_place": tuple(pairs)} if pairs else {}))
        operands = _rows_in_place(node)
        attrs |= {"reads_rooms": True} if operands != node.operands else {}
        spent = _spent(node, regions["body"], histories, pairs) if node.op is scan else ()
        attrs |= {"spends": spent} if spent else {}
        for name, region in regions.items():
            writable = {region.inputs[i - skipped] for i in (*dict(pairs), *spent)}
            attrs[name] = _with_copies(region, histories, writable)
        builder.nodes.append(Node(node.op, operands, attrs, node.location))
        return builder.nodes[-1].results

    return reads_of_latest(reads_first(rewrite_level(_stacks_in_rooms(graph), rule)))


def _spent(
    loop: Node, body: Graph, histories: Collection[int], pairs: list[tuple[int, int]]
) -> tuple[int, ...]:
    """The carries that a step writes to, on its way to a new value in other memory."""
    written = {node.operands[i] for node in body.nodes for i, _ in overwritten(node)}
    written -= {[*versions(output)][-1] for output in body.outputs}
    return tuple(
        at
        for at, old in enumerate(body.inputs[: loop.attrs["carries"]])
        if old in written
        and at not in (*histories, *dict(pairs))
        and dims.estimate(old.type.size) > TINY_CARRY
    )


def _rows_in_place(node: Node) -> tuple[Value, ...]:
    """A scan's operands. It reads the first rows of a stack where they are."""

    def whole(x: Value) -> Value:
        if not (made := x.node) or made.op not in (unstow, slice_):
            return x
        (stack,), place = made.operands, made.attrs
        is_corner = made.op is unstow or ({*place["starts"]}, {*place["steps"]}) == ({0}, {1})
        if not is_corner or (made.op is slice_ and not is_stored(stack)):
            return x
        return stack if stack.type.shape[1:] == x.type.shape[1:] else x

    first = node.attrs.get("carries", 0)
    last = first + node.attrs.get("slices", 0)
    return (*node.operands[:first], *map(whole, node.operands[first:last]), *node.operands[last:])


def _stacks_in_rooms(graph: Graph) -> Graph:
    """A scan writes a stack straight into the first rows of the room that it is stowed in."""
    stows = [x for x in graph.nodes if x.op is stow and "rooms" not in x.attrs]
    uses, rooms = graph.use_counts(), dict[Value, Value]()
    for (stack,), room in ((x.operands, x.result) for x in stows):
        loop = stack.node
        is_stack = loop and loop.op is scan and stack in loop.results[loop.attrs["carries"] :]
        if is_stack and uses[stack] == 1 and stack.type.shape[1:] == room.type.shape[1:]:
            rooms[stack] = room
    if not rooms:
        return graph
    builder, values = Builder(), dict[Value, Value]()
    for node in graph.nodes:
        if not rooms.keys().isdisjoint(node.results):
            builder.location, results = node.location, [rooms.get(x, x) for x in node.results]
            rows = tuple(x.type.shape[0] for x in results[node.attrs["carries"] :])
            operands = [values.get(x, x) for x in node.operands]
            made = builder.emit_all(scan, operands, {**node.attrs, "stack_rows": rows})
            values.update(zip(results, made, strict=True))
        elif rooms.keys().isdisjoint(node.operands):
            builder.replay([node], values)
    return graph.replace(nodes=builder.nodes, outputs=[values.get(x, x) for x in graph.outputs])


def _in_place(node: Node, regions: list[Graph]) -> list[tuple[int, int]]:
    """A result qualifies if each region makes it of the same input, and one writes to that."""
    lifetimes, is_loop = [Lifetimes(region) for region in regions], node.op in LOOPS
    pairs: dict[int, int] = {}
    for j in range(node.attrs.get("carries", len(node.results))):
        origins = [own.origin(j) for own in lifetimes]
        positions = {
            r.inputs.index(x) if x else None for r, x in zip(regions, origins, strict=True)
        }
        is_written = any(region.outputs[j].node for region in regions)
        is_large = dims.estimate(node.results[j].type.size) > TINY_CARRY
        (i, *others) = positions
        if i is not None and not others and is_written and is_large and (i == j or not is_loop):
            pairs.setdefault(i + (not is_loop), j)
    return list(pairs.items())


def _with_copies(graph: Graph, histories: Mapping[int, int], writable: Collection[Value]) -> Graph:
    """The outputs that are a carry's history share the carry's memory."""
    lifetimes, builder = Lifetimes(graph), Builder()
    values: dict[Value, Value] = {}
    rescued: set[Value] = set()

    def copied(value: Value, needed: bool) -> Value:
        value = values.get(value, value)
        return builder.emit(copy, value) if needed else value

    def early(view: Value) -> Value:
        """A view may come later in the graph than the write that it must not see."""
        if view in values or view.node is None:
            return values.get(view, view)
        return builder.emit(view.node.op, early(view.node.operands[0]), **view.node.attrs)

    def rescue(view: Value) -> Value:
        if view.node and view.node.op is broadcast:
            return builder.emit(broadcast, rescue(*view.node.operands), **view.node.attrs)
        return builder.emit(copy, early(view))

    for node in graph.nodes:
        if not rescued.isdisjoint(node.results):
            continue
        builder.location, needs = node.location, _needs_copy(node)
        for position, _ in overwritten(node):
            operand = node.operands[position]
            is_own = operand in writable or _is_computed(operand)
            survivors = lifetimes.survivors(node, operand) if is_own else None
            needs[position] = survivors is None
            values |= {view: rescue(view) for view in survivors or ()}
            rescued.update(survivors or ())
        results = builder.emit_all(node.op, [*map(copied, node.operands, needs)], node.attrs)
        values.update(zip(node.results, results, strict=True))
    outputs: list[Value] = []
    returned, owners = set(), {stack: carry for carry, stack in histories.items()}
    for position, output in enumerate(graph.outputs):
        builder.location = output.node.location if output.node else builder.location
        if position not in owners:
            is_own = _is_computed(values[output] if output in rescued else output)
            outputs.append(copied(output, output in returned or not is_own))
            returned.add(output)
        else:
            carry = owners[position]
            outputs.append(output if output is graph.inputs[carry] else outputs[carry])
    return graph.replace(nodes=builder.nodes, outputs=outputs)


def _is_computed(value: Value) -> bool:
    return value.node is not None and value.node.op is not constant and is_stored(value)


def _needs_copy(node: Node) -> list[bool]:
    operands = node.operands
    if is_whole_product(node):
        return [not is_stored(source_of(operand)) for operand in operands]
    if node.op is reshape:
        merges = merges_axes(operands[0].type.shape, node.result.type.shape)
        return [merges and not is_stored(operands[0])]
    return [is_opaque(node) and not is_stored(operand) for operand in operands]
