"""What all solvers share: when they take SciPy's place, and how they call SciPy itself."""

import functools
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.control.implicit import without_derivative
from nbtrace.core.errors import TraceError, surfacing_refusals, unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.functions import note_failure
from nbtrace.frontend.calls.sites import site_of
from nbtrace.frontend.calls.texts import text_of
from nbtrace.frontend.flow.branching import if_
from nbtrace.frontend.tracers.context import current_trace, name_of
from nbtrace.frontend.tracers.dispatch import has_traced
from nbtrace.frontend.tracers.holding import hides_tracer
from nbtrace.frontend.tracers.registry import F, Overload, When, finder, if_it_fits
from nbtrace.frontend.tracers.values import as_array, lift
from nbtrace.frontend.transforms.closures import Closure, closure, tracer_of
from nbtrace.ir import guards
from nbtrace.ops.effects import host_call

_SOLVERS: dict[str, tuple[str, Callable[..., Any]]] = {}


class NothingTraced(BaseException):
    """The problem is made of constants, so SciPy can solve it now."""


def solver(*names: str) -> Callable[[F], F]:
    """Register an overload that decides for itself, since a function may capture anything."""

    def register(own: F) -> F:
        for name in names:
            module, _, last = f"scipy.{name}".rpartition(".")
            _SOLVERS[last] = module, functools.partial(if_it_fits, f"scipy.{name}", own)
        return own

    return register


@finder
def _find(function: Any) -> Overload | None:
    module, own = _SOLVERS.get(name := name_of(function), ("", None))
    if own and getattr(sys.modules.get(module), name, None) is function:
        return Overload(functools.partial(_solved, function, own), When.ALWAYS)
    return None


def _solved(function: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    trace, label, given = current_trace(), site_of(function), [*args, *kwargs.values()]
    if current_interpreter().is_transform and not (trace and label in trace.choices.at_run_time):
        try:
            with surfacing_refusals(), np.errstate(all="ignore"):
                return own(*args, **kwargs)
        except NothingTraced:
            pass
        except TraceError as error:
            if has_traced(given) or any(map(hides_tracer, given)):
                note_failure(label, error, given)
                raise
    return hooks.without_overload(function)(*args, **kwargs)


def require_traced(*things: Any) -> None:
    """Among closures and values."""
    is_captured = any(x.captured for x in things if type(x) is Closure)
    if not (is_captured or has_traced([x for x in things if type(x) is not Closure])):
        raise NothingTraced


def refuse_options(name: str, way_out: str = "Leave it out.", **options: Any) -> None:
    for option in (key for key, is_given in options.items() if is_given):
        raise unsupported(f"{name} cannot be traced with this `{option}`.", way_out)


def as_tuple(args: Any) -> tuple[Any, ...]:
    return args if isinstance(args, tuple) else (args,)


def doubles(x: Any) -> Any:
    """In double precision, real or complex."""
    x = as_array(x)
    return tracer_of(lift(x.astype(np.promote_types(x.dtype, float))))


def users(
    function: Any, like: Sequence[Any], args: Any = (), shaped: Callable[[Any], Any] = doubles
) -> Closure:
    """The user's function, which takes `args` after the solver's own arguments."""
    return closure(lambda *xs: shaped(hooks.convert(function)(*xs, *args)), like, function, args)


def warn_if(condition: Any, message: str, category: type[Warning]) -> None:
    if_(condition, lambda: hooks.callee(warnings.warn, False)(message, category), None)


def chosen_text(texts: Any, key: Any) -> Any:
    """`texts[key]`, which is looked up only if the program uses it."""
    return text_of(hooks, lambda key: texts[int(key)], key)


def in_scipy(
    name: str,
    solve: Callable[..., Sequence[Any]],
    functions: Sequence[Closure],
    operands: Sequence[Any],
    like: Sequence[Any],
) -> list[Any]:
    """The program calls `solve` with the functions, which are compiled, and the operands' values.

    Each of its results is `like` an array, or is a text. They have no derivatives.
    """
    programs, texts = [x.program() for x in functions], []
    kinds = [as_array(0 if x is str else x) for x in like]
    types = tuple((x.dtype, tuple(map(guards.concrete, x.type.shape))) for x in kinds)

    def callback(program: Any, captured: list[np.ndarray]) -> Callable[..., Any]:
        run, own = program.runner({}), program.graph.inputs

        def call(*args: Any) -> Any:
            pairs = zip(args, own, strict=False)
            results = run(
                *(np.array(x, v.type.dtype).reshape(v.type.shape) for x, v in pairs), *captured
            )
            return results[0][()] if len(results) == 1 else tuple(x[()] for x in results)

        return call

    def numbered(text: Any) -> int:
        texts.extend([str(text)] * (str(text) not in texts))
        return texts.index(str(text))

    def run(*arrays: np.ndarray) -> list[np.ndarray]:
        rest = iter(arrays)
        callbacks = [
            callback(p, [next(rest) for _ in x.captured])
            for p, x in zip(programs, functions, strict=True)
        ]
        results = solve(*callbacks, *(x[()] for x in rest))
        results = [numbered(x) if own is str else x for x, own in zip(results, like, strict=True)]
        return [
            np.array(x, dtype).reshape(shape)
            for x, (dtype, shape) in zip(results, types, strict=True)
        ]

    values = [*(x for own in functions for x in own.captured), *map(lift, operands)]
    results = host_call(*map(without_derivative, values), function=run, types=types, name=name)
    return [
        chosen_text(texts, tracer_of(x)) if own is str else tracer_of(x)
        for x, own in zip(results, like, strict=True)
    ]
