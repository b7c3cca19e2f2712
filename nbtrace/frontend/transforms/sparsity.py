"""Find which results of a graph can depend on which elements of its first input.

Each value gets a sparse matrix of bools, with a row for each of its elements. Values that follow
from constants are computed, so that indices and masks are known. Whatever is not known counts as
anything, so the pattern holds on every branch.
"""

import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.control.checkpoint import checkpoint
from nbtrace.control.cond import cond
from nbtrace.control.repeat import while_
from nbtrace.control.scan import scan, split
from nbtrace.core.errors import attributed_to
from nbtrace.core.limits import beyond_limit
from nbtrace.core.primitive import Primitive, primitive_of
from nbtrace.core.rules import Bilinear, Linear
from nbtrace.ir import Graph, Node, Value, dims, guards
from nbtrace.ir.rewriting import at_step
from nbtrace.ops import elementwise as ew
from nbtrace.ops.chain import chain, seed
from nbtrace.ops.indexing import gather, scatter, scatter_add
from nbtrace.ops.products import axis_groups
from nbtrace.ops.sparse import sparse_product

MOST_ENTRIES = 200_000_000

# These only move elements, and zeros, about.
_MOVING = frozenset(
    "reshape transpose barrier slice pad update concatenate roll broadcast windows gather".split()  # noqa: SIM905
)


class Known(NamedTuple):
    """A value, if that is known; and what its elements depend on, if they do on anything."""

    value: np.ndarray | None = None
    sources: Any = None


def _sparse() -> Any:
    return importlib.import_module("scipy.sparse")


def _size(value: Value) -> int:
    return guards.concrete(value.type.size)


def _links(rows: Any, columns: Any, shape: tuple[int, int]) -> Any:
    rows, columns = (x.ravel() for x in np.broadcast_arrays(rows, columns))
    return _sparse().csr_array((np.ones(len(rows), bool), (rows, columns)), shape)


def _through(links: Any, sources: Any) -> Any:
    if sources is None:
        return None
    if np.diff(sources.indptr)[links.indices].sum(dtype=float) > MOST_ENTRIES:
        cause = f"from here on, the Jacobian would have over {MOST_ENTRIES:,} entries."
        raise beyond_limit(cause, "Use products with it: nt.jvp, nt.vjp or nt.hvp.")
    return links @ sources


def _union(*patterns: Any) -> Any:
    present = [x for x in patterns if x is not None]
    return sum(present[1:], present[0]) if present else None


def _numbered(value: Value) -> np.ndarray:
    return np.arange(_size(value)).reshape(value.type.shape)  # type: ignore[arg-type]


def dependence(graph: Graph, known: Sequence[np.ndarray | None]) -> Any:
    """For the first output. `known` has the values of the further inputs, or None."""
    count = _size(graph.inputs[0])
    own = Known(None, _sparse().eye_array(count, dtype=bool, format="csr"))
    found = _followed(graph, [own, *map(Known, known)])[0].sources
    empty = _sparse().csr_array((_size(graph.outputs[0]), count), dtype=bool)
    return empty if found is None else found.sorted_indices()


def _followed(graph: Graph, inputs: Sequence[Known]) -> list[Known]:
    facts = dict(zip(graph.inputs, inputs, strict=True))
    last_use = {x: node for node in graph.nodes for x in node.operands}
    for node in graph.nodes:
        operands = [facts[x] for x in node.operands]
        with attributed_to(node.location):
            facts.update(zip(node.results, _of_node(node, operands), strict=True))
        for x in {x for x in node.operands if last_use[x] is node}.difference(graph.outputs):
            del facts[x]
    return [facts[x] for x in graph.outputs]


def _of_node(node: Node, operands: list[Known]) -> list[Known]:
    op = primitive_of(node.op)
    is_fixed = not any(dims.symbols(*x.type.shape) for x in (*node.operands, *node.results))
    is_pure = op.name not in ("host_call", "bind_size", "check_sizes", "check", "size")
    if op.name == "size" and isinstance(node.attrs["value"], int):
        is_pure = True
    if is_fixed and is_pure and not node.regions and all(x.value is not None for x in operands):
        with np.errstate(all="ignore"):
            return [*map(Known, op.compute([x.value for x in operands], node.attrs))]  # type: ignore[misc]
    if is_fixed and op in _WITH_REGIONS:
        return _WITH_REGIONS[op](node, operands)
    if op.derivative is None or all(x.sources is None for x in operands):
        return [Known()] * len(node.results)
    if is_fixed and len(node.results) == 1 and not node.result.type.is_inexact:
        return [Known()]
    found = _by_rule(op, node, operands) if is_fixed else None
    return [Known(None, found)] if found is not None else _of_everything(node, operands)


def _of_everything(node: Node, operands: Sequence[Known]) -> list[Known]:
    """Each element of each result may depend on all. One of a late size has a single row."""
    rows = (x.sources for x in operands if x.sources is not None)
    whole = _union(*(_through(_links(0, np.arange(x.shape[0]), (1, x.shape[0])), x) for x in rows))
    sizes = (x.type.size if isinstance(x.type.size, int) else 1 for x in node.results)
    spread = (_through(_links(np.arange(size), 0, (size, 1)), whole) for size in sizes)
    return [
        Known(None, own if x.type.is_inexact else None)
        for x, own in zip(node.results, spread, strict=True)
    ]


def _by_rule(op: Primitive, node: Node, operands: list[Known]) -> Any:
    """None if there is no rule."""
    if len(node.results) != 1:
        return None
    size, sources = _size(node.result), [x.sources for x in operands]

    def linked(position: int, rows: Any, columns: Any) -> Any:
        if sources[position] is None:
            return None
        shape = size, _size(node.operands[position])
        return _through(_links(rows, columns, shape), sources[position])

    if op in (ew.where, ew.branch_where) and (choice := operands[0].value) is not None:
        chosen = np.flatnonzero(choice), np.flatnonzero(~choice)
        return _union(*(linked(1 + side, at, at) for side, at in enumerate(chosen)))
    if op is ew.derived_as and sources[1] is not None:
        return sources[1]
    if isinstance(op, ew.Elementwise) or op in (chain, seed):
        return _union(*sources)
    if "axes" in node.attrs and op.name in ("sum", "prod", "max", "min"):
        rows = np.expand_dims(_numbered(node.result), node.attrs["axes"])
        return linked(0, rows, _numbered(node.operands[0]))
    if op is sparse_product:
        pattern, rows, columns = (
            node.attrs["pattern"],
            _numbered(node.result),
            _numbered(node.operands[1]),
        )
        own = np.arange(len(pattern)).reshape(-1, *[1] * (rows.ndim - 1))
        rows, columns = rows[pattern.rows], columns[pattern.columns]
        return _union(linked(0, rows, own), linked(1, rows, columns))
    if isinstance(op.derivative, Bilinear):
        return _of_product(node, operands, linked)
    if op.name == "recurrence":
        return _of_recurrence(node, _union(*sources))
    indices = [
        x.value for x, own in zip(operands, node.operands, strict=True) if not own.type.is_inexact
    ]
    if not isinstance(op.derivative, Linear) or any(x is None for x in indices):
        return None
    if op is scatter_add:
        places = _numbered(node.result)[tuple(indices)]
        return _union(sources[0], linked(1, places, _numbered(node.operands[1])))
    return _moved(op, node, operands, linked) if op.name in _MOVING or op is scatter else None


def _moved(op: Primitive, node: Node, operands: list[Known], linked: Callable[..., Any]) -> Any:
    """The op itself shows where each element goes, on the elements' numbers."""

    def of_operand(position: int) -> Any:
        marks = [
            (_numbered(x) + 1.0) * (at == position) if x.type.is_inexact else own.value
            for at, (x, own) in enumerate(zip(node.operands, operands, strict=True))
        ]
        moved = op.compute(marks, node.attrs)[0].ravel().astype(int)  # type: ignore[arg-type]
        return linked(position, rows := np.flatnonzero(moved), moved[rows] - 1)

    if op is gather and len(operands) > 1 and not node.operands[1].type.shape:
        shape: Any = node.operands[0].type.shape  # one element or row, as a loop's step reads it
        index: Any = [x.value for x in operands[1:]]
        first = np.ravel_multi_index(index, shape[: len(index)])
        return operands[0].sources[first * _size(node.result) : (first + 1) * _size(node.result)]
    return _union(*(of_operand(at) for at, x in enumerate(operands) if x.sources is not None))


def _of_product(node: Node, operands: list[Known], linked: Callable[..., Any]) -> Any:
    """The zeros of a constant factor link nothing."""
    left, right = (x.type.shape for x in node.operands)
    groups: Any = axis_groups(left, right, node.attrs["batch"], node.attrs["depth"])
    b, m, n, k = map(math.prod, groups)
    rows = np.arange(b * m * n).reshape(b, m, n, 1)
    places = (
        np.arange(b * m * k).reshape(b, m, 1, k),
        np.arange(b * k * n).reshape(b, 1, k, n).swapaxes(2, 3),
    )

    def of_factor(own: int) -> Any:
        if b * m * n * k > MOST_ENTRIES:
            return _of_everything(node, operands)[0].sources
        other = operands[1 - own].value
        counts = True if other is None else other.ravel()[places[1 - own]] != 0
        results, columns, counts = np.broadcast_arrays(rows, places[own], counts)
        return linked(own, results[counts], columns[counts])

    return _union(*(of_factor(own) for own in (0, 1) if operands[own].sources is not None))


def _of_recurrence(node: Node, sources: Any) -> Any:
    """An element depends on those before it along the axis, whose number doubles in each round."""
    numbers = np.moveaxis(_numbered(node.result), node.attrs["axis"], 0)
    numbers, reach = numbers[:: -1 if node.attrs.get("reverse") else 1], 1
    while reach < len(numbers):
        earlier = _links(numbers[reach:], numbers[:-reach], (numbers.size, numbers.size))
        sources, reach = sources + _through(earlier, sources), 2 * reach
    return sources


# Ops with regions


def _either(first: Known, second: Known) -> Known:
    is_same = first.value is not None and np.array_equal(first.value, second.value)  # type: ignore[arg-type]
    return Known(first.value if is_same else None, _union(first.sources, second.sources))


def _of_branch(node: Node, operands: list[Known]) -> list[Known]:
    choice, sides = operands[0].value, (node.attrs["then"], node.attrs["otherwise"])
    if choice is not None:
        return _followed(sides[not choice], operands[1:])
    return [*map(_either, *(_followed(side, operands[1:]) for side in sides))]


def _of_scan(node: Node, operands: list[Known]) -> list[Known]:
    attrs, length = node.attrs, node.attrs["length"]
    if not isinstance(length, int) or not length:
        return _of_everything(node, operands)
    carry, arrays, constants = split(operands, attrs["carries"], attrs["slices"])
    rows: list[Any] = [None] * length
    for step in range(length)[:: -1 if attrs["reverse"] else 1]:
        body = at_step(attrs["body"], attrs.get("index"), step)
        outputs = _followed(body, [*carry, *(_row(x, step, length) for x in arrays), *constants])
        carry, rows[step] = split(outputs, attrs["carries"])
    return [*carry, *map(_stacked, zip(*rows, strict=True))]


def _row(x: Known, step: int, length: int) -> Known:
    size = 0 if x.sources is None else x.sources.shape[0] // length
    sources = x.sources[step * size : (step + 1) * size] if size else None
    return Known(None if x.value is None else x.value[step, ...], sources)


def _stacked(rows: Sequence[Known]) -> Known:
    values: list[Any] = [x.value for x in rows]
    if (like := next((x.sources for x in rows if x.sources is not None), None)) is None:
        return Known(None if any(x is None for x in values) else np.stack(values))
    empty = _sparse().csr_array(like.shape, dtype=bool)
    return Known(
        None, _sparse().vstack([empty if x.sources is None else x.sources for x in rows], "csr")
    )


def _of_while(node: Node, operands: list[Known]) -> list[Known]:
    """Any number of steps may run. So take steps until a further one adds nothing."""
    body, carries = node.attrs["body"], node.attrs["carries"]
    if len(node.results) > carries or node.attrs.get("index") is not None:
        return _of_everything(node, operands)

    def extent(facts: Sequence[Known]) -> list[Any]:
        return [(x.value is None, 0 if x.sources is None else x.sources.nnz) for x in facts]

    carry, constants = split(operands, carries)
    while extent(more := [*map(_either, carry, _followed(body, carry + constants))]) != extent(
        carry
    ):
        carry = more
    return carry


_WITH_REGIONS: dict[Primitive, Callable[[Node, list[Known]], list[Known]]] = {
    cond: _of_branch,
    scan: _of_scan,
    while_: _of_while,
    checkpoint: lambda node, operands: _followed(node.attrs["body"], operands),
}
