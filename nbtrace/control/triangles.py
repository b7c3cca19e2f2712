"""Take the products of a triangular loop from one whole matrix product before it.

    for i in range(n):                       whole = x.T @ x
        c[i, i:] = x[:, i] @ x[:, i:]   →    for i in range(n): c[i, i:] = whole[i, i:]

That is twice the arithmetic, at several times the speed. The gradient gains likewise.
"""

from collections.abc import Sequence
from typing import NamedTuple

from nbtrace.control.all_steps import can_batch, for_all_steps, of_own_sizes, reads_index
from nbtrace.core.errors import attributed_to
from nbtrace.core.primitive import Array, type_of
from nbtrace.ir import Builder, Graph, Node, Value, bounds, dims
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.rewriting import live_nodes, needed_nodes
from nbtrace.ops.nested_parts import Part, part_of, under_reshapes
from nbtrace.ops.products import each_product, matmul
from nbtrace.ops.shapes import replaced, reshape, transpose
from nbtrace.ops.slicing import slice_

# With a side shorter than this, a whole product is no faster than its rows.
SHORTEST_SIDE = 32

# The most elements that an array of all steps may have.
MOST_ELEMENTS = 1 << 23


class _Window(NamedTuple):
    """The rows or columns that a step takes of a matrix, from `offset` on within their `hull`."""

    matrix: Value
    hull: Part
    offset: Dim
    is_transposed: bool


def with_whole_products(
    operands: Sequence[Array], body: Graph, carries: int, index: Expr, length: Dim
) -> tuple[Sequence[Array], Graph]:
    """The operands and the body of a scan without slices. The products are further constants."""
    if dims.estimate(length) < SHORTEST_SIDE or not dims.is_nonnegative(length - 1):
        return operands, body
    if all(node.op is not matmul for node in body.nodes) or of_own_sizes(body):
        return operands, body
    constants = dict(zip(body.inputs[carries:], operands[carries:], strict=True))
    builder, values, products = Builder(), dict[Value, Value](), dict[Value, Array]()
    for node in body.nodes:
        if not (found := node.op is matmul and _all_products(node, body, constants, index, length)):
            builder.replay([node], values)
            continue
        (array, offset), shape = found, node.result.type.shape
        products[whole := Value(type_of(array))] = array
        builder.location = node.location
        row = builder.emit(slice_, whole, starts=(index, offset), steps=(1, 1), shape=(1, *shape))
        values[node.result] = builder.emit(reshape, row, shape=shape)
    outputs = [values.get(x, x) for x in body.outputs]
    body = Graph(body.name, [*body.inputs, *products], live_nodes(builder.nodes, outputs), outputs)
    return [*operands, *products.values()], body


def _all_products(
    node: Node, body: Graph, constants: dict[Value, Array], index: Expr, length: Dim
) -> tuple[Array, Dim] | None:
    """Of a vector with a window: the products for all steps, and where in a row a step's starts."""
    ranks = [len(x.type.shape) for x in node.operands]
    if sorted(ranks) != [1, 2] or node.attrs["depth"] != 1 or not node.result.type.is_float:
        return None
    vector, window = node.operands[ranks.index(1)], _window(node.operands[ranks.index(2)], index)
    if not window or window.matrix not in constants or _is_ragged(vector, index):
        return None
    steps = needed_nodes(body.nodes, [vector])
    read = {vector, *(x for step in steps for x in step.operands)}
    if any(x.node is None and x not in constants for x in read):
        return None
    sides = [*map(dims.estimate, window.hull.shape)]
    largest = max(*sides, *(dims.estimate(x.type.size) for x in read if x.node))
    if min(sides) < SHORTEST_SIDE or largest * dims.estimate(length) > MOST_ELEMENTS:
        return None
    if not all(can_batch(x, index) for x in steps if x.operands or reads_index(x, index)):
        return None
    known, varying = dict(constants), set[Value]()
    for step in steps:
        given = [known[x] for x in step.operands], [x in varying for x in step.operands]
        (known[step.result],), (varies,) = for_all_steps(step, *given, index, length)
        varying.update([step.result] * varies)
    if vector not in varying:
        return None
    with attributed_to(node.location):
        hull = slice_(constants[window.matrix], **window.hull._asdict())
        hull = transpose(hull, axes=(1, 0)) if window.is_transposed else hull
        factors = (known[vector] if rank == 1 else hull for rank in ranks)
        return each_product([rank == 1 for rank in ranks], *factors, **node.attrs), window.offset


def _is_ragged(x: Value, index: Expr) -> bool:
    return dims.variable(index) in dims.symbols(*x.type.shape)


def _window(x: Value, index: Expr) -> _Window | None:
    """If it is a slice that grows or shrinks along one axis, and on average takes half its hull."""
    x = source if (source := under_reshapes(x)).type == x.type else x
    is_transposed = bool(x.node and x.node.op is transpose and x.node.attrs["axes"] == (1, 0))
    node = x.node.operands[0].node if x.node and is_transposed else x.node
    if node is None or node.op is not slice_:
        return None
    (starts, steps, shape), own = part_of(node), dims.variable(index)
    moving = [axis for axis in range(2) if own in dims.symbols(starts[axis], shape[axis])]
    if len(moving) != 1 or steps[axis := moving[0]] != 1:
        return None
    slopes = [dims.stride(end, own) for end in (starts[axis], starts[axis] + shape[axis])]
    if 0 not in slopes or not all(isinstance(slope, int) for slope in slopes):
        return None
    over_steps = bounds.only(own)
    first, count = bounds.lowest(starts[axis], over_steps), bounds.highest(shape[axis], over_steps)
    hull = Part(replaced(starts, axis, first), steps, replaced(shape, axis, count))
    return _Window(node.operands[0], hull, starts[axis] - first, is_transposed)
