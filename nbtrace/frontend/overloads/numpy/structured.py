"""A structured array as an argument. To `pytree` it is a container of views of its fields."""

import functools
import math
import operator
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.frontend.tracers.dispatch import LibraryTracer, has_traced
from nbtrace.frontend.tracers.tracer import note_tracer


class Fields(LibraryTracer):
    """The tracer of a structured array, or of one of its records."""

    def __init__(self, kind: type, dtype: np.dtype, fields: dict[str, Any]) -> None:
        vars(self).update(_kind=kind, dtype=dtype, _fields=fields)
        note_tracer(self)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return self._kind if self.ndim else np.void

    @property
    def shape(self) -> tuple[Any, ...]:
        name, first = next(iter(self._fields.items()))
        return np.shape(first)[: np.ndim(first) - self.dtype[name].ndim]

    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: math.prod(self.shape))

    def __len__(self) -> int:
        return operator.index(self.shape[0]) if self.ndim else len(self._fields)

    def __iter__(self) -> Iterator[Any]:
        return (self[i] for i in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str):
            return self._fields[key] if key in self._fields else np.empty(0, self.dtype)[key]
        if type(key) is list and key and isinstance(key[0], str):
            return Fields(self._kind, self.dtype[key], {name: self[name] for name in key})
        if not self.ndim:
            return [*self._fields.values()][key]
        return Fields(self._kind, self.dtype, {name: x[key] for name, x in self._fields.items()})

    def __setitem__(self, key: Any, value: Any) -> None:
        if not isinstance(key, str) or not self.ndim:
            self._refuse("assignment to a record")
        self._fields[key][...] = value

    def __getattr__(self, name: str) -> Any:
        if name in self._fields and self._kind is np.recarray:
            return self._fields[name]
        if not name.startswith("_") and hasattr(np.ndarray, name):
            self._refuse(f"`{name}` of a structured array")
        raise AttributeError(f"{self.__class__.__name__!r} object has no attribute {name!r}")

    def __setattr__(self, name: str, value: Any) -> None:
        self[name if name in self._fields and self._kind is np.recarray else None] = value

    def copy(self) -> Any:
        return pytree.tree_map(lambda x: x.copy(), self)

    def _refuse(self, what: str) -> NoReturn:
        raise unsupported(f"{what} cannot be traced.", 'Work on its fields, as in `table["x"]`.')

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        self._refuse("this use of a structured array")


def _built(kind: type, dtype: np.dtype, names: tuple[str, ...], children: list[Any]) -> Any:
    """A real one if it can be. What has other shapes, such as a Jacobian, becomes a dict."""
    fields = dict(zip(names, children, strict=True))
    if has_traced(children):
        return Fields(kind, dtype, fields)
    arrays = {name: np.asarray(x) for name, x in fields.items()}
    shapes = {x.shape[: x.ndim - dtype[name].ndim] for name, x in arrays.items()}
    if len(shapes) > 1:
        return fields
    if any(x.dtype != dtype[name].base for name, x in arrays.items()):
        dtype = np.dtype([(name, x.dtype, dtype[name].shape) for name, x in arrays.items()])
    table = np.zeros(shapes.pop(), dtype)
    for name, x in arrays.items():
        table[name] = x
    return table.view(kind)


@functools.lru_cache(256)
def _details(kind: type, dtype: np.dtype) -> pytree.Custom:
    assert dtype.names
    return pytree.Custom(dtype.names, functools.partial(_built, kind, dtype))


def _split(x: Any) -> Any:
    if type(x) is Fields:
        return _details(x._kind, x.dtype), [*x._fields.values()]
    names = x.dtype.names if isinstance(x, np.ndarray) else None
    kind: Any = type(x)
    return names and (_details(kind, x.dtype), [np.asarray(x)[name] for name in names])


pytree.SPLITTERS.update(dict.fromkeys(("ndarray", "recarray", "Fields"), _split))
