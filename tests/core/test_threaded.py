"""What a compile does to the process: further threads, and fewer collections."""

import gc
import threading

import numpy as np
import pytest

import nbtrace as nt
from nbtrace.core.threaded import for_each


def test_items_run_at_once():
    meeting, done = threading.Barrier(3, timeout=60), []
    for_each(lambda item: done.append((item, meeting.wait())), range(6), threads=3)
    assert sorted(item for item, _ in done) == [*range(6)]


def test_an_error_stops_the_rest_and_leaves_no_thread():
    before, begun = {*threading.enumerate()}, []

    def fail(item):
        begun.append(item)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        for_each(fail, range(100), threads=2)
    assert len(begun) <= 2 and {*threading.enumerate()} <= before


def test_the_collector_is_left_as_it_was():
    before = gc.get_threshold()
    nt.trace(lambda x: x + 1, backend="cpu")(np.ones(3))
    with pytest.raises(ValueError):
        nt.trace(lambda x: x + np.ones(2))(np.ones(3))
    assert gc.get_threshold() == before
