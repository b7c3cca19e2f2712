"""Past a limit comes a refusal with the user's line, or a fallback. Names stay text."""

import logging
import os
import sys

import numpy as np
import pytest
from fuzzing.generator import defined
from support import assert_same, normal, run_python, run_script

import nbtrace as nt
from nbtrace.core import limits

X = np.ones(50)


def refused_and_fallen_back(fn, *args, match):
    with pytest.raises(nt.TraceError, match=rf"(test_limits\.py|<fuzzed \w+>):\d+: .*{match}"):
        nt.trace(fn)(*args)
    with pytest.warns(nt.FallbackWarning, match=match):
        return nt.partial_trace(fn)(*args)


@pytest.mark.skipif(sys.platform != "linux", reason="needs caps on memory and time")
def test_an_endless_trace_is_refused_within_a_gigabyte_and_a_minute(tmp_path):
    (tmp_path / "endless.py").write_text(
        """if True:
        import itertools, resource, numpy as np, nbtrace as nt
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

        def unrolled(x):
            for _ in itertools.cycle("ab"):
                x = x + 1

        def recursive(x):
            return recursive(x - 1) if x.sum() > -1e9 else x

        for f in (unrolled, recursive):
            try:
                nt.trace(f)(np.ones(50))
            except nt.TraceError as error:
                print(error)
        """
    )
    nodes, _, calls, _ = run_script(tmp_path / "endless.py").splitlines()
    assert "endless.py:9: this function makes more than 100,000 operations" in nodes
    assert "endless.py:11: calls nest too deeply" in calls


def test_too_many_nodes_fall_back(monkeypatch):
    monkeypatch.setattr(limits, "MOST_NODES", 50)
    added = refused_and_fallen_back(lambda x: sum(x for _ in "a" * 99), X, match="50 operations")
    assert_same(added, 99 * X)

    def countdown(x):
        while x > 0:
            x -= 1
        return x

    assert refused_and_fallen_back(countdown, 99.5, match="50 operations") == -0.5


def ladder(depth):
    steps = "".join(f"    elif x[0] < {i}: x = np.sin(x * {i})\n" for i in range(depth - 1))
    return defined(f"def f(x):\n    if x[0] < -9: x = -x\n{steps}    return x.sum()\n")


@pytest.mark.slow
def test_branches_nest_up_to_the_limit():
    x = X * 40.5
    gradient = nt.trace(nt.grad(ladder(limits.MOST_NESTING)))(x)
    assert_same(gradient, 41 * np.cos(41 * x))
    assert_same(nt.trace(deeper := ladder(limits.MOST_NESTING + 1))(x), np.sin(41 * x).sum())
    with pytest.raises(nt.TraceError, match="nest more than"):
        nt.trace(nt.vmap(deeper))(x[None])


def test_a_recursion_that_only_plain_python_has_room_for():
    def count(x, n):
        return count(x + 1, n - 1) if n else x

    depth = sys.getrecursionlimit() * 7 // 10
    assert_same(refused_and_fallen_back(count, X, depth, match="nest too deeply"), X + depth)


def test_a_loop_that_is_too_long_to_unroll():
    def gathered(x):
        for i in range(limits.MOST_UNROLLED + 1):
            x = x + len({i: x})
        return x

    assert len(refused_and_fallen_back(gathered, X, match="")) == 50


@pytest.mark.slow
def test_variants_run_out_and_those_that_exist_still_serve():
    def scaled(x, text):
        return x * len(text)

    strict, lenient = (trace(scaled, backend="numpy") for trace in (nt.trace, nt.partial_trace))
    for number in range(limits.MOST_VARIANTS):
        strict(X, str(number)), lenient(X, str(number))
    with pytest.raises(nt.TraceError, match=r"test_limits\.py.* traced 1024 times"):
        strict(X, "another")
    with pytest.warns(nt.FallbackWarning):
        assert_same(lenient(X, "another"), 7 * X)
    assert_same(strict(X, "1000"), 4 * X)


def test_a_container_that_contains_itself():
    def made(x):
        own = {"x": x + 1}
        own["own"] = own
        return own

    cycle = [X]
    cycle.append(cycle)
    for fn, argument in [(lambda c: c[1][0] + 1, cycle), (lambda x: cycle[1][0] + x, X)]:
        assert_same(refused_and_fallen_back(fn, argument, match="contains itself"), X + 1)
    assert_same(refused_and_fallen_back(made, X, match="contains itself")["own"]["x"], X + 1)
    with pytest.raises(nt.TraceError, match="contains itself"):
        nt.grad(lambda c: c[0].sum())(cycle)


ODD = ['"); raise SystemExit #', "a\nb'''", "../../up", "{0!r} %s %(x)d", "\0\x1b[2J", "é😀" * 200]


@pytest.mark.parametrize("text", ODD, ids=range(len(ODD)))
def test_names_and_keys_stay_text(text, tmp_path, monkeypatch, caplog):
    def fn(params, label):
        assert params[text][0] < 50, text
        return {text: params[text] * 2, "label": label}

    fn.__name__ = fn.__qualname__ = text
    monkeypatch.setenv("NBTRACE_DUMP", str(dump := tmp_path / "in" / "dump"))
    f = nt.trace(fn)
    for level in (logging.WARNING, logging.DEBUG):
        with caplog.at_level(level, "nbtrace"):
            for x in [normal(3 + level)] * 3:
                assert_same(f({text: x}, text), {text: 2 * x, "label": text})
    with pytest.raises(AssertionError) as raised:
        f({text: x + 99}, text)
    assert text in str(raised.value)
    assert {message.count("\n") for message in caplog.messages} == {0, 2}  # a call has three lines
    assert all(message.replace("\n", "").isprintable() for message in caplog.messages)
    files = [path for path in tmp_path.rglob("*") if path.is_file()]
    assert files and all(path.parent.parent == dump and path.name.isascii() for path in files)
    for kernel in nt.inspect(fn, backend="cuda")({text: x}, text).kernels:
        assert text not in kernel.source and compile(kernel.source, "", "exec")


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
@pytest.mark.parametrize("is_warm", [False, True])
def test_a_compile_near_a_cap_on_memory_raises(is_warm):
    source = f"""
        import resource, numba, numpy as np, nbtrace as nt
        x = np.ones((50, 50))
        {is_warm} and nt.trace(np.sin)(x)
        step = nt.trace(nt.grad(lambda x: np.tanh(x @ x).var()))
        size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        for megabytes in range(4, 1000, 4):
            resource.setrlimit(resource.RLIMIT_AS, (size + (megabytes << 20), -1))
            try:
                print(megabytes > 4, step(x).shape)
                break
            except MemoryError:
                pass
    """
    assert run_python(source) == "True (50, 50)"


def test_numbas_switch_for_debugging_leaves_nbtrace_compiled():
    source = "import numpy as np, nbtrace as nt; print(nt.trace(nt.grad(np.sin))(0.0))"
    assert run_python(source, env=os.environ | {"NUMBA_DISABLE_JIT": "1"}) == "1.0"
