"""Watch the state outside a function's arguments that tracing may have baked into its graph.

From the function's code it finds the globals, closure cells, defaults and attributes that the code
could name, through the user's other functions, classes and containers. A later call compares them,
arrays by content, and a difference means another trace. Comparing right after the trace shows
whether the function itself changed outside state, which the compiled program would not repeat.
"""

import functools
import operator
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from nbtrace.core.errors import LIBRARIES
from nbtrace.core.pytree import typed_key
from nbtrace.frontend.tracer import Tracer

_FOREIGN = LIBRARIES | sys.stdlib_module_names | {"numba", "pandas", "sklearn", "torch", "jax"}
_ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc)
_SEQUENCES = (list, set, deque, bytearray)
_RANDOM = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)

# Code that mentions one of these may read any attribute.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})

# Attributes through which the standard wrappers reach what they wrap.
_WRAPPED = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")

# These run only if the code names the class itself, and they name all of an object's attributes.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")

_MISSING = object()


def _is_users(module: object) -> bool:
    return str(module).partition(".")[0] not in _FOREIGN


def _code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_names(constant)


class Watch:
    def __init__(self, roots: Iterable[tuple[str, Any]]) -> None:
        self._labels: list[str] = []
        self._readers: list[Callable[[], Any]] = []
        self._expected: list[Any] = []
        self._containers: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[str, Any, str]] = []
        self._names: set[str] = set()
        self._classes: set[type] = set()
        self._namespaces: list[tuple[str, Any, set[str]]] = []
        self._pending = list(roots)
        seen: dict[int, Any] = {}
        # Newly found code names further attributes of objects found before, so go round again.
        while self._pending:
            while self._pending:
                label, thing = self._pending.pop()
                if id(thing) not in seen:
                    seen[id(thing)] = thing
                    self._visit(label, thing)
            self._visit_attributes()
        if "random" in self._names:
            self._visit("np.random", np.random.random.__self__)  # type: ignore[attr-defined]
            self._visit("random", random.random.__self__)  # type: ignore[attr-defined]

    def change(self) -> str | None:
        """The name of something that is no longer as it was."""
        current = list(map(operator.call, self._readers))
        if not all(map(operator.is_, current, self._expected)):
            for label, now, before in zip(self._labels, current, self._expected, strict=True):
                if not _same(now, before):
                    return label
        for label, container, items in self._containers:
            now = _items(container)
            if len(now) != len(items) or not all(map(_same, now, items)):
                return label
        for label, array, snapshot in self._arrays:
            if not _same_contents(array, snapshot):
                return label
        return None

    def drawn_from(self) -> str | None:
        """The name of a random generator that has moved on."""
        return next((name for name, rng, state in self._generators if _state(rng) != state), None)

    def _follow(self, label: str, reader: Callable[..., Any], *arguments: Any) -> None:
        self._labels.append(label)
        self._readers.append(functools.partial(reader, *arguments))
        self._expected.append(self._readers[-1]())
        self._pending.append((label, self._expected[-1]))

    def _visit(self, label: str, thing: Any) -> None:
        kind = type(thing)
        if thing is _MISSING or issubclass(kind, (*_ATOMS, Tracer)):
            return
        if isinstance(thing, _RANDOM):
            self._generators.append((label, thing, _state(thing)))
        elif isinstance(thing, np.ndarray):
            self._arrays.append((label, thing, np.array(thing)))
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, types.ModuleType):
            if _is_users(thing.__name__):
                self._namespaces.append((thing.__name__, thing, set()))
        elif isinstance(thing, type):
            self._visit_class(thing)
            self._pending += [(label, getattr(thing, name, None)) for name in _CONSTRUCTORS]
        else:
            self._visit_instance(label, thing)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if _is_users(base.__module__) and base not in self._classes:
                self._classes.add(base)
                self._namespaces.append((base.__name__, base, set(_CONSTRUCTORS)))

    def _visit_instance(self, label: str, thing: Any) -> None:
        if isinstance(thing, (*_SEQUENCES, dict, tuple, frozenset)):
            if isinstance(thing, (*_SEQUENCES, dict)):
                self._containers.append((label, thing, _items(thing)))
            self._pending += [(label, item) for item in _items(thing)]
        kind = type(thing)
        if not _is_users(kind.__module__):
            self._pending += [(label, _wrapped(thing, name)) for name in _WRAPPED]
        if kind.__module__.partition(".")[0] != "nbtrace":
            self._namespaces.append((label, thing, set()))
            self._visit_class(kind)
            if hasattr(thing, "__dict__") and _is_users(kind.__module__):
                self._follow(f"the attributes of {label}", len, vars(thing))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if not _is_users(function.__globals__.get("__name__")):
            # A library's wrapper is not watched, but it may hold the user's function.
            held = [_cell_contents(cell) for cell in function.__closure__ or ()]
            self._pending += [(code.co_name, thing) for thing in held if callable(thing)]
            return
        names = set(_code_names(code))
        self._names |= names
        for name in sorted(names & function.__globals__.keys()):
            self._follow(name, function.__globals__.get, name, _MISSING)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._follow(name, _cell_contents, cell)
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._follow(f"a default of {code.co_name}", getattr, function, part)
        self._namespaces.append((code.co_name, function, set()))
        # What it imports itself is in no global.
        self._pending += [(name, sys.modules[name]) for name in names & sys.modules.keys()]

    def _visit_attributes(self) -> None:
        reflects = not self._names.isdisjoint(_REFLECTION)
        for label, owner, done in self._namespaces:
            attributes = getattr(owner, "__dict__", {})
            is_class, is_module = isinstance(owner, type), isinstance(owner, types.ModuleType)
            slots = {} if is_class else _slots(type(owner))
            for name in [name for name in (*attributes, *slots) if name not in done]:
                # Python calls special methods without their being named.
                is_special = str(name).startswith("__")
                is_implicit = is_class and is_special and callable(attributes[name])
                is_read = name in self._names or (reflects and not is_module and not is_special)
                if is_implicit or is_read:
                    done.add(name)
                    reader = (getattr, owner) if name in slots else (attributes.get,)
                    self._follow(f"{label}.{name}", *reader, name, _MISSING)


def _wrapped(thing: Any, name: str) -> Any:
    try:
        return object.__getattribute__(thing, name)
    except AttributeError:
        return _MISSING


def _slots(kind: type) -> list[str]:
    members = (
        item for base in kind.__mro__ if _is_users(base.__module__) for item in vars(base).items()
    )
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def _cell_contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return _MISSING


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    return (
        type(now) is type(before)
        and issubclass(type(now), _ATOMS)
        and typed_key(now) == typed_key(before)
    )


def _same_contents(array: np.ndarray, snapshot: np.ndarray) -> bool:
    """Bit for bit, so that NaN equals itself and -0.0 is not 0.0."""
    if array.shape != snapshot.shape or array.dtype != snapshot.dtype:
        return False
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or array.size < 1024:
        return np.asarray(array).tobytes() == snapshot.tobytes()
    bits = f"u{array.itemsize}"
    return np.array_equal(np.asarray(array).view(bits), snapshot.view(bits))


def _state(rng: Any) -> str:
    if isinstance(rng, random.Random):
        return "" if isinstance(rng, random.SystemRandom) else repr(rng.getstate())
    if isinstance(rng, np.random.RandomState):
        return repr(rng.get_state(legacy=False))
    return repr(getattr(rng, "bit_generator", rng).state)
