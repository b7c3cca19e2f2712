"""Whole matrices of derivatives: a linear map, batched over the rows of an identity matrix."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from nbtrace.autodiff.batching import all_batched, map_over
from nbtrace.autodiff.forward import push_forward
from nbtrace.autodiff.masks import seeded
from nbtrace.autodiff.reverse import linearize, or_zeros, transposed
from nbtrace.core import pytree
from nbtrace.core.errors import NotDifferentiable, TraceError, located, surfacing_refusals
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.leftovers import leaving_no_tracers
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.frontend.tracers.values import Packing, as_array, wrap
from nbtrace.frontend.transforms.colouring import sparse_jacobian
from nbtrace.frontend.transforms.derivatives import (
    DIFFERENTIATED,
    beside,
    chosen_arguments,
    differentiable,
    grad,
    jvp,
)
from nbtrace.frontend.transforms.pickling import with_recipe
from nbtrace.ir import dims
from nbtrace.ir.dims import Dim
from nbtrace.ops import shapes
from nbtrace.ops.complex_parts import complex_, imag, real
from nbtrace.ops.elementwise import as_dtype, equal
from nbtrace.ops.reductions import spread
from nbtrace.ops.slicing import sliced
from nbtrace.ops.sources import filled, iota

Blocks = list[list[Array]]
Linear = Callable[[Sequence[Array]], Sequence[Array | None]]

_BY_COMPLEX = (
    "a Jacobian by a complex argument is not one matrix, unless the function is holomorphic.\n"
    "Pass the parts: jacobian(lambda x, y: f(x + 1j * y), argnums=(0, 1))(z.real, z.imag)."
)


@with_recipe
def jacobian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, sparse: bool = False
) -> Callable[..., Any]:
    """A function that returns the derivatives of all of `fn`'s results by the argument `argnums`.

    They have the result's structure, with the argument's at each leaf. There an array has the axes
    of the result and then those of the argument. It takes one pass for each element of whichever is
    smaller, all at once, and `fn` runs once.

    With `sparse`, the result and the argument are each one array, and the derivatives are a
    `scipy.sparse.csr_array`. That takes one pass for each group of columns that share no row.
    """
    return _sparse(fn, argnums) if sparse else _whole(fn, argnums, _in_cheaper_mode)


@with_recipe
def hessian(
    fn: Callable[..., Any], argnums: int | Sequence[int] = 0, sparse: bool = False
) -> Callable[..., Any]:
    """The Jacobian of the Jacobian, in forward mode over reverse mode."""
    if sparse:
        return _sparse(grad(fn, argnums), argnums)
    return _whole(jacobian(fn, argnums), argnums, by_columns)


@with_recipe
def hvp(fn: Callable[..., Any]) -> Callable[..., Any]:
    """`hvp(fn)(x, v, *args)` is the Hessian of `fn(x, *args)` times `v`, as SciPy's `hessp` is."""

    def product(x: Any, v: Any, *args: Any, **kwargs: Any) -> Any:
        return jvp(lambda x: grad(fn)(x, *args, **kwargs), (x,), (v,))[1]

    return product


def _sparse(fn: Callable[..., Any], argnums: int | Sequence[int]) -> Callable[..., Any]:
    def one_array(x: Any, what: str) -> Array:
        values, _ = differentiable([as_array(x) if type(x) in (list, tuple) else x])
        if len(values) != 1 or type_of(values[0]).is_complex:
            raise TypeError(located(f"for a sparse Jacobian, the {what} must be one real array."))
        return values[0]

    def differentiated(*args: Any, **kwargs: Any) -> Any:
        function, arguments = chosen_arguments(fn, argnums, args, kwargs)
        x = one_array(arguments[0] if len(arguments) == 1 else {}, "argument")

        def run(x: Array) -> list[Array]:
            argument = ArrayTracer(x)
            argument.protected_as = DIFFERENTIATED
            return [one_array(function(argument), "result")]

        pattern, entries = leaving_no_tracers(sparse_jacobian, run, x)
        like = pattern.csr(np.ones(len(pattern)))
        return pytree.tree_map(lambda _: wrap(entries, Form.ARRAY), like)

    return differentiated


def _whole(
    fn: Callable[..., Any], argnums: int | Sequence[int], blocks_of: Callable[..., Blocks]
) -> Callable[..., Any]:
    def differentiated(*args: Any, **kwargs: Any) -> Any:
        function, arguments = chosen_arguments(fn, argnums, args, kwargs)
        values, given = differentiable(arguments)
        if any(type_of(value).is_complex for value in values):
            raise NotDifferentiable(located(_BY_COMPLEX))
        packings: list[Packing] = []
        are_complex: list[bool] = []

        def run(*followed: Array) -> list[Array]:
            result = function(*given.rebuild(followed, DIFFERENTIATED))
            outputs, packing = differentiable(pytree.tree_map(_as_float, result))
            packings.append(packing)
            are_complex[:] = [type_of(y).is_complex for y in outputs]
            return [part for y in outputs for part in _parts(y)]

        parts = iter(leaving_no_tracers(blocks_of, run, values))
        rows = (map(complex_, next(parts), next(parts)) if x else next(parts) for x in are_complex)
        forms = [slot for slot in given.slots if type(slot) is Form]

        def row(form: Form) -> Any:
            blocks = (
                wrap(x, Form.TENSOR) if Form.TENSOR in (form, own) else wrap(beside(x, value))
                for x, own, value in zip(next(rows), forms, values, strict=True)
            )
            leaves = [next(blocks) if type(slot) is Form else slot for slot in given.slots]
            each = pytree.unflatten(given.structure, leaves)
            return each if isinstance(argnums, Sequence) else each[0]

        structure, slots = packings[0]
        return pytree.unflatten(structure, [row(s) if type(s) is Form else s for s in slots])

    return differentiated


def _parts(y: Array) -> list[Array]:
    return [real(y), imag(y)] if type_of(y).is_complex else [y]


def _as_float(leaf: Any) -> Any:
    """A Python int among the results is a constant, as in the right-hand side `[v, -10]`."""
    return leaf * 1.0 if isinstance(leaf, int) and not isinstance(leaf, bool) else leaf


def _count(values: Sequence[Array]) -> Dim:
    return dims.total(type_of(value).size for value in values)


def _in_cheaper_mode(function: Callable[..., list[Array]], values: list[Array]) -> Blocks:
    """Only the run shows how large the results are. Its pullback then serves either mode."""
    outputs, pullback = linearize(function, values, warns=True)
    if dims.estimate(_count(values)) < dims.estimate(_count(outputs)):
        flags = [True] * len(outputs), [True] * len(values)
        try:
            with surfacing_refusals():
                push = transposed(pullback, [*map(type_of, outputs)], *flags)
                return _with_columns_last(_on_identity(push, values, outputs), values)
        except TraceError:
            pass  # a backward of foreign code cannot be transposed
    return [list(row) for row in zip(*_on_identity(pullback, outputs, values), strict=True)]


def by_columns(function: Callable[..., list[Array]], values: list[Array]) -> Blocks:
    """In forward mode."""

    def push(tangents: Sequence[Array]) -> list[Array]:
        outputs, pushed = push_forward(function, values, tangents)
        return [*map(or_zeros, pushed, outputs)]

    return _with_columns_last(_on_identity(push, values, ()), values)


def _on_identity(linear: Linear, sources: Sequence[Array], targets: Sequence[Array]) -> Blocks:
    """For each target and each source, the derivatives, with the source's axes first."""
    count = _count(sources)
    starts = [0, *itertools.accumulate(type_of(source).size for source in sources)]

    def unit_rows(source: Array, start: Dim) -> Array:
        type = type_of(source)
        if count == 1:
            return beside(filled(type.with_shape((1, *type.shape)), 1), source)
        numbers, shape = beside(iota(shape=(count,)), source), (count, type.size)
        own = sliced(numbers, 0, start, type.size)
        is_unit = equal(spread(numbers, (1,), shape), spread(own, (0,), shape))
        return shapes.reshaped(as_dtype(is_unit, type.dtype), (count, *type.shape))

    def run(*units: Array) -> list[Array]:
        results = linear([*map(seeded, units)])
        return [*map(or_zeros, results, targets or results)]

    if not sources:
        return [[] for _ in targets]
    stacks = map_over(run, [*map(unit_rows, sources, starts)], [True] * len(sources))
    return [
        [
            shapes.reshaped(sliced(x, 0, start, type_of(s).size), shape_of(s) + shape_of(x)[1:])
            for s, start in zip(sources, starts, strict=False)
        ]
        for x in all_batched(*stacks, count)
    ]


def _with_columns_last(blocks: Blocks, sources: Sequence[Array]) -> Blocks:
    """With each source's axes last."""

    def moved(block: Array, source: Array) -> Array:
        rank = len(shape_of(source))
        return shapes.transposed(block, [*range(rank, len(shape_of(block))), *range(rank)])

    return [[*map(moved, row, sources)] for row in blocks]
