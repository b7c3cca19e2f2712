"""Text that is made of traced values. It is made at run time, for whatever shows or keeps it."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import innermost, is_concrete, on_host
from nbtrace.frontend.calls.proxies import Hooks, proxy, seen
from nbtrace.frontend.calls.resolver import is_convertible, is_function
from nbtrace.frontend.calls.taints import taint
from nbtrace.frontend.guards.objects import BY_VALUE, class_member
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace, eagerly
from nbtrace.frontend.tracers.deferred import Builder, Deferred, deferred
from nbtrace.frontend.tracers.holding import leads_to_tracer
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.templates import Template
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.tracer import AS_TEXT, Form, Tracer, in_form

_NOT_KNOWN = "Use the value itself, and format it outside; or index a list with it."

# The special method that each function which makes text asks.
ASKS = {str: "__str__", repr: "__repr__", ascii: "__repr__", format: "__format__"}


def _as_it_is_now(leaf: Any) -> Any:
    if not issubclass(type(leaf), ArrayTracer):
        return leaf
    return Tensor(leaf.value) if leaf.form is Form.TENSOR else ArrayTracer(leaf.value, leaf.form)


class Text(Deferred):
    """The result of `function(*args, **kwargs)`. It adds nothing to the graph until it is used."""

    kind = str

    def __init__(self, function: Callable[..., str], args: Any, kwargs: Any) -> None:
        self._function, self._arguments = function, pytree.tree_map(_as_it_is_now, (args, kwargs))

    def builder(self, template: Template) -> Builder:
        function, build = self._function, template.of(self._arguments)

        def text(arrays: Any) -> str:
            args, kwargs = build(arrays)
            return function(*args, **kwargs)

        return text

    @property
    def is_known(self) -> bool:
        """Whether it is made of numbers that each call has before it runs."""
        for leaf in pytree.flatten(self._arguments)[0]:
            if not getattr(deferred(leaf) or leaf, "is_known", not _is_late(leaf)):
                return False
        return True

    def specialised(self) -> str:
        trace = current_trace()

        def plain(leaf: Any) -> Any:
            if own := deferred(leaf):
                return own.specialised()
            if isinstance(leaf, Tracer):
                return in_form(leaf.concrete(AS_TEXT, _NOT_KNOWN, True), _plain_form(leaf))
            return trace.inputs.original(leaf) if trace else leaf

        args, kwargs = pytree.tree_map(plain, self._arguments)
        make = functools.partial(self._function, *args, **kwargs)
        return trace.require("a text", make) if trace else make()


def _plain_form(tracer: Tracer) -> Form:
    return Form.ARRAY if tracer.form is Form.TENSOR else tracer.form


def _is_late(leaf: Any) -> bool:
    if isinstance(leaf, Tracer):
        return not leaf.is_constant
    return bool(deferred(leaf)) or _shows_tracer(leaf)


def _shows_tracer(x: Any) -> bool:
    """Whether it is an object whose text is made, without hooks, of the tracers that it holds."""
    has_text = type(x).__repr__ is not object.__repr__ or type(x).__str__ is not object.__str__
    return has_text and not (isinstance(x, Tracer) or is_function(x)) and leads_to_tracer(x)


def plain_copy(x: Any) -> Any:
    """Of an eager tracer, to be shown. Anything else stays as it is."""
    if not issubclass(type(x), Tracer) or x.form is Form.TENSOR:
        return x
    return in_form(np.array(on_host(x.value)), x.form)


def are_unknown(things: Any) -> bool:
    """Whether a tracer or a deferred object among them has no value yet."""
    leaves = pytree.flatten(things)[0]
    return any(
        deferred(x)
        or (
            isinstance(x, Tracer)
            and not is_concrete(innermost(x.value if not isinstance(x, Number) else x._value))
        )
        for x in leaves
    )


def text_of(hooks: Hooks, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The result of a pure function that gives a string."""
    args, trace = tuple(map(seen, args)), current_trace()
    if args and function in ASKS and is_users((kind := args[0].__class__).__module__):
        names = ["__format__", "__str__", "__repr__"]
        names = names[names.index(ASKS[function]) :]
        name = next((x for x in names if class_member(kind, x) is not vars(object)[x]), names[-1])
        is_generated = hasattr(kind, "__dataclass_fields__") and name == "__repr__"
        if is_convertible(class_member(kind, name)) and not is_generated and not deferred(args[0]):
            spec = (args[1:] or ("",)) if name == "__format__" else ()
            return hooks.special(args[0], name, *spec)
    leaves = pytree.flatten((args, kwargs))[0]
    is_outside = trace and any(trace.inputs.is_itself(x) and not is_function(x) for x in leaves)
    if is_outside or are_unknown(leaves) or (trace and any(map(_shows_tracer, leaves))):
        return proxy(hooks, Text(function, args, kwargs))
    tracers = [x for x in leaves if isinstance(x, Tracer)]
    if tracers:
        args, kwargs = pytree.tree_map(plain_copy, (args, kwargs))
    with eagerly() if tracers else nullcontext():
        text = function(*args, **kwargs)
    if any(x.carries_gradient and x.form is not Form.TENSOR for x in tracers):
        taint(text)
    return text


def specialised(x: Any) -> Any:
    """A string in the place of deferred text, and anything else as it is."""
    own = deferred(x)
    return own.specialised() if own and issubclass(own.kind, BY_VALUE) else x
