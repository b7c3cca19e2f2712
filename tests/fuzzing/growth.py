"""Loops that touch a few elements in each step must cost as little, with their gradients too.

No clock is read. The elements that the optimised graph moves are counted at two sizes.
"""

import random
from unittest import mock

import numpy as np

import nbtrace as nt
from fuzzing.generator import defined
from fuzzing.statements import block
from nbtrace.control import footprints
from nbtrace.core.primitive import primitive_of
from nbtrace.core.rules import Fold
from nbtrace.ir import bounds, dims
from nbtrace.passes.statements import is_free

SIZES = 5_000, 50_000

# The steps of an inner `while`, which do not depend on the size.
FEW_STEPS = 4

# Each `@` is an index.
PLACES = [
    *["a[@]", "b[@]"] * 4,
    *[
        "m[@, 1]",
        "m[@][0]",
        "m.T[1, @]",
        "m.reshape(-1)[@]",
        "m[:, 0][@]",
        "a[::-1][@]",
        "b[1:][@]",
    ],
]


def source(seed):
    rng = random.Random(seed)
    has_swaps = rng.random() < 0.4

    def place(indices):
        return rng.choice(PLACES).replace("@", rng.choice(indices))

    def value(indices):
        terms = [place(indices), place(indices), f"x[{rng.choice(indices)}]", "s", "p[0]"]
        first, second = rng.sample(terms, 2)
        forms = ["np.sin({}) * {}", "0.4 * {} + 0.3 * {}", "np.tanh({} * {})", "max({}, {})"]
        return rng.choice(forms).format(first, second)

    def statements(indices, depth):
        return [statement(indices, depth) for _ in range(rng.choice([1, 1, 2]))]

    def statement(indices, depth):
        kinds = ["write"] * 4 + ["scalar"] + ["swap"] * has_swaps
        kind = rng.choice(kinds + ["if", "if", "for", "while"] * (depth < 2))
        if kind == "swap":
            return "a, b = b, a"
        if kind == "write":
            return f"{place(indices)} {rng.choice(['=', '=', '+=', '*='])} {value(indices)}"
        if kind == "scalar":
            return f"s = {value(indices)}"
        if kind == "for":
            inner = [*indices, f"i - j{depth}", f"i - j{depth}"]
            return block(f"for j{depth} in range(19):", *statements(inner, depth + 1))
        if kind == "while":
            loop = block(
                f"while k{depth} < 2 + (s > 0):", *statements(indices, depth + 1), f"k{depth} += 1"
            )
            return f"k{depth} = 0\n{loop}"
        test = rng.choice([f"{place(indices)} > 0.1", "s < 0.2", "i % 3 == 0", "i - 25 < 0"])
        other = block("else:", *statements(indices, depth + 1)) if rng.random() < 0.5 else ""
        return "\n".join([block(f"if {test}:", *statements(indices, depth + 1)), other])

    steps = statements(["i", "i", "i - 1", "i - 2", "order[i]", "3"], 0)

    return block(
        "def f(p, x, order):",
        "a, b, m, s = x * p[1], np.zeros(len(x)), np.outer(x, p).copy(), p[0]",
        block("for i in range(20, len(x) - 2):", *steps),
        "return s + np.sum(a * x) + np.sum(b**2) + np.sum(m * m)",
    )


def arguments(size):
    rng = np.random.default_rng(0)
    return np.array([0.3, 0.7]), rng.uniform(-1, 1, size), rng.integers(0, size - 1, size)


def elements_moved(graph, in_place=()):
    """An output that is `in_place` and merely a copy of an input is that input."""
    total, ends = 0, [graph.outputs[position].node for _, position in in_place]
    for node in graph.nodes:
        if node in ends and node.op.name == "copy" and node.operands[0].node is None:
            continue
        if node.regions:
            steps = node.attrs["length"] if node.op.name == "scan" else FEW_STEPS
            steps = dims.estimate(steps) if isinstance(steps, int) else FEW_STEPS
            total += steps * max(
                elements_moved(x, node.attrs.get("in_place", ())) for x in node.regions
            )
        elif not is_free(node):
            fold, types = primitive_of(node.op).lowering, [x.type for x in node.operands]
            shape = fold.domain(*types, **node.attrs) if type(fold) is Fold else None
            size = dims.product(node.results[0].type.shape if shape is None else shape)
            total += dims.estimate(bounds.highest(size))
    return total


def for_a_batch(function):
    return lambda p, x, order: nt.vmap(lambda own: function(p, own, order))(np.stack([x, -x]))


def check_growth(text):
    """The value and the gradient are right, also for a batch, and their cost is linear."""
    function, (p, x, order) = defined(text), arguments(40)
    step = nt.value_and_grad(function, (0, 1))
    with mock.patch.object(footprints, "FEWEST_ELEMENTS", len(x)):
        alone = nt.trace(step, backend="numpy")(p, x, order)
        values, gradients = nt.trace(for_a_batch(step), backend="numpy")(p, x, order)
    expected = step(p, x, order)[1]
    for value, own in (alone, (values[0], [entries[0] for entries in gradients])):
        np.testing.assert_allclose(value, function(p, x, order), 1e-9)
        for got, truth in zip(own, expected, strict=True):
            np.testing.assert_allclose(got, truth, 1e-7, 1e-9 * abs(truth).max())
    np.testing.assert_allclose(values[1], function(p, -x, order), 1e-9)
    for name, own in (("value", function), ("gradient", step), ("batch", for_a_batch(step))):
        stages = (nt.inspect(own, backend="numpy")(*arguments(n)) for n in SIZES)
        before, after = (elements_moved(x["explicit_copies"].graph) for x in stages)
        assert after < 12 * before, f"the {name} moves {before}, then {after} elements:\n{text}"
