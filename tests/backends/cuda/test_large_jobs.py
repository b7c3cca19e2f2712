"""Jobs that could fall to one thread, to the host or to many launches, and their parallel forms."""

import numpy as np
import pytest
from schedules import schedule
from support import assert_same, normal

import nbtrace as nt
from nbtrace.backends.cuda.machine import Machine


def check(fn, *args, **options):
    copies = [x.copy() for x in args]
    with np.errstate(all="ignore"):
        assert_same(nt.trace(fn, backend="cuda", **options)(*args), fn(*copies))


def assigned(x, at, values):
    x = x.copy()
    x[at] = values
    return x


def scattered(ufunc):
    def apply(x, at, values):
        ufunc.at(x := x.copy(), at, values)
        return x

    return apply


def like(*shape, dtype=float):
    return np.broadcast_to(np.zeros((), dtype), shape)


N = 10**7
LARGE = {
    "cumsum": (np.cumsum, like(N)),
    "assignment": (assigned, like(N), like(N, dtype=int), like(N)),
    "maximum.at": (scattered(np.maximum), like(1000), like(N, dtype=int), like(N)),
    "add.at": (scattered(np.add), like(1000, dtype="i1"), like(N, dtype=int), like(N, dtype="i1")),
    "sort": (np.sort, like(N)),
    "median": (lambda x: np.median(x, 1), like(1000, 10_000)),
    "solve": (np.linalg.solve, like(10**5, 12, 12), like(10**5, 12, 2)),
    "cholesky": (np.linalg.cholesky, like(10**5, 12, 12)),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_job_is_spread_over_the_device(name):
    launches, hosted, longest = schedule(*LARGE[name])
    assert launches < 110 and not hosted and longest < 5000


@pytest.mark.sampled(one_in=1, with_all=3)
@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("dtype", ["f4", "i2", "c16"])
def test_running_sums(tiny, dtype, dynamic):
    x = (normal(2, 4500, dtype="f8") * 9).astype(dtype)
    check(
        lambda x: (np.cumsum(x, 1, x.dtype), np.cumsum(x.T[:200], 0)), np.round(x), dynamic=dynamic
    )


def test_a_running_sum_keeps_infinities_where_they_are(tiny):
    x = np.where(np.arange(300) == 150, np.inf, 1.0)
    check(np.cumsum, np.where(np.arange(300) == 250, -np.inf, x))


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u8", "?"])
@pytest.mark.parametrize("fn", [assigned, *map(scattered, (np.add, np.maximum, np.minimum))])
@pytest.mark.sampled(one_in=1, with_all=3)
def test_scatters(tiny, fn, dtype):
    x, values = ((9 * normal(n, 2, seed=n)).astype(int).astype(dtype) for n in (150, 300))
    if x.dtype.kind == "f":
        x[3], values[7], values[9] = np.nan, np.nan, -np.inf
    check(fn, x, np.random.default_rng(0).integers(-150, 150, 300), values)


@pytest.mark.sampled(one_in=1, with_all=2)
@pytest.mark.parametrize(
    ("shape", "dtype", "dynamic"),
    [((333,), "f4", False), ((3, 64), "i1", False), ((2, 37), "f8", True)],
)
def test_sorts(either_schedule, shape, dtype, dynamic):
    x = np.round(4 * normal(*shape)).astype(dtype)
    if x.dtype.kind == "f":
        x[..., ::7], x[..., 3] = np.nan, -np.inf
    check(lambda x: np.argsort(x, stable=True), x, dynamic=dynamic)


@pytest.mark.sampled(one_in=1, with_all=3)
@pytest.mark.parametrize("batch", [(), (9,)])
def test_small_matrices(either_schedule, batch):
    def algebra(a, b):
        return np.linalg.solve(a, b), *np.linalg.slogdet(a), np.linalg.cholesky(a @ a.mT)

    check(algebra, normal(*batch, 7, 7), normal(*batch, 7, 2))


@pytest.mark.long
def test_the_gradient_of_small_matrices(gpu):
    def loss(a, b):
        return np.linalg.solve(np.linalg.cholesky(a @ a.mT + np.eye(6)), b).sum()

    check(nt.grad(loss), normal(3, 6, 6), normal(3, 6, 1))


@pytest.mark.parametrize("fn", [np.linalg.inv, np.linalg.cholesky])
def test_a_singular_small_matrix_raises(gpu, fn):
    with pytest.raises(np.linalg.LinAlgError):
        nt.trace(fn, backend="cuda")(np.ones((2, 6, 6)))


def driven(x, rate, steps=1000):
    t, v = 0.0, np.zeros_like(x)
    for _ in range(steps):
        v = v - 0.01 * (np.sin(rate * x) + np.cos(t))
        x, t = x + 0.01 * v, t + 0.01
    return x.sum()


@pytest.mark.parametrize("shape", [(10**5,), (300, 300)])
def test_a_loop_of_elementwise_steps_is_one_launch(shape):
    assert schedule(driven, like(*shape), like())[0] <= 6
    assert schedule(nt.grad(driven, (0, 1)), like(*shape), like())[0] <= 14


@pytest.mark.parametrize("shape", [(300,), (20, 15)])
def test_a_loop_of_elementwise_steps(tiny, shape):
    check(nt.value_and_grad(lambda x, r: driven(x, r, 21), (0, 1)), normal(*shape), np.array(2.0))


def test_steps_that_read_a_neighbour_wait_for_each_other(tiny):
    def smoothed(x):
        for _ in range(20):
            x = (x + np.roll(x, 1, 0)) / 2
        return x

    check(smoothed, normal(30, 40))


def ptx_of(fn, *args):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("nbtrace.runtime.compiler.gpu_machine", Machine)
        return [kernel.ptx for kernel in nt.inspect(fn, backend="cuda")(*args).kernels]


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "vector"), [("f4", "v4.f32"), ("f8", "v2.f64")])
def test_a_sweep_loads_and_stores_vectors(dtype, vector):
    x = like(4096, 1024, dtype=dtype)
    (ptx,) = ptx_of(lambda x, row: np.tanh(x + row) * x, x, x[0])
    assert ptx.count(f"ld.global.{vector}") >= 2 and f"st.global.{vector}" in ptx
    assert ".local" not in ptx


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1"])
def test_sweeps_in_vectors(tiny, dtype):
    def sweeps(x, row):
        x[:, 4:] += row[:-4]
        return x[:, 1:-3] * x[:, 4:], x[::-1] > row, (x * row).sum(dtype=x.dtype)

    check(sweeps, *(np.round(3 * normal(*shape)).astype(dtype) for shape in [(9, 40), (40,)]))


def layer(x, w, b):
    return np.tanh(x @ w + b)


@pytest.mark.slow
def test_a_product_takes_the_kernel_that_follows_it():
    x = like(2048, 2048, dtype="f4")
    (ptx,) = ptx_of(layer, x, x, x[0])
    assert ".local" not in ptx


@pytest.mark.parametrize("shape", [(70, 9), (2, 35, 9), (3, 300)])
def test_a_product_with_what_follows_it(tiny, shape):
    args = normal(*shape), normal(shape[-1], 21), normal(21)
    check(lambda x, w, b: (layer(x, w, b), x @ w), *args)
    check(nt.grad(lambda *args: layer(*args).sum(), (0, 1, 2)), *args)
