"""What is new at each call is never frozen, and no generator is ever put back."""

import collections
import contextlib
import copy
import datetime
import os
import random
import secrets
import threading
import time
import types
import uuid

import numba
import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from scipy.stats import qmc
from sklearn.model_selection import ShuffleSplit
from support import assert_same, check_story

import nbtrace as nt

X = np.ones(2)


@contextlib.contextmanager
def another_thread():
    thread = threading.Thread(target=(done := threading.Event()).wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def shuffled(rng, x):
    (rng or np.random).shuffle(x)
    return x[0]


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "number",
    [
        lambda own: own.frozen.rvs(),
        lambda own: own.sampler.random(1)[0],
        lambda own: scipy.stats.norm.rvs(),
        lambda own: scipy.stats.gamma(2.0).rvs(2, random_state=own.rng),
        lambda own: scipy.sparse.random(2, 2, 1, "csr", rng=own.rng).sum(),
        lambda own: np.random.default_rng(own.seeds.spawn(1)[0]).random(),
        lambda own: own.rng.random() + copy.deepcopy(own.rng).random(),
        lambda own: own.rng.integers(9) + own.rng.bit_generator.state["uinteger"] % 100,
        lambda own: own.rng.random(out=np.zeros(2)),
        lambda own: collections.defaultdict(random.random)[0],
        lambda own: next(ShuffleSplit().split(range(20)))[0][0],
        lambda own: shuffled(own.rng, np.arange(50.0)),
        lambda own: shuffled(None, np.arange(50.0)),
        lambda own: shuffled(random, [*np.arange(20.0)]),
        eval("lambda own: own.rng.normal() + np.random.rand()"),
    ],
)
def test_every_way_to_draw_has_the_plain_function_s_stream(number):
    def make():
        np.random.seed(0), random.seed(0)
        own = types.SimpleNamespace(rng=np.random.default_rng(0), seeds=np.random.SeedSequence(0))
        own.frozen, own.sampler = scipy.stats.multivariate_normal(0, seed=3), qmc.Halton(2, rng=1)
        return (lambda x: x + number(own)), lambda: (np.random.rand(), own.rng.random())

    assert check_story(make, [X] * 5).traces <= 3


@numba.njit
def noise(n):
    return np.random.randn(n)


@numba.njit
def noisy(x):
    return x + np.random.randn(len(x))


@numba.njit
def seed_numba(seed):
    np.random.seed(seed)


@pytest.mark.slow
def test_a_jitted_helper_draws_from_numba_s_stream():
    def make():
        seed_numba(0)
        return (lambda x: noisy(x) + noise(2) + sum(noise(1)[0] for _ in range(30))), list

    check_story(make, [X] * 3)


@pytest.mark.interpreted
@pytest.mark.parametrize(
    "number",
    [
        lambda: datetime.datetime.now().timestamp(),
        lambda: np.random.default_rng(np.random.SeedSequence()).random(),
        lambda: np.random.Generator(np.random.PCG64()).random(),
        lambda: qmc.LatinHypercube(2).random(1)[0],
        lambda: scipy.stats.Normal().sample(),
        lambda: int.from_bytes(os.urandom(6)),
        lambda: uuid.uuid4().time_low,
        lambda: secrets.randbelow(1 << 50),
    ],
)
def test_what_has_no_seed_is_new_at_each_call(number):
    traced = nt.trace(lambda x: x + number())
    assert len({traced(X).tobytes() for _ in range(8)}) == 8 and traced.stats.traces <= 3


@pytest.mark.interpreted
@pytest.mark.parametrize("size", [2, 5000])
def test_a_call_that_raises_does_not_put_a_generator_back(size):
    def make():
        rng, state = np.random.default_rng(0), types.SimpleNamespace(sum=0.0)

        def fn(x):
            state.sum += rng.normal(x[0], 2, size).sum()
            others.append(rng.random())
            assert x[0] > 0
            state.sum += rng.random()

        others = []
        return fn, lambda: (state.sum, others, rng.random())

    check_story(make, [X, -X, X, -X])


def test_the_other_names_of_the_global_generator_s_draws():
    def fn(x):
        np.random.seed(1)
        return x + np.random.sample(2) + np.random.ranf()

    with another_thread():
        assert_same(nt.trace(fn, backend="numpy")(np.ones(2)), fn(np.ones(2)))


@pytest.mark.interpreted
def test_a_thread_that_shares_a_generator_never_gets_a_number_twice():
    rng, state, drawn, stop = np.random.default_rng(0), types.SimpleNamespace(n=0), [], []

    @nt.trace
    def fn(x):
        z = rng.random()
        state.n += 1
        assert x[0] > 0
        return z

    def draw():
        while not stop:
            drawn.append(rng.random())
            time.sleep(0)

    (thread := threading.Thread(target=draw)).start()
    for _ in range(200):
        with contextlib.suppress(AssertionError):
            fn(-X)
    stop.append(True), thread.join()
    assert len(set(drawn)) == len(drawn) and state.n == 200
