"""Reverse mode: an interpreter that records what is bound, and a sweep back over the record.

Both directions only call `bind`. Under the evaluating interpreter they run eagerly, under a stage
they become a graph, and under another tape they are differentiated again.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nbtrace.autodiff.cotangents import Cotangent, accumulate, dense, pull_back
from nbtrace.core.errors import attributed_to, user_location
from nbtrace.core.primitive import (
    Array,
    Interpreter,
    Primitive,
    current_interpreter,
    interpreting,
    type_of,
)
from nbtrace.core.rules import Custom, Pullback
from nbtrace.ir.graph import Attrs, Location
from nbtrace.ops.sources import filled


class Taped:
    """A value of the parent interpreter that depends on a tape's inputs."""

    __slots__ = ("primal", "tape", "type")

    def __init__(self, primal: Array, tape: "Tape") -> None:
        self.primal, self.tape, self.type = primal, tape, type_of(primal)


class _Entry(NamedTuple):
    operands: list[Taped]
    results: list[Taped | None]
    pullback: Pullback
    location: Location | None


class Tape(Interpreter):
    parent: Interpreter

    def __init__(self) -> None:
        self.parent = current_interpreter()
        self.is_staging = self.parent.is_staging
        self.entries: list[_Entry] = []

    def owns(self, value: Array) -> bool:
        return isinstance(value, Taped) and value.tape is self

    def primal(self, value: Array) -> Array:
        return value.primal if self.owns(value) else value

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        needed = [self.owns(operand) for operand in operands]
        primals = [self.primal(operand) for operand in operands]
        derivative = primitive.derivative
        if derivative is None or not any(needed):
            return self.parent.apply(primitive, primals, attrs)
        positions = [position for position, need in enumerate(needed) if need]
        if isinstance(derivative, Custom):
            with interpreting(self.parent):
                results, custom = derivative.linearize(primals, needed, **attrs)

            def pullback(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
                pulled = custom([dense(cotangent) for cotangent in cotangents])
                return [pulled[position] for position in positions]
        else:
            results = self.parent.apply(primitive, primals, attrs)

            def pullback(cotangents: Sequence[Cotangent]) -> list[Cotangent]:
                return pull_back(derivative, primals, results[0], attrs, cotangents[0], positions)

        taped = [Taped(result, self) if type_of(result).is_float else None for result in results]
        if any(taped):
            sources = [operands[position] for position in positions]
            self.entries.append(_Entry(sources, taped, pullback, user_location()))
        return [new or result for new, result in zip(taped, results, strict=True)]


def linearize(
    function: Callable[..., Sequence[Array]], arguments: Sequence[Array]
) -> tuple[list[Array], Pullback]:
    """Run `function`. The pullback maps its results' cotangents to the arguments', or to None."""
    tape = Tape()
    inputs = [Taped(argument, tape) for argument in arguments]
    try:
        with interpreting(tape):
            outputs = list(function(*inputs))
    finally:
        # Taped values refer to the tape. Taking the entries off it leaves no cycle, so what they
        # hold is freed as soon as the pullback is.
        tape.is_active, entries, tape.entries = False, tape.entries, []

    def pullback(cotangents: Sequence[Array | None]) -> list[Array | None]:
        totals: dict[Taped | None, Cotangent] = {}

        def send(targets: Sequence[Array], amounts: Sequence[Cotangent]) -> None:
            for target, amount in zip(targets, amounts, strict=True):
                if amount is not None and tape.owns(target):
                    totals[target] = accumulate(totals.get(target), amount)

        # An infinite partial that a mask will drop is nothing to warn about.
        with np.errstate(all="ignore"):
            send(outputs, cotangents)
            for entry in reversed(entries):
                arriving = [totals.pop(result, None) for result in entry.results]
                if any(cotangent is not None for cotangent in arriving):
                    with attributed_to(entry.location):
                        send(entry.operands, entry.pullback(arriving))
            return [dense(totals.get(value)) for value in inputs]

    return [tape.primal(output) for output in outputs], pullback


def or_zeros(cotangent: Array | None, like: Array) -> Array:
    return filled(type_of(like), 0) if cotangent is None else cotangent
