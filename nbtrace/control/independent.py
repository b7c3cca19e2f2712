"""Turn a loop whose steps do not depend on each other into ops on whole arrays.

    for j in range(k, n):                 a[i, k:n] -= f * a[k, k:n]
        a[i, j] -= f * a[k, j]     →      s += np.sum(x[k:n] ** 2)
        s += x[j] ** 2

That is done before differentiation, so the gradient is made of whole arrays too, and saves no value
for each step. It applies from the innermost loop outwards.
"""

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
from nbtrace.core.errors import attributed_to
from nbtrace.core.primitive import Array, primitive_of, shape_of
from nbtrace.ir import bounds, dims, guards
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ops.elementwise import add, subtract
from nbtrace.ops.reductions import sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, slice_, sliced, update

# The most elements that one value of all steps may have. Most are never stored, but any might be.
MOST_ELEMENTS = 1 << 23


class Independence:
    """What a loop does to each carry. The body must have no dead nodes.

    Attributes:
        writes: The updates that lead from the old value of an array to its new one.
        sums: The additions that lead from the old value of a total to its new one.
        unread: The positions of the carries of which only the last step's value counts.
    """

    def __init__(self, body: Graph, carries: int, index: Expr, length: Dim) -> None:
        self._body, self._carries, self._index, self._length = body, carries, index, length
        self._users: dict[Value, list[Node | None]] = defaultdict(list)
        for node in (*body.nodes, None):
            for operand in node.operands if node else body.outputs:
                self._users[operand].append(node)
        self.writes: set[Node] = set()
        self.sums: dict[Node, Value] = {}  # with the term of each
        self.unread: set[int] = set()

    def holds(self) -> bool:
        if of_own_sizes(self._body):
            return False
        for position in range(self._carries):
            old, new = self._body.inputs[position], self._body.outputs[position]
            if not self._users[old]:
                self.unread.add(position)
            elif not (self._is_written_apart(old, new) or self._is_summed(old, new)):
                return False
        return all(map(self._can_widen, set(self._body.nodes) - self.writes - self.sums.keys()))

    def _can_widen(self, node: Node) -> bool:
        if primitive_of(node.op).batching is None and node.operands:
            return False
        if node.regions or node.op.name == "host_call":
            return False
        if reads_index(node, self._index):
            if not follows_index(node, self._index):
                return False
        elif node.op is slice_:
            return True
        sizes = (dims.estimate(value.type.size * self._length) for value in node.results)
        # Widening a write would repeat its whole array.
        return not node.op.name.startswith(("scatter", "update")) and max(sizes) <= MOST_ELEMENTS

    def _is_summed(self, old: Value, new: Value) -> bool:
        sums = {}
        while old is not new:
            node, *others = self._users[old]
            if others or node is None or node.op not in (add, subtract):
                return False
            if node.op is subtract and node.operands[0] is not old:
                return False
            sums[node], old = node.operands[node.operands[0] is old], node.result
            if not self._users[old]:
                return False
        is_apart = self._users[new] == [None] and self.sums.keys().isdisjoint(sums)
        self.sums |= sums
        return is_apart

    def _is_written_apart(self, old: Value, new: Value) -> bool:
        chain = [new]
        while (node := chain[-1].node) and node.op is update:
            chain.append(node.operands[0])
        writes = [value.node for value in chain if value.node]
        users = [user for value in chain for user in self._users[value]]
        reads = [user for user in users if user and user.op is slice_]
        if chain[-1] is not old or len(users) != len(writes) + len(reads) + 1:
            return False
        self.writes.update(writes)
        pairs = itertools.product(writes, [*writes, *reads])
        return all(
            walked_axis(w, dims.variable(self._index)) and self._apart(w, x) for w, x in pairs
        )

    def _apart(self, write: Node, other: Node) -> bool:
        """Whether no element that one step writes is touched by another step."""
        index = dims.variable(self._index)
        assert index.most is not None
        another = {index: bounds.loop_index(index.most + 1)}
        for (first, last), (low, high) in zip(_ranges(write), _ranges(other), strict=True):
            if first == last == low == high and dims.stride(first, index) != 0:
                return True
            low, high = (dims.substitute(end, another) for end in (low, high))
            if guards.surely(low - last - 1) or guards.surely(first - high - 1):
                return True
        return False

    def widened(self, operands: Sequence[Array]) -> list[Array]:
        """The results of the scan."""
        length, index = self._length, dims.variable(self._index)
        values = dict(zip(self._body.inputs, operands, strict=True))
        varying: set[Value] = set()

        def each(value: Value) -> Array:
            return all_batched([values[value]], [value in varying], length)[0]

        for node in self._body.nodes:
            with attributed_to(node.location):
                if node in self.writes:
                    base, part = node.operands
                    values[node.result] = all_updates(node, values[base], each(part), index)
                elif node in self.sums:
                    total = node.operands[node.operands[0] is self.sums[node]]
                    terms = sum_(each(self.sums[node]), axes=(0,))
                    values[node.result] = primitive_of(node.op)(values[total], terms)
                else:
                    given = (
                        [values[x] for x in node.operands],
                        [x in varying for x in node.operands],
                    )
                    results, flags = for_all_steps(node, *given, self._index, length)
                    values.update(zip(node.results, results, strict=True))
                    varying.update(itertools.compress(node.results, flags))

        def result(position: int, output: Value) -> Array:
            if position >= self._carries:
                return each(output)
            if position not in self.unread:
                return values[output]
            shape = shape_of(operands[position])
            history = concatenate(reshaped(operands[position], (1, *shape)), each(output), axis=0)
            return reshaped(sliced(history, 0, length, 1), shape)

        return list(itertools.starmap(result, enumerate(self._body.outputs)))


def _ranges(access: Node) -> list[tuple[Dim, Dim]]:
    """The least and the greatest position on each axis."""
    shape = (access.result if access.op is slice_ else access.operands[1]).type.shape
    parts = zip(access.attrs["starts"], access.attrs["steps"], shape, strict=True)
    ends = ((start, start + step * (count - 1), step) for start, step, count in parts)
    return [(first, last) if step > 0 else (last, first) for first, last, step in ends]
