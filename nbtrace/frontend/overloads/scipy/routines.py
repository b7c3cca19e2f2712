"""Call one of SciPy's compiled routines from a program, and give it an adjoint."""

import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.batching import all_batched, map_over
from nbtrace.autodiff.masks import Lazy, Masked
from nbtrace.autodiff.masks import masked as as_masked
from nbtrace.autodiff.reverse import or_zeros, spread
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.overloads.numpy.composite import forbid
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.values import as_array, lift, wrap
from nbtrace.ir import guards
from nbtrace.ops.elementwise import as_dtype, derived_as, stop_gradient, where
from nbtrace.ops.external import external
from nbtrace.ops.sources import filled

# From the operands, the results and their cotangents, all in a row, to the operands' gradients.
# One of those may be None, or a function that gives it if it is needed.
Adjoint = Callable[..., Sequence[Any]]


def scipy(name: str) -> Any:
    """A function by its name within SciPy. Whoever gets here has SciPy installed."""
    module, _, own = name.rpartition(".")
    return getattr(importlib.import_module(f"scipy.{module}"), own)


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class _Routine:
    """It is applied to each entry along its operands' first `batch` axes."""

    name: str
    function: Callable[..., Any]
    adjoint: Adjoint | None
    is_elementwise: bool
    batch: int = 0

    def __repr__(self) -> str:
        return self.name

    def mapped(self) -> "_Routine":
        return self if self.is_elementwise else dataclasses.replace(self, batch=self.batch + 1)

    def _for_one(self) -> "_Routine":
        return dataclasses.replace(self, batch=self.batch - 1)

    def evaluate(self, *operands: np.ndarray) -> Sequence[Any]:
        if not self.batch:
            results = self.function(*operands)
            return results if isinstance(results, tuple | list) else [results]
        entries = zip(*operands, strict=True)
        each = [self._for_one().evaluate(*map(np.asarray, entry)) for entry in entries]
        return [np.array(column) for column in zip(*each, strict=True)]

    def pullback(self, needed: Any, operands: Any, results: Any, cotangents: Any) -> Sequence[Any]:
        cotangents = [*map(as_masked, cotangents)]
        values = [*operands, *results, *map(or_zeros, cotangents, results)]
        mask = cotangents[0].mask if self.is_elementwise and cotangents[0] else None

        def masked(gradient: Array) -> Masked:
            if mask is None:
                return Masked(gradient, hides_nan=True)
            return Masked(where(mask(), gradient, filled(type_of(gradient), 0)), Lazy(mask), True)

        return [x if x is None else masked(x) for x in self._gradients(needed, values)]

    def _gradients(self, needed: Sequence[bool], values: Sequence[Array]) -> list[Array | None]:
        if self.adjoint is None:
            return [None] * len(needed)
        if self.batch:
            present: list[bool] = []

            def of_one(*entries: Array) -> list[Array]:
                gradients = self._for_one()._gradients(needed, entries)
                present[:] = [x is not None for x in gradients]
                return [x for x in gradients if x is not None]

            mapped = map_over(of_one, values, [True] * len(values))
            return spread(all_batched(*mapped, shape_of(values[0])[0]), present)
        with np.errstate(all="ignore"):
            given = zip(needed, self.adjoint(*map(ArrayTracer, values)), values, strict=False)
            return [
                _as_gradient(x, like) if need and x is not None else None for need, x, like in given
            ]


def _as_gradient(x: Any, like: Array) -> Array:
    x = as_array(x() if callable(x) else x)
    return as_dtype(lift(x if type_of(like).is_complex else x.real), type_of(like).dtype)


def routine(
    name: str,
    function: Callable[..., Any],
    operands: Sequence[Any],
    like: Sequence[Any],
    adjoint: Adjoint | None = None,
    failure: str = "",
    is_elementwise: bool = False,
) -> list[Any]:
    """The results of `function`, each of which is `like` an array, or has a dtype and a shape.

    Without an `adjoint` they are constant wherever they are differentiable. `failure` is the
    message of a `LinAlgError`, for when the function raises.
    """
    values = [lift(x) if adjoint else stop_gradient(lift(x)) for x in operands]
    types = tuple(x if type(x) is tuple else (x.dtype, as_array(x).type.shape) for x in like)
    for size in (size for x in values for size in shape_of(x)) if not is_elementwise else ():
        guards.concrete(size)  # an adjoint may be bound when sizes can no longer be asked about
    own = _Routine(name, function, adjoint, is_elementwise)
    *results, failed = map(ArrayTracer, external(*values, routine=own, types=types))
    if failure:
        forbid(failed[()], np.linalg.LinAlgError, failure)
    return results


def with_slopes_of(value: Any, model: Any) -> Any:
    """The value, with the derivatives of a formula that has nearly the same."""
    return as_array(wrap(derived_as(lift(value), lift(as_array(model).astype(value.dtype)))))
