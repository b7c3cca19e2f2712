"""Reverse mode: an interpreter that records what is bound, and a sweep back over the record.

Both directions only call `bind`. Under the evaluating interpreter they run eagerly, under a stage
they become a graph, and under another tape they are differentiated again.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np

from nbtrace.autodiff.comparisons import Comparisons
from nbtrace.autodiff.cotangents import Cotangents, pullback_of
from nbtrace.autodiff.differentiator import Differentiator
from nbtrace.autodiff.eager_pullbacks import eager_pullback
from nbtrace.autodiff.idioms.numbering import key_of
from nbtrace.autodiff.idioms.steps import Followed, Step
from nbtrace.autodiff.masks import Lazy, Masked, accumulate, any_reached, dense, masked
from nbtrace.autodiff.parts import LEAST_ELEMENTS, ON_PARTS, Part, Total, part_of
from nbtrace.autodiff.plain_sweep import plain_sweep
from nbtrace.autodiff.shifts import idle_extremes
from nbtrace.autodiff.taped import Slot, Taped
from nbtrace.core.errors import attributed_to, user_location
from nbtrace.core.limits import BACKWARD_WEIGHT, node_weight
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import (
    EVALUATE,
    Array,
    Interpreter,
    Primitive,
    Wrapper,
    current_interpreter,
    interpreting,
    is_concrete,
    on_host,
    settled,
    sizes_as_they_are,
    type_of,
)
from nbtrace.core.rules import Custom, Derivative, Linear, Linearized, Pullback
from nbtrace.ir.graph import Attrs, Location, Value
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import Type
from nbtrace.ops.elementwise import multiply, square, stop_gradient
from nbtrace.ops.sources import filled
from nbtrace.ops.ties import unequal


@dataclass(slots=True)
class Entry:
    """If the step reads or writes only a small `part` of an array, that is its first operand.

    Eagerly, only a pullback that `may_raise` needs to run on behalf of its `location`. A staged
    `step` with a plain rule is kept, with its `result`, since that keeps no memory alive.
    """

    operands: list[Slot]
    results: list[Slot | None]
    pullback: Pullback
    location: Location | None
    part: Part | None = None
    may_raise: bool = False
    step: Step | None = None
    result: Taped | None = None


class Tape(Differentiator):
    """One that `is_transposing` records a pullback, whose constants vary with the real inputs.

    Attributes:
        is_swept_at_once: Then no plain eager step needs its line, which takes a while to find.
        is_plain_throughout: No step so far has a custom rule, or works on a small part.
    """

    is_swept_at_once = False
    is_plain_throughout = True

    def __init__(self, is_transposing: bool = False) -> None:
        super().__init__(slope)
        self.is_transposing = is_transposing
        self.is_eager = self.parent is EVALUATE and not is_transposing
        self.comparisons: Comparisons | None = None
        # A derivative of a derivative is often 0 for that reason, and nobody needs to be told.
        for outer in self.parent.lineage() if self._is_inner else ():
            if isinstance(outer, Tape) and outer.is_transform:
                outer.comparisons = None
        self.entries: list[Entry] = []

    def pause(self, is_paused: bool) -> None:
        self.is_paused, self.is_eager = is_paused, self.parent is EVALUATE and not is_paused

    def slot(self, value: Array) -> Slot | None:
        """The value's slot, if this tape follows it."""
        while isinstance(value, Wrapper) and value.interpreter is not self:
            value = value.primal
        return value.slot if isinstance(value, Taped) else None

    def watch(self, value: Array) -> Taped:
        """Follow a value from now on. Wrappers must nest in the order of their interpreters."""
        value = settled(value)
        if isinstance(value, Taped) and self in value.interpreter.lineage():
            if value.interpreter is self:
                return value
            return Taped(self.watch(value.primal), value.interpreter, value.slot)
        return Taped(self.primal(value), self)

    def derived_as(self, value: Array, model: Array) -> Followed:
        return Taped(self.primal(value), self, self.slot(model))

    def close(self) -> list[Entry]:
        """Values refer to their tape, so the entries leave it: else any value would keep them."""
        self.end()
        entries, self.entries = self.entries, []
        return entries

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        if self.is_eager and not (self._is_modelling or nan_origins.get()):
            return self.apply_eagerly(primitive, operands, attrs)
        return super().apply(primitive, operands, attrs)

    def apply_eagerly(
        self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs
    ) -> list[Array]:
        """Most eager steps are on real ndarrays, and meet no idiom. They take a short way."""
        if primitive is multiply and (x := operands[0]) is operands[1] and self.is_square(x, x):
            primitive, operands = square, [x]
        values: list[Any] = []
        keys, slots = [], []
        positions: tuple[int, ...] = ()
        for x in operands:
            if type(x) is Taped and x.interpreter is self and x.is_plain_real():
                positions += (len(values),)
                slots.append(x.slot)
                keys.append(x.number)
                x = x.primal
            else:
                keys.append(key_of(x))
            if type(x) is not np.ndarray or (primitive in ON_PARTS and x.size >= LEAST_ELEMENTS):
                del x, values, keys  # or a write would find a further holder of its array
                return super().apply(primitive, operands, attrs)
            values.append(x)
        if not slots or not self.is_plain(primitive, operands, keys):
            return super().apply(primitive, operands, attrs)
        values.append(value := np.asarray(primitive.evaluate(*values, **attrs)))
        pullback = eager_pullback(primitive.derivative, values, attrs, positions)
        result, line = Taped(value, self), None if self.is_swept_at_once else user_location()
        self.entries.append(Entry(slots, [result.slot], pullback, line))
        self._numbering.note(primitive, keys, attrs, result)
        return [result]

    def differentiated(self, step: Step) -> list[Array]:
        primitive, operands, attrs = step
        owned = [*map(self.own, operands)]
        primals = [x.primal if x else settled(y) for x, y in zip(owned, operands, strict=True)]
        needed = [isinstance(x, Taped) for x in owned]
        derivative = primitive.derivative
        if self.comparisons and (derivative is None or type(derivative) is Custom):
            self.comparisons.note(step, [*map(self.slot, operands)])
        if derivative is None or not any(needed):
            return self.parent.apply(primitive, primals, attrs)
        positions = tuple(compress(range(len(needed)), needed))
        varies, is_custom = None, type(derivative) is Custom
        is_eager = self.parent is EVALUATE and needed[0] and not nan_origins.get()
        if is_eager and type(derivative) is Linear and (part := part_of(step, primals)):
            del primals[0]  # or the array would have a further holder
            return [self._on_part(step, part, owned, primals, positions)]
        if isinstance(derivative, Custom):
            self.is_plain_throughout = False
            with interpreting(self.parent):
                linearized = derivative.linearize(primals, needed, **attrs)
            results, varies = linearized.results, linearized.varies
            pullback = _chosen(linearized._replace(results=()), derivative.takes_masks, positions)
        else:
            results = self.parent.apply(primitive, primals, attrs)
            pullback = self._pullback(derivative, [*primals, results[0]], attrs, positions)

        taped = [
            Taped(result, self)
            if type_of(result).dtype.kind in "fc" and (not varies or varies[i])
            else None
            for i, result in enumerate(results)
        ]
        if any(taped):
            sources = [owned[position].slot for position in positions]
            slots = [value.slot if value else None for value in taped]
            entry = Entry(sources, slots, pullback, user_location(), None, is_custom)
            if self.stage and not is_custom:
                entry.step, entry.result = step, taped[0]
            self.entries.append(entry)
        return [new or result for new, result in zip(taped, results, strict=True)]

    def _pullback(
        self, rule: Derivative, values: list[Array], attrs: Attrs, positions: tuple[int, ...]
    ) -> Pullback:
        """`values` are the operands and the result."""
        is_on_host = all(type(x) is np.ndarray for x in values)
        if is_on_host and values[-1].dtype.kind == "f" and not self.is_transposing:
            return eager_pullback(rule, values, attrs, positions)
        return pullback_of(rule, values[:-1], values[-1], attrs, positions, self.is_transposing)

    def _on_part(
        self, step: Step, part: Part, owned: list[Any], rest: list[Array], at: tuple[int, ...]
    ) -> Taped:
        """`rest` has the primals of the operands after the first, and `at` those that vary."""
        whole, self.is_plain_throughout = owned[0], False
        if not part.is_written:  # a view would keep this version of the whole array alive
            result = Taped(part.view(whole.primal).copy(), self)
        elif whole.has_memory_to_itself():
            whole.give_way(result := Taped(whole.primal, self), part, rest[0])
        else:
            (written,) = step.primitive.compute([whole.primal, *rest], step.attrs)
            result = Taped(written, self)
        rule, like = step.primitive.derivative, [Value(part.whole), *rest]
        assert rule
        pullback = pullback_of(rule, like, Value(result.type), step.attrs, at, self.is_transposing)
        sources = [owned[position].slot for position in at]
        self.entries.append(Entry(sources, [result.slot], pullback, user_location(), part))
        return result


def _chosen(custom: Linearized, takes_masks: bool, positions: Sequence[int]) -> Pullback:
    """A custom pullback as a tape needs it: of masked cotangents, and to some operands alone."""

    def pullback(cotangents: Cotangents) -> Cotangents:
        arriving = [x for x in cotangents if x]
        pulled = custom.pullback(cotangents if takes_masks else [*map(dense, cotangents)])
        reached = any_reached(arriving)

        def completed(x: Masked, position: int) -> Masked:
            if takes_masks:
                return x if custom.has_branch else x._replace(reached=reached)
            pull, mask = custom.mask, arriving[0].mask
            mask = Lazy(lambda own: pull(own, position), mask) if pull and mask else None
            return Masked(x.value, mask, arriving[0].hides_nan, reached).bounded()

        return [
            (x := masked(pulled[position])) and completed(x, position) for position in positions
        ]

    return pullback


def sweep(
    backwards: Iterable[Entry],
    seeds: Iterable[tuple[Slot | None, Masked | Array | None]],
    wanted: Sequence[Slot],
) -> list[Masked | None]:
    """Pull the seeds' cotangents back through the entries, last first, to the wanted slots."""
    totals: dict[Slot | None, Masked] = {}
    in_place: dict[Slot | None, Total] = {}  # a slot's cotangent is the sum of the two
    kept, is_eager = set(wanted), current_interpreter() is EVALUATE and not nan_origins.get()

    def whole(slot: Slot | None) -> Masked | None:
        if in_place and slot in in_place:
            totals[slot] = accumulate(totals.get(slot), in_place.pop(slot).finished())
        return totals.get(slot) if slot in kept else totals.pop(slot, None)

    def through_part(entry: Entry, part: Part) -> None:
        (result,), (array, *values) = entry.results, entry.operands
        if not part.is_written:
            if amount := whole(result):
                in_place[array] = in_place.get(array) or Total(None, part.whole)
                in_place[array].add(part, amount)
        elif result in in_place or result in totals:
            is_ready = result not in totals and result not in kept
            total = in_place.pop(result) if is_ready else Total(whole(result), part.whole)
            send(zip(values, [total.take(part)], strict=False))
            if array in in_place:
                send([(array, in_place[array].finished())])
            in_place[array] = total

    def send(pairs: Iterable[tuple[Slot | None, Masked | Array | None]]) -> None:
        for slot, given in pairs:
            if slot is None or given is None:
                continue
            amount = given if type(given) is Masked else Masked(given)
            if amount.reached is not None and is_concrete(amount.reached):
                if not on_host(amount.reached):
                    continue
                amount = amount._replace(reached=None)
            totals[slot] = accumulate(totals[slot], amount) if slot in totals else amount

    # An infinite partial that a mask will drop is nothing to warn about.
    with np.errstate(all="ignore"), setting(sizes_as_they_are, True):
        with _as_backward_of(None if is_eager else user_location()):  # two may be for one slot
            send(seeds)
        for entry in backwards:
            if entry.part and is_eager and _is_on_host(totals.get(entry.results[0])):
                through_part(entry, entry.part)
            elif not any(arriving := [*map(whole, entry.results)]):
                continue
            elif is_eager and not entry.may_raise:
                send(zip(entry.operands, entry.pullback(arriving), strict=True))
            else:
                with _as_backward_of(entry.location):
                    send(zip(entry.operands, entry.pullback(arriving), strict=True))
        return [*map(whole, wanted)]


def _as_backward_of(line: Location | None) -> AbstractContextManager[object]:
    return attributed_to(line and line._replace(is_backward=True))


def _is_on_host(amount: Masked | None) -> bool:
    return amount is None or type(amount.value) is np.ndarray


def linearize(
    function: Callable[..., Sequence[Array]],
    arguments: Sequence[Array],
    *,
    is_transposing: bool = False,
    warns: bool = False,
    at_once: bool = False,
) -> tuple[list[Array], Pullback]:
    """Run `function`. The pullback maps its results' cotangents to the arguments' masked ones.

    If it `warns`, that is of an argument that reaches the results through comparisons alone.
    With `at_once`, the caller promises to pull back before anything else happens, from the first
    result alone, and needs no masks.
    """
    tape = Tape(is_transposing)
    tape.is_transform, tape.comparisons = True, Comparisons() if warns else None
    tape.is_swept_at_once = at_once
    inputs = [Taped(argument, tape) for argument in arguments]
    try:
        with interpreting(tape):
            outputs = list(function(*inputs))
        primals, seeds = [*map(tape.primal, outputs)], [*map(tape.slot, outputs)]
    finally:
        entries, comparisons, tape.comparisons = tape.close(), tape.comparisons, None
    wanted = [value.slot for value in inputs]
    idle = idle_extremes(entries, seeds) if tape.stage else ()
    is_plain = at_once and tape.is_eager and tape.is_plain_throughout and not nan_origins.get()
    swept = [x for x in entries if x.results[0] not in idle] if idle else entries

    def pullback(cotangents: Sequence[Masked | Array | None]) -> list[Masked | None]:
        gradients = None
        if is_plain and type(cotangents[0]) is np.ndarray:
            gradients = plain_sweep(reversed(swept), seeds[0], cotangents[0], wanted)
        if not gradients:
            with setting(node_weight, BACKWARD_WEIGHT):
                gradients = sweep(reversed(swept), zip(seeds, cotangents, strict=True), wanted)
        if comparisons and not all(gradients):
            comparisons.warn(entries, compress(wanted, (x is None for x in gradients)))
        return gradients

    return primals, pullback


def linearize_some(
    function: Callable[[list[Array]], Sequence[Array]],
    arguments: Sequence[Array],
    needed: Sequence[bool],
) -> tuple[list[Array], Pullback]:
    """`linearize` by the needed arguments alone."""

    def run(*taped: Array) -> Sequence[Array]:
        rest = iter(taped)
        return function(
            [next(rest) if need else x for x, need in zip(arguments, needed, strict=True)]
        )

    outputs, pullback = linearize(run, list(compress(arguments, needed)))
    return outputs, lambda cotangents: spread(pullback(cotangents), needed)


def transposed(
    pullback: Pullback, results: Sequence[Type], flags: Sequence[bool], needed: Sequence[bool]
) -> Pullback:
    """From the needed operands' tangents to the flagged results'.

    A pullback is linear, so its own pullback pushes tangents forward.
    """
    reached: list[bool] = []

    def pull(*cotangents: Array) -> list[Array]:
        gradients = pullback(spread(cotangents, flags))
        reached.extend(g is not None and need for g, need in zip(gradients, needed, strict=False))
        return [*map(dense, compress(gradients, reached))]

    with np.errstate(all="ignore"):
        # Any cotangents would do, but the rules of `eigh` and `svd` look for equal entries.
        points = [*map(unequal, compress(results, flags), itertools.count())]
        _, push = linearize(pull, points, is_transposing=True)
    return lambda tangents: spread(push(list(compress(tangents, reached))), flags)


def slope(function: Callable[[Array], Array], point: Array, direction: Array) -> Array:
    """The derivative of a function of one array, in a direction."""
    (result,), pullback = linearize(lambda x: [function(x)], [point])
    return or_zeros(transposed(pullback, [type_of(result)], [True], [True])([direction])[0], result)


def spread(values: Iterable[Array], flags: Iterable[bool]) -> list[Array | None]:
    """The inverse of `compress`: the values where the flags are set, and None elsewhere."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]


def or_zeros(cotangent: Masked | Array | None, like: Array | Type) -> Array:
    if cotangent is not None:
        return dense(cotangent)
    return filled(like if isinstance(like, Type) else type_of(like), 0)


class NoGrad(Interpreter):
    """Hides what is bound from the tapes below it, and from any that later differentiates it."""

    parent: Interpreter

    def __init__(self) -> None:
        self.nest_in(current_interpreter())

    def stopped(self, value: Array) -> Array:
        if is_concrete(value) or not type_of(value).is_inexact:
            return value
        return self.parent.apply(stop_gradient, [value], {})[0]

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        return self.parent.apply(primitive, [*map(self.stopped, operands)], attrs)
