"""A little program that repeats, before each compiled call, what the trace read from outside.

Each step computes one slot from earlier ones, such as an attribute of an object or a sum of two
numbers. Guards on the slots decide whether the compiled variant still applies. The other slots
give it its inputs, and the objects that it stores into.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from nbtrace.core.forking import cached_property
from nbtrace.core.specialised import Source

Test = Callable[[Any], bool]

# The first two slots: the call's `(args, kwargs)`, and the list of their leaves.
ARGUMENTS, LEAVES = 0, 1


Slots = Mapping[int, Any]


class Recalled(NamedTuple):
    """In place of a leaf that is to be returned or stored: whatever this slot holds."""

    slot: int


class Repeated(NamedTuple):
    """In place of such a leaf: the same object as an earlier one."""

    position: int


class IfPresent:
    """In place of a tensor that the plain function may have as None. A further output says."""


class _Step(NamedTuple):
    slot: int
    function: Callable[..., Any]
    sources: tuple[int, ...]


class _Guard(NamedTuple):
    """It holds if the slot has the very object `same`, or else passes `test`."""

    slot: int
    same: Any
    test: Test | None

    def holds(self, value: Any) -> bool:
        try:
            return value is self.same or bool(self.test and self.test(value))
        except Exception:
            return False


_NOTHING = object()


class Replay:
    def __init__(
        self,
        constants: Mapping[int, Any],
        steps: Sequence[_Step],
        guards: Sequence[_Guard],
        used: Collection[int],
        labels: Sequence[str],
    ) -> None:
        self._constants, self._steps, self._guards = constants, steps, guards
        self._used, self._labels = used, labels

    @cached_property
    def run(self) -> Callable[[Any, list[Any]], Slots | None]:
        """From a call's tree and leaves to the slots that it uses, if it passes every guard."""
        source = Source("tree", "leaves")
        names = self.write(source, "tree", "leaves", "return None")
        source.add(f"return {{{', '.join(f'{slot}: {names[slot]}' for slot in self._used)}}}")
        return source.function()

    def write(self, source: Source, tree: str, leaves: str, miss: str) -> dict[int, str]:
        """Add the steps and the guards to a function, and give the slots' names there."""
        names = {slot: source.constant(value) for slot, value in self._constants.items()}
        read = {*self._used, *(slot for step in self._steps for slot in step.sources)}
        for slot, expression in [(ARGUMENTS, tree), (LEAVES, leaves)]:
            if slot in read:
                names[slot] = source.variable(expression)
        source.add("try:", "    pass")
        for slot, function, sources in self._steps:
            names[slot] = source.variable()
            value = source.call(function, *(names[earlier] for earlier in sources))
            source.add(f"    {names[slot]} = {value}")
        for slot, same, test in self._guards:
            fails = [f"{names[slot]} is not {source.constant(same)}"] * (same is not _NOTHING)
            fails += [f"not {source.call(test, names[slot])}"] if test else []
            source.add(f"    if {' and '.join(fails)}: {miss}")
        # The plain function may not get as far as the fault: tracing again will tell.
        source.add("except Exception:", f"    {miss}")
        return names

    def changes(self, tree: Any, leaves: list[Any]) -> list[str]:
        """The names of everything that fails its guard."""
        slots, failed = {ARGUMENTS: tree, LEAVES: leaves, **self._constants}, []
        for slot, function, sources in self._steps:
            try:
                slots[slot] = function(*[slots[source] for source in sources])
            except Exception:
                slots[slot] = None
                failed.append(slot)
        failed += [guard.slot for guard in self._guards if not guard.holds(slots[guard.slot])]
        return [self._labels[slot] for slot in failed]


class Reads:
    """Records the steps while tracing, and runs each as it is added."""

    def __init__(self, tree: Any, leaves: list[Any]) -> None:
        self.values: list[Any] = [tree, leaves]
        self.labels = ["the arguments"] * 2
        self._steps: dict[int, _Step] = {}
        self._guards: list[_Guard] = []
        self._identical: set[int] = set()

    def constant(self, label: str, value: Any) -> int:
        self.values.append(value)
        self.labels.append(label)
        return len(self.values) - 1

    def add(self, label: str, function: Callable[..., Any], *sources: int) -> int:
        slot = self.constant(label, function(*(self.values[source] for source in sources)))
        self._steps[slot] = _Step(slot, function, sources)
        return slot

    def add_lookup(self, label: str, function: Callable[..., Any], slot: int, *more: Any) -> int:
        """`function(the slot's value, *more)`. A built-in function takes far less than a lambda."""
        return self.add(label, function, slot, *(self.constant(label, value) for value in more))

    def guard(self, slot: int, test: Test, same: Any = _NOTHING) -> None:
        """`same` is an object that is sure to pass, and so spares the test."""
        self._guards.append(_Guard(slot, same, test))

    def guard_identity(self, slot: int) -> None:
        if slot in self._steps and slot not in self._identical:
            self._identical.add(slot)
            self._guards.append(_Guard(slot, self.values[slot], None))

    def replay(self, used: Iterable[int]) -> Replay:
        """Only what the guards and the `used` slots need. It keeps nothing of this call alive."""
        used = set(used)
        needed = {*used, *(guard.slot for guard in self._guards)}
        for step in reversed(self._steps.values()):
            needed.update(step.sources if step.slot in needed else ())
        constants = {s: self.values[s] for s in needed - self._steps.keys() - {ARGUMENTS, LEAVES}}
        steps = [step for step in self._steps.values() if step.slot in needed]
        return Replay(constants, steps, tuple(self._guards), used, self.labels)
