"""Formulas of transposed arrays are computed in the order of memory."""

import itertools

import numpy as np
import pytest
from support import assert_ir, check, check_gradient, normal, traced_graph

import nbtrace as nt
from nbtrace.passes.axis_order import axis_order
from nbtrace.passes.dead_data import dead_data


def transposes(fn, *args):
    """How many are read by anything but a product, which takes either order."""
    graph = dead_data(nt.inspect(fn)(*args)["axis_order"].graph)
    read = {x for node in graph.nodes if node.op.name != "matmul" for x in node.operands}
    return sum(x.node.op.name == "transpose" for x in {*read, *graph.outputs} if x.node)


def test_the_transposes_around_a_formula_cancel():
    graph = traced_graph(lambda a, v: (np.exp(a.T) / v).T, normal(2, 3), normal(2))
    assert_ir(
        dead_data(axis_order(graph)),
        """
        graph f(%a: f64[2,3], %v: f64[2]) {
          %0: f64[2,3] = exp %a
          %1: f64[2,1] = reshape %v
          %2: f64[2,3] = broadcast %1
          %3: f64[2,3] = divide %0, %2
          return %3
        }
        """,
    )


def softmax(x):
    e = np.exp(x.T - x.max(1))
    return (e / e.sum(0)).T


def balanced(x):
    p = np.exp(x)
    for _ in range(3):
        p = (p.T / p.sum(1)).T
        p = p / p.sum(0)
    return p


def rank_one_step(x):
    return (x.T - np.outer(x[0], x[:, 0])).T


def differences(x):
    u = x.T
    return (np.concatenate([u[:1], u[1:] - u[:-1]]) * np.roll(u, 2, 0)[::-1]).T


@pytest.mark.parametrize("fn", [softmax, balanced, rank_one_step, differences])
def test_a_transpose_that_serves_only_to_broadcast_costs_nothing(fn):
    def loss(x):
        return np.sum(np.sin(fn(x)))

    assert not transposes(nt.value_and_grad(loss), normal(9, 20))
    check_gradient(loss, normal(9, 20))


def test_a_formula_keeps_the_order_of_most_of_its_arrays():
    def one(a, b, c):
        return a.T * b + c

    def two(a, b, c):
        return np.sum(a.T * b.T + c, 0)

    wide, tall = normal(9, 20), normal(20, 9, seed=1)
    assert transposes(one, wide, tall, tall * 2) == transposes(two, wide, wide * 2, tall) == 1
    check(one, wide, tall, tall * 2)
    check(two, wide, wide * 2, tall)


@pytest.mark.parametrize("order", [*itertools.permutations(range(3))], ids=str)
@pytest.mark.parametrize("axes", [0, 2, (0, 1)], ids=str)
def test_reductions_and_broadcasts_follow_any_order_of_axes(order, axes):
    def loss(x, table):
        t = x.transpose(order)
        t = np.tanh(t * table - t.max(axes, keepdims=True))
        return np.sum(np.cumsum(np.prod(t + 2, axes), 0) * np.min(t[..., ::-1], axes))

    x = normal(4, 4, 4)  # equal sizes, so that a wrong order gives no error in the shapes
    check_gradient(loss, x, normal(4, 1, 4, seed=1))
