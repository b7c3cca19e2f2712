"""The choice between one thread and all, on a clock that the test moves."""

from types import SimpleNamespace

import numpy as np
import pytest

from nbtrace.backends.cpu import pool, sharing


@pytest.fixture
def share_run_alone(monkeypatch):
    """Of some calls that take so many seconds with threads and without."""
    words, clock, costs, ways = np.zeros(pool.CONTEXT_WORDS, int), [0.0], [], []

    def enter(*_):
        ways.append(words[pool.ALONE])
        clock[0] += costs[ways[-1]]
        return 0

    monkeypatch.setattr(sharing, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(sharing.jit, "entry", lambda: enter)
    own = sharing.Sharing()
    workspace = SimpleNamespace(words=words, address=0, pool=SimpleNamespace(threads=2))

    def run(*seconds, calls=10_000):
        costs[:], ways[:] = seconds, []
        for _ in range(calls):
            own.run(0, 0, workspace)
        return np.mean(ways)

    return run


def test_it_follows_whichever_is_faster(share_run_alone):
    assert share_run_alone(1e-4, 2e-4) < 0.03
    assert share_run_alone(3e-4, 2e-4) > 0.9
    assert share_run_alone(1e-4, 2e-4) < 0.1


def test_a_long_call_never_runs_alone(share_run_alone):
    assert share_run_alone(0.1, 0.01) == 0


def test_a_passing_load_is_soon_forgotten(share_run_alone):
    assert share_run_alone(4e-3, 2e-4, calls=8) > 0
    assert share_run_alone(1e-4, 2e-4, calls=1000) < 0.2
