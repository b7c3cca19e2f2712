"""The order of the passes, as plain lists, and the loop that runs them."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

from nbtrace.ir import Graph
from nbtrace.passes.accumulation import accumulation
from nbtrace.passes.axis_order import axis_order
from nbtrace.passes.buffer_planning import buffer_planning
from nbtrace.passes.column_major import column_major
from nbtrace.passes.common_subexpressions import common_subexpressions
from nbtrace.passes.constant_folding import constant_folding
from nbtrace.passes.correlations import correlations
from nbtrace.passes.dead_data import dead_data
from nbtrace.passes.decompose import decompose
from nbtrace.passes.deferred_sums import deferred_sums
from nbtrace.passes.explicit_copies import explicit_copies
from nbtrace.passes.factoring import factoring
from nbtrace.passes.forwarding import forwarding
from nbtrace.passes.fusion import fusion
from nbtrace.passes.inline import inline
from nbtrace.passes.likely_cases import likely_cases
from nbtrace.passes.loop_batching import loop_batching
from nbtrace.passes.loop_invariants import loop_invariants
from nbtrace.passes.lower import lower
from nbtrace.passes.mirrors import mirrors
from nbtrace.passes.outlining import outlining
from nbtrace.passes.overlays import overlays
from nbtrace.passes.product_sums import product_sums
from nbtrace.passes.row_indexing import row_indexing
from nbtrace.passes.shared_checks import shared_checks
from nbtrace.passes.simplify import simplify
from nbtrace.passes.speculation import speculation
from nbtrace.passes.split_complex import split_complex
from nbtrace.passes.stencil_sums import stencil_sums
from nbtrace.passes.swaps import swaps
from nbtrace.passes.symmetric_products import symmetric_products
from nbtrace.passes.target import Target
from nbtrace.passes.wavefronts import wavefronts
from nbtrace.passes.winners import winners
from nbtrace.passes.zero_guards import zero_guards

Pass = Callable[[Graph], Graph]
Hook = Callable[[str, Graph, float], None]


def simplifying_passes() -> list[Pass]:
    """Those that a joint graph goes through before it is split. They add nothing to be saved."""
    return [
        dead_data,
        constant_folding,
        simplify,
        loop_invariants,
        common_subexpressions,
        dead_data,
    ]


def default_pipeline() -> list[Pass]:
    """The graph-level passes, as a new list to edit and to give to `trace(passes=...)`."""
    return [
        dead_data,
        constant_folding,
        row_indexing,
        correlations,
        simplify,
        axis_order,
        loop_invariants,
        common_subexpressions,
        dead_data,
        accumulation,
        swaps,
        product_sums,
        loop_batching,
        wavefronts,
        forwarding,
        symmetric_products,
        column_major,
        stencil_sums,
        mirrors,
        overlays,
    ]


def array_passes(
    opt_level: int, custom: Sequence[Pass] | None, target: Target, speculates: bool
) -> list[Pass]:
    """From the traced graph to the one that is lowered, or that the NumPy back end interprets."""
    optional = default_pipeline() if opt_level >= 1 else []
    fusing = [given(fusion, target=target)] if opt_level >= 2 else []
    chosen = optional if custom is None else custom
    guards = [likely_cases, speculation] if speculates else [zero_guards]
    real = [inline, *guards, given(decompose, target=target), split_complex]
    last: list[Pass] = [winners, factoring, shared_checks] if speculates else []
    last += [deferred_sums] * (target.spreads_rows and opt_level > 0)
    last += [outlining] * (opt_level >= 2 and not target.spreads_rows)
    return [*real, *chosen, *last, explicit_copies, *fusing]


def loop_passes(target: Target, scheduling: Sequence[Pass]) -> list[Pass]:
    """On to the loop IR that a back end prints. Scheduling is the back end's own."""
    return [given(lower, target=target), *scheduling, given(buffer_planning, target=target)]


def given(function: Callable[..., Graph], **arguments: Any) -> Pass:
    """A pass with its further arguments supplied, under its own name."""
    return functools.wraps(function)(functools.partial(function, **arguments))


def run(passes: Sequence[Pass], graph: Graph, hook: Hook) -> Graph:
    """After each pass, `hook` gets its name, its result and the seconds that it took."""
    for transform in passes:
        name, start = getattr(transform, "__name__", type(transform).__name__), time.perf_counter()
        try:
            graph = transform(graph)
        except Exception as error:
            error.add_note(f"This was raised in the pass `{name}`.")
            raise
        hook(name, graph, time.perf_counter() - start)
    return graph
