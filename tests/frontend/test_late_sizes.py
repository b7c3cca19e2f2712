"""Sizes that only the running program finds."""

import logging
import tracemalloc
import warnings

import numba
import numpy as np
import pytest
from frontend.late_cases import (
    CANCELLING,
    FOREIGN,
    GROWING,
    INPUTS,
    SIZED,
    a_list_grows_in_a_while,
    loss_of,
    newton_in_a_loop,
    results,
)
from scipy.spatial import cKDTree
from support import assert_same, check, normal

import nbtrace as nt
from nbtrace.ir import dims

CASES = [*CANCELLING, *SIZED, *GROWING]
X = INPUTS[0]

pytestmark = pytest.mark.filterwarnings("error::nbtrace.FallbackWarning")


def slope(function, x, direction, step=1e-6):
    return (function(x + step * direction) - function(x - step * direction)) / (2 * step)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("function", CASES)
def test_one_program_serves_all_values(function, backend):
    compiled = nt.trace(function, backend=backend)
    for x in INPUTS * 2:
        assert_same(compiled(x), function(x))
    assert compiled.stats.traces == 1


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("function", [*CASES, *FOREIGN])
def test_gradients_match_differences(function):
    loss, direction = loss_of(function), normal(24, seed=9)
    compiled = nt.trace(nt.value_and_grad(loss))
    for x in INPUTS:
        value, gradient = compiled(x)
        assert_same(value, loss(x))
        np.testing.assert_allclose(gradient @ direction, slope(loss, x, direction), 2e-5, 1e-6)
    assert compiled.stats.traces <= 1 + 4 * (function in FOREIGN)


@pytest.mark.sampled(one_in=9)
@pytest.mark.parametrize("function", [*CASES, *FOREIGN])
def test_a_compiled_call_on_an_eager_tape(function):
    """Its saved values and its results have sizes that depend on values."""
    eager, partly = nt.grad(loss_of(function)), nt.grad(loss_of(nt.trace(function)))
    for x in INPUTS:
        assert_same(partly(x), eager(x))


@pytest.mark.sampled(one_in=9, with_all=3)
@pytest.mark.interpreted
@pytest.mark.parametrize("function", CASES)
def test_second_derivatives_in_both_modes(function):
    gradient, direction = nt.grad(loss_of(function)), normal(24, seed=9)
    forwards = nt.trace(lambda x: nt.jvp(gradient, (x,), (direction,))[1])
    backwards = nt.trace(nt.grad(lambda x: gradient(x) @ direction))
    for x in INPUTS[1:3]:
        expected = slope(gradient, x, direction)
        for own in (forwards, backwards):
            np.testing.assert_allclose(own(x), expected, 1e-4, 1e-5 * (1 + abs(expected).max()))


@pytest.mark.parametrize("function", CANCELLING)
def test_masks_that_cancel_need_no_size(function):
    for own in (function, nt.grad(loss_of(function))):
        graph = nt.inspect(own, backend="numpy")(X).stages[-1].graph
        assert not {node.op.name for node in graph.walk()} & {"bind_size", "place"}


@pytest.mark.parametrize("length", [1, 255, 257, 300_001])
def test_masks_of_any_length(length):
    check(lambda x: (x[x > 0], np.flatnonzero(x < -3)), normal(length), dynamic=True)


def test_sizes_that_do_not_agree_raise_numpy_s_error():
    add = nt.trace(lambda x: x[x > 0] + x[x < 0])
    assert_same(add(np.array([1.0, -1, 2, -3])), np.array([0.0, -1]))
    with pytest.raises(ValueError, match="could not be broadcast together"):
        add(np.array([1.0, -1, 2, -3, 4]))
    with pytest.warns(nt.FallbackWarning, match="test_late_sizes.py"):
        assert_same(add(np.array([1.0, -1, 2, 3])), np.array([0.0, 1, 2]))


@pytest.mark.parametrize(
    ("function", "error"),
    [
        (lambda x, n: np.zeros(-n), ValueError),
        (lambda x, n: np.ones((n << 30, n << 30)).sum(), MemoryError),
        (lambda x, n: np.arange(n << 50), MemoryError),
        (lambda x, n: np.repeat(x, n << 50), MemoryError),
        (lambda x, n: np.repeat(x, -n), ValueError),
        (lambda x, n: x[x > 9][0], IndexError),
        (lambda x, n: x[x > 9].max(), ValueError),
        (lambda x, n: x[:n][x[: n + 1] > 0], IndexError),
        (lambda x, n: np.delete(x, n + 24), IndexError),
        (lambda x, n: x[: x[0]], TypeError),
    ],
)
def test_a_size_is_checked_before_it_is_used(function, error):
    with pytest.raises(error):
        nt.trace(function)(X, np.int64(3))


def test_batches_at_any_offset():
    data = normal(1290, 3)

    def loss(w, i):
        return np.sum((data[i : i + 32] @ w) ** 2)

    compiled = nt.trace(nt.grad(loss))
    for i in [*range(0, 1290, 32), -40, 2000]:
        assert_same(compiled(X[:3], i), 2 * data[i : i + 32].T @ (data[i : i + 32] @ X[:3]))
    assert compiled.stats.traces == 3  # at an offset, at any, and then of any length


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng, x: x * (rng.random(x.shape) > 0.5),
        lambda rng, x: rng.normal(x[x > 0], 2.0),
        lambda rng, x: rng.integers(0, 9, (np.argmax(x), 2)),
        lambda rng, x: rng.poisson(x[x > 0]),
        lambda rng, x: rng.choice(x, size=(x > 0).sum(), replace=False),
        lambda rng, x: rng.permutation(x[x > 0]),
        lambda rng, x: rng.multivariate_normal([0, 1], np.eye(2), len(x[x > 0])),
    ],
)
def test_draws_of_any_size(draw):
    own, plain, compiled = np.random.default_rng(0), np.random.default_rng(0), nt.trace(draw)
    for x in map(normal, range(2, 90, 7)):
        assert_same(compiled(own, x), draw(plain, x))
    assert compiled.stats.traces <= 2 and own.random() == plain.random()


@pytest.mark.parametrize("width", [1, 600])
@pytest.mark.parametrize("way", [lambda f: nt.trace(nt.grad(f)), lambda f: nt.grad(nt.trace(f))])
def test_a_while_draws_and_prints_once_for_its_gradient(way, width, capsys):
    def walk(rate):
        position, steps = 0.0, 0
        while position < 100:
            position += rate * rng.random(width).mean()
            print(steps := steps + 1)
        return position

    rng = np.random.default_rng(0)
    expected = float(walk(0.9) / 0.9), rng.random(), capsys.readouterr().out
    rng = np.random.default_rng(0)
    assert_same((float(way(walk)(0.9)), rng.random(), capsys.readouterr().out), expected)


def test_a_while_in_a_loop_saves_nothing_of_quadratic_size():
    report = nt.inspect(nt.grad(loss_of(newton_in_a_loop)), backend="numpy")(normal(8000))
    values = [x for node in report.stages[-1].graph.walk() for x in node.results]
    assert max(dims.estimate(x.type.size) for x in values) < 8000 * 1000


def halved(x):
    while x.sum() > 1e-3:
        x = np.sin(x) * 0.9
    return x.sum()


def test_the_steps_of_a_while_under_vmap_a_budget_and_numba():
    rows, expected = abs(normal(3, 4)), nt.grad(halved)
    assert_same(nt.trace(nt.vmap(nt.grad(halved)))(rows), np.stack([*map(expected, rows)]))
    in_region = nt.vmap(
        lambda x: nt.while_loop(lambda y: y.sum() > 1e-3, lambda y: np.sin(y) * 0.9, x)
    )
    assert_same(nt.grad(lambda x: in_region(x).sum())(rows), np.stack([*map(expected, rows)]))
    assert_same(nt.grad(nt.trace(halved, memory_budget=64))(rows[0]), expected(rows[0]))
    native = nt.to_numba(nt.grad(halved), rows[0])
    assert_same(numba.njit(lambda x: native(x))(rows[1]), expected(rows[1]))


def test_under_vmap_sizes_may_differ_only_inside():
    rows = normal(5, 24)
    for function in (lambda x: x[x > 0].mean(), lambda x: np.sort(x[x > 0])[0]):
        expected = np.array([*map(function, rows)])
        assert_same(nt.trace(nt.vmap(function))(rows), expected)
        assert_same(nt.vmap(nt.trace(function))(rows), expected)
    assert_same(nt.trace(lambda a, m: nt.vmap(lambda x: x[m])(a))(rows, X > 0), rows[:, X > 0])
    for way in (lambda f: nt.trace(nt.vmap(f)), lambda f: nt.vmap(nt.trace(f))):
        with pytest.raises(nt.TraceError, match=r"test_late_sizes.py:\d+: under vmap, this size"):
            way(lambda x: x[x > 0])(rows)


@pytest.mark.parametrize(
    "way", [nt.grad, lambda f: nt.trace(nt.grad(f)), lambda f: nt.grad(nt.trace(f))]
)
@pytest.mark.parametrize(
    "floats", [lambda tree: tree.query([0, 0])[0], lambda tree: tree.data.sum()]
)
def test_floats_from_foreign_code_still_refuse_a_gradient(way, floats):
    with pytest.raises(nt.TraceError, match="foreign code"):
        way(lambda x: floats(cKDTree(x.reshape(12, 2))) * x[0])(X)


def test_tracing_a_list_takes_no_memory_for_each_item(caplog):
    def path_of(p, n):
        y, path = 1.0, []
        for _ in range(n):
            y = y + 1e-8 * np.sin(p * y)
            path.append(y)
        return np.sum(np.array(path))

    tracemalloc.start()
    with caplog.at_level(logging.INFO, "nbtrace"):
        nt.inspect(nt.grad(path_of), backend="numpy")(1.0, 10**8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20e6 and not caplog.records
    assert_same(nt.trace(path_of)(1.0, 5000), path_of(1.0, 5000))


def peaks(x):
    found = []
    for value in x:
        if value > 0.5:
            found.append(value)
    return found


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "use",
    [
        lambda found: found == [],
        lambda found: [*found],
        lambda found: tuple(found),
        lambda found: sorted(found),
        lambda found: found.pop() if found else 0.0,
        lambda found: (found.reverse(), found),
        lambda found: (found.insert(1, 2.0), len(found), np.array(found)),
        lambda found: len([1.0] + found * 2),
        lambda found: sum(1 for _ in zip(found, "abcdefghijklmnopqrstuvwxyz", strict=False)),
        lambda found: [i * v for i, v in enumerate(found)],
        lambda found: list(reversed(found)),
        lambda found: np.ones(len(found)) * found,
        lambda found: np.array([found, found]),
        lambda found: 1.0 in found,
        lambda found: not found,
        lambda found: len(str(len(found))),
        lambda found: {"all": found, "same": found}["same"][::2],
    ],
)
def test_whatever_is_done_with_a_list_that_has_grown(use):
    compiled = nt.trace(lambda x: use(peaks(x)))
    for x in INPUTS[:2]:
        assert_same(compiled(x), use(peaks(x)))


@pytest.mark.parametrize("function", [results, a_list_grows_in_a_while])
def test_checking_against_the_plain_function(function):
    assert_same(nt.trace(function, check=True)(X), function(X))


def flags_or_a_code(x):
    flags = []
    for value in x:
        if value < 100:
            flags.append(value > 0)
        elif value > 200:
            flags.append(2)
    return x[np.array(flags)]


def an_int_and_nothing_more(x):
    items = [0]
    for value in x:
        if value > 100:
            items.append(value)
    return np.array(items)


def an_int_that_no_float_holds(x):
    return [2**53 + 1] + [value for value in x if value > 0]


def python_floats_stay_weak(x):
    return x.astype(np.float32) * sum([float(value) for value in x if value > 0])


@pytest.mark.parametrize(
    "function",
    [flags_or_a_code, an_int_and_nothing_more, an_int_that_no_float_holds, python_floats_stay_weak],
)
def test_only_the_items_that_are_there_decide_a_list_s_dtype(function):
    with warnings.catch_warnings(action="ignore", category=nt.FallbackWarning):
        assert_same(nt.trace(function, backend="numpy")(X), function(X))


def test_a_scan_refuses_ragged_rows():
    with pytest.raises(nt.TraceError, match="depends on the values of its step"):
        nt.trace(lambda rows: nt.scan(lambda c, x: (c, x[x > 0]), 0.0, rows))(X.reshape(4, 6))


def test_saved_values_of_such_sizes_in_a_report_and_under_a_budget():
    def loss(x):
        return (np.cumsum(x[x > 0]) ** 2).sum()

    assert any("estimate" in saved.reason for saved in nt.inspect(loss, wrt=0)(X).saved)
    within = nt.trace(loss, memory_budget=2 * X.nbytes, backend="numpy")
    assert_same(nt.grad(within)(X), nt.grad(loss)(X))
