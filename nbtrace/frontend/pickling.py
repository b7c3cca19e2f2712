"""How traced and transformed functions pickle: as the way to make them again.

What was compiled does not travel. Another process finds it in the disk cache.
"""

import functools
import sys
import types
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

F = TypeVar("F", bound=Callable[..., Any])

# A pool unpickles a function for each task. So many are kept, with their variants.
MOST_KEPT = 64


class Recipe(NamedTuple):
    """It unpickles as `make(fn, *args, **kwargs)`."""

    make: Callable[..., Any]
    fn: Any
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    def __reduce__(self) -> tuple[Any, ...]:
        fn = self.fn if is_known_by_name(self.fn) else _recipe_of(self.fn) or self.fn
        return _made, (self.make, fn, self.args, (*self.kwargs.items(),))


def with_recipe(transform: F) -> F:
    """For a transform whose result is a closure, which pickle cannot find."""

    @functools.wraps(transform)
    def make(fn: Any, *args: Any, **kwargs: Any) -> Any:
        result = transform(fn, *args, **kwargs)
        result._recipe = Recipe(make, fn, args, kwargs), result.__code__
        return result

    return make  # type: ignore[return-value]


def _recipe_of(fn: Any) -> Recipe | None:
    """A user's decorator may have copied the attribute to a function that does something else."""
    recipe, code = getattr(fn, "__dict__", {}).get("_recipe", (None, None))
    return recipe if code is getattr(fn, "__code__", None) else None


def is_known_by_name(thing: Any) -> bool:
    found = sys.modules.get(getattr(thing, "__module__", ""))
    for name in getattr(thing, "__qualname__", "?").split("."):
        found = getattr(found, name, None)
    return found is thing


def renamed(fn: types.FunctionType, qualified_name: str) -> types.FunctionType:
    parts = fn.__code__, fn.__globals__, fn.__name__, fn.__defaults__, fn.__closure__
    twin = types.FunctionType(*parts)
    twin.__kwdefaults__, twin.__module__ = fn.__kwdefaults__, fn.__module__
    twin.__qualname__ = qualified_name
    vars(twin).update(vars(fn))
    return twin


def _made(make: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    if _has_no_state(fn) and _is_hashable((args, kwargs)):
        return _kept(make, fn, args, kwargs)
    return make(fn, *args, **dict(kwargs))


@functools.lru_cache(MOST_KEPT)
def _kept(make: Callable[..., Any], fn: Any, args: Any, kwargs: Any) -> Any:
    return make(fn, *args, **dict(kwargs))


def _has_no_state(fn: Any) -> bool:
    """Whether all of it came by name, so that the next pickle will bring the same."""
    recipe = _recipe_of(fn)
    return is_known_by_name(fn) or bool(recipe and _has_no_state(recipe.fn))


def _is_hashable(thing: Any) -> bool:
    try:
        hash(thing)
    except TypeError:
        return False
    return True
