"""Rows of a recurrence that run side by side give, to the bit, what they give in turn."""

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt


def relaxation(a):
    for i in range(1, len(a) - 1):
        for j in range(1, a.shape[1] - 1):
            a[i, j] = 0.25 * (a[i - 1, j] + a[i + 1, j] + a[i, j + 1] + a[i, j - 1])


def far_ahead(a):
    for i in range(1, len(a)):
        for j in range(3, a.shape[1] - 3):
            a[i, j] = 0.5 * (a[i - 1, j + 3] + a[i, j - 1])


def upwards(a):
    for i in range(len(a) - 2, -1, -1):
        for j in range(a.shape[1] - 3, 1, -1):
            a[i, j] = min(a[i + 1, j - 2], a[i, j + 1]) + a[i, j]


def mirrored(a):
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            a[i, j] = 0.5 * (a[i - 1, a.shape[1] - j] + a[i, j - 1])


def through_one_element(a):
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            a[0, 0] = a[i, j] = 0.5 * (a[0, 0] + a[i - 1, j])


IN_WAVES = [relaxation, far_ahead, upwards]


def returning(kernel):
    def f(a):
        kernel(own := a.copy())
        return own

    return f


@pytest.mark.parametrize("kernel", [*IN_WAVES, mirrored, through_one_element])
def test_only_rows_that_a_few_columns_keep_apart_run_in_waves(kernel):
    f, a = returning(kernel), normal(23, 61)
    assert bool(nt.inspect(f, backend="numpy")(a)["wavefronts"].diff()) == (kernel in IN_WAVES)
    np.testing.assert_array_equal(nt.trace(f)(a), f(a))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", IN_WAVES)
def test_any_size_even_one_that_is_all_edges(kernel):
    traced = nt.trace(f := returning(kernel), dynamic=True)
    for shape in [(23, 61), (22, 9), (9, 8), (30, 13), (3, 70)]:
        np.testing.assert_array_equal(traced(normal(*shape)), f(normal(*shape)))


@pytest.mark.slow
@pytest.mark.parametrize("kernel", [relaxation, far_ahead])
def test_a_backward_runs_in_waves_too(kernel):
    gradient, a = nt.grad(lambda a: np.sum(np.sin(returning(kernel)(a)))), normal(23, 61)
    assert_same(nt.trace(gradient)(a), gradient(a))
