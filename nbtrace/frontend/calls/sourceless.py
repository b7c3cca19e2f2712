"""Run code that has no source, and so no hooks: a function typed at a prompt, or `eval`'s text.

Whatever it can reach comes to it in a proxy, so that its calls and attributes go through the hooks
all the same. Only its statements stay Python's: its loops unroll, and it cannot branch on values.
"""

import builtins
import traceback
import types
from collections.abc import Callable, MutableMapping
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError
from nbtrace.core.packages import is_users, library_of
from nbtrace.frontend.calls.proxies import Hooks, has_hidden_code, proxy
from nbtrace.frontend.calls.resolver import Answer, is_convertible, resolve
from nbtrace.frontend.convert.source import why_no_source
from nbtrace.frontend.guards.journal import running
from nbtrace.frontend.guards.objects import MISSING, NUMBERS, cell_contents
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import current_trace, eagerly, is_unconverted
from nbtrace.frontend.tracers.deferred import deferred, unwrapped
from nbtrace.frontend.tracers.dispatch import LibraryTracer
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.ir.scopes import setting

_INERT = (*NUMBERS, type(None), str, bytes, range, slice, np.dtype, np.generic, type(...))
_OWN_FRAME = (super, locals, globals, dir, eval, exec)


class _Namespace(dict[str, Any]):
    """Globals. Python stores into the dict itself, and `Scope` passes that on."""

    def __init__(self, scope: "Scope", inner: MutableMapping[str, Any]) -> None:
        def imported(*args: Any) -> Any:
            return scope.wrap(importing(args[0], inner, *args[2:]))

        own = {
            "__name__": inner.get("__name__"),
            "__builtins__": {**vars(builtins), "__import__": imported},
        }
        super().__init__(own)
        self.scope, self.inner, self.own = scope, inner, own.keys()

    def __missing__(self, name: str) -> Any:
        value = self.inner.get(name, MISSING)
        return self.scope.wrap(vars(builtins)[name] if value is MISSING else value)


def importing(name: str, namespace: Any, _: Any = None, names: Any = (), level: int = 0) -> Any:
    """As `__import__`. A module's own code runs once, and outside any trace."""
    context = {key: namespace.get(key) for key in ("__name__", "__package__", "__spec__")}
    with eagerly(), setting(running, None):
        return builtins.__import__(name, context, None, names, level)


class Scope:
    """The hooks as one run of such code has them: each result comes in a proxy again."""

    def __init__(self, hooks: Hooks) -> None:
        self._hooks = hooks
        self._proxies: dict[int, Any] = {}  # one for each object, so that `is` holds
        self._namespaces: list[_Namespace] = []
        self._cells: list[list[Any]] = []  # its own, the real one, and what its own was given

    def wrap(self, x: Any, is_forced: bool = False) -> Any:
        if id(x := unwrapped(x)) not in self._proxies:
            if not (is_forced or self._needs_proxy(x)):
                return x
            self._proxies[id(x)] = proxy(self, deferred(x) or x), x
        return self._proxies[id(x)][0]

    def _needs_proxy(self, x: Any) -> bool:
        kind = type(x)
        if kind in (list, dict, set) or (issubclass(kind, tuple) and not has_hidden_code(x)):
            return any(map(self._needs_proxy, x.values() if kind is dict else x))
        if issubclass(kind, type):
            is_pure = (
                resolve(x) is Answer.FOLD
                and x is not type
                and (library_of(x.__module__) == "numpy" or x.__module__ == "builtins")
            )
            return not (is_pure or issubclass(x, BaseException) or x is super)
        is_traced = issubclass(kind, Tracer | LibraryTracer) or kind is np.ndarray
        is_inert = issubclass(kind, _INERT) and not is_users(kind.__module__)
        return not (is_traced or is_inert or any(x is own for own in _OWN_FRAME))

    def _through(self, hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._pass_stores_on()
        try:
            with setting(is_unconverted, False):
                return self.wrap(hook(*mapped(self._unwrap, args), **mapped(self._unwrap, kwargs)))
        finally:
            self._load_cells()

    def _unwrap(self, x: Any) -> Any:
        own = deferred(x)
        return proxy(self._hooks, own) if own else unwrapped(x)

    def callee(self, function: Any, is_used: bool = True) -> Any:
        return self._hooks.callee(function, is_used)

    def attribute(self, x: Any, name: str) -> Any:
        return self._through(self._hooks.attribute, x, name)

    def set_attribute(self, x: Any, name: str, value: Any) -> None:
        self._through(self._hooks.set_attribute, x, name, value)

    def special(self, x: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        if name == "__call__":
            return self._through(self._hooks.callee(self._unwrap(x)), *args, **kwargs)
        return self._through(self._hooks.special, x, name, *args, **kwargs)

    def namespace(self, inner: MutableMapping[str, Any]) -> dict[str, Any]:
        self._namespaces.append(own := _Namespace(self, inner))
        return own

    def _pass_stores_on(self) -> None:
        for namespace in self._namespaces:
            for name in namespace.keys() - namespace.own:
                namespace.inner[name] = mapped(self._unwrap, namespace.pop(name))
        for own, real, given in self._cells:
            if (value := cell_contents(own)) is not given:
                real.cell_contents = mapped(self._unwrap, value)

    def _load_cells(self) -> None:
        for entry in self._cells:
            if (value := cell_contents(entry[1])) is not MISSING:
                # A frozen dataclass sets its fields through `object`.
                entry[0].cell_contents = entry[2] = self.wrap(value, value is object)

    def run(self, code: Callable[[], Any]) -> Any:
        try:
            with setting(is_unconverted, True):
                return mapped(self._unwrap, code())
        finally:
            self._pass_stores_on()

    def call(self, function: types.FunctionType, args: Any, kwargs: Any) -> Any:
        code, cells = function.__code__, []
        for name, real in zip(code.co_freevars, function.__closure__ or (), strict=True):
            cells.append(real if name == "__class__" else types.CellType())
            self._cells += [[cells[-1], real, MISSING]] * (name != "__class__")
        self._load_cells()
        defaults = tuple(map(self.wrap, function.__defaults__ or ()))
        new = types.FunctionType(
            code, self.namespace(function.__globals__), None, defaults, (*cells,)
        )
        keywords = {k: self.wrap(v) for k, v in dict(function.__kwdefaults__ or {}).items()}
        new.__kwdefaults__ = keywords
        given = [*map(self.wrap, args)], {k: self.wrap(v) for k, v in kwargs.items()}
        return self.run(lambda: new(*given[0], **given[1]))


def without_source(hooks: Hooks, original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`function` is the `original` with the trace's view of its globals and cells."""
    try:
        cells = map(cell_contents, function.__closure__ or ())
        # A dataclass's `__init__` has the factories of its fields there.
        if current_trace() or running.get() or any(map(is_convertible, cells)):
            return Scope(hooks).call(function, args, kwargs)
        return function(*args, **kwargs)
    except TraceError as error:
        frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
        last = next((x for x in reversed(frames) if is_users(x.f_globals.get("__name__"))), None)
        if (
            last
            and last.f_code.co_filename == original.__code__.co_filename
            and not hasattr(error, "reason")
        ):
            vars(error)["reason"] = reason = why_no_source(original)
            error.args = (f"{error}\n`{original.__name__}` is not converted, since {reason}.",)
        raise
