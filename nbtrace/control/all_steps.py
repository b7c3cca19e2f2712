"""Do a node of a loop's body for all steps at once, even one that depends on the loop's index."""

from collections.abc import Sequence

from nbtrace.autodiff.batching import bind_batched
from nbtrace.core.errors import attributed_to
from nbtrace.core.primitive import Array, bind, primitive_of, shape_of
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Expr, Shape, Variable
from nbtrace.ir.graph import Graph, Node
from nbtrace.ir.rewriting import free_symbols
from nbtrace.ir.sizes import size_dependences
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.elementwise import add, multiply
from nbtrace.ops.indexing import gather, is_in_place
from nbtrace.ops.reductions import broadcast_to, spread, without
from nbtrace.ops.shapes import replaced, reshaped, transposed
from nbtrace.ops.sizes import resize
from nbtrace.ops.slicing import slice_, update
from nbtrace.ops.sources import filled, iota, size, size_as_array


def reads_index(node: Node, index: Expr | None) -> bool:
    return index is not None and dims.variable(index) in free_symbols(Graph("", (), [node], ()))


def of_own_sizes(body: Graph) -> set[Node]:
    """The nodes that find a size in each step, check one, or rely on either."""
    declaring = {node for node in body.nodes if node.op.declares or node.op is resize}
    return declaring | {node for _, node in size_dependences(body.nodes)}


def _slopes(starts: Shape, index: Variable) -> dict[int, int] | None:
    """For each entry that changes from step to step, by how much; if that is a constant."""
    slopes = {axis: dims.stride(start, index) for axis, start in enumerate(starts)}
    constant = {axis: slope for axis, slope in slopes.items() if isinstance(slope, int)}
    return {k: v for k, v in constant.items() if v} if constant == slopes else None


def walked_axis(node: Node, index: Variable) -> tuple[int, int] | None:
    """The one axis along which a slice or an update of one element moves, and its stride."""
    shape = node.attrs.get("shape") if node.op is slice_ else node.operands[1].type.shape
    (axis, slope), *others = (_slopes(node.attrs["starts"], index) or {0: 0}).items()
    return (axis, slope) if slope and not others and shape and shape[axis] == 1 else None


def follows_index(node: Node, index: Expr) -> bool:
    """Whether `for_all_steps` can do a node that reads the index."""
    variable = dims.variable(index)
    if node.op not in (slice_, size) or variable in dims.symbols(*node.result.type.shape):
        return False
    return _slopes(node.attrs.get("starts") or (node.attrs["value"],), variable) is not None


def can_batch(node: Node, index: Expr | None) -> bool:
    """A write costs little only while it works in place, one step after another."""
    if index is not None and reads_index(node, index):
        return follows_index(node, index)
    if index is not None and any(
        index.symbols & dims.symbols(*x.type.shape) for x in node.operands
    ):
        return False
    primitive = primitive_of(node.op)
    is_plain = primitive.lowering is not None and not is_in_place(node)
    return is_plain and primitive.batching is not None and not node.has_effect


def for_all_steps(
    node: Node, operands: Sequence[Array], flags: Sequence[bool], index: Expr | None, length: Dim
) -> tuple[Sequence[Array], Sequence[bool]]:
    """The flagged operands and results have the steps along a new first axis."""
    primitive = primitive_of(node.op)
    with attributed_to(node.location):
        if index is None or not reads_index(node, index):
            if any(flags):
                return bind_batched(primitive, operands, flags, node.attrs)
            return bind(primitive, operands, node.attrs), [False] * len(node.results)
        if node.op is size:
            return [_progression(node.attrs["value"], dims.variable(index), length)], [True]
        return [_slices(node, operands[0], flags[0], dims.variable(index), length)], [True]


def _progression(dim: Dim, index: Variable, length: Dim) -> Array:
    steps = multiply(iota(shape=(length,)), filled(Type(INDEX, (length,)), dims.stride(dim, index)))
    return add(steps, broadcast_to(size_as_array(dims.substitute(dim, {index: 0})), (length,)))


def _swept(node: Node, index: Variable, axis: int, slope: int) -> dict[str, Shape]:
    starts = tuple(dims.substitute(start, {index: 0}) for start in node.attrs["starts"])
    return {"starts": starts, "steps": replaced(node.attrs["steps"], axis, slope)}


def _slices(node: Node, x: Array, has_steps: bool, index: Variable, length: Dim) -> Array:
    shape = node.attrs["shape"]
    if not has_steps and (walked := walked_axis(node, index)):
        axis = walked[0]
        x = slice_(x, **_swept(node, index, *walked), shape=replaced(shape, axis, length))
        return reshaped(
            transposed(x, (axis, *without(range(len(shape)), (axis,)))), (length, *shape)
        )
    whole, axes = (length, *shape), range(len(shape) + 1)

    def along(axis: int, values: Array) -> Array:
        return spread(values, without(axes, (axis,)), whole)

    indices = [along(0, iota(shape=(length,)))] * has_steps
    for axis, (start, step) in enumerate(
        zip(node.attrs["starts"], node.attrs["steps"], strict=True)
    ):
        within = _progression(dims.from_variable(index) * step, index, shape[axis])
        indices.append(add(along(0, _progression(start, index, length)), along(axis + 1, within)))
    return gather(x, *indices)


def all_updates(node: Node, base: Array, parts: Array, index: Variable) -> Array:
    """The update must have a `walked_axis`."""
    walked = walked_axis(node, index)
    assert walked
    axis, (length, *shape) = walked[0], shape_of(parts)
    parts = reshaped(parts, (length, *without(shape, (axis,))))
    order = (*range(1, axis + 1), 0, *range(axis + 1, len(shape)))
    return update(base, transposed(parts, order), **_swept(node, index, *walked))
