"""Read a large argument where it lies, whatever its strides. A small one is quicker to copy.

The program gets all the memory from the array's lowest element to its highest, and views that.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.ir import Builder, Graph, Value, dims
from nbtrace.ir.dims import Variable
from nbtrace.ops.memory import strided

LEAST_BYTES = 256 * 1024

# A stride of up to so many elements is compiled in. A longer one is a symbol, with its sign known.
SHORT = 4

Layout = tuple[int, ...]  # strides in elements, cut off just beyond `SHORT`


class Span(NamedTuple):
    """Where an array's elements are in its stretch of memory, in elements or as symbols."""

    length: Any
    offset: Any
    strides: tuple[Any, ...]


def span_of(array: np.ndarray) -> Span | None:
    """None if the array is dense, or if its elements are not whole steps apart."""
    if array.flags.c_contiguous or any(stride % array.itemsize for stride in array.strides):
        return None
    axes = zip(array.strides, array.shape, strict=True)
    strides = tuple(stride // array.itemsize * (size > 1) for stride, size in axes)
    reaches = [stride * (size - 1) for stride, size in zip(strides, array.shape, strict=True)]
    return Span(1 + sum(map(abs, reaches)), -sum(min(x, 0) for x in reaches), strides)


def layout_of(span: Span) -> Layout:
    return tuple(max(-SHORT - 1, min(x, SHORT + 1)) for x in span.strides)


def flattened(array: np.ndarray, span: Span) -> np.ndarray:
    ascending = array[tuple(slice(None, None, -1 if x < 0 else 1) for x in array.strides)]
    return np.lib.stride_tricks.as_strided(ascending, [span.length], [array.itemsize])


def on_spans(graph: Graph, layouts: Sequence[tuple[int, Layout]]) -> tuple[Graph, list[Span]]:
    """The graph for flattened inputs at some positions, and the symbols of each."""
    builder, inputs, views, spans = Builder(), list(graph.inputs), {}, []
    for position, layout in layouts:
        old, sizes = inputs[position], [*map(dims.estimate, inputs[position].type.shape)]
        strides = tuple(
            x if abs(x) <= SHORT else x // abs(x) * dims.symbol("stride", SHORT + 1, max(sizes))
            for x in layout
        )
        offset = dims.symbol("offset") if min(layout) < 0 else 0
        spans.append(Span(dims.symbol("span", 2, dims.estimate(old.type.size)), offset, strides))
        inputs[position] = flat = Value(old.type.with_shape((spans[-1].length,)), name=old.name)
        views[old] = builder.emit(
            strided, flat, offset=offset, strides=strides, shape=old.type.shape
        )
    builder.replay(graph.nodes, views)
    return Graph(graph.name, inputs, builder.nodes, [views.get(x, x) for x in graph.outputs]), spans


def sizes_of(symbolic: Span, actual: Span) -> Mapping[Variable, int]:
    pairs = zip((*symbolic[:2], *symbolic.strides), (*actual[:2], *actual.strides), strict=True)
    return {x: abs(size) for dim, size in pairs for x in dims.symbols(dim)}
