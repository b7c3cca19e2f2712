"""Compiled code writes to its arguments, and reads them, where they lie."""

import threading
import tracemalloc

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt

SIZE = 200_000


def allocated_by(function, *args):
    """The most bytes that a call holds at once, when all that it keeps is there already."""
    for _ in range(3):
        function(*args)
    nt.release_memory()
    tracemalloc.start()
    try:
        function(*args)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def put(buffer, i):
    buffer[i] = 2.5


def put_rows(buffer, i):
    buffer[i : i + 3] = np.arange(3.0)


def put_and_sample(buffer, i):
    buffer[i] += 1
    return buffer[np.array([3, 5]) + i].sum()


def put_if(buffer, i):
    if buffer[0] < 9:
        buffer[7:30] *= 2


def decay(buffer, i):
    buffer *= 0.5


def smooth_some(buffer, i):
    for k in range(1, 40):
        buffer[k] = 0.5 * (buffer[k] + buffer[k - 1])


WRITERS = [put, put_rows, put_and_sample, put_if, decay, smooth_some]


@pytest.mark.parametrize("function", WRITERS)
def test_a_write_copies_nothing(function):
    traced, got, expected = nt.trace(function), normal(SIZE), normal(SIZE)
    for i in map(np.int64, (3, 9, 4, 4)):
        assert_same((traced(got, i), got), (function(expected, i), expected))
    assert allocated_by(traced, got, np.int64(5)) < SIZE


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("function", WRITERS)
def test_a_write_to_an_array_that_is_not_dense(function):
    traced = nt.trace(function)
    for lay_out in (lambda x: x[::2], lambda x: x[::-1][:50], lambda x: x[:50].view(">f8")):
        got, expected = np.zeros(100), np.zeros(100)
        for whole, run in ((got, traced), (expected, function)):
            lay_out(whole)[...] = normal(50)
            for _ in range(3):
                run(lay_out(whole), np.int64(4))
        assert got.tobytes() == expected.tobytes()


def write_then_fail(a, b, i):
    a[0] += 1
    a[1:] = a[1:] * 2
    b[i] = a[0]
    a[2] = 9


def fail_in_a_loop(a, b, i):
    for k in range(len(a)):
        a[k] += b[i + k - 60]


@pytest.mark.parametrize("function", [write_then_fail, fail_in_a_loop])
def test_a_call_that_raises_leaves_what_the_plain_function_would(function):
    traced, got, expected = nt.trace(function), *([normal(50), normal(60)] for _ in range(2))
    for i in map(np.int64, (59, 59, 59, 99)):
        for run, args in ((traced, got), (function, expected)):
            if i > 59:
                with pytest.raises(IndexError):
                    run(*args, i)
            else:
                run(*args, i)
        assert_same(got, expected)


def test_a_step_that_needs_guards_is_taken_once():
    def step(w, x):
        w -= 0.1 * nt.grad(lambda w: np.sum(np.where(x > 0, np.log(w * x), 0)))(w)

    traced, got, expected = nt.trace(step), np.ones(40), np.ones(40)
    for x in (np.ones(40), np.ones(40), np.arange(40.0)):
        traced(got, x)
        expected -= 0.1 * (x > 0) / expected
        assert_same(got, expected)


def test_threads_may_write_under_different_masks():
    def count(totals, mine):
        totals[mine] = totals[mine] + 1

    traced, totals, is_odd = nt.trace(count), np.zeros(2000), np.arange(2000) % 2 == 1
    traced(totals.copy(), is_odd)
    threads = [
        threading.Thread(target=lambda mine=mine: [traced(totals, mine) for _ in range(500)])
        for mine in (is_odd, ~is_odd)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert_same(totals, np.full(2000, 500.0))


def test_many_arrays_that_overlap_are_noticed():
    def update(parts):
        for part in parts:
            part += 1

    traced, whole = nt.trace(update, backend="numpy"), np.zeros(100)
    traced([whole[i : i + 5] for i in range(0, 100, 5)])
    traced([whole[i::20] for i in range(20)])
    assert_same(whole, np.full(100, 2.0))
    with pytest.raises(nt.TraceError, match="shares memory"):
        traced([whole[i : i + 5] for i in [*range(0, 95, 5), 41]])


def test_an_optimiser_works_in_place_and_spares_copies():
    weights = nt.tensor(normal(SIZE))
    optimiser, manager = nt.optim.AdamW([weights]), nt.GradManager().attach([weights])

    def step():
        with manager:
            manager.backward(np.sum(weights * weights))
        optimiser.step()
        optimiser.zero_grad()

    traced = nt.trace(step)
    assert allocated_by(traced) < 1.5 * weights.nbytes  # the gradient, and not three new arrays
    copy, view, before = weights.copy(), weights[:3], weights.numpy()
    _, pullback = nt.vjp(lambda x: x * weights, np.ones(SIZE))
    traced()
    assert_same((copy.numpy(), view.numpy()), (before, weights.numpy()[:3]))
    assert_same(np.asarray(pullback(np.ones(SIZE))[0]), before)
    assert not np.array_equal(weights.numpy(), before)


LAYOUTS = {
    "columns": lambda x: x[:, :-1],
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "stepped": lambda x: x[::-2, ::3],
    "repeated": lambda x: np.broadcast_to(x[0], x.shape),
    "real part": lambda x: (x + 1j).real,
    "complex": lambda x: (x + 1j)[::-1, 1:],
    "swapped": lambda x: x.astype(">f8")[:, 1:],
}


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("lay_out", LAYOUTS.values(), ids=LAYOUTS)
def test_large_strided_arguments(lay_out):
    def function(a):
        return a * 2, a[np.array([5, 1])].sum(0), a[:20].T @ a[:20, :9], a.reshape(-1)[7:11]

    traced = nt.trace(function)
    for shape in ((600, 400), (630, 400), (700, 400)):
        a = lay_out(normal(*shape))
        assert_same(traced(a), tuple(x.astype(x.dtype.newbyteorder("=")) for x in function(a)))


def test_a_few_rows_of_a_strided_table_are_read_where_they_lie():
    table, rows = np.ones((SIZE, 5))[:, :-1], np.arange(32)
    assert allocated_by(nt.trace(lambda a, rows: a[rows].sum()), table, rows) < SIZE
