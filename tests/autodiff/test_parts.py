"""An eager tape reads and writes small parts of large arrays in place."""

import tracemalloc

import numpy as np
import pytest
from support import normal

import nbtrace as nt
from nbtrace.autodiff import parts


def recurrence(x):
    y = x * 1.0
    for i in range(1, 9):
        y[i] = np.sin(y[i - 1]) + x[i] * y[i]
    return y.sum()


def rows(x):
    u = np.zeros((len(x) // 4, 4))
    u[0] = x[:4]
    for t in range(6):
        u[t + 1] = np.sin(u[t]) * x[4:8]
        u[t + 1, 1:3] += u[t, 3]
    return np.sum(u**2)


def old_versions(x):
    y = np.exp(x)
    first = y.copy()
    y[3] = y[4] * y[5]
    second = y.copy()
    y[4] = 2.0
    y[2:5] *= x[7]
    first[4] = x[0]
    return np.sum(first * second * y)


def stale_view(x):
    y = x * x
    view = y[2:6]
    y[3] = x[9]
    y[4] = view[1] * x[10]
    return np.sum(view**3) + y[0]


def whole_reads_between(x):
    y, total = x + 1.0, 0.0
    for i in range(4):
        y[i] = y[i + 1] * x[i]
        total += np.sum(y * y)
        np.add.at(y, i, x[i] ** 2)
    return total + y[2]


def overwritten_pole(x):
    y = np.sqrt(x * x * (np.arange(len(x)) != 1))
    y[1] = x[2]
    return y[0] * y[1]


PROGRAMS = [recurrence, rows, old_versions, stale_view, whole_reads_between, overwritten_pole]


@pytest.mark.parametrize("f", PROGRAMS)
def test_values_and_gradients(f):
    x, step = normal(parts.LEAST_ELEMENTS), 1e-6
    value, gradient = nt.value_and_grad(f)(x)
    np.testing.assert_allclose(value, f(x), 1e-13)
    for i in range(12):
        change = step * (np.arange(len(x)) == i)
        slope = (f(x + change) - f(x - change)) / (2 * step)
        np.testing.assert_allclose(gradient[i], slope, 1e-5, 1e-9 * abs(value))


@pytest.mark.parametrize("f", PROGRAMS)
def test_a_pullback_can_be_called_again_and_traced(f):
    _, pullback = nt.vjp(f, normal(parts.LEAST_ELEMENTS))
    (first,), (second,) = pullback(1.0), pullback(2.0)
    np.testing.assert_allclose(second, 2 * first)
    np.testing.assert_allclose(nt.jvp(lambda c: pullback(c)[0], (1.0,), (1.0,))[1], first)


def test_a_tensor_keeps_its_value_when_its_copy_is_written():
    x = nt.tensor(normal(parts.LEAST_ELEMENTS))
    with nt.GradManager().attach([x]) as manager:
        y = x * 2
        z = y.copy()
        z[0] = x[1]
        manager.backward(y[0] * z[0])
    np.testing.assert_array_equal(y.numpy(), 2 * x.numpy())
    np.testing.assert_allclose(x.grad.numpy()[:3], [2 * x.numpy()[1], 2 * x.numpy()[0], 0])


def test_memory_does_not_grow_with_the_versions_of_an_array():
    def history(x):
        u = np.zeros((200, len(x)))
        u[0] = x
        for t in range(199):
            u[t + 1] = np.sin(u[t])
        return u[-1].sum()

    tracemalloc.start()
    try:
        nt.grad(history)(x := normal(1000))
        assert tracemalloc.get_traced_memory()[1] < 10 * 200 * x.nbytes
    finally:
        tracemalloc.stop()
