"""Each graph-level pass, as IR before and after."""

import numpy as np
import pytest
from support import assert_ir, check, normal, traced_graph

import nbtrace as nt
from nbtrace.passes.accumulation import accumulation
from nbtrace.passes.common_subexpressions import common_subexpressions
from nbtrace.passes.constant_folding import constant_folding
from nbtrace.passes.dead_data import dead_data
from nbtrace.passes.explicit_copies import explicit_copies
from nbtrace.passes.inline import inline
from nbtrace.passes.loop_invariants import loop_invariants
from nbtrace.passes.simplify import simplify

V, M, INDICES = normal(8), normal(6, 8), np.array([0, 3])


def ops(graph):
    return [node.op.name for node in graph.walk()]


def test_constant_folding():
    graph = traced_graph(lambda x: x * np.sqrt(np.ones_like(x) * 4), V)
    assert_ir(
        graph,
        """
        graph f(%x: f64[8]) {
          %0: f64[8] = full 1.0
          %1: f64[8] = full 4.0
          %2: f64[8] = multiply %0, %1
          %3: f64[8] = sqrt %2
          %4: f64[8] = multiply %x, %3
          return %4
        }
        """,
    )
    assert_ir(
        dead_data(constant_folding(graph)),
        """
        graph f(%x: f64[8]) {
          %0: f64[8] = full 2.0
          %1: f64[8] = multiply %x, %0
          return %1
        }
        """,
    )


def test_constant_folding_computes_tables_but_does_not_expand_them():
    def f(x):
        return x + np.exp(np.zeros_like(x[0]) + np.arange(8.0))

    folded = dead_data(constant_folding(traced_graph(f, np.ones((10_000, 8)))))
    assert ops(folded) == ["constant", "broadcast", "add"]
    np.testing.assert_array_equal(folded.nodes[0].attrs["value"], np.exp(np.arange(8.0)))


def test_simplify():
    graph = traced_graph(lambda x, y: (x * 1) ** 3 / 4 + -np.exp(np.broadcast_to(y, x.shape)), M, V)
    assert_ir(
        graph,
        """
        graph f(%x: f64[6,8], %y: f64[8]) {
          %0: f64[6,8] = full 1.0
          %1: f64[6,8] = multiply %x, %0
          %2: f64[6,8] = full 3.0
          %3: f64[6,8] = power %1, %2
          %4: f64[6,8] = full 4.0
          %5: f64[6,8] = divide %3, %4
          %6: f64[6,8] = broadcast %y
          %7: f64[6,8] = exp %6
          %8: f64[6,8] = negative %7
          %9: f64[6,8] = add %5, %8
          return %9
        }
        """,
    )
    assert_ir(
        dead_data(simplify(graph)),
        """
        graph f(%x: f64[6,8], %y: f64[8]) {
          %0: f64[6,8] = multiply %x, %x
          %1: f64[6,8] = multiply %0, %x
          %2: f64[6,8] = full 0.25
          %3: f64[6,8] = multiply %1, %2
          %4: f64[8] = exp %y
          %5: f64[8] = negative %4
          %6: f64[6,8] = broadcast %5
          %7: f64[6,8] = add %3, %6
          return %7
        }
        """,
    )


@pytest.mark.parametrize(
    ("fn", "remaining"),
    [
        (lambda x: x - 0.0, []),
        (lambda x: x.T.T.reshape(-1).reshape(6, 8), []),
        (lambda x: np.roll(nt.stop_gradient(x), 8, 1), ["stop_gradient"]),
        (lambda x: x + -x.T.T, ["subtract"]),
        (lambda x: x + 0.0, ["full", "add"]),
        (lambda x: x * 0, ["full", "multiply"]),
        (lambda x: x - x, ["subtract"]),
        (lambda x: x / 3, ["full", "divide"]),
        (lambda x: x.astype("f4").astype("f8"), ["cast", "cast"]),
    ],
)
def test_simplify_removes_only_exact_identities(fn, remaining):
    assert ops(dead_data(simplify(traced_graph(fn, M)))) == remaining
    check(fn, M)


def test_common_subexpressions():
    graph = traced_graph(lambda x, y: (x * y + y * x, x * 0.0 - x * -0.0), V, V + 1)
    assert ops(graph).count("multiply") == 4
    assert_ir(
        common_subexpressions(graph),
        """
        graph f(%x: f64[8], %y: f64[8]) {
          %0: f64[8] = multiply %x, %y
          %1: f64[8] = add %0, %0
          %2: f64[8] = full 0.0
          %3: f64[8] = multiply %x, %2
          %4: f64[8] = full -0.0
          %5: f64[8] = multiply %x, %4
          %6: f64[8] = subtract %3, %5
          return %1, %6
        }
        """,
    )


def test_effects_are_neither_dropped_nor_merged():
    graph = traced_graph(lambda x, i: (x[i], x[i], x)[2], V, INDICES)
    assert ops(graph) == ["wrap_index", "gather"] * 2
    assert ops(dead_data(common_subexpressions(graph))) == ["wrap_index"] * 2


def test_dead_data_removes_nodes_loop_results_carries_and_inputs():
    def f(x, y, unused):
        def step(carry, row):
            return (carry[0] + row, carry[1] * y), np.exp(row)

        np.log(unused)
        return nt.scan(step, (y, y), x)[0][0]

    graph = traced_graph(f, M, V, V + 1)
    assert ops(graph) == ["log", "scan", "add", "multiply", "exp"]
    assert (len(graph.inputs), len(graph.nodes[1].results)) == (3, 3)
    loop = "carries=1 slices=1 length=6 reverse=False"
    assert_ir(
        dead_data(graph),
        f"""
        graph f(%x: f64[6,8], %y: f64[8]) {{
          %0: f64[8] = scan %y, %x {loop} step(%1: f64[8], %2: f64[8]) {{
            %3: f64[8] = add %1, %2
            return %3
          }}
          return %0
        }}
        """,
    )


def test_dead_data_keeps_a_carry_that_a_live_one_reads_later():
    def f(y):
        return nt.scan(lambda c, _: ((c[1], c[2], c[2] * 2, -c[3]), None), (y,) * 4, length=5)[0][0]

    assert dead_data(traced_graph(f, V)).nodes[0].attrs["carries"] == 3
    check(f, V)


def test_loop_invariants():
    graph = traced_graph(
        lambda x, y: nt.scan(lambda c, r: (c * np.exp(y) + r, None), y, x)[0], M, V
    )
    assert ops(graph) == ["scan", "exp", "multiply", "add"]
    assert ops(dead_data(loop_invariants(graph))) == ["exp", "scan", "multiply", "add"]


def test_loop_invariants_leaves_a_check_that_may_never_run():
    def f(x, i):
        return nt.scan(lambda c, _: (c + x[i].sum(), None), x[0], length=0)[0]

    assert nt.trace(f)(V, np.array([99])) == V[0]


def test_explicit_copies():
    graph = traced_graph(lambda x: (x, -x.T.reshape(-1), -x.reshape(-1)), M)
    assert "copy" not in ops(graph)
    assert_ir(
        explicit_copies(graph),
        """
        graph f(%x: f64[6,8]) {
          %0: f64[8,6] = transpose %x axes=(1,0)
          %1: f64[8,6] = copy %0
          %2: f64[48] = reshape %1
          %3: f64[48] = negative %2
          %4: f64[48] = reshape %x
          %5: f64[48] = negative %4
          %6: f64[6,8] = copy %x
          return %6, %3, %5
        }
        """,
    )


def test_inline():
    graph = traced_graph(lambda x: nt.stop_gradient(nt.checkpoint(np.exp)(x)), V)
    assert ops(graph) == ["checkpoint", "exp", "stop_gradient"]
    assert ops(inline(graph)) == ["exp"]


def test_only_a_sparse_indexing_gradient_is_added_in_place():
    gradient = nt.grad(lambda x, i: np.sum(x * np.sin(x)) + x[i].sum() / 2**30)
    for count, adds in [(1, 1), (100, 2)]:
        graph = accumulation(traced_graph(gradient, normal(64), np.zeros(count, int)))
        assert ops(graph).count("add") == adds
    check(gradient, np.ones(64, "f4"), np.zeros(2**20, int))


def test_inline_compares_directly_where_no_code_is_saved():
    graph = traced_graph(nt.grad(lambda x: np.abs(x).sum()), V)
    assert "order" in ops(dead_data(graph)) and "order" not in ops(dead_data(inline(graph)))


def test_many_parts_are_joined_in_stages():
    def f(x):
        return np.concatenate([x[:, : i % 4] * i for i in range(70)], 1)

    graph = nt.inspect(f)(normal(5, 3))["simplify"].graph
    assert [len(n.operands) for n in graph.nodes if n.op.name == "concatenate"] == [16] * 4 + [6, 5]
    check(f, normal(5, 3))


@pytest.mark.parametrize(("start", "carries"), [(0.0, 1), (-0.0, 2), (1.0, 2)])
def test_a_carry_that_each_step_sets_to_its_first_number_is_a_constant(start, carries):
    def fn(xs):
        def step(carry, x):
            total, zero = carry
            return (total + np.copysign(x, zero) + zero, np.zeros_like(x)), None

        return nt.scan(step, (xs[0], np.full_like(xs[0], start)), xs)[0]

    (loop,) = (x for x in dead_data(simplify(traced_graph(fn, M))).nodes if x.op.name == "scan")
    assert loop.attrs["carries"] == carries
    check(fn, M)
