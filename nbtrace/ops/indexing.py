"""Reading, writing and adding at computed indices, which `wrap_index` has brought into range."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, Primitive, primitive_of, shape_of, type_of
from nbtrace.core.rules import Batching, Elements, Fold, Linear, Map, Scalars
from nbtrace.ir import Node, dims, literal
from nbtrace.ir.dims import Dim, Shape
from nbtrace.ir.loops import require
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops.reductions import broadcast_to, spread, without
from nbtrace.ops.sampling import draw
from nbtrace.ops.sources import filled, iota


def out_of_bounds(axis: int) -> str:
    return f"index {{}} is out of bounds for axis {axis} with size {{}}"


def _wrap_index(
    index: np.ndarray, *, size: int, axis: int, error: type[Exception] = IndexError
) -> np.ndarray:
    outside = index[(index < -size) | (index >= size)]
    if outside.size:
        raise error(out_of_bounds(axis).format(outside[0], size))
    return np.where(index < 0, index + size, index)


def _wrap_element(
    scalars: Scalars,
    at: Shape,
    indices: Elements,
    *,
    size: Dim,
    axis: int,
    error: type[Exception] = IndexError,
) -> Any:
    apply = scalars.apply
    index, zero, limit = indices[at], apply("size", value=0), apply("size", value=size)
    wrapped = apply("where", apply("less", index, zero), apply("add", index, limit), index)
    inside = apply("bitwise_and", apply("less_equal", zero, wrapped), apply("less", wrapped, limit))
    apply("check", inside, index, limit, error=error, message=out_of_bounds(axis))
    return wrapped


# Counts negative indices from the end, and raises IndexError for any that is out of range.
wrap_index: Primitive = Primitive(
    "wrap_index",
    effect=True,
    infer=lambda index, **attrs: Type(INDEX, index.shape),
    evaluate=_wrap_index,
    lowering=Map(_wrap_element),
    batching=Batching(lambda index, **attrs: wrap_index(index, **attrs)),
    samples=lambda rng: [([draw(rng, 21, dtype=INDEX)], {"size": 10, "axis": 0})],
)


def _gather_type(x: Type, *indices: Type) -> Type:
    require({*indices} == {Type(INDEX, indices[0].shape)}, "the indices must be alike and int64")
    require(len(indices) <= len(x.shape), "there are too many indices")
    return x.with_shape(indices[0].shape + x.shape[len(indices) :])


def _place(scalars: Scalars, at: Shape, indices: tuple[Elements, ...]) -> Shape:
    rank = len(indices[0].shape)
    return (*(scalars.as_index(index[at[:rank]]) for index in indices), *at[rank:])


def _gather_transpose(cotangent: Array, _: int, x: Array, *indices: Array) -> Array:
    return scatter_add(filled(type_of(x), 0), cotangent, *indices)


def counting(axis: int, shape: Shape) -> Array:
    """An index array that has each element's position along an axis."""
    return spread(iota(shape=(shape[axis],)), without(range(len(shape)), (axis,)), shape)


def _batch_gather(flags: Sequence[bool], x: Array, *indices: Array) -> Array:
    size = shape_of((x, *indices)[list(flags).index(True)])[0]
    shape = (size, *shape_of(indices[0])[flags[1] :])
    indices = tuple(broadcast_to(index, shape) for index in indices)
    return gather(x, *[counting(0, shape)] * flags[0], *indices)


def _batch_scatter(primitive: Primitive, base: Array, updates: Array, *indices: Array) -> Array:
    return primitive(base, updates, counting(0, shape_of(indices[0])), *indices)


# x[indices]: the index arrays have one shape, and address the leading axes.
gather: Primitive = Primitive(
    "gather",
    infer=_gather_type,
    evaluate=lambda x, *indices: x[indices],
    derivative=Linear(_gather_transpose, drops=True),
    lowering=Map(lambda scalars, at, x, *indices: x[_place(scalars, at, indices)]),
    batching=Batching(_batch_gather, selective=True),
    samples=lambda rng: [
        ([draw(rng, 6, 9), rng.integers(0, 6, (2, 5))], {}),
        ([draw(rng, 6, 9), rng.integers(0, 6, 21), rng.integers(0, 9, 21)], {}),
    ],
)


def _scattering(combine: str | None) -> Fold:
    return Fold(
        combine,
        domain=lambda base, updates, *indices: updates.shape,
        rule=lambda scalars, at, _, updates, *indices: (_place(scalars, at, indices), updates[at]),
        onto_operand=True,
    )


def _scatter_type(base: Type, updates: Type, *indices: Type) -> Type:
    require(updates == _gather_type(base, *indices), "the updates do not fit the indices")
    return base


def _scatter_add(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    result = base.copy()
    np.add.at(result, indices, updates)
    return result


# A copy of `base` after np.add.at(base, indices, updates).
scatter_add: Primitive = Primitive(
    "scatter_add",
    infer=_scatter_type,
    evaluate=_scatter_add,
    derivative=Linear(
        lambda cotangent, position, base, updates, *indices: (
            gather(cotangent, *indices) if position else cotangent
        )
    ),
    lowering=_scattering("add"),
    batching=Batching(lambda *operands: _batch_scatter(scatter_add, *operands)),
    samples=lambda rng: [
        ([draw(rng, 6, 9), draw(rng, 2, 5, 9), rng.integers(0, 6, (2, 5))], {}),
        ([draw(rng, 3, 2), draw(rng, 21), rng.integers(0, 3, 21), rng.integers(0, 2, 21)], {}),
    ],
)


def _scattered_extreme(name: str, ufunc: np.ufunc) -> Primitive:
    def evaluate(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
        ufunc.at(result := base.copy(), indices, updates)
        return result

    own: Primitive = Primitive(
        name,
        infer=_scatter_type,
        evaluate=evaluate,
        lowering=_scattering(ufunc.__name__),
        batching=Batching(lambda *operands: _batch_scatter(own, *operands)),
        samples=lambda rng: [
            ([draw(rng, 6, 3, dtype=x), draw(rng, 21, 3, dtype=x), rng.integers(0, 6, 21)], {})
            for x in ("i8", "i2")
        ],
    )
    return own


# As `scatter_add`, for np.maximum.at and np.minimum.at. The caller supplies their derivatives.
scatter_max = _scattered_extreme("scatter_max", np.maximum)
scatter_min = _scattered_extreme("scatter_min", np.minimum)


def _scatter(base: np.ndarray, updates: np.ndarray, *indices: np.ndarray) -> np.ndarray:
    result = base.copy()
    result[tuple(np.ravel(index) for index in indices)] = updates.reshape(
        indices[0].size, *base.shape[len(indices) :]
    )
    return result


def _scatter_transpose(
    cotangent: Array, position: int, base: Array, updates: Array, *indices: Array
) -> Array:
    if position:
        return gather(cotangent, *indices)
    return scatter(cotangent, filled(type_of(updates), 0), *indices)


# A copy of `base` after base[indices] = updates. Places may repeat along one axis of the indices,
# and the last then wins. The caller stops the gradients of those that lose.
scatter: Primitive = Primitive(
    "scatter",
    infer=_scatter_type,
    evaluate=_scatter,
    derivative=Linear(_scatter_transpose, drops=True),
    lowering=_scattering(None),
    batching=Batching(lambda *operands: _batch_scatter(scatter, *operands)),
    samples=lambda rng: [
        ([draw(rng, 6, 19), draw(rng, 4, 19), rng.permutation(6)[:4]], {}),
        ([draw(rng, 5, 3), draw(rng), np.array(4), np.array(1)], {}),
        ([draw(rng, 3, dtype=np.int8), draw(rng, 21, dtype=np.int8), rng.integers(0, 3, 21)], {}),
    ],
)


# A scatter is dense if it has this many updates for each place. Threads can then afford a copy of
# the result each, and so it may fuse.
DENSE_SCATTER = 4


def is_in_place(node: Node) -> bool:
    """Whether it writes onto its first operand, as an update or a sparse scatter does."""
    lowering = primitive_of(node.op).lowering
    return isinstance(lowering, Fold) and lowering.onto_operand and not _is_dense_scatter(node)


def _is_dense_scatter(node: Node) -> bool:
    """Onto zeros, that is a reduction like any other."""
    if node.op is not scatter_add or literal(node.operands[0]) != 0:
        return False
    places, updates = (dims.estimate(operand.type.size) for operand in node.operands[:2])
    return updates >= DENSE_SCATTER * places > 0
