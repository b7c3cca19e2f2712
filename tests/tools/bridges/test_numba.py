"""`to_numba`, called from numba's own code."""

import numba
import numpy as np
import pytest
from support import assert_same, normal, run_python

import nbtrace as nt

CENTRE = np.array([1.0, -2.0, 3.0])


def energy(x, stiffness):
    return stiffness * np.sum((x - CENTRE) ** 2)


@pytest.fixture(scope="module")
def both():
    return nt.to_numba(nt.value_and_grad(energy), np.zeros(3), 1.0)


def test_a_descent_in_numba_follows_the_formula_and_sees_outside_changes(both, monkeypatch):
    @numba.njit
    def descend(x, steps):
        for _ in range(steps):
            value, gradient = both(x, 2)
            x = x - 0.1 * gradient
        return value, x

    for centre in (CENTRE, 2 * CENTRE):
        monkeypatch.setitem(globals(), "CENTRE", centre)
        expected = float(2 * 0.6**8 * centre @ centre), centre * (1 - 0.6**5)
        assert_same(descend(np.zeros(3), 5), expected)
    centre[:] = 0
    assert descend(np.zeros(3), 5)[0] == 0


def test_views_and_a_parallel_loop(both):
    @numba.njit(parallel=True)
    def gradients(points):
        result = np.empty_like(points)
        for i in numba.prange(points.shape[1]):
            result[:, i] = both(points[:, i], 0.5)[1]
        return result

    points = normal(3, 500)
    assert_same(gradients(points), points - CENTRE[:, None])


@pytest.mark.parametrize(
    ("args", "error", "message"),
    [
        ((np.zeros(4), 1.0), ValueError, r"args\[0\] must have the shape \(3,\)"),
        ((np.zeros((3, 1)), 1.0), ValueError, "must have the shape"),
        ((np.zeros(3, "f4"), 1.0), TypeError, "must be an array of float64"),
        ((np.zeros(3), np.zeros(1)), TypeError, "must be a number"),
        ((np.zeros(3),), TypeError, "must be a tuple of 2"),
    ],
)
def test_other_arguments_are_refused(both, args, error, message):
    with pytest.raises(error, match=message):
        numba.njit(lambda *args: both(*args))(*args)


def test_nested_tuples_and_the_users_own_exception():
    def pick(pair, position):
        assert position >= 0, "no negative positions"
        return (pair[0][position] > 0, None), pair[1] * position

    pair = normal(4), normal(2, 2, dtype="f4")
    picked = nt.to_numba(pick, pair, 0)
    assert_same(picked(pair, 3), ((bool(pair[0][3] > 0), None), pair[1] * 3))
    with pytest.raises(AssertionError, match="no negative positions"):
        picked(pair, -1)
    with pytest.raises(IndexError):
        picked(pair, 4)


def doubles_in_place(x):
    x *= 2
    return x.sum()


@pytest.mark.parametrize(
    "fn", [doubles_in_place, lambda x: {"x": x}, lambda x: x + np.random.rand(3)]
)
def test_what_numba_cannot_take_is_refused(fn):
    with pytest.raises(nt.TraceError, match=r"test_numba\.py"):
        nt.to_numba(fn, np.ones(3))


def test_a_cached_caller_never_runs_an_old_function(tmp_path):
    (tmp_path / "caller.py").write_text(
        "import numba, numpy as np, nbtrace as nt, model\n"
        "slope = nt.to_numba(nt.grad(model.f), 0.0)\n"
        "@numba.njit(cache=True)\n"
        "def run(x):\n"
        "    return slope(x)\n"
    )
    for body, expected in [("x * x", "6.0"), ("x * x * x", "27.0")]:
        (tmp_path / "model.py").write_text(f"def f(x):\n    return {body}\n")
        assert run_python("import caller; print(caller.run(3.0))", cwd=tmp_path) == expected
