"""State that traced code shares with code which has no hooks, and effects that depend on order."""

import decimal
import io
import logging
import math
import random
from types import SimpleNamespace

import numba
import numpy as np
import pandas as pd
import pytest
from scipy import interpolate, sparse, stats
from support import assert_same, check_story

import nbtrace as nt

X = np.array([1.0, -2.0, 3.0])
CALLS = [X, 2 * X, -X, X]


def a_matrix():
    matrix = sparse.csr_array(np.eye(3))

    def fn(x):
        matrix.data[:] = x
        return (matrix @ np.ones(3)).sum()

    return fn


def a_table():
    values = np.zeros(3)
    table = interpolate.RegularGridInterpolator([np.arange(3.0)], values)

    def fn(x):
        values[:] = x
        return table([0.5])[0]

    return fn


def a_spline_in_a_loop():
    spline = interpolate.BSpline(np.array([0.0, 0, 0, 1, 1, 1]), np.zeros(3), 2)

    def fn(x):
        total = 0.0
        for _ in range(40):
            total += spline(0.3)
            spline.c[:] += x
        return total

    return fn


def a_distribution():
    frozen = stats.norm(loc=0.0)

    def fn(x):
        frozen.kwds["loc"] = x[0]
        return frozen.cdf(0.3) + frozen.median()

    return fn


def test_a_sparse_matrix_reads_what_was_stored_in_it():
    check_story(lambda: (a_matrix(), lambda: ()), CALLS)


@pytest.mark.parametrize("make", [a_table, a_spline_in_a_loop, a_distribution])
def test_a_library_does_not_read_what_a_store_has_outdated(make):
    with pytest.raises(nt.TraceError, match=r"test_sharing\.py:\d+: foreign code may read"):
        nt.trace(make())(X)


def test_a_library_reads_an_array_before_it_is_written():
    def make():
        matrix = sparse.csr_array(np.eye(3))

        def fn(x):
            before = (matrix @ np.ones(3)).sum()
            matrix.data[:] = x
            return before

        return fn, lambda: matrix.data

    check_story(make, CALLS)


def test_code_that_a_log_call_reaches_shares_the_stores():
    def make():
        state, logger, steps = SimpleNamespace(step=0), logging.Logger("own"), []

        def note(_):
            steps.append(state.step)
            state.step += 100

        def fn(x):
            state.step += 1
            logger.warning("a step")
            return x[0] + state.step

        logger.addFilter(note)
        return fn, lambda: (steps, state.step)

    check_story(make, CALLS)


def test_what_is_changed_after_an_outside_list_has_it():
    history, buffer = [], np.zeros(1)

    def record(x):
        history.append(entry := {"step": 1})
        entry["loss"] = x @ x

    def array(x):
        history.append(y := np.zeros(3))
        y[:] = x

    def outside_array(x):
        buffer[0] += x[0]
        history.append(buffer)

    for fn, expected in (record, {"step": 1, "loss": 14.0}), (array, X), (outside_array, X[:1]):
        history.clear()
        with pytest.raises(nt.TraceError, match="a second name, and it is changed later"):
            nt.trace(fn)(X)
        with pytest.warns(nt.FallbackWarning):
            nt.partial_trace(fn)(X)
        np.testing.assert_equal(history, [expected])


def test_histories_by_a_counter_and_by_an_operator():
    def make():
        state, losses = SimpleNamespace(count=0, history=[]), {}

        def fn(x):
            state.count += 1
            losses[state.count] = loss = x @ x
            state.history += [loss]
            return loss

        return fn, lambda: (losses, state.history, state.count)

    assert check_story(make, CALLS, nt.value_and_grad).traces == 1


@pytest.mark.parametrize("otypes", [None, [float]])
@pytest.mark.parametrize("transform", [lambda f: f, nt.value_and_grad])
def test_a_vectorised_function_has_its_effects_for_each_element(otypes, transform):
    def make():
        rng, count = np.random.default_rng(0), [0]

        def counted(t):
            count[0] += 1
            return t * count[0]

        noisy = np.vectorize(lambda t: t * rng.normal(), otypes)
        counting = np.vectorize(counted, otypes)
        return (lambda x: np.sum(noisy(x) + counting(x))), lambda: (rng.random(), count)

    check_story(make, CALLS, transform)
    assert_same(nt.value_and_grad(make()[0])(X)[0], make()[0](X))


def test_any_and_all_stop_at_the_item_that_decides():
    def make():
        rng = np.random.default_rng(0)

        def fn(x):
            has_drawn = any(rng.random() < abs(v) / 4 for v in x)
            is_large = all(math.sqrt(v + 1.5) > 2 for v in x)
            return has_drawn, is_large, any(v > 2 for v in x)

        return fn, rng.random

    assert check_story(make, [X, 2 * X, -X, 3 * X, abs(5 * X), X / 9]).traces == 1


def test_any_over_pairs_raises_only_where_python_would():
    def fn(x):
        return any(math.sqrt(a * b) > 1.5 for a in x for b in x)

    check_story(lambda: (fn, tuple), [abs(X), X, 2 * X, abs(X) / 9])


@numba.njit
def seed_numba():
    random.seed(1), np.random.seed(1)


@numba.njit
def jitted_noise(x):
    return x[0] * random.random() + np.random.normal(x[1], 2.0)


@pytest.mark.parametrize("transform", [lambda f: f, nt.trace])
def test_draws_in_a_jitted_helper(transform):
    seed_numba()
    expected = jitted_noise(X)
    seed_numba()
    slope = jitted_noise(X + np.eye(3)[0]) - expected
    seed_numba()
    before = random.getstate()
    found = transform(nt.value_and_grad(lambda x: jitted_noise(x)))(X)
    assert_same(found, (np.float64(expected), np.array([slope, 1, 0])))
    assert random.getstate() == before


@pytest.mark.parametrize("now", [pd.Timestamp, pd.to_datetime])
def test_a_word_for_the_present_reads_the_clock(now):
    traced = nt.trace(lambda x: x[0] * now("now").timestamp())
    traced(X)
    start = pd.Timestamp("now").timestamp()
    assert start <= traced(X) <= pd.Timestamp("now").timestamp()


def is_same(a, b):
    return bool(np.all(a == b))


class Memos:
    def __init__(self):
        self.scale, self.point, self.value, self.seen = 0.0, np.zeros(3), 0.0, []

    def of_a_derived_value(self, p):
        length = np.exp(p[0])
        if length != self.scale:
            self.scale, self.value = length, length**2
        return self.value

    def by_a_difference(self, p):
        if np.any(p - self.point):
            self.point, self.value = p.copy(), p @ p
        return self.value

    def by_a_helper(self, p):
        if not is_same(p, self.point):
            self.point, self.value = p.copy(), p @ p
        return self.value

    def in_a_list(self, p):
        for point, value in self.seen:
            if np.allclose(p, point):
                return value
        self.seen.append((p.copy(), p @ p))
        return p @ p


@pytest.mark.parametrize("name", [name for name in vars(Memos) if name[0] != "_"])
@pytest.mark.parametrize("transform", [lambda f: f, nt.trace])
def test_a_memo_that_a_plain_call_has_filled(name, transform):
    memo = getattr(Memos(), name)
    memo(X)
    with pytest.raises(nt.TraceError, match=r"cached point|no gradient"):
        transform(nt.grad(memo))(X)


def through_a_buffer(x, path):
    print(x[0], file=(buffer := io.StringIO()))
    return float(buffer.getvalue())


def through_a_table(x, path):
    np.savetxt(path, x)
    return pd.read_csv(path, header=None).to_numpy().sum()


@pytest.mark.parametrize(
    "fn",
    [
        through_a_buffer,
        through_a_table,
        lambda x, _: float(decimal.Decimal(str(x[0]))),
        lambda x, _: float(str(x[0]).encode()),
        lambda x, _: eval(f"{x[0]} * 2"),
    ],
)
def test_an_eager_gradient_is_not_lost_in_text(fn, tmp_path):
    with pytest.raises(nt.TraceError, match="gradient"):
        nt.grad(lambda x: fn(x, tmp_path / "x") + x[1])(X)


def test_a_slot_holds_a_plain_value_after_an_eager_gradient():
    class State:
        __slots__ = ("loss",)

    def fn(x):
        state.loss = x @ x
        return state.loss

    state = State()
    nt.grad(fn)(X)
    assert type(state.loss) is np.float64 and state.loss == 14


def test_a_field_of_a_structured_argument_is_written():
    def fn(p, table):
        table["y"] = p[0] * table["t"]

    table = np.array([(1.0, 0.0), (2.0, 0.0)], [("t", float), ("y", float)])
    nt.trace(fn)(-X, table)
    assert table.tolist() == [(1, -1), (2, -2)]


def test_python_may_branch_on_whether_a_real_array_is_complex():
    def fn(x):
        function = np.cos if np.any(np.iscomplex(x)) or not np.isreal(x[0]) else np.sin
        return function(x)

    assert_same(nt.trace(fn)(X), np.sin(X))


@pytest.mark.parametrize("in_a_branch", [False, True])
@pytest.mark.parametrize("kind", [iter, list])
def test_a_handler_sees_the_items_that_the_program_has_taken(kind, in_a_branch):
    def make():
        items = kind([(1.0, 2.0), (3.0, 4.0)])

        def fn(x):
            total = 0.0
            if not in_a_branch or x[0] > 0:
                for a, b in items:
                    total += a * b
            if kind is list:
                items.append((5.0, 6.0))
            try:
                return total + np.linalg.cholesky(np.diag(x)).sum()
            except np.linalg.LinAlgError:
                return total + x[0]

        return fn, lambda: [*items]

    check_story(make, [X, 2 * X])
