"""Recognise `x[np.arange(n), labels]`, which stays within each row and so can fuse with the rows.

    %0 = constant [0, 1, 2, ...]       %0 = iota
    %1 = gather %x, %0, %at    →       %1 = gather %x, %0, %at

Its gradient, a scatter with one update in each row, becomes a comparison with the columns' numbers.
"""

from functools import partial

import numpy as np

from nbtrace.core.primitive import Array
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, rewrite
from nbtrace.ir.rewriting import map_regions, rewrite_level
from nbtrace.ops.elementwise import add, as_dtype, equal, where
from nbtrace.ops.indexing import counting, gather, scatter_add, wrap_index
from nbtrace.ops.reductions import spread, without
from nbtrace.ops.sources import constant, iota
from nbtrace.passes.accumulation import FEWEST_PLACES
from nbtrace.passes.statements import source_of, through_views


def row_indexing(graph: Graph) -> Graph:
    if not any(node.op in (gather, scatter_add) for node in graph.walk()):
        return graph
    inner = map_regions(graph, lambda region: rewrite(region, partial(_rule, in_region=True)))
    return rewrite_level(inner, partial(_rule, in_region=False))


def _rule(builder: Builder, node: Node, in_region: bool) -> Value | None:
    if node.op is wrap_index:
        (index,) = node.operands
        axis = counted_axis(index)
        fits = axis is not None and dims.is_nonnegative(node.attrs["size"] - index.type.shape[axis])
        return index if fits else None
    if node.op is gather:
        x, *indices = node.operands
        plain = [_as_iota(builder, index) for index in indices]
        return None if plain == indices else builder.emit(gather, x, *plain)
    return _one_per_row(builder, node, in_region) if node.op is scatter_add else None


def counted_axis(index: Value) -> int | None:
    """The axis along which an array counts 0, 1, 2 and so on, if it varies along no other."""
    shape, source = index.type.shape, source_of(index).node
    if source is None or source.op not in (iota, constant):
        return None
    symbols = tuple(dims.symbol("i") for _ in shape)
    _, at = through_views(index, symbols)
    if source.op is constant:
        values = source.attrs["value"]
        counters = enumerate(np.indices(values.shape, sparse=True))
        at = tuple(
            at[a] for a, numbers in counters if numbers.size > 1 and (values == numbers).all()
        )
    return symbols.index(at[0]) if at and at[0] in symbols else None


def _as_iota(builder: Builder, index: Value) -> Value:
    axis, source = counted_axis(index), source_of(index).node
    if axis is None or (source and source.op is iota):
        return index
    return staged_into(builder, lambda: [counting(axis, index.type.shape)], [])[0]


def _one_per_row(builder: Builder, node: Node, in_region: bool) -> Value | None:
    base, updates, *indices = node.operands
    shape, axes = base.type.shape, [counted_axis(index) for index in indices]
    has_rows = bool(indices[0].type.shape) or dims.estimate(base.type.size) < FEWEST_PLACES
    if axes.count(None) != 1 or not has_rows:
        return None
    column = axes.index(None)
    in_order = without(axes, (column,)) == tuple(range(len(indices[0].type.shape)))
    if not in_order or updates.type.shape != without(shape, (column,)):
        return None
    size = shape[column]
    if in_region and dims.estimate(size) >= FEWEST_PLACES:  # a step must not cost a whole row
        return None
    # Narrower numbers take fewer vectors to compare.
    dtype = np.dtype(np.int32 if isinstance(size, int) and size < 2**31 else np.int64)

    def select(base: Array, updates: Array, at: Array) -> list[Array]:
        trailing = tuple(range(len(indices), len(shape)))
        wanted = spread(as_dtype(at, dtype), (column, *trailing), shape)
        chosen = equal(as_dtype(counting(column, shape), dtype), wanted)
        return [where(chosen, add(base, spread(updates, (column,), shape)), base)]

    return staged_into(builder, select, [base, updates, indices[column]])[0]
