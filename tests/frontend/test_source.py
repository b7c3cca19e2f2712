"""Finding a function's source, and the cost of tracing what is long or deep."""

import importlib
import sys

import numpy as np
import pytest
from support import assert_same

import nbtrace as nt

pytestmark = pytest.mark.interpreted

X = np.arange(1.0, 4.0)
BRANCH = "def f(x):\n    if x[0] > 0:\n        return x * 2\n    return x\n"


@pytest.fixture
def module(tmp_path, monkeypatch):
    """Writes a module, and imports it or else reloads it."""
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(text, loads=True):
        (tmp_path / "written.py").write_text(text)
        importlib.invalidate_caches()
        old = sys.modules.get("written")
        return loads and (importlib.reload(old) if old else importlib.import_module("written"))

    yield write
    del sys.modules["written"]


def test_a_module_that_is_edited_and_reloaded(module):
    assert_same(nt.trace(module(BRANCH).f)(X), 2 * X)
    assert_same(nt.trace(module(BRANCH.replace("2", "3.5")).f)(X), 3.5 * X)


def test_a_refusal_says_why_there_is_no_source(module):
    old = module(BRANCH).f
    module("# a comment\n" + BRANCH, loads=False)
    with pytest.raises(nt.TraceError, match=r"(?s)a branch.*`f` is not converted.*edited.*reload"):
        nt.trace(nt.vmap(old))(X[None])
    exec(BRANCH, typed := {})
    with pytest.raises(nt.TraceError, match=r"(?s)a branch.*`f` is not converted.*no source"):
        nt.trace(nt.vmap(typed["f"]))(X[None])


def test_a_function_without_source_prints_draws_and_stores(capsys):
    text = """
def f(x, state):
    global calls
    calls += 1
    y = np.zeros(3)
    y[1] = math.sqrt(x[2]) * calls
    print("call", calls, x[0])
    state.last = y + rng.random()
"""
    stories = []
    for way in lambda f: f, nt.trace:
        own = {"np": np, "math": importlib.import_module("math"), "calls": 0}
        exec(text, own := own | {"rng": np.random.default_rng(0)})
        f, state = way(own["f"]), type("State", (), {})()
        stories.append([(f(X * k, state), state.last, own["calls"]) for k in (1, 2, 3)])
        stories[-1].append(capsys.readouterr().out)
    assert_same(*stories)


@pytest.mark.parametrize("terms", [300, pytest.param(5000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("transform", [lambda f: f, nt.trace])
def test_a_long_expression(module, transform, terms):
    text = " + ".join(f"{i}.5 * x[{i % 3}]" for i in range(terms))
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(3 * limit)  # for Python's own compiler
    f = module(f"def f(x):\n    return {text}\n").f
    sys.setrecursionlimit(limit)
    assert_same(transform(nt.value_and_grad(f))(X), (f(X), np.array([*map(f, np.eye(3))])))


@pytest.mark.parametrize("count", ["50", "int(x)"])
def test_a_nest_of_loops_is_not_traced_twice_for_each_level(module, monkeypatch, count):
    depth, lines = 7, ["def f(x, out):", "    total = 0"]
    for level in range(depth):
        indent = "    " * (level + 1)
        lines += [f"{indent}part{level} = 0.0", f"{indent}for i{level} in range({count}):"]
    lines += ["    " * (depth + 1) + x for x in ("out[0] += np.cbrt(x)", "part6 += out[0]")]
    lines += ["    " * (n + 1) + f"part{n - 1} += part{n}" for n in range(depth - 1, 0, -1)]
    f = module("\n".join(["import numpy as np", *lines, "    return part0"])).f
    seen, carrying = [], sys.modules["nbtrace.frontend.flow.carrying"]
    attempt = carrying.Loop._attempt
    monkeypatch.setattr(carrying.Loop, "_attempt", lambda loop: seen.append(1) or attempt(loop))
    nt.inspect(f, backend="numpy", opt_level=0)(np.float64(2), np.zeros(1))
    assert len(seen) < 2**depth - 1


def test_the_gradient_of_a_deep_nest_with_few_steps_takes_little_memory():
    def nested(x, count, depth):
        for _ in range(count):
            x = nested(x, count, depth - 1) if depth else np.sin(x) + 0.3 * x
        return x

    gradient = nt.grad(lambda x, count: np.sum(nested(x, count, 7)))
    x, traced = np.linspace(0.1, 1, 5), nt.trace(gradient)
    for count in (1, 2):
        np.testing.assert_allclose(traced(x, np.int64(count)), gradient(x, count), 1e-9)
