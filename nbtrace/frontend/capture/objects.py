"""Attributes, globals and closure cells as converted code reads and stores them.

Stores go to an overlay. So a trace changes nothing outside, and at its end it knows what each
compiled call must store.
"""

import functools
import operator
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.attributes import has_attribute_hooks, member_of
from nbtrace.frontend.calls.folding import as_key
from nbtrace.frontend.capture.dicts import DictMirror, Globals
from nbtrace.frontend.capture.inputs import TraceInputs, items_of
from nbtrace.frontend.convert.syntax import HOOKS
from nbtrace.frontend.guards.objects import (
    BY_VALUE,
    MISSING,
    cell_contents,
    class_member,
    contents_of,
)
from nbtrace.frontend.guards.sources import Source, child_label
from nbtrace.frontend.guards.stores import ATTRIBUTE, ITEM, OPTIONAL, Store, has_own
from nbtrace.frontend.tracers.context import Trace, current_trace
from nbtrace.frontend.tracers.regions import Region
from nbtrace.frontend.tracers.values import is_numeric

_attribute = object.__getattribute__


def _own_attribute(owner: Any, name: str) -> Any:
    """Without the `__getattr__` of the user's, which is converted."""
    try:
        for kind in type(owner).__mro__:
            if name in kind.__dict__:
                return _attribute(owner, name)
        # Each call reads it again, and raising an error would take longer than all the rest.
        return dict.get(_attribute(owner, "__dict__"), name, MISSING)
    except AttributeError:
        return MISSING


# Before an attribute's name, for the flag that says whether this call has set it.
_IS_SET = "whether it has set "


class TraceObjects:
    def __init__(self, trace: Trace, inputs: TraceInputs) -> None:
        self._trace, self._inputs, self._recorder = trace, inputs, trace.recorder
        self.stored: dict[tuple[Source, str], Any] = {}
        self._first: dict[tuple[Source, str], Any] = {}  # as they were read
        self._caches: set[tuple[Source, str]] = set()
        self._cells: dict[
            int, tuple[Source, types.CellType, Any]
        ] = {}  # a mirror, and what it held
        self._namespaces: dict[int, Globals] = {}
        self._functions: dict[types.FunctionType, types.FunctionType] = {}
        self._own_classes: dict[int, type] = {}
        self._defaults_copied: set[str] = set()
        self._pairs: dict[Any, tuple[Any, Any]] = {}  # stores are compared by their identity

    # Attributes

    def defined(self, kind: type) -> None:
        """A class that the traced code makes is new at each call, so it is nothing outside."""
        self._own_classes[id(kind)] = kind

    def get(self, owner: Any, name: str, varies: bool = False) -> Any:
        """An attribute of an outside object, or MISSING."""
        if id(owner) in self._own_classes and name in vars(owner):
            return getattr(owner, name)
        is_named = isinstance(owner, type | types.ModuleType)
        source = self._inputs.source_of(owner, owner.__name__ if is_named else "")
        if (key := (source, name)) not in self.stored and key not in self._first:
            label = _label(source, name)
            if has_attribute_hooks(type(owner)) and not is_named:
                found = self._recorder.call(
                    label, _own_attribute, source, self._recorder.constant(label, name)
                )
            else:
                found = self._recorder.attr(label, source, name)
            self._first[key] = self._inputs.wrap(found, varies)
        return self.stored[key] if key in self.stored else self._first[key]

    def put(self, owner: Any, name: str, value: Any, is_cache: bool = False) -> None:
        """What `is_cache` is stored only if it can be."""
        if isinstance(owner, type) and name in self._defaults_copied:
            cause = f"a class's `{name}` changes after an instance has set its own on some paths."
            raise unsupported(cause, "Set it in `__init__`.")
        if id(owner) in self._own_classes:
            return type.__setattr__(owner, name, value)
        if isinstance(current_interpreter().scope, Region) and not is_cache:
            self.get(owner, name)  # which it keeps where the block does not run
            if self._is_classes(owner, name):
                self._first.setdefault((self._inputs.source_of(owner), _IS_SET + name), False)
        self.stored[key := (self._inputs.source_of(owner), name)] = value
        if (flag := (key[0], _IS_SET + name)) in self._first:
            self.stored[flag] = True
        (self._caches.add if is_cache else self._caches.discard)(key)

    def _is_classes(self, owner: Any, name: str) -> bool:
        """Whether the instance has only its class's default, as yet."""
        source = self._inputs.source_of(owner)
        if isinstance(owner, type) or class_member(type(owner), name) is MISSING:
            return False
        is_stored = (source, name) in self.stored and (source, _IS_SET + name) not in self._first
        return not (
            is_stored or self._recorder.guard_on(source, functools.partial(has_own, name=name))
        )

    def has_stored(self, owner: Any, name: str) -> bool:
        return (
            self._inputs.is_itself(owner) and (self._inputs.source_of(owner), name) in self.stored
        )

    def has_stores(self, owner: Any) -> bool:
        """For an outside object."""
        source = self._inputs.source_of(owner)
        return any(own is source for own, _ in self.stored)

    def inherited(self, thing: Any, name: Any) -> Any:
        """The class's default, which an instance gets on the paths where it sets none itself."""
        default = MISSING if isinstance(thing, dict) else class_member(type(thing), name)
        if default is MISSING or hasattr(type(default), "__get__"):
            return MISSING
        self._defaults_copied.add(name)
        return member_of(type(thing), name)

    def attributes(self, thing: Any) -> dict[str, Any]:
        """As `vars`, with the slots."""
        if not self._inputs.is_itself(thing):
            return contents_of(thing)
        source = self._inputs.source_of(thing)
        names = self._recorder.guard_on(source, _attribute_names)
        stored = (name for owner, name in self.stored if owner is source and _IS_SET not in name)
        return {name: self.get(thing, name) for name in (*names, *stored)}

    def fields(self, thing: Any) -> dict[str, Any] | None:
        """For `pytree`, of a dataclass."""
        return self.attributes(thing) if current_trace() and self._inputs.is_itself(thing) else None

    # Functions

    def namespace(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self._namespaces:
            self._namespaces[id(real)] = Globals(
                self._trace, self._recorder.constant("the globals", real)
            )
        return self._namespaces[id(real)]

    def rebound(self, function: types.FunctionType, code: types.CodeType, hooks: Any) -> Any:
        """The function with this code, and with mirrors of its globals, cells and defaults."""
        if function not in self._functions:
            source = self._inputs.source_of(function, function.__name__)
            # A notebook's automatic reload gives the same function new code.
            self._recorder.guard_identity(
                self._recorder.attr(function.__name__, source, "__code__")
            )
            cells = (
                types.CellType(hooks) if name == HOOKS else self._cell(source, name)
                for name in code.co_freevars
            )
            new = types.FunctionType(
                code, self.namespace(function.__globals__), None, None, (*cells,)
            )
            if function.__defaults__:
                new.__defaults__ = self.get(function, "__defaults__")
            if function.__kwdefaults__:
                new.__kwdefaults__ = self.get(function, "__kwdefaults__").copy()
            self._functions[function] = new
        return self._functions[function]

    def _cell(self, of: Source, name: str) -> types.CellType:
        function = self._recorder.values[of]
        position = function.__code__.co_freevars.index(name)
        real = function.__closure__[position]
        source: Source = self._recorder.constant(name, real)
        if of.label in self._trace.choices.varying:  # later calls have other functions
            closure = self._recorder.attr(name, of, "__closure__")
            source = self._recorder.call(name, operator.itemgetter(position), closure)
        if id(real) not in self._cells:
            mirror, first = types.CellType(), MISSING
            if cell_contents(real) is not MISSING:
                first = mirror.cell_contents = self._inputs.wrap(
                    self._recorder.attr(name, source, "cell_contents")
                )
            self._cells[id(real)] = source, mirror, first
        elif source is not self._cells[id(real)][0]:
            self._recorder.guard_identity(
                self._recorder.call(name, operator.is_, source, self._cells[id(real)][0])
            )
        return self._cells[id(real)][1]

    # What has been stored

    def dicts(self) -> list[DictMirror]:
        return [*self._namespaces.values(), *self._inputs.dicts]

    def holders(self) -> Iterator[tuple[Any, str, Any]]:
        """All that holds outside state for this trace, with a name and with what it first held."""
        yield self.stored, "", self._first
        for mirror in self.dicts():
            yield mirror, "" if type(mirror) is Globals else mirror.source.label, mirror.first
        for source, cell, first in self._cells.values():
            yield cell, source.label, {"cell_contents": first}
        for source, mirror, keys, items in self._inputs.containers:
            if not isinstance(mirror, tuple | frozenset):
                yield (
                    mirror,
                    source.label,
                    items if keys is None else dict(zip(keys, items, strict=True)),
                )

    def stores(self) -> Iterator[tuple[Store, Any]]:
        """Of attributes, entries and variables, with their new values."""
        yield from self._container_stores()
        for (source, name), value in self.stored.items():
            is_kept = (source, name) not in self._caches or all(
                map(_is_data, pytree.flatten(value)[0])
            )
            if not is_kept or _IS_SET in name or self._first.get((source, name), MISSING) is value:
                continue
            if (flag := self.stored.get((source, _IS_SET + name), True)) is True:
                yield Store(*ATTRIBUTE, source, name, _label(source, name)), value
            else:
                pair = self._pairs.setdefault((id(flag), id(value)), (flag, value))
                yield Store(*OPTIONAL, source, name, _label(source, name)), pair
        for mirror in self.dicts():
            for key, value in mirror.stored():
                if not (type(mirror) is Globals and key.startswith("__")):
                    yield Store(*ITEM, mirror.source, as_key(key), mirror.label_of(key)), value
        for source, cell, first in self._cells.values():
            if (value := cell_contents(cell, first)) is not first:
                yield Store(*ATTRIBUTE, source, "cell_contents", source.label), value

    def _container_stores(self) -> Iterator[tuple[Store, Any]]:
        for source, mirror, keys, before in self._inputs.containers:
            details, now = items_of(mirror)
            new_keys = details[0] if details else range(len(now))
            old = dict(zip(keys or range(len(before)), before, strict=True))
            changed = [
                (k, v) for k, v in zip(new_keys, now, strict=True) if old.get(k, MISSING) is not v
            ]
            keeps_places = list(new_keys)[: len(old)] == list(old) and (
                details or len(now) == len(old)
            )
            may_be_row = self._inputs.copied_rows and type(mirror) is list
            if not keeps_places or (
                changed and (may_be_row or (not details and type(mirror) is not list))
            ):
                if not may_be_row or not keeps_places:
                    self._inputs.hand_over(mirror)
                cause = f"this function changes `{source.label}` in a way that cannot be compiled."
                raise unsupported(cause, "Return the value, and store it outside the function.")
            access = ITEM if isinstance(mirror, list | dict) else ATTRIBUTE
            for key, value in changed:
                yield Store(*access, source, as_key(key), child_label(source.label, key)), value

    @contextmanager
    def without_stores(self, region: str) -> Iterator[None]:
        """Around an inner graph, which may run many times or later, but is traced once and now."""
        before = dict(self.stores())
        yield
        for store, value in self.stores():
            if before.get(store, MISSING) is not value:
                cause = f"{region} stores to `{store.label}`, which cannot be compiled."
                raise unsupported(cause, "Return the value from it, and store it afterwards.")


def _label(owner: Source, name: str) -> str:
    return f"{owner.label}.{name.removeprefix('_stored_')}"


def _attribute_names(thing: Any) -> tuple[str, ...]:
    return tuple(name for name, value in contents_of(thing).items() if value is not MISSING)


def _is_data(leaf: Any) -> bool:
    return is_numeric(leaf) or isinstance(leaf, BY_VALUE)
