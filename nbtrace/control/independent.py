"""Turn a loop whose steps do not depend on each other into ops on whole arrays.

    for j in range(k, n):                 a[i, k:n] -= f * a[k, k:n]
        a[i, j] -= f * a[k, j]     →      s += np.sum(x[k:n] ** 2)
        s += x[j] ** 2

That is done before differentiation, so the gradient is made of whole arrays too, and saves no value
for each step. It applies from the innermost loop outwards. An inner loop that stays a loop then
runs once, for all the outer steps together.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Sequence

from nbtrace.autodiff.batching import all_batched
from nbtrace.control.all_steps import (
    all_updates,
    follows_index,
    for_all_steps,
    of_own_sizes,
    reads_index,
    walked_axis,
)
from nbtrace.control.direct_access import with_direct_access
from nbtrace.control.extremes import Search, extreme_of_steps, is_extreme, search_of
from nbtrace.control.narrowing import accesses_of, outside_inner_loops, with_cells
from nbtrace.control.predication import with_short_branches
from nbtrace.control.scan import scan, split
from nbtrace.control.totals import is_total, sum_of_steps
from nbtrace.control.triangles import with_whole_products
from nbtrace.core.errors import attributed_to
from nbtrace.core.primitive import Array, primitive_of, shape_of
from nbtrace.ir import bounds, dims, guards
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.rewriting import live_nodes
from nbtrace.ops.elementwise import add
from nbtrace.ops.nested_parts import part_of, ranges
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, slice_, sliced, update
from nbtrace.ops.sources import filled

# The most elements that one value of all steps may have. Most are never stored, but any might be.
MOST_ELEMENTS = 1 << 23

# Work on more elements than this fills vectors already. In an inner loop it is better off in the
# cache, and in a branch it is better skipped.
FEW_ELEMENTS = 64

# With fewer steps than this, nothing is gained by doing an inner loop or a branch for all at once.
FEWEST_STEPS = 8


def counted_loop(
    operands: Sequence[Array], body: Graph, carries: int, index: Expr, length: Dim
) -> Sequence[Array]:
    """The results of a scan without slices, whose body has no dead nodes."""
    opened = body
    if any(node.regions for node in body.nodes) and dims.estimate(length) >= FEWEST_STEPS:
        opened = outside_inner_loops(with_short_branches(body, FEW_ELEMENTS), index)
        opened = opened.replace(nodes=live_nodes(opened.nodes, opened.outputs))
    opened, cells = with_cells(opened, carries, index, functools.partial(_are_apart, index))
    independence = _Independence(opened, len(cells) + carries, index, length)
    if not independence.holds():
        loop = {"carries": carries, "slices": 0, "length": length, "reverse": False}
        operands, body = with_whole_products(operands, body, carries, index, length)
        return scan(*operands, body=with_direct_access(body), index=index, **loop)
    parts = [reshaped(slice_(operands[x.position], **x.part._asdict()), x.shape) for x in cells]
    parts, results = split(independence.widened([*parts, *operands]), len(cells))
    for (at, (starts, steps, shape)), part in zip(cells, parts, strict=True):
        results[at] = update(results[at], reshaped(part, shape), starts=starts, steps=steps)
    return results


class _Independence:
    """What a loop does to each carry: the updates of arrays, and the positions of the others."""

    def __init__(self, body: Graph, carries: int, index: Expr, length: Dim) -> None:
        self._body, self._carries, self._index, self._length = body, carries, index, length
        self._users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in (*body.nodes, None):
            for operand in node.operands if node else body.outputs:
                self._users[operand].append(node)
        self._writes: set[Node] = set()
        self._unread: set[int] = set()
        self._totals: set[int] = set()
        self._extremes: set[int] = set()
        self._searches: list[Search] = []

    def holds(self) -> bool:
        body = self._body
        if of_own_sizes(body):
            return False
        others = set()
        for at, (old, new) in enumerate(
            zip(body.inputs[: self._carries], body.outputs, strict=False)
        ):
            if not self._users[old]:
                self._unread.add(at)
            elif old is new or self._is_written_apart(at):
                continue
            elif is_total(body, at):
                self._totals.add(at)
            elif is_extreme(old, new, self._users):
                self._extremes.add(at)
            elif search := search_of(body, self._carries, at, self._users):
                self._searches.append(search)
            else:
                others.add(at)
        chosen = [at for search in self._searches for at in search.chosen]
        return others <= {*chosen} and all(map(self._can_widen, set(body.nodes) - self._writes))

    def _can_widen(self, node: Node) -> bool:
        if (
            primitive_of(node.op).batching is None and node.operands
        ) or node.op.name == "host_call":
            return False
        if reads_index(node, self._index):
            if not follows_index(node, self._index):
                return False
        elif node.op is slice_:
            return True
        if node.regions and not (
            dims.estimate(self._length) >= FEWEST_STEPS and self._is_light(node)
        ):
            return False
        sizes = (dims.estimate(value.type.size * self._length) for value in node.results)
        # Widening a write would repeat its whole array, unless that is a small one of each step's.
        is_write = node.op.name.startswith(("scatter", "update"))
        is_small = dims.estimate(node.results[0].type.size) <= FEW_ELEMENTS
        return (is_small or not is_write) and max(sizes) <= MOST_ELEMENTS

    def _is_light(self, loop: Node) -> bool:
        """Whether it is a scan whose steps do little, and whose saved values would fit."""
        if loop.op is not scan or of_own_sizes(body := loop.attrs["body"]):
            return False
        if dims.estimate(self._length * loop.attrs["length"]) > MOST_ELEMENTS:
            return False
        return all(
            self._is_light(node)
            if node.regions
            else node.op.name != "host_call"
            and (primitive_of(node.op).batching or not node.operands)
            and dims.estimate(
                (node.operands[1] if node.op is update else node.results[0]).type.size
            )
            <= FEW_ELEMENTS
            for node in body.nodes
        )

    def _is_written_apart(self, position: int) -> bool:
        if not (accesses := accesses_of(self._body, position)):
            return False
        (writes, reads), index = accesses, self._index
        versions = [node.operands[0] for node in writes]  # the last first

        def keeps_order(write: Node, other: Node) -> bool:
            """As whole arrays, all steps of one access come before all steps of the next."""
            if other.op is update:
                return _are_apart(index, write, other)
            is_before = other.operands[0] in versions[writes.index(write) :]
            return _are_apart(index, write, other, side=1 if is_before else -1)

        pairs = itertools.product(writes, writes + reads)
        if all(walked_axis(w, dims.variable(index)) and keeps_order(w, x) for w, x in pairs):
            self._writes.update(writes)
        return self._writes.issuperset(writes)

    def widened(self, operands: Sequence[Array]) -> list[Array]:
        """The results of the scan."""
        body, length, index = self._body, self._length, dims.variable(self._index)
        values = dict(zip(body.inputs, operands, strict=True))
        values |= {body.inputs[at]: filled(body.inputs[at].type, -0.0) for at in self._totals}
        skipped = {body.outputs[at].node for at in self._extremes}
        for search in self._searches:
            values[search.comparison.result] = filled(search.comparison.result.type, True)
            skipped |= {search.comparison, *(body.outputs[at].node for at in search.chosen)}
        varying: set[Value] = set()

        def each(value: Value) -> Array:
            return all_batched([values[value]], [value in varying], length)[0]

        for node in (node for node in body.nodes if node not in skipped):
            with attributed_to(node.location):
                if node in self._writes:
                    base, part = node.operands
                    values[node.result] = all_updates(node, values[base], each(part), index)
                else:
                    given = (
                        [values[x] for x in node.operands],
                        [x in varying for x in node.operands],
                    )
                    results, flags = for_all_steps(node, *given, self._index, length)
                    values.update(zip(node.results, results, strict=True))
                    varying.update(itertools.compress(node.results, flags))
        found = {k: x for own in self._searches for k, x in own.results(operands, each).items()}

        def result(at: int, new: Value) -> Array:
            if at >= self._carries:
                return each(new)
            if at in self._totals:
                return add(operands[at], sum_of_steps(body.inputs[at], new, each))
            if at in self._extremes and new.node:
                return extreme_of_steps(new.node, body.inputs[at], operands[at], each)
            if at not in self._unread:
                return found[at] if at in found else values[new]
            shape = shape_of(operands[at])
            history = concatenate(reshaped(operands[at], (1, *shape)), each(new), axis=0)
            return reshaped(sliced(history, 0, length, 1), shape)

        def located(at: int, new: Value) -> Array:
            with attributed_to(new.node.location if new.node else None):
                return result(at, new)

        return list(itertools.starmap(located, enumerate(body.outputs)))


def _are_apart(index: Expr, write: Node, other: Node, side: int = 0) -> bool:
    """Whether no element that one step writes is touched by another step.

    With a `side` of 1 only the later steps count, and with -1 only the earlier ones.
    """
    own = dims.variable(index)
    assert own.most is not None
    count = {0: own.most + 1, 1: own.most - index, -1: index}[side]
    another = {
        own: index + side * (1 + bounds.loop_index(count)) if side else bounds.loop_index(count)
    }
    for (first, last), (low, high) in zip(
        ranges(part_of(write)), ranges(part_of(other)), strict=True
    ):
        if first == last == low == high and dims.stride(first, own) != 0:
            return True
        low, high = (dims.substitute(end, another) for end in (low, high))
        if guards.surely(low - last - 1) or guards.surely(first - high - 1):
            return True
    return False
