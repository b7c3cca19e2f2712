"""Programs that lead the schedule down each of its paths. The emulator also watches for races."""

import re

import numpy as np
import pytest
from fuzzing.campaign import campaign
from scalar_kernels import KERNELS
from support import assert_same, normal

import nbtrace as nt
from nbtrace.backends.cuda import executable
from nbtrace.backends.cuda.code import BLOCK_SCRATCH, SHARED, THREAD_SCRATCH
from nbtrace.ir import loops

windows = np.lib.stride_tricks.sliding_window_view


def check(fn, *args, **options):
    with np.errstate(all="ignore"):
        assert_same(nt.trace(fn, backend="cuda", **options)(*args), fn(*args))


def launches(fn, *args):
    program = nt.inspect(fn, backend="cuda")(*args).stages[-1].graph
    return [node for node in program.walk() if node.op is loops.kernel]


def spaces(fn, *args):
    placed = nt.inspect(fn, backend="cuda")(*args)["storage"].graph
    return {node.attrs.get("space") for node in placed.walk()}


@pytest.mark.parametrize("axis", [0, 1, 2, (0, 1), (0, 2), (1, 2), None])
@pytest.mark.parametrize("shape", [(37, 5, 70), (2, 131, 9)])
def test_reductions_over_any_axes(tiny, shape, axis):
    check(
        lambda x: x - (x * x).sum(axis, keepdims=True) / x.max(axis, keepdims=True), normal(*shape)
    )


def test_sums_of_rows_and_of_columns_at_once(either_schedule):
    check(lambda x: (x.sum(0), x.sum(1), x.sum(), (x > 0).any(0)), normal(45, 75))


def reversed_rows(x):
    y = np.exp(x)
    return y / y.sum(-1, keepdims=True) + y[:, ::-1]


@pytest.mark.parametrize(("width", "space"), [(50, SHARED), (200, BLOCK_SCRATCH)])
def test_a_row_that_threads_share(tiny, width, space):
    assert space in spaces(reversed_rows, normal(9, width))
    check(reversed_rows, normal(9, width))


def test_scratch_of_a_size_that_is_not_known(tiny):
    def softmax_down(x):
        y = np.exp(x - x.max(0))
        return y / y.sum(0)

    def along_short_rows(x):
        return np.cumsum(x * 2, axis=1)[:, ::-1] * x.sum(1, keepdims=True)

    check(softmax_down, normal(7, 300), dynamic=True)
    check(along_short_rows, normal(300, 7), dynamic=True)


def test_scratch_for_each_thread(tiny, monkeypatch):
    def softmax_down(x):
        y = np.exp(x - x.max(0))
        return y / y.sum(0)

    monkeypatch.setattr("nbtrace.backends.cuda.storage.MOST_LOCAL_BYTES", 16)
    assert THREAD_SCRATCH in spaces(softmax_down, normal(7, 300))
    check(softmax_down, normal(7, 300))


@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_the_emulator_notices_a_missing_barrier(gpu, emulator, tiny, monkeypatch):
    monkeypatch.setattr(executable, "barriers", lambda graph: graph)
    with pytest.raises(nt.DeviceError):
        nt.trace(reversed_rows, backend="cuda")(normal(9, 50))
    assert "races" in str(emulator.faults.pop())


@pytest.mark.parametrize("gpu", ["emulated"], indirect=True)
def test_the_emulator_notices_a_missing_atomic(gpu, emulator, tiny, monkeypatch):
    monkeypatch.setattr("nbtrace.backends.cuda.printer.has_atomic", lambda *_: False)
    gradient = nt.trace(nt.grad(lambda x, i: x[i].sum()), backend="cuda")
    with pytest.raises(nt.DeviceError):
        gradient(normal(90), np.arange(300) % 7)
    assert "races" in str(emulator.faults.pop())


@pytest.mark.parametrize("shape", [(0,), (0, 40), (40, 0), (1, 1)])
def test_empty_arrays(either_schedule, shape):
    check(lambda x: (x * 2, x.sum(0), x.sum(-1), x.sum(), x.T @ x), normal(*shape))


def test_a_kernel_that_is_left_without_arguments(gpu):
    check(lambda a, b, c: a @ b - c, normal(2, 8), normal(8, 0), normal(1))


def test_sizes_that_leave_an_axis_empty(gpu):
    def inner(x):
        return x[2:] * 2, x[2:].sum(0), x[2:].sum()

    compiled = nt.trace(inner, backend="cuda", dynamic=True)
    for rows in (5, 2):
        assert_same(compiled(normal(rows, 40)), inner(normal(rows, 40)))


def test_a_long_sum_does_not_drift(either_schedule):
    x = np.full(200_000, 0.7, np.float32)
    assert abs(nt.trace(np.sum, backend="cuda")(x) - 140_000) < 0.1


def test_an_infinite_term_in_a_compensated_sum(tiny):
    x = np.ones((3, 40_000), np.float32)
    x[0, 5], x[1, 7], x[1, 39_000] = np.inf, np.inf, -np.inf
    check(lambda x: x.sum(1), x)


def test_a_product_is_rounded_before_it_is_added(gpu):
    def gap(a, b):
        return np.sqrt(a * a - b * b)

    a = normal(100, dtype=np.float32)
    assert not nt.trace(gap, backend="cuda")(a, a.copy()).any()
    (kernel,) = nt.inspect(gap, backend="cuda")(a, a.copy()).kernels
    assert kernel.ptx.count("mul.rn.f32") == 2 and "fma" not in kernel.ptx


def test_a_row_is_read_once_by_a_softmax(gpu):
    def softmax(x):
        y = np.exp(x - x.max(-1, keepdims=True))
        return y / y.sum(-1, keepdims=True)

    (kernel,) = launches(softmax, normal(2048, 1000, dtype=np.float32))
    assert kernel.attrs["tasks"] == 2048 and len(kernel.operands) == 2


def test_a_few_long_rows_are_cut_up(gpu):
    kernels = launches(lambda x: x - x.mean(1, keepdims=True), normal(3, 300_000))
    assert sum(kernel.attrs["tasks"] > 256 for kernel in kernels) == 2


def test_scatters(either_schedule):
    rng = np.random.default_rng(0)
    for places, updates in [(5, 300), (300, 40)]:
        index = rng.integers(-places, places, updates)
        check(nt.grad(lambda x, i: (x[i] ** 2).sum()), normal(places, 6), index)
    check(nt.grad(lambda x: (windows(x, 5) ** 3).sum()), normal(150))


def test_cumulative_sums(either_schedule):
    check(lambda x: (x.cumsum(0), x.cumsum(1), x.cumsum()), normal(37, 41))


def test_writes(either_schedule):
    def write(x):
        y = x * 2
        y[1:, ::2] += y[:-1, ::2]
        y[:] = y[::-1]
        return y

    check(write, normal(37, 41))


def recurrent(w, h, xs):
    def step(h, x):
        h = np.tanh(w @ h + x)
        return h[::-1], h.max()

    h, tops = nt.scan(step, h, xs)
    return h.sum() + (tops * tops).sum()


def test_a_scan_with_a_small_carry_is_one_kernel(gpu):
    arguments = normal(40, 40) / 6, normal(40), normal(7, 40)
    assert len(launches(recurrent, *arguments)) == 1
    check(nt.value_and_grad(recurrent, (0, 1, 2)), *arguments)
    check(nt.value_and_grad(recurrent, (0, 1, 2)), *arguments, dynamic=True)


def test_a_scan_with_a_large_carry_is_launched_step_by_step(tiny):
    def diffuse(u):
        u, totals = nt.scan(lambda u, _: (np.sin(np.roll(u, 1, 0)), u.sum()), u, length=3)
        return (u * u).sum() + totals.sum()

    check(nt.value_and_grad(diffuse), normal(30, 31))


PRODUCTS = {
    "plain": (lambda a, b: a @ b, (70, 45), (45, 33)),
    "both transposed": (lambda a, b: a.T @ b.T, (45, 70), (33, 45)),
    "batched": (lambda a, b: a @ b, (3, 20, 17), (3, 17, 40)),
    "broadcast": (lambda a, b: a @ b, (20, 17), (3, 17, 40)),
    "slices": (lambda a, b: a[3:, 2:30] @ b[:28, 5:], (40, 45), (45, 33)),
    "strided": (lambda a, b: a[::2, ::-1] @ b, (70, 45), (45, 33)),
    "deep": (lambda a, b: a @ b, (9, 700), (700, 11)),
    "windows": (lambda a, b: np.einsum("nck,ckd->nd", windows(a, 5, 0), b), (50, 6), (6, 5, 20)),
}


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_tiled_products(gpu, monkeypatch, name, dtype):
    monkeypatch.setattr("nbtrace.backends.cuda.products.TERM_COST", 1 << 30)
    fn, *shapes = PRODUCTS[name]
    operands = [normal(*shape, dtype=dtype) for shape in shapes]
    assert launches(fn, *operands)[0].attrs["threads"] == 256
    check(fn, *operands)


def test_the_widest_tiles_and_sizes_that_change(tiny):
    product = nt.trace(np.matmul, backend="cuda", dynamic=True)
    for m, k, n in [(70, 45, 130), (9, 5, 3)]:
        a, b = normal(m, k, dtype="f4"), normal(k, n, dtype="f4")
        assert_same(product(a, b), a @ b)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("name", PRODUCTS)
def test_products_through_cublas(blas, name, dtype):
    fn, *shapes = PRODUCTS[name]
    operands = [normal(*shape, dtype=dtype) for shape in shapes]
    assert bool(launches(fn, *operands)) == (name in ("broadcast", "strided", "windows"))
    product = nt.trace(fn, backend="cuda", cuda_graph=True)
    for scale in (1, 2, 3):
        assert_same(product(operands[0] * scale, operands[1]), fn(operands[0] * scale, operands[1]))


def test_branches_and_loops_whose_count_is_not_known(either_schedule):
    def loss(x):
        def shrink(y):
            return nt.cond(y[0] > 0, lambda: np.sin(y) / 2, lambda: y * np.cos(x) / 2)

        return np.sum(nt.while_loop(lambda y: abs(y).max() > 0.2, shrink, x) ** 2)

    check(nt.vmap(nt.value_and_grad(loss)), normal(2, 90))


def test_repeated_indices_keep_the_last_write(either_schedule):
    def f(x, i):
        y = x * 2
        y[i] = x[: len(i)] ** 2
        return np.sum(np.sin(y))

    check(nt.value_and_grad(f), normal(300, 3), np.arange(200) * 7 % 50)


def test_the_report_says_what_goes_through_the_host(gpu):
    def loss(a):
        return np.linalg.inv(a[:3, :3]).sum() + np.linalg.eigvalsh(a)[0] + np.sort(a.ravel())[3]

    check(nt.value_and_grad(loss), normal(7, 7))
    report = nt.inspect(loss, backend="cuda")(normal(7, 7))
    assert re.search(r"== through the host: eigh \(.+:\d+\)$", str(report))


@pytest.mark.sampled(one_in=3, with_all=3)
@pytest.mark.parametrize("name", KERNELS)
def test_python_loops_whose_sizes_follow_their_index(either_schedule, name):
    function, args = KERNELS[name](18)
    check(nt.value_and_grad(function), *args)
    if name == "triangular_solve":
        check(function, *args, dynamic=True)


def test_fuzzed_programs(tiny):
    assert "agreed" in campaign(0, 6, cuda=1).values()
