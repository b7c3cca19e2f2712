"""Views and writes, on traced arrays and on Tensors, against NumPy."""

import numpy as np
import pytest
from support import CONFIGURATIONS, assert_same, check_forward_mode, check_gradient, normal

import nbtrace as nt

# Each changes v, of shape (6, 8); what it leaves in `r` is compared too.
STATEMENTS = [
    "v[:] = v[::-1]",
    "v[1:] += v[:-1]",
    "v[0, 0] = v[0, 0] * v[2, 1]",
    "v *= v[0]",
    "v[..., ::-3] = np.arange(3)",
    "v[2] = v[None, None, 3] ** 2",
    "r = v[1:4]; r[0] = 7; v[2] *= 3",
    "r = v.T[2:][::2, None]; r += v[0, 0]; v[0] = -v[0]",
    "r = v[0, 1]; v[0] = 0",
    "r = v[1].reshape(2, 4); r[1] = r[0] * r[1]",
    "r = (v * v).reshape(-1); r[::5] = 1",
    "r = v.copy(); r.fill(2); v[1] = r[1] * v[0]",
    "r = np.broadcast_to(v[0], (2, 8)); v[0] = v[1] * v[2]; r = r + 0",
    "v[v > 0] = 0.5",
    "v[[0, 2, 0]] = v[3:] * 2",
    "v[np.eye(6, 8, dtype=bool)] *= v[0, :6]",
    "v[i] = v[:4] ** 2",
    "v[i, i] = v[0, :4]",
    "v[1:, i[:, None], None] = v[:5, :4, None, None]",
    "v[i[0]] = v[i[1]] * v[0]",
    "v[i[0], 2:] *= v[i[1], :6]",
    "r = v[i[2]]; r[i[0]] = 5; r += v[0]",
    "v[i] += v[2:]",
    "v[np.tile(i, 9), np.arange(36) % 3] = v[:, :6].ravel() ** 2",
    "v[v[:, 0] > 0] = v[1]",
    "v[2:, v[0] > 0] = -v[2:, :1]",
    "r = v[::-1].T[1:][:, ::2]; r[i[1:], 1] = v[0, :3]; r[1:] = r[:-1] * 2",
    "np.add.at(v.T, i, v[:4, :6] ** 2)",
    "np.multiply(v[::-1], v, out=v)",
    "np.exp(v[0], out=v[1], where=v[2] > 0)",
    "r = np.split(v, 2, 1)[1]; r *= v[:, :4]; v.sort(0)",
    "np.fill_diagonal(v[1:], v[0])",
    "v[0], v[1] = v[1].copy(), v[0].copy()",
    "v[0, :2] = [v[1, 1], 3]",
    "r = np.diff(v.conj(), 0); r[0] = r[1] ** 2",
    "r = np.linalg.matrix_power(v[:, :6], 1); r[0] = r[1] ** 2",
    "v.flat[::9] = v[0, :2] ** 2; r = np.nan_to_num(v, copy=False); r *= 2",
]


def function(statement):
    namespace = {"np": np}
    indices = "i = (v[0, :4] * 0).astype(int) + [4, -1, 0, 4]"  # not known while tracing
    exec(f"def f(v):\n r = v[0, 0] * 0\n {indices}\n {statement}\n return r * 1, v * 1", namespace)
    return namespace["f"]


@pytest.mark.interpreted
@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("statement", STATEMENTS)
def test_arguments_tensors_and_gradients(statement):
    f, changed = function(statement), normal(6, 8)
    expected = f(changed)
    for options in [*CONFIGURATIONS, {"dynamic": True}]:
        for v in (normal(6, 8), np.asfortranarray(normal(6, 8))):
            assert_same((nt.trace(f, **options)(v), v), (expected, changed))
    for run in (f, nt.trace(f)):
        t = nt.tensor(normal(6, 8))
        got = [x.numpy() for x in (*run(t), t)]
        assert_same(got, [np.asarray(x) for x in (*expected, changed)])
    check_gradient(lambda v: sum(np.sum(np.sin(x)) for x in f(v + 0)), normal(6, 8), order=2)
    check_forward_mode(lambda v: f(v + 0), [normal(6, 8)])
    stack = normal(2, 6, 8)
    expected = tuple(map(np.stack, zip(*(f(v + 0) for v in stack), strict=True)))
    assert_same(nt.trace(nt.vmap(lambda v: f(v + 0)))(stack), expected)


def test_write_then_gradient():
    def f(v):
        t = v + 1
        t[0] = t[0] * t[2]
        return t.sum()

    assert_same(nt.trace(nt.grad(f))(np.array([1.0, 2, 3])), np.array([4.0, 1, 3]))


def test_aliased_arguments():
    @nt.trace
    def f(a, b):
        a += 1
        return a * b

    x, y = np.ones(4), np.ones(4)
    assert_same((f(x, y), f(y, y), f(x, y)), (np.full(4, 2.0), np.full(4, 4.0), np.full(4, 6.0)))
    t = nt.tensor(np.ones(5))
    for a, b in [(x, x[::-1]), (t[1:], t[:-1])]:
        with pytest.raises(nt.TraceError, match="shares memory"):
            f(a, b)


def test_writes_that_numpy_refuses():
    frozen = np.ones((6, 8))
    frozen.flags.writeable = False
    for statement, v, error in [
        ("v[0] = 1", frozen, ValueError),
        ("np.broadcast_to(v, v.shape)[0] = 1", normal(6, 8), ValueError),
        ("v[0] = v", normal(6, 8), ValueError),
        ("v += 0.5", np.ones((6, 8), int), TypeError),
    ]:
        with pytest.raises(error):
            nt.trace(function(statement))(v)


@pytest.mark.interpreted
@pytest.mark.parametrize("flat", ["t.reshape(-1)", "t.ravel()", "t.reshape(4, 12)", "t.T.ravel()"])
@pytest.mark.parametrize(
    "made",
    [
        *("v", "v * 1", "v.T", "v.T * 1", "v.copy()", "v.T.copy()", "v.copy('F')", "v.copy('K')"),
        *("v[::-1] + v", "v[:, [*range(8)]]", "v.T.astype('f4')", "np.zeros_like(v)", "v[::-1]"),
        *("np.cumsum(v, 0)", "v @ np.eye(8)", "np.where(v > 0, v, 0).T", "np.array(v)"),
        *("np.concatenate([v[:3], v[3:]])", "np.ones((6, 8), order='F') * v", "np.asarray(v)"),
        *(
            "np.ascontiguousarray(v)",
            "np.asarray(v, order='F')",
            "np.full((6, 8), v[0, 0], order='F')",
        ),
    ],
)
def test_the_layout_decides_whether_a_reshape_is_a_view(made, flat):
    space = {"np": np, "__name__": "written"}
    lines = f"t = {made}; r = {flat}; r[1] = 7; t[2, 2] = 9; return t, r, v"
    exec(f"def f(v): {lines}", space)
    compiled = nt.trace(space["f"])
    for lay in (np.array, np.asfortranarray, lambda v: np.repeat(v, 2, 1)[:, ::2]):
        assert_same(compiled(lay(normal(6, 8))), space["f"](lay(normal(6, 8))))


def test_a_mask_takes_as_many_values_as_it_has_true_elements():
    @nt.trace
    def f(v, values):
        v[v > 0] = values

    v = np.array([1.0, -2, 3])
    with pytest.raises(ValueError, match="number of values"):
        f(v, np.ones(3))
    f(v, np.array([7.0, 8]))
    assert_same(v, np.array([7.0, -2, 8]))


def test_a_write_at_a_bad_index_changes_nothing():
    @nt.trace
    def f(v, i):
        v[i] = 9

    v = np.zeros(4)
    with pytest.raises(IndexError, match=r"test_writes.py:\d+"):
        f(v, np.array([0, 4]))
    assert_same(v, np.zeros(4))


def recurrence(i, a):
    a[i] = np.sin(a[i - 1] * a[i])
    return a


def guarded(i, a):
    return nt.cond(a[i] > 0, lambda a: recurrence(i, a), lambda a: a, a)


def in_pairs(i, a):
    return nt.fori_loop(0, 2, lambda j, a: recurrence(i - j, a), a)


def reading_in_a_branch(i, a):
    a[i] = nt.cond(a[i] > 0, lambda: a[i - 1] * a[i], lambda: np.sin(a[0]))
    return a


def reading_in_a_loop(i, a):
    a[i] = nt.fori_loop(0, 3, lambda j, total: np.sin(total + a[i - j]), 0.0)
    return a


def in_columns(i, a):
    a[:, i] = np.sin(a[:, i - 1])
    return a


def elements_touched(node):
    """How many loads and stores a step of a loop makes, from the extents in its loop IR."""
    inner = sum(elements_touched(n) for region in node.regions for n in region.nodes)
    own = node.op.name in ("load", "store", "accumulate")
    extent = node.attrs.get("extent", 1)
    return own + inner * (extent if isinstance(extent, int) else 1)  # a branch runs once at most


@pytest.mark.parametrize(
    "body", [recurrence, guarded, in_pairs, reading_in_a_branch, reading_in_a_loop, in_columns]
)
def test_one_element_writes_in_a_loop_cost_a_constant_each_in_both_directions(body):
    def loss(x):
        start = np.stack([x, x * x]) if body is in_columns else x
        return np.sum(nt.fori_loop(2, len(x), body, start) ** 2)

    check_gradient(loss, normal(40))

    def cost(size):
        report = nt.inspect(nt.value_and_grad(loss), dynamic=False)(normal(size))
        return sum(map(elements_touched, report["lower"].graph.nodes))

    assert cost(1000) < 11 * cost(100)


def test_a_gradient_that_goes_to_the_same_element_of_two_arrays_costs_a_constant():
    def loss(x):
        a, b = x.copy(), x * 2
        for i in range(2, len(x)):
            b[i] = np.sin(a[i - 1] + b[i - 1]) * (a[i - 2] + b[i - 2])
            a, b = b, a
        return np.sum(a * b)

    check_gradient(loss, normal(40) / 4)

    def cost(size):
        report = nt.inspect(nt.grad(loss), dynamic=False)(normal(size))
        return sum(map(elements_touched, report["lower"].graph.nodes))

    assert cost(1000) < 11 * cost(100)


def test_a_write_to_what_broadcast_arrays_repeats_is_refused_and_falls_back():
    def fn(x, y):
        np.broadcast_arrays(x, y)[0][0] = 7
        return x + 0

    with pytest.raises(nt.TraceError, match="broadcast_arrays has repeated"):
        nt.trace(fn)(np.ones(3), np.ones((2, 3)))
    with pytest.warns() as caught:
        assert nt.partial_trace(fn)(np.ones(3), np.ones((2, 3))).tolist() == [7, 7, 7]
    assert nt.FallbackWarning in [warning.category for warning in caught]


def test_two_mappings_of_one_file_share_memory(tmp_path):
    def shift(a, b):
        a[1:] = b[:-1] + 1

    written = np.memmap(tmp_path / "data", "f8", "w+", shape=200)
    written[:] = np.arange(200) * 10
    read, traced = np.memmap(tmp_path / "data", "f8", "r", offset=400), nt.trace(shift)
    traced(written[:50], read[:50])
    assert_same(np.array(written[1:50]), np.arange(50, 99) * 10.0 + 1)
    with pytest.raises(nt.TraceError, match="shares memory"):
        traced(written[50:100], read[:50])
