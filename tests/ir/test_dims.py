import itertools

import pytest

from nbtrace.ir import dims, guards

n, m = dims.symbol("n", 2), dims.symbol("m", 2)
N, M = dims.variable(n), dims.variable(m)

FORMULAS = [
    lambda n, m: (n + 1) * (m - 2) - n * m,
    lambda n, m: (3 * n + m - 7) // 3,
    lambda n, m: (n * m + 5) // m,
    lambda n, m: (n - 2 * m) % 4,
    lambda n, m: (n * n - m) % (m + 1),
    lambda n, m: 100 // n + 100 % m,
    lambda n, m: (n // 2) // 3 * m,
]


@pytest.mark.parametrize("formula", FORMULAS)
def test_arithmetic_and_bounds_agree_with_python_ints(formula):
    expression = formula(n, m)
    bound = dims.lower_bound(expression)
    for a, b in itertools.product(range(2, 14), repeat=2):
        assert dims.evaluate(expression, {N: a, M: b}) == formula(a, b)
        assert dims.substitute(dims.substitute(expression, {N: a}), {M: b}) == formula(a, b)
        assert bound is None or bound <= formula(a, b)


def test_equal_polynomials_are_equal_and_constants_are_ints():
    assert (n + m) * (n - m) == n * n - m * m
    assert hash(n * m) == hash(m * n)
    assert (n + 3) - n == 3
    assert (4 * n * m) // (2 * m) == 2 * n
    assert repr(2 * n * m - n + 1) == "-n+2*n*m+1"


def test_an_unravelled_index_cancels_in_its_address():
    i, shape = dims.symbol("i"), (n, 5, m + 1)
    assert dims.flat_index(dims.unravel(i, shape), shape) == i


def test_stride_needs_a_linear_dependence():
    assert dims.stride(n * m + 3 * n + m, N) == m + 3
    assert dims.stride(m, N) == 0
    assert dims.stride(n * n, N) is None
    assert dims.stride(n // 2, N) is None


def test_a_guard_is_recorded_only_for_what_is_not_evident():
    with guards.assuming({N: 10, M: 4}) as assumptions:
        assert guards.at_least(n, 1) and not guards.equal(n, 1)
        assert not assumptions.guards
        assert not guards.at_least(m, n)
    (guard,) = assumptions.guards
    assert [guard.test({N: size, M: 7}) for size in (6, 7, 8)] == [False, False, True]


def test_an_equality_that_happens_to_hold_removes_a_symbol():
    with guards.assuming({N: 10, M: 9}), pytest.raises(guards.Restart) as restart:
        guards.equal(n - 1, m)
    assert restart.value.replacements == {M: n - 1}
