"""`debug`: the line that made a NaN, and checksums."""

import hashlib
import inspect

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
X = np.array([1.0, 0.0, 4.0])


def bad_value(x):
    shifted = x - 2
    root = np.sqrt(shifted)  # here
    return np.sum(np.exp(root) * 3)


def bad_gradient(x):
    root = np.sqrt(x)  # here
    return np.sum(np.cos(root))


def bad_step(x):
    total = x.sum()
    for i in range(100):
        total = total + np.log(60 - i + x[0])  # here
    return total


def bad_draw(x):
    noisy = x + np.random.rand(3)
    return np.sum(np.arcsin(noisy))  # here


def on_the_tape(fn):
    def run(x):
        x = nt.tensor(x)
        with nt.GradManager().attach(x) as gm:
            gm.backward(fn(x))
        return x.grad.numpy()

    return run


WAYS = {
    "eager": nt.grad,
    "traced": lambda fn: nt.trace(nt.value_and_grad(fn)),
    "traced inside": lambda fn: nt.grad(nt.trace(fn)),
    "tape": on_the_tape,
    "partly traced": lambda fn: on_the_tape(nt.partial_trace(fn)),
}


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("fn", [bad_value, bad_gradient, bad_step, bad_draw])
def test_the_error_names_the_line_that_made_the_nan(fn, way):
    lines, first = inspect.getsourcelines(fn)
    number = first + next(i for i, line in enumerate(lines) if "# here" in line)
    with nt.debug(nans=True), pytest.raises(FloatingPointError) as caught:
        WAYS[way](fn)(X)
    assert f"test_debugger.py:{number}:" in str(caught.value)
    assert ("backward" in str(caught.value)) == (fn is bad_gradient)


def test_it_sees_a_function_that_has_run_before_and_ends_with_the_block():
    f = nt.trace(bad_value)
    for _ in range(3):
        f(X)
    with nt.debug(nans=True), pytest.raises(FloatingPointError):
        f(X)
    assert np.isnan(f(X))


def test_a_nan_that_was_given_or_is_dropped_is_no_error():
    def guarded(x):
        return np.sum(np.where(x > 2, np.sqrt(x - 2), 0))

    with nt.debug(nans=True):
        assert_same(nt.trace(nt.grad(guarded))(X), np.array([0, 0, 8**-0.5]))
        assert np.isnan(nt.trace(np.exp)(np.array([np.nan])))


def test_checksums_show_where_two_runs_part(tmp_path):
    both, total = nt.trace(lambda x: (x + 1, x * 2)), nt.trace(np.sum)

    def run(name, last):
        with nt.debug(checksums=tmp_path / name):
            for x in (X, X, X, last):
                total(both(x)[0])
        return [line.split() for line in (tmp_path / name).read_text().splitlines()]

    first, again, other = run("a", X), run("b", X), run("c", normal(3))
    assert first == again and len({line[0] for line in first}) == len(first) == 12
    assert first[1][-1] == hashlib.md5((X * 2).tobytes()).hexdigest()
    assert next(a for a, b in zip(first, other, strict=True) if a != b)[0].endswith("call4/output0")
