"""State outside the arguments is never stale, and a change to it is never lost."""

import functools
import sys
import types

import numpy as np
import pytest
from support import assert_same

import nbtrace as nt

V = np.arange(3.0)
SCALE = 2.0


class Cfg:
    shift = 1.0


def helper(v):
    return v * SCALE


def follows(fn, *changes):
    """After each change the traced function gives the new result, and otherwise it is reused."""
    traced = nt.trace(fn)
    results = []
    for change in (lambda: None, *changes):
        change()
        results.append(fn(V).tobytes())
        for _ in range(2):
            assert_same(traced(V), fn(V))
    assert traced.stats.traces == len(set(results)) == len(results)


def test_class_attributes_globals_and_helpers(monkeypatch):
    module = sys.modules[__name__]
    follows(
        lambda v: helper(v) - Cfg.shift,
        lambda: monkeypatch.setattr(Cfg, "shift", 5.0),
        lambda: monkeypatch.setattr(module, "SCALE", 3.0),
        lambda: monkeypatch.setattr(module, "helper", np.cos),
    )


def test_closures_containers_and_array_contents():
    big, options, power = np.zeros(5000), {"terms": [1.0]}, 1

    def bump():
        nonlocal power
        power = 2

    follows(
        lambda v: v**power + big.sum() + sum(options["terms"]),
        bump,
        lambda: big.__setitem__(4000, 1),
        lambda: options["terms"].append(4.0),
        lambda: options.update(terms=[9.0]),
    )


class Model:
    __slots__ = ("__dict__", "bias")
    gain = 1.0

    def __init__(self):
        self.inner, self.bias, self.history = types.SimpleNamespace(w=np.ones(3)), 0.0, []

    @property
    def weight(self):
        return self.inner.w * self.gain

    def __call__(self, v):
        return v * self.weight + self.bias

    @nt.trace
    def method(self, v):
        return self(v)


@pytest.mark.parametrize("view", [lambda m: m, lambda m: m.__call__, functools.partial])
def test_attributes_of_objects(view):
    model = Model()
    follows(
        view(model),
        lambda: setattr(model.inner, "w", np.full(3, 2.0)),
        lambda: setattr(model, "bias", 1.0),
        lambda: setattr(model, "gain", 7.0),
    )


def test_a_traced_method_follows_self_but_not_what_it_never_reads():
    first, second = Model(), Model()
    second.bias = 4.0
    for model in (first, second, first):
        model.history.append(1)
        assert_same(model.method(V), model(V))
    assert Model.method.stats.traces == 2


def test_through_grad_and_an_inner_trace():
    model = Model()
    follows(nt.grad(lambda v: np.sum(nt.trace(model)(v))), lambda: model.inner.w.fill(3))


def test_draws_and_stores_are_refused():
    rng, log, model = np.random.default_rng(0), [], Model()

    def count(v):
        model.bias += 1

    for fn, message in [
        (lambda v: v + rng.standard_normal(v.shape), "draws from `rng`"),
        (lambda v: v + np.random.rand(), "draws from `np.random`"),
        (lambda v: log.append(v), "changes `log`"),
        (count, r"changes `model\.bias`"),
    ]:
        with pytest.raises(nt.TraceError, match=rf"test_outside.py:\d+: .*{message}"):
            nt.trace(fn)(V)
    with pytest.raises(nt.TraceError, match="changes a container"):
        nt.trace(lambda p: p.update(w=p["w"] + 1))({"w": V})
