"""Small inputs of the kinds that compilers get wrong, each with its right value."""

import os

import numpy as np
import pytest
from support import assert_same, check, run_python

import nbtrace as nt

a = np.array


def floats(*values):
    return np.array(values, float)


def gradient(fn, *args):
    """The same eagerly and compiled."""
    assert_same(nt.trace(nt.grad(fn))(*args), eager := nt.grad(fn)(*args))
    return eager.tolist()


def test_stale_capture():
    class Config:
        shift = 1.0

    f = nt.trace(lambda v: v - Config.shift)
    for Config.shift in (1.0, 2.0, 5.0):
        assert f(floats(7)) == 7 - Config.shift


def test_equal_keys():
    f = nt.trace(lambda v, k: v * k)
    assert [f(a([3], "i4"), k).dtype for k in (2, 2.0)] == ["i4", "f8"]
    assert [np.signbit(f(floats(3), k)[0]) for k in (0.0, -0.0)] == [False, True]


def test_stale_disk_cache(tmp_path):
    source = "import nbtrace as nt, helper; print(nt.trace(lambda v: helper.g(v) + 1)(3.0))"
    env = os.environ | {"NBTRACE_CACHE_DIR": str(tmp_path / "cache")}
    for body, expected in [("v * 2", "7.0"), ("v * v * 2", "19.0")]:
        (tmp_path / "helper.py").write_text(f"import numpy as np\ng = lambda v: np.abs({body})\n")
        assert run_python(source, cwd=tmp_path, env=env) == expected


def test_frozen_noise():
    rng, twin = np.random.default_rng(0), np.random.default_rng(0)
    f, v = nt.trace(lambda v: v + rng.standard_normal(v.shape)), floats(1, 2)
    assert_same([f(v), f(v)], [v + twin.standard_normal(2), v + twin.standard_normal(2)])


@pytest.mark.parametrize("size", [3, 100_000])
def test_reused_output(size):
    f = nt.trace(lambda v: v * v)
    kept = [f(np.full(size, float(k))) for k in range(4)]
    assert [set(x) for x in kept] == [{0}, {1}, {4}, {9}]


def test_shared_saved_values():
    part = nt.trace(lambda w, d: np.sum(w * w * d))
    found = gradient(lambda w: 10 * part(w, floats(1, 2)) + part(w, floats(5, 7)), floats(1, 3))
    assert found == [30, 162]


def test_merged_outputs():
    first, second = nt.trace(lambda v: (np.square(v), np.square(v)))(floats(2, 3))
    assert not np.shares_memory(first, second) and [*first] == [*second] == [4, 9]


def test_one_array_in_two_slots():
    part = nt.trace(lambda x, y: np.sum(x * x + 5 * y))
    assert gradient(lambda v: part(v, v), floats(1, -4)) == [7, -3]
    assert gradient(part, floats(1, -4), floats(0, 9)) == [2, -8]


def test_overlapping_writes():
    @nt.trace
    def f(v):
        v[:] = v[::-1]
        v[1:] += v[:-1]

    f(v := floats(1, 2, 4, 8))
    assert v.tolist() == [8, 12, 6, 3]


def test_a_write_and_then_its_gradient():
    def f(v):
        t = v + 1
        t[0] = t[0] * t[2]
        return t.sum()

    assert gradient(f, floats(1, 2, 3)) == [4, 1, 3]


def test_axes_of_size_one():
    x, y = np.ones((2, 1)), np.ones((1, 2))
    assert_same(nt.trace(np.add)(x, y), np.full((2, 2), 2.0))
    assert_same(nt.trace(nt.grad(lambda x, y: np.sum(x + y), (0, 1)))(x, y), (2 * x, 2 * y))


def test_unsound_identities():
    for f in (lambda v: v * 0, lambda v: v - v):
        assert_same(nt.trace(f)(floats(-np.inf, np.nan, 5)), floats(np.nan, np.nan, 0))
    assert nt.trace(lambda v: np.log(np.exp(v)))(np.float32(120)) == np.inf
    assert nt.trace(lambda v: np.log(v**v))(floats(0)) == 0


def test_two_roundings():
    def softmax(v):
        weights = np.exp(v * 0.3 - (v * 0.3).max())
        return weights / weights.sum()

    assert nt.trace(softmax)(a([7e10, 2e10, -5e10], "f4")).tolist() == [1, 0, 0]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_untaken_branch_and_the_rules_at_zero():
    found = gradient(lambda v: np.sum(np.where(v > 2, np.sqrt(v - 2), 3 * v)), floats(1, 6))
    assert found == [3, 0.25]
    assert gradient(lambda v: np.sum(v[0] ** np.arange(3.0)), floats(0)) == [1]
    assert gradient(lambda p: np.sum(floats(0, 1) ** p[0]), floats(2.5)) == [0]
    assert gradient(np.prod, floats(3, 0, 5)) == [0, 15, 0]


def test_second_order():
    part = nt.trace(lambda v: np.sum(v**3))
    first = nt.grad(lambda v: part(v) + np.sum(v * v))
    assert gradient(lambda v: first(v).sum(), floats(1, 2)) == [8, 14]


def test_unused_output():
    part = nt.trace(lambda v: (v * v, 4 * v * v))
    assert gradient(lambda v: part(v)[0].sum(), floats(3, -1)) == [6, -2]


def test_drifting_sum():
    assert abs(nt.trace(np.sum)(np.full(200_000, 0.7, "f4")) - 140_000) < 0.1


def test_near_equivalent_ops():
    def f(small, negative, nan, single):
        return np.cumsum(small), np.cbrt(negative), np.sign(nan[1]), np.argmax(nan), single**5

    found = nt.trace(f)(a([90, 90], "i1"), floats(-27), floats(1, np.nan, 9), np.float32(2))
    expected = a([90, 180]), floats(-3), np.float64("nan"), np.int64(1), np.float32(32)
    assert_same(found, expected)


def test_bad_index():
    f, v = nt.trace(lambda v, i: v[i]), floats(1, 2, 3, 4)
    with pytest.raises(IndexError):
        f(v, a([-1, 4]))
    assert f(v, a([-1, 0])).tolist() == [4, 1]


def test_integer_traps():
    found = nt.trace(lambda x, y: (x % y, x // y))(a([-(2**63), -9, 9]), a([-1, 4, 0]))
    assert_same(found, (a([0, 3, 0]), a([-(2**63), -3, 0])))


# Found by the fuzzer


def test_a_ufunc_takes_its_output_by_position():
    check(lambda v: np.add(v, v, v.astype(float)), floats(1, 2))


@pytest.mark.parametrize("dtype", ["i1", "i4", "i8", "u1", "u4", "u8"])
def test_the_reciprocal_of_an_integer_zero(dtype):
    check(np.reciprocal, a([0, 1, 2], dtype))


def test_multi_dot_whose_overflow_depends_on_its_order():
    small = np.full((2, 2), 100, "i1")
    with pytest.raises(nt.TraceError, match="one dtype"):
        nt.trace(np.linalg.multi_dot)([np.ones((2, 2)), small, small])


def least_eigenvalue(m):
    return np.linalg.eigvalsh(m).min()


def alone(m, v):
    return least_eigenvalue(m) + np.linalg.svdvals(m).max()


def in_a_branch(m, v):
    return least_eigenvalue(m) if v.sum() > 0 else v.sum()


def of_a_loops_constant(m, v):
    total = 0.0
    for _ in range(30):
        total += (np.linalg.eigvalsh(m) + v).min() + np.sin(v).sum()
        v = np.sin(v)
    return total


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("opt_level", [0, 2])
@pytest.mark.parametrize("fn", [alone, in_a_branch, of_a_loops_constant])
def test_an_extreme_of_values_that_round_differently_beside_their_vectors(fn, opt_level):
    rng = np.random.default_rng(0)
    m, v = rng.standard_normal((40, 40)), rng.uniform(0.5, 1, 40)
    direction, step = rng.standard_normal(m.shape), 1e-6
    slope = (fn(m + step * direction, v) - fn(m - step * direction, v)) / (2 * step)
    joint = nt.trace(nt.grad(fn, (0, 1)), opt_level=opt_level)
    split = nt.grad(nt.trace(fn, opt_level=opt_level), (0, 1))
    for way in (joint, split):
        assert np.sum(way(m, v)[0] * direction) == pytest.approx(slope, rel=1e-6)


def test_a_scatter_of_many_terms_is_not_recomputed():
    def binned(v, bins):
        sums = np.zeros(5)
        np.add.at(sums, bins, v)
        return np.sin(sums).sum() + np.sin(v).sum()

    report = nt.inspect(binned, wrt=(0,))(np.ones(100), np.arange(100) % 5)
    assert (5,) in [saved.shape for saved in report.saved]


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("slide", [np.convolve, np.correlate])
@pytest.mark.parametrize("weight", [np.inf, np.nan])
def test_a_weight_that_is_not_finite_does_not_reach_past_the_ends(slide, mode, weight):
    for dynamic in (False, True):
        traced = nt.trace(lambda x, w: slide(x, w, mode), dynamic=dynamic)
        for w in (floats(weight, 1, 2), floats(3, 1, weight), floats(3, 1, 2)):
            assert_same(traced(x := floats(1, 2, 3, 4, 5), w), slide(x, w, mode))


@pytest.mark.parametrize("first", [1, np.nan])
def test_least_squares_of_an_infinity(first):
    sides = a([[first, 2, 1], [3, np.inf, 2], [2, 5, 4], [1, 1, 3]])
    check(lambda m, b: np.linalg.lstsq(m, b)[0], a([[1.0, 2], [3, 1], [1, 1], [2, 7]]), sides)


@pytest.mark.parametrize("backend", ["numpy", "cpu"])
def test_singular_values_of_an_infinity(backend):
    stack = np.random.default_rng(0).standard_normal((2, 3, 3))
    stack[0, 0, 0] = np.inf
    assert_same(nt.trace(np.linalg.svdvals, backend=backend)(stack), np.linalg.svdvals(stack))
    slopes = nt.trace(nt.grad(lambda m: np.linalg.svdvals(m).sum()), backend=backend)(stack)
    u, _, vt = np.linalg.svd(stack[1])
    assert np.isnan(slopes[0, 1:]).all()
    np.testing.assert_allclose(slopes[1], u @ vt, 1e-12)


@pytest.mark.parametrize("mode", ["reflect", "symmetric"])
@pytest.mark.parametrize("size", [1, 2, 3, 4])
def test_a_wide_odd_reflection_has_its_infinities_where_numpy_has(mode, size):
    def padded(x):
        widths = (2, 9), (14, 0), (1, 1), (5, 23)
        return [np.pad(x, (pair, (0, 0)), mode, reflect_type="odd") for pair in widths]

    x = np.where(np.eye(size, size + 1), np.inf, np.arange(size)[:, None] ** 2 / 7)
    with np.errstate(invalid="ignore"):
        np.testing.assert_equal(nt.trace(padded)(x), padded(x))


@pytest.mark.parametrize("n", [2, 3, 5, 6, 11])
def test_a_matrix_power_has_its_infinities_where_numpy_has(n):
    stack = np.random.default_rng(0).standard_normal((40, 2, 2))
    stack[:, 0, 1] = np.inf
    with np.errstate(invalid="ignore"):
        check(lambda m: np.linalg.matrix_power(m, n), stack)


@pytest.mark.parametrize(
    ("subscripts", "shapes", "narrow"),
    [("ij,kj,kl->il", [(3, 3)] * 3, 2), ("ij,jk->k", [(3, 3)] * 2, 1), ("i,i", [(3,), (1,)], 1)],
)
def test_an_optimised_einsum_that_may_overflow_on_the_way_is_refused(subscripts, shapes, narrow):
    arrays = [np.full(shape, 100, "i1" if i < narrow else "f8") for i, shape in enumerate(shapes)]
    check(lambda *x: np.einsum(subscripts, *x), *arrays)
    with pytest.raises(nt.TraceError, match=r"test_traps.py:\d+: .* overflows in einsum"):
        nt.trace(lambda *x: np.einsum(subscripts, *x, optimize=True))(*arrays)


def test_an_optimised_einsum_takes_a_mask():
    check(lambda m, x: np.einsum("ij,jk", m, x, optimize=True), np.eye(3) < 1, np.eye(3) + 2)
