"""A compiled program stops at its first error, which a `with` must not be waiting to handle."""

import contextlib
import sys
import warnings

import numpy as np
import pytest

import nbtrace as nt


@contextlib.contextmanager
def translating():
    try:
        yield
    except IndexError as error:
        raise KeyError from error


@contextlib.contextmanager
def tidying():
    try:
        yield
    except KeyboardInterrupt:
        print("stopped")
    finally:
        print("done")


class Tidying:
    def __enter__(self):
        return self

    def __exit__(self, kind, error, traceback):
        if kind is None:
            print("done")
        return False


class Swallowing(Tidying):
    def __exit__(self, *exception):
        return True


class Choosing(Tidying):
    def __exit__(self, kind, error, traceback):
        return kind is IndexError


def stacked():
    stack = contextlib.ExitStack()
    stack.enter_context(Choosing())
    return stack


def within(make, x, i):
    with make():
        return x[i]


@pytest.mark.parametrize(
    "make", [translating, Swallowing, Choosing, stacked, lambda: contextlib.suppress(LookupError)]
)
def test_a_manager_that_may_handle_an_error_at_run_time_is_refused(make):
    with pytest.raises(nt.TraceError, match=r"test_handlers.py:\d+: this `with` catches IndexErr"):
        nt.trace(within)(make, np.arange(3.0), np.array(1))


@pytest.mark.parametrize(
    "make",
    [
        tidying,
        Tidying,
        np.errstate,
        warnings.catch_warnings,
        nt.no_grad,
        contextlib.ExitStack,
        lambda: contextlib.suppress(OSError),
    ],
)
def test_other_managers_compile(make):
    assert nt.trace(within, backend="numpy")(make, np.arange(3.0), np.array(1)) == 1


def test_a_manager_as_a_decorator():
    with pytest.raises(nt.TraceError, match="this decorator catches IndexError"):
        nt.trace(translating()(lambda x, i: x[i]))(np.arange(3.0), np.array(1))


def test_only_the_side_that_is_taken_exits_or_misses_a_key():
    @nt.trace
    def fn(x, table):
        if x < 0:
            sys.exit(3)
        return table["absent"] if x > 1 else x

    assert fn(np.float64(1), {}) == 1
    with pytest.raises(SystemExit) as caught:
        fn(np.float64(-1), {})
    assert caught.value.code == 3
    with pytest.raises(KeyError, match="absent"):
        fn(np.float64(2), {})
