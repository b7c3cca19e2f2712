"""Where the operands of a matrix product lie, as strides along its four groups of axes."""

from typing import NamedTuple

from nbtrace.ir import Node, dims
from nbtrace.ir.dims import Dim, Shape

# The operands, as positions in an `Axis`.
LEFT, RIGHT = 1, 2


class Axis(NamedTuple):
    extent: Dim
    left_stride: Dim
    right_stride: Dim


class Layout(NamedTuple):
    left_start: Dim
    right_start: Dim
    batch: list[Axis]
    rows: list[Axis]
    columns: list[Axis]
    depth: list[Axis]

    @property
    def sizes(self) -> Shape:
        return tuple(dims.product(axis.extent for axis in group) for group in self[2:])


def layout_of(product: Node) -> Layout:
    """The strides of each group's axes, with neighbours merged where both operands allow."""
    left, right = (
        dims.flat_index(product.attrs[side], operand.type.shape)
        for side, operand in zip(("left", "right"), product.operands, strict=False)
    )
    groups = []
    for symbols, extents in zip(product.attrs["axes"], product.attrs["extents"], strict=True):
        axes: list[Axis] = []
        for symbol, extent in zip(symbols, extents, strict=True):
            a, b = (dims.stride(address, dims.variable(symbol)) for address in (left, right))
            assert a is not None and b is not None, "explicit_copies keeps addresses linear"
            if axes and axes[-1][1:] == (a * extent, b * extent):
                axes[-1] = Axis(axes[-1].extent * extent, a, b)
            elif extent != 1:
                axes.append(Axis(extent, a, b))
        groups.append(axes)
    origin = dict.fromkeys(dims.symbols(*sum(product.attrs["axes"], ())), 0)
    return Layout(dims.substitute(left, origin), dims.substitute(right, origin), *groups)


def offset(axes: list[Axis], side: int, position: Dim) -> Dim:
    """How far into an operand a position along a group of axes is."""
    index = dims.unravel(position, tuple(axis.extent for axis in axes))
    return dims.total(entry * axis[side] for entry, axis in zip(index, axes, strict=True))
