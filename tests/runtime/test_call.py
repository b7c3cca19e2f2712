"""A compiled function as one entry on an eager tape."""

import numpy as np
from support import assert_same, normal

import nbtrace as nt


def test_each_call_keeps_its_own_saved_values():
    part = nt.trace(lambda w, d: np.sum(w * w * d))

    def total(w):
        return 10 * part(w, np.array([1.0, 2.0])) + part(w, np.array([5.0, 7.0]))

    assert_same(nt.grad(total)(np.array([1.0, 3.0])), np.array([30.0, 162.0]))
    assert (part.stats.calls, part.stats.traces, part.stats.compiles) == (2, 1, 2)


def test_one_array_in_two_slots():
    part = nt.trace(lambda a, b: np.sum(a * a + 5 * b))
    v = np.array([1.0, -4.0])
    assert_same(nt.grad(lambda v: part(v, v))(v), np.array([7.0, -3.0]))
    assert_same(nt.grad(part, (0, 1))(v, 2 * v), (2 * v, np.full(2, 5.0)))


def test_second_order():
    part = nt.trace(lambda v: np.sum(v**3))
    inner = nt.grad(lambda v: part(v) + np.sum(v * v))
    assert_same(nt.grad(lambda v: inner(v).sum())(np.array([1.0, 2.0])), np.array([8.0, 14.0]))


def test_unused_and_integer_outputs_need_no_cotangent():
    part = nt.trace(lambda v: (v * v, np.sqrt(v), np.argmax(v)))
    assert_same(nt.grad(lambda v: part(v)[0].sum())(np.array([3.0, -1.0])), np.array([6.0, -2.0]))


def test_a_closure_over_the_differentiated_value_is_never_stale():
    def loss(w):
        return nt.trace(lambda x: np.sum(x * w * w))(np.ones(2))

    for w in (np.array([1.0, 2.0]), np.array([3.0, 5.0])):
        assert_same(nt.grad(loss)(w), 2 * w)


def test_symbolic_sizes_serve_the_forward_and_the_backward():
    part = nt.trace(lambda x: np.mean(np.exp(x[1:])), dynamic=True)
    for x in (normal(5), normal(50)):
        assert_same(nt.grad(part)(x), np.r_[0, np.exp(x[1:])] / (len(x) - 1))
    assert part.stats.compiles == 2


def test_a_pullback_made_eagerly_can_be_traced():
    x = normal(6)
    _, pullback = nt.vjp(nt.trace(np.sin, dynamic=True), x)
    assert_same(nt.trace(pullback)(2 * x), (2 * x * np.cos(x),))
