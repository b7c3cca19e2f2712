"""Arrays that swap their names in loops and branches, and branches in a mapped loop."""

import numpy as np
import pytest
from fuzzing.growth import elements_moved
from support import assert_same, check, normal

import nbtrace as nt


def in_a_while(x):
    old, new, i = np.zeros(len(x)), np.ones(len(x)), 1
    while i < len(x) and old[i - 1] < 1e9:
        new[i] = np.sin(old[i - 1]) + x[i]
        old, new, i = new, old, i + 1
    return np.sum(old * old + 2 * new)


def in_a_branch(x):
    a, b = 2 * x, np.ones(len(x))
    for i in range(1, len(x) - 1):
        a[i] += 1
        if x[i] > 0:
            a, b = b, a
        b[i : i + 2] = np.sin(a[i - 1]) + x[i]
    return np.sum(a * a + 2 * b)


def in_an_inner_while(x):
    a, b, c = 2 * x, np.ones(len(x)), np.cos(x)
    for i in range(1, len(x)):
        k = 0
        while k < 1 + (x[i] > 0):
            a[i] += np.sin(b[i - 1]) * x[k]
            a, b, c, k = b, c, a, k + 1
    return np.sum(a * a + 2 * b - c * x)


def stack(x):
    items, top = np.zeros(len(x)), 0
    for i in range(1, len(x)):
        if x[i] > 0:
            items[top + 1] = np.sin(items[top]) + x[i]
            top += 1
    return np.sum(items * items)


def mapped(x):
    return nt.vmap(stack)(np.stack([x, -x])).sum()


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("function", [in_a_branch, in_a_while, in_an_inner_while, mapped])
def test_values_and_gradients(function):
    plain = (lambda x: stack(x) + stack(-x)) if function is mapped else function
    x, direction = normal(300), normal(300, seed=1)
    value, gradient = nt.trace(nt.value_and_grad(function))(x)
    assert_same(value, plain(x))
    slope = (plain(x + 1e-6 * direction) - plain(x - 1e-6 * direction)) / 2e-6
    np.testing.assert_allclose(gradient @ direction, slope, 1e-6)


@pytest.mark.parametrize("function", [in_a_branch, in_an_inner_while, mapped])
def test_no_step_costs_a_whole_array(function):
    reports = (nt.inspect(nt.grad(function), backend="numpy")(normal(n)) for n in (3_000, 30_000))
    before, after = (elements_moved(x["explicit_copies"].graph) for x in reports)
    assert after < 12 * before


def test_an_array_that_is_read_as_it_was_keeps_its_own_memory():
    def with_a_copy(x):
        a, b, total = 2 * x, np.ones(len(x)), 0.0
        for i in range(1, len(x)):
            before = a.copy()
            a[i] += 1
            total += before[int(abs(a[i])) % len(x)]
            if x[i] > 0:
                a, b = b, a
        return total + np.sum(a * a + 2 * b)

    check(with_a_copy, normal(300))


def test_a_write_that_another_name_may_see_is_not_lost():
    def with_another_name(x):
        a, b, k = 2 * x, np.ones(len(x)), 0
        kept = b
        while k < 2 + (x[0] > 0):
            a[k] = x[k]
            a, b, k = b, a, k + 1
        return np.sum(a * b) + kept.sum()

    x = normal(40)
    assert_same(nt.partial_trace(with_another_name)(x), with_another_name(x))
    with pytest.raises(nt.TraceError, match="may share memory"):
        nt.trace(with_another_name, backend="numpy")(x)
