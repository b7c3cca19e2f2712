"""`grad` and its kin. They run eagerly, unless `trace` is around them."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from nbtrace.autodiff.reverse import linearize, or_zeros
from nbtrace.core import pytree
from nbtrace.core.errors import NotDifferentiable, TraceError, located
from nbtrace.core.primitive import Array, device_of, shape_of, type_of
from nbtrace.frontend.context import current_trace, followed
from nbtrace.frontend.conversion import (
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
from nbtrace.frontend.numbers import Number
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ops import elementwise
from nbtrace.ops.sources import filled
from nbtrace.runtime.transfers import moved


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, Tracer) and not (isinstance(leaf, Number) and leaf.is_known)


def _differentiable(arguments: Any) -> tuple[list[Array], Packing]:
    values, packing = unpack(arguments)
    faults = [describe(value) for value in values if not type_of(value).is_float]
    faults += [type(s).__name__ for s in packing.slots if s is not None and type(s) is not Form]
    if faults:
        raise NotDifferentiable(
            located(
                "a gradient is defined with respect to floats, not integers or other objects, "
                f"and this argument holds {faults[0]}.\n"
                "Convert it to float, or leave it out of argnums."
            )
        )
    return values, packing


def _beside(value: Array, other: Array) -> Array:
    return moved(value, device_of(other))


def _linearize(
    fn: Callable[..., tuple[Any, Any]], arguments: tuple[Any, ...]
) -> tuple[list[Array], Packing, Any, Callable[[Sequence[Array]], tuple[Any, ...]]]:
    """For a function that returns (out, aux): out's values and packing, aux, and the pullback."""
    values, packing = _differentiable(arguments)
    packings: list[Packing] = []

    def run(*taped: Array) -> list[Array]:
        out, aux = fn(*packing.rebuild(taped, protected_as="an argument that is differentiated"))
        (outputs, out_packing), (extras, aux_packing) = unpack(out), unpack(aux, _is_tracer)
        packings[:] = out_packing, aux_packing
        return outputs + extras

    trace = current_trace()
    try:
        results, pull = linearize(trace.within_budget(run) if trace else run, values)
    except ValueError as error:
        # NumPy replaces a refusal that it meets while storing into a plain array.
        if isinstance(error.__cause__, TraceError):
            raise error.__cause__ from None
        raise
    count = sum(type(slot) is Form for slot in packings[0].slots)
    # The gradient of a Python float has a dtype: it is a float64.
    gradients = packing._replace(
        slots=[Form.SCALAR if s is Form.WEAK else s for s in packing.slots]
    )

    def pullback(cotangents: Sequence[Array]) -> tuple[Any, ...]:
        pulled = pull([*map(_beside, cotangents, results), *[None] * (len(results) - count)])
        return gradients.rebuild(map(_beside, map(or_zeros, pulled, values), values))

    return results[:count], packings[0], packings[1].rebuild(results[count:]), pullback


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """Run `fn`, and return its result and a pullback.

    `pullback(dy)` takes a cotangent with the result's structure and shapes, and returns one
    gradient per argument. It can be called any number of times.
    """
    outputs, packing, _, pull = _linearize(lambda *args: (followed(fn)(*args), None), args)

    def pullback(dy: Any) -> tuple[Any, ...]:
        leaves = values_like(packing, dy)
        if leaves is None:
            raise TypeError(
                located("the cotangent must have the structure of the function's result")
            )
        cotangents = []
        for cotangent, output in zip(map(lift, leaves), outputs, strict=True):
            if not same_shape(shape_of(cotangent), shape_of(output)):
                message = (
                    f"the cotangent is {describe(cotangent)}, and the result {describe(output)}"
                )
                raise ValueError(located(message))
            cotangents.append(elementwise.as_dtype(cotangent, type_of(output).dtype))
        return pull(cotangents)

    return packing.rebuild(outputs), pullback


def value_and_grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `fn`'s value, a float scalar, and its gradient.

    The gradient is with respect to the positional argument `argnums`, whose structure, shapes and
    dtypes it has. For a sequence of `argnums` it is a tuple of gradients. With `has_aux`, `fn`
    returns `(value, aux)`, and the new function `((value, aux), gradient)`.
    """
    is_single = not isinstance(argnums, Sequence)
    numbers = [operator.index(n) for n in (argnums if isinstance(argnums, Sequence) else [argnums])]

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        if not all(-len(args) <= n < len(args) for n in numbers):
            raise TypeError(
                located(f"argnums={argnums} needs more than {len(args)} positional arguments")
            )
        positions = [n % len(args) for n in numbers]
        if len(set(positions)) < len(positions):
            raise ValueError(located(f"argnums={argnums} names an argument twice"))

        def run(*chosen: Any) -> tuple[Any, Any]:
            replaced = dict(zip(positions, chosen, strict=True))
            result = followed(fn)(*(replaced.get(i, arg) for i, arg in enumerate(args)), **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError(located("with has_aux=True the function must return (value, aux)"))
            return tuple(result) if has_aux else (result, None)

        outputs, packing, aux, pullback = _linearize(run, tuple(args[i] for i in positions))
        value = packing.rebuild(outputs)
        if not is_numeric(value) or shape_of(outputs[0]) or not type_of(outputs[0]).is_float:
            found = describe(outputs[0]) if is_numeric(value) else type(value).__name__
            raise NotDifferentiable(
                located(
                    f"a gradient needs a function that returns a float scalar, not {found}.\n"
                    "Sum the result, use has_aux=True for further results, or use nt.vjp."
                )
            )
        gradients = pullback([filled(type_of(outputs[0]), 1)])
        return (value, aux) if has_aux else value, gradients[0] if is_single else gradients

    return differentiated


def grad(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., Any]:
    """As `value_and_grad`, without the value. With `has_aux` it returns `(gradient, aux)`."""
    both = value_and_grad(fn, argnums, has_aux)

    @functools.wraps(fn, updated=())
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
            return wrap_view(leaf, elementwise.stop_gradient)
        return wrap(elementwise.stop_gradient(leaf.value), leaf.form)

    return pytree.tree_map(stopped, x)
