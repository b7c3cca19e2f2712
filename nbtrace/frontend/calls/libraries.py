"""Convert the Python of NumPy, SciPy and scikit-learn, where a call involves what is traced.

On constants such a call folds, and the library runs as it is. Otherwise its code is traced like
anyone's, down to the compiled functions, which need overloads.
"""

from typing import Any

from nbtrace.core.errors import TraceError, user_location
from nbtrace.frontend.calls.functions import as_converted, note_failure
from nbtrace.frontend.calls.lending import TakesNoTracer
from nbtrace.frontend.calls.proxies import Hooks
from nbtrace.frontend.calls.refusals import retold
from nbtrace.frontend.calls.resolver import is_library_python, module_of
from nbtrace.frontend.calls.sites import site_of
from nbtrace.frontend.guards.objects import is_library_class
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.dispatch import LibraryTracer, tracers_among
from nbtrace.frontend.tracers.holding import hides_tracer
from nbtrace.frontend.tracers.tracer import NeedsPlainValue

# The derivative of a solver's steps is not that of its solution, so these need overloads.
_SOLVERS = ("scipy.optimize.", "scipy.integrate._ivp.", "scipy.sparse.linalg.")


def python_of(function: Any) -> Any:
    """The function or the class to convert for a library's callable, or None if it is compiled."""
    own = getattr(function, "_implementation", function)  # inside NumPy's dispatcher
    if not (is_library_python(own) or is_library_class(own)):
        return None
    is_solver = str(own.__module__).startswith(_SOLVERS) and not own.__name__.startswith("rosen")
    return None if is_solver else own


def needs_conversion(function: Any, args: Any, kwargs: Any) -> bool:
    """Whether an argument is traced, or is an object or a function with a tracer inside it."""
    given, trace = [*args, *kwargs.values()], current_trace()
    if any(map(hides_tracer, given)):
        return True
    if module_of(function).endswith(".array_api_extra._lib._at"):
        return any(True for _ in tracers_among(given))  # `at` keeps an array, to write to it later
    tracers = [x for x in tracers_among(given) if not x.is_constant]
    values = [
        x.freezable() if isinstance(x, LibraryTracer) else [x.value] * (x.source is None)
        for x in tracers
    ]
    if trace and tracers and all(values):  # then the call folds
        trace.inputs.freeze([x for own in values for x in own], only_steady=True)
    return bool(tracers)


def converted_call(hooks: Hooks, function: Any, args: Any, kwargs: Any) -> Any:
    """A refusal from inside the library becomes one of the call that the user has written."""
    location, label, given = user_location(), site_of(function), (*args, *kwargs.values())
    try:
        return as_converted(hooks, python_of(function))(*args, **kwargs)
    except Exception as error:
        is_refusal = type(error) in (TraceError, NeedsPlainValue, TakesNoTracer)
        if not (is_refusal and isinstance(error, TraceError) and error.location == location):
            note_failure(label, error, given)
            raise
        refusal = retold(error, function, TakesNoTracer)
        note_failure(label, refusal, given)
        raise refusal from None
