"""Long lists of numbers, as arguments and captured, against the plain function."""

import copy

import numpy as np
import pytest

import nbtrace as nt

P = np.array([0.7, 0.4])


def traced(fn, **options):
    return nt.trace(fn, backend="numpy", **options)


def numbers(kind, seed, n=40):
    rng = np.random.default_rng(seed)
    floats = rng.uniform(0, 3, n)
    return {
        "floats": floats.tolist(),
        "ints": rng.integers(0, 9, n).tolist(),
        "mixed": [x if x > 1 else 1 for x in floats.tolist()],
        "scalars": list(floats),
        "singles": list(floats.astype(np.float32)),
        "lists": rng.random((n, 2)).tolist(),
        "tuples": [tuple(row) for row in rng.random((n, 2)).tolist()],
        "ragged": [[1.0] * 40, floats.tolist()[:3]],
    }[kind]


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, tuple | list):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        rtol = 1e-6 if np.asarray(expected).dtype == np.float32 else 1e-12
        np.testing.assert_allclose(got, expected, rtol=rtol, strict=True)


def whole(p, ts):
    return ts - p[0] * np.exp(-p[1] * np.asarray(ts)) / len(ts), np.array(ts), np.mean(ts[::-1])


def looped(p, ts):
    level = p[1]
    for i, (a, b) in enumerate(zip(ts[1:], ts[:-1], strict=True)):
        level = level * p[0] + a - b * i
    for i in range(len(ts)):
        level += ts[i] * p[0]
    return level


def weak(p, ts):
    return p.astype(np.float32) * ts[0], ts[-1] // 2, sum(ts), max(ts), ts[:2] + ts[3:4], ts


def by_rows(p, rows):
    total = 0
    for x, y in rows:
        total += (p[0] * x - y) ** 2
    return total, np.array(rows) @ p, rows[3][1], np.array([row[0] for row in rows]), rows[0]


FLAT = ["floats", "ints", "mixed", "scalars", "singles"]
CASES = [(fn, kind) for fn in (whole, looped, weak) for kind in FLAT]


@pytest.mark.parametrize(("fn", "kind"), [*CASES, (by_rows, "lists"), (by_rows, "tuples")])
def test_values_and_lengths_may_change(fn, kind):
    data = numbers(kind, 0)
    passed, captured = traced(fn), traced(lambda p: fn(p, data))
    for seed, n in enumerate([40, 40, 40, 40, 40, 41]):
        data[:] = numbers(kind, seed, n)
        assert_same(passed(P, data), fn(P, data))
        assert_same(captured(P), fn(P, data))
    if kind != "mixed" or fn is whole:  # an item that is used alone keeps its type
        assert max(passed.stats.traces, captured.stats.traces) <= 3


@pytest.mark.parametrize(("fn", "kind"), [(whole, "mixed"), (looped, "floats"), (by_rows, "lists")])
def test_the_program_does_not_grow_with_the_list(fn, kind):
    def size(n):
        report = nt.inspect(fn, backend="numpy")(P, numbers(kind, 0, n))
        return len(list(report["traced"].graph.walk()))

    assert size(3000) <= size(100)


def test_a_change_of_type_or_sign_is_seen():
    data = [0.0] * 40
    compiled = traced(fn := lambda: (np.array(data), np.copysign(1, data[5])))
    for item, rest in [(0.0, 0.0), (-0.0, 0.0), (0, 0), (1, 0), (True, 0), (2**63, 0), (0.5, 0)]:
        data[:] = [rest] * 5 + [item] + [rest] * 34
        assert_same(compiled(), fn())


def overwrites(p, ts):
    total = 0
    for t in ts:
        total += t * p[0]
        ts[20] = 5.0
    return total, np.array(ts)


def overwrites_a_row(p, rows):
    rows[1][0] = p[0]
    return np.array(rows)


@pytest.mark.parametrize(
    ("fn", "kind"),
    [(overwrites, "floats"), (overwrites_a_row, "lists"), (lambda p, x: p[0] * x[1][2], "ragged")],
)
def test_writes_reach_the_list(fn, kind):
    compiled = traced(fn)
    for seed in range(3):
        ours = copy.deepcopy(theirs := numbers(kind, seed))
        assert_same(compiled(P, ours), fn(P, theirs))
        assert_same(ours, theirs)


def test_a_write_to_a_row_by_another_name_is_seen():
    def fn(p, rows, first):
        first[0] = p[0]
        return np.array(rows)

    ours = copy.deepcopy(theirs := numbers("lists", 0))
    assert_same(traced(fn)(P, ours, ours[0]), fn(P, theirs, theirs[0]))


def test_python_may_need_the_values():
    compiled = traced(fn := lambda p, ts: (np.unique(ts) * p[0], sorted(ts)[1], np.ones(ts[0] + 1)))
    for seed in range(3):
        assert_same(compiled(P, ts := numbers("ints", seed)), fn(P, ts))


@pytest.mark.parametrize("n", [3, 40])
@pytest.mark.parametrize("wrap", [traced, lambda fn: fn])
def test_the_gradient_by_a_list_is_a_list(wrap, n):
    gradient = wrap(nt.grad(lambda xs: np.sum(np.sin(xs)) + xs[0] ** 2))
    for seed in range(3):
        xs = numbers("floats", seed, n)
        assert_same(gradient(xs), list(np.cos(xs) + 2 * xs[0] * np.eye(n)[0]))


def test_a_long_list_of_counters_traces_once():
    counts = [0] * 40

    @nt.trace
    def step(x):
        for i in range(0, 40, 13):
            counts[i] += 1
        return x * counts[13]

    assert [step(2.0) for _ in range(3)] == [2, 4, 6]
    assert sum(counts) == 12 and step.stats.traces == 1


def test_inspect_finds_the_argument_after_a_long_list():
    report = nt.inspect(lambda ts, p: np.sum(np.array(ts) * p), wrt=1, backend="numpy")
    assert [value.shape for value in report([0.5] * 40, np.ones(40)).saved] == [(40,)]
