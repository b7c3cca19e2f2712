"""The largest products in float64 go to the BLAS."""

import numpy as np
import pytest
import scipy.linalg  # noqa: F401
from support import assert_same, normal

import nbtrace as nt
from nbtrace.passes import blas_calls


@pytest.fixture(autouse=True)
def however_small(monkeypatch):
    monkeypatch.setattr(blas_calls, "FEWEST_TERMS", 0)
    monkeypatch.setattr(blas_calls, "SHORTEST_SIDE", 2)


def routines(function, *args):
    graph = nt.inspect(function, backend="cpu")(*args)["decompose"].graph
    return [node.attrs["routine"] for node in graph.walk() if node.op.name == "lapack"]


@pytest.mark.parametrize(
    ("function", "shapes", "routine"),
    [
        (lambda a, b: a @ b, [(7, 9), (9, 5)], "dgemm"),
        (lambda a, b: a.T @ b, [(9, 7), (9, 5)], "dgemm"),
        (lambda a, b: a @ b.T, [(7, 9), (5, 9)], "dgemm"),
        (lambda a, b: a.T @ b.T.T.T, [(9, 7), (5, 9)], "dgemm"),
        (lambda a, b: a[::2, 1:] @ np.exp(b), [(14, 10), (9, 5)], "dgemm"),
        (lambda a: a.T @ a.T, [(7, 7)], "dgemm"),
        (lambda a: a.T @ a, [(9, 7)], "dsyrk"),
        (lambda a: a @ a.T, [(9, 7)], "dsyrk"),
    ],
)
def test_each_layout(function, shapes, routine):
    args = [normal(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    assert routines(function, *args) == [routine]
    traced = nt.trace(function, backend="cpu")
    assert_same(traced(*(x * np.nan for x in args)), function(*args) * np.nan)
    assert_same(traced(*args), function(*args))
    assert_same(traced(*map(np.asfortranarray, args)), function(*args))


def test_the_gradient_s_products_go_there_too():
    a, b = normal(7, 9), normal(9, 5)
    gradient = nt.grad(lambda a, b: np.sum(np.sin(a @ b)), (0, 1))
    assert routines(gradient, a, b) == ["dgemm"] * 3
    slope = np.cos(a @ b)
    assert_same(nt.trace(gradient, backend="cpu")(a, b), (slope @ b.T, a.T @ slope))


def test_single_precision_stays():
    assert routines(lambda a: a @ a, normal(9, 9, dtype=np.float32)) == []
