"""Run any function for its value alone: compiled if it can be traced, and else as Python."""

import types
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from nbtrace.autodiff.reverse import NoGrad
from nbtrace.core import pytree
from nbtrace.core.errors import surfacing_refusals
from nbtrace.core.primitive import Array, current_interpreter, interpreting
from nbtrace.core.staging import replay, stage
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.guards.choices import NoExample
from nbtrace.frontend.guards.objects import MISSING, cell_contents
from nbtrace.frontend.tracers.context import name_of, without_stores
from nbtrace.frontend.tracers.holding import hides_tracer
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import Packing, unpack
from nbtrace.frontend.transforms.custom import on_the_host


def without_gradient(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    with interpreting(NoGrad()):
        if current_interpreter().scope is None:
            return convert(function)(*args, **kwargs)
        with suppress(Exception, NoExample):
            return _compiled(function, args, kwargs)
        parts = _opened((function, args, kwargs), {})
        if any(map(hides_tracer, pytree.flatten(parts)[0])):
            return convert(function)(*args, **kwargs)

        def run(parts: Any) -> Any:
            own, args, kwargs = _closed(parts)
            return own(*args, **kwargs)

        return on_the_host(name_of(function), run, [parts], [function])


def _compiled(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """In a graph of its own, so that an attempt which fails leaves nothing behind."""
    packings: list[Packing] = []

    def run() -> list[Array]:
        with without_stores("a solver"), interpreting(NoGrad()):
            values, packing = unpack(convert(function)(*args, **kwargs))
        packings.append(packing)
        return values

    with surfacing_refusals():
        graph, captured = stage(name_of(function), run, [])
    return packings[0].rebuild(replay(graph, captured))


class _Opened(tuple[Any, Any]):
    """A function without its closure, and what that held. To `pytree` it is a container."""

    _fields = "function", "contents"


def _opened(tree: Any, entered: dict[int, Any]) -> Any:
    """With the tracers in closures as leaves, so that the program can pass their values."""

    def leaf(x: Any) -> Any:
        if isinstance(x, Tracer) or type(x) is not types.FunctionType or id(x) in entered:
            return x
        if not hides_tracer(x):
            return x
        contents = _opened([*map(cell_contents, x.__closure__ or ())], entered | {id(x): x})
        return _Opened((_Shell(x), contents))

    return pytree.tree_map(leaf, tree)


class _Shell:
    def __init__(self, function: types.FunctionType) -> None:
        self._parts = function.__code__, function.__globals__, function.__defaults__

    def around(self, contents: list[Any]) -> types.FunctionType:
        code, names, defaults = self._parts
        cells = (types.CellType() if x is MISSING else types.CellType(x) for x in contents)
        return types.FunctionType(code, names, None, defaults, tuple(cells))


def _closed(tree: Any) -> Any:
    leaves, structure = pytree.flatten(tree, lambda x: type(x) is _Opened)
    own = (x[0].around(_closed(x[1])) if type(x) is _Opened else x for x in leaves)
    return pytree.unflatten(structure, own)
