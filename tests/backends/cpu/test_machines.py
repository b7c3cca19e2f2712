"""Code for other processors than this one."""

import os
import platform

import numpy as np
import pytest
from support import normal, run_python

import nbtrace as nt
from nbtrace.backends.cpu import jit
from nbtrace.backends.cpu.driver import Driver
from nbtrace.backends.cpu.executable import scheduling_passes
from nbtrace.passes import pipeline
from nbtrace.passes.target import Target

LOSS = "lambda w, x: np.sum(np.exp(np.roll(np.tanh(x @ w), 1, 1)).max(1) * np.floor(x[:, 0]))"


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (jit.Machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+fma"), "zmm"),
        (jit.Machine("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla"),
    ],
)
def test_a_program_compiles_with_the_machines_vectors(machine, instruction):
    step = nt.value_and_grad(eval(LOSS, {"np": np}))
    graph = nt.inspect(step, backend="numpy")(normal(50, 70), normal(999, 50)).stages[-1].graph
    passes = pipeline.loop_passes(Target(), scheduling_passes(machine))
    program = pipeline.run(passes, graph, lambda *_: None)
    assert instruction in jit.listings(Driver(program, 0, machine).module, machine)[1]


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
@pytest.mark.parametrize("vector_bytes", [16, 64])
def test_a_generic_processor_gives_the_same_results_with_any_vector_width(vector_bytes):
    """LLVM splits vectors wider than the hardware's, so AVX-512's schedule runs anywhere."""
    source = f"""
        import numpy as np, nbtrace as nt
        from nbtrace.backends.cpu import jit
        assert jit.host().vector_bytes == 16 and not jit.host().has_fma
        jit.Machine.vector_bytes, jit.Machine.vector_registers = {vector_bytes}, {vector_bytes // 2}
        step, rng = nt.value_and_grad({LOSS}), np.random.default_rng(0)
        args = rng.normal(size=(50, 70)) / 9, rng.normal(size=(999, 50))
        for got, expected in zip(nt.trace(step)(*args), step(*args)):
            print(np.abs(got - expected).max() / np.abs(expected).max())
    """
    env = {**os.environ, "NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""}
    value_error, gradient_error = map(float, run_python(source, env=env).split())
    assert value_error < 1e-12 and gradient_error < 1e-12
