"""The derivatives of the ufuncs of `scipy.special`, after the NIST Digital Library (DLMF).

A rule takes `s`, whose attributes are those ufuncs, then the operands, then the result. It gives
the slope by the last operand, or a tuple with one for each. None is one that is not known.
"""

import math
from collections.abc import Callable
from typing import Any

from nbtrace.ops.elementwise import (
    absolute,
    cos,
    cosh,
    equal,
    erf,
    exp,
    log,
    log1p,
    power,
    rint,
    sign,
    sin,
    sqrt,
    where,
)
from nbtrace.ops.special import digamma, erfcx, gamma
from nbtrace.ops.terms import Term

Rule = Callable[..., Any]

_ROOT_PI, _DEGREE = math.sqrt(math.pi), math.pi / 180


def _ladder(name: str, down: float, up: float, own: Rule | None = None) -> Rule:
    """Of a Bessel function, from the orders on either side. `own` is the slope of its scaling."""

    def rule(s: Any, v: Term, x: Term, y: Term) -> Term:
        slope = down / 2 * getattr(s, name)(v - 1, x) + up / 2 * getattr(s, name)(v + 1, x)
        return slope + own(x) * y if own else slope

    return rule


def _spherical(name: str, down: int, up: int) -> Rule:
    def rule(s: Any, n: Term, x: Term, y: Term) -> Term:
        below = getattr(s, name)(where(equal(n, 0), 1, n - 1), x)
        return (down * n * below + up * (n + 1) * getattr(s, name)(n + 1, x)) / (2 * n + 1)

    return rule


def _polynomial(slope: Rule) -> Rule:
    """`slope` takes the degree, the other operands, and not the result."""

    def rule(s: Any, n: Term, *rest: Term) -> Term:
        return where(n > 0, slope(s, n, *rest[:-1]), where(equal(n, 0), 0 * n, math.nan))

    return rule


def _rgamma(s: Any, x: Term, y: Term) -> Term:
    """At the zeros, where digamma has poles, it takes the reflection formula."""
    if s.is_complex:
        return -y * s.psi(x)
    angle, parity = math.pi * (x - rint(x)), 1 - 2 * absolute(rint(x) - 2 * rint(x / 2))
    reflected = parity * gamma(1 - x) * (cos(angle) - sin(angle) * digamma(1 - x) / math.pi)
    return where(x < 0.5, reflected, -y * digamma(x))


def _complete_slope(s: Any, m: Term) -> Term:
    return math.pi / 8 * s.hyp2f1(1.5, 1.5, 2, m)


def _elliptic_gap(s: Any, phi: Term, m: Term) -> Term:
    """`(F - E) / m`, whose terms cancel for a small `m`. There it is a series of integrals."""
    sine, cosine = sin(phi), cos(phi)
    integral, odd_power, weight, series = phi, sine, 1 + 0 * m, 0 * m
    for k in range(1, 8):
        integral = ((2 * k - 1) * integral - odd_power * cosine) / (2 * k)
        series, odd_power = series + weight * integral, odd_power * sine * sine
        weight = weight * m * ((2 * k - 1) / (2 * k))
    return where(absolute(m) < 0.01, series, (s.ellipkinc(phi, m) - s.ellipeinc(phi, m)) / m)


def _amplitude(phi: Term, m: Term) -> Term:
    return sqrt(1 - m * sin(phi) * sin(phi))


def _ellipkinc(s: Any, phi: Term, m: Term, y: Term) -> tuple[Term, Term]:
    edge = sin(phi) * cos(phi) / _amplitude(phi, m)
    return 1 / _amplitude(phi, m), (y - _elliptic_gap(s, phi, m) - edge) / (2 * (1 - m))


def _ellipj(s: Any, u: Term, m: Term, y: Term) -> tuple[Term, Term]:
    """The amplitude is the inverse of `ellipkinc`, and the others are functions of it."""
    sn, cn, dn, amplitude = (s.ellipj(u, m, output=i) for i in range(4))
    by_m = -dn * _ellipkinc(s, amplitude, m, u)[1]
    by_amplitude = (cn, -sn, -m * sn * cn / dn, 1 + 0 * m)[s.output]
    direct = -sn * sn / (2 * dn) if s.output == 2 else 0 * m
    return by_amplitude * dn, by_amplitude * by_m + direct


def _box_cox(s: Any, logarithm: Term, exponent: Term) -> tuple[Term, Term]:
    by_exponent = logarithm * logarithm / 2 * s.hyp1f1(2, 3, exponent * logarithm)
    return exp((exponent - 1) * logarithm), by_exponent


def _inverse_box_cox(s: Any, logarithm: Term, exponent: Term) -> tuple[Term, Term]:
    by_value, by_exponent = _box_cox(s, logarithm, exponent)
    return 1 / by_value, -by_exponent / by_value


def _struve(name: str, up: int) -> Rule:
    def rule(s: Any, v: Term, x: Term, y: Term) -> Term:
        source = power(x / 2, v) * s.rgamma(v + 1.5) / (2 * _ROOT_PI)
        return _ladder(name, 1, up)(s, v, x, y) + source

    return rule


def _owens_t(s: Any, h: Term, a: Term, y: Term) -> tuple[Term, Term]:
    by_h = -exp(-h * h / 2) * erf(a * h / math.sqrt(2)) / (2 * math.sqrt(math.tau))
    return by_h, exp(-h * h * (1 + a * a) / 2) / (math.tau * (1 + a * a))


def _pseudo_huber(s: Any, delta: Term, r: Term, y: Term) -> tuple[Term, Term]:
    root = sqrt(1 + (r / delta) * (r / delta))
    return y * y / (delta * delta * delta * root), r / root


def _cauchy_quantile(scale: Term, z: Term, sign: int) -> tuple[Term, Term, Term]:
    return sign * math.pi * scale * (1 + z * z), 1 + 0 * scale, z


# These hold for complex numbers too.
_HOLOMORPHIC: dict[str, Rule] = {
    **{name: _ladder(name, 1, -1) for name in ("jv", "yv", "yn", "hankel1", "hankel2")},
    **{name: _ladder(name, -1, -1) for name in ("kv", "kn")},
    "iv": _ladder("iv", 1, 1),
    "kve": _ladder("kve", -1, -1, lambda x: 1),
    **{
        f"_spherical_{kind}n{suffix}": _spherical(f"_spherical_{kind}n{suffix}", *signs)
        for kind, signs in {"j": (1, -1), "y": (1, -1), "i": (1, 1), "k": (-1, -1)}.items()
        for suffix in ("", "_d")
    },
    "airy": lambda s, x, y: s.airy(x, output=s.output ^ 1) * (x if s.output % 2 else 1),
    "gamma": lambda s, x, y: y * s.psi(x),
    "rgamma": _rgamma,
    "loggamma": lambda s, x, y: s.psi(x) if s.is_complex else digamma(x),
    "_lambertw": lambda s, z, k, tol, w: (s.exp(-w) / (1 + w), None, 0),
    "wrightomega": lambda s, x, y: y / (1 + y),
    "exp1": lambda s, x, y: -s.exp(-x) / x,
    "expi": lambda s, x, y: s.exp(x) / x,
    "erf": lambda s, x, y: 2 / _ROOT_PI * s.exp(-x * x),
    "erfc": lambda s, x, y: -2 / _ROOT_PI * s.exp(-x * x),
    "erfcx": lambda s, x, y: 2 * x * y - 2 / _ROOT_PI,
    "erfi": lambda s, x, y: 2 / _ROOT_PI * s.exp(x * x),
    "dawsn": lambda s, x, y: 1 - 2 * x * y,
    "hyp0f1": lambda s, b, x, y: s.hyp0f1(b + 1, x) / b,
    "hyp1f1": lambda s, a, b, x, y: (
        a / b * where(equal(a, -1), 1, s.hyp1f1(a + 1, b + 1, x))
        if not s.is_complex
        else a / b * s.hyp1f1(a + 1, b + 1, x)
    ),
    "hyp2f1": lambda s, a, b, c, x, y: a * b / c * s.hyp2f1(a + 1, b + 1, c + 1, x),
}

_POLYNOMIALS: dict[str, Rule] = {
    "jacobi": lambda s, n, a, b, x: (n + a + b + 1) / 2 * s.eval_jacobi(n - 1, a + 1, b + 1, x),
    "gegenbauer": lambda s, n, a, x: 2 * a * s.eval_gegenbauer(n - 1, a + 1, x),
    "legendre": lambda s, n, x: s.eval_gegenbauer(n - 1, 1.5, x),
    "chebyt": lambda s, n, x: n * s.eval_chebyu(n - 1, x),
    "chebyu": lambda s, n, x: 2 * s.eval_gegenbauer(n - 1, 2, x),
    "chebyc": lambda s, n, x: n * s.eval_chebyu(n - 1, x / 2),
    "chebys": lambda s, n, x: s.eval_gegenbauer(n - 1, 2, x / 2),
    "sh_legendre": lambda s, n, x: 2 * s.eval_gegenbauer(n - 1, 1.5, 2 * x - 1),
    "sh_chebyt": lambda s, n, x: 2 * n * s.eval_sh_chebyu(n - 1, x),
    "sh_chebyu": lambda s, n, x: 4 * s.eval_gegenbauer(n - 1, 2, 2 * x - 1),
    "sh_jacobi": lambda s, n, p, q, x: n * s.eval_sh_jacobi(n - 1, p + 2, q + 1, x),
    "hermite": lambda s, n, x: 2 * n * s.eval_hermite(n - 1, x),
    "hermitenorm": lambda s, n, x: n * s.eval_hermitenorm(n - 1, x),
    "laguerre": lambda s, n, x: -s.eval_genlaguerre(n - 1, 1, x),
    "genlaguerre": lambda s, n, a, x: -s.eval_genlaguerre(n - 1, a + 1, x),
}

_REAL: dict[str, Rule] = {
    **{f"eval_{name}": _polynomial(slope) for name, slope in _POLYNOMIALS.items()},
    "lpmv": lambda s, m, v, x, y: (
        -(s.lpmv(m + 1, v, x) * sqrt(1 - x * x) + m * x * y) / (1 - x * x)
    ),
    # Bessel functions
    "j0": lambda s, x, y: -s.j1(x),
    "j1": lambda s, x, y: where(absolute(x) < 1, (s.j0(x) - s.jv(2, x)) / 2, s.j0(x) - y / x),
    "y0": lambda s, x, y: -s.y1(x),
    "y1": lambda s, x, y: s.y0(x) - y / x,
    "i0": lambda s, x, y: s.i1(x),
    "i1": lambda s, x, y: (s.i0(x) + s.iv(2, x)) / 2,
    "i0e": lambda s, x, y: s.i1e(x) - _side(x) * y,
    "i1e": lambda s, x, y: (s.i0e(x) + s.ive(2, x)) / 2 - _side(x) * y,
    "k0": lambda s, x, y: -s.k1(x),
    "k1": lambda s, x, y: -s.k0(x) - y / x,
    "k0e": lambda s, x, y: y - s.k1e(x),
    "k1e": lambda s, x, y: y - s.k0e(x) - y / x,
    "ive": _ladder("ive", 1, 1, lambda x: -_side(x)),
    **{name: _ladder(name, 1, -1) for name in ("jve", "yve")},
    **{
        name: (lambda s, x, y, own=f"{name}p": getattr(s, own)(x))
        for name in ("ber", "bei", "ker", "kei")
    },
    "berp": lambda s, x, y: -s.bei(x) - y / x,
    "beip": lambda s, x, y: s.ber(x) - y / x,
    "kerp": lambda s, x, y: -s.kei(x) - y / x,
    "keip": lambda s, x, y: s.ker(x) - y / x,
    "struve": _struve("struve", -1),
    "modstruve": _struve("modstruve", 1),
    # The gamma function's kin
    "gammasgn": lambda s, x, y: 0,
    "beta": lambda s, a, b, y: tuple(y * (digamma(x) - digamma(a + b)) for x in (a, b)),
    "poch": lambda s, a, m, y: (y * (digamma(a + m) - digamma(a)), y * digamma(a + m)),
    "binom": lambda s, n, k, y: (
        y * (digamma(n + 1) - digamma(n - k + 1)),
        y * (digamma(n - k + 1) - digamma(k + 1)),
    ),
    "_zeta": lambda s, x, q, y: -x * s._zeta(x + 1, q),
    "hyperu": lambda s, a, b, x, y: -a * s.hyperu(a + 1, b + 1, x),
    # Integrals
    "expn": lambda s, n, x, y: where(equal(n, 0), -y * (1 + 1 / x), -s.expn(n - 1, x)),
    "sici": lambda s, x, y: cos(x) / x if s.output else s.hyp0f1(1.5, -x * x / 4),
    "shichi": lambda s, x, y: cosh(x) / x if s.output else s.hyp0f1(1.5, x * x / 4),
    "fresnel": lambda s, x, y: (cos if s.output else sin)(math.pi / 2 * x * x),
    "spence": lambda s, x, y: where(
        absolute(x - 1) < 0.5, -s.hyp2f1(1, 1, 2, 1 - x), log(x) / (1 - x)
    ),
    "owens_t": _owens_t,
    "ellipk": lambda s, m, y: _complete_slope(s, m),
    "ellipkm1": lambda s, p, y: where(
        p < 0.5, (s.ellipe(1 - p) - p * y) / (2 * p * (p - 1)), -_complete_slope(s, 1 - p)
    ),
    "ellipe": lambda s, m, y: -math.pi / 8 * s.hyp2f1(0.5, 1.5, 2, m),
    "ellipkinc": _ellipkinc,
    "ellipeinc": lambda s, phi, m, y: (_amplitude(phi, m), -_elliptic_gap(s, phi, m) / 2),
    "ellipj": _ellipj,
    "elliprc": lambda s, a, b, y: (-s.elliprd(b, b, a) / 6, -s.elliprd(a, b, b) / 3),
    "elliprf": lambda s, a, b, c, y: tuple(
        -s.elliprd(*order) / 6 for order in [(b, c, a), (c, a, b), (a, b, c)]
    ),
    # Elementary functions that keep their digits
    "exprel": lambda s, x, y: s.hyp1f1(2, 3, x) / 2,
    "exp10": lambda s, x, y: math.log(10) * y,
    "cosm1": lambda s, x, y: -sin(x),
    "sindg": lambda s, x, y: _DEGREE * s.cosdg(x),
    "cosdg": lambda s, x, y: -_DEGREE * s.sindg(x),
    "tandg": lambda s, x, y: _DEGREE * (1 + y * y),
    "cotdg": lambda s, x, y: -_DEGREE * (1 + y * y),
    "round": lambda s, x, y: 0,
    "powm1": lambda s, x, p, y: (p * power(x, p - 1), log(x) * power(x, p)),
    "_log1pmx": lambda s, x, y: -x / (1 + x),
    "_log1mexp": lambda s, x, y: -exp(x - y),
    "_lgam1p": lambda s, x, y: digamma(1 + x),
    "boxcox": lambda s, x, p, y: _box_cox(s, log(x), p),
    "boxcox1p": lambda s, x, p, y: _box_cox(s, log1p(x), p),
    "inv_boxcox": lambda s, x, p, y: _inverse_box_cox(s, log(y), p),
    "inv_boxcox1p": lambda s, x, p, y: _inverse_box_cox(s, log1p(y), p),
    "pseudo_huber": _pseudo_huber,
    "_cauchy_ppf": lambda s, q, loc, scale, y: _cauchy_quantile(scale, (y - loc) / scale, 1),
    "_cauchy_isf": lambda s, q, loc, scale, y: _cauchy_quantile(scale, (y - loc) / scale, -1),
    "ndtri_exp": lambda s, x, y: math.sqrt(math.pi / 2) * erfcx(y * -math.sqrt(0.5)),
}


def _side(x: Term) -> Term:
    """The slope of `abs`. At 0 it is that from the right, where these functions are used."""
    return where(equal(x, 0), 1, sign(x))


# Each rule, with whether it holds for complex numbers.
SLOPES = {name: (rule, name in _HOLOMORPHIC) for name, rule in (_HOLOMORPHIC | _REAL).items()}
