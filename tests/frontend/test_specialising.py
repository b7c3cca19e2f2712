"""Where Python itself needs a value, it gets this call's, and a check chooses the variant."""

import numpy as np
import pytest
from frontend.late_cases import INPUTS
from support import assert_same, normal

import nbtrace as nt

pytestmark = [pytest.mark.filterwarnings("error::nbtrace.FallbackWarning"), pytest.mark.interpreted]

CASES = []


def case(function):
    return CASES.append(function) or function


class Linear:
    def __call__(self, x):
        return 2 * x


class Cubic:
    def __call__(self, x):
        return x**3


@case
def an_object_is_chosen(x):
    model = Linear() if x[0] > 0 else Cubic()
    return model(x).sum()


@case
def none_or_an_array(x):
    offset = x * 2 if x[1] > 0 else None
    return (x if offset is None else x * offset).sum()


@case
def a_function_at_an_index(x):
    return [np.sin, np.cos, np.tanh][np.argmax(x[:3])](x).sum()


def bisected(low, high, x):
    if high - low < 0.3:
        return low * high
    middle = (low + high) / 2
    return bisected(low, middle, x) if middle**3 > x else bisected(middle, high, x) + x


@case
def recursion_that_values_end(x):
    return bisected(x[0] - 2, x[0] + 2, x[1])


@case
def a_dict_by_label(x):
    labels = (np.arange(24) * 7 % 5) * (1 + np.argmax(x) % 2)
    return sum(effect**2 for effect in [x[labels == k].mean() for k in np.unique(labels)])


@case
def pieces_of_different_sizes(x):
    signs, pieces = (x > 0).astype(int), []
    for sign in np.unique(signs):
        pieces.append(np.cumsum(x[signs == sign]))
    return np.concatenate(pieces) @ np.arange(24)


@case
def assigned_on_one_path(x):
    if x[0] > 0:
        y = x[1] * 3
    if x[0] > 0:
        return y * y
    return x[2]


@case
def a_generator_chooses(x):
    return next((v for v in x[:4] if v > 0), x[5]) ** 2


@case
def the_best_so_far(x):
    best, least = None, np.inf
    for i in range(8):
        if (x[i] - 0.2) ** 2 < least:
            best, least = {"at": x[i : i + 2]}, (x[i] - 0.2) ** 2
    return best["at"].prod()


@case
def a_shape_from_a_value(x):
    return (x.reshape(2 + np.argmax(x[:3]), -1) ** 2).prod(0).sum()


@case
def a_while_with_objects(x):
    stack, total = [x[0]], x[1]
    while abs(total) < 3 and stack:
        total = total * 2 + stack.pop()
        stack += [total / 2] * (len(stack) < 1)
    return total


@pytest.mark.parametrize("function", CASES)
def test_each_call_gets_the_plain_result_and_the_eager_gradient(function):
    compiled, eager = nt.trace(nt.value_and_grad(function)), nt.value_and_grad(function)
    for x in INPUTS:
        assert_same(compiled(x), (function(x), eager(x)[1]))
    traces = compiled.stats.traces
    for x in INPUTS:
        assert_same(compiled(x * (1 + 1e-9))[0], function(x * (1 + 1e-9)))
    assert compiled.stats.traces == traces


def test_labels_are_keys():
    def effects(x, labels):
        return {int(k): x[labels == k].mean() for k in np.unique(labels)}

    compiled = nt.trace(effects)
    for labels in (np.arange(24) % 3, np.arange(24) // 8, np.arange(24) % 2 * 7):
        assert_same(compiled(INPUTS[0], labels), effects(INPUTS[0], labels))
    assert compiled.stats.traces == 2


def test_branches_that_can_be_compiled_make_no_variants():
    def function(x):
        total = an_object_is_chosen(abs(x))
        for i in range(5):
            if x[i] > 0:
                total = total * 2
        return total

    compiled = nt.trace(function)
    for seed in range(12):
        assert_same(compiled(x := normal(24, seed=seed)), function(x))
    assert compiled.stats.traces == 1


def test_a_call_that_fails_a_check_has_done_nothing_twice(capsys):
    def step(state, rng, x):
        state["calls"] += 1
        print("before", state["calls"])
        x += rng.random()
        return an_object_is_chosen(x)

    outcomes = []
    for function in (step, nt.trace(step)):
        state, rng, arrays = {"calls": 0}, np.random.default_rng(0), [x - 0.5 for x in INPUTS * 2]
        results = [function(state, rng, x) for x in arrays]
        outcomes.append((results, arrays, state, rng.random(), capsys.readouterr().out))
    assert_same(*outcomes)


def test_the_error_of_a_path_without_the_variable():
    def function(x):
        if x[0] > 0:
            y = x[1]
        return y

    compiled = nt.trace(function)
    assert compiled(np.array([1.0, 2])) == 2
    with pytest.raises(NameError):
        compiled(np.array([-1.0, 2]))


def test_values_that_keep_changing_end_the_variants():
    def function(x):
        return x[0] * len(names[np.argmax(x)])

    names = ["a" * n for n in range(99)]

    strict, lenient = nt.trace(function), nt.partial_trace(function)
    with pytest.raises(nt.TraceError, match=r"test_specialising.py:\d+ keeps changing"):
        for x in np.eye(99):
            assert strict(x + 1) == function(x + 1)
    with pytest.warns(nt.FallbackWarning, match="keeps changing"):
        assert [*map(lenient, np.eye(99) + 1)] == [*map(function, np.eye(99) + 1)]
    assert lenient.stats.traces < 40


def runs_between_gaps(x):
    sums, run = [], []
    for value in x[:6]:
        if value > 0:
            run.append(value)
        else:
            sums.append(sum(run, 0 * value))
            run = []
    return [x[0], *sums]


def appended_and_returned(x):
    items = [x[0]]
    if x[1] > 0:
        items.append(x[1])
        return items
    return [x[2]]


def stored_or_made_anew(x):
    state = {"level": 1.0}
    if x[0] > 0:
        state["level"] = x[1]
    else:
        state = {"level": 1.0}
    return state["level"] * x[2]


@pytest.mark.parametrize(
    "function", [runs_between_gaps, appended_and_returned, stored_or_made_anew]
)
def test_one_side_changes_a_container_and_the_other_replaces_it(function):
    compiled = nt.trace(function)
    for x in (X := INPUTS[0], -X, abs(X)):
        assert_same(compiled(x), function(x))


def a_square_or_nothing(x):
    if x[0] > 0:
        square = x[1] ** 2
    return square


def test_transforms_see_through_variables_and_lists_that_depend_on_values():
    x, ones = np.array([0.5, 3.0, -1.0]), np.ones(3)

    def pushed(function):
        return nt.trace(lambda x: nt.jvp(function, (x,), (ones,))[1])(x)

    assert pushed(a_square_or_nothing) == 6
    assert pushed(lambda x: [v * v for v in x if v > 0]) == [1, 6]
    assert_same(nt.trace(nt.hessian(a_square_or_nothing))(x), np.diag([0, 2.0, 0]))
