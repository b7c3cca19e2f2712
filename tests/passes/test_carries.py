"""Where a loop keeps its carries."""

import numpy as np
import pytest
from support import check, normal

import nbtrace as nt
from nbtrace.passes.carries import Home, plan_carries
from nbtrace.passes.target import Target


def written(c, x):
    c = c.copy()
    c[3] = x[0]
    return c, None


STEPS = {
    "accumulated": (lambda c, x: (c + x, None), Home.IN_PLACE),
    "written": (written, Home.IN_PLACE),
    "read on the way": (lambda c, x: (np.sin(c) + x, None), Home.IN_PLACE),
    "read first": (lambda c, x: (c + np.sum(c * x), None), Home.IN_PLACE),
    "shifted": (lambda c, x: (np.roll(c, 1) + x, None), Home.ALTERNATING),
    "reversed": (lambda c, x: (c[::-1] + c * x, None), Home.ALTERNATING),
    "read again": (lambda c, x: (c + x, np.sum(c * (c + x).sum())), Home.ALTERNATING),
    "old stacked": (lambda c, x: (np.roll(c, 1) + x, c), Home.STACKED_BEFORE),
    "new stacked": (lambda c, x: (np.roll(c, 1) + x,) * 2, Home.STACKED_AFTER),
}


def loop_of(step, reverse=False):
    return lambda start, xs: nt.scan(step, start, xs[2:], reverse=reverse)


@pytest.mark.parametrize("name", STEPS)
def test_no_step_copies_a_large_carry(name):
    step, home = STEPS[name]
    report = nt.inspect(loop_of(step))(normal(300), normal(9, 300))
    (scan,) = (node for node in report["fusion"].graph.nodes if node.op.name == "scan")
    assert [carry.home for carry in plan_carries(scan, Target())] == [home]
    (loop,) = (node for node in report["lower"].graph.nodes if node.op.name == "for")
    kernels = [node.attrs["body"] for node in loop.attrs["body"].nodes if node.op.name == "kernel"]
    assert kernels and "copy" not in [kernel.name for kernel in kernels]


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("width", [5, 37])
@pytest.mark.parametrize("name", STEPS)
def test_every_length(name, width, reverse):
    run = loop_of(STEPS[name][0], reverse)
    for length in (0, 1, 2, 3):
        check(run, normal(width), normal(2 + length, width), configurations=[{}])


@pytest.mark.parametrize("reverse", [False, True])
def test_one_program_serves_any_length_with_carries_stacked_twice(reverse):
    def step(carry, x):
        a, b, c = carry
        new = np.roll(a, 1) + x
        return (new, new, c + b), (a, new, new, a, b)

    def run(start, xs):
        return nt.scan(step, (start, start, start * 2), xs, reverse=reverse)

    for width in (2, 37):
        check(lambda start, xs: run(start, xs[2:]), normal(width), normal(7, width), dynamic=True)
        check(run, normal(width), normal(0, width))


def scaled_inside(a, b):
    for _ in range(20):
        a[0] += 1
        for _ in range(20):
            a *= 0.99


def copied_inside(a, b):
    for j in range(1, 20):
        a[j - 1] = 0.3 * a[j]
        for i in range(j):
            a[j] = 0.3 * b[i]
            b[...] = a


@pytest.mark.parametrize("kernel", [scaled_inside, copied_inside])
def test_a_write_to_a_part_before_an_inner_loop_that_rewrites_the_whole(kernel):
    def f(a, b):
        kernel(a := a.copy(), b := b.copy())
        return a, b

    args = normal(24, 5), normal(24, 5, seed=1)
    check(f, *args)
    check(nt.grad(lambda a, b: np.sum(np.sin(sum(f(a, b)))), (0, 1)), *args)
