"""`profile`, the log of calls, and the notice of a long compile."""

import inspect
import io
import logging
import threading
import time

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt
from nbtrace.runtime import notice

X, W = normal(300, 40), normal(40, 50)


def layer(x, w):
    product = x @ w
    return np.tanh(product).sum(axis=1) * product.max()


def line_of(fn, text):
    lines, first = inspect.getsourcelines(fn)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def test_rows_count_each_kernel_and_name_its_lines():
    f = nt.trace(layer)
    for _ in range(3):  # the last takes the shortcut
        f(X, W)
    with nt.profile() as profile:
        for _ in range(4):
            assert_same(f(X, W), layer(X, W))
    f(X, W)
    assert {row.name for row in profile.rows} == {k.name for k in nt.inspect(f)(X, W).kernels}
    assert {(row.function, row.calls) for row in profile.rows} == {("layer", 4)}
    seconds = [row.seconds for row in profile.rows]
    assert seconds == sorted(seconds, reverse=True) and min(seconds) > 0
    assert {line for row in profile.rows for line in row.lines} == {
        line_of(layer, "x @ w"),
        line_of(layer, "np.tanh"),
    }
    assert "product = x @ w" in str(profile)


def test_a_backward_has_rows_of_its_own():
    f, w = nt.partial_trace(layer), nt.tensor(W)
    with nt.profile() as profile, nt.GradManager().attach(w) as gm:
        gm.backward(f(X, w).sum())
    assert {row.function for row in profile.rows} == {"layer.forward", "layer.backward"}
    assert {row.name for row in profile.rows} == {
        kernel.name for kernel in nt.inspect(layer, wrt=1)(X, W).kernels
    }


def test_a_kernel_in_a_loop_counts_each_step():
    def smooth(x):
        for _ in range(50):
            x = np.tanh(x @ x) / 300
        return x

    with nt.profile() as profile:
        nt.trace(smooth)(normal(300, 300))
    assert max(row.calls for row in profile.rows) == 50


def test_profiles_nest_and_ignore_other_threads():
    f = nt.trace(np.exp)
    with nt.profile() as outer:
        f(X)
        with nt.profile() as inner:
            assert "No compiled kernel" in str(inner)
            f(X)
            other = threading.Thread(target=f, args=(X,))
            other.start()
            other.join()
    assert [[row.calls for row in p.rows] for p in (outer, inner)] == [[2], [1]]


def test_without_a_profile_no_program_has_a_clock():
    f = nt.trace(layer)
    for _ in range(3):
        f(X, W)
    assert f.stats.compiles == 1
    assert "cyclecounter" not in "".join(k.llvm for k in nt.inspect(f)(X, W).kernels)


def test_the_debug_log_shows_each_call(caplog):
    f = nt.trace(lambda scale, x: x * scale)
    for _ in range(3):
        f(2.0, np.arange(3.0))
    with caplog.at_level(logging.DEBUG, "nbtrace"):
        f(2.0, np.arange(3.0))
    f(2.0, np.arange(3.0))
    (message,) = caplog.messages
    assert "f64[3] = [0., 1., 2.]" in message and "output 0: f64[3] = [0., 2., 4.]" in message


@pytest.mark.parametrize("is_terminal", [True, False])
def test_a_long_compile_says_so_on_a_terminal(monkeypatch, is_terminal):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", stream)
    nt.trace(lambda x: x + 1, backend="numpy")(X)
    assert stream.getvalue() == ""

    def slow_pass(graph):
        time.sleep(0.3)
        return graph

    monkeypatch.setattr(notice, "PATIENCE_SECONDS", 0.1)
    nt.trace(np.sin, passes=[slow_pass], backend="numpy")(X)
    assert ("compiling 'sin' ..." in stream.getvalue()) == is_terminal
