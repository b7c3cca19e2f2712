"""Elementary functions as inline vector code, accurate to 4 ULP, with C99's special values.

Each function reduces its argument to a short interval, evaluates a polynomial there, and undoes the
reduction. One implementation serves floats and doubles. Lanes never interact, so a result does not
depend on the vector's width or on what its neighbours hold.

They need only cheap instructions that every vector unit has. Rounding to an integer, and moving an
integer between a number's value and its bits, are done by adding `Precision.rounder`. With AVX-512,
`exp` and `log` take a shorter way to the same bits.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nbtrace.backends.cpu import avx512, coefficients
from nbtrace.backends.cpu.assembler import Function, Module, Operand, Register, Type, Variable

LN2 = 0.6931471805599453

# From this many terms, a polynomial's chain of dependent operations costs more than one more
# multiplication does.
LONG_POLYNOMIAL = 7

# The logarithm of a double other than 1 is at least 2**-53 in size, so with an exponent this large
# any power has already overflowed or underflowed.
SATURATING_EXPONENT = 2.0**64


@dataclass(frozen=True)
class Precision:
    """A floating-point format, and the constants that depend on it."""

    scalar: str
    integer: str
    fraction_bits: int
    bias: int
    trigonometric_limit: float  # up to here, the pieces of pi / 2 give an accurate remainder
    constants: coefficients.Coefficients

    @property
    def rounder(self) -> float:
        """Add this to a small number: the sum is an integer, and so are its low bits."""
        return 1.5 * 2.0**self.fraction_bits

    @property
    def negligible(self) -> float:
        """An `x` so large that `exp(-x)` is lost when added to 1."""
        return (self.fraction_bits + 4) * LN2


FLOAT = Precision("float", "i32", 23, 127, 1e5, coefficients.FLOAT)
DOUBLE = Precision("double", "i64", 52, 1023, 1e6, coefficients.DOUBLE)


def precision_of(x: Register) -> Precision:
    """The precision of a number, or of its bits."""
    return {32: FLOAT, 64: DOUBLE}[x.type.bits]


def _bits(x: Register) -> Register:
    return x.convert("bitcast", precision_of(x).integer)


def _from_bits(bits: Register) -> Register:
    return bits.convert("bitcast", precision_of(bits).scalar)


def _at_most(x: Register, limit: float) -> Register:
    """Written this way round it keeps a NaN, and is one instruction on x86."""
    return (x > limit).select(limit, x)


def _clamp(x: Register, low: float, high: float) -> Register:
    return _at_most((x < low).select(low, x), high)


def polynomial(x: Register, terms: Sequence[Operand]) -> Register:
    """`terms[0] + terms[1] * x + ...`, by Horner's rule once Estrin's has made it short."""
    if len(terms) >= LONG_POLYNOMIAL:
        pairs = [polynomial(x, terms[i : i + 2]) for i in range(0, len(terms), 2)]
        return polynomial(x * x, pairs)
    total = x.like(terms[-1])
    for term in reversed(terms[:-1]):
        total = total.multiply_add(x, term)
    return total


def _nearest_multiple(x: Register, step: float, offset: int = 0) -> tuple[Register, Register]:
    """The integer `k` nearest `x / step`, and bits whose lowest hold `k + offset`."""
    rounder = precision_of(x).rounder + offset
    shifted = x.multiply_add(1 / step, rounder)
    return shifted - rounder, _bits(shifted)


def _subtract_multiple(x: Register, k: Register, pieces: Sequence[float]) -> Register:
    """`x - k * sum(pieces)`, largest piece first, so that what cancels does so exactly."""
    for piece in pieces:
        x = k.multiply_add(-piece, x)
    return x


def _power_of_two(biased_exponent: Register) -> Register:
    """The number with this exponent field: zero for 0. Higher bits are shifted out."""
    return _from_bits(biased_exponent << precision_of(biased_exponent).fraction_bits)


# Exponentials


def exp(x: Register) -> Register:
    return _exp(x, precision_of(x).constants.expm1)


def half_exp(x: Register) -> Register:
    """`exp(x) / 2`, which is finite for a little longer."""
    return _exp(x, precision_of(x).constants.expm1, 0.5)


def _exp(x: Register, terms: Sequence[float], factor: float = 1) -> Register:
    """With `x = k ln 2 + r`, `exp(x) = exp(r) * 2**k`."""
    precision = precision_of(x)
    limit = 2 * LN2 * precision.bias
    x = _at_most(x, limit) if avx512.serves(x) else _clamp(x, -limit, limit)
    k, exponent = _nearest_multiple(x, LN2, 2 * precision.bias)
    r = _subtract_multiple(x, k, precision.constants.ln2)
    reduced = polynomial(r, terms).multiply_add(r, 1).multiply_add(r, 1) * factor
    if avx512.serves(x):
        return avx512.scaled(reduced, k, is_zero=x < -limit)
    return _scaled_in_halves(reduced, exponent)


def _scaled_in_halves(x: Register, exponent: Register) -> Register:
    """`x * 2**k`, given the bits of `k + 2 * bias`.

    Each half is a normal number, so the last product overflows and underflows as it should, with
    no special cases. For the least `k` the halves are zero, so a masked score such as -1e9 meets
    no subnormal, which would be slow.
    """
    half = exponent.binary("lshr", 1)
    return x * _power_of_two(half) * _power_of_two(exponent - half)


def _reduced_expm1(r: Register) -> Register:
    """`expm1(r)` for `|r| <= ln 2 / 2`."""
    return polynomial(r, precision_of(r).constants.expm1).multiply_add(r * r, r)


def expm1(x: Register) -> Register:
    """With `x = k ln 2 + r`, `expm1(x) = 2**k expm1(r) + (2**k - 1)`."""
    precision = precision_of(x)
    x = _clamp(x, -precision.negligible, (precision.bias + 1.25) * LN2)
    # Work with half of everything, since 2**k overflows just before the result does.
    k, exponent = _nearest_multiple(x, LN2, precision.bias - 1)
    r = _subtract_multiple(x, k, precision.constants.ln2)
    scale = _power_of_two(exponent)
    half = scale.multiply_add(_reduced_expm1(r), scale - 0.5)
    # Halving would cost a tiny argument its last bit, and a zero its sign.
    return (abs(x) < 2.0 ** -(precision.fraction_bits + 2)).select(x, half + half)


def _tanh_limit(x: Register) -> float:
    """Up to here `exp(2 x)` and its inverse are normal numbers, with a little to spare."""
    return (precision_of(x).bias - 2) * LN2 / 2


def _tanh_parts(x: Register) -> tuple[Register, Register, Register, Register]:
    """With `x = a + r` and `a = k ln 2 / 2`, add `tanh(a) = (2**k - 1) / (2**k + 1)` to `tanh(r)`.

    The addition formula is `(tanh(a) + tanh(r)) / (1 + tanh(a) tanh(r))`. Return its numerator and
    its denominator, each times `2**k + 1`, and then `2**k` and `tanh(r)`.
    """
    precision = precision_of(x)
    x = _clamp(x, -_tanh_limit(x), _tanh_limit(x))
    k, exponent = _nearest_multiple(x, LN2 / 2, precision.bias)
    # One piece of ln 2 is enough: tanh flattens faster than the error in r grows.
    r = _subtract_multiple(x, k, [LN2 / 2])
    square = r * r
    reduced = r * polynomial(square, precision.constants.tanh).multiply_add(square, 1)
    scale = _power_of_two(exponent)
    below, above = -(1 - scale), scale + 1  # a zero `below` is negative, to keep tanh(-0.0)
    return above.multiply_add(reduced, below), below.multiply_add(reduced, above), scale, reduced


def tanh(x: Register) -> Register:
    """Rounding is monotonic, so the quotient never passes 1, and for a large `k` it is 1."""
    numerator, denominator, _, _ = _tanh_parts(x)
    return numerator / denominator


def tanh_slope(x: Register) -> Register:
    """`1 - tanh(x)**2`, in which the parts' squares differ by `4 * 2**k * (1 - tanh(r)**2)`.

    Beside `tanh(x)`, LLVM computes the parts once. The error in `r` is about that of rounding
    `x`. A result below 8 times the least normal number is 0, which spares slow subnormals.
    """
    _, denominator, scale, reduced = _tanh_parts(x)
    half = 2 / denominator
    slope = (scale * half) * (-reduced).multiply_add(reduced, 1) * half
    return (abs(x) > _tanh_limit(x)).select(0, slope)


def erf(x: Register) -> Register:
    """`erf(|x|) = -expm1(-y)`, where `y = -log(erfc(|x|))` is smooth enough for one polynomial."""
    precision = precision_of(x)
    size = _at_most(abs(x), precision.constants.erf_limit)
    y = polynomial(size, precision.constants.erf).multiply_add(size, size)
    k, exponent = _nearest_multiple(y, -LN2, precision.bias)
    r = _subtract_multiple(-y, k, [LN2])  # one piece, as in tanh
    scale = _power_of_two(exponent)
    return scale.multiply_add(_reduced_expm1(r), scale - 1).intrinsic("copysign", x)


# Logarithms


def _split_exponent(x: Register) -> tuple[Register, Register]:
    """Write a positive normal `x` as `2**k * m`, with `m` within a factor sqrt(2) of 1.

    Return the bits of `k + bias`, and `m`.
    """
    precision = precision_of(x)
    lowest = _bits(x.like(math.sqrt(0.5)))
    # This sum carries into the exponent field just when the significand reaches sqrt(2).
    shifted = _bits(x) + (_bits(x.like(1)) - lowest)
    fraction = shifted & ((1 << precision.fraction_bits) - 1)
    return shifted.binary("lshr", precision.fraction_bits), _from_bits(fraction + lowest)


def _integer_value(bits: Register, offset: Operand) -> Register:
    """The small integer `bits - offset`, as a floating-point number."""
    precision = precision_of(bits)
    rounder = bits.function.constant(bits.type.of(precision.scalar), precision.rounder)
    return _from_bits(bits | _bits(rounder)) - (rounder + offset)


def _reduce_log(x: Register) -> tuple[Register, Register]:
    """The `k` and `f` of `x = 2**k * (1 + f)`, for any positive finite `x`. Both are exact."""
    precision = precision_of(x)
    is_subnormal = x < 2.0 ** (1 - precision.bias)
    exponent, m = _split_exponent(is_subnormal.select(x * 2.0**precision.fraction_bits, x))
    bias = precision.bias
    offset = is_subnormal.select(x.like(bias + precision.fraction_bits), bias)
    return _integer_value(exponent, offset), m - 1


def _reduced_log(k: Register, f: Register, terms: Sequence[float]) -> Register:
    """`k ln 2 + log(1 + f)`, from the series `2 s + s**3 P(s**2)` in `s = f / (2 + f)`."""
    s = f / (f + 2)
    square = s * s
    # Since 2 s = f - s f, the leading term can be the exact f, and s only scales a correction.
    correction = polynomial(square, terms).multiply_add(square, -f)
    return k.multiply_add(LN2, s.multiply_add(correction, f))


def _with_log_special_cases(x: Register, result: Register) -> Register:
    """`result` where `x` is positive and finite, and elsewhere the logarithm of `x`."""
    outside = x.eq(0).select(x.like(-math.inf), math.nan)
    return (x > 0).select(x.eq(math.inf).select(x, result), outside)


def log(x: Register) -> Register:
    terms = precision_of(x).constants.log
    if not avx512.serves(x):
        return _with_log_special_cases(x, _reduced_log(*_reduce_log(x), terms))
    k, m = avx512.exponent(x), avx512.significand(x)
    is_high = m >= math.sqrt(2)
    return _reduced_log(is_high.select(k + 1, k), is_high.select(m * 0.5, m) - 1, terms)


def log1p(x: Register) -> Register:
    """Take only `k` from the rounded `1 + x`, and then `f = x / 2**k + (1 / 2**k - 1)` from `x`."""
    precision = precision_of(x)
    rounded = x + 1
    exponent, _ = _split_exponent(rounded)
    # Work with four times everything, since 1 / 2**k is subnormal for the largest arguments.
    scale = _power_of_two(2 * precision.bias + 2 - exponent)
    f = x.multiply_add(scale, scale - 4) * 0.25
    result = _reduced_log(_integer_value(exponent, precision.bias), f, precision.constants.log)
    return _with_log_special_cases(rounded, x.eq(0).select(x, result))


# Powers


class Pair(NamedTuple):
    """A number held to about twice a double's precision, as `high + low`."""

    high: Register
    low: Register


def _exact_sum(larger: Register, smaller: Register) -> Pair:
    """A sum and its rounding error. `larger` must be zero or have no lower an exponent."""
    high = larger + smaller
    return Pair(high, (larger - high) + smaller)


def _exact_product(a: Register, b: Register) -> Pair:
    """A product of doubles and its rounding error."""
    high = a * b
    if a.function.module.has_fma:
        return Pair(high, a.multiply_add(b, -high))
    # Dekker's method: products of halves fit a double, but for a negligible bit of the last.
    a_top, b_top = (_from_bits(_bits(factor) & -(1 << 27)) for factor in (a, b))
    a_rest, b_rest = a - a_top, b - b_top
    return Pair(high, a_top * b_top - high + a_top * b_rest + a_rest * b_top + a_rest * b_rest)


def _pair_times(a: Pair, b: Register) -> Pair:
    high, low = _exact_product(a.high, b)
    return Pair(high, a.low.multiply_add(b, low))


def _pair_log(x: Register) -> Pair:
    """The logarithm of a positive finite double, to about 63 bits.

    The series is that of `_reduced_log`, with its first two terms kept as pairs.
    """
    k, f = _reduce_log(x)
    divisor = _exact_sum(f.like(2), f)
    reciprocal = 1 / divisor.high
    s = f * reciprocal
    product = _pair_times(divisor, s)
    s_error = (f - product.high - product.low) * reciprocal

    square = _exact_product(s, s)
    cube = _pair_times(square, s)
    two_thirds, two_thirds_low = coefficients.TWO_THIRDS
    cubic = _pair_times(cube, s.like(two_thirds))
    tail = polynomial(square.high, (two_thirds_low, *coefficients.DOUBLE_POWER_LOG))

    ln2_high, ln2_low = DOUBLE.constants.ln2
    first = _exact_sum(k * ln2_high, s + s)
    second = _exact_sum(first.high, cubic.high)
    low = k.multiply_add(ln2_low, first.low + second.low + cubic.low)
    # The error in s enters through the series' derivative, 2 / (1 - s**2).
    low = s_error.multiply_add(polynomial(square.high, (2, 2, 2)), low)
    return _exact_sum(second.high, cube.high.multiply_add(tail, low))


def _pair_exp(x: Pair) -> Register:
    """The exponential of a pair.

    Only the last addition's rounding is significant, so a power that is a double comes out exactly.
    """
    limit = 2 * LN2 * DOUBLE.bias
    high, low = _clamp(x.high, -limit, limit), (abs(x.high) < limit).select(x.low, 0)
    k, exponent = _nearest_multiple(high, LN2, 2 * DOUBLE.bias)
    ln2_high, ln2_low = DOUBLE.constants.ln2
    r_high, r_low = _subtract_multiple(high, k, [ln2_high]), _subtract_multiple(low, k, [ln2_low])
    r = r_high + r_low
    leading = _exact_sum(r.like(1), r_high)
    rest = polynomial(r, DOUBLE.constants.expm1).multiply_add(r * r, leading.low + r_low)
    return _scaled_in_halves(leading.high + rest, exponent)


def _float_power(size: Register, y: Register) -> Register:
    """`size**y` for floats. Doubles have the extra bits that a large `y * log(size)` needs."""
    size, y = size.convert("fpext", "double"), y.convert("fpext", "double")
    exponent, m = _split_exponent(size)  # no float is subnormal as a double
    k = _integer_value(exponent, DOUBLE.bias)
    logarithm = _with_log_special_cases(size, _reduced_log(k, m - 1, coefficients.FLOAT_POWER_LOG))
    return _exp(y * logarithm, coefficients.FLOAT_POWER_EXP).convert("fptrunc", "float")


def _double_power(size: Register, y: Register) -> Register:
    high, low = _pair_log(size)
    return _pair_exp(_pair_times(Pair(_with_log_special_cases(size, high), low), y))


def _is_integer(size: Register) -> Register:
    """For a number that is not negative. Infinity counts as an integer."""
    threshold = 2.0 ** precision_of(size).fraction_bits  # from here on there is no fraction
    size = _at_most(size, threshold)
    return (size + threshold - threshold).eq(size)


def power(x: Register, y: Register) -> Register:
    """`exp(y * log|x|)`, which is also right for zeros and infinities, and then the sign."""
    positive_power = _float_power if precision_of(x) is FLOAT else _double_power
    # The clamp keeps products finite, and makes (-1)**inf equal 1.
    result = positive_power(abs(x), _clamp(y, -SATURATING_EXPONENT, SATURATING_EXPONENT))
    is_integer = _is_integer(abs(y))
    is_odd = is_integer & ~_is_integer(abs(y) * 0.5)
    result = is_odd.select(result.intrinsic("copysign", x), result)
    result = ((x < 0) & (x > -math.inf) & ~is_integer).select(math.nan, result)
    return (x.eq(1) | y.eq(0)).select(1, result)


def log2(x: Register) -> Register:
    k, f = _reduce_log(x)
    fraction = _reduced_log(k.like(0), f, precision_of(x).constants.log)
    return _with_log_special_cases(x, fraction.multiply_add(1 / LN2, k))


def log10(x: Register) -> Register:
    """With extra bits, so that a power of ten has a whole logarithm."""
    high, low = coefficients.LOG10_OF_E
    if precision_of(x) is FLOAT:
        return (log(x.convert("fpext", "double")) * high).convert("fptrunc", "float")
    logarithm = _pair_log(x)
    product = _pair_times(logarithm, x.like(high))
    return _with_log_special_cases(x, product.high + logarithm.high.multiply_add(low, product.low))


# Sine and cosine


def sin(x: Register) -> Register:
    return _with_library_for_large("sin", x, _shifted_sin(x, quarter_turns=0))


def cos(x: Register) -> Register:
    return _with_library_for_large("cos", x, _shifted_sin(x, quarter_turns=1))


def _shifted_sin(x: Register, quarter_turns: int) -> Register:
    """`sin(x + quarter_turns * pi / 2)`: with `x = k pi / 2 + r`, one of `±sin(r)`, `±cos(r)`.

    The sine and the cosine of one number differ only in the last choice, so LLVM shares the rest.
    """
    constants = precision_of(x).constants
    k, quadrant = _nearest_multiple(x, math.pi / 2)
    r, quadrant = _subtract_quarter_turns(x, k), quadrant + quarter_turns
    square = r * r
    sine = r * polynomial(square, constants.sin).multiply_add(square, 1)
    cosine = polynomial(square, constants.cos).multiply_add(square, 1)
    result = (quadrant & 1).eq(0).select(sine, cosine)
    sign = (quadrant & 2) << (x.type.bits - 2)
    return _from_bits(_bits(result) ^ sign)


def _subtract_quarter_turns(x: Register, k: Register) -> Register:
    """`x - k pi / 2`, to full relative accuracy even where nearly all of `x` cancels."""
    if x.function.module.has_fma:
        return _subtract_multiple(x, k, precision_of(x).constants.half_pi)
    if precision_of(x) is DOUBLE:
        return _subtract_multiple(x, k, coefficients.UNFUSED_HALF_PI)
    # Floats short enough to multiply exactly would hold 8 bits each. Two doubles do better.
    x, k = x.convert("fpext", "double"), k.convert("fpext", "double")
    return _subtract_multiple(x, k, coefficients.UNFUSED_HALF_PI[:2]).convert("fptrunc", "float")


def _with_library_for_large(name: str, x: Register, result: Register) -> Register:
    """`result`, but the C library's answer in the lanes where `x` is too large to reduce."""
    function = x.function
    answer = Variable(result)
    with function.when(_is_too_large(x).any()):
        answer.set(function.call(x.type, _library_helper(function.module, name, x.type), x, result))
    return answer.get()


def _is_too_large(x: Register) -> Register:
    return abs(x) > precision_of(x).trigonometric_limit


def _library_helper(module: Module, name: str, type: Type) -> str:
    """Name the function that holds the rare path of `_with_library_for_large`, defining it once."""
    symbol = f"large_{name}_{type.suffix}"
    if symbol not in module.functions:
        helper = Function(module, symbol, type, [type, type], attributes="cold noinline")
        x, result = helper.parameters
        answer = Variable(result)
        with helper.loop(0, type.lanes) as lane, helper.when(_is_too_large(x.lane(lane))):
            answer.set(answer.get().insert(lane, by_lane(name, x.lane(lane))))
        helper.finish(answer.get())
    return symbol


def by_lane(name: str, *operands: Register) -> Register:
    """Call the C library's function `name`, or `name` + "f" for floats, on each lane.

    The operands and the result all have one type.
    """
    function, scalar = operands[0].function, operands[0].type.widened(1)
    symbol = f"{name}f" if scalar.scalar == "float" else name
    return for_each_lane(lambda *lane: function.call(scalar, symbol, *lane), *operands)


def for_each_lane(call: Callable[..., Register], *operands: Register) -> Register:
    function, type = operands[0].function, operands[0].type
    if type.lanes == 1:
        return call(*operands)
    # A loop through memory keeps the code small, and a call would spill the vectors anyway.
    slots = [function.allocate(type) for _ in operands]
    for slot, operand in zip(slots, operands, strict=True):
        slot.store(operand)
    with function.loop(0, type.lanes) as lane:
        addresses = [slot.offset(type.scalar, lane) for slot in slots]
        addresses[0].store(call(*(address.load(type.widened(1)) for address in addresses)))
    return slots[0].load(type)
