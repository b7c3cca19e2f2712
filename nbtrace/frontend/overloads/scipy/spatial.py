"""Distances and rotations of `scipy.spatial`."""

import sys
from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.overloads.numpy.linalg import vector_norm
from nbtrace.frontend.tracers.context import name_of
from nbtrace.frontend.tracers.registry import Overload, finder, register_name
from nbtrace.frontend.tracers.values import as_array

_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


def _between(x: Any, y: Any, metric: Any, options: dict[str, Any]) -> Any:
    """Along the last axis."""
    if metric == "mahalanobis" and {*options} == {"VI"}:
        square = ((x - y) @ as_array(options["VI"]) * (x - y)).sum(-1)
        return np.where(square == 0, 0, np.sqrt(square))  # whose slope is 0 there, as a norm's is
    if metric == "seuclidean" and {*options} == {"V"}:
        return vector_norm((x - y) / np.sqrt(as_array(options["V"])), axis=-1)
    order = options.pop("p", 2) if metric == "minkowski" else _ORDERS.get(metric)
    if options or not (order or metric in ("sqeuclidean", "cosine", "correlation")):
        cause = f"the metric {metric!r} cannot be traced, or not with these options."
        raise unsupported(cause, "Write it with np.linalg.norm of x[:, None] - y.")
    if order:
        return vector_norm(x - y, axis=-1, ord=order)
    if metric == "sqeuclidean":
        return np.square(x - y).sum(-1)
    x, y = (z - z.mean(-1, keepdims=True) if metric == "correlation" else z for z in (x, y))
    return 1 - (x * y).sum(-1) / (vector_norm(x, axis=-1) * vector_norm(y, axis=-1))


def _points(x: Any) -> Any:
    if (x := as_array(x)).ndim != 2:
        raise ValueError(located("the points must be a 2-dimensional array"))
    return x.astype(float)


@register_name("scipy.spatial.distance.cdist")
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", **options: Any) -> Any:
    x, y = _points(XA), _points(XB)
    if x.shape[1] != y.shape[1]:
        raise ValueError(located("XA and XB must have the same number of columns"))
    return _between(x[:, None], y, metric, options)


@register_name("scipy.spatial.distance.pdist")
def pdist(X: Any, metric: Any = "euclidean", **options: Any) -> Any:
    first, second = np.triu_indices(len(x := _points(X)), 1)
    return _between(x[first], x[second], metric, options)


@register_name("scipy.spatial._distance_wrap.to_squareform_from_vector_wrap")
def _to_square(square: Any, distances: Any) -> None:
    rows, columns = np.triu_indices(len(square), 1)
    square[rows, columns] = square[columns, rows] = distances


@register_name("scipy.spatial._distance_wrap.to_vector_from_squareform_wrap")
def _from_square(square: Any, distances: Any) -> None:
    distances[...] = as_array(square)[np.triu_indices(len(square), 1)]


@finder
def _find_rotation(function: Any) -> Overload | None:
    """Beside its compiled rotations, SciPy has the same in Python for other kinds of array."""
    name, prefix = name_of(function), "scipy.spatial.transform."
    for kind in ("_rotation", "_rigid_transform"):
        if getattr(function, "__module__", None) == f"{prefix}{kind}_cy" and hasattr(
            sys.modules[f"{prefix}{kind}_xp"], name
        ):
            return Overload(hooks.callee(getattr(sys.modules[f"{prefix}{kind}_xp"], name)))
    return None
