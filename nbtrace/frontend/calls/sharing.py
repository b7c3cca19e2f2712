"""A trace keeps its stores to itself until the call ends, so code without hooks cannot see them.

Before such code is called, this finds what it can reach of the state that the trace has changed.
An object is then left to the running program altogether, and anything else is refused.
"""

import functools
import gc
import sys
import types
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from nbtrace.core.errors import attributed_to, unsupported, user_location
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.resolver import is_convertible, is_function, only_holds
from nbtrace.frontend.calls.results import Handle
from nbtrace.frontend.calls.sites import Manner
from nbtrace.frontend.flow import copies
from nbtrace.frontend.guards.objects import (
    DEAD_ENDS,
    class_member,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Trace
from nbtrace.frontend.tracers.templates import Template
from nbtrace.frontend.tracers.tracer import Form


@dataclass
class Reach:
    """All that some objects lead to.

    Attributes:
        by_libraries: The identities of what a library's code may read, in any of its parts.
        by_users: Those of what the user's code may read, by one of the `names` that it mentions.
        is_opaque: Whether one of them is of a compiled class, which may hold any array unseen.
    """

    by_libraries: set[int] = field(default_factory=set)
    by_users: set[int] = field(default_factory=set)
    names: set[Hashable] = field(default_factory=set)
    arrays: list[np.ndarray] = field(default_factory=list)
    is_opaque: bool = False

    def sees(self, owner: Any, key: Any) -> bool:
        is_named = type(key) is not str or key in self.names or type(owner) is types.CellType
        return id(owner) in self.by_libraries or (id(owner) in self.by_users and is_named)

    def overlaps(self, array: Any) -> bool:
        return self.is_opaque or any(np.may_share_memory(array, x) for x in self.arrays)


def _mentioned(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from _mentioned(constant) if type(constant) is types.CodeType else ()
        yield from [constant] * (type(constant) is str)


def reach_of(roots: Iterable[Any], only_shows: bool) -> Reach:
    """What `only_shows` its arguments reads no state, unless it calls the user's code."""
    reach, waiting = Reach(), [(x, False) for x in roots]
    while waiting:
        thing, is_by_user = waiting.pop()
        kind = type(thing)
        if issubclass(kind, DEAD_ENDS):
            continue
        is_by_user |= is_convertible(thing) or is_plain_object(kind)
        found = reach.by_users if is_by_user else reach.by_libraries
        if id(thing) in found or is_ours(thing):
            continue
        found.add(id(thing))
        if issubclass(kind, np.ndarray) and (is_by_user or not only_shows):
            reach.arrays.append(thing)
        elif hasattr(kind, "__dlpack__") and not only_shows:
            _add_memory(thing, reach)
        elif is_users(kind.__module__) and not (is_plain_object(kind) or is_function(thing)):
            reach.is_opaque |= not only_shows
        waiting += ((part, is_by_user) for part in _parts(thing, reach))
    if only_shows:
        reach.by_libraries.clear()
    return reach


def _add_memory(array: Any, reach: Reach) -> None:
    """Of another library's array. One that will not show its memory may hold others, too."""
    try:
        reach.arrays.append(np.from_dlpack(array))
    except (BufferError, RuntimeError):
        reach.is_opaque = True


def _parts(thing: Any, reach: Reach) -> Iterable[Any]:
    kind = type(thing)
    if kind is types.FunctionType:
        names = {*_mentioned(thing.__code__)} if is_convertible(thing) else set()
        reach.names |= names
        reach.by_users.update([id(thing.__globals__)] * bool(names))
        named = (thing.__globals__[name] for name in names & thing.__globals__.keys())
        return [*named, *(thing.__closure__ or ()), thing.__defaults__]
    if issubclass(kind, type):
        return [*vars(thing).values(), *thing.__bases__] if is_users(thing.__module__) else ()
    return () if kind is types.ModuleType else gc.get_referents(thing)


def settle_shared(
    trace: Trace, roots: Sequence[Any], only_shows: bool = False, may_wait: bool = False
) -> list[Source]:
    """For a call that is given these objects. Gives those of the program's own that it reaches.

    If it `may_wait`, the call is made at run time, where it can share an object with the program.
    """
    values, stores = trace.recorder.values, [store for store, _ in trace.objects.stores()]
    written = [x for x in trace.effects.arrays if x.tracer.was_written]
    if not (stores or written or trace.effects.handed_over):
        return []
    reach = reach_of(roots, only_shows)
    for store in stores:
        if reach.sees(owner := values[store.owner], store.key):
            if may_wait and trace.inputs.is_outside(view := trace.inputs.view_of(owner)):
                trace.inputs.hand_over(view)
            _refuse("foreign code", store.label)
    for shared in written:
        if reach.overlaps(shared.array):
            _refuse("foreign code", shared.label)
    reached = reach.by_libraries | reach.by_users
    return [source for source in trace.effects.handed_over if id(values[source]) in reached]


def shared_by_call(
    trace: Trace, manner: Manner, template: Template, function: Any, args: Any
) -> list[Source]:
    """As `settle_shared`, for a call that the running program makes."""
    handles = [x for x in template.handles if isinstance(x, Handle)]
    if not manner.is_used and (only_holds(function) or function is setattr):
        _keep_unchanged(trace, template)
        for handle in handles:
            handle.let_go()
        return []
    if _only_fetches(function, args):
        return []
    for handle in handles:
        handle.require_current()
    if manner.rehearse:
        return []
    roots = [*map(trace.inputs.thing_of, template.outside), *[sys.stdout] * (function is print)]
    roots += [x.example for x in handles]
    settle = functools.partial(settle_shared, trace, roots, manner.only_shows, True)
    if current_interpreter().scope is not trace.stage:  # a loop's next step follows all its stores
        trace.effects.at_end.append(settle)
    return settle()


def _only_fetches(function: Any, args: Any) -> bool:
    """Whether it gives a part of an object as it is, and computes nothing from the other parts."""
    if function is not getattr:
        return only_holds(function)
    return not hasattr(type(class_member(args[0].__class__, args[1])), "__get__")


def _keep_unchanged(trace: Trace, template: Template) -> None:
    """An outside container keeps copies of these, which a later change would not reach."""
    for container in template.containers:
        copies.share(container)
    arrays = [x.root for x in template.tracers if type(x) is ArrayTracer and x.form is Form.ARRAY]
    counts, location = [x.writes for x in arrays], user_location()

    def look() -> None:
        written = (x for x in trace.effects.arrays if x.tracer.was_written)
        outer = {id(x.tracer) for x in written if not x.is_result}
        if counts != [x.writes for x in arrays] or not outer.isdisjoint(map(id, arrays)):
            with attributed_to(location):
                cause = "this line gives an array a second name, and it is changed later."
                raise unsupported(cause, "Use a copy of it here; or use partial_trace.")

    trace.effects.at_end += [look] * bool(arrays)


def _refuse(reader: str, changed: str) -> NoReturn:
    cause = f"{reader} may read `{changed}`, but cannot see how this function changes that."
    raise unsupported(cause, "Make that change, or this call, outside the function.")


def refuse_overlaps(trace: Trace) -> None:
    """Each call that gives an array gives a tracer of its own, which sees no other's writes."""
    arrays = trace.effects.arrays
    for written in (x for x in arrays if x.tracer.was_written):
        for other in arrays:
            is_result = other.is_result or written.is_result
            if is_result and other is not written and np.shares_memory(other.array, written.array):
                _refuse(other.label, written.label)
