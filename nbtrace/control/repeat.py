"""`while`, which runs a body until its first carry is false, and `sized`, for its derivative.

A `while` has the operands, the body and the `index` of a `scan` that reads and stacks nothing. Its
backward needs stacks of a length that is known only at run time. So the forward counts its steps,
and the backward differentiates a `scan` of that length, inside a `sized` region, which binds a
symbol to a value.
"""

import itertools
from collections.abc import Iterator, Sequence
from itertools import compress
from typing import Any

import numpy as np

from nbtrace.autodiff.batching import all_batched, batch_graph, batch_size
from nbtrace.autodiff.forward import push_region, with_tangents
from nbtrace.autodiff.joint import has_branch, influenced_outputs
from nbtrace.autodiff.masks import Masked, packed, unpacked
from nbtrace.autodiff.reverse import linearize_some, spread
from nbtrace.control.scan import (
    batched_body,
    each_in_turn,
    push_loop,
    scan,
    split,
    varying_carries,
)
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, Primitive, Sample, type_of
from nbtrace.core.rules import Batching, Custom, Linearized, Mapped, Pushed
from nbtrace.core.staging import evaluate_graph, replay, stage, stage_like
from nbtrace.ir import dims
from nbtrace.ir.dims import Expr
from nbtrace.ir.graph import Graph, Value
from nbtrace.ir.loops import require
from nbtrace.ir.rewriting import at_step, rewrite, substitute_sizes
from nbtrace.ir.types import BOOL, INDEX, Type
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import add, less, multiply, sin
from nbtrace.ops.fused import body_type
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.sources import filled

# while


def _while_type(*operands: Type, body: Graph, carries: int, **_: Any) -> list[Type]:
    final = body_type(*operands, body=body)
    require(final == list(operands[:carries]), "a carry changes its type")
    require(operands[0] == Type(BOOL), "the first carry must be one bool")
    return final


def _while(
    *operands: np.ndarray, body: Graph, carries: int, index: Expr | None = None, **_: Any
) -> list[np.ndarray]:
    (carry, constants), steps = split(operands, carries), itertools.count()
    while carry[0]:
        carry = evaluate_graph(at_step(body, index, next(steps)), [*carry, *constants])
    return carry


def _repeatable(body: Graph) -> Graph:
    """The body without its prints."""
    if call := next((n for n in body.walk() if n.op is host_call and n.results), None):
        cause = f"a gradient runs a while_loop again, but {call.attrs['name']} cannot be repeated."
        raise unsupported(cause, "Use scan, or fori_loop with bounds that are Python ints.")
    return rewrite(body, lambda builder, node: () if node.op is host_call else None)


def _linearize_while(
    operands: Sequence[Array], needed: Sequence[bool], *, body: Graph, carries: int, **indexed: Expr
) -> Linearized:
    def counting(*values: Array) -> list[Array]:
        carry, (count,), constants = split(values, carries, 1)
        return [*replay(body, carry + constants), add(count, filled(Type(INDEX), 1))]

    initial, constants = split(operands, carries)
    values = [*initial, filled(Type(INDEX), 0), *constants]
    counted = stage_like(body.name, counting, values)
    *results, steps = while_(*values, body=counted, carries=carries + 1, **indexed)

    def pullback(cotangents: Sequence[Masked | None]) -> Sequence[Masked | None]:
        length, step = dims.symbol("steps"), _repeatable(body)
        loop = {"carries": carries, "slices": 0, "length": length, "reverse": False, **indexed}
        again = stage_like(body.name, lambda *xs: scan(*xs, body=step, **loop), operands)
        return _pull_through(steps, operands, needed, cotangents, symbol=length, body=again)

    return Linearized(results, pullback, varying_carries(body, carries, needed), has_branch=True)


def _push_while(
    operands: Sequence[Array],
    tangents: Sequence[Masked | None],
    *,
    body: Graph,
    carries: int,
    **indexed: Expr,
) -> Pushed:
    def loop(*values: Array, body: Graph, carries: int, slices: int) -> list[Array]:
        return while_(*values, body=body, carries=carries, **indexed)

    return push_loop(loop, operands, tangents, body, carries, 0)


def _batch_while(
    flags: Sequence[bool], *operands: Array, body: Graph, carries: int, **indexed: Expr
) -> Mapped:
    """Entries that may stop at different steps run one after another."""
    size = batch_size(operands, flags)
    batched, wanted, has_axis = batched_body(body, carries, flags, size)
    if has_axis[0]:
        return each_in_turn(while_, operands, flags, {"body": body, "carries": carries, **indexed})
    values = all_batched(operands, flags, size, wanted)
    return while_(*values, body=batched, carries=carries, **indexed), has_axis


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
    graph, has_axis = batch_graph(body, flags[1:], batch_size(operands, flags))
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
