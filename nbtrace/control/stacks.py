"""Stack values whose sizes differ from step to step, for a loop's backward, and read them back."""

import math

from nbtrace.core.primitive import Array, shape_of
from nbtrace.ir import Builder, Graph, bounds, dims
from nbtrace.ir.dims import Expr, Shape
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sizes import pack, rooms_for, stow, stowing
from nbtrace.ops.slicing import pad, slice_, sliced

# A row of so many elements is not filled up with zeros.
LONG_ROW = 64


def with_equal_rows(body: Graph, index: Expr | None, is_counted: bool) -> Graph:
    """The rows of a stack are alike, so an output whose size follows the index is given room."""
    builder, outputs = Builder(), list(body.outputs)
    for position, output in enumerate(outputs):
        shape = output.type.shape
        if index is not None and any(rooms := rooms_for(shape, index.symbols)):
            builder.location = output.node.location if output.node else None
            if is_counted:
                most = tuple(dims.maximum(bounds.highest(size), 0) for size in shape)
                # Nothing reads the rest of the row. Zeros there give it a fixed size, at a cost.
                is_long = dims.estimate(dims.product(most)) >= LONG_ROW
                op, place = (stow, {}) if is_long else (pad, _corner(shape))
                if is_long and len(shape) > 1 and any(rooms[1:]) and shape[0] != 1:
                    op, most = pack, (dims.product(most),)
                outputs[position] = builder.emit(op, output, **place, shape=most)
            else:
                outputs[position] = builder.emit(stow, output, **stowing(shape, rooms))
    return body.replace(nodes=[*body.nodes, *builder.nodes], outputs=outputs)


def row_elements(shape: Shape) -> int:
    """How many a step writes to its row in the mean. A short row is always written whole."""
    most, least = (
        math.prod(max(dims.estimate(end(size)), 0) for size in shape)
        for end in (bounds.highest, bounds.lowest)
    )
    return (most + least) // 2 if most >= LONG_ROW else most


def _corner(shape: Shape) -> dict[str, Shape]:
    return {"starts": (0,) * len(shape), "steps": (1,) * len(shape)}


def from_row(x: Array, shape: Shape) -> Array:
    """What `with_equal_rows` has given room."""
    if len(shape_of(x)) < len(shape):
        return reshaped(sliced(x, 0, 0, dims.product(shape)), shape)
    return x if shape_of(x) == shape else slice_(x, **_corner(shape), shape=shape)
