"""NumPy's functions against NumPy: values, dtypes, shapes, gradients and errors."""

import itertools
import operator

import numpy as np
import pytest
import scipy.special
from numpy.lib.stride_tricks import sliding_window_view
from support import assert_same, check, check_gradient, normal

import nbtrace as nt
from nbtrace.core import pytree
from nbtrace.frontend.overloads.numpy.table import IMPLEMENTATIONS
from nbtrace.ir.types import DTYPE_NAMES

pytestmark = pytest.mark.interpreted

NAMES = {
    "np": np,
    "erf": scipy.special.erf,
    "gamma": scipy.special.gamma,
    "windows": sliding_window_view,
}
INDICES = np.array([[1, -1, 0], [2, 2, -3]])

# Of x with shape (5, 6, 7), and of the integers i above.
EXPRESSIONS = """
    x.sum(); x.sum(1); np.sum(x, (0, -1), keepdims=True); x.sum(()); x[0, 0, 0].sum(0)
    x.mean(-1); np.mean(x, axis=(0, 1), keepdims=True); x.var(1, ddof=1); np.std(x); x.prod(2)
    x.max(); np.amax(x, 0); x.min((1, 2), keepdims=True); np.amin(x, -1)
    x.argmax(); np.argmin(x, 1, keepdims=True); x.argmax(keepdims=True); (x > 1).any(0)
    (x > -2).all()
    x.cumsum(1); np.cumsum(x); (x > 0).sum(1); (x > 0).mean(); i.sum(dtype=np.int8); i.mean(0)
    x.reshape(-1, 3); x.reshape((30, 7)); np.reshape(x.T, (6, -1, 5)); x.ravel()
    x[:, ::2].flatten()
    x.T; x.mT; x.transpose(1, 2, 0); x.transpose((2, 0, 1)); x.swapaxes(0, -1); np.moveaxis(x, 0, 2)
    np.expand_dims(x, (0, -1)); x[:1, :, :1].squeeze(); np.squeeze(x[:, :1], 1); np.flip(x, (0, 2))
    np.broadcast_to(x[:, :1], (2, 5, 3, 7)); x.copy(); np.copy(x[0, 0, 0]); x.astype(np.int16)
    np.roll(x, 2); np.roll(x, -1, 1); np.roll(x, (1, 15), (0, 2)); np.roll(x, 3, (1, 1))
    np.stack([x, 2 * x], -1); np.stack([x[0, 0, 0], 1.0, 2])
    np.concatenate([x, x[:, :2], x[:, :0]], 1)
    np.concatenate([x, i], axis=None); np.hstack([x[0], x[1]]); np.vstack([x[0, 0], x[1]])
    windows(x, 3, 1); windows(x, (2, 3), (0, 2)); windows(x[0], (6, 2)); windows(x, (2, 2), (2, 2))
    np.zeros_like(x); np.ones_like(x, bool); np.full_like(x, x[0, 0]); np.zeros_like(i, shape=(2,))
    np.where(x > 0, x, -1); np.where(x[0, 0, 0], 1, 2.0); x.clip(-1, 1)
    np.clip(x, None, x[0] + 0.1)
    erf(x); erf(i); x ** 2; x ** 3; x ** -1; abs(x) ** 0.5; 2 ** x; i ** 3; divmod(x, 0.7)[1]; +x
    x[1]; x[-1, 2, 3]; x[1, 2, 3, ...]; x[..., None, 2]; x[1:, :-1, ::2]; x[::-1, 4:1:-2]; x[9:]
    x[()]
    x[-99:99]; x[:, 3:1]; x[i]; x[:, i]; x[i, :, i]; x[:, i, i[0]]; x[0, :, i]; x[:, 0, i]
    x[i[0, 0]]
    x[None, i, None, 1]; x[:, i, ..., 0]; x[[0, 4], [1, -1]]; x[[]]; x[i[0, 0], i[0, 1], i[1, 2]]
    x[np.arange(5) % 2 == 0]; x[:, np.tri(6, 7, dtype=bool)]; x.take(i); np.take(x, [0, 2], 1)
    x @ x.mT; x[0] @ x.mT; x @ x[0].T; x @ x[0, 0]; x[0, :, 0] @ x; x[0, 0] @ x[1, 1]; i @ i.T
    x[:, None] @ x.mT; np.ones((3, 6)) @ x; x.dot(x.mT); np.dot(x, x[0, 0]); np.dot(x, 2.0)
    np.outer(x[0], x[1, 1]); np.einsum('abc,dbc->ad', x, x); np.einsum('abc,abd', x, x)
    np.einsum('...b,...b->...', x, x[0]); np.einsum('abc->ca', x); np.einsum('aba->b', x[..., :5])
    np.einsum('aa', x[0, :, :6])
    np.einsum('ab,cb,dc,->ad', x[0], x[1], x[..., 0], np.float32(3), optimize=True)
    np.einsum('ab,ab->b', x[0, :1], x[1])
    np.einsum('nhwij,ijo->nhwo', windows(x, (2, 2), (1, 2)), x[:2, :2])
    x * x.shape[0] / x.size + len(x) + x.ndim; np.ones(np.shape(x)) * np.size(x, 1) * np.ndim(x)
    sum(row for row in x); x == None; x.astype(np.result_type(i, 1.0)); x + [1, 2, 3, 4, 5, 6, 7]
    np.clip(i.astype('u1'), -1, 300); np.where(i > 0, i.astype('u1'), -1)
    np.squeeze(x[0, 0, 0, ...], 0)
"""


def expressions(text):
    return [part.strip() for line in text.splitlines() for part in line.split(";") if part.strip()]


def function(expression):
    return eval(f"lambda x, i: {expression}", dict(NAMES))


@pytest.mark.parametrize("expression", expressions(EXPRESSIONS))
def test_value_and_gradient(expression):
    f, x = function(expression), normal(5, 6, 7)
    check(f, x, INDICES)
    check(f, x.astype("f4"), INDICES, configurations=[{}])
    symbolic = nt.trace(f, dynamic=True)
    for resized in (x, normal(9, 6, 7), normal(5, 8, 7)):
        assert_same(outcome(symbolic, resized, INDICES), outcome(f, resized, INDICES))
    weights = normal(*np.shape(f(x, INDICES)), seed=1)
    check_gradient(lambda x, i: np.sum(f(x, i) * weights), x, INDICES)


REJECTED = """
    x + x[:2]; x[0] * x[..., 0]; x.sum(3); x.mean((0, 0)); x.max(-4); x[:0].max()
    x[:, :0].argmin(1)
    x.reshape(11, -1); x.reshape(-1, -1); x.reshape(5, 6); x.transpose(0, 1); x.transpose(0, 1, 1)
    x.swapaxes(0, 3); x.squeeze(0); np.expand_dims(x, 4); np.broadcast_to(x, (6, 7))
    np.roll(x, 1, 3)
    np.stack([x, x[1:]]); np.concatenate([x, x.T]); np.concatenate([x, x[0]]); windows(x, 9, 0)
    x[5]; x[:, -7]; x[0, 0, 0, 0]; x[..., ...]; x[0.5]; x[x]; x[::0]; x[[0, 5]]; x[i * 3]; x[:0][i]
    x[i, i.T]; x[np.ones(4, bool)]; x.take(i * 200); x @ x; x @ 2.0; np.dot(x, x)
    x[0, 0] @ x[0, :, 0]
    np.einsum('ab', x); np.einsum('abc->ad', x); np.einsum('abc,cba', x, x); np.einsum('aab', x)
    np.einsum('a...->a', x); i ** i; x & x; ~x; -(x > 0); i.astype('i1') + 300; i.astype('u1') * -1
    len(x.sum()); list(x.sum()); np.add(x, x, dtype=int); np.where(x > 0, x)
"""


@pytest.mark.parametrize("expression", expressions(REJECTED))
@pytest.mark.parametrize("options", [{}, {"dynamic": True}, {"backend": "numpy"}])
def test_what_numpy_rejects_raises_its_exception(expression, options):
    f, x = function(expression), normal(5, 6, 7)
    with pytest.raises((ValueError, IndexError, TypeError, OverflowError)) as expected:
        f(x, INDICES)
    with pytest.raises(expected.type):
        nt.trace(f, **options)(x, INDICES)


UNSUPPORTED = {
    "np.hypot.reduceat(x, [0])": "np.hypot.reduceat cannot",
    "x.astype('f2')": "dtype float16",
    "np.exp(x > 0)": "dtype float16",
    "x.astype(object)": "dtype object",
    "x + np.zeros(7, 'f8,i4')": "dtype [('f0', '<f8'), ('f1', '<i4')]",
    "np.histogram(x * 1j)": "on complex numbers",
    "np.add(x, x, where=x > 0)": "`where=`",
    "np.exp(x, casting='no')": "`casting=`",
    "x.ravel('K')": "layout",
    "x.view(np.recarray)": "recarray",
    "float(x.sum())": "Python number",
    "setattr(x, 'shape', -1)": "setting `shape`",
    "setattr(x, 'strides', (8, 8))": "setting `strides`",
}


@pytest.mark.parametrize("expression", UNSUPPORTED)
def test_what_is_unsupported_names_the_line_the_cause_and_a_way_out(expression):
    with pytest.raises(nt.TraceError, match=r"^<string>:1: .+\n.+") as error:
        nt.trace(function(expression))(normal(5, 6, 7), INDICES)
    assert UNSUPPORTED[expression] in str(error.value)


ERRORS = (TypeError, OverflowError, IndexError, ValueError, nt.TraceError)


def outcome(fn, *args):
    """The result, or the kind of exception."""
    try:
        with np.errstate(all="ignore"):
            return fn(*args)
    except ERRORS as error:
        return next(kind for kind in ERRORS if isinstance(error, kind))


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize(
    "ufunc", [f for f in IMPLEMENTATIONS if isinstance(f, np.ufunc) and not f.signature], ids=repr
)
def test_promotion_of_every_ufunc_and_pair_of_types(ufunc):
    arrays = [np.array([1, 2, 100]).astype(dtype) for dtype in DTYPE_NAMES]
    others = [*arrays, True, 3, 2.5, np.float64(2), np.array(3, "i2")]
    for operands in itertools.product(arrays, *[others] * (ufunc.nin - 1)):
        expected = outcome(ufunc, *operands)
        if any(getattr(x, "dtype", None) == "f2" for x in pytree.flatten(expected)[0]):
            expected = nt.TraceError
        got = outcome(nt.trace(ufunc, backend="numpy", opt_level=0), *operands)
        if got is nt.TraceError and ufunc is np.signbit:  # by way of float16
            assert operands[0].itemsize == 1
        else:
            assert_same(got, expected)


@pytest.mark.parametrize("compare", [operator.lt, operator.ge, operator.eq, operator.ne])
def test_integers_compare_by_value_across_types(compare):
    big, signed = np.array([0, 2**63, 2**64 - 1], "u8"), np.array([-1, 2**63 - 1, -1])
    for a, b in [(big, signed), (big, -1), (signed.astype("i1"), 1000), (signed, 2**70)]:
        check(compare, a, b)
        check(compare, b, a)


@pytest.mark.parametrize(
    ("fn", "argument"),
    [
        (lambda v: (v * 0, v - v, v + 0, v / v), np.array([-np.inf, np.nan, 5])),
        (lambda v: np.log(np.exp(v)), np.float32(120)),
        (lambda v: np.log(v**v), np.float64(0)),
        (lambda v: (1 / (v + 0), 1 / (0 - v), 1 / (v * 1), 1 / np.sum(v)), np.array([-0.0])),
        (np.cumsum, np.int8([90, 90])),
        (np.cbrt, np.float64(-27)),
        (np.sign, np.float64("nan")),
        (np.argmax, np.array([1, np.nan, 9])),
        (lambda v: v**5, np.float32([3])),
        (lambda v: v**0.5, np.array([-np.inf, 4])),
        (lambda v: v**2, np.array([True])),
        (lambda v: (v % [-1, 4, 0], v // [-1, 4, 0]), np.array([-(2**63), -9, 9])),
    ],
)
def test_no_identity_or_near_equivalent_op_changes_a_result(fn, argument):
    check(fn, argument)


def test_in_place_operators_on_intermediates_are_seen_through_every_name():
    def f(x):
        h = alias = x * 2
        h += np.ones(3)
        total = first = h.sum()
        total *= 2
        return alias, total, first

    check(f, np.ones(3, "f4"))
    with pytest.raises(TypeError, match="cannot cast"):
        nt.trace(f)(np.arange(3))


@pytest.mark.parametrize("bounds", [(0.0, 1.0), (-0.0, 1.0), (-1.0, 0.0), (-1.0, -0.0)])
def test_clip_between_numbers_keeps_the_sign_of_a_zero(bounds):
    x = np.array([-0.0, 0.0] * 9)
    assert np.array_equal(np.signbit(nt.trace(lambda x: np.clip(x, *bounds))(x)), np.signbit(x))


@pytest.mark.parametrize(
    "bounds",
    [(0.0, np.float32(0.5)), (-300, 300), (300, None), (0, -300), ([0, 1, 0], 1.5)],
    ids=str,
)
def test_clip_promotes_all_three_at_once_and_minds_an_integer_s_range(bounds):
    def f(x):
        return np.clip(x, *bounds)

    x = np.arange(3, dtype=np.uint8)
    assert_same(outcome(nt.trace(f), x), outcome(f, x))
