"""`eigh`, `svd` and `det` where eigenvalues repeat, exactly or but for rounding."""

import numpy as np
import pytest
from differences import assert_right, derivatives, differences
from numpy.linalg import det, eigh, eigvalsh, svd, svdvals
from scipy import special
from support import normal

import nbtrace as nt

TURN = np.linalg.qr(normal(3, 3))[0]
POINTS = {
    "identity": np.eye(3),
    "equicorrelation": 0.7 * np.eye(3) + 0.3,
    "turned identity": TURN @ TURN.T,
    "two of three": np.diag([1.0, 1, 3]),
}
DIRECTIONS, WEIGHTS, B = normal(2, 3, 3) / 3, normal(3, 3, seed=1), normal(3)
ORIGIN = [0.0, 0.0]


def symmetric(point, t):
    change = np.tensordot(t, DIRECTIONS, 1)
    return POINTS[point] + change + change.T


def function_of(form):
    return lambda a, t: np.sum(WEIGHTS * form(*eigh(a), t))


def polar(a, t):
    u, _, vt = svd(a + t[0] * DIRECTIONS[0])
    return np.sum(WEIGHTS * (u @ vt))


def tall_polar(a, t):
    u, _, vt = svd(np.vstack([a, t[1] * WEIGHTS[:2]]))
    return np.sum(np.sin(u[:, :3] @ vt))


def shrunk(a, t):
    u, s, vt = svd(np.hstack([a, t[1] * WEIGHTS]), full_matrices=False)
    return np.sum(np.sin((u * np.maximum(s - 0.2, 0)) @ vt))


def bures(a, t):
    w, v = eigh(a)
    root = v @ np.diag(np.sqrt(w)) @ v.T
    return np.sum(np.sqrt(eigvalsh(root @ (2 * np.eye(3) + t[0] * np.ones((3, 3))) @ root)))


def stacked(a, t):
    w, v = eigh(np.stack([a, a + np.diag([0, 1, 2])]), "U")
    return np.sum(WEIGHTS * ((v * np.log(w)[..., None, :]) @ v.mT))


MATRIX_FUNCTIONS = {
    "root": function_of(lambda w, v, t: (v * np.sqrt(w)) @ v.T),
    "logarithm": function_of(lambda w, v, t: v @ np.diag(np.log(w)) @ v.T),
    "whitening": function_of(lambda w, v, t: (v / np.sqrt(w + 1e-5)).dot(v.T)),
    "with a parameter": function_of(lambda w, v, t: v @ (np.exp(w * (1 + t[0]))[:, None] * v.T)),
    "einsum": function_of(lambda w, v, t: np.einsum("ij,j,kj->ik", v, w**3, v)),
    "applied": function_of(lambda w, v, t: v @ (np.cos(w) * (v.T @ B))),
    "by halves": function_of(lambda w, v, t: (v * w**0.25) @ (v * w**0.25).T),
    "normalised": function_of(lambda w, v, t: (v * special.softmax(w)) @ v.T),
    "reversed": function_of(lambda w, v, t: (v[:, ::-1] / w[::-1]) @ v[:, ::-1].T),
    "inverse for transpose": function_of(lambda w, v, t: v @ np.diag(w * w) @ np.linalg.inv(v)),
    "quadratic form": function_of(lambda w, v, t: np.sum((v.T @ B) ** 2 / w)),
    "two calls": lambda a, t: np.sum(WEIGHTS * ((eigh(a)[1] * np.log(eigvalsh(a))) @ eigh(a)[1].T)),
    "polar": polar,
    "tall polar": tall_polar,
    "shrunk": shrunk,
    "bures": bures,
    "stacked": stacked,
}

SYMMETRIC_FUNCTIONS = {
    "squares": lambda a: np.sum(eigvalsh(a) ** 2),
    "distance": lambda a: np.sum(np.log(eigvalsh(a)) ** 2),
    "entropy": lambda a: special.entr(eigvalsh(a) / np.trace(a)).sum(),
    "soft maximum": lambda a: special.logsumexp(eigvalsh(a)),
    "variance": lambda a: np.var(eigvalsh(a)),
    "product": lambda a: np.prod(eigvalsh(a)),
    "by entries": lambda a: (lambda w: w[0] * w[1] + w[1] * w[2] + w[2] * w[0])(eigvalsh(a)),
    "nuclear norm": lambda a: np.linalg.norm(a @ TURN, "nuc"),
    "stretches": lambda a: np.sum((svdvals(np.vstack([a, a])) - 1) ** 2),
}


@pytest.mark.sampled(one_in=21, with_all=3)
@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
@pytest.mark.parametrize("point", POINTS)
def test_functions_of_a_matrix(name, point):
    assert_right(lambda t: MATRIX_FUNCTIONS[name](symmetric(point, t), t), ORIGIN)


@pytest.mark.sampled(one_in=11)
@pytest.mark.parametrize("name", MATRIX_FUNCTIONS)
def test_their_second_derivatives_are_right_apart_from_ties_and_never_wrong(name):
    def f(t):
        return MATRIX_FUNCTIONS[name](symmetric("equicorrelation", t), t)

    assert_right(f, [0.2, 0.1], order=2)
    assert_right(f, ORIGIN, order=2, or_nan=True)


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("name", SYMMETRIC_FUNCTIONS)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("point", POINTS)
def test_symmetric_functions_of_the_values(name, point, order):
    assert_right(lambda t: SYMMETRIC_FUNCTIONS[name](symmetric(point, t)), ORIGIN, order)


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("point", ["equicorrelation", "two of three"])
@pytest.mark.parametrize(
    "simple", [lambda a: eigh(a)[1][:, -1], lambda a: svd(a)[2][0], lambda a: eigvalsh(a)[-1]]
)
def test_a_simple_vector_or_value_whose_neighbours_tie(simple, point):
    def f(t):
        return np.sum((simple(symmetric(point, t)) * B).sum() ** 2)

    assert_right(f, ORIGIN)
    assert_right(f, ORIGIN, order=2, or_nan=True)


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("point", ["identity", "equicorrelation"])
@pytest.mark.parametrize(
    "f",
    [
        lambda a: eigvalsh(a)[0],
        lambda a: eigvalsh(a) @ B,
        lambda a: svdvals(a)[2],
        lambda a: eigh(a)[1][0, 0] ** 2,
        lambda a: (lambda v: v[:, 0] @ np.diag(B) @ v[:, 0])(eigh(a)[1]),
        lambda a: (lambda v: np.sum(WEIGHTS * ((v * B) @ v.T)))(eigh(a)[1]),
        lambda a: svd(a)[0][:, 2] @ B,
    ],
)
def test_anything_else_is_nan(f, point):
    for name, gradient in derivatives(lambda t: f(symmetric(point, t)), ORIGIN).items():
        assert np.isnan(gradient).all(), name


def test_a_tie_within_the_rounding_of_float32():
    def f(a):
        w, v = eigh(a)
        return np.sum(WEIGHTS.astype(a.dtype) * ((v * np.sqrt(w)) @ v.T))

    a = (TURN * [1, 1, 2]) @ TURN.T
    for gradient in (nt.grad(f), nt.trace(nt.grad(f))):
        np.testing.assert_allclose(gradient(a.astype("f4")), differences(f, a), atol=1e-5)


SINGULAR = {
    "a zero pivot": np.diag([1.0, 0, 3, 4]),
    "a pivot of rounding": np.arange(1.0, 17).reshape(4, 4) / 7 + np.diag([0, 0, 0, 1]),
    "rank 3 of 5": normal(5, 3) @ normal(3, 5),
    "rank 1 of 6": np.ones((6, 6)),
    "a stack": np.stack([np.diag([1.0, 0, 3, 4]), normal(4, 4)]),
}


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("name", SINGULAR)
def test_the_determinant_of_a_singular_matrix(name, order):
    a = SINGULAR[name]
    assert_right(lambda t: np.sum(det(a + np.tensordot(t, normal(2, *a.shape), 1))), ORIGIN, order)


def test_a_singular_determinant_whose_size_is_symbolic():
    slope = nt.trace(nt.grad(det), dynamic=True)
    for size in (2, 3, 4, 7):
        a = np.diag(np.arange(float(size)))
        np.testing.assert_allclose(slope(a), differences(det, a), atol=1e-6)


@pytest.mark.sampled(one_in=7)
@pytest.mark.parametrize(("dtype", "jitter"), [("f8", 1e-10), ("f4", 1e-3)])
def test_a_steep_function_of_values_that_are_0_but_for_rounding(dtype, jitter):
    x = normal(20, 3)
    gradient = nt.grad(lambda x: np.sum(np.log(eigvalsh(x @ x.T) + jitter)))(x.astype(dtype))
    truth = 2 * x @ np.linalg.inv(x.T @ x + jitter * np.eye(3))
    np.testing.assert_allclose(gradient, truth, atol=1e-4 if dtype == "f8" else 2e-3)


def test_small_values_that_tie_only_within_the_rounding_of_a_large_one():
    def f(a):
        w, v = eigh(a)
        return ((v * np.log(w)) @ v.T)[0, 1]

    a = np.array([[1, 0.3, 0], [0.3, 2, 0], [0, 0, 1e7]])
    for gradient in (nt.grad(f), nt.trace(nt.grad(f))):
        np.testing.assert_allclose(gradient(a.astype("f4")), differences(f, a), atol=1e-5)


def damped(a):
    u, s, vt = svd(a, full_matrices=False)
    return np.sum(np.sin((u * (s / (s * s + 0.5))) @ vt + WEIGHTS[: len(a), : a.shape[1]]))


def kabsch(a):
    u, _, vt = svd(a)
    return np.sum(WEIGHTS * (u @ np.diag([1, 1, np.sign(det(u @ vt))]) @ vt))


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("a", [np.ones((3, 2)), np.zeros((2, 2)), np.ones((3, 3)), np.ones((2, 3))])
def test_singular_values_of_0(a):
    assert_right(damped, a)
    assert_right(lambda a: np.sum(svdvals(a) ** 2), a, order=2)
    for name, gradient in derivatives(
        lambda a: (lambda u, s, vt: np.sum(np.sin(u @ vt)))(*svd(a, False)), a
    ).items():
        assert np.isnan(gradient).all(), name


def test_the_rotation_that_fits_points_in_a_plane():
    assert_right(kabsch, (TURN * [2, 1, 0]) @ TURN)


def test_no_second_derivative_is_made_up_where_the_first_is_0():
    def f(a):
        w, v = eigh(a + a.T)
        return ((v * np.cos(w)) @ v.T)[0, 1]

    assert_right(f, np.zeros((2, 2)), order=2, or_nan=True)
