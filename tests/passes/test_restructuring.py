"""The passes that turn work into other work: indexing by rows, correlations and loop batching."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_ir, check, check_gradient, normal

import nbtrace as nt


def ops(graph):
    return [node.op.name for node in graph.walk()]


def labels(size, *shape):
    return np.random.default_rng(0).integers(-size, size, shape)


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_cross_entropy_and_its_gradient_are_one_sweep(dynamic):
    def loss(x, target):
        return np.sum(np.log(np.exp(x).sum(1)) - x[np.arange(len(x)), target])

    args = normal(300, 50), labels(50, 300)
    graph = nt.inspect(nt.value_and_grad(loss), dynamic=dynamic)(*args)["fusion"].graph
    sweeps = [
        node
        for node in graph.nodes
        if any(len(v.type.shape) == 2 and v.type.is_float for v in node.operands)
    ]
    assert [node.op.name for node in sweeps] == ["fused"]
    check(nt.value_and_grad(loss), *args, dynamic=dynamic)


@pytest.mark.parametrize(
    ("pick", "is_by_rows"),
    [
        (lambda x, at: x[np.arange(7), at[0]], True),
        (lambda x, at: x[at[0], np.arange(7)], True),
        (lambda x, at: x[np.arange(7)[:, None], np.arange(7), at], True),
        (lambda x, at: x[np.arange(7), np.arange(7)[:, None], at], False),
        (lambda x, at: x[np.arange(5), at[0, :5]], False),
        (lambda x, at: x[np.arange(7)[::-1], at[0]], False),
        (lambda x, at: x[np.arange(7)[:, None], at], False),
        (lambda x, at: x[np.arange(7), np.arange(7)], False),
    ],
)
def test_only_a_scatter_with_one_update_in_each_row_becomes_a_selection(pick, is_by_rows):
    def loss(x, at):
        return np.sum(np.sin(pick(x, at)))

    args = normal(7, 7, 7), labels(7, 7, 7)
    assert (
        "scatter_add" not in ops(nt.inspect(nt.grad(loss))(*args)["fusion"].graph)
    ) == is_by_rows
    check_gradient(loss, *args)


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize(
    ("reduce", "is_rewritten"),
    [
        (lambda v, k: np.einsum("hwij,ij->hw", v, k), True),
        (lambda v, k: np.einsum("ji,hwij->wh", k.T, v), True),
        (lambda v, k: np.einsum("hwij,cij->chw", v, np.stack([k, k * k])), True),
        (lambda v, k: (v * k).sum((2, 3)), True),
        (lambda v, k: v.mean((2, 3)) * k[0, 0], True),
        (lambda v, k: (v * v * k).sum((2, 3)), False),
        (lambda v, k: (v[::2] * k).max((2, 3)), False),
    ],
)
def test_the_gradient_of_a_convolution_is_a_convolution(reduce, is_rewritten):
    def loss(x, k):
        return np.sum(np.sin(reduce(sliding_window_view(x, k.shape), k)))

    args = normal(23, 41), normal(3, 5)
    assert (
        "overlap_add" not in ops(nt.inspect(nt.grad(loss))(*args)["fusion"].graph)
    ) == is_rewritten
    check_gradient(loss, *args)


def test_an_infinite_weight_reaches_only_the_places_that_it_touches():
    gradient = nt.grad(lambda x, k: np.sum(sliding_window_view(x, 3) @ k))
    got = nt.trace(gradient)(np.ones(8), np.array([1, 1, np.inf]))
    np.testing.assert_array_equal(got, [1, 2, *[np.inf] * 6])


def test_loop_batching():
    def run(w, xs):
        def step(carry, x):
            h, total = carry
            h = h * (x @ w)
            return (h, total + np.outer(h, x)), None

        return nt.scan(step, (w[0], w), xs)[0][1]

    args = normal(8, 8) / 3, normal(20, 8)
    graph = nt.inspect(run)(*args)["loop_batching"].graph
    (loop,) = (node for node in graph.nodes if node.op.name == "scan")
    assert ops(graph).count("matmul") == 2
    assert_ir(
        loop.attrs["body"],
        """
        graph f(%0: f64[8], %1: f64[8]) {
          %2: f64[8] = multiply %0, %1
          return %2, %2
        }
        """,
    )
    check_gradient(lambda *args: np.sum(np.sin(run(*args))), *args)


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("length", [0, 1, 2, 7])
def test_costly_functions_of_a_few_elements_leave_a_loop(length, reverse):
    def loss(decay, xs):
        def step(carry, x):
            level, total = carry
            return (level * decay + np.exp(x), total + np.log(level)), np.sqrt(level) * x

        (_, total), ys = nt.scan(step, (decay, decay), xs, reverse=reverse)
        return total.sum() + np.sum(ys * np.arange(length)[:, None])

    args = np.array([0.3, 0.9]), normal(length, 2)
    loops = [n for n in nt.inspect(loss)(*args)["loop_batching"].graph.nodes if n.op.name == "scan"]
    assert [set(ops(loop.attrs["body"])) for loop in loops] == [{"multiply", "add"}]
    check_gradient(loss, *args)


def test_a_checkpointed_step_keeps_no_more_than_it_was_told_to():
    def loss(w, xs):
        step = nt.checkpoint(lambda h, x: (np.tanh(h + (x @ w) @ w.T), None))
        return nt.scan(step, xs[0], xs)[0].sum()

    graph = nt.inspect(nt.grad(loss))(normal(6, 70), normal(30, 9, 6))["loop_batching"].graph
    backward = [node for node in graph.nodes if node.op.name == "scan"][-1]
    assert ops(backward.attrs["body"]).count("matmul") >= 4


def test_a_search_in_a_loop_sends_its_gradient_to_the_winners():
    def loss(centres, points):
        total = 0.0
        for point in points:
            best = np.inf
            for centre in centres:
                if (distance := np.sum((point - centre) ** 2)) < best:
                    best = distance
            total += best
        return total

    centres, points = normal(32, 3), normal(1100, 3)
    assert nt.inspect(nt.grad(loss))(centres, points)["winners"].diff()
    nearest = ((points[:, None] - centres) ** 2).sum(2).argmin(1)
    expected = np.zeros_like(centres)
    np.add.at(expected, nearest, 2 * (centres[nearest] - points))
    np.testing.assert_allclose(nt.trace(nt.grad(loss))(centres, points), expected, 1e-10, 1e-12)


def test_a_one_hot_mask_may_match_no_column():
    def loss(w, x, labels):
        is_label = np.arange(40)[None].astype(np.int32) == labels[:, None]
        return np.sum(np.sin(np.where(is_label, w * x, 0).sum(1)))

    labels = np.random.default_rng(0).integers(-5, 45, 1000).astype(np.int32)
    check(nt.grad(loss), normal(40), normal(1000, 40), labels, configurations=[{}])


@pytest.mark.parametrize(
    "product",
    [np.outer, lambda x, y: np.einsum("i,j", x, y), lambda x, y: np.tensordot(x, y, 0)],
)
def test_an_outer_product_has_numpys_sign_of_zero(product):
    x, y = np.array([-1.0, 2.0]), np.zeros(9)
    for backend in ("cpu", "numpy"):
        got = nt.trace(product, backend=backend)(x, y)
        np.testing.assert_array_equal(np.signbit(got), np.signbit(product(x, y)))


def test_a_gradient_s_outer_products_become_one_product():
    def loss(a, x):
        for _ in range(6):
            x = np.tanh(a @ x) @ a / 40
        return np.sum(x * x) + np.sum(np.sin(a))

    def own_sum(u, v):
        return sum(np.outer(u[i], v[i]) for i in range(6))

    def depths(fn, *args):
        graph = nt.inspect(fn, backend="numpy")(*args)["product_sums"].graph
        return [
            x.attrs["depth"]
            for x in graph.walk()
            if x.op.name == "matmul" and x.result.type.shape == (40, 33)
        ]

    args = normal(40, 33), normal(33)
    assert depths(nt.grad(loss), *args) == [1]
    assert depths(own_sum, normal(6, 40), normal(6, 33)) == [0] * 6
    check_gradient(loss, *args)


@pytest.mark.parametrize(
    ("formula", "products"),
    [
        (lambda x, w: np.sin(x.T @ x), 2),
        (lambda x, w: np.sin(x @ x.T), 2),
        (lambda x, w: np.sin(x @ w) * np.cos((w.T @ x.T).T), 3),
        (lambda x, w: np.sin(x @ w) * np.cos(x @ w.T), 4),
    ],
)
def test_a_gradient_s_products_with_a_common_factor_become_one(formula, products):
    def loss(x, w):
        return np.sum(formula(x, w))

    args = normal(20, 12) / 3, normal(12, 12)
    graph = nt.inspect(nt.grad(loss), backend="numpy")(*args)["product_sums"].graph
    assert ops(graph).count("matmul") == products
    check_gradient(loss, *args)


def test_a_zero_cotangent_is_not_taken_for_a_convolution_s_padding():
    def pulled(k, dy):
        return nt.vjp(lambda x: (sliding_window_view(x, 3) * k).sum(1), np.ones(8))[1](dy)[0]

    k, dy = np.array([2.0, -3, 5]), np.array([0.0, -0.0, 1, 0, -2, -0.0])
    np.testing.assert_array_equal(nt.trace(pulled)(k, dy), np.convolve(dy, k))


@pytest.mark.parametrize("zero", [0.0, -0.0])
def test_an_infinite_weight_times_a_zero_of_either_sign_is_nan(zero):
    scale = np.ones(38)
    scale[5] = zero
    gradient = nt.grad(lambda x, k: np.sum((sliding_window_view(x, 3) @ k) * scale))
    got = nt.trace(gradient)(np.ones(40), np.array([np.inf, 1, 1]))
    np.testing.assert_array_equal(got, [*[np.inf] * 5, np.nan, *[np.inf] * 32, 2, 1])


@pytest.mark.parametrize(
    "formula", [lambda x: np.pad(x + 0.0, 2), lambda x: x + np.pad(x[:2] + 1, (0, 398))]
)
def test_a_user_s_own_sum_with_zeros_keeps_their_signs(formula):
    x = np.array([0.0, -0.0] * 200)
    np.testing.assert_array_equal(np.signbit(nt.trace(formula)(x)), np.signbit(formula(x)))


def test_a_stencil_s_gradient_scales_once_and_leaves_what_is_added_to():
    def loss(u, v):
        u = u.copy()
        u[1:-1] -= 0.3 * (v[2:] - v[:-2])
        return np.sum(np.sin(u))

    args = normal(50), normal(50, seed=1)
    graph = nt.inspect(nt.grad(loss, (0, 1)), backend="numpy")(*args)["stencil_sums"].graph
    backward = [node.op.name for node in graph.nodes if node.location.is_backward]
    assert [backward.count(op) for op in ("update", "multiply", "pad")] == [0, 1, 2]
    check_gradient(loss, *args)


def test_a_user_s_own_sum_of_pads_keeps_its_rounding():
    def own(x):
        return np.pad(0.1 * x, (2, 0)) + np.pad(0.1 * x, (0, 2)) + np.pad(-0.1 * x, 1)

    np.testing.assert_array_equal(nt.trace(own)(normal(200)), own(normal(200)))
