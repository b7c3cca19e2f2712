"""`math`, NumPy's constructors, SciPy and registered functions in converted code."""

import math

import numpy as np
import pytest
import scipy.spatial.distance as distance
from scipy import linalg, special, stats
from support import assert_same, check, normal, run_python

import nbtrace as nt
from nbtrace.frontend.overloads.builtins import ON_TRACED
from nbtrace.frontend.overloads.scipy.distributions import FAMILIES

pytestmark = pytest.mark.interpreted

REFERENCE = [{"backend": "numpy"}]


def outcome(function, *args):
    try:
        return function(*args)
    except (ValueError, OverflowError):
        return "an error"


@pytest.mark.parametrize("function", [f for f in ON_TRACED if f is not math.dist], ids=repr)
def test_math_and_builtins_with_their_errors(function):
    binary = ("atan2", "copysign", "fmod", "pow", "hypot", "isclose", "remainder", "nextafter")
    rest = [0.7] * (function.__name__ in binary) + [3] * (function is math.ldexp)

    def f(x):
        return function(x, *rest)

    compiled = nt.trace(f)
    for x in np.array([-2.5, -1, -0.3, 0, 0.4, 1, 3.5, 900]):
        assert_same(outcome(compiled, x), outcome(f, x))
    point = np.float64(1.4 if function is math.acosh else 0.4)
    if isinstance(f(point), float):
        nt.check_grads(f, [point])


S = normal(4, 4) @ normal(4, 4).T + 4 * np.eye(4)

CALLS = [
    lambda a: np.array([[a[0, 0], 1], [2, a[1, 1]]]),
    lambda a: np.asarray([a[0], a[1] * 2], dtype=float),
    lambda a: (np.full(3, a[0, 0]), np.array(a[0], ndmin=2), np.float64(a[0, 0])),
    lambda a: (np.r_[a[0], 1, 0:3], np.c_[a[0], a[1]], np.ascontiguousarray(a.T)),
    lambda a: (np.eye(len(a), k=1) + np.identity(len(a)) + np.tri(len(a))) * a,
    lambda a: np.arange(len(a), 0, -1) * np.ones(a.shape) + np.linspace(0, 1, len(a)) * a,
    lambda a: (np.sum([a, a * a], axis=0), np.mean([a[0, 0], 2]), np.maximum.reduce([a, a.T + 1])),
    lambda a: (S.dot(a), math.fsum(a[0]), math.dist(a[0], a[1]), min(a[0]), max(0, a[0, 0], 1)),
    lambda a: (any(x > 5 for x in a[0]), all(a[0] > 0), round(a[0, 0], 2) + a[0, 1]),
    lambda a: (special.logsumexp(a), special.logsumexp(a, 1, S, True, True)),
    lambda a: (special.softmax(a, 0), special.log_softmax(a)),
    lambda a: (linalg.cholesky(a), linalg.cholesky(a, lower=True), linalg.inv(a), linalg.det(a)),
    lambda a: [linalg.cho_solve(linalg.cho_factor(a, low), S[0]) for low in (False, True)],
    lambda a: [linalg.solve(a, S, assume_a=kind) for kind in ("gen", "sym", "pos")],
    lambda a: linalg.solve(a + np.triu(a), S[0], transposed=True),
    lambda a: [linalg.solve_triangular(a, S, t, low) for t in "NT" for low in (False, True)],
    lambda a: linalg.solve_triangular(a, S[0], unit_diagonal=True),
    lambda a: (linalg.expm(a / 9), linalg.expm(np.stack([-a, np.triu(a) - 5]))),
    lambda a: [
        distance.cdist(a, S[:2] * 1.3 + S[2], m) for m in ("cityblock", "chebyshev", "correlation")
    ],
    lambda a: (
        distance.cdist(a, a),
        distance.pdist(a, "minkowski", p=3),
        distance.pdist(a, "cosine"),
    ),
    lambda a: stats.multivariate_normal.logpdf(S[:3], a[0], a + a.T),
    lambda a: (stats.multivariate_normal(S[0], S).pdf(a[0]), stats.norm(1, 2).logcdf(-9 * a)),
]


@pytest.mark.parametrize("call", CALLS, ids=lambda call: call.__code__.co_firstlineno)
def test_values_and_gradients(call):
    check(call, S, configurations=[{}, {"dynamic": True, "backend": "numpy"}])
    nt.check_grads(call, [S])


SHAPES = {"bernoulli": [0.3], "geom": [0.3], "binom": [7, 0.3], "nbinom": [2.5, 0.3]}


@pytest.mark.sampled(one_in=3)
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", FAMILIES)
def test_distributions_inside_and_outside_their_support(name):
    distribution, is_discrete = getattr(stats, name), FAMILIES[name].is_discrete
    shapes = SHAPES.get(name, [3.0, 1.5][: distribution.numargs])
    density, place = ("pmf", {"loc": 0}) if is_discrete else ("pdf", {"loc": -0.5, "scale": 2})

    def f(x, *shapes):
        methods = (f"log{density}", density, "cdf", "sf")
        direct = [getattr(distribution, method)(x, *shapes, **place) for method in methods]
        return direct, distribution(*shapes, **place).cdf(x)

    x = np.array([-2, 0, 0.5, 1, 2.5, 3, 7, 12, np.nan])
    check(f, x, *map(np.float64, shapes), configurations=REFERENCE)
    check(f, x, *map(np.negative, shapes), configurations=REFERENCE)
    inside = np.array([1.0]) if is_discrete else np.array([1.7 if name == "pareto" else 0.8])
    fixed, varied = (
        ([inside, *shapes[:-1]], shapes[-1:]) if is_discrete else ([], [inside, *shapes])
    )
    nt.check_grads(lambda *varied: f(*fixed, *varied), [*map(np.asarray, varied)])


def test_a_registered_function_stands_in_only_for_traced_values():
    calls = []

    def foreign(x):
        calls.append(type(x))
        return special.i0(np.asarray(x))

    class Bessel(nt.Function):
        def forward(self, x):
            self.slope = special.i1(x)
            return special.i0(x)

        def backward(self, dy):
            return dy * self.slope

    nt.register(foreign)(lambda x: Bessel()(x))
    got = nt.grad(lambda x: foreign(x) * foreign(2.0))(np.float64(1))
    assert got == pytest.approx(special.i1(1) * special.i0(2)) and calls == [float]


def test_a_registered_ufunc_serves_tensors_and_compiled_code():
    with pytest.raises(nt.TraceError, match=r"nt\.register"):
        nt.grad(special.kolmogorov)(np.float64(1))
    nt.register(special.kolmogorov)(lambda x: 2 * (np.exp(-2 * x * x) - np.exp(-8 * x * x)))
    slope = pytest.approx((special.kolmogorov(1.501) - special.kolmogorov(1.499)) / 0.002, 1e-4)
    assert nt.trace(nt.grad(lambda x: special.kolmogorov(x)))(np.float64(1.5)) == slope
    t = nt.tensor(1.5)
    with nt.GradManager().attach(t) as gm:
        gm.backward(special.kolmogorov(t))
    assert t.grad.item() == slope


def test_importing_nbtrace_does_not_import_scipy():
    assert run_python("import sys, nbtrace; print('scipy' in sys.modules)") == "False"
