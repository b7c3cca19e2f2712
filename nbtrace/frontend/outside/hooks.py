"""What converted code calls: attribute access, calls, and its mirrors of globals and cells."""

import builtins
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.frontend.numbers import are_known_numbers
from nbtrace.frontend.outside import draws
from nbtrace.frontend.outside.mirrors import (
    MISSING,
    Choices,
    Mirrors,
    is_ours,
    is_plain_object,
    wraps_users_function,
)
from nbtrace.frontend.outside.reads import Reads
from nbtrace.frontend.outside.source import HOOKS, converted_code
from nbtrace.frontend.outside.watch import cell_contents, is_users

# These look at their caller's frame, or only print.
_CALLED_DIRECTLY = (super, locals, globals, eval, exec, dir, print, isinstance, type, len, range)
_CALL_THEIR_FIRST = (map, filter, functools.reduce, functools.partial)
_ONLY_REPORT = ("logging", "warnings", "_warnings")


class Globals(dict[str, Any]):
    """A module's globals as converted code sees them. Python stores into the dict itself."""

    def __init__(self, hooks: "Hooks", real: dict[str, Any]) -> None:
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
        slot = self.hooks.reads.add(name, lambda real: real[name], self.slot)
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

    def __init__(self, hooks: "Hooks", thing: Any) -> None:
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


class Hooks(Mirrors):
    def __init__(self, reads: Reads, choices: Choices) -> None:
        super().__init__(reads, choices)
        self.namespaces: dict[int, Globals] = {}
        self.cells: dict[int, tuple[int, types.CellType, Any]] = {}  # slot, mirror, first contents
        self.stored: dict[tuple[int, str], Any] = {}  # by the owner's slot
        self.first_read: dict[tuple[int, str], Any] = {}
        self.generators: set[int] = set()  # the slots that draws use
        self.names: set[str] = set()
        self._functions: dict[types.FunctionType, Callable[..., Any]] = {}

    # Attributes

    def of(self, thing: Any) -> Any:
        kind = type(thing)
        if kind is super:
            is_followed = is_users(thing.__thisclass__.__module__)
        elif isinstance(thing, types.ModuleType):
            is_followed = is_users(thing.__name__)
        elif issubclass(kind, type):
            is_followed = is_users(thing.__module__)
        else:
            is_followed = is_plain_object(kind)
        return _Attributes(self, thing) if is_followed else thing

    def get(self, owner: Any, name: str, varies: bool = False) -> Any:
        """An attribute of an outside object, or MISSING."""
        slot = self.slot_of(
            owner, getattr(owner, "__name__", "") if isinstance(owner, type) else ""
        )
        key = slot, name
        if key not in self.stored and key not in self.first_read:
            label = f"{self.reads.labels[slot]}.{name.removeprefix('_stored_')}"
            self.first_read[key] = self.admit(
                self.reads.add(label, lambda x: getattr(x, name, MISSING), slot), varies
            )
        return self.stored[key] if key in self.stored else self.first_read[key]

    def put(self, owner: Any, name: str, value: Any) -> None:
        self.stored[self.slot_of(owner), name] = value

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
            else getattr(thing, name, MISSING)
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
        if type(self.of(thing)) is not _Attributes:
            setattr(thing, name, value)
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
            first = MISSING if is_empty else self.admit(self.reads.add(name, cell_contents, slot))
            self.cells[id(real)] = (
                slot,
                types.CellType() if is_empty else types.CellType(first),
                first,
            )
        return self.cells[id(real)][1]

    # Calls

    def callee(self, function: Any) -> Any:
        """What to call in its place."""
        if id(function) in self.known:
            function = self.known[id(function)].view
        kind = type(function)
        if any(function is direct for direct in _CALLED_DIRECTLY):
            return function
        if kind is types.BuiltinFunctionType and function.__self__ is builtins:
            reflection = getattr(self, f"_builtin_{function.__name__}", None)
            return reflection or self._foreign(function)
        if function is object.__setattr__:
            return self._store
        if kind is types.MethodWrapperType and function.__name__ == "__setattr__":
            return functools.partial(self._store, function.__self__)
        if drawing := draws.replacement(self, function):
            return drawing
        if kind is types.MethodType:
            owner = self.known.get(id(function.__self__))
            return types.MethodType(
                self.callee(function.__func__), owner.view if owner else function.__self__
            )
        if kind is functools.partial:
            return kind(self.callee(function.func), *function.args, **function.keywords)
        if is_ours(function):
            return function
        if kind is types.FunctionType and is_users(function.__globals__.get("__name__")):
            return self._converted(function)
        if wraps_users_function(function):
            return self._rewrapped(function)
        if (
            isinstance(function, type)
            and is_users(function.__module__)
            and kind.__call__ is type.__call__
        ):
            return functools.partial(self._instantiate, function)
        if is_users(kind.__module__) and isinstance(
            self._class_member(kind, "__call__"), types.FunctionType
        ):
            return types.MethodType(self.callee(self.get(kind, "__call__")), function)
        return self._foreign(function) if callable(function) else function

    def _converted(self, function: types.FunctionType) -> Callable[..., Any]:
        if isinstance(function.__globals__, Globals):
            return function  # it was defined in converted code
        if function not in self._functions:
            code = converted_code(function)
            self._functions[function] = (
                self._with_code(function, code) if code else self._watched(function)
            )
        return self._functions[function]

    def _rewrapped(self, wrapper: types.FunctionType) -> types.FunctionType:
        """A library's decorator, around the converted function."""
        inner = wrapper.__wrapped__  # type: ignore[attr-defined]
        cells = tuple(
            types.CellType(self.callee(inner)) if cell_contents(cell) is inner else cell
            for cell in wrapper.__closure__ or ()
        )
        new = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, cells
        )
        new.__kwdefaults__ = wrapper.__kwdefaults__
        return new

    def _with_code(self, function: types.FunctionType, code: types.CodeType) -> types.FunctionType:
        self.names.update(function.__code__.co_names)
        real = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        cells = [
            types.CellType(self) if n == HOOKS else self._cell(n, real[n]) for n in code.co_freevars
        ]
        new = types.FunctionType(
            code, self._globals(function.__globals__), None, None, tuple(cells)
        )
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                setattr(new, part, self.get(function, part))
        return new

    def _watched(self, function: types.FunctionType) -> Callable[..., Any]:
        """Without source, the function itself runs, and all that it could read is watched."""

        def run(*args: Any, **kwargs: Any) -> Any:
            objects = [("an argument", x) for x in self._outside_objects([*args, *kwargs.values()])]
            self.watch(
                [
                    (function.__name__, function),
                    *objects,
                    *(("", type(x)) for x in args if not self.is_outside(x)),
                ]
            )
            return function(*args, **kwargs)

        return run

    def _outside_objects(self, things: list[Any]) -> list[Any]:
        leaves = pytree.flatten(things)[0]
        return [x for x in leaves if self.is_outside(x) and is_plain_object(type(x))]

    def _instantiate(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind.__new__ is not object.__new__:
            return kind(*args, **kwargs)
        instance = object.__new__(kind)
        initialise = kind.__init__
        if hasattr(kind, "__dataclass_fields__") or not isinstance(initialise, types.FunctionType):
            initialise(instance, *args, **kwargs)  # generated code, which only stores its arguments
            return instance
        self.callee(initialise)(instance, *args, **kwargs)
        return instance

    def _foreign(self, function: Any) -> Callable[..., Any]:
        """A library may call the functions, and read the outside objects, that it is given."""
        owner = getattr(function, "__self__", None)
        module = getattr(function, "__module__", None) or type(owner).__module__
        if type(owner) in (list, dict, set, tuple, str) or str(module).startswith(_ONLY_REPORT):
            return function

        def argument(x: Any) -> Any:
            return self.callee(x) if type(x) in (types.FunctionType, types.MethodType) else x

        def run(*args: Any, **kwargs: Any) -> Any:
            is_arithmetic = module == "math" or any(function is f for f in (float, int, round))
            if is_arithmetic and not kwargs and are_known_numbers(args):
                return self.computed(function, args)
            if args and any(function is f for f in _CALL_THEIR_FIRST):
                args = self.callee(args[0]), *args[1:]
            if module != "builtins":
                for thing in self._outside_objects([*args, *kwargs.values()]):
                    self.hand_over(self.slot_of(thing))
            return function(*map(argument, args), **{k: argument(v) for k, v in kwargs.items()})

        return run

    _builtin_getattr, _builtin_setattr = attribute, set_attribute

    def _builtin_hasattr(self, thing: Any, name: str) -> bool:
        absent = object()
        return self.attribute(thing, name, absent) is not absent

    def _builtin_id(self, thing: Any) -> int:
        if self.is_outside(thing):
            self.reads.guard_identity(self.slot_of(thing))
        return id(thing)

    def _builtin_vars(self, thing: Any) -> Any:
        return self.attribute(thing, "__dict__")
