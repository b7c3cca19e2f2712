"""Code that is not known to be pure runs at each call, once, in order, on the path taken."""

import collections
import contextlib
import copy
import csv
import ctypes
import datetime
import io
import itertools
import json
import logging
import math
import multiprocessing
import os
import pickle
import queue
import sys
import threading
import time
import types
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pandas as pd
import pytest
from scipy.linalg import blas
from support import assert_same, check_story

import nbtrace as nt

pytestmark = pytest.mark.interpreted

X = np.arange(1.0, 4.0)
CALLS = [X, -X, 2 * X, X / 100, -X, X]


def foreign(result=lambda count: float(count)):
    """A function that cannot be converted, and the list of the numbers that it has been given."""
    given = []

    def body(x):
        given.append(x)
        return result(len(given))

    return ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_double)(body), given


def with_files(folder):
    numbers = itertools.count()

    def new():
        (own := folder / str(next(numbers))).mkdir()
        return own, lambda: {path.name: path.read_bytes() for path in sorted(own.iterdir())}

    return new


def best_so_far(w, folder):
    if (value := np.sum(w * w)) < 0.1:
        (folder / "best").write_text(f"{value:.3e}")
    return value


def removal(w, folder):
    (folder / "a").write_text("a")
    if w[0] < 0:
        os.remove(folder / "a")
    return w.sum()


def checkpoint(w, folder):
    if w[0] < 0:
        with open(folder / "w.pkl", "wb") as file:
            pickle.dump(w, file)
    return w.sum()


def log_file(w, folder):
    with open(folder / "log", "a") as file:
        file.write("%.2f of %s\n" % (w.sum(), w))  # noqa: UP031
        print("and", w[0], sep=";", file=file)
    return w.sum()


def table(w, folder):
    with (folder / "t.csv").open("a", newline="") as file:
        writer = csv.writer(file)
        for i in range(20):
            writer.writerow([i, round(float(nt.stop_gradient(w[i % 3])), 3)])
    return w.sum()


def named_by_a_value(w, folder):
    np.save(os.path.join(folder, f"w_{w[0]:.2f}.npy"), w)
    np.savetxt(folder / ("at_" + str(int(w[1])) + ".txt"), w)
    return w.sum()


def state_in_a_file(w, folder):
    path = folder / "state.json"
    state = json.loads(path.read_text()) if path.exists() else {"calls": 0}
    state["calls"] += 1
    path.write_text(json.dumps(state))
    return w.sum() * state["calls"]


def error_in_a_with(w, folder):
    with open(folder / "log", "a") as file:
        file.write("before\n")
        if w[0] < 0:
            raise ValueError(f"{w[0]} is negative")
        file.write("after\n")
    return w.sum()


FILES = [best_so_far, removal, checkpoint, log_file, table, named_by_a_value, state_in_a_file]


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("fn", [*FILES, error_in_a_with])
def test_files(fn, backend, tmp_path):
    def make(new=with_files(tmp_path)):  # noqa: B008
        folder, contents = new()
        return (lambda w: fn(w, folder)), contents

    assert check_story(make, CALLS, backend=backend).traces <= 4


@pytest.mark.parametrize("fn", [best_so_far, removal, checkpoint, log_file, named_by_a_value])
@pytest.mark.parametrize("way", [nt.value_and_grad, lambda f: nt.trace(nt.value_and_grad(f))])
def test_files_under_a_gradient(fn, way, tmp_path):
    new = with_files(tmp_path)
    (plain, expected), (folder, found) = new(), new()
    differentiated = way(lambda w: fn(w, folder))
    for w in CALLS:
        assert_same(differentiated(w), (fn(w, plain), 2 * w if fn is best_so_far else w**0))
        assert found() == expected()


@pytest.mark.parametrize(
    "read",
    [
        np.loadtxt,
        lambda path: np.array([float(line) for line in open(path)]),  # noqa: SIM115
        lambda path: np.array(path.read_text().split(), float),
        lambda path: pd.read_csv(path, header=None)[0].to_numpy(),
        lambda path: np.loadtxt(path)[np.loadtxt(path) > 1],
    ],
)
def test_a_file_is_read_at_each_call(read, tmp_path):
    def fn(p):
        return np.sum(p * read(path))

    path, traced = tmp_path / "data", nt.trace(nt.value_and_grad(fn))
    for data in X, 2 * X, np.arange(5.0), X:
        np.savetxt(path, data)
        assert_same(traced(2.0), (fn(2.0), fn(1.0)))
    assert not traced.stats.fallbacks


def test_prints_logs_and_warnings_follow_their_conditions(capsys, caplog):
    logger = logging.getLogger("model")

    def fn(w):
        print("sum", w.sum(), w, [w[0]], f"{w[1]:6.2f}|{w[2]!r}")
        for i in range(30):
            if i % 10 == 0 and w[0] > 0:
                sys.stdout.write("step {}: {:.1f}\n".format(i, w[0] * i))  # noqa: UP032
        if w.min() < 0:
            logger.warning("negative: %s", w.min())
            warnings.warn(f"{w.min()} is negative", stacklevel=1)
        return w.sum()

    def observed():
        lines = [
            (r.getMessage(), r.lineno, r.funcName) for r in caplog.records if r.name == "model"
        ]
        warned = [
            (str(x.message), x.filename, x.lineno) for x in caught if x.category is UserWarning
        ]
        caplog.clear(), caught.clear()
        return capsys.readouterr().out, lines, warned

    with warnings.catch_warnings(record=True, action="always") as caught:
        assert check_story(lambda: (fn, observed), CALLS).traces == 1


def test_a_log_call_below_the_level_leaves_nothing_in_the_program(caplog):
    logger = logging.getLogger("quiet")

    def fn(w):
        logger.debug(f"the sum is {w.sum()}")
        return w * 2

    traced = nt.trace(fn)
    assert "host_call" not in str(nt.inspect(fn)(X)["traced"])
    traced(X)
    with caplog.at_level(logging.DEBUG, "quiet"):
        traced(X)
    traced(X)
    assert caplog.messages == ["the sum is 6.0"]


def test_the_environment(monkeypatch):
    def fn(x):
        return x * float(os.environ.get("SCALE", "1")) + (os.getenv("MODE") == "shifted")

    traced = nt.trace(fn)
    for name, value in [("SCALE", "5"), ("MODE", "shifted"), ("SCALE", "2")]:
        traced(X)
        monkeypatch.setenv(name, value)
        assert_same(traced(X), fn(X))
    nt.trace(lambda x: os.environ.update(MODE="plain") if x[0] < 0 else None)(X)
    assert os.environ["MODE"] == "shifted"


def at_the_top(call, w):
    return w * call(1.0) + call(2.0)


def in_a_branch(call, w):
    return w * call(w[0]) if w[0] < 0 else w


def in_a_loop(call, w):
    for i in range(40):
        w = w + call(i) if w[0] < 0 or i == 25 else w + 1
    return w


def in_every_step(call, w):
    for i in range(40):
        w = w + call(i)
    return w


def in_a_while(call, w):
    while w[0] < 5:
        w = w + call(w[0])
    return w


def in_a_scan(call, w):
    return nt.scan(lambda c, x: (c + x * call(3.0), None), 0.0, w)[0]


def after_a_check(call, w):
    assert w[0] > 0
    return w * call(0.0)


def with_its_result_dropped(call, w):
    call(w[0])
    if w[0] < 0:
        call(w[1])
    return w


@pytest.mark.parametrize(
    "options", [{}, {"check": True}, pytest.param({"backend": "cpu"}, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(
    "fn",
    [
        *(at_the_top, in_a_branch, in_a_loop, in_every_step, in_a_while, in_a_scan),
        *(after_a_check, with_its_result_dropped),
    ],
)
def test_unknown_code_is_called_exactly_as_often(fn, first, options):
    def make():
        call, given = foreign()
        return (lambda w: fn(call, w)), lambda: given

    assert check_story(make, CALLS[first:], **options).traces <= 3


@pytest.mark.parametrize(
    "result",
    [
        lambda count: count,
        lambda count: np.ones(count % 3),
        lambda count: str(count // 2),
        lambda count: None if count % 2 else {"a": [count, 0.5]},
        lambda count: datetime.timedelta(count),
        lambda count: np.float32(count) if count > 2 else True,
    ],
)
def test_a_result_whose_type_or_value_changes(result):
    def make():
        call, given = foreign(result)
        return (lambda w: (w * 2, call(w[0]))), lambda: given

    check_story(make, CALLS)


def test_a_refusal_comes_before_any_effect(tmp_path):
    call, given = foreign()

    def writes(w):
        (tmp_path / "a").write_text("a")
        return np.hypot.reduceat(w, [0])

    with pytest.raises(nt.TraceError):
        nt.trace(writes)(X)
    assert not [*tmp_path.iterdir()]
    # Only its result can show that it has a gradient to lose.
    with pytest.raises(nt.TraceError, match="gradient"):
        nt.trace(nt.grad(lambda w: call(w[0]) * w[1]))(X)
    assert len(given) == 1


def test_a_call_that_has_begun_is_finished_and_the_next_is_refused():
    call, given = foreign()
    traced = nt.trace(lambda w: np.hypot.reduceat(w[w > call(0.0)], [0]))
    with pytest.warns(nt.FallbackWarning):
        assert_same(traced(X), np.hypot.reduceat(X[1:], [0]))
    with pytest.raises(nt.TraceError, match="cannot be traced"):
        traced(X)
    assert len(given) == 1


def test_unknown_code_may_write_to_an_array():
    def make():
        stream = io.BytesIO(np.arange(100.0).tobytes())

        def fn(w):
            buffer = np.zeros(3)
            stream.readinto(buffer)
            return w * buffer

        return fn, stream.tell

    check_story(make, CALLS)


class Recorder:
    def __init__(self):
        self.history, self.recent, self.seen = [], collections.deque(maxlen=2), set()
        self.by_name, self.tally = collections.defaultdict(list), collections.Counter()
        self.batches, self.waiting, self.status = itertools.cycle([X, X + 1]), queue.Queue(), ""

    def step(self, w):
        loss = np.sum(w * next(self.batches))
        self.history.append((len(self.history), loss))
        if loss < 0:
            self.recent.append(w[0])
            self.tally["negative"] += 1
        self.by_name["loss"].append(loss)
        self.seen.add("step")
        self.waiting.put(w * 2)
        self.status = f"loss {loss:.1f}"
        return loss

    def state(self):
        held = self.recent, self.seen, self.waiting.queue, self.tally.items()
        return self.history, dict(self.by_name), self.status, [*map(list, held)]


def test_outside_containers_and_iterators():
    def make():
        return (recorder := Recorder()).step, recorder.state

    assert check_story(make, 2 * CALLS).traces <= 4


def test_a_list_that_is_passed_and_appended_to():
    traced, log = nt.trace(lambda w, log: log.append(w.sum())), []
    for w in CALLS:
        traced(w, log)
    assert log == [w.sum() for w in CALLS] and traced.stats.traces <= 2


def test_memory_that_is_shared_with_other_processes():
    shared, count = multiprocessing.Array("d", 3), multiprocessing.Value("i", 0)

    @nt.trace
    def fn(p):
        with count.get_lock():
            count.value += 1
        view = np.frombuffer(shared.get_obj())
        view[1] += p
        return p * view

    assert_same(fn(2.0), np.array([0, 4.0, 0]))
    shared[0] = 3.0
    assert_same((fn(1.0), shared[:], count.value), (np.array([3.0, 3, 0]), [3.0, 3.0, 0.0], 2))


@pytest.mark.parametrize("kind", [threading.Lock, threading.RLock, threading.Semaphore])
def test_updates_under_a_lock_are_not_lost(kind):
    lock, state, w = kind(), types.SimpleNamespace(calls=0), np.ones(200_000)

    def fn(w):
        with lock:
            state.calls += 1
        return np.sum(np.sin(w))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(nt.trace(fn), [w] * 100))
    assert state.calls == 100 and lock.acquire(False)


def test_waiting_while_a_lock_would_be_held_is_refused():
    lock, inbox = threading.Lock(), queue.Queue()

    def fn(w):
        with lock:
            w = w * 2
        inbox.put(w)

    with pytest.raises(nt.TraceError, match="holds its locks"):
        nt.trace(fn)(X)


def test_the_clock_and_the_date(capsys):
    @nt.trace
    def fn(w):
        print(f"[{datetime.datetime.now():%S.%f}] {w[0]}")
        return time.perf_counter()

    times = [fn(X) for _ in range(20)]
    assert times == sorted(set(times)) and fn.stats.traces <= 2
    assert len({*capsys.readouterr().out.splitlines()}) == 20


def test_settings_that_a_function_changes():
    def fn(w):
        with contextlib.redirect_stdout(text := io.StringIO()), np.printoptions(precision=1):
            print(w / 3)
        return text.getvalue()

    check_story(lambda: (fn, list), CALLS)


def test_an_object_that_unknown_code_reads_has_the_stores_made_so_far():
    def make():
        state, file = types.SimpleNamespace(step=0, w=X.copy()), io.BytesIO()

        def fn(g):
            state.step += 1
            state.w = state.w - g
            pickle.Pickler(file).dump(state)
            return state.w.sum()

        def saved():
            file.seek(0)
            last = vars(pickle.load(file))
            file.seek(0)
            return last

        return fn, saved

    check_story(make, CALLS)


SHIFT = 1.0


@numba.njit
def shifted(x):
    return x + SHIFT


@pytest.mark.slow
def test_a_jitted_helper_keeps_the_global_that_numba_has_frozen(monkeypatch):
    traced = nt.trace(lambda x: shifted(x) * math.e)
    traced(X), shifted(X)
    monkeypatch.setitem(globals(), "SHIFT", 5.0)
    assert_same(traced(X), shifted(X) * math.e)
    assert_same(nt.value_and_grad(lambda x: shifted(x).sum())(X)[0], shifted(X).sum())


def test_a_copy_of_an_outside_object():
    class Model:
        def __init__(self):
            self.w, self.inner = X.copy(), types.SimpleNamespace(k=[2.0])

    def fn(x):
        twin = copy.deepcopy(model)
        twin.w += x
        return twin.w * twin.inner.k[0] + copy.copy(model).w

    model, traced = Model(), nt.trace(fn)
    for _ in range(3):
        assert_same(traced(X), fn(X))
        model.w += 1
        model.inner.k[0] += 1


@pytest.mark.parametrize(
    ("transform", "copy"),
    [
        (nt.trace, ctypes.PYFUNCTYPE(None, ctypes.py_object, ctypes.py_object)(np.copyto)),
        (nt.partial_trace, lambda buffer, values: blas.dcopy(values, buffer)),
    ],
)
def test_a_write_that_changes_nothing_still_refuses_a_gradient(transform, copy):
    """After a plain call, the buffer already holds what the foreign code writes into it."""
    buffer = np.zeros(3)

    def loss(w):
        copy(buffer, np.sin(w))
        return np.sum(buffer * w)

    loss(X)
    with pytest.raises(nt.TraceError, match="gradient"), warnings.catch_warnings(action="ignore"):
        transform(nt.grad(loss))(X)


def test_a_write_that_no_argument_shows_is_refused():
    buffer = np.zeros(3)
    address = buffer.ctypes.data

    def fn(x):
        ctypes.memset(address, 0x40, 24)
        return buffer @ x

    with pytest.raises(nt.TraceError, match=r"test_effects.py:\d+: .*changed `buffer`"):
        nt.trace(fn)(X)


@pytest.mark.parametrize("check", [False, True])
def test_an_attribute_stays_the_classs_until_a_path_sets_it(check):
    class Record:
        best = np.float64(5)

    def lowest(x):
        for value in x:
            if value < record.best:
                record.best = value
        return record.best

    record, traced = Record(), nt.trace(lowest, check=check)
    for _ in range(3):
        assert traced(np.full(50, 9.0)) == 5 and not vars(record)
    Record.best = np.float64(20)
    assert traced(np.full(50, 9.0)) == 9 == record.best and Record.best == 20
    assert traced(np.full(50, 12.0)) == 9
