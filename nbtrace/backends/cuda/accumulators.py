"""Let each thread keep its running values in registers, and combine the threads' at the end.

    for j across=threads {             %own = alloc space=registers
      accumulate %out[i], %0   →       for j across=threads { accumulate %own[], %0 }
    }                                  %1 = combine_threads (load %own[])
                                       accumulate %out[i], %1

That happens outside as many loops as possible. A long sum of floats also keeps its rounding error.
"""

import math
from collections.abc import Sequence

from nbtrace.backends.cuda.code import (
    REGISTERS,
    Code,
    Site,
    extents,
    indices,
    inside,
    is_private,
    is_spread,
    reductions,
    replaced,
)
from nbtrace.backends.cuda.machine import Machine
from nbtrace.backends.cuda.spreading import MOST_RUNNING_VALUES
from nbtrace.backends.nests import ACCESSES, map_steps, with_body, within
from nbtrace.ir import Graph, Node, Value, dims, loops

# By the size of a float, the terms that one thread adds without compensation. A sum of that many
# equal terms may be off by a few parts in 10**7, or in 10**13.
PLAIN_TERMS = {4: 32, 8: 2048}


def accumulators(graph: Graph, machine: Machine) -> Graph:
    def rule(kernel: Node) -> list[Node]:
        return [
            kernel if "thread" in kernel.attrs else with_body(kernel, _own(inside(kernel), machine))
        ]

    return map_steps(graph, {loops.kernel: rule})


def _own(nodes: Sequence[Node], machine: Machine) -> list[Node]:
    result: list[Node] = []
    for node in nodes:
        if "body" not in node.attrs:
            result.append(node)
            continue
        before, after, redirected = Code(node.location), Code(node.location), {}
        for site in _only_accumulated(node):
            is_long = _is_long(site, machine)
            if _gains(site, is_long):
                redirected[site.node] = _keep(site, is_long, before, after)
        body = _own(replaced(inside(node), redirected), machine)
        result += [*before.nodes, with_body(node, body), *after.nodes]
    return result


def _only_accumulated(loop: Node) -> list[Site]:
    """The reductions in a loop whose results it does not look at."""
    if loop.op is not loops.for_ or loop.attrs["kind"] == loops.SEQUENTIAL:
        return []
    found = reductions([loop])
    nodes = {site.node for site in found}
    seen = {n.operands[0] for n in within([loop]) if n.op in ACCESSES and n not in nodes}
    return [site for site in found if site.buffer not in seen and not is_private(site.buffer)]


def _gains(site: Site, is_long: bool) -> bool:
    if site.spread is None:
        is_variable = site.buffer.node is not None and not site.buffer.type.shape
        return not site.coordinates and (is_long or not is_variable)
    if any("across" in loop.attrs for loop in site.coordinates):
        return False  # each thread or block has places of its own
    count = dims.product(extents(site.coordinates))
    is_few = isinstance(count, int) and count <= MOST_RUNNING_VALUES
    return is_few or site.spread is site.nest[0]


def _is_long(site: Site, machine: Machine) -> bool:
    dtype = site.buffer.type.dtype
    if dtype.kind != "f" or site.node.attrs["combine"] != "add":
        return False
    terms = 1.0
    for loop in set(site.nest) - set(site.coordinates):
        extent = loop.attrs["extent"]
        step = machine.most_threads if is_spread(loop) else loop.attrs.get("step", 1)
        terms *= (
            -(-extent // step) if isinstance(extent, int) and isinstance(step, int) else math.inf
        )
    return terms > PLAIN_TERMS[dtype.itemsize]


def _keep(site: Site, is_long: bool, before: Code, after: Code) -> list[Node]:
    """What replaces the accumulation."""
    nest, dtype, combine = site.coordinates, site.buffer.type.dtype, site.node.attrs["combine"]
    code, term, index = Code(site.node.location), site.node.operands[1], indices(nest)
    own = before.accumulator(nest, dtype, combine, space=REGISTERS)
    error = before.accumulator(nest, dtype, combine, space=REGISTERS) if is_long else None
    if error:
        old = code.load(own, index)
        code.store(own, new := code.apply("add", old, term), index)
        lost = code.apply("subtract", term, code.apply("subtract", new, old))
        code.accumulate(error, lost, index, "add")
    else:
        code.accumulate(own, term, index, combine)
    with after.like(nest):
        total = after.load(own, index)
        if error:
            total = _corrected(after, total, after.load(error, index))
        if site.spread:
            total = after.emit(loops.combine_threads, total, combine=combine)
        after.accumulate(site.buffer, total, site.node.attrs["index"], combine)
    return code.nodes


def _corrected(code: Code, total: Value, error: Value) -> Value:
    """The error of an infinite sum is NaN, which must not get into it."""
    infinity = code.constant(total.type.dtype.type(math.inf))
    is_finite = code.apply("less", code.apply("absolute", error), infinity)
    return code.apply("where", is_finite, code.apply("add", total, error), total)
