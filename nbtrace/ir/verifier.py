"""Check that a graph is well formed, at the array level or at the loop level."""

from collections.abc import Callable, Iterable

from nbtrace.ir import loops
from nbtrace.ir.dims import Variable
from nbtrace.ir.graph import Graph, Node, Op, Value
from nbtrace.ir.sizes import attribute_symbols, bound_symbols, is_binder, late_sizes

_PROGRAM_OPS = (
    loops.alloc,
    loops.table,
    loops.subview,
    loops.choose,
    loops.kernel,
    loops.product,
    loops.fourier,
    loops.host,
    loops.routine,
    loops.read,
    loops.leave,
    loops.stop,
    loops.for_,
)


class InvalidGraph(Exception):
    """A graph breaks a rule of the IR."""


def verify_arrays(graph: Graph, infers: bool = True) -> None:
    """Values are defined once and before use, regions are closed, and types follow the rules.

    A node's types are inferred when it is made. If this `infers` them again, that finds the nodes
    that have been changed since.
    """

    def check(node: Node, enclosing: tuple[Op, ...]) -> str | None:
        return None if Op.by_name.get(node.op.name) is node.op else "is not an array-level op"

    _Verifier(check, infers).region(graph, set(), ())
    _verify_late_sizes(graph, set())


def verify_loops(graph: Graph, sizes: Iterable[Variable], infers: bool = True) -> None:
    """As for arrays; also, scalar work is inside kernels, and symbols are `sizes` or in scope."""

    def check(node: Node, enclosing: tuple[Op, ...]) -> str | None:
        if loops.OPS.get(node.op.name) is not node.op:
            return "is not a loop-level op"
        if loops.kernel in enclosing:
            nested = node.op in _PROGRAM_OPS and node.op not in (
                loops.alloc,
                loops.for_,
                loops.product,
                loops.fourier,
                loops.leave,
            )
            return "is inside a kernel" if nested else None
        return None if node.op in _PROGRAM_OPS else "is outside any kernel"

    _Verifier(check, infers).region(graph, set(), ())
    _verify_scopes(graph, frozenset(sizes), set())


def _describe(node: Node) -> str:
    return f"`{node.op.name}`" + (f" from {node.location}" if node.location else "")


class _Verifier:
    def __init__(self, check: Callable[[Node, tuple[Op, ...]], str | None], infers: bool) -> None:
        self._check, self._infers, self._closed_regions = check, infers, set[Graph]()

    def region(self, graph: Graph, visible: set[Value], enclosing: tuple[Op, ...]) -> None:
        own = list(graph.inputs)
        if len(set(own)) < len(own) or any(value.node for value in own):
            raise InvalidGraph(f"the inputs of `{graph.name}` are not distinct, new values")
        visible.update(own)
        for node in graph.nodes:
            fault = self._check(node, enclosing) or _fault(node, visible)
            fault = fault or (_type_fault(node) if self._infers else None)
            if fault:
                raise InvalidGraph(f"{_describe(node)} {fault}")
            for region in (x for x in node.regions if x not in self._closed_regions):
                self._closed_regions.update([region] * node.op.closed)
                self.region(region, set() if node.op.closed else visible, (*enclosing, node.op))
            visible.update(node.results)
            own += node.results
        if not visible.issuperset(graph.outputs):
            raise InvalidGraph(f"`{graph.name}` returns a value that it does not define")
        visible.difference_update(own)


def _fault(node: Node, visible: set[Value]) -> str | None:
    if not visible.issuperset(node.operands):
        return "uses a value that is not defined before it"
    if not visible.isdisjoint(node.results):
        return "appears twice"
    return None


def _type_fault(node: Node) -> str | None:
    try:
        types = list(node.op.result_types(node.operands, node.attrs))
    except TypeError as error:
        return f"is ill typed: {error}"
    if types != [result.type for result in node.results]:
        return "has results of other types than its rule gives"
    return None


def _verify_late_sizes(graph: Graph, outer: set[Variable]) -> None:
    bound = set(outer)
    for node in graph.nodes:
        if is_binder(node):
            bound |= bound_symbols(node)
        symbols = node.attrs and attribute_symbols(tuple(node.attrs.values()))
        if symbols and any(x.is_late and x not in bound for x in symbols):
            raise InvalidGraph(f"{_describe(node)} uses a size that is not bound before it")
        for region in node.regions:
            _verify_late_sizes(region, bound)
    if not late_sizes([*graph.inputs, *graph.outputs]) <= outer:
        raise InvalidGraph(f"a size that `{graph.name}` binds is in its interface")


def _verify_scopes(graph: Graph, bound: frozenset[Variable], done: set[object]) -> None:
    if (graph, bound) in done:  # kernels share their bodies
        return
    done.add((graph, bound))
    for node in graph.nodes:
        inside = bound | bound_symbols(node) if node.op.binds else bound
        if not attribute_symbols(tuple(node.attrs.values())) <= inside:
            raise InvalidGraph(f"{_describe(node)} uses a symbol that nothing binds")
        for region in node.regions:
            _verify_scopes(region, inside, done)
        if node.op in (loops.let, loops.read):
            bound = inside
