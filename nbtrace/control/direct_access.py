"""In a loop, read and write an array's elements in the array itself, and not in a view of it.

    %0 = transpose %a                      %1 = update %a, %x starts=(i,1)
    %1 = update %0, %x starts=(1,i)   →
    %2 = transpose %1

A write to a view copies that view, and the gradient of a read from one is as large as the view.
"""

import functools
from collections.abc import Sequence

import numpy as np

from nbtrace.control.footprints import is_small
from nbtrace.core.primitive import Array, primitive_of, shape_of
from nbtrace.core.rules import View
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ir.dims import Dim, Shape, Variable
from nbtrace.ir.rewriting import live_nodes, map_regions
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.indexing import counting, gather, scatter, scatter_add
from nbtrace.ops.nested_parts import Part, part_of
from nbtrace.ops.reductions import broadcast_to
from nbtrace.ops.shapes import reshape, reshaped, transpose, transposed, untransposed
from nbtrace.ops.slicing import slice_, update
from nbtrace.ops.sources import filled, size_as_array
from nbtrace.ops.terms import Term, compute, term

_VIEWS, _WRITES = (slice_, reshape, transpose), (update, scatter, scatter_add)


def with_direct_access(body: Graph) -> Graph:
    return _without_dead_nodes(rewrite(body, _rule))


def _without_dead_nodes(graph: Graph) -> Graph:
    graph = map_regions(graph, _without_dead_nodes)
    return graph.replace(nodes=live_nodes(graph.nodes, graph.outputs))


def _rule(builder: Builder, node: Node) -> Value | None:
    access = node if node.op in (slice_, gather) else _undone_write(node)
    if not access or not (view := access.operands[0].node) or view.op not in _VIEWS:
        return None
    if not is_small(access.result if access is node else access.operands[1], view.result):
        return None
    function = functools.partial(
        _sliced if access.op in (slice_, update) else _indexed, access, view
    )
    return staged_into(builder, function, [view.operands[0], *access.operands[1:]])[0]


def _undone_write(node: Node) -> Node | None:
    """The write to a view, if this node takes the result back to the shape of the view's base."""
    write = (
        node.operands[node.op is update].node if node.op in (update, reshape, transpose) else None
    )
    view = write.operands[0].node if write and write.op in _WRITES else None
    if view is None or view.op is not (slice_ if node.op is update else node.op):
        return None
    if node.op is update:
        is_inverse = view.operands[0] is node.operands[0] and part_of(view) == part_of(node)
    elif node.op is transpose:
        is_inverse = tuple(np.argsort(view.attrs["axes"])) == node.attrs["axes"]
    else:
        is_inverse = view.operands[0].type == node.result.type
    return write if is_inverse else None


def _in_base(view: Node, index: Shape) -> Shape:
    lowering = primitive_of(view.op).lowering
    assert isinstance(lowering, View)
    return lowering.rule(index, view.operands[0].type.shape, **view.attrs)


def _sliced(access: Node, view: Node, base: Array, *new: Array) -> list[Array]:
    """As a slice of the base, if each axis of the part runs along one of the base's."""
    starts, steps, shape = part_of(access)
    axes = {axis: dims.symbol("i") for axis, size in enumerate(shape) if size != 1}
    pairs = enumerate(zip(starts, steps, strict=True))
    index = _in_base(view, tuple(start + step * axes.get(at, 0) for at, (start, step) in pairs))
    found, order = [], []
    for entry in index:
        moving = [axis for axis, i in axes.items() if dims.variable(i) in dims.symbols(entry)]
        step = dims.stride(entry, dims.variable(axes[moving[0]])) if moving else 1
        if moving[1:] or not isinstance(step, int):
            return _at_positions(access, base, new, shape, index, _counters(axes, shape))
        order += moving
        start = dims.substitute(entry, {dims.variable(axes[axis]): 0 for axis in moving})
        found.append((start, step, shape[moving[0]] if moving else 1))
    if sorted(order) != [*axes]:
        return _at_positions(access, base, new, shape, index, _counters(axes, shape))
    part, ranks = (
        Part(*map(tuple, zip(*found, strict=True))),
        np.argsort(np.argsort(order)).tolist(),
    )
    if not new:
        read = reshaped(slice_(base, **part._asdict()), [shape[axis] for axis in order])
        return [reshaped(untransposed(read, ranks), shape)]
    moved = transposed(reshaped(new[0], [shape[axis] for axis in axes]), ranks)
    return [update(base, reshaped(moved, part.shape), starts=part.starts, steps=part.steps)]


def _indexed(access: Node, view: Node, base: Array, *rest: Array) -> list[Array]:
    new, indices = ((), rest) if access.op is gather else (rest[:1], rest[1:])
    common, trailing = shape_of(indices[0]), view.result.type.shape[len(indices) :]
    shape, rank = (*common, *trailing), len(common)
    given = [dims.symbol("at") for _ in indices]
    axes = {axis: dims.symbol("i") for axis in range(rank, len(shape))}
    arrays = _counters(axes, shape) | {
        dims.variable(symbol): broadcast_to(reshaped(x, (*common, *[1] * len(trailing))), shape)
        for symbol, x in zip(given, indices, strict=True)
    }
    index = _in_base(view, (*given, *axes.values()))
    return _at_positions(access, base, new, shape, index, arrays)


def _counters(axes: dict[int, dims.Expr], shape: Shape) -> dict[Variable, Array]:
    """For each axis's symbol, its value at each element."""
    return {dims.variable(i): counting(at, shape) for at, i in axes.items()}


def _at_positions(
    access: Node,
    base: Array,
    new: Sequence[Array],
    shape: Shape,
    index: Shape,
    arrays: dict[Variable, Array],
) -> list[Array]:
    """By an array of positions along each axis. `arrays` has the values of the index's symbols."""
    like = Type(INDEX, shape)

    def lookup(x: Variable) -> Term:
        scalar = None if x in arrays else size_as_array(dims.from_variable(x))
        return term(arrays[x] if scalar is None else broadcast_to(scalar, shape))

    def positions(entry: Dim) -> Array:
        formula = dims.fold(entry, lookup, {"//": ew.floor_divide, "max": ew.maximum})
        return compute(formula, like) if isinstance(formula, Term) else filled(like, formula)

    op = {slice_: gather, update: scatter}.get(primitive_of(access.op), primitive_of(access.op))
    return [op(base, *new, *map(positions, index))]
