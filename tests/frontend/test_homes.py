"""What foreign code keeps of an array goes on sharing its memory once the function has returned."""

import gc
import queue
import struct
import types
import weakref

import numpy as np
import pytest
from scipy import spatial
from support import assert_same

import nbtrace as nt


def new_state():
    return types.SimpleNamespace(items=[], waiting=queue.SimpleQueue(), outer=np.arange(6.0))


def contents(thing):
    return np.array(thing.data if isinstance(thing, spatial.cKDTree) else thing)


def story(fn, wrap):
    """After each call the caller writes to all its arrays, and looks at all that is kept."""
    state, seen = new_state(), []
    run = wrap(lambda x, k: fn(state, x, k))
    for k in range(3):
        result = run(x := np.arange(6.0) + k, np.int64(k))
        while not state.waiting.empty():
            state.items.append(state.waiting.get())
        for array in (x, state.outer, getattr(state, "array", x)):
            array += 10
        kept = [*state.items, getattr(state, "holder", 0), result]
        seen.append((x, [*map(contents, kept)]))
    return seen


def appended(state, x, k):
    state.items.append(x)


def queued_outer(state, x, k):
    state.waiting.put(state.outer)


def view_at_a_value(state, x, k):
    state.waiting.put(x.reshape(3, 2)[k][::-1])


def rows_in_a_loop(state, x, k):
    for row in x.reshape(3, 2):
        state.items.append(row)


def rows_in_a_compiled_loop(state, x, k):
    for i in range(k + 1):
        state.waiting.put(x[i : i + 2])


def in_a_branch(state, x, k):
    if x[0] > 0.5:
        state.waiting.put(x)


def stored_holder(state, x, k):
    state.holder = spatial.cKDTree(x[:, None])


def returned_holder(state, x, k):
    return spatial.cKDTree(x[:, None])


def stored_and_appended(state, x, k):
    state.array = 2 * x
    state.items.append(state.array)


def stored_view_kept_twice(state, x, k):
    state.array = y = (2 * x).reshape(6, 1)
    state.items.append(y)
    state.holder = spatial.cKDTree(y)


def stored_selection(state, x, k):
    state.array = x[x > 2]
    state.waiting.put(state.array)


def made_anew_at_each_step(state, x, k):
    for _ in range(k + 2):
        state.waiting.put(0 * x)
    state.array = 0 * x


def written_by_foreign_code(state, x, k):
    before = x.sum()
    np.random.default_rng(0).shuffle(x)
    return before + x[0]


@pytest.mark.parametrize("check", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        appended,
        queued_outer,
        view_at_a_value,
        rows_in_a_loop,
        rows_in_a_compiled_loop,
        in_a_branch,
        stored_holder,
        returned_holder,
        stored_and_appended,
        stored_view_kept_twice,
        stored_selection,
        made_anew_at_each_step,
        written_by_foreign_code,
    ],
)
def test_what_is_kept_follows_the_callers_writes(fn, check):
    assert_same(story(fn, lambda f: nt.trace(f, check=check)), story(fn, lambda f: f))


def written_and_queued(state, x, k):
    x += 1
    state.waiting.put(x)


def written_and_held(state, x, k):
    x += 1
    state.holder = spatial.cKDTree(x[:, None])


def held_inside_a_list(state, x, k):
    x += 1
    state.items.append(spatial.cKDTree(x[:, None]))


def part_of_what_is_stored(state, x, k):
    state.array = 2 * x
    state.items.append(state.array[::2])


@pytest.mark.parametrize(
    "fn", [written_and_queued, written_and_held, held_inside_a_list, part_of_what_is_stored]
)
def test_a_copy_that_would_miss_them_is_refused(fn):
    with pytest.raises(nt.TraceError, match=r"test_homes.py:\d+: .*would miss.*\nGive it a copy"):
        story(fn, nt.trace)


def test_a_holder_that_is_dropped_may_have_a_copy():
    def nearest(state, x, k):
        x += 1
        return spatial.cKDTree(x[:, None]).query([0.0])[0]

    assert_same(story(nearest, nt.trace), story(nearest, lambda f: f))


def test_what_foreign_code_writes_before_it_raises_is_kept():
    def packed(state, x, k):
        try:
            struct.pack_into("dd", x, 0, -1.0, "no number")
        except struct.error:
            return x.sum()

    assert_same(story(packed, nt.trace), story(packed, lambda f: f))


def test_a_program_keeps_no_argument_alive():
    waiting = queue.SimpleQueue()
    run = nt.trace(lambda x: waiting.put(x[1:]))
    run(x := np.ones(4))
    waiting.get()
    reference = weakref.ref(x)
    del x
    gc.collect()
    assert reference() is None
