"""How traced and transformed functions pickle and copy: as the way to make them again.

What was compiled does not travel. Another process finds it in the disk cache.
"""

import copy
import functools
import inspect
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from nbtrace.core.forking import cached_property

F = TypeVar("F", bound=Callable[..., Any])

# A pool unpickles a function for each task. So many are kept, with their variants.
MOST_KEPT = 64


class Recipe(NamedTuple):
    """A wrapper is `make(fn, *args, **kwargs)`."""

    make: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def apply(self, fn: Any) -> Any:
        return self.make(fn, *self.args, **self.kwargs)


class Wrapping:
    """A callable around a user's. As a closure, a copied model's would still call the original."""

    __wrapped__: Any
    __qualname__: str

    def __init__(self, fn: Any, recipe: Recipe) -> None:
        functools.update_wrapper(self, fn, updated=())  # type: ignore[arg-type]
        self._recipe = recipe

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        binds = instance is not None and isinstance(self.__wrapped__, types.FunctionType | Wrapping)
        return types.MethodType(self, instance) if binds else self  # type: ignore[arg-type]

    def __copy__(self) -> Any:
        return self._recipe.apply(copy.copy(self.__wrapped__))

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self._recipe.apply(copy.deepcopy(self.__wrapped__, memo))

    def __reduce__(self) -> str | tuple[Any, ...]:
        fn, (make, args, kwargs) = self.__wrapped__, self._recipe
        if _is_known_by_name(self):  # it was made by a decorator, and has taken its function's name
            if self.__module__ != "__main__" or not isinstance(fn, types.FunctionType):
                return self.__qualname__
            fn = self._plain
        return _made, (make, fn, args, (*kwargs.items(),))

    @cached_property
    def _plain(self) -> Any:
        """joblib's workers do not import the main script, so its functions must travel whole."""
        fn = self.__wrapped__
        parts = fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
        twin = types.FunctionType(*parts)
        twin.__kwdefaults__, twin.__module__ = fn.__kwdefaults__, fn.__module__
        twin.__qualname__ = f"{self.__qualname__}._plain"
        vars(twin).update(vars(fn))
        return twin


class Transformed(Wrapping):
    def __init__(self, fn: Any, recipe: Recipe, run: Callable[..., Any]) -> None:
        super().__init__(fn, recipe)
        self._run = run
        if run.__code__.co_argcount:  # it does not just pass its arguments on
            self.__signature__ = inspect.signature(run)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._run(*args, **kwargs)

    def __repr__(self) -> str:
        return f"<{self._recipe.make.__name__} of {self.__wrapped__!r}>"


def with_recipe(transform: F) -> F:
    """For a transform that gives a closure."""

    @functools.wraps(transform)
    def make(fn: Any, *args: Any, **kwargs: Any) -> Any:
        return Transformed(fn, Recipe(make, args, kwargs), transform(fn, *args, **kwargs))

    return make  # type: ignore[return-value]


def _is_known_by_name(thing: Any) -> bool:
    found = sys.modules.get(getattr(thing, "__module__", ""))
    for name in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is thing


def _made(make: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    if _has_no_state(fn) and _is_hashable((args, kwargs)):
        return _kept(make, fn, args, kwargs)
    return make(fn, *args, **dict(kwargs))


@functools.lru_cache(MOST_KEPT)
def _kept(make: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    return make(fn, *args, **dict(kwargs))


def _has_no_state(fn: Any) -> bool:
    """Whether all of it came by name, so that the next pickle will bring the same."""
    return _is_known_by_name(fn) or (isinstance(fn, Wrapping) and _has_no_state(fn.__wrapped__))


def _is_hashable(thing: Any) -> bool:
    try:
        hash(thing)
    except TypeError:
        return False
    return True
