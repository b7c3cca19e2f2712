"""Replace the ops that no kernel can run whole: linear algebra, FFTs, sorting and masks.

    %x = solve %a, %b      →      tiny:    elementwise ops, which fuse with their neighbours
                                  large:   %lu = lapack dgetrf ...;  %x = lapack dgetrs ...
                                  else:    %x = host_call ...

The last is NumPy's own function. It serves long sorts on a CPU, and large matrices that are
complex, on a GPU or without SciPy. A GPU also gets parallel forms of running sums and scatters.
"""

import functools
import sys
from collections.abc import Callable, Sequence

from nbtrace.core.primitive import Array, primitive_of
from nbtrace.core.staging import staged_into
from nbtrace.ir import Builder, Graph, Node, Value, dims, literal
from nbtrace.ir.rewriting import map_regions, rewrite_level
from nbtrace.ops import linalg
from nbtrace.ops.cumulative import recurrence
from nbtrace.ops.effects import host_op
from nbtrace.ops.external import external
from nbtrace.ops.fourier import fft
from nbtrace.ops.lapack import has_lapack, lapack
from nbtrace.ops.masking import compress, expand, nonzero
from nbtrace.ops.reductions import broadcast, prod
from nbtrace.ops.scalar_functions import scipy_special
from nbtrace.ops.shapes import transpose
from nbtrace.ops.slicing import roll, slice_
from nbtrace.ops.sorting import SHORT_SORT, argsort
from nbtrace.ops.sparse import by_gathers, sparse_product
from nbtrace.passes import (
    compaction,
    complex_runs,
    elimination,
    fft_plans,
    lapack_calls,
    prefix_sums,
    scatters,
    sorts,
    tiny_matrices,
)
from nbtrace.passes.dead_data import prune
from nbtrace.passes.target import Target

_MASKING = (compress, expand, nonzero)
_WHOLE = (
    argsort,
    lapack,
    fft,
    external,
    scipy_special,
    sparse_product,
    *_MASKING,
    *linalg.LINEAR_ALGEBRA,
)


# With this many rows, each may have a thread of its own.
MANY_ROWS = 16384

# One thread scatters an element in about the time in which all sweep so many.
SWEPT_PER_UPDATE = 1000


def _is_running_sum(node: Node) -> bool:
    """That of a gradient has its factors of 1 reversed and shifted."""
    factors = node.operands[0] if node.op is recurrence else None
    while factors and factors.node and factors.node.op in (roll, slice_):
        factors = factors.node.operands[0]
    return bool(factors and literal(factors) == 1)


def _is_too_serial(node: Node, target: Target) -> bool:
    if _is_running_sum(node):
        steps, size = node.result.type.shape[node.attrs["axis"]], node.result.type.size
        is_worth = dims.estimate(size) < MANY_ROWS * dims.estimate(steps)
    elif node.op in scatters.SCATTERS and not scatters.is_atomic(node.op, node.result.type.dtype):
        (base, updates, index, *_) = (x.type.size for x in node.operands)
        steps, is_worth = index, dims.estimate(base) <= SWEPT_PER_UPDATE * dims.estimate(updates)
    else:
        return False
    return is_worth and (steps if isinstance(steps, int) else sys.maxsize) > target.most_serial


def decompose(graph: Graph, target: Target) -> Graph:
    def is_whole(node: Node) -> bool:
        is_complex_run = node.op in (prod, recurrence) and node.result.type.is_complex
        return node.op in _WHOLE or is_complex_run or _is_too_serial(node, target)

    if not any(map(is_whole, graph.walk())):
        return graph
    graph = prune(rewrite_level(graph, _with_known_triangle), [True] * len(graph.outputs))[0]
    graph = map_regions(graph, lambda body: decompose(body, target))
    uses = graph.use_counts()
    pending = iter([[v in uses for v in n.results] for n in graph.nodes if is_whole(n)])

    def rule(builder: Builder, node: Node) -> Sequence[Value] | None:
        if not is_whole(node):
            return None
        own = Builder()  # so that the rule is not offered its own nodes
        own.location, function = node.location, _replacement(node, next(pending), target)
        results = function and staged_into(own, function, node.operands)
        builder.nodes += own.nodes
        return results

    return rewrite_level(graph, rule)


def _with_known_triangle(builder: Builder, node: Node) -> Sequence[Value] | None:
    """NumPy has no triangular solver, so its users give a Cholesky factor to the general one."""
    if node.op is not linalg.solve or node.attrs["lower"] or node.operands[0].type.is_complex:
        return None
    (a, b), transposed = node.operands, node.attrs["transposed"]
    *batch, rows, columns = range(len(a.type.shape))
    while a.node and a.node.operands and a.node.operands[0].type == a.type:
        if a.node.op is linalg.cholesky:
            return builder.emit_all(node.op, (a, b), {"lower": True, "transposed": transposed})
        if a.node.op is transpose and a.node.attrs["axes"] == (*batch, columns, rows):
            transposed = not transposed
        elif a.node.op is not broadcast:
            break
        a = a.node.operands[0]
    return None


def _replacement(
    node: Node, used: Sequence[bool], target: Target
) -> Callable[..., Sequence[Array]] | None:
    name, attrs, shape = node.op.name, dict(node.attrs), node.operands[0].type.shape
    on_host = functools.partial(host_op, op=primitive_of(node.op), attrs=tuple(attrs.items()))
    if node.op is external:
        return on_host
    if node.op is sparse_product:
        return functools.partial(by_gathers, **attrs)
    if node.op is scipy_special:
        is_exported = not node.result.type.is_complex and attrs["function"].address
        return None if target.calls_scipy and is_exported else on_host
    if node.op in _MASKING:
        return functools.partial(getattr(compaction, name), target, **attrs)
    if node.op is fft:
        return functools.partial(fft_plans.planned, target, **attrs)
    if node.op in scatters.SCATTERS:
        return functools.partial(scatters.in_parallel, primitive_of(node.op))
    if _is_too_serial(node, target):
        return functools.partial(prefix_sums.running_sum, **attrs)
    if _is_running_sum(node):
        return functools.partial(complex_runs.running_sum, **attrs)
    if node.op in (prod, recurrence):
        return functools.partial(getattr(complex_runs, name), **attrs)
    size = shape[-1] if isinstance(shape[-1], int) else 0
    is_real = not any(x.type.is_complex for x in (*node.operands, *node.results))
    is_native = target.calls_scipy and has_lapack() and is_real
    if node.op is argsort and is_real and attrs["stable"] is not False and 0 < size <= SHORT_SORT:
        return sorts.by_all_pairs
    if node.op is argsort and is_real and target.spreads_rows and 0 not in shape:
        return sorts.by_merging
    if node.op is lapack and is_native:
        return None
    if node.op in (linalg.solve, linalg.slogdet, linalg.cholesky):
        if 0 < size <= tiny_matrices.LARGEST:
            return functools.partial(getattr(tiny_matrices, name), **attrs)
        if target.spreads_rows and 0 < size <= elimination.LARGEST and is_real:
            return functools.partial(getattr(elimination, name), **attrs)
    has_elements = all(dims.is_nonnegative(size - 1) for size in shape[-2:])
    if node.op in linalg.LINEAR_ALGEBRA and is_native and has_elements:
        if attrs.pop("rounding", None):  # of `eigh` and `svd`
            attrs["used"] = used
        return functools.partial(getattr(lapack_calls, name), **attrs)
    return on_host
