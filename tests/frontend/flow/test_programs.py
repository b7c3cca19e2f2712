"""Whole programs, unedited: eagerly, compiled, and as loops that stay loops."""

import logging

import numpy as np
import pytest
from programs import PROGRAMS as BENCHMARKED
from python_programs import PROGRAMS
from scalar_kernels import KERNELS
from selections import SELECTIONS
from support import assert_same, check_forward_mode

import nbtrace as nt

POINT = np.array([0.62, 0.35, 0.71, 0.48, 0.53, 0.29, 0.84, 0.17])


def assert_gradient(function, args, value, gradient):
    x, *rest = args
    direction = np.random.default_rng(1).standard_normal(x.shape)
    above, below = (function(x + h * direction, *rest) for h in (1e-6, -1e-6))
    np.testing.assert_allclose(value, function(*args), 1e-11)
    np.testing.assert_allclose(np.sum(gradient * direction), (above - below) / 2e-6, 1e-5)


@pytest.mark.sampled(one_in=3)
@pytest.mark.parametrize("program", PROGRAMS)
def test_value_and_gradient(program, caplog):
    assert_gradient(program, [POINT], *nt.value_and_grad(program)(POINT))
    compiled = nt.trace(nt.value_and_grad(program))
    with caplog.at_level(logging.INFO, "nbtrace"):
        for point in (POINT, POINT[::-1].copy()):
            assert_gradient(program, [point], *compiled(point))
    assert compiled.stats.traces == 1 and "unrolled" not in caplog.text


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", BENCHMARKED)
def test_the_benchmarks_programs(name):
    function, args = BENCHMARKED[name]()
    compiled = nt.partial_trace(nt.value_and_grad(function))
    for run in (compiled, nt.value_and_grad(function)):
        assert_gradient(function, args, *run(*args))
    assert not compiled.stats.fallbacks


@pytest.mark.sampled(one_in=5)
@pytest.mark.parametrize("name", SELECTIONS)
def test_programs_whose_sizes_depend_on_values(name):
    function, (x, *rest) = SELECTIONS[name]()
    compiled, direction = nt.trace(nt.value_and_grad(function)), x * np.cos(np.arange(x.shape[-1]))
    step = 1e-10 if name == "escape_time" else 1e-8  # too short to reach a jump
    for point in (x, x * 1.01):
        value, gradient = compiled(point, *rest)
        above, below = (function(point + h * direction, *rest) for h in (step, -step))
        np.testing.assert_allclose(value, function(point, *rest), 1e-9)
        np.testing.assert_allclose(np.sum(gradient * direction), (above - below) / (2 * step), 2e-3)
    assert compiled.stats.traces <= 2 and not compiled.stats.fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_kernels_in_every_mode(name):
    function, args = KERNELS[name](19)
    expected = nt.value_and_grad(function)(*args)
    assert_gradient(function, args, *expected)
    for options in ({}, {"opt_level": 0}, {"backend": "numpy"}):
        assert_same(nt.trace(nt.value_and_grad(function), **options)(*args), expected)
    check_forward_mode(nt.trace(function), args)
    stacks = [np.stack([x, 2 * x]) for x in args]
    assert_same(nt.trace(nt.vmap(nt.grad(function)))(*stacks)[0], expected[1])


@pytest.mark.parametrize("name", KERNELS)
def test_the_graph_does_not_grow_with_the_loops(name):
    def nodes(size):
        function, args = KERNELS[name](size)
        report = nt.inspect(nt.value_and_grad(function), backend="numpy")(*args)
        return sum(1 for _ in report["traced"].graph.walk())

    assert nodes(30) == nodes(900)


@pytest.mark.sampled(one_in=4)
@pytest.mark.parametrize("name", KERNELS)
def test_many_sizes_share_a_program(name):
    compiled = nt.trace(nt.value_and_grad(KERNELS[name](3)[0]))
    for size in range(10, 60):
        function, args = KERNELS[name](size)
        result = compiled(*args)
        if size % 16 == 0:
            assert_gradient(function, args, *result)
    assert compiled.stats.compiles <= 3
