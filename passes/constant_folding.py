"""Compute at compile time what does not depend on the inputs.

%0 = full 2.0                     %2 = full 6.0
%1 = full 3.0            →
%2 = multiply %0, %1
"""

from collections.abc import Sequence

import numpy as np

from nbtrace.core.primitive import primitive_of
from nbtrace.core.rules import View
from nbtrace.ir import Builder, Graph, Node, Value, literal, rewrite
from nbtrace.ir.sizes import attribute_symbols
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.shapes import barrier
from nbtrace.ops.slicing import roll
from nbtrace.ops.sources import constant, full

# A result may be this large even if its operands are smaller. Beyond that, loading it would cost
# more than computing it in a kernel.
MOST_ELEMENTS = 4096


def constant_folding(graph: Graph) -> Graph:
    return rewrite(graph, fold)


def fold(builder: Builder, node: Node) -> Value | Sequence[Value] | None:
    primitive = primitive_of(node.op)
    if not node.operands or primitive.lowering is None or primitive is barrier:
        return None
    shape = node.result.type.shape
    is_view = isinstance(primitive.lowering, View)
    only_moves = is_view or primitive is roll
    fills = [literal(operand) for operand in node.operands]
    if all(fill is not None for fill in fills) and (
        only_moves or isinstance(primitive, Elementwise)
    ):
        with np.errstate(all="ignore"):
            value = fills[0] if only_moves else primitive.compute(fills, node.attrs)[0][()]
        return builder.emit(full, value=value, shape=shape)
    arrays = [_known(operand) for operand in node.operands]
    known = [array for array in arrays if array is not None]
    size = node.result.type.size
    if len(known) < len(arrays) or not isinstance(size, int) or _is_symbolic(node):
        return None
    stored = [array.size for array in known if any(array.strides)]
    if size > max([MOST_ELEMENTS, *([] if is_view else stored)]):
        return None
    try:
        with np.errstate(all="ignore"):
            (result,) = primitive.compute(known, node.attrs)
    except (IndexError, ArithmeticError, ValueError):
        return None  # A failing check raises when the program reaches it, if it ever does.
    if result.size == 1:
        return builder.emit(full, value=result.flat[0], shape=shape)
    return builder.emit(constant, value=np.array(result, order="C"))


def _is_symbolic(node: Node) -> bool:
    return bool(attribute_symbols(tuple(node.attrs.values())))


def _known(value: Value) -> np.ndarray | None:
    node = value.node
    if node is None or node.op not in (constant, full) or _is_symbolic(node):
        return None
    return primitive_of(node.op).compute([], node.attrs)[0]
