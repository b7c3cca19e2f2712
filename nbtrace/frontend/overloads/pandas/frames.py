"""The tracer for a DataFrame. Each column that is read from it becomes an input."""

import functools
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from nbtrace.core.forking import cached_property
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.overloads.pandas.opaque import Opaque, is_traceable, pandas, refuse
from nbtrace.frontend.overloads.pandas.series import Column, Labelled, describe
from nbtrace.frontend.tracers.context import active_trace
from nbtrace.frontend.tracers.held import Held
from nbtrace.frontend.tracers.values import as_array


class Frame(Labelled):
    """All the columns of a frame, or those that are `chosen`."""

    ndim = 2

    def __init__(self, held: Held, chosen: tuple[Any, ...] | None = None) -> None:
        vars(self).update(_held=held, _chosen=chosen, _read={})

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return pandas().DataFrame

    @cached_property
    def _labels(self) -> Held:
        return self._held.derived(operator.attrgetter("index"), part=".index")

    @cached_property
    def _names(self) -> tuple[Any, ...]:
        if self._chosen is not None:
            return self._chosen
        return self._held.fact(lambda frame: tuple(frame.columns.tolist()))

    index = property(lambda self: Opaque(self._labels, "this use of an index"))
    shape = property(lambda self: (len(self), len(self._names)))
    iloc = property(lambda self: refuse("`DataFrame.iloc`"))

    @property
    def columns(self) -> Any:
        return pandas().Index(self._names, name=self._held.fact(lambda frame: frame.columns.name))

    def __len__(self) -> int:
        return self._labels.fact(len)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._names)

    def __contains__(self, name: Any) -> bool:
        return name in self._names

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_"):
            if hasattr(pandas().DataFrame, name) or self._held.fact(lambda x: name in vars(x)):
                refuse(f"`DataFrame.{name}`")
            is_mine = self._chosen is None or name in self._chosen
            if is_mine and self._held.fact(lambda frame: name in frame.columns):
                return self[name]
        raise AttributeError(f"'DataFrame' object has no attribute {name!r}")

    def __getitem__(self, key: Any) -> Any:
        names = key if type(key) is list or isinstance(key, pandas().Index) else [key]
        if not all(isinstance(x, str | int) and not isinstance(x, bool) for x in names):
            refuse("this key of a DataFrame")
        own = tuple(x if isinstance(x, str) else operator.index(x) for x in names)
        found = [*map(self._column, own)]
        if names is not key:
            return found[0]
        part = Frame(self._held, own)
        vars(part).update(_read=self._read, _labels=self._labels)
        return part

    def _column(self, name: Any) -> Any:
        if self._chosen is not None and name not in self._chosen:
            raise KeyError(name)
        if name not in self._read:
            if self._held.source is not None and name not in self._held.thing:
                self._held.fact(lambda frame: name in frame)  # the KeyError may be caught
            self._read[name] = self._new_column(name)
        return self._read[name]

    def _new_column(self, name: Any) -> Any:
        values = self._held.derived(functools.partial(_values, name), part=f"[{name!r}]")
        if values.thing is None:
            values.fact(type)
            whole = self._held.derived(operator.itemgetter(name))
            return Opaque(whole, describe(whole.thing))
        array = as_array(values.wrapped())
        array.protected_as = "a column of a DataFrame"
        return Column(array, self._labels, name)

    def to_numpy(self, dtype: Any = None, copy: bool = False, **options: Any) -> Any:
        columns = [self._column(name).cell for name in self._names]
        are_bools = {x.dtype == bool for x in columns}
        if options or not columns or (dtype is None and len(are_bools) > 1):
            refuse("`DataFrame.to_numpy` with these columns or options")
        array = as_array(np.stack([x if dtype is None else x.astype(dtype) for x in columns], 1))
        array.is_contiguous = False
        if not copy:
            array.protected_as = "the values of a DataFrame"
        return array


def _values(name: Any, frame: Any) -> np.ndarray | None:
    """Of one column of numbers. Making a Series of it would take ten times as long."""
    position = frame.columns.get_loc(name)
    if type(position) is not int:
        return None
    read = getattr(frame, "_get_column_array", None)
    values = read(position) if read else frame[name].values
    return values.view() if type(values) is np.ndarray and is_traceable(values.dtype) else None


def frame(x: Any) -> Frame:
    """For a DataFrame or its tracer."""
    return x if type(x) is Frame else Frame(Held(x))


def tracer_of(source: Source) -> Any:
    """For an outside DataFrame, or a Series that is no container to `pytree`."""
    held = Held(active_trace().recorder.values[source], source)
    if held.fact(type) is pandas().DataFrame:
        return Frame(held)
    held.fact(lambda x: is_traceable(getattr(x, "dtype", None)))
    return Opaque(held, describe(held.thing))
