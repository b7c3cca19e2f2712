"""Loops that become ops on whole arrays give what Python does, and the eager gradient."""

import math

import numpy as np
import pytest
from support import assert_same, normal, traced_graph

import nbtrace as nt


def check_loops(function, *args, loops):
    """So many loops are left."""
    assert sum(node.op.name == "scan" for node in traced_graph(function, *args).walk()) == loops
    step = nt.value_and_grad(function)
    value, gradient = nt.trace(step, backend="numpy")(*args)
    assert_same((value, gradient), (np.float64(function(*args)), step(*args)[1]))


def product(a):
    out = np.zeros((len(a), len(a)))
    for i in range(len(a)):
        for j in range(len(a)):
            for k in range(a.shape[1]):
                out[i, j] -= a[i, k] * a[j, k]
    return np.sum(np.sin(out))


def recurrences(a):
    total, paths = 0.0, a.copy()
    for i in range(len(a)):
        for t in range(1, a.shape[1]):
            paths[i, t] += np.sin(paths[i, t - 1]) * (i + t)
            if a[i, t] > 0:
                total += paths[i, t]
    return total + np.sum(paths**2)


def branches(a):
    total = 0.0
    for row in a:
        if row[0] > 0.5:
            total += np.log(row[0]) * np.sum(row**2)
        elif row[0] < -0.5:
            total -= np.sqrt(-row[0]) * row[1]
    return total


def rows_that_depend(a):
    table = a.copy()
    for i in range(1, len(a)):
        for j in range(1, a.shape[1]):
            table[i, j] += 0.3 * np.sin(table[i - 1, j] + table[i, j - 1])
    return table.sum()


def total_that_is_read(a):
    total = 0.1
    for i in range(len(a)):
        total += a[i, 0] if total < 1 else a[i, 1]
    return total


@pytest.mark.parametrize(
    ("function", "loops"),
    [
        pytest.param(product, 0, marks=pytest.mark.slow),
        (recurrences, 1),
        (branches, 0),
        (rows_that_depend, 2),
        (total_that_is_read, 1),
    ],
)
def test_nests(function, loops):
    check_loops(function, normal(18, 19), loops=loops)


def test_a_sum_of_products_is_a_matrix_product():
    (node,) = (n for n in traced_graph(product, normal(18, 19)).nodes if n.op.name == "matmul")
    assert node.result.type.size == 18 * 18


def python_max(x):
    best = x[0]
    for i in range(1, len(x)):
        best = max(best, x[i])
    return best


def numpy_min(x):
    best = x[0]
    for i in range(1, len(x)):
        best = np.minimum(x[i], best)
    return best


def first_least(x):
    best, where = math.inf, -1
    for i in range(len(x)):
        if x[i] < best:
            best, where = x[i], i
    return best * (where + 2)


def last_greatest(x):
    best, other = x[0], x[1]
    for i in range(len(x)):
        if x[i] >= best:
            best, other = x[i], np.sin(x[i]) * i
    return best + other


SERIES = {
    "plain": normal(24),
    "ties": np.tile([1.0, -2, 1, -2], 6),
    "all equal": np.ones(24),
    "gaps": np.where(np.arange(24) % 5 == 2, np.nan, normal(24)),
}


@pytest.mark.parametrize("series", SERIES)
@pytest.mark.parametrize("function", [python_max, numpy_min, first_least, last_greatest])
def test_running_extremes(function, series):
    if series == "gaps" and function is numpy_min:
        assert np.isnan(nt.trace(function, backend="numpy")(SERIES[series]))
    else:
        check_loops(function, SERIES[series], loops=0)


@pytest.mark.parametrize("steps", [20, 21, 1001])
def test_arguments_that_swap_their_names(steps):
    def relax(old, new, spare):
        for t in range(steps):
            new[1:-1] = 0.5 * (old[2:] + old[:-2]) + 0.1 * spare[1:-1] * (t % 2)
            old, new, spare = new, spare, old
        return old.sum()

    got, expected = ([normal(30, seed=seed) for seed in range(3)] for _ in range(2))
    assert_same((nt.trace(relax, backend="numpy")(*got), got), (relax(*expected), expected))


def cholesky(a):
    a = a @ a.T + np.eye(len(a))
    for j in range(len(a)):
        a[j, j] = np.sqrt(a[j, j] - a[j, :j] @ a[j, :j])
        a[j + 1 :, j] = (a[j + 1 :, j] - a[j + 1 :, :j] @ a[j, :j]) / a[j, j]
    return np.sum(np.sin(np.tril(a)))


def test_a_factorisation_saves_what_it_overwrites_and_not_what_it_reads():
    def with_lapack(a):
        return np.sum(np.sin(np.linalg.cholesky(a @ a.T + np.eye(len(a)))))

    a, direction = normal(40, 40) / 6, normal(40, 40, seed=1)
    assert nt.inspect(cholesky, wrt=0, backend="numpy")(a).saved_bytes < 10 * a.nbytes
    assert_same(nt.trace(nt.grad(cholesky))(a), nt.grad(with_lapack)(a))
    second = nt.trace(nt.hvp(cholesky), backend="numpy")(a, direction)
    np.testing.assert_allclose(second, nt.hvp(with_lapack)(a, direction), 1e-8, 1e-10)


def test_a_determinant_by_minors_is_a_nest_of_loops():
    def determinant(m):
        if len(m) == 1:
            return m[0, 0]
        total = 0.0
        for j in range(len(m)):
            total += (-1) ** j * m[0, j] * determinant(np.delete(m[1:], j, 1))
        return total

    a = normal(7, 7)
    assert sum(1 for _ in traced_graph(determinant, a).walk()) < 3000
    np.testing.assert_allclose(nt.trace(determinant)(a), np.linalg.det(a), 1e-10)


def test_a_long_polynomial_is_a_loop():
    check_loops(lambda p, x: np.polyval(p, x).sum(), normal(128), normal(9) / 3, loops=1)


def shifted_down(a):
    x = a[0].copy()
    for i in range(len(x) - 1):
        x[i] = x[i] * np.sin(x[i + 1])
    return np.sum(x * a[1])


def shifted_up_from_the_end(a):
    x = a[0].copy()
    for i in range(len(x) - 1, 2, -1):
        x[i] = np.maximum(x[i], x[i - 3] + 0.5)
    return np.sum(x * a[1])


def read_after_its_write(a):
    x, total = a[0].copy(), 0.0
    for i in range(1, len(x)):
        x[i] = np.sin(a[1, i])
        total += x[i - 1] * x[i]
    return total


def read_before_an_earlier_write(a):
    x, total = a[0].copy(), 0.0
    for i in range(1, len(x)):
        total += x[i - 1] * x[i]
        x[i] = np.sin(a[1, i])
    return total


def read_after_a_later_write(a):
    x, total = a[0].copy(), 0.0
    for i in range(len(x) - 1):
        x[i] = np.sin(a[1, i])
        total += x[i + 1] * x[i]
    return total


@pytest.mark.parametrize(
    ("function", "loops"),
    [
        (shifted_down, 0),
        (shifted_up_from_the_end, 0),
        (read_after_its_write, 0),
        (read_before_an_earlier_write, 1),
        (read_after_a_later_write, 1),
    ],
)
def test_steps_may_meet_where_whole_arrays_keep_their_order(function, loops):
    check_loops(function, normal(2, 70), loops=loops)


@pytest.mark.parametrize(("choose", "sign"), [(max, 1), (min, -1)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_of_two_zeros_a_running_extreme_keeps_the_first(choose, sign, dynamic):
    def extremes(table, start):
        found = np.zeros(len(table))
        for i in range(len(table)):
            best = start
            for entry in table[i]:
                best = choose(best, entry)
            found[i] = best
        return found, np.array([choose(row) for row in table])

    table = sign * np.random.default_rng(0).choice([0.0, -0.0, -1, -2], (40, 70))
    traced = nt.trace(extremes, dynamic=dynamic)
    for start in np.array([-3.0, 0.0, -0.0]) * sign:
        for found, expected in zip(traced(table, start), extremes(table, start), strict=True):
            assert found.tobytes() == expected.tobytes()
