"""Buffers that the back end stores in planes, or with aligned rows."""

import threading

import numpy as np
import pytest
from support import assert_same, check, check_gradient, normal

import nbtrace as nt


def allocated(fn, *args, after):
    graph = nt.inspect(fn)(*args)[after].graph
    return [node.result.type.shape for node in graph.walk() if node.op.name == "alloc"]


def energy(points):
    gaps = points[:, None] - points
    return np.sum(1 / np.sqrt(np.sum(gaps * gaps, -1) + 0.1))


@pytest.mark.parametrize("fields", [2, 3, 4])
def test_points_that_are_swept_often_are_copied_to_planes(fields):
    assert (fields, 45) in allocated(energy, normal(45, fields), after="planes")
    check_gradient(energy, normal(45, fields))


def test_an_intermediate_is_stored_in_planes_unless_it_is_gathered():
    def shared(x):
        y = np.exp(x)
        return y / y.sum(0)

    def gathered(x, rows):
        return np.exp(x)[rows] * 2

    x, rows = normal(301, 3), np.arange(301)[::-1] * 7 % 301
    assert (3, 301) in allocated(shared, x, after="planes")
    assert (3, 301) not in allocated(gathered, x, rows, after="planes")
    check(shared, x)
    check(gathered, x, rows)


def relax(a, b, steps=60):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[:-2, 1:-1] + a[2:, 1:-1])
        a[1:-1, 1:-1] = 0.25 * (b[1:-1, :-2] + b[1:-1, 2:] + b[:-2, 1:-1] + b[2:, 1:-1])


def growing(y, r):
    for k in range(1, 250):
        y[:k] += 1e-3 * (r[:k] @ y[:k])
        y[k] = r[k]


def shrinking(y, r):
    for k in range(250):
        y[: 280 - k] *= 1 + 1e-4 * (r[: 280 - k] @ y[: 280 - k])


def alternate_rows(a, b):
    for _ in range(200):
        a[1:-1:2, 2:] += 0.01 * (a[:-2:2, 2:] - b[1:-1:2, 2:])


SWEEPS = [(relax, (11, 70)), (growing, (300,)), (shrinking, (300,)), (alternate_rows, (12, 70))]


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize(("kernel", "shape"), SWEEPS)
def test_a_long_loop_works_on_an_aligned_copy(kernel, shape, dtype):
    shape = (*shape[:-1], shape[-1] + 41 * (dtype is np.float32))
    got, expected = ([normal(*shape, dtype=dtype, seed=k) / 3 for k in (0, 1)] for _ in range(2))
    assert len(allocated(kernel, *got, after="alignment")) > len(
        allocated(kernel, *got, after="planes")
    )
    kernel(*expected)
    nt.trace(kernel)(*got)
    assert_same(got, expected)


def test_a_short_loop_works_on_the_argument():
    args = normal(11, 70), normal(11, 70), 17
    assert not allocated(relax, *args, after="alignment")


def test_a_copy_of_what_is_only_read_is_not_written_back():
    a, b = normal(12, 70), normal(12, 70, seed=1)
    b = np.frombuffer(b.tobytes()).reshape(b.shape)
    graph = nt.inspect(alternate_rows)(a, b)["alignment"].graph
    assert sum(graph.inputs[1] in node.operands for node in graph.walk()) <= 1
    expected = a.copy()
    alternate_rows(expected, b)
    nt.trace(alternate_rows)(a, b)
    assert_same(a, expected)


def test_another_thread_s_writes_to_the_rest_of_the_array_are_kept():
    a, b, traced = normal(40, 200), normal(40, 200, seed=1), nt.trace(relax)
    a[0, 0] = count = 0
    traced(a, b, 3000)
    worker = threading.Thread(target=lambda: [traced(a, b, 3000) for _ in range(5)])
    worker.start()
    while worker.is_alive():
        a[0, 0] += 1
        count += 1
    assert a[0, 0] == count


@pytest.mark.parametrize("steps", [40, 41])
def test_padded_carries_and_stacks_give_the_gradient(steps):
    def loss(u):
        u = u.copy()
        for _ in range(steps):
            u[1:-1, 1:-1] += 0.1 * np.sin(u[2:, 1:-1] - u[:-2, 1:-1] + u[1:-1, 2:] - u[1:-1, :-2])
        return np.sum(u**3)

    assert (steps, 23, 64) in allocated(nt.grad(loss), normal(23, 53), after="alignment")
    check_gradient(loss, normal(23, 53))
