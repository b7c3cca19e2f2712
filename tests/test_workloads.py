"""The benchmark's workloads, at small and awkward sizes."""

import pytest
from applications import APPLICATIONS
from support import assert_same, check
from systems import plain_numpy
from workloads import WORKLOADS

import nbtrace as nt
from nbtrace.passes.buffer_planning import ARENA, SCRATCH, bytes_needed

SMALL = {
    "bias_gelu": {"rows": 37, "width": 70},
    "layernorm": {"rows": 37, "width": 70},
    "softmax_xent": {"rows": 37, "classes": 21},
    "black_scholes": {"n": 1003},
    "nbody": {"n": 37},
    "heat": {"n": 19, "steps": 3},
    "gmm": {"n": 53, "k": 7, "d": 5},
    "rosenbrock": {"n": 21},
    "logistic": {"n": 53, "d": 11},
    "pendulum": {"steps": 9},
    "mlp": {"batch": 13, "widths": (21, 19, 17, 7)},
    "lstm": {"steps": 3, "batch": 7, "width": 9},
    "transformer": {"batch": 2, "length": 13, "width": 18, "heads": 2},
    "convnet": {"batch": 2},
    "poisson": {"n": 203},
    "multilevel": {"n": 1003, "groups": 17},
    "factors": {"ratings": 503, "users": 13, "items": 21},
    "density": {"n": 53, "centres": 37},
    "cox": {"n": 203},
    "garch": {"steps": 21},
    "hmm": {"steps": 9},
    "sinkhorn": {"n": 21, "m": 37, "steps": 2},
    "total_variation": {"height": 61, "width": 71},
    "similarity": {"height": 41, "width": 71},
    "deblur": {"height": 31, "width": 43, "size": 5},
    "colour": {"height": 21, "width": 37},
    "warp": {"height": 21, "width": 37},
    "batch_norm": {"rows": 301, "width": 37},
    "channel_norm": {"shape": (5, 7, 9, 11)},
    "segmentation": {"shape": (3, 7, 13, 21)},
    "contrastive": {"n": 53, "d": 11},
    "embedding": {"n": 71},
    "classifier": {"n": 203, "d": 21},
    "autoencoder": {"n": 53},
    "gru": {"steps": 3, "width": 13},
}


@pytest.mark.parametrize("name", WORKLOADS | APPLICATIONS)
def test_value_against_numpy_and_gradient_against_finite_differences(name):
    build = (WORKLOADS | APPLICATIONS)[name][1]
    loss, params, data = build(plain_numpy(nt.scan), **SMALL[name])
    python_loss = build(plain_numpy(), **SMALL[name])[0]
    assert_same(nt.trace(loss)(params, *data), python_loss(params, *data))
    params = [p.astype(float) for p in params]
    data = [d.astype(float) if d.dtype.kind == "f" else d for d in data]
    nt.check_grads(lambda params: loss(params, *data), [params])
    check(nt.value_and_grad(loss), params, *data)


def test_pairwise_forces_need_no_array_of_all_pairs():
    loss, params, data = WORKLOADS["nbody"][1](plain_numpy(), n=4096)
    program = nt.inspect(nt.value_and_grad(loss))(params, *data).stages[-1].graph
    assert bytes_needed(program, ARENA) + bytes_needed(program, SCRATCH) < 10e6


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("layernorm", [{"rows": 37, "width": 70}, {"rows": 900, "width": 128}]),
        ("rosenbrock", [{"n": 100}, {"n": 200_001}]),
    ],
)
def test_one_compile_serves_two_sizes(name, sizes):
    problems = [WORKLOADS[name][1](plain_numpy(), **size) for size in sizes]
    loss = problems[0][0]
    step = nt.trace(nt.value_and_grad(loss), dynamic=True)
    for _, params, data in problems:
        doubles = [p.astype(float) for p in params], *(d.astype(float) for d in data)
        value, gradients = nt.value_and_grad(loss)(*doubles)
        dtype = params[0].dtype
        assert_same(step(params, *data), (dtype.type(value), [g.astype(dtype) for g in gradients]))
    assert (step.stats.traces, step.stats.compiles) == (1, 1)
