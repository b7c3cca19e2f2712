"""SciPy and NumPy's own Python: values against theirs, slopes against differences and mpmath."""

import mpmath
import numpy as np
import pytest
from scipy import linalg, ndimage, signal, special, stats
from scipy.interpolate import CubicSpline, interp1d, make_interp_spline
from scipy_samples import POINT, SAMPLES
from support import assert_same, normal

import nbtrace as nt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def as_loss(function):
    """All of its results, each scaled to about 1 and weighed."""

    def results(p):
        result = function(p)
        return [*result] if isinstance(result, tuple | list) else [result]

    weights = [normal(*np.shape(x)) / (1e-9 + np.abs(x).max(initial=0)) for x in results(POINT)]
    return lambda p: sum(
        np.sum(w * (x.real + 0.7 * x.imag)) for w, x in zip(weights, results(p), strict=True)
    )


def assert_close(got, expected):
    for own, truth in zip(
        *(x if isinstance(x, tuple) else (x,) for x in (got, expected)), strict=True
    ):
        assert (type(own), np.shape(own)) == (type(truth), np.shape(truth))
        assert np.result_type(own) == np.result_type(truth)
        np.testing.assert_allclose(own, truth, 1e-9, 1e-10 * np.abs(truth).max(initial=0))


@pytest.mark.sampled(one_in=15, with_all=2)
@pytest.mark.parametrize("text", SAMPLES)
def test_value_and_gradient(text):
    function, direction = SAMPLES[text], normal(12)
    assert_close(nt.trace(function, backend="numpy")(POINT), function(POINT))
    loss = as_loss(function)
    slope = (loss(POINT + 1e-6 * direction) - loss(POINT - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(nt.grad(loss)(POINT) @ direction, slope, 1e-5, 1e-6)


@pytest.mark.sampled(one_in=60, with_all=12)
@pytest.mark.parametrize("text", SAMPLES)
def test_compiled_gradient_and_forward_mode(text):
    loss, direction = as_loss(SAMPLES[text]), normal(12)
    slope = (loss(POINT + 1e-6 * direction) - loss(POINT - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(nt.trace(nt.grad(loss))(POINT) @ direction, slope, 1e-5, 1e-6)
    np.testing.assert_allclose(nt.jvp(loss, [POINT], [direction])[1], slope, 1e-5, 1e-6)


WITH_ADJOINTS = [
    "special.gammaincinv(3 * x, y)",
    "linalg.lu(p.reshape(3, 4))",
    "linalg.solve_banded((1, 1), p.reshape(3, 4) + [[0], [2], [0]], x)",
    "linalg.solve_sylvester(a, s, b)",
    "linalg.solve_discrete_are(a, b, s, s, s=b / 9)",
    "signal.lfilter(x[:3], [2, y[0]], long, zi=z[:2])",
]


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("text", WITH_ADJOINTS)
def test_a_routine_has_second_derivatives_and_can_be_mapped(text):
    loss, points = as_loss(SAMPLES[text]), np.stack([POINT, 0.9 * POINT])
    nt.check_grads(loss, [POINT], order=2)
    mapped = nt.trace(nt.vmap(nt.grad(loss)), backend="numpy")(points)
    np.testing.assert_allclose(mapped, [*map(nt.grad(loss), points)], 1e-9, 1e-12)


ACCURATE = {
    "gamma": (special.gamma, mpmath.gamma, [1e-8, 0.3, 7.9, 8.1, 170.2, -0.5, -20.7]),
    "rgamma": (special.rgamma, mpmath.rgamma, [0.0, -3.0, -2.5, 4.2]),
    "j1": (special.j1, lambda x: mpmath.besselj(1, x), [0.0, 1e-5, 2.0, 30.0]),
    "iv": (lambda x: special.iv(2.5, x), lambda x: mpmath.besseli(2.5, x), [0.01, 3.0, 200.0]),
    "k0": (special.k0, lambda x: mpmath.besselk(0, x), [1e-3, 2.0, 50.0]),
    "lambertw": (lambda x: special.lambertw(x).real, mpmath.lambertw, [0.0, -0.3, 1e4]),
    "exp1": (special.exp1, mpmath.e1, [1e-3, 40.0]),
    "ellipk": (special.ellipk, mpmath.ellipk, [0.0, 1e-9, 0.5, 0.999, -30.0]),
    "ellipe": (special.ellipe, mpmath.ellipe, [0.0, 0.9, -2.0]),
    "ellipkinc": (
        lambda m: special.ellipkinc(1.1, m),
        lambda m: mpmath.ellipf(1.1, m),
        [0.0, 0.009, 0.7],
    ),
    "legendre": (
        lambda x: special.eval_legendre(7, x),
        lambda x: mpmath.legendre(7, x),
        [-1.0, 0.3, 1.0],
    ),
    "zeta": (special.zeta, mpmath.zeta, [-7.5, -0.2, 0.5, 1.01, 3.0, 30.0]),
    "polygamma": (lambda x: special.polygamma(3, x), lambda x: mpmath.psi(3, x), [0.1, 50.0]),
    "hyp2f1": (
        lambda x: special.hyp2f1(0.5, 2, 3.5, x),
        lambda x: mpmath.hyp2f1(0.5, 2, 3.5, x),
        [-4.0, 0.9],
    ),
}


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", ACCURATE)
def test_values_and_slopes_against_mpmath(name):
    function, exact, points = ACCURATE[name]
    compiled = nt.trace(lambda x: nt.jvp(function, [x], [np.ones_like(x)]))
    with mpmath.workdps(50):
        truths = [[float(mpmath.re(mpmath.diff(exact, x, n))) for x in points] for n in (0, 1)]
    np.testing.assert_allclose(compiled(np.array(points)), truths, 1e-11, 1e-40)


@pytest.mark.sampled(one_in=6)
@pytest.mark.parametrize("order", range(6))
@pytest.mark.parametrize(
    "mode", ["constant", "nearest", "reflect", "mirror", "wrap", "grid-wrap", "grid-constant"]
)
def test_an_image_is_extended_as_scipy_does(mode, order):
    def sampled(image, points):
        return ndimage.map_coordinates(image, points, order=order, mode=mode, cval=0.4)

    args = normal(5, 6), 9 * normal(2, 200)
    assert_close(nt.trace(sampled, backend="numpy")(*args), sampled(*args))


def test_a_missing_derivative_is_refused_only_if_it_is_needed():
    def loss(order, x):
        return special.jv(order, x) * (special.mathieu_a(2, x) > 0)

    np.testing.assert_allclose(nt.trace(nt.grad(loss, 1))(1.5, 2.0), special.jvp(1.5, 2.0))
    with pytest.raises(nt.TraceError, match=r"test_scipy.py:\d+: .*jv by its argument 1"):
        nt.grad(loss)(1.5, 2.0)


@pytest.mark.parametrize("transform", [nt.grad, lambda f: nt.trace(nt.grad(f))])
def test_a_refusal_names_the_users_call_then_the_library_and_then_the_other_calls(transform):
    triangularised = linalg.schur

    def loss(a):
        t, _ = triangularised(a)
        return signal.medfilt(t).sum() + np.sin(a).sum()

    with pytest.raises(nt.TraceError) as caught:
        transform(loss)(normal(3, 3))
    first, *_, last = str(caught.value).splitlines()
    line = loss.__code__.co_firstlineno + 1
    assert f"test_scipy.py:{line}: triangularised (scipy.linalg.schur) cannot be traced" in first
    assert "_decomp_schur.py:" in first
    assert f"signal.medfilt (line {line + 1})" in last and "np.sin" not in last


def test_a_library_that_cannot_be_converted_still_runs_where_no_gradient_passes():
    def triangular(a):
        return linalg.schur(a + 1)[0]

    compiled = nt.trace(triangular)
    for seed in range(2):
        assert_same(compiled(a := normal(3, 3, seed=seed)), triangular(a))


def test_a_librarys_validation_holds_at_each_call():
    compiled = nt.trace(lambda x, y: CubicSpline(x, y)(0.5))
    compiled(np.arange(5.0), normal(5))
    with pytest.raises(ValueError, match="strictly increasing"):
        compiled(np.array([0.0, 2, 1, 3, 4]), normal(5))
    with pytest.raises(ValueError, match="finite"):
        compiled(np.arange(5.0), np.full(5, np.nan))


def test_a_spline_from_outside_is_read_at_each_call():
    holder = {"spline": CubicSpline(np.arange(6.0), normal(6))}
    slope = nt.trace(nt.grad(lambda x: holder["spline"](x).sum()))
    for seed in range(3):
        np.testing.assert_allclose(slope(x := 5 * POINT), holder["spline"](x, 1))
        holder["spline"].c[...] *= 2
        np.testing.assert_allclose(slope(x), holder["spline"](x, 1))
        holder["spline"] = CubicSpline(np.arange(6.0), normal(6, seed=seed))


def test_a_librarys_model_keeps_the_parameters_that_it_is_given():
    from sklearn.gaussian_process.kernels import RBF

    kernel, points = RBF([1.0, 1.0]), normal(4, 2)

    def loss(theta):
        kernel.theta = theta
        return kernel(points).sum()

    step = nt.trace(nt.value_and_grad(loss))
    for theta in (POINT[:2], POINT[2:4]):
        _, gradient = step(theta)
        np.testing.assert_allclose(kernel.theta, theta)
        np.testing.assert_allclose(gradient, kernel(points, eval_gradient=True)[1].sum((0, 1)))


def test_a_users_own_distribution():
    class Ramp(stats.rv_continuous):
        def _pdf(self, x, power):
            return (power + 1) * x**power

    ramp = Ramp(a=0, b=1, name="ramp")
    nt.check_grads(nt.trace(lambda p: ramp.logpdf(p[:4], p[4], scale=1 + p[5]).sum()), [POINT])


def test_draws_with_a_location_and_a_scale_follow_the_generator():
    def noisy(p, rng):
        return stats.laplace(p[0], p[1]).rvs(3, random_state=rng).sum()

    compiled, (own, plain) = nt.trace(nt.value_and_grad(noisy)), map(np.random.default_rng, (1, 1))
    for _ in range(3):
        value, gradient = compiled(POINT[:2], own)
        np.testing.assert_allclose(value, noisy(POINT[:2], plain))
        np.testing.assert_allclose(gradient, [3, (value - 3 * POINT[0]) / POINT[1]])


@pytest.mark.parametrize("transform", [nt.value_and_grad, lambda f: nt.trace(nt.value_and_grad(f))])
def test_outside_matrices_tables_and_distributions_keep_their_meaning(transform):
    matrix, table = np.matrix(normal(3, 3)), interp1d(np.arange(5.0), normal(5))
    shifted, spline = (
        type(stats.expon)(a=0.4, name="expon"),
        make_interp_spline(*[np.arange(5.0)] * 2),
    )
    for loss in [
        lambda p: (np.exp(p * matrix) * matrix).sum(),
        lambda p: table(p).sum(),
        lambda p: shifted.pdf(p).sum(),
        lambda p: ndimage.correlate(np.r_[p, np.nan, p], [1, 0, p[0]])[3],
    ]:
        value, gradient = transform(loss)(x := POINT[:3])
        slopes = [(loss(x + h) - loss(x - h)) / 2e-6 for h in 1e-6 * np.eye(3)]
        np.testing.assert_allclose([value, *gradient], [loss(x), *slopes], 1e-6, 1e-8, False)

    def writes(p):
        spline.c[:3] = p
        return spline(0.5)

    with pytest.raises(nt.TraceError):
        transform(writes)(POINT[:3])
