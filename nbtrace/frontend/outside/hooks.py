"""Calls in converted code: into the user's functions, converted in turn, or into a library."""

import builtins
import functools
import types
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.frontend.context import name_of
from nbtrace.frontend.outside import draws
from nbtrace.frontend.outside.generators import (
    GENERATORS,
    GLOBAL_GENERATORS,
    is_alone,
    moved,
    restore,
    states_of,
)
from nbtrace.frontend.outside.mirrors import (
    Choices,
    has_unseen_methods,
    is_plain_object,
)
from nbtrace.frontend.outside.reads import Reads
from nbtrace.frontend.outside.source import converted_code
from nbtrace.frontend.outside.variables import Globals, Variables
from nbtrace.frontend.python import libraries
from nbtrace.frontend.python.callees import Callees
from nbtrace.frontend.python.converter import HOOKS
from nbtrace.frontend.python.reflection import has_attribute, is_disguised
from nbtrace.frontend.python.unavailable import available

# These draw only through a generator's methods, which are replaced, or under a name with "rand".
_NEVER_DRAW = ("builtins", "math", "nbtrace", "numpy")
_COPIERS = ("copy", "pickle", "_pickle")


class Hooks(Callees, Variables):
    """What converted code knows as its hooks, during a trace."""

    defined = Variables.defined

    def __init__(self, reads: Reads, choices: Choices) -> None:
        super().__init__(reads, choices)
        self.generators: set[int] = set()  # the slots that draws use
        self._global_states, self._may_have_drawn = states_of(GLOBAL_GENERATORS), False
        self._functions: dict[types.FunctionType, Callable[..., Any]] = {}

    def of(self, thing: Any) -> Any:
        if issubclass(type(thing), np.random.BitGenerator):
            draws.refuse_state()
        return Variables.of(self, thing)

    def callee(self, function: Any) -> Any:
        """What to call in its place."""
        if id(function) in self.known:
            function = self.known[id(function)].view
        kind = type(function)
        is_builtin = kind is types.BuiltinFunctionType and function.__self__ is builtins
        if is_builtin and (reflection := getattr(self, f"_builtin_{function.__name__}", None)):
            return reflection
        if function is object.__setattr__:
            return self._store
        if kind is types.MethodWrapperType and function.__name__ == "__setattr__":
            return functools.partial(self._store, function.__self__)
        if drawing := draws.replacement(self, function):
            return drawing
        return super().callee(function)

    def _foreign(self, function: Any) -> Callable[..., Any]:
        plain, package = super()._foreign(function), libraries.home_of(function)
        if plain is function or (package in _NEVER_DRAW and "rand" not in name_of(function)):
            return plain
        self._may_have_drawn = True

        def run(*args: Any, **kwargs: Any) -> Any:
            if package in _COPIERS and any(isinstance(x, GENERATORS) for x in args):
                draws.refuse_state()
            result = plain(*args, **kwargs)
            if hasattr(function, "cache_info"):  # it gives the same objects again
                self.watch([(name_of(function), result)], takes="all")
            return result

        return run

    def undo_unseen_draws(self) -> bool:
        """Whether a generator has moved, though the trace only stages its draws.

        Another thread may have moved it. That is certain if no code has run unconverted. Otherwise
        a global generator is not put back, which could give that thread the same numbers again.
        """
        met, shared = [*self.generator_states.values()], self._global_states
        if is_alone():
            return restore([*met, *shared])
        if not (self._may_have_drawn or self.watches):
            return False
        return restore([x for x in met if x[0] not in GLOBAL_GENERATORS]) or bool(moved(shared))

    def _method_of(self, kind: Any, name: str) -> Any:
        is_defined = isinstance(self._class_member(kind, name), types.FunctionType)
        return self.get(kind, name) if is_defined else super()._method_of(kind, name)

    def _instantiate(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._may_have_drawn |= has_unseen_methods(kind)
        return super()._instantiate(kind, *args, **kwargs)

    def _receiver(self, thing: Any) -> Any:
        return self.known[id(thing)].view if id(thing) in self.known else thing

    def _converted(self, function: types.FunctionType) -> Callable[..., Any]:
        if isinstance(function.__globals__, Globals):
            return function  # it was defined in converted code
        if function not in self._functions:
            code = converted_code(function)
            self._functions[function] = (
                self._with_code(function, code) if code else self._watched(function)
            )
        return self._functions[function]

    def _with_code(self, function: types.FunctionType, code: types.CodeType) -> types.FunctionType:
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

    def _hand_over(self, things: list[Any]) -> None:
        for thing in self._outside_objects(things):
            self.hand_over(self.slot_of(thing))

    _builtin_getattr, _builtin_setattr = Variables.attribute, Variables.set_attribute

    def _builtin_hasattr(self, thing: Any, name: str) -> bool:
        if is_disguised(thing):
            return has_attribute(thing, name)
        absent = object()
        return available(self.attribute(thing, name, absent)) is not absent

    def _builtin_id(self, thing: Any) -> int:
        return id(self.original(thing))

    def _builtin_vars(self, thing: Any) -> Any:
        return self.attribute(thing, "__dict__")
