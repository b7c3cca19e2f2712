"""`checkpoint`: a region of which the backward keeps only the inputs, and runs the rest again."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from nbtrace.autodiff.batching import batch_size
from nbtrace.autodiff.forward import push_region, with_tangents
from nbtrace.autodiff.joint import has_branch, influenced_outputs
from nbtrace.autodiff.masks import Masked
from nbtrace.autodiff.reverse import linearize_some
from nbtrace.control.scan import batch_region, scan, scan_over, split
from nbtrace.core.primitive import Array, Primitive, Sample, shape_of, type_of
from nbtrace.core.rules import Batching, Custom, Linearized, Mapped, Pushed
from nbtrace.core.staging import evaluate_graph, replay, stage
from nbtrace.ir import bounds
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.graph import Graph, Node, Value
from nbtrace.ir.rewriting import Builder, at_step, outline, rewrite_level
from nbtrace.ir.sizes import late_sizes
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import exp, multiply
from nbtrace.ops.fused import body_type
from nbtrace.ops.sampling import Generator, draw
from nbtrace.ops.shapes import barrier, reshaped
from nbtrace.ops.slicing import concatenate, sliced


def _calls_host(node: Node) -> bool:
    return node.op is host_call or any(_calls_host(n) for r in node.regions for n in r.nodes)


def _linearize(operands: Sequence[Array], needed: Sequence[bool], *, body: Graph) -> Linearized:
    varies = influenced_outputs(body, needed)
    once = [node for node in body.nodes if _calls_host(node)]
    made_once = [result for node in once for result in node.results]
    if any(influenced_outputs(body.replace(outputs=made_once), needed)) or late_sizes(made_once):
        # What must not run twice passes gradients on, or cannot be an output. So it saves as usual.
        linearized = linearize_some(lambda xs: replay(body, xs), operands, needed)
        return Linearized(*linearized, varies, has_branch=has_branch(body))
    # Draws and prints happen in the forward alone, and their results are kept as inputs are.
    outputs = checkpoint(*operands, body=body.replace(outputs=[*body.outputs, *made_once]))
    results, drawn = split(outputs, len(body.outputs))
    pure = [node for node in body.nodes if node not in once]
    again = outline(body.name, [*body.inputs, *made_once], pure, body.outputs)

    def pullback(cotangents: Sequence[Masked | None]) -> Sequence[Masked | None]:
        inputs, flags = [*map(barrier, [*operands, *drawn])], [*needed, *[False] * len(drawn)]
        return linearize_some(lambda xs: replay(again, xs), inputs, flags)[1](cotangents)

    return Linearized(results, pullback, varies, has_branch=has_branch(body))


def _push(operands: Sequence[Array], tangents: Sequence[Masked | None], *, body: Graph) -> Pushed:
    given = [tangent is not None for tangent in tangents]
    varies = influenced_outputs(body, given)
    bind_region = functools.partial(checkpointed, body.name, with_tangents(body, given, varies))
    return push_region(bind_region, operands, tangents, varies)


def _batch(flags: Sequence[bool], *operands: Array, body: Graph) -> Mapped:
    graph, has_axis = batch_region(body, flags, batch_size(operands, flags))
    return checkpoint(*operands, body=graph), has_axis


def _samples(rng: Generator) -> Iterator[Sample]:
    x = draw(rng, 21)
    body, _ = stage("f", lambda x, y: [multiply(exp(x), y)], [Value(type_of(x)) for _ in "xy"])
    yield [x, draw(rng, 21)], {"body": body}


checkpoint: Primitive = Primitive(
    "checkpoint",
    infer=body_type,
    evaluate=lambda *operands, body: evaluate_graph(body, operands),
    derivative=Custom(_linearize, _push, takes_masks=True),
    batching=Batching(_batch, selective=True, mixed=True),
    samples=_samples,
    variadic=True,
)


def checkpointed(name: str, function: Any, operands: Sequence[Array]) -> list[Array]:
    body, captured = stage(name, function, [Value(type_of(operand)) for operand in operands])
    return checkpoint(*operands, *captured, body=body)


def in_segments(graph: Graph, steps: int) -> Graph:
    """Cut each loop into checkpoints of so many steps, so that it saves one carry for each."""

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if node.op is not scan or not isinstance(length := node.attrs["length"], int) or not length:
            return None
        inputs = [Value(operand.type) for operand in node.operands]
        segments, _ = stage("", lambda *xs: _segmented(xs, steps, **node.attrs), inputs)
        inner = Builder()  # without this rule, which would cut the new loops again
        results = inner.inline(segments, node.operands)
        builder.nodes += inner.nodes
        return results

    return rewrite_level(graph, rule)


def _segmented(
    operands: Sequence[Array],
    steps: int,
    *,
    body: Graph,
    length: int,
    index: Expr | None = None,
    **loop: Any,
) -> list[Array]:
    carries, reverse, name = loop["carries"], loop["reverse"], body.name
    carry, arrays, constants = split(operands, carries, loop["slices"])
    steps = min(steps, length)
    count, rest = divmod(length, steps)

    def segment(start: Dim, size: int) -> Any:
        inner = bounds.loop_index(size)
        attrs = {"body": at_step(body, index, start + inner), "length": size, "index": inner}
        return lambda *xs: checkpointed(name, lambda *xs: scan(*xs, **attrs, **loop), xs)

    def whole_segments(carry: list[Array]) -> list[list[Array]]:
        parts = (sliced(x, 0, 0, count * steps) for x in arrays)
        blocks = [reshaped(x, (count, steps, *shape_of(x)[1:])) for x in parts]
        outer = bounds.loop_index(count)
        step = segment(outer * steps, steps)
        outputs = scan_over(name, step, carry, blocks, constants, count, reverse, index=outer)
        carry, stacks = split(outputs, carries)
        return [carry, [reshaped(y, (count * steps, *shape_of(y)[2:])) for y in stacks]]

    def remainder(carry: list[Array]) -> list[list[Array]]:
        tails = (sliced(x, 0, count * steps, rest) for x in arrays)
        return split(segment(count * steps, rest)(*carry, *tails, *constants), carries)

    direction, pieces = -1 if reverse else 1, []
    for run in [whole_segments, remainder][: 2 if rest else 1][::direction]:
        carry, stacks = run(carry)
        pieces.append(stacks)
    return carry + [concatenate(*ys, axis=0) for ys in zip(*pieces[::direction], strict=True)]
