"""A sparse Jacobian from a few products with it (Curtis, Powell and Reid, 1974).

Columns that share no row get one colour. A product with the sum of their unit vectors then has each
of their entries in a place of its own. The same holds for rows, in reverse mode.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.autodiff.batching import all_batched, map_over
from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.masks import seeded
from nbtrace.autodiff.reverse import linearize, or_zeros
from nbtrace.control.selections import with_selections
from nbtrace.core.limits import beyond_limit
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.staging import replay, stage
from nbtrace.frontend.calls.examples import ancestry
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.transforms.sparsity import MOST_ENTRIES, dependence
from nbtrace.ir import Value, guards
from nbtrace.ops.elementwise import as_dtype, equal
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import spread
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sparse import Pattern
from nbtrace.passes.dead_data import prune


def colours_of(pattern: Pattern) -> np.ndarray:
    """Each column in turn takes the first colour that none of its rows has yet."""
    order, starts = pattern.T.by_rows
    rows, starts = pattern.rows[order].tolist(), starts.tolist()
    taken, colours = [0] * pattern.shape[0], []  # for each row, a bit for each colour
    for start, end in zip(starts, starts[1:], strict=False):  # noqa: RUF007
        used, own = 0, rows[start:end]
        for row in own:
            used |= taken[row]
        bit = ~used & (used + 1)
        for row in own:
            taken[row] |= bit
        colours.append(bit.bit_length() - 1)
    return np.array(colours, int)


def _if_indices(x: Array) -> np.ndarray | None:
    """The pattern is made for the values of index arrays, unless those follow from floats."""
    if type_of(x).dtype.kind not in "iu" or not shape_of(x):
        return None
    if any(own.type.is_inexact for own in ancestry([x], lambda own: own.type.is_inexact)):
        return None
    return ArrayTracer(x).concrete("a sparse Jacobian's pattern", "Pass plain index arrays.")


def sparse_jacobian(function: Callable[[Array], list[Array]], x: Array) -> tuple[Pattern, Array]:
    """For a function with one result: the pattern, in row-major order, and the entries."""
    graph, captured = stage("function", function, [Value(type_of(x))])
    for size in (size for own in (*graph.inputs, *graph.outputs) for size in own.type.shape):
        guards.concrete(size)
    graph = prune(with_selections(graph), [True])[0]
    found = dependence(graph, [*map(_if_indices, captured)]).tocoo()
    pattern, result = Pattern(found.shape, found.row, found.col), graph.outputs[0]
    longest = [np.bincount(own, minlength=1).max() for own in (pattern.rows, pattern.columns)]
    is_forward = longest[0] <= longest[1]
    own, seeds = (pattern, x) if is_forward else (pattern.T, result)
    if float(min(longest)) * max(pattern.shape) > MOST_ENTRIES:
        cause = "this Jacobian has both a long row and a long column, so colouring saves nothing."
        raise beyond_limit(cause, "Differentiate by the unknowns that are in every row separately.")
    colours, run = colours_of(own), lambda x: replay(graph, [x, *captured])
    count = int(colours.max(initial=0)) + 1
    shape = count, len(colours)
    is_chosen = equal(spread(np.arange(count), (1,), shape), spread(colours, (0,), shape))
    directions = reshaped(as_dtype(is_chosen, type_of(seeds).dtype), (count, *shape_of(seeds)))
    pullback: Any = None if is_forward else linearize(run, [x])[1]

    def product(direction: Array) -> list[Array]:
        if is_forward:
            return [or_zeros(push_forward(run, [x], [seeded(direction)])[1][0], result)]
        return [or_zeros(pullback([seeded(direction)])[0], x)]

    (products,) = all_batched(*map_over(product, [directions], [True]), count)
    places = colours[own.columns] * own.shape[0] + own.rows
    return pattern, gather(reshaped(products, (count * own.shape[0],)), places)
