"""Every primitive in the table, on its own samples."""

import itertools

import numpy as np
import pytest
from support import CONFIGURATIONS, assert_same

import nbtrace as nt
from nbtrace.autodiff.batching import bind_batched
from nbtrace.core.primitive import bind, type_of
from nbtrace.frontend.conversion import lift, wrap
from nbtrace.frontend.tracer import Form
from nbtrace.ir.graph import Op
from nbtrace.ops.elementwise import Elementwise, power, stop_gradient
from nbtrace.ops.fused import fused, on_demand

PRIMITIVES = list(Op.by_name.values())
ELEMENTWISE = [p for p in PRIMITIVES if isinstance(p, Elementwise) and p.name != "cast"]

# Made by fusion, after all differentiation; defined to have no derivative; and foreign code.
NEVER_DIFFERENTIATED = (fused, on_demand, stop_gradient, Op.by_name["host_call"])


def samples(primitive):
    found = list(primitive.samples(np.random.default_rng(0)))
    assert found, "every primitive needs a sample"
    return found


def as_function(primitive, attrs):
    def function(*operands):
        return [wrap(x, Form.ARRAY) for x in bind(primitive, [*map(lift, operands)], attrs)]

    return function


@pytest.mark.parametrize("primitive", PRIMITIVES, ids=repr)
def test_both_back_ends_match_numpy(primitive):
    for operands, attrs in samples(primitive):
        with np.errstate(all="ignore"):
            expected = [np.array(x) for x in primitive.compute(operands, attrs)]
        types = primitive.infer(*map(type_of, operands), **attrs)
        assert [*map(type_of, expected)] == (types if primitive.variadic else [types])
        for options in CONFIGURATIONS[::3] if primitive in ELEMENTWISE else CONFIGURATIONS:
            assert_same(
                nt.trace(as_function(primitive, attrs), capture_as_const=True, **options)(
                    *operands
                ),
                expected,
            )


@pytest.mark.parametrize("primitive", PRIMITIVES, ids=repr)
def test_derivatives_match_finite_differences_to_second_order(primitive):
    """An op that declares no derivative is checked too: its finite differences must be zero."""
    checked = 0
    for operands, attrs in samples(primitive):
        function = as_function(primitive, attrs)
        with np.errstate(all="ignore"):
            dtypes = {x.dtype for x in [*operands, *primitive.compute(operands, attrs)]}
        is_double = any(x.dtype == "f8" for x in operands) and np.dtype("f4") not in dtypes
        if is_double and primitive not in NEVER_DIFFERENTIATED:
            nt.check_grads(function, operands, order=2)
            nt.check_grads(nt.trace(function, capture_as_const=True), operands, order=2)
            checked += 1
    assert checked or primitive.derivative is None or primitive in NEVER_DIFFERENTIATED


@pytest.mark.parametrize("primitive", [p for p in PRIMITIVES if p.batching], ids=repr)
def test_batching_matches_a_loop(primitive):
    for operands, attrs in samples(primitive):
        only = np.eye(len(operands), dtype=bool).tolist()
        for flags in [[True] * len(operands), *only]:
            pairs = list(zip(operands, flags, strict=True))
            entries = [[np.roll(x, n * flag) for x, flag in pairs] for n in range(3)]
            stacks = [np.stack([np.roll(x, n) for n in range(3)]) if f else x for x, f in pairs]
            with np.errstate(all="ignore"):
                expected = np.stack([primitive.compute(entry, attrs)[0] for entry in entries])
                assert_same(bind_batched(primitive, stacks, flags, attrs), expected)


def special_values(dtype):
    if dtype.kind == "b":
        return np.array([False, True])
    if dtype.kind == "f":
        limits = np.finfo(dtype)
        sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2, 2.5, 3, limits.max, np.inf]
        return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)
    limits = np.iinfo(dtype)
    values = {limits.min, limits.min + 1, -7, -1, 0, 1, 2, 7, 8, 63, 64, limits.max}
    return np.array(sorted(v for v in values if limits.min <= v <= limits.max), dtype)


@pytest.mark.parametrize("primitive", ELEMENTWISE, ids=repr)
def test_special_values_match_numpy(primitive):
    for operands, _ in samples(primitive):
        values = [special_values(operand.dtype) for operand in operands]
        if primitive is power and values[1].dtype.kind == "i":
            values[1] = values[1][values[1] >= 0]  # NumPy rejects the others
        columns = zip(*itertools.product(*values), strict=True)
        grid = [np.array(column, v.dtype) for column, v in zip(columns, values, strict=True)]
        with np.errstate(all="ignore"):
            (expected,) = primitive.compute(grid, {})
        (got,) = nt.trace(as_function(primitive, {}))(*grid)
        if expected.dtype.kind != "f":
            np.testing.assert_array_equal(got, expected, strict=True)
            continue
        limits = np.finfo(expected.dtype)
        np.testing.assert_allclose(got, expected, 4 * limits.eps, 4 * limits.smallest_subnormal)
        if primitive.name not in ("maximum", "minimum"):  # NumPy leaves 0.0 against -0.0 open
            numbers = ~np.isnan(expected)
            np.testing.assert_array_equal(np.signbit(got[numbers]), np.signbit(expected[numbers]))
