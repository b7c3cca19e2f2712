"""Watch the outside state that code may read where the trace cannot follow it.

That is a function without source, a special method, or a library that is given an object. From the
code it finds the globals, closure cells, defaults and attributes that could be named, through the
user's other functions, classes and containers. A later call compares them, arrays by content, and
any difference means another trace.
"""

import dis
import functools
import operator
import sys
import threading
import types
import weakref
from array import array as packed_array
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core.errors import unsupported
from nbtrace.core.packages import is_users, package_of
from nbtrace.core.pytree import typed_key
from nbtrace.frontend.context import followed
from nbtrace.frontend.dispatch import is_labelled
from nbtrace.frontend.outside.generators import (
    GENERATORS,
    GLOBAL_GENERATORS,
    States,
    restore,
    states_of,
)
from nbtrace.frontend.python.converter import HOOKS
from nbtrace.frontend.tracer import Tracer

_ATOMS = (type(None), bool, int, float, complex, str, bytes, np.generic, np.dtype, np.ufunc)
_SEQUENCES = (list, set, deque, bytearray, packed_array)

# How to read what these hold for the user, which is in no attribute that would be watched.
_HOLDERS: dict[type, Callable[[Any], Any]] = {
    ContextVar: lambda variable: variable.get(None),
    threading.Event: threading.Event.is_set,
    weakref.ref: operator.call,
    np.random.SeedSequence: operator.attrgetter("n_children_spawned"),
}

# Code that mentions one of these may read any attribute.
_REFLECTION = frozenset({"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"})

# Attributes through which the standard wrappers reach what they wrap.
_WRAPPED = ("__func__", "__self__", "__wrapped__", "fget", "func", "args", "keywords")

# These run only if the code names the class itself, and they name all of an object's attributes.
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__")

# Even a watch of everything stays out of these, whose state is about reporting or waiting.
_OPAQUE = frozenset({"logging", "threading", "_thread", "io", "_io", "tqdm", "numba", "_pytest"})

_MISSING = object()


def is_jitted(thing: Any) -> bool:
    """Whether it is a function under `numba.njit` or `numba.vectorize`."""
    kind = type(thing)
    is_numbas = package_of(kind.__module__) == "numba"
    return is_numbas and (hasattr(thing, "py_func") or kind.__name__ == "DUFunc")


def _code_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _code_names(constant)


class Watch:
    """It leaves out the special methods in `ignoring`. It `takes` the attributes that are
    "named" in code, or the "public" ones too, or "all".

    Attributes:
        objects: The instances of the user's classes that it has met.
    """

    def __init__(
        self,
        roots: Iterable[tuple[str, Any]],
        ignoring: Iterable[str] = (),
        takes: str = "named",
    ) -> None:
        self._ignored, self._takes = {*ignoring, *_CONSTRUCTORS}, takes
        self._undo: list[tuple[Callable[[], Any], Any, Callable[[Any], None]]] = []
        self.objects: list[tuple[str, Any]] = []
        self._covered: set[tuple[int, Any]] = set()
        self._labels: list[str] = []
        self._readers: list[Callable[[], Any]] = []
        self._expected: list[Any] = []
        self._containers: list[tuple[str, Any, list[Any]]] = []
        self._arrays: list[tuple[str, np.ndarray, np.ndarray]] = []
        self._generators: list[tuple[str, States]] = []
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
            for label, generator in zip(("np.random", "random"), GLOBAL_GENERATORS, strict=True):
                self._visit(label, generator)

    @property
    def can_change(self) -> bool:
        return bool(self._readers or self._containers or self._arrays)

    @property
    def generators(self) -> list[Any]:
        return [generator for _, states in self._generators for generator, _ in states]

    def covers(self, owner: Any, key: Any) -> bool:
        """Whether it watches that attribute or entry, or the whole of the owner."""
        keys = (None, key) if isinstance(key, str) else (None,)
        return any((id(owner), key) in self._covered for key in keys)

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
            if not same_contents(array, snapshot):
                return label
        return None

    def drawn_from(self) -> str | None:
        """The name of a random generator that has moved on, which is put back."""
        moved = [name for name, states in self._generators if restore(states)]
        return moved[0] if moved else None

    def _follow(self, label: str, reader: Callable[..., Any], *arguments: Any) -> None:
        self._labels.append(label)
        self._readers.append(functools.partial(reader, *arguments))
        self._expected.append(self._readers[-1]())
        self._pending.append((label, self._expected[-1]))

    def _can_undo(self, writer: Callable[..., None], *place: Any) -> None:
        """For what was followed last."""
        if self._expected[-1] is not _MISSING:
            self._undo.append(
                (self._readers[-1], self._expected[-1], functools.partial(writer, *place))
            )

    def restore(self) -> None:
        """Put back what has changed, but for attributes that are new."""
        self.drawn_from()
        for read, before, write in self._undo:
            if read() is not before:
                write(before)
        for _, container, items in self._containers:
            if len(now := _items(container)) != len(items) or not all(map(_same, now, items)):
                _refill(container, items)
        for _, array, snapshot in self._arrays:
            if (
                type(array) is np.ndarray
                and array.shape == snapshot.shape
                and not same_contents(array, snapshot)
            ):
                array[...] = snapshot

    def _visit(self, label: str, thing: Any) -> None:
        kind = type(thing)
        if thing is _MISSING or issubclass(kind, (*_ATOMS, Tracer, types.CodeType)):
            return
        if isinstance(thing, GENERATORS):
            self._generators.append((label, states_of([thing])))
        elif isinstance(thing, np.ndarray):
            self._arrays.append((label, thing, np.array(thing)))
            self._covered.add((id(thing), None))
            self._pending += [(label, item) for item in thing.flat] if thing.dtype == object else []
        elif kind in _HOLDERS:
            self._follow(label, _HOLDERS[kind], thing)
        elif is_labelled(thing):
            if not hasattr(kind, "is_settled"):  # a stand-in does its own reading
                self._follow(label, _fingerprint, thing)
        elif isinstance(thing, types.FunctionType):
            self._visit_function(thing)
        elif isinstance(thing, types.ModuleType):
            if is_users(thing.__name__):
                self._namespaces.append((thing.__name__, thing, set()))
        elif isinstance(thing, type):
            self._visit_class(thing)
            self._pending += [(label, getattr(thing, name, None)) for name in _CONSTRUCTORS]
        else:
            self._visit_instance(label, thing)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            if is_users(base.__module__) and base not in self._classes:
                self._classes.add(base)
                self._follow(f"the attributes of {base.__name__}", _count_ordinary, vars(base))
                self._namespaces.append((base.__name__, base, set(self._ignored)))

    def _visit_instance(self, label: str, thing: Any) -> None:
        if isinstance(thing, (*_SEQUENCES, dict, tuple, frozenset)):
            if isinstance(thing, (*_SEQUENCES, dict)):
                self._containers.append((label, thing, _items(thing)))
                self._covered.add((id(thing), None))
            self._pending += [(label, item) for item in _items(thing)]
        kind = type(thing)
        if not is_users(kind.__module__):
            self._pending += [(label, _wrapped(thing, name)) for name in _WRAPPED]
        if package_of(kind.__module__) in (*_OPAQUE, "nbtrace"):
            return
        if self._takes != "named" and hasattr(kind, "__array__"):  # an index, say
            self._arrays.append((label, thing, np.array(thing)))
            return
        self._namespaces.append((label, thing, set()))
        self._visit_class(kind)
        if is_users(kind.__module__) and not hasattr(kind, "__dataclass_fields__"):
            self.objects.append((label, thing))
        if hasattr(thing, "__dict__") and (
            is_users(kind.__module__) or kind is types.SimpleNamespace
        ):
            self._follow(f"the attributes of {label}", len, vars(thing))

    def _visit_function(self, function: types.FunctionType) -> None:
        code = function.__code__
        if not is_users(function.__globals__.get("__name__")):
            # A library's wrapper is not watched, but it may hold the user's function.
            held = [cell_contents(cell) for cell in function.__closure__ or ()]
            self._pending += [(code.co_name, thing) for thing in held if callable(thing)]
            return
        names = set(_code_names(code))
        assigned = {i.argval for i in dis.get_instructions(code) if i.opname == "STORE_GLOBAL"}
        self._names |= names
        self._follow(code.co_name, getattr, function, "__code__")
        for name in sorted(names & function.__globals__.keys() | assigned):
            self._follow(name, function.__globals__.get, name, _MISSING)
            self._covered.add((id(function.__globals__), name))
            self._can_undo(operator.setitem, function.__globals__, name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            if name != HOOKS:
                self._follow(name, cell_contents, cell)
                self._covered.add((id(cell), None))
                self._can_undo(setattr, cell, "cell_contents")
        for part in ("__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._follow(f"a default of {code.co_name}", getattr, function, part)
        self._namespaces.append((code.co_name, function, set()))
        # What it imports itself is in no global.
        self._pending += [(name, sys.modules[name]) for name in names & sys.modules.keys()]

    def _visit_attributes(self) -> None:
        reflects = self._takes == "all" or not self._names.isdisjoint(_REFLECTION)
        for label, owner, done in self._namespaces:
            attributes = getattr(owner, "__dict__", {})
            is_class, is_module = isinstance(owner, type), isinstance(owner, types.ModuleType)
            slots = {} if is_class else _slots(type(owner))
            for name in [name for name in (*attributes, *slots) if name not in done]:
                # Python calls special methods without their being named.
                is_special = str(name).startswith("__")
                is_implicit = is_class and is_special and callable(attributes[name])
                is_read = name in self._names or (reflects and not is_module and not is_special)
                is_public = self._takes == "public" and not (is_module or str(name).startswith("_"))
                if is_implicit or is_read or is_public:
                    done.add(name)
                    self._covered.add((id(attributes if is_module else owner), name))
                    reader = (getattr, owner) if name in slots else (attributes.get,)
                    self._follow(f"{label}.{name}", *reader, name, _MISSING)
                    self._can_undo(setattr, owner, name)


def _fingerprint(table: Any) -> bytes:
    """Of the values, the labels and the dtypes of a Series or a DataFrame."""
    names = table.columns.tolist() if table.ndim > 1 else table.name
    try:
        rows = sys.modules["pandas"].util.hash_pandas_object(table).to_numpy().tobytes()
    except TypeError:  # it holds lists, say
        rows = table.to_csv().encode()
    return repr((names, np.ravel(table.dtypes).tolist())).encode() + rows


def _count_ordinary(attributes: Mapping[str, Any]) -> int:
    """`copy` and `pickle` leave notes of their own on a class."""
    return sum(not name.startswith("__") or callable(x) for name, x in attributes.items())


def _wrapped(thing: Any, name: str) -> Any:
    try:
        return object.__getattribute__(thing, name)
    except AttributeError:
        return _MISSING


def _slots(kind: type) -> list[str]:
    members = (x for base in kind.__mro__ if "__slots__" in vars(base) for x in vars(base).items())
    return [name for name, member in members if isinstance(member, types.MemberDescriptorType)]


def cell_contents(cell: types.CellType, default: Any = _MISSING) -> Any:
    try:
        return cell.cell_contents
    except ValueError:  # not yet assigned
        return default


def _items(container: Any) -> list[Any]:
    return [*container, *container.values()] if isinstance(container, dict) else list(container)


def _refill(container: Any, items: list[Any]) -> None:
    if isinstance(container, packed_array):
        container[:] = packed_array(container.typecode, items)
        return
    container.clear()
    if isinstance(container, dict):
        for key, value in zip(items, items[len(items) // 2 :], strict=False):
            container[key] = value
    else:
        (container.update if isinstance(container, set) else container.extend)(items)


def _same(now: Any, before: Any) -> bool:
    if now is before:
        return True
    return (
        type(now) is type(before)
        and issubclass(type(now), _ATOMS)
        and typed_key(now) == typed_key(before)
    )


def same_contents(array: np.ndarray, snapshot: np.ndarray) -> bool:
    """Bit for bit, so that NaN equals itself and -0.0 is not 0.0."""
    array = np.asarray(array)
    if array.shape != snapshot.shape or array.dtype != snapshot.dtype:
        return False
    if array.dtype.kind not in "biuf" or array.itemsize > 8 or array.size < 1024:
        return array.tobytes() == snapshot.tobytes()
    bits = f"u{array.itemsize}"
    return np.array_equal(array.view(bits), snapshot.view(bits))


@contextmanager
def traced_once(what: str, *functions: Any) -> Iterator[None]:
    """Around code that runs once now, but any number of times in the program."""
    watch = Watch([(what, followed(function)) for function in functions])
    yield
    if changed := watch.change() or watch.drawn_from():
        cause = f"{what} changes `{changed}`, but it is traced only once."
        raise unsupported(cause, "Return what changes, as a loop's carry or a branch's result.")
