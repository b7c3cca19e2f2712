"""A maximum that only keeps a formula in range gets no derivative, and any other keeps its own."""

import numpy as np
import pytest
from support import check_gradient, normal

import nbtrace as nt

WEIGHTS = normal(6, 6, seed=1)


def top(x, axis=1):
    return x.max(axis, keepdims=True)


def softmax(x, axis=1):
    e = np.exp(x - top(x))
    return e / e.sum(axis, keepdims=True)


def log_sum(x, shift, scale=1.0):
    return np.log(np.exp(scale * (x - shift)).mean(1, keepdims=True))


def with_both(formula):
    return lambda x: formula(x, top(x))


IDLE = {
    "logsumexp": with_both(lambda x, m: log_sum(x, m)[:, 0] + m[..., 0]),
    "soft minimum": lambda x: log_sum(x, m := x.min(1)[:, None], -4.0) / -4 + m,
    "subtracted": with_both(lambda x, m: x - (m + log_sum(x, m))),
    "of everything": lambda x: np.log(np.sum(WEIGHTS**2 * np.exp(x - (m := x.max())))) + m,
    "transposed": lambda x: np.log(np.exp(x.T - (m := x.max(1))).sum(0)) + m,
    "two terms": with_both(lambda x, m: np.log(np.exp(-m) + np.exp(x - m)) + m),
}

FELT = {
    "softmax": softmax,
    "log softmax": with_both(lambda x, m: (x - m) - log_sum(x, m)),
    "alone": top,
    "not added back": with_both(log_sum),
    "added back twice": with_both(lambda x, m: log_sum(x, m) + 2 * m),
    "with an epsilon": with_both(lambda x, m: (e := np.exp(x - m)) / (top(e) + 0.1)),
    "one more term": with_both(lambda x, m: (e := np.exp(x - m)) / (1 + e.sum(1)[:, None])),
    "summed across its rows": lambda x: softmax(x, axis=0),
    "added to other rows": with_both(lambda x, m: log_sum(x, m) + m[::-1]),
    "added to the columns": with_both(lambda x, m: log_sum(x, m) + m.T),
    "scaled by an array": with_both(lambda x, m: log_sum(x, m, WEIGHTS) + m),
    "also used": with_both(lambda x, m: log_sum(x, m) + m + np.sin(m)),
    "summed": with_both(lambda x, m: (x - m).sum(1, keepdims=True) + m),
}


@pytest.mark.parametrize("name", [*IDLE, *FELT])
def test_only_an_idle_maximum_loses_its_derivative(name):
    def loss(x):
        return np.sum(np.sin((IDLE | FELT)[name](x) * WEIGHTS))

    x = normal(6, 6)
    graph = nt.inspect(nt.grad(loss), backend="numpy")(x)["dead_data"].graph
    assert any(node.op.name == "cast" for node in graph.walk()) == (name in FELT)  # of the winners
    check_gradient(loss, x)


def test_a_maximum_that_is_returned_keeps_its_derivative():
    def pulled(x):
        _, pull = nt.vjp(lambda x: (log_sum(x, m := top(x)) + m, m), x)
        return pull((np.zeros((6, 1)), np.ones((6, 1))))[0]

    x = normal(6, 6)
    np.testing.assert_array_equal(nt.trace(pulled)(x), x == top(x))


def test_the_curvature_of_a_logsumexp_at_a_tie():
    x = np.array([[0.5, 2.0, 2.0, -np.inf]])
    p = np.exp(x[0]) / np.exp(x).sum()
    hessian = nt.trace(nt.hessian(lambda x: np.sum(IDLE["logsumexp"](x))))(x)
    np.testing.assert_allclose(hessian.reshape(4, 4), np.diag(p) - np.outer(p, p), atol=1e-15)


def test_the_winner_of_a_softmax_keeps_the_digits_of_its_slope():
    gradient = nt.trace(nt.grad(lambda x: softmax(x)[0, 0]))(np.array([[0.0, -80]]))
    np.testing.assert_allclose(gradient, [[np.exp(-80), -np.exp(-80)]], 1e-13)
