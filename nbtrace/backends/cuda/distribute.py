"""Share out each large kernel's rows among blocks.

    kernel {                           kernel tasks=512 {
      for i { for j {                    %own = alloc ...
        accumulate %out[j]     →         for i across=blocks { for j { accumulate %own[j] } }
                                         for j { store %partials[task,j] } }
                                       kernel { for j { ... store %out[j] } }

Where blocks would accumulate into the same place, each keeps a copy, and a second kernel combines
the copies. So a sum is a tree of a fixed shape: accurate, and the same in every run. Only scatters
use atomics. A small kernel stays in one block, where `merge` can join it to its neighbours.
"""

from collections.abc import Sequence

from nbtrace.backends.cuda.code import (
    BLOCKS,
    Code,
    Site,
    as_kernel,
    extents,
    indices,
    opened,
    reductions,
    replaced,
    sites,
    variable,
)
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.scalars import has_atomic
from nbtrace.backends.cuda.spreading import Rows, as_rows, within_block, work
from nbtrace.backends.nests import with_attrs, with_body, with_symbols, within
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim
from nbtrace.passes.nests import FILL

# Without copies to combine, blocks are cheap, and many short ones even out the load.
MORE_BLOCKS = 16

# A block that writes out a copy of a whole row takes at least so many rows.
FEWEST_ROWS = 4


def distribute(graph: Graph, machine: Machine) -> Graph:
    steps: list[list[Node]] = []
    fills: dict[Value, list[Node]] = {}
    for node in graph.nodes:
        if node.op is loops.for_:
            steps.append([with_body(node, distribute(node.attrs["body"], machine).nodes)])
        elif node.op is loops.kernel and "thread" not in node.attrs:
            nodes, overwritten = _distributed(node, set(fills), machine)
            steps.append(nodes)
            for buffer in overwritten:
                fills[buffer].clear()
            fills = fills | {node.operands[0]: nodes} if node.attrs["body"].name == FILL else {}
        else:
            steps.append([node])
    return graph.replace(nodes=[node for step in steps for node in step])


def _distributed(
    kernel: Node, filled: set[Value], machine: Machine
) -> tuple[list[Node], set[Value]]:
    """What replaces a kernel, and which of the buffers just `filled` need not have been."""
    name, nodes = kernel.attrs["body"].name, _with_scatters(opened(kernel))
    scatters = [node for node in within(nodes) if "scatters" in node.attrs]
    if not all(has_atomic(x.attrs["combine"], x.operands[0].type.dtype) for x in scatters):
        return [as_kernel(name, nodes, kernel.location)], set()
    is_static = all(isinstance(node.attrs.get("extent", 0), int) for node in within(nodes))
    if (is_static and work(nodes) <= machine.small_work) or not (
        rows := as_rows(nodes, machine)
    ).axes:
        return [
            as_kernel(name, within_block(nodes, machine.most_threads)[1], kernel.location)
        ], set()
    grid = _Grid(kernel, rows, machine)
    overwritten = {buffer for buffer in filled & grid.copied if _is_covered(buffer, nodes)}
    result = grid.kernels()
    for combining in grid.combinations(overwritten):
        result += _distributed(combining, set(), machine)[0]
    return result, overwritten


def _with_scatters(nodes: Sequence[Node]) -> list[Node]:
    """Iterations are sure not to meet if each symbol that varies is a whole entry of the index."""
    computed = {node.attrs["symbol"] for node in within(nodes) if node.op is loops.let}
    all_sites = list(sites(nodes, [loops.accumulate]))
    scattered = {
        site.buffer
        for site in all_sites
        if dims.symbols(*computed) & dims.symbols(*site.node.attrs["index"])
        or not {*indices(site.coordinates)} <= {*site.node.attrs["index"]}
    }
    marked = (site.node for site in all_sites if site.buffer in scattered)
    return replaced(nodes, {node: [with_attrs(node, scatters=True)] for node in marked})


def _is_covered(buffer: Value, nodes: Sequence[Node]) -> bool:
    """Whether each element is accumulated into."""
    own = (site for site in reductions(nodes) if site.buffer is buffer)
    return dims.total(dims.product(extents(site.coordinates)) for site in own) == buffer.type.size


class _Grid:
    """A block has one index along each `kept` axis, and every so many rows of the others.

    The kept axes are those that the contested places move with. So a block's own copy of a place
    has only the axes of the loops inside a row.
    """

    def __init__(self, kernel: Node, rows: Rows, machine: Machine) -> None:
        self._kernel, self._rows = kernel, rows
        axes = [axis for axis in rows.axes if axis.attrs["extent"] != 1]
        own = {result for node in within(rows.nodes) for result in node.results}
        found = {site: _among(rows.axes, site) for site in reductions(rows.nodes)}
        contested = {
            site: moving
            for site, moving in found.items()
            if site.buffer not in own and not {*axes} <= {*moving}
        }
        self._kept = [
            axis
            for axis in rows.axes
            if axis not in axes or any(axis in moving for moving in contested.values())
        ]
        self._others = [axis for axis in rows.axes if axis not in self._kept]

        count = dims.product(extents(self._others))
        blocks = machine.wanted_threads // rows.threads * (1 if contested else MORE_BLOCKS)
        wanted = blocks // max(dims.estimate(dims.product(extents(self._kept))), 1)
        has_wide_copy = any(site.coordinates for site in contested)
        most = count // FEWEST_ROWS if has_wide_copy else count
        self._chunks = dims.maximum(dims.minimum(most, wanted), 1)

        self._task, self._before = dims.symbol("block"), Code(kernel.location)
        self._partials: dict[Site, Value] = {}
        for site, moving in contested.items():
            if (copies := dims.product(extents(self._apart(moving))) * self._chunks) != 1:
                shape = (copies, *extents([*moving, *site.coordinates]))
                self._partials[site] = self._before.alloc(site.buffer.type.dtype, shape)
        direct = {site.buffer for site in found if site not in self._partials}
        self.copied = {site.buffer for site in self._partials} - direct

    def _apart(self, moving: Sequence[Node]) -> list[Node]:
        return [axis for axis in self._kept if axis not in moving]

    def kernels(self) -> list[Node]:
        """The allocations of the copies, and the kernel."""
        location, sizes = self._kernel.location, (self._chunks, *extents(self._kept))
        chunk, *place = dims.unravel(self._task, sizes)
        code, ending, redirected = Code(location), Code(location), {}
        for site, partials in self._partials.items():
            combine, nest = site.node.attrs["combine"], site.coordinates
            own, adding = code.accumulator(nest, site.buffer.type.dtype, combine), Code(location)
            adding.accumulate(own, site.node.operands[1], indices(nest), combine)
            redirected[site.node] = adding.nodes
            moving = _among(self._rows.axes, site)
            apart = self._apart(moving)
            copy = dims.flat_index((chunk, *indices(apart)), (self._chunks, *extents(apart)))
            with ending.like(nest):
                index = (copy, *indices([*moving, *nest]))
                ending.store(partials, ending.load(own, indices(nest)), index)

        body, count = replaced(self._rows.nodes, redirected), dims.product(extents(self._others))
        symbols: dict[dims.Variable, Dim] = dict(zip(map(variable, self._kept), place, strict=True))
        row = chunk if self._chunks == count else dims.symbol("row")
        at = dims.unravel(row, extents(self._others))
        symbols.update(zip(map(variable, self._others), at, strict=True))
        if self._chunks == count:
            code.nodes += body
        else:
            assert isinstance(row, dims.Expr)
            stepping = {"across": BLOCKS, "start": chunk, "step": self._chunks}
            with code.loop(
                count, loops.REDUCTION if redirected else loops.PARALLEL, row, **stepping
            ):
                code.nodes += body
        nodes = with_symbols([*code.nodes, *ending.nodes], symbols)
        attrs = {"task": self._task, "tasks": dims.product(sizes), "threads": self._rows.threads}
        name = self._kernel.attrs["body"].name
        return [*self._before.nodes, as_kernel(name, nodes, location, **attrs)]

    def combinations(self, overwritten: set[Value]) -> list[Node]:
        """The kernels that combine the copies: one for all the places that move alike."""
        alike: dict[tuple[Node, ...], list[Site]] = {}
        for site in self._partials:
            alike.setdefault((*_among(self._rows.axes, site), *site.coordinates), []).append(site)
        kernels = []
        for nest, members in sorted(alike.items(), key=lambda item: -len(item[0])):
            code = Code(self._kernel.location)
            with code.like(nest, spread=False):
                for site in members:
                    combine, buffer, index = site.node.attrs["combine"], site.buffer, indices(nest)
                    total = combined(code, self._partials[site], index, combine)
                    place, bound = site.node.attrs["index"], dims.symbols(*index)
                    with code.when(*(x for x in site.conditions if dims.symbols(x) & bound)):
                        if buffer not in overwritten:
                            total = code.apply(combine, code.load(buffer, place), total)
                        code.store(buffer, total, place)
            kernels.append(as_kernel("combine", code.nodes, code.location))
        return kernels


def _among(axes: Sequence[Node], site: Site) -> list[Node]:
    """The axes that a site's place moves with."""
    symbols = dims.symbols(*site.node.attrs["index"])
    return [axis for axis in axes if variable(axis) in symbols]


def combined(code: Code, partials: Value, index: dims.Shape, combine: str) -> Value:
    """One element of all the copies along the first axis, combined."""
    total = code.accumulator((), partials.type.dtype, combine)
    with code.loop(partials.type.shape[0], loops.REDUCTION, dims.symbol("copy")) as copy:
        code.accumulate(total, code.load(partials, (copy, *index)), (), combine)
    return code.load(total)
