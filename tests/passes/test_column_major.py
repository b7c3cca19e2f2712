"""Arrays whose columns a loop walks are stored the other way round, and give the same results."""

import numpy as np
import pytest
from support import assert_ir, check, check_gradient, normal, traced_graph

import nbtrace as nt
from nbtrace.passes.column_major import column_major


def filter_(x):
    y = np.zeros_like(x)
    for j in range(1, x.shape[-1]):
        y[..., j] = x[..., j] + 0.5 * y[..., j - 1]
    return y


def there_and_back(x):
    y = filter_(x)
    for j in range(x.shape[-1] - 2, -1, -1):
        y[..., j] -= 0.3 * y[..., j + 1] * x[..., j]
    return y[1:] * x[1:]


def until_small(x):
    y = x.copy()
    while np.abs(y[0, 0]) > 0.01:
        for j in range(1, x.shape[-1]):
            y[..., j] = 0.5 * (y[..., j] + y[..., j - 1])
            if y[..., j].max() > 1:
                y[..., j] /= 2
        y[..., 0] *= 0.5
    return y


def by_rows(y):
    for i in range(1, len(y)):
        y[i] += 0.5 * y[i - 1]
    return y


def one_column_a_step(x):
    for j in range(x.shape[1]):
        x = np.sin(x)
        x[:, j] *= 2
    return x


def a_few_columns(x):
    total = x[:, 0]
    for j in range(20):
        total = np.sin(total) + x[:, j]
    return total


def is_turned(fn, *args, **options):
    return bool(nt.inspect(fn, backend="numpy", **options)(*args)["column_major"].diff())


def test_before_and_after():
    def f(x):
        total = np.zeros(32)
        for j in range(40):
            total = np.sin(total) * x[:, j]
        return total

    assert_ir(
        column_major(traced_graph(f, normal(32, 40))),
        """
        graph f(%x: f64[32,40]) {
          %0: f64[32] = full 0.0
          %1: i64[] = full 0
          %2: f64[40,32] = transpose %x axes=(1,0)
          %3: f64[40,32] = copy %2
          %4: f64[32], %5: i64[] = scan %0, %1, %3 index=t carries=2 slices=0 length=40 reverse=False f(%6: f64[32], %7: i64[], %8: f64[40,32]) {
            %9: f64[32] = sin %6
            %10: f64[1,32] = slice %8 starts=(t,0) steps=(1,1)
            %11: f64[32,1] = transpose %10 axes=(1,0)
            %12: f64[32] = reshape %11
            %13: f64[32] = multiply %9, %12
            %14: i64[] = size t
            return %13, %14
          }
          return %4
        }
        """,  # noqa: E501
    )


def row_by_row(x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        for j in range(x.shape[1]):
            y[i] = np.sin(y[i]) + x[i, j]
    return y


@pytest.mark.parametrize("fn", [filter_, there_and_back, until_small, row_by_row])
def test_sweeps_over_columns(fn):
    assert is_turned(fn, normal(37, 41))
    check(fn, normal(37, 41))


@pytest.mark.slow
@pytest.mark.parametrize("fn", [filter_, there_and_back])
@pytest.mark.parametrize("shape", [(37, 41), (5, 9, 31)], ids=str)
def test_gradients(fn, shape):
    def loss(x):
        return np.sum(np.sin(fn(x)))

    assert is_turned(nt.grad(loss), normal(*shape))
    check_gradient(loss, normal(*shape))


@pytest.mark.parametrize("fn", [by_rows, one_column_a_step, a_few_columns])
def test_nothing_is_transposed_that_would_not_repay_it(fn):
    assert not is_turned(fn, normal(50, 200))


def test_sizes_that_only_a_call_knows_give_no_reason_to_transpose():
    def f(x, count):
        total = x[:, 0]
        for j in range(count):
            total = np.sin(total) + x[:, j]
        return total

    assert not is_turned(f, normal(50, 200), np.int64(200))


def test_an_argument_is_written_only_where_the_function_writes():
    def f(a):
        for k in range(len(a)):
            for j in range(k + 1, len(a)):
                a[j:, j] -= a[j:, k] * (a[j, k] / 100)

    got, expected = normal(100, 100), normal(100, 100)
    assert is_turned(f, got)
    nt.trace(f)(got), f(expected)
    np.testing.assert_array_equal(got, expected)
