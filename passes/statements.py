"""See a node as a statement in a loop nest: its loops, what it writes and what it reads.

Views and sources are free: they have no statement, and a read passes through them. Loops, whole
matrix products and constants are opaque. Fusion and lowering both work on statements.
"""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

from nbtrace.core.primitive import primitive_of
from nbtrace.core.rules import Fold, Map, OnDemand, View
from nbtrace.ir import Node, Value, dims
from nbtrace.ir.dims import Dim, Expr, Shape
from nbtrace.ir.loops import COSTS, PARALLEL, REDUCTION, SEQUENTIAL
from nbtrace.ir.types import DType
from nbtrace.ops.fused import on_demand
from nbtrace.ops.indexing import is_in_place
from nbtrace.ops.products import axis_groups, matmul
from nbtrace.ops.slicing import update
from nbtrace.passes.target import Target

# A product with a side this thin, or with fewer terms than this, cannot repay packing its
# operands. As a plain loop nest it can fuse with its neighbours instead.
THINNEST_PRODUCT = 5
SMALLEST_PRODUCT = 1024

# An outermost loop with fewer iterations than this gives threads little to share.
FEW_ITERATIONS = 32

# A statement with so many iterations is worth threads.
WORTH_SHARING = 32_768


def is_free(node: Node) -> bool:
    lowering = primitive_of(node.op).lowering
    return isinstance(lowering, View | OnDemand) or (
        isinstance(lowering, Map) and not node.operands
    )


def is_stored(value: Value) -> bool:
    return value.node is None or not is_free(value.node)


def is_whole_product(node: Node) -> bool:
    if node.op is not matmul or not node.result.type.is_float:
        return False
    left, right = (operand.type.shape for operand in node.operands)
    groups = axis_groups(left, right, **node.attrs)
    _, m, n, k = (dims.estimate(dims.product(group)) for group in groups)
    return min(m, n, k) >= THINNEST_PRODUCT and m * n * k >= SMALLEST_PRODUCT


def runs_alone(node: Node) -> bool:
    """A scatter in place could write anywhere, so it shares no loop."""
    return is_in_place(node) and node.op is not update


def is_opaque(node: Node) -> bool:
    return primitive_of(node.op).lowering is None or is_whole_product(node)


def source_of(value: Value) -> Value:
    """What lies under a chain of views."""
    while value.node and isinstance(primitive_of(value.node.op).lowering, View):
        (value,) = value.node.operands
    return value


def through_views(value: Value, index: Shape) -> tuple[Value, Shape]:
    """The source of a view, and where in it an element of the view is."""
    while (node := value.node) and isinstance(view := primitive_of(node.op).lowering, View):
        (value,) = node.operands
        index = view.rule(index, value.type.shape, **node.attrs)
    return value, index


class Reader(ABC):
    """Runs lowering rules. A subclass says what it is to load, and provides `Scalars`."""

    @abstractmethod
    def load(self, value: Value, index: Shape) -> Any: ...

    def read(self, value: Value, index: Shape) -> Any:
        value, index = through_views(value, index)
        if value.node and value.node.op is on_demand:
            (value,) = value.node.operands
            return self.run(value.node, index)[1] if value.node else self.load(value, index)
        if value.node and is_free(value.node):
            return self.run(value.node, index)[1]
        return self.load(value, index)

    def run(self, node: Node, index: Shape) -> tuple[Shape, Any]:
        """One iteration: the place in the result, and the scalar that goes there."""
        lowering = primitive_of(node.op).lowering
        operands = [_Operand(self, operand) for operand in node.operands]
        if isinstance(lowering, Fold):
            return lowering.rule(self, index, *operands, **node.attrs)
        assert isinstance(lowering, Map)
        if lowering.recurrent:
            operands.append(_Operand(self, node.result))
        return index, lowering.rule(self, index, *operands, **node.attrs)


class _Operand:
    def __init__(self, reader: Reader, value: Value) -> None:
        self._reader, self._value = reader, value
        self.shape: Shape = value.type.shape
        self.dtype: DType = value.type.dtype

    def __getitem__(self, index: Shape) -> Any:
        return self._reader.read(self._value, index)


COMPUTED = dims.symbol("computed")


class _Recorder(Reader):
    """The only scalars that it tells apart are those that are dims."""

    def __init__(self) -> None:
        self.reads: dict[Value, list[Shape]] = {}
        self.cost = 0

    def load(self, value: Value, index: Shape) -> None:
        self.reads.setdefault(value, []).append(index)

    def apply(self, name: str, *operands: Any, **attrs: Any) -> Dim | None:
        self.cost += COSTS.get(name, 1) if operands else 0
        return attrs["value"] if name == "size" else None

    def as_index(self, scalar: Dim | None) -> Dim:
        return COMPUTED if scalar is None else scalar

    def branch(self, nonnegative: Dim, *sides: Callable[[], Any]) -> None:
        for side in sides:
            side()


@functools.cache
def _axis_symbol(axis: int) -> Expr:
    return dims.symbol(f"axis{axis}")


class Loop(NamedTuple):
    """One axis of a statement's domain. If it is parallel, it runs along `result_axis`."""

    axis: int
    symbol: Expr
    extent: Dim
    kind: str
    result_axis: int | None


class Statement:
    """A node that is neither free nor opaque.

    Attributes:
        reads: For each stored value, the indices at which one iteration reads it.
        place: The index that it writes.
        cost: Of the arithmetic in one iteration, in the units of `COSTS`.
        loops: Outermost first. Axes of size 1 have none. Grouping may reorder them.
        unrolled: The short axes, which are taken inside all the loops.
    """

    def __init__(self, node: Node, target: Target) -> None:
        self.node, self.result, self._target = node, node.result, target
        lowering = primitive_of(node.op).lowering
        self.fold = lowering if isinstance(lowering, Fold) else None
        self.domain = node.result.type.shape
        if self.fold:
            self.domain = self.fold.domain(*(v.type for v in node.operands), **node.attrs)
        self.iterations = dims.estimate(dims.product(self.domain))
        axes = [axis for axis, size in enumerate(self.domain) if size != 1]
        index = tuple(_axis_symbol(a) if a in axes else 0 for a in range(len(self.domain)))
        recorder = _Recorder()
        self.place, _ = recorder.run(node, index)
        self.reads, self.cost = recorder.reads, recorder.cost + bool(self.fold)
        self._recurs = node.attrs["axis"] if getattr(lowering, "recurrent", False) else None
        self.loops = [self._loop(axis) for axis in axes]
        if self.fold:
            self._order_by_memory()
        self.unrolled: list[Loop] = []
        copies = 1
        for loop in self.loops[::-1]:
            is_short = isinstance(loop.extent, int) and loop.extent <= target.short_axis
            scatters = loop.kind == REDUCTION and COMPUTED in self.place
            fits = copies * dims.estimate(loop.extent) <= target.most_unrolled
            if is_short and fits and not scatters:
                copies *= dims.estimate(loop.extent)
                self.loops.remove(loop)
                self.unrolled.insert(0, loop)

    def _loop(self, axis: int) -> Loop:
        symbol = _axis_symbol(axis)
        result_axis = self.place.index(symbol) if symbol in self.place else None
        kind = REDUCTION if result_axis is None else PARALLEL
        # Of the stores to one place the last must win, and only computed places can be the same.
        is_store = self.fold is not None and self.fold.combine is None
        may_repeat = is_store and dims.variable(symbol) not in dims.symbols(*self.place)
        if self.node.op is update or (self.fold and self.fold.in_any_order):
            kind, may_repeat = PARALLEL, False
        kind = SEQUENTIAL if axis == self._recurs or may_repeat else kind
        return Loop(axis, symbol, self.domain[axis], kind, result_axis)

    def _order_by_memory(self) -> None:
        """Walk the largest array in the order in which it is stored."""
        accesses = [(v, indices[0]) for v, indices in self.reads.items()]
        accesses.append((self.result, self.place))
        value, index = max(accesses, key=lambda access: dims.estimate(access[0].type.size))
        address = dims.flat_index(index, value.type.shape)
        order = {}
        for loop in self.loops:
            stride = dims.stride(address, dims.variable(loop.symbol))
            if stride is not None and stride != 0:
                # Windows have two loops of each stride: over the windows, and then within one.
                order[loop] = -dims.estimate(stride), -dims.estimate(loop.extent)
        walking = iter(sorted(order, key=order.__getitem__))
        self.loops = [next(walking) if loop in order else loop for loop in self.loops]

    def candidates(self, depth: int) -> list[Loop]:
        """The loops that could be the one at this depth without much loss, the best first."""
        rest, target = self.loops[depth:], self._target
        sizes = [dims.estimate(loop.extent) for loop in rest]
        itemsize = self.result.type.dtype.itemsize
        trailing = [u.extent for u in self.unrolled if rest and u.axis > rest[-1].axis]
        run = max(itemsize, 4) * dims.estimate(dims.product(trailing))
        is_small = run * math.prod(sizes) <= target.cache_bytes
        found = rest[:1]
        for position, loop in enumerate(rest[1:], 1):
            inside = math.prod(sizes[position + 1 :])
            # Only an innermost loop sums in short runs, as the accuracy of a long sum needs.
            is_long_sum = loop is rest[-1] and loop.kind != PARALLEL and sizes[-1] > FEW_ITERATIONS
            # Passing a few iterations leaves as many runs, which memory serves as well as one.
            is_few = math.prod(sizes[:position]) <= target.short_axis and bool(self.unrolled)
            if (is_small or is_few or run * inside >= target.run_bytes) and not is_long_sum:
                found.append(loop)
        found = [loop for loop in found if loop.kind != SEQUENTIAL]
        if depth == 0 and dims.estimate(self.result.type.nbytes) > target.cache_bytes:
            # A few long rows are better summed column by column than into a long copy per thread.
            parallel = [loop for loop in rest if loop.kind == PARALLEL]
            are_few = [
                x.kind == REDUCTION and dims.estimate(x.extent) < FEW_ITERATIONS for x in found
            ]
            if parallel and any(are_few):
                others = [x for x, few in zip(found, are_few, strict=True) if not few]
                found = others or parallel[:1]
        return found

    def may_run_in_order(self, depth: int) -> bool:
        """Whether the loop at this depth is the last, and would lose no threads by that."""
        is_short = dims.estimate(self.loops[-1].extent) < WORTH_SHARING
        return len(self.loops) == depth + 1 and is_short and not self._target.spreads_rows

    def put(self, loop: Loop, depth: int) -> None:
        """Make a loop the one at this depth."""
        self.loops.remove(loop)
        self.loops.insert(depth, loop)

    def follows(self, loop: Loop, producer: "Statement", its_loop: Loop) -> bool:
        """Whether an iteration of `loop` reads only what the same one of `its_loop` writes."""
        axis, reads = its_loop.result_axis, self.reads.get(producer.result)
        if reads is None:
            return True
        is_alike = axis is not None and loop.extent == its_loop.extent
        return is_alike and all(at[axis] == loop.symbol for at in reads)  # type: ignore[index]

    def axis_walked(self, loop: Loop, value: Value) -> int | None:
        """The axis of a value that a loop moves along."""
        variable = dims.variable(loop.symbol)
        entries = (entry for index in self.reads.get(value, ()) for entry in enumerate(index))
        return next((axis for axis, entry in entries if variable in dims.symbols(entry)), None)
