"""An object that foreign code gets holds the values of its own call, and never a tracer."""

import collections
import time

import numpy as np
import pytest
from scipy import interpolate, optimize, stats
from scipy.sparse import diags_array
from scipy.sparse.linalg import splu
from sklearn.linear_model import Ridge
from sklearn.neighbors import NearestNeighbors
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeRegressor

import nbtrace as nt

GRID = np.arange(5.0)

# How to make each of an array, and how to use it afterwards.
REBUILT = {
    "grid": (lambda x: interpolate.RegularGridInterpolator((GRID,), x), lambda f: f([0.5])),
    "spline": (lambda x: interpolate.CubicSpline(GRID, x), lambda f: f(0.5)),
    "method": (lambda x: interpolate.CubicSpline(GRID, x).derivative, lambda f: f()(0.5)),
    "density": (stats.gaussian_kde, lambda f: f(0.5)),
    "polynomial": (np.polynomial.Polynomial, lambda f: f(0.5)),
    "result": (lambda x: optimize.OptimizeResult(x=x + 1), lambda result: result.x),
    "regression": (lambda x: stats.linregress(GRID, x**3), lambda fit: fit.intercept_stderr),
    "view": (lambda x: {"x": x}.values(), lambda values: next(iter(values))),
    "error": (ValueError, lambda error: error.args[0]),
    "estimator": (lambda x: Ridge().fit(GRID[:, None], x), lambda model: model.coef_),
}

REFUSED = {
    "Frozen": lambda x: stats.norm(x[0], 2),
    "Factorised": lambda x: splu(diags_array(x).tocsc()),
    "generator": lambda x: (x * k for k in range(2)),
    "zip": lambda x: zip([x], [x], strict=True),
    "range_iterator": lambda x: iter(range(3)),
}


@pytest.mark.parametrize("name", REBUILT)
def test_each_call_keeps_an_object_of_its_own(name):
    (make, use), kept = REBUILT[name], []
    traced = nt.trace(lambda x: kept.append(make(x)))
    for x in (arguments := [GRID + 1, GRID**2, GRID**3]):
        traced(x)
    np.testing.assert_allclose([*map(use, kept)], [use(make(x)) for x in arguments], 1e-12)


@pytest.mark.parametrize("name", REFUSED)
def test_one_that_cannot_be_made_again_is_refused(name):
    kept = []
    with pytest.raises(nt.TraceError, match=rf"test_kept_objects.py:\d+: .* a new {name},"):
        nt.trace(lambda x: kept.append(REFUSED[name](x)))(GRID + 1)
    assert not kept


def running_mean(y):
    return StandardScaler().partial_fit(y[:, None]).mean_[0]


def fitted_twice(y):
    model = Ridge()
    model.fit(GRID[:, None], GRID)
    model.fit(GRID[:, None], y)
    return model.predict([[1.0]])[0]


def piped(y):
    return make_pipeline(StandardScaler(), Ridge()).fit(y[:, None], GRID)[0].mean_[0]


def after_another_call(y):
    scaler = StandardScaler()
    is_late = time.time() > 0
    return scaler.partial_fit(y[:, None]).mean_[0] * is_late


@pytest.mark.parametrize("fn", [running_mean, fitted_twice, piped, after_another_call])
def test_an_estimator_starts_afresh_in_each_call(fn):
    traced = nt.trace(fn)
    for k in range(1, 5):
        np.testing.assert_allclose(traced(k * GRID + 1), fn(k * GRID + 1), 1e-12)
    assert not traced.stats.fallbacks


def test_one_that_is_printed_before_its_fit_is_printed_once(capsys):
    def fn(y):
        print(model := Ridge())
        return model.fit(GRID[:, None], y).coef_

    nt.trace(fn)(GRID)
    assert capsys.readouterr().out == "Ridge()\n"


def test_each_call_gets_all_of_an_iterator():
    kept = []
    traced = nt.trace(lambda x: kept.extend(x[0] * k for k in range(2)))
    for x in (GRID + 1, GRID + 2):
        traced(x)
    assert kept == [0, 1, 0, 2]


def test_a_change_to_a_kept_object_is_refused():
    kept = []

    def fn(x):
        kept.append(polynomial := np.polynomial.Polynomial(x))
        polynomial.coef = 2 * x

    with pytest.raises(nt.TraceError, match="keeps it, while this function changes"):
        nt.trace(fn)(GRID)


def test_text_shows_the_values_inside_an_object(capsys):
    def fn(x):
        print(f"{np.polynomial.Polynomial(x)} {collections.deque([x])}", {"x": x}.keys())
        print(str(optimize.OptimizeResult(fun=x[1])), RuntimeWarning(f"{x[1]:.2f}"))

    texts = []
    for function in (fn, nt.trace(fn)):
        for x in (GRID, 2 * GRID):
            function(x)
        texts.append(capsys.readouterr().out)
    assert texts[0] == texts[1]


def test_a_fitted_estimator_refuses_a_gradient_through_its_floats():
    def prediction(y):
        model = DecisionTreeRegressor()
        model.fit(GRID[:, None], y)
        return model.predict([[1.0]])[0]

    with pytest.raises(nt.TraceError, match=r"test_kept_objects.py:\d+"):
        nt.grad(prediction)(GRID**2)


def test_its_indices_lose_no_gradient():
    def spread(x):
        search = NearestNeighbors(n_neighbors=1, algorithm="kd_tree")
        search.fit(x[:, None])
        return np.sum(x[search.kneighbors(return_distance=False)[:, 0]])

    np.testing.assert_array_equal(nt.grad(spread)(GRID**2), [1, 2, 1, 1, 0])
