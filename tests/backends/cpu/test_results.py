"""The memory of large results, which is used again."""

import pickle

import numpy as np
from support import assert_same, normal, run_python

import nbtrace as nt
from nbtrace.backends.cpu import results

X = normal(301, 307)


def test_memory_is_used_again_only_once_every_view_of_it_is_gone():
    double = nt.trace(lambda x: x * 2)
    address = double(X).ctypes.data
    holders = [lambda y: y, lambda y: y[7:].T, memoryview, np.from_dlpack, lambda y: y.view("i8")]
    kept = [hold(double(X + n)) for n, hold in enumerate(holders)]
    assert kept[0].ctypes.data == address
    for _ in range(9):
        double(-X)
    for n, (hold, held) in enumerate(zip(holders, kept, strict=True)):
        np.testing.assert_array_equal(held, hold((X + n) * 2))


def test_a_large_result_is_an_ordinary_array():
    for fn in (lambda x: x * 2, lambda x: np.tile(1, (2, 1, 1)) * x > 0, lambda x: x.astype("i4")):
        y = nt.trace(fn)(X)
        assert type(y) is np.ndarray and y.flags.writeable and y.flags.c_contiguous
        y.flags.writeable = False
        y.flags.writeable = True
        assert_same(pickle.loads(pickle.dumps(y)), fn(X))


def test_idle_memory_does_not_pile_up_when_sizes_keep_changing():
    negative = nt.trace(np.negative)
    before = results._idle_bytes()
    for size in range(500_000, 500_060):
        negative(np.ones(size))
    assert results._idle_bytes() <= max(before, results.UNCONTESTED_BYTES) + 2 * 8 * size


def test_a_result_may_outlive_the_package():
    source = """
        import sys, numpy as np, nbtrace as nt
        sys.stdout, sys.stderr = sys.stderr, sys.stdout
        np.kept = nt.trace(np.negative)(np.ones(99_999))
    """
    assert run_python(source) == ""
