"""Passes that assume the usual case of a large array, and whose programs run again otherwise."""

import math

import numpy as np
import pytest
from support import normal

import nbtrace as nt


def peaks(table, floors):
    total = 0.0
    for i in range(len(table)):
        top = floors[i]
        for entry in table[i]:
            top = np.maximum(top, entry)
        total += top * top
    return total


def gradient_of_peaks(table, floors):
    """Each tie splits the gradient evenly between the new entry and all before it."""
    items = np.column_stack([floors, table])
    shares, top = np.zeros_like(items), floors
    shares[:, 0] = 1
    for column, entries in enumerate(table.T, 1):
        own = np.where(entries == top, 0.5, entries > top)
        shares *= 1 - own[:, None]
        shares[:, column], top = own, np.maximum(top, entries)
    gradient = 2 * top[:, None] * shares
    return gradient[:, 1:], gradient[:, 0]


def test_a_running_maximum_is_compiled_without_the_shares_of_ties():
    report = nt.inspect(nt.grad(peaks))(normal(300, 20), normal(300))
    before, after = (str(report[stage]) for stage in ("inline", "likely_cases"))
    assert "recurrence" in before
    assert "recurrence" not in after
    assert "error=NeedsGuards" in after


@pytest.mark.parametrize("tied", [(3, 7), (3, 7, 19), (5, -1)], ids=str)
def test_a_tie_in_a_later_call_gets_its_shares(tied):
    gradient = nt.trace(nt.grad(peaks, (0, 1)))
    table, floors = normal(300, 20), normal(300, seed=1) + 1
    for is_tied in (False, True, False):
        items = np.column_stack([table, floors])
        items[123, tied[: len(tied) * is_tied]] = 9
        args = items[:, :-1].copy(), items[:, -1].copy()
        for found, expected in zip(gradient(*args), gradient_of_peaks(*args), strict=True):
            np.testing.assert_allclose(found, expected, 1e-13)


def test_a_nan_spoils_only_its_own_row():
    table, floors = normal(300, 20), normal(300, seed=1)
    expected = gradient_of_peaks(table, floors)[0]
    table[7, 4], expected[7] = np.nan, np.nan
    np.testing.assert_allclose(nt.trace(nt.grad(peaks))(table, floors), expected, 1e-13)


def surprise(rates, counts, labels):
    total = 0.0
    for i in range(len(labels)):
        if labels[i] == 99:
            raise KeyError("a missing label")
        total += math.exp(rates[labels[i]] * counts[i]) - math.log(counts[i])
    return total


def arguments():
    return normal(5) / 10, 1 + abs(normal(2000)), np.arange(2000) % 5


def test_checks_of_several_kinds_share_a_kernel():
    graph = nt.inspect(surprise)(*arguments())["fusion"].graph
    sweeps = [x for x in graph.nodes if any(y.type.shape == (2000,) for y in x.operands)]
    assert len(sweeps) == 1


FAULTS = {KeyError: (2, 99), IndexError: (2, 5), OverflowError: (1, 1e300), ValueError: (1, -1)}


def test_each_shared_check_raises_its_own_error_and_the_next_call_works():
    traced = nt.trace(surprise)
    for error, (position, value) in FAULTS.items():
        args = arguments()
        args[0][:], args[position][1234] = abs(args[0]), value
        for function in (surprise, traced):
            with pytest.raises(error):
                function(*args)
        np.testing.assert_allclose(traced(*arguments()), surprise(*arguments()), 1e-12)
    assert traced.stats.compiles + traced.stats.cache_hits == 2


def test_a_shared_check_that_fails_leaves_the_writes_of_the_plain_function():
    def update(x, table, labels):
        for i in range(len(x)):
            x[i] += math.sqrt(table[labels[i]])

    table, labels = np.array([4.0, 9, -1]), np.arange(2000) % 2
    labels[1500] = 2
    found, expected = normal(2000), normal(2000)
    for function, x in ((nt.trace(update), found), (update, expected)):
        with pytest.raises(ValueError, match="domain"):
            function(x, table, labels)
    np.testing.assert_array_equal(found, expected)


def test_an_argument_that_is_not_read_leaves_the_others_in_their_places():
    def peak(times, heights, calls):
        best = 0.0
        for i in range(len(times)):
            best = max(best, heights[i])
        calls += 1
        return best

    heights, calls = normal(50), np.zeros(50)
    assert nt.trace(peak)(np.arange(50.0), heights, calls) == normal(50).max()
    np.testing.assert_array_equal([heights, calls], [normal(50), np.ones(50)])
