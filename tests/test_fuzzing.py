"""A short, seeded run of the fuzzer; and faults that are planted, to show that it can fail."""

import ctypes
import itertools
import os
import platform
import re
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fuzzing import growth
from fuzzing.campaign import campaign
from fuzzing.checks import check
from fuzzing.generator import Program, program
from fuzzing.inputs import Input
from fuzzing.statements import TRACED_SAMPLES
from support import run_python

import nbtrace as nt
from nbtrace.backends.cpu import arithmetic, jit
from nbtrace.core.rules import Partials
from nbtrace.frontend.overloads.numpy.table import traced_names
from nbtrace.ops import elementwise
from nbtrace.passes import buffer_planning, pipeline

IN_TESTS = {"cwd": Path(__file__).parent}


def test_it_draws_on_every_function_that_compiles():
    assert {*traced_names()} == {*TRACED_SAMPLES}


@pytest.mark.sampled(one_in=2, with_all=2)
@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_programs_agree_with_numpy(seed):
    outcomes = list(campaign(seed, 15).values())
    assert sum(x.startswith(("agreed", "not finite")) for x in outcomes) >= 0.8 * len(outcomes) > 8


def mentioning(pattern, count=25):
    """Short programs that have a chance to meet a fault."""
    drawn = (program(seed, range(3)) for seed in itertools.count())
    plain = (p for p in drawn if p.kind != "degenerate")
    return itertools.islice((p for p in plain if re.search(pattern, repr(p), re.DOTALL)), count)


def assert_caught(pattern, message):
    with pytest.raises(AssertionError, match=message):
        for each in mentioning(pattern):
            check(each)


def test_a_pass_that_loses_nans_is_caught_and_named(monkeypatch):
    def careless(graph):
        def rule(builder, node):
            if node.op.name != "maximum":
                return None
            a, b = node.operands
            return builder.emit("where", builder.emit("less", a, b), b, a)

        return nt.ir.rewrite(graph, rule)

    monkeypatch.setattr(pipeline, "row_indexing", careless)
    inputs = [Input((40,), "f8", "special", "c", seed) for seed in range(2)]
    with pytest.raises(AssertionError, match="after careless"):
        check(Program("def f(a, b):\n    return [np.maximum(a, b)]\n", inputs, "any", 0))


def test_a_kernel_that_is_slightly_wrong_in_vectors_is_caught(monkeypatch):
    def apply(name, dtype, *operands, right=arithmetic.apply):
        result = right(name, dtype, *operands)
        is_hit = name == "multiply" and result.type.is_float and result.type.lanes > 1
        return result * (1 + 1000 * float(np.finfo(dtype).eps)) if is_hit else result

    monkeypatch.setattr(arithmetic, "apply", apply)
    assert_caught(r" \* ", "result . has")


def test_buffers_that_share_memory_too_early_are_caught(monkeypatch):
    monkeypatch.setattr(buffer_planning._Slots, "offsets", lambda self: ((x, 0) for x in self.held))
    assert_caught(" @ .* @ |for ", "result . has")


@pytest.mark.slow
def test_a_wrong_derivative_is_caught(monkeypatch):
    monkeypatch.setattr(elementwise.tanh, "derivative", elementwise.sin.derivative)
    assert_caught(r"tanh.*, 'smooth', \d+\)$", "differences")


def degenerate(expression, seed=0):
    """A program of a parameter `a` that has zeros, and of data `d` that have a gap."""
    inputs = [Input((6,), "f8", values, "c", 0) for values in ("zeros", "gaps")]
    assert 0 < np.count_nonzero(inputs[0].array()) < 6
    return Program(f"def f(a, d):\n    return [{expression}]\n", inputs, "degenerate", seed)


def plant(monkeypatch, op, slope):
    monkeypatch.setattr(op, "derivative", Partials(lambda x, y: (slope(x, y),)))


def at_zero(x, there, elsewhere):
    return elementwise.where(elementwise.equal(x, 0), there, elsewhere)


def test_a_zero_that_hides_a_slope_is_caught(monkeypatch):
    identity = degenerate("J(np.cbrt(a)) ** 3")
    assert check(identity) in ("agreed", "not finite: reverse mode")
    plant(monkeypatch, elementwise.cbrt, lambda x, y: at_zero(x, 0, 1 / (3 * y * y)))
    with pytest.raises(AssertionError, match=r"reverse mode gives .* and differences"):
        check(identity)


def test_a_nan_is_counted_and_is_no_failure(monkeypatch):
    plant(monkeypatch, elementwise.sin, lambda x, y: at_zero(x, np.nan, elementwise.cos(x)))
    assert check(degenerate("J(np.sin(a))")) == "not finite: reverse mode"


def test_a_second_derivative_that_is_wrong_only_at_zero_is_caught(monkeypatch):
    plant(monkeypatch, elementwise.cos, lambda x, y: at_zero(x, 0, -elementwise.sin(x)))
    with pytest.raises(AssertionError, match=r"Hessian's product gives .* and differences"):
        for seed in range(20):
            check(degenerate("J(np.cos(a))", seed))


@pytest.mark.parametrize("wrong", [np.nan, 1.0])
def test_a_kink_excuses_no_difference_between_eager_and_compiled(monkeypatch, wrong):
    def apply(name, dtype, *operands, right=arithmetic.apply):
        return right("sin" if name == "cos" else name, dtype, *operands)

    def slope(x, y):
        """At 0 it is 0, unless `cos(0)` is not 1."""
        is_right = elementwise.equal(elementwise.cos(x), 1)
        return at_zero(x, elementwise.where(is_right, 0, wrong), elementwise.sign(x))

    kinked = degenerate("T(np.abs)(J(np.tanh(a)))")
    plant(monkeypatch, elementwise.absolute, slope)
    assert check(kinked) == "agreed"
    monkeypatch.setattr(arithmetic, "apply", apply)
    with pytest.raises(AssertionError, match="result 1 has"):
        check(kinked)


@pytest.mark.parametrize(
    "expression",
    [
        "T(np.minimum)(T(np.maximum)(a, 0), 0)",
        "np.where(T(np.greater)(a, 0), a, 0) + np.where(T(np.greater)(0, a), a, 0)",
        "T(np.abs)(a * a)",
        "T(np.median)(a * (a == 0))",
        "a * a / a",
        "J(np.tanh(a + d))",
    ],
)
def test_kinks_that_hide_each_other_and_gaps_raise_no_alarm(expression):
    for seed in range(2):
        assert check(degenerate(expression, seed)) != "unstable"


def test_a_hang_in_native_code_is_reported_and_the_campaign_goes_on():
    source = """
        import contextlib
        from fuzzing.workers import reports
        from test_fuzzing import hangs_in_loops
        with contextlib.closing(reports(0, 1, 1, hangs_in_loops, only_degenerate=True)) as found:
            hung = next(report for report in found if report.outcome == "FAILED")
            print("range(" in hung.program, hung.details, next(found).outcome)
    """
    assert "True It took over 1 s. agreed" in run_python(source, **IN_TESTS)


def hangs_in_loops(program, cuda):
    if "range(" in program.source:
        ctypes.PyDLL(None).sleep(600)  # it keeps the GIL
    return "agreed"


def test_a_read_past_the_end_crashes():
    source = """if True:
        from fuzzing.campaign import campaign
        from nbtrace.backends.cpu.frame import Frame
        load = Frame.load
        Frame.load = lambda self, *at: load(self.but(mask=None, leading=None), *at)
        campaign(0, 60, shrinks=False)
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, **IN_TESTS)
    assert -done.returncode in (signal.SIGSEGV, signal.SIGBUS), done.stderr


AVX2 = "+avx,+avx2,+fma,+bmi,+bmi2,+sse4.2"
MACHINES = {
    "generic": ("generic", "", 16),
    "avx2": ("haswell", AVX2, 32),
    "avx512": ("skylake-avx512", f"{AVX2},+avx512f,+avx512vl,+avx512bw,+avx512dq", 64),
}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86-64 processor")
@pytest.mark.parametrize("machine", MACHINES)
def test_no_kernel_strays_on_any_vector_width(machine):
    """Where this processor lacks the instructions, LLVM splits that schedule's vectors."""
    name, features, width = MACHINES[machine]
    if width > jit.host().vector_bytes:
        name, features = "generic", ""
    source = f"""
        import sys; sys.path.append("../benchmarks")
        from fuzzing.campaign import campaign
        from fuzzing.fences import fenced_copy, fences
        from nbtrace.backends.cpu import jit
        from small_sizes import SMALL
        from support import assert_same, nt
        from systems import plain_numpy
        from workloads import WORKLOADS
        jit.Machine.vector_bytes = {width}
        for name in ["layernorm", "nbody", "heat", "mlp"]:
            loss, params, data = WORKLOADS[name][1](plain_numpy(nt.scan), **SMALL[name])
            for at_end in (False, True):
                own = [[fenced_copy(x, at_end) for x in arrays] for arrays in (params, data)]
                with fences(at_end):
                    got = nt.trace(nt.value_and_grad(loss))(own[0], *own[1])
                assert_same(got, nt.value_and_grad(loss)(params, *data))
        print(len(campaign({width}, 8)))
    """
    env = os.environ | {"NUMBA_CPU_NAME": name, "NUMBA_CPU_FEATURES": features}
    assert re.search(r"^[4-8]$", run_python(source, env=env, **IN_TESTS), re.MULTILINE)


def test_more_elements_than_32_bits_can_count():
    x = np.zeros((2**16 + 1, 2**15), np.int8)
    x[-1, -3:], at = (5, 7, 9), np.array([x.size - 1, 2**31, -2])

    @nt.trace
    def ends(x, at):
        flat = x.reshape(-1)
        return x + 1, x.max(1)[-2:], flat.argmax(), flat[at], np.sum(flat[::-4096] == 0)

    more, *rest = ends(x, at)
    assert more[-1, -4:].tolist() == [1, 6, 8, 10] and more[2**15, 0] == more[-1, 0] == 1
    assert [y.tolist() for y in rest] == [[0, 9], x.size - 1, [9, 0, 7], x.size // 4096 - 1]


@pytest.mark.sampled(one_in=8)
@pytest.mark.parametrize(
    "seed",
    [1, 3, 8, 12, 13, 18, 20, 26, 27, 43, 45, 61, 64, 70, 77, 78, 86, 99, 107, 127, 160, 224],
)
def test_element_accesses_in_loops_cost_a_constant(seed):
    growth.check_growth(growth.source(seed))


def test_a_copy_in_each_step_is_caught():
    source = "def f(p, x, order):\n    a = x * p[0]\n    for i in range(len(x)):\n"
    with pytest.raises(AssertionError, match="the value moves"):
        growth.check_growth(source + "        a = np.roll(a, 1)\n    return a @ x\n")
