"""Foreign code may keep the arrays and containers that it is given, and those that it gives."""

import collections
import contextlib
import csv
import ctypes
import functools
import io
import pickle
import queue
import sched
import threading
import types
import warnings

import numpy as np
import pytest
from scipy import spatial
from sklearn.linear_model import Ridge
from support import assert_same

import nbtrace as nt

pytestmark = pytest.mark.filterwarnings("ignore::nbtrace.FallbackWarning")

X = np.array([1.0, 2.0, 3.0, 4.0])


def tree_of(x):
    return spatial.cKDTree(x[:, None])


def through_a_view(x):
    np.frombuffer(x)[0] = -7
    return x.sum()


def beside_a_view(x):
    view = np.histogramdd(x[:, None], [x])[1][0]
    x[0] = -7
    return view.sum()


def beside_an_object(x):
    tree = tree_of(x)
    x += 10
    return tree.query([0.0])[0]


def beside_a_result(x):
    tree = tree_of(x)
    x += 10
    return tree


def beside_a_queue(x):
    (waiting := queue.SimpleQueue()).put(x)
    x += 10
    return waiting.get().sum()


def in_a_loop(x):
    waiting = queue.SimpleQueue()
    for _ in range(50):
        x += 1
        waiting.put(x)
    return waiting.get().sum()


def assert_right_until_refused(fn, plain):
    """A first call may be finished as plain Python. No later one is."""
    traced, got, expected = nt.trace(fn), X.copy(), X.copy()
    with pytest.raises(nt.TraceError, match=r"test_loans.py:\d+: .*(writ|changes).*\n\w"):
        for _ in range(2):
            assert_same((summary(traced(got)), got), (summary(plain(expected)), expected))


def summary(result):
    return result.data if isinstance(result, spatial.cKDTree) else result


@pytest.mark.parametrize(
    "fn",
    [
        through_a_view,
        beside_a_view,
        beside_an_object,
        beside_a_result,
        beside_a_queue,
        in_a_loop,
    ],
)
def test_a_write_that_the_other_side_would_see_is_never_lost(fn):
    assert_right_until_refused(fn, fn)


def moving_neighbours(x):
    count = 0
    for _ in range(3):
        tree = tree_of(x)
        count += len(tree.query_pairs(1.5, output_type="ndarray"))
        x *= 1.3
    return count


def pairs_that_outlive_their_tree(x):
    pairs = tree_of(x).query_pairs(1.5)
    x += 1
    return sum(x[i] * x[j] for i, j in sorted(pairs))


def to_a_view_of_a_temporary(x):
    view = np.frombuffer(2 * x)
    view[0] = -7
    return view.sum()


def with_a_copy(x):
    tree = tree_of(x.copy())
    x += 10
    return tree.query([0.0])[0]


def from_what_rounds_otherwise_when_compiled(x):
    x = x / 7
    for _ in range(3):
        x = x + np.sin(x[tree_of(x).query(x[:, None], k=2)[1][:, 1]])
    return x


@pytest.mark.parametrize("options", [{}, {"check": True}], ids=str)
@pytest.mark.parametrize(
    "fn",
    [
        moving_neighbours,
        pairs_that_outlive_their_tree,
        to_a_view_of_a_temporary,
        with_a_copy,
        from_what_rounds_otherwise_when_compiled,
    ],
)
def test_a_write_that_nobody_else_sees_is_compiled(fn, options):
    traced, got, expected = nt.trace(fn, **options), X.copy(), X.copy()
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            assert_same((traced(got), got), (fn(expected), expected))


def test_what_an_object_has_computed_before_a_write_can_be_read_after_it():
    def fn(x):
        points = np.stack([x, x**2], 1)
        hull = spatial.ConvexHull(points)
        neighbours = spatial.cKDTree(points).query_ball_point(points, 4.0)
        points *= 2
        return hull.volume + len(neighbours[0])

    traced = nt.trace(fn)
    assert_same([traced(X), traced(2 * X)], [fn(X), fn(2 * X)])
    assert not traced.stats.fallbacks


def test_estimators_that_are_made_in_a_loop_keep_their_own_results():
    def scores(x):
        return [Ridge(alpha).fit(x[:, None], x).score(x[:, None], x) for alpha in (0.1, 1.0, 10.0)]

    assert_same(nt.trace(scores)(X), scores(X))


@pytest.mark.parametrize(
    "fn",
    [
        bytes,
        lambda x: bytes(x[1]),
        lambda x: bytearray(x)[8],
        lambda x: int.from_bytes(x[:2], "big"),
        lambda x: bytes(source=x),
        lambda x: b"".join([x, x[:1]]),
        lambda x: x[0] + len(bytes(np.arange(4))),
    ],
)
def test_builtins_take_an_arrays_bytes_and_not_its_elements(fn):
    traced = nt.trace(lambda x: fn(x))
    for x in (np.arange(3), np.arange(3) + 5):
        assert traced(x) == fn(x)


def test_a_view_of_an_arrays_memory_is_refused():
    with pytest.raises(nt.TraceError, match=r"test_loans.py:\d+: .* no memory.*\n.*bytes"):
        nt.trace(lambda x: memoryview(x)[0])(X)


def into_bytes(x):
    (data := bytearray(b"a")).extend(x)
    return len(data)


def into_a_buffer(x):
    io.BytesIO(b"ab").readinto(data := bytearray(2))
    return data[0]


def through_a_queue(x):
    (waiting := queue.SimpleQueue()).put(items := collections.deque())
    waiting.get().append(1)
    return len(items)


def inside_a_keyword(x):
    model = types.SimpleNamespace(seen=[])
    (waiting := queue.SimpleQueue()).put(item={"model": model})
    waiting.get(block=False)["model"].seen.append(1)
    return len(model.seen)


def by_a_callback(x):
    (events := sched.scheduler()).enter(0, 1, (history := []).append, (1,))
    events.run()
    return len(history)


def by_a_partial(x):
    (events := sched.scheduler()).enter(0, 1, functools.partial(list.append, history := [], 1))
    events.run()
    return len(history)


def after_it_is_kept(x):
    (waiting := queue.SimpleQueue()).put(items := [1])
    items.append(2)
    return len(waiting.get())


def fill(out, x):
    out[:] = 2 * x


def in_a_thread(x):
    (thread := threading.Thread(target=fill, args=(y := np.zeros(4), x))).start()
    thread.join()
    return y.sum()


def in_a_job(x):
    import joblib

    joblib.Parallel(1)([joblib.delayed(fill)(y := np.zeros(4), x)])
    return y.sum()


def by_an_arrays_method(x):
    (events := sched.scheduler()).enter(0, 1, (y := -x).sort)
    events.run()
    return y[0]


def by_a_special_method(x):
    (events := sched.scheduler()).enter(0, 1, (found := {}).__setitem__, ("a", 1))
    events.run()
    return len(found)


def in_a_counter(x):
    (events := sched.scheduler()).enter(0, 1, (counts := collections.Counter()).update, ("ab",))
    events.run()
    return len(counts)


CHANGES = [in_a_counter, in_a_thread, in_a_job, by_an_arrays_method, by_a_special_method]
CHANGES += [into_bytes, into_a_buffer, through_a_queue, inside_a_keyword]
CHANGES += [by_a_callback, by_a_partial, after_it_is_kept]


@pytest.mark.parametrize("fn", CHANGES)
def test_a_change_to_a_container_that_the_function_has_made_is_never_lost(fn):
    traced = nt.trace(fn)
    with pytest.raises(nt.TraceError, match=r"test_loans.py:\d+.*\n\w"):
        for _ in range(2):
            assert traced(X) == fn(X)


@pytest.mark.parametrize("fn", [*CHANGES, through_a_view, beside_a_queue])
def test_with_a_fallback_only_the_first_call_may_be_refused(fn):
    traced = nt.partial_trace(fn)
    with contextlib.suppress(nt.TraceError):
        assert traced(X.copy()) == fn(X.copy())
    assert [traced(X.copy()) for _ in range(2)] == [fn(X.copy())] * 2


def test_foreign_code_may_change_a_temporary_and_append_to_an_outside_list():
    history = []

    def fn(x):
        (events := sched.scheduler()).enter(0, 1, history.append, (x.sum(),))
        events.run()
        (waiting := queue.SimpleQueue()).put([])
        waiting.get().append(1)
        return len(history)

    traced = nt.trace(fn)
    assert [traced(X), traced(2 * X)] == [1, 2] and history == [10, 20]


def test_a_callback_may_change_an_outside_object():
    class Counter:
        count = 0

        def add(self, n):
            self.count += n

    counter = Counter()

    def fn(x):
        (events := sched.scheduler()).enter(0, 1, counter.add, (1,))
        events.run()
        return x[0] * counter.count

    traced = nt.trace(fn)
    assert [traced(X) for _ in range(3)] == [1, 2, 3]


def test_an_array_that_has_been_saved_inside_a_dict_may_change_afterwards():
    def fn(x):
        state = {"u": (u := 2 * x)}
        pickle.dump(state, file := io.BytesIO())
        u += 1
        state["done"] = True
        return u.sum() + file.tell()

    traced = nt.trace(fn)
    assert [traced(X), traced(2 * X)] == [fn(X), fn(2 * X)] and not traced.stats.fallbacks


def test_an_object_with_a_compiled_base_cannot_be_built_for_a_call():
    pair = ctypes.c_double * 2
    message = r"test_loans.py:\d+: code that runs later gets a new c_double_Array_2"
    with pytest.raises(nt.TraceError, match=message):
        nt.trace(lambda x: print(pair(1, 2)))(X)


def test_a_list_that_foreign_code_has_only_read_may_change_afterwards():
    def fn(x):
        writer, row = csv.writer(file := io.StringIO()), [x[0]]
        for value in x[1:3]:
            writer.writerow(row)
            row.append(value)
        return file.getvalue()

    traced = nt.trace(fn)
    assert [traced(X), traced(2 * X)] == [fn(X), fn(2 * X)] and not traced.stats.fallbacks


def with_torch(make):
    import torch

    return make(torch, torch.ones(4, dtype=torch.float64))


def argument_changed(torch, state):
    def fn(x):
        torch.from_numpy(x).mul_(2)

    return fn


def read_after_a_step(torch, state):
    def fn(x):
        view = state.numpy()[1:]
        state.mul_(2)
        return view * x[0]

    return fn


def read_before_each_step(torch, state):
    def fn(x):
        view, total = state.numpy(), 0.0
        for _ in range(20):
            total += view @ x
            state.add_(1)
        return total

    return fn


def changed_and_restored(torch, state):
    def fn(x):
        tensor = torch.from_numpy(x)
        tensor.neg_()
        total = x.sum()
        tensor.neg_()
        return total

    return fn


def filled_through_a_view(torch, state):
    def fn(x):
        tensor = torch.zeros(4, dtype=torch.float64)
        tensor.numpy()[:] = x
        return tensor.sum().item()

    return fn


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        argument_changed,
        read_after_a_step,
        read_before_each_step,
        changed_and_restored,
        filled_through_a_view,
    ],
)
def test_a_write_to_a_tensors_memory_is_refused(make):
    assert_right_until_refused(with_torch(make), with_torch(make))


def asked_for_after_each_step(torch, state):
    def fn(x):
        total = 0.0
        for _ in range(3):
            state.add_(1)
            total += state.numpy() @ x
        return total

    return fn


def read_before_a_step(torch, state):
    def fn(x):
        before = state.numpy() @ x
        return before + state.mul_(2).sum().item()

    return fn


def written_after_a_new_tensor_is_made(torch, state):
    def fn(x):
        sines = torch.from_numpy(x).sin()
        x *= 2
        return x + sines.numpy()

    return fn


def temporary_changed(torch, state):
    return lambda x: torch.from_numpy(2 * x).mul_(2).sum().item()


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"check": True}], ids=str)
@pytest.mark.parametrize(
    "make",
    [
        asked_for_after_each_step,
        read_before_a_step,
        written_after_a_new_tensor_is_made,
        temporary_changed,
    ],
)
def test_an_array_has_what_it_held_when_it_was_read(make, options):
    traced, fn = nt.trace(with_torch(make), **options), with_torch(make)
    for _ in range(3):
        assert_same(traced(X.copy()), fn(X.copy()))
