"""Every primitive in the table, on its own samples."""

import numpy as np
import pytest
from primitive_cases import (
    ELEMENTWISE,
    PRIMITIVES,
    as_function,
    assert_within_ulps,
    samples,
    special_operands,
)
from support import CONFIGURATIONS, assert_same

import nbtrace as nt
from nbtrace.autodiff.batching import all_batched, bind_batched
from nbtrace.control.implicit import implicit
from nbtrace.core.errors import Ragged
from nbtrace.core.primitive import type_of
from nbtrace.ops.effects import host_call, host_op
from nbtrace.ops.elementwise import derived_as, stop_gradient
from nbtrace.ops.fourier import whole_fft
from nbtrace.ops.fused import fused, invoke, on_demand
from nbtrace.ops.lapack import lapack
from nbtrace.ops.masking import place
from nbtrace.ops.memory import strided, write_back

MADE_BY_PASSES = (fused, invoke, on_demand, lapack, host_op, place, whole_fft, strided, write_back)
# `implicit` gives back a solution that was found elsewhere, so differences say nothing of it.
NEVER_DIFFERENTIATED = (*MADE_BY_PASSES, stop_gradient, derived_as, host_call, implicit)


@pytest.mark.sampled(one_in=3)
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


@pytest.mark.sampled(one_in=3)
@pytest.mark.interpreted
@pytest.mark.parametrize("primitive", PRIMITIVES, ids=repr)
def test_derivatives_match_finite_differences_to_second_order(primitive):
    """An op that declares no derivative is checked too: its finite differences must be zero."""
    checked = 0
    for operands, attrs in samples(primitive):
        function = as_function(primitive, attrs)
        with np.errstate(all="ignore"):
            dtypes = {x.dtype for x in [*operands, *primitive.compute(operands, attrs)]}
        is_single = dtypes & {np.dtype("f4"), np.dtype("c8")}
        is_double = any(x.dtype in ("f8", "c16") for x in operands) and not is_single
        if is_double and primitive not in NEVER_DIFFERENTIATED:
            nt.check_grads(function, operands, order=2)
            nt.check_grads(nt.trace(function, capture_as_const=True), operands, order=2)
            checked += 1
    assert checked or primitive.derivative is None or primitive in NEVER_DIFFERENTIATED


OF_SIZES = ("compress", "expand", "nonzero", "bind_size")


def varied(x, number):
    """Scaling keeps a matrix positive definite, and rolling keeps indices in range."""
    return np.asarray(x * (1 - number / 16) if x.dtype.kind in "fc" else np.roll(x, number))


def test_only_sources_and_what_passes_make_have_no_batching():
    for primitive in PRIMITIVES:
        if not primitive.batching and primitive not in MADE_BY_PASSES:
            assert not any(operands for operands, _ in samples(primitive)), primitive


@pytest.mark.parametrize("primitive", [p for p in PRIMITIVES if p.batching], ids=repr)
def test_batching_matches_a_loop(primitive):
    for operands, attrs in samples(primitive):
        only = np.eye(len(operands), dtype=bool).tolist()
        for flags in [[True] * len(operands), *only]:
            pairs = list(zip(operands, flags, strict=True))
            entries = [[varied(x, n * flag) for x, flag in pairs] for n in range(3)]
            stacks = [np.stack([varied(x, n) for n in range(3)]) if f else x for x, f in pairs]
            if (
                any(flag and x.dtype.kind != "f" for x, flag in pairs)
                and primitive.name in OF_SIZES
            ):
                with pytest.raises(Ragged):
                    bind_batched(primitive, stacks, flags, attrs)
                continue
            with np.errstate(all="ignore"):
                columns = zip(*(primitive.compute(entry, attrs) for entry in entries), strict=True)
                got = all_batched(*bind_batched(primitive, stacks, flags, attrs), 3)
            assert_same(got, [*map(np.stack, columns)])


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("primitive", ELEMENTWISE, ids=repr)
def test_special_values_match_numpy(primitive):
    for grid in special_operands(primitive):
        (got,) = nt.trace(as_function(primitive, {}))(*grid)
        assert_within_ulps(primitive, grid, got)
