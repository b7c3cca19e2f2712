"""`fused`: a group of nodes that fusion has chosen to run as one kernel."""

from collections.abc import Iterator

from nbtrace.core.primitive import Primitive, Sample, type_of
from nbtrace.core.staging import evaluate_graph, stage
from nbtrace.ir.graph import Graph, Value
from nbtrace.ir.loops import require
from nbtrace.ir.types import Type
from nbtrace.ops.elementwise import exp
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sampling import Generator, draw


def body_type(*operands: Type, body: Graph) -> list[Type]:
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
    evaluate=lambda *operands, body: evaluate_graph(body, operands),
    samples=_samples,
    variadic=True,
    inlined=lambda *, body: body,
)
