"""The benchmark's workloads, at small and awkward sizes."""

import pytest
from applications import APPLICATIONS
from small_sizes import SMALL
from support import assert_same, check
from systems import plain_numpy
from waves import WAVES
from workloads import WORKLOADS

import nbtrace as nt
from nbtrace.passes.buffer_planning import ARENA, SCRATCH, bytes_needed


@pytest.mark.sampled(one_in=6, with_all=3)
@pytest.mark.parametrize("name", WORKLOADS | APPLICATIONS | WAVES)
def test_value_against_numpy_and_gradient_against_finite_differences(name):
    build = (WORKLOADS | APPLICATIONS | WAVES)[name][1]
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
