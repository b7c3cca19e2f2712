"""An object that foreign code keeps holds the values of its own call, and never a tracer."""

import numpy as np
import pytest
from scipy import interpolate, optimize, stats
from scipy.sparse import diags_array
from scipy.sparse.linalg import splu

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
}

REFUSED = {
    "Frozen": lambda x: stats.norm(x[0], 2),
    "Factorised": lambda x: splu(diags_array(x).tocsc()),
    "generator": lambda x: (x * k for k in range(2)),
    "zip": lambda x: zip([x], [x], strict=True),
    "dict_values": lambda x: {"x": x}.values(),
    "ValueError": ValueError,
}


@pytest.mark.parametrize("name", REBUILT)
def test_each_call_keeps_an_object_of_its_own(name):
    (make, use), kept = REBUILT[name], []
    traced = nt.trace(lambda x: kept.append(make(x)))
    for x in (arguments := [GRID + 1, GRID**2]):
        traced(x)
    np.testing.assert_allclose([*map(use, kept)], [use(make(x)) for x in arguments], 1e-12)


@pytest.mark.parametrize("name", REFUSED)
def test_one_that_cannot_be_made_again_is_refused(name):
    kept = []
    with pytest.raises(nt.TraceError, match=rf"test_kept_objects.py:\d+: .* a new {name},"):
        nt.trace(lambda x: kept.append(REFUSED[name](x)))(GRID + 1)
    assert not kept
