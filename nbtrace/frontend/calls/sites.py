"""One call to Python, as the running program makes it."""

import functools
import sys
import types
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nbtrace.core.errors import user_location, users_frame
from nbtrace.frontend.calls.loans import Borrowing, ContainerLoan, Loan, watch
from nbtrace.frontend.calls.results import Numeric, Outline, Reading, Surprise, Variety
from nbtrace.frontend.guards.journal import Outcome, Run, objects_of_this_run, outcome_of, running
from nbtrace.frontend.guards.lent import Lending
from nbtrace.frontend.guards.sources import same_contents
from nbtrace.frontend.tracers.context import eagerly, name_of
from nbtrace.frontend.tracers.deferred import Builder
from nbtrace.frontend.tracers.templates import rebuilt
from nbtrace.ir.dims import Shape
from nbtrace.ir.graph import Location
from nbtrace.ir.scopes import setting

MOST_EXAMPLES = 256


@dataclass(frozen=True)
class Manner:
    """What is known of a function that the program calls. By default, nothing is.

    Attributes:
        is_used: Whether its result is.
        only_looks: It changes none of its arguments.
        only_shows: Nor does its result follow from their numbers, as that of `print` does not.
        rehearse: Gives a result of the right types, and has no effect.
        is_pure: It has no effect, and so needs no place in the journal.
        replay: From its arguments before a call, None or a function that gives that result again.
        shape: Of its one result, if that has symbols. Then `rehearse` takes no arguments.
    """

    is_used: bool = True
    only_looks: bool = False
    only_shows: bool = False
    rehearse: Callable[..., Any] | None = None
    is_pure: bool = False
    replay: Callable[..., Any] | None = None
    shape: Shape = ()

    @property
    def takes_any_value(self) -> bool:
        """Whether it may be given the plain value of what has a gradient."""
        return self.only_shows or bool(self.rehearse)

    @property
    def may_write(self) -> bool:
        return not (self.only_looks or self.takes_any_value)


def site_of(function: Any) -> str:
    """The label of a call that is being made."""
    return f"{name_of(function)}() at {user_location()}"


_CALL = lambda function, args, kwargs: function(*args, **kwargs)  # noqa: E731


@functools.lru_cache(1024)
def _caller(location: Location, module: str, name: str) -> Callable[..., Any]:
    code = _CALL.__code__.replace(
        co_filename=location.file, co_firstlineno=location.line, co_name=name
    )
    return types.FunctionType(
        code, getattr(sys.modules.get(module), "__dict__", {"__name__": module})
    )


def users_caller() -> Callable[..., Any]:
    """What calls a function as if the user's line did. Warnings and log records look for that."""
    if not (frame := users_frame()[0]):
        return _CALL
    return _caller(user_location(), str(frame.f_globals.get("__name__")), frame.f_code.co_name)


def called_by(
    caller: Callable[..., Any], function: Any, is_used: bool = True
) -> Callable[..., Any]:
    """A result that is not used is dropped at once, with the arguments that it may hold."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = caller(function, args, kwargs)
        return result if is_used else None

    call.__qualname__ = getattr(function, "__qualname__", type(function).__name__)
    return call


def example_keys(label: str, args: Sequence[Any]) -> list[Hashable]:
    """The closer first: one helper may be called for arrays of several sizes."""
    return [(label, *(x for x in args if type(x) in (int, str))), label]


def remember(run: Run, label: str, args: Sequence[Any], outcome: Outcome) -> None:
    run.examples.update(dict.fromkeys(example_keys(label, args), outcome))
    for key in list(run.examples)[:-MOST_EXAMPLES]:
        del run.examples[key]


@dataclass
class Site:
    """
    Attributes:
        build: Gives the function, its arguments and its keywords.
        lasting: The positions of the arguments that outlive the call. The others are built for it.
        expected: None if the trace has had no example, so that the program must stop here.
        keys: Those under which later calls find the leaves of its result.
        refusal: Why the call could not be traced instead, if that was tried.
        loans: By the positions of the operands that the function may keep.
        exposes: Those of earlier calls, whose copies this one is apt to write to.
        borrowings: By the positions of the arrays among the leaves of its result.
        endangers: Those of earlier calls, which are read after this one.
    """

    label: str
    build: Builder
    caller: Callable[..., Any]
    manner: Manner
    lasting: Sequence[int]
    containers: ContainerLoan
    reading: Reading = Reading(is_used=False)  # noqa: RUF009
    expected: Outline | None = None
    keys: Sequence[object] = ()
    refusal: str = ""
    loans: dict[int, Loan] = field(default_factory=dict)
    exposes: Sequence[Loan] = ()
    borrowings: dict[int, Borrowing] = field(default_factory=dict)
    endangers: dict[Borrowing, None] = field(default_factory=dict)

    def __call__(self, *arrays: np.ndarray) -> list[np.ndarray]:
        outcome, args = self.outcome(arrays)
        found, leaves = self.reading.outline(outcome)
        if found != self.expected:
            if self.expected and outcome.error and not isinstance(outcome.error, StopIteration):
                raise outcome.error
            if run := running.get():
                remember(run, self.label, args, outcome)
                if self.expected:
                    seen = run.examples.pop((self.label, Variety), Variety())
                    run.examples[self.label, Variety] = seen.including(self.expected, found)
            raise Surprise(self.label)
        objects_of_this_run().update(zip(self.keys, leaves, strict=True))
        self._watch(outcome, leaves)
        given = zip(map(outcome.as_given, leaves), found.parts, strict=True)
        pairs = [pair for pair in given if type(pair[1]) is Numeric]
        sizes = [x.shape[a] for x, part in pairs for a, n in enumerate(part.shape) if n is None]
        return [*(x for x, _ in pairs), *outcome.written.values(), *sizes * (not self.manner.shape)]

    def _watch(self, outcome: Outcome, leaves: list[Any]) -> None:
        """Check and note the memory that foreign code shares with the program."""
        objects = objects_of_this_run()
        if outcome.containers:  # of a call in a loop, only the latest are kept
            self.containers.require_harmless(objects.get(self.containers, {}))
            objects[self.containers] = outcome.containers
        for borrowing in self.endangers:
            borrowing.require_unchanged(objects, self.label)
        for loan in self.exposes:
            if lent := objects.get(loan):
                loan.require_harmless(lent)
        for position, borrowing in self.borrowings.items():
            if borrowing.is_watched:
                objects[borrowing] = leaves[position], outcome.as_given(leaves[position]).copy()
        for position, loan in self.loans.items():
            if loan.needs_watching and (lent := outcome.copies.get(position)):
                watch(loan, lent, objects)

    def again(self, *arrays: np.ndarray) -> Callable[[], list[np.ndarray]] | None:
        """Before a call: a function that gives its result once more, if that is worth it."""
        if not (self.manner.replay and self.expected and self.expected.structure is None):
            return None
        with eagerly():
            _, args, kwargs = self.build(iter(arrays))
        replay = self.manner.is_used and self.manner.replay(*args, **kwargs)
        return (lambda: [replay()]) if replay else None

    def outcome(self, operands: Sequence[np.ndarray]) -> tuple[Outcome, Sequence[Any]]:
        """Make the call, or find it in the journal. Also gives its arguments."""
        run, manner = running.get(), self.manner
        with eagerly():
            homes = self._homes(operands)
            arrays = [homes.get(at, x) for at, x in enumerate(operands)]
            with setting(rebuilt, built := list[Any]()):
                function, args, kwargs = self.build(iter(arrays))
            call = called_by(self.caller, function, manner.is_used)
            lent = None if manner.takes_any_value else Lending(arrays, built, self.containers.named)
            if run is None or manner.is_pure:
                outcome = outcome_of(call, args, kwargs, manner.may_write, lent)
            else:
                for position in self.lasting:
                    run.journal.note(args[position])
                again = manner.replay and manner.replay(*args, **kwargs)
                outcome = run.journal.call(call, args, kwargs, manner.may_write, again, lent)
        for at, kept in outcome.copies.items():
            if at not in homes and at in self.loans and (home := self.loans[at].home):
                home.adopt(kept)
        if outcome.written or outcome.has_lost_a_change:
            # The program makes that write itself, and may not have read its input yet.
            outcome = outcome.with_contents()
            for at, array in homes.items():
                if self.loans[at].is_outside and not same_contents(array, operands[at]):
                    array[...] = operands[at]
        self.containers.require_harmless({}, outcome.has_lost_a_change)
        return outcome, args

    def _homes(self, operands: Sequence[np.ndarray]) -> dict[int, np.ndarray]:
        """Those that hold the operands' values.

        Each gets a new array object to which its views refer, so that its holders can be counted.
        """
        found = ((at, loan.find(operands)) for at, loan in self.loans.items() if loan.find)
        current = ((at, x) for at, x in found if x is not None and same_contents(x, operands[at]))
        return {at: as_strided(x) for at, x in current}
