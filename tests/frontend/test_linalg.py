"""Linear algebra: where it runs, how accurate it is, and how it fails."""

import ctypes

import numpy as np
import pytest
from numpy.linalg import LinAlgError
from support import CONFIGURATIONS, assert_same, check, check_gradient, normal, run_python

import nbtrace as nt
from nbtrace.ops import lapack


def positive(size):
    return normal(size, size) @ normal(size, size).T + size * np.eye(size)


def everything(a):
    root, (sign, size) = np.linalg.cholesky(a), np.linalg.slogdet(a[::-1])
    return np.linalg.solve(a[::-1], root), np.linalg.inv(a), sign, size


def ops_of(fn, *args):
    return {node.op.name for node in nt.inspect(fn)(*args)["decompose"].graph.walk()}


@pytest.mark.parametrize("size", [1, 2, 4, 5, 6, 70])
def test_tiny_matrices_are_inline_and_large_ones_call_lapack_natively(size):
    check(everything, positive(size), configurations=[{}])
    assert ops_of(everything, positive(size)) & {"lapack", "host_op"} == (
        {"lapack"} if size > 5 else set()
    )


def test_sizes_that_change_share_one_program():
    def loss(a):
        factors = np.linalg.eigvalsh(a), np.linalg.qr(a)[1], np.linalg.svdvals(a[1:])
        return sum(np.sum(x**2) for x in (*everything(a), *factors))

    traced = nt.trace(nt.value_and_grad(loss), dynamic=True)
    for size in (7, 30, 4):
        assert_same(traced(positive(size)), nt.value_and_grad(loss)(positive(size)))
    assert traced.stats.compiles == 1


@pytest.mark.parametrize("size", [4, 9])
def test_a_cholesky_factor_is_not_factorised_again(size):
    def loss(a, y):
        root = np.linalg.cholesky(a)
        return np.sum(np.linalg.solve(root.T, np.linalg.solve(root, y)) ** 2)

    check_gradient(loss, positive(size), normal(size))
    assert "dgetrf" not in str(nt.inspect(nt.grad(loss))(positive(size), normal(size))["decompose"])


def test_inline_elimination_pivots():
    a = np.array([[1e-20, 1, 0], [0, 0, 1], [1, 1, 1]])
    check(lambda a: (np.linalg.solve(a, np.arange(3.0)), np.linalg.slogdet(a)), a)


@pytest.mark.parametrize("options", [*CONFIGURATIONS, None], ids=str)
@pytest.mark.parametrize("size", [3, 8])
@pytest.mark.parametrize(
    "function", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a[0, 0])]
)
def test_a_singular_matrix_raises_at_its_line_even_if_the_result_is_unused(function, size, options):
    def f(a):
        function(a)
        return a.sum()

    run = nt.grad(f) if options is None else nt.trace(nt.grad(f), **options)
    good, bad = np.stack([positive(size)] * 2), np.stack([positive(size), np.ones((size, size))])
    with pytest.raises(LinAlgError, match=r"test_linalg.py:\d+: (Singular|Matrix is not pos)"):
        run(bad)
    assert_same(run(good), np.ones_like(good))


def test_a_kalman_filter():
    def likelihood(a, noise, ys):
        def step(carry, y):
            mean, spread = a @ carry[0], a @ carry[1] @ a.T + np.eye(4)
            total = spread + np.diag(np.exp(noise))
            gain, error = np.linalg.solve(total, spread).T, y - mean
            term = error @ np.linalg.solve(total, error) + np.linalg.slogdet(total)[1]
            return (mean + gain @ error, spread - gain @ spread), term

        return nt.scan(step, (np.zeros(4), np.eye(4)), ys)[1].sum()

    check_gradient(likelihood, normal(4, 4) / 3, normal(4), normal(9, 4))


def test_the_residuals_of_a_deficient_fit_are_refused_only_if_they_are_used():
    a, b = np.ones((4, 2)), normal(4)
    check(lambda a, b: np.linalg.lstsq(a, b)[::2], a, b)
    with pytest.raises(nt.TraceError, match="full rank"):
        nt.trace(lambda a, b: np.linalg.lstsq(a, b)[1])(a, b)


def test_without_scipy_large_matrices_go_to_numpy():
    source = """
        import sys
        sys.modules["scipy"] = None
        import numpy as np, nbtrace as nt
        print(nt.trace(nt.grad(lambda a: np.linalg.slogdet(a)[1]))(np.eye(9) * 4).sum())
    """
    assert run_python(source) == "2.25"


@pytest.mark.parametrize("function", [lambda x: x.T @ x, lambda x: x.T.copy() @ x.T.copy().T])
def test_a_symmetric_product_is_computed_in_strips(function):
    x = normal(1100, 201)
    product = nt.trace(function)(x)
    assert_same(product, function(x))
    np.testing.assert_array_equal(product, product.T)
    assert str(nt.inspect(function)(x)["symmetric_products"]).count("matmul") == 4


def test_a_lapack_with_wide_integers_is_not_called(monkeypatch):
    @ctypes.CFUNCTYPE(None, *[ctypes.POINTER(ctypes.c_int64)] * 3)
    def version(major, minor, patch):
        major[0], minor[0], patch[0] = 3, 12, 0

    assert lapack.has_lapack()
    addresses = {"ilaver": ctypes.cast(version, ctypes.c_void_p).value}
    monkeypatch.setattr(lapack, "address_of", addresses.__getitem__)
    monkeypatch.setattr("nbtrace.passes.decompose.has_lapack", lapack.has_lapack.__wrapped__)
    a = normal(9, 9)
    assert_same(nt.trace(np.linalg.inv)(a), np.linalg.inv(a))
