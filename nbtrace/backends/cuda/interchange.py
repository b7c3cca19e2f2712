"""Move a loop inside its kernels, where each element's steps depend on no other element's.

    for t < 1000 sequential {               kernel {
      kernel { for i { A } }       →          for i {
      kernel { for i { B } }                    for t < 1000 sequential { A; B } } }
    }

Then it takes one launch. A small kernel in the loop, such as one that advances the time, is
repeated by each thread on copies of its own. A loop of those alone follows, for their results.
"""

from collections.abc import Iterable, Sequence

from nbtrace.backends.cuda.code import (
    VIEWS,
    Code,
    as_kernel,
    inside,
    opened,
    replaced,
    sites,
    variable,
)
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.spreading import work
from nbtrace.backends.cuda.storage import MOST_REPEATED
from nbtrace.backends.nests import ACCESSES, rebuilt, with_body, with_symbols, within
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim

# A kernel that each thread repeats costs at most this, in the units of `loops.COSTS`.
MOST_REPEATED_WORK = 500

Body = Sequence[Node]


def interchange(graph: Graph, machine: Machine) -> Graph:
    nodes: list[Node] = []
    for node in graph.nodes:
        if node.op is loops.for_:
            node = with_body(node, interchange(node.attrs["body"], machine).nodes)
        nodes += (node.op is loops.for_ and _interchanged(node, machine)) or [node]
    return graph.replace(nodes=nodes)


def _interchanged(loop: Node, machine: Machine) -> list[Node] | None:
    steps = inside(loop)
    kernels = [x for x in steps if x.op is loops.kernel and "thread" not in x.attrs]
    declared = [x for x in steps if x.op in (loops.alloc, loops.table)]
    if len(kernels) + len(declared) + sum(x.op in VIEWS for x in steps) < len(steps) or any(
        variable(loop) in dims.symbols(x.result.type.size) for x in declared
    ):
        return None
    bodies: list[Body] = [rebuilt(opened(x), {}, _without_views) for x in kernels]
    is_small = [work(body) <= MOST_REPEATED_WORK and _is_static(body) for body in bodies]
    small, large = (
        [x for x, y in zip(bodies, is_small, strict=True) if y is z] for z in (True, False)
    )
    read, written = _buffers(bodies, loops.load, loops.accumulate), _written(large)
    repeated = _written(small) & read
    if (
        not large
        or written & _buffers(small, *ACCESSES)
        or not all(isinstance(n := x.type.size, int) and n <= MOST_REPEATED for x in repeated)
    ):
        return None
    nest: list[Node] = []
    while shared := _shared_loop(large, written, loop):
        nest.append(shared[0])
        large = shared[1]
    count = dims.estimate(dims.product(x.attrs["extent"] for x in nest))
    if count < machine.target.fewest_rows and sum(map(work, large)) * count > machine.small_work:
        return None  # too few blocks would have work
    if not nest:
        return None

    code, rest = Code(loop.location), iter(large)
    step = [n for x, y in zip(bodies, is_small, strict=True) for n in (x if y else next(rest))]
    with code.like(nest):
        copies = {x: _copied(code, x) for x in sorted(repeated, key=_order(bodies).index)}
        unread: dict[Node, Body] = {
            x.node: [] for x in sites(step) if x.buffer in _written(small) - repeated
        }
        code.add(with_body(loop, rebuilt(replaced(step, unread), copies, lambda node: node)))
    own = [x for x, y in zip(kernels, is_small, strict=True) if y]
    after = [with_body(loop, [x for x in steps if x.op in VIEWS or x in own])] if own else []
    return [*declared, as_kernel("loop", code.nodes, loop.location), *after]


def _without_views(node: Node) -> Node:
    """An access to the buffer that a view stands for. `rebuilt` goes on with a choice's sides."""
    view = node.operands[0].node if node.op in ACCESSES else None
    if not view or view.op not in VIEWS:
        return node

    def on(buffer: Value, *first: Dim) -> Node:
        attrs = {**node.attrs, "index": (*first, *node.attrs["index"])}
        return Node(node.op, [buffer, *node.operands[1:]], attrs, node.location)

    if view.op is loops.subview:
        return _without_views(on(view.operands[0], view.attrs["at"]))
    test, sides = view.attrs["nonnegative"], [*map(on, view.operands)]
    if node.op is loops.load:
        then, otherwise = (Graph("", (), [x], x.results) for x in sides)
        attrs = {"nonnegative": test, "then": then, "otherwise": otherwise}
        return Node(loops.if_, (), attrs, node.location)

    def when(test: Dim, *nodes: Node) -> Node:
        return Node(
            loops.when, (), {"nonnegative": test, "body": Graph("", (), nodes, ())}, node.location
        )

    return when(0, when(test, sides[0]), when(-test - 1, sides[1]))


def _is_static(body: Body) -> bool:
    return all(isinstance(node.attrs.get("extent", 0), int) for node in within(body))


def _order(bodies: Iterable[Body]) -> list[Value]:
    return [site.buffer for body in bodies for site in sites(body)]


def _buffers(bodies: Iterable[Body], *ops: object) -> set[Value]:
    """Those from outside the kernels."""
    nodes = [node for body in bodies for node in within(body)]
    made = {node.result for node in nodes if node.op is loops.alloc}
    return {node.operands[0] for node in nodes if node.op in ops} - made


def _written(bodies: Iterable[Body]) -> set[Value]:
    return _buffers(bodies, loops.store, loops.accumulate)


def _shared_loop(
    bodies: Sequence[Body], written: set[Value], steps: Node
) -> tuple[Node, list[Body]] | None:
    """The loop that each body is, and what is inside it; if its iterations never meet.

    They do not if each buffer that is written has an axis along which all accesses take the index.
    """
    first = bodies[0][0] if bodies[0] else None
    if not first or not all(
        len(body) == 1
        and body[0].op is loops.for_
        and body[0].attrs["kind"] == loops.PARALLEL
        and body[0].attrs["extent"] == first.attrs["extent"]
        for body in bodies
    ):
        return None
    if variable(steps) in dims.symbols(first.attrs["extent"]):
        return None
    index = first.attrs["index"]
    inner: list[Body] = [with_symbols(inside(x), {variable(x): index}) for (x,) in bodies]
    axes = {buffer: set(range(len(buffer.type.shape))) for buffer in written}
    for site in (site for body in inner for site in sites(body) if site.buffer in written):
        axes[site.buffer] &= {a for a, x in enumerate(site.node.attrs["index"]) if x == index}
    return (first, inner) if all(axes.values()) else None


def _copied(code: Code, buffer: Value) -> Value:
    copy, shape = code.alloc(buffer.type.dtype, buffer.type.shape), buffer.type.shape
    for position in range(dims.estimate(buffer.type.size)):
        index = dims.unravel(position, shape)
        code.store(copy, code.load(buffer, index), index)
    return copy
