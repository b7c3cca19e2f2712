"""Have small programs meet the rewrites that are otherwise kept for large arrays."""

import contextlib
import importlib
from unittest import mock

# Each decides only whether a rewrite pays, so any value must give the right result.
LOWERED = {
    "backends.cpu.alignment": {
        "SHORTEST_ROW_BYTES": 16,
        "FEWEST_LOADS_TO_PAD": 0,
        "FEWEST_LOADS_TO_COPY": 1,
    },
    "backends.cpu.epilogues": {"FEWEST_COLUMNS": 2},
    "backends.cpu.jam": {"FEWEST": 4},
    "backends.cpu.parallelise": {
        "LEAST_TASK_WORK": 8,
        "WORK_PER_COPIED_ELEMENT": 1,
        "LEAST_WORK_PER_COPIED_ELEMENT": 0,
    },
    "backends.cpu.prefetching": {"LEAST_BYTES": 0, "LEAST_STACK_BYTES": 0},
    "backends.cpu.products": {"LEAST_TASK_TERMS": 64},
    "backends.cpu.tile": {"FEWEST_ELEMENTS": 16},
    "passes.column_major": {"FEWEST_ELEMENTS": 4, "LONGEST_RECORD": 1, "SHORTEST_COLUMN": 2},
    "passes.factoring": {"FEWEST_ELEMENTS": 2},
    "passes.likely_cases": {"FEWEST_ELEMENTS": 2},
    "passes.outlining": {"LEAST_NODES": 16, "LEAST_SHARE": 0, "SHORTEST_RUN": 8},
    "passes.overlays": {"FEWEST_ELEMENTS": 4},
    "passes.product_sums": {"SHORTEST_SIDE": 2},
    "passes.shared_checks": {"FEWEST_ELEMENTS": 2},
    "passes.statements": {"SMALLEST_PRODUCT": 64, "WORTH_SHARING": 16},
    "passes.wavefronts": {"FEWEST_COLUMNS": 16},
    "passes.winners": {"FEWEST_CANDIDATES": 2, "FEWEST_ELEMENTS": 4},
}


@contextlib.contextmanager
def lowered():
    with contextlib.ExitStack() as stack:
        for module, values in LOWERED.items():
            stack.enter_context(
                mock.patch.multiple(importlib.import_module(f"nbtrace.{module}"), **values)
            )
        yield
