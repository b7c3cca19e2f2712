"""Sizes that are found at run time, on the GPU."""

import numpy as np
import pytest
from frontend.late_cases import CANCELLING, FOREIGN, GROWING, INPUTS, SIZED, loss_of
from support import assert_same, normal

import nbtrace as nt
from nbtrace.ir import loops

pytestmark = pytest.mark.filterwarnings("error::nbtrace.FallbackWarning")


@pytest.mark.sampled(one_in=5, with_all=5)
@pytest.mark.parametrize("function", [*CANCELLING, *SIZED, *GROWING, FOREIGN[0]])
def test_values_and_gradients(gpu, function):
    loss = loss_of(function)
    compiled = nt.trace(lambda x: (function(x), nt.grad(loss)(x)), backend="cuda")
    for x in INPUTS[1:3]:
        assert_same(compiled(x), (function(x), nt.grad(loss)(x)))


def test_a_result_on_the_device_and_on_a_tape(either_schedule):
    x = nt.tensor(data := normal(3000), device="cuda")
    with nt.GradManager().attach(x) as gm:
        gm.backward((y := nt.trace(lambda x: np.sqrt(x[x > 0]))(x)).sum())
    assert y.device == "cuda"
    assert_same(
        (y.numpy(), x.grad.numpy()), (data[data > 0] ** 0.5, (data > 0) / 2 / abs(data) ** 0.5)
    )


def test_no_thread_of_a_compaction_has_a_long_loop(gpu):
    def longest(graph):
        steps = [1]
        for node in (node for node in graph.nodes if node.regions):
            is_serial = node.op is loops.for_ and "across" not in node.attrs
            own = node.attrs["extent"] if is_serial else 1
            steps += [own * longest(region) for region in node.regions]
        return max(steps)

    report = nt.inspect(lambda x: x[x > 0], backend="cuda")(np.zeros(10**7))
    assert longest(report.stages[-1].graph) <= 1024
