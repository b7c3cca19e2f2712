"""A compiled program stops at its first error. Python's handlers then have their turn."""

import contextlib
import fractions
import math
import struct
import sys
import warnings

import numpy as np
import pytest
import scipy.linalg
import scipy.special
from support import assert_same, check_story

import nbtrace as nt

pytestmark = pytest.mark.interpreted

X = np.arange(3.0)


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
    "make",
    [
        *(translating, Swallowing, Choosing, stacked, lambda: contextlib.suppress(LookupError)),
        *(tidying, Tidying, np.errstate, warnings.catch_warnings, nt.no_grad, contextlib.ExitStack),
    ],
)
def test_managers(make, capsys):
    def story():
        return (lambda i: within(make, X, i)), lambda: capsys.readouterr().out

    assert check_story(story, [*map(np.array, (1, 7, 2, 7, 7, 1))]).traces == 1


def test_a_manager_as_a_decorator():
    fn = translating()(lambda i: X[i])
    check_story(lambda: (fn, list), [*map(np.array, (1, 7, 2))])


def factorised(shift):
    try:
        factor = np.linalg.cholesky(np.ones((8, 8)) + shift * np.eye(8))
    except np.linalg.LinAlgError:
        return np.inf * shift**2
    return np.log(np.diag(factor)).sum()


def with_jitter(shift):
    for jitter in (0, 0.5, 5):
        try:
            return np.linalg.cholesky(np.ones((3, 3)) + (shift + jitter) * np.eye(3)).sum()
        except np.linalg.LinAlgError:
            print("more than", jitter)


def all_its_parts(x):
    try:
        print("trying")
        y = math.sqrt(x)
    except ValueError as error:
        print(type(error).__name__)
        y = -x
    else:
        y = y * 2
    finally:
        print("done")
    return np.float64(y)


def raised_by_itself(x):
    try:
        if x < 0:
            raise OverflowError(x)
    except OverflowError as error:
        return error.args[0] ** 2
    return x


def raising(function, **modes):
    def objective(x):
        try:
            with np.errstate(**modes):
                return np.minimum(function(np.full(2, x)), 5).sum()
        except FloatingPointError:
            return 1e10 * x

    return objective


def warnings_as_errors(x):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            return np.log(x)
        except RuntimeWarning:
            return x * 3


@pytest.mark.parametrize("backend", ["numpy", pytest.param("cpu", marks=pytest.mark.slow)])
@pytest.mark.parametrize("transform", [lambda fn: fn, nt.value_and_grad])
@pytest.mark.parametrize(
    "fn",
    [
        *(factorised, with_jitter, all_its_parts, raised_by_itself, warnings_as_errors),
        raising(lambda x: np.exp(-1000 * x), over="raise"),
        raising(lambda x: np.exp(1000 * x - 1000), under="raise"),
        raising(np.sqrt, invalid="raise"),
        raising(lambda x: 1 / (x + 1), all="raise"),
    ],
)
def test_a_handler_runs_only_where_the_plain_one_does(fn, transform, backend, capsys):
    points = [*np.array([1.0, -1, 1.2, 1.1, 1.3, -1, -0.25])]
    story = lambda: (fn, lambda: capsys.readouterr().out)  # noqa: E731
    assert check_story(story, points, transform, backend=backend).traces == 1
    value = nt.value_and_grad(fn)(points[1])[0]
    assert value == fn(points[1])


def by_exception(function):
    def guarded(p):
        try:
            return np.sum(function(p))
        except Exception:
            return 1e10 + 0 * p[0]

    return guarded


def by_anything(function):
    def guarded(p):
        with contextlib.suppress(BaseException):
            try:
                return np.sum(function(p))
            except:  # noqa: E722
                pass
        return 1e10 + 0 * p[0]

    return guarded


@pytest.mark.parametrize("way", [nt.grad, lambda fn: nt.trace(nt.grad(fn))])
@pytest.mark.parametrize("guard", [by_exception, by_anything])
@pytest.mark.parametrize(
    "function",
    [
        lambda p: scipy.special.struve(p, 1),
        lambda p: scipy.linalg.schur(np.diag(p + 1))[0],
        lambda p: float(fractions.Fraction(p[1])),
        lambda p: struct.pack("d", p[0])[0],
    ],
)
def test_no_handler_sees_a_refusal_or_an_error_that_a_tracer_caused(function, guard, way):
    assert guard(function)(X) < 1e9
    with pytest.raises(nt.TraceError, match=r"test_handlers.py:\d+"):
        way(guard(function))(X)


def test_under_vmap_one_entry_s_error_is_not_handled_for_all():
    assert_same(nt.vmap(factorised)(X + 1), np.array([*map(factorised, X + 1)]))
    for fn in nt.vmap(factorised), nt.trace(nt.vmap(factorised)), nt.vmap(nt.trace(factorised)):
        with pytest.raises(nt.TraceError, match="a handler would get"):
            fn(X - 1.5)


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
