"""`cond`, `while_loop` and `fori_loop` against Python's own, and under every transform."""

import numpy as np
import pytest
from support import assert_same, check, check_forward_mode, check_gradient, normal

import nbtrace as nt


class Python:
    """The same control flow, with nothing of nbtrace in it."""

    @staticmethod
    def cond(pred, if_true, if_false, *operands):
        return (if_true if pred else if_false)(*operands)

    @staticmethod
    def while_loop(test, body, carry):
        while test(carry):
            carry = body(carry)
        return carry

    @staticmethod
    def fori_loop(lo, hi, body, carry):
        for i in range(lo, hi):
            carry = body(i, carry)
        return carry


def branch(flow, x, w):
    return flow.cond(x.sum() > 0, lambda a: np.sin(a * w), lambda a: np.exp(a) * w.sum(), x)


def branch_with_an_undefined_side(flow, x, w):
    total = x.sum()
    return flow.cond(total > 0, lambda: np.sqrt(total) * w, lambda: np.log(-total) + w * w)


def branch_of_containers_and_numbers(flow, x, w):
    first, second = lambda d: {"a": d["x"] * w, "b": 2}, lambda d: {"b": w[0], "a": d["x"]}
    both = flow.cond(x[0] > 0, first, second, {"x": x})
    return both["a"] * both["b"]


def newton(flow, x, w):
    target = 1 + x * x + w * w
    return flow.while_loop(
        lambda y: np.max(abs(y * y - target)) > 1e-3, lambda y: (y + target / y) / 2, target
    )


def counted(flow, x, w):
    return flow.fori_loop(1, 4, lambda i, y: np.tanh(y * w[i] + x / i), x)


def counted_at_run_time(flow, x, w):
    return flow.fori_loop((x[0] > 0) * 1, (x > 0).sum(), lambda i, y: np.sin(y + w[i]) * w, x)


def nested(flow, x, w):
    def halve(carry):
        size, y = carry
        y = flow.cond(y[0] > 0, lambda: np.cos(y * w), lambda: counted(flow, y, w))
        return size / 2, y

    def outer(i, y):
        return flow.while_loop(lambda carry: carry[0] > 0.3, halve, (abs(x[i]) + 0.5, y))[1] + x

    return flow.fori_loop(0, 2, outer, x)


def loop_in_a_loop_in_a_branch(flow, x, w):
    def outer(carry):
        return carry[0] + 1, newton(flow, carry[1], w) / 2

    def loop():
        return flow.while_loop(lambda carry: carry[0] < 2, outer, (x[1], x))[1]

    return flow.cond(x[0] > 0, loop, lambda: x * w)


def writing(flow, x, w):
    def body(carry):
        i, a = carry
        a[i] = a[i - 1] * w[i] + np.sin(a[i])
        return i + 2, a

    return flow.while_loop(lambda carry: carry[0] < len(x), body, ((x[0] > 0) * 1, x * 1))[1]


PROGRAMS = [
    branch,
    branch_with_an_undefined_side,
    branch_of_containers_and_numbers,
    newton,
    counted,
    counted_at_run_time,
    nested,
    loop_in_a_loop_in_a_branch,
    writing,
]
XS, W = np.stack([normal(17), -normal(17)]), normal(17, seed=1)


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("program", PROGRAMS)
def test_values_and_both_modes_to_second_order(program):
    def f(x, w):
        return program(nt, x, w)

    traced = nt.trace(f)
    for x in XS:
        expected = program(Python, x, W)
        assert_same((f(x, W), traced(x, W)), (expected, expected))
        nt.check_grads(traced, (x, W), order=2)
        check_forward_mode(traced, (x, W))
    assert traced.stats.traces == 1
    check_gradient(lambda x, w: np.sum(f(x, w) ** 2), XS[0], W)
    check_forward_mode(f, (XS[0], W))
    check(lambda x, w: nt.jvp(f, (x, w), (w, x)), XS[1], W, configurations=[{}, {"dynamic": True}])


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("program", PROGRAMS)
@pytest.mark.parametrize("axes", [(0, None), (None, 0), (0, 0)], ids=str)
def test_under_vmap_each_entry_takes_its_own_path(program, axes):
    def loss(x, w):
        return np.sum(program(nt, x, w) ** 2)

    args = [XS[::-1] if i else XS for i in range(2)]
    entries = [
        [a[n if axis == 0 else 0] for a, axis in zip(args, axes, strict=True)] for n in (0, 1)
    ]
    args = [a if axis == 0 else a[0] for a, axis in zip(args, axes, strict=True)]
    gradients = np.stack([nt.grad(loss, (0, 1))(*entry) for entry in entries], 1)
    values = np.array([np.sum(program(Python, *entry) ** 2) for entry in entries])
    inside = nt.vmap(nt.value_and_grad(loss, (0, 1)), axes)
    assert_same(inside(*args), (values, tuple(gradients)))
    assert_same(nt.trace(inside)(*args), (values, tuple(gradients)))
    outside = nt.trace(nt.grad(lambda x, w: nt.vmap(loss, axes)(x, w).sum(), (0, 1)))
    totals = (g if axis == 0 else g.sum(0) for g, axis in zip(gradients, axes, strict=True))
    assert_same(outside(*args), tuple(totals))


def test_results_and_rows_are_copies_eagerly_as_when_compiled():
    def overwrite(carry, row):
        row[0] = 7
        return carry, row

    def f(x):
        chosen = nt.cond(x[0, 0] > 0, lambda: x, lambda: x)
        first, second = nt.fori_loop(0, 2, lambda i, both: (both[0], both[0]), (x, x))
        chosen[0] = first[0] = 9
        return x * 1, second, nt.scan(overwrite, 0.0, x)[1][:, 1:]

    for run in (f, nt.trace(f)):
        assert_same(run(np.ones((2, 2))), (np.ones((2, 2)), np.ones((2, 2)), np.ones((2, 1))))


def test_the_gradient_of_a_while_loop_that_indexes_a_long_array():
    check_gradient(lambda x, w: np.sum(writing(nt, x, w) * w), normal(64), normal(64, seed=1))


def test_only_the_branch_that_is_taken_runs(capsys):
    def f(x, i):
        def taken():
            nt.debug_print("at {}", i)
            return x[i]

        return nt.cond(i < len(x), taken, lambda: -1.0)

    x = np.arange(3.0)
    assert_same(nt.trace(nt.vmap(f, (None, 0)))(x, np.array([7, 2])), np.array([-1.0, 2]))
    assert_same(nt.trace(f)(x, np.int64(3)), np.float64(-1))
    assert capsys.readouterr().out == "at 2\n"


def test_a_long_loop_compiles_as_one_and_its_count_may_change():
    @nt.trace
    @nt.value_and_grad
    def f(rate, steps):
        return nt.fori_loop(0, steps, lambda i, y: y * rate, 1.0)

    for steps in (0, 7, 100_000, 3):
        value, slope = f(1.00001, np.int64(steps))
        np.testing.assert_allclose(
            [value, slope], [1.00001**steps, steps * 1.00001 ** (steps - 1)], rtol=1e-9
        )
    assert f.stats.compiles == 1


def test_an_error_in_a_loop_stops_it_and_the_next_call_works():
    @nt.trace
    def follow(links):
        return nt.while_loop(lambda at: links[at] != at, lambda at: links[at], np.int64(0))

    with pytest.raises(IndexError, match=r"test_branches_and_loops.py:\d+"):
        follow(np.array([2, 1, 5]))
    assert follow(np.array([2, 1, 1])) == 1


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("f", "error", "message"),
    [
        (lambda x: nt.cond(x > 0, np.sin, np.cos, x), TypeError, "must be a scalar"),
        (lambda x: nt.cond(x[0] > 0, np.sum, np.cos, x), nt.TraceError, "one branch"),
        (lambda x: nt.cond(x[0] > 0, np.isnan, np.cos, x), nt.TraceError, "one branch"),
        (lambda x: nt.cond(x[0] > 0, np.modf, np.cos, x), nt.TraceError, "different structures"),
        (lambda x: nt.cond(x[0] > 0, lambda: x.fill(1), lambda: None), nt.TraceError, "outer"),
        (lambda x: nt.while_loop(np.any, lambda y: y[1:], x), nt.TraceError, "turns a carry"),
        (lambda x: nt.fori_loop(0, x[0], lambda i, y: y, x), TypeError, "must be integers"),
    ],
)
def test_misuse_names_the_line(f, error, message):
    with pytest.raises(error, match=rf"test_branches_and_loops.py:\d+.*{message}"):
        nt.trace(f)(np.ones(3))
