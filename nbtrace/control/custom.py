"""`custom`: an op with a forward and a backward of the user's own.

The forward gives the op's outputs and then the values that it keeps. The backward takes the
operands, all those results and the outputs' cotangents, and gives the operands' gradients. A
`jvp`, if there is one, takes the operands' tangents in their place, and gives the outputs'.
"""

import functools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.masks import accumulate, masked
from nbtrace.autodiff.reverse import linearize_some, or_zeros, spread, transposed
from nbtrace.control.checkpoint import checkpoint
from nbtrace.control.scan import batch_region
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, Primitive, Sample, shape_of, type_of
from nbtrace.core.rules import Batching, Custom, Linearized, Pushed
from nbtrace.core.staging import evaluate_graph, replay, stage
from nbtrace.ir.graph import Graph, Value
from nbtrace.ops.elementwise import cos, multiply, sin
from nbtrace.ops.fused import body_type
from nbtrace.ops.sampling import Generator, draw


class Definition(ABC):
    """The two directions of one use of a custom op, as functions of values."""

    outputs: int  # known once the forward has run
    strays: Sequence[int]  # the operands that the backward says nothing about
    has_jvp: bool

    @abstractmethod
    def forward(self, operands: Sequence[Array]) -> list[Array]: ...

    @abstractmethod
    def backward(self, values: Sequence[Array]) -> Sequence[Array | None]: ...

    @abstractmethod
    def jvp(self, values: Sequence[Array]) -> Sequence[Array]: ...


class _Staged(Definition):
    def __init__(
        self,
        forward: Graph,
        backward: Graph,
        outputs: int,
        has_gradient: Sequence[bool],
        strays: Sequence[int],
        jvp: Graph | None = None,
    ) -> None:
        self._forward, self._backward, self._jvp = forward, backward, jvp
        self.has_jvp = jvp is not None
        self.outputs, self._has_gradient, self.strays = outputs, has_gradient, strays

    def forward(self, operands: Sequence[Array]) -> list[Array]:
        return replay(self._forward, operands)

    def backward(self, values: Sequence[Array]) -> Sequence[Array | None]:
        # As one node, the user's code is dropped whole if all its cotangents prove absent.
        return spread(checkpoint(*values, body=self._backward), self._has_gradient)

    def jvp(self, values: Sequence[Array]) -> Sequence[Array]:
        assert self._jvp
        return replay(self._jvp, values)


def _refuse_strays(definition: Definition, needed: Sequence[bool]) -> None:
    if any(needed[position] for position in definition.strays):
        raise unsupported(
            "a gradient must pass through a Function, whose backward does not give it.",
            "Pass each such array as an argument of its own, and return its gradient.",
        )


def _linearize(
    definition: Definition, operands: Sequence[Array], needed: Sequence[bool], results: list[Array]
) -> Linearized:
    count = definition.outputs

    def pullback(cotangents: Sequence[Array | None]) -> Sequence[Array | None]:
        gradients: Sequence[Array | None] = [None] * len(operands)
        if any(cotangent is not None for cotangent in cotangents[:count]):
            _refuse_strays(definition, needed)
            dys = map(or_zeros, cotangents[:count], results)
            gradients = definition.backward([*operands, *results, *dys])
        if any(cotangent is not None for cotangent in cotangents[count:]):
            # A higher derivative has reached a kept value. Only the forward's own code says how.
            _, pull = linearize_some(definition.forward, operands, needed)
            pairs = zip(gradients, pull([*[None] * count, *cotangents[count:]]), strict=True)
            gradients = [
                total if more is None else accumulate(masked(total), more) for total, more in pairs
            ]
        return gradients

    return Linearized(results, pullback)


def _push(
    definition: Definition,
    operands: Sequence[Array],
    tangents: Sequence[Array | None],
    results: list[Array],
) -> Pushed:
    """Only a higher derivative needs the kept values' tangents, and foreign code has none."""
    count, needed = definition.outputs, [tangent is not None for tangent in tangents]
    if definition.has_jvp:
        _refuse_strays(definition, needed)
        pushed = definition.jvp([*operands, *results, *map(or_zeros, tangents, operands)])
    else:
        flags = [position < count and type_of(x).is_inexact for position, x in enumerate(results)]
        pullback = _linearize(definition, operands, needed, results).pullback
        pushed = transposed(pullback, [*map(type_of, results)], flags, needed)(tangents)[:count]

    @functools.cache
    def through_forward() -> Sequence[Array | None]:
        return push_forward(lambda *values: definition.forward(values), operands, tangents)[1]

    kept = (lambda at=position: through_forward()[at] for position in range(count, len(results)))
    return results, [*pushed, *kept]


def _batch(*operands: Array, **attrs: Any) -> list[Array]:
    """Every operand has the new axis, so that its gradient does too."""
    for name, graph in attrs.items():
        if isinstance(graph, Graph):
            inputs, outputs = [True] * len(graph.inputs), [True] * len(graph.outputs)
            attrs[name] = batch_region(graph, inputs, shape_of(operands[0])[0], outputs)[0]
    return custom(*operands, **attrs)


def _graphs(x: Array) -> dict[str, Any]:
    """The sine, which keeps the cosine."""
    forward, _ = stage("forward", lambda x: [sin(x), cos(x)], [Value(type_of(x))])
    parameters = [Value(type_of(x)) for _ in range(4)]
    backward, _ = stage("backward", lambda x, y, slope, dy: [multiply(dy, slope)], parameters)
    return {
        "forward": forward,
        "backward": backward,
        "outputs": 1,
        "has_gradient": (True,),
        "strays": (),
    }


def _staged_samples(rng: Generator) -> Iterator[Sample]:
    x = draw(rng, 21)
    yield [x], _graphs(x)


custom: Primitive = Primitive(
    "custom",
    infer=lambda *operands, forward, **_: body_type(*operands, body=forward),
    evaluate=lambda *operands, forward, **_: evaluate_graph(forward, operands),
    derivative=Custom(
        lambda operands, needed, **attrs: _linearize(
            _Staged(**attrs), operands, needed, custom(*operands, **attrs)
        ),
        lambda operands, tangents, **attrs: _push(
            _Staged(**attrs), operands, tangents, custom(*operands, **attrs)
        ),
    ),
    batching=Batching(_batch),
    samples=_staged_samples,
    variadic=True,
)


def apply_eagerly(definition: Definition, operands: Sequence[Array]) -> list[Array]:
    return _eager(*operands, definition=definition)


# It holds Python code in place of graphs, so it is bound only eagerly and is no part of the IR.
_eager: Primitive = Primitive(
    "eager_custom",
    infer=lambda *operands, definition: (),
    evaluate=lambda *operands, definition: definition.forward(operands),
    derivative=Custom(
        lambda operands, needed, *, definition: _linearize(
            definition, operands, needed, apply_eagerly(definition, operands)
        ),
        lambda operands, tangents, *, definition: _push(
            definition, operands, tangents, apply_eagerly(definition, operands)
        ),
    ),
    samples=lambda rng: (),
    variadic=True,
    portable=True,
)
del Primitive.by_name[_eager.name]
