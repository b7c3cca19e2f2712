"""Each holder of outside state, by each way to read it, by each change, against plain Python."""

import argparse
import collections
import dataclasses
import enum
import functools
import importlib
import itertools
import operator
import sys
import threading
import types

import numpy as np
import pytest
import scipy.optimize
from support import assert_same

import nbtrace as nt

X = np.arange(1.0, 4.0)
HELD = None


# Holders. Each takes an object, and gives what fetches it and what replaces it.


def by_attribute(owner):
    def holder(thing):
        owner.held = thing
        return (lambda: owner.held), functools.partial(setattr, owner, "held")

    return holder


def by_item(owner, key):
    def holder(thing):
        owner[key] = thing
        return (lambda: owner[key]), functools.partial(operator.setitem, owner, key)

    return holder


def a_global(thing):
    globals()["HELD"] = thing
    return (lambda: HELD), lambda new: globals().update(HELD=new)


def through_globals(thing):
    return (lambda: globals().get("HELD")), a_global(thing)[1]


def without_source(thing):
    return eval("lambda: HELD"), a_global(thing)[1]


def by_eval(thing):
    return (lambda: eval("HELD")), a_global(thing)[1]


def a_cell(thing):
    def replace(new):
        nonlocal thing
        thing = new

    return (lambda: thing), replace


def a_default(thing):
    def fetch(held=thing):
        return held

    return fetch, lambda new: setattr(fetch, "__defaults__", (new,))


def an_import(thing):
    def fetch():
        from held_by_a_module import held

        return held

    sys.modules["held_by_a_module"] = module = types.ModuleType("held_by_a_module")
    return fetch, by_attribute(module)(thing)[1]


def import_module(thing):
    return (lambda: importlib.import_module("held_by_a_module").held), an_import(thing)[1]


class Plain:
    pass


class Slotted:
    __slots__ = ("held",)


@dataclasses.dataclass
class Record:
    held: object = None


class Forwarding:
    def __init__(self):
        vars(self)["entries"] = {}

    def __getattr__(self, name):
        return self.entries[name]

    def __setattr__(self, name, value):
        self.entries[name] = value


class Descriptor:
    def __get__(self, instance, owner):
        return self if instance is None else instance._held

    def __set__(self, instance, value):
        instance._held = value


class Described:
    held = Descriptor()


class Settings(dict):
    __getattr__, __setattr__ = dict.__getitem__, dict.__setitem__


HOLDERS = {
    **{f.__name__: f for f in (a_global, through_globals, without_source, by_eval, a_cell)},
    **{f.__name__: f for f in (a_default, an_import, import_module)},
    **{
        type(x).__name__: by_attribute(x)
        for x in (
            *(Plain(), Slotted(), Record(), Forwarding(), Described(), type("Owner", (), {})),
            *(types.ModuleType("owner"), lambda: None, types.SimpleNamespace(), threading.local()),
            *(argparse.Namespace(), scipy.optimize.OptimizeResult()),
        )
    },
    **{
        type(x).__name__: by_item(x, 0)
        for x in (
            *({}, [0], collections.OrderedDict(), collections.defaultdict(list), Settings()),
            *(collections.deque([0]), collections.UserDict(), collections.ChainMap()),
            np.empty(1, object),
        )
    },
}


class Kind(enum.Enum):
    SCALED = 1


class Weight:
    """All its special methods read `k`, and its class's `gain`."""

    __match_args__, gain, kind = ("k",), 1.0, Kind.SCALED

    def __init__(self, k):
        self.k = k

    def value(self):
        return self.k * self.gain if self.kind is Kind.SCALED else 0

    scaled = property(value)

    def __call__(self):
        return self.value()

    def __neg__(self):
        return -self.value()

    def __rmul__(self, other):
        return other * self.value()

    def __radd__(self, other):
        return other + self.value()

    def __abs__(self):
        return abs(self.value())

    def __getitem__(self, i):
        return self.value() + i

    def __iter__(self):
        yield self.value()

    def __len__(self):
        return int(np.sum(self.value()))

    def __bool__(self):
        return bool(np.sum(self.value()) > 2.5)

    def __lt__(self, other):
        return np.sum(self.value()) < np.sum(other.value())

    def __contains__(self, x):
        return np.sum(self.value()) > x

    def __array__(self, dtype=None, copy=None):
        return np.asarray(self.value(), dtype)

    def __str__(self):
        return str(int(np.sum(self.value())))

    def __enter__(self):
        return self.value()

    def __exit__(self, *error):
        pass


def by_pattern(w):
    match w:
        case Weight(k, kind=Kind.SCALED):
            return k


def by_unpacking(w):
    (k,) = w
    return k


def by_loop(w):
    for k in w:
        return k


def by_with(w):
    with w as k:
        return k


def in_place(w):
    total = 1.0
    total += w
    return total


WAYS = {
    "attribute": lambda w: w.k,
    "property": lambda w: w.scaled,
    "method": lambda w: w.value(),
    "call": lambda w: w(),
    "unary": lambda w: -w,
    "reflected": lambda w: 2 * w,
    "subscript": lambda w: w[1],
    "truth": lambda w: 2.0 if w else 1.0,
    "in": lambda w: 2.5 in w,
    "starred": lambda w: np.add(0, *w),
    "text": lambda w: float(f"{w}"),
    "getattr": lambda w: getattr(w, "k", 0),
    "vars": lambda w: vars(w)["k"],
    "len": len,
    "abs": abs,
    "sum": lambda w: sum([w, w]),
    "list": lambda w: next(iter(list(w))),
    "sorted": lambda w: sorted([w, Weight(2.5)])[0].k,
    "max": lambda w: max([w, Weight(2.5)], key=lambda x: np.sum(x.k)).k,
    "attrgetter": operator.attrgetter("k"),
    "methodcaller": operator.methodcaller("value"),
    "map": lambda w: next(map(Weight.value, [w])),
    "numpy": np.asarray,
    "sourceless": eval("lambda w: w.scaled"),
    **{f.__name__: f for f in (by_pattern, by_unpacking, by_loop, by_with, in_place)},
}


def changes(first, replace, monkeypatch):
    """Each leaves the object in another state."""
    yield "nothing"
    first.k = 3.0
    yield "a number"
    first.k = 1.0
    yield "that number again"
    monkeypatch.setattr(Weight, "gain", 4.0)
    yield "the class"
    replace(second := Weight(np.full(1, 0.25)))
    yield "the object"
    second.k[0] = 7
    yield "an array's contents"
    monkeypatch.setattr(Weight, "value", lambda self: self.k / 7)
    yield "a method"


# Every holder and every way meets the others in the long run, and a few of them in the quick one.
@pytest.mark.sampled(one_in=13)
@pytest.mark.parametrize(("holder", "way"), [*itertools.product(HOLDERS, WAYS)])
def test_a_change_is_seen(holder, way, monkeypatch):
    (fetch, replace), read = HOLDERS[holder](first := Weight(2.0)), WAYS[way]

    def fn(x):
        return x * read(fetch())

    traced, results = nt.trace(fn, backend="numpy"), set()
    for change in changes(first, replace, monkeypatch):
        for _ in range(3):
            assert traced(X).tolist() == fn(X).tolist(), change
        results.add(fn(X).tobytes())
    assert len(results) > 1 and not traced.stats.fallbacks


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_store_is_made(holder):
    fetch, _ = HOLDERS[holder](weight := Weight(X.copy()))

    @nt.trace(backend="numpy")
    def step(x):
        fetch().k = fetch().k + x

    step(X), step(X), step(X)
    assert_same(weight.k, 4 * X)
