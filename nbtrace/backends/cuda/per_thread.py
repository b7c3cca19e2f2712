"""Rewrite each kernel as what one thread does, which is all that is left to print.

    for j < 1000 across=threads {      for step < 4 {
      store %row[j], %0                  when nonnegative=999-thread-256*step {
    }                          →           store %row[thread+256*step], %0 } }
    store %out[i], %1                  when nonnegative=-thread { store %out[i], %1 }

Scratch becomes an operand, with a part for each block or thread.
"""

from collections.abc import Sequence
from typing import Any

from nbtrace.backends.cuda.code import (
    BLOCK_SCRATCH,
    THREAD_SCRATCH,
    Code,
    as_kernel,
    inside,
    is_private,
    is_spread,
    opened,
    replaced,
    variable,
)
from nbtrace.backends.cuda.storage import MOST_IN_REGISTERS
from nbtrace.backends.nests import ACCESSES, map_steps, rebuilt, with_body, with_symbols, within
from nbtrace.ir import Graph, Node, Value, dims, loops
from nbtrace.ir.dims import Dim, Expr, Shape


def per_thread(graph: Graph) -> Graph:
    return map_steps(graph, {loops.kernel: lambda k: [k] if "thread" in k.attrs else _kernel(k)})


def _kernel(kernel: Node) -> list[Node]:
    attrs: dict[str, Any] = {
        "task": dims.symbol("block"),
        "tasks": 1,
        "thread": dims.symbol("thread"),
    }
    attrs |= {name: attr for name, attr in kernel.attrs.items() if name != "body"}
    code, before = Code(kernel.location), Code(kernel.location)
    _emit(code, opened(kernel), attrs["thread"], attrs["threads"])
    if not any(node.has_effect for node in code.nodes):
        return []  # its arrays are empty
    nodes = _with_scratch(code.nodes, before, **attrs)
    return [*before.nodes, as_kernel(kernel.attrs["body"].name, nodes, kernel.location, **attrs)]


def _emit(code: Code, nodes: Sequence[Node], thread: Expr, threads: int) -> None:
    for node in nodes:
        code.location = node.location
        if is_spread(node):
            _emit_share(code, node, thread, threads)
        elif "body" in node.attrs:
            inner = Code(node.location)
            _emit(inner, inside(node), thread, threads)
            code.add(with_body(node, inner.nodes))
        elif node.op in (loops.store, loops.accumulate) and not is_private(node.operands[0]):
            with code.when(-thread if threads > 1 else 0):
                code.add(node)
        else:
            code.add(node)


def _emit_share(code: Code, loop: Node, thread: Expr, threads: int) -> None:
    """A fixed number of steps can be unrolled, which keeps what they index in registers."""
    extent = loop.attrs["extent"]
    if not isinstance(extent, int) or extent > threads * MOST_IN_REGISTERS:
        code.add(with_body(loop, inside(loop), start=thread, step=threads))
        return

    def step(position: Dim) -> None:
        with code.when(extent - 1 - position if extent % threads else 0):
            code.nodes += with_symbols(inside(loop), {variable(loop): position})

    if extent > threads:
        with code.loop(-(-extent // threads), loop.attrs["kind"], dims.symbol("step")) as number:
            step(thread + number * threads)
    elif extent:
        step(thread)


def _with_scratch(
    nodes: list[Node], before: Code, *, task: Expr, tasks: Dim, thread: Expr, threads: int
) -> list[Node]:
    """The threads' parts are interleaved, so that their accesses coalesce."""
    moved: dict[Value, tuple[Value, Shape]] = {}
    for node in within(nodes):
        if (space := node.attrs.get("space")) in (BLOCK_SCRATCH, THREAD_SCRATCH):
            last, at = ((threads,), (thread,)) if space == THREAD_SCRATCH else ((), ())
            dtype, shape, _ = node.result.type
            moved[node.result] = before.alloc(dtype, (tasks, *shape, *last)), at

    def redirected(node: Node) -> Node:
        if node.op not in ACCESSES or node.operands[0] not in moved:
            return node
        buffer, at = moved[node.operands[0]]
        attrs = {**node.attrs, "index": (task, *node.attrs["index"], *at)}
        return Node(node.op, [buffer, *node.operands[1:]], attrs, node.location)

    return rebuilt(replaced(nodes, {v.node: [] for v in moved if v.node}), {}, redirected)
