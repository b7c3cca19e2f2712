"""How to build an object again once the program runs, from the values that it then has."""

import array
import copy
import functools
import types
from collections import deque
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array
from nbtrace.frontend.guards.journal import running, unbound
from nbtrace.frontend.guards.objects import (
    BY_VALUE,
    CODE,
    is_library_class,
    is_ours,
    is_plain_object,
)
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.tracers.context import Trace, active_trace, current_trace
from nbtrace.frontend.tracers.deferred import Builder, Deferred, deferred, unwrapped
from nbtrace.frontend.tracers.holding import leads_to_tracer
from nbtrace.frontend.tracers.instances import can_be_taken_apart, from_parts, parts_of
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.tracer import Form, Tracer, in_form
from nbtrace.frontend.tracers.unavailable import assigned

# Of one that cannot be taken apart, each call gets a copy.
_CONTAINERS = (list, dict, set, deque, bytearray, array.array)

# For each kind of view of a dict, how to make one from a list of its items.
_DICT_VIEWS: dict[type, Callable[[list[Any]], Any]] = {
    type({}.keys()): lambda keys: dict.fromkeys(keys).keys(),
    type({}.values()): lambda values: dict(enumerate(values)).values(),
    type({}.items()): lambda items: dict(items).items(),
}

# While it is set, builders add to this list what they make for a template's `built` objects.
rebuilt: ContextVar[list[Any] | None] = ContextVar("rebuilt", default=None)


class Template:
    """Takes objects apart into values of the graph, and what is needed to put them together.

    Attributes:
        outside: The outside objects among them, which each call finds for itself.
        handles: Those that earlier calls to Python have given.
        constants: Those that each call shares with the trace.
        containers: Those that are built anew.
        built: All that is built anew but for tracers, each after its parts.
    """

    def __init__(self) -> None:
        self.tracers: list[Tracer] = []
        self.outside: list[Any] = []
        self.handles: list[Deferred] = []
        self.constants: list[Any] = []
        self.containers: list[Any] = []
        self.built: list[Any] = []
        self._entered: set[int] = set()

    @property
    def operands(self) -> list[Array]:
        return [tracer.value for tracer in self.tracers]

    def of(self, x: Any) -> Builder:
        x, trace = unwrapped(assigned(x)), current_trace()
        if own := deferred(x):
            return own.builder(self)
        if isinstance(x, Tracer):
            return self._of_tracer(x)
        is_taken_apart = type(x) in (slice, types.MethodType, functools.partial) or pytree.split(x)
        if not is_taken_apart and trace and trace.inputs.is_outside(x):
            self.outside.append(x)
            return recalled(trace.inputs.source_of(x))
        if (build := self._of_object(x, trace)) is None:
            self.constants.append(x)
            return _constant(x)
        self.built.append(x)
        return _noted(build)

    def _of_object(self, x: Any, trace: Trace | None) -> Builder | None:
        """None for what each call can share with the trace."""
        if (kind := type(x)) is slice:
            return _applied(slice, [*map(self.of, (x.start, x.stop, x.step))])
        if (parts := pytree.split(x)) is not None:
            layout = x.__class__, parts[0], (None,) * len(children := self._within(x, parts[1]))
            return _applied(lambda *items: pytree.unflatten(layout, items), children)
        if kind is types.MethodType:
            return _applied(types.MethodType, [self.of(x.__func__), self.of(x.__self__)])
        if (method := unbound(x))[1]:
            own, (owner,) = method
            if trace and trace.inputs.is_outside(owner):
                trace.inputs.hand_over(owner)  # as for `callback=history.append`
            return _applied(own.__get__, [self.of(owner)])
        if kind is functools.partial:
            return _applied(_partial, [*map(self.of, (x.func, x.args, x.keywords))])
        if kind is types.FunctionType and type(x.__globals__) is not dict:
            cause = f"`{x.__name__}` is defined in traced code, and goes to code that runs later."
            raise unsupported(cause, "Define it outside the traced function.")
        if isinstance(x, (*CODE, *BY_VALUE)):
            return None
        if view := _DICT_VIEWS.get(kind):
            return _applied(view, [self.of(list(x))])
        if kind is deque:
            return _applied(functools.partial(deque, maxlen=x.maxlen), [self.of(list(x))])
        is_instance = is_plain_object(kind) and not isinstance(x, dict | list | set)
        if is_instance or isinstance(x, Iterator) or leads_to_tracer(x):  # an iterator gets used up
            return self._of_instance(x)
        return _copied(x) if kind is np.ndarray or isinstance(x, _CONTAINERS) else None

    def _of_instance(self, x: Any) -> Builder:
        if not can_be_taken_apart(kind := type(x)) or is_ours(x):
            cause = f"code that runs later gets a new {kind.__name__}, which cannot be made again."
            way_out = "Pass the values that it holds, or make it outside the traced function."
            raise unsupported(cause, way_out)
        names, children = tuple(parts := parts_of(x)), self._within(x, parts.values())
        return _applied(lambda *items: from_parts(kind, names, items), children)

    def _within(self, holder: Any, children: Any) -> list[Builder]:
        if id(holder) in self._entered:
            cause = f"a {type(holder).__name__} that contains itself goes to code that runs later."
            raise unsupported(cause, "Make it outside the traced function.")
        self._entered.add(id(holder))
        self.containers += [holder] * (len(self._entered) > 1 and not isinstance(holder, tuple))
        builders = [*map(self.of, children)]
        self._entered.remove(id(holder))
        return builders

    def _of_tracer(self, x: Tracer) -> Builder:
        self.tracers.append(x)
        if (form := x.form) is Form.TENSOR:
            return lambda arrays: Tensor(next(arrays))
        return lambda arrays: in_form(next(arrays), form)


def is_mutable(x: Any) -> bool:
    """Whether it is a container or an instance whose contents can change."""
    if isinstance(x, (*CODE, *BY_VALUE, tuple)):
        return False
    return is_plain_object(type(x)) or is_library_class(type(x)) or isinstance(x, _CONTAINERS)


# A builder lives as long as the program, so it must hold on to nothing of the trace.


def _constant(x: Any) -> Builder:
    return lambda arrays: x


def _copied(x: Any) -> Builder:
    return lambda arrays: copy.copy(x)


def _applied(function: Callable[..., Any], parts: list[Builder]) -> Builder:
    return lambda arrays: function(*[part(arrays) for part in parts])


def _noted(build: Builder) -> Builder:
    def noting(arrays: Any) -> Any:
        made = build(arrays)
        if (found := rebuilt.get()) is not None:
            found.append(made)
        return made

    return noting


def _partial(function: Any, args: Any, keywords: Any) -> Any:
    return functools.partial(function, *args, **keywords)


def recalled(source: Source) -> Builder:
    """A backward pass runs after its call has ended, and gets the object that was traced."""
    trace = active_trace()
    trace.effects.recalled.add(source)
    token, traced = trace.token, trace.recorder.values[source]
    return lambda arrays: (
        run.values[source] if (run := running.get()) and run.token is token else traced
    )
