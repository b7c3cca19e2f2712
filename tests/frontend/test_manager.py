"""Tensors and the eager tape, alone and around compiled calls."""

import contextlib
import copy
import gc
import pickle
import weakref

import numpy as np
import pytest
import scipy.special
from support import assert_same, normal

import nbtrace as nt

both_ways = pytest.mark.parametrize("part", [lambda f: f, nt.trace], ids=["eager", "compiled"])


def attached(*values):
    tensors = [nt.tensor(value, float) for value in values]
    return nt.GradManager("test").attach(tensors), *tensors


def assert_grad(tensor, expected):
    assert_same(tensor.grad.numpy(), np.asarray(expected, tensor.dtype))


def test_a_tensor_is_a_copy_with_numpys_functions():
    data = normal(3, 4, dtype="f4")
    t = nt.tensor(data)
    t.numpy()[:] = np.from_dlpack(t)[:] = 0
    for f in (
        lambda x: scipy.special.erf(x.T @ x * 2),
        np.sort,
        lambda x: x[x > 0],
        lambda x: x.round(1),
    ):
        assert type(f(t)) is nt.Tensor
        assert_same(f(t).numpy(), f(data))
    t.name, data[0, 0] = "t", 9
    for twin in (copy.deepcopy(t), pickle.loads(pickle.dumps(t))):
        assert (twin.name, twin.device, twin[0, 0].item()) == ("t", "cpu", t.numpy()[0, 0].item())
    assert (
        t.to("cpu") is t
        and t[0, 0] != 9
        and repr(nt.tensor([1, 2])) == "Tensor([1, 2], dtype=int64)"
    )
    with pytest.raises(nt.DeviceError):
        t.to("tpu")


def test_a_gradient_is_not_dropped_implicitly():
    gm, w = attached([1, 2])
    with gm:
        y = w * 2
        drops = [np.asarray, lambda y: np.hypot.reduceat(y, [0]), lambda y: float(y[0])]
        for drop in (*drops, lambda y: np.ones(2).__iadd__(y)):
            with pytest.raises(nt.TraceError, match=r"test_manager.py:\d+"):
                drop(y)
        assert y.tolist() == np.asarray(y.detach()).tolist() == [2, 4]
        assert np.argsort(y).tolist() == [0, 1]
    assert np.asarray(y).tolist() == [2, 4]


@both_ways
def test_gradients_accumulate_and_an_unused_tensor_keeps_none(part):
    gm, w, unused, behind_unused_output = attached([1, -2], [3], [-1])
    calls = []
    gm.attach([w, unused, behind_unused_output], lambda t, g: calls.append(t) or g)
    f = part(lambda w, u, b: {"y": w * w, "nan": np.sqrt(b) * w, "top": w.argmax()})
    for count in (1, 2):
        with gm, np.errstate(invalid="ignore"):
            h = f(w, unused, behind_unused_output)["y"]
            gm.backward((h * 3 if h.sum() > 0 else h).sum())
        assert_grad(w, np.array([6, -12]) * count)
    assert unused.grad is behind_unused_output.grad is None
    assert [t is w for t in calls] == [True, True]


@both_ways
def test_pending_calls_run_backward_in_any_order(part):
    gm, w = attached([1, 3])
    f = part(lambda w, d: np.sum(w * w * d))
    with gm:
        first, second = (gm.backward_closure([f(w, np.array(d))]) for d in ([1.0, 2], [5.0, 7]))
    second([1.0])
    assert_grad(w, [10, 42])
    first([nt.tensor(10.0)])
    assert_grad(w, [30, 162])
    with pytest.raises(nt.Error, match="run already"):
        first([1.0])


@both_ways
def test_writing_to_a_saved_input_does_not_change_the_gradient(part):
    gm, w = attached([1, 3])
    plain, other = np.array([2.0, 5]), nt.tensor([3.0, 3])
    with gm:
        y = part(lambda w, a, b: np.exp(w * a * b / 30))(w, plain, other)
        loss, expected = y.sum(), (y * plain * other / 30).numpy()
        plain[:], other[:], y[:] = 0, 0, 0
        with nt.no_grad():
            w -= 1
        gm.backward(loss + w.sum())
    assert_grad(w, expected + 1)


@both_ways
def test_nested_managers_give_higher_orders(part):
    x = nt.tensor([1.0, 2.0])
    managers = [nt.GradManager().attach(x) for _ in range(3)]
    with managers[0], managers[1], managers[2]:
        y = part(lambda v: np.sum(v**3) + np.sum(nt.stop_gradient(v) * v))(x) + np.sum(x * x)
        for gm, expected in zip(managers[::-1], [[6, 18], [8, 14], [6, 6]], strict=True):
            gm.backward(y)
            assert_grad(x, expected)
            y, x.grad = x.grad.sum(), None


def test_managers_that_overlap_in_the_other_order():
    (outer, a), (inner, b) = attached([2]), attached([3])
    inner.attach(a)
    outer.record()
    inner.record()
    y = (a * a * b).sum()
    outer.backward(y)
    assert_grad(a, [12])
    with pytest.raises(nt.Error, match="must be the inner one"):
        inner.backward_closure([a.grad.sum()])([1.0])
    inner.backward(y)
    assert_grad(b, [4])


def test_attaching_while_recording_intermediates_and_views():
    gm, w = attached([1, 2, 3])
    data = nt.tensor([[1.0, 1, 1], [2, 2, 2]])
    with gm:
        h, row = w * 2, data[1]
        gm.attach([h, row])
        gm.backward([(h * row[::-1]).sum(), w], [None, np.ones(3)])
    assert gm.is_attached_to(h) and not gm.is_attached_to(data) and gm.name == "test"
    for tensor, expected in [(w, [5, 5, 5]), (h, [2, 2, 2]), (row, [6, 4, 2])]:
        assert_grad(tensor, expected)


@both_ways
def test_no_grad_and_suppress(part):
    gm, w = attached([2])

    @nt.no_grad()
    def frozen(w):
        return w.copy(), w * w

    with gm:
        gm.suppress()
        hidden = part(np.square)(w)
        gm.resume()
        gm.backward((w * (hidden + sum(part(frozen)(w)))).sum())
    assert_grad(w, [10])


@contextlib.contextmanager
def frozen_block():
    with nt.no_grad():
        yield


@pytest.mark.parametrize("block", [nt.no_grad, frozen_block])
def test_no_grad_as_a_block_inside_a_traced_function(block):
    def loss(w):
        with block() as _:
            fixed = w * 2
        return (fixed * w).sum()

    w = np.array([1.0, 2])
    for gradient in (nt.grad(loss), nt.trace(nt.grad(loss)), nt.grad(nt.trace(loss))):
        assert_same(gradient(w), 2 * w)


@pytest.mark.parametrize("tool", [nt.debug, nt.profile])
def test_a_tool_is_not_started_inside_a_traced_function(tool):
    def double(w):
        with tool():
            return w * 2

    with pytest.raises(nt.TraceError, match="around the call"):
        nt.trace(double)(np.ones(2))


def test_without_a_gradient_only_a_forward_program_runs():
    gm, w = attached([1, 2])
    f = nt.partial_trace(np.exp)
    with gm:
        assert type(f(nt.tensor([1.0, 2]))) is nt.Tensor and type(f(np.ones(2))) is np.ndarray
        with nt.no_grad():
            np.asarray(f(w))
        assert f.stats.compiles == 2 and not gm._own.recording.tape.entries


@pytest.mark.parametrize("ending", ["backward", "release"])
def test_what_the_backward_does_not_need_is_freed_after_the_forward(ending):
    gm, w = attached(np.ones(50))
    f = nt.partial_trace(lambda h, kept: np.sum(np.maximum(h, 0) * kept))
    gc.disable()
    try:
        with gm:
            h, kept = w + 1, nt.tensor(np.ones(50))
            unneeded, needed = (weakref.ref(t.detach().value) for t in (h, kept))
            loss = f(h, kept)
            del h, kept
            assert unneeded() is None and needed() is not None
            gm.backward(loss) if ending == "backward" else gm.release()
            assert needed() is None
    finally:
        gc.enable()


def test_a_manager_does_not_keep_its_tensors_alive():
    gm, w = attached([1])
    with gm:
        reference = weakref.ref(w)
        del w
        assert reference() is None


@pytest.mark.parametrize("compiled", [False, True])
def test_callbacks_run_in_order_once_on_the_total(compiled, capsys):
    def clip(tensor, grad):
        print("python")
        nt.debug_print("{} {}", tensor.name, grad)
        return np.minimum(grad, 4)

    gm, w = attached([1, 2])
    gm.attach(w, [clip, lambda t, g: g * t])
    w.name, f = "w", nt.partial_trace(lambda w: np.sum(w * w), trace_gmcallback=compiled)
    for _ in range(3):
        w.grad = None
        with gm:
            gm.backward(f(w) + w.sum())
        assert_grad(w, [3, 8])
    lines = capsys.readouterr().out.splitlines()
    assert (lines.count("w [3. 5.]"), lines.count("python")) == (3, 3)


def test_a_fallback_has_the_right_gradient():
    gm, w = attached([1, -2, 3])
    with (
        gm,
        pytest.warns(nt.FallbackWarning, match=r"test_manager.py:\d+: np.hypot.reduceat cannot be"),
    ):
        loss = nt.partial_trace(
            lambda w: np.sum(w[np.hypot.reduceat(w.detach(), [0, 1, 2]) > 0] ** 2)
        )
        gm.backward(loss(w))
    assert_grad(w, [2, 0, 6])


def test_bad_input_names_the_cause_and_leaves_the_manager_usable():
    gm, w = attached([1, 2])
    with pytest.raises(nt.Error, match="integer"):
        gm.attach(nt.tensor([1]))
    with pytest.raises(TypeError, match=r"nt\.tensor"):
        gm.attach([np.ones(2)])
    with gm:
        y = w * w
        for args, message in [((y,), "not a scalar"), ((y, np.ones(3)), r"dy is .*\(3,\)")]:
            with pytest.raises(ValueError, match=message):
                gm.backward(*args)
        with pytest.raises(nt.Error, match="already recording"):
            gm.record()
        gm.backward(y, np.ones(2))
        with pytest.raises(nt.Error, match="'test' is not recording: its tape was released"):
            gm.backward(y, np.ones(2))
    assert_grad(w, [2, 4])


def test_an_exception_in_a_callback_or_a_trace_changes_nothing():
    gm, a, b = attached([1], [2])
    results = iter([None, nt.tensor([5.0])])
    gm.attach(b, lambda t, g: next(results))
    f = nt.partial_trace(lambda a, b, index: (a * b)[index])
    with pytest.raises(IndexError), gm:
        f(a, b, 3)
    with pytest.raises(ValueError, match="a callback must return"), gm:
        gm.backward(f(a, b, 0))
    assert a.grad is b.grad is None
    with gm:
        gm.backward(f(a, b, 0))
    assert_grad(a, [2])
    assert_grad(b, [5])


def test_parameters_are_found_once_each_in_a_stable_order():
    class Net:
        pass

    a, b, c = (nt.tensor([float(i)]) for i in range(3))
    net = Net()
    net.first, net.counts, net.inner, net.me = a, nt.tensor([1]), Net(), net
    net.inner.layers = [{"w": b, "again": a}, (c,)]
    net.optimiser = nt.optim.AdamW([a])
    assert [id(p) for p in nt.parameters(net)] == [id(a), id(b), id(c)]
    assert nt.trace(lambda: sum(nt.parameters(net)))().item() == 3


def test_clipping_an_attached_tensor_inside_the_function_keeps_its_gradient():
    gm, w = attached([1, 5])

    @nt.partial_trace
    def f():
        with nt.no_grad():
            w[...] = np.minimum(w, 2)
        return np.sum(w * w)

    with gm, pytest.warns(nt.FallbackWarning, match="writes to `w`"):
        gm.backward(f())
    assert_grad(w, [2, 4])


@both_ways
def test_item_and_numpy_carry_no_gradient(part):
    gm, w = attached([1, 2])
    with gm:
        gm.backward(part(lambda w: np.sum(w * w.numpy()) * w[1].item())(w))
    assert_grad(w, [2, 4])


def test_a_manager_follows_its_own_tensor_after_an_attribute_is_rebound():
    gm, w = attached([3])
    holder = {"w": w}

    @nt.trace
    def step():
        other = holder["w"]
        with gm:
            gm.backward(np.sum(other * other))

    step()
    w.grad, holder["w"] = None, nt.tensor([4.0])
    step()
    assert w.grad is holder["w"].grad is None


def test_dropping_a_recording_manager_frees_what_it_saved():
    gm, w = attached(np.ones(50))
    gm.record()
    kept = nt.tensor(np.ones(50))
    saved, y = weakref.ref(kept.value), nt.trace(np.multiply)(w, kept)
    del kept
    assert saved() is not None
    del gm
    assert saved() is None and np.asarray(y).sum() == 50


def test_a_manager_that_is_collected_during_a_trace_leaves_nothing_behind():
    def collecting(x):
        gc.collect()
        return x * 2

    cycle = [nt.GradManager().attach([nt.tensor(np.ones(2))])]
    cycle[0].record()
    cycle.append(cycle)
    del cycle
    nt.trace(collecting, backend="numpy")(np.ones(2))
    assert_same(nt.grad(lambda x: np.sum(x * x))(np.ones(2)), np.full(2, 2.0))
    nt.GradManager().release()
