"""Loops over triangles: what their gradients keep, and which products leave them."""

import numpy as np
import pytest
from support import assert_same, check, normal, traced_graph

import nbtrace as nt


def check_slope(fn, *args, **options):
    """The compiled value and gradient match the plain function's, with a complex step."""
    directions = [normal(*x.shape, seed=9) for x in args]
    value, gradients = nt.trace(nt.value_and_grad(fn, range(len(args))), **options)(*args)
    truth = fn(*(x + 1e-30j * d for x, d in zip(args, directions, strict=True)))
    slope = sum(map(np.vdot, gradients, directions))
    np.testing.assert_allclose([value, slope], [truth.real, truth.imag / 1e-30], 1e-9)


def matrix(n):
    return normal(n, n) / n + np.eye(n)


def doolittle(a):
    a = a.copy()
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - a[i, :j] @ a[:j, j]) / a[j, j]
        for j in range(i, len(a)):
            a[i, j] -= a[i, :i] @ a[:i, j]
    return np.sum(np.sin(a))


def rows_from_the_last(a):
    a = a.copy()
    for t in range(1, len(a)):
        a[t] += np.sin(a[t - 1])
    return np.sum(a * a)


def relaxation(a):
    x = a[0].copy()
    for i in range(len(a)):
        x[i] += np.sin(a[i] @ x)
    return np.sum(x * x)


def read_and_overwritten_later(a):
    a = a.copy()
    for t in range(1, len(a)):
        a[t] += np.sin(a[t - 1]) * a[0]
        a[0] *= np.cos(a[t])
    return np.sum(a * a)


def with_stacked_results(a):
    a, found = a.copy(), []
    for t in range(1, len(a)):
        a[t] += np.sin(a[t - 1])
        found.append(np.outer(a[t], a[t - 1]))
    return np.sum(np.sin(np.array(found)))


def rotations(a):
    a, n = a.copy(), len(a)
    for j in range(n):
        for i in range(n - 1, j, -1):
            top = 0.8 * a[i - 1, j:] + a[i, j] * a[i, j:]
            a[i, j:] = 0.8 * a[i, j:] - a[i, j] * a[i - 1, j:]
            a[i - 1, j:] = top
    return np.sum(np.sin(a))


def loops_of(graph):
    return [node for node in graph.walk() if node.op.name in ("scan", "while")]


def stacked_elements(fn, n):
    forward = loops_of(traced_graph(nt.grad(fn), matrix(n)))[0]
    return sum(x.type.size for x in forward.results[forward.attrs["carries"] :] if x.type.is_float)


@pytest.mark.parametrize(
    ("fn", "most"), [(doolittle, 8 * 60**2), (rows_from_the_last, 0), (relaxation, 8 * 60)]
)
def test_a_backward_finds_in_the_array_what_a_step_has_read(fn, most):
    assert stacked_elements(fn, 60) <= most


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(
    "fn",
    [
        doolittle,
        rows_from_the_last,
        relaxation,
        read_and_overwritten_later,
        rotations,
        with_stacked_results,
    ],
)
def test_gradients(fn, dynamic):
    check_slope(fn, matrix(37), dynamic=dynamic)


@pytest.mark.slow
@pytest.mark.parametrize("fn", [doolittle, rows_from_the_last, rotations])
def test_second_derivatives(fn):
    a, direction = matrix(35), normal(35, 35, seed=1)
    gradient = nt.trace(nt.grad(fn))
    second = nt.grad(lambda a: np.sum(nt.grad(fn)(a) * direction))
    curvature = nt.trace(second)(a)
    assert len(traced_graph(second, a).nodes) < 1000  # no loop has unrolled
    estimate = (gradient(a + 1e-7 * direction) - gradient(a - 1e-7 * direction)) / 2e-7
    np.testing.assert_allclose(curvature, estimate, 0, 1e-6 * abs(estimate).max())


def test_a_range_that_counts_down_to_an_index_is_counted():
    assert [x.op.name for x in loops_of(traced_graph(rotations, matrix(30)))] == ["scan"] * 2


def test_dividing_a_size_by_a_negative_number_leaves_it_symbolic():
    def f(x):
        return x * (len(x) // -3) + len(x) % -4 + sum(x[i] for i in range(len(x) - 1, -1, -2))

    traced = nt.trace(f, dynamic=True)
    for n in range(40, 46):
        assert_same(traced(normal(n)), f(normal(n)))
    assert traced.stats.traces == 1


def upper_products(x):
    c = np.zeros((x.shape[1],) * 2, x.dtype)
    for i in range(len(c)):
        c[i, i:] = x[:, i] @ x[:, i:]
    return np.sum(np.sin(c))


def lower_products(x):
    c = np.zeros((len(x),) * 2, x.dtype)
    for i in range(1, len(c)):
        c[i, :i] = c[i - 1, :i] + x[:i] @ np.tanh(x[i])
    return np.sum(np.sin(c))


@pytest.mark.parametrize(
    "fn", [upper_products, pytest.param(lower_products, marks=pytest.mark.slow)]
)
def test_triangular_products_are_taken_before_the_loop(fn):
    x = normal(41, 37) / 3
    graph = traced_graph(fn, x)
    products = [node for node in graph.walk() if node.op.name == "matmul"]
    assert len(products) == 1 and products[0] in graph.nodes
    check_slope(fn, x)


def test_the_unused_half_of_a_whole_product_may_be_infinite():
    def f(x, y):
        c = np.zeros((40, 40))
        for i in range(40):
            c[i, : i + 1] = np.exp(x[i]) @ y[: i + 1].T
        return np.sum(c[:39] ** 2)

    x, y = normal(40, 33), normal(40, 33, seed=1)
    y[39] = np.inf
    with np.errstate(all="ignore"):
        check(nt.value_and_grad(f, (0, 1)), x, y, configurations=[{}])
        assert np.isfinite(nt.trace(nt.grad(f))(x, y)).all()


def hessenberg(a):
    a = a.copy()
    for k in range(len(a) - 2):
        v = a[k + 1 :, k] / np.sqrt(a[k + 1 :, k] @ a[k + 1 :, k])
        a[k + 1 :, k:] -= 2 * np.outer(v, v @ a[k + 1 :, k:])
        a[:, k + 1 :] -= 2 * np.outer(a[:, k + 1 :] @ v, v)
    return np.sum(np.sin(a))


def two_halves(a):
    a, half = a.copy(), len(a) // 2
    for _ in range(30):
        a[:half] = np.sin(a[:half])
        a[half:] += a.mean(0) / 10
    return a.sum()


@pytest.mark.parametrize("fn", [hessenberg, two_halves])
def test_to_save_a_block_that_is_then_overwritten_copies_no_more_than_that_block(fn):
    a = matrix(24)
    graph = nt.inspect(nt.grad(fn), backend="numpy")(a)["explicit_copies"].graph
    forward = next(node for node in graph.nodes if node.op.name == "scan").attrs["body"]
    assert a.shape not in [x.result.type.shape for x in forward.nodes if x.op.name == "copy"]
    check_slope(fn, a)


@pytest.mark.parametrize("lag", [0, 1])
def test_what_a_step_writes_for_good_is_not_saved_again(lag):
    def states(w, h):
        h = h.copy()
        for t in range(1, len(h)):
            h[t] = np.exp(w @ h[t - 1] / 9)
            if lag:
                h[t - 1] *= 0.5
        return np.sum(h)

    w, h = matrix(16), normal(200, 16)
    saved = nt.inspect(states, wrt=(0, 1), backend="numpy")(w, h).saved_bytes
    assert (saved < 1.5 * h.nbytes) == (not lag)
    check_slope(states, w, h)
