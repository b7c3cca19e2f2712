"""Record what a trace reads from outside, and repeat that before each compiled call.

The guards decide whether a compiled variant still applies. The other sources give it its inputs,
and the objects that it stores into.
"""

from collections.abc import Callable, Collection, Hashable, Iterable, Mapping, Sequence
from typing import Any

from nbtrace.core.forking import cached_property
from nbtrace.core.specialised import CodeWriter
from nbtrace.frontend.guards.objects import MISSING
from nbtrace.frontend.guards.sources import (
    ABSENT,
    ARGUMENTS,
    LEAVES,
    Attr,
    Call,
    Constant,
    Gives,
    Guard,
    Is,
    Item,
    Source,
    Test,
)

# What each source holds in one call.
Values = Mapping[Source, Any]


class Guards:
    """`sources` are in the order in which they are read. A call needs the values of the `used`."""

    def __init__(
        self, sources: Sequence[Source], guards: Sequence[Guard], used: Collection[Source]
    ) -> None:
        self.sources, self.guards, self._used = sources, guards, used

    @cached_property
    def run(self) -> Callable[[Any, list[Any]], Values | None]:
        """From a call's tree and leaves to the values that it uses, if it passes every guard."""
        code = CodeWriter("tree", "leaves")
        names = self.write(code, "tree", "leaves", "return None")
        code.add(f"return {{{', '.join(f'{code.constant(x)}: {names[x]}' for x in self._used)}}}")
        return code.function()

    def write(self, code: CodeWriter, tree: str, leaves: str, miss: str) -> dict[Source, str]:
        """Add the reads and the guards to a function, and give the sources' names there."""
        given = {ARGUMENTS: tree, LEAVES: leaves}
        names = {x: code.variable(given[x]) for x in self.sources if x in given}
        names |= {x: code.constant(x.value) for x in self.sources if isinstance(x, Constant)}
        code.add("try:", "    pass")
        for source in self.sources:
            if step := source.step:
                names[source] = code.variable()
                code.add(
                    f"    {names[source]} = {code.call(step[0], *(names[x] for x in step[1]))}"
                )
        for guard in self.guards:
            code.add(f"    if {guard.test.fails(code, names[guard.source])}: {miss}")
        # The plain function may not get as far as the fault: tracing again will tell.
        code.add("except Exception:", f"    {miss}")
        return names

    def changes(self, tree: Any, leaves: list[Any]) -> list[str]:
        """The labels of all that cannot be read, or fails its guard."""
        values, failed = {ARGUMENTS: tree, LEAVES: leaves}, []
        for source in self.sources:
            try:
                values.setdefault(source, _read(source, values))
            except Exception:
                failed.append(source.label)
        for guard in self.guards:
            try:
                failed += [] if guard.test.holds(values[guard.source]) else [guard.source.label]
            except Exception:
                failed.append(guard.source.label)
        return failed


def _read(source: Source, values: Values) -> Any:
    if step := source.step:
        return step[0](*(values[operand] for operand in step[1]))
    return source.value if isinstance(source, Constant) else values[source]


class Recorder:
    """Makes sources while tracing, and reads each at once. `values` has what they held."""

    def __init__(self, tree: Any, leaves: list[Any]) -> None:
        self.values: dict[Source, Any] = {ARGUMENTS: tree, LEAVES: leaves, ABSENT: MISSING}
        self._made: dict[Hashable, Any] = {}
        self._guards: dict[Hashable, Guard] = {}

    def _add(self, key: Hashable, source: Source) -> Any:
        if key not in self._made:
            self.values[source] = _read(source, self.values)
            self._made[key] = source
        return self._made[key]

    def constant(self, label: str, value: Any) -> Constant:
        return self._add((Constant, id(value)), Constant(label, value))

    def attr(self, label: str, owner: Source, name: str) -> Source:
        return self._add((Attr, owner, name), Attr(label, owner, self.constant(label, name)))

    def item(self, label: str, owner: Source, key: Any) -> Source:
        return self._add((Item, owner, key), Item(label, owner, self.constant(label, key)))

    def call(self, label: str, function: Callable[..., Any], *operands: Source) -> Source:
        """Each is read on its own, since its result may be a new object that is then changed."""
        return self.known(source := Call(label, function, operands), _read(source, self.values))

    def known(self, source: Source, value: Any) -> Source:
        """Add one that has been read already."""
        self.values[source] = value
        return source

    def guard(self, source: Source, test: Test) -> None:
        self._guards.setdefault(
            (source, type(test), getattr(test, "function", None)), Guard(source, test)
        )

    def guard_identity(self, source: Source) -> None:
        if not isinstance(source, Constant):
            self.guard(source, Is(self.values[source]))

    def guard_on(self, source: Source, function: Callable[[Any], Any]) -> Any:
        """Give a function of a source's value, which later calls must share."""
        self.guard(source, Gives(function, result := function(self.values[source])))
        return result

    def was_read(self, source: Source) -> bool:
        """Whether anything has been read from inside this source's value."""
        return any(x.step and source in x.step[1] for x in self.values)

    def guards(self, used: Iterable[Source] = ()) -> Guards:
        """Only what the guards and the `used` sources need. It keeps nothing of this call alive."""
        used = set(used)
        needed = {*used, *(guard.source for guard in self._guards.values())}
        for source in reversed(self.values):
            needed.update(source.step[1] if source.step and source in needed else ())
        return Guards([x for x in self.values if x in needed], [*self._guards.values()], used)
