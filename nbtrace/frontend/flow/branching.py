"""`if`, and the expressions that choose. Where the condition is known, they are Python's own."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from nbtrace.control.cond import cond
from nbtrace.control.predication import is_short, predicated
from nbtrace.core.errors import located, unsupported, user_location
from nbtrace.core.primitive import Array, innermost, interpreting, is_concrete, type_of
from nbtrace.frontend.flow import copies, exits, joining
from nbtrace.frontend.flow.exits import NEXT, RETURN, Exit
from nbtrace.frontend.flow.growing import READABLE_ITEMS
from nbtrace.frontend.flow.joining import Aliases, Layout, Mismatch, is_unbound
from nbtrace.frontend.flow.raising import Raiser, note_escape, raise_if, raiser_of
from nbtrace.frontend.flow.snapshots import Changes, Place, Snapshot, refuse_other_orders
from nbtrace.frontend.guards.choices import NoExample
from nbtrace.frontend.guards.objects import MISSING
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.grown_lists import length_of, recent, table_of_one
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.regions import Region
from nbtrace.frontend.tracers.tensor import presence_of
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.unavailable import (
    Items,
    Maybe,
    Unavailable,
    assigned,
    available,
    is_growing,
    is_grown,
)
from nbtrace.ir import Graph, Value, guards
from nbtrace.ir.types import BOOL, Type
from nbtrace.ops.effects import check
from nbtrace.ops.elementwise import as_dtype, invert
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.sources import filled

Block = Callable[[], Exit | None]

_ALIKE = "Give it the same structure, shape and dtype on both, or use partial_trace."


def truth(x: Any) -> Any:
    """As `bool`, but with a tracer for the answer where that is not known."""
    if is_grown(x) or is_growing(x):
        x = length_of(x)
    if not issubclass(type(available(x)), Tracer) or (isinstance(x, Number) and x.is_known):
        return bool(x)
    if is_concrete(innermost(x.value)):
        return bool(x)
    if not guards.equal(x.type.size, 1):
        raise ValueError(located("The truth value of an array is ambiguous. Use any() or all()."))
    if (trace := current_trace()) and trace.choices.is_literal:
        trace.inputs.freeze([x.value])
    return Number(as_dtype(reshaped(x.value, ()), BOOL))


def decided(choice: Any) -> Any:
    """As a last resort, a branch goes the way that it does in this call. A check follows."""
    if type(choice) is bool or not (trace := current_trace()):
        return choice
    choices, label = trace.choices, str(user_location())
    if label in choices.staged_branches or (found := trace.late.value_of(choice.value)) is None:
        return choice
    choices.decided_branches[label] = None
    return bool(found)


def _nothing() -> None:
    pass


def if_(test: Any, then: Block | None, otherwise: Block | None, reach: Iterable[Any] = ()) -> Any:
    choice, sides = decided(truth(test)), (then or _nothing, otherwise or _nothing)
    if type(choice) is bool:
        return sides[not choice]()
    snapshot = Snapshot([*sides, *reach])
    # If one side only raises, the other needs no branch.
    if isinstance((first := _Side.of(sides[0], snapshot)).exit, Raiser):
        raise_if(choice.value, first.exit, first.region)
        return sides[1]()
    if isinstance((second := _Side.of(sides[1], snapshot)).exit, Raiser):
        raise_if(invert(choice.value), second.exit, second.region)
        return sides[0]()
    return _Merge(first, second).run(choice.value)


def proceed(exit: Exit | None, rest: Block | None, reach: Iterable[Any] = ()) -> Exit | None:
    """Run what follows, unless the code before has jumped."""
    if rest is None or (exit and NEXT not in exit.codes):
        return exit
    if exit is None:
        return rest()

    def going() -> Exit | None:
        exits.narrowed(exit, frozenset({NEXT}))
        return rest()

    reach = [rest, *reach, *(place.holder for place in exit.unbound)]
    return if_(exit.code == NEXT, going, lambda: exits.narrowed(exit, exit.codes - {NEXT}), reach)


def block(*parts: Block) -> Exit | None:
    exit = None
    for part in parts:
        exit = proceed(exit, part)
    return exit


def returns(value: Any) -> Exit:
    return exits.certain(RETURN, value)


def result(exit: Exit | None) -> Any:
    """What a function returns, whose body was left in this way."""
    if exit and NEXT in exit.codes:
        exit = proceed(exit, lambda: returns(None))
    return exit and (exit.value if type(exit.value) is Maybe else assigned(exit.value))


def either(test: Any, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
    if type(choice := truth(test)) is bool:
        return then() if choice else otherwise()
    sides = (lambda side=side: returns(side()) for side in (then, otherwise))
    return result(if_(choice, next(sides), next(sides), [then, otherwise]))


def not_(x: Any) -> Any:
    choice = truth(x)
    return not choice if type(choice) is bool else Number(invert(choice.value))


def is_(left: Any, right: Any) -> Any:
    """`True` and `False` are the only objects of their type, so they are themselves by value."""
    left, right = assigned(left), assigned(right)
    if left is right or (isinstance(left, bool) and isinstance(right, bool)):
        return left is right or left == right
    copies.compare(left, right)
    for x, other in ((left, right), (right, left)):
        if other is None and (presence := presence_of(x)) is not None:
            return _is_absent(presence)
        if issubclass(type(x), ArrayTracer) and (
            any(other is known for known in x.maybe_same)
            or (isinstance(other, bool) and x.is_scalar and x.dtype == BOOL and not x.is_settled)
        ):
            cause = "whether these are one object depends on a loop or a branch."
            raise unsupported(cause, "Compare values, or use partial_trace.")
    return False


class AbsentGradient(RuntimeError):
    """The compiled step took a gradient to be there. One with stores then runs plainly."""


def _is_absent(presence: Array) -> Any:
    """Where that cannot be compiled as a branch, as in a comprehension, a check takes its place."""
    choices = active_trace().choices
    choices.tests_gradients = True
    if not choices.assumes_gradients:
        return Number(invert(presence))
    message = (
        "this gradient is None in this call.\nTest that in an `if` statement, or use partial_trace."
    )
    check(presence, error=AbsentGradient, message=message)
    return False


def chain(
    left: Any, compare: Callable[[Any, Any], Any], later: Callable[[], Any], *links: Any
) -> Any:
    """`a < b < c`."""
    holds = compare(left, right := later())
    return either(holds, lambda: chain(right, *links), lambda: holds) if links else holds


class _Side(NamedTuple):
    """A block that has been traced, and whose changes have been taken back."""

    region: Region
    exit: Any
    changes: Changes

    @staticmethod
    def of(block: Block, snapshot: Snapshot) -> "_Side":
        with interpreting(region := Region(snapshot.iterators)):
            try:
                exit: Any = block() or exits.certain(NEXT)
            except (Exception, SystemExit, NoExample) as error:
                if (exit := raiser_of(error)) is None:
                    note_escape(error)
                    raise
            changes = snapshot.changes(region)
        if changes.appended and (not (trace := current_trace()) or trace.choices.expands_lists):
            cause = "a list grows in a branch that depends on values, and Python needs its items."
            raise unsupported(cause, "Make an array of it with np.array, or use partial_trace.")
        changes.take_back()
        return _Side(region, exit, changes)

    def thing(self, key: Place | str, other: "_Side") -> Any:
        if not isinstance(key, Place):
            has_value = RETURN in self.exit.codes
            return self.exit.code if key == "code" else self.exit.value if has_value else MISSING
        if key in self.changes.places:
            return self.changes.places[key][1]
        return other.changes.places[key][0] if key in other.changes.places else key.get()


class _Merge:
    """One `cond`, whose results are all that either side has changed."""

    def __init__(self, first: _Side, second: _Side) -> None:
        self._sides, self._codes = (first, second), first.exit.codes | second.exit.codes
        self._things: dict[Any, tuple[Any, Any]] = {}
        self._originals: dict[Any, tuple[Any, Any]] = {}  # of which `_things` may have copies
        self._layouts: dict[Any, Layout] = {}
        self._merged: dict[Any, Any] = {}
        self._unbound: dict[Place, frozenset[int]] = {}
        places = [*first.changes.places, *second.changes.places]
        refuse_other_orders(first.changes, second.changes)
        for key in dict.fromkeys(
            [*places, *first.exit.unbound, *second.exit.unbound, "code", "value"]
        ):
            one, other = self._originals[key] = first.thing(key, second), second.thing(key, first)
            if one is not other:
                one, other = first.changes.as_left(one), second.changes.as_left(other)
            self._plan(key, (one, other))
        self._appending = [
            self._plan_items(key, items)
            for key, (items, _) in (first.changes.appended | second.changes.appended).items()
        ]
        written = first.changes.arrays | second.changes.arrays
        self._arrays: list[ArrayTracer] = [array for array, *_ in written.values()]

    def _plan(self, key: Any, things: tuple[Any, Any]) -> None:
        is_variable = isinstance(key, Place) and key.is_variable
        may_be_absent = is_variable or not any(map(is_unbound, things))
        with suppress(Mismatch):
            if may_be_absent and things[0] is not things[1] and (own := joining.optional(*things)):
                self._layouts[key] = joining.with_rooms(own, joining.is_unbound_size)
                self._things[key] = things
                return
        bound = [thing for thing in things if not is_unbound(thing)]
        if isinstance(key, Place):
            codes = (
                side.exit.codes if is_unbound(thing) else side.exit.unbound.get(key, ())
                for side, thing in zip(self._sides, things, strict=True)
            )
            self._unbound[key] = frozenset().union(*codes)
        lost = [thing for thing in things if type(thing) is Unavailable]
        if not bound or self._unbound.get(key) == self._codes or (lost and key == "value"):
            self._unbound.pop(key, None)
            self._merged[key] = lost[0] if lost else exits.unassigned(key) if bound else MISSING
            return
        try:
            self._layouts[key] = joining.with_rooms(self._layout(bound), joining.is_unbound_size)
            self._things[key] = things
        except Mismatch as mismatch:
            what = f"`{key.label}`" if isinstance(key, Place) else "the result"
            cause = "{} is {} on one path, and {} on another.".format(what, *mismatch.args)
            self._merged[key] = Unavailable(cause, _ALIKE)

    def _plan_items(self, key: int, items: list[Any]) -> Callable[[dict[Any, Any]], None]:
        """Gives the function that appends them, from all that the branch has merged."""
        first, second = added = [x.changes.appended.get(key, (0, []))[1] for x in self._sides]
        if len(first) == len(second) and Items not in map(type, (*first, *second)):
            self._plan(key, (tuple(first), tuple(second)))
            if key in self._layouts:
                return lambda merged: items.extend(merged[key])
        # Each side's items are there on that side. On the other, their masks are zeros.
        tables = {
            (key, side, turn): x.table if type(x) is Items else table_of_one(x, np.True_)
            for side, own in enumerate(added)
            for turn, x in enumerate(own)
        }
        for name, table in tables.items():
            mask = table.mask
            if mask is None:
                with interpreting(self._sides[name[1]].region):
                    mask = ArrayTracer(filled(Type(BOOL, table.columns[0].type.shape[:1]), True))
            parts = tuple(table.columns), mask
            self._plan(name, (MISSING, parts) if name[1] else (parts, MISSING))
        ends = [recent([*items[-READABLE_ITEMS:], *own], READABLE_ITEMS) for own in added]
        known = min(map(len, ends))
        self._plan(
            (key, "recent"), (ends[0][len(ends[0]) - known :], ends[1][len(ends[1]) - known :])
        )

        def append(merged: dict[Any, Any]) -> None:
            for name, table in tables.items():
                columns, mask = merged[name]
                items.append(table._replace(columns=columns, mask=mask).as_items())
            items[-1].recent = merged[key, "recent"] if (key, "recent") in self._layouts else ()

        return append

    @staticmethod
    def _layout(bound: Sequence[Any]) -> Layout:
        if len(bound) == 1:
            return joining.layout_of(bound[0], all_vary=True)
        if bound[0] is bound[1]:
            return Layout(None, [bound[0]])
        return joining.joined(joining.layout_of(bound[0]), bound[1])

    def _slotted(self, things: Iterable[Any]) -> dict[Hashable, Any]:
        triples = zip(self._layouts, self._layouts.values(), things, strict=True)
        return {
            k: v
            for triple in triples
            if triple[1].slots
            for k, v in joining.by_slot(*triple).items()
        }

    def run(self, choice: Array) -> Exit | None:
        aliases, closed, types = Aliases(), [], [array.type for array in self._arrays]
        for number, side in enumerate(self._sides):
            things = [pair[number] for pair in self._things.values()]
            with side.changes.made(side.region):
                pairs = zip(self._layouts.values(), things, strict=True)
                outputs = [
                    x for layout, thing in pairs if layout.slots for x in layout.values(thing)
                ]
                outputs += map(side.region.renamed, [x.held for x in self._arrays], types)
                aliases.note(self._slotted(things), side.region)
            closed.append(side.region.closed(("then", "else")[number], outputs))
        results = iter(_branch(choice, *closed))
        built = {key: layout.built(results) for key, layout in self._layouts.items()}
        for array, value in zip(self._arrays, results, strict=True):
            array.write(value)
        for side in self._sides:
            for array in side.changes.doubted:
                array.doubt()
        aliases.link(self._slotted(built.values()))
        merged = self._merged | built
        for key, thing in merged.items():
            if isinstance(key, Place) and key.get() is not thing:
                key.put(thing)
        for append in self._appending:
            append(merged)
        own = copies.Copies({key: x for key, x in built.items() if self._layouts[key].structure})
        for number in range(2):
            whole = ((key, self._originals.get(key, x)) for key, x in self._things.items())
            own.stand_for({key: pair[number] for key, pair in whole})
        return exits.settled(Exit(merged["code"], self._codes, merged["value"], self._unbound))


def _branch(choice: Array, *sides: tuple[Graph, list[Array]]) -> list[Array]:
    operands = list(dict.fromkeys(value for _, captured in sides for value in captured))

    def on_all(graph: Graph, captured: list[Array]) -> Graph:
        own = dict(zip(captured, graph.inputs, strict=True))
        return graph.replace(inputs=[own.get(x) or Value(type_of(x)) for x in operands])

    then, otherwise = (on_all(*side) for side in sides)
    if is_short(then, otherwise):
        return predicated(choice, operands, then, otherwise)
    return cond(choice, *operands, then=then, otherwise=otherwise)
