"""Stage a Python loop as one node. What its body changes is found by tracing it, until that is all.

The first trace starts from the values before the loop. Each further one starts from unknown values
in all that has changed so far, and the last becomes the body.
"""

import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbtrace.control.direct_access import with_direct_access
from nbtrace.control.independent import counted_loop
from nbtrace.control.repeat import counted_while, first_rows, while_
from nbtrace.control.scan import scan
from nbtrace.core import pytree
from nbtrace.core.errors import unsupported, user_location
from nbtrace.core.primitive import Array, interpreting
from nbtrace.core.staging import folding
from nbtrace.frontend.flow import copies, exits, joining
from nbtrace.frontend.flow.exits import DONE, NEXT, Exit
from nbtrace.frontend.flow.growing import (
    READABLE_ITEMS,
    growth_of,
    refuse_writes_to_items,
    steps_taken,
)
from nbtrace.frontend.flow.joining import Aliases, Layout, Mismatch, is_unbound
from nbtrace.frontend.flow.snapshots import Changes, Place, Snapshot
from nbtrace.frontend.guards.objects import MISSING
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.dispatch import tracers_among
from nbtrace.frontend.tracers.grown_lists import length_of, recent
from nbtrace.frontend.tracers.numbers import Number, python_size
from nbtrace.frontend.tracers.regions import Region
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.unavailable import Maybe, Unavailable
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import Graph, Value, bounds, dims, guards, literal
from nbtrace.ir.dims import Dim, Expr
from nbtrace.ir.rewriting import at_step, free_symbols
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import BOOL, INDEX, Type
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import subtract
from nbtrace.ops.sources import filled, size_as_array

_STEADY = "Give it, before the loop, the structure, shape and dtype that it has in the loop."

# Arrays that swap their names are copied if they are this small, or if more take part than this.
FEW_ELEMENTS, LONGEST_SWAP = 12, 4


class _Length(NamedTuple):
    """Names the carry that has the length of a list."""

    owner: int


@dataclass
class _Variable:
    """
    Attributes:
        layout: None if it cannot be carried at all.
        initial: As `first`, in arrays that the loop's writes do not reach.
        absent: If its value before the loop is none that can be carried: what it is in its place.
    """

    first: Any
    layout: Layout | None = None
    absent: Any = None
    initial: Any = MISSING

    def find_absent(self, place: Place) -> None:
        if self.absent is None and is_unbound(self.first) and not self.layout:
            self.absent = exits.unassigned(place) if self.first is MISSING else self.first

    def take(self, label: str, thing: Any, index: Expr | None, may_be_absent: bool) -> bool:
        """Make room for its value at the end of a step. Returns whether that changes the start."""
        before = self.layout, self.absent
        if may_be_absent and not (self.layout and self.layout.absence) and self.first is not thing:
            with suppress(Mismatch):
                if own := joining.optional(self.first, thing):
                    self.layout, self.absent = joining.steady(own, thing, index), None
                    return True
        if self.absent is None:
            try:
                self.layout = joining.steady(
                    self.layout or joining.layout_of(self.first), thing, index
                )
            except Mismatch as mismatch:
                cause = "`{}` is {} before a step of the loop, and {} after it."
                self.absent = Unavailable(cause.format(label, *mismatch.args), _STEADY)
        if self.absent is not None:
            try:
                self.layout = joining.steady(joining.layout_of(thing, all_vary=True), thing, index)
            except Mismatch:
                self.layout = None
            return before[1] is None
        assert self.layout
        if before[0] and before[0].absence != self.layout.absence:
            return True
        return not before[0] or not all(map(joining.is_same, before[0].leaves, self.layout.leaves))


def _detached(leaf: Any) -> Any:
    return ArrayTracer(leaf.value, leaf.form) if issubclass(type(leaf), ArrayTracer) else leaf


@dataclass
class _Lesson:
    """What a loop turned out to change, when the body of the loop around it was last traced.

    Starting from that, one trace confirms it. Otherwise a nest would take 2 ** depth traces.
    """

    ends: dict[str, Any] = field(default_factory=dict)  # by label, what a step leaves in each place
    arrays: list[str] = field(default_factory=list)  # the labels of places that hold written arrays
    inner: dict[Hashable, "_Lesson"] = field(default_factory=dict)


# The lesson of the loop whose body is being traced, and how many loops each line has begun in it.
_enclosing: ContextVar[tuple[_Lesson, Counter[Any]] | None] = ContextVar("loop", default=None)


def _has_steady_shape(thing: Any) -> bool:
    thing = thing.value if type(thing) is Maybe else thing
    shapes = (x.type.shape for x in tracers_among([thing]) if isinstance(x, ArrayTracer))
    return not any(bounds.unknowns(size) for shape in shapes for size in shape)


def _period(changes: Changes) -> int:
    pairs = (x for x in changes.places.values() if issubclass(type(x[0]), ArrayTracer))
    large = (x for x in pairs if dims.estimate(x[0].type.size) > FEW_ELEMENTS)
    successors, period = {id(old): id(new) for old, new in large}, 1
    for first, current in successors.items():
        for length in range(1, LONGEST_SWAP + 1):
            if current == first:
                period = math.lcm(period, length)
                break
            current = successors.get(current, 0)
    return period


class Loop:
    """`step` gives None, or an exit that is `NEXT` where the loop goes on.

    Attributes:
        period: After so many steps, large arrays that swap their names have them back.
    """

    def __init__(
        self,
        name: str,
        step: Callable[[], Exit | None],
        reach: Iterable[Any],
        index: Expr | None = None,
        count: Dim = 0,
    ) -> None:
        self._name, self._step, self._index, self._count = name, step, index, count
        self._snapshot = Snapshot(reach)
        self._lesson, self.period = _Lesson(), 1
        if enclosing := _enclosing.get():
            (outer, counts), line = enclosing, user_location()
            counts[line] += 1
            self._lesson = outer.inner.setdefault((line, counts[line]), self._lesson)
        self._forget()

    def _forget(self) -> None:
        self._variables: dict[Any, _Variable] = {}  # by place, `_Length` or the identity of a list
        self._arrays: dict[int, ArrayTracer] = {}
        self._lists: dict[int, list[Any]] = {}
        self._doubted: list[ArrayTracer] = []
        self._at_start, self._at_end = Aliases(), Aliases()

    def trace(self, stops_at_swaps: bool = False) -> None:
        is_guess = self._recall()
        while not self._attempt():
            self._region.is_active = False
            if stops_at_swaps and self.period > 1:
                return
            if is_guess and not self._is_foreseen:
                self._forget()
            is_guess = False
        if _enclosing.get():
            self._learn()

    def _recall(self) -> bool:
        lesson = self._lesson
        places = self._snapshot.places() if lesson.ends else {}
        if not places or not places.keys() >= {*lesson.ends, *lesson.arrays}:
            return False
        for label, end in lesson.ends.items():
            own = self._variables[places[label]] = _Variable(places[label].get())
            own.find_absent(places[label])
            own.take(label, end, self._index, may_be_absent=True)
            if own.absent is None:
                own.initial = pytree.tree_map(_detached, own.first)
        arrays = (places[label].get() for label in lesson.arrays)
        self._arrays = {id(x.root): x.root for x in arrays if issubclass(type(x), ArrayTracer)}
        return True

    def _learn(self) -> None:
        ends = {k.label: self._ends[k] for k in self._variables if isinstance(k, Place)}
        held = {id(place.get()): label for label, place in self._snapshot.places().items()}
        self._lesson.ends = {label: x for label, x in ends.items() if _has_steady_shape(x)}
        self._lesson.arrays = [held[key] for key in self._arrays if key in held]

    def _attempt(self) -> bool:
        """Returns whether this trace holds for every step."""
        self._region = region = Region(self._snapshot.iterators)
        lists = {key: list(items) for key, items in self._lists.items()}
        with interpreting(region), copies.set_aside() as self._records:
            starts, known = self._begin(), self._progress()
            lengths = {key: len(items) for key, items in self._lists.items()}
            inner = self._snapshot.renewed()
            with setting(_enclosing, (self._lesson, Counter[Any]())):
                exit = self._step()
            changes = inner.changes(region)
            self.period = _period(changes)
            self._is_foreseen = is_final = self._take(changes, lists) and known == self._progress()
            self._ends = {key: self._now(key, own) for key, own in self._variables.items()}
            if is_final:
                self._end(exit, {k: v[lengths[k] :] for k, v in self._lists.items()}, starts)
                is_final = known == self._progress()
        changes.set(is_new=False)
        self._doubted = changes.doubted
        for key, items in self._lists.items():
            items[:] = lists[key]
        for key, variable in self._variables.items():
            if isinstance(key, Place) and key.get() is not variable.first:
                key.put(variable.first)
            if variable.initial is MISSING and variable.absent is None:
                variable.initial = pytree.tree_map(_detached, variable.first)
        return is_final

    def _progress(self) -> tuple[int, ...]:
        return len(self._arrays), len(self._at_start), len(self._region.doubted)

    def _input(self, type: Type) -> Value:
        self._region.add_input(value := Value(type))
        return value

    def _begin(self) -> dict[Hashable, Any]:
        """Put unknown values in all that changes. Returns the arrays among them."""
        self._array_inputs = [self._input(array.type) for array in self._arrays.values()]
        for (key, array), value in zip(self._arrays.items(), self._array_inputs, strict=True):
            self._region.journal[key] = array, array.value
            array.hold(value)
        starts: dict[Hashable, Any] = {}
        built: dict[Any, Any] = {}
        for key, variable in self._variables.items():
            thing = variable.absent
            if thing is None and (layout := variable.layout):
                thing = built[key] = layout.built([self._input(slot.type) for slot in layout.slots])
                starts |= joining.by_slot(key, layout, thing)
            if isinstance(key, Place):
                key.put(thing)
        for key, items in self._lists.items():
            last = built[key] if type(built.get(key)) is tuple else ()
            earlier = Number(subtract(lift(built[_Length(key)]), size_as_array(len(last))))
            cause = "a list that a compiled loop appends to is read in that loop."
            way_out = f"Read only its length and its last {READABLE_ITEMS} items, as in x[-1]."
            items[:] = [Unavailable(cause, way_out, earlier), *last]
        self._at_start.note(self._slotted(lambda key, own: own.first, self._early()), None)
        self._at_start.link(starts)
        self._copies = copies.Copies(built)
        self._copies.stand_for({key: own.first for key, own in self._early().items()})
        for array in self._doubted:  # by an earlier step
            array.doubt()
        return starts

    def _early(self) -> dict[Any, _Variable]:
        return {key: own for key, own in self._variables.items() if own.absent is None}

    def _carried(self) -> dict[Any, _Variable]:
        """In the order of the carries."""
        late = {key: own for key, own in self._variables.items() if own.layout}
        return self._early() | late

    @staticmethod
    def _slotted(thing: Callable[[Any, _Variable], Any], variables: Any) -> dict[Hashable, Any]:
        own = (joining.by_slot(k, v.layout, thing(k, v)) for k, v in variables.items())
        return {key: leaf for leaves in own for key, leaf in leaves.items()}

    def _now(self, key: Any, variable: _Variable) -> Any:
        if isinstance(key, Place):
            return key.get()
        if type(key) is _Length:
            return length_of(self._lists[key.owner])
        return recent(self._lists[key], len(variable.first))

    def _take(self, changes: Changes, lists: dict[int, list[Any]]) -> bool:
        """Returns whether the step has changed nothing that was not foreseen.

        `lists` gets what each list that turns out to grow held before.
        """
        # An array that a variable holds only at first is written in later steps under that name.
        firsts = [old for place, (old, _) in changes.places.items() if place not in self._variables]
        replaced = {id(x.root) for x in tracers_among(firsts) if isinstance(x, ArrayTracer)}
        self._arrays |= {key: own[0] for key, own in changes.arrays.items() if key not in replaced}
        for place, (old, _) in changes.places.items():
            if id(place.holder) in self._lists or id(place.holder) in changes.appended:
                cause = f"a compiled loop both appends to a list and changes `{place.label}`."
                raise unsupported(cause, "Fill an array in its place.")
            if old is MISSING and not place.is_variable:
                cause = f"`{place.label}` is made by the first step of a compiled loop."
                raise unsupported(cause, "Give it a value before the loop.")
            self._variables.setdefault(place, _Variable(old))
        for key, (items, added) in changes.appended.items():
            before = lists.setdefault(key, items[: -len(added)])
            if key not in self._lists:
                self._lists[key] = items
                self._variables[key] = _Variable(recent(before, READABLE_ITEMS))
                with interpreting(self._region.parent or self._region):
                    self._variables[_Length(key)] = _Variable(length_of(before))
        is_foreseen = replaced.isdisjoint(changes.arrays)
        for key, own in self._variables.items():
            own.find_absent(key)
            label = key.label if isinstance(key, Place) else "the end of a list"
            is_foreseen &= not own.take(
                label, self._now(key, own), self._index, isinstance(key, Place)
            )
        return is_foreseen

    def _end(self, exit: Exit | None, added: dict[int, list[Any]], starts: Any) -> None:
        """Collect the outputs of a step."""
        self._exit, carried = exit, self._carried()
        ends = self._slotted(self._now, carried)
        pairs = zip(self._arrays.values(), self._array_inputs, strict=True)
        self._outputs = [self._region.renamed(array.value, old.type) for array, old in pairs]
        for key, own in carried.items():
            assert own.layout
            self._outputs += own.layout.values(self._now(key, own))
        self._returned = joining.layout_of(exit and exit.value, all_vary=True)
        if exit:
            if not is_unbound(exit.value):
                self._returned = joining.steady(self._returned, exit.value, None)
                self._outputs += self._returned.values(exit.value)
                ends |= joining.by_slot("value", self._returned, exit.value)
            goes = exit.code == NEXT
            if self._index is not None:
                goes = goes & (python_size(self._index) + 1 < python_size(self._count))
            self._outputs += [lift(exit.code), lift(goes)]
        self._last = {key: self._now(key, own) for key, own in carried.items()}
        self._last["value"] = exit and exit.value
        self._copies.stand_for(self._last)
        copies.share(tuple(item for items in added.values() for item in items))
        self._rows = {k: growth_of(self._lists[k], x, self._index) for k, x in added.items() if x}
        for growth in self._rows.values():
            self._outputs += growth.outputs
            ends |= growth.arrays
        for aliases in (self._at_start, self._at_end):
            aliases.note(ends, self._region)
        refuse_writes_to_items(self._at_end, starts, ends, self._arrays)

    def close(self, goes: Any) -> bool:
        """`goes` is whether there is a first step. Returns whether it reads only constants."""
        self._goes, region = goes, self._region
        late = [own.layout for own in self._carried().values() if own.absent is not None]
        late += [self._returned] * bool(self._exit and not is_unbound(self._exit.value))
        types = [slot.type for layout in late if layout for slot in layout.slots]
        types += [Type(INDEX), Type(BOOL)] if self._exit else []
        self._late = [self._input(type).type for type in types]
        self._body, self._captured = region.closed(self._name, self._outputs)
        firsts = self._slotted(lambda key, own: own.initial, self._early()).values()
        is_known = all(getattr(x, "is_constant", True) for x in (*firsts, *self._arrays.values()))
        symbols = free_symbols(at_step(self._body, self._index, 0))
        is_alone = all(n.op is not host_call and not n.regions for n in self._body.nodes)
        return is_known and is_alone and not self._captured and not symbols

    @property
    def nodes(self) -> int:
        return sum(1 for _ in self._body.walk())

    @property
    def multiplies_integers(self) -> bool:
        """A factorial or a power soon outgrows 64 bits, which only Python's own ints can."""
        nodes = (n for n in self._body.nodes if n.op.name in ("multiply", "power", "left_shift"))
        return any(
            n.result.type == Type(INDEX)
            and literal(n.operands[1]) is None
            and (n.op.name != "multiply" or literal(n.operands[0]) is None)
            and not (n.op.name == "power" and literal(n.operands[0]) in (-1, 0, 1))
            for n in nodes
        )

    def run(self) -> Exit | None:
        """Bind the loop, and put its results in their places."""
        initial = [array.value for array in self._arrays.values()]
        with folding():
            for own in self._early().values():
                assert own.layout
                initial += own.layout.values(own.initial)
            initial += [filled(type, 0) for type in self._late]
        results = iter(self._bound(initial))
        written = [(next(results), array) for array in self._arrays.values()]
        things = {
            key: own.layout.built(results) for key, own in self._carried().items() if own.layout
        }
        for (value, array), old, new in zip(
            written, self._array_inputs, self._body.outputs, strict=False
        ):
            if new is not old:
                array.write(value)
        for array in self._doubted:
            array.doubt()
        ends, value = self._slotted(lambda key, _: things[key], self._carried()), None
        code: Any = NEXT
        if self._exit:
            value = self._exit.value
            if not is_unbound(value):
                value = self._returned.built(results)
                ends |= joining.by_slot("value", self._returned, value)
            code = ArrayTracer(next(results), Form.SCALAR)
        for key, growth in self._rows.items():
            last = things[key] if self._variables[key].absent is None else ()
            ends |= growth.extend(guards.larger(self._count, 0), results, last)
        (self._at_end if self._goes is True else self._at_start).link(ends)
        exit = self._leave(things, code, value)
        copies.keep(self._records)
        left = copies.Copies(things | {"value": value})
        left.stand_for(self._last)
        if self._goes is not True:
            left.stand_for({key: own.first for key, own in self._early().items()})
        return exit

    def _bound(self, initial: list[Array]) -> Sequence[Array]:
        body, count = with_direct_access(self._body) if self._exit else self._body, len(initial)
        loop: dict[str, Any]
        indexed = {} if self._index is None else {"index": self._index}
        may_count = self._exit and self._rows and self._goes is True
        if may_count and (steps := steps_taken(body, initial, self._index)):
            self._count = steps
            loop = {"carries": count, "slices": 0, "length": self._count, "reverse": False}
            results = scan(*initial, *self._captured, body=body, **loop, **indexed)
            return [*results[: count - 1], *results[count:]]
        if self._exit is None:
            assert self._index is not None
            length = guards.larger(self._count, 0)
            return counted_loop([*initial, *self._captured], body, count, self._index, length)
        # A `while` has its condition first.
        order = [count - 1, *range(count - 1)]
        if self._index is None:
            initial[-2] = lift(np.where(self._goes, NEXT, DONE))
        initial[-1] = lift(self._goes)
        inputs = [*(body.inputs[i] for i in order), *body.inputs[count:]]
        outputs = [*(body.outputs[i] for i in order), *body.outputs[count:]]
        loop = {"body": Graph(body.name, inputs, body.nodes, outputs), "carries": count, **indexed}
        operands = [*(initial[i] for i in order), *self._captured]
        if not self._rows:
            return while_(*operands, **loop)[1:]
        results, taken = counted_while(operands, **loop)
        self._count = active_trace().late.new_size(taken)
        return [*results[1:count], *(first_rows(x, self._count) for x in results[count:])]

    def _leave(self, things: dict[Any, Any], code: Any, value: Any) -> Exit | None:
        exit = self._exit or exits.certain(NEXT)
        without_steps = (
            frozenset() if self._goes is True else {DONE if self._index is None else NEXT}
        )
        codes = (exit.codes - {NEXT} if self._index is None else exit.codes) | without_steps
        codes = codes or frozenset({DONE})  # it ends only by raising
        unbound = {}
        for key, own in self._variables.items():
            if isinstance(key, Place):
                key.put(things.get(key, own.absent))
                lacking = without_steps if own.absent is not None else ()
                unbound[key] = exit.unbound.get(key, frozenset()).union(lacking)
        return exits.settled(Exit(code, codes, value, unbound))
