"""What is kept between calls is bounded, and can be given back."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import nbtrace as nt
from nbtrace.backends.cpu import jit

LARGE = 4000  # its square, in float64, is 128 MB


def running_totals(x):
    return np.sum(np.cumsum((x[:, None] * x).ravel()) ** 2)


@pytest.fixture
def megabytes():
    nt.release_memory()
    tracemalloc.start()
    yield lambda: tracemalloc.get_traced_memory()[0] / 1e6
    tracemalloc.stop()


def test_a_large_arena_stays_only_for_a_living_function_that_needs_it_again(megabytes):
    traced, x = nt.trace(running_totals), np.ones(LARGE)
    first = traced(x)
    assert megabytes() < 64
    assert traced(x) == first and megabytes() > 100
    del traced
    gc.collect()
    assert megabytes() < 64


def test_release_memory(megabytes):
    traced, x = nt.trace(lambda x: (running_totals(x), x[:, None] * x)), np.ones(LARGE // 2)
    first = traced(x)[0]
    before = megabytes()
    nt.release_memory()
    assert before - megabytes() > 60 and traced(x)[0] == first


def test_the_code_of_a_dead_function_is_freed():
    def run(scale):
        traced = nt.trace(lambda x: x * scale)
        assert traced(np.ones(3))[0] == scale
        return traced

    living = run(0.12345)
    run(0.54321)
    code = weakref.ref(jit._recent[-1])
    jit._recent.clear()
    gc.collect()
    assert code() is None and living(np.ones(3))[0] == 0.12345
