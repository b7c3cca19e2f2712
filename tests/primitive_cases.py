"""The table of primitives, as cases that every back end is tested on."""

import itertools

import numpy as np

from nbtrace.core.primitive import bind
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import lift, wrap
from nbtrace.ir.graph import Op
from nbtrace.ops import holomorphic
from nbtrace.ops.elementwise import cast, power, reinterpret
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.scalar_functions import scipy_special
from nbtrace.ops.special import digamma, gammaln

PRIMITIVES = list(Op.by_name.values())
WITH_ATTRIBUTES = (cast, reinterpret, scipy_special)
ELEMENTWISE = [p for p in PRIMITIVES if isinstance(p, Elementwise) and p not in WITH_ATTRIBUTES]


def samples(primitive):
    found = list(primitive.samples(np.random.default_rng(0)))
    assert found, "every primitive needs a sample"
    return found


def as_function(primitive, attrs):
    def function(*operands):
        return [wrap(x, Form.ARRAY) for x in bind(primitive, [*map(lift, operands)], attrs)]

    return function


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "c":
        sizes = [0, np.finfo(dtype).tiny ** 0.75, 0.5, 1, 2, np.finfo(dtype).max ** 0.75, np.inf]
        parts = [*sizes, *(-float(size) for size in sizes), np.nan]
        return np.array([*itertools.starmap(complex, itertools.product(parts, parts))], dtype)
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 2.5, 3, limits.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    limits = np.iinfo(dtype)
    values = {limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, 8, 63, 64, limits.max}
    return np.array(sorted(v for v in values if limits.min <= v <= limits.max), dtype)


def special_operands(primitive):
    """For each dtype that it takes, all combinations of special values."""
    for operands, _ in samples(primitive):
        values = [special_values(operand.dtype) for operand in operands]
        if primitive is power and values[1].dtype.kind == "i":
            values[1] = values[1][values[1] >= 0]  # NumPy rejects the others
        yield [column.ravel() for column in np.meshgrid(*values, indexing="ij")]


# The sign of a part that has underflowed depends on whether a product is fused with its sum.
WITH_OPEN_ZEROS = ("multiply", "square", "complex_power", "complex_tanh_slope", "complex_wofz")


def _assert_complex_close(primitive, operands, got, expected):
    """Within some ULPs of the modulus. Beside an infinity or a NaN, a part may also be NaN."""
    limits = np.finfo(expected.dtype)
    is_ordinary = np.isfinite([*operands, expected]).all(0)
    error = max(primitive.ulps, 2) * limits.eps * np.ones(got.shape)
    if primitive is holomorphic.power:
        error *= np.fmax(1, abs(operands[1] * np.log(np.where(operands[0], operands[0], 1))))
    if primitive is holomorphic.wofz:  # below the real axis it grows as exp(-z ** 2)
        error *= np.where(operands[0].imag < 0, np.fmax(1, abs(operands[0]) ** 2), 1)
    is_conditioned = error < 0.01
    # Where a result overflows, so does its modulus, and fused multiply-adds decide the rest.
    is_conditioned &= ~(np.isfinite(operands).all(0) & np.isinf(expected) & np.isinf(got))
    sizes = abs(np.array([expected.real, expected.imag]))
    error = error * sizes.sum(0, where=np.isfinite(sizes)) + limits.tiny
    for part, truth in ((got.real, expected.real), (got.imag, expected.imag)):
        is_right = (part == truth) | (abs(part - truth) <= error) | (np.isnan(got) & ~is_ordinary)
        if primitive.name not in WITH_OPEN_ZEROS:
            is_right &= (np.signbit(part) == np.signbit(truth)) | ~is_ordinary
        is_wrong = is_conditioned & ~is_right
        assert not is_wrong.any(), [x[is_wrong][:3] for x in (*operands, got, expected)]


def assert_within_ulps(primitive, operands, got):
    with np.errstate(all="ignore"):
        (expected,) = primitive.compute(operands, {})
    if expected.dtype.kind == "c":
        with np.errstate(all="ignore"):
            _assert_complex_close(primitive, operands, got, expected)
        return
    if expected.dtype.kind != "f":
        np.testing.assert_array_equal(got, expected, strict=True)
        return
    limits = np.finfo(expected.dtype)
    least = limits.eps if primitive in (digamma, gammaln) else limits.smallest_subnormal
    np.testing.assert_allclose(got, expected, primitive.ulps * limits.eps, primitive.ulps * least)
    if primitive.name not in ("maximum", "minimum"):  # NumPy leaves 0.0 against -0.0 open
        numbers = ~np.isnan(expected)
        np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))
