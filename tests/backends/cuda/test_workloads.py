"""The benchmark's programs: run at small sizes, and compiled and assembled at full size."""

import functools
import re

import gpu as gpu_benchmark
import numpy as np
import pytest
from applications import APPLICATIONS
from compare import seconds
from schedules import schedule
from small_sizes import SMALL
from support import assert_same
from systems import plain_numpy
from waves import WAVES
from workloads import WORKLOADS

import nbtrace as nt
from nbtrace.backends.cuda.adapter import to_ptx
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.printer import print_kernel
from nbtrace.ir import loops


@functools.cache
def problem(name):
    """With the plain function's value, and the gradient that NumPy gives eagerly, in float64."""
    build = (WORKLOADS | APPLICATIONS)[name][1]
    loss, params, data = build(plain_numpy(nt.scan), **SMALL[name])
    doubles = [d.astype(float) if d.dtype.kind == "f" else d for d in data]
    gradients = nt.grad(loss)([p.astype(float) for p in params], *doubles)
    value = build(plain_numpy(), **SMALL[name])[0](params, *data)
    return loss, (params, *data), (value, [g.astype(params[0].dtype) for g in gradients])


def check(name):
    loss, arguments, expected = problem(name)
    assert_same(nt.trace(nt.value_and_grad(loss), backend="cuda")(*arguments), expected)


@pytest.mark.sampled(one_in=3, with_all=3)
@pytest.mark.parametrize("name", WORKLOADS)
def test_value_and_gradient(either_schedule, name):
    check(name)


def pytest_generate_tests(metafunc):
    """numba-cuda takes some seconds for each, so the usual run has a third of them."""
    if "application" in metafunc.fixturenames:
        is_long = metafunc.config.option.long or metafunc.config.option.markexpr == "gpu"
        metafunc.parametrize("application", [*APPLICATIONS][:: 1 if is_long else 3])


def test_value_and_gradient_of_other_programs(tiny, application):
    check(application)


@pytest.mark.sampled(one_in=3, with_all=3)
@pytest.mark.parametrize("name", ["layernorm", "softmax_xent", "nbody", "mlp"])
def test_one_compile_serves_two_sizes(gpu, name):
    build, small = WORKLOADS[name][1], SMALL[name]
    first = next(iter(small))
    problems = [build(plain_numpy(), **small | {first: small[first] * n}) for n in (1, 4)]
    loss = problems[0][0]
    step = nt.trace(nt.value_and_grad(loss), backend="cuda", dynamic=True)
    for _, params, data in problems:
        assert_same(step(params, *data), nt.value_and_grad(loss)(params, *data))
    assert step.stats.traces == 1


def assembled(ptx, capability):
    """What the assembler says of a kernel."""
    from cuda.bindings import nvjitlink

    options = ["-arch=sm_{}{}".format(*capability), "-verbose", "-Xptxas=-v"]
    handle, code = nvjitlink.create(len(options), options), ptx.encode()
    nvjitlink.add_data(handle, nvjitlink.InputType.PTX, code, len(code), "kernel")
    nvjitlink.complete(handle)
    log = bytearray(nvjitlink.get_info_log_size(handle))
    nvjitlink.get_info_log(handle, log)
    assert nvjitlink.get_linked_cubin_size(handle)
    nvjitlink.destroy(handle)
    return log.decode()


# libdevice's sine of a huge float32 multiplies by this double, which is pi / 2 ** 63.
DOUBLE_ARITHMETIC = re.compile(
    r"(add|sub|mul|div|fma|sqrt|setp)[.\w]*\.f64(?!.*0d3BF921FB54442D19)"
)


@pytest.mark.sampled(one_in=3, with_all=3)
@pytest.mark.parametrize("name", WORKLOADS)
def test_full_size_kernels_assemble_without_spills_or_stray_doubles(emulator, monkeypatch, name):
    monkeypatch.setattr("nbtrace.runtime.devices._device.machine", Machine())
    loss, params, data = WORKLOADS[name][1](plain_numpy(nt.scan))
    program = nt.inspect(nt.value_and_grad(loss), backend="cuda")(params, *data).stages[-1].graph
    sources = {print_kernel(node, Machine()) for node in program.walk() if node.op is loops.kernel}
    assert sources
    has_doubles = False
    for source in sources:
        for capability in [(8, 0), (9, 0)]:
            ptx = to_ptx(source, capability).text
            log = assembled(ptx, capability)
            assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, source.text
        has_doubles |= bool(DOUBLE_ARITHMETIC.search(ptx))
    assert has_doubles == (params[0].dtype == np.float64)


# The most launches, where a program has more than 25: its steps wait for each other, or its
# complex solves are unrolled.
LAUNCHES = {"heat": 51, "lstm": 330, "transformer": 41, "sinkhorn": 55, "gru": 101}
LAUNCHES |= {"split_step": 1403, "coating": 196, "circuit": 273, "spectral_flow": 328}

# The longest work of a thread, where that is more than 6,000 steps. Two are recurrences.
STEPS = {"garch": 11_000, "hmm": 44_000, "transformer": 23_000}

PROGRAMS = WORKLOADS | APPLICATIONS | WAVES


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_no_program_has_a_serial_kernel_a_copy_to_the_host_or_needless_launches(name):
    loss, params, data = PROGRAMS[name][1](plain_numpy(nt.scan))
    launches, hosted, longest = schedule(nt.value_and_grad(loss), params, *data)
    assert not hosted and launches <= LAUNCHES.get(name, 25) and longest <= STEPS.get(name, 6000)


def test_the_gpu_benchmark_times_and_checks_each_kind_of_system(emulator, monkeypatch):
    monkeypatch.setattr(gpu_benchmark, "TIMED_SECONDS", 0)
    monkeypatch.setattr(gpu_benchmark, "STEPS", 2)
    build = functools.partial(WORKLOADS["softmax_xent"][1], **SMALL["softmax_xent"])
    peer = functools.partial(gpu_benchmark.on_torch, device="cpu")
    for system in (*gpu_benchmark.OWN.values(), peer):
        assert gpu_benchmark.prepare(system, build, seconds)() > 0
    assert emulator.counts["cuGraphLaunch"]
