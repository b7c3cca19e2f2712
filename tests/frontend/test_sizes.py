"""Symbolic sizes: one program for many shapes, and another wherever the code tells them apart."""

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt


def compiles(fn, shapes, **options):
    """Check the function at each list of shapes, and count the programs that it took."""
    traced = nt.trace(fn, **{"dynamic": True, **options})
    for call in shapes:
        args = [normal(*shape, seed=seed) for seed, shape in enumerate(call)]
        assert_same(traced(*args), fn(*args))
    return traced.stats.compiles


def lengths(*sizes):
    return [[(size,)] for size in sizes]


def test_by_default_an_axis_becomes_symbolic_once_it_has_changed():
    shapes = [[(n, 3)] for n in range(5, 25)]
    assert compiles(lambda x: x.mean(0), shapes, dynamic=None) == 2
    assert compiles(lambda x: x.mean(0), shapes[:4], dynamic=False) == 4


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: np.concatenate([x[::2], x[::-3], np.roll(x, 2)]),
        lambda x: x[: x.shape[0] // 2].sum() / x.size + np.sqrt(x.shape[0]) + x.shape[0] ** -0.5,
        lambda x: (x[:, None] * x[1:]).reshape(x.shape[0] - 1, -1) @ x,
        lambda x: np.lib.stride_tricks.sliding_window_view(x, 3).max(1),
        lambda x: (x[-1], x[[0, -2]], x.argmax(), np.cumsum(x), x.shape, np.zeros_like(x)),
        nt.grad(lambda x: np.sum(x[2:] * x[:-2]) + np.prod(x[:3]) + np.std(x[::2])),
    ],
)
def test_one_program_serves_every_length(fn):
    assert compiles(fn, lengths(20, 7, 8, 9, 64, 1001)) == 1


def test_a_large_call_after_a_small_one_uses_tasks_scratch_and_products():
    def f(x, w):
        h = np.exp(x @ w / 30)
        return (h / h.sum(1, keepdims=True)).sum(0), h.T @ x

    shapes = [[(m, k), (k, n)] for m, k, n in [(2, 3, 4), (700, 300, 530), (5000, 2, 3), (2, 2, 2)]]
    assert compiles(f, shapes) == 1


def test_sizes_zero_and_one_are_static():
    assert compiles(np.add, [[(5,), (5,)], [(1,), (5,)], [(6,), (6,)], [(0,), (1,)]]) == 3


def test_a_derived_size_may_be_zero_or_one_at_run_time():
    def f(x):
        inner = x[1:-1]
        return inner.sum(0), inner.T @ inner, np.roll(x, 1, 0)[2:]

    compiles(f, [[(n, 9)] for n in (12, 3, 2)])


def test_a_branch_on_a_size_is_guarded():
    assert compiles(lambda x: x * 2 if x.shape[0] > 10 else -x, lengths(5, 10, 11, 30, 4)) == 2
    assert compiles(lambda x: x[:10], lengths(5, 7, 11, 30, 10)) == 2


def test_sizes_that_must_agree_become_one():
    assert compiles(lambda x, y: x[1:] + y, [[(6,), (5,)], [(9,), (8,)]]) == 1
    assert compiles(lambda x: x @ np.ones((4, 2)), [[(6, 4)], [(9, 4)]]) == 1
    f = nt.trace(lambda x, y: x + y, dynamic=True)
    f(np.ones(4), np.ones(4))
    with pytest.raises(ValueError, match=r"shapes \(4,\) \(5,\)"):
        f(np.ones(4), np.ones(5))


def test_code_that_needs_an_int_gets_a_program_per_size():
    assert compiles(lambda x: x / len(list(x)), lengths(5, 6, 5)) == 2
    assert compiles(lambda x: x * x.shape[0].bit_length(), lengths(5, 9)) == 2
