"""Traced functions, tensors and optimisers in other processes."""

import copy
import pickle

import numpy as np
import pytest
from support import assert_same, normal, run_script

import nbtrace as nt

X = normal(4)


def plain(x):
    return np.sum(np.sin(x))


@nt.trace(backend="numpy")
def decorated(x):
    return np.sum(np.sin(x))


class Model:
    def __init__(self):
        self.w = nt.tensor(X)
        self.optimiser = nt.optim.AdamW([self.w], lr=0.1)
        self.gm = nt.GradManager().attach(self.w)

    @nt.trace(backend="numpy")
    def step(self):
        with self.gm:
            self.gm.backward(plain(self.w))
        self.optimiser.step()
        self.optimiser.zero_grad()


def through_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize(
    ("fn", "expected"),
    [
        (decorated, plain(X)),
        (nt.trace(nt.grad(plain), backend="numpy"), np.cos(X)),
        (nt.trace(nt.vmap(nt.grad(decorated, argnums=0)), backend="numpy"), np.cos(X)),
        (nt.partial_trace(nt.hessian(nt.checkpoint(plain))), -np.diag(np.sin(X))),
    ],
)
def test_a_function_comes_back_with_its_options(fn, expected):
    twin = through_pickle(fn)
    assert_same(twin(X), expected)
    assert twin._settings == fn._settings


def test_a_model_goes_on_training_where_it_was():
    model = Model()
    model.step()
    twin = through_pickle(model)
    for _ in range(2):
        model.step()
    assert not np.allclose(twin.w.numpy(), model.w.numpy())
    for _ in range(2):
        twin.step()
    assert_same(twin.w.numpy(), model.w.numpy())


def through_numba(fn):
    return nt.to_numba(nt.grad(fn), X)


def through_torch(fn):
    return nt.to_torch(nt.grad(fn))


def compiled_gradient(fn):
    return nt.trace(nt.grad(nt.checkpoint(fn)))


class Scaled:
    def __init__(self, transform):
        self.k = 1.0
        self.slope = transform(self.loss)

    def loss(self, x):
        return np.sum(self.k * x)


@pytest.mark.parametrize("copier", [copy.deepcopy, through_pickle])
@pytest.mark.parametrize(
    "transform",
    [
        nt.grad,
        nt.jacobian,
        compiled_gradient,
        through_numba,
        pytest.param(through_torch, marks=pytest.mark.slow),
    ],
)
def test_a_copied_model_reads_its_own_attributes(copier, transform):
    twin = copier(model := Scaled(transform))
    twin.k = 5.0
    assert [np.asarray(own.slope(X)).tolist() for own in (model, twin)] == [[1] * 4, [5] * 4]


@pytest.mark.parametrize("copier", [copy.deepcopy, through_pickle])
def test_a_copied_tensor_has_a_copy_of_the_gradient(copier):
    w = nt.tensor(X)
    w.grad = nt.tensor(2 * X)
    twin = copier(w)
    w.grad[:] = 0
    assert_same(twin.grad.numpy(), 2 * X)


SCRIPT = """
import multiprocessing
import joblib
import numpy as np
import nbtrace as nt

@nt.trace
def cube(x):
    return x**3 if x > 0 else x

slope = nt.trace(nt.grad(cube))

if __name__ == "__main__":
    points = [1.0, 2.0, 3.0]
    slope(1.0)
    for method in ("fork", "spawn"):
        with multiprocessing.get_context(method).Pool(1) as pool:
            print(*pool.map(cube, points), *pool.map(slope, points))
    calls = [joblib.delayed(f)(x) for f in (cube, slope) for x in points]
    print(*joblib.Parallel(2)(calls))
"""


def test_multiprocessing_and_joblib(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    assert run_script(tmp_path / "script.py").splitlines() == ["1.0 8.0 27.0 3.0 12.0 27.0"] * 3
