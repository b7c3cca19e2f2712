"""Fusion, lowering, scheduling and buffer planning, as IR before and after."""

import numpy as np
import pytest
from support import assert_ir, check, normal, traced_graph

import nbtrace as nt
from nbtrace.ir import loops
from nbtrace.passes.buffer_planning import ARENA, SCRATCH, bytes_needed
from nbtrace.runtime.compiler import Options, optimise


def normalise(x):
    e = np.exp(x)
    return e / e.sum(1, keepdims=True)


def nodes(stage, op):
    return [node for node in stage.graph.walk() if node.op.name == op]


def test_fusion():
    report = nt.inspect(normalise)(normal(6, 8))
    assert_ir(
        report["explicit_copies"].graph,
        """
        graph f(%x: f64[6,8]) {
          %0: f64[6,8] = exp %x
          %1: f64[6] = sum %0 axes=(1)
          %2: f64[6,1] = reshape %1
          %3: f64[6,8] = broadcast %2
          %4: f64[6,8] = divide %0, %3
          return %4
        }
        """,
    )
    assert_ir(
        report["fusion"].graph,
        """
        graph f(%x: f64[6,8]) {
          %0: f64[6,8] = fused %x exp_sum_divide(%x1: f64[6,8]) {
            %1: f64[6,8] = exp %x1
            %2: f64[6] = sum %1 axes=(1)
            %3: f64[6,1] = reshape %2
            %4: f64[6,8] = broadcast %3
            %5: f64[6,8] = divide %1, %4
            return %5
          }
          return %0
        }
        """,
    )


@pytest.mark.parametrize(
    ("fn", "kernels"),
    [
        (lambda x: np.exp(x)[:, ::-1] * 2, 1),
        (lambda x: np.exp(x)[::-1, ::-1] * 2, 2),
        (lambda x: x - x.sum(0), 1),
        (lambda x: x - x.sum(), 2),
        (lambda x: x - x.sum(0) - x.sum(1, keepdims=True), 2),
        (lambda x: np.exp(x) + np.exp(x).T, 2),
    ],
)
def test_fusion_stops_where_no_axis_is_shared(fn, kernels):
    assert len(nodes(nt.inspect(fn)(normal(9, 9))["fusion"], "fused")) == kernels
    check(fn, normal(9, 9))


def test_fusion_walks_the_axis_that_a_reduction_keeps_unless_that_is_strided():
    def standardise(x, axes):
        return (x - x.mean(axes, keepdims=True)) / x.std(axes, keepdims=True)

    (sweep,) = nodes(nt.inspect(standardise)(normal(6, 11, 30, 31), (0, 2, 3))["lower"], "kernel")
    assert sweep.attrs["body"].nodes[0].attrs["extent"] == 11
    lowered = nt.inspect(standardise)(normal(3000, 50), (0,))["lower"]
    outermost = [kernel.attrs["body"].nodes[0] for kernel in nodes(lowered, "kernel")]
    assert [loop.attrs["extent"] for loop in outermost].count(3000) == 3


def test_fusion_recomputes_a_cheap_value_instead_of_storing_it():
    def f(a):
        gaps = a[:, None] - a
        return np.sum(np.sin(gaps / np.sum(gaps * gaps)))

    report = nt.inspect(f)(normal(500))
    assert [len(nodes(report[name], "subtract")) for name in ("explicit_copies", "fusion")] == [
        1,
        2,
    ]
    assert bytes_needed(report.stages[-1].graph, ARENA) < 500 * 8
    check(lambda a: f(a) + 1, normal(500))


def test_lower():
    assert_ir(
        nt.inspect(normalise)(normal(6, 8))["lower"].graph,
        """
        graph f(%x: &f64[6,8], %out: &f64[6,8]) {
          kernel %x, %out exp_sum_divide(%x1: &f64[6,8], %out1: &f64[6,8]) {
            for i < 6 parallel {
              %0: &f64[8] = alloc
              %1: &f64[] = alloc
              %2: f64[] = constant 0.0
              store %1[], %2
              for j < 8 reduction {
                %3: f64[] = load %x1[i,j]
                %4: f64[] = exp %3
                store %0[j], %4
                accumulate %1[], %4 combine=add
              }
              for j1 < 8 parallel {
                %5: f64[] = load %0[j1]
                %6: f64[] = load %1[]
                %7: f64[] = divide %5, %6
                store %out1[i,j1], %7
              }
            }
          }
        }
        """,
    )


def test_lower_unrolls_short_axes_so_that_pairwise_terms_need_no_memory():
    def energy(p):
        return np.sum(1 / np.sqrt(np.sum((p[:, None] - p) ** 2, -1) + 1))

    lowered = nt.inspect(nt.value_and_grad(energy))(normal(300, 3))["lower"]
    assert max(node.result.type.size for node in nodes(lowered, "alloc")) == 300 * 3


def test_vectorise_takes_the_contiguous_loop_unless_it_is_sequential():
    for axis, expected in [(0, [False, True]), (1, [True, False])]:
        report = nt.inspect(lambda x, axis: np.cumsum(np.exp(x), axis), opt_level=1)(
            normal(99, 99), axis
        )
        assert not any("lanes" in loop.attrs for loop in nodes(report["lower"], "for"))
        exp_loop, *sum_loops = nodes(report["vectorise"], "for")
        assert exp_loop.attrs["extent"] == 99 * 99 and "lanes" in exp_loop.attrs
        assert [loop.attrs["kind"] == loops.PARALLEL for loop in sum_loops] == expected
        assert not any("lanes" in n.attrs for n in sum_loops if n.attrs["kind"] == loops.SEQUENTIAL)


def test_parallelise_gives_each_task_its_own_partial_sums_and_leaves_small_work_alone():
    small, large = (nt.inspect(lambda x: x.sum(0))(np.ones((n, 10))) for n in (100, 1_000_000))
    assert small["parallelise"].diff() == ""
    assert not nodes(large["vectorise"], "alloc")
    _, sweep, combine = nodes(large["parallelise"], "kernel")
    (partials,) = nodes(large["parallelise"], "alloc")
    assert partials.result.type.shape == (sweep.attrs["tasks"], 16) == (64, 16)  # whole lines
    assert combine.operands[0] is partials.result


def test_buffer_planning_reuses_memory_that_is_dead():
    report = nt.inspect(lambda x: np.sin(np.cos(np.exp(np.tanh(-x)))), opt_level=1)(normal(128))
    assert [n.attrs.get("offset") for n in nodes(report["parallelise"], "alloc")] == [None] * 4
    planned = report["buffer_planning"]
    assert [n.attrs["offset"] for n in nodes(planned, "alloc")] == [0, 1024, 0, 1024]
    assert bytes_needed(planned.graph, ARENA) == 2048


def test_buffer_planning_puts_rows_in_scratch_and_scalars_on_the_stack():
    planned = nt.inspect(normalise)(normal(6, 800))["buffer_planning"]
    assert [n.attrs["space"] for n in nodes(planned, "alloc")] == [SCRATCH, "stack"]
    assert (bytes_needed(planned.graph, ARENA), bytes_needed(planned.graph, SCRATCH)) == (0, 6400)


def test_the_calls_of_a_helper_share_their_kernels():
    def layer(x, w):
        hidden = np.tanh(x @ w)
        return hidden / np.linalg.norm(hidden, axis=0)

    def network(x, weights):
        for w in weights:
            x = layer(x, w)
        return x

    def bodies(depth):
        args = normal(40, 48), tuple(normal(48, 48, seed=seed) for seed in range(depth))
        np.testing.assert_allclose(nt.trace(network)(*args), network(*args), 1e-7)
        for node in (graph := traced_graph(network, *args)).walk():
            node.location = node.location._replace(origin=0)  # only a report tells them apart
        program = optimise(graph, Options()).loops
        return {node.attrs["body"] for node in program.nodes if node.op is loops.kernel}

    assert len(bodies(7)) == len(bodies(3))
