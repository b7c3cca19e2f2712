"""How a trace treats what it meets, and the signals with which it asks to start again."""

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import Any


@dataclass
class Choices:
    """An attempt to trace that learns better changes these, and raises `Retrace`.

    The sets hold labels, of sources and of the places where Python is called at run time.
    """

    varying: set[str]  # have changed: numbers are inputs, and functions are known by their code
    unfreezable: set[str]  # arrays that change too often to be constants
    at_run_time: set[str]  # objects and calls that only the running program may touch
    examples: dict[Hashable, Any]  # what those calls have given
    capture_as_const: bool = False
    frozen: set[str] = field(default_factory=set)  # arrays whose values Python needs
    fixed: set[str] = field(default_factory=set)  # results of calls whose values Python needs
    short_circuits: set[str] = field(default_factory=set)  # `any` and `all` that need branches
    ragged_maps: set[str] = field(default_factory=set)  # each `vmap` in which sizes differ
    refusals: dict[str, str] = field(default_factory=dict)  # why a library's call is not traced
    numbers_may_vary: bool = True
    converts_libraries: bool = True  # also where they are given nothing that is traced
    # How each loop that could not be staged is treated, beside the loops around it.
    loops: dict[Any, tuple[int, tuple[Any, ...]]] = field(default_factory=dict)
    loop_errors: dict[Any, str] = field(default_factory=dict)  # why, for a report
    # The short loops whose bodies are too large to unroll; and whether they may be staged.
    large_loops: set[Any] = field(default_factory=set)
    stages_large_loops: bool = True
    # Whether `t.grad is None` has depended on values; and whether it is then taken to be false.
    tests_gradients: bool = False
    assumes_gradients: bool = False
    # Whether paths have met with arrays of different fixed sizes; and whether those become late.
    has_other_sizes: bool = False
    joins_sizes: bool = False
    # The same for variables that are None or unassigned on one of them, and become a `Maybe`.
    has_absent: bool = False
    joins_absent: bool = False
    follows_layouts: bool = False  # as a write needs, to a reshape that may or may not be a view
    expands_lists: bool = False  # each item that a loop appends is an object of its own
    is_literal: bool = False  # loops unroll, and NumPy's arrays stay plain
    # The last resort: where Python needs a value it gets this call's, and a branch goes its way.
    needs_values: bool = False
    takes_values: bool = False
    staged_branches: set[str] = field(default_factory=set)  # those that are compiled even so
    decided_branches: dict[str, None] = field(default_factory=dict)


class Retrace(BaseException):
    """The choices have changed, so trace again. User code must not catch it, hence its base."""


class NoExample(BaseException):
    """Tracing cannot go on without the result of a call that it may not make."""

    def __init__(self, label: str) -> None:
        self.label = label
