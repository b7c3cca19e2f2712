"""A gradient's constants and broadcast factors move out of its sums."""

import numpy as np
import pytest
from support import check_gradient, normal

import nbtrace as nt


def large_ops(loss, *args, stage):
    """Those of the backward that compute an array of the first argument's shape."""
    gradient = nt.grad(loss, tuple(range(1, len(args))))
    graph = nt.inspect(gradient)(*args)[stage].graph
    backward = (node for node in graph.nodes if node.is_backward and node.results)
    names = [node.op.name for node in backward if node.results[0].type.shape == args[0].shape]
    return sorted(name for name in names if name not in ("broadcast", "full"))


def test_a_scale_and_a_sign_are_applied_after_the_sum():
    def loss(x, centre, scale):
        return np.sum(np.exp(np.sin((x - centre) * scale)))

    args = normal(40, 9), normal(9, seed=1), normal(9, seed=2)
    before, after = (large_ops(loss, *args, stage=stage) for stage in ("winners", "factoring"))
    assert before == ["cos", "multiply", "multiply", "multiply", "negative"]
    assert after == ["cos", "multiply", "multiply"]
    check_gradient(loss, *args)


@pytest.mark.parametrize("axes", [0, 1, (0, 2), (0, 1, 2)], ids=str)
def test_the_gradient_of_a_normalisation_is_right_along_any_axes(axes):
    def loss(x, gain):
        centred = x - np.mean(x, axes, keepdims=True)
        spread = np.sqrt(np.mean(centred**2, axes, keepdims=True))
        return np.sum(np.sin(centred / spread * gain))

    check_gradient(loss, normal(7, 8, 6), normal(8, 1, seed=1))


def test_the_gradient_of_a_normalisation_down_columns_takes_two_sweeps():
    def loss(x):
        centred = x - np.mean(x, 0)
        return np.sum(np.tanh(centred / np.sqrt(np.mean(centred**2, 0))))

    graph = nt.inspect(nt.grad(loss))(x := normal(3000, 300))["fusion"].graph
    sweeps = [node for node in graph.nodes if x.shape in [y.type.shape for y in node.operands]]
    assert len(sweeps) == 2 + 2  # the mean and the variance come first


@pytest.mark.parametrize("large, small", [(1e30, 1e-25), (1e-30, 1e25)])
def test_factors_far_from_one_keep_the_order_that_keeps_them_in_range(large, small):
    def loss(w, a, b):
        return np.float32(large) * np.sum(w * a * b)

    a = np.full((100, 5), small, np.float32)
    got = nt.trace(nt.grad(loss))(np.ones(5, np.float32), a, a)
    np.testing.assert_allclose(got, np.full(5, 100 * large * small * small), 1e-5)


@pytest.mark.parametrize("outer", [lambda y: y, np.sqrt], ids=["unchecked", "checked"])
def test_a_sum_that_would_overflow_before_it_is_scaled(outer):
    def loss(w, z, scale, weight):
        return np.sum((outer(z) + w) * scale * weight)

    z, scale = np.ones((100, 5), np.float32), np.full(5, 1e-30, np.float32)
    got, _ = nt.trace(nt.grad(loss, (0, 1)))(z[0], z, scale, 1e37 * z)
    np.testing.assert_allclose(got, np.full(5, 1e9), 1e-5)


def test_a_sum_that_overflows_after_a_guarded_product():
    def loss(w, z, scale, weight):
        return np.sum(np.sqrt((z + w) * scale) * weight)

    z, scale = np.ones((100, 5), np.float32), np.full(5, 1e-30, np.float32)
    got = nt.trace(nt.grad(loss))(0 * z[0], z, scale, 1e22 * z)
    np.testing.assert_allclose(got, np.full(5, 100 * 1e22 * 0.5e-15), 1e-5)


def test_a_user_s_own_sum_keeps_its_factor():
    def own(x, w):
        return np.sum(x * w, 0)

    x, w = np.full((100, 5), 1e37, np.float32), np.full(5, 1e-30, np.float32)
    np.testing.assert_allclose(nt.trace(own)(x, w), own(x, w), 1e-5)
