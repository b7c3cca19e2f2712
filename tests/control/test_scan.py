import numpy as np
import pytest
from support import assert_same, check, check_gradient, normal

import nbtrace as nt


@pytest.mark.parametrize("reverse", [False, True])
def test_eager_and_compiled_match_a_cumulative_sum(reverse):
    x, flip = normal(9, 20), slice(None, None, -1 if reverse else 1)

    def f(x):
        return nt.scan(lambda c, row: (c + row, c + row), np.zeros(20), x, reverse=reverse)

    assert_same(f(x), (x.sum(0), np.cumsum(x[flip], 0)[flip]))
    check(f, x)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("width", [2, 19])
@pytest.mark.parametrize("length", [0, 1, 4, 5])
def test_a_recurrent_network_to_second_order(length, width):
    def loss(w, h, xs):
        def step(carry, x):
            h = np.tanh(carry["h"] @ w + x * np.exp(w[0]))
            return {"count": carry["count"] + 1, "h": h}, (h.max(), None)

        carry, (tops, _) = nt.scan(step, {"h": h, "count": 0}, xs)
        return np.sum(carry["h"] ** 2) * (1 + carry["count"]) + np.sum(tops)

    args = normal(width, width) / 3, normal(6, width), normal(length, 6, width)
    check_gradient(loss, *args)
    nt.check_grads(nt.trace(loss), args, order=2)


def test_carries_that_swap_repeat_pass_through_and_start_without_a_gradient():
    def loss(x):
        def step(carry, _):
            a, b, c, d, same = carry
            return (b, np.sin(a * same), a, c[::-1], same), d

        zeros = np.zeros(x.shape)
        (*_, d, _), ds = nt.scan(step, (x, x, zeros, zeros, x), length=7)
        return np.sum(d * x) + np.sum(ds**2)

    for width in (3, 30):
        check_gradient(loss, normal(width))


def test_nested_loops():
    def loss(w, xs):
        def outer(c, row):
            c, ys = nt.scan(lambda c, x: (np.sin(c * w + x), c), c, row, reverse=True)
            return c, ys.sum()

        return nt.scan(outer, w, xs)[1].sum()

    check_gradient(loss, normal(3), normal(4, 5))
    nt.check_grads(nt.trace(loss), (normal(3), normal(4, 5)), order=2)


def test_indexing_in_a_loop_is_differentiated_and_checked():
    def loss(table, indices):
        return nt.scan(lambda c, i: (c * 0.5 + table[i].sum() ** 2, None), 0.0, indices)[0]

    table = normal(6, 9)
    check_gradient(loss, table, np.array([1, 5, -1, 0]))
    unused = nt.trace(lambda table, indices: [loss(table, indices), table[0]][1])
    with pytest.raises(IndexError, match="index 6 is out of bounds"):
        unused(table, np.array([1, 6]))


@pytest.mark.parametrize("init", [0, 0.0, False])
def test_a_python_number_takes_the_steps_type(init):
    check(lambda x: nt.scan(lambda c, v: (c + v, c), init, x), normal(5, dtype="f4"))


def test_a_step_may_write_to_its_carry_and_return_it_in_another_order():
    def f(x):
        def step(carry, row):
            carry["a"] += row
            return {"b": next(iter(carry.values())), "a": carry["a"] * 2}, carry["a"]

        return nt.scan(step, {"a": x[0], "b": x[1]}, x), x

    check(f, normal(4, 3))


def test_a_step_draws_anew_but_cannot_count_in_python():
    def noisy(x):
        rng = np.random.default_rng(0)
        return nt.scan(lambda c, v: (c + v * rng.random(), c), 0.0, x)

    def counting(x):
        count = [0]
        return nt.scan(lambda c, v: (c, count.__setitem__(0, count[0] + 1)), None, x)

    check(noisy, normal(5))
    with pytest.raises(nt.TraceError, match=r"stores to `count\[0\]`"):
        nt.trace(counting)(normal(5))
    with pytest.raises(nt.TraceError, match="outgrows 64 bits"):
        nt.trace(lambda: nt.scan(lambda c, _: (c * 10, None), 1, length=25))()


def test_the_program_does_not_grow_with_the_length():
    gradient = nt.grad(lambda x: nt.scan(lambda c, v: (np.sin(c + v), None), 0.0, x)[0])
    short, long = (nt.inspect(gradient)(np.ones(n)).stages[-1].graph for n in (100, 100_000))
    assert len([*short.walk()]) == len([*long.walk()])


def test_one_program_serves_all_lengths():
    gradient = nt.grad(lambda x: nt.scan(lambda c, v: (np.sin(c + v), c), x[0], x)[1].sum())
    compiled = nt.trace(gradient, dynamic=True)
    for x in (normal(5, 7), normal(8, 30)):
        assert_same(compiled(x), gradient(x))
    assert compiled.stats.compiles == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nt.scan(lambda c, v: (c[1:], v), x, x), nt.TraceError, r"\(3,\) into .*\(2,\)"),
        (lambda x: nt.scan(lambda c, v: (c + x, v), 0.0, x), nt.TraceError, r"\(\) into"),
        (lambda x: nt.scan(lambda c, v: (c > 0, v), x, x), nt.TraceError, "into bool"),
        (lambda x: nt.scan(lambda c, v: ((c, c), v), x, x), nt.TraceError, "structure"),
        (lambda x: nt.scan(lambda c, v: c, x, x), TypeError, "pair"),
        (lambda x: nt.scan(lambda c, v: (c, v), x, x, length=4), ValueError, r"\[3, 4\]"),
        (lambda x: nt.scan(lambda c, v: (c, v), x), ValueError, "`xs` or `length`"),
        (lambda x: nt.scan(lambda c, v: (c, v), x, x[0]), ValueError, "with an axis"),
    ],
)
def test_bad_loops(call, error, message):
    with pytest.raises(error, match=rf"test_scan.py:\d+: .*{message}"):
        nt.trace(call)(np.ones(3))
