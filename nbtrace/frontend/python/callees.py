"""What converted code calls in place of a function: the user's are converted in turn."""

import dataclasses
import functools
import types
from collections.abc import Callable, Sequence
from typing import Any

from nbtrace.core.packages import is_users
from nbtrace.frontend import constants
from nbtrace.frontend.constants import has_traced
from nbtrace.frontend.context import followed
from nbtrace.frontend.dispatch import implements
from nbtrace.frontend.outside.mirrors import is_ours, wraps_users_function
from nbtrace.frontend.outside.source import converted_code
from nbtrace.frontend.outside.watch import cell_contents
from nbtrace.frontend.python import copies, libraries, runtime
from nbtrace.frontend.python.converter import HOOKS
from nbtrace.frontend.python.objects import Properties, has_properties
from nbtrace.frontend.python.raising import under_decorators
from nbtrace.frontend.python.reflection import Disguise, is_disguised
from nbtrace.frontend.python.texts import looked_at
from nbtrace.frontend.python.unavailable import assigned, available
from nbtrace.frontend.registry import stand_in_for

Function = Callable[..., Any]

# These look at their caller's frame, or only print.
_CALLED_DIRECTLY = (super, locals, globals, eval, exec, dir, print, type)
_CALL_THEIR_FIRST = (map, filter, functools.reduce, functools.partial)
_ONLY_REPORT = ("logging", "warnings", "_warnings")


class Callees:
    """The hooks of eager code, which reads and stores as ever. A trace adds to them."""

    py = runtime

    def of(self, thing: Any) -> Any:
        if is_disguised(thing):
            return Disguise(thing)
        return Properties(thing) if has_properties(type(thing)) else thing

    def defined(self, kind: type) -> type:
        return kind

    def callee(self, function: Any) -> Any:
        if any(function is direct for direct in _CALLED_DIRECTLY) or is_ours(function):
            return function
        if stand_in := stand_in_for(function):
            return functools.partial(self._either, stand_in, function)
        return self._own(function)

    def _either(self, stand_in: Function, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return (stand_in if has_traced(args, kwargs) else self._own(function))(*args, **kwargs)

    def _own(self, function: Any) -> Any:
        kind = type(function)
        if replacement := libraries.replacement(function, self.callee):
            return replacement
        if kind is types.MethodType and (
            is_ours(function.__func__) or _is_users(function.__func__)
        ):
            return types.MethodType(
                self.callee(function.__func__), self._receiver(function.__self__)
            )
        if kind is functools.partial:
            return kind(self.callee(function.func), *function.args, **function.keywords)
        if kind is types.FunctionType and is_users(function.__globals__.get("__name__")):
            return self._converted(function)
        if wraps_users_function(function):
            return under_decorators(function, self._rewrapped(function, [function.__wrapped__]))
        if (
            isinstance(function, type)
            and is_users(function.__module__)
            and kind.__call__ is type.__call__
        ):
            return functools.partial(self._instantiate, function)
        if is_users(kind.__module__) and isinstance(
            call := self._method_of(kind, "__call__"), types.FunctionType
        ):
            return types.MethodType(self.callee(call), function)
        return self._foreign(function) if callable(function) else function

    def _receiver(self, thing: Any) -> Any:
        return thing

    def _method_of(self, kind: Any, name: str) -> Any:
        return getattr(kind, name, None)

    def _converted(self, function: types.FunctionType) -> Function:
        own = function.__code__
        if HOOKS in own.co_freevars or (code := converted_code(function)) is None:
            return function
        cells = dict(zip(own.co_freevars, function.__closure__ or (), strict=True))
        closure = tuple(
            types.CellType(self) if name == HOOKS else cells[name] for name in code.co_freevars
        )
        new = types.FunctionType(code, function.__globals__, None, function.__defaults__, closure)
        new.__kwdefaults__ = function.__kwdefaults__
        return new

    def _rewrapped(self, wrapper: Any, inner: Sequence[Any]) -> types.FunctionType:
        """A library's function, with some that it has in its closure converted."""
        cells = tuple(
            types.CellType(self.callee(own)) if any(own is x for x in inner) else cell
            for cell in wrapper.__closure__ or ()
            for own in [cell_contents(cell, cell)]
        )
        new = types.FunctionType(
            wrapper.__code__, wrapper.__globals__, None, wrapper.__defaults__, cells
        )
        new.__kwdefaults__ = wrapper.__kwdefaults__
        return new

    def _instantiate(self, kind: Any, /, *args: Any, **kwargs: Any) -> Any:
        if kind.__new__ is not object.__new__ or kind.__init__ is object.__init__:
            return kind(*args, **kwargs)
        instance, initialise = object.__new__(kind), self._method_of(kind, "__init__")
        if not isinstance(initialise, types.FunctionType):
            initialise(instance, *args, **kwargs)
        elif dataclasses.is_dataclass(kind) and initialise.__code__.co_filename == "<string>":
            self._initialise_fields(instance, args, kwargs)
        else:
            self.callee(initialise)(instance, *args, **kwargs)
        return instance

    def _initialise_fields(self, instance: Any, args: Any, kwargs: Any) -> None:
        """A generated `__init__` has no source, but what it calls has."""
        kind, init_only = type(instance), list[Any]()
        factories = [field.default_factory for field in dataclasses.fields(kind)]
        given = types.SimpleNamespace(__post_init__=lambda *values: init_only.append(values))
        self._rewrapped(kind.__init__, [*filter(callable, factories)])(given, *args, **kwargs)
        del given.__post_init__
        store = object.__setattr__ if kind.__dataclass_params__.frozen else setattr
        for name, value in vars(given).items():
            self.callee(store)(instance, name, value)
        for values in init_only:
            self.callee(self._method_of(kind, "__post_init__"))(instance, *values)

    def _foreign(self, function: Any) -> Function:
        """A library may call the functions that it is given."""
        owner, package = getattr(function, "__self__", None), libraries.home_of(function)
        if isinstance(owner, dict) and function.__name__ in ("keys", "items", "values"):
            available(owner)
        if isinstance(owner, dict) and function.__name__ in ("get", "pop", "setdefault"):
            return lambda *args: assigned(function(*map(looked_at, args)))
        if type(owner) in (list, dict, set, tuple, str) or package in _ONLY_REPORT:
            return function

        def argument(x: Any) -> Any:
            return self.callee(x) if type(x) in (types.FunctionType, types.MethodType) else x

        def run(*args: Any, **kwargs: Any) -> Any:
            if args and any(function is f for f in _CALL_THEIR_FIRST):
                args = self.callee(args[0]), *args[1:]
            if package != "builtins":
                self._hand_over([owner, *args, *kwargs.values()])
            arguments = tuple(map(argument, args)), {k: argument(v) for k, v in kwargs.items()}
            return libraries.call(function, *arguments)

        return run

    def _hand_over(self, things: list[Any]) -> None:
        """A library may read these."""


def _is_users(function: Any) -> bool:
    return is_users(getattr(function, "__module__", None))


_EAGER = Callees()


@implements(followed)
def eagerly_followed(function: Any) -> Function:
    def run(*args: Any, **kwargs: Any) -> Any:
        with constants.leaving_plain_arrays() as kept, copies.checked():
            kept.append(
                constants.mapped(constants.released, _EAGER.callee(function)(*args, **kwargs))
            )
        return kept[0]

    return _EAGER.callee(function) if constants.is_tracking() else run
