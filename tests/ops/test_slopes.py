"""Each elementwise function's first and second derivatives against mpmath, to its domain's ends.

The truth is a central difference of the function's definition, with as many bits as that needs. So
it shares no formula with the rules.
"""

import functools
import itertools
import math
from collections import defaultdict
from typing import NamedTuple

import mpmath as mp
import numpy as np
import pytest
from derivatives import sweep, to_second_order
from scipy import special

import nbtrace as nt
from nbtrace.frontend.overloads.numpy.table import traced_names

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
inf = math.inf

# A step is 2**-STEP_BITS of the argument or of 1. That is far less than the way to any pole.
STEP_BITS = 84
# An infinite argument stands for the limit, which a float cannot tell from the value here.
FAR = mp.mpf(2) ** 1100


class Case(NamedTuple):
    """
    Attributes:
        ulps: The tolerance, which is multiplied by 1 plus the derivative's condition number.
        least: Of the order and the point: the size below which an error is absolute.
        function: What is differentiated, if not the function of that name.
    """

    truth: object
    points: list
    ulps: float = 16
    least: object = lambda order, *point: 0
    function: object = None


@functools.cache
def value(truth, point, steps, bits):
    with mp.workprec(bits):
        return mp.mpf(truth(*(x + n * step(x, point) for x, n in zip(point, steps, strict=True))))


def step(x, point):
    """At 0 the other arguments set the scale."""
    size = abs(x) or min((abs(other) for other in point if other), default=1)
    return mp.ldexp(1, min(mp.mag(size), 0) - STEP_BITS)


@functools.cache
def derivative(truth, point, axes):
    """It takes more bits until the difference stands clear of rounding, or no float holds it."""
    bits = 3 * STEP_BITS + 64 * (max(0, *(mp.mag(x) for x in point if x), 0) // 64 + 1)
    while True:
        with mp.workprec(bits):
            terms = []
            for signs in itertools.product((1, -1), repeat=len(axes)):
                steps = np.bincount(axes, signs, len(point)).astype(int).tolist()
                terms.append(math.prod(signs) * value(truth, point, tuple(steps), bits))
            width = mp.fprod(2 * step(point[axis], point) for axis in axes)
            slope, noise = mp.fsum(terms) / width, mp.ldexp(max(map(abs, terms)), -bits) / width
            if mp.ldexp(noise, 70) < max(abs(slope), mp.ldexp(1, -1000)):
                return slope
        bits *= 2


def sensitivity(truth, point, axes):
    """The derivative's size times its condition number."""
    total = 0
    for at, x in enumerate(point):
        with mp.workprec(160):
            moved = (*point[:at], x + mp.ldexp(x, -60) * (abs(x) < FAR), *point[at + 1 :])
            total += mp.ldexp(
                abs(derivative(truth, moved, axes) - derivative(truth, point, axes)), 60
            )
    return total


def is_right(got, case, point, axes, limits):
    want = derivative(case.truth, point, axes)
    if abs(got - float(want)) <= float(limits.eps) * abs(got) < inf:
        return True
    if abs(want) > float(limits.max) / case.ulps:  # it may overflow, and inf - inf may follow
        return not abs(got) < float(limits.max) / case.ulps / 2
    if not math.isfinite(got):
        return False
    # Next to underflow, a factor may have underflowed already.
    excess = abs(got - want) - case.ulps * float(limits.tiny)
    excess = excess / (case.ulps * float(limits.eps)) - max(
        abs(want), case.least(len(axes), *point)
    )
    return excess <= 0 or excess <= sensitivity(case.truth, point, axes)


# Points. Those of float32 serve float64 too, and share their truths.


def short(*points):
    return [float(np.float32(x)) for x in points]


def both(points):
    return [*points, *(-x for x in points)]


def grid(*axes):
    return list(itertools.product(*axes))


TINY, HUGE = (
    [1e-300, 1e-140, *short(1e-30, 1e-15, 1e-4)],
    [*short(1e4, 1e11, 1e18, 1e30), 1e100, 1e150, 1e300],
)
MIDDLE = short(0.03, 0.3, 1.3, 2.7)
GAUSSIAN = short(0.03, 0.9, 1.1, 1.5, 2.7, 5, 8.5, 12.5, 26, 37)
EXPONENTIAL = short(0.3, 2.7, 10, 20, 42, 85, 350, 700, 800)
POSITIVE = [*TINY, *MIDDLE, *HUGE]
SMALL, REAL = [0, *both(TINY)], [0, *both(POSITIVE)]
GAPS = [2.0**-10, 2.0**-18, 2.0**-40]
BELOW_ONE, ABOVE_ONE = [1 - gap for gap in GAPS], [1 + gap for gap in GAPS]
SHARES = [*TINY, *short(0.1, 0.35, 0.4999, 0.5, 0.8), *BELOW_ONE]
UNIT = [0, *both(SHARES)]
ANGLES = [*SMALL, *both(short(0.3, math.pi / 2, math.pi, 1e4))]
BY_POLES = [*(n + gap for n in (-1, -30) for gap in both(GAPS)), -0.5, -0.25, -1000.25]
FEW = [1e-140, *short(1e-15, 0.3, 2.5, 1e15), 1e140]
UNEQUAL = grid(short(-2.5, 1e-30, 1e30), [-7, 0.75])
SCORES = [*grid([0.0], [0, *both(short(0.3, 20, 80, 700)), -inf]), short(1e30, 1e30), (-inf, 1.0)]


def power(x, y):
    return exp(y * mp.log(x))


def tanh(x):
    return mp.tanh(x) if abs(x) < 1e4 else mp.sign(x)


def erfcx(x):
    if x < 100:
        return mp.exp(x * x) * mp.erfc(x)
    return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi)


def erfc(x):
    tail = mp.erfc(abs(x)) if abs(x) < 100 else 0
    return 2 - tail if x < 0 else tail


def log_ndtr(x):
    z = x / mp.sqrt(2)
    return mp.log(erfcx(-z) / 2) - z * z if x < 0 else mp.log1p(-erfc(z) / 2)


def erfcinv(x):
    """By Newton's method, each step of which doubles the digits."""
    y = mp.mpf(special.erfcinv(float(x)))
    for _ in range(int(math.log2(mp.mp.prec / 40)) + 1):
        y += (mp.erfc(y) - x) * mp.exp(y * y) * mp.sqrt(mp.pi) / 2
    return y


def erfinv(x):
    with mp.extraprec(-mp.mag(x) if x else 0):
        return erfcinv(1 - x)


def exp(x):
    return mp.exp(x) if x > -1e4 else 0


def logaddexp(x, y, unit=1):
    return max(x, y) + mp.log1p(exp(-abs(x - y) * unit)) / unit


def gammaln(x):
    return mp.loggamma(x).real


def betaln(a, b):
    with mp.extraprec(abs(mp.mag(a / b)) + 10):
        return gammaln(a) + gammaln(b) - gammaln(a + b)


def gammainc(a, x):
    """At 0 it is continued to the left, for a whole `a`."""
    return (x**a).real * mp.exp(-x) * mp.hyp1f1(1, a + 1, x) / mp.gamma(a + 1)


def betainc(a, b, x):
    if x > 0.5:
        return 1 - betainc(b, a, 1 - x)
    return x**a * mp.hyp2f1(a, 1 - b, a + 1, x) / a / mp.beta(a, b)


def huber(delta, r):
    return r * r / 2 if abs(r) <= delta else delta * (abs(r) - delta / 2)


def of_pair(function):
    return lambda x, y: function(np.stack([x, y]), axis=0)


def first(function):
    return lambda *args: function(*args)[0]


def scaling(factor):
    return Case(lambda x: x * factor, both(short(1e-30, 2.5, 1e30)))


POWERS = [
    *grid(FEW, [-2, -0.5, 0, *short(0.3), 1, 2]),
    *grid(FEW[1:], [2.5]),
    *grid([0.5, *ABOVE_ONE[:1], 1.0, 2.0], [-100, 100]),
    (inf, -2.0),
    (0.5, inf),
    (2.0, -inf),
]
GAMMAS = [
    (2.0, 2.0**-100),
    (0.5, 1e-100),
    (2.0, 1e-150),
    (1.0, 2.0**-30),
    (0.5, 0.25),
    (3.0, 2.5),
    (3.0, 8.0),
    (2.5, 60.0),
    (20.0, 22.0),
]
BETAS = [
    (2.0, 3.0, 2.0**-100),
    (0.5, 2.0, 1e-100),
    (2.0, 3.0, 1e-150),
    (2.0, 3.0, 0.25),
    (0.5, 0.5, 0.875),
    (12.0, 9.0, 0.5),
]
DIVERGENCES = [*grid(FEW, FEW), (1.0, ABOVE_ONE[0])]

CASES = {
    **dict.fromkeys(("positive", "conjugate"), scaling(1)),
    **dict.fromkeys(("deg2rad", "radians"), scaling(math.pi / 180)),
    **dict.fromkeys(("rad2deg", "degrees"), scaling(180 / math.pi)),
    **dict.fromkeys(("absolute", "fabs"), Case(abs, both([1e-300, 2.5, 1e30]))),
    **dict.fromkeys(("maximum", "fmax"), Case(max, UNEQUAL)),
    **dict.fromkeys(("minimum", "fmin"), Case(min, UNEQUAL)),
    **dict.fromkeys(("power", "float_power"), Case(power, POWERS)),
    "negative": scaling(-1),
    "ldexp": scaling(8)._replace(function=lambda x: np.ldexp(x, 3)),
    "frexp": Case(lambda x: mp.frexp(x)[0], both([1e-30, 2.5, 1e30]), function=first(np.frexp)),
    "modf": Case(lambda x: x - int(x), both([1e-30, 2.5]), function=first(np.modf)),
    "nextafter": Case(lambda x, y: x, UNEQUAL),
    "heaviside": Case(lambda x, y: x > 0, UNEQUAL),
    "copysign": Case(lambda x, y: abs(x) * mp.sign(y), UNEQUAL),
    "add": Case(mp.fadd, UNEQUAL),
    "subtract": Case(mp.fsub, UNEQUAL),
    "multiply": Case(mp.fmul, grid([0, -2.5, 1e-30, 1e30], [0, 0.75, 1e-5])),
    "divide": Case(mp.fdiv, [*grid([0, *FEW], FEW), (2.5, inf)]),
    "reciprocal": Case(lambda x: 1 / x, both([*POSITIVE, inf])),
    "remainder": Case(lambda x, y: x % y, grid([-2.5, 1e-30, 1000], [-7, 0.75])),
    "divmod": Case(lambda x, y: x % y, [(-2.5, 0.75)], function=lambda *xs: np.divmod(*xs)[1]),
    "fmod": Case(lambda x, y: x - int(x / y) * y, grid([-2.5, 1e-30, 1000], [-7, 0.75])),
    "square": Case(lambda x: x * x, REAL),
    "sqrt": Case(mp.sqrt, POSITIVE),
    "cbrt": Case(lambda x: mp.sign(x) * mp.cbrt(abs(x)), both(POSITIVE)),
    "hypot": Case(
        mp.hypot, grid([0, *FEW], FEW), least=lambda order, x, y: (order - 1) / mp.hypot(x, y)
    ),
    "exp": Case(exp, [*SMALL, *both(EXPONENTIAL), -inf]),
    "exp2": Case(lambda x: exp(x * mp.ln2), [*SMALL, *both([*EXPONENTIAL, 1000]), -inf]),
    "expm1": Case(mp.expm1, [*SMALL, *both(EXPONENTIAL), -inf]),
    "log": Case(mp.log, POSITIVE),
    "log2": Case(lambda x: mp.log(x, 2), POSITIVE),
    "log10": Case(mp.log10, POSITIVE),
    "log1p": Case(mp.log1p, [0, *POSITIVE, *(-x for x in SHARES)]),
    "logaddexp": Case(logaddexp, [*SCORES, (inf, 1.0)]),
    "logaddexp2": Case(lambda x, y: logaddexp(x, y, mp.ln2), [*SCORES, (inf, 1.0)]),
    "sin": Case(mp.sin, ANGLES),
    "cos": Case(mp.cos, ANGLES),
    "tan": Case(mp.tan, ANGLES),
    "sinc": Case(mp.sincpi, [*ANGLES, *short(0.01, 0.035, 0.1, 0.33), 1, 2.5]),
    "arcsin": Case(mp.asin, UNIT),
    "arccos": Case(mp.acos, UNIT),
    "arctan": Case(mp.atan, [*REAL, -inf, inf]),
    "arctan2": Case(mp.atan2, [*grid(FEW, [0, -2.5, *FEW, inf]), (0, 2.5), (-inf, 2.5)]),
    "sinh": Case(mp.sinh, [*SMALL, *both(EXPONENTIAL)]),
    "cosh": Case(mp.cosh, [*SMALL, *both(EXPONENTIAL)]),
    "tanh": Case(tanh, [*SMALL, *both([*EXPONENTIAL, inf])]),
    "arcsinh": Case(mp.asinh, REAL),
    "arccosh": Case(mp.acosh, [*ABOVE_ONE, 2.5, *HUGE]),
    "arctanh": Case(mp.atanh, UNIT),
    # scipy.special
    "erf": Case(
        lambda x: 1 - erfc(x) if abs(x) > 1 else mp.erf(x),
        [*SMALL, *both([*GAUSSIAN, 1e30, 1e300, inf])],
    ),
    "erfc": Case(erfc, [*SMALL, *both([*GAUSSIAN, 1e30, 1e300, inf])]),
    "ndtr": Case(lambda x: erfc(-x / mp.sqrt(2)) / 2, [*SMALL, *both([*GAUSSIAN, 1e30, inf])]),
    "erfcx": Case(erfcx, [*SMALL, *both(GAUSSIAN), 1000, *HUGE, inf], 64),
    "log_ndtr": Case(log_ndtr, [*SMALL, *both([*GAUSSIAN, 1000, *HUGE]), inf], 64),
    # The slope is exp(y**2), which multiplies the error in the result by as much as 1400.
    "erfinv": Case(erfinv, UNIT, 64),
    "erfcinv": Case(erfcinv, [*SHARES, 1, 1.5, 2 - GAPS[1]], 2048),
    "ndtri": Case(lambda p: -mp.sqrt(2) * erfcinv(2 * p), SHARES, 2048),
    "gamma": Case(mp.gamma, [1e-8, 0.3, 1, 1.4, 2, 8, 150.5, -0.5, -20.7], 64),
    "gammaln": Case(gammaln, [*POSITIVE, 1, 2, 8, *BY_POLES, -TINY[1], -TINY[3]], 64),
    "psi": Case(mp.digamma, [*POSITIVE, 1, 2, 8, *BY_POLES, -TINY[1], -TINY[3]], 64),
    "betaln": Case(
        betaln,
        [
            *grid(short(1e-15, 0.3, 9, 1e8), short(1e-15, 2.5, 9, 1e10)),
            (1.0, 1.0),
            (2.0, 1e100),
            (-0.5, 2.25),
        ],
        256,
        lambda order, a, b: min(a, b) < 0.01,
    ),
    "gammainc": Case(gammainc, GAMMAS, 1e4),
    "gammaincc": Case(lambda a, x: 1 - gammainc(a, x), GAMMAS, 1e4),
    "betainc": Case(betainc, BETAS, 1e4),
    "expit": Case(lambda x: exp(-logaddexp(0, -x)), [*SMALL, *both([*EXPONENTIAL, inf])]),
    "log_expit": Case(lambda x: -logaddexp(0, -x), [*SMALL, *both([*EXPONENTIAL, 1e30, inf])]),
    "logit": Case(lambda p: mp.log(p / (1 - p)), SHARES),
    "xlogy": Case(lambda x, y: x * mp.log(y), grid([0, -2.5, 1e15], [*FEW, 1.0])),
    "xlog1py": Case(lambda x, y: x * mp.log1p(y), grid([0, -2.5, 1e15], [*FEW, 0, -BELOW_ONE[1]])),
    "entr": Case(lambda x: -x * mp.log(x), POSITIVE),
    "rel_entr": Case(lambda x, y: x * mp.log(x / y), DIVERGENCES),
    "kl_div": Case(lambda x, y: x * mp.log(x / y) - x + y, DIVERGENCES),
    "huber": Case(huber, grid([0.5, 1e15], [0, *both([1e-30, 0.25, 2.5, 1e20])])),
    "logsumexp": Case(
        logaddexp,
        SCORES,
        least=lambda order, *point: order - 1,
        function=of_pair(special.logsumexp),
    ),
    "softmax": Case(
        lambda x, y: exp(x - logaddexp(x, y)), SCORES, function=first(of_pair(special.softmax))
    ),
    "log_softmax": Case(
        lambda x, y: -logaddexp(0, y - x), SCORES, function=first(of_pair(special.log_softmax))
    ),
}

# Their results are no floats, or move only in steps.
WITHOUT_SLOPE = """
    bitwise_and bitwise_count bitwise_or bitwise_xor invert left_shift right_shift gcd lcm
    equal not_equal greater greater_equal less less_equal isfinite isinf isnan signbit
    logical_and logical_not logical_or logical_xor ceil floor floor_divide rint sign spacing trunc
"""


def test_every_elementwise_function_has_a_truth():
    names = set()
    for module, _, name in (own.rpartition(".") for own in traced_names()):
        function = getattr(np, name, None) if module == "np" else None
        if module == "scipy.special" or (isinstance(function, np.ufunc) and not function.signature):
            names.add(name)
    assert names - set(WITHOUT_SLOPE.split()) <= {
        *CASES,
        "wofz",
        "voigt_profile",
    }  # in test_complex


def points_in(dtype, case, function):
    """Those that the dtype holds exactly, and where the function does not overflow."""
    exact = np.array(case.points, float).reshape(len(case.points), -1)
    points = exact.astype(dtype)
    return points[(points == exact).all(1) & np.isfinite(function(*points.T))]


# The eager modes and the compiled ones. Between them the dtypes take each both ways.
MODES = {"f8": (("f", "fr"), ("rr",)), "f4": (("rr",), ("f", "fr"))}
# These are loops, which compute in float64 whatever they are given, and take seconds for each mode.
# So they leave most to `--long`.
LOOPING = ("gammainc", "gammaincc", "betainc")
LOOPING_MODES = {"f8": (("r",), ()), "f4": ((), ())}


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("dtype", MODES)
@pytest.mark.parametrize("name", CASES)
def test_slopes_and_curvatures(name, dtype, pytestconfig):
    case, limits = CASES[name], np.finfo(dtype)
    function = case.function or getattr(np, name, None) or getattr(special, name)
    points = points_in(dtype, case, function)
    assert len(points)
    modes, faults = (LOOPING_MODES if name in LOOPING else MODES)[dtype], defaultdict(list)
    for way, axes, slopes in sweep(function, points.T.copy(), pytestconfig, *modes):
        for point, got in zip(points.tolist(), slopes.tolist(), strict=True):
            exact = tuple(mp.sign(x) * FAR if math.isinf(x) else mp.mpf(x) for x in point)
            if not is_right(got, case, exact, axes, limits):
                want = float(derivative(case.truth, exact, axes))
                faults[f"by {axes} at {point} it is {want}, not {got}"].append(way)
    assert not faults, "\n".join(f"{fault}: {', '.join(ways)}" for fault, ways in faults.items())


def slopes_at(function, x):
    """In both modes, eager and compiled."""
    both_modes = to_second_order(function, ["f"])
    runs = both_modes, nt.trace(both_modes, backend="numpy")
    return np.array([[*run(np.array(x, float)).values()] for run in runs])


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    "function", [np.cbrt, np.arcsinh, np.arccosh, special.digamma, lambda x: x**0.25]
)
def test_an_overflow_before_unbounded_growth_is_no_slope_of_zero(function):
    assert not np.isfinite(slopes_at(lambda x: function(np.exp(x)), [800])).any()


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    "function", [special.erfc, special.erfcx, special.log_ndtr, special.expit, np.tanh, np.arctan]
)
def test_an_overflow_before_a_limit_is_a_slope_of_zero(function):
    assert not slopes_at(lambda x: function(np.exp(x)), [800]).any()


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    ("function", "pole"),
    [
        (lambda p: special.ndtr(special.ndtri(p)), 0),
        (lambda x: special.erf(special.erfinv(x)), 1),
        (lambda x: np.exp(-special.gammaln(x)), 0),
        (lambda x: 1 / special.digamma(x), 0),
    ],
)
def test_a_limit_after_a_pole_hides_no_slope(function, pole):
    """Each has a slope of 1 or -1 there."""
    assert np.isnan(slopes_at(function, [pole])).all()


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(("ufunc", "base"), [(np.logaddexp, math.e), (np.logaddexp2, 2)])
def test_impossible_terms_add_nothing_to_a_sum_of_exponentials(ufunc, base):
    x, mask = np.array([1.0, 2, 3, 3]), np.array([-inf, -inf, 0, 0])
    curvature = np.pad([[1, -1], [-1, 1]], (2, 0)) * math.log(base) / 4
    for total in [lambda x: ufunc.reduce(x + mask), lambda x: ufunc.accumulate(x + mask)[-1]]:
        for derive, want in [(nt.grad, [0, 0, 0.5, 0.5]), (nt.hessian, curvature)]:
            np.testing.assert_allclose(derive(total)(x), want)
            np.testing.assert_allclose(nt.trace(derive(total), backend="numpy")(x), want)
