"""A write that overlaps what it reads gives, to the bit, what NumPy's temporary gives."""

import numpy as np
import pytest
from support import check_gradient, normal

import nbtrace as nt
from nbtrace.ir import loops

STEPS = 20


def ahead(v):
    for n in range(STEPS, len(v)):
        v[:n] = np.maximum(0.5 * v[:n] + 0.5 * v[1 : n + 1], -1)


def behind(v):
    for k in range(1, len(v) - STEPS):
        v[k:] = 0.5 * (v[k:] - v[:-k])


def shifted(v):
    for k in range(1, len(v) - STEPS):
        v[k:] = v[k - 1 : -1]


def backwards(v):
    for n in range(STEPS, len(v)):
        v[n:0:-1] = 0.5 * v[n - 1 :: -1]


def both_sides(v):
    for n in range(STEPS, len(v)):
        v[1:n] = np.tanh(0.5 * v[: n - 1] + 0.25 * v[2 : n + 1])


def mirrored(v):
    for n in range(STEPS, len(v)):
        v[:n] -= 0.1 * v[:n][::-1]


DIRECTIONS = {
    ahead: loops.UPWARDS,
    behind: loops.DOWNWARDS,
    shifted: loops.DOWNWARDS,
    backwards: loops.UPWARDS,
    both_sides: None,
    mirrored: None,
}


def nodes(fn, op, *args):
    return [node for node in nt.inspect(fn)(*args)["lower"].graph.walk() if node.op is op]


def assert_as_numpy(fn, *args):
    got, expected = ([x.copy() for x in args] for _ in range(2))
    nt.trace(fn)(*got), fn(*expected)
    np.testing.assert_allclose(got[0], expected[0], rtol=1e-13 * (fn is both_sides), atol=0)


@pytest.mark.parametrize("kernel", DIRECTIONS)
def test_a_temporary_is_needed_only_if_neither_direction_will_do(kernel):
    v, way = normal(131), DIRECTIONS[kernel]
    directions = [x.attrs.get("direction") for x in nodes(kernel, loops.for_, v)]
    temporaries = [x for x in nodes(kernel, loops.alloc, v) if x.result.type.size != 1]
    assert ([*filter(None, directions)], len(temporaries)) == (([way], 0) if way else ([], 1))
    assert_as_numpy(kernel, v)


@pytest.mark.slow
@pytest.mark.parametrize("kernel", DIRECTIONS)
def test_single_precision_rows_and_gradients(kernel):
    def loss(v):
        kernel(own := v.copy())
        return np.sum(np.sin(own))

    assert_as_numpy(kernel, normal(70, 3))
    if kernel is not both_sides:
        assert_as_numpy(kernel, normal(150, dtype="f4"))
    check_gradient(loss, normal(60))


@pytest.mark.parametrize("columns", [2, 9, 33, 100])
def test_rows_keep_their_threads_while_each_runs_in_order(columns):
    def f(a):
        a[:, 1:] -= a[:, :-1]

    assert_as_numpy(f, normal(1000, columns))


def test_two_writes_that_need_opposite_directions():
    def f(a, b):
        total = a[1:] + b[:-1]
        a[:-1], b[1:] = total, 2 * total
        a += b

    assert_as_numpy(f, normal(100), normal(100, seed=1))


def test_an_offset_that_is_data():
    def f(best, weights):
        for w in weights:
            best[w:] = np.maximum(best[w:], best[: len(best) - w] + 0.3)

    assert_as_numpy(f, normal(150), np.arange(1, 41) ** 2 % 97)


def test_an_element_that_is_kept_across_a_write_is_not_spread_first():
    def f(a):
        for i in range(1, len(a)):
            factor = a[i, 0]
            a[i, 0] = 0
            a[i] -= factor * a[i - 1] / 4

    a = normal(40, 50)
    assert {x.result.type.size for x in nodes(f, loops.alloc, a)} <= {1}
    assert_as_numpy(f, a)


def test_writes_after_an_assignment_to_all_of_an_argument_need_no_other_memory():
    def f(b):
        b += 3
        for i in range(1, len(b)):
            b[i] -= 1 / b[i - 1]

    def with_old_values(b):
        old = b.copy()
        f(b)
        b[0] = np.sum(old * b > 1)

    b = normal(500)
    assert {x.result.type.size for x in nodes(f, loops.alloc, b)} == {1}
    assert_as_numpy(f, b)
    assert_as_numpy(with_old_values, b)


def test_a_block_that_moves_along_both_axes():
    def f(a):
        for t in range(STEPS):
            a[3 : -t - 1, 1 : 45 - t] -= 0.3 * a[2 : -t - 2, 3 : 47 - t]

    assert_as_numpy(f, normal(40, 48))
