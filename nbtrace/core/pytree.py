"""Take nested tuples, lists, dicts, namedtuples and dataclasses apart, and put them together."""

import dataclasses
import functools
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core.limits import MOST_CONTAINER_DEPTH, beyond_limit

# None for a leaf; else the container's type, its keys or other details, and its children.
Structure = tuple[type, Any, tuple[Any, ...]] | None
Test = Callable[[Any], bool]

_DICTS = (dict, OrderedDict, defaultdict)


class Custom(NamedTuple):
    """The details of a container of another kind. `build` takes the keys and the children."""

    keys: tuple[Any, ...]
    build: Callable[[tuple[Any, ...], list[Any]], Any]


# By the name of a class, whose package may never be imported: as `split`, with `Custom` details.
SPLITTERS: dict[str, Callable[[Any], Any]] = {}
ANY_SUBCLASS = "any other subclass of ndarray"


# In a trace: the attributes of an outside dataclass as traced code sees them, or None of another.
field_reader: ContextVar[Callable[[Any], Any] | None] = ContextVar("field_reader", default=None)


# While a trace takes its results apart: as `split`, for an object that it has made.
object_reader: ContextVar[Callable[[Any], Any] | None] = ContextVar("object_reader", default=None)


def typed_key(value: Any) -> Any:
    """A key that tells apart what `==` does not: 1 from 1.0 and True, and 0.0 from -0.0."""
    if type(value) is str:
        return value
    if type(value) is tuple:
        return (tuple, *map(typed_key, value))
    return (
        type(value),
        value,
        repr(value) if isinstance(value, float | complex | np.number) else None,
    )


def split(tree: Any) -> tuple[Any, Iterable[Any]] | None:
    """A container's details, whose first is its keys if it has any, and its children."""
    kind = type(tree)
    if kind is tuple or kind is list:
        return None, tree
    if issubclass(kind, tuple) and hasattr(kind, "_fields"):
        if not (more := getattr(tree, "__dict__", None)):
            return None, tree
        return Custom((*kind._fields, *more), _with_more_fields(kind)), [*tree, *more.values()]
    if kind in _DICTS:
        keys = tuple(tree)
        factory = getattr(tree, "default_factory", None)
        return (keys, tuple(map(typed_key, keys)), factory), tree.values()
    if hasattr(kind, "__dataclass_fields__"):
        if (reader := field_reader.get()) and (own := reader(tree)) is not None:
            return (tuple(own),), own.values()
        # Attributes that are no fields, set by __post_init__ say, belong to the object too.
        fields = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        names = tuple(dict.fromkeys([*fields, *getattr(tree, "__dict__", ())]))
        return (names,), [getattr(tree, name) for name in names]
    if kind.__name__ in SPLITTERS:
        return SPLITTERS[kind.__name__](tree)
    if issubclass(kind, np.ndarray):
        return SPLITTERS[ANY_SUBCLASS](tree)
    return reader(tree) if (reader := object_reader.get()) else None


@functools.lru_cache(256)
def _with_more_fields(kind: Any) -> Callable[[tuple[Any, ...], list[Any]], Any]:
    """Builds a namedtuple that has attributes beside its items, as SciPy's results do."""

    def build(names: tuple[Any, ...], values: list[Any]) -> Any:
        new = tuple.__new__(kind, values[: (count := len(kind._fields))])
        vars(new).update(zip(names[count:], values[count:], strict=True))
        return new

    return build


def flatten(tree: Any, is_whole: Test | None = None) -> tuple[list[Any], Structure]:
    """The leaves in order, and the hashable structure around them.

    A container that `is_whole` counts as a leaf.
    """
    leaves: list[Any] = []
    return leaves, _visit(tree, leaves, is_whole, 0)


def _visit(node: Any, leaves: list[Any], is_whole: Test | None, depth: int) -> Structure:
    """Not a closure: one that calls itself is a cycle, which would keep the leaves alive."""
    kind = type(node)
    parts = (None, node) if kind is tuple or kind is list else split(node)
    if parts is None or (kind is not tuple and is_whole and is_whole(node)):
        leaves.append(node)
        return None
    if depth > MOST_CONTAINER_DEPTH:
        cause = f"a {kind.__name__} contains itself, or lies over {MOST_CONTAINER_DEPTH} deep."
        raise beyond_limit(cause, "Pass and return the arrays, without the cycle.")
    children: list[Structure] = []
    for child in parts[1]:
        if type(child) is np.ndarray and not child.dtype.names:  # most leaves, in every call
            leaves.append(child)
            children.append(None)
        else:
            children.append(_visit(child, leaves, is_whole, depth + 1))
    return kind, parts[0], tuple(children)


def unflatten(structure: Structure, leaves: Iterable[Any]) -> Any:
    return _build(structure, iter(leaves))


def _build(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    kind: Any
    kind, details, children = structure
    items = []
    for child in children:
        items.append(next(leaves) if child is None else _build(child, leaves))
    if kind is list or kind is tuple:
        return kind(items)
    if details is None:
        return tuple.__new__(kind, items)
    if type(details) is Custom:
        return details.build(details.keys, items)
    pairs = zip(details[0], items, strict=True)
    if issubclass(kind, dict):  # or the mirror of one
        is_default = kind is defaultdict or details[2]
        return (
            defaultdict(details[2], pairs)
            if is_default
            else (kind if kind in _DICTS else dict)(pairs)
        )
    # Not through __init__: it has run already, and may check or convert its arguments.
    instance = object.__new__(kind)
    for name, item in pairs:
        object.__setattr__(instance, name, item)
    return instance


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = flatten(tree)
    return unflatten(structure, map(function, leaves))


def leaves_like(structure: Structure, tree: Any, or_containers: bool = False) -> list[Any] | None:
    """The leaves of `tree` in the order of `structure`, or None if it is built differently.

    The order of a dict's keys does not matter, nor whether a sequence is a list or a tuple. With
    `or_containers`, a container may stand where the structure has a leaf.
    """
    parts = None if structure is None and or_containers else split(tree)
    if structure is None or parts is None:
        return [tree] if structure is parts else None
    _, details, children = structure
    items = list(parts[1])
    if len(items) != len(children) or (details is None) != (parts[0] is None):
        return None
    if details is not None:
        by_key = dict(zip(parts[0][0], items, strict=True))
        if by_key.keys() != set(details[0]):
            return None
        items = [by_key[key] for key in details[0]]
    leaves = []
    for child, item in zip(children, items, strict=True):
        if (found := leaves_like(child, item, or_containers)) is None:
            return None
        leaves += found
    return leaves


def leaf_names(structure: Structure, root: str) -> Iterator[str]:
    """A dotted path to each leaf."""
    if structure is None:
        yield root
        return
    kind, details, children = structure
    keys = details[0] if details else getattr(kind, "_fields", range(len(children)))
    for key, child in zip(keys, children, strict=True):
        yield from leaf_names(child, f"{root}.{key}")
