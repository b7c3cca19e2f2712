"""Helpers that the tests share."""

import copy
import os
import re
import shutil
import subprocess
import sys
import textwrap
import warnings
from pathlib import Path

import numpy as np

import nbtrace as nt
from nbtrace.core import pytree
from nbtrace.ir.printer import format_graph

CONFIGURATIONS = [{"opt_level": 0}, {"opt_level": 1}, {"opt_level": 2}, {"backend": "numpy"}]
# What `check` runs by default. For the quick run, conftest.py shortens it.
CHECKED = CONFIGURATIONS

# Sums are ordered differently, and maths functions differ by a few ULP.
TOLERANCES = {np.dtype("f4"): 2e-5, np.dtype("f8"): 1e-12}
TOLERANCES |= {np.promote_types(dtype, "c8"): x for dtype, x in TOLERANCES.items()}


def normal(*shape, dtype=np.float64, seed=0):
    rng = np.random.default_rng([seed, *shape])
    x = rng.standard_normal(shape)
    return (x + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def assert_same(got, expected):
    """Structure, types, dtypes and shapes exactly; floats to rounding error of the largest."""
    (leaves, structure), (true_leaves, true_structure) = map(pytree.flatten, (got, expected))
    assert structure == true_structure
    for leaf, truth in zip(leaves, true_leaves, strict=True):
        assert type(leaf) is type(truth)
        if not isinstance(truth, np.ndarray | np.generic | float | complex):
            assert leaf == truth
            continue
        leaf, truth = np.asarray(leaf), np.asarray(truth)
        assert (leaf.dtype, leaf.shape) == (truth.dtype.newbyteorder("="), truth.shape)
        if leaf.dtype.kind not in "fc":
            np.testing.assert_array_equal(leaf, truth)
            continue
        scale = np.max(np.abs(truth), initial=0, where=np.isfinite(truth))
        tolerance = TOLERANCES[leaf.dtype]
        np.testing.assert_allclose(leaf, truth, rtol=tolerance, atol=tolerance * scale)


def check(fn, *args, configurations=None, **options):
    """The traced function returns what the plain one does."""
    with np.errstate(all="ignore"):
        expected = fn(*args)
    for configuration in configurations or CHECKED:
        assert_same(nt.trace(fn, **configuration, **options)(*args), expected)


def check_gradient(fn, *args, order=1):
    """The eager gradient matches finite differences, and every compiled one matches that."""
    nt.check_grads(fn, args, order)
    floats = [i for i, arg in enumerate(args) if np.result_type(arg).kind in "fc"]
    check(nt.value_and_grad(fn, floats), *args)


def check_forward_mode(fn, args, order=2):
    """Tangents match central differences, and so do their own derivatives in both modes."""
    floats = [i for i, x in enumerate(args) if np.result_type(x).kind in "fc"]
    points = [args[i] for i in floats]
    directions = [
        x * normal(*np.shape(x), dtype=np.result_type(x, float), seed=order + 7 * i)
        for i, x in enumerate(points)
    ]

    def of_floats(*values):
        given = dict(zip(floats, values, strict=True))
        return pytree.flatten(fn(*(given.get(i, x) for i, x in enumerate(args))))[0]

    def tangents(*values):
        return nt.jvp(of_floats, values, directions)[1]

    step = 1e-6
    above, below = (
        of_floats(*(x + h * d for x, d in zip(points, directions, strict=True)))
        for h in (step, -step)
    )
    for got, high, low in zip(tangents(*points), above, below, strict=True):
        estimate = (high - low) / (2 * step)
        noise = 1e-8 * np.max(np.abs(high), initial=0) + 1e-6 * np.max(np.abs(estimate), initial=0)
        np.testing.assert_allclose(got, estimate, 0, noise)
    if order > 1:
        nt.check_grads(tangents, points)
        check_forward_mode(tangents, points, order - 1)


def traced_graph(fn, *args, **options):
    return nt.inspect(fn, backend="numpy", opt_level=0, **options)(*args)["traced"].graph


def assert_ir(graph, expected):
    """The graph prints as `expected`, apart from indentation and its own name."""
    text = re.sub(r"^graph \w+", "graph f", format_graph(graph, locations=False))
    assert text == textwrap.dedent(expected).strip()


def run_python(source, **options):
    """Run some code in a new process, and return what it printed."""
    return _run([sys.executable, "-c", textwrap.dedent(source)], **options)


def run_script(path, *arguments, **options):
    return _run([sys.executable, path, *map(str, arguments)], **options)


def run_ranks(count, path, *arguments):
    """A script under MPI, which can import these helpers. A rank that fails ends the others."""
    mpiexec = shutil.which("mpiexec", path=Path(sys.executable).parent) or "mpiexec"
    command = [mpiexec, "-n", count, sys.executable, "-m", "mpi4py", path, *arguments]
    return _run([*map(str, command)], env=os.environ | {"PYTHONPATH": str(Path(__file__).parent)})


def _run(command, **options):
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def outcome_of(fn, *args):
    """The result, or the class of the error."""
    try:
        return fn(*args)
    except nt.Error:
        raise
    except Exception as error:
        return type(error)


def check_story(make, calls, transform=lambda fn: fn, **options):
    """Over some calls, a traced function does all that the plain one does. Returns its counters.

    `make()` gives a new function, and another that gives all the state which that may change.
    """
    stories, traced = [], None
    for is_traced in (False, True):
        fn, observe = make()
        fn = traced = nt.trace(transform(fn), **options) if is_traced else transform(fn)
        with warnings.catch_warnings():
            warnings.simplefilter("error", nt.FallbackWarning)
            stories.append([(outcome_of(fn, x), copy.deepcopy(observe())) for x in calls])
    assert_same(stories[1], stories[0])
    assert traced.stats.traces
    return traced.stats
