"""Attributes, globals and closure cells as converted code reads and stores them."""

import functools
import inspect
import operator
import types
from abc import ABC, abstractmethod
from typing import Any

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.outside.mirrors import (
    MISSING,
    Choices,
    Mirrors,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.outside.reads import Reads
from nbtrace.frontend.outside.watch import cell_contents
from nbtrace.frontend.python import reflection
from nbtrace.frontend.regions import Region


class Globals(dict[str, Any]):
    """A module's globals as converted code sees them. Python stores into the dict itself."""

    def __init__(self, hooks: "Variables", real: dict[str, Any]) -> None:
        super().__init__(
            {
                k: real[k]
                for k in ("__name__", "__builtins__", "__package__", "__spec__")
                if k in real
            }
        )
        self.hooks, self.real, self.first = hooks, real, dict(self)
        self.slot = hooks.reads.constant("the globals", real)

    def __missing__(self, name: str) -> Any:
        if name not in self.real:
            raise KeyError(name)
        slot = self.hooks.reads.add_lookup(name, operator.getitem, self.slot, name)
        self[name] = self.first[name] = self.hooks.admit(slot)
        return self[name]


class _ReadOnly(dict[str, Any]):
    """The `__dict__` of an outside object."""

    def _refuse(self, *args: Any, **kwargs: Any) -> Any:
        raise unsupported("a change to `__dict__` cannot be traced.", "Use setattr.")

    __setitem__ = __delitem__ = update = pop = popitem = setdefault = clear = _refuse


class _Attributes:
    """`hooks.of(x)`: its attributes are those of x, as the trace sees them."""

    __slots__ = ("pair",)

    def __init__(self, hooks: "Variables", thing: Any) -> None:
        object.__setattr__(self, "pair", (hooks, thing))

    def __getattribute__(self, name: str) -> Any:
        hooks, thing = object.__getattribute__(self, "pair")
        return hooks.attribute(thing, name)

    def __setattr__(self, name: str, value: Any) -> None:
        hooks, thing = object.__getattribute__(self, "pair")
        hooks.set_attribute(thing, name, value)

    def __delattr__(self, name: str) -> None:
        hooks, thing = object.__getattribute__(self, "pair")
        if hooks.is_outside(thing) or isinstance(thing, type | types.ModuleType):
            raise unsupported("deleting an outside attribute cannot be traced.", "Set it to None.")
        delattr(thing, name)


class Variables(Mirrors, ABC):
    def __init__(self, reads: Reads, choices: Choices) -> None:
        super().__init__(reads, choices)
        self.namespaces: dict[int, Globals] = {}
        self.cells: dict[int, tuple[int, types.CellType, Any]] = {}  # slot, mirror, first contents
        self.stored: dict[tuple[int, str], Any] = {}  # by the owner's slot
        self.first_read: dict[tuple[int, str], Any] = {}
        self._own_classes: dict[int, type] = {}
        self._defaults_copied: set[str] = set()

    def defined(self, kind: type) -> type:
        """A class that the traced code makes is new at each call, so it is nothing outside."""
        return self._own_classes.setdefault(id(kind), kind)

    @abstractmethod
    def callee(self, function: Any) -> Any:
        """Properties and `__setattr__` are calls, which `Hooks` follows."""

    def of(self, thing: Any) -> Any:
        if reflection.is_disguised(thing):
            return reflection.Disguise(thing)
        kind = type(thing)
        if kind is super:
            is_followed = is_users(thing.__thisclass__.__module__)
        elif isinstance(thing, types.ModuleType):
            is_followed = is_users(thing.__name__)
        elif kind is types.FunctionType:
            is_followed = self.is_outside(thing) and not is_ours(thing)
        elif issubclass(kind, type):
            is_followed = is_users(thing.__module__)
        else:
            is_followed = is_plain_object(kind)
        return _Attributes(self, thing) if is_followed else thing

    def get(self, owner: Any, name: str, varies: bool = False) -> Any:
        """An attribute of an outside object, or MISSING."""
        if id(owner) in self._own_classes and name in vars(owner):
            return getattr(owner, name)
        slot = self.slot_of(
            owner, getattr(owner, "__name__", "") if isinstance(owner, type) else ""
        )
        key = slot, name
        if key not in self.stored and key not in self.first_read:
            label = f"{self.reads.labels[slot]}.{name.removeprefix('_stored_')}"
            self.first_read[key] = self.admit(
                self.reads.add_lookup(label, getattr, slot, name, MISSING), varies
            )
        return self.stored[key] if key in self.stored else self.first_read[key]

    def put(self, owner: Any, name: str, value: Any) -> None:
        if isinstance(owner, type) and name in self._defaults_copied:
            cause = f"a class's `{name}` changes after an instance has set its own on some paths."
            raise unsupported(cause, "Set it in `__init__`.")
        if id(owner) in self._own_classes:
            return type.__setattr__(owner, name, value)
        if isinstance(current_interpreter().scope, Region):
            self.get(owner, name)  # which it keeps where the block does not run
        self.stored[self.slot_of(owner), name] = value

    def inherited(self, thing: Any, name: Any) -> Any:
        """The class's default, which an instance gets on the paths where it sets none itself."""
        default = MISSING if isinstance(thing, dict) else self._class_member(type(thing), name)
        if default is MISSING or hasattr(type(default), "__get__"):
            return MISSING
        self._defaults_copied.add(name)
        return self.get(type(thing), name)

    def attributes(self, thing: Any) -> dict[str, Any]:
        """As `vars`."""
        if not self.is_outside(thing):
            return dict(vars(thing))
        slot = self.slot_of(thing)
        names = self.pinned(self.reads.add(self.reads.labels[slot], lambda x: tuple(vars(x)), slot))
        return {n: self.get(thing, n) for n in (*names, *(n for s, n in self.stored if s == slot))}

    def attribute(self, thing: Any, name: str, default: Any = MISSING) -> Any:
        value = (
            self._lookup(thing, name)
            if type(self.of(thing)) is _Attributes
            else reflection.attribute(thing, name, MISSING)
        )
        if value is MISSING and default is MISSING:
            raise AttributeError(f"{type(thing).__name__!r} object has no attribute {name!r}")
        return default if value is MISSING else value

    def _lookup(self, thing: Any, name: str) -> Any:
        if isinstance(thing, types.ModuleType):
            namespace = self._globals(vars(thing))
            return (
                namespace[name]
                if name in namespace or name in vars(thing)
                else self.get(thing, name)
            )
        if type(thing) is super:
            return self._inherited(thing, name)
        is_class = isinstance(thing, type)
        if name == "__dict__" and not is_class and self.is_outside(thing):
            return _ReadOnly(self.attributes(thing))
        kind = thing if is_class else type(thing)
        is_outside = is_class or self.is_outside(thing)
        is_own = not is_class and (
            name in getattr(thing, "__dict__", ())
            or (is_outside and (self.slot_of(thing), name) in self.stored)
        )
        member = MISSING if is_own else self._class_member(kind, name)
        if not is_class and isinstance(member, property):
            return self.callee(self.get(kind, name).fget)(thing)
        if not is_class and isinstance(member, functools.cached_property):
            if is_outside:
                slot = self.slot_of(thing)
                self.pinned(self.reads.add(name, lambda x: name in vars(x), slot))
            self._store(thing, name, value := self.callee(self.get(kind, name).func)(thing))
            return value
        if member is not MISSING and not hasattr(type(member), "__get__"):
            # Plain data. If the trace has stored it in some class, it must see that.
            holders = (
                c
                for c in kind.__mro__
                if self.is_outside(c) and (self.slot_of(c), name) in self.stored
            )
            holder = next(holders, None)
            if holder or not is_outside:
                return self.get(holder or kind, name)
        if is_outside:
            return self.get(thing, name)
        if isinstance(member, types.FunctionType):
            self.get(kind, name)
        return getattr(thing, name, MISSING)

    def _inherited(self, proxy: Any, name: str) -> Any:
        """An attribute of `super()`."""
        bases = proxy.__self_class__.__mro__
        base = next(
            (b for b in bases[bases.index(proxy.__thisclass__) + 1 :] if name in vars(b)), object
        )
        member = self.get(base, name) if is_users(base.__module__) else None
        if isinstance(member, property) and member.fget:
            return self.callee(member.fget)(proxy.__self__)
        is_data = member is not None and not callable(member)
        return member if is_data else getattr(proxy, name, MISSING)

    def _class_member(self, kind: type, name: str) -> Any:
        for base in kind.__mro__:
            if self.is_outside(base) and (self.slot_of(base), name) in self.stored:
                return self.stored[self.slot_of(base), name]
            if name in vars(base):
                return vars(base)[name]
        return MISSING

    def set_attribute(self, thing: Any, name: str, value: Any) -> None:
        member = inspect.getattr_static(type(thing), name, None)
        if type(seen := self.of(thing)) is not _Attributes:
            setattr(seen, name, value)
        elif isinstance(thing, types.ModuleType):
            self._globals(vars(thing))[name] = value
        elif isinstance(member, property) and member.fset:
            self.callee(member.fset)(thing, value)
        elif isinstance(
            custom := self._class_member(type(thing), "__setattr__"), types.FunctionType
        ):
            self.callee(custom)(thing, name, value)
        else:
            self._store(thing, name, value)

    def _store(self, thing: Any, name: str, value: Any) -> None:
        """As `object.__setattr__`."""
        if isinstance(thing, type) or self.is_outside(thing):
            self.put(thing, name, value)
        else:
            object.__setattr__(thing, name, value)

    def _globals(self, real: dict[str, Any]) -> Globals:
        if id(real) not in self.namespaces:
            self.namespaces[id(real)] = Globals(self, real)
        return self.namespaces[id(real)]

    def _cell(self, name: str, real: types.CellType) -> types.CellType:
        if id(real) not in self.cells:
            slot = self.reads.constant(name, real)
            is_empty = cell_contents(real, MISSING) is MISSING
            first = MISSING
            if not is_empty:
                first = self.admit(self.reads.add_lookup(name, getattr, slot, "cell_contents"))
            self.cells[id(real)] = (
                slot,
                types.CellType() if is_empty else types.CellType(first),
                first,
            )
        return self.cells[id(real)][1]
