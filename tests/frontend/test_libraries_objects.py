"""Any library's object can be captured, and what is read of it is never stale."""

import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.sparse
import scipy.stats
from sklearn.linear_model import LinearRegression
from sklearn.preprocessing import StandardScaler

import nbtrace as nt

X = np.arange(1.0, 5.0)


def follows(fn, change):
    traced, values = nt.trace(nt.value_and_grad(fn), backend="numpy"), []
    for _ in range(2):
        slope = [(fn(X + step) - fn(X - step)) / 2e-6 for step in 1e-6 * np.eye(4)]
        values.append(fn(X))
        for _ in range(2):
            np.testing.assert_allclose(np.hstack(traced(X)), [fn(X), *slope], 1e-6, 1e-7)
        change()
    assert values[0] != values[1] and not traced.stats.fallbacks


def test_scipy_s_and_numpy_s():
    spline, matrix = scipy.interpolate.CubicSpline(X, X**2), scipy.sparse.csr_array(np.eye(4))
    prior, series = scipy.stats.norm(1.0, scale=2.0), np.polynomial.Polynomial([1.0, 2, 3])
    grid = X / 2
    follows(lambda p: p @ spline(grid) + p[0] * spline.derivative()(2.5), lambda: spline.c.fill(3))
    follows(lambda p: p @ (matrix.T @ np.ones(4)) * matrix.shape[0], lambda: matrix.data.fill(3))
    follows(lambda p: prior.logpdf(p).sum() + prior.std(), lambda: prior.kwds.update(scale=5.0))
    follows(lambda p: p @ series(grid), lambda: series.coef.fill(2))


def test_scikit_learn_s():
    data = np.random.default_rng(0).random((9, 4))
    model, scaler = LinearRegression().fit(data, data[:, 0]), StandardScaler().fit(data)
    follows(lambda p: p @ model.coef_ + model.predict(data)[0], lambda: model.fit(data, data[:, 1]))
    follows(lambda p: scaler.transform(data)[0] @ p, lambda: scaler.fit(data * 2))


@pytest.mark.slow
@pytest.mark.parametrize(
    "read",
    [
        lambda data, p: (p * data.values).sum(),
        lambda data, p: np.sum(p * np.asarray(data)),
        lambda data, p: p[0] * float(data.sel(t=20)),
        lambda data, p: p[0] * data.mean("t").item() * data.sizes["t"],
        lambda data, p: p @ (data * 2).to_numpy() + p @ data.coords["t"].values,
        lambda data, p: p @ data.to_dataset(name="y")["y"].data,
    ],
)
def test_xarray(read):
    import xarray

    data = xarray.DataArray(X**2, {"t": [10, 20, 30, 40]})
    follows(lambda p: read(data, p), lambda: data.values.fill(7))


@pytest.mark.slow
@pytest.mark.parametrize(
    "read",
    [
        lambda nx, graph, p: sum((p[i] - p[j]) ** 2 for i, j in graph.edges),
        lambda nx, graph, p: sum(p[i] * w for i, _, w in graph.edges(data="weight", default=1)),
        lambda nx, graph, p: sum(p[i] * p[j] for i in graph for j in graph.neighbors(i)),
        lambda nx, graph, p: p @ nx.to_numpy_array(graph) @ p,
        lambda nx, graph, p: p @ nx.laplacian_matrix(graph).toarray() @ p,
        lambda nx, graph, p: p[0] * nx.shortest_path_length(graph, 0, 3) + graph.degree[0],
    ],
)
def test_networkx(read):
    import networkx

    graph = networkx.path_graph(4)
    follows(lambda p: read(networkx, graph, p), lambda: graph.add_edge(0, 3, weight=2.5))


@pytest.mark.slow
def test_a_large_graph_costs_only_what_is_read():
    import networkx

    graph = networkx.path_graph(50_000)
    fn = nt.trace(lambda p: sum(p[j] for j in graph[1]), backend="numpy")
    assert fn(X) == X[0] + X[2]
    graph.add_edge(100, 200)
    assert fn(X) == X[0] + X[2] and fn.stats.traces == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["params", "bse", "resid"])
def test_statsmodels(name):
    import statsmodels.api as sm

    data = pd.DataFrame(np.random.default_rng(0).random((9, 4)))
    fits = [sm.OLS(np.arange(9.0), data).fit()]

    def refit():
        fits[0] = sm.OLS(np.arange(9.0) ** 2, data).fit()

    follows(lambda p: p @ np.asarray(getattr(fits[0], name))[:4] + fits[0].rsquared, refit)
