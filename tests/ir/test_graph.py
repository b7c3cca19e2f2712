"""The printer, the verifier and the rewriting helpers."""

import numpy as np
import pytest
from support import assert_ir, traced_graph

import nbtrace as nt
from nbtrace.ir import Node, Value, dims, loops, match, rewrite
from nbtrace.ir.printer import format_graph
from nbtrace.ir.verifier import InvalidGraph, verify_arrays, verify_loops

X = np.ones((5, 7), np.float32)


def loss(w, x):
    return np.tanh(x @ w).sum()


def test_the_text_shows_types_symbols_and_source_lines():
    graph = traced_graph(loss, X.T, X, dynamic=True)
    assert_ir(
        graph,
        """
        graph f(%w: f32[n,n1], %x: f32[n1,n]) {
          %0: f32[n1,n1] = matmul %x, %w batch=0 depth=1
          %1: f32[n1,n1] = tanh %0
          %2: f32[] = sum %1 axes=(0,1)
          return %2
        }
        """,
    )
    assert format_graph(graph).count(f"# test_graph.py:{loss.__code__.co_firstlineno + 1}") == 3


def test_the_verifier_finds_each_kind_of_fault():
    graph = traced_graph(loss, X.T, X)
    verify_arrays(graph)
    matmul, tanh, _ = graph.nodes
    faults = {
        "not defined before it": graph.replace(nodes=graph.nodes[::-1]),
        "appears twice": graph.replace(nodes=[matmul, *graph.nodes]),
        "does not define": graph.replace(nodes=[matmul, tanh]),
        "not an array-level op": graph.replace(nodes=[Node(loops.size, (), {"value": 1})]),
    }
    for message, broken in faults.items():
        with pytest.raises(InvalidGraph, match=message):
            verify_arrays(broken)
    tanh.result.type = tanh.result.type.with_shape((3,))
    with pytest.raises(InvalidGraph, match="other types"):
        verify_arrays(graph)


def test_regions_are_closed():
    graph = traced_graph(lambda x: nt.scan(lambda c, row: (c + row, None), x[0], x)[0], X)
    scan = graph.nodes[-1]
    body = scan.attrs["body"].replace(outputs=[scan.operands[0]])
    leaking = Node(scan.op, scan.operands, {**scan.attrs, "body": body})
    with pytest.raises(InvalidGraph, match="does not define"):
        verify_arrays(graph.replace(nodes=[*graph.nodes[:-1], leaking], outputs=leaking.results))


def test_the_loop_verifier_checks_levels_and_symbols():
    program = nt.inspect(np.negative, dynamic=True)(X).stages[-1].graph
    verify_loops(program, dims.symbols(*program.inputs[0].type.shape))
    with pytest.raises(InvalidGraph, match="symbol that nothing binds"):
        verify_loops(program, [])
    with pytest.raises(InvalidGraph, match="outside any kernel"):
        verify_loops(program.replace(nodes=[Node(loops.size, (), {"value": 1})]), [])


def test_an_ill_typed_node_cannot_be_built():
    graph = traced_graph(loss, X.T, X)
    with pytest.raises(TypeError, match="types differ"):
        nt.ir.Builder().emit("add", *graph.inputs)


def test_patterns_name_values_and_fit_literals():
    graph = traced_graph(lambda x, y: (x * x + 2, x * y + 2), X, X + 1)
    square, product = graph.outputs
    pattern = ("add", ("multiply", "a", "a"), 2)
    assert match(square, pattern) == {"a": graph.inputs[0]}
    assert match(product, pattern) is None
    assert match(square, ("add", "a", 3)) is None
    assert match(Value(square.type), pattern) is None


def use_log1p(graph):
    def rule(builder, node):
        found = node.op.name == "log" and match(node.result, ("log", ("add", 1, "x")))
        return builder.emit("log1p", found["x"]) if found else None

    return rewrite(graph, rule)


def test_a_users_pass_changes_the_program_in_loops_too():
    def f(x):
        return np.log(1 + x), nt.scan(lambda c, v: (c, np.log(1 + v)), None, x)[1]

    x = np.full(3, 1e-20)
    for result in nt.trace(f, passes=[use_log1p, *nt.passes.default_pipeline()])(x):
        np.testing.assert_allclose(result, np.log1p(x), rtol=1e-15)


def test_a_pass_that_breaks_the_graph_is_named():
    def drop_first(graph):
        return graph.replace(nodes=graph.nodes[1:])

    with pytest.raises(InvalidGraph, match="after the pass `drop_first`"):
        nt.trace(loss, passes=[drop_first])(X.T, X)


@pytest.mark.parametrize(
    ("replace", "message"),
    [
        (lambda builder, x: builder.emit("expp", x), "no op 'expp', only .* exp,"),
        (lambda builder, x: builder.emit("add", x, 1.0), 'the op "full"'),
        (lambda builder, x: 0.0, "a Value or None"),
    ],
)
def test_a_mistake_in_a_rule_is_explained(replace, message):
    def mine(graph):
        return nt.ir.rewrite(graph, lambda builder, node: replace(builder, *node.operands))

    with pytest.raises((TypeError, ValueError), match=f"(?s){message}.*the pass `mine`"):
        nt.trace(np.exp, passes=[mine])(X)
