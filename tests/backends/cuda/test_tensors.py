"""Tensors on the GPU, through the public interface."""

import copy
import gc
import pickle
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from support import assert_same, normal, run_script
from training import train

import nbtrace as nt


def cuda(x):
    return nt.tensor(x, device="cuda")


def fetched(tensor):
    assert tensor.device == "cuda"
    return tensor.numpy()


def test_moving_copies_and_keeps_the_gradient(gpu):
    x = normal(5, 7)
    on_cpu = nt.tensor(x)
    with nt.GradManager().attach(on_cpu) as gm:
        there = on_cpu.to("cuda")
        assert there.to("cuda") is there and "device='cuda'" in repr(there)
        gm.backward((there * there).to("cpu").sum())
    assert on_cpu.grad.device == "cpu"
    assert_same(on_cpu.grad.numpy(), 2 * x)
    for other in (pickle.loads(pickle.dumps(there)), copy.deepcopy(there), cuda(x.T).T):
        assert_same(fetched(other), x)


def test_eager_ops_views_and_writes(gpu):
    def program(x, w):
        y = np.tanh(x @ w.T + np.arange(3)) * 2
        row = y[1]
        row += 1
        y[2:, ::2] = 0.5
        y[0] = np.ones(3)
        return np.concatenate([y[y > 0], np.zeros_like(row), y[[0, -1]].ravel(), y.max(0)])

    x, w = normal(5, 7), normal(3, 7)
    assert_same(fetched(program(cuda(x), cuda(w))), program(x, w))
    assert (float(cuda(x).sum()), bool(cuda(x)[0, 0] < 9)) == (pytest.approx(x.sum()), True)


def test_a_tensor_that_is_overwritten_stays_on_its_device(gpu):
    x = cuda(np.zeros(4))
    x[...] = np.arange(4.0)
    assert_same(fetched(x), np.arange(4.0))


def test_eager_gradients_to_second_order(gpu):
    def slope(x):
        return nt.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), x) * x))(x).sum()

    x = normal(6)
    with np.errstate(all="ignore"):
        assert_same(fetched(nt.grad(slope)(cuda(x))), nt.grad(slope)(x))
    unused, constant = nt.grad(lambda a, b: b.sum(), (0, 1))(cuda(x), cuda(x))
    assert_same([fetched(unused), fetched(constant)], [np.zeros(6), np.ones(6)])


def test_the_gradient_of_an_ndarray_is_an_ndarray(gpu):
    x, weights = normal(6), cuda(normal(6, seed=1))
    square = nt.trace(lambda x: x * x)
    assert_same(nt.grad(lambda x: (square(x) * weights).sum())(x), 2 * x * weights.numpy())


def test_the_device_selects_the_variant(gpu):
    scale = {"by": nt.tensor(2.0)}
    scaled = nt.trace(lambda x: (x * scale["by"], x.device))
    x = normal(6)
    for device in ("cpu", "cuda", "cpu", "cuda"):
        scale["by"] = scale["by"].to(device)
        result, seen = scaled(nt.tensor(x, device=device))
        assert (result.device, seen) == (device, device)
        assert_same(result.numpy(), 2 * x)
    assert scaled.stats.traces == 2


def test_host_arrays_are_copied_in_and_out(gpu):
    def program(x, k):
        x[0] = k
        return x.T * k, x.sum(), k + 1

    for layout in (np.asfortranarray, lambda x: x.astype(">f8"), lambda x: np.repeat(x, 2, 0)[::2]):
        got, expected = layout(normal(5, 7)), normal(5, 7)
        results = nt.trace(program, backend="cuda", check=True)(got, 3.0)
        assert_same((results, got.astype(float)), (program(expected, 3.0), expected))


def test_gradients_of_host_tensors_come_back(gpu):
    x = nt.tensor(normal(6))
    with nt.GradManager().attach(x) as gm:
        y = nt.trace(np.exp, backend="cuda")(x)
        gm.backward(y.sum())
    assert (y.device, x.grad.device) == ("cpu", "cpu")
    assert_same(x.grad.numpy(), np.exp(normal(6)))


@pytest.mark.parametrize("optimiser", ["SGD", "AdamW"])
@pytest.mark.parametrize("how", ["eager", "partly", "wholly", "graph"])
def test_training_is_as_on_the_cpu(gpu, how, optimiser):
    assert_same(train("cuda", how, optimiser), train("cpu", "eager", optimiser))


def test_an_optimisers_state_moves_between_devices(gpu):
    def stepped(device, state=None):
        w = nt.tensor(np.ones(3), device=device)
        optimiser = nt.optim.AdamW([w], lr=0.1)
        if state:
            optimiser.load_state_dict(state)
        w.grad = nt.tensor(np.arange(3.0), device=device)
        optimiser.step()
        return w.numpy(), optimiser.state_dict()

    state = stepped("cuda")[1]
    assert_same(stepped("cuda", state), stepped("cpu", state))


class Cube(nt.Function):
    def forward(self, x):
        self.x = x
        return x**3

    def backward(self, dy):
        return 3 * self.x**2 * dy


class ForeignCube(Cube):
    def forward(self, x):
        self.x = x
        return np.vectorize(lambda v: v**3)(x) if type(x) is np.ndarray else 1 / 0


@pytest.mark.parametrize("op", [Cube(), ForeignCube(), nt.checkpoint(lambda x: x**3)])
@pytest.mark.parametrize("wrapper", [lambda f: f, nt.trace])
def test_custom_ops(gpu, op, wrapper):
    x = normal(6)
    value, gradient = wrapper(nt.value_and_grad(lambda x: op(x).sum()))(cuda(x))
    assert_same([fetched(value), fetched(gradient)], [np.array((x**3).sum()), 3 * x * x])


def test_foreign_code_draws_once(gpu):
    rng = np.random.default_rng(0)

    class Noisy(ForeignCube):
        def forward(self, x):
            return rng.random() + super().forward(x)

    assert_same(fetched(Noisy()(cuda(np.zeros(2)))), np.full(2, np.random.default_rng(0).random()))


def test_draws_and_prints_happen_at_each_call(gpu, capsys):
    def noisy(x, rng):
        nt.debug_print("{}", x.sum())
        return x + rng.standard_normal(3)

    compiled, rngs = nt.trace(noisy, cuda_graph=True), [np.random.default_rng(0) for _ in "ab"]
    for _ in range(3):
        assert_same(fetched(compiled(cuda(np.ones(3)), rngs[0])), 1 + rngs[1].standard_normal(3))
    assert capsys.readouterr().out == "3.0\n" * 3


def test_a_fallback_stays_on_the_gpu(gpu):
    @nt.partial_trace
    def broadcasting(x):
        return x[x > 0] + x[x < 0], np.ones(2)

    with pytest.warns(nt.FallbackWarning):
        results = broadcasting(cuda(np.array([3.0, -1, 3])))
    assert_same([*map(fetched, results)], [np.full(2, 2.0), np.ones(2)])


@pytest.mark.parametrize("graph", [False, True])
def test_threads_share_a_function(gpu, graph):
    f, results = nt.trace(lambda x: np.cumsum(x * x), backend="cuda", cuda_graph=graph), {}

    def work(seed):
        results[seed] = [f(normal(50, seed=seed)) for _ in range(10)]

    threads = [threading.Thread(target=work, args=(seed,)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for seed in range(4):
        assert_same(results[seed], [np.cumsum(normal(50, seed=seed) ** 2)] * 10)


# CUDA graphs


def test_a_graph_gives_fresh_results_and_sees_new_numbers(gpu):
    def program(x, k):
        return np.sin(x) * k, x.sum() + k

    compiled, calls = (
        nt.trace(program, cuda_graph=True),
        [(normal(300, seed=i), i / 2) for i in range(5)],
    )
    results = [compiled(cuda(x), k) for x, k in calls]
    for got, call in zip(results, calls, strict=True):
        assert_same([*map(fetched, got)], [*map(np.array, program(*call))])


def test_pending_calls_of_a_graph_keep_their_own_saved_values(gpu):
    def part(w, d):
        return np.sum(np.tanh(w * d) @ d)

    compiled, w = nt.trace(part, cuda_graph=True), cuda(normal(9, 9))
    data = [normal(9, 9, seed=seed) for seed in range(4)]
    with nt.GradManager().attach(w) as gm:
        gm.backward(sum(i * compiled(w, cuda(d)) for i, d in enumerate(data, 1)))
    total = nt.grad(lambda w: sum(i * part(w, d) for i, d in enumerate(data, 1)))
    assert_same(fetched(w.grad), total(normal(9, 9)))


# Bad input


def test_mixed_devices_are_refused(gpu):
    here, there = nt.tensor(np.ones(3)), cuda(np.ones(3))
    attempts = [
        lambda: here + there,
        lambda: np.stack([there, here]),
        lambda: here.__setitem__(..., there),
        lambda: nt.partial_trace(np.add)(here, there),
        lambda: nt.partial_trace(lambda x: x + here, backend="cuda")(there),
        lambda: nt.partial_trace(np.exp, backend="cpu")(there),
        lambda: nt.trace(nt.trace(np.exp, backend="cuda"), backend="cpu")(np.ones(3)),
        lambda: Cube()([here, there]),
        lambda: np.hypot.reduceat(there, [0]),
    ]
    for attempt in attempts:
        with pytest.raises(nt.DeviceError, match=r"(?s)test_tensors\.py:\d+: .*\.to\("):
            attempt()


def test_a_move_cannot_be_compiled(gpu):
    with pytest.raises(nt.TraceError, match="one device"):
        nt.trace(lambda x: x.to("cpu"))(cuda(np.ones(3)))


@pytest.mark.parametrize("graph", [False, True])
def test_an_index_out_of_range_raises_and_the_next_call_works(either_schedule, graph):
    def picked(x, i):
        return (x[i] ** 2).sum()

    compiled, x = nt.trace(nt.value_and_grad(picked), cuda_graph=graph), normal(40, 5)
    for bad in (40, -41, 1 << 40, -(1 << 62)):
        index = np.arange(100) % 7 - 3
        got = compiled(cuda(x), cuda(index))
        assert_same([*map(fetched, got)], [*map(np.array, nt.value_and_grad(picked)(x, index))])
        index[77] = bad
        with pytest.raises(IndexError, match=rf"test_tensors\.py:\d+: index {bad} is out .* 40"):
            compiled(cuda(x), cuda(index))
    with pytest.raises(IndexError, match=r"test_tensors\.py"):
        cuda(x)[cuda(index)]


def test_running_out_of_memory_raises_and_the_next_call_works(gpu):
    outer, x = nt.trace(lambda x: x[:, None] * x), normal(1 << 19)
    with pytest.raises(MemoryError, match=r"test_tensors\.py"):
        outer(cuda(x))
    assert_same(fetched(outer(cuda(x[:9]))), np.outer(x[:9], x[:9]))


@pytest.mark.gpu
def test_exchange_with_pytorch(real_gpu):
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch cannot use the GPU")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.arange(1 << 22, device="cuda", dtype=torch.float64).reshape(2048, -1)
        y = torch.from_dlpack(nt.trace(lambda a, b: a + b)(x * 2, x.T))
        assert y.is_cuda and torch.equal(y, x * 2 + x.T)


@pytest.mark.gpu
def test_exchange_with_cupy_on_a_stream_that_is_then_destroyed(real_gpu):
    cupy = pytest.importorskip("cupy")
    x, double = normal(1 << 22), nt.trace(lambda x: x * 2)
    for _ in range(3):
        with cupy.cuda.Stream(non_blocking=True):
            exported = cupy.from_dlpack(double(cupy.asarray(x)))
            sums = [(exported + i).sum() for i in range(50)]
        gc.collect()  # the stream goes first, and then the array
        del exported
        assert not fetched(double(cuda(x * 0))).any()
        cupy.cuda.Device().synchronize()
        assert_same(cupy.stack(sums).get(), 2 * x.sum() + np.arange(50) * len(x))


@pytest.mark.gpu
def test_the_manuals_example(real_gpu, tmp_path):
    manual = (Path(__file__).parents[3] / "docs" / "cuda.md").read_text()
    (tmp_path / "page.py").write_text(re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1])
    assert run_script(tmp_path / "page.py").startswith("cuda [0.04")


@pytest.mark.gpu
def test_arrays_past_two_to_the_31(real_gpu):
    x = np.zeros((1 << 31) + 1000, np.int8)
    x[[5, -1]] = 1, 2
    total, last = nt.trace(lambda x: ((x + 1).sum(), (x[::-1] * 3)[:1]), backend="cuda")(x)
    assert (total, *last) == (len(x) + 3, 6)


def test_a_profile_times_each_kernel(gpu):
    def fn(x):
        return np.exp(x @ x.T).sum(0)

    x = normal(9, 4)
    with nt.profile() as profile:
        assert_same(fetched(nt.trace(fn)(cuda(x))), fn(x))
    kernels = nt.inspect(fn, backend="cuda")(x).kernels
    assert {(row.name, row.calls) for row in profile.rows} == {(k.name, 1) for k in kernels}


def test_the_line_that_made_a_nan_is_found(gpu):
    with nt.debug(nans=True), pytest.raises(FloatingPointError, match=r"test_tensors.py.*`log`"):
        nt.trace(lambda x: np.log(x).sum())(cuda(-np.ones(3)))
