"""Where paths meet, a list, a dict or a dataclass is built anew, and so is no longer the old one.

That shows only if the program has two ways to it, and changes it by one. Nothing notices a change
to a list as it happens, so all are compared with what they held once the function has returned.
"""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import attributed_to, unsupported, user_location
from nbtrace.frontend.flow.snapshots import Snapshot, containers_in
from nbtrace.ir.graph import Location
from nbtrace.ir.scopes import setting

_records: ContextVar[list["_Record"] | None] = ContextVar("records", default=None)


def _contents(container: Any) -> tuple[Any, list[Any]]:
    if type(container) is np.ndarray:
        return container.tobytes(), []
    details, items = pytree.split(container) or (None, ())
    return details, list(items)


@dataclass
class _Record:
    """`sources` are those that it stands for on some path."""

    container: Any
    is_shared: bool = False
    is_compared: bool = False
    sources: list[Any] = field(default_factory=list)
    location: Location | None = field(default_factory=user_location)

    def __post_init__(self) -> None:
        self._held = _contents(self.container)

    def has_changed(self) -> bool:
        (keys, old), (new_keys, new) = self._held, _contents(self.container)
        return keys != new_keys or [*map(id, old)] != [*map(id, new)]


class Copies:
    """The containers that a branch or a loop has just built, and put in their places."""

    def __init__(self, things: Mapping[Any, Any]) -> None:
        self._own = {path: _Record(x) for path, x in containers_in(things).items()}
        self._others = set[int]()
        if self._own:
            self._others = Snapshot.of_variables().holders - {id(x) for x in self._built()}
            keep(list(self._own.values()))

    def _built(self) -> list[Any]:
        return [record.container for record in self._own.values()]

    def stand_for(self, things: Mapping[Any, Any]) -> None:
        """What their places, or any further ones, held on one path."""
        sources = containers_in(things)
        counts = Counter(map(id, sources.values()))
        for path, source in sources.items():
            if (own := self._own.get(path)) and own.container is not source:
                own.sources.append(source)
                own.is_shared |= counts[id(source)] > 1 or id(source) in self._others
                if id(source) in self._others:
                    share(source)
            elif own:
                own.is_shared |= counts[id(source)] > 1


def share(thing: Any) -> None:
    """Say that there is a copy of it, which a change would not reach."""
    keep([_Record(x, is_shared=True) for x in containers_in({0: thing}).values()])


def lend(array: np.ndarray) -> None:
    """Say that a library has kept this copy of an array, so that neither may change."""
    keep([_Record(array, is_shared=True)])


def compare(first: Any, second: Any) -> None:
    """Say that two containers were found not to be the same, which copies never are."""
    if type(first) is type(second) and not isinstance(first, tuple) and pytree.split(first):
        keep([_Record(first, is_compared=True), _Record(second, is_compared=True)])


def keep(records: list[Any]) -> None:
    if (kept := _records.get()) is not None:
        kept += records


def set_aside() -> AbstractContextManager[Any]:
    """Around a trace that may be abandoned. Gives the records, to `keep` if it is not."""
    return setting(_records, [])


def checked(function: Callable[[], Any]) -> Any:
    """Call a function, and refuse it if it has changed what a branch or a loop has copied."""
    with setting(_records, []) as records:
        result = function()
    if records:
        _check(records)
    return result


def _check(records: list[_Record]) -> None:
    shared = {id(record.container) for record in records if record.is_shared}
    while more := {id(r.container) for r in records if shared & {*map(id, r.sources)}} - shared:
        shared |= more
    for record in (record for record in records if id(record.container) in shared):
        kind = type(record.container).__name__
        is_copied = record.is_shared or not shared.isdisjoint(map(id, record.sources))
        if record.is_compared:
            cause = f"`is` cannot tell which {kind} a loop or a branch has chosen."
            way_out = "Choose its position in a list, and compare that"
        elif is_copied and record.has_changed():
            cause = f"this line gives a {kind} a second name, and it is changed later."
            way_out = "Use a copy of it here"
        else:
            continue
        with attributed_to(record.location):
            raise unsupported(cause, f"{way_out}; or use partial_trace.")
