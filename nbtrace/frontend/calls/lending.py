"""A library gets plain arrays in place of the constants that traced code holds."""

import gc
import weakref
from typing import Any

import numpy as np

from nbtrace.core.errors import TraceError, unsupported
from nbtrace.frontend.calls.refusals import FOR_GRADIENTS, refusal_of
from nbtrace.frontend.flow import copies
from nbtrace.frontend.flow.raising import note_escape
from nbtrace.frontend.guards.sources import same_contents
from nbtrace.frontend.tracers import constants
from nbtrace.frontend.tracers.constants import mapped
from nbtrace.frontend.tracers.context import current_trace, is_unconverted
from nbtrace.frontend.tracers.dispatch import LibraryTracer, has_traced, tracers_among
from nbtrace.frontend.tracers.holding import arrays_inside
from nbtrace.frontend.tracers.registry import full_name
from nbtrace.frontend.tracers.tracer import NeedsPlainValue
from nbtrace.ir.scopes import setting


class TakesNoTracer(TraceError):
    """A function has failed on a tracer, but might run on the plain value at run time."""


def on_plain_arrays(function: Any, args: Any, kwargs: Any, adopts: bool, named: Any = None) -> Any:
    """It gets copies of constants. If it keeps one, neither that nor the constant may change."""
    named = named or function
    name = full_name(named) if hasattr(named, "__name__") else "a library"
    # A library would treat such a tracer differently from the real thing.
    for x in (x for x in tracers_among((args, kwargs)) if isinstance(x, LibraryTracer)):
        if trace := current_trace():
            trace.inputs.freeze(x.freezable())
        cause = f"giving a {x.__class__.__name__} to {name} cannot be traced."
        if x.freezable():  # the program can make the real thing, and the call
            raise unsupported(cause, FOR_GRADIENTS, TakesNoTracer)
        raise unsupported(cause, "Work on `.to_numpy()` of it, or do this outside the function.")
    try:
        result, loans = _lending(function, args, kwargs, adopts)
    except Exception as error:
        if not has_traced(args, kwargs) or type(error) is TraceError:
            raise
        if isinstance(error, ValueError | LookupError | OSError) and not error.__cause__:
            note_escape(error)  # the plain function may raise it too
            raise
        cause = "is foreign code, and cannot take a traced value."
        reason = None if isinstance(error, NeedsPlainValue) else error
        raise refusal_of(named, cause, FOR_GRADIENTS, TakesNoTracer) from reason
    if any(copy() is not None for _, copy in loans):
        gc.collect(1)
    for tracer, copy in loans:
        if (kept := copy()) is not None:
            tracer.root.protected_as = "an array that a library's object holds"
            copies.lend(kept)
    return result


def _lending(function: Any, args: Any, kwargs: Any, adopts: bool) -> tuple[Any, list[Any]]:
    """Also gives each tracer with a weak reference to its copy, whose writes it gets."""
    lent: dict[int, tuple[Any, Any]] = {}
    given: list[np.ndarray] = []

    def plain(x: Any) -> Any:
        given.extend(arrays_inside(x) if adopts else ())
        if constants.is_constant_array(x) and id(x) not in lent:
            lent[id(x)] = x, constants.released(x)
        return lent[id(x)][1] if id(x) in lent else x

    with setting(is_unconverted, True):
        result = function(*mapped(plain, args), **mapped(plain, kwargs))
    for tracer, copy in lent.values():
        if type(copy) is np.ndarray and not same_contents(copy, np.asarray(tracer.value)):
            tracer[...] = copy
    originals = {id(copy): x for x, copy in lent.values() if type(copy) is np.ndarray}
    result = mapped(lambda x: originals.get(id(x), x), result) if originals else result
    given += [copy for _, copy in lent.values()]
    loans = [(x, weakref.ref(copy)) for x, copy in lent.values() if type(copy) is np.ndarray]
    return constants.adopted_unless_shared(result, given) if adopts else result, loans
