"""Views and writes, on traced arrays and on Tensors, against NumPy."""

import numpy as np
import pytest
from support import CONFIGURATIONS, assert_same, check_gradient, normal

import nbtrace as nt

# Each changes v, of shape (6, 8); what it leaves in `r` is compared too.
STATEMENTS = [
    "v[:] = v[::-1]",
    "v[1:] += v[:-1]",
    "v[0, 0] = v[0, 0] * v[2, 1]",
    "v *= v[0]",
    "v[..., ::-3] = np.arange(3)",
    "v[2] = v[None, None, 3] ** 2",
    "r = v[1:4]; r[0] = 7; v[2] *= 3",
    "r = v.T[2:][::2, None]; r += v[0, 0]; v[0] = -v[0]",
    "r = v[0, 1]; v[0] = 0",
    "r = v[1].reshape(2, 4); r[1] = r[0] * r[1]",
    "r = (v * v).reshape(-1); r[::5] = 1",
    "r = v.copy(); r.fill(2); v[1] = r[1] * v[0]",
    "r = np.broadcast_to(v[0], (2, 8)); v[0] = v[1] * v[2]; r = r + 0",
    "v[v > 0] = 0.5",
    "v[[0, 2, 0]] = v[3:] * 2",
    "v[np.eye(6, 8, dtype=bool)] *= v[0, :6]",
]


def function(statement):
    namespace = {"np": np}
    exec(f"def f(v):\n r = v[0, 0] * 0\n {statement}\n return r * 1, v * 1", namespace)
    return namespace["f"]


@pytest.mark.parametrize("statement", STATEMENTS)
def test_arguments_tensors_and_gradients(statement):
    f, changed = function(statement), normal(6, 8)
    expected = f(changed)
    for options in [*CONFIGURATIONS, {"dynamic": True}]:
        for v in (normal(6, 8), np.asfortranarray(normal(6, 8))):
            assert_same((nt.trace(f, **options)(v), v), (expected, changed))
    for run in (f, nt.trace(f)):
        t = nt.tensor(normal(6, 8))
        got = [x.numpy() for x in (*run(t), t)]
        assert_same(got, [np.asarray(x) for x in (*expected, changed)])
    check_gradient(lambda v: sum(np.sum(np.sin(x)) for x in f(v + 0)), normal(6, 8), order=2)


def test_write_then_gradient():
    def f(v):
        t = v + 1
        t[0] = t[0] * t[2]
        return t.sum()

    assert_same(nt.trace(nt.grad(f))(np.array([1.0, 2, 3])), np.array([4.0, 1, 3]))


def test_aliased_arguments():
    @nt.trace
    def f(a, b):
        a += 1
        return a * b

    x, y = np.ones(4), np.ones(4)
    assert_same((f(x, y), f(y, y), f(x, y)), (np.full(4, 2.0), np.full(4, 4.0), np.full(4, 6.0)))
    t = nt.tensor(np.ones(5))
    for a, b in [(x, x[::-1]), (t[1:], t[:-1])]:
        with pytest.raises(nt.TraceError, match="shares memory"):
            f(a, b)


def test_writes_that_numpy_refuses_or_that_depend_on_layout():
    frozen = np.ones((6, 8))
    frozen.flags.writeable = False
    for statement, v, error in [
        ("v[0] = 1", frozen, ValueError),
        ("np.broadcast_to(v, v.shape)[0] = 1", normal(6, 8), ValueError),
        ("v[0] = v", normal(6, 8), ValueError),
        ("v += 0.5", np.ones((6, 8), int), TypeError),
        ("r = v.reshape(-1); r[0] = 1", normal(6, 8), nt.TraceError),
        ("r = v.ravel(); v[0] = 1", normal(6, 8), nt.TraceError),
    ]:
        with pytest.raises(error):
            nt.trace(function(statement))(v)
