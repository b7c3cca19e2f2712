"""`scipy.spatial.distance`."""

from typing import Any

import numpy as np

from nbtrace.core.errors import located, unsupported
from nbtrace.frontend.overloads.numpy.linalg import vector_norm
from nbtrace.frontend.tracers.registry import register_name
from nbtrace.frontend.tracers.values import as_array

_ORDERS = {"euclidean": 2, "cityblock": 1, "chebyshev": np.inf}


def _between(x: Any, y: Any, metric: Any, options: dict[str, Any]) -> Any:
    """Along the last axis."""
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
