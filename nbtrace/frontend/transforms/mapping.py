"""The public `vmap`."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy.lib.array_utils import normalize_axis_index

from nbtrace.autodiff.batching import all_batched, map_over
from nbtrace.control.scan import batch_region
from nbtrace.control.selections import with_selections
from nbtrace.core import pytree
from nbtrace.core.errors import Ragged, located, refuse_ragged, surfacing_refusals, user_location
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.rules import Mapped
from nbtrace.core.staging import replay, stage
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.guards.choices import Retrace
from nbtrace.frontend.tracers.context import current_trace, without_stores
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.unavailable import definite
from nbtrace.frontend.tracers.values import form_of, is_numeric, lift, wrap
from nbtrace.frontend.transforms.pickling import with_recipe
from nbtrace.ir import Value, guards
from nbtrace.ir.sizes import binders, late_sizes
from nbtrace.ops.effects import host_call
from nbtrace.ops.shapes import transposed, untransposed


@with_recipe
def vmap(fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
    """`fn` for every entry along an axis of its arguments at once, with the results stacked.

    `in_axes` is an axis, None for an argument that all entries share, or a tuple with one of those,
    or a container of them, for each positional argument. Keyword arguments are mapped along their
    first axis. `out_axes` says in the same way where the results have the new axis.
    """

    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, structure = pytree.flatten(definite((args, kwargs)))
        given = tuple(in_axes) if isinstance(in_axes, list) else in_axes
        axes: list[Any] = list(_per_leaf((given, 0), structure, "in_axes"))
        positions = [i for i, axis in enumerate(axes) if axis is not None and leaves[i] is not None]
        values = [_axis_first(leaves[i], axes[i]) for i in positions]
        sizes = [shape_of(value)[0] for value in values]
        if not sizes or not all(guards.equal(size, sizes[0]) for size in sizes):
            found = [*map(guards.current_value, sizes)]
            raise ValueError(located(f"vmap needs axes of one size to map over, but has {found}."))
        has_tensors = any(form_of(leaves[i]) is Form.TENSOR for i in positions)
        results: list[Any] = []

        def run(*entries: Array) -> list[Array]:
            own = list(leaves)
            for position, entry in zip(positions, entries, strict=True):
                is_tensor = form_of(leaves[position]) is Form.TENSOR
                own[position] = wrap(entry, Form.TENSOR if is_tensor else Form.SCALAR)
                own[position].protected_as = "an argument that is mapped"
            args, kwargs = pytree.unflatten(structure, own)
            results[:] = pytree.flatten(definite(convert(fn)(*args, **kwargs)))
            return [lift(leaf) for leaf in results[0] if is_numeric(leaf)]

        with without_stores("a mapped function"), surfacing_refusals():
            outputs = zip(*_for_all_entries(run, values), strict=True)

        def stacked(leaf: Any, axis: int | None) -> Any:
            if not is_numeric(leaf):
                return leaf
            value, has_axis = next(outputs)
            if axis is None and has_axis:
                raise ValueError(
                    located("a result with out_axes=None differs from entry to entry.")
                )
            if axis is not None:
                (value,) = all_batched([value], [has_axis], sizes[0])
                value = untransposed(value, _first(axis, len(shape_of(value))))
            return wrap(value, Form.TENSOR if has_tensors else form_of(leaf))

        wanted = _per_leaf(out_axes, results[1], "out_axes")
        return pytree.unflatten(results[1], [*map(stacked, results[0], wanted)])

    return mapped


def _for_all_entries(run: Callable[..., list[Array]], values: Sequence[Array]) -> Mapped:
    """If sizes differ between them, a trace starts again, and maps the function's whole graph."""
    flags, trace, label = [True] * len(values), current_trace(), str(user_location())
    if not trace or label not in trace.choices.ragged_maps:
        try:
            return map_over(run, values, flags)
        except Ragged:
            if not trace:
                raise
            trace.choices.ragged_maps.add(label)
            raise Retrace from None
    entries = [Value(type_of(x).with_shape(shape_of(x)[1:])) for x in values]
    graph, captured = stage("mapped", run, entries)
    draws = any(node.op is host_call for node in graph.walk())  # which the entries would share
    if draws or not late_sizes(graph.outputs).isdisjoint(binders(graph.nodes)):
        refuse_ragged()
    flags += [False] * len(captured)
    graph, has_axis = batch_region(with_selections(graph), flags, shape_of(values[0])[0])
    return replay(graph, [*values, *captured]), has_axis


def _per_leaf(axes: Any, structure: pytree.Structure, name: str) -> Iterator[int | None]:
    """An axis that stands for a container serves all that is in it."""
    children = [] if structure is None else structure[2]
    parts = pytree.split(axes)
    if parts is None and structure is None:
        yield axes
        return
    own = [axes] * len(children) if parts is None else list(parts[1])
    keys = structure and structure[1] and structure[1][0]
    if isinstance(axes, dict) and keys:
        own = [axes[key] for key in keys] if axes.keys() == set(keys) else []
    if structure is None or len(own) != len(children):
        raise ValueError(located(f"{name} does not have the structure of what it describes."))
    for axis, child in zip(own, children, strict=True):
        yield from _per_leaf(axis, child, name)


def _first(axis: int, rank: int) -> list[int]:
    axis = normalize_axis_index(axis, rank)
    return [axis, *(other for other in range(rank) if other != axis)]


def _axis_first(leaf: Any, axis: int) -> Array:
    if not is_numeric(leaf) or not shape_of(value := lift(leaf)):
        message = f"vmap cannot map over a {leaf.__class__.__name__} that has no axes."
        raise ValueError(located(f"{message}\nGive that argument in_axes=None."))
    return transposed(value, _first(axis, len(shape_of(value))))
