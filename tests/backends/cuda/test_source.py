"""The passes and the printer, which need neither a driver nor numba-cuda."""

import pytest
from small_sizes import SMALL
from systems import plain_numpy
from workloads import WORKLOADS

import nbtrace as nt


@pytest.mark.parametrize("name", WORKLOADS)
def test_each_pass_gives_valid_ir_and_each_kernel_valid_python(name):
    loss, params, data = WORKLOADS[name][1](plain_numpy(nt.scan), **SMALL[name])
    kernels = nt.inspect(nt.value_and_grad(loss), backend="cuda")(params, *data).kernels
    assert kernels
    for kernel in kernels:
        compile(kernel.source, name, "exec")
