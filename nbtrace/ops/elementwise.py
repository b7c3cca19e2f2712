"""Elementwise ops. Their operands have one shape and dtype: broadcasts and casts are explicit."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from nbtrace.core.primitive import Array, type_of
from nbtrace.core.rules import (
    Linear,
    Selection,
    Slope,
)
from nbtrace.ir.types import BOOL, DType, Type
from nbtrace.ops.elementwise_base import (
    ANY,
    ARITHMETIC,
    BITS,
    INEXACT,
    INTEGER,
    NUMBER,
    REAL,
    Elementwise,
    elementwise,
    where_type,
)
from nbtrace.ops.sampling import draw, dtypes_of
from nbtrace.ops.terms import Term


def _selection(name: str, is_branch: bool, formula: Callable[..., Term] | None) -> Elementwise:
    return Elementwise(
        name,
        infer=where_type,
        evaluate=np.where if formula is None else lambda c, x, y: np.where(c, x, y),
        derivative=Selection(lambda side, c, *_: c if side == 1 else invert(c), is_branch),
        samples=lambda rng: [
            ([draw(rng, 21, dtype=d) for d in (bool, dtype, dtype)], {}) for dtype in dtypes_of(ANY)
        ],
        formula=formula,
    )


where: Elementwise = _selection("where", False, None)

# A `where` that stands for an `if`, of which both sides have run.
branch_where = _selection("branch_where", True, lambda c, x, y: where(c, x, y))

# From a complex type to a real one, other than bool, it takes the real part.
cast: Elementwise = Elementwise(
    "cast",
    infer=lambda x, *, dtype: Type(dtype, x.shape),
    evaluate=lambda x, *, dtype: (x if dtype.kind in "bc" else x.real).astype(dtype),
    derivative=Linear(lambda cotangent, _, x, *, dtype: as_dtype(cotangent, type_of(x).dtype)),
    samples=lambda rng: [
        ([draw(rng, 21, dtype=source, between=(0, 3) if target.kind == "u" else (-3, 3))], attrs)
        for source in dtypes_of(ANY)
        for target in dtypes_of(ANY)
        for attrs in [{"dtype": target}]
    ],
)


# The same bits as a float or a signed integer of the same size.
reinterpret = Elementwise(
    "reinterpret",
    infer=lambda x, *, dtype: Type(dtype, x.shape),
    evaluate=lambda x, *, dtype: x.view(dtype),
    samples=lambda rng: [
        ([draw(rng, 21, dtype=f"{a}{size}", between=(0, 3))], {"dtype": np.dtype(f"{b}{size}")})
        for a, b in ("fi", "if")
        for size in (4, 8)
    ],
)


def as_dtype(x: Array, dtype: DType) -> Array:
    return x if type_of(x).dtype == dtype else cast(x, dtype=dtype)


copy = elementwise("copy", np.copy, ANY, partials=lambda x, y: (1,), formula=lambda x: x)
stop_gradient = elementwise("stop_gradient", lambda x: x, ANY, formula=lambda x: x)

# A condition that nearly always holds, for `passes/likely_cases.py`.
likely = elementwise("likely", lambda x: x, "b", formula=lambda x: x)

# Comparisons and logic

equal = elementwise("equal", np.equal, ANY, result=BOOL)
not_equal = elementwise("not_equal", np.not_equal, ANY, result=BOOL)
less = elementwise("less", np.less, REAL, result=BOOL)
less_equal = elementwise("less_equal", np.less_equal, REAL, result=BOOL)
isnan = elementwise("isnan", np.isnan, INEXACT, result=BOOL, formula=lambda x: not_equal(x, x))
isinf = elementwise(
    "isinf", np.isinf, INEXACT, result=BOOL, formula=lambda x: equal(absolute(x), np.inf)
)
isfinite = elementwise(
    "isfinite", np.isfinite, INEXACT, result=BOOL, formula=lambda x: absolute(x) < np.inf
)
signbit = elementwise("signbit", np.signbit, result=BOOL, formula=lambda x: copysign(1, x) < 0)
bitwise_and = elementwise("bitwise_and", np.bitwise_and, BITS)
bitwise_or = elementwise("bitwise_or", np.bitwise_or, BITS)
bitwise_xor = elementwise("bitwise_xor", np.bitwise_xor, BITS)
invert: Elementwise = elementwise("invert", np.invert, BITS)
left_shift = elementwise("left_shift", np.left_shift, INTEGER)
right_shift = elementwise("right_shift", np.right_shift, INTEGER)

# How x stands to y, in one byte. That is all that the backward of a kink needs to be given.
BELOW, TIED, ABOVE, UNORDERED = np.arange(4, dtype=np.int8)
order = elementwise(
    "order",
    lambda x, y: UNORDERED - (x < y) * np.int8(3) - (x == y) * np.int8(2) - (x > y),
    # Each of its two bits takes one comparison.
    formula=lambda x, y: (
        where(less_equal(x, y), BELOW, ABOVE) | where((x < y) | (x > y), BELOW, TIED)
    ),
    result=BELOW.dtype,
)


def _by_order(code: Term, below: float, tied: float, above: float) -> Term:
    rest = where(equal(code, TIED), tied, np.nan)
    return where(equal(code, BELOW), below, where(equal(code, ABOVE), above, rest))


# Arithmetic

add = elementwise("add", np.add, ANY, partials=lambda x, y, z: (1, 1))
subtract = elementwise("subtract", np.subtract, ARITHMETIC, partials=lambda x, y, z: (1, -1))


def factor_slope(x: Term, others: Term) -> Slope:
    """Of a product by its factor `x`. If that is 0 too, as in `x * x * x`, both may move."""
    return Slope(others, flat=equal(others, 0) & not_equal(x, 0), flat_if_constant=True)


def _quotient_partials(x: Term, y: Term, z: Term) -> tuple[Slope, Slope]:
    """Both use 1 / y: one division in all, and none per element where y is broadcast.

    z / y would underflow long before z does, so it is never formed.
    """
    inverse = 1 / y
    rest = Slope(-z, flat=equal(z, 0) & not_equal(inverse, 0), level=True)
    return Slope(inverse, level=True), Slope(inverse, pole=equal(y, 0), level=True, inner=rest)


multiply = elementwise(
    "multiply", np.multiply, ANY, partials=lambda x, y, z: (factor_slope(x, y), factor_slope(y, x))
)
divide = elementwise("divide", np.divide, INEXACT, partials=_quotient_partials, domain=(0.2, 3))
floor_divide = elementwise("floor_divide", np.floor_divide, NUMBER)
remainder = elementwise(
    "remainder",
    np.remainder,
    NUMBER,
    partials=lambda x, y, z: (1, Slope(-floor_divide(x, y), flat=True, level=True)),
)
fmod = elementwise(
    "fmod",
    np.fmod,
    NUMBER,
    partials=lambda x, y, z: (1, Slope(rint((z - x) / y), flat=True, level=True)),
)
negative = elementwise("negative", np.negative, ARITHMETIC, partials=lambda x, y: (-1,))
absolute: Elementwise = elementwise(
    "absolute",
    np.absolute,
    REAL,
    partials=lambda x, y: (Slope(_by_order(order(x, 0), -1, 0, 1), even=True),),
)


def _one_sided(name: str, at_zero: int) -> Elementwise:
    """`absolute` with the slope of one side at 0, for `autodiff/idioms/kinks.py`."""
    return elementwise(
        name,
        lambda x: np.absolute(x),
        partials=lambda x, y: (_by_order(order(x, 0), -1, at_zero, 1),),
        formula=lambda x: absolute(x),
    )


absolute_left, absolute_right = _one_sided("absolute_left", -1), _one_sided("absolute_right", 1)

# The first operand, with the derivatives of the second, which is a better formula for the same.
derived_as = elementwise(
    "derived_as",
    lambda x, model: x,
    INEXACT,
    partials=lambda x, model, y: (0, 1),
    formula=lambda x, model: x,
)
sign: Elementwise = elementwise(
    "sign",
    np.sign,
    NUMBER,
    formula=lambda x: where(not_equal(x, x), x, where(x > 0, 1, 0) - where(x < 0, 1, 0)),
)
copysign: Elementwise = elementwise(
    "copysign", np.copysign, partials=lambda x, y, z: (sign(x) * sign(z), 0)
)
floor = elementwise("floor", np.floor)
ceil = elementwise("ceil", np.ceil)
trunc = elementwise("trunc", np.trunc)
rint: Elementwise = elementwise("rint", np.rint)


def _shared(first: Term) -> tuple[Slope, Slope]:
    return Slope(first, flat=True, level=True), Slope(1 - first, flat=True, level=True)


def _shares(x: Term, y: Term) -> tuple[Slope, Slope]:
    """The partials of `maximum(x, y)`. A tie is shared."""
    return _shared(_by_order(order(x, y), 0, 0.5, 1))


maximum = elementwise("maximum", np.maximum, REAL, partials=lambda x, y, z: _shares(x, y))
minimum = elementwise("minimum", np.minimum, REAL, partials=lambda x, y, z: _shares(y, x))


def _first_unless_below(x: Term, y: Term) -> tuple[Slope, Slope]:
    """As `_shares`, for scalar loops, where a choice by an integer would be a jump."""
    halves = where(x < y, BELOW, TIED) + where(less_equal(x, y), BELOW, TIED)
    return _shared(0.5 * cast(halves))


# Python's `max` and `min`, in which a NaN wins only if it comes first. Each is one instruction.
larger = elementwise(
    "larger",
    lambda x, y: np.where(x < y, y, x),
    REAL,
    partials=lambda x, y, z: _first_unless_below(x, y),
    formula=lambda x, y: where(x < y, y, x),
)
smaller = elementwise(
    "smaller",
    lambda x, y: np.where(y < x, y, x),
    REAL,
    partials=lambda x, y, z: _first_unless_below(y, x),
    formula=lambda x, y: where(y < x, y, x),
)

# Powers and logarithms


def _unless_zero(x: Term) -> Term:
    return where(equal(x, 0), 1, x)


def _power_partials(x: Term, y: Term, z: Term) -> tuple[Slope, Slope]:
    """At x = 0, x ** 0 is constant in x and 0 ** y is constant in y: neither is 0 * inf."""
    at_zero = equal(x, 0)
    logarithm = log(where(at_zero | (isinf(x) & (y < 0)), 1, x))
    by_exponent = Slope(z * logarithm, flat=at_zero & (y > 0), level=True)
    if (known := y.constant) is not None and 1 <= known < np.inf:  # nearly all, and far shorter
        return Slope(y * power(x, y - 1), even=known == 2 and at_zero), by_exponent
    # Nor are the limits of 0 that an infinite operand gives.
    factor = where(isinf(y) & equal(z, 0), 0, y)
    slope = factor * power(x, where(equal(y, 0) & at_zero, 1, y - 1))
    by_base = Slope(
        where((y > 0) & (y < 1), unbounded(slope, x), slope),
        flat=equal(y, 0),
        even=at_zero & equal(y, 2),
        level=(isinf(x) & (y < 0)) | (isinf(y) & equal(z, 0)),
        steep=at_zero & (y > 0) & (y < 1) & not_equal(y, 0.5),
        root=at_zero & equal(y, 0.5),
        pole=at_zero & (y < 0),
    )
    return by_base, by_exponent


def unbounded(slope: Term, x: Term) -> Term:
    """The slope of a function that grows for ever. At infinity 0 would hide an overflow before it,
    as in `log(1 + exp(800))`."""
    return where(x < np.inf, slope, np.nan)


def _logarithm(name: str, slope: Callable[[Term], Term], pole: float = 0) -> Elementwise:
    def partials(x: Term, y: Term) -> tuple[Slope]:
        return (Slope(unbounded(slope(x), x), pole=equal(x, pole)),)

    return elementwise(name, getattr(np, name), partials=partials, domain=POSITIVE)


def levelling(slope: Term) -> tuple[Slope]:
    """The partials of a function that tends to a limit."""
    return (Slope(slope, level=True),)


POSITIVE = (0.2, 3)

square = elementwise(
    "square",
    np.square,
    ARITHMETIC,
    partials=lambda x, y: (Slope(2 * x, even=equal(x * x, 0)),),
    formula=lambda x: x * x,
)
power = elementwise("power", np.power, NUMBER, partials=_power_partials, domain=POSITIVE)
sqrt = elementwise(
    "sqrt",
    np.sqrt,
    partials=lambda x, y: (Slope(unbounded(0.5 * (1 / y), y), root=equal(y, 0)),),
    domain=POSITIVE,
)
cbrt = elementwise(
    "cbrt",
    np.cbrt,
    partials=lambda x, y: (Slope(unbounded(1 / 3 / y / y, absolute(y)), steep=equal(y, 0)),),
)


def _hypot_partials(x: Term, y: Term, z: Term) -> tuple[Slope, ...]:
    """As those of `sqrt(x * x + y * y)`, at the origin. Elsewhere nothing overflows."""
    at_origin = equal(z, 0)
    outer = Slope(1 / where(at_origin, z, 1), root=at_origin)
    return tuple(outer._replace(inner=Slope(a / _unless_zero(z), even=at_origin)) for a in (x, y))


hypot = elementwise("hypot", np.hypot, partials=_hypot_partials)
exp = elementwise("exp", np.exp, partials=lambda x, y: levelling(y))
exp2 = elementwise(
    "exp2", np.exp2, partials=lambda x, y: levelling(y * math.log(2)), formula=lambda x: power(2, x)
)
expm1 = elementwise("expm1", np.expm1, partials=lambda x, y: levelling(exp(x)))
log = _logarithm("log", lambda x: 1 / x)
log1p = _logarithm("log1p", lambda x: 1 / (1 + x), pole=-1)
log2 = _logarithm("log2", lambda x: 1 / math.log(2) / x)
log10 = _logarithm("log10", lambda x: 1 / math.log(10) / x)


def _expit(x: Any, exp: Any, absolute: Any, where: Any) -> Any:
    """The exponential never overflows, and x, -x and a `logaddexp` share it."""
    small = exp(-absolute(x))
    return where(x < 0, small, 1) / (1 + small)


# The logistic function. Its slope y * (1 - y) would cancel on the right, and tanh's does not.
expit = elementwise(
    "expit",
    lambda x: _expit(x, np.exp, np.absolute, np.where),
    partials=lambda x, y: levelling(0.25 * tanh_slope(0.5 * x)),
    formula=lambda x: _expit(x, exp, absolute, where),
)


def _gap(x: Term, y: Term) -> Any:
    """Two infinities of one sign have none, as a tie has."""
    return where(isinf(x) & equal(x, y), 0, x - y)


def _logaddexp_partials(x: Term, y: Term, z: Term) -> tuple[Slope, ...]:
    gap = _gap(x, y)
    return *levelling(expit(gap)), *levelling(expit(-gap))


logaddexp = elementwise(
    "logaddexp",
    np.logaddexp,
    partials=_logaddexp_partials,
    formula=lambda x, y: maximum(x, y) + log1p(exp(-absolute(_gap(x, y)))),
)

# NumPy has no erf, and SciPy is optional.
_erf = np.frompyfunc(math.erf, 1, 1)
erf = elementwise(
    "erf",
    lambda x: np.asarray(_erf(x), x.dtype),
    partials=lambda x, y: levelling(2 / math.sqrt(math.pi) * exp(-(x * x))),
)

# Circular and hyperbolic functions

UNIT = (-0.9, 0.9)


def _arctan2_partials(y: Term, x: Term, angle: Term) -> tuple[Slope, ...]:
    """At an infinite radius they are 0, and not inf / inf."""
    radius = hypot(x, y)
    slopes = (where(isinf(radius), 0, a / radius / radius) for a in (x, -y))
    return tuple(Slope(slope, level=True, steep=equal(radius, 0)) for slope in slopes)


def _one_less_square(x: Term) -> Term:
    """The product keeps the value's digits near 1, and the difference the slope's near 0."""
    return where(x * x < 0.5, 1 - x * x, (1 - x) * (1 + x))


def _over_root(numerator: float, square: Term) -> tuple[Slope]:
    return (Slope(numerator / sqrt(square), root=equal(square, 0)),)


sin = elementwise("sin", np.sin, partials=lambda x, y: (cos(x),))
cos: Elementwise = elementwise("cos", np.cos, partials=lambda x, y: (Slope(-sin(x), even=True),))
tan = elementwise("tan", np.tan, partials=lambda x, y: (1 + y * y,), domain=UNIT)
arcsin = elementwise(
    "arcsin", np.arcsin, partials=lambda x, y: _over_root(1, _one_less_square(x)), domain=UNIT
)
arccos = elementwise(
    "arccos", np.arccos, partials=lambda x, y: _over_root(-1, _one_less_square(x)), domain=UNIT
)
arctan = elementwise("arctan", np.arctan, partials=lambda x, y: levelling(arctan_slope(x)))
# By the chain rule its own slope would pass through 1 / x ** 4, which underflows too soon.
arctan_slope: Elementwise = elementwise(
    "arctan_slope",
    lambda x: 1 / (1 + x * x),
    partials=lambda x, y: levelling(-2 * (where(isinf(x), 0, x) * y) * y),
    formula=lambda x: 1 / (1 + x * x),
)
arctan2 = elementwise("arctan2", np.arctan2, partials=_arctan2_partials)
sinh = elementwise("sinh", np.sinh, partials=lambda x, y: (cosh(x),))
cosh: Elementwise = elementwise("cosh", np.cosh, partials=lambda x, y: (Slope(sinh(x), even=True),))
tanh = elementwise("tanh", np.tanh, partials=lambda x, y: levelling(tanh_slope(x)))
# 1 - tanh(x) ** 2 would lose its digits as tanh nears 1, and be 0 from x = 9 in float32.
tanh_slope: Elementwise = elementwise(
    "tanh_slope",
    lambda x: np.square(1 / np.cosh(x)),
    partials=lambda x, y: levelling(-2 * tanh(x) * y),
)
arcsinh = elementwise(
    "arcsinh", np.arcsinh, partials=lambda x, y: (unbounded(1 / hypot(x, 1), absolute(x)),)
)
arccosh = elementwise(
    "arccosh",
    np.arccosh,
    partials=lambda x, y: (Slope(unbounded(1 / sqrt(x - 1) / sqrt(x + 1), x), root=equal(x, 1)),),
    domain=(1.2, 4),
)
arctanh = elementwise(
    "arctanh",
    np.arctanh,
    partials=lambda x, y: (Slope(1 / _one_less_square(x), pole=equal(absolute(x), 1)),),
    domain=UNIT,
)
