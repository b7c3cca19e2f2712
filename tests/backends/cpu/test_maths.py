"""The inline maths functions against independent references, in both precisions, fused and not."""

import functools
import itertools
import subprocess
import sys
from pathlib import Path

import mpmath
import numpy as np
import pytest
import scipy.special

from nbtrace.backends.cpu import jit, maths
from nbtrace.backends.cpu.assembler import I64, POINTER, Function, Module, Type
from nbtrace.backends.cpu.functions import FUNCTIONS

MAXIMUM_ULP = 4
SAMPLES = 100_000
MPMATH_SAMPLES = 20_000  # mpmath takes tens of microseconds a value
WIDEST = 32

# The slope of tanh is no ufunc, and has a test of its own.
NUMPY = {
    name: scipy.special.erf if name == "erf" else getattr(np, name)
    for name in FUNCTIONS
    if name != "tanh_slope"
}
UNARY = [name for name in NUMPY if NUMPY[name].nin == 1]

each_function = pytest.mark.parametrize("name", NUMPY)
each_dtype = pytest.mark.parametrize("dtype", [np.float32, np.float64])
each_fusing = pytest.mark.parametrize("has_fma", [True, False], ids=["fused", "unfused"])


@pytest.fixture(autouse=True)
def quiet_floating_point():
    with np.errstate(all="ignore"):
        yield


def build(emit, arity, scalar, lanes, has_fma):
    """A module whose `main` maps `emit` over a table of (size, operands...) into an output."""
    module = Module(has_fma, jit.host().has_avx512)
    function = Function(module, "main", I64, [POINTER, POINTER], exported=True)
    table, output = function.parameters
    inputs = [table.offset("i64", 1 + position).load(POINTER) for position in range(arity)]
    with function.loop(0, table.load(I64), lanes) as index:
        operands = [array.offset(scalar, index).load(Type(scalar, lanes)) for array in inputs]
        output.offset(scalar, index).store(emit(*operands))
    function.finish(function.integer(0))
    return module


def run(emit, *operands, lanes=8, has_fma=True):
    size, dtype = len(operands[0]), operands[0].dtype
    scalar = "float" if dtype == np.float32 else "double"
    address = jit.load_for_good(build(emit, len(operands), scalar, lanes, has_fma))["main"]
    padded = [np.pad(operand, (0, -size % WIDEST)) for operand in operands]
    output = np.empty_like(padded[0])
    table = np.array([len(output), *(array.ctypes.data for array in padded)], np.int64)
    jit.entry()(address, table.ctypes.data, output.ctypes.data)
    return output[:size]


def assert_identical(actual, expected):
    """Equal bit for bit, except that IEEE 754 leaves the sign and payload of a NaN open."""
    np.testing.assert_array_equal(actual, expected, strict=True)
    numbers = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(actual[numbers]), np.signbit(expected[numbers]))


def random_bits(random, dtype, count):
    """Every magnitude about equally often, with subnormals and NaNs."""
    return np.frombuffer(random.bytes(count * np.dtype(dtype).itemsize), dtype)


def neighbours(values, dtype):
    values = np.asarray(values).astype(dtype)
    return np.concatenate([np.nextafter(values, -np.inf), values, np.nextafter(values, np.inf)])


def special_values(dtype):
    info = np.finfo(dtype)
    last_odd = 2.0 ** (info.nmant + 1) - 1
    sizes = [0, info.smallest_subnormal, info.tiny, 0.5, 1, 1.5, 2, 3, 1e9, info.max, np.inf]
    sizes += [1 - info.epsneg, 1 + info.eps, last_odd / 2, (last_odd - 1) / 2, last_odd, np.nan]
    sizes = np.array(sizes, dtype)
    return np.concatenate([sizes, -sizes])


def unary_arguments(name, dtype, random, count):
    info = np.finfo(dtype)
    small = random.choice([-1, 1], count) * 2 ** random.uniform(-info.nmant - 4, 0, count)
    parts = [
        special_values(dtype),
        random_bits(random, dtype, count),
        random.uniform(-1, 1, count) * info.tiny,
        small,
        *(random.uniform(-reach, reach, count) for reach in (1, 3, 7, 45)),
    ]
    if name in ("exp", "expm1", "sinh", "cosh"):
        edges = np.log(np.array([info.smallest_subnormal, info.tiny, info.max], np.float64))
        parts += [edge + random.uniform(-2, 2, count) for edge in edges]
        parts += [neighbours(edges, dtype), random.uniform(-2.5, 2.5, count) * edges[-1]]
    if name.startswith(("log", "arc")):
        parts += [small + 1, small - 1, random.uniform(0.2, 1, count) * info.max]
    if name in ("sin", "cos"):
        # Each multiple of pi / 2 that is reduced inline, and some beyond: the worst cancellation.
        multiples = np.arange(700_000) * np.arccos(np.longdouble(0))
        parts += [multiples, neighbours(-multiples[:count], dtype)]
        parts += [random.uniform(-reach, reach, count) for reach in (2e5, 2e6)]
    return (np.concatenate([part.astype(dtype) for part in parts]),)


def power_arguments(dtype, random, count):
    info = np.finfo(dtype)
    pairs = [
        np.array(list(itertools.product(special_values(dtype), repeat=2))).T,
        (random_bits(random, dtype, count), random_bits(random, dtype, count)),
        (random.uniform(0, 10, count), random.uniform(-10, 10, count)),
        (random.uniform(-10, 0, count), random.integers(-80, 80, count) / 2),
    ]
    # Results near overflow and underflow magnify any error in the logarithm the most.
    near_one = 1 + random.uniform(-1, 1, count) * 2 ** random.uniform(-info.nmant, 0, count)
    subnormal = random.uniform(0, 1, count) * info.tiny
    anywhere = abs(random_bits(random, dtype, count))
    for base in (near_one, subnormal, anywhere, random.uniform(0.6, 1.5, count)):
        base = base.astype(dtype)
        pairs.append((base, random.uniform(-1.2, 1.2, count) * np.log(info.max) / np.log(base)))
    return tuple(np.concatenate(side).astype(dtype) for side in zip(*pairs, strict=True))


def arguments(name, dtype, count, seed=0):
    random = np.random.default_rng(seed)
    if name == "power":
        return power_arguments(dtype, random, count)
    (x,) = unary_arguments(name, dtype, random, count)
    if name in UNARY:
        return (x,)
    pairs = [
        np.array(list(itertools.product(special_values(dtype), repeat=2))).T,
        (x, random.permutation(x)),
        (x, x * random.uniform(-3, 3, len(x))),
    ]
    return tuple(np.concatenate(side).astype(dtype) for side in zip(*pairs, strict=True))


def truth(name, *operands):
    """The result as two doubles whose sum is much more accurate than the operands' type."""
    if operands[0].dtype == np.float32:
        return NUMPY[name](*(operand.astype(np.float64) for operand in operands)), 0.0
    if name != "erf" and np.finfo(np.longdouble).nmant > np.finfo(np.float64).nmant:
        exact = NUMPY[name](*(operand.astype(np.longdouble) for operand in operands))
        return exact.astype(np.float64), (exact - exact.astype(np.float64)).astype(np.float64)
    high = NUMPY[name](*operands)
    low = np.zeros_like(high)
    precise = getattr(mpmath, name.replace("arc", "a"), None) or (lambda x: mpmath.log(x, 2))
    with mpmath.workprec(80):
        for i in np.flatnonzero(np.isfinite(high) & np.isfinite(operands).all(axis=0)):
            low[i] = precise(*(operand[i] for operand in operands)) - high[i]
    return high, low


@functools.lru_cache(maxsize=1)
def case(name, dtype):
    """Operands and their true results, shared by the fused and the unfused test."""
    count = MPMATH_SAMPLES if (name, dtype) == ("erf", np.float64) else SAMPLES
    operands = arguments(name, dtype, count)
    return operands, truth(name, *operands)


def ulp_errors(actual, high, low):
    """Distances from the truth. A NaN or an infinity that is not shared is infinitely wrong."""
    info = np.finfo(actual.dtype)
    rounded = high.astype(actual.dtype)
    _, exponent = np.frexp(np.maximum(abs(high), info.tiny))
    errors = abs(actual - high - low) / np.ldexp(1.0, exponent - 1 - info.nmant)
    is_same = (actual == rounded) | (np.isnan(actual) & np.isnan(rounded))
    is_finite = np.isfinite(actual) & np.isfinite(rounded)
    return np.where(is_finite, errors, np.where(is_same, 0, np.inf))


@pytest.mark.sampled(one_in=3)
@each_fusing
@each_dtype
@each_function
def test_is_accurate_over_the_whole_range(name, dtype, has_fma):
    operands, expected = case(name, dtype)
    errors = ulp_errors(run(FUNCTIONS[name], *operands, has_fma=has_fma), *expected)
    worst = errors.argmax()
    assert errors[worst] <= MAXIMUM_ULP, [operand[worst] for operand in operands]


@each_fusing
@each_dtype
@pytest.mark.parametrize("name", UNARY)
def test_special_values_match_numpy(name, dtype, has_fma):
    x = special_values(dtype)
    actual, expected = run(FUNCTIONS[name], x, has_fma=has_fma), NUMPY[name](x)
    is_special = (x == 0) | ~np.isfinite(x) | (expected == 0) | ~np.isfinite(expected)
    assert_identical(actual[is_special], expected[is_special])
    assert_identical(np.sign(actual), np.sign(expected))


@each_fusing
@each_dtype
@pytest.mark.parametrize(("name", "x", "expected"), [("exp", 0, 1), ("log", 1, 0), ("cos", 0, 1)])
def test_familiar_values_are_exact(name, x, expected, dtype, has_fma):
    assert run(FUNCTIONS[name], np.array([x], dtype), has_fma=has_fma) == expected


@each_fusing
@each_dtype
def test_whole_logarithms_and_whole_hypotenuses_are_exact(dtype, has_fma):
    for name, base, count in [("log2", 2, 100), ("log10", 10, 11)]:
        powers = np.array([float(base**n) for n in range(count)], dtype)
        assert_identical(
            run(FUNCTIONS[name], powers, has_fma=has_fma), np.arange(count, dtype=dtype)
        )
    x, y, z = np.array([(3, 4, 5), (5, 12, 13), (20, 21, 29), (0, 7, 7)], dtype).T
    assert_identical(run(FUNCTIONS["hypot"], x, y, has_fma=has_fma), z)


@each_fusing
def test_the_logarithm_of_e_is_one(has_fma):
    assert run(maths.log, np.array([np.e]), has_fma=has_fma) == 1


@each_fusing
@each_dtype
def test_special_powers_match_numpy(dtype, has_fma):
    x, y = (grid.ravel() for grid in np.meshgrid(special_values(dtype), special_values(dtype)))
    actual, expected = run(maths.power, x, y, has_fma=has_fma), np.power(x, y)
    is_special = (expected == 0) | ~np.isfinite(expected) | (abs(x) == 1) | (y == 0)
    assert_identical(actual[is_special], expected[is_special])


@each_fusing
@each_dtype
def test_powers_that_the_type_can_hold_are_exact(dtype, has_fma):
    info = np.finfo(dtype)
    pairs = itertools.product(range(-300, 301), range(info.nmant))
    triples = [(x, y, x**y) for x, y in pairs if abs(x**y) <= 2 ** (info.nmant + 1)]
    triples += [(2, y, 2.0**y) for y in range(info.minexp - info.nmant, info.maxexp)]
    triples += [(root**2, 0.5, root) for root in range(4000)]
    triples += [(x, 1, x) for x in random_bits(np.random.default_rng(0), dtype, SAMPLES)]
    x, y, expected = np.array(triples, dtype).T
    assert_identical(run(maths.power, x, y, has_fma=has_fma), expected)


@each_fusing
@each_dtype
@pytest.mark.parametrize("name", ["tanh", "erf", "sin", "cos"])
def test_bounded_functions_stay_within_one(name, dtype, has_fma):
    (x,) = arguments(name, dtype, SAMPLES)
    assert np.nanmax(abs(run(FUNCTIONS[name], x, has_fma=has_fma))) == 1


@each_fusing
@each_dtype
@pytest.mark.parametrize(("name", "start"), [("tanh", 20), ("erf", 6)])
def test_sigmoids_reach_exactly_one(name, start, dtype, has_fma):
    sizes = np.geomspace(start, 1e30, 1000).astype(dtype)
    x = np.concatenate([sizes, -sizes])
    assert_identical(run(FUNCTIONS[name], x, has_fma=has_fma), np.sign(x))


@pytest.mark.sampled(one_in=3)
@each_fusing
@each_dtype
def test_the_slope_of_tanh_keeps_its_digits_until_it_underflows(dtype, has_fma):
    """The error may grow as the condition number does, which is 2 x."""
    info = np.finfo(dtype)
    (x,) = arguments("exp", dtype, 20_000)
    actual = run(maths.tanh_slope, x, has_fma=has_fma)
    expected = np.cosh(x.astype(np.longdouble)) ** -2
    assert_identical(np.isnan(actual), np.isnan(x))
    allowed = (4 + 2 * np.minimum(abs(x), 1000)) * info.eps * expected + 9 * info.tiny
    assert not (abs(actual - expected) > allowed).any()


@pytest.mark.sampled(one_in=3)
@each_fusing
@each_dtype
@each_function
def test_a_lane_depends_on_neither_the_width_nor_its_neighbours(name, dtype, has_fma):
    emit, operands = FUNCTIONS[name], arguments(name, dtype, 1000)
    expected = run(emit, *operands, lanes=1, has_fma=has_fma)
    for lanes in (2, 4, 8, 16, WIDEST):
        order = np.random.default_rng(lanes).permutation(len(expected))[:20_000]
        shuffled = [operand[order] for operand in operands]
        assert_identical(run(emit, *shuffled, lanes=lanes, has_fma=has_fma), expected[order])


@each_dtype
@each_function
def test_generic_x86_needs_no_library_call(name, dtype):
    scalar = "float" if dtype == np.float32 else "double"
    module = build(FUNCTIONS[name], NUMPY[name].nin, scalar, 4, has_fma=False)
    _, assembly = jit.listings(module, jit.Machine("x86_64-unknown-linux-gnu", "x86-64", ""))
    # Sine and cosine call their helper for large arguments, and it calls the library.
    assert assembly.count("\tcall") == (2 if name in ("sin", "cos") else 0)


@each_dtype
def test_large_sines_can_be_used_twice_in_a_module(dtype):
    x = np.array([1, 1e20, -3e9, 0.25], dtype)
    twice = run(lambda x: maths.sin(x) + maths.sin(x * 2), x)
    assert_identical(twice, run(maths.sin, x) + run(maths.sin, x * 2))


@each_dtype
@pytest.mark.parametrize("lanes", [1, 4, WIDEST])
def test_by_lane_calls_the_c_library(dtype, lanes):
    x, y = np.random.default_rng(0).normal(size=(2, 100)).astype(dtype)
    remainder = run(functools.partial(maths.by_lane, "fmod"), x, y, lanes=lanes)
    assert_identical(remainder, np.fmod(x, y))
    angle = run(functools.partial(maths.by_lane, "atan"), x, lanes=lanes)
    np.testing.assert_array_max_ulp(angle, np.arctan(x), MAXIMUM_ULP)


@pytest.mark.slow
def test_coefficients_are_current():
    script = Path(__file__).parents[3] / "scripts" / "derive_coefficients.py"
    subprocess.run([sys.executable, script, "--check"], check=True)
