"""One case of each thing that depends on the CPU or the system. `check_platform.py` runs these."""

import numpy as np
import pytest
from scipy import special
from support import assert_same, normal

import nbtrace as nt


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_vectors_and_maths(dtype):
    def maths(x):
        return (
            np.exp(x),
            np.tanh(x) / np.sqrt(1 + x * x),
            np.sin(9 * x),
            np.log(x),
            x.max(),
            x % 0.3,
        )

    x = normal(1003, dtype=dtype)
    with np.errstate(all="ignore"):
        assert_same(nt.trace(maths)(x), maths(x))


def test_integers_and_conversions():
    def integers(i, x):
        return i // 3, i % 0, i >> 2, i.sum(), np.rint(x).astype(i.dtype), i.astype("u8") * 1.0

    i, x = np.arange(-50, 51, dtype="i2"), 9 * normal(101)
    with np.errstate(all="ignore"):
        assert_same(nt.trace(integers)(i, x), integers(i, x))


def test_a_large_product_and_its_gradient_on_several_threads():
    w, x = normal(200, 90) / 9, normal(400, 200)
    gradient = nt.trace(nt.grad(lambda w: np.sin(x @ w).sum()))
    for _ in range(3):
        assert_same(gradient(w), x.T @ np.cos(x @ w))


def test_lapack_special_functions_and_transforms():
    def routines(a):
        return np.linalg.solve(a, a[0]), special.jv(2, a), np.fft.rfft(a)

    a = normal(12, 12)
    assert_same(nt.trace(routines)(a), routines(a))


def test_calls_to_python_and_errors(capsys):
    @nt.trace
    def chosen(x, at):
        print(at[0])
        return x[at]

    assert chosen(np.arange(3.0), np.array([-1])) == 2
    with pytest.raises(IndexError):
        chosen(np.arange(3.0), np.array([3]))
    assert capsys.readouterr().out == "-1\n3\n"


def test_the_disk_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("NBTRACE_CACHE_DIR", str(tmp_path))
    assert nt.trace(lambda x: x * 1.23456)(2.0) == 2 * 1.23456
    assert any(path.is_file() for path in tmp_path.rglob("*"))
