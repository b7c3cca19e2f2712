"""Every primitive in the table, as numba-cuda compiles it."""

import numpy as np
import pytest
from primitive_cases import (
    ELEMENTWISE,
    PRIMITIVES,
    as_function,
    assert_within_ulps,
    samples,
    special_operands,
    special_values,
)
from support import assert_same

import nbtrace as nt
from nbtrace.core.primitive import bind, on_host
from nbtrace.ir.types import DTYPE_NAMES
from nbtrace.ops.elementwise_base import Elementwise
from nbtrace.ops.fourier import whole_fft
from nbtrace.ops.memory import write_back
from nbtrace.runtime.device_arrays import to_device

# Only the CPU's programs write to their arguments.
ON_GPU = [p for p in PRIMITIVES if p is not write_back]
OTHERS = [p for p in ON_GPU if not isinstance(p, Elementwise)]


def gpu_samples(primitive):
    """cuFFT gets the last axes, and turns nothing. The other forms are the CPU's."""
    cases = samples(primitive)
    if primitive is whole_fft:
        return [(x, attrs) for x, attrs in cases if attrs == {"axes": (2,), "inverse": False}]
    return cases


def on_gpu(primitive, cases, **options):
    """In one program, which takes less time to compile than one for each case."""
    functions = [as_function(primitive, attrs) for _, attrs in cases]

    def each(operands):
        return [function(*own) for function, own in zip(functions, operands, strict=True)]

    compiled = nt.trace(each, backend="cuda", capture_as_const=True, **options)
    return compiled([list(operands) for operands, _ in cases])


def check_samples(primitive, **options):
    cases = gpu_samples(primitive)
    with np.errstate(all="ignore"):
        expected = [[np.array(x) for x in primitive.compute(*case)] for case in cases]
    assert_same(on_gpu(primitive, cases, **options), expected)


@pytest.mark.parametrize("primitive", ON_GPU, ids=repr)
def test_in_one_block(gpu, primitive):
    check_samples(primitive)


@pytest.mark.sampled(one_in=3, with_all=3)
@pytest.mark.parametrize("primitive", OTHERS, ids=repr)
def test_across_blocks(tiny, primitive):
    check_samples(primitive, opt_level=0)


@pytest.mark.parametrize("primitive", OTHERS, ids=repr)
def test_eagerly(gpu, primitive):
    operands, attrs = gpu_samples(primitive)[0]
    got = bind(primitive, [to_device(np.asarray(x)) for x in operands], attrs)
    expected = [np.array(x) for x in primitive.compute(operands, attrs)]
    assert_same([np.array(on_host(x)) for x in got], expected)


@pytest.mark.parametrize("primitive", ELEMENTWISE, ids=repr)
def test_special_values(gpu, primitive):
    cases = [(operands, {}) for operands in special_operands(primitive)]
    for (operands, _), (got,) in zip(cases, on_gpu(primitive, cases), strict=True):
        assert_within_ulps(primitive, operands, got)


@pytest.mark.parametrize("source", ["f4", "f8", "i1", "i8", "u8"])
def test_casts_of_special_values_are_the_cpus(gpu, source):
    """C, and so NumPy, leaves those that are out of range open."""

    def casts(x):
        return [x.astype(dtype) for dtype in DTYPE_NAMES]

    x = special_values(np.dtype(source))
    x = np.concatenate([x, np.array([300, 2**31, 2**40, 2**63], np.uint64).astype(source)])
    np.testing.assert_equal(nt.trace(casts, backend="cuda")(x), nt.trace(casts)(x))
