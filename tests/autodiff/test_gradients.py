import numpy as np
import pytest
import scipy.special
from support import CONFIGURATIONS, assert_same, check, check_gradient, normal

import nbtrace as nt

nan, inf = np.nan, np.inf

KNOWN = {
    "untaken branch": (lambda v: np.where(v > 2, np.sqrt(v - 2), 3 * v), [1, 6], [3, 0.25]),
    "nested branches": (
        lambda v: np.where(v > 0, np.where(v > 2, np.log(v - 2), np.sqrt(v)), 0),
        [-1, 1, 4],
        [0, 0.5, 0.5],
    ),
    "one value in two branches": (
        lambda v: (lambda r: np.where(v > 8, r, 0) + np.where(v > 2, r, 0))(np.sqrt(v)),
        [-1, 4, 16],
        [0, 0.25, 0.25],
    ),
    "untaken broadcast branch": (
        lambda v: np.where(np.ones((3, 2)) * v > 0, np.sqrt(v).astype("f4"), 0),
        [-1, 4],
        [0, 0.75],
    ),
    "other NaNs stay": (lambda v: 0 * np.sqrt(v), [-1, 4], [nan, 0]),
    "power of zero": (lambda v: v[0] ** np.arange(3.0), [0], [1]),
    "zero to a power": (lambda p: np.array([0.0, 1.0]) ** p[0], [2.5], [0]),
    "product with a zero": (np.prod, [3, 0, 5], [0, 15, 0]),
    "product with two zeros": (np.prod, [0, 0, 5], [0, 0, 0]),
    "tied max": (np.max, [2, 1, 2], [0.5, 0, 0.5]),
    "tied min": (np.min, [1, 1, 1, 1], [0.25] * 4),
    "max of NaN": (np.max, [1, nan], [nan, nan]),
    "tied maximum": (lambda v: np.maximum(v, 0), [-1, 0, 1, inf, nan], [0, 0.5, 1, 1, nan]),
    "abs at zero": (np.abs, [-2, 0, 3], [-1, 0, 1]),
    "hypot at zero": (lambda v: np.hypot(v[0], v[1]), [0, 0], [0, 0]),
    "logaddexp with -inf": (lambda v: np.logaddexp(v[0], v[1]), [-inf, 2], [0, 1]),
    "stop_gradient": (lambda v: v * nt.stop_gradient(v), [2, 3], [2, 3]),
    "repeated indices": (lambda v: v[[0, 2, 0, -3]], [1, 2, 3], [3, 0, 1]),
    "unused argument": (lambda v: np.float64(2), [1], [0]),
}


@pytest.mark.parametrize("name", KNOWN)
def test_gradients_worked_out_by_hand(name):
    fn, point, expected = KNOWN[name]
    gradient = nt.grad(lambda v: np.sum(fn(v)))
    compiled_inside = nt.grad(nt.trace(lambda v: np.sum(fn(v))))
    traced = [nt.trace(gradient, **options) for options in CONFIGURATIONS]
    for variant in [gradient, compiled_inside, *traced]:
        with np.errstate(all="ignore"):
            assert_same(variant(np.array(point, float)), np.array(expected, float))


def test_size_one_axes():
    a, b = np.array([[1.0], [2.0]]), np.array([[3.0, 5.0]])
    check(np.add, a, b)
    gradients = nt.trace(nt.grad(lambda a, b: np.sum((a + b) ** 2), (0, 1)))(a, b)
    assert_same(gradients, (np.array([[20.0], [24.0]]), np.array([[18.0, 26.0]])))


def test_a_gradient_has_its_arguments_structure_and_dtype():
    def loss(p, scale):
        return np.sum(p["w"] * p["rest"][0]) * scale

    p = {"w": np.ones(2, "f4"), "rest": (np.float64(3), None, np.ones((), "f4"))}
    expected = {"w": np.full(2, 6, "f4"), "rest": (np.float64(4), None, np.zeros((), "f4"))}
    gradient = nt.grad(loss, (0, -1))
    for variant in (gradient, nt.trace(gradient)):
        assert_same(variant(p, 2.0), (expected, np.float64(6)))


def test_aux_and_keywords():
    def loss(x, *, power):
        return np.sum(x**power), {"twice": 2 * x, "name": "aux"}

    x = np.array([1.0, 2.0])
    aux = {"twice": 2 * x, "name": "aux"}
    for wrap in (lambda f: f, nt.trace):
        both = wrap(nt.value_and_grad(loss, has_aux=True))(x, power=3)
        assert_same(both, ((np.float64(9), aux), 3 * x**2))
        assert_same(wrap(nt.grad(loss, has_aux=True))(x, power=3), (3 * x**2, aux))


def test_orders_nest_inside_and_outside_trace():
    g, t = nt.grad, nt.trace
    for third in [g(g(g(np.sin))), t(g(g(g(np.sin)))), g(t(g(g(np.sin)))), g(g(t(g(t(np.sin)))))]:
        assert_same(third(0.7), -np.cos(0.7))


def test_nested_gradients_do_not_confuse_their_variables():
    def outer(x):
        return x * nt.grad(lambda y: x * y * y)(x)  # 2 x ** 3

    assert nt.grad(outer)(2.0) == nt.trace(nt.grad(outer))(2.0) == 24


def test_a_pullback_can_be_called_again_after_the_arrays_have_changed():
    x, weight = np.array([1.0, 2.0]), np.array([3.0, 4.0])
    (y, _), pullback = nt.vjp(lambda x: (np.exp(x), x * x * weight), x)
    expected = np.exp(x) + 2 * x * weight
    x[:], weight[:], y[:] = 0, 0, 0
    for scale in (1, 2):
        assert_same(pullback((np.full(2, scale), np.full(2, scale))), (scale * expected,))
    with pytest.raises(ValueError, match="cotangent"):
        pullback((np.ones(3), np.ones(2)))
    with pytest.raises(TypeError, match="structure"):
        pullback(np.ones(2))


def test_eager_gradients_follow_python_branches_and_masks():
    def f(x):
        return np.sum(x[x > 0] ** 2) if x[0] > 0 else np.sum(x)

    assert_same(nt.grad(f)(np.array([1.0, -2.0])), np.array([2.0, 0.0]))
    assert_same(nt.grad(f)(np.array([-1.0, 2.0])), np.ones(2))


@pytest.mark.parametrize("wrap", [lambda f: f, nt.trace])
def test_gradients_that_do_not_exist(wrap):
    x = np.ones(3)
    for fn, argument, message in [
        (lambda x: x * 2, x, r"float scalar, not float64 of shape \(3,\)"),
        (lambda x: (x.sum(), x), x, "float scalar, not tuple"),
        (np.argmax, x, "float scalar, not int64"),
        (np.sum, np.ones(3, bool), "defined by floats.* holds bool"),
    ]:
        with pytest.raises(nt.Error, match=rf"test_gradients.py:\d+: .*{message}") as error:
            wrap(nt.grad(fn))(argument)
        assert isinstance(error.value, TypeError)


@pytest.mark.parametrize(
    "convert", [lambda x: np.hypot.reduceat(x[None], [0])[0], scipy.special.itstruve0]
)
def test_a_gradient_is_never_dropped_silently(convert):
    two = np.float64(2)
    with pytest.raises(nt.TraceError, match="stop_gradient"):
        nt.grad(lambda x: x * convert(x))(two)
    assert nt.grad(lambda x: x * convert(nt.stop_gradient(x)))(two) == convert(two)


def test_check_grads_fails_on_a_wrong_derivative_of_either_order():
    x = normal(4)
    with pytest.raises(AssertionError, match=r"order 1 by args\.1"):
        nt.check_grads(lambda a, b: a * b + 1e-4 * nt.stop_gradient(b), (x, x))

    def right_to_first_order(x):
        fixed = nt.stop_gradient(x)
        return fixed**2 + 2 * fixed * (x - fixed)

    nt.check_grads(right_to_first_order, (x,))
    with pytest.raises(AssertionError, match="order 2"):
        nt.check_grads(right_to_first_order, (x,), order=2)


def test_mixed_precision():
    x, y = normal(5, dtype="f4"), normal(5)
    dx, dy = nt.trace(nt.grad(lambda x, y: np.sum(x * y.astype("f4") + x * y), (0, 1)))(x, y)
    assert_same((dx, dy), ((2 * y).astype("f4"), 2 * x.astype("f8")))


def test_a_product_of_zeros_has_the_right_second_derivative():
    check_gradient(
        lambda v: np.sum(np.prod(v, axis=0) ** 2 + np.prod(v)),
        np.array([[1.0, 0, 2], [0, 1, 2]]),
        order=2,
    )


def bisection(target):
    low, high = 0.0, 4.0
    for _ in range(40):
        middle = (low + high) / 2
        if middle**2 < target:
            low = middle
        else:
            high = middle
    return low


@pytest.mark.parametrize(
    "way", [nt.grad, nt.jacobian, lambda f: nt.trace(nt.grad(f)), lambda f: nt.grad(nt.trace(f))]
)
def test_a_result_that_depends_on_comparisons_alone_is_warned_of(way):
    line = bisection.__code__.co_firstlineno + 4
    with pytest.warns(UserWarning, match=rf"test_gradients.py:{line}: .* only through comparisons"):
        assert way(lambda x: bisection(2 * x))(1.0) == 0


@pytest.mark.filterwarnings("error")
def test_comparisons_beside_a_gradient_are_not_warned_of():
    def polished(target, unused):
        root = bisection(target)
        return root - (root**2 - target) / (2 * root)

    slope, unused = nt.grad(polished, (0, 1))(2.0, 1.0)
    assert (slope, unused) == (pytest.approx(0.5 / 2**0.5), 0)
    assert nt.grad(nt.grad(lambda x: np.where(x > 0, x, 0)))(1.0) == 0
