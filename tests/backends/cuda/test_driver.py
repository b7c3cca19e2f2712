"""What nbtrace asks of the driver: launches, copies, memory and streams."""

import ctypes
import gc
import weakref

import numpy as np
import pytest
from emulator.driver import at
from support import assert_same, normal
from systems import plain_numpy
from workloads import WORKLOADS

import nbtrace as nt
from nbtrace.backends.cuda import adapter
from nbtrace.runtime import devices


def cuda(x):
    return nt.tensor(x, device="cuda")


def test_bias_gelu_takes_three_launches_and_no_copy(emulator):
    loss, params, data = WORKLOADS["bias_gelu"][1](plain_numpy())
    arguments = [*map(cuda, params)], *map(cuda, data)
    step = nt.trace(nt.value_and_grad(loss))
    emulator.counts.clear()
    value, (_, bias) = step(*arguments)
    assert emulator.counts["cuLaunchKernel"] == 3
    assert emulator.counts["uploaded"] == emulator.counts["downloaded"] == 0
    doubles = [p.astype(float) for p in params], data[0].astype(float)
    truth, (_, true_bias) = nt.value_and_grad(loss)(*doubles)
    assert_same([value.numpy(), bias.numpy()], [np.array(truth, "f4"), true_bias.astype("f4")])


@pytest.mark.parametrize("is_whole", [False, True])
def test_a_step_copies_no_array_and_reuses_its_memory(emulator, is_whole):
    nt.release_memory()
    w, x = cuda(normal(40, 30)), cuda(normal(50, 40))
    optimiser, gm = nt.optim.AdamW([w]), nt.GradManager().attach(w)
    block = nt.partial_trace(lambda x: np.tanh(x @ w))

    def step():
        with gm:
            gm.backward((block(x) ** 2).mean())
        optimiser.step()
        optimiser.zero_grad()

    step = nt.trace(step) if is_whole else step
    for _ in range(4):
        emulator.counts.clear()
        step()
    counts = emulator.counts
    assert counts["downloaded"] == counts["cuStreamSynchronize"] == 0
    assert counts["cuMemAlloc"] == counts["cuModuleLoadData"] == 0
    assert counts["uploaded"] < w.nbytes / 4  # Python's numbers alone
    assert counts["cuLaunchKernel"] > 0 and (counts["cuMemcpyHtoDAsync"] == 1 or not is_whole)


def test_what_is_saved_from_host_arrays_stays_on_the_device(emulator):
    x, data = normal(1000), normal(1000, seed=1)
    f = nt.trace(lambda x, data: np.sum(np.sin(x * data)), backend="cuda")
    assert_same(nt.grad(f)(x, data), np.cos(x * data) * data)
    assert emulator.counts["uploaded"] < 2.1 * x.nbytes
    assert emulator.counts["downloaded"] < 1.1 * x.nbytes


def test_a_function_for_cuda_takes_its_caller_along(emulator):
    inner = nt.trace(np.exp, backend="cuda")
    assert_same(nt.trace(nt.grad(lambda x: inner(x).sum()))(normal(5)), np.exp(normal(5)))
    assert emulator.counts["cuLaunchKernel"] == 1


def test_views_cost_no_launch(emulator):
    x, w, b = cuda(normal(5, 7)), cuda(normal(3, 7)), cuda(normal(3))
    _ = x[1:] @ w.T + b
    assert emulator.counts["cuLaunchKernel"] == 2


def test_a_graph_is_warmed_up_captured_and_replayed_in_both_directions(emulator):
    w, f = cuda(normal(300, 200)), nt.trace(lambda w: np.tanh(w).sum(), cuda_graph=True)
    names, seen = ("cuLaunchKernel", "cuStreamBeginCapture", "cuGraphLaunch"), []
    for _ in range(3):
        emulator.counts.clear()
        nt.vjp(f, w)[1](1.0)
        seen.append([emulator.counts[name] for name in names])
    assert seen == [[3, 0, 0], [3, 2, 2], [0, 0, 2]]


def test_a_graph_copies_only_what_keeps_moving(emulator):
    f = nt.trace(lambda w, x: np.tanh(w) * x, cuda_graph=True)
    w, batches = cuda(normal(100)), [cuda(normal(100, seed=i)) for i in range(30)]
    for _ in range(6):
        emulator.counts.clear()
        w = f(w, batches[0])
    assert [*emulator.counts] == ["cuCtxPushCurrent", "cuGraphLaunch", "cuCtxPopCurrent"]
    for seed, x in enumerate(batches):
        emulator.counts.clear()
        assert_same(f(w, x).numpy(), np.tanh(w.numpy()) * normal(100, seed=seed))
    assert (emulator.counts["cuMemcpyDtoDAsync"], emulator.counts["cuGraphLaunch"]) == (1, 1)


def test_the_pool_holds_at_most_twice_what_was_in_use(emulator):
    nt.release_memory()
    room, sizes = emulator.room, [int(2**20 * 1.1**i) for i in range(30)]
    with devices.gpu() as device:
        for size in sizes:
            device.allocate(size)
        assert room - emulator.room < 2.3 * sizes[-1]
        for _ in range(4):
            emulator.counts.clear()
            for size in sizes[::-1]:
                device.allocate(size)
    assert emulator.counts["cuMemAlloc"] == 0


def test_an_upload_does_not_wait_and_may_be_overwritten_at_once(emulator):
    x, f = np.ones(1 << 20), nt.trace(lambda w, x: w + x[:: 1 << 18].sum() + x[-1])
    w = cuda(0.0)
    for step in range(12):  # more than the pinned memory holds
        x[...] = step
        w = f(w, x)
    assert emulator.counts["cuStreamSynchronize"] == 0
    nt.synchronize()
    assert emulator.counts["cuStreamSynchronize"] == 1 and w.item() == 5 * sum(range(12))


def test_a_repeated_call_notices_what_has_changed(emulator):
    w, scale = cuda(np.ones(3)), cuda(2.0)
    f = nt.trace(lambda x: x * w * scale)
    for _ in range(4):
        assert_same(f(cuda(np.ones(3))).numpy(), np.full(3, 2.0))
    scale += 1
    assert_same(f(cuda(np.ones((2, 3)))[0]).numpy(), np.full(3, 3.0))
    assert_same(f(cuda(np.ones((2, 3), "f4"))).numpy(), np.full((2, 3), 3.0))
    x = cuda(np.ones(3))
    f(x), f(x)
    with nt.GradManager().attach(w) as gm:
        gm.backward(f(x).sum())
    assert_same(w.grad.numpy(), np.full(3, 3.0))


def test_idle_memory_is_given_back_before_giving_up(emulator, monkeypatch):
    nt.release_memory()
    emulator.counts.clear()
    monkeypatch.setattr(emulator, "room", 3 << 20)
    for megabytes in (2, 2.25, 2.5):
        assert cuda(np.ones(int(megabytes * (1 << 20)), np.uint8))[-1].item() == 1
    assert emulator.counts["cuMemFree"] >= 2


def test_kernels_are_kept_on_disk(emulator, tmp_path, monkeypatch):
    monkeypatch.setenv("NBTRACE_CACHE_DIR", str(tmp_path))
    stats = []
    for _ in range(2):
        adapter.to_ptx.cache_clear()
        monkeypatch.setattr(devices.gpu(), "_loaded", {})
        f = nt.trace(lambda x: x * 3 - 1, backend="cuda")
        assert_same(f(normal(11)), normal(11) * 3 - 1)
        stats.append((f.stats.compiles, f.stats.cache_hits))
    adapter.to_ptx.cache_clear()
    assert stats == [(1, 0), (0, 1)]


class Foreign:
    """Another library's array. The emulated device's memory can be read from the host."""

    def __init__(self, driver, shape, dtype=float, view=lambda x: x, stream=None):
        size = int(np.prod(shape))
        address = driver.allocate(size * np.dtype(dtype).itemsize, poisoned=False)
        self.array = view(at(address, dtype, size).reshape(shape))
        self.stream = stream

    @property
    def __cuda_array_interface__(self):
        return self.array.__array_interface__ | {"stream": self.stream}


def test_foreign_arrays_go_in_and_out_without_copies(emulator):
    x = Foreign(emulator, (5, 7), stream=9001)
    x.array[...], own = normal(5, 7), devices.gpu().stream
    emulator.orders.clear()
    interface = (y := nt.trace(np.exp)(x)).__cuda_array_interface__
    assert [name for name in emulator.counts if "Memcpy" in name] == []
    assert emulator.counts["cuLaunchKernel"] == 1
    assert emulator.orders == [(9001, own), (own, 9001)]
    assert (interface["shape"], interface["typestr"], interface["stream"]) == ((5, 7), "<f8", own)
    emulator.finish()
    assert_same(at(interface["data"][0], float, 35).reshape(5, 7), np.exp(normal(5, 7)))
    assert y.device == "cuda" and not hasattr(y.to("cpu"), "__cuda_array_interface__")


@pytest.mark.parametrize(
    "view", [np.transpose, lambda x: x[::-2, 1:], lambda x: x[2, 3, ...], lambda x: x[1:]]
)
def test_foreign_arrays_in_any_layout(emulator, view):
    x = Foreign(emulator, (5, 7), view=view)
    x.array[...] = values = normal(*x.array.shape)
    captured = nt.trace(lambda k: x * k)
    for result in (nt.trace(lambda x: x * 2)(x), cuda(x) * 2, cuda(values) + x, captured(2.0)):
        assert_same(result.numpy(), np.array(values * 2))


def test_a_tape_does_not_rely_on_foreign_memory(emulator):
    w, x = cuda(np.ones(6)), Foreign(emulator, (6,))
    x.array[...] = normal(6)
    _, pullback = nt.vjp(lambda w: nt.trace(np.multiply)(w, x), w)
    emulator.finish()
    x.array[...] = 0
    assert_same(pullback(np.ones(6))[0].numpy(), normal(6))


def test_what_cannot_be_shared_is_refused(emulator):
    class OnTheHost:
        __cuda_array_interface__ = np.ones(3).__array_interface__

    with pytest.raises(nt.DeviceError, match="not in the memory of GPU 0"):
        nt.trace(np.exp)(OnTheHost())
    with pytest.raises(nt.TraceError, match="another library"):
        nt.trace(lambda x: x.fill(1))(Foreign(emulator, (3,)))
    with pytest.raises(nt.DeviceError, match="together"):
        nt.tensor(np.ones(3)) + Foreign(emulator, (3,))
    w = cuda(np.ones(3))
    with nt.GradManager().attach(w), pytest.raises(nt.TraceError, match="gradient"):
        _ = (w * 2).__cuda_array_interface__


def test_dlpack_exports_a_copy_on_the_device(emulator):
    x = cuda(normal(5, 7)).T
    capsule = x.__dlpack__(stream=9001)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    tensor = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
    address = int(at(tensor, np.int64)[0])
    assert tuple(at(tensor + 8, np.int32, 3)) == (*x.__dlpack_device__(), 2) == (2, 0, 2)
    assert address != x.__cuda_array_interface__["data"][0] and emulator.orders[-1][1] == 9001
    del x
    gc.collect()
    cuda(np.zeros((7, 5))).numpy()  # it would take that memory, if the capsule did not hold it
    assert_same(at(address, float, 35).reshape(7, 5), normal(5, 7).T)


def test_exported_memory_is_reused_only_once_every_stream_is_idle(emulator):
    """The consumer's stream may be gone by the time that it drops the array."""
    x = cuda(normal(123, 77))
    x.__dlpack__(stream=9001)
    assert emulator.orders[-1] == (devices.gpu().stream, 9001)
    emulator.counts.clear()
    assert_same(cuda(normal(77, 123)).numpy(), normal(77, 123))
    assert (emulator.counts["cuCtxSynchronize"], emulator.counts["cuMemAlloc"]) == (1, 0)


HUGE = (1 << 32) + 1000


def test_reads_past_two_to_the_31(emulator):
    x = Foreign(emulator, (HUGE,), np.int8)
    x.array[[5, 1 << 31, HUGE - 1]] = 1, 2, 3
    read = nt.trace(lambda x, i: (x[i], x[:: 1 << 29].sum(), x.reshape(-1, 8)[-1] * 2))
    index = np.array([5, 1 << 31, -1, HUGE - 2])
    expected = [np.array(y) for y in read.__wrapped__(x.array, index)]
    assert_same([y.numpy() for y in read(x, index)], expected)


def test_a_map_past_two_to_the_31(emulator, monkeypatch):
    """Of the blocks only the last runs, and it has a share of every part of the array."""
    x = Foreign(emulator, (HUGE // 8, 8), np.int8)
    monkeypatch.setattr(emulator, "room", 2 * HUGE)
    monkeypatch.setattr(emulator, "last_blocks", 1)
    y = nt.trace(lambda x, row: x[::-1] + row)(x, np.arange(1, 9, dtype=np.int8))
    emulator.finish()
    written = at(y.__cuda_array_interface__["data"][0], np.int8, HUGE)[(1 << 32) - (1 << 23) :]
    places = np.flatnonzero(written)
    assert len(places) == 1024 and np.array_equal(written[places], places % 8 + 1)


def test_exported_memory_outlives_a_write(emulator):
    t = cuda(np.arange(3.0))
    address = t.__cuda_array_interface__["data"][0]
    t += 1
    cuda(np.full(3, 7.0)).numpy()
    assert_same(at(address, float, 3), np.arange(3.0))


def test_an_array_that_names_no_stream_is_held_until_its_work_is_done(emulator):
    x = Foreign(emulator, (3,))
    alive, y = weakref.ref(x), nt.trace(np.exp)(x)
    del x
    gc.collect()
    assert alive()
    assert_same(y.numpy(), np.ones(3))
    assert not alive()


def test_one_kernel_serves_every_batch_of_an_array(emulator):
    x = cuda(normal(10, 13))
    for start in range(8):
        x[start : start + 2] *= 2
        if start == 0:
            emulator.counts.clear()
    assert emulator.counts["cuModuleLoadData"] == 0
    assert_same(x.numpy(), normal(10, 13) * np.array([2, *[4] * 7, 2, 1])[:, None])


def test_an_empty_result_takes_no_launch(emulator):
    assert nt.trace(lambda x: x * 2)(cuda(np.zeros((0, 2)))).numpy().shape == (0, 2)
    assert emulator.counts["cuLaunchKernel"] == 0


def test_a_function_does_not_move_to_the_host_for_lack_of_memory(emulator, monkeypatch):
    class Pairs(nt.Function):
        def forward(self, x):
            return (x[:, None] * x).sum(0)

    x = cuda(np.ones(1000))
    with devices.gpu() as device:
        device.release_idle()
    monkeypatch.setattr(emulator, "room", 100_000)
    with pytest.raises(MemoryError):
        Pairs()(x)
