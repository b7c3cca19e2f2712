"""`check_grads`: derivatives against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.values import is_numeric
from nbtrace.frontend.transforms.derivatives import vjp
from nbtrace.ir.types import real_dtype

# Central differences at three steps: one of them suits most functions' scale, and their spread
# tells how far the estimate can be trusted.
_STEPS = (1e-4, 1e-5, 1e-6)
_TOLERANCES = {np.dtype(np.float64): 1e-6, np.dtype(np.float32): 1e-3}
_DIRECTIONS = 2


def check_grads(fn: Callable[..., Any], args: Sequence[Any], order: int = 1) -> None:
    """Raise `AssertionError` where derivatives of `fn` at `args` disagree with finite differences.

    Every float argument is checked along random directions, up to the given order. The differences
    are taken in float64. Integers and other objects among the arguments are held fixed.
    """
    if order < 1:
        raise ValueError(f"order must be at least 1, not {order}")
    leaves, structure = pytree.flatten(tuple(args))
    leaves = [leaf.numpy() if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    varied = [position for position, leaf in enumerate(leaves) if _is_float(leaf)]
    if not varied:
        raise TypeError("check_grads needs an argument that holds floats")

    def flat(*values: Any) -> list[Any]:
        given = dict(zip(varied, values, strict=True))
        arguments = pytree.unflatten(structure, [given.get(i, x) for i, x in enumerate(leaves)])
        return list(filter(_is_float, pytree.flatten(convert(fn)(*arguments))[0]))

    names = list(pytree.leaf_names(structure, "args"))
    rng = np.random.default_rng(0)
    function: Callable[..., Sequence[Any]] = flat
    for current in range(1, order + 1):
        function = _check(function, {names[i]: leaves[i] for i in varied}, current, rng)


def _is_float(leaf: Any) -> bool:
    return is_numeric(leaf) and np.result_type(leaf).kind in "fc"


def _normal(rng: np.random.Generator, like: Any) -> np.ndarray:
    x = rng.standard_normal(np.shape(like))
    return x + 1j * rng.standard_normal(np.shape(like)) if np.iscomplexobj(like) else x


def _products(x: Any, y: Any) -> Any:
    """The terms of the real inner product, in which a complex number is two."""
    return (x * np.conj(y)).real


def _check(
    fn: Callable[..., Sequence[Any]],
    arguments: dict[str, Any],
    order: int,
    rng: np.random.Generator,
) -> Callable[..., Sequence[Any]]:
    """Check the first derivative, and return it as a function for the next order."""
    values = list(arguments.values())
    outputs, pullback = vjp(fn, *values)
    weights = [_normal(rng, output) for output in outputs]
    tolerance = max(_TOLERANCES[real_dtype(np.result_type(x))] for x in [*values, *outputs])
    point = [np.asarray(value, np.result_type(value, np.float64)) for value in values]

    def terms(position: int, shift: np.ndarray) -> np.ndarray:
        moved = [np.asarray(x + shift) if i == position else x for i, x in enumerate(point)]
        pairs = zip(fn(*moved), weights, strict=True)
        return np.concatenate([[], *(np.ravel(_products(*pair)) for pair in pairs)])

    for position, (name, gradient) in enumerate(zip(arguments, pullback(weights), strict=True)):
        for _ in range(_DIRECTIONS):
            x = point[position]
            # In proportion to each element, so that a step stays within a function's domain.
            direction = _normal(rng, x) * np.where(x == 0, 1, np.abs(x))
            claimed = np.sum(_products(gradient, direction))
            scale = np.sum(np.abs(gradient * direction))
            found, is_close = np.nan, False
            for step in _STEPS:
                above, below = terms(position, step * direction), terms(position, -step * direction)
                found = np.sum(above - below) / (2 * step)
                noise = 8 * np.finfo(float).eps * np.sum(np.abs(above)) / step
                is_close = is_close or abs(found - claimed) <= tolerance * scale + noise
            if not is_close:
                raise AssertionError(
                    f"the derivative of order {order} by {name} is {claimed:.9g} along a random "
                    f"direction, but finite differences give {found:.9g}"
                )

    return lambda *values: vjp(fn, *values)[1](weights)
