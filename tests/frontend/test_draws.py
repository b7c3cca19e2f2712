"""What is new at each call is never frozen, and a trace leaves other threads' streams alone."""

import collections
import contextlib
import copy
import datetime
import logging
import os
import random
import threading

import numpy as np
import pytest
import scipy.stats
from sklearn.model_selection import ShuffleSplit
from support import assert_same

import nbtrace as nt

RNG, SEEDS = np.random.default_rng(0), np.random.SeedSequence(0)
SEEDED = scipy.stats.multivariate_normal([0.0], seed=3)


@contextlib.contextmanager
def another_thread():
    thread = threading.Thread(target=(done := threading.Event()).wait)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


@pytest.mark.parametrize("company", [contextlib.nullcontext, another_thread])
@pytest.mark.parametrize(
    "number",
    [
        lambda: SEEDED.rvs(),
        lambda: scipy.stats.norm.rvs(),
        lambda: scipy.stats.norm.rvs(random_state=RNG),
        lambda: np.random.default_rng(SEEDS.spawn(1)[0]).random(),
        lambda: RNG.random() + copy.deepcopy(RNG).random(),
        lambda: RNG.bit_generator.state["uinteger"],
        lambda: datetime.datetime.now().microsecond,
        lambda: np.random.default_rng(np.random.SeedSequence()).random(),
        lambda: collections.defaultdict(random.random)[0],
        lambda: next(ShuffleSplit().split(range(20)))[0][0],
        lambda: os.urandom(1)[0],
    ],
)
def test_what_a_compiled_call_would_not_repeat_is_refused(number, company):
    with company(), pytest.raises(nt.TraceError, match=r"test_draws.py:\d+"):
        nt.trace(lambda x: x + number())(np.ones(2))


def test_the_other_names_of_the_global_generator_s_draws():
    def fn(x):
        np.random.seed(1)
        return x + np.random.sample(2) + np.random.ranf()

    with another_thread():
        assert_same(nt.trace(fn, backend="numpy")(np.ones(2)), fn(np.ones(2)))


def test_a_trace_does_not_take_back_what_another_thread_draws_meanwhile():
    drawn, logger = [], logging.getLogger("loader")

    def load(record):
        thread = threading.Thread(target=lambda: drawn.append(np.random.random()))
        thread.start()
        thread.join()

    def fn(x):
        logger.error("while tracing")
        return x * np.random.random()

    logger.addFilter(load)
    np.random.seed(0)
    with another_thread():
        drawn.append(nt.trace(fn, backend="numpy")(np.float64(1)))
    assert drawn == np.random.RandomState(0).random(2).tolist()
