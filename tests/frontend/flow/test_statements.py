"""Converted statements against Python's own, on inputs that take each path."""

import collections
import dataclasses
import functools
import importlib.util
import itertools
import logging
import math
import traceback
import types

import numba
import numpy as np
import pytest
from scipy import interpolate, signal
from support import assert_same, check_gradient, normal, outcome_of, run_python

import nbtrace as nt

INPUTS = [normal(24), -normal(24), abs(normal(24, seed=1)), -abs(normal(24, seed=2))]
CASES, REFUSED = [], []


DECIDED = []


def case(function):
    CASES.append(function)
    return function


def decided(function):
    DECIDED.append(function)
    return function


def refused(message):
    return lambda function: REFUSED.append((function, message)) or function


@case
def early_returns(x):
    if x[0] > 0 and not x[1] > 0:
        return x * 2, 1.5
    if -1 < x[2] < 0.1 or x[3] > 1:
        y = np.sqrt(abs(x))
        if y[0] > 1:
            return y, y[1]
    return (x if x[4] > 0 else -x), x[5] or x[6]


@case
def jumps_in_nested_loops(x):
    total = 0
    for i in range(len(x)):
        if x[i] < -1:
            continue
        for j in range(i, 0, -2):
            if x[j] > 1.2:
                break
            total += x[i] * x[j]
        else:
            total *= 0.9
        if total > 9:
            found = x[i]
            break
    else:
        found = -x[0]
    return total + found


@case
def undefined_where_not_taken(x):
    y = np.zeros(24)
    for i in range(24):
        if x[i] > 0:
            y[i] += math.log(x[i]) + math.sqrt(x[i])
        elif i + 30 < len(x):
            y[i] = x[i + 30]
    return y


@case
def dependent_steps_are_not_widened(x):
    a, b, c, d = x.copy(), x.copy(), x.copy(), np.outer(x, x)
    for i in range(1, 24):
        a[i] = a[i - 1] * x[i]
    for i in range(23):
        b[i + 1] += np.sin(b[3])
    for i in range(24):
        c[i] = c[23 - i] * 2
    for i in range(24):
        for j in range(24):
            d[i, j] = d[j, i] / 2
    return a, b, c, d


@case
def slices_that_follow_the_index(x):
    y = np.zeros(24)
    for i in range(24):
        y[i] = x[i - 3 : i].sum() + x[i : i + 5].max() + x[i::-2].mean() + x[-i] + x[i // 2]
    return y


@case
def closures_and_containers(x):
    state, pair, calls = {"total": 0.0}, [1.0, x[0]], 0

    def add(term):
        nonlocal calls
        calls += 1
        state["total"] += term / calls

    for value in x:
        if value > 0:
            add(value * pair[0])
            pair[0], pair[1] = pair[1], value
    return state["total"], pair[0] + pair[1], calls * x[0]


@case
def lists_of_rows(x):
    rows, scalars = [x[:2]], []
    for value in x:
        rows.append(rows[-1] * value + 1)
        scalars += [value, value * 2]
    joined = np.stack(rows, 1), np.concatenate(rows), np.vstack(rows), np.hstack(scalars)
    return joined, len(scalars) * rows[7], sum(scalars), max(scalars), np.convolve(scalars, [1, 2])


@case
def a_count_that_is_a_value(x):
    total = x[0]
    for i in range((x > 0).sum(), len(x), 2):
        total = total * x[i] + 1
    return total


@case
def constants_stay_constants(x):
    sizes = np.zeros(30, int)
    for i in range(30):
        sizes[i] = i % 3
    phases = np.exp(1j * np.linspace(0, 1, sizes[:9].sum()))
    return x[: len(phases)] * phases.real


@case
def views_see_writes_in_loops_and_branches(x):
    a = np.zeros((3, 24))
    row, alias = a[1], a
    for i in range(24):
        if x[i] > 0:
            row[i] = x[i] + a[1, i - 1]
        alias[2][i] = row[i] ** 2
    return a, row * 1


@case
def handlers_and_contexts(x):
    for i in range(24):
        try:
            with np.errstate(all="ignore"):
                if x[i] > 1:
                    return x[i] * 2
        except KeyError:
            factor = 9
        else:
            factor = 0.5
        finally:
            x = x * 1.01
        x = x + factor / 9
    return x[0]


@case
def a_while_on_constants_grows_a_list(x):
    time, y, path = 0, x[0], []
    while time < 9.95:
        y -= 0.1 * np.sin(y)
        time += 0.1
        path.append(y)
    return np.array(path)


@case
def comprehensions_and_series(x):
    factorial, series = 1, 0
    for k in range(1, 24):
        factorial *= k
        series += x[k] ** k / factorial
    halves = sum(value * 2**-k for k, value in enumerate(x))
    return series, halves, np.array([max(value, 0) * x[0] for value in x])


class Vector:
    def __init__(self, x, y):
        self.x, self.y = x, y

    @property
    def length(self):
        return math.hypot(self.x, self.y)

    def __mul__(self, angle):
        return Vector(self.x * math.cos(angle), self.y * math.sin(angle))

    def __getitem__(self, i):
        return math.exp(self.y if i else self.x)


HUBER = numba.vectorize(["f8(f8, f8)"])(lambda r, c: r * r if abs(r) < c else c * abs(r))


@case
def properties_operators_and_vectorised_functions(x):
    turned, square = Vector(x[0], x[1]) * x[2], np.outer(x, x)
    square[np.diag_indices_from(square)] += 1
    rectified = np.vectorize(lambda t: t * x[0] if t > 0 else 0.0)(np.linspace(-1, 1, 4))
    return turned.length + turned[1], HUBER(x, 0.5), rectified, square


@case
def a_step_writes_several_neighbours(x):
    y, z = x * 1, x * 1
    for i in range(1, 22):
        y[i + 1] += y[i] / 2
        y[i + 2] -= y[i - 1] / 3
        y[i] *= 0.9
        z[i + 1] = z[i] / 2 + x[i]
        z[22 - i] -= z[i] / 4  # which is the same place once
    return y, z


@case
def entries_that_a_loop_makes(x):
    class Tally:
        hits, last = 0, 0.0

    sums, counts, tally, groups = {}, collections.defaultdict(float), Tally(), {}
    for i in range(24):
        sums["all"] = sums.get("all", 1) + x[i]
        counts["squares"] += x[i] ** 2
        groups.setdefault("halves", []).append(x[i] / 2)
        tally.peak = max(getattr(tally, "peak", -9.0), x[i])
        if x[i] > 0:
            tally.hits += 1
            Tally.last = x[i]
    return sums, counts["squares"], np.array(groups["halves"]), tally.hits + tally.peak + Tally.last


@case
def state_in_functions(x):
    def remember(value, into=[0.0]):  # noqa: B006
        into[0] += value
        remember.calls += 1
        return into[0]

    remember.calls, total = 0, [x[0]]
    add = functools.partial(remember, into=total)
    for i in range(24):
        last = remember(x[i]) + add(x[i] ** 2)
    return last, total[0], remember.calls * x[0]


@case
def identities_and_types(x):
    found, total = False, x[0]
    for i in range(24):
        if x[i] > 1:
            found = True
        if found is True and type(i) is int:
            total += x[i]
    return total * (2 if found is not False and type(x) is np.ndarray else 3)


@dataclasses.dataclass
class Body:
    place: float
    speed: float


@case
def containers_that_are_chosen_and_swapped(x):
    slow, fast = {"rate": x[0] / 9}, {"rate": x[1] / 5}
    chosen = slow if x[2] > 0 else fast
    start = body = Body(x[3], x[4])
    old, new = [x[5], x[6]], [x[7], x[8]]
    for i in range(24):
        body = Body(body.place + chosen["rate"] * body.speed, body.speed - body.place / 9)
        new[0], new[1] = old[1] + x[i], old[0] / 2
        old, new = new, old
    body.place += start.place
    old[0] += 1
    return body, old, new


@dataclasses.dataclass
class Tank:
    gain: float
    levels: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(3))

    def __post_init__(self):
        self.outflow = np.ones(3) * 2 if self.gain > 0 else np.zeros(3)


@case
def arrays_in_the_standard_librarys_objects(x):
    u, rows, tank = np.ones(3), [np.zeros(2), np.zeros(2)], Tank(x[0])
    model, force = types.SimpleNamespace(u=u), functools.partial(np.dot, u)
    twin = dataclasses.replace(tank, gain=x[1])
    for i in range(24):
        u += 0.1 * x[i] * model.u + 0.01 * force(x[:3])
        tank.levels[i % 3] += x[i]
    for row in itertools.chain(rows):
        row += x[2]
    return u, rows, twin.levels * twin.outflow


@case
def the_first_step_changes_the_order_of_keys(x):
    state = {"well": x[0], "ill": x[1]}
    for i in range(24):
        state = {"ill": state["ill"] + x[i], "well": state["well"] / 2}
    return np.array(list(state.values()))


@pytest.mark.sampled(one_in=2)
@pytest.mark.interpreted
@pytest.mark.parametrize("function", CASES)
def test_every_path_in_one_program(function, caplog):
    compiled = nt.trace(function)
    with caplog.at_level(logging.INFO, "nbtrace"):
        for x in INPUTS:
            got, expected = (
                nt.core.pytree.tree_map(np.asarray, f(x)) for f in (compiled, function)
            )
            assert_same(got, expected)
    assert compiled.stats.traces == 1 and "unrolled" not in caplog.text

    def loss(x):
        return sum(np.sum(np.sin(y)) for y in nt.core.pytree.flatten(function(x))[0])

    check_gradient(loss, INPUTS[0])
    expected = np.stack([nt.grad(loss)(x) for x in INPUTS])
    assert_same(nt.trace(nt.vmap(nt.grad(loss)))(np.stack(INPUTS)), expected)


def test_independent_steps_leave_no_loop():
    def f(a, x):
        y, total = np.empty(len(x)), 0
        for i in range(len(x)):
            y[i] = 0
            for j in range(len(x)):
                y[i] += a[i][j] * x[j] if x[j] > 0 else 0
            total += x[i] ** 2
        return total + np.sum(np.sin(y))

    def g(a, x):
        b = a.copy()
        for i in range(len(x)):
            for j in range(len(x)):
                if x[j] > 0:
                    b[i, j] *= x[i] * x[j]
        return np.sum(np.sin(b))

    for function in (f, g):
        check_gradient(function, normal(20, 20), normal(20))
    graph = nt.inspect(nt.grad(g))(normal(20, 20), normal(20))["traced"].graph
    assert not any(node.regions for node in graph.nodes)


@decided
def shapes_differ_between_branches(x):
    y = x[:3]
    if x[1] > 0:
        y = x[:4]
    return y.sum()


@decided
def an_array_grows(x):
    for _ in range(600):
        x = np.append(x, x[-1] / 2)
    return x.sum()


@decided
def assigned_on_one_path(x):
    if x[0] != 0:
        y = x * x
    return y.sum() if y is not None else 0


@decided
def a_list_grows_in_a_branch(x):
    kept = []
    for value in x:
        if value > 0:
            kept.append(value)
    return sum(kept)


@decided
def a_yield_under_a_condition(x):
    def positive():
        for value in x:
            if value > 0:
                yield value

    return sum(positive())


@decided
def a_try_around_a_branch_that_fails(x):
    try:
        return x.absent if x[0] > 9 else x[1] ** 2
    except AttributeError:
        return x[2]


@decided
def a_write_through_a_possible_alias(x):
    a, b = x * 1, x * 2
    chosen = a if x[0] > 0 else b
    chosen[0] = 0
    return np.sum(a * b)


@refused("appends an array")
def an_item_is_written_later(x):
    rows, y = [], x * 1
    for _ in range(600):
        y *= 0.999
        rows.append(y)
    return np.sum(np.array(rows))


@refused("appends an array")
def an_item_is_written_after_a_swap(x):
    a, b, rows = x * 1, x * 1, []
    for _ in range(1040):  # two steps make a round, and 512 rounds may unroll
        b[:] = a * 0.999
        a, b = b, a
        rows.append(a)
    return np.sum(np.array(rows))


@refused("changes in each step")
def text_is_made_of_the_index(x):
    total = 0
    for i in range(600):
        total += {"7": 2.0}.get(f"{i}", 1.0) * x[0]
    return total


@refused("appends objects")
def objects_are_appended(x):
    vectors = []
    for i in range(600):
        vectors.append(Vector(x[0] * i, 1))
    return vectors[5].length


@refused("outgrows 64 bits")
def an_int_outgrows_a_word(x):
    state, total = 1, 0
    for _ in range(600):
        state *= 3
        total += x[state % 24]
    return total


@decided
def an_iterator_advances_in_a_branch(x):
    weights, total = iter([1, 2, 3]), x[0]
    if x[1] > 0:
        total = total + next(weights)
    return total * next(weights)


@decided
def a_chosen_list_is_written(x):
    a, b = [x[0], x[1]], [x[2], x[3]]
    chosen = a if x[4] > 0 else b
    chosen[0] = 5.0
    return a[0] * b[0]


@decided
def the_best_list_is_written_later(x):
    current, best = [x[0]], [x[1]]
    for i in range(24):
        current[0] = current[0] + x[i]
        if current[0] > best[0]:
            best = current
    return best[0]


@decided
def a_key_is_there_on_one_path(x):
    seen = {}
    if x[0] > 0:
        seen["positive"] = x[0]
    return x[1] * ("positive" in seen)


@decided
def bytes_change_in_a_branch(x):
    flags = bytearray(1)
    if x[0] > 9:
        flags[0] = 1
    return x[1] * (1 + flags[0])


@decided
def an_iterator_is_resumed(x):
    values = iter(x)
    for value in zip(values, range(9), strict=False):
        if value[0] > 0:
            break
    return next(values) * 2


@decided
def a_branch_moves_a_key(x):
    parts = {"a": x[0], "b": x[1]}
    if x[2] > 0:
        parts["a"] = parts.pop("a") * 2
    return next(iter(parts.values()))


@decided
def branches_add_keys_in_different_orders(x):
    parts = {}
    if x[2] > 0:
        parts["a"], parts["b"] = x[0], x[1]
    else:
        parts["b"], parts["a"] = x[3], x[4]
    return next(iter(parts.values()))


@decided
def a_key_of_one_path_is_asked_for(x):
    seen = {}
    if x[0] > 0:
        seen["positive"] = x[1]
    return seen.get("positive", x[2])


@decided
def a_default_changes_after_a_branch(x):
    class Model:
        rate = 2.0

    model = Model()
    if x[0] > 9:
        model.rate = x[1]
    Model.rate = 5.0
    return model.rate * x[2]


@decided
def a_chosen_list_is_recognised(x):
    a, b = [x[0]], [x[1]]
    return x[2] * (2 if (a if x[3] > 0 else b) is a else 3)


@decided
def a_chosen_array_is_recognised(x):
    a, b = x * 2, x * 3
    return x[2] * (2 if (a if x[3] > 0 else b) is a else 3)


@pytest.mark.sampled(one_in=2)
@pytest.mark.interpreted
@pytest.mark.parametrize(("function", "message"), REFUSED)
def test_what_cannot_compile_says_why_and_falls_back(function, message):
    with pytest.raises(nt.TraceError, match=rf"test_statements.py:\d+: .*{message}.*\n.+"):
        nt.trace(function)(INPUTS[0])
    nt.check_grads(function, [INPUTS[0]])
    with pytest.warns(nt.FallbackWarning):
        got = nt.partial_trace(nt.value_and_grad(function))(INPUTS[0])
    np.testing.assert_allclose(got[0], function(INPUTS[0]))
    assert_same(got[1], nt.grad(function)(INPUTS[0]))
    t = nt.tensor(INPUTS[0])
    with nt.GradManager().attach(t) as gm, pytest.warns(nt.FallbackWarning):
        gm.backward(nt.partial_trace(function)(t))
    assert_same(t.grad.numpy(), got[1])


@pytest.mark.sampled(one_in=2)
@pytest.mark.interpreted
@pytest.mark.filterwarnings("error::nbtrace.FallbackWarning")
@pytest.mark.parametrize("function", DECIDED)
def test_what_no_one_graph_can_hold_has_a_variant_for_each_path(function):
    def loss(x):
        return function(x) + x[0]

    compiled = nt.trace(nt.value_and_grad(loss))
    for x in INPUTS:
        if (expected := outcome_of(loss, x)) is UnboundLocalError:
            assert issubclass(outcome_of(compiled, x), NameError)
        else:
            assert_same(compiled(x), (expected, nt.grad(loss)(x)))
    nt.check_grads(loss, [INPUTS[0]])


def one_list_is_appended_again_and_again(x):
    state, history = [x[0]], []
    for i in range(24):
        state[0] = state[0] + x[i]
        history.append(state)
    return history[3][0]


def two_names_meet_in_a_loop(x):
    a, b = [x[0]], [x[1]]
    for i in range(24):
        a[0] = a[0] + b[0] * x[i]
        a = b = [a[0] / 2]
    a[0] = x[2]
    return b[0]


def an_outer_iterator_is_drained(x):
    pairs, step, total = zip(x, -x, strict=True), iter(x).__next__, 0
    for _ in range(20):
        total += sum(a * b for a, b in pairs) + step()
    return total


def a_library_writes_to_what_it_keeps(x):
    weights = np.zeros(24)
    for weight in np.nditer(weights, op_flags=["readwrite"]):
        weight[...] = 2
    return weights @ x


def a_library_reads_what_it_keeps(x):
    heights = np.ones(2)
    curve = interpolate.BSpline(np.arange(3.0), heights, 0)
    heights[0] = 5
    return curve(0.5) * x


@pytest.mark.parametrize(
    "function",
    [
        one_list_is_appended_again_and_again,
        two_names_meet_in_a_loop,
        an_outer_iterator_is_drained,
        a_library_writes_to_what_it_keeps,
        a_library_reads_what_it_keeps,
    ],
)
def test_code_that_depends_on_identity_is_traced_literally(function):
    assert_same(nt.trace(function)(INPUTS[0]), function(INPUTS[0]))


def test_foreign_code_is_named():
    with pytest.raises(nt.TraceError, match=r"test_statements.py:\d+: .+medfilt.+is foreign code"):
        nt.grad(lambda x: signal.medfilt(x).sum())(INPUTS[0])


def test_a_tensor_in_a_scalars_place_is_replaced_by_an_in_place_operator():
    def f(p):
        x = old = p[0] * 1
        x += p[1]
        return x * old

    for run in (f, nt.trace(f)):
        assert run(nt.tensor([0.25, 0.5])).item() == f(np.array([0.25, 0.5]))
    weight = same = nt.tensor(1.0)
    weight += 1
    assert same.item() == 2


def test_a_print_in_a_long_loop_does_not_keep_it_from_compiling(capsys):
    def f(x):
        for i in range(1000):
            print(f"step {i}")
            x = x / 2 + 1
        return x

    assert nt.trace(f)(np.float64(0)) == 2 and capsys.readouterr().out.count("step") == 1000


class Diverged(Exception):
    def __init__(self, step, size):
        super().__init__(f"diverged at step {step}: {size:.1f}")
        self.size = size


@pytest.mark.parametrize("backend", ["cpu", "numpy"])
def test_the_users_exceptions_are_raised_with_that_calls_values(backend):
    def f(x):
        assert x[0] != 0, "a zero"
        for step in range(40):
            x = x * x[0]
            if x[1] > 100:
                raise Diverged(step, x[1])
        return math.acos(x[2])

    compiled = nt.trace(f, backend=backend)
    for x in ([0, 1, 0], [1, 200, 0], [1.5, 3, 0], [1, 1, 2]):
        with pytest.raises((AssertionError, Diverged, ValueError)) as expected:
            f(np.array(x, float))
        with pytest.raises(expected.type) as got:
            compiled(np.array(x, float))
        message = str(expected.value).splitlines()[0]
        is_reworded = message.startswith("expected a number")  # by Python 3.14
        assert ("math domain error" if is_reworded else message) in str(got.value)
        assert vars(expected.value).items() <= vars(got.value).items()
    assert compiled(np.array([1.0, 1, 1])) == 0 and compiled.stats.traces == 1


def test_a_traceback_shows_the_users_lines_and_names():
    def f(x):
        for _ in range(1000):
            if x[0] > 0:
                x = x @ np.ones(7)
        return x

    with pytest.raises(ValueError, match="not aligned") as error:
        nt.trace(f)(np.ones(3))
    own = [frame for frame in traceback.extract_tb(error.tb) if frame.filename == __file__]
    assert (own[-1].name, own[-1].line) == ("f", "x = x @ np.ones(7)")


def test_outside_state_changes_in_loops_and_branches():
    class Meter:
        total, peaks = 0.0, np.zeros(24)

        def read(self, x):
            for i, value in enumerate(x):
                if value > 0:
                    self.total += value
                    self.peaks[i] = max(self.peaks[i], value)

    plain, compiled, read = Meter(), Meter(), nt.trace(Meter.read)
    plain.peaks, compiled.peaks = np.zeros(24), np.zeros(24)
    for x in INPUTS:
        plain.read(x)
        read(compiled, x)
    assert_same((compiled.total, compiled.peaks), (plain.total, plain.peaks))


class Search:
    def __init__(self, place):
        self.least, self.place, self.log = np.inf, place, []

    def loss(self, x):
        if (x @ x) < self.least:
            self.least, self.place = x @ x, x.copy()
        return x @ x

    def logged(self, x):
        self.log.append(math.sqrt(value := self.loss(x)))
        self.head = x[:2]
        return value


def test_a_store_in_a_branch_leaves_the_old_array_where_it_is_not_taken():
    plain, own = Search(np.zeros(24)), Search(np.zeros(24))
    loss = nt.trace(nt.value_and_grad(own.loss))
    for scale in (2, 3, 1, 4):
        before = own.place, plain.place
        assert_same(loss(INPUTS[0] * scale)[0], plain.loss(INPUTS[0] * scale))
        assert_same((own.least, own.place), (plain.least, plain.place))
        assert (own.place is before[0]) == (plain.place is before[1])

    def keeps_its_argument(x):
        if x[0] > 0:
            own.place = x

    nt.trace(keeps_its_argument)(positive := abs(INPUTS[0]))
    assert own.place is positive


@pytest.mark.parametrize("derivative", [nt.grad, nt.hessian, nt.jacobian])
def test_an_eager_derivative_stores_plain_values(derivative):
    plain, own = Search(None), Search(None)
    for scale in (2, 3, 1):
        derivative(own.logged)(INPUTS[0][:3] * scale)
        plain.logged(INPUTS[0][:3] * scale)
        assert_same(vars(own), vars(plain))


def test_an_eager_gradient_leaves_plain_arrays_outside():
    cache = {}

    def f(x):
        return np.sum(cache.setdefault("weights", np.arange(3.0) * 2) * x)

    assert_same([nt.grad(f)(np.ones(3)) for _ in range(2)], [np.array([0.0, 2, 4])] * 2)
    assert type(cache["weights"]) is np.ndarray


def test_an_int_that_changes_counts_a_loop_at_run_time():
    @nt.trace
    @nt.grad
    def f(rate, steps):
        y = 1.0
        for _ in range(steps):
            y *= rate
        return y

    for steps in range(50):
        assert f(1.01, steps) == pytest.approx(steps * 1.01 ** (steps - 1))
    assert f.stats.compiles == 2


def test_a_memory_budget_cuts_an_indexed_loop_into_segments():
    def f(x):
        y = x
        for i in range(100):
            y = np.sin(y * x[i])
        return y.sum()

    x = normal(100) + 1
    assert_same(nt.grad(nt.trace(f, memory_budget=20_000))(x), nt.grad(f)(x))


def test_numba_runs_its_own_code_on_constants_and_gives_nan_outside_a_domain():
    root = numba.njit(lambda x: math.sqrt(x))
    assert np.isnan(nt.trace(lambda x: root(x) + root(4.0))(np.float64(-1)))
    assert len(root.signatures) == 1


def test_an_edited_file_is_not_compiled_in_place_of_the_running_code(tmp_path):
    path = tmp_path / "model.py"
    path.write_text("def f(x):\n    return x * 2 if x > 0 else x\n")
    spec = importlib.util.spec_from_file_location("model", path)
    spec.loader.exec_module(model := importlib.util.module_from_spec(spec))
    path.write_text("def f(x):\n    return x * 3 if x > 0 else x\n")
    assert nt.grad(model.f)(np.float64(1)) == 2
    assert nt.trace(model.f)(np.float64(1)) == 2


def test_a_notebooks_cell():
    source = """
        import linecache, numpy as np, nbtrace as nt
        cell = "def f(x):\\n    while x < 9:\\n        x = x * 2\\n    return x\\n"
        linecache.cache["<cell 1>"] = len(cell), None, cell.splitlines(True), "<cell 1>"
        exec(compile(cell, "<cell 1>", "exec"))
        print(nt.trace(nt.grad(f))(np.float64(1)))
    """
    assert run_python(source) == "16.0"


def test_an_eager_gradient_that_stores_nothing_does_not_search_the_heap(monkeypatch):
    def loss(x):
        return sum([x[i] * x[i] for i in range(3) if i])

    monkeypatch.delattr("gc.get_referrers")
    assert nt.grad(loss)(np.ones(3)).tolist() == [0, 2, 2]
