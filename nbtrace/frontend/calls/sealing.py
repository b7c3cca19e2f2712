"""Under an eager derivative, a library that takes no tracers gets plain values.

Its integers and bools have no gradient to lose. Its floats refuse one, if they are asked for it.
Its objects are sealed, so that the same holds for whatever comes out of them.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import Array, on_host
from nbtrace.frontend.guards.objects import contents_of, has_contents, is_library_class
from nbtrace.frontend.tracers.constants import leaves_of, mapped
from nbtrace.frontend.tracers.context import eager_run
from nbtrace.frontend.tracers.tracer import Tracer, in_form
from nbtrace.frontend.tracers.values import form_of, wrap
from nbtrace.ops.effects import host_call


class Foreign(NamedTuple):
    """A library's function, and why it takes no tracer."""

    name: str
    refusal: str


def is_discrete(x: Any) -> bool:
    if type(x) in (set, frozenset):
        return all(map(is_discrete, pytree.flatten([*x])[0]))
    if isinstance(x, np.ndarray | np.generic):
        return x.dtype.kind in "biu" or (x.dtype == object and all(map(is_discrete, _items(x))))
    return x is None or type(x) in (int, bool)


def _items(array: Any) -> list[Any]:
    return pytree.flatten(array.tolist())[0]


def is_float(x: Any) -> bool:
    return (
        isinstance(x, float | complex | np.ndarray | np.generic) and np.result_type(x).kind in "fc"
    )


def on_plain_values(function: Callable[..., Any], foreign: Foreign, args: Any, kwargs: Any) -> Any:
    sources: list[Array] = []
    for x in leaves_of((function, args, kwargs)):
        sources += x.sources if type(x) is Sealed else []
        sources += [x.value] if isinstance(x, Tracer) else []
    function, args, kwargs = mapped(_plain, (function, args, kwargs))
    before = [(x, contents_of(x)) for x in args if is_library_class(type(x))]
    result = function(*args, **kwargs)
    for x, contents in before:
        if (run := eager_run.get()) and not has_contents(x, contents):
            run.sealed[id(x)] = Sealed(x, foreign, sources)
    return _sealed(result, foreign, sources)


def sealed_form(x: Any) -> "Sealed | None":
    """Of an object that such a call has changed, as `model.fit(x, y)` does."""
    return run.sealed.get(id(x)) if (run := eager_run.get()) else None


def may_be_discrete(result: Any) -> bool:
    """Whether it has integers, or is an object that may give some."""
    leaves = leaves_of(result)
    is_declined = type(result) is Sealed and result.target is NotImplemented
    return not is_declined and any(
        x is not None and (is_discrete(x) or _is_object(x)) for x in leaves
    )


def _is_object(x: Any) -> bool:
    """One that does not itself stand for numbers, as a string or a sparse matrix does."""
    kind = type(x.target if type(x) is Sealed else x)
    return not any(hasattr(kind, name) for name in ("__add__", "__array__", "__buffer__"))


def _plain(x: Any) -> Any:
    if isinstance(x, Tracer):
        return in_form(np.array(on_host(x.value)), x.form)
    return x.target if type(x) is Sealed else x


def _sealed(result: Any, foreign: Foreign, sources: Sequence[Array]) -> Any:
    def leaf(x: Any) -> Any:
        if not is_float(x):
            return x if is_discrete(x) else Sealed(x, foreign, sources)
        types = ((np.result_type(x), np.shape(x)),)
        function: Any = lambda *_: [x]  # noqa: E731
        function.refusal = foreign.refusal
        (result,) = host_call(*sources, function=function, types=types, name=foreign.name)
        return wrap(result, form_of(x))

    return mapped(leaf, result)


class Sealed:
    """An object that a library has made of the `sources`."""

    def __init__(self, target: Any, foreign: Foreign, sources: Sequence[Array]) -> None:
        self.target, self._foreign, self.sources = target, foreign, sources

    def _apply(self, function: Any, *args: Any, **kwargs: Any) -> Any:
        return on_plain_values(function, self._foreign, (self, *args), kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._apply(getattr, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return on_plain_values(self, self._foreign, args, kwargs)

    def __getitem__(self, key: Any) -> Any:
        return self._apply(lambda x, key: x[key], key)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._apply(list))

    def __len__(self) -> int:
        return len(self.target)
