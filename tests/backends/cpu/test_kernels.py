"""Fused loop nests, at sizes on either side of the vector, unrolling and task thresholds."""

import math

import numpy as np
import pytest
from support import assert_same, check, normal

import nbtrace as nt

SHAPES = [
    (1, 1),
    (3, 2),
    (4, 4),
    (5, 8),
    (17, 9),
    (33, 64),
    (2, 70),
    (3001, 3),
    (5, 9001),
    (257, 301),
]

PROGRAMS = {
    "softmax": lambda x: (lambda e: e / e.sum(1, keepdims=True))(
        np.exp(x - x.max(1, keepdims=True))
    ),
    "columns": lambda x: (x - x.mean(0)) / (x.std(0) + 1) + x.min(0),
    "rows and columns": lambda x: x.sum(1)[:, None] * x.max(0) + x,
    "transposed": lambda x: (x.T * 2).reshape(x.shape) + x[::-1, ::-1],
    "stencil": lambda x: np.roll(x, 1, 0) * np.roll(np.tanh(x), -1, 1) + np.roll(x, 5, 1),
    "parts": lambda x: np.concatenate([x[:, 1:] * x[:, :-1], np.sin(x), x[:, ::3]], 1),
    "pairs": lambda x: np.sqrt(((x[:40, None] - x[None, :50]) ** 2).sum(-1) + 1).sum(0),
    "running": lambda x: np.cumsum(x, 0) / 9 + np.cumsum(x * x, 1) / 9,
    "picked": lambda x: x[np.arange(len(x)), x.argmax(1)] + (x > 0).sum(1).astype(x.dtype),
    "thin products": lambda x: np.tanh(x @ x[0] / 99) @ x,
}


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("name", PROGRAMS)
def test_value_and_gradient(name, shape):
    def both(x):
        y, pullback = nt.vjp(PROGRAMS[name], x)
        return y, pullback(np.sin(np.cumsum(np.ones_like(y), -1)))

    x = normal(*shape)
    if name == "columns" and shape[0] == 1:
        check(PROGRAMS[name], x)  # a deviation of 0 has no derivative
        return
    check(both, x, configurations=[{}, {"dynamic": True}])
    check(PROGRAMS[name], x.astype("f4"), configurations=[{}])


@pytest.mark.parametrize("dtype", [bool, np.int8, np.uint16, np.int32, np.int64])
@pytest.mark.parametrize("shape", [(7, 37), (900, 131)])
def test_narrow_types_under_masks(dtype, shape):
    def f(x):
        return np.roll(x, 1, 1) ^ x[::-1, ::-1], x.max(0), x.sum(1), x.T.copy(), x.all(), x @ x[0]

    check(
        f,
        np.abs(normal(*shape) * 3).astype("i8").astype(dtype),
        configurations=[{}, {"dynamic": True}],
    )


@pytest.mark.parametrize("options", [{"opt_level": 0}, {}, {"dynamic": True}])
def test_long_sums_do_not_drift(options):
    total = nt.trace(np.sum, **options)
    assert abs(total(np.full(200_000, 0.7, "f4")) - 140_000) < 0.1
    for x in (
        np.full(3_000_001, 0.1, "f4"),
        np.full((20_000, 70), 0.1),
        np.full((300_000, 3), 0.1),
    ):
        exact = math.fsum(x.ravel().tolist())
        assert abs(float(total(x)) - exact) <= 4 * np.finfo(x.dtype).eps * exact


@pytest.mark.parametrize("special", [[np.inf], [np.inf, -np.inf], [np.nan], [-np.inf, 1e308]])
def test_long_reductions_keep_infinities_and_nans(special):
    x = normal(100_003)
    x[[50_000, -1][: len(special)]] = special
    check(lambda x: (x.sum(), x.max(), x.min(), x.argmax()), x)


def test_a_value_rounds_the_same_wherever_it_is_computed():
    def softmax(v):
        scaled = v * 0.3
        e = np.exp(scaled - scaled.max())
        return e / e.sum()

    for repeats in (1, 50_000):
        v = np.tile(np.float32([2e10, -5e10]), repeats)
        result = nt.trace(softmax)(np.r_[np.float32(7e10), v])
        assert result[0] == 1 and not result[1:].any()
    a = normal(1000)
    assert not nt.trace(lambda a, b: np.sqrt(a * a - b * b))(a, a.copy()).any()


def test_a_long_chain_is_cut_into_kernels():
    def chain(x):
        for _ in range(400):
            x = np.abs(x * 0.99 - 0.1)
        return x.sum()

    for x in (normal(2), normal(100)):
        check(nt.value_and_grad(chain), x, configurations=[{}])


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    ("m", "k", "n"), [(5, 41, 5), (6, 16, 16), (37, 300, 53), (400, 70, 600), (11, 20_000, 9)]
)
def test_products_in_every_transposition(m, k, n, dtype):
    a, b = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype)

    def products(a, b, at, bt):
        return a @ b, at.T @ b, a @ bt.T, at.T @ bt.T, a[::-1, ::2] @ b[::2, ::-1]

    args = a, b, a.T.copy(), b.T.copy()
    assert any(kernel.name.startswith("product") for kernel in nt.inspect(products)(*args).kernels)
    check(products, *args, configurations=[{}, {"dynamic": True}])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_a_task_of_several_blocks(dtype):
    a, b = normal(1001, 270, dtype=dtype), normal(270, 531, dtype=dtype)

    def products(a, b, at, bt):
        return np.tanh(a @ b / 20), at.T @ bt.T

    args = a, b, a.T.copy(), b.T.copy()
    nodes = nt.inspect(products)(*args)["epilogues"].graph.walk()
    assert all(node.attrs["tile"][0] > 200 for node in nodes if node.op.name == "product")
    check(products, *args, configurations=[{}])


def test_a_product_spreads_nan_only_where_numpy_does():
    a, b = normal(13, 30), normal(30, 11)
    a[12, 29], b[0, 10] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_same(nt.trace(np.matmul)(a, b), a @ b)


def test_a_convolution_reads_its_windows_without_a_copy():
    def convolve(x, w):
        windows = np.lib.stride_tricks.sliding_window_view(x, (3, 3), (1, 2))
        return np.einsum("nhwcij,ijco->nhwo", windows, w)

    args = normal(3, 12, 11, 5), normal(3, 3, 5, 7)
    assert [kernel.name for kernel in nt.inspect(convolve)(*args).kernels] == ["product_0"]
    check(convolve, *args)
    check(nt.grad(lambda x, w: np.sum(convolve(x, w) ** 2), (0, 1)), *args)
