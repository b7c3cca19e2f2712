"""What a program's schedule for a real GPU asks of it."""

import functools

import pytest

import nbtrace as nt
from nbtrace.backends.cuda.machine import Machine
from nbtrace.ir import dims, loops


def steps_of_a_thread(nodes):
    """The most iterations of innermost loops that one thread runs."""
    total = 1
    for node in nodes:
        trips = dims.estimate(node.attrs.get("extent", 1)) / dims.estimate(
            node.attrs.get("step", 1)
        )
        total += trips * max((steps_of_a_thread(x.nodes) for x in node.regions), default=0)
    return total


def schedule(fn, *args):
    """The launches, the calls to the host, and the longest work of a thread."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "nbtrace.runtime.compiler.gpu_machine", functools.partial(Machine, has_fft=True)
        )
        program = nt.inspect(fn, backend="cuda")(*args).stages[-1].graph

    def count(graph, op):
        inner = (x for x in graph.nodes if x.op is loops.for_)
        repeated = (dims.estimate(x.attrs["extent"]) * count(x.attrs["body"], op) for x in inner)
        return sum(x.op is op for x in graph.nodes) + sum(repeated)

    kernels = [x for x in program.walk() if x.op is loops.kernel]
    longest = max(steps_of_a_thread(x.attrs["body"].nodes) for x in kernels)
    return count(program, loops.kernel), count(program, loops.host), longest
