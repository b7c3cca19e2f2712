"""A little program that repeats, before each compiled call, what the trace read from outside.

Each step computes one slot from earlier ones, such as an attribute of an object or a sum of two
numbers. Guards on the slots decide whether the compiled variant still applies. The other slots
give it its inputs, and the objects that it stores into.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

Test = Callable[[Any], bool]

# The first two slots: the call's `(args, kwargs)`, and the list of their leaves.
ARGUMENTS, LEAVES = 0, 1


class Recalled(NamedTuple):
    """In place of a leaf that is to be returned or stored: whatever this slot holds."""

    slot: int


class Repeated(NamedTuple):
    """In place of such a leaf: the same object as an earlier one."""

    position: int


class _Step(NamedTuple):
    slot: int
    function: Callable[..., Any]
    sources: tuple[int, ...]


class Replay:
    def __init__(
        self,
        constants: list[Any],
        steps: Sequence[_Step],
        guards: Sequence[tuple[int, Test]],
        labels: Sequence[str],
    ) -> None:
        self._constants, self._steps, self._guards, self._labels = constants, steps, guards, labels

    def run(self, tree: Any, leaves: list[Any]) -> list[Any] | None:
        """The slots for a call, if it passes every guard."""
        slots = [tree, leaves, *self._constants]
        try:
            for slot, function, sources in self._steps:
                if len(sources) == 1:
                    slots[slot] = function(slots[sources[0]])
                else:
                    slots[slot] = function(*[slots[source] for source in sources])
            for slot, test in self._guards:
                if not test(slots[slot]):
                    return None
        except Exception:  # the plain function may not get that far: tracing again will tell
            return None
        return slots

    def changes(self, tree: Any, leaves: list[Any]) -> list[str]:
        """The names of everything that fails its guard."""
        slots, failed = [tree, leaves, *self._constants], []
        for slot, function, sources in self._steps:
            try:
                slots[slot] = function(*[slots[source] for source in sources])
            except Exception:
                failed.append(slot)
        failed += [slot for slot, test in self._guards if not _passes(test, slots[slot])]
        return [self._labels[slot] for slot in failed]


def _passes(test: Test, value: Any) -> bool:
    try:
        return test(value)
    except Exception:
        return False


class Reads:
    """Records the steps while tracing, and runs each as it is added."""

    def __init__(self, tree: Any, leaves: list[Any]) -> None:
        self.values: list[Any] = [tree, leaves]
        self.labels = ["the arguments"] * 2
        self._steps: dict[int, _Step] = {}
        self._guards: list[tuple[int, Test]] = []

    def constant(self, label: str, value: Any) -> int:
        self.values.append(value)
        self.labels.append(label)
        return len(self.values) - 1

    def add(self, label: str, function: Callable[..., Any], *sources: int) -> int:
        slot = self.constant(label, function(*(self.values[source] for source in sources)))
        self._steps[slot] = _Step(slot, function, sources)
        return slot

    def guard(self, slot: int, test: Test) -> None:
        self._guards.append((slot, test))

    def guard_identity(self, slot: int) -> None:
        if slot in self._steps:
            self.guard(slot, lambda now, before=self.values[slot]: now is before)  # type: ignore[misc]

    def replay(self, used: Iterable[int]) -> Replay:
        """Only what the guards and the `used` slots need. It keeps nothing of this call alive."""
        needed = {*used, *(slot for slot, _ in self._guards)}
        for step in reversed(self._steps.values()):
            needed.update(step.sources if step.slot in needed else ())
        is_constant = needed - self._steps.keys()
        constants = [x if slot in is_constant else None for slot, x in enumerate(self.values)]
        steps = [step for step in self._steps.values() if step.slot in needed]
        return Replay(constants[LEAVES + 1 :], steps, self._guards, self.labels)
