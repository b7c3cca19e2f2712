"""A repeated call takes a specialised path, which must notice all that the general one does."""

import dataclasses
from collections import namedtuple

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt
from nbtrace.frontend.jit.shortcut import MISS

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass
class Box:
    content: object


def warmed(fn, *args, **kwargs):
    traced = nt.trace(fn)
    for _ in range(2):
        traced(*args, **kwargs)
    assert traced._shortcut(args, kwargs) is not MISS
    return traced


def echo(*args, **kwargs):
    def visit(x):
        if isinstance(x, Box):
            return Box(visit(x.content))
        if isinstance(x, dict):
            return {key: visit(value) for key, value in x.items()}
        if isinstance(x, list | tuple):
            return Pair(*map(visit, x)) if isinstance(x, Pair) else type(x)(map(visit, x))
        return x if x is None or isinstance(x, str) else x * 3

    return visit(args), visit(kwargs)


X = normal(4, 6)
LEAVES = [
    *(X, X + 1, X.T, X.T.copy(), X[:, ::2], X.astype("f4"), X.astype(">f8"), X[0], np.array(2.0)),
    *(2.0, -0.5, np.float32(2), np.float64(2), 2, 3, True, False, None, "a", "b"),
]
CALLS = [
    *(((leaf,), {}) for leaf in LEAVES),
    *(((tree,), {}) for tree in ([X], (X,), [X, X], [X, -X], Pair(X, 1.0), (X, 1.0), Box(X))),
    *(((tree,), {}) for tree in ({"a": X, "b": -X}, {"b": X, "a": -X}, {1: X}, {1.0: X}, {})),
    *[((X,), {"a": 1.0}), ((X,), {"b": 1.0}), ((), {"a": X}), ((X, X), {}), ((), {})],
]


def test_any_call_may_follow_any_other():
    traced = nt.trace(echo)
    for args, kwargs in CALLS:
        for other_args, other_kwargs in CALLS:
            for _ in range(3):
                got = traced(*args, **kwargs)
            assert_same(got, echo(*args, **kwargs))
            assert_same(traced(*other_args, **other_kwargs), echo(*other_args, **other_kwargs))
    assert traced.stats.calls == 4 * len(CALLS) ** 2


def test_outside_state_is_read_guarded_and_stored():
    class Model:
        def __init__(self):
            self.w, self.activation, self.total, self.steps = normal(6), np.tanh, np.zeros(6), 0

        def step(self, x):
            self.total += self.activation(x * self.w).sum(0)
            self.steps += 1
            return self.total * self.steps

    compiled, plain = Model(), Model()
    step = nt.trace(Model.step)
    for number in range(12):
        for model in (compiled, plain):
            model.w = model.w + 1
            model.activation = np.sin if number > 5 else np.tanh
        assert_same((step(compiled, X), vars(compiled)), (plain.step(X), vars(plain)))
    assert step._shortcut((compiled, X), {}) is not MISS


def test_gradients_tensors_and_failures_leave_it():
    f = warmed(lambda x, at: np.sum(x[at] ** 2), X, np.array([1]))
    assert_same(nt.grad(f)(X, np.array([1])), 2 * X * (np.arange(4) == 1)[:, None])
    assert isinstance(f(nt.tensor(X), np.array([1])), nt.Tensor)
    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        f(X, np.array([4]))
    assert_same(f(X, np.array([-1])), np.sum(X[-1] ** 2))


def test_names_stay_text():
    kwargs = {"x); raise SystemExit #\n": X}
    assert_same(warmed(echo, **kwargs)(**kwargs), echo(**kwargs))


def test_an_attribute_is_read_without_the_get_of_an_object_that_is_its_own_dict():
    class Settings(dict):
        def __init__(self):
            self.__dict__ = self

        def get(self, name, default=None):
            return 1.0

        def __getattr__(self, name):
            if name != "rate":
                raise AttributeError(name)
            return 2.0

    settings, scaled = Settings(), nt.trace(lambda settings, x: x * settings.rate)
    assert [scaled(settings, np.ones(1))[0] for _ in range(4)] == [2.0] * 4
    settings["rate"] = 3.0
    assert scaled(settings, np.ones(1))[0] == 3.0
