"""All that a block could change, so that its changes can be found, taken back and made again.

A block is traced once, whether it will run never or many times. So each place that it changes must
become a result of the branch or a carry of the loop. Places are variables, and the entries of the
containers and objects that those lead to. Arrays note their own writes, in the `Region`.
"""

import copy
import functools
import gc
import inspect
import types
from collections import Counter, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NoReturn

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, current_interpreter, interpreting
from nbtrace.frontend.convert.syntax import ADDED, HOOKS
from nbtrace.frontend.guards.objects import (
    BUFFERS,
    MISSING,
    cell_contents,
    contents_of,
    has_contents,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import Trace, current_trace
from nbtrace.frontend.tracers.deferred import Proxy, deferred, target_of
from nbtrace.frontend.tracers.regions import Region
from nbtrace.frontend.tracers.unavailable import available


@dataclass(frozen=True)
class Place:
    """An entry of a dict or a list, an attribute, or what a cell holds."""

    holder: Any = field(compare=False)
    key: Any
    label: str = field(compare=False)
    identity: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "identity", id(self.holder))

    @property
    def is_variable(self) -> bool:
        """To read one that has no value is an error. Of any other place, code may ask that."""
        return isinstance(self.holder, types.CellType)

    def get(self) -> Any:
        if self.is_variable:
            return cell_contents(self.holder, MISSING)
        if isinstance(self.holder, dict):
            return self.holder.get(self.key, MISSING)
        is_list = isinstance(self.holder, list)
        return self.holder[self.key] if is_list else getattr(self.holder, self.key, MISSING)

    def put(self, value: Any) -> None:
        base: Any = type if isinstance(self.holder, type) else object
        if isinstance(self.holder, dict | list):
            if value is MISSING:
                getattr(self.holder, "forget", self.holder.__delitem__)(self.key)
            else:
                self.holder[self.key] = value
        elif value is MISSING:
            base.__delattr__(self.holder, self.key)
        else:
            base.__setattr__(self.holder, self.key, value)


@dataclass
class Changes:
    """Each place and each array with its old and its new contents, and what lists have gained."""

    places: dict[Place, tuple[Any, Any]] = field(default_factory=dict)
    arrays: dict[int, tuple[ArrayTracer, Array, Array]] = field(default_factory=dict)
    appended: dict[int, tuple[list[Any], list[Any]]] = field(default_factory=dict)
    doubted: list[ArrayTracer] = field(default_factory=list)

    def set(self, is_new: bool) -> None:
        for place, contents in self.places.items():
            if place.get() is not contents[is_new]:
                place.put(contents[is_new])
        for written, *values in self.arrays.values():
            written.hold(values[is_new])
        for array in self.doubted:
            array.set_doubt(is_new)

    def as_left(self, thing: Any) -> Any:
        """With a copy for each container in it that was changed, as the block has left that."""
        changed = {place.identity for place in self.places} | self.appended.keys()
        if changed.isdisjoint(map(id, containers_in({0: thing}).values())):
            return thing
        self.set(is_new=True)
        for items, added in self.appended.values():
            items += added
        copied = pytree.tree_map(lambda leaf: leaf, thing)
        self.take_back()
        return copied

    def take_back(self) -> None:
        for items, added in self.appended.values():
            del items[-len(added) :]
        self.set(is_new=False)

    @contextmanager
    def made(self, region: Region) -> Iterator[None]:
        self.set(is_new=True)
        with interpreting(region):
            yield
        self.set(is_new=False)


def containers_in(things: Mapping[Any, Any]) -> dict[Any, Any]:
    """Those that can be changed, by their paths."""
    found: dict[Any, Any] = {}
    stack: list[Any] = [((key,), thing) for key, thing in things.items()]
    while stack:
        path, thing = stack.pop()
        if parts := pytree.split(thing):
            items = zip(parts[0][0], parts[1], strict=True) if parts[0] else enumerate(parts[1])
            stack += [((*path, key), item) for key, item in items]
            found |= {} if isinstance(thing, tuple) else {path: thing}
    return found


class Snapshot:
    def __init__(self, roots: Iterable[Any]) -> None:
        self._trace, self.iterators = current_trace(), set[int]()
        self._holders: dict[int, tuple[Any, str, Any]] = {}
        stack = [(root, "") for root in roots] + [x[:2] for x in self._outside()]
        seen: dict[int, Any] = {}
        while stack:
            thing, label = stack.pop()
            if id(thing) not in seen:
                seen[id(thing)] = thing
                stack += self._enter(thing, label)

    @staticmethod
    def of_variables() -> "Snapshot":
        """Of all that the converted functions that are running can reach."""
        roots, frame = list[Any](), inspect.currentframe()
        while frame := frame and frame.f_back:
            if HOOKS in frame.f_code.co_freevars:
                roots += [x for name, x in frame.f_locals.items() if not name.startswith(ADDED)]
        return Snapshot(roots)

    @property
    def holders(self) -> set[int]:
        return set(self._holders)

    @property
    def is_outdated(self) -> bool:
        return not all(has_contents(x, entries) for x, _, entries in self._holders.values())

    def _outside(self) -> list[tuple[Any, str, Any]]:
        return list(self._trace.objects.holders()) if self._trace else []

    def _enter(self, thing: Any, label: str) -> Iterable[tuple[Any, str]]:
        kind = type(thing)
        if issubclass(kind, Proxy):
            return () if deferred(thing) else [(target_of(thing), label)]
        if kind is types.FunctionType:
            return self._enter_function(thing, label)
        if kind is types.MethodType:
            return [(thing.__self__, label), (thing.__func__, label)]
        if kind is types.BuiltinMethodType or kind is types.MethodWrapperType:
            return [(thing.__self__, label)]
        if kind is functools.partial:
            return [(thing.func, label), (thing.args, label), (thing.keywords, label)]
        if issubclass(kind, tuple):
            return [(item, label) for item in thing]
        if issubclass(kind, (dict, list, set, deque, types.CellType, *BUFFERS)):
            is_fixed = kind is np.ndarray and not thing.flags.writeable
            return () if is_fixed else self._hold(thing, label)
        if issubclass(kind, Iterator):
            self.iterators.add(id(thing))
            if not is_plain_object(kind):
                inner = gc.get_referents(thing)
                return [(x, label) for x in inner if issubclass(type(x), Iterator | tuple)]
        if issubclass(kind, type):
            is_local = is_plain_object(thing) and "<locals>" in thing.__qualname__
            return [*self._hold(thing, label), (thing.__bases__, label)] if is_local else ()
        if not is_plain_object(kind) or (self._trace and self._trace.inputs.is_itself(thing)):
            return ()
        return [*self._hold(thing, label), (kind, label)]

    def _enter_function(self, function: Any, label: str) -> Iterable[tuple[Any, str]]:
        """In a trace, one that is not converted is outside, and the trace has what it changes."""
        names = function.__code__.co_freevars
        is_converted = HOOKS in names or not self._trace or type(function.__globals__) is not dict
        if is_ours(function) or not is_converted:
            return ()
        cells = [x for x in zip(function.__closure__ or (), names, strict=True) if x[1] != HOOKS]
        defaults = [(function.__defaults__, label), (function.__kwdefaults__, label)]
        named = []
        if not self._trace:
            self._hold(namespace := function.__globals__, "")
            named = [(namespace[x], x) for x in names_in(function.__code__) if x in namespace]
        return [*cells, *defaults, *named, *self._hold(function, label)]

    def _hold(self, thing: Any, label: str) -> list[tuple[Any, str]]:
        entries = contents_of(thing)
        self._holders[id(thing)] = thing, label, entries
        is_keyed = isinstance(entries, dict)
        items = [x for key, x in entries.items() if key != "__builtins__"] if is_keyed else entries
        return [
            (x, label) for x in items if type(x) not in (int, float, complex) and not _is_array(x)
        ]

    def renewed(self) -> "Snapshot":
        """Of the same holders, as they are now."""
        new, holders = copy.copy(self), [*self._outside(), *self._holders.values()]
        new._holders = {id(x): (x, label, contents_of(x)) for x, label, _ in holders}
        return new

    def changes(self, region: Region | None = None) -> Changes:
        """A trace may have met further outside variables since, and knows their first values."""
        found, holders = Changes(), dict(self._holders)
        for holder, label, first in self._outside():
            before = holders.get(id(holder), (None, None, first))[2]
            holders[id(holder)] = (
                holder,
                label,
                first | before if isinstance(first, dict) else before,
            )
        for holder, label, before in holders.values():
            now = contents_of(holder)
            if isinstance(now, dict):
                is_ordered = isinstance(holder, dict) and not hasattr(holder, "forget")
                if label and is_ordered and not _keeps_order(before, now):
                    _refuse_order(label)
                for key in before | now:
                    if key == "__warningregistry__":  # Python adds it at a module's first warning
                        continue
                    old, new = before.get(key, MISSING), now.get(key, MISSING)
                    if old is MISSING and key in now and self._trace:
                        old = self._trace.objects.inherited(holder, key)
                    if old is not new and (key in now or not _is_unread(holder, self._trace)):
                        found.places[Place(holder, key, _label(holder, label, key))] = old, new
            elif not has_contents(holder, before):
                _note_list(found, holder, label, before, now)
        if region:
            found.arrays = {key: (x, old, x.held) for key, (x, old) in region.journal.items()}
            found.doubted = list(region.doubted)
        return found

    def places(self) -> dict[str, Place]:
        """By their labels, those that have one to themselves."""
        found = [
            Place(holder, key, _label(holder, label, key))
            for holder, label, entries in self._holders.values()
            for key in (
                entries
                if isinstance(entries, dict)
                else range(len(entries) * (type(holder) is list))
            )
        ]
        counts = Counter(place.label for place in found)
        return {place.label: place for place in found if counts[place.label] == 1}

    def restore(self) -> None:
        """Put back what any holder held, but for the bytes of a stream."""
        for holder, label, before in self._holders.values():
            if has_contents(holder, before):
                continue
            if isinstance(before, dict):
                for key in before | contents_of(holder):
                    if (place := Place(holder, key, label)).get() is not before.get(key, MISSING):
                        place.put(before.get(key, MISSING))
            elif isinstance(holder, np.ndarray):
                holder[...] = np.frombuffer(before[0], holder.dtype).reshape(holder.shape)
            elif isinstance(holder, list | set | deque):
                holder.clear()
                (holder.update if isinstance(holder, set) else holder.extend)(before)


def names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        yield from names_in(constant) if isinstance(constant, types.CodeType) else ()


def _is_array(x: Any) -> bool:
    return issubclass(type(x), ArrayTracer)


def _keeps_order(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
    return [key for key in first if key in second] == [key for key in second if key in first]


def _refuse_order(label: str) -> NoReturn:
    cause = f"a compiled loop or branch decides the order of the keys of `{label}`."
    raise unsupported(cause, "Give the dict all its keys before, and only assign to them.")


def refuse_other_orders(*sides: Changes) -> None:
    """Of the keys that both sides of a branch add to one dict."""
    added = [
        {place: None for place, (old, _) in side.places.items() if old is MISSING} for side in sides
    ]
    for owner in {place.identity for place in added[0] if isinstance(place.holder, dict)}:
        first, second = ({x: x for x in own if x.identity == owner} for own in added)
        name, is_entry, _ = next(iter(first)).label.partition("[")
        if is_entry and not _keeps_order(first, second):
            _refuse_order(name)


def _is_unread(holder: Any, trace: Trace | None) -> bool:
    """An outside attribute that was read has a first value, but no entry until it is stored."""
    return trace is not None and holder is trace.objects.stored


def _label(holder: Any, label: str, key: Any) -> str:
    if isinstance(holder, types.CellType):
        return label
    if not label and isinstance(key, str | tuple):
        return key if isinstance(key, str) else key[-1]
    return f"{label}[{key!r}]" if isinstance(holder, dict | list) else f"{label}.{key}"


def _note_list(found: Changes, holder: Any, label: str, before: Any, now: Any) -> None:
    if not isinstance(holder, list) or len(now) < len(before):
        cause = f"`{label}`, a {type(holder).__name__}, is changed in a compiled loop or branch."
        raise unsupported(
            cause, "Use an array that the function makes itself, or append to a list."
        )
    for position, (old, new) in enumerate(zip(before, now, strict=False)):
        if old is not new:
            found.places[Place(holder, position, _label(holder, label, position))] = old, new
    if len(now) > len(before):
        found.appended[id(holder)] = holder, now[len(before) :]


def refuse_outer_iterators(things: Iterable[Any]) -> None:
    """Tracing would advance one once, however often the block runs."""
    region = current_interpreter().scope
    if isinstance(region, Region) and any(id(thing) in region.iterators for thing in things):
        cause = "an iterator that was made outside a compiled loop or branch is advanced in it."
        raise unsupported(cause, "Index an array in its place.")


def refuse_resuming(items: Any) -> None:
    """Tracing runs an iterator to its end, past the step at which values may leave the loop."""
    own = Snapshot([items]).iterators if issubclass(type(items), Iterator) else None
    if own and own & Snapshot.of_variables().iterators:
        cause = "values may end this loop early, and its iterator could be used again."
        raise unsupported(cause, "Make the iterator in the `for` statement, or index an array.")


def iterated(items: Any) -> Any:
    refuse_outer_iterators([available(items)])
    return items


@contextmanager
def traced_once(what: str, *functions: Any) -> Iterator[None]:
    """Around functions that run once now, but any number of times in the program."""
    snapshot = Snapshot(functions)
    yield
    changes = snapshot.changes()
    if changes.places or changes.appended:
        changed = f"`{next(iter(changes.places)).label}`" if changes.places else "a list"
        cause = f"{what} stores to {changed}, but it is traced only once."
        raise unsupported(cause, "Return what changes, as a loop's carry or a branch's result.")
