"""`trace`: arguments, results, variants and counters."""

import array
import dataclasses
import inspect
import itertools
import logging
import math
import operator
from collections import namedtuple

import numpy as np
import pytest
from support import CONFIGURATIONS, assert_same, check, normal

import nbtrace as nt

Pair = namedtuple("Pair", "left right")


@dataclasses.dataclass
class Layer:
    weight: np.ndarray
    activation: object


def test_nested_containers_by_position_and_keyword():
    def f(layers, *, pair, label="default"):
        h = pair.left
        for layer in layers["all"]:
            h = layer.activation(h @ layer.weight)
        return {"h": Layer(h, None), "rest": [Pair(pair.right, label), np.eye(2), 3, 0.5]}

    layers = {"all": [Layer(normal(3, 4), np.tanh), Layer(normal(4, 2), np.sin)]}
    pair = Pair(normal(5, 3), np.float32(2))
    assert_same(nt.trace(f)(layers, pair=pair), f(layers, pair=pair))


def test_it_keeps_the_functions_face():
    @nt.trace(opt_level=1)
    def double(x, times=2):
        """Twice."""
        return x * times

    assert (double.__name__, double.__doc__) == ("double", "Twice.")
    assert str(inspect.signature(double)) == "(x, times=2)"
    assert double.__wrapped__(3) == 6


def test_a_variant_is_compiled_per_signature(caplog):
    f = nt.trace(lambda x, negate=False: -x if negate else x, dynamic=False)
    calls = [(np.ones(3),), (np.zeros(3),), (np.ones(4),), (np.ones(3, "f4"),), (np.ones(3), True)]
    with caplog.at_level(logging.INFO, "nbtrace"):
        for args in calls * 2:
            assert_same(f(*args), f.__wrapped__(*args))
    expected = {"calls": 10, "traces": 4, "compiles": 4, "cache_hits": 0, "fallbacks": 0}
    assert dataclasses.asdict(f.stats) == expected
    assert caplog.text.count("new signature") == 3


def test_equal_keys_of_different_types_or_signs():
    f = nt.trace(lambda v, k: v * k)
    for k in (2, 2.0, True, 1, np.float32(2), np.float64(2)):
        assert_same(f(np.int32([1, 2]), k), np.int32([1, 2]) * k)
    assert [np.signbit(f(np.ones(1), k))[0] for k in (0.0, -0.0)] == [False, True]


def test_a_python_float_is_a_weak_run_time_input():
    f = nt.trace(lambda x, rate: (x * (1 - rate / 2), np.sqrt(rate) * x, rate * 2, rate > 1))
    for rate in (0.5, 1.5):
        assert_same(f(normal(3, dtype="f4"), rate), f.__wrapped__(normal(3, dtype="f4"), rate))
    assert f.stats.compiles == 1


def test_a_python_float_whose_value_is_needed_becomes_static():
    f = nt.trace(lambda x, span, scale: x[: int(span * 2)] * scale / math.sqrt(span))
    for args in [(1.0, 3.0), (1.0, 4.0), (2.0, 4.0), (1.0, 5.0)]:
        assert_same(f(normal(9), *args), f.__wrapped__(normal(9), *args))
    assert f.stats.compiles == 2


def test_python_floats_raise_as_in_python():
    """Where Python computes them, and where the program does because it differentiates them."""
    for f, args, error in [
        (operator.truediv, (1.0, 0.0), ZeroDivisionError),
        (operator.pow, (0.0, -1.0), ZeroDivisionError),
        (operator.pow, (10.0, 400.0), OverflowError),
    ]:
        for traced in (nt.trace(f), nt.trace(nt.grad(f))):
            traced(2.0, 3.0)
            with pytest.raises(error):
                traced(*args)
    assert nt.trace(operator.pow)(-1.0, 0.5) == (-1.0) ** 0.5
    with pytest.raises(nt.TraceError, match="complex"):
        nt.trace(nt.grad(operator.pow))(-1.0, 0.5)


def test_an_int_is_static_until_it_has_changed():
    def f(x, i):
        return x[i] * 0.9**i + i % 3, i + 1

    traced = nt.trace(f)
    for i in range(20):
        assert_same(traced(normal(20, 2, dtype="f4"), i), f(normal(20, 2, dtype="f4"), i))
    assert traced.stats.compiles == 2
    by_axis = nt.trace(lambda x, axis: x.sum(axis)[: axis + 1])
    for axis in (0, 1, 0, 1):
        assert_same(by_axis(normal(3, 4), axis), by_axis.__wrapped__(normal(3, 4), axis))


def test_numbers_behave_as_pythons():
    def f(x, p, k):
        n = x.shape[0]
        texts = f"{p:.2f}", str(n), hasattr(p, "shape"), p == "auto", p in [None, 0.5]
        return [0.0] * n, (1,) * k, n << 62, abs(n) ** 50, math.trunc(p), texts

    traced = nt.trace(f, dynamic=True)
    for args in [(np.ones(3), 0.5, np.int64(2)), (np.ones(4), 1.5, np.int64(3))]:
        assert_same(traced(*args), f(*args))


def test_a_refusal_that_is_caught_or_replaced_still_surfaces():
    def swallows(x):
        try:
            return np.hypot.reduceat(x, [0])
        except Exception:
            return 0.0

    plain = array.array("d", [0])

    def stores(x):
        plain[0] = x[0]
        return plain[0]

    for f in (nt.trace(swallows), nt.trace(nt.grad(stores)), nt.grad(stores)):
        with pytest.raises(nt.TraceError, match=r"test_tracing.py:\d+"):
            f(np.ones(3))


def test_isinstance_answers_as_for_the_real_arguments():
    def f(*args):
        kinds = (np.ndarray, np.floating, float, int)
        return [[isinstance(a, kind) for kind in kinds] for a in (*args, args[0].shape[0])]

    check(f, np.ones(3), np.float32(1), 2.0, dynamic=True)


def layouts():
    base = normal(12, 10)
    frozen = base.copy()
    frozen.flags.writeable = False
    unaligned = np.zeros(base.nbytes + 1, np.uint8)[1:].view(float).reshape(base.shape)
    unaligned[...] = base
    views = [base.T, base[::2, ::3], base[::-1, ::-1], np.broadcast_to(base[0], (4, 10))]
    return [*views, frozen, unaligned, base.astype(">f8"), base[:0], base[:, :0], np.array(2.0)]


@pytest.mark.parametrize("x", layouts())
def test_any_layout(x):
    check(lambda x: (np.exp(x) * x, x.sum(), x.T + 1, x.reshape(-1) * 2, np.dot(x.T, x)), x)
    assert_same(nt.trace(nt.grad(lambda x: np.sum(x * x)))(x), np.asarray(2 * x))


@pytest.mark.parametrize("options", CONFIGURATIONS)
def test_outputs_are_fresh(options):
    table = np.arange(3.0)
    f = nt.trace(lambda v: (np.square(v), np.square(v), v, v[::-1], table, table), **options)
    inputs = [np.full(3, float(k)) for k in range(4)]
    results = [f(v) for v in inputs]
    for v, result in zip(inputs, results, strict=True):
        assert_same(result, f.__wrapped__(v))
    arrays = [table, *inputs, *itertools.chain(*results)]
    assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
    assert all(array.flags.writeable for array in arrays)


@pytest.mark.parametrize("options", CONFIGURATIONS)
def test_a_bad_run_time_index_raises_and_the_next_call_works(options):
    v, f = normal(4), nt.trace(lambda v, i: v[i], **options)
    for bad in ([-1, 4], [-5, 0], [0, 2**62]):
        with pytest.raises(IndexError, match="is out of bounds for axis 0 with size 4"):
            f(v, np.array(bad))
        assert_same(f(v, np.array([-1, 3])), v[[3, 3]])


def test_checks_fail_in_program_order_and_name_their_line():
    def f(v, i):
        v[:, i]
        return v[i]

    line = f.__code__.co_firstlineno + 1
    with pytest.raises(IndexError, match=f"test_tracing.py:{line}: index 9 .* axis 1"):
        nt.trace(f)(normal(4, 5), np.full(20, 9))


@pytest.mark.parametrize(
    "argument",
    [
        np.ma.ones(2),
        np.ones(2, np.clongdouble),
        np.ones(2, "f2"),
        np.array(["a"]),
    ],
)
def test_unsupported_arguments(argument):
    with pytest.raises(nt.TraceError, match=r"test_tracing.py:\d+: .*cannot be traced.*\n.+"):
        nt.trace(lambda x: x)(argument)


def test_a_tracer_is_useless_after_its_trace():
    class Escape(Exception):
        pass

    def f(x):
        raise Escape(x * 2)

    for run in (
        nt.trace(f),
        nt.grad(f),
        nt.trace(lambda x: nt.scan(lambda c, _: f(c), x, length=1)),
    ):
        with pytest.raises(Escape) as escape:
            run(np.ones(3))
        (leaked,) = escape.value.args
        for use in (np.sum, float, nt.trace(np.sin), nt.trace(lambda: leaked + 1).__call__):  # noqa: B023
            with pytest.raises(nt.TraceError, match=r"test_tracing.py:\d+: .*has ended"):
                use(*([] if getattr(use, "__name__", "") == "__call__" else [leaked]))


def test_a_result_that_cannot_be_rebuilt_is_refused():
    with pytest.raises(nt.TraceError, match="returns a generator"):
        nt.trace(lambda x: (v for v in x))(np.ones(2))


@pytest.mark.parametrize("options", [{"backend": "tpu"}, {"opt_level": 3}, {"dynamic": "yes"}])
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        nt.trace(np.sin, **options)
