"""`grad` and its kin. They run eagerly, unless `trace` is around them."""

import operator
from collections.abc import Callable, Sequence
from types import NoneType
from typing import Any, NoReturn

import numpy as np

from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.masks import is_finite_and_nonzero, seeded
from nbtrace.autodiff.reverse import linearize, or_zeros
from nbtrace.core import pytree
from nbtrace.core.errors import NotDifferentiable, TraceError, located
from nbtrace.core.primitive import Array, device_of, shape_of, type_of
from nbtrace.core.staging import stage
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.casts import converted
from nbtrace.frontend.tracers.context import current_trace
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.leftovers import leaving_no_tracers
from nbtrace.frontend.tracers.numbers import Number
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.unavailable import assigned
from nbtrace.frontend.tracers.values import (
    Packing,
    describe,
    is_numeric,
    lift,
    same_shape,
    unpack,
    values_like,
    wrap,
    wrap_view,
)
from nbtrace.frontend.transforms.pickling import with_recipe
from nbtrace.ir import Value
from nbtrace.ops import elementwise
from nbtrace.ops.sources import filled
from nbtrace.runtime.call import Program, Stats, call
from nbtrace.runtime.transfers import moved

DIFFERENTIATED = "an argument that is differentiated"


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, Tracer) and not (isinstance(leaf, Number) and leaf.is_known)


def _as_floats(argument: Any) -> Any:
    """An argument that is all integers, as SciPy passes a guess on, is taken in float64."""
    leaves = [x for x in pytree.flatten(argument)[0] if x is not None and type(x) is not Held]
    if not all(is_numeric(x) and type_of(lift(x)).dtype.kind in "iu" for x in leaves):
        return argument
    values, packing = unpack(argument)
    floats = (elementwise.as_dtype(value, np.dtype(float)) for value in values)
    return packing.rebuild(floats)


def differentiable(arguments: Any) -> tuple[list[Array], Packing]:
    values, packing = unpack(arguments)
    if faults := [value for value in values if not type_of(value).is_inexact]:
        values, packing = unpack(tuple(map(_as_floats, arguments)))
        faults = [describe(value) for value in values if not type_of(value).is_inexact]
    if len(packing.slots) > len(values):
        faults += [type(s).__name__ for s in packing.slots if type(s) not in (NoneType, Form, Held)]
    if faults:
        raise NotDifferentiable(
            located(
                "a gradient is defined by floats, or by an argument that is all integers, "
                f"and this one holds {faults[0]}.\n"
                "Convert it to float, or leave it out of argnums."
            )
        )
    return values, packing


def require_real(loss: Array) -> None:
    if type_of(loss).is_complex:
        cause = f"a gradient needs a real result, and this one is {describe(loss)}."
        way_out = "Take its `.real` or its `abs`, or give a cotangent to nt.vjp or to backward."
        raise NotDifferentiable(located(f"{cause}\n{way_out}"))


def _refuse_result(result: Any, values: Sequence[Array]) -> NoReturn:
    found = type(result).__name__
    if is_numeric(assigned(result)):
        require_real(values[0])
        found = describe(values[0])
    cause = f"a gradient needs a function that returns a float scalar, not {found}."
    way_out = "Sum the result, use has_aux=True for further results, or use nt.vjp."
    raise NotDifferentiable(located(f"{cause}\n{way_out}"))


def beside(value: Array, other: Array) -> Array:
    return value if type(value) is type(other) is np.ndarray else moved(value, device_of(other))


def _within_budget(function: Callable[..., Sequence[Array]]) -> Callable[..., Sequence[Array]]:
    """Under a memory budget, a gradient inside the trace is split as a compiled call's is."""
    if (trace := current_trace()) is None or (options := trace.options).memory_budget is None:
        return function

    def run(*values: Array) -> Sequence[Array]:
        graph, captured = stage("gradient", function, [Value(type_of(value)) for value in values])
        return call(*values, *captured, program=Program(graph, options, Stats()), sizes={})

    return run


def linearized(
    fn: Callable[..., tuple[Any, Any]], arguments: tuple[Any, ...], at_once: bool = False
) -> tuple[list[Array], Packing, Any, Callable[..., tuple[Any, ...]]]:
    """For a function that returns (out, aux): out's values and packing, aux, and the pullback."""
    values, packing = differentiable(arguments)
    found: list[Any] = []

    def run(*taped: Array) -> list[Array]:
        out, aux = fn(*packing.rebuild(taped, DIFFERENTIATED))
        outputs, out_packing = unpack(out)
        extras, aux_packing = ([], None) if aux is None else unpack(aux, _is_tracer)
        found[:] = len(outputs), out_packing, aux_packing
        return outputs + extras

    try:
        results, pull = leaving_no_tracers(
            linearize, _within_budget(run), values, warns=True, at_once=at_once
        )
    except ValueError as error:
        # NumPy replaces a refusal that it meets while storing into a plain array.
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__ from None
        raise
    count, out_packing, aux_packing = found

    def pullback(cotangents: Sequence[Array], are_given: bool = False) -> tuple[Any, ...]:
        own = [*map(beside, cotangents, results), *[None] * (len(results) - count)]
        is_plain = not are_given or all(map(is_finite_and_nonzero, cotangents))
        pulled = pull(own if is_plain else [*map(seeded, own)])
        return packing.strong().rebuild(map(beside, map(or_zeros, pulled, values), values))

    aux = aux_packing and aux_packing.rebuild(results[count:])
    return results[:count], out_packing, aux, pullback


def fitted(tree: Any, packing: Packing, values: Sequence[Array], name: str, of: str) -> list[Array]:
    """A user's tangents or cotangents, in the dtypes of the values that they belong to."""
    leaves = values_like(packing, tree)
    if leaves is None:
        raise TypeError(located(f"the {name} must have the structure of the function's {of}"))
    pairs = list(zip(map(lift, leaves), values, strict=True))
    for given, value in pairs:
        if not same_shape(shape_of(given), shape_of(value)):
            message = f"the {name} is {describe(given)}, and the {of} {describe(value)}"
            raise ValueError(located(message))
    return [converted(given, type_of(value).dtype) for given, value in pairs]


def jvp(fn: Callable[..., Any], args: Sequence[Any], tangents: Sequence[Any]) -> tuple[Any, Any]:
    """Run `fn(*args)`, and return its result and that result's tangent, in forward mode.

    `tangents` has the structure and the shapes of `args`.
    """
    if not (isinstance(args, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError(located("jvp takes a tuple of arguments, and a tuple of their tangents."))
    values, packing = differentiable(tuple(args))
    given = map(beside, fitted(tuple(tangents), packing, values, "tangent", "argument"), values)
    packings: list[Packing] = []

    def run(*duals: Array) -> list[Array]:
        outputs, own = unpack(convert(fn)(*packing.rebuild(duals, DIFFERENTIATED)))
        packings.append(own)
        return outputs

    outputs, pushed = leaving_no_tracers(push_forward, run, values, [*map(seeded, given)])
    pushed = [*map(beside, map(or_zeros, pushed, outputs), outputs)]
    return packings[0].rebuild(outputs), packings[0].strong().rebuild(pushed)


def chosen_arguments(
    fn: Callable[..., Any], argnums: int | Sequence[int], args: Sequence[Any], kwargs: Any
) -> tuple[Callable[..., Any], tuple[Any, ...]]:
    """`fn` as a function of the arguments `argnums` alone, and those arguments."""
    chosen: dict[int, Any] = {}
    for number in argnums if isinstance(argnums, Sequence) else (argnums,):
        if not -len(args) <= operator.index(number) < len(args):
            message = f"argnums={argnums} needs more than {len(args)} positional arguments"
            raise TypeError(located(message))
        if (position := operator.index(number) % len(args)) in chosen:
            raise ValueError(located(f"argnums={argnums} names an argument twice"))
        chosen[position] = args[position]

    def run(*given: Any) -> Any:
        own = [*args]
        for position, x in zip(chosen, given, strict=True):
            own[position] = x
        return convert(fn)(*own, **kwargs)

    return run, (*chosen.values(),)


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Run `fn`, and return its result and a pullback.

    `pullback(dy)` takes a cotangent with the result's structure and shapes, and returns one
    gradient per argument. It can be called any number of times.
    """
    outputs, packing, _, pull = linearized(lambda *args: (convert(fn)(*args), None), args)

    def pullback(dy: Any) -> tuple[Any, ...]:
        return pull(fitted(dy, packing, outputs, "cotangent", "result"), are_given=True)

    return packing.rebuild(outputs), pullback


@with_recipe
def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `fn`'s value, a float scalar, and its gradient.

    The gradient is with respect to the positional argument `argnums`, whose structure, shapes and
    dtypes it has. For a sequence of `argnums` it is a tuple of gradients. With `has_aux`, `fn`
    returns `(value, aux)`, and the new function `((value, aux), gradient)`.
    """
    is_single = not isinstance(argnums, Sequence)

    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        function, arguments = chosen_arguments(fn, argnums, args, kwargs)

        def run(*chosen: Any) -> tuple[Any, Any]:
            result = function(*chosen)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(located("with has_aux=True the function must return (value, aux)"))
            return tuple(result) if has_aux else (result, None)

        outputs, packing, aux, pullback = linearized(run, arguments, at_once=True)
        value = packing.rebuild(outputs)
        own = type_of(outputs[0]) if is_numeric(value) else None
        if not own or own.shape or not own.is_float:
            _refuse_result(value, outputs)
        gradients = pullback([filled(own, 1)])
        return (value, aux) if has_aux else value, gradients[0] if is_single else gradients

    return differentiated


@with_recipe
def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux` it returns `(gradient, aux)`."""
    both = value_and_grad(fn, argnums, has_aux)

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        value, gradient = both(*args, **kwargs)
        return (gradient, value[1]) if has_aux else gradient

    return differentiated


def stop_gradient(x: Any) -> Any:
    """The same values, through which no gradient flows. `x` may be a container."""

    def stopped(leaf: Any) -> Any:
        if not _is_tracer(leaf):
            return leaf
        if leaf.form is Form.ARRAY:  # a plain array is returned as it is, so this is a view
            view = wrap_view(leaf, elementwise.stop_gradient)
            if isinstance(view, ArrayTracer):
                view.taken_by = stop_gradient, (leaf,), {}
            return view
        return wrap(elementwise.stop_gradient(leaf.value), leaf.form)

    return pytree.tree_map(stopped, x)
