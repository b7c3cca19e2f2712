"""Calls in converted code: into the user's functions, converted in turn, or into a library."""

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.frontend.conversion import as_array
from nbtrace.frontend.numbers import are_known_numbers
from nbtrace.frontend.outside import draws
from nbtrace.frontend.outside.mirrors import (
    Choices,
    is_ours,
    is_plain_object,
    wraps_users_function,
)
from nbtrace.frontend.outside.reads import Reads
from nbtrace.frontend.outside.source import HOOKS, converted_code
from nbtrace.frontend.outside.variables import Globals, Variables
from nbtrace.frontend.outside.watch import cell_contents, is_users
from nbtrace.frontend.tracer import Tracer

# These look at their caller's frame, or only print.
_CALLED_DIRECTLY = (super, locals, globals, eval, exec, dir, print, isinstance, type, len, range)
_CALL_THEIR_FIRST = (map, filter, functools.reduce, functools.partial)
# These go to a tracer only if their first argument is one, though another may be.
_ASK_THEIR_FIRST = (np.take, np.repeat)
_ONLY_REPORT = ("logging", "warnings", "_warnings")


class Hooks(Variables):
    """What converted code knows as its hooks: `of` and `callee`."""

    def __init__(self, reads: Reads, choices: Choices) -> None:
        super().__init__(reads, choices)
        self.generators: set[int] = set()  # the slots that draws use
        self.names: set[str] = set()
        self._functions: dict[types.FunctionType, Callable[..., Any]] = {}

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
        # A notebook's automatic reload gives the same function new code.
        slot = self.slot_of(function)
        self.reads.guard_identity(
            self.reads.add_lookup(function.__name__, getattr, slot, "__code__")
        )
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
            has_tracer = any(isinstance(x, Tracer) for x in (*args, *kwargs.values()))
            if args and has_tracer and any(function is f for f in _ASK_THEIR_FIRST):
                args = as_array(args[0]), *args[1:]
            if args and any(function is f for f in _CALL_THEIR_FIRST):
                args = self.callee(args[0]), *args[1:]
            if module != "builtins":
                for thing in self._outside_objects([*args, *kwargs.values()]):
                    self.hand_over(self.slot_of(thing))
            return function(*map(argument, args), **{k: argument(v) for k, v in kwargs.items()})

        return run

    _builtin_getattr, _builtin_setattr = Variables.attribute, Variables.set_attribute

    def _builtin_hasattr(self, thing: Any, name: str) -> bool:
        absent = object()
        return self.attribute(thing, name, absent) is not absent

    def _builtin_id(self, thing: Any) -> int:
        if self.is_outside(thing):
            self.reads.guard_identity(self.slot_of(thing))
        return id(thing)

    def _builtin_vars(self, thing: Any) -> Any:
        return self.attribute(thing, "__dict__")
