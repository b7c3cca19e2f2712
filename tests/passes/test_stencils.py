"""The gradients of loops that work in place go over their arrays no more often than they must."""

import numpy as np
import pytest
from support import assert_same, normal

import nbtrace as nt


def periodic(u, _, steps):
    for _ in range(steps):
        u[1:] -= 0.4 * (u[1:] - u[:-1])
        u[0] = u[-1]


def two_buffers(a, b, steps):
    for _ in range(steps):
        b[1:-1] = 0.3 * (a[:-2] + a[2:])
        a[1:-1] = 0.3 * (b[:-2] + b[2:])


def every_other_row(u, f, steps):
    for _ in range(steps):
        for k in (1, 2):
            u[k:-1:2] = 0.25 * (u[k - 1 : -2 : 2] + u[k + 1 :: 2] - f[k:-1:2])


def reflections(a, _, steps):
    for k in range(steps):
        v = a[k:, k].copy()
        v[0] += np.sqrt(v @ v)
        a[k:, k:] -= np.outer(v, v @ a[k:, k:]) * (2 / (v @ v))


KERNELS = [periodic, two_buffers, every_other_row, reflections]


def gradient_of(kernel):
    def loss(a, b, steps):
        a, b = a.copy(), b.copy()
        kernel(a, b, steps)
        return np.sum(a**3)

    return nt.value_and_grad(loss, (0, 1))


def arguments():
    return normal(48, 30), normal(48, 30, seed=1)


@pytest.mark.parametrize("kernel", KERNELS)
def test_no_step_copies_its_array(kernel):
    graph = nt.inspect(gradient_of(kernel), backend="cpu")(*arguments(), 25)["fusion"].graph
    steps = [node.attrs["body"] for node in graph.nodes if node.op.name == "scan"]
    copied = [x.result.type.size for step in steps for x in step.walk() if x.op.name == "copy"]
    assert len(steps) == 2 and 48 * 30 not in copied


def test_a_gradient_clears_its_second_buffer_while_it_adds_to_it():
    graph = nt.inspect(gradient_of(two_buffers), backend="cpu")(*arguments(), 25)["fusion"].graph
    backward = [node for node in graph.nodes if node.op.name == "scan"][-1].attrs["body"]
    assert sum(node.op.name in ("fused", "update") for node in backward.nodes) == 1


@pytest.mark.sampled(one_in=2)
@pytest.mark.parametrize("kernel", KERNELS)
def test_any_number_of_steps(kernel):
    gradient, args = gradient_of(kernel), arguments()
    traced = nt.trace(gradient, backend="cpu")
    for steps in (25, 24, 0, 1, 2):
        assert_same(traced(*args, np.int64(steps)), gradient(*args, steps))
    assert_same(args, arguments())


def test_a_carry_that_a_step_writes_to_is_not_the_loop_s_operand():
    def run(start, rows):
        def step(carry, row):
            carry = carry.copy()
            carry[0] = row[0]
            return np.roll(carry, 1) + row, None

        return nt.scan(step, start, rows)[0] + start

    traced = nt.trace(run, backend="cpu", dynamic=True)
    for count in (2, 3):
        start, rows = normal(40), normal(count, 40)
        assert_same(traced(start, rows), run(start, rows))
        assert_same(start, normal(40))


def test_a_nest_s_gradient_copies_neither_its_array_nor_its_inner_stacks():
    def orthogonalise(q, a, steps):
        for k in range(steps):
            q[:, k] = a[:, k]
            for j in range(k):
                q[:, k] -= (q[:, j] @ q[:, k]) * q[:, j]
            q[:, k] /= np.sqrt(q[:, k] @ q[:, k])

    gradient, args = gradient_of(orthogonalise), (normal(60, 40), normal(60, 40, seed=1), 40)
    graph = nt.inspect(gradient, backend="cpu")(*args)["explicit_copies"].graph
    inside = [x for node in graph.nodes for region in node.regions for x in region.walk()]
    assert max(x.result.type.size for x in inside if x.op.name in ("copy", "stow")) <= 60
    for backend in ("cpu", "numpy"):
        assert_same(nt.trace(gradient, backend=backend)(*args), gradient(*args))
