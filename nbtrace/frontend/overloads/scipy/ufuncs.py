"""The ufuncs of `scipy.special` that have no inline formula: SciPy's own code computes them."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.frontend.overloads.numpy.composite import array_of
from nbtrace.frontend.overloads.numpy.incomplete import beta_tails, gamma_tails
from nbtrace.frontend.overloads.numpy.special import betaln, gammaln, xlog1py, xlogy
from nbtrace.frontend.overloads.numpy.table import ANY_SPECIAL, Fixed, implements
from nbtrace.frontend.overloads.scipy.families import student_log_density, student_tails
from nbtrace.frontend.overloads.scipy.routines import routine, with_slopes_of
from nbtrace.frontend.tracers.values import (
    as_array,
    broadcast_shapes,
    cast_operand,
    lift,
    operand,
    operand_shape,
    promotion_type,
    supported_dtype,
    wrap,
)
from nbtrace.frontend.transforms.derivatives import jvp, stop_gradient
from nbtrace.ops import special
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.scalar_functions import Special, scipy_special


@implements(ANY_SPECIAL)
def any_special(
    ufunc: np.ufunc, /, *inputs: Any, dtype: Any = None, casting: Fixed = "same_kind"
) -> Any:
    """Like SciPy, it computes single precision in double."""
    operands, name = [*map(operand, inputs)], ufunc.__name__
    shape = broadcast_shapes(*map(operand_shape, operands))
    signature = (*[None] * ufunc.nin, *[None if dtype is None else np.dtype(dtype)] * ufunc.nout)
    given = (*map(promotion_type, operands), *[None] * ufunc.nout)
    dtypes = [*map(supported_dtype, ufunc.resolve_dtypes(given, signature=signature))]
    wide = np.result_type(float, *dtypes)
    values = [
        as_dtype(cast_operand(x, d, shape), wide) for x, d in zip(operands, dtypes, strict=False)
    ]
    kinds = "".join({"f": "d", "c": "D"}.get(x.kind, "l") for x in dtypes[: ufunc.nin])
    if wide.kind == "c" and "D" not in kinds and ufunc.nout == 1:
        kinds = kinds[:-1] + "D"
    with np.errstate(all="ignore"):
        if name in _OWN and wide.kind == "f":
            results = [lift(_OWN[name](ufunc, *map(array_of, values)))]
        else:
            functions = (Special(name, kinds, output) for output in range(ufunc.nout))
            results = [scipy_special(*values, function=function) for function in functions]
    pairs = zip(results, dtypes[ufunc.nin :], strict=True)
    own = [wrap(as_dtype(x if d.kind == "c" else lift(array_of(x).real), d)) for x, d in pairs]
    return tuple(own) if ufunc.nout > 1 else own[0]


def _value(name: str, *arrays: Any) -> Any:
    return array_of(scipy_special(*map(lift, arrays), function=Special(name, "d" * len(arrays))))


# The zeta functions. Their slopes by the exponent are those of Euler and Maclaurin's formula.

_SUMMED_TERMS = 12


def _by_summation(s: Any, q: Any) -> Any:
    total = sum((q + k) ** -s for k in range(_SUMMED_TERMS))
    end = q + _SUMMED_TERMS
    tail, term = end / (s - 1) + 0.5, s / (2 * end)
    for k, bernoulli in enumerate(special.BERNOULLI, 1):
        tail = tail + bernoulli * term
        term = term * (s + 2 * k - 1) * (s + 2 * k) / ((2 * k + 1) * (2 * k + 2) * end * end)
    return total + tail * end**-s


def _hurwitz_zeta(_: Any, s: Any, q: Any) -> Any:
    """For a negative `q` the exponent is a whole number, and has no slope."""
    value = _value("_zeta", stop_gradient(s), q)
    return with_slopes_of(value, np.where(q > 0, _by_summation(s, q), value))


def _riemann_zeta(ufunc: np.ufunc, s: Any) -> Any:
    is_far_left = s < -0.5
    right = _by_summation(np.where(is_far_left, 1 - s, s), 1.0)
    factor = math.tau**s / math.pi * np.sin(math.pi / 2 * s) * array_of(special.gamma(lift(1 - s)))
    model = np.where(is_far_left, factor * right, right)
    return with_slopes_of(_value(ufunc.__name__, stop_gradient(s)), model)


# Carlson's elliptic integrals. Their slopes are those of his duplication, which is smooth.

_DUPLICATIONS = 16


def _by_duplication(x: Any, y: Any, z: Any, p: Any) -> Any:
    """The integral of the third kind. Each step brings the arguments four times closer together."""
    total = 0.0
    for step in range(_DUPLICATIONS):
        a, b, c, d = map(np.sqrt, (x, y, z, p))
        product = (d + a) * (d + b) * (d + c)
        excess = (d - a) * (d - b) * (d - c) / product
        total = total + 6 * _value("elliprc", np.ones_like(x), 1 + excess) / (4**step * product)
        x, y, z, p = ((own + a * b + b * c + c * a) / 4 for own in (x, y, z, p))
    return total + ((x + y + z + 2 * p) / 5) ** -1.5 / 4**_DUPLICATIONS


def _carlson(model: Callable[..., Any]) -> Callable[..., Any]:
    return lambda ufunc, *args: with_slopes_of(
        _value(ufunc.__name__, *map(stop_gradient, args)), model(*args)
    )


def _second_kind(*args: Any) -> Any:
    x, y, z = np.sort(np.stack(args), 0)
    rest = np.sqrt(x * y / z) - (x - z) * (y - z) * _by_duplication(x, y, z, z) / 3
    return (z * _value("elliprf", x, y, z) + rest) / 2


# Distribution functions, and their inverses. Each takes its variable last.


def _gamma_density(a: Any, x: Any) -> Any:
    return np.exp(xlogy(a - 1, x) - x - gammaln(a))


def _beta_density(a: Any, b: Any, x: Any) -> Any:
    return np.exp(xlogy(a - 1, x) + xlog1py(b - 1, -x) - betaln(a, b))


def _beta_tails(a: Any, b: Any, x: Any) -> tuple[Any, Any]:
    return beta_tails(a, b, x, 1 - x)


def _fisher_tails(m: Any, n: Any, x: Any) -> tuple[Any, Any]:
    return beta_tails(m / 2, n / 2, m * x / (m * x + n), n / (m * x + n))


def _fisher_density(m: Any, n: Any, x: Any) -> Any:
    return _beta_density(m / 2, n / 2, m * x / (m * x + n)) * m * n / (m * x + n) ** 2


Pair = tuple[Callable[..., tuple[Any, Any]], Callable[..., Any]]  # the tails, and the density

_GAMMA: Pair = gamma_tails, _gamma_density
_BETA: Pair = _beta_tails, _beta_density
_FISHER: Pair = _fisher_tails, _fisher_density
_CHI: Pair = lambda v, x: gamma_tails(v / 2, x / 2), lambda v, x: _gamma_density(v / 2, x / 2) / 2
_STUDENT: Pair = lambda v, x: student_tails(x, v), lambda v, x: np.exp(student_log_density(x, v))


def _tail(tails: Callable[..., tuple[Any, Any]], is_upper: bool) -> Callable[..., Any]:
    return lambda _, *args: tails(*args)[is_upper]


def _inverse(pair: Pair, is_upper: bool, is_first: bool = False) -> Callable[..., Any]:
    """Of a tail. Its slopes follow from the tail's own. The probability may come first."""
    tails, density = pair

    def adjoint(*values: Any) -> list[Any]:
        *parameters, _, x, cotangent = values
        by_probability = cotangent / density(*parameters, x) * (-1 if is_upper else 1)

        def by_parameter(at: int) -> Any:
            def tail(own: Any) -> Any:
                return tails(*parameters[:at], as_array(own), *parameters[at + 1 :], x)[is_upper]

            slope = jvp(tail, [parameters[at]], [np.ones_like(x)])[1]
            return np.where(np.isinf(by_probability) & (slope == 0), 0, -by_probability * slope)

        return [*(lambda at=at: by_parameter(at) for at in range(len(parameters))), by_probability]

    def inverse(ufunc: np.ufunc, *args: Any) -> Any:
        own = (*args[1:], args[0]) if is_first else args
        function: Any = (lambda *xs: ufunc(xs[-1], *xs[:-1])) if is_first else ufunc
        return routine(ufunc.__name__, function, own, args[:1], adjoint, is_elementwise=True)[0]

    return inverse


_OWN: dict[str, Callable[..., Any]] = {
    "_zeta": _hurwitz_zeta,
    "_riemann_zeta": _riemann_zeta,
    "zetac": _riemann_zeta,
    "elliprd": _carlson(lambda x, y, z: _by_duplication(x, y, z, z)),
    "elliprg": _carlson(_second_kind),
    "elliprj": _carlson(_by_duplication),
    "betaincc": _tail(_beta_tails, True),
    "chdtr": _tail(_CHI[0], False),
    "chdtrc": _tail(_CHI[0], True),
    "fdtr": _tail(_fisher_tails, False),
    "fdtrc": _tail(_fisher_tails, True),
    "stdtr": _tail(_STUDENT[0], False),
    "gdtr": lambda _, rate, a, x: gamma_tails(a, rate * x)[0],
    "gdtrc": lambda _, rate, a, x: gamma_tails(a, rate * x)[1],
    "pdtr": lambda _, k, mean: gamma_tails(np.floor(k) + 1, mean)[1],
    "pdtrc": lambda _, k, mean: gamma_tails(np.floor(k) + 1, mean)[0],
    "gammaincinv": _inverse(_GAMMA, False),
    "gammainccinv": _inverse(_GAMMA, True),
    "betaincinv": _inverse(_BETA, False),
    "betainccinv": _inverse(_BETA, True),
    "_beta_ppf": _inverse(_BETA, False, is_first=True),
    "_beta_pdf": lambda _, x, a, b: _beta_density(a, b, x),
    "chdtri": _inverse(_CHI, True),
    "fdtri": _inverse(_FISHER, False),
    "stdtrit": _inverse(_STUDENT, False),
}
