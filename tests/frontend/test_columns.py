"""pandas' Series and DataFrames, against the plain function on the real ones."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import nbtrace as nt

W = np.array([0.7, -0.4])


def traced(fn, **options):
    return nt.trace(fn, backend="numpy", **options)


def table(seed=0, n=9, index=None):
    rng = np.random.default_rng(seed)
    columns = {name: rng.uniform(0.5, 2, n) for name in ("x", "y", "gaps")}
    columns["gaps"][[seed % n, 4]] = np.nan
    columns |= {"k": rng.integers(0, 2, n), "flag": rng.random(n) < 0.5, "text": ["a"] * n}
    columns["single"] = columns["x"].astype(np.float32)
    return pd.DataFrame(columns, index=index).assign(
        nullable=lambda df: df.k.astype("Int64"), nothing=np.nan
    )


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif isinstance(expected, pd.Series):
        rtol = 1e-6 if expected.dtype == np.float32 else 1e-12
        pd.testing.assert_series_equal(got, expected, rtol=rtol, atol=0)
    else:
        rtol = 1e-6 if np.asarray(expected).dtype == np.float32 else 1e-12
        np.testing.assert_allclose(got, expected, rtol=rtol, strict=True)


def slopes(fn, w, *args):
    steps = np.eye(len(w)) * 1e-6
    return np.array([(fn(w + h, *args) - fn(w - h, *args)) / 2e-6 for h in steps])


def accumulated(w, df):
    mean = np.zeros(len(df))
    mean += w[0] * df.gaps
    other = mean
    mean += w[1] * df.x
    return np.mean(other**2)


def recurrence(w, df):
    level, total, y = 0.0, 0.0, df.y
    for t in range(len(y)):
        level = w[0] * level + y[t] + df["x"].iloc[t]
        total += level**2
    for a, b in zip(df.x, df.k, strict=True):
        total += a * b * w[1]
    return total


def carried(w, df):
    r = df.x * w[0]
    for _ in range(20):
        r = np.sin(r) + w[1]
    if w[0] > 0:
        r = r * 2
    return r.sum()


LOSSES = [
    accumulated,
    recurrence,
    carried,
    lambda w, df: np.sum((df["y"] - w[0] * df["x"] - w[1]) ** 2),
    lambda w, df: np.mean((df.gaps * w[0] - w[1]) ** 2),
    lambda w, df: np.log(df.x * w[0] - 0.8).sum(),
    lambda w, df: (df.gaps * w[0] + df.y * w[1]).std() + np.std(df.gaps * w[0]),
    lambda w, df: (w[0] / df.gaps).max() + np.min(df.gaps ** w[1]) + np.prod(df.gaps * w[0]),
    lambda w, df: np.sum((df[["x", "y"]].to_numpy() @ w - df.gaps) ** 2),
    lambda w, df: np.sum((df[["x", "k"]] @ w - df.y) ** 2) + df[["x", "y"]].dot(w).mean(),
    lambda w, df: df.x @ (df.y * w[0]) + df.x.dot(w[1] * df.y.values) + np.dot(df.x, df.y * w[0]),
    lambda w, df: stats.norm.logpdf(df.y, w[0] * df.x, np.exp(w[1])).sum(),
    lambda w, df: stats.poisson(np.exp(w[0] * df.x)).logpmf(df.k).sum(),
    lambda w, df: special.expit(w[0] * df.gaps).sum() + special.logsumexp(df.x * w[1]),
    lambda w, df: special.xlogy(df.k, df.gaps * w[0]).sum() + np.hypot(df.gaps, w[1]).sum(),
    lambda w, df: np.multiply(df.gaps, w[0]).sum() + np.maximum(w[1], df.gaps - 2).sum(),
    lambda w, df: np.where(df.x > w[0], df.y * w[1], w[0]).sum() + np.sum(w[df.k] * df.gaps),
    lambda w, df: np.asarray(df.x * w[0])[1:].sum() + np.array([df.x, df.y * w[1]]).std(),
    lambda w, df: (df.x * w[0]).diff().abs().sum() + (df.gaps * w[1]).cumsum().sum(),
    lambda w, df: df.gaps.fillna(w[0]).var() + df.x.clip(upper=2 * w[0]).sum(),
    lambda w, df: sum(df.x * w[0]) + max(df.y * w[1]) + (np.ones(9) * df.gaps * w[1]).sum(),
    lambda w, df: (float(w[0]) * df.gaps).sum() + (df.gaps - float(w[1])).sum(),
]


@pytest.mark.sampled(one_in=2)
@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("loss", LOSSES)
def test_a_loss_and_its_gradient(loss):
    frames = [table()]
    passed = traced(nt.value_and_grad(loss))
    captured = traced(nt.value_and_grad(lambda w: loss(w, frames[0])))
    for seed in range(3):
        df = frames[0] = table(seed)
        for value, gradient in passed(W, df), captured(W), nt.value_and_grad(loss)(W, df):
            np.testing.assert_allclose(value, loss(W, df), rtol=1e-12)
            np.testing.assert_allclose(gradient, slopes(loss, W, df), rtol=1e-6, atol=1e-7)
    assert passed.stats.traces == captured.stats.traces == 1


COLUMNS = ["gaps", "k", "flag", "single"]
ON_ANY_COLUMN = [
    lambda s: [s.sum(), s.mean(), s.var(), s.std(), s.max(), s.min(), s.prod(), s.count()],
    lambda s: [np.sum(s), np.mean(s, axis=0), np.var(s), np.std(s, ddof=1), np.max(s), np.any(s)],
    lambda s: [s.all(), s.sum(skipna=False), s.mean(skipna=False), s.var(skipna=False)],
    lambda s: [s * 2, 2.5 - s, s * np.float64(2), np.float32(2) * s, s**2, -s, abs(s), s + s],
    lambda s: [s / 3, s // 0.3, s % 0.3, s > 1, (s > 1) & ~(s == 2), s * np.arange(9), [2] * 9 + s],
    lambda s: [s.cumsum(), s.isna(), s.notna(), s.astype(float), s.copy(), s.to_numpy(float)],
    lambda s: [s[1:], s.iloc[::-2], s.iloc[-1], s[12], s[2:] * s.iloc[2:], list(s), sum(s)],
    lambda s: [len(s), s.shape, isinstance(s, pd.Series), isinstance(s, np.ndarray), 12 in s],
    lambda s: [np.maximum(s, np.float64(1)), np.asarray(s), np.ones((2, 9)) @ s, np.zeros_like(s)],
    lambda s: pd.Series(s.values * 2, index=s.index, name="twice"),
]


@pytest.mark.parametrize("name", COLUMNS)
@pytest.mark.parametrize("fn", ON_ANY_COLUMN)
def test_results_have_pandas_types_labels_and_names(fn, name):
    compiled = traced(fn)
    for seed in range(3):
        s = table(seed, index=pd.Index(np.arange(9) + 10 + seed, name="day"))[name]
        assert_same(compiled(s), fn(s))
    assert compiled.stats.traces <= 2  # the position of a label is an int, static at first


@pytest.mark.parametrize(
    "fn",
    [
        lambda df: [df.x.shift(), df.x.shift(-2), df.x.shift(20), df.gaps.diff(2), df.x.shift(0)],
        lambda df: [df.gaps.clip(1, 1.5), df.x.clip(1.5, 1), np.clip(df.gaps, None, 1)],
        lambda df: [df.x.where(df.flag), df.x.where(df.k > 0, df.y), df.gaps.fillna(df.x)],
        lambda df: [df.x + df.y, np.arctan2(df.x, df.y), np.exp(df.x), special.gammaln(df.x)],
        lambda df: [df.nothing.sum(), float(df.nothing.mean()), float(df.nothing.max())],
        lambda df: [df[["k", "single"]].values, df[["x", "flag"]].to_numpy(float), df.shape],
        lambda df: [df.nullable.to_numpy(dtype=float), df.index.to_numpy(), "x" in df, len(df)],
        lambda df: [df[df.columns[:2]].values, np.asarray(df[["x", "y"]]), df[["x", "y"]] @ W],
        lambda df: [special.softmax(df.x), stats.norm.cdf(df.gaps), special.log_softmax(df.x)],
        lambda df: [np.stack([df.x, df.y]), np.column_stack([df.x, df.k]), np.outer(df.x, df.y)],
        lambda df: [np.diff(df.gaps), np.interp(df.x, [0, 2], W), np.polyval(W, df.x)],
        lambda df: [np.average(df.gaps, weights=df.x), np.median(df.gaps), np.sort(df.x)],
        lambda df: [np.nansum(df.gaps), np.nanmean(df.gaps), np.linalg.norm(df.gaps)],
        lambda df: [np.cov(df.x, df.y), np.corrcoef(df.x, df.y), np.convolve(df.x, W)],
        lambda df: [np.tile(df.x, 2), np.append(df.x, 1), np.copy(df.x), np.vander(df.x, 2)],
        lambda df: [np.diag(df.x), np.atleast_1d(df.x), np.expand_dims(df.x, 1), np.size(df.x)],
        lambda df: [np.select([df.flag], [df.x]), np.einsum("i,i->i", df.x, df.gaps)],
        lambda df: [np.hstack([df.x, df.y]), np.bincount(df.k, df.x, 2), np.inner(df.x, df.gaps)],
    ],
)
def test_methods_and_functions_on_a_frames_columns(fn):
    assert_same(traced(fn)(df := table(1, index=np.arange(9) * 2)), fn(df))


def test_nothing_goes_stale():
    df, s = table(), table(1).x
    fn = lambda w: (df.x * w[0] + s).sum()  # noqa: E731
    compiled = traced(fn)
    for step in range(4):
        assert_same(compiled(W), fn(W))
        df.loc[2, "x"] = step
        assert_same(compiled(W), fn(W))
        df["x"], s.iloc[3] = df.y * step, np.nan
        df.insert(0, f"new{step}", 1.0)
    assert compiled.stats.traces == 1
    df["x"] = df.k
    assert_same(compiled(W), fn(W))
    s.index = s.index[::-1]
    with pytest.raises(nt.TraceError, match="indexes differ"):
        compiled(W)


def test_a_function_without_source_sees_changes():
    scope = {"df": table(), "np": np}
    fn = eval("lambda w: np.sum(df['x'].to_numpy() * w[0])", scope)
    compiled = traced(fn)
    for step in range(3):
        scope["df"].loc[1, "x"] = step
        assert_same(compiled(W), fn(W))


def test_a_series_argument_may_change_its_length_and_name():
    compiled = traced(fn := lambda s: (s - s.mean()) / len(s))
    for n in range(5, 10):
        assert_same(compiled(s := table(n, n).gaps), fn(s))
    assert compiled.stats.traces == 2
    assert_same(compiled(s := s.rename(3)), fn(s))


def test_natively_and_checked():
    def fn(w, df, s):
        return (residual := df.gaps - w[0] * s), np.mean(residual**2)

    for compiled in nt.trace(fn), traced(fn, check=True):
        for seed in range(4):
            df = table(seed, index=list("abcdefghi"))
            assert_same(got := compiled(W, df, df.x), fn(W, df, df.x))
            got[0].iloc[0] = 1  # a result is the caller's own


@pytest.mark.parametrize("wrap", [traced, lambda fn: fn])
def test_derivatives_of_and_by_a_series(wrap):
    df = table(index=list("abcdefghi"))
    jacobian = wrap(nt.jacobian(lambda w, df: df.y - w[0] * df.x - w[1]))(W, df)
    assert_same(jacobian, np.column_stack([-df.x, -np.ones(9)]))
    assert_same(
        wrap(nt.grad(lambda s: np.sum(s**2) * s["b"]))(df.x).iloc[2:], 2 * df.x[2:] * df.x.b
    )
    hessian = wrap(nt.hessian(lambda w: np.sum((df.gaps * w[0]) ** 2)))(W)
    assert_same(hessian, np.diag([2 * np.sum(df.gaps**2), 0]))


def test_an_eager_gradient_of_a_traced_function():
    loss, df = LOSSES[4], table()
    np.testing.assert_allclose(nt.grad(traced(loss))(W, df), slopes(loss, W, df), rtol=1e-6)
    inner = traced(lambda s: s * 2)
    assert_same(nt.grad(lambda w: inner(w[0] * df.x).sum())(W), np.array([2 * df.x.sum(), 0]))


@pytest.mark.parametrize("wrap", [traced, lambda fn: fn])
def test_a_series_that_is_stored_outside_is_a_real_one(wrap):
    kept, df = {"residual": None}, table()

    def loss(w):
        kept["residual"] = residual = df.y - w[0] * df.x
        return residual.var()

    wrap(nt.grad(loss))(W)
    assert_same(kept["residual"], df.y - W[0] * df.x)


def assigns(w, df):
    df["z"] = df.x * w[0]


def updates(w, df):
    s = df.x
    s += w[0]


def writes(w, df):
    df.x.values[0] = w[0]


REFUSED = [
    assigns,
    updates,
    writes,
    lambda w, df: df.x[1:] - df.x[:-1],
    lambda w, df: df.nullable * w[0],
    lambda w, df: w[0] * df.nullable,
    lambda w, df: df.text == "a",
    lambda w, df: df.groupby("k"),
    lambda w, df: df.x.rolling(2),
    lambda w, df: df.x[df.x > w[0]],
    lambda w, df: df[df.flag],
    lambda w, df: df[["x", "y"]] * w,
    lambda w, df: df[["x", "flag"]].values,
    lambda w, df: df.k // 0,
    lambda w, df: df.x.sum(min_count=1),
    lambda w, df: np.argmax(df.gaps),
    lambda w, df: np.add.reduce(df.gaps),
    lambda w, df: pd.isna(df.gaps),
    lambda w, df: df.x.index[0],
]


@pytest.mark.parametrize("fn", REFUSED)
def test_the_rest_is_refused_at_its_line(fn):
    with pytest.raises(nt.TraceError, match=r"test_columns.py:\d+: (?s:.*)(to_numpy|on a copy)"):
        traced(fn)(W, table())


def test_what_is_refused_runs_under_partial_trace():
    def fn(w, df):
        return np.sum(df.groupby("k").x.transform("mean") * w[0])

    with pytest.warns(nt.FallbackWarning):
        gradient = nt.grad(nt.partial_trace(fn))(W, df := table())
    assert_same(gradient, np.array([df.x.sum(), 0]))


def test_a_plain_series_cannot_take_a_gradient_in_place():
    with pytest.raises(nt.TraceError, match=r"a = a \+ b"):
        nt.grad(updates)(W, table())
    with pytest.raises(nt.TraceError, match="assignment"):
        nt.grad(assigns)(W, table())


def test_a_missing_label_is_a_key_error():
    for fn in (lambda df: df["absent"], lambda df: df.x[-1], lambda df: df[["x"]]["y"]):
        with pytest.raises(KeyError):
            traced(fn)(table())


def test_pandas_is_not_imported():
    code = "import sys, nbtrace; nbtrace.grad(abs)(1.0); sys.exit('pandas' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
