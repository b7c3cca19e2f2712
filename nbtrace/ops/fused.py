"""The groups of nodes that passes make: a kernel, with the marks in it, and a function."""

from collections.abc import Iterator

from nbtrace.core.primitive import Primitive, Sample, type_of
from nbtrace.core.rules import OnDemand
from nbtrace.core.staging import evaluate_graph, stage
from nbtrace.ir.graph import Graph, Value
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.elementwise import exp
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sampling import Generator, draw


def body_type(*operands: Type, body: Graph, **_: object) -> list[Type]:
    """The type rule of an op that runs its body once."""
    require(operands == tuple(v.type for v in body.inputs), "the operands do not fit the body")
    return [output.type for output in body.outputs]


def _samples(rng: Generator) -> Iterator[Sample]:
    x = draw(rng, 7, 21)
    body, _ = stage("row_sums", lambda x: [sum_(exp(x), axes=(1,))], [Value(type_of(x))])
    yield [x], {"body": body}


fused = Primitive(
    "fused",
    infer=body_type,
    evaluate=lambda *operands, body, **_: evaluate_graph(body, operands),
    samples=_samples,
    variadic=True,
    inlined=lambda *, body, **_: body,
)

# A call of a function. All the calls of one have the very same body.
invoke = Primitive(
    "invoke",
    infer=body_type,
    evaluate=fused.evaluate,
    samples=_samples,
    variadic=True,
    inlined=fused.inlined,
)

# Its operand is computed wherever it is read. That lets a stencil's neighbours join its kernel.
on_demand = Primitive(
    "on_demand",
    infer=lambda x: x,
    evaluate=lambda x: x,
    lowering=OnDemand(),
    samples=lambda rng: [([draw(rng, 7, 21)], {})],
)
