"""Forward mode: an interpreter whose values carry their tangents.

It reads the same rules as reverse mode. An op with a pullback of its own and no forward rule is
transposed.
"""

import functools
from collections.abc import Callable, Sequence
from itertools import compress

import numpy as np

from nbtrace.autodiff.differentiator import Differentiator
from nbtrace.autodiff.idioms.steps import Followed, Step
from nbtrace.autodiff.masks import Lazy, Masked, accumulate, dense, masked, packed, unpacked
from nbtrace.autodiff.reverse import or_zeros, slope, spread, transposed
from nbtrace.autodiff.slopes import contracted, is_flat_factor, product_labels, scaled
from nbtrace.core.primitive import (
    Array,
    Primitive,
    bind,
    interpreting,
    shape_of,
    type_of,
)
from nbtrace.core.rules import Bilinear, Custom, Partials, Pushed, Weights
from nbtrace.core.staging import replay
from nbtrace.ir.graph import Attrs, Graph
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.complex_parts import ComplexOp
from nbtrace.ops.elementwise import add, cast
from nbtrace.ops.reductions import sum_
from nbtrace.ops.sources import filled
from nbtrace.ops.terms import term

Tangents = Sequence[Masked | None]


class Dual(Followed):
    """The tangent may be given as a function, which is called only if it is needed."""

    __slots__ = ("_tangent",)

    def __init__(self, primal: Array, tangent: Array, interpreter: "Forward") -> None:
        super().__init__(primal, interpreter)
        self._tangent = tangent

    @property
    def tangent(self) -> Masked | None:
        if callable(self._tangent):
            assert self.interpreter.parent
            with interpreting(self.interpreter.parent):
                self._tangent = self._tangent()
        return masked(self._tangent)


class Forward(Differentiator):
    is_transform = True

    def __init__(self) -> None:
        super().__init__(slope)

    def derived_as(self, value: Array, model: Array) -> Followed:
        return Dual(self.primal(value), self.tangent(model), self)

    def tangent(self, value: Array) -> Masked | None:
        return dual.tangent if isinstance(dual := self.own(value), Dual) else None

    def differentiated(self, step: Step) -> list[Array]:
        primitive, operands, attrs = step
        primals = [*map(self.primal, operands)]
        tangents = [*map(self.tangent, operands)] if primitive.derivative else []
        if all(tangent is None for tangent in tangents):
            return self.parent.apply(primitive, primals, attrs)
        with interpreting(self.parent):
            results, pushed = _push(primitive, primals, tangents, attrs)
        pairs = zip(results, pushed, strict=True)
        return [x if t is None or not type_of(x).is_inexact else Dual(x, t, self) for x, t in pairs]


def _push(primitive: Primitive, primals: list[Array], tangents: Tangents, attrs: Attrs) -> Pushed:
    derivative, needed = primitive.derivative, [tangent is not None for tangent in tangents]
    if isinstance(derivative, Custom):
        if derivative.forward:
            taken = tangents if derivative.takes_masks else [*map(dense, tangents)]
            return derivative.forward(primals, taken, **attrs)
        results, pullback, varies, *_ = derivative.linearize(primals, needed, **attrs)
        flags = [type_of(x).is_inexact and (not varies or varies[i]) for i, x in enumerate(results)]
        return results, transposed(pullback, [*map(type_of, results)], flags, needed)(tangents)
    (result,) = bind(primitive, primals, attrs)
    if not type_of(result).is_inexact:
        return [result], [None]
    given = {position: t for position, t in enumerate(tangents) if t}
    # An infinite partial at an entry that will be dropped is nothing to warn about.
    with np.errstate(all="ignore"):
        match derivative:
            case Partials(rule):
                partials = rule(*map(term, primals), term(result), **attrs)
                terms = [
                    scaled(t, partials[at], forwards=True, varying=len(given))
                    for at, t in given.items()
                ]
            case Weights(rule):
                each = scaled(given[0], rule(primals[0], result, attrs["axes"]), forwards=True)
                terms = [_linear(sum_, primals, [each], attrs)]
            case Bilinear():
                labels = product_labels(primals, attrs)
                terms = [
                    contracted(t, primals, at, labels, is_flat_factor(1 - at, [*given], attrs))
                    for at, t in given.items()
                ]
            case _:
                terms = [_linear(primitive, primals, tangents, attrs)]
        return [result], [functools.reduce(accumulate, filter(None, terms), None)]


def _linear(primitive: Primitive, primals: list[Array], tangents: Tangents, attrs: Attrs) -> Masked:
    """The op itself, on the tangents and then on their masks."""
    is_inexact = [type_of(x).is_inexact for x in primals]
    own = list(compress(tangents, is_inexact))

    def applied(floats: Sequence[Array]) -> Array:
        pairs = zip(spread(floats, is_inexact), others, strict=True)
        return primitive(*(other if x is None else x for x, other in pairs), **attrs)

    def mask_of(tangent: Masked | None, like: Array) -> Lazy:
        type, is_present = Type(BOOL, shape_of(like)), tangent is not None
        return (tangent and tangent.mask) or Lazy(lambda: filled(type, is_present))

    others = [None if flag else x for x, flag in zip(primals, is_inexact, strict=True)]
    value = applied([*map(or_zeros, own, compress(primals, is_inexact))])
    if primitive is cast or all(t and not t.mask for t in own):
        return Masked(value, own[0] and own[0].mask, hides_nan=True)
    masks = map(mask_of, own, compress(primals, is_inexact))
    if isinstance(primitive, ComplexOp):  # one mask serves both parts
        return Masked(value, functools.reduce(lambda *two: Lazy(add, *two), masks), hides_nan=True)
    return Masked(value, Lazy(lambda *masks: applied(masks), *masks), hides_nan=True).bounded()


def push_forward(
    function: Callable[..., Sequence[Array]], primals: Sequence[Array], tangents: Tangents
) -> Pushed:
    """A function's results and their tangents. An absent tangent is None."""
    forward = Forward()
    pairs = zip(primals, tangents, strict=True)
    try:
        with interpreting(forward):
            outputs = function(*(x if t is None else Dual(x, t, forward) for x, t in pairs))
        pushed = [forward.tangent(forward.finished(output)) for output in outputs]
        return [*map(forward.primal, outputs)], pushed
    finally:
        forward.end()


def push_through(
    graph: Graph, primals: Sequence[Array], tangents: Tangents, wanted: Sequence[bool]
) -> tuple[Sequence[Array], list[Array]]:
    """A graph's results, and the packed tangents of the wanted ones."""
    results, pushed = push_forward(lambda *inputs: replay(graph, inputs), primals, tangents)
    return results, packed(compress(pushed, wanted), compress(results, wanted))


def with_tangents(
    graph: Graph, given: Sequence[bool], wanted: Sequence[bool]
) -> Callable[..., list[Array]]:
    """From a graph's inputs and the given tangents, to its outputs and the wanted ones, packed."""

    def run(*values: Array) -> list[Array]:
        primals, tangents = values[: len(given)], spread(unpacked(values[len(given) :]), given)
        results, pushed = push_through(graph, primals, tangents, wanted)
        return [*results, *pushed]

    return run


def push_region(
    bind_region: Callable[[list[Array]], Sequence[Array]],
    operands: Sequence[Array],
    tangents: Tangents,
    varies: Sequence[bool],
) -> Pushed:
    """For an op with a graph. `bind_region` binds it with that graph `with_tangents`."""
    given = [tangent is not None for tangent in tangents]
    outputs = bind_region(
        [*operands, *packed(compress(tangents, given), compress(operands, given))]
    )
    return outputs[: len(varies)], spread(unpacked(outputs[len(varies) :]), varies)
