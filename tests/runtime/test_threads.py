import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import assert_same, normal, run_python

import nbtrace as nt


@pytest.fixture(autouse=True)
def restore_threads():
    before = nt.get_num_threads()
    yield
    nt.set_num_threads(before)


def loss(w, x):
    h = np.tanh(x @ w)
    return np.sum((h - h.mean(0)) ** 2) + np.sum(x - x.min())


def test_results_are_identical_on_any_number_of_threads():
    w, x = normal(40, 24, dtype="f4"), normal(9001, 40, dtype="f4")
    step = nt.trace(nt.value_and_grad(loss))
    assert "tasks=" in str(nt.inspect(step)(w, x)["parallelise"])
    results = set()
    for count in (1, 2, 3, 7, 1):
        nt.set_num_threads(count)
        assert nt.get_num_threads() == count
        for value, gradient in (step(w, x) for _ in range(5)):
            results.add(value.tobytes() + gradient.tobytes())
    assert len(results) == 1
    assert_same(value, loss(w, x))


def test_a_reduction_is_finished_before_it_is_read():
    v = normal(1_000_003)
    np.testing.assert_array_equal(nt.trace(lambda v: v - v.min())(v), v - v.min())


def test_four_python_threads_call_one_function_at_once():
    nt.set_num_threads(2)
    f, w, start = nt.trace(loss), normal(40, 24), threading.Barrier(4)

    def caller(seed):
        x = normal(3000, 40, seed=seed)
        start.wait()
        return [f(w, x) for _ in range(50)], [loss(w, x)] * 50

    with ThreadPoolExecutor(4) as executor:
        for got, expected in executor.map(caller, range(4)):
            assert_same(got, expected)
    assert f.stats.compiles == 1


def test_replaced_workers_end():
    def workers():
        return {t for t in threading.enumerate() if t.name.startswith("nbtrace-worker")}

    nt.set_num_threads(5)
    nt.trace(np.negative)(np.ones(3))
    started = workers()
    assert len(started) >= 4
    nt.set_num_threads(1)
    for worker in started:
        worker.join(60)
    assert not workers()


def test_bad_counts_are_refused():
    with pytest.raises(ValueError, match="at least 1"):
        nt.set_num_threads(0)
    with pytest.raises(TypeError):
        nt.set_num_threads(1.5)


@pytest.mark.parametrize("name", ["NUMBA_NUM_THREADS", "OMP_NUM_THREADS"])
def test_the_environment_limits_the_default(name):
    env = {k: v for k, v in os.environ.items() if not k.endswith("_NUM_THREADS")} | {name: "1"}
    assert run_python("import nbtrace; print(nbtrace.get_num_threads())", env=env) == "1"


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs fork and CPU affinity")
def test_a_forked_child_compiles_and_runs_and_follows_its_affinity():
    source = """
        import os, numpy as np, nbtrace as nt
        x = np.ones(1_000_000)
        total = nt.trace(lambda x: np.sum(x + 1))
        total(x)
        if os.fork() == 0:
            os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
            print(total(x), nt.trace(lambda x: np.sum(x * 3))(x), nt.get_num_threads(), flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(source) == "2000000.0 3000000.0 1"
