"""Ops that act at run time, in program order: checks, and calls back into Python."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.primitive import Array, Primitive
from nbtrace.core.rules import Custom, Elements, Linearized, Map, Scalars
from nbtrace.ir.dims import Shape
from nbtrace.ir.types import Type


def _check(holds: np.ndarray, *, error: type[Exception], message: str) -> np.ndarray:
    if not holds.all():
        raise error(message)
    return holds


def _check_element(scalars: Scalars, index: Shape, holds: Elements, **attrs: Any) -> Any:
    scalars.apply("check", holds[index], **attrs)
    return holds[index]


# Raises `error` unless every element is true, and gives its operand back.
check = Primitive(
    "check",
    effect=True,
    infer=lambda holds, *, error, message: holds,
    evaluate=_check,
    lowering=Map(_check_element),
    samples=lambda rng: [([np.ones(9, bool)], {"error": ValueError, "message": "never"})],
)


def _host_call(
    *operands: np.ndarray, function: Callable[..., Sequence[Any]], types: Any, name: str
) -> list[np.ndarray]:
    """Both sides get copies, so that neither can change what the other holds."""
    results = [np.array(result) for result in function(*map(np.array, operands))]
    found = tuple((result.dtype, result.shape) for result in results)
    if found != types:
        cause = f"{name} gave {found} when it was called, but {types} while it was traced."
        raise unsupported(cause, "Its results' dtypes and shapes must not depend on values.")
    return results


def _linearize_host_call(operands: Sequence[Array], needed: Any, **attrs: Any) -> Linearized:
    def pullback(cotangents: Sequence[Array]) -> Sequence[Array]:
        cause = f"a gradient would have to pass through {attrs['name']}, which is foreign code."
        raise unsupported(cause, "Use nt.stop_gradient on its arguments, or write an nt.Function.")

    return Linearized(host_call(*operands, **attrs), pullback)


# Calls `function` on ndarrays. `types` has the dtype and the shape of each of its results.
host_call: Primitive = Primitive(
    "host_call",
    effect=True,
    infer=lambda *operands, function, types, name: [Type(*type) for type in types],
    evaluate=_host_call,
    derivative=Custom(_linearize_host_call),
    samples=lambda rng: [
        (
            [rng.integers(0, 9, (4, 5))],
            {"function": lambda x: [x.T], "types": ((np.dtype(int), (5, 4)),), "name": "T"},
        )
    ],
    variadic=True,
)
