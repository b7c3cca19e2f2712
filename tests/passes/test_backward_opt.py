"""What is saved for the backward pass."""

import itertools
import re

import numpy as np
import pytest
from support import assert_ir, assert_same, normal

import nbtrace as nt
from nbtrace.autodiff.min_cut import min_vertex_cut

N = 1000
X = normal(N, dtype="f4")


def chain(x):
    for i in range(12):
        x = np.tanh(x) * x + np.exp(-x * x) / (i + 2)
    return x


@pytest.mark.parametrize(
    ("fn", "most"),
    [
        (np.sum, 0),
        (lambda x: np.roll(3 * x[::2] - x[1::2] / 7, 1).mean() + 1, 0),
        (lambda x: np.cumsum(x[[1, 5, 5]]) + x.reshape(50, 20).T @ np.ones((50, 3), "f4"), 0),
        (lambda x: np.maximum(x, 0), N),
        (lambda x: np.maximum(x, 0.01 * x), N),
        (lambda x: np.where(x > 0, x, 0.01 * x), N),
        (np.abs, N),
        (chain, 4 * N),
        (lambda x: chain(x).sum(), 4 * N),
    ],
)
def test_saved_bytes_and_the_gradient_from_them(fn, most):
    assert nt.inspect(fn, wrt=(0,))(X).saved_bytes <= most
    x = X.astype(float)
    assert_same(*(nt.grad(lambda x, f=f: np.sum(f(x) ** 2))(x) for f in (nt.trace(fn), fn)))


def test_the_forward_computes_the_mask():
    report = nt.inspect(lambda x: np.where(x > 0, x, 0), wrt=0)(X)
    forward = [s for s in report.stages if s.program == "forward" and s.name == "dead_data"][-1]
    assert_ir(
        forward.graph,
        """
        graph f(%x: f32[1000]) {
          %0: f32[1000] = full 0.0
          %1: bool[1000] = less %0, %x
          %2: f32[1000] = where %1, %x, %0
          return %2, %1
        }
        """,
    )
    assert_ir(
        report["dead_data"].graph,
        """
        graph f(%0: bool[1000], %dy: f32[1000]) {
          %1: f32[1000] = full 0.0
          %2: f32[1000] = where %0, %dy, %1
          return %2
        }
        """,
    )


def test_only_needed_gradients_decide_what_is_saved():
    a, b = normal(30, 20), normal(20, 10)
    names = [
        [v.name for v in nt.inspect(lambda a, b: a @ b, wrt=wrt)(a, b).saved]
        for wrt in (0, 1, (0, 1))
    ]
    assert names == [["b"], ["a"], ["a", "b"]]


def test_the_minimum_cut_against_brute_force():
    rng = np.random.default_rng(0)
    for _ in range(100):
        costs = dict(enumerate(rng.integers(1, 9, 8).tolist()))
        edges = [pair for pair in itertools.combinations(costs, 2) if rng.random() < 0.35]

        def separates(cut, edges=edges):
            reached = {0, 1} - set(cut)
            for a, b in edges:
                reached |= {b} - set(cut) if a in reached else set()
            return reached.isdisjoint({5, 7})

        subsets = (c for size in range(5) for c in itertools.combinations(costs, size))
        best = min(sum(map(costs.get, c)) for c in subsets if separates(c))
        cut = min_vertex_cut(costs, edges, [0, 1], [5, 7])
        assert separates(cut) and sum(map(costs.get, cut)) == best


def network(w, x):
    for _ in range(4):
        x = np.tanh(x @ w)
    return x.sum()


def simulation(w, x, reverse=False):
    last, sums = nt.scan(
        lambda h, t: (np.sin(h @ w + t), h.sum()), x, np.arange(103.0), reverse=reverse
    )
    return last.sum() + np.sum(sums * np.arange(103.0))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("fn", [network, simulation, lambda w, x: simulation(w, x, True)])
def test_a_budget_is_met_or_the_least_is_named(fn):
    w, x = normal(8, 8) / 9, normal(50, 8)
    expected, full = nt.grad(fn, (0, 1))(w, x), nt.inspect(fn, wrt=(0, 1))(w, x).saved_bytes
    with pytest.raises(nt.Error, match="least that it can keep") as error:
        nt.grad(nt.partial_trace(fn, memory_budget=100), (0, 1))(w, x)
    least = int(re.search(r"keep is (\d+)", str(error.value))[1])
    assert least == w.nbytes + x.nbytes < full / 3
    for budget in (least, least + (full - least) // 20, full // 2):
        assert least <= nt.inspect(fn, wrt=(0, 1), memory_budget=budget)(w, x).saved_bytes <= budget
        assert_same(nt.grad(nt.trace(fn, memory_budget=budget), (0, 1))(w, x), expected)
        assert_same(nt.trace(nt.grad(fn, (0, 1)), memory_budget=budget)(w, x), expected)


def test_a_budget_lowers_the_peak_of_a_loop_too():
    from nbtrace.passes.buffer_planning import ARENA, bytes_needed

    w, x = normal(8, 8) / 9, normal(50, 8)
    reports = (
        nt.inspect(nt.grad(simulation), memory_budget=b)(w, x) for b in (None, 20 * x.nbytes)
    )
    unlimited, limited = (bytes_needed(report.stages[-1].graph, ARENA) for report in reports)
    assert limited < unlimited / 3


def test_a_loops_backward_repeats_no_product():
    def loss(w, u, xs):
        return nt.scan(lambda h, x: (np.tanh(x @ w + h @ u), None), xs[0], xs)[0].sum()

    report = nt.inspect(nt.value_and_grad(loss, (0, 1)))(
        normal(8, 8), normal(8, 8), normal(5, 9, 8)
    )
    assert str(report["fusion"]).count("= matmul") == 2 + 3
