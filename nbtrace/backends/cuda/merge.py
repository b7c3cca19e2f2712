"""Join neighbouring kernels of one block each, and loops that hold nothing else.

    for t < 500 sequential {           kernel %xs, %out {
      %x = subview %xs at=t              %carry = alloc
      kernel %x, %carry { ... }  →       for t < 500 sequential {
    }                                      ... load %xs[t] ...
    kernel %carry, %out { ... }          }

Between two such kernels a barrier does what the end of a launch did, at a hundredth of the cost. So
a scan with a small carry is one launch, and buffers that only it uses move into it.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from nbtrace.backends.cuda.code import DECLARATIONS, Code, as_kernel, inside, opened
from nbtrace.backends.nests import ACCESSES, rebuilt, with_body, within
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Shape
from nbtrace.ir.types import INDEX
from nbtrace.passes.buffer_planning import late_symbols

# Compile time grows faster than a kernel's size, so no more nodes are joined than these.
MOST_NODES = 1000


class _Run(NamedTuple):
    """Steps of the program that become one kernel, and its nodes."""

    steps: list[Node]
    nodes: list[Node]


def merge(graph: Graph) -> Graph:
    items: list[Node | _Run] = []
    size = 0
    for node in graph.nodes:
        is_open = bool(items) and isinstance(items[-1], _Run)
        if node.op in DECLARATIONS:
            items.insert(len(items) - is_open, node)
        elif _fits_one_block(node):
            nodes = _in_one_block([node])
            tables = [inner for inner in within([node]) if inner.op is loops.table]
            size += (own := sum(1 for _ in within(nodes)))
            if not is_open or size > MOST_NODES:
                items.append(_Run([], []))
                size = own
            run = items[-1]
            assert isinstance(run, _Run)
            run.steps.append(node)
            run.nodes.extend(nodes)
            items[-1:-1] = tables
        else:
            is_loop = node.op is loops.for_
            items.append(with_body(node, merge(node.attrs["body"]).nodes) if is_loop else node)
    return graph.replace(nodes=_closed(items))


def _root(buffer: Value) -> tuple[Value, Shape]:
    """What a buffer is a row of, and which row."""
    index: Shape = ()
    while (node := buffer.node) and node.op is loops.subview:
        buffer, index = node.operands[0], (node.attrs["at"], *index)
    return buffer, index


def _fits_one_block(node: Node, is_inside: bool = False) -> bool:
    """A buffer that is chosen at run time could be any other, and barriers need to know."""
    if node.op is loops.for_:
        sizes = (n.result.type.size for n in within([node]) if n.op is loops.alloc)
        return late_symbols(node.attrs["body"]).isdisjoint(dims.symbols(*sizes)) and all(
            n.op in (*DECLARATIONS, loops.leave) or _fits_one_block(n, is_inside=True)
            for n in inside(node)
        )
    roots = (_root(operand)[0].node for operand in node.operands)
    is_chosen = any(root and root.op is loops.choose for root in roots)
    is_small = node.op is loops.kernel and "task" not in node.attrs
    return (is_small or (node.op is loops.read and is_inside)) and not is_chosen


def _in_one_block(steps: Iterable[Node]) -> list[Node]:
    def in_root(node: Node) -> Node:
        if node.op not in ACCESSES:
            return node
        root, row = _root(node.operands[0])
        attrs = {**node.attrs, "index": (*row, *node.attrs["index"])}
        return Node(node.op, [root, *node.operands[1:]], attrs, node.location)

    nodes: list[Node] = []
    for step in steps:
        if step.op is loops.for_:
            nodes.append(with_body(step, _in_one_block(inside(step))))
        elif step.op is loops.kernel:
            nodes += rebuilt(opened(step), {}, in_root)
        elif step.op is loops.read:
            code = Code(step.location)
            value = code.emit(loops.OPS["cast"], code.load(*_root(step.operands[0])), dtype=INDEX)
            code.emit_all(loops.let, [value], step.attrs)
            nodes += code.nodes
        elif step.op in (loops.alloc, loops.leave):
            nodes.append(step)
    return nodes


def _closed(items: Sequence[Node | _Run]) -> list[Node]:
    users: Counter[Value] = Counter()
    used = []
    for item in reversed(items):
        if isinstance(item, _Run):
            users.update(_operands(item.nodes))
        elif item.op not in DECLARATIONS or item.result in users:
            users.update(_operands([item]))
        else:
            continue
        used.append(item)
    allocs = {x.result: x for x in used if isinstance(x, Node) and x.op is loops.alloc}
    nodes, moved = [], set()
    for item in used:
        if isinstance(item, _Run):
            own = [allocs[v] for v in _operands(item.nodes) if v in allocs and users[v] == 1]
            moved.update(own)
            nodes.append(as_kernel(_name(item.steps), own + item.nodes, item.steps[-1].location))
        elif item not in moved:
            nodes.append(item)
    return nodes[::-1]


def _operands(nodes: Iterable[Node]) -> Iterator[Value]:
    """Each once."""
    return iter(dict.fromkeys(v for node in within(nodes) for v in node.operands))


def _name(steps: Sequence[Node]) -> str:
    if any(step.op is loops.for_ for step in steps):
        return "loop"
    return max(steps, key=lambda kernel: sum(1 for _ in within([kernel]))).attrs["body"].name
