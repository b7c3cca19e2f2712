"""No gradient is lost through a cache, a hash, text, bytes or a file. It is right, or refused."""

import functools
import json
import pickle
import struct

import numpy as np
import pytest
from support import assert_same

import nbtrace as nt

pytestmark = pytest.mark.interpreted

X = np.array([1.25, 2.5, 3.75])
WAYS = {
    "eager": nt.value_and_grad,
    "traced": lambda f: nt.trace(nt.value_and_grad(f)),
    "on a tape": lambda f: nt.value_and_grad(nt.trace(f)),
}
ways = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def work(p):
    return np.sin(p).sum()


class LastPoint:
    p = None

    def __call__(self, p):
        if self.p is None or not np.array_equal(p, self.p):
            self.p, self.v = p.copy(), work(p)
        return self.v


class EarlyReturn:
    p = np.zeros(3)

    def is_cached(self, p):
        return np.allclose(self.p, p)

    def __call__(self, p):
        if self.is_cached(p):
            return self.v
        self.p, self.v = p.copy(), work(p)
        return self.v


class ByDistance:
    last, v = np.zeros(3), 0.0

    def __call__(self, p):
        if np.linalg.norm(p - self.last) > 1e-12:
            self.last, self.v = np.array(p), work(p)
        return self.v


def in_a_dict():
    cache = {"x": np.zeros(3), "value": 0.0}

    def f(p):
        previous = cache["x"]
        if (previous != p).any():
            cache["x"], cache["value"] = p.copy(), work(p)
        return cache["value"]

    return f


def keyed_by(key):
    def make():
        cache = {}

        def f(p):
            if key(p) not in cache:
                cache[key(p)] = work(p)
            return cache[key(p)]

        return f

    return make


@ways
@pytest.mark.parametrize(
    "make",
    [
        *(LastPoint, EarlyReturn, ByDistance, in_a_dict),
        *map(keyed_by, [tuple, str, lambda p: p.tobytes(), lambda p: f"{p[0]:.6f}"]),
        *map(keyed_by, [lambda p: hash(p[0]), lambda p: round(float(p[0]), 6), pickle.dumps]),
    ],
)
def test_a_hit_in_a_cache_of_the_user_s_is_refused(make, way):
    (f := make())(X)
    with pytest.raises(nt.TraceError, match=r"test_side_doors.py:\d+"):
        way(f)(X)


@ways
@pytest.mark.parametrize("make", [LastPoint, ByDistance, in_a_dict])
def test_a_miss_has_its_gradient(make, way):
    (f := make())(X)
    assert_same(way(f)(2 * X), (work(2 * X), np.cos(2 * X)))


@ways
def test_a_functools_cache_is_bypassed(way):
    @functools.cache
    def power(a, n):
        return a if n == 1 else power(a, n - 1) * 0.5 + power(a, n - 1) * 0.5 * a

    class Model:
        @functools.lru_cache  # noqa: B019
        def rate(self, a):
            return np.exp(a)

    def f(p):
        return power(p[0], 40) + model.rate(p[1])

    model = Model()
    slope = [(f(X + step) - f(X - step)) / 2e-6 for step in 1e-6 * np.eye(3)]
    f(X)
    np.testing.assert_allclose(way(f)(X)[1], slope, 1e-6, 1e-6)


def test_a_functools_cache_still_keeps_what_is_not_traced():
    made = []

    @functools.cache
    def table(n):
        made.append(n)
        return np.arange(n, dtype=float)

    traced = nt.trace(lambda p: p * table(len(p)))
    traced(X), table(3).fill(2)
    assert_same((traced(X), made), (2 * X, [3]))


def through_a_file(p, folder):
    np.save(folder / "p", p)
    return np.load(folder / "p.npy")[0]


def through_a_line(p, folder):
    (folder / "p").write_text(f"{p[0]}")
    return float((folder / "p").read_text())


@ways
@pytest.mark.parametrize(
    "first",
    [
        lambda p, _: float(str(p[0])),
        lambda p, _: float("%.17g" % p[0]),  # noqa: UP031
        lambda p, _: float(f"{p[0]} {p[1]}".split()[0]),
        lambda p, _: np.float64(repr(float(p[0]))),
        lambda p, _: json.loads(json.dumps(float(p[0]))),
        lambda p, _: pickle.loads(pickle.dumps(p))[0],
        lambda p, _: np.frombuffer(p.tobytes())[0],
        lambda p, _: struct.unpack("d", struct.pack("d", p[0]))[0],
        through_a_file,
        through_a_line,
    ],
)
def test_a_number_that_is_written_and_read_back_is_refused(first, way, tmp_path):
    with pytest.raises(nt.TraceError, match=r"test_side_doors.py:\d+"):
        way(lambda p: first(p, tmp_path) * p[1])(X)


@pytest.mark.parametrize("first", [lambda p, _: float(str(p[0])), through_a_file, through_a_line])
def test_without_a_gradient_that_compiles(first, tmp_path):
    traced = nt.trace(lambda p: first(p, tmp_path) * p[1])
    assert [traced(p) for p in (X, 2 * X, 3 * X)] == [n * n * X[0] * X[1] for n in (1, 2, 3)]


def test_a_history_may_be_shown_but_not_differentiated_through(capsys):
    history = []

    def shown(p):
        history.append(work(p))
        print(f"{np.mean(history[-2:]):.4f}")
        return work(p)

    assert_same(nt.trace(nt.grad(shown))(X), np.cos(X))
    assert capsys.readouterr().out == f"{work(X):.4f}\n"
    with pytest.raises(nt.TraceError, match="gradient"):
        nt.trace(nt.grad(lambda p: shown(p) + history[-1]))(X)
