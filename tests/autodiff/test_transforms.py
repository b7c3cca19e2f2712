"""`jvp`, `vmap`, `jacobian`, `hessian` and `hvp`, alone and in every order, against PyTorch's."""

import itertools

import numpy as np
import pytest
import scipy.optimize
import scipy.special
from support import assert_same, check, check_forward_mode, normal, traced_graph

import nbtrace as nt


def model(xp, x):
    return xp.tanh(x * x[0] + xp.sum(xp.sin(x) ** 2))


# Each takes a function from one array to another, and gives such a function.
def transforms(lib, xp, jacobian, compiled):
    return {
        "grad": lambda f: lib.grad(lambda x: xp.sum(xp.cos(f(x)))),
        "jvp": lambda f: lambda x: lib.jvp(f, (x,), (xp.cos(x),))[1],
        "jacobian": jacobian,
        "vmap": lambda f: lambda x: lib.vmap(f, 1, -1)(xp.stack([x, x * x], 1)),
        "trace": compiled,
    }


OURS = transforms(nt, np, nt.jacobian, nt.trace)


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("names", [*itertools.product(OURS, repeat=3)], ids="-".join)
def test_any_three_compose(names):
    import torch

    peers = transforms(torch.func, torch, torch.func.jacrev, lambda f: f)
    ours, peer, x = lambda x: model(np, x), lambda x: model(torch, x), normal(3) / 2
    for name in names:
        ours, peer = OURS[name](ours), peers[name](peer)
    assert_same(ours(x), peer(torch.tensor(x)).numpy())


def test_hessian_and_hvp_match_scipys_rosenbrock_and_serve_its_optimiser():
    def rosenbrock(x, scale=100):
        return np.sum(scale * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    x, v = normal(9), normal(9, seed=1)
    for inner, outer in itertools.product([nt.trace, lambda f: f], repeat=2):
        assert_same(outer(nt.hessian(inner(rosenbrock)))(x), scipy.optimize.rosen_hess(x))
        product = outer(nt.hvp(inner(rosenbrock)))(x, v, 100)
        assert_same(product, scipy.optimize.rosen_hess_prod(x, v))
    step, product = nt.trace(nt.value_and_grad(rosenbrock)), nt.trace(nt.hvp(rosenbrock))
    found = scipy.optimize.minimize(step, abs(x), (100,), "trust-ncg", jac=True, hessp=product)
    np.testing.assert_allclose(found.x, 1, 1e-4)


@pytest.mark.parametrize(("rows", "columns"), [(2, 50), (50, 2)])
def test_jacobian_takes_the_cheaper_mode(rows, columns):
    def f(x, a):
        return np.sin(a @ np.exp(x))

    x, a = normal(columns), normal(rows, columns)
    expected = np.cos(a @ np.exp(x))[:, None] * a * np.exp(x)
    assert_same(nt.trace(nt.jacobian(f))(x, a), expected)
    graph = traced_graph(nt.jacobian(f), x, a)
    assert max(value.type.size for node in graph.nodes for value in node.results) == 100


def test_jacobians_of_containers_and_of_several_arguments():
    def f(p, s):
        return {"y": p["a"] * s, "z": p["a"].sum() * p["b"], "none": None}

    a, b = np.array([1.0, 2]), np.float32(3)
    expected = {
        "y": ({"a": 5 * np.eye(2), "b": np.zeros(2, "f4")}, a),
        "z": ({"a": np.full(2, 3.0), "b": np.float32(3)}, np.float64(0)),
        "none": None,
    }
    for run in (nt.jacobian(f, (0, 1)), nt.trace(nt.jacobian(f, (0, 1)))):
        assert_same(run({"a": a, "b": b}, 5.0), expected)
    (xx, xy), (yx, yy) = nt.hessian(lambda x, y: np.sum(x**2) * y**3, (0, 1))(a, 2.0)
    assert_same([xx, xy, yx, yy], [16 * np.eye(2), 24 * a, 24 * a, np.float64(60)])


def test_vmap_takes_axes_as_jax_does():
    def f(p, shared, *, scale):
        return {"sum": p["a"] @ p["b"] * scale + shared, "same": shared * 2}, 1.5

    a, b, scale = normal(3, 5), normal(5, 3), normal(5)
    mapped = nt.vmap(f, ({"b": 0, "a": -1}, None), ({"sum": -1, "same": None}, 0))
    total = np.einsum("ij,ji->j", a, b) * scale + np.ones((2, 1))
    expected = {"sum": total, "same": np.full(2, 2.0)}, np.full(5, 1.5)
    for run in (mapped, nt.trace(mapped), nt.trace(mapped, dynamic=True)):
        assert_same(run({"a": a, "b": b}, np.ones(2), scale=scale), expected)
    assert_same(nt.vmap(np.sum)(np.ones((0, 3))), np.zeros(0))


def test_transforms_of_tensors_stay_on_the_tape():
    w = nt.tensor([1.0, 2])
    gm = nt.GradManager().attach([w])
    with gm:
        rows = nt.vmap(lambda x: nt.jvp(lambda w: np.sum(x * w**3), (w,), (np.ones(2),))[1])
        gm.backward(rows(np.eye(2)).sum() + nt.hessian(lambda w: np.sum(w**4))(w).sum())
    assert_same(w.grad.numpy(), np.array([30.0, 60]))


def test_what_follows_from_a_captured_tensor_is_a_tensor():
    w = nt.tensor([0.5, 0.25])
    gm = nt.GradManager().attach([w])
    with gm:
        gm.backward(nt.hvp(lambda x: np.sum((w * x) ** 2))(np.ones(2), np.array([1.0, 2])).sum())
    assert_same(w.grad.numpy(), np.array([2.0, 2]))


class Cube(nt.Function):
    def forward(self, x):
        self.slope = 3 * x**2
        return x**3

    def backward(self, dy):
        return dy * self.slope


class Bessel(nt.Function):
    def forward(self, x):
        self.slope = scipy.special.i1(np.asarray(x))
        return scipy.special.i0(np.asarray(x))

    def backward(self, dy):
        return dy * self.slope

    def jvp(self, dx):
        return dx * self.slope


@pytest.mark.parametrize("wrap", [nt.trace, nt.checkpoint, lambda f: f])
def test_functions_of_ones_own_have_forward_mode_and_batching(wrap):
    x = normal(2, 3)
    cube, bessel = wrap(lambda x: Cube()(x)), wrap(lambda x: Bessel()(x))
    check_forward_mode(cube, [x])
    check_forward_mode(bessel, [x], order=1)
    assert_same(nt.vmap(nt.hessian(lambda x: cube(x).sum()))(x), 6 * x[:, None] * np.eye(3))
    assert_same(nt.vmap(nt.jacobian(bessel))(x), scipy.special.i1(x)[:, None] * np.eye(3))


EDGES = [
    (np.max, [2, 5, 5], [0, 0.5, 0.5]),
    (np.min, [1, 1, 1, 1], [0.25] * 4),
    (lambda v: np.maximum(v[0], v[1]) + np.minimum(v[2], 3), [1, 1, 3], [0.5] * 3),
    (lambda v: abs(v).sum(), [0, -2], [0, -1]),
    (lambda v: np.hypot(v[0], v[1]), [0, 0], [0, 0]),
    (np.linalg.norm, [0, 0], [0, 0]),
    (lambda v: np.linalg.norm(v, 3) + np.linalg.norm(v[None], "fro"), [0, 0], [0, 0]),
    (lambda v: np.where(v > 2, np.sqrt(v - 2), 3 * v).sum(), [1, 6], [3, 0.25]),
    (lambda v: np.sum(v[0] ** np.arange(3.0)), [0], [1]),
    (lambda p: np.sum(np.array([0.0, 1]) ** p[0]), [2.5], [0]),
    (np.prod, [3, 0, 5], [0, 15, 0]),
    (lambda v: np.cumprod(v).sum(), [3, 0, 5], [1, 18, 0]),
    (lambda v: np.nan_to_num(np.sqrt(v)).sum(), [-1], [0]),
    (np.nansum, [np.nan, 1], [0, 1]),
    (np.nanvar, [np.nan, 1, 3], [0, -1, 1]),
    (lambda v: np.sinc(v).sum() + scipy.special.xlogy(0, v).sum(), [0], [0]),
    (lambda v: scipy.special.expit(v).sum(), [-1000, 0, 1000], [0, 0.25, 0]),
    (lambda v: np.linalg.det(v.reshape(2, 2)), [1, 2, 2, 4], [4, -2, -2, 1]),
    (lambda v: np.linalg.det(np.diag(v)), [2, 3, 0, 1, 1, 1, 1], [0, 0, 6, 0, 0, 0, 0]),
    (lambda v: np.linalg.eigvalsh(np.diag(v)).sum(), [1, 1, 1], [1, 1, 1]),
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("f", "point", "expected"), EDGES)
def test_edges_in_both_modes(f, point, expected):
    def forward(x):
        return nt.vmap(lambda v: nt.jvp(f, (x,), (v,))[1])(np.eye(len(x)))

    x = np.array(point, float)
    for derivative in (nt.grad(f), forward):
        assert_same(derivative(x), np.array(expected, float))
        check(derivative, x)


@pytest.mark.parametrize("wrap", [nt.partial_trace, lambda f: f])
@pytest.mark.filterwarnings("ignore::nbtrace.FallbackWarning")
def test_shapes_that_depend_on_values_have_gradients(wrap):
    def f(x):
        return np.sum(x[x > 0] ** 2) + np.unique(x)[0] * len(np.nonzero(x)[0])

    assert_same(wrap(nt.grad(f))(np.array([3.0, 0, -1, 2])), np.array([6.0, 0, 3, 4]))


RNG = np.random.default_rng(0)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: nt.vmap(np.add)(x, x.T), ValueError, "one size"),
        (lambda x: nt.vmap(np.add)(x, 1.0), ValueError, "no axes"),
        (lambda x: nt.vmap(np.add, (0,))(x, x), ValueError, "structure"),
        (lambda x: nt.vmap(np.sin, out_axes=None)(x), ValueError, "differs"),
        (lambda x: nt.vmap(lambda v: v if v[0] > 0 else v[1:])(x), nt.TraceError, "one path"),
        (lambda x: nt.vmap(lambda v: v[v > 0])(x), nt.TraceError, "depends on values"),
        (lambda x: nt.vmap(lambda v: v.fill(0))(x), nt.TraceError, "is mapped"),
        (lambda x: nt.jvp(np.sin, (x,), (x.T,)), ValueError, "tangent"),
        (
            lambda x: nt.jvp(lambda y: np.hypot.reduceat(y, [0]), (x,), (x,)),
            nt.TraceError,
            "reduceat",
        ),
        (lambda x: nt.jvp(np.sin, x, x), TypeError, "a tuple"),
        (lambda x: nt.jacobian(np.sin)(x > 0), TypeError, "floats"),
    ],
)
def test_misuse_names_the_line(call, error, message):
    with pytest.raises(error, match=rf"test_transforms.py:\d+.*{message}"):
        call(normal(2, 3))
