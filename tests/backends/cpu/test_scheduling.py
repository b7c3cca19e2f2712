"""What the scheduling passes make of loop nests, and that the results stay NumPy's."""

import numpy as np
import pytest
from support import assert_same, check, normal

import nbtrace as nt
from nbtrace.ir import dims
from nbtrace.passes.buffer_planning import ARENA, bytes_needed

COMPILED = [{}, {"dynamic": True}]


def nodes(stage, op):
    return [node for node in stage.graph.walk() if node.op.name == op]


def test_collapse_joins_loops_only_where_every_array_allows():
    for fn, extents in [
        (lambda x: np.sum(x * x), [7 * 9 * 11]),
        (lambda x: x * x[0, 0], [7 * 9, 11]),
        (lambda x: x * x[:, :1, :1], [7, 9 * 11]),
        (lambda x: x[:, 1:, 1:] * 2, [7, 8, 10]),
    ]:
        loops = nodes(nt.inspect(fn)(normal(7, 9, 11))["collapse"], "for")
        assert [loop.attrs["extent"] for loop in loops] == extents
        check(fn, normal(7, 9, 11), configurations=COMPILED)


def test_overlapping_windows_are_not_taken_for_a_tasks_own_places():
    def loss(x):
        return np.sum(np.sin(np.lib.stride_tricks.sliding_window_view(x, 9, axis=0)))

    x = normal(3001, 40)
    program = nt.inspect(nt.grad(loss))(x)["parallelise"]
    sweep = next(
        kernel for kernel in nodes(program, "kernel") if "cos" in kernel.attrs["body"].name
    )
    sites = [node for node in sweep.attrs["body"].walk() if node.op.name == "accumulate"]
    assert sweep.attrs["tasks"] > 1 and {site.operands[0].name for site in sites} == {"partials"}
    check(nt.grad(loss), x, configurations=COMPILED)


@pytest.mark.parametrize("shape", [(67, 131), (9, 3001), (1100, 41)], ids=str)
def test_a_transposed_array_is_walked_in_tiles(shape):
    def f(x, y):
        return x * y.T, np.sum(x * np.sin(y.T)), (x + y.T).max(1)

    args = normal(*shape), normal(*shape[::-1])
    assert nt.inspect(lambda x, y: x * y.T)(*args)["tile"].diff()
    check(f, *args, configurations=COMPILED)


@pytest.mark.parametrize("shape", [(64, 11), (9001, 23), (131, 64)], ids=str)
def test_sums_down_short_rows_run_inside_the_loop_over_the_columns(shape):
    def f(x):
        return (x * x).sum(0), x.max(0)

    loops = nodes(nt.inspect(f)(normal(*shape))["vectorise"], "for")
    assert "lanes" in loops[-2].attrs and "part" in loops[-1].attrs
    check(f, normal(*shape), configurations=COMPILED)


def test_a_vector_loop_over_short_rows_reads_each_once():
    def loss(centres, x):
        return ((x[:, None] - centres) ** 2).sum(-1).min(1).sum()

    args = normal(13, 7, dtype="f4"), normal(1003, 7, dtype="f4")
    rows = next(x for x in nodes(nt.inspect(loss)(*args)["vectorise"], "for") if "lanes" in x.attrs)
    staging, centres = (node for node in rows.attrs["body"].nodes if node.op.name == "for")
    assert [loop.attrs["extent"] for loop in (rows, staging, centres)] == [1003, 7, 13]
    check(
        nt.value_and_grad(loss, (0, 1)), *(x.astype(float) for x in args), configurations=COMPILED
    )


@pytest.mark.parametrize("rows", [9, 64, 65, 3001])
def test_what_is_done_once_a_row_is_vectorised_across_rows(rows):
    def loss(w, x, at):
        return np.sum(np.log1p(np.exp(x @ w + w[at])))

    step, args = nt.value_and_grad(loss), (normal(40) / 9, normal(rows, 40), np.arange(rows) % 7)
    loops = nodes(nt.inspect(step)(*args)["vectorise"], "for")
    (costly,) = (x for x in loops if any(n.op.name == "log1p" for n in x.attrs["body"].nodes))
    assert "lanes" in costly.attrs and "part" in costly.attrs
    check(step, *args, configurations=COMPILED)


@pytest.mark.parametrize("dtype", ["f4", "f8", "u1"])
@pytest.mark.parametrize("fields", [2, 3, 4])
def test_short_records(fields, dtype):
    def f(x):
        return x[:, ::-1] * x.max(1, keepdims=True), x > x[:, :1], x.sum(0, x.dtype), x[:, 1].copy()

    check(f, np.abs(normal(1003, fields) * 9).astype(dtype), configurations=COMPILED[:1])


@pytest.mark.parametrize("shape", [(37, 40, 33), (530, 30, 1100), (300, 600, 70)], ids=str)
@pytest.mark.parametrize(
    "after",
    [
        lambda z, b: np.tanh(z + b),
        lambda z, b: (z * b, np.sin(z).sum(0), z.max()),
        lambda z, b: np.roll(b, 1) * z + np.arange(len(z))[:, None],
    ],
)
def test_a_products_task_goes_on_to_the_elementwise_work(after, shape):
    def f(x, w, b):
        return after(x @ w, b)

    m, k, n = shape
    args = normal(m, k), normal(k, n) / 9, normal(n)
    kernels = nodes(nt.inspect(f)(*args)["epilogues"], "kernel")
    assert any(kernel.attrs["body"].name.startswith("product_") for kernel in kernels)
    check(f, *args, configurations=COMPILED)


@pytest.mark.parametrize("shape", [(5, 37, 20, 40), (1, 300, 9, 700), (6, 50, 3000, 33)], ids=str)
def test_work_that_needs_more_than_a_tile_still_gets_it(shape):
    def f(x, w):
        products = [x @ (w * scale) for scale in (1, 2, 3, 4)]
        a, b, c, d = products
        return (
            a - a.mean(-1, keepdims=True),
            b[..., ::-1] * b,
            np.roll(c, 1, 1),
            d / d.max(1)[:, None],
        )

    batch, m, k, n = shape
    check(f, normal(batch, m, k), normal(batch, k, n), configurations=COMPILED)


@pytest.mark.parametrize("trailing", [(), (3,), (19,)])
def test_a_dense_scatter_fuses_with_its_gather_and_keeps_no_copy_of_the_updates(trailing):
    def loss(table, at, y):
        return np.sum(np.sin(table[at] - y))

    at = np.random.default_rng(0).integers(-31, 31, 100_003) // 5 * 5 % 31 - 9
    step, args = nt.value_and_grad(loss), (normal(31, *trailing), at, normal(len(at), *trailing))
    report = nt.inspect(step)(*args)
    assert len(nodes(report["fusion"], "fused")) == 1
    assert bytes_needed(report.stages[-1].graph, ARENA) < args[2].nbytes / 10
    check(step, *args, configurations=COMPILED)


@pytest.mark.parametrize("bad", [[0], [77_777, 150_000], [200_002], [5, 6]])
def test_the_first_bad_index_is_named_whichever_thread_meets_it(bad):
    take = nt.trace(lambda x, at: np.exp(x[at]))
    x, at = normal(50), np.arange(200_003) % 50
    assert "tasks=" in str(nt.inspect(take)(x, at)["parallelise"])
    wrong = at.copy()
    wrong[bad] = -(10**12) - np.arange(len(bad))
    with pytest.raises(IndexError, match=r"scheduling.py:\d+: index -1000000000000 is out"):
        take(x, wrong)
    assert_same(take(x, at), np.exp(x[at]))


@pytest.mark.parametrize(("before", "kernels"), [(np.negative, 1), (np.tanh, 2)])
def test_a_stencil_computes_cheap_neighbours_and_stores_costly_ones(before, kernels):
    def f(x):
        y = before(x)
        return y[:-2, 1:] + y[2:, :-1]

    assert len(nodes(nt.inspect(f)(normal(99, 201))["fusion"], "fused")) == kernels
    check(f, normal(99, 201), configurations=COMPILED)


@pytest.mark.parametrize("size", [*range(1, 10), 15, 17, 31, 32, 33, 63, 71, 129])
def test_every_kind_of_tail(size):
    def f(x):
        e = np.exp(np.roll(x, 1, 1)) / (x * x + 1)
        return e, e.sum(1), np.log1p(np.exp(x)).max(1), (x * x).sum(0)

    check(f, normal(6, size, dtype="f4"), configurations=COMPILED[:1])


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("shape", [(35, 67), (36, 68), (1001, 333)], ids=str)
@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int64])
def test_rows_that_share_a_vector_are_jammed(shape, dtype):
    def f(a, x, y):
        return a @ x, y @ a

    args = [(9 * normal(*own)).astype(dtype) for own in (shape, shape[1:], shape[:1])]
    assert nt.inspect(f)(*args)["jam"].diff()
    check(f, *args, configurations=COMPILED)


@pytest.mark.parametrize("shape", [(33, 35), pytest.param((17, 18, 19), marks=pytest.mark.slow)])
def test_a_stencils_gradient_at_the_edges_and_between_them(shape):
    def loss(x):
        inside = (slice(1, -1),) * x.ndim
        around = sum(np.roll(x, by, axis)[inside] for axis in range(x.ndim) for by in (1, -1))
        return np.sum(np.sin(around - x[inside]))

    check(nt.grad(loss), normal(*shape), configurations=COMPILED)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
def test_reversed_slices_of_every_length(dtype):
    def f(x, y):
        out = np.zeros_like(x)
        for k in range(1, len(x)):
            out[:k][::-1] += x[:k] * y[:k][::-1]
        return out

    x, y = ((3 * normal(50, seed=seed)).astype(dtype) for seed in range(2))
    check(f, x, y, configurations=[{}])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int8])
@pytest.mark.parametrize("columns", [63, 64, 131])
def test_every_other_element_up_to_the_last(dtype, columns):
    def f(x):
        return x[::2, ::2] + x[1::2, ::2], x[:, 1::2] * 2

    check(f, (9 * normal(6, columns)).astype(dtype), configurations=COMPILED[:1])


@pytest.mark.parametrize("columns", [24, 32, 48])
def test_edges_of_rows_that_are_whole_vectors(columns):
    def loss(x):
        around = x[:-2, 2:-2] + x[2:, 2:-2] + x[1:-1, :-4] + x[1:-1, 4:] + x[1:-1, 3:-1]
        return np.sum(np.sin(around - x[1:-1, 2:-2]))

    check(nt.grad(loss), normal(21, columns), configurations=COMPILED[:1])


def test_only_large_arrays_are_prefetched_and_a_solve_asks_for_its_next_row():
    def solve(lower, x):
        x = x.copy()
        for i in range(len(x)):
            x[i] -= lower[i, :i] @ x[:i] / len(x)
        return x

    def hints(n):
        return nodes(nt.inspect(solve)(normal(n, n), normal(n))["prefetching"], "prefetch")

    (hint,) = hints(800)
    at = hint.attrs["at"]
    assert dims.substitute(at, dict.fromkeys(dims.symbols(at), 0)) == 800 and not hints(100)
    check(solve, normal(800, 800), normal(800), configurations=COMPILED[:1])


def test_a_periodic_stencil_prefetches_nearby_and_not_beyond_its_far_edge():
    def smooth(u):
        return u + np.roll(u, 1, 0) + np.roll(u, -1, 0)

    u = normal(1000, 600)
    places = [x.attrs["at"] for x in nodes(nt.inspect(smooth)(u)["prefetching"], "prefetch")]
    ahead = [dims.substitute(at, dict.fromkeys(dims.symbols(at), 0)) for at in places]
    assert len(ahead) == 2 and max(ahead) <= 2 * 600
    check(smooth, u, configurations=COMPILED[:1])


def test_tasks_own_their_sums_in_a_padded_buffer():
    def loss(x, w):
        a, b = np.meshgrid(x[:, 0], x[0])
        return np.sum(np.sin(np.exp(-(a**2 + b**2)).T * w))

    x, w = normal(600, 500), normal(600, 500, seed=1)
    field = np.exp(-(x[:, :1] ** 2 + x[0] ** 2))
    slopes, expected = -2 * np.cos(field * w) * w * field, np.zeros_like(x)
    expected[:, 0] += x[:, 0] * slopes.sum(1)
    expected[0] += x[0] * slopes.sum(0)
    assert_same(nt.trace(nt.grad(loss))(x, w), expected)


@pytest.mark.parametrize("width", [3, 7, 13, 15, 27])
def test_sums_down_rows_that_fill_no_whole_vector(width):
    def loss(w, x):
        return np.sum(np.exp(x @ w))

    args = normal(width) / 9, normal(3001, width)
    expected = np.exp(args[1] @ args[0]) @ args[1]
    assert_same(nt.trace(nt.grad(loss))(*args), expected)


def test_a_recurrence_leaves_a_division_to_a_vector_loop():
    graph = nt.inspect(lambda x: np.cumsum((1 / x)[::-1]))(normal(100_000))["lower"].graph
    (serial,) = (x for x in graph.walk() if x.attrs.get("kind") == "sequential")
    assert "divide" not in [node.op.name for node in serial.attrs["body"].walk()]


def kept_panels(fn, *args):
    products = nodes(nt.inspect(fn)(*args)["kept_panels"], "product")
    return sum("packs" in product.attrs for product in products)


@pytest.mark.parametrize(
    "rows, width", [(13, 51), (200, 70), pytest.param(8, 700, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("turned", [False, True])
def test_a_matrix_that_each_step_multiplies_by_is_packed_once(rows, width, turned):
    def f(h, w):
        return nt.scan(lambda h, _: (np.tanh(h @ (w.T if turned else w)), h[0]), h, np.zeros(5))

    h, w = normal(rows, width), normal(width, width, seed=1) / width**0.5
    assert kept_panels(f, h, w) == 1
    check(f, h, w, configurations=COMPILED)


def test_a_matrix_that_changes_is_packed_again():
    def written(h, w):
        w = w.copy()
        for t in range(40):
            h = np.tanh(h @ w)
            w[t] = h[0] / 9
        return h

    def in_an_outer_loop(h, w):
        w = w.copy()
        for t in range(40):
            for _ in range(40):
                h = np.tanh(h @ w) + 0.1
            w[t] = h[0] / 9
        return h

    def another_part(h, w):
        for t in range(40):
            h = np.tanh(np.roll(h, 1, 0)[:, :8] @ w[t : t + 8] + h)
        return h

    h, w = normal(20, 48), normal(48, 48, seed=1) / 9
    for f, count in [(written, 0), (in_an_outer_loop, 1), (another_part, 0)]:
        assert kept_panels(f, h, w) == count
        check(f, h, w, configurations=COMPILED[:1])


def test_each_loop_of_a_gradient_prefetches_the_saved_rows_in_its_own_direction():
    def loss(x):
        return nt.scan(lambda c, _: (np.sin(c), None), x, np.arange(2000))[0].sum()

    hints = nodes(nt.inspect(nt.grad(loss))(normal(128))["prefetching"], "prefetch")
    places = [x.attrs["at"] for x in hints]
    *forward, backward = (dims.substitute(x, dict.fromkeys(dims.symbols(x), 0)) for x in places)
    assert min(forward) > 0 and backward == -512
