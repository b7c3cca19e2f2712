"""A helper that is called many times is one function in the IR."""

import numpy as np
import pytest
from support import assert_ir, assert_same, normal, traced_graph

import nbtrace as nt
from nbtrace.passes import outlining


@pytest.fixture
def however_short(monkeypatch):
    for name in ("LEAST_NODES", "LEAST_SHARE", "CALL_COST"):
        monkeypatch.setattr(outlining, name, 0)
    monkeypatch.setattr(outlining, "SHORTEST_RUN", 2)


def calls_in(graph):
    return [node for node in graph.nodes if node.op.name == "invoke"]


def test_what_all_calls_share_goes_inside_and_the_rest_is_passed(however_short):
    def helper(x, scale):
        return np.sin(x + 1) * scale

    graph = traced_graph(lambda x: helper(helper(x, 2.0), 3.0), np.ones(4))
    assert_ir(
        outlining.outlining(graph),
        """
        graph f(%x: f64[4]) {
          %0: f64[4] = full 2.0
          %1: f64[4] = invoke %x, %0 sin(%2: f64[4], %3: f64[4]) {
            %4: f64[4] = full 1.0
            %5: f64[4] = add %2, %4
            %6: f64[4] = sin %5
            %7: f64[4] = multiply %6, %3
            return %7
          }
          %8: f64[4] = full 3.0
          %9: f64[4] = invoke %1, %8 sin
          return %9
        }
        """,
    )


def block(x, w, gain):
    centred = x - x.mean(-1, keepdims=True)
    hidden = centred / np.sqrt((centred**2).mean(-1, keepdims=True) + 1e-5) * gain @ w
    return x + 0.1 * np.tanh(hidden + 0.04 * hidden**3) @ w.T


def network(layers, x):
    for layer in layers:
        x = block(x, layer["w"], layer["gain"])
    return np.sum(x * x)


def layers_of(count):
    return [{"w": normal(12, 12, seed=i) / 4, "gain": normal(12, seed=i)} for i in range(count)]


def test_a_deep_network_and_its_gradient_are_a_few_functions(tmp_path):
    gradient, args = nt.value_and_grad(network), (layers_of(24), normal(9, 12))
    assert_same(nt.trace(gradient, backend="cpu")(*args), gradient(*args))
    report = nt.inspect(gradient, backend="cpu")(*args)
    calls = calls_in(report["fusion"].graph)
    assert len(calls) >= 5 * len({call.attrs["body"] for call in calls}) > 0
    report.save_html(tmp_path / "page.html", seconds=0)
    assert "invoke" in str(report["fusion"])


def test_large_arrays_still_fuse_across_calls(however_short):
    def twice(x):
        for scale in {2.0: 0, 3.0: 0}:
            x = np.sin(x + 1) * scale
        return x

    assert calls_in(outlining.outlining(traced_graph(twice, np.ones(100))))
    assert not calls_in(outlining.outlining(traced_graph(twice, np.ones(100_000))))


def wired_differently(x, y):
    def helper(a, b, is_swapped):
        first, second = np.sin(a), np.cos(b)
        first, second = (second, first) if is_swapped else (first, second)
        return first / (2 + second), first

    x, kept = helper(x, y, False)
    x, _ = helper(x, x, True)
    x, _ = helper(y, x, False)
    x, other = helper(x, kept, True)
    return x, other[::-1]


def through_other_views(x, y):
    def helper(a, start):
        grown = np.exp(np.sin(a))
        return np.tanh(grown[start : start + 2]) * y[start : start + 2]

    return helper(x, 0), helper(y, 1), helper(x * y, 0), helper(x + y, 1)


def between_writes_and_checks(x, y):
    def helper(i):
        x[i] = np.sum(np.cos(x * 2) * y)
        return np.exp(np.sin(y[np.argmax(x)]) * 2)

    return helper(0), helper(2), helper(1), x


@pytest.mark.parametrize("f", [wired_differently, through_other_views, between_writes_and_checks])
def test_calls_that_only_look_alike(f, however_short):
    assert calls_in(nt.inspect(f, backend="cpu")(normal(20), normal(20))["outlining"].graph)
    got, expected = (g(normal(20), normal(20, seed=1)) for g in (nt.trace(f, backend="cpu"), f))
    assert_same(got, expected)


@pytest.mark.slow
def test_a_long_program_with_symbolic_sizes():
    def deep(weights, h):
        for w in weights:
            h = np.tanh(h @ w["w"] + w["gain"])
        return np.sum(h * h)

    gradient, args = nt.value_and_grad(deep), (layers_of(150), normal(5, 12))
    assert_same(nt.trace(gradient, backend="cpu", dynamic=True)(*args), gradient(*args))
