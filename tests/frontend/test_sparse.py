"""`scipy.sparse` with traced entries, and sparse Jacobians. SciPy and dense forms are the truth."""

import numpy as np
import pytest
from scipy import optimize, sparse
from scipy.sparse import linalg
from support import normal

import nbtrace as nt

P = np.random.default_rng(0).uniform(0.5, 1, 6)
ROWS, COLUMNS = np.array([0, 1, 1, 2, 3, 1]), np.array([0, 1, 3, 2, 0, 1])
FIXED = sparse.csr_array(np.triu(normal(4, 4)) + 3 * np.eye(4))
OLD = sparse.diags([1.0, 4.0, 2.0], [-1, 0, 1], (4, 4))
LOAD = normal(4)


def triplets(p, kind=sparse.csr_array):
    return kind((p, (ROWS, COLUMNS)), shape=(4, 4))


def springs(p):
    stiffness = sparse.lil_matrix((7, 7))
    for i in range(6):
        ends = np.ix_([i, i + 1], [i, i + 1])
        stiffness[ends] += p[i] * np.array([[1, -1], [-1, 1]])
        stiffness[i, i] += p[i] ** 2
    stiffness[0, :] = 0
    stiffness[0, 0] = 1
    return stiffness.tocsr()


def chain(p):
    return sparse.diags_array([-p[:5], 3 * p, -p[:5]], offsets=[-1, 0, 1], format="csc")


def reused(p):
    factors = linalg.splu((triplets(p) + FIXED).tocsc())
    return factors.solve(factors.solve(normal(4, 2)), "T")


def stepped(p):
    solve, u = linalg.factorized(sparse.csc_array(FIXED)), p[:4]
    for _ in range(20):
        u = solve(3 * np.sin(u))
    return u


def operator(p):
    own = linalg.LinearOperator((4, 4), lambda x: FIXED @ x + p[:4] * x, dtype=float)
    return linalg.gmres(own, LOAD, rtol=1e-12)[0]


CASES = {
    "triplets": triplets,
    "coo": lambda p: triplets(p, sparse.coo_matrix),
    "compressed": lambda p: sparse.csc_matrix((p, [2, 0, 1, 1, 0, 3], [0, 2, 3, 3, 6])),
    "dense": lambda p: sparse.csr_array(p.reshape(2, 3)).T,
    "diags": lambda p: sparse.diags([p[:3], p[0], 2.0], [-1, 0, 2], (4, 4)),
    "kron": lambda p: (
        sparse.kron(triplets(p), OLD, "csr") + sparse.kron(sparse.eye(4), triplets(p * p))
    ),
    "blocks": lambda p: sparse.block_array(
        [[triplets(p), None], [FIXED, triplets(p).T]], format="csr"
    ),
    "stacks": lambda p: sparse.vstack(
        [sparse.tril(triplets(p)), sparse.block_diag([p[:4].reshape(2, 2)] * 2)]
    ),
    "lil": springs,
    "arithmetic": lambda p: (2 * triplets(p) - FIXED / p[0]).multiply(OLD).power(2) + p[1] * OLD,
    "with dense": lambda p: triplets(p) + np.outer(p[:4], LOAD) + (triplets(p) * p[2:]).toarray(),
    "slices": lambda p: triplets(p)[[3, 1, 1]][:, 1:],
    "elements": lambda p: (
        triplets(p)[1, 1] + triplets(p).diagonal() + triplets(p)[ROWS[:4], COLUMNS[:4]]
    ),
    "sums": lambda p: triplets(p).sum(0) + triplets(p).sum() * triplets(p).mean(axis=1),
    "matrix sums": lambda p: triplets(p, sparse.csr_matrix).sum(1),
    "constant products": lambda p: FIXED @ p[:4] + p[2:] @ FIXED + OLD * p[:4] + OLD.T.dot(p[1:5]),
    "products": lambda p: triplets(p) @ np.outer(p[:4], p) + (normal(6, 4) @ triplets(p)).T,
    "sparse products": lambda p: FIXED @ triplets(p) @ triplets(p, sparse.csc_array).T,
    "complex": lambda p: abs(
        linalg.spsolve(triplets(p * 1j) + FIXED, triplets(p * (1 + 1j)).conj() @ LOAD)
    ),
    "spsolve": lambda p: linalg.spsolve(springs(p), np.r_[p, 1]),
    "splu": reused,
    "factorized": stepped,
    "cg": lambda p: linalg.cg(chain(p), p, rtol=1e-12, M=sparse.diags_array(1 / p))[0],
    "gmres": operator,
    "eigsh": lambda p: linalg.eigsh(chain(p), 2, chain(p * 0 + 1) / 2, sigma=0)[0],
    "modes": lambda p: linalg.eigsh(chain(p), 2, which="SA")[1] ** 2,
}


def dense(x):
    return x.toarray() if sparse.issparse(x) else np.asarray(x)


def as_loss(function):
    weights = normal(*function(P).shape)
    return lambda p: np.sum(dense(function(p)) * weights)


def differences(f, x):
    return np.array([(f(x + h) - f(x - h)) / 2e-6 for h in 1e-6 * np.eye(len(x))])


@pytest.mark.sampled(one_in=5, with_all=1)
@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient(name):
    function, loss = CASES[name], as_loss(CASES[name])
    got, expected = nt.trace(function, backend="numpy")(P), function(P)
    assert type(got) is type(expected) and got.dtype == expected.dtype
    np.testing.assert_allclose(dense(got), dense(expected), 1e-9, 1e-12)
    for gradient in (nt.grad(loss), nt.trace(nt.grad(loss))):
        np.testing.assert_allclose(gradient(P), differences(loss, P), 1e-5, 1e-6)


@pytest.mark.sampled(one_in=4, with_all=2)
@pytest.mark.parametrize("name", ["products", "spsolve", "cg", "modes"])
def test_second_order_and_vmap(name):
    gradient, points = nt.grad(loss := as_loss(CASES[name])), np.stack([P, P[::-1]])
    np.testing.assert_allclose(nt.hessian(loss)(P), differences(gradient, P), 1e-4, 1e-5)
    mapped = nt.trace(nt.vmap(gradient), backend="numpy")(points)
    np.testing.assert_allclose(mapped, [*map(gradient, points)], 1e-6, 1e-9)


def assembled(p):
    matrix = sparse.lil_array((2, 2))
    matrix[0, 1] = p[0] ** 2
    return matrix.tocsr().sum()


def twice(p):
    return sparse.csr_array((p[:2], [0, 0], [0, 2]), shape=(1, 1))


FACTORS = linalg.splu(sparse.csc_array(FIXED))


@pytest.mark.parametrize(
    "loss",
    [
        assembled,
        lambda p: twice(p).power(2).sum() + twice(p).multiply(twice(p)).sum(),
        lambda p: LOAD @ (OLD @ OLD) @ p[:4],
        lambda p: FACTORS.solve(p[:4]) @ FACTORS.solve(p[2:], "T"),
        lambda p: linalg.norm(chain(p)),
        lambda p: linalg.spsolve_triangular(sparse.tril(chain(p)).tocsr(), p).sum(),
    ],
)
def test_less_usual_matrices(loss):
    value, gradient = nt.trace(nt.value_and_grad(loss), backend="numpy")(P)
    np.testing.assert_allclose(value, loss(P))
    np.testing.assert_allclose(gradient, differences(loss, P), 1e-5, 1e-8)


def test_entries_that_scipy_would_drop_are_not_shown():
    mean = nt.trace(lambda x: sparse.csr_array(x).data.mean())
    assert mean(np.full((2, 2), 3.0)) == 3
    with pytest.raises(nt.TraceError, match="dropped"):
        mean(np.eye(2))


def test_an_adjoint_system_without_a_solution_gives_nan():
    def potential(w):
        laplacian = sparse.diags([-w, np.r_[w, 0] + np.r_[0, w], -w], [-1, 0, 1])
        return linalg.cg(laplacian, np.array([1.0, 0, 0, -1]), rtol=1e-12)[0][0]

    assert np.isnan(nt.grad(potential)(np.array([1.1, 0.6, 2.1]))).all()


def test_a_gradient_by_a_matrix_has_its_pattern():
    gradient = nt.trace(nt.grad(lambda a, x: np.sum((a @ x) ** 2)))
    for matrix in (FIXED, 2 * FIXED, FIXED.T, sparse.coo_matrix(OLD)):
        got, whole = gradient(matrix, LOAD), 2 * np.outer(matrix @ LOAD, LOAD)
        assert type(got) is type(matrix) and got.nnz == matrix.nnz
        np.testing.assert_allclose(got.toarray(), whole * (matrix.toarray() != 0))
    assert gradient.stats.traces == 3


def test_an_outside_matrix_is_read_at_each_call():
    matrix = FIXED.copy()
    product = nt.trace(lambda x: matrix @ x + linalg.norm(matrix))
    for change in (
        lambda: None,
        lambda: matrix.data.fill(2),
        lambda: matrix.indices.__setitem__(-1, 0),
    ):
        change()
        np.testing.assert_allclose(product(LOAD), matrix @ LOAD + linalg.norm(matrix))


def test_a_backward_does_not_factorise_again(monkeypatch):
    count, splu = [], linalg.splu

    def loss(p):
        u = p
        for step in range(9):
            u = linalg.spsolve(chain(p + step), u)
        return u.sum()

    step = nt.trace(nt.grad(loss), backend="numpy")
    step(2 * P)
    monkeypatch.setattr(
        linalg, "splu", lambda *args, **kwargs: count.append(1) or splu(*args, **kwargs)
    )
    np.testing.assert_allclose(step(P), differences(loss, P), 1e-5)
    assert len(count) == 9


def test_nothing_is_made_dense():
    def energy(k):
        laplacian = sparse.diags_array([-k[1:], 2 * k, -k[1:]], offsets=[-1, 0, 1]).tocsr()
        return (laplacian[1:, 1:] @ laplacian[1:, 1:].T).sum()

    np.testing.assert_allclose(nt.grad(energy)(k := np.ones(300_000)) @ k, 2 * energy(k))


# Sparse Jacobians

EDGES = np.array([[0, 1], [1, 2], [2, 5], [3, 4], [5, 0]])


def in_a_loop(x):
    r = np.zeros(len(x))
    for i in range(1, len(x) - 1):
        r[i] = x[i - 1] * x[i] if x[i] > 0.7 else np.sin(x[i + 1])
    return r


def recurring(x):
    total, r = 0.0, []
    for value in np.tile(x[:3], 3):
        r.append(total := np.sin(total) + value)
    return np.array(r)


def flows(x):
    r = np.zeros(6)
    np.add.at(r, EDGES[:, 0], np.tanh(x[EDGES[:, 1]] - x[EDGES[:, 0]]))
    return r


RESIDUALS = {
    "stencil": (lambda x: x[2:] - 2 * x[1:-1] + x[:-2] ** 2, 12),
    "loop": (in_a_loop, 12),
    "recurrence": (recurring, 24),
    "gathers": (flows, 10),
    "long row": (lambda x: np.append(x**2, x.sum()), 12),
    "long column": (lambda x: x[1:] * x[0], 10),
    "cumsum": (lambda x: np.cumsum(x.reshape(2, 3), 1), 12),
    "sparse product": (lambda x: FIXED @ x[:4] ** 2, 10),
    "mask": (lambda x: np.where(x > 0.7, np.roll(x, 1), x), 12),
}


@pytest.mark.sampled(one_in=2, with_all=1)
@pytest.mark.parametrize("name", RESIDUALS)
def test_sparse_jacobian(name):
    function, count = RESIDUALS[name]
    compiled = nt.trace(nt.jacobian(function, sparse=True))
    for got, x in [
        (nt.jacobian(function, sparse=True)(P), P),
        (compiled(P), P),
        (compiled(P[::-1]), P[::-1]),
    ]:
        assert type(got) is sparse.csr_array and got.nnz == count
        expected = differences(lambda x: function(x).ravel(), x).T
        np.testing.assert_allclose(got.toarray(), expected, 1e-6, 1e-8)


def test_the_pattern_follows_an_index_argument():
    compiled = nt.trace(nt.jacobian(lambda x, at: x[at] ** 2, sparse=True))
    for at in (ROWS, COLUMNS):
        got = compiled(P, at)
        assert got.nnz == 6
        np.testing.assert_allclose(got.toarray(), 2 * P * np.eye(6)[at])


@pytest.mark.slow
def test_scipy_takes_sparse_derivatives_as_they_are():
    x = np.zeros(40)
    curvature = nt.trace(nt.hessian(optimize.rosen, sparse=True))
    assert curvature(x).nnz == 3 * 40 - 2
    np.testing.assert_allclose(curvature(x + 0.3).toarray(), optimize.rosen_hess(x + 0.3))
    best = optimize.minimize(
        optimize.rosen, x, jac=optimize.rosen_der, hess=curvature, method="trust-constr"
    )
    np.testing.assert_allclose(best.x, 1, 1e-5)


@pytest.mark.slow
def test_a_large_implicit_problem_is_solved_sparsely():
    def residual(u, load):
        return 3 * u - np.roll(u, 1) - np.roll(u, -1) + u**3 - load

    solved = nt.implicit(lambda load: np.ones(len(load)), residual)
    np.testing.assert_allclose(
        nt.trace(nt.grad(lambda f: solved(f).sum()))(np.full(50_000, 2.0)), 1 / 4
    )
