"""Store each field of short records, such as the x, y and z of points, in a plane of its own.

    %0: &f64[n,3] = alloc              %0: &f64[3,n] = alloc
    ... load %0[j,1]           →       ... load %0[1,j]

A vector of one field is then a single load, with no shuffles. An intermediate changes its layout
for nothing. Another array is copied first, for a kernel that sweeps it many times.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from nbtrace.backends.cpu.records import FIELD_COUNTS
from nbtrace.backends.cpu.relayout import Copy, Relayout, Use, uses
from nbtrace.backends.nests import ACCESSES, map_steps
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Shape
from nbtrace.ir.repeats import once_each

# A copy pays if it has so many records, and is swept so many times.
FEWEST_RECORDS = FEWEST_SWEEPS = 32


@dataclass(frozen=True)
class Planes:
    def shape(self, old: Shape) -> Shape:
        return (old[-1], *old[:-1])

    place = shape


def planes(graph: Graph) -> Graph:
    if not (found := _uses_by_field(graph.nodes)):
        return graph
    own = {x: Planes() for x in found if x.node and x.node.op is loops.alloc}
    graph = graph.replace(nodes=Relayout(own).steps(graph.nodes))
    return map_steps(graph, {loops.kernel: once_each(_on_copies)})


def _on_copies(kernel: Node) -> list[Node]:
    swept = (x for x, own in _uses_by_field([kernel]).items() if _is_swept_often(own))
    return Relayout({}).on_copies(kernel, dict.fromkeys(swept, Copy(Planes())))


def _uses_by_field(nodes: Sequence[Node]) -> dict[Value, list[Use]]:
    """Of the buffers of records in which each access names its field."""
    found = defaultdict(list)
    for use in uses(nodes):
        *outer, fields = use.buffer.type.shape or (0,)
        if fields in FIELD_COUNTS and dims.estimate(dims.product(outer)) >= FEWEST_RECORDS:
            found[use.buffer].append(use)
    return {buffer: own for buffer, own in found.items() if all(map(_is_by_field, own))}


def _is_by_field(use: Use) -> bool:
    """Records that are not walked in order are better off whole, in one cache line."""
    if use.node.op not in ACCESSES or not isinstance(use.node.attrs["index"][-1], int):
        return False
    indices = dims.symbols(
        *(x.attrs["index"] for x in use.path if x.attrs["kind"] != loops.SEQUENTIAL)
    )
    sizes = dims.symbols(*use.buffer.type.shape)
    return dims.symbols(*use.node.attrs["index"]) <= indices | sizes


def _is_swept_often(own: Iterable[Use]) -> bool:
    """Whether it is only read, and by an innermost loop that runs again and again."""
    is_swept = False
    for use in own:
        buffer, node, path, _ = use
        if node.op is not loops.load:
            return False
        records = dims.estimate(dims.product(buffer.type.shape[:-1]))
        is_moved = path and dims.stride(
            node.attrs["index"][-2], dims.variable(path[-1].attrs["index"])
        )
        is_swept |= is_moved == 1 and use.times >= FEWEST_SWEEPS * records
    return is_swept
