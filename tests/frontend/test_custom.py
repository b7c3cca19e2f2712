"""`Function` and `checkpoint`."""

import re
import types

import numba
import numpy as np
import pytest
import scipy.linalg
import scipy.sparse.linalg
import scipy.special
from support import CONFIGURATIONS, assert_same, check, normal

import nbtrace as nt

X = normal(5)


class Softplus(nt.Function):
    """It keeps an intermediate, its argument and its result."""

    def __init__(self, sharpness):
        self.sharpness = sharpness

    def forward(self, x):
        self.e, self.x = np.exp(self.sharpness * x), x
        self.y = np.log1p(self.e)
        return self.y, x * x

    def backward(self, dy, dsquare):
        return dy * self.sharpness * self.e / np.exp(self.y) + dsquare * 2 * self.x


class Reverse(nt.Function):
    def forward(self, x, scale):
        self.scale = scale
        return x

    def backward(self, dy):
        return -self.scale * dy + 1, None


@numba.njit
def cube(x):
    return x**3


class Foreign(nt.Function):
    def forward(self, a, b):
        assert type(a) is np.ndarray
        self.a, self.x = a, scipy.linalg.solve(a, cube(b), assume_a="pos")
        self.slope = 3 * b * b
        return self.x

    def backward(self, dx):
        db = scipy.linalg.solve(self.a.T, dx)
        return -np.outer(db, self.x), db * self.slope


WRAPPERS = [lambda f: nt.grad(f), lambda f: nt.trace(nt.grad(f)), lambda f: nt.grad(nt.trace(f))]


@pytest.mark.parametrize("wrap", [lambda f: f, nt.trace])
def test_kept_values_have_derivatives_and_each_call_its_own(wrap):
    op = Softplus(2.0)
    nt.check_grads(wrap(lambda x: op(op(x)[0])), [X], order=3)
    assert vars(op) == {"sharpness": 2.0}


@pytest.mark.parametrize("gradient", WRAPPERS)
def test_the_users_backward_is_the_one_that_runs(gradient):
    assert_same(gradient(lambda x: np.sum(Reverse()(x, 3) * 2))(X), np.full(5, -5.0))


def test_a_backward_whose_result_is_unused_does_not_run():
    f = nt.trace(lambda x: (Reverse()(x, 3), x * 2))
    assert_same(nt.grad(lambda x: f(x)[1].sum())(X), np.full(5, 2.0))


def test_tensors_and_an_attribute_that_changes():
    op, x = Softplus(1.0), nt.tensor(X)
    gm = nt.GradManager().attach(x)
    traced = nt.trace(lambda x: op(x)[0])
    for sharpness, f in enumerate([traced.__wrapped__, traced, traced, traced], 2):
        x.grad, op.sharpness = None, sharpness
        with gm:
            gm.backward(f(x).sum())
        assert_same(x.grad.numpy(), op.sharpness / (1 + np.exp(-op.sharpness * X)))


@pytest.mark.parametrize("gradient", WRAPPERS)
def test_foreign_code_is_called_at_run_time(gradient):
    f = gradient(lambda p: Foreign()(p[0] @ p[0].T + np.eye(5), p[1]).sum())
    for seed in (0, 1):
        m, b = normal(5, 5, seed=seed), normal(5, seed=seed)
        inverse = np.linalg.inv(m @ m.T + np.eye(5))
        da = -np.outer(inverse.sum(0), inverse @ b**3)
        assert_same(f([m, b]), [(da + da.T) @ m, inverse.sum(0) * 3 * b * b])


@pytest.mark.parametrize("gradient", WRAPPERS)
@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda self, dy: (dy, dy), ValueError, "returned 2 gradients for 1 arguments"),
        (
            lambda self, dy: dy[:2],
            ValueError,
            r"a gradient of float64 of shape \(2,\) for argument 0",
        ),
        (nt.Function.backward, (NotImplementedError, nt.TraceError), "backward"),
    ],
)
def test_a_bad_backward_is_named(gradient, backward, error, message):
    op = type("Bad", (nt.Function,), {"forward": lambda self, x: x * 2, "backward": backward})
    with pytest.raises(error, match=message):
        gradient(lambda x: op()(x).sum())(X)


@pytest.mark.parametrize("gradient", WRAPPERS)
def test_a_gradient_through_an_attribute_is_not_dropped(gradient):
    with pytest.raises(nt.TraceError, match="argument of its own"):
        gradient(lambda x: Softplus(x)(X)[0].sum())(X)


def test_checkpoint_changes_no_derivative():
    def loss(x, w):
        block = nt.checkpoint(lambda h, scale: {"h": np.tanh(h @ w) * scale})
        return np.sum(block(block(x, 2)["h"], scale=0.5)["h"] ** 2)

    x, w = normal(3, 7), normal(7, 7) / 3
    for variant in (loss, nt.trace(loss)):
        nt.check_grads(variant, (x, w), order=2)
    check(nt.value_and_grad(loss, (0, 1)), x, w)


@pytest.mark.parametrize("options", CONFIGURATIONS)
def test_checkpoint_draws_once(options):
    def loss(x, rng):
        return nt.checkpoint(lambda x: np.sum(np.sin(x * rng.random(5))))(x)

    noise = np.random.default_rng(0).random(5)
    for f in (
        nt.grad(loss),
        nt.trace(nt.grad(loss), **options),
        nt.grad(nt.trace(loss, **options)),
    ):
        assert_same(f(X, np.random.default_rng(0)), noise * np.cos(X * noise))


def test_a_checkpoint_that_falls_back_names_the_user_s_file():
    with pytest.warns(nt.FallbackWarning, match=f"compiled: {re.escape(__file__)}:") as caught:
        assert nt.checkpoint(lambda x: {x.size})(X) == {5}
    assert [warning.filename for warning in caught] == [__file__]


def test_checkpoint_keeps_only_its_inputs_and_recomputes_even_in_one_program():
    def network(x, w):
        return np.sum(np.tanh(np.tanh(x @ w) @ w))

    x, w = normal(100, 20), normal(20, 20)
    plain, kept = (nt.inspect(f, wrt=(0, 1))(x, w) for f in (network, nt.checkpoint(network)))
    assert kept.saved_bytes == x.nbytes + w.nbytes < plain.saved_bytes
    counts = [
        str(nt.inspect(nt.value_and_grad(f))(x, w)["fusion"]).count("matmul")
        for f in (network, nt.checkpoint(network))
    ]
    assert counts == [4, 6]


def test_foreign_code_draws_once_for_each_call():
    rng = np.random.default_rng(0)

    class Noisy(nt.Function):
        def forward(self, x):
            return np.asarray(x) + rng.random(5)

    f, expected = nt.trace(lambda x: Noisy()(x)), X + np.random.default_rng(0).random((2, 5))
    assert_same([f(X), f(X)], list(expected))


@pytest.mark.parametrize("gradient", WRAPPERS)
def test_a_forward_may_overwrite_its_copy_and_share_a_list(gradient):
    class Overwrites(nt.Function):
        def forward(self, x):
            self.x = np.exp(x, out=x)
            self.calls.append(1)
            return self.x * 1

        def backward(self, dy):
            return dy * self.x

    op = Overwrites()
    op.calls = []
    assert_same(gradient(lambda x: op(x).sum())(X), np.exp(X))
    assert op.calls == [1]


def test_a_foreign_forward_under_vmap_in_a_trace():
    class Bessel(nt.Function):
        def forward(self, x):
            self.x = x
            return scipy.special.j0(x)

        def backward(self, dy):
            return -scipy.special.j1(self.x) * dy

    rows = np.arange(6.0).reshape(2, 3)
    slopes = nt.trace(nt.vmap(nt.grad(lambda x: Bessel()(x).sum())), backend="numpy")(rows)
    np.testing.assert_allclose(slopes, -scipy.special.j1(rows))


class Factorised(nt.Function):
    """Solves with `MATRIX + diag(d)`, and keeps an object that holds no array of its own."""

    factors = None

    def __init__(self):
        self.runs = []

    def forward(self, d):
        self.runs.append(None)
        self.factors = scipy.sparse.linalg.splu(scipy.sparse.csc_array(MATRIX + np.diag(d)))
        self.x = self.factors.solve(np.ones(3))
        return self.x

    def backward(self, dy):
        return -self.x * (0 if self.factors is None else self.factors.solve(dy, "T"))


MATRIX = np.array([[4.0, 1, 0], [2, 5, 1], [0, 3, 6]])


def solved(d):
    return np.linalg.solve(MATRIX + np.diag(d), np.ones(3))


def thrice(solve):
    def loss(d):
        for _ in range(3):
            d = d + solve(d)
        return np.sum(d**2)

    return loss


@pytest.mark.parametrize("options", CONFIGURATIONS)
def test_a_forward_keeps_any_object_for_its_backward(options):
    op = Factorised()
    gradient = nt.trace(nt.grad(thrice(op)), **options)
    for d in normal(2, 3):
        op.runs.clear()
        np.testing.assert_allclose(gradient(d), nt.grad(thrice(solved))(d))
        assert len(op.runs) == 3


def test_kept_objects_reach_a_backward_that_is_called_later():
    op, points = Factorised(), normal(2, 3)
    compiled = nt.trace(thrice(op))
    pullbacks = [nt.vjp(compiled, d)[1] for d in points]
    for d, pullback in zip(points, pullbacks, strict=True):
        np.testing.assert_allclose(pullback(1.0)[0], nt.grad(thrice(solved))(d))
    assert len(op.runs) == 6


@pytest.mark.parametrize("wrap", [lambda f: f, nt.trace])
def test_kept_objects_under_vmap(wrap):
    points = normal(4, 3)
    expected = [nt.grad(thrice(solved))(d) for d in points]
    np.testing.assert_allclose(wrap(nt.vmap(nt.grad(thrice(Factorised()))))(points), expected)


def test_a_forward_that_cannot_be_repeated_gives_no_wrong_gradient():
    class Noisy(Factorised):
        def forward(self, d):
            return Factorised.forward(self, d + np.random.default_rng().random())

    compiled = nt.trace(Noisy())
    (_, pullback), _ = nt.vjp(compiled, np.ones(3)), nt.vjp(compiled, np.ones(3))
    with pytest.raises(RuntimeError, match="gave another result"):
        pullback(np.ones(3))


def test_a_second_derivative_reaches_into_a_kept_object():
    class Cube(nt.Function):
        def forward(self, x):
            self.kept = types.SimpleNamespace(square=x * x)
            return x**3

        def backward(self, dy):
            return 3 * self.kept.square * dy

    assert nt.grad(nt.grad(Cube()))(2.0) == 12
