"""Threads, forks, interrupts and failures: the process lives, and the next call is right."""

import gc
import os
import sys
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, normal, run_script

import nbtrace as nt
from nbtrace.backends.cpu import jit

posix = pytest.mark.skipif(os.name != "posix", reason="needs fork and signals")


@pytest.fixture
def script(tmp_path):
    def run(source):
        imports = "import os, signal, threading, time\nimport numpy as np, nbtrace as nt\n"
        (tmp_path / "script.py").write_text(f"{imports}if True:{source}")
        return run_script(tmp_path / "script.py")

    return run


def test_eight_threads_trace_compile_and_differentiate_at_once():
    def layer(w, x, k):
        for row in x[:9]:
            w = w + row * k if row[0] > 0 else w
        return np.sum((x @ w) ** 2)

    shared, start = nt.partial_trace(layer, fallback=False), threading.Barrier(8)

    def work(number):
        own, x = nt.trace(lambda w: w * (number + 2)), normal(3000 + number % 2, 20, seed=number)
        w = nt.tensor(normal(20, seed=number))
        gm = nt.GradManager().attach(w)
        start.wait()
        for _ in range(10):
            with gm:
                gm.backward(shared(own(w), x, 0.5))
        moved = w.numpy() * (number + 2) + 0.5 * x[:9][x[:9, 0] > 0].sum(0)
        assert_same(w.grad.numpy(), 20 * (number + 2) * x.T @ (x @ moved))

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(8) as executor:
            assert len(list(executor.map(work, range(8)))) == 8
    finally:
        sys.setswitchinterval(interval)


@posix
def test_a_fork_while_another_thread_traces_compiles_or_runs(script):
    source = """
        x, arrived, forked = np.ones(1_000_000), threading.Semaphore(0), threading.Semaphore(0)
        parent = os.getpid()

        def pause(result):
            if os.getpid() == parent:
                arrived.release()
                forked.acquire(timeout=0.5)
            return result

        from nbtrace.frontend.capture import attempts
        packed = attempts.packed  # the last step of a trace
        attempts.packed = lambda *args: pause(packed(*args))
        f = nt.trace(lambda x: np.sum(x + 1), passes=[pause])

        def work():
            f(x)
            arrived.release()
            while True:
                f(x)

        threading.Thread(target=work, daemon=True).start()
        for state in ("tracing", "compiling", "running"):
            arrived.acquire()
            if os.fork() == 0:
                signal.alarm(60)
                print(f(x), nt.trace(np.sum)(x), flush=True)
                os._exit(0)
            forked.release()
            assert os.wait()[1] == 0, state
    """
    assert script(source).splitlines() == ["2000000.0 1000000.0"] * 3  # and exits in mid-call


@posix
def test_ctrl_c_stops_an_endless_loop_and_the_next_call_works(script):
    source = """
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores it

        def scalars(x, stop):
            while x != stop:
                x = x % 7 + 1
            return x

        def nested(x, stop):
            v = np.ones(300) * x
            while v[0] != stop:
                count = 0
                while count < v[0]:
                    v[1:], count = np.sin(v[1:]), count + 1
                v[0] = v[0] % 7 + 1
            return v[0] + 0 * v[1]

        def drawing(x, stop):
            while x != stop:
                x = x % 7 + np.ceil(np.random.rand())
            return x

        # On Python's own floats the loop runs while it is traced, and is interrupted there.
        for f, one in [(scalars, 1.0), *((f, np.float64(1)) for f in (scalars, nested, drawing))]:
            (f := nt.trace(f))(one, 5.0)
            for _ in range(5):
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                try:
                    f(one, -1.0)
                except KeyboardInterrupt:
                    print(f(one, 6.0), end=" ")
    """
    assert script(source).split() == ["6.0"] * 20


def test_ctrl_c_between_the_parts_of_a_compile_and_the_next_call_works(monkeypatch):
    def chain(x):
        for k in map(float, "234567" * 7):
            x = np.sin(x / k + 1)[::-1] - x.mean()
        return x

    def interrupted(text, machine, optimise=jit._optimise):
        lengths.append(text.count("\n"))
        if len(lengths) == 2:
            raise KeyboardInterrupt
        return optimise(text, machine)

    nt.trace(np.negative)(x := normal(50))
    lengths, f = [], nt.trace(chain, opt_level=0)
    monkeypatch.setattr(jit, "_optimise", interrupted)
    monkeypatch.setattr(jit, "MOST_INSTRUCTIONS_AT_ONCE", 300)
    with pytest.raises(KeyboardInterrupt):
        f(x)
    assert_same(f(x), chain(x))
    assert len(lengths) > 4 and max(lengths) < 1500


@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_an_allocation_that_fails_raises_memory_error(script):
    source = """
        import resource

        def result(x):
            return x[:, None] * x

        def intermediate(x):
            return np.sort(x[:, None] * x, 0)[0].sum()

        def grown(x):
            total, n = x * 1, 0
            while n < len(x):
                total, n = np.sin(total), n + 1
                if total[0] > 2:
                    break
            return total.sum()

        small, large = np.ones(20), np.ones(20_000)
        functions = [nt.trace(f, dynamic=True) for f in (result, intermediate, nt.grad(grown))]
        expected = [f(small) for f in functions]
        used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + 2**30, used + 2**30))
        for f, before in zip(functions, expected):
            try:
                f(large)
            except MemoryError:
                print(np.array_equal(f(small), before))
    """
    assert script(source).split() == ["True"] * 3


class Trainer:
    """It can raise before its update, and after it."""

    def __init__(self):
        self.w, self.rng, self.calls = nt.tensor(normal(4)), np.random.default_rng(0), 0
        self.optimiser = nt.optim.AdamW([self.w], lr=0.1)
        self.gm = nt.GradManager().attach(self.w)

    def step(self, at, limit):
        self.calls += 1
        with self.gm:
            loss = np.sum(self.w[at] ** 2 * self.rng.random(2))
            self.gm.backward(loss)
        self.optimiser.step()
        assert loss < limit, "too large"
        self.optimiser.zero_grad()

    def state(self):
        grad = None if self.w.grad is None else self.w.grad.numpy()
        return self.w.numpy(), grad, self.optimiser.state_dict(), self.calls, self.rng.random()


def test_a_step_that_raises_leaves_the_state_that_the_plain_one_does():
    plain, compiled = Trainer(), Trainer()
    steps = plain.step, nt.trace(compiled.step)
    for at, limit, error in [(1, 9.0, ()), (4, 9.0, IndexError), (2, -1.0, AssertionError)] * 2:
        for step in steps:
            try:
                step(np.array([0, at]), limit)
            except error:
                continue
            assert not error
        assert_same(compiled.state(), plain.state())


def test_a_loop_that_raises_has_written_what_came_before():
    def fill(out, x):
        for i in range(len(x)):
            if x[i] < 0:
                raise ValueError("negative")
            out[i] = np.sqrt(x[i])

    f, x = nt.trace(fill), np.full(20, 4.0)
    for stop in (20, 20, 20, 7, 0):  # the third call takes the shortcut
        out, x[stop:] = np.zeros(20), -1
        if stop < 20:
            with pytest.raises(ValueError, match="negative"):
                f(out, x)
        else:
            f(out, x)
        assert_same(out, 2.0 * (np.arange(20) < stop))


def growth(action, times):
    """In bytes that Python or NumPy holds, after a tenth as many runs to warm up."""
    for _ in range(times // 10):
        action()
    tracemalloc.start()
    try:
        for _ in range(times):
            action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(sys.platform != "linux", reason="reads the size of the process")
def test_memory_is_flat_over_100_000_training_steps(script):
    source = """
        import sys
        w, x = nt.tensor(np.ones(8)), np.ones((4, 8))
        optimiser, gm = nt.optim.SGD([w], lr=1e-3, momentum=0.9), nt.GradManager().attach(w)

        @nt.trace
        def step(x):
            with gm:
                gm.backward(np.sum((x @ w - 1) ** 2))
            optimiser.step()
            optimiser.zero_grad()

        for steps in (1000, 100_000):
            for _ in range(steps):
                step(x)
            print(sys.getallocatedblocks(), open("/proc/self/statm").read().split()[1])
        assert abs(w.numpy().sum() - 1) < 1e-9
    """
    blocks, pages = np.diff(np.array(script(source).split(), int).reshape(2, 2), axis=0)[0]
    assert blocks < 1000 and pages < 250


def test_abandoned_tapes_leave_nothing():
    w, block = nt.tensor(normal(5000)), nt.partial_trace(lambda w: np.tanh(np.cumsum(w)))
    gm = nt.GradManager().attach(w)

    def abandon():
        with gm:
            np.sum(block(w) ** 2)
        with nt.GradManager().attach(w) as other:
            other.backward_closure([np.sum(block(w))])
        nt.vjp(block, w.numpy())

    assert growth(abandon, 300) < w.nbytes
