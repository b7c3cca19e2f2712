"""Pure calls on outside objects. Each compiled call repeats them before its program runs."""

import functools
import pickle
import types
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NoReturn

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.lending import on_plain_arrays
from nbtrace.frontend.calls.monitor import Impure, monitored
from nbtrace.frontend.calls.resolver import is_function, is_singleton
from nbtrace.frontend.calls.sharing import settle_shared
from nbtrace.frontend.calls.sites import site_of
from nbtrace.frontend.calls.texts import specialised
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.guards.objects import MISSING, is_ours
from nbtrace.frontend.guards.sources import Call
from nbtrace.frontend.tracers.arrays import IN_PLACE
from nbtrace.frontend.tracers.constants import leaves_of, mapped
from nbtrace.frontend.tracers.context import Trace, eagerly, name_of
from nbtrace.frontend.tracers.deferred import Proxy
from nbtrace.frontend.tracers.dispatch import has_traced
from nbtrace.frontend.tracers.tracer import Tracer, in_form

_READERS = frozenset({"get", "keys", "values", "items", "copy"})
_WRITING_SPECIALS = frozenset(
    f"__{name}__"
    for name in (
        *("setitem", "delitem", "next", "enter", "exit", "init"),
        *(function.__name__ for function in IN_PLACE),
    )
)


def is_opaque(trace: Trace, x: Any) -> bool:
    """Whether it is an outside object, which a library would read without any hook seeing it."""
    return trace.inputs.is_itself(x) and not (is_ours(x) or is_function(x) or is_singleton(x))


def watched(trace: Trace, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Make a call that is listed as pure. If it turns out not to be, leave it to run time."""
    label = site_of(function)
    result = _or_retrace(trace, label, function, args, kwargs)
    if type(result) is not types.GeneratorType:
        return result
    # The body of a generator runs only later.
    return _stepwise(trace, label, result)


def _stepwise(trace: Trace, label: str, items: Iterator[Any]) -> Iterator[Any]:
    while (item := _or_retrace(trace, label, next, (items, MISSING), {})) is not MISSING:
        yield item


def _or_retrace(trace: Trace, label: str, function: Any, args: Any, kwargs: Any) -> Any:
    try:
        return monitored(function, args, kwargs)
    except Impure:
        trace.choices.at_run_time.add(label)
        raise Retrace from None


def leave_to_run_time(trace: Trace, function: Any) -> NoReturn:
    trace.choices.at_run_time.add(site_of(function))
    raise Retrace from None


def on_outside_objects(trace: Trace, function: Any, args: Any, kwargs: Any) -> Any:
    """Unless its name says that it only reads them, a trial on copies must show that."""
    name, parts = name_of(function), leaves_of((args, kwargs))
    objects = [x for x in parts if is_opaque(trace, x)]
    if name in _WRITING_SPECIALS or settle_shared(trace, objects):
        leave_to_run_time(trace, function)
    if current_interpreter().scope is not trace.stage:  # a loop's next step follows all its stores
        trace.effects.at_end.append(functools.partial(settle_shared, trace, objects))
    is_traced = has_traced(parts) or any(
        issubclass(type(x), Proxy | types.FunctionType) for x in parts
    )
    is_reader = name in _READERS or (name.startswith("__") and name != "__call__")
    if is_traced or not is_reader:
        result = _trial(trace, function, args, kwargs, objects)
        if is_traced:  # so only the trace can make this call, and the objects must stay as they are
            whole = trace.recorder.call(
                site_of(function), _pickled, *map(trace.inputs.source_of, objects)
            )
            trace.inputs.specialise(whole)
            return result
    if name == "__iter__":
        return iter(read(trace, tuple, args, {}))
    return read(trace, function, args, kwargs, is_watched=True)


def _pickled(*objects: Any) -> bytes:
    return pickle.dumps(objects)


def _trial(trace: Trace, function: Any, args: Any, kwargs: Any, objects: list[Any]) -> Any:
    try:
        twins = pickle.loads(_pickled(*objects))
    except Exception:
        leave_to_run_time(trace, function)
    by_identity, before = dict(zip(map(id, objects), twins, strict=True)), _pickled(*twins)
    args, kwargs = mapped(lambda x: by_identity.get(id(x), x), (args, kwargs))
    result = on_plain_arrays(
        functools.partial(watched, trace, function), args, kwargs, True, function
    )
    with suppress(Exception):
        if _pickled(*twins) == before:
            return result
    leave_to_run_time(trace, function)


def read(trace: Trace, function: Any, args: Any, kwargs: Any, is_watched: bool = False) -> Any:
    """Make such a call. Its result is outside state like any other."""
    inputs, recorder = trace.inputs, trace.recorder

    def plain(x: Any) -> Any:
        if isinstance(x, Tracer):
            return in_form(np.array(x.concrete("this call", "Pass it a constant.")), x.form)
        return specialised(x)

    leaves, structure = pytree.flatten(mapped(plain, (args, kwargs)), inputs.is_outside)
    sources = [
        inputs.source_of(x) if inputs.is_outside(x) else recorder.constant("", x) for x in leaves
    ]
    owner = next((inputs.source_of(x).label for x in leaves if inputs.is_outside(x)), "")
    now = functools.partial(watched, trace, function) if is_watched else function
    with eagerly():
        value = _applied(now, structure, *(recorder.values[x] for x in sources))
    label = f"{owner}.{name_of(function)}{_shown(args)}".lstrip(".")
    return inputs.wrap(
        recorder.known(
            Call(label, functools.partial(_applied, function, structure), (*sources,)), value
        )
    )


def _shown(args: Any) -> str:
    return f"({', '.join(repr(x) for x in args if type(x) in (int, str))})"


def _applied(function: Any, structure: pytree.Structure, *leaves: Any) -> Any:
    args, kwargs = pytree.unflatten(structure, leaves)
    return function(*args, **kwargs)
