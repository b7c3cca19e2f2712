"""Run a Python function on tracers, to get its graph and all that the graph assumes."""

import enum
import inspect
import types
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import attributed_to, unsupported
from nbtrace.core.primitive import Array, type_of
from nbtrace.core.staging import stage
from nbtrace.frontend.conversion import Packing, form_of, plain_array, supported_dtype, unpack
from nbtrace.frontend.outside import Watch
from nbtrace.frontend.tracer import Form, NeedsValue, Tracer
from nbtrace.ir import Graph, Value, dims, guards
from nbtrace.ir.dims import Dim, Shape, Variable
from nbtrace.ir.graph import Location
from nbtrace.ir.types import Type

# Sizes 0 and 1 change what NumPy does (broadcasting, empty reductions), so they are never symbolic.
LEAST_SYMBOLIC_SIZE = 2

_BY_VALUE = (type(None), bool, int, complex, str, bytes, range, np.dtype, enum.Enum, np.generic)
_IMMUTABLE = (*_BY_VALUE, float, type, types.FunctionType, type(...))

Axis = tuple[int, int]  # an input's number, and one of its axes


class _Identity:
    """A key that is equal only for the very same object, which it keeps alive."""

    def __init__(self, thing: Any) -> None:
        self.thing = thing

    def __hash__(self) -> int:
        return id(self.thing)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Identity) and other.thing is self.thing


class Arguments:
    """The arguments of one call, taken apart.

    Attributes:
        values: The run-time inputs, which stand at `positions` among the leaves.
        kinds: All that selects a variant, apart from the inputs' `shapes`.
    """

    __slots__ = ("kinds", "leaves", "positions", "shapes", "structure", "values")

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.leaves, self.structure = pytree.flatten((args, kwargs) if kwargs else (args,))
        self.values: list[Array] = []
        self.positions: list[int] = []
        kinds: list[Hashable] = [self.structure]
        shapes = []
        value: Array
        for position, leaf in enumerate(self.leaves):
            if type(leaf) is np.ndarray:
                value, shape = leaf, leaf.shape
                kinds.append(leaf.dtype)
            elif (value := _runtime_value(leaf)) is not None:
                dtype, shape, _ = type_of(value)
                form = form_of(leaf)
                kinds.append(dtype if form is Form.ARRAY else (form, dtype))
            else:
                kinds.append(_static_key(leaf))
                continue
            self.values.append(value)
            self.positions.append(position)
            shapes.append(shape)
        self.kinds, self.shapes = tuple(kinds), tuple(shapes)


def _runtime_value(leaf: Any) -> Array | None:
    if isinstance(leaf, Tracer):
        return leaf.value
    is_input = isinstance(leaf, float) or hasattr(type(leaf), "__array__")
    return plain_array(leaf) if is_input and not isinstance(leaf, str | bytes) else None


def _static_key(leaf: Any) -> Hashable:
    if isinstance(leaf, _BY_VALUE):
        return (pytree.typed_key(leaf),)
    if isinstance(leaf, types.MethodType):
        return _Identity(leaf.__self__), _Identity(leaf.__func__)
    if isinstance(leaf, slice):
        return slice, *map(_static_key, (leaf.start, leaf.stop, leaf.step))
    return _Identity(leaf)


class _Plan(NamedTuple):
    """What is symbolic and what is static in one attempt to trace."""

    shapes: list[Shape]
    sizes: dict[Variable, int]
    fixed: frozenset[int]


@dataclass
class Capture:
    """
    Attributes:
        captured: The values of an enclosing `grad` that the graph's last inputs stand for.
        fixed: The Python floats, by position among the leaves, whose values the trace needed.
    """

    graph: Graph
    captured: list[Array]
    results: Packing
    shapes: Sequence[Shape]
    guards: Collection[guards.Condition]
    fixed: Mapping[int, Hashable]
    watch: Watch

    def sizes_for(self, shapes: Sequence[Shape]) -> dict[Variable, int] | None:
        """The symbols' values, if the graph serves inputs of these shapes."""
        if list(map(len, shapes)) != list(map(len, self.shapes)):
            return None
        pairs: Any = [
            p
            for own, given in zip(self.shapes, shapes, strict=True)
            for p in zip(own, given, strict=True)
        ]
        sizes = {dims.variable(dim): size for dim, size in pairs if dims.is_symbol(dim)}
        fits = (
            all(size >= LEAST_SYMBOLIC_SIZE for size in sizes.values())
            and all(dims.evaluate(dim, sizes) == size for dim, size in pairs)
            and all(guard.test(sizes) for guard in self.guards)
        )
        return sizes if fits else None

    def is_current(self, leaves: Sequence[Any]) -> bool:
        for position, key in self.fixed.items():
            if isinstance(leaves[position], Tracer) or pytree.typed_key(leaves[position]) != key:
                return False
        return self.watch.change() is None


def capture(fn: Callable[..., Any], arguments: Arguments, symbolic: Collection[Axis]) -> Capture:
    """Trace, and trace again with more made static for as long as the function asks for that."""
    # Axes of equal size are taken to be the same axis, which spares most of the restarts.
    by_size: dict[int, dims.Expr] = {}

    def dim(axis: Axis, size: Any) -> Dim:
        if axis not in symbolic or size < LEAST_SYMBOLIC_SIZE:
            return size
        return by_size.setdefault(size, dims.symbol("n", LEAST_SYMBOLIC_SIZE))

    shapes = [
        tuple(dim((number, axis), size) for axis, size in enumerate(shape))
        for number, shape in enumerate(arguments.shapes)
    ]
    plan = _Plan(shapes, {dims.variable(s): size for size, s in by_size.items()}, frozenset())
    statics = [leaf for i, leaf in enumerate(arguments.leaves) if i not in set(arguments.positions)]
    watch = Watch([(name_of(fn), fn), *((type(leaf).__name__, leaf) for leaf in statics)])
    while True:
        try:
            return _attempt(fn, arguments, plan, watch, statics)
        except NeedsValue as need:
            plan = plan._replace(fixed=plan.fixed | need.positions)
        except guards.Restart as restart:
            plan = _narrowed(plan, restart.replacements)
        except Exception:
            if not plan.sizes:
                raise
            # Either the function needs real ints, or it has a fault that it will now show again.
            plan = _narrowed(plan, plan.sizes)


def _narrowed(plan: _Plan, replacements: Mapping[Variable, Dim]) -> _Plan:
    shapes = [tuple(dims.substitute(size, replacements) for size in shape) for shape in plan.shapes]
    return _Plan(shapes, {v: n for v, n in plan.sizes.items() if v not in replacements}, plan.fixed)


def _attempt(
    fn: Callable[..., Any], arguments: Arguments, plan: _Plan, watch: Watch, statics: list[Any]
) -> Capture:
    names = _leaf_names(fn, arguments.structure)
    inputs = [
        Value(Type(supported_dtype(type_of(value).dtype), shape), name=names[position])
        for value, shape, position in zip(
            arguments.values, plan.shapes, arguments.positions, strict=True
        )
    ]
    packings: list[Packing] = []

    def run(*values: Array) -> list[Array]:
        leaves = list(arguments.leaves)
        for position, value in zip(arguments.positions, values, strict=True):
            if position not in plan.fixed:
                leaf = leaves[position]
                origins = frozenset([position]) if type(leaf) is float else None
                leaves[position] = Tracer(value, form_of(leaf), is_shared=True, origins=origins)
        args, *kwargs = given = pytree.unflatten(arguments.structure, leaves)
        result = fn(*args, **(kwargs[0] if kwargs else {}))
        with attributed_to(_definition(fn)):
            _refuse_writes(given, leaves, arguments.structure, watch)
            outputs, packing = unpack(result, lambda leaf: _is_array(leaf, statics))
        packings.append(packing)
        return outputs

    with guards.assuming(plan.sizes) as assumptions:
        graph, captured = stage(name_of(fn), run, inputs)
    fixed = {position: pytree.typed_key(arguments.leaves[position]) for position in plan.fixed}
    return Capture(graph, captured, packings[0], plan.shapes, assumptions.guards, fixed, watch)


def _is_array(leaf: Any, statics: list[Any]) -> bool:
    """Whether a leaf of the result is an output. Any other is returned as it is by every call."""
    if isinstance(leaf, Tracer) or isinstance(leaf, np.ndarray):  # noqa: SIM101
        return True
    if isinstance(leaf, _IMMUTABLE) or any(leaf is static for static in statics):
        return False
    raise unsupported(
        f"this function returns a {type(leaf).__name__}, which a compiled call cannot build anew.",
        "Return arrays and numbers, in tuples, lists, dicts, namedtuples or dataclasses.",
    )


def _refuse_writes(
    given: Any, leaves: list[Any], structure: pytree.Structure, watch: Watch
) -> None:
    after, structure_after = pytree.flatten(given)
    if structure_after != structure or any(a is not b for a, b in zip(after, leaves, strict=True)):
        cause = "this function changes a container among its arguments, which cannot be compiled."
        raise unsupported(cause, "Build a new container and return it.")
    if generator := watch.drawn_from():
        cause = (
            f"this function draws from `{generator}`, and every call would get the same numbers."
        )
        raise unsupported(cause, "Draw them outside, and pass them as an argument.")
    if changed := watch.change():
        cause = f"this function changes `{changed}`, which a compiled call would not do again."
        raise unsupported(cause, "Return the new value, and store it outside.")


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def _definition(fn: Any) -> Location | None:
    fn = inspect.unwrap(fn)
    code = getattr(fn, "__code__", None) or getattr(type(fn).__call__, "__code__", None)
    return code and Location(code.co_filename, code.co_firstlineno)


def _leaf_names(fn: Any, structure: Any) -> list[str]:
    try:
        parameters = inspect.signature(fn).parameters.values()
    except (TypeError, ValueError):
        parameters = {}.values()
    known = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    (_, _, positional), *keywords = structure[2]
    roots = [(known[i] if i < len(known) else f"arg{i}", x) for i, x in enumerate(positional)]
    for _, (keys, *_), children in keywords:
        roots += zip(keys, children, strict=True)
    return [name for root, child in roots for name in pytree.leaf_names(child, root)]
