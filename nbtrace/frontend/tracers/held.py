"""A part of a library's value that is no array, such as the index of a Series."""

from collections.abc import Callable
from typing import Any

from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.context import active_trace


class Held:
    """With a `source`, each compiled call finds its own `thing` there, and this is an example."""

    __slots__ = ("source", "thing")

    def __init__(self, thing: Any, source: Source | None = None) -> None:
        self.thing, self.source = thing, source

    def __eq__(self, other: Any) -> bool:
        return type(other) is Held and self.fact(_are_equal, other)

    def derived(self, function: Callable[..., Any], *others: "Held", part: str = "") -> "Held":
        operands = (self, *others)
        if not (sources := [x.source for x in operands if x.source is not None]):
            return Held(function(*(x.thing for x in operands)))
        recorder = active_trace().recorder
        sources = [
            recorder.constant("", x.thing) if x.source is None else x.source for x in operands
        ]
        source = recorder.call(sources[0].label + part, function, *sources)
        return Held(recorder.values[source], source)

    def fact(self, function: Callable[..., Any], *others: "Held") -> Any:
        """A result that later calls must share."""
        found = self.derived(function, *others)
        return (
            found.thing if found.source is None else active_trace().inputs.specialise(found.source)
        )

    def wrapped(self) -> Any:
        """What traced code sees of it."""
        return self.thing if self.source is None else active_trace().inputs.wrap(self.source)


def _are_equal(first: Any, second: Any) -> bool:
    return first is second or bool(first.equals(second))
