"""Forward mode: an interpreter whose values carry their tangents.

It reads the same rules as reverse mode. An op with a pullback of its own and no forward rule is
transposed: a pullback is linear, so its own pullback pushes tangents forward.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from nbtrace.autodiff.cotangents import scaled
from nbtrace.autodiff.reverse import linearize, or_zeros, spread
from nbtrace.core.primitive import (
    Array,
    Interpreter,
    Primitive,
    Wrapper,
    bind,
    current_interpreter,
    interpreting,
    settled,
    type_of,
)
from nbtrace.core.rules import Custom, Linear, Partials, Pullback, Pushed, Weights
from nbtrace.core.staging import replay
from nbtrace.ir.graph import Attrs, Graph
from nbtrace.ir.types import Type
from nbtrace.ops.elementwise import add, multiply
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import term

Tangents = Sequence[Array | None]


class Dual(Wrapper):
    """The tangent may be given as a function, which is called only if it is needed."""

    __slots__ = ("_tangent",)

    def __init__(self, primal: Array, tangent: Array, interpreter: "Forward") -> None:
        super().__init__(primal, interpreter)
        self._tangent = tangent

    @property
    def tangent(self) -> Array | None:
        if callable(self._tangent):
            assert self.interpreter.parent
            with interpreting(self.interpreter.parent):
                self._tangent = self._tangent()
        return self._tangent


class Forward(Interpreter):
    parent: Interpreter
    is_transform = True

    def __init__(self) -> None:
        self.nest_in(current_interpreter())

    def own(self, value: Array) -> Dual | None:
        value = settled(value)
        return value if isinstance(value, Dual) and value.interpreter is self else None

    def primal(self, value: Array) -> Array:
        return dual.primal if (dual := self.own(value)) else settled(value)

    def tangent(self, value: Array) -> Array | None:
        return dual.tangent if (dual := self.own(value)) else None

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        primals = [*map(self.primal, operands)]
        tangents = [*map(self.tangent, operands)] if primitive.derivative else []
        if all(tangent is None for tangent in tangents):
            return self.parent.apply(primitive, primals, attrs)
        with interpreting(self.parent):
            results, pushed = _push(primitive, primals, tangents, attrs)
        pairs = zip(results, pushed, strict=True)
        return [x if t is None or not type_of(x).is_float else Dual(x, t, self) for x, t in pairs]


def _push(primitive: Primitive, primals: list[Array], tangents: Tangents, attrs: Attrs) -> Pushed:
    derivative, needed = primitive.derivative, [tangent is not None for tangent in tangents]
    if isinstance(derivative, Custom):
        if derivative.forward:
            return derivative.forward(primals, tangents, **attrs)
        results, pullback, varies = derivative.linearize(primals, needed, **attrs)
        flags = [type_of(x).is_float and (not varies or varies[i]) for i, x in enumerate(results)]
        return results, transposed(pullback, [*map(type_of, results)], flags, needed)(tangents)
    (result,) = bind(primitive, primals, attrs)
    if not type_of(result).is_float:
        return [result], [None]
    given = [(position, t) for position, t in enumerate(tangents) if t is not None]
    # An infinite partial in a branch that `where` will drop is nothing to warn about.
    with np.errstate(all="ignore"):
        match derivative:
            case Partials(rule):
                partials = rule(*map(term, primals), term(result))
                terms = [scaled(tangent, partials[position]) for position, tangent in given]
            case Weights(rule):
                weights = rule(primals[0], result, attrs["axes"])
                terms = [sum_(multiply(tangents[0], weights), axes=attrs["axes"])]
            case Linear(bilinear=True):
                factors = ([*primals[:at], t, *primals[at + 1 :]] for at, t in given)
                terms = [primitive(*operands, **attrs) for operands in factors]
            case _:
                pairs = zip(tangents, primals, strict=True)
                operands = [or_zeros(t, x) if type_of(x).is_float else x for t, x in pairs]
                terms = [primitive(*operands, **attrs)]
        terms = [x for x in terms if x is not None]
        return [result], [functools.reduce(add, terms) if terms else None]


def transposed(
    pullback: Pullback, results: Sequence[Type], flags: Sequence[bool], needed: Sequence[bool]
) -> Callable[[Tangents], Tangents]:
    """From the needed operands' tangents to the flagged results'."""
    reached: list[bool] = []

    def pull(*cotangents: Array) -> list[Array]:
        gradients = pullback(spread(cotangents, flags))
        reached.extend(g is not None and need for g, need in zip(gradients, needed, strict=False))
        return list(compress(gradients, reached))

    with np.errstate(all="ignore"):
        _, push = linearize(pull, [filled(type, 1) for type in compress(results, flags)])
    return lambda tangents: spread(push(list(compress(tangents, reached))), flags)


def push_forward(
    function: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Tangents
) -> Pushed:
    """A function's results and their tangents. An absent tangent is None."""
    forward = Forward()
    pairs = zip(primals, tangents, strict=True)
    try:
        with interpreting(forward):
            outputs = function(*(x if t is None else Dual(x, t, forward) for x, t in pairs))
        return [*map(forward.primal, outputs)], [*map(forward.tangent, outputs)]
    finally:
        forward.is_active = False


def push_through(
    graph: Graph, primals: Sequence[Array], tangents: Tangents, wanted: Sequence[bool]
) -> tuple[Sequence[Array], list[Array]]:
    """A graph's results, and the tangents of the wanted ones, with zeros for any that is absent."""
    results, pushed = push_forward(lambda *inputs: replay(graph, inputs), primals, tangents)
    return results, [*map(or_zeros, compress(pushed, wanted), compress(results, wanted))]


def with_tangents(
    graph: Graph, given: Sequence[bool], wanted: Sequence[bool]
) -> Callable[..., list[Array]]:
    """From a graph's inputs and the given tangents, to its outputs and the wanted ones."""

    def run(*values: Array) -> list[Array]:
        primals, tangents = values[: len(given)], spread(values[len(given) :], given)
        results, pushed = push_through(graph, primals, tangents, wanted)
        return [*results, *pushed]

    return run
