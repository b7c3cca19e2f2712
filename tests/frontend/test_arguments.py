"""Structured arrays, and guesses that are all integers."""

import numpy as np
import pytest
import scipy.optimize
from support import assert_same

import nbtrace as nt

pytestmark = pytest.mark.interpreted


def table(rows=4):
    made = np.zeros(rows, [("t", "f8"), ("name", "U3"), ("n", "i4"), ("at", "f4", 2)])
    made["t"], made["n"], made["at"] = np.arange(rows), 2, np.ones((rows, 2))
    made["name"][1] = "b"
    return made


@pytest.mark.parametrize(
    "fn",
    [
        lambda p, d: np.sum(p * d["t"] * d["n"]) + d["at"].sum(0),
        lambda p, d: (len(d), d.shape[0], d.dtype.names, isinstance(d, np.ndarray), d["t"] * p),
        lambda p, d: d[1]["t"] * p + d[1:]["at"][0, 1] + sum(row["n"] for row in d),
        lambda p, d: d["t"][d["name"] == "b"] * p,
        lambda p, d: d[["t", "n"]][::2]["t"] * p,
    ],
)
def test_a_structured_argument(fn):
    traced = nt.trace(fn)
    for rows in 4, 4, 4, 6:
        (data := table(rows))["t"] += np.random.default_rng(rows).random()
        assert_same(traced(2.0, data), fn(2.0, data))
        data["t"] *= 3
        assert_same(traced(2.0, data), fn(2.0, data))
    assert traced.stats.traces == 2


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_a_write_to_a_field_and_a_returned_table(backend):
    def step(d):
        d.t += d.n
        d["at"][0] = 7
        return d[["t", "at"]]

    traced, (mine, plain) = (
        nt.trace(step, backend=backend),
        (table().view(np.recarray) for _ in "ab"),
    )
    for _ in range(4):
        got, expected = traced(mine), step(plain)
        assert (type(got), got.dtype.names) == (np.recarray, ("t", "at"))
        assert (got == expected).all() and (mine == plain).all()


@pytest.mark.parametrize("way", [lambda f: f, nt.trace])
def test_a_gradient_by_a_table_is_a_table(way):
    data = np.array([(1, 2), (3, 4)], [("a", "f8"), ("b", "f8")])
    gradient = way(nt.grad(lambda d: np.sum(d["a"] * d["b"] ** 2)))(data)
    assert gradient.dtype == data.dtype and gradient.tolist() == [(4, 4), (16, 24)]


@pytest.mark.parametrize("way", [lambda f: f, nt.trace])
@pytest.mark.parametrize("guess", [[1, 3], np.array([1, 3]), (np.int32(1), 3)])
def test_integers_are_differentiated_in_float64(guess, way):
    def f(p):
        return p[0] / p[1] + p[1] ** -1

    assert_same(np.array(way(nt.grad(f))(guess)), np.array([1 / 3, -2 / 9]))
    assert_same(way(nt.grad(np.sin))(2), np.cos(2))
    assert_same(way(lambda n: nt.jvp(np.sin, (n,), (1,)))(2), (np.sin(2), np.cos(2)))


def test_fsolve_passes_an_integer_guess_on():
    def f(p):
        return np.array([p[0] - 1, p[1] ** 2 - 4])

    assert np.allclose(scipy.optimize.fsolve(f, [1, 1], fprime=nt.trace(nt.jacobian(f))), [1, 2])


def test_integers_beside_floats_are_refused():
    with pytest.raises(nt.Error, match="int64"):
        nt.grad(lambda p: p["w"] * p["n"])({"w": 1.0, "n": 3})


def test_argnums_that_have_no_order_are_refused():
    with pytest.raises(TypeError, match="cannot be interpreted as an integer"):
        nt.grad(lambda a, b: np.sum(a * b), {0, 1})(np.ones(2), np.ones(2))
