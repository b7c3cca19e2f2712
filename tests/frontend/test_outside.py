"""State outside the arguments is never stale, and stores and draws happen at every call."""

import array
import contextlib
import contextvars
import cProfile
import dataclasses
import functools
import gc
import importlib
import logging
import math
import pstats
import random
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import scipy.sparse
import scipy.stats
from scipy.interpolate import CubicSpline
from support import CONFIGURATIONS, assert_same, run_python

import nbtrace as nt

V = np.arange(3.0)
SCALE, COUNT = 2.0, 0


class Cfg:
    shift = 1.0


def helper(v):
    return v * SCALE


def follows(fn, *changes):
    """After each change the traced function gives the new result. Returns how often it traced."""
    traced, results = nt.trace(fn), []
    for change in (lambda: None, *changes):
        change()
        results.append(fn(V).tobytes())
        for _ in range(2):
            assert_same(traced(V), fn(V))
    assert len(set(results)) == len(results)
    return traced.stats.traces


def test_class_attributes_globals_and_rebound_helpers(monkeypatch):
    module = sys.modules[__name__]
    changes = [(Cfg, "shift", 5.0), (module, "SCALE", 3.0), (module, "helper", np.cos)]
    setters = [functools.partial(monkeypatch.setattr, *change) for change in changes]
    assert follows(lambda v: helper(v) - Cfg.shift, *setters) == 4


def test_a_number_becomes_an_input_once_it_has_changed(monkeypatch, caplog):
    setters = [functools.partial(monkeypatch.setattr, Cfg, "shift", x) for x in (2.0, 3.0, 4.0)]
    with caplog.at_level(logging.INFO, "nbtrace"):
        assert follows(lambda v: v - np.sqrt(Cfg.shift * 2), *setters) == 2
    assert "`Cfg.shift` has changed" in caplog.text


def test_arrays_are_inputs_whether_written_or_rebound():
    table, options = np.zeros(3), {"terms": [np.ones(3)]}

    def rebind():
        nonlocal table
        table = np.full(3, 5.0)

    def f(v):
        return v + table + sum(options["terms"])

    assert follows(f, lambda: table.fill(1), rebind, lambda: options.update(terms=[V * 9])) == 1
    assert follows(f, lambda: options["terms"].append(4.0)) == 2


def test_an_array_whose_values_python_needs_is_a_guarded_constant():
    matrix, mask = np.eye(3), np.array([True, False, True])

    def f(v):
        return (np.linalg.inv(matrix + 1) @ v)[mask] * np.ones(int(matrix[0, 0])).sum()

    assert follows(f, lambda: matrix.__setitem__((0, 0), 3), lambda: mask.fill(True)) == 3


def test_capture_as_const_freezes_and_folds():
    table = np.ones(3)
    f = nt.trace(lambda v: v * np.exp(table), capture_as_const=True)
    expected = f(V)
    table[:] = 2
    assert_same(f(V), expected)
    assert "exp" not in str(nt.inspect(f)(V)["fusion"])


class Base:
    gain = 1.0

    def __call__(self, v):
        return v * self.weight


class Model(Base):
    __slots__ = ("bias",)

    def __init__(self):
        self.inner, self.bias, self.history = types.SimpleNamespace(w=np.ones(3)), 0.0, []
        self.__private = 1

    @property
    def weight(self):
        return self.inner.w * self.gain * getattr(self, "extra", 1) * self.__private

    def __call__(self, v):
        return super().__call__(v) + self.bias

    @nt.trace
    def method(self, v):
        return self(v)


def gradient_of(model):
    return nt.grad(lambda v: np.sum(nt.trace(model)(v) ** 2))


def without_source(model):
    return eval("lambda v: model(v)", {"model": model})


@pytest.mark.parametrize(
    "view", [lambda m: m, lambda m: m.__call__, functools.partial, gradient_of, without_source]
)
def test_attributes_of_objects(view):
    model = Model()
    changes = [(model.inner, "w", V + 2), (model, "bias", 1.0), (model, "gain", 7.0)]
    changes += [(model, "extra", 2), (model, "_Model__private", 3)]
    follows(
        view(model),
        *(functools.partial(setattr, *c) for c in changes),
        lambda: model.inner.w.fill(3),
    )


def test_one_variant_serves_every_instance_and_ignores_what_it_never_reads():
    first, second = Model(), Model()
    second.inner.w = V * 4
    for model in (first, second, first):
        model.history.append(1)
        assert_same(model.method(V), model(V))
    assert Model.method.stats.traces == 1


@dataclasses.dataclass
class Layer:
    w: np.ndarray

    def __call__(self, v):
        return v * self.w * SCALE


class Stack:
    def __init__(self, *layers):
        self.layers = list(layers)

    def __iter__(self):
        return iter(self.layers)


def test_dataclasses_special_methods_and_library_objects(monkeypatch):
    layer, model, sparse = Layer(V + 1), Model(), scipy.sparse.csr_array(np.eye(3))
    stack = Stack(model)

    def f(v):
        slope = nt.grad(lambda layer: layer(v).sum())(layer).w
        return sum(part(v) for part in stack) + layer(slope) + sparse.toarray() @ v

    follows(
        f,
        lambda: layer.w.fill(2),
        lambda: monkeypatch.setattr(sys.modules[__name__], "SCALE", 5.0),
        lambda: setattr(model, "bias", 3.0),
        lambda: stack.layers.append(Model()),
        lambda: sparse.data.fill(4),
    )


def test_lambdas_on_one_line_are_told_apart():
    f, g, h = (lambda v: v + Cfg.shift), (lambda v: v - Cfg.shift), (lambda k: lambda v: v * k)
    for fn in (f, g, h(3), lambda v: h(2)(v)):
        assert_same(nt.trace(fn)(V), fn(V))


def test_a_file_that_was_edited_after_import_is_not_what_runs(tmp_path):
    (tmp_path / "edited.py").write_text("def f(v):\n    return v * 2\n")
    source = """
        import pathlib, numpy as np, nbtrace as nt, edited
        pathlib.Path("edited.py").write_text("def f(v):\\n    return v * 3\\n")
        print(nt.trace(edited.f)(np.ones(1)))
    """
    assert run_python(source, cwd=tmp_path) == "[2.]"


class Counter:
    def __init__(self):
        self.t, self.mean, self.buffer, self.stats = 0, np.zeros(3), np.zeros(4), {"n": 0.0}
        self.rng, self.python_rng = np.random.default_rng(1), random.Random(2)

    def step(self, v):
        self.t += 1
        self.mean = 0.9 * self.mean + v / (1 - 0.5**self.t)
        self.buffer[1:] += self.mean
        self.stats["n"] += 0.5
        self.stats["last"] = (v.sum(), None)
        noise = (
            self.rng.normal(v, 2.0) * self.rng.integers(0, 9, v.shape) + self.python_rng.random()
        )
        return self.mean * self.t + noise + self.rng.permutation(v)

    def state(self):
        return self.t, self.mean, self.buffer, self.stats


@pytest.mark.parametrize("options", [*CONFIGURATIONS, {"check": True}])
def test_stores_and_draws_happen_at_each_call(options):
    plain, compiled = Counter(), Counter()
    step, buffer = nt.trace(compiled.step, **options), compiled.buffer
    for i in range(6):
        assert_same(step(V + i), plain.step(V + i))
        assert_same(compiled.state(), plain.state())
    assert compiled.buffer is buffer and compiled.rng.random() == plain.rng.random()
    assert step.stats.traces <= 3


def test_outer_variables_and_argument_containers(monkeypatch):
    monkeypatch.setattr(sys.modules[__name__], "COUNT", 0)
    total = np.zeros(3)

    @nt.trace
    def f(v, state):
        global COUNT
        nonlocal total
        COUNT += 1
        total = total + v * COUNT
        state["sum"] = state["sum"] + total

    state = {"sum": np.zeros(3)}
    for _ in range(3):
        f(V, state)
    assert_same((COUNT, total, state, f.stats.traces), (3, 6 * V, {"sum": 10 * V}, 1))


def test_seeding_and_new_generators():
    def seeded(v, seed):
        np.random.seed(seed)
        return v + np.random.rand(3) + np.random.default_rng(seed).standard_normal(v.shape)

    traced = nt.trace(seeded)
    for seed in (0, 1, 2, 0):
        assert_same((traced(V, seed), np.random.rand()), (seeded(V, seed), np.random.rand()))
    assert traced.stats.traces == 2
    unseeded = nt.trace(lambda v: v + np.random.default_rng().random(3))
    assert not np.array_equal(unseeded(V), unseeded(V))


def test_a_generator_argument_and_the_gradient_through_a_draw():
    def loss(v, rng):
        return np.sum(rng.normal(v, np.exp(v)) ** 2 * (rng.random(3) < 0.7))

    traced = nt.trace(loss)
    for seed in range(3):
        rng = np.random.default_rng(seed)
        z, kept = rng.standard_normal(3), rng.random(3) < 0.7
        expected = 2 * (V + np.exp(V) * z) * (1 + np.exp(V) * z) * kept
        assert_same(nt.grad(traced)(V, np.random.default_rng(seed)), expected)
        assert_same(nt.trace(nt.grad(loss))(V, np.random.default_rng(seed)), expected)
    assert traced.stats.traces == 1


def test_other_writes_are_refused_and_leave_nothing_behind():
    counter = Counter()
    for fn, message in [
        (lambda v: vars(counter).pop("t"), "`__dict__`"),
        (lambda v: nt.scan(lambda c, x: (c, counter.step(v)), None, v), "cannot write|stores to"),
        (lambda v: nt.checkpoint(lambda: setattr(counter, "t", 5))(), "stores to `counter.t`"),
        (lambda v: setattr(counter, "t", [Model()] * 2), "one new Model in two places"),
        (lambda v: lambda: v, "returns a function"),
    ]:
        with pytest.raises(nt.TraceError, match=rf":\d+: .*({message})"):
            nt.trace(fn)(V)
    assert_same(
        (counter.state(), counter.rng.random()), (Counter().state(), Counter().rng.random())
    )


def test_a_fallback_draws_and_stores_once_and_warns_once_per_cause():
    def step(counter, v, log):
        result = counter.step(v)
        if log is not None:
            log.append(counter.t)
            return np.hypot.reduceat(result, [0])
        return np.fmod.reduceat(result, [0])

    traced, plain, compiled, log = nt.partial_trace(step), Counter(), Counter(), []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for i in range(12):
            assert_same(
                traced(compiled, V, log if i % 2 else None), step(plain, V, [] if i % 2 else None)
            )
    assert_same(compiled.state(), plain.state())
    assert log == [2, 4, 6, 8, 10, 12] and traced.stats.fallbacks == 12
    assert [(w.category, w.filename) for w in caught] == [(nt.FallbackWarning, __file__)] * 2
    with pytest.raises(ZeroDivisionError):
        nt.partial_trace(lambda v: 1 / 0)(V)


def test_print_and_debug_print_print_at_every_call(capsys):
    @nt.trace
    def f(v):
        print("a call")
        nt.debug_print("sum {:.1f} of {}", v.sum(), "v")
        return nt.scan(lambda c, x: (c + x, nt.debug_print("x={}", x)), v[0], v[:2])[0]

    f(V)
    nt.grad(f)(V + 1)
    expected = [
        "a call",
        "sum 3.0 of v",
        "x=0.0",
        "x=1.0",
        "a call",
        "sum 6.0 of v",
        "x=1.0",
        "x=2.0",
    ]
    assert capsys.readouterr().out.splitlines() == expected


def test_an_exception_on_the_host_is_raised_and_the_next_call_works():
    rng = np.random.default_rng(0)
    f = nt.trace(lambda rate: rng.poisson(rate))
    f(V)
    with pytest.raises(ValueError, match="lam"):
        f(V - 1)
    assert_same(f(V * 0), np.zeros(3, int))


def test_disable_runs_everything_eagerly(monkeypatch):
    monkeypatch.setenv("NBTRACE_DISABLE", "1")
    f = nt.trace(lambda v: v[v > 0])
    assert_same(f(V), V[1:])
    assert f.stats.traces == f.stats.fallbacks == 0


def test_check_finds_a_wrong_pass():
    def swap(graph):
        def rule(builder, node):
            return builder.emit("add", *node.operands) if node.op.name == "subtract" else None

        return nt.ir.rewrite(graph, rule)

    with pytest.raises(
        nt.TraceMismatchError, match=r"the result is 1.0001 at \(1,\)|the result is 0.0001"
    ):
        nt.trace(lambda v: v - 1e-4, check=True, passes=[swap])(V)


def test_check_allows_for_rounding_however_it_is_amplified():
    x = np.random.default_rng(0).standard_normal((200_000, 3)).astype("f4") + 100

    def f(x):
        return (x - x.mean(0)).sum(0), (x * x).mean() - x.mean() ** 2, np.exp(x[:9] - 99) ** 7

    nt.trace(f, check=True)(x)
    assert not np.allclose(nt.trace(f)(x)[0], f(x)[0], rtol=1e-3)


class Scaled:
    def __init__(self):
        self.k, self.t, self.rng = 1.0, 0, np.random.default_rng(0)

    @property
    def scale(self):
        return self.k


class Fancy(Scaled):
    def __setattr__(self, name, value):
        super().__setattr__(name, abs(value) if name == "k" else value)

    @property
    def scale(self):
        return super().scale + vars(self)["t"]

    @functools.cached_property
    def first(self):
        return self.k * 10

    @contextlib.contextmanager
    def doubled(self):
        self.k *= -2
        yield
        self.k -= 0.5

    @nt.no_grad()
    def noise(self):
        self.t += 1
        return self.rng.normal(size=3) * math.cos(self.t / 3)

    def __call__(self, v):
        with self.doubled():
            self.last = v * self.scale + self.noise() + self.first
        return self.last


def test_decorators_properties_and_a_custom_setattr_are_followed():
    plain, traced = Fancy(), nt.trace(Fancy())
    for i in range(8):
        if i == 5:
            plain.k = traced.k = -7.0
        result = traced(V)
        assert_same((result, traced.k, traced.t), (plain(V), plain.k, plain.t))
        assert result is traced.last
    assert traced.stats.traces == 2


def test_which_object_an_argument_is_can_matter():
    a, b, c = (nt.tensor([1.0]) for _ in range(3))
    state = {a: 10.0, b: 20.0}
    f = nt.trace(lambda p: p + state.get(p, 0) + (p is c))
    assert [f(p).item() for p in (nt.tensor([1.0]), a, b, c, a)] == [1, 11, 21, 2, 11]


def test_an_attribute_of_a_function():
    def scaled(v):
        return v * scaled.factor

    scaled.factor = 2.0
    follows(scaled, lambda: setattr(scaled, "factor", 3.0))


def test_an_index_from_a_captured_array_that_is_also_written():
    counts = np.zeros(1)

    @nt.partial_trace
    def f(v):
        counts[0] += 1
        return [v, -v, v, "unlike the others"][int(counts[0])]

    assert_same([f(V), f(V), counts, f.stats.fallbacks], [-V, V, np.full(1, 2.0), 0])


@pytest.mark.parametrize("make", [lambda x: {0: x, 1: 2.0}, lambda x: [x, 2.0]])
def test_a_container_in_two_places_is_one_container(make):
    def f(p, q, x):
        p[0] = p[0] + 1
        q[0] = q[0] * q[1]
        return p[0] * x

    traced, x = nt.trace(f), np.arange(4.0)
    for is_same in (True, False, True, True, True, False):
        sides = []
        for function in (traced, f):
            p = make(x + 1)
            q = p if is_same else make(x + 5)
            sides.append((function(p, q, x), p, q))
        assert_same(*sides)


def test_whether_two_arrays_are_one_is_guarded_both_ways():
    def f(a, b):
        return a + 1 if a is b else a - b

    traced, x = nt.trace(f), np.arange(4.0)
    for other in (x.copy(), x.copy(), x.copy(), x, x, x, x.copy()):
        assert_same(traced(x, other), f(x, other))


@pytest.mark.parametrize("has_source", [True, False])
def test_a_function_that_is_given_new_code_is_traced_again(has_source):
    helper = (lambda x: x + 1) if has_source else eval("lambda x: x + 1")
    direct, through = nt.trace(helper), nt.trace(lambda x: helper(x))
    for _ in range(3):
        assert direct(np.ones(3))[0] == through(np.ones(3))[0] == 2
    helper.__code__ = (lambda x: x * 5).__code__
    assert direct(np.ones(3))[0] == through(np.ones(3))[0] == 5


def test_what_the_standard_library_and_object_arrays_hold_for_the_user():
    local, variable, event = threading.local(), contextvars.ContextVar("v"), threading.Event()
    packed, objects = array.array("d", [1]), np.array([types.SimpleNamespace(k=1), None])
    table, spline = functools.cache(lambda: np.ones(3)), CubicSpline(V, V**2)
    local.k, objects[1] = 1.0, np.ones(3)

    def fn(v):
        numbers = local.k, variable.get(0), event.is_set(), packed[0], objects[0].k
        return v + sum(numbers) + objects[1] + table() + spline(0.5)

    follows(
        fn,
        lambda: setattr(local, "k", 2.0),
        lambda: variable.set(3),
        event.set,
        lambda: packed.insert(0, 5),
        lambda: setattr(objects[0], "k", 7),
        lambda: objects[1].fill(9),
        lambda: table().fill(11),
        lambda: spline.c.fill(13),
    )


def test_a_store_in_a_thread_s_own_attribute():
    local = threading.local()
    local.total = np.zeros(3)
    add = nt.trace(lambda v: setattr(local, "total", local.total + v), backend="numpy")
    add(V), add(V)
    assert_same(local.total, 2 * V)


def test_a_class_that_gains_or_changes_a_special_method():
    class Base:
        def __init__(self):
            self.k = 1

        def __mul__(self, v):
            return v * self.k

    class Derived(Base):
        pass

    kept = Derived()
    follows(
        lambda v: kept * v + Derived().k,
        lambda: setattr(Base, "__init__", lambda self: setattr(self, "k", 2)),
        lambda: setattr(Derived, "__mul__", lambda self, v: 5 * v),
    )


@pytest.mark.parametrize("options", [{"slots": True}, {"frozen": True}])
def test_what_a_dataclass_reads_after_its_init(options, monkeypatch):
    @dataclasses.dataclass(**options)
    class Scaled:
        v: np.ndarray
        power: dataclasses.InitVar[int] = 2

        def __post_init__(self, power):
            object.__setattr__(self, "v", self.v * SCALE**power)

    follows(lambda v: Scaled(v).v, lambda: monkeypatch.setitem(globals(), "SCALE", 3.0))


def test_a_user_s_module_may_be_named_after_nbtrace(tmp_path, monkeypatch):
    (tmp_path / "nbtrace_demo.py").write_text("K = 1.0\ndef scaled(v):\n    return v * K\n")
    monkeypatch.syspath_prepend(tmp_path)
    demo = importlib.import_module("nbtrace_demo")
    follows(demo.scaled, lambda: setattr(demo, "K", 2.0))


# Only what is read counts


@dataclasses.dataclass
class Fit:
    w: np.ndarray
    history: list
    note: str = ""

    def loss(self, v):
        return np.sum(self.w * v)


@pytest.mark.parametrize(
    ("make", "most"),
    [
        (lambda fit, state: (nt.trace(fit.loss), ()), 1),
        (lambda fit, state: (nt.trace(lambda v: state["fit"].loss(v) * state["k"]), ()), 1),
        (lambda fit, state: (nt.trace(Fit.loss), (fit,)), 2),
        (lambda fit, state: (nt.trace(lambda s, v: s["fit"].loss(v) * s.get("k")), (state,)), 2),
    ],
)
def test_what_is_not_read_does_not_retrace(make, most):
    state = {"fit": (fit := Fit(V + 1, [])), "k": 1}
    loss, given = make(fit, state)
    for step in range(20):
        fit.history.append((step, loss(*given, V)))
        assert fit.history[-1][1] == fit.loss(V)
        fit.note = state[f"step {step}"] = f"step {step}"
        fit.w = fit.w + 1
    assert loss.stats.traces == most


def test_the_same_lambda_made_anew_does_not_retrace():
    apply = nt.trace(lambda f, v: f(v), backend="numpy")
    for k in np.arange(20.0):
        assert_same(apply(lambda v: v * k + V, V), V * k + V)  # noqa: B023
        assert_same(apply(nt.grad(lambda v: np.sum(v * v * k)), V), 2 * V * k)  # noqa: B023
    assert apply.stats.traces <= 6
    assert_same(apply(lambda v: -v, V), -V)


def test_a_large_table_costs_only_the_entries_that_are_read():
    table = {i: [float(i)] for i in range(200_000)}
    fn = nt.trace(lambda v: v * table[7][0], backend="numpy")
    assert_same(fn(V), 7 * V)
    (variant,) = fn._variants._latest.values()
    assert len(variant.capture.guards.guards) < 10


def test_a_stored_container_is_that_very_one():
    state = types.SimpleNamespace(now={"w": V.copy()}, rows=[V], best=None, kept=None)

    def keep(v):
        state.best, state.kept = state.now, state.rows

    nt.trace(keep, check=True)(V)
    assert state.best is state.now and state.kept is state.rows


def test_an_eager_gradient_that_stores_does_not_search_the_heap(monkeypatch):
    state, log, best = types.SimpleNamespace(), [], None

    def loss(v):
        nonlocal best
        state.last = best = np.sum(v * v)
        log.append((best, v * 2))
        return best

    monkeypatch.setattr(gc, "get_referrers", None)
    assert_same((nt.grad(loss)(V), state.last, best, log), (2 * V, *[V @ V] * 2, [(V @ V, 2 * V)]))


def test_storing_the_last_result_alone_does_not_search_the_heap(monkeypatch):
    state = types.SimpleNamespace()

    def loss(v):
        state.last = np.sum(v * v)
        return state.last

    monkeypatch.setattr(gc, "get_referrers", None)
    assert_same((nt.grad(loss)(V), state.last), (2 * V, V @ V))


def test_a_user_s_module_may_have_the_name_of_a_standard_one(tmp_path, monkeypatch):
    (tmp_path / "wave.py").write_text("speed = 1.0\ndef energy(u):\n    return speed * u**2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    wave = importlib.import_module("wave")
    follows(wave.energy, lambda: setattr(wave, "speed", 3.0))
    del sys.modules["wave"]


def test_tracing_leaves_a_profiler_running():
    spline, profiler = CubicSpline(V, V**2), cProfile.Profile()
    with profiler:
        nt.trace(lambda v: v * spline(0.5), backend="numpy")(V)
        helper(V)
    assert any(name == "helper" for _, _, name in pstats.Stats(profiler).stats)


class Counts(dict):
    def __missing__(self, key):
        return 0


@pytest.mark.parametrize("kind", [dict, Counts])
def test_a_method_of_dict_that_is_called_by_its_name_sees_an_outside_dict(kind):
    a, b = kind(x=1), kind(x=2)

    def f(v):
        answers = dict.__eq__(a, b), dict.__eq__({"x": 2}, b), dict.__len__(a), dict.get(a, "x", 7)
        return v[0] * np.array(answers)

    traced = nt.trace(f)
    for b["x"] in (2, 1):
        assert_same(traced(V), f(V))


class Estimate:
    def __init__(self, weights):
        self.weights, self.parts = weights, {"norm": weights @ weights}


def test_an_object_that_the_function_makes_is_stored_and_returned_anew_at_each_call():
    counter = Counter()

    def f(v):
        counter.fit = Estimate(2 * v)
        return Estimate(v + 1)

    traced, fits = nt.trace(f), []
    for v in (V, 3 * V):
        fits += [traced(v), counter.fit]
    assert traced.stats.traces <= 2 and {*map(type, fits)} == {Estimate}
    assert_same([*map(vars, fits)], [vars(Estimate(x)) for x in (V + 1, 2 * V, 3 * V + 1, 6 * V)])
