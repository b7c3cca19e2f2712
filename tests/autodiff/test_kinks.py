"""Smooth functions that are written with `abs`, `sign` and norms, at their kinks."""

import math
import tracemalloc

import numpy as np
import pytest
from differences import assert_right, derivatives
from numpy.linalg import norm
from scipy.spatial.distance import cdist, pdist

import nbtrace as nt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

A = np.array([[1.0, 2], [3, 4], [0, 1]])
DATA = np.array([0.0, 1.5])


def particles(x):
    r = np.sqrt((x[:, None] - x) ** 2 + (2 * x[:, None] - 2 * x) ** 2)
    return np.exp(-(r**2) / 0.5**2).sum() + np.exp(-0.5 * r * r).sum()


def sigmoid(x):
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1 / (1 + e), e / (1 + e))


def sigmoid_of_a_number(x):
    e = math.exp(-abs(x))
    return 1 / (1 + e) if x >= 0 else e / (1 + e)


def cross_entropy(x):
    accuracy = np.mean((x > 0) == [True, False])  # it has no part in the loss
    return np.maximum(x, 0) - x * [1, 0] + np.log1p(np.exp(-abs(x))) + 0 * accuracy


SMOOTH = {
    "least squares": lambda x: 0.5 * norm(A @ x - A @ DATA) ** 2,
    "a norm times itself": lambda x: norm(x - DATA) * norm(x - DATA),
    "a scaled norm": lambda x: (norm(x - DATA) / (2 + x[1])) ** 2,
    "a cubed norm": lambda x: norm(x - DATA) ** 3,
    "frobenius": lambda x: np.square(norm(np.outer(x - DATA, [1, 2]), "fro")),
    "rows": lambda x: norm(A * (x - DATA), axis=1)[1:] ** 2,
    "abs": lambda x: np.abs(x) ** 2,
    "abs times itself": lambda x: 3 * abs(x - DATA) * abs(x - DATA),
    "abs of a number": lambda x: abs(x[0]) ** 2 + math.sqrt(x[0] ** 2 + (x[1] - 1.5) ** 2) ** 2,
    "huber": lambda x: np.where(abs(x) < 1, 0.5 * abs(x) ** 2, abs(x) - 0.5),
    "huber by minimum": lambda x: (lambda a, q: 0.5 * q**2 + a - q)(abs(x), np.minimum(abs(x), 1)),
    "wendland": lambda x: np.maximum(1 - abs(x) / 2, 0) ** 4 * (2 * abs(x) + 1),
    "cosine": lambda x: np.cos(abs(x)),
    "a clipped norm": lambda x: np.clip(norm(x - DATA), 0, 1) ** 2,
    "chamfer": lambda x: cdist(x[None], [DATA, -DATA]).min(1) ** 2,
    "hypot": lambda x: np.hypot(x[0], x[1] - 1.5) ** 2,
    "hypot of three": lambda x: np.hypot(np.hypot(x[0], x[1] - 1.5), 2 * x[0]) ** 2,
    "cdist": lambda x: np.exp(-(cdist(x[None], [DATA, -DATA]) ** 2)),
    "pdist": lambda x: pdist(np.stack([x, DATA])) ** 2,
    "std": lambda x: np.std(x - DATA) ** 2,
    "half a power": lambda x: (np.sum((x - DATA) ** 2) ** 0.5) ** 2,
    "particles": particles,
    "softplus": lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    "softplus by log": lambda x: np.clip(2 * x, 0, None) + np.log(1 + np.exp(-2 * np.abs(x))),
    "softplus by where": lambda x: np.where(x > 0, x, 0) + np.log1p(np.exp(-np.abs(x))),
    "softplus by a mask": lambda x: np.log1p(np.exp(-np.abs(x))) + x * (x >= 0),
    "softplus by logaddexp": lambda x: np.maximum(x, 0) + np.logaddexp(0, -abs(x)),
    "log sigmoid": lambda x: np.minimum(x, 0) - np.log1p(np.exp(-np.abs(x))),
    "logaddexp": lambda x: np.maximum(x, DATA) + np.log1p(np.exp(-abs(x - DATA))),
    "log cosh": lambda x: abs(x) + np.log1p(np.exp(-2 * abs(x))),
    "cross entropy": cross_entropy,
    "sigmoid": sigmoid,
    "log of a sigmoid": lambda x: np.log(sigmoid(x - DATA)),
    "sigmoid with one quotient": lambda x: (
        np.where(x < 0, np.exp(-abs(x)), 1) / (1 + np.exp(-abs(x)))
    ),
    "sigmoid of a number": lambda x: sigmoid_of_a_number(x[0]) * x[1],
    "tanh": lambda x: np.sign(x) * (1 - np.exp(-2 * abs(x))) / (1 + np.exp(-2 * abs(x))),
}

# These have a first derivative alone.
ODD = {
    "signed log": lambda x: np.sign(x) * np.log1p(np.abs(x)),
    "mu-law": lambda x: 3 * np.sign(x - DATA) * np.log1p(255 * abs(x - DATA) / 99) / np.log(256),
    "sign by where": lambda x: np.where(x < 0, -1.0, 1.0) * np.tanh(abs(x)),
    "sign last": lambda x: np.expm1(abs(x)) * np.sign(x),
    "copysign": lambda x: np.copysign(np.log1p(np.abs(x)), x),
    "laplace": lambda x: 0.5 + 0.5 * np.sign(x) * (1 - np.exp(-abs(x) / x[1])),
    "signed power": lambda x: np.sign(x) * abs(x) ** 1.0 + np.sign(x) * abs(x) ** 2,
    "soft threshold": lambda x: np.sign(x) * np.maximum(abs(x) - 0.5, 0),
}


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SMOOTH)
def test_smooth_functions(name, order):
    assert_right(lambda x: np.sum(SMOOTH[name](x)), DATA, order)


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("name", ODD)
def test_odd_functions(name):
    assert_right(lambda x: np.sum(ODD[name](x)), DATA)


def test_the_square_of_a_root_at_the_edge_of_its_domain():
    assert_right(lambda x: np.sum(np.sqrt(x) ** 2), [0.0], truth=[1.0])
    assert_right(lambda x: np.sum(np.sqrt(x) ** 4), [0.0], order=2, truth=[[2.0]])
    assert all(np.isnan(x) for x in derivatives(lambda x: np.sum(np.sqrt(x) ** 2), [-1]).values())


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize(
    "f",
    [norm, lambda x: norm(x, 3), lambda x: np.hypot(*x), lambda x: np.cos(norm(x)), np.std],
)
def test_a_norm_has_the_slope_0_and_no_second_derivative(f):
    assert_right(f, [0.0, 0.0], truth=[0.0, 0.0])
    for name, hessian in derivatives(f, [0.0, 0.0], order=2).items():
        assert np.isnan(np.diag(hessian)).all(), name


def test_a_penalty_beside_a_branch_keeps_the_slope_0():
    def f(x):
        return np.sum(np.where(x >= 0, 2 * x, 0) + abs(x) + np.exp(-abs(x - DATA)))

    assert_right(f, DATA, truth=[2.0, 3.0])


@pytest.mark.parametrize("rows", [5, 16, 40])
def test_ties_in_a_sort_get_the_same_gradient_whether_or_not_the_length_is_known(rows):
    x = np.random.default_rng(rows).integers(0, 3, (rows, 6)).astype(float)
    gradient = nt.grad(lambda x: np.sum(np.sort(x, 0)[1] ** 2 + np.median(x + 1, 0) ** 2))
    for dynamic in (False, True):
        np.testing.assert_allclose(nt.trace(gradient, dynamic=dynamic)(x), gradient(x))


def test_factors_that_differ_only_in_their_data_are_not_a_square():
    first, second = np.r_[np.ones(99), 2], np.r_[np.ones(99), 3]
    assert_right(lambda x: np.sum(np.sqrt(x * first) * np.sqrt(x * second)), [0.5])


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [
        np.abs,
        np.sqrt,
        lambda x: np.hypot(x, 0.1) * abs(x),
        lambda x: np.where(x > 0, abs(x), 1) / 2,
    ],
)
def test_a_long_loop_in_forward_mode_keeps_no_history(step):
    def peak(steps):
        def f(x):
            for _ in range(steps):
                x = step(x)
            return x

        tracemalloc.start()
        nt.jvp(f, (np.full(20_000, 0.5),), (np.arange(20_000.0),))
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    assert peak(800) < 1.5 * peak(200)
