"""Warn of a gradient that is 0 because the argument is only compared, as in a bisection."""

import functools
import warnings
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Any

from nbtrace.autodiff.idioms.steps import Step
from nbtrace.core.errors import user_location
from nbtrace.core.primitive import primitive_of
from nbtrace.ir.graph import Graph, Location
from nbtrace.ops import elementwise as ew

_COMPARISONS = (ew.less, ew.less_equal, ew.equal, ew.not_equal)


class Comparisons:
    """For each slot of a tape, how to find the first line that compares it."""

    def __init__(self) -> None:
        self._first: dict[Any, Callable[[], Location | None]] = {}

    def note(self, step: Step, slots: Sequence[Any]) -> None:
        """`slots` has None for each operand that the tape does not follow."""
        if step.primitive in _COMPARISONS:
            line = user_location()
            self._first.update({slot: lambda: line for slot in slots if slot not in self._first})
        elif graphs := _graphs(step.attrs.values()):
            for slot in filter(None, slots):
                given = [other is slot for other in slots]
                self._first.setdefault(slot, functools.partial(_first_comparison, graphs, given))

    def warn(self, entries: Sequence[Any], unreached: Iterable[Any]) -> None:
        """If what follows from one of the `unreached` slots has been compared."""
        derived = dict.fromkeys(unreached)
        for entry in entries if derived and self._first else ():
            if not derived.keys().isdisjoint(entry.operands):
                derived.update(dict.fromkeys(filter(None, entry.results)))
        lines = (self._first[slot]() for slot in derived if slot in self._first)
        if line := next(filter(None, lines), None):
            message = (
                f"{line}: the result depends on an argument only through comparisons, such as this "
                "one, so its gradient is 0.\nThat is the slope of the program as it is written. "
                "For a root, end with a Newton step; for a special case, use its series."
            )
            warnings.warn_explicit(message, UserWarning, line.file, line.line, registry=_warned)


_warned: dict[Any, Any] = {}


def _graphs(attrs: Iterable[Any]) -> list[Graph]:
    """A compiled call has its graph in a program."""
    graphs = (getattr(attr, "graph", attr) for attr in attrs)
    return [graph for graph in graphs if isinstance(graph, Graph)]


def _first_comparison(graphs: Sequence[Graph], given: Sequence[bool]) -> Location | None:
    """Of what follows from the `given` operands. Each graph takes the last of them."""
    for graph in graphs:
        derived = set(compress(graph.inputs[::-1], given[::-1]))
        for node in graph.nodes:
            if not any(flags := [operand in derived for operand in node.operands]):
                continue
            if (
                line := node.location
                if node.op in _COMPARISONS
                else _first_comparison(node.regions, flags)
            ):
                return line
            derived.update(node.results if primitive_of(node.op).derivative else ())
    return None
