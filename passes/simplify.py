"""Algebraic simplification that keeps NaN, infinity, the sign of zero and the dtype.

So `x * 1` goes, but `x * 0`, `x - x` and `x + 0.0` stay. Work also moves ahead of broadcasts:

    %1: f32[n,64] = broadcast %0               %1: f32[64]   = exp %0
    %2: f32[n,64] = exp %1             →       %2: f32[n,64] = broadcast %1
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.control.cond import cond
from nbtrace.control.repeat import LOOPS, sized
from nbtrace.ir import Builder, Graph, Node, Value, literal, match, rewrite
from nbtrace.ir.graph import Op
from nbtrace.ops import elementwise as ew
from nbtrace.ops.nested_parts import just_written, written_back
from nbtrace.ops.products import matmul
from nbtrace.ops.reductions import broadcast, max_, min_, prod, with_rank, without
from nbtrace.ops.shapes import reshape, transpose
from nbtrace.ops.sizes import resize, stow, unstow
from nbtrace.ops.slicing import concatenate, pad, pad_place, roll, slice_, update
from nbtrace.ops.sources import full
from nbtrace.passes.constant_folding import fold
from nbtrace.passes.cotangent_sums import is_cotangent_sum
from nbtrace.passes.pass_through import constant_carries, unchanged_results
from nbtrace.passes.statements import is_free

# Each multiplication adds half a unit of rounding error; up to here that stays within pow's own.
HIGHEST_EXPANDED_POWER = 6

# More parts than this are joined in stages, since one op cannot be cut into several kernels.
MOST_PARTS = 16

# What fits the left side is the value named "x".
_IDENTITIES: list[tuple[Any, ...]] = [
    ("multiply", "x", 1),
    ("multiply", 1, "x"),
    ("divide", "x", 1),
    ("power", "x", 1),
    ("negative", ("negative", "x")),
    ("invert", ("invert", "x")),
    ("copy", "x"),
    ("where", True, "x", "y"),
    ("where", False, "y", "x"),
    ("where", "c", "x", "x"),
]


def simplify(graph: Graph) -> Graph:
    return rewrite(graph, simplify_node)


def simplify_node(builder: Builder, node: Node) -> Any:
    """The rule that the pass applies to each node."""
    if node.op in (*LOOPS, cond, sized):
        return (constant_carries if node.op in LOOPS else unchanged_results)(builder, node)
    is_complex = isinstance(node.op, ew.Elementwise) and node.result.type.is_complex
    if is_complex:  # even `z * 1` changes infinities and the signs of zeros
        return fold(builder, node) or _before_broadcast(builder, node)
    for rule in (fold, *_RULES.get(node.op, ())):
        if (replacement := rule(builder, node)) is not None:
            return replacement
    if isinstance(node.op, ew.Elementwise):
        return _identity(node) or _before_broadcast(builder, node)
    return None


def _made_by(value: Value, op: Op) -> Node | None:
    return value.node if value.node and value.node.op is op else None


def _identity(node: Node) -> Value | None:
    patterns = (pattern for pattern in _IDENTITIES if pattern[0] == node.op.name)
    return next((found["x"] for p in patterns if (found := match(node.result, p))), None)


def _unchanged(builder: Builder, node: Node) -> Value | None:
    """For ops that change nothing if they keep the type."""
    return node.operands[0] if node.operands[0].type == node.result.type else None


def _before_broadcast(builder: Builder, node: Node) -> Value | None:
    shape = node.result.type.shape
    sources = [
        v.node.operands[0] if v.node and v.node.op is broadcast else v for v in node.operands
    ]
    varying = [source.type.shape for source in sources if literal(source) is None]
    rank = max(map(len, varying), default=0)
    smaller = tuple(
        shape[axis] if any(len(s) >= -axis and s[axis] != 1 for s in varying) else 1
        for axis in range(-rank, 0)
    )
    if smaller == shape:
        return None
    operands = [
        builder.emit(broadcast, source, shape=smaller)
        if literal(source) is None
        else builder.emit(full, value=literal(source), shape=smaller)
        for source in sources
    ]
    return builder.emit(broadcast, builder.emit(node.op, *operands, **node.attrs), shape=shape)


def _add_zero(builder: Builder, node: Node) -> Value | None:
    """Among floats only x + -0.0 and x - 0.0 are always x. A gradient's zeros have no set sign."""
    x, y = node.operands
    for kept, other in [(x, y), (y, x)] if node.op is ew.add else [(x, y)]:
        zero, has_sign = literal(other), kept.type.is_float and not is_cotangent_sum(node)
        if zero == 0 and (not has_sign or np.signbit(zero) == (node.op is ew.add)):
            return kept
    return None


def _add_negative(builder: Builder, node: Node) -> Value | None:
    for pattern, op in [
        (("add", "x", ("negative", "y")), ew.subtract),
        (("add", ("negative", "y"), "x"), ew.subtract),
        (("subtract", "x", ("negative", "y")), ew.add),
    ]:
        if found := match(node.result, pattern):
            return builder.emit(op, found["x"], found["y"])
    return None


def _add_pads(builder: Builder, node: Node) -> Value | None:
    x, y = (_made_by(operand, pad) for operand in node.operands)
    if x and y and pad_place(x) == pad_place(y):
        return builder.emit(pad, builder.emit(node.op, *x.operands, *y.operands), **x.attrs)
    return None


def _and_false(builder: Builder, node: Node) -> Value | None:
    return next((operand for operand in node.operands if literal(operand) == 0), None)


def _divide_by_power_of_two(builder: Builder, node: Node) -> Value | None:
    x, divisor = node.operands[0], literal(node.operands[1])
    if divisor is None or abs(np.frexp(divisor)[0]) != 0.5 or abs(np.frexp(divisor)[1]) > 100:
        return None
    return builder.emit(ew.multiply, x, builder.emit(full, value=1 / divisor, shape=x.type.shape))


def _small_power(builder: Builder, node: Node) -> Value | None:
    x, exponent = node.operands[0], literal(node.operands[1])
    if exponent is None or exponent not in range(-1, HIGHEST_EXPANDED_POWER + 1):
        return None
    if exponent <= 0:
        one = builder.emit(full, value=x.type.dtype.type(1), shape=x.type.shape)
        return (
            one if exponent == 0 else builder.emit(ew.divide, one, x) if x.type.is_float else None
        )
    result = x
    for bit in bin(int(exponent))[3:]:
        result = builder.emit(ew.multiply, result, result)
        result = builder.emit(ew.multiply, result, x) if bit == "1" else result
    return result


def _square_of_hypot(builder: Builder, node: Node) -> Value | None:
    """As in `abs(z) ** 2`. An infinite side makes it infinite, even if the other is NaN."""
    inner = _made_by(node.operands[0], ew.hypot)
    if not inner or node.operands[0] is not node.operands[-1]:
        return None
    x, y = (builder.emit(ew.multiply, side, side) for side in inner.operands)
    infinity = builder.emit(full, value=x.type.dtype.type(np.inf), shape=x.type.shape)
    is_infinite = builder.emit(ew.bitwise_or, *(builder.emit(ew.isinf, s) for s in inner.operands))
    is_hidden = builder.emit(
        ew.bitwise_and, is_infinite, builder.emit(ew.isnan, total := builder.emit(ew.add, x, y))
    )
    return builder.emit(ew.where, is_hidden, infinity, total)


def _merge_with_same(builder: Builder, node: Node) -> Value | None:
    """Of two reshapes or two broadcasts, only the second matters."""
    inner = _made_by(node.operands[0], node.op)
    return builder.emit(node.op, *inner.operands, **node.attrs) if inner else None


def _reshape_of_broadcast(builder: Builder, node: Node) -> Value | None:
    """Keep the broadcast outermost, where `_before_broadcast` finds it."""
    inner, shape = _made_by(node.operands[0], broadcast), node.result.type.shape
    if not inner:
        return None
    (source,), before = inner.operands, inner.result.type.shape
    if source.type.size == 1:
        return builder.emit(broadcast, builder.emit(reshape, source, shape=()), shape=shape)
    if [size for size in before if size != 1] != [size for size in shape if size != 1]:
        return None
    padded = with_rank(source.type.shape, len(before))
    sizes = (own for own, size in zip(padded, before, strict=True) if size != 1)
    smaller = tuple(1 if size == 1 else next(sizes) for size in shape)
    return builder.emit(broadcast, builder.emit(reshape, source, shape=smaller), shape=shape)


def _reshape_of_formula(builder: Builder, node: Node) -> Value | None:
    """Operands that were reshaped, for a result that is reshaped back."""
    made, shape = node.operands[0].node, node.result.type.shape
    if not (made and isinstance(made.op, ew.Elementwise) and made.op.is_cheap):
        return None
    inner = [_made_by(x, reshape) for x in made.operands]
    sources = [x.operands[0] for x in inner if x and x.operands[0].type.shape == shape]
    return builder.emit(made.op, *sources, **made.attrs) if len(sources) == len(inner) else None


def _resize_of_formula(builder: Builder, node: Node) -> Value | None:
    """Under the name that its readers have for its size, a formula can share their loop."""
    made = node.operands[0].node
    if not (made and isinstance(made.op, ew.Elementwise) and made.op.is_cheap):
        return None
    if not all(is_free(x.node) for x in made.operands if x.node):
        return None
    operands = (builder.emit(resize, x, **node.attrs) for x in made.operands)
    return builder.emit(made.op, *operands, **made.attrs)


def _transpose(builder: Builder, node: Node) -> Value | None:
    (x,), axes = node.operands, node.attrs["axes"]
    if list(axes) == sorted(axes):
        return x
    if inner := _made_by(x, transpose):
        composed = tuple(inner.attrs["axes"][axis] for axis in axes)
        return builder.emit(transpose, *inner.operands, axes=composed)
    if (outer := _made_by(x, matmul)) and not any(outer.attrs.values()):
        left, right = outer.operands  # an outer product is as quickly made the other way round
        if axes == (*range(len(left.type.shape), len(axes)), *range(len(left.type.shape))):
            return builder.emit(matmul, right, left, **outer.attrs)
    return None


def _whole_slice(builder: Builder, node: Node) -> Value | None:
    return _unchanged(builder, node) if set(node.attrs["steps"]) <= {1} else None


def _taken_out_again(builder: Builder, node: Node) -> Value | None:
    inner = _made_by(node.operands[0], stow)
    return inner.operands[0] if inner and inner.operands[0].type == node.result.type else None


def _whole_roll(builder: Builder, node: Node) -> Value | None:
    (x,) = node.operands
    return x if node.attrs["shift"] in (0, x.type.shape[node.attrs["axis"]]) else None


def _single_part(builder: Builder, node: Node) -> Value | None:
    return node.operands[0] if len(node.operands) == 1 else None


def _many_parts(builder: Builder, node: Node) -> Value | None:
    if len(node.operands) <= MOST_PARTS:
        return None
    runs = (node.operands[i : i + MOST_PARTS] for i in range(0, len(node.operands), MOST_PARTS))
    return builder.emit(
        concatenate, *[builder.emit(concatenate, *run, **node.attrs) for run in runs], **node.attrs
    )


def _reduce_nothing(builder: Builder, node: Node) -> Value | None:
    (x,), axes = node.operands, node.attrs["axes"]
    if all(x.type.shape[axis] == 1 for axis in axes):
        return builder.emit(reshape, x, shape=without(x.type.shape, axes))
    return None


_RULES: dict[Op, tuple[Callable[[Builder, Node], Value | None], ...]] = {
    ew.add: (_add_zero, _add_negative, _add_pads),
    ew.subtract: (_add_zero, _add_negative),
    ew.divide: (_divide_by_power_of_two,),
    ew.power: (_small_power,),
    ew.square: (_square_of_hypot,),
    ew.multiply: (_square_of_hypot,),
    ew.bitwise_and: (_and_false,),
    ew.cast: (_unchanged,),
    reshape: (_unchanged, _merge_with_same, _reshape_of_broadcast, _reshape_of_formula),
    broadcast: (_unchanged, _merge_with_same),
    transpose: (_transpose,),
    slice_: (_whole_slice, just_written),
    pad: (_whole_slice,),
    update: (written_back,),
    resize: (_unchanged, _merge_with_same, _resize_of_formula),
    unstow: (_taken_out_again,),
    roll: (_whole_roll,),
    concatenate: (_single_part, _many_parts),
    **dict.fromkeys((prod, max_, min_), (_reduce_nothing,)),  # not sum: it turns -0.0 into 0.0
}
