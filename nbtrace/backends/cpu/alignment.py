"""Pad the rows of buffers, so that the vectors which sweep them do not straddle cache lines.

    %0: &f64[300,300] = alloc          %0: &f64[300,312] = alloc
    ... store %0[i+1,j+1]      →       ... store %0[i+1,j+8]

Each row starts so that the place where most loops begin is at the start of a line. NumPy aligns an
array to 16 bytes at best, so a loop that sweeps an argument many times works on a copy.
"""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from nbtrace.backends.cpu.relayout import VIEWS, Copy, Layout, Part, Relayout, Use, uses
from nbtrace.backends.cpu.steps import interior
from nbtrace.backends.nests import ACCESSES
from nbtrace.ir import Graph, Node, Value, bounds, dims, loops
from nbtrace.ir.dims import Expr, Shape
from nbtrace.passes.buffer_planning import ALIGNMENT
from nbtrace.passes.disjoint_sets import DisjointSets

# A shorter row would grow by too much, and is better run together with the next.
SHORTEST_ROW_BYTES = 384

# Rows that lie a multiple of this apart compete for the same few places in the first cache.
CLASHING_BYTES = 1024

# A store that straddles two lines costs as much as this many such loads.
STORE_COST = 2

# Padded rows cannot share a loop, which pays only if each element is loaded so often.
FEWEST_LOADS_TO_PAD = 5

# A copy pays if it aligns so many loads of each element, and stays in the caches.
FEWEST_LOADS_TO_COPY, MOST_COPIED_BYTES = 128, 1 << 20


@dataclass(frozen=True)
class Padded:
    """Rows of this `length`, whose elements begin at `start`."""

    length: int
    start: int

    def shape(self, old: Shape) -> Shape:
        return (*old[:-1], self.length)

    def place(self, old: Shape) -> Shape:
        return (*old[:-1], old[-1] + self.start)


def alignment(graph: Graph) -> Graph:
    layouts: dict[Value, Layout] = {}
    copies: dict[Node, dict[Value, Copy]] = defaultdict(dict)
    for family in _families([*uses(graph.nodes)]):
        if not (_can_be_padded(family) and (starts := _starts(family))):
            continue
        ((start, loads),), first = starts.most_common(1), family[0].buffer
        layout = _padded(first, start, any(len(x.buffer.type.shape) > 1 for x in family))
        if any(_is_given(use.buffer) for use in family):
            if not (planned := _copies(family, layout, loads)):
                continue
            for (loop, buffer), copy in planned.items():
                copies[loop][buffer] = copy
        elif layout == Padded(dims.estimate(first.type.shape[-1]), 0) or (
            starts.total() < FEWEST_LOADS_TO_PAD * dims.estimate(first.type.size)
        ):
            continue
        layouts |= {use.buffer: layout for use in family}
    if not layouts:
        return graph
    relayout = Relayout(layouts)
    return graph.replace(nodes=[x for n in graph.nodes for x in relayout.on_copies(n, copies[n])])


def _families(found: Sequence[Use]) -> Iterable[list[Use]]:
    """The uses of buffers that need one layout, since views join them."""
    joined, families = DisjointSets(), defaultdict(list)
    for use in found:
        if use.node.op in VIEWS:
            joined.join(use.buffer, use.node.result)
    for use in found:
        families[joined.of(use.buffer)].append(use)
    return families.values()


def _can_be_padded(family: Sequence[Use]) -> bool:
    dtype, shape, _ = family[0].buffer.type
    is_long = (
        shape and isinstance(shape[-1], int) and shape[-1] * dtype.itemsize >= SHORTEST_ROW_BYTES
    )
    return bool(is_long) and all(
        x.node.op in ACCESSES or (x.node.op in VIEWS and x.node.result.type.shape) for x in family
    )


def _starts(family: Sequence[Use]) -> Counter[int]:
    """For each place in a line, how many loads there are in sweeps that begin there."""
    starts, line = Counter[int](), ALIGNMENT // family[0].buffer.type.dtype.itemsize
    for use in family:
        node, path = use.node, use.path
        if node.op not in ACCESSES or not path or path[-1].attrs["kind"] == loops.SEQUENTIAL:
            continue
        loop = path[-1]
        # Rows of whole vectors take their edges in vectors too.
        low = interior(loop).low if loop.attrs["extent"] % line != 0 else 0
        if isinstance(start := node.attrs["index"][-1] - loop.attrs["index"] + low, int):
            starts[start % line] += use.times * (1 if node.op is loops.load else STORE_COST)
    return starts


def _padded(buffer: Value, start: int, has_rows: bool) -> Padded:
    itemsize, length = buffer.type.dtype.itemsize, dims.estimate(buffer.type.shape[-1])
    line = ALIGNMENT // itemsize
    padded = length + (first := -start % line)
    padded += -padded % line if has_rows else 0
    clashes = has_rows and padded != length and padded * itemsize % CLASHING_BYTES == 0
    return Padded(padded + line * clashes, first)


def _is_given(buffer: Value) -> bool:
    return not buffer.node or buffer.node.op is loops.table


def _copies(family: Sequence[Use], layout: Layout, loads: int) -> dict[tuple[Node, Value], Copy]:
    """For each outermost loop and each given buffer that it uses. None, unless they pay."""
    given = [use for use in family if _is_given(use.buffer)]
    if any(use.node.op in VIEWS and not use.loop for use in given):
        return {}
    pairs = dict.fromkeys((use.loop, use.buffer) for use in given if use.loop)
    sizes = [buffer.type.nbytes for _, buffer in pairs]
    if not all(isinstance(size, int) and size <= MOST_COPIED_BYTES for size in sizes):
        return {}
    if loads < FEWEST_LOADS_TO_COPY * sum(dims.estimate(buffer.type.size) for _, buffer in pairs):
        return {}
    planned = {}
    for loop, buffer in pairs:
        written = [*_written(buffer, [use for use in family if use.loop is loop])]
        if not all(written):
            return {}
        planned[loop, buffer] = Copy(layout, [*dict.fromkeys(filter(None, written))])
    return planned


def _written(buffer: Value, family: Sequence[Use]) -> Iterator[Part | None]:
    """Exactly what each store is certain to write. None stands for one where that is unknown."""
    for use in (use for use in family if use.buffer is buffer):
        if use.node.op in VIEWS:
            # Of two buffers that a loop alternates between, each step writes all of one.
            inner = _written(use.node.result, family)
            yield from (x if use.node.op is loops.choose else None for x in inner)
        elif use.node.op is not loops.load:
            yield _part(use)


def _part(store: Use) -> Part | None:
    """Each axis must be fixed, or follow one loop. Only the innermost may change its length."""
    index, extents = store.node.attrs["index"], [x.attrs["extent"] for x in store.path]
    indices = [dims.variable(loop.attrs["index"]) for loop in store.path]
    used = [symbol for entry in index for symbol in dims.symbols(entry)]
    if len({*used} & {*indices}) != len(used) or any(len(dims.symbols(x)) > 1 for x in index):
        return None
    # Of the rows that grow or shrink evenly from step to step, the longest holds the others.
    steps = dims.symbols(extents[-1])
    if steps <= {*indices} - {*used} and all(
        type(dims.stride(extents[-1], x)) is int for x in steps
    ):
        extents[-1] = bounds.highest(extents[-1])
    if not all(isinstance(extent, int) and 0 < extent < loops.FOR_EVER for extent in extents):
        return None
    own = {symbol: _index(depth) for depth, symbol in enumerate(used)}
    ranges = tuple((own[symbol], extents[indices.index(symbol)]) for symbol in used)
    return Part(ranges, tuple(dims.substitute(entry, own) for entry in index))


@functools.cache
def _index(depth: int) -> Expr:
    """With the same symbols, equal parts look equal."""
    return dims.symbol("i")
