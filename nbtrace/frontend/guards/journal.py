"""The calls to Python that one call of a traced function has made, so that none is made twice.

One call may be run several times over: in part while it is traced, by a variant that turns out not
to fit, and at last as plain Python if it stops at an error. Each run starts at the beginning of the
journal. A call that is found there gives what it gave before, and has no further effect.
"""

import itertools
import types
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceError
from nbtrace.frontend.guards.lent import Lending, Lent
from nbtrace.frontend.guards.objects import BY_VALUE, CODE, NUMBERS
from nbtrace.frontend.guards.sources import Source, same_contents
from nbtrace.ir.scopes import setting

# Beyond this the journal stops growing, and the call can no longer be run again.
MOST_JOURNAL_BYTES = 1 << 28


class Outcome(NamedTuple):
    """
    Attributes:
        written: The new contents of the arrays among the arguments, by their positions.
        copies: Those of the operands that the call has kept, by their positions.
        contents: By identity, the arrays in the result and what they held. A later call may
            write to them, before this one is found in the journal.
        containers: Those that it has kept, by their positions among the objects built for it.
        has_lost_a_change: Whether it has changed a container, or an array inside one.
    """

    result: Any = None
    error: Exception | None = None
    written: Mapping[int, np.ndarray] = {}
    copies: Mapping[int, Lent] = {}
    contents: Mapping[int, tuple[np.ndarray, np.ndarray]] = {}
    containers: Mapping[int, Lent] = {}
    has_lost_a_change: bool = False

    def as_given(self, leaf: Any) -> Any:
        return self.contents[id(leaf)][1] if id(leaf) in self.contents else leaf

    def with_contents(self) -> "Outcome":
        """Note what the arrays in the result hold, unless that has been done."""
        arrays = [x for x in pytree.flatten(self.result)[0] if type(x) is np.ndarray]
        if self.contents or not arrays:
            return self
        return self._replace(contents={id(x): (x, x.copy()) for x in arrays})

    def given(self) -> Any:
        if self.error:
            raise self.error
        return self.result


_NO_RESULT = Outcome()


def unbound(function: Any) -> tuple[Any, tuple[Any, ...]]:
    """A method's function and, in a tuple, its object. Anything else comes with an empty tuple."""
    kind = type(function)
    if kind is types.MethodType:
        return function.__func__, (function.__self__,)
    if kind in (types.BuiltinMethodType, types.MethodWrapperType):
        owner = function.__self__
        if isinstance(owner, type) and function.__name__ in ("mro", "__subclasses__"):
            return getattr(type, function.__name__), (owner,)
        if owner is not None and not isinstance(owner, types.ModuleType | type):
            # It may have come through `super`.
            members: Any = (vars(base).get(function.__name__) for base in type(owner).__mro__)
            name = function.__qualname__ if kind is types.MethodWrapperType else None
            found = (
                x for x in members if hasattr(x, "__objclass__") and name in (None, x.__qualname__)
            )
            return (own, (owner,)) if (own := next(found, None)) else (function, ())
    return function, ()


def _has_identity(x: Any) -> bool:
    return not issubclass(type(x), (*BY_VALUE, *NUMBERS, *CODE, np.ndarray, tuple))


def arrays_among(args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[np.ndarray]:
    return [x for x in (*args, *kwargs.values()) if type(x) is np.ndarray]


def outcome_of(
    function: Any, args: Any, kwargs: Any, may_write: bool = True, lent: Lending | None = None
) -> Outcome:
    arrays = arrays_among(args, kwargs) if may_write else []
    before, result, error = [array.copy() for array in arrays], None, None
    if lent:
        lent.begin(arrays, may_write)
    try:
        with setting(running, None):
            result = function(*args, **kwargs)
    except Exception as raised:
        error = raised
    copies, containers, is_lost = lent.end() if lent else ({}, {}, False)
    written = {i: x.copy() for i, x in enumerate(arrays) if not same_contents(x, before[i])}
    if error is not None:
        return Outcome(error=error, written=written, has_lost_a_change=is_lost)
    if written or copies or containers or is_lost or result is not None:
        return Outcome(result, None, written, copies, {}, containers, is_lost)
    return _NO_RESULT


class Journal:
    """
    Attributes:
        objects: By identity, the objects that the calls were given or gave, and may have changed.
        is_complete: Whether it has every call that was made.
    """

    def __init__(self) -> None:
        self._entries: dict[Hashable, list[Outcome | Callable[[], Any]]] = defaultdict(list)
        self._taken: Counter[Hashable] = Counter()
        self._bytes, self.is_complete = 0, True
        self.objects: dict[int, Any] = {}
        # Those that their own method has made known, as `fit` does. Its entry is not under them.
        self._late: set[int] = set()

    def __bool__(self) -> bool:
        """Whether any call has been made."""
        return bool(self._entries)

    @property
    def is_replaying(self) -> bool:
        return any(self._taken[key] < len(entries) for key, entries in self._entries.items())

    def awaits(self, function: Any, thing: Any) -> bool:
        """Whether an earlier run has called it with this object, and this one has not yet."""
        key = function.__qualname__, id(thing)
        return self._taken[key] < len(self._entries.get(key, ()))

    def position(self) -> Counter[Hashable]:
        return self._taken.copy()

    def rewind(self, position: Counter[Hashable] | None = None) -> None:
        self._taken = position or Counter()

    def call(
        self,
        function: Any,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        may_write: bool = True,
        again: Callable[[], Any] | None = None,
        lent: Lending | None = None,
    ) -> Outcome:
        """`again` computes the same result anew without an effect, so that it need not be kept."""
        # Calls are told apart by their function and their object, which each run finds alike.
        # What is printed is no such object: an earlier run may have printed the trace's own.
        name = getattr(function, "__qualname__", type(function))
        is_method = bool(args) and id(args[0]) in self.objects and id(args[0]) not in self._late
        key: Any = name, is_method and name != "print" and id(args[0])
        key += (args[1],) if name == "getattr" else ()
        entries, position = self._entries[key], self._taken[key]
        self._taken[key] += 1
        if position < len(entries):
            entry = entries[position]
            outcome = entry if isinstance(entry, Outcome) else Outcome(entry())
            for place, written in outcome.written.items():
                arrays_among(args, kwargs)[place][...] = written
            return outcome
        outcome = outcome_of(function, args, kwargs, may_write, lent)
        if self.is_complete:
            outcome = outcome if again else outcome.with_contents()
            entries.append(outcome if outcome.error or not again else again)
            self.note(outcome.result)
            if args and not is_method and id(args[0]) in self.objects:
                self._late.add(id(args[0]))
            copies = (x.copy for x in outcome.copies.values())
            kept = itertools.chain(outcome.written.values(), copies, *outcome.contents.values())
            self._bytes += sum(x.nbytes for x in kept)
            self.is_complete = self._bytes <= MOST_JOURNAL_BYTES
        return outcome

    def note(self, thing: Any) -> None:
        """Say that whatever is done with this object goes through the journal."""
        for item in thing if type(thing) is tuple else ():
            self.note(item)
        if _has_identity(thing):
            self.objects[id(thing)] = thing


@dataclass
class Run:
    """What the calls to Python need of the traced function's call that is going on.

    Attributes:
        examples: The family's, which each call adds to.
        token: That of the trace whose program is running, to which the `values` belong.
        objects: What those calls have given that is no array, by their keys.
        last_checks: For plain Python that finds its calls in the journal, to make as it ends.
    """

    journal: Journal = field(default_factory=Journal)
    examples: dict[Hashable, Any] = field(default_factory=dict)
    token: object = None
    values: Mapping[Source, Any] = field(default_factory=dict)
    objects: dict[Hashable, Any] = field(default_factory=dict)
    last_checks: list[Callable[[], None]] = field(default_factory=list)


running: ContextVar[Run | None] = ContextVar("running", default=None)

_WITHOUT_RUN: ContextVar[dict[Any, Any]] = ContextVar("objects")


def objects_of_this_run() -> dict[Any, Any]:
    """A backward pass runs after its call has ended, and has objects of its own."""
    if run := running.get():
        return run.objects
    if _WITHOUT_RUN.get(None) is None:
        _WITHOUT_RUN.set({})
    return _WITHOUT_RUN.get()


# Whether a program has run in this call already. What the journal does not hold must then refuse.
is_repetition: ContextVar[bool] = ContextVar("is_repetition", default=False)


class CannotRepeat(TraceError):
    """A call that the journal does not hold would be made a second time."""
