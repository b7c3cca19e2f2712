"""The arguments of one call, taken apart into run-time inputs and what selects a variant."""

import inspect
from collections.abc import Callable, Collection
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import CUDA, Array, device_of, type_of
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.tracers.dispatch import plugin_of
from nbtrace.frontend.tracers.long_lists import looks_long
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import form_of, plain_array
from nbtrace.runtime.exchange import borrowed, is_foreign

# Kinds of dtype: text, objects, dates and records. Such an array is a guarded constant.
_NOT_NUMBERS = "USOMmV"


class Arguments:
    """
    Attributes:
        values: The arrays and floats, which stand at `positions` among the leaves.
        kinds: With `shapes`, a first choice of variant. Its guards look at the other leaves.
        is_whole: Whether a container is one leaf, of which only what is read counts. So are those
            at the positions and keywords `whole`.
        are_plain: Whether no leaf is a Tensor or a tracer.
    """

    __slots__ = (
        "are_plain",
        "is_whole",
        "kinds",
        "leaves",
        "positions",
        "shapes",
        "structure",
        "tree",
        "values",
    )

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], whole: Collection[Any] = ()
    ) -> None:
        self.tree: tuple[Any, ...] = (args, kwargs) if kwargs else (args,)
        self.is_whole: Callable[[Any], bool] = looks_long
        if whole:
            given = {id(x) for place, x in (*enumerate(args), *kwargs.items()) if place in whole}
            self.is_whole = lambda x: id(x) in given or looks_long(x)
        self.leaves, self.structure = pytree.flatten(self.tree, self.is_whole)
        self.values: list[Array] = []
        self.positions: list[int] = []
        self.are_plain = True
        kinds: list[Any] = [self.structure]
        shapes = []
        value: Array
        for position, leaf in enumerate(self.leaves):
            if type(leaf) is np.ndarray and leaf.dtype.kind not in _NOT_NUMBERS:
                value, shape = leaf, leaf.shape
                kinds.append(leaf.dtype)
            elif (value := runtime_value(leaf)) is not None:
                dtype, shape, _ = type_of(value)
                is_tracer, form = isinstance(leaf, Tracer), form_of(leaf)
                kind = dtype if form is Form.ARRAY else (form, dtype, is_tracer)
                kinds.append((kind, CUDA, is_tracer) if device_of(value) == CUDA else kind)
                self.are_plain = self.are_plain and not is_tracer
            else:
                kinds.append(
                    (pytree.typed_key(leaf) if isinstance(leaf, BY_VALUE) else type(leaf),)
                )
                continue
            self.values.append(value)
            self.positions.append(position)
            shapes.append(shape)
        self.kinds, self.shapes = tuple(kinds), tuple(shapes)


def runtime_value(leaf: Any) -> Array | None:
    """An input's value, not copied; or None if the leaf is no input."""
    if isinstance(leaf, Tracer):
        return leaf.value
    if is_foreign(leaf):
        return borrowed(leaf)
    if plugin_of(leaf) or (type(leaf) is np.ndarray and leaf.dtype.kind in _NOT_NUMBERS):
        return None
    is_input = isinstance(leaf, float | complex | np.ndarray | np.generic)
    return plain_array(leaf) if is_input and not isinstance(leaf, BY_VALUE) else None


def parameter_names(fn: Any, count: int) -> list[str]:
    """Names for the first positional arguments."""
    try:
        parameters = list(inspect.signature(fn).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    return [known[i] if i < len(known) else f"arg{i}" for i in range(count)]
