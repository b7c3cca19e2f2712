"""Build and read the loop nests of a GPU's schedule."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from nbtrace.backends.nests import ACCESSES, rebuilt, with_body, within
from nbtrace.ir import Builder, Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Expr, Shape, Variable
from nbtrace.ir.graph import Location
from nbtrace.ir.types import DType

# What a loop can be spread across.
BLOCKS, THREADS = "blocks", "threads"

# Where a kernel's buffer can be. Each thread has its own of the first two, and each block of the
# others. Registers may prove to be local memory, and scratch is in the device's main memory.
REGISTERS, THREAD_SCRATCH = "registers", "thread_scratch"
SHARED, BLOCK_SCRATCH = "shared", "block_scratch"


VIEWS = (loops.subview, loops.choose)
DECLARATIONS = (loops.alloc, loops.table, *VIEWS)


class Code(Builder):
    """A builder with blocks."""

    def __init__(self, location: Location | None) -> None:
        super().__init__()
        self.location = location

    @contextmanager
    def _inside(self, op: Any, **attrs: Any) -> Iterator[None]:
        outer, self.nodes = self.nodes, []
        yield
        body, self.nodes = Graph("", (), self.nodes, ()), outer
        self.emit_all(op, (), {**attrs, "body": body})

    @contextmanager
    def loop(
        self, extent: Dim, kind: str = loops.PARALLEL, index: Expr | None = None, **attrs: Any
    ) -> Iterator[Expr]:
        index = dims.symbol("i") if index is None else index
        with self._inside(loops.for_, index=index, extent=extent, kind=kind, **attrs):
            yield index

    @contextmanager
    def like(self, nest: Iterable[Node], spread: bool = True) -> Iterator[None]:
        """Parallel loops with the indices and extents of these."""
        with ExitStack() as stack:
            for loop in nest:
                across = {"across": THREADS} if spread and is_spread(loop) else {}
                extent, index = loop.attrs["extent"], loop.attrs["index"]
                stack.enter_context(self.loop(extent, loops.PARALLEL, index, **across))
            yield

    @contextmanager
    def when(self, *nonnegative: Dim) -> Iterator[None]:
        with ExitStack() as stack:
            for dim in nonnegative:
                if not dims.is_nonnegative(dim):
                    stack.enter_context(self._inside(loops.when, nonnegative=dim))
            yield

    def apply(self, name: str, *operands: Value) -> Value:
        return self.emit(loops.OPS[name], *operands)

    def constant(self, value: Any) -> Value:
        return self.emit(loops.constant, value=value)

    def alloc(self, dtype: DType, shape: Shape, **attrs: Any) -> Value:
        return self.emit(loops.alloc, dtype=dtype, shape=shape, **attrs)

    def load(self, buffer: Value, index: Shape = ()) -> Value:
        return self.emit(loops.load, buffer, index=index)

    def store(self, buffer: Value, value: Value, index: Shape = ()) -> None:
        self.emit_all(loops.store, [buffer, value], {"index": index})

    def accumulate(self, buffer: Value, value: Value, index: Shape, combine: str) -> None:
        self.emit_all(loops.accumulate, [buffer, value], {"index": index, "combine": combine})

    def accumulator(self, nest: Sequence[Node], dtype: DType, combine: str, **attrs: Any) -> Value:
        """A new buffer with an element for each iteration of some loops, ready to combine into."""
        buffer = self.alloc(dtype, extents(nest), **attrs)
        with self.like(nest):
            self.store(buffer, self.constant(loops.identity(combine, dtype)), indices(nest))
        return buffer


def as_kernel(name: str, nodes: Sequence[Node], location: Location | None, **attrs: Any) -> Node:
    """A kernel that takes the buffers which these nodes use and do not make."""
    made = {result for node in within(nodes) for result in node.results}
    outside = (v for node in within(nodes) for v in node.operands if v not in made)
    parameters = {value: Value(value.type, name=value.name) for value in outside}
    body = Graph(name, parameters.values(), rebuilt(nodes, dict(parameters), lambda n: n), ())
    return Node(loops.kernel, parameters, {"body": body, **attrs}, location)


def opened(kernel: Node) -> list[Node]:
    """A kernel's nodes, on its operands in place of its parameters."""
    body = kernel.attrs["body"]
    return rebuilt(body.nodes, dict(zip(body.inputs, kernel.operands, strict=True)), lambda n: n)


def replaced(nodes: Iterable[Node], replacements: Mapping[Node, Sequence[Node]]) -> list[Node]:
    """Replace nodes that have no results, however deep they are."""
    result: list[Node] = []
    for node in nodes:
        if "body" in node.attrs:
            node = with_body(node, replaced(inside(node), replacements))
        result += replacements.get(node, [node])
    return result


def inside(node: Node) -> Sequence[Node]:
    return node.attrs["body"].nodes


def indices(nest: Iterable[Node]) -> Shape:
    return tuple(loop.attrs["index"] for loop in nest)


def extents(nest: Iterable[Node]) -> Shape:
    return tuple(loop.attrs["extent"] for loop in nest)


def variable(loop: Node) -> Variable:
    return dims.variable(loop.attrs["index"])


def is_spread(node: Node) -> bool:
    return node.attrs.get("across") == THREADS


def at_address(buffer: Value, address: Dim) -> Shape:
    """An index may pass the end of its axis: only its place in the whole buffer has a meaning."""
    rank = len(buffer.type.shape)
    return (*[0] * (rank - 1), address)[:rank]


def roots(buffer: Value) -> frozenset[Value]:
    """The buffers that it is, or may be a view of."""
    if not buffer.node or buffer.node.op not in VIEWS:
        return frozenset([buffer])
    return frozenset().union(*map(roots, buffer.node.operands))


def is_private(buffer: Value) -> bool:
    """Whether it is known that each thread has its own."""
    return buffer.node is not None and buffer.node.attrs.get("space") in (REGISTERS, THREAD_SCRATCH)


class Site(NamedTuple):
    """A node, with the loops and the conditions around it, outermost first."""

    node: Node
    nest: tuple[Node, ...]
    conditions: Shape

    @property
    def buffer(self) -> Value:
        return self.node.operands[0]

    @property
    def coordinates(self) -> list[Node]:
        """The loops that an access moves with."""
        symbols = dims.symbols(*self.node.attrs["index"])
        return [loop for loop in self.nest if variable(loop) in symbols]

    @property
    def spread(self) -> Node | None:
        """The loop across threads that it is in. Outside one, all threads do the same."""
        return next(filter(is_spread, self.nest), None)


def sites(nodes: Iterable[Node], ops: Sequence[Any] = ACCESSES) -> Iterator[Site]:
    def visit(nodes: Iterable[Node], nest: tuple[Node, ...], conditions: Shape) -> Iterator[Site]:
        for node in nodes:
            if node.op in ops:
                yield Site(node, nest, conditions)
            elif node.op is loops.for_:
                yield from visit(inside(node), (*nest, node), conditions)
            elif node.op is loops.when:
                yield from visit(inside(node), nest, (*conditions, node.attrs["nonnegative"]))
            else:
                for region in node.regions:
                    yield from visit(region.nodes, nest, conditions)

    return visit(nodes, (), ())


def reductions(nodes: Iterable[Node]) -> list[Site]:
    """The accumulations in which two iterations meet only if their coordinates are the same."""
    return [site for site in sites(nodes, [loops.accumulate]) if "scatters" not in site.node.attrs]
