"""`while`, which runs a body until its first carry is false, and `sized`, for its derivative.

A `while` has the operands, the body and the `index` of a `scan` that slices nothing. It stacks the
body's further outputs in `length` rows, the size of its `room`. So the forward keeps and counts its
steps, and the backward is a `scan` of that many. That runs inside a `sized` region, which binds a
symbol to a value as `bind_size` does, and which a batch can take one entry at a time.
"""

import itertools
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nbtrace.autodiff.batching import all_batched, batch_size
from nbtrace.autodiff.forward import push_region, with_tangents
from nbtrace.autodiff.joint import has_branch, influenced_outputs
from nbtrace.autodiff.masks import PARTS, Masked, packed, unpacked
from nbtrace.autodiff.reverse import linearize_some, spread
from nbtrace.control.scan import (
    LoopDerivative,
    batch_region,
    batched_body,
    each_in_turn,
    is_better_in_turn,
    push_loop,
    scan,
    split,
    swapped,
)
from nbtrace.core.primitive import Array, Primitive, Sample, shape_of, type_of
from nbtrace.core.rooms import FIRST_OUTER_ROOM, FIRST_ROOM, Room, present_sizes
from nbtrace.core.rules import Batching, Custom, Linearized, Mapped, Pushed
from nbtrace.core.staging import evaluate_graph, replay, stage, stage_like
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.graph import Graph, Value
from nbtrace.ir.loops import require
from nbtrace.ir.rewriting import at_step, substitute_sizes
from nbtrace.ir.types import BOOL, INDEX, Type
from nbtrace.ops.elementwise import add, less, multiply, sin
from nbtrace.ops.fused import body_type
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.sizes import unstow
from nbtrace.ops.sources import filled

# while


def _while_type(*operands: Type, body: Graph, carries: int, **loop: Any) -> list[Type]:
    final, rows = split(body_type(*operands, body=body), carries)
    require(final == list(operands[:carries]), "a carry changes its type")
    require(operands[0] == Type(BOOL), "the first carry must be one bool")
    return final + [row.with_shape((loop["length"], *row.shape)) for row in rows]


def _while(
    *operands: np.ndarray, body: Graph, carries: int, index: Expr | None = None, **loop: Any
) -> list[np.ndarray]:
    carry, constants = split(operands, carries)
    types: list[Any] = [row.type for row in body.outputs[carries:]]
    stacks = [np.zeros((loop["length"], *type.shape), type.dtype) for type in types]
    steps = itertools.count()
    while carry[0]:
        if (step := next(steps)) == loop.get("length"):
            raise loop["room"].outgrown(step + 1)
        outputs = evaluate_graph(at_step(body, index, step), [*carry, *constants])
        carry, rows = split(outputs, carries)
        for stack, row in zip(stacks, rows, strict=True):
            stack[step] = row
    return carry + stacks


def counted_while(
    operands: Sequence[Array], *, body: Graph, carries: int, **loop: Any
) -> tuple[list[Array], Array]:
    """The results of a `while` that may stack something, and the number of its steps."""

    def counting(*values: Array) -> list[Array]:
        carry, (count,), constants = split(values, carries, 1)
        carry, rows = split(replay(body, carry + constants), carries)
        return [*carry, add(count, filled(Type(INDEX), 1)), *rows]

    values = [*operands[:carries], filled(Type(INDEX), 0), *operands[carries:]]
    is_outer = present_sizes(dims.symbols(*(x.type.size for x in body.outputs[carries:])))
    room = Room(first=FIRST_OUTER_ROOM if is_outer else FIRST_ROOM)
    loop = {"length": dims.from_variable(room), "room": room} | loop
    counted = stage_like(body.name, counting, values)
    results = while_(*values, body=counted, carries=carries + 1, **loop)
    return [*results[:carries], *results[carries + 1 :]], results[carries]


def first_rows(stack: Array, count: Dim) -> Array:
    return unstow(stack, shape=(count, *shape_of(stack)[1:]))


def _linearize_while(
    operands: Sequence[Array], needed: Sequence[bool], *, body: Graph, carries: int, **loop: Any
) -> Linearized:
    own = LoopDerivative(body, needed, carries, 0, None, loop.get("index"))
    outputs, steps = counted_while(operands, body=own.forward, carries=carries, **loop)
    own.note_rooms(outputs)
    results, stacks = split(outputs, len(body.outputs))

    def pullback(cotangents: Sequence[Masked | None]) -> Sequence[Masked | None]:
        length, present = dims.symbol("steps"), [x is not None for x in cotangents]
        given = packed(filter(None, cotangents), compress(results, present))
        reached: list[bool] = []

        def backward(*values: Array) -> list[Array]:
            kept, parts = split(values, len(stacks))
            first = PARTS * sum(present[:carries])
            parts[first:] = [first_rows(x, length) if shape_of(x) else x for x in parts[first:]]
            kept, arriving = [first_rows(x, length) for x in kept], spread(unpacked(parts), present)
            gradients = own.pull_back(operands, kept, arriving, length, reverse=False)
            reached.extend(gradient is not None for gradient in gradients)
            return packed(filter(None, gradients), compress(operands, reached))

        inputs = [Value(type_of(x)) for x in (*stacks, *given)]
        graph, captured = stage(f"{body.name}_backward", backward, inputs)
        pulled = sized(steps, *stacks, *given, *captured, symbol=length, body=graph)
        return spread(unpacked(pulled), reached)

    return Linearized(results, pullback, own.varies, has_branch=True)


def _push_while(
    operands: Sequence[Array],
    tangents: Sequence[Masked | None],
    *,
    body: Graph,
    carries: int,
    **steps: Any,
) -> Pushed:
    def loop(*values: Array, body: Graph, carries: int, slices: int) -> list[Array]:
        return while_(*values, body=body, carries=carries, **steps)

    return push_loop(loop, operands, tangents, body, carries, 0)


def _batch_while(
    flags: Sequence[bool], *operands: Array, body: Graph, carries: int, **steps: Any
) -> Mapped:
    """Entries that may stop at different steps run one after another."""
    size = batch_size(operands, flags)
    batched, wanted, has_axis = batched_body(body, carries, flags, size)
    if has_axis[0] or is_better_in_turn(body, batched, wanted):
        return each_in_turn(while_, operands, flags, {"body": body, "carries": carries, **steps})
    values = all_batched(operands, flags, size, wanted)
    final, stacks = split(while_(*values, body=batched, carries=carries, **steps), carries)
    return [*final, *map(swapped, stacks, has_axis[carries:])], has_axis


def _while_samples(rng: Generator) -> Iterator[Sample]:
    def step(go: Array, total: Array, x: Array, increment: Array, weight: Array) -> list[Array]:
        total = add(total, increment)
        return [less(total, filled(type_of(total), 2)), total, sin(multiply(x, weight))]

    for go, width in [(True, 2), (True, 21), (False, 3)]:
        operands = [np.array(go), np.array(0.1), draw(rng, width), np.array(0.7), draw(rng, width)]
        yield operands, {"body": stage_like("step", step, operands), "carries": 3}


while_: Primitive = Primitive(
    "while",
    binds=("index",),
    infer=_while_type,
    evaluate=_while,
    derivative=Custom(_linearize_while, _push_while, takes_masks=True),
    batching=Batching(_batch_while, selective=True, mixed=True),
    samples=_while_samples,
    variadic=True,
)

LOOPS = (scan, while_)

# sized


def _sized_type(count: Type, *operands: Type, symbol: Expr, body: Graph, **_: Any) -> list[Type]:
    results = body_type(*operands, body=body)
    sizes = dims.symbols(*(size for type in results for size in type.shape))
    require(
        count == Type(INDEX) and dims.variable(symbol) not in sizes, "the size must stay inside"
    )
    return results


def _sized(
    count: np.ndarray, *operands: np.ndarray, symbol: Expr, body: Graph, **_: Any
) -> list[np.ndarray]:
    return evaluate_graph(substitute_sizes(body, {dims.variable(symbol): int(count)}), operands)


def _pull_through(
    count: Array,
    operands: Sequence[Array],
    needed: Sequence[bool],
    cotangents: Sequence[Masked | None],
    *,
    symbol: Expr,
    body: Graph,
) -> list[Masked | None]:
    """Nothing of that size can leave the region, so the backward runs the body again."""
    present = [cotangent is not None for cotangent in cotangents]
    reached: list[bool] = []

    def backward(*values: Array) -> list[Array]:
        inputs, given = split(values, len(operands))
        gradients = linearize_some(lambda xs: replay(body, xs), inputs, needed)[1](
            spread(unpacked(given), present)
        )
        reached.extend(gradient is not None for gradient in gradients)
        return packed(filter(None, gradients), compress(inputs, reached))

    values = [*operands, *packed(filter(None, cotangents), compress(body.outputs, present))]
    graph = stage_like(f"{body.name}_backward", backward, values)
    return spread(unpacked(sized(count, *values, symbol=symbol, body=graph)), reached)


def _linearize_sized(operands: Sequence[Array], needed: Sequence[bool], **attrs: Any) -> Linearized:
    count, *rest = operands
    return Linearized(
        sized(*operands, **attrs),
        lambda cotangents: [None, *_pull_through(count, rest, needed[1:], cotangents, **attrs)],
        influenced_outputs(attrs["body"], needed[1:]),
        has_branch=has_branch(attrs["body"]),
    )


def _push_sized(
    operands: Sequence[Array], tangents: Sequence[Masked | None], *, symbol: Expr, body: Graph
) -> Pushed:
    given = [tangent is not None for tangent in tangents[1:]]
    varies = influenced_outputs(body, given)

    def bind_region(values: list[Array]) -> list[Array]:
        graph = stage_like(body.name, with_tangents(body, given, varies), values)
        return sized(operands[0], *values, symbol=symbol, body=graph)

    return push_region(bind_region, operands[1:], tangents[1:], varies)


def _batch_sized(flags: Sequence[bool], *operands: Array, symbol: Expr, body: Graph) -> Mapped:
    if flags[0]:
        return each_in_turn(sized, operands, flags, {"symbol": symbol, "body": body})
    graph, has_axis = batch_region(body, flags[1:], batch_size(operands, flags))
    return sized(*operands, symbol=symbol, body=graph), has_axis


def _sized_samples(rng: Generator) -> Iterator[Sample]:
    symbol, x = dims.symbol("steps"), draw(rng, 21)
    step, _ = stage("step", lambda x: [sin(x)], [Value(type_of(x))])
    loop = {"body": step, "carries": 1, "slices": 0, "length": symbol, "reverse": False}
    body = stage_like("repeat", lambda x: scan(x, **loop), [x])
    for count in (3, 0):
        yield [np.array(count), x], {"symbol": symbol, "body": body}


# Runs its body once, with `symbol` equal to the first operand, which must not be negative.
sized: Primitive = Primitive(
    "sized",
    binds=("symbol",),
    infer=_sized_type,
    evaluate=_sized,
    derivative=Custom(_linearize_sized, _push_sized, takes_masks=True),
    batching=Batching(_batch_sized, selective=True, mixed=True),
    samples=_sized_samples,
    variadic=True,
)
