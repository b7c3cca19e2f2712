"""An eager tape learns the calls that it meets often. They must then do what they did before."""

import gc
import tracemalloc
import warnings

import numpy as np
import pytest
from function_samples import SAMPLES, VARIED
from support import assert_same, normal

import nbtrace as nt
from nbtrace.core import pytree
from nbtrace.frontend.overloads.numpy import expansions
from nbtrace.frontend.tracers import plain_ops, registry

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

OFTEN = expansions.CALLS_BEFORE_STAGING + 2


@pytest.fixture(autouse=True)
def nothing_is_learnt_yet():
    expansions._calls.clear()
    plain_ops.EXPANSIONS.clear()


def by_vjp(function, args):
    out, pullback = nt.vjp(function, *args)
    return out, pullback(pytree.tree_map(np.ones_like, out))


def by_manager(function, args):
    tensors = [*map(nt.tensor, args)]
    with nt.GradManager().attach(tensors) as gm:
        leaves = [x for x in pytree.flatten(function(*tensors))[0] if isinstance(x, nt.Tensor)]
        gm.backward(sum(np.sum(x.real * 1.0) for x in leaves))
    return [x.numpy() for x in leaves], [x.grad is None or x.grad.numpy() for x in tensors]


def outcome(differentiate, sample):
    names = [name for name in sample.operands if name in VARIED]

    def function(*varied):
        return sample.function(*(sample.operands | dict(zip(names, varied, strict=True))).values())

    try:
        return differentiate(function, [sample.operands[name] for name in names])
    except Exception as error:
        return type(error).__name__


@pytest.mark.sampled(one_in=10)
@pytest.mark.parametrize("differentiate", [by_vjp, by_manager])
@pytest.mark.parametrize("sample", [x for x in SAMPLES if x.name.startswith("np.")], ids=repr)
def test_a_learnt_call_gives_what_its_overload_gives(sample, differentiate, monkeypatch):
    monkeypatch.setattr(expansions, "CALLS_BEFORE_STAGING", 0)
    expected = outcome(differentiate, sample)
    monkeypatch.setattr(expansions, "CALLS_BEFORE_STAGING", 1)
    expansions._calls.clear()
    for _ in range(2):
        assert_same(outcome(differentiate, sample), expected)


def test_a_learnt_call_warns_only_where_numpy_does():
    x = np.array([-np.inf, 0.0, 1.0])
    for function in (np.sinc, np.var, np.nanmean, lambda x: x[:, None] / x, np.linalg.norm):
        counts = []
        for _ in range(OFTEN):
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                nt.vjp(function, x)
            counts.append(len(caught))
        assert len(set(counts)) == 1


def test_python_floats_stay_python_floats():
    def loss(x, y):
        z = -x * y + 2 - x * 1e308 * 0.0
        assert type(z * np.float32(1)) is np.float32 and isinstance(z, float)
        return np.sum(z * np.arange(3, dtype=np.float32)) + np.cos(x) * y

    for _ in range(OFTEN):
        gradient = nt.grad(loss, (0, 1))(0.5, 2.0)
        np.testing.assert_allclose(gradient, (-6 - 2 * np.sin(0.5), np.cos(0.5) - 1.5), 1e-6)


def test_a_model_is_learnt_and_its_data_may_change():
    def loss(w, x):
        return np.mean(np.sum((x @ w - w[:1]) ** 2, axis=1))

    for seed in range(OFTEN):
        w, x = normal(3, 2, seed=seed), normal(5, 3, seed=seed + 10)
        residual = 2 * (x @ w - w[:1]) / 5
        expected = x.T @ residual - np.outer([1, 0, 0], residual.sum(0))
        np.testing.assert_allclose(nt.grad(loss)(w, x), expected)
    learnt = {signature[0] for signature in plain_ops.EXPANSIONS}
    assert {np.mean, np.sum, np.matmul, np.subtract} <= learnt


def test_a_learnt_view_follows_writes_both_ways():
    def loss(x):
        y = 2 * x
        tail, flipped = y[1:], y.T
        y[2] = y[0] * y[1]
        tail[0] = 5.0
        return np.sum(tail * flipped.T[:2])

    x = normal(3, 2)
    expected = np.stack([10 + 20 * x[1], 20 * x[0], np.zeros(2)])
    for _ in range(OFTEN):
        value, gradient = nt.value_and_grad(loss)(x)
        np.testing.assert_allclose(value, loss(x))
        np.testing.assert_allclose(gradient, expected)


def test_an_idiom_is_seen_across_a_call_that_is_learnt_between_its_parts():
    def sigmoid(w, x):
        is_positive, small = x @ w >= 0, np.exp(-abs(x @ w))
        return np.sum(np.where(is_positive, 1, small) / (1 + small))

    nt.grad(lambda w: np.sum(np.ones((2, 3)) @ w))(np.zeros(3))
    for _ in range(OFTEN):
        np.testing.assert_allclose(nt.grad(sigmoid)(np.zeros(3), np.ones((2, 3))), 0.5)


def test_the_sign_of_a_zero_is_part_of_a_signature():
    for zero in [0.0] * OFTEN + [-0.0]:
        out, _ = nt.vjp(lambda x, zero=zero: np.where([True, False], x, zero), np.ones(2))
        assert np.signbit(out[1]) == np.signbit(zero)


def test_an_overload_that_is_registered_later_is_used(monkeypatch):
    gradient = nt.grad(lambda x: np.mean(x))
    for _ in range(OFTEN):
        gradient(np.ones(2))
    monkeypatch.setitem(registry.REGISTERED, np.mean, None)  # so that it is removed afterwards
    nt.register(np.mean)(lambda x: 3 * x[0])
    np.testing.assert_array_equal(gradient(np.ones(2)), [3, 0])


def test_what_is_learnt_holds_no_array():
    x, y = normal(100_000), normal(2, 100_000)
    gradient = nt.grad(lambda x: np.sum((x * y).reshape(4, -1)[:, 1:]))
    gradient(x)
    tracemalloc.start()
    for _ in range(OFTEN):
        gradient(x)
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert plain_ops.EXPANSIONS and kept < x.nbytes / 2
