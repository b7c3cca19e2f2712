"""`check=True`: compare a compiled call with the plain function.

How far the two may differ depends on how the function amplifies rounding errors. That is measured,
by running its graph a few more times with noise of that size added at every op.
"""

import functools
import itertools
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceMismatchError, located
from nbtrace.core.primitive import CUDA, Array, Interpreter, Primitive, interpreting, on_host
from nbtrace.core.rooms import present_sizes, with_enough_room
from nbtrace.core.rules import Fold, View
from nbtrace.core.staging import replay
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.capture.arguments import Arguments, runtime_value
from nbtrace.frontend.guards.journal import Journal, is_repetition, running
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.guards.recorder import Values
from nbtrace.frontend.guards.stores import Computed, IfPresent, Listed, Stowed
from nbtrace.frontend.jit.repeating import repeated
from nbtrace.frontend.jit.running import run_variant
from nbtrace.frontend.jit.variants import Variant
from nbtrace.frontend.tracers.context import eagerly
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import is_numeric, tensor
from nbtrace.frontend.transforms.manager import no_grad
from nbtrace.ir.graph import Attrs
from nbtrace.ir.rewriting import free_symbols, substitute_sizes
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import native
from nbtrace.runtime.exchange import is_foreign

NOISY_RUNS = 4

# A difference is a mismatch if it is this many times the spread that the noise causes.
MARGIN = 32


class _Noisy(Interpreter):
    def __init__(self, seed: int) -> None:
        self._seed = seed

    def _shaken(self, x: np.ndarray, units: float = 1) -> np.ndarray:
        if x.dtype.kind not in "fc":
            return x
        # Equal arrays get equal noise, so a mask that is computed twice has one count.
        rng = np.random.default_rng([self._seed, zlib.crc32(x.tobytes())])
        noise = rng.standard_normal(x.shape)
        noise = noise + 1j * rng.standard_normal(x.shape) if x.dtype.kind == "c" else noise
        noise *= float(np.finfo(x.dtype).eps) * units
        return np.asarray(x * (1 + noise), x.dtype)

    def apply(self, primitive: Primitive, operands: Sequence[Array], attrs: Attrs) -> list[Array]:
        if isinstance(primitive.lowering, View) or primitive.effect or not operands:
            return primitive.compute(operands, attrs)
        results = primitive.compute([self._shaken(x) for x in operands], attrs)
        # NumPy sums along a leading axis one term after another, and a loop's errors add up alike.
        terms = (
            operands[0].size / max(results[0].size, 1)
            if isinstance(primitive.lowering, Fold)
            else attrs.get("length", 1)
        )
        return [self._shaken(result, 1 + terms / 256) for result in results]


def checked(
    fn: Callable[..., Any],
    variant: Variant,
    arguments: Arguments,
    values: Values,
) -> Any:
    """Run the variant, and the plain function on copies. The caller then commits the stores."""
    captured, own = variant.capture, running.get()
    assert own
    inputs = [_snapshot(x) for x in captured.operands(arguments, values)] + [
        *map(on_host, captured.captured)
    ]
    got = run_variant(variant, arguments, values, may_write=False)
    # Whatever the function stores into is used itself, since the stores are committed over it.
    tree = arguments.tree if captured.stores or captured.calls_python else _copied(arguments)

    def plainly() -> Any:
        """Only converted code takes the results of its calls from the journal."""
        function = convert(fn) if captured.calls_python else fn
        return function(*tree[0], **(tree[1] if len(tree) > 1 else {}))

    with setting(is_repetition, True):
        with no_grad(), np.errstate(all="ignore"):
            result = repeated(own, plainly)
            expected = (
                result,
                [store.read(values[store.owner], store.key) for store in captured.stores],
            )
        own.token = captured.token
        _compare(got, expected, variant, lambda: _spreads(variant, inputs, own.journal))
    return got


def _copied(arguments: Arguments) -> Any:
    """An array that is passed twice is still one array."""
    copies: dict[int, Any] = {id(x): np.copy(x) for x in arguments.leaves if type(x) is np.ndarray}
    copies |= {id(x): tensor(x, device=CUDA) for x in arguments.leaves if is_foreign(x)}
    return pytree.unflatten(arguments.structure, [copies.get(id(x), x) for x in arguments.leaves])


def _snapshot(x: Any) -> np.ndarray:
    return native(on_host(runtime_value(x))).copy(order="K")


def _spreads(variant: Variant, inputs: list[np.ndarray], journal: Journal) -> list[np.ndarray]:
    """For each output of the graph, how far noise of the size of rounding moves each element."""
    graph = substitute_sizes(variant.program.graph, variant.sizes)

    def run(seed: int) -> list[np.ndarray]:
        journal.rewind()
        own = substitute_sizes(graph, present_sizes(free_symbols(graph)))
        with eagerly(), interpreting(_Noisy(seed)), np.errstate(all="ignore"):
            return replay(own, inputs)

    runs = with_enough_room(lambda: [*map(run, range(NOISY_RUNS))], calls_python=False)
    with np.errstate(all="ignore"):
        stacks = (np.array(outputs, complex) for outputs in zip(*runs, strict=True))
        return [np.ptp(x.real, axis=0) + np.ptp(x.imag, axis=0) for x in stacks]


def _compare(
    got: Any, expected: Any, variant: Variant, measure: Callable[[], list[np.ndarray]]
) -> None:
    structure = variant.capture.results.structure
    leaves, true_leaves = (
        pytree.leaves_like(structure, x, or_containers=True) for x in (got, expected)
    )
    assert leaves is not None
    if true_leaves is None:
        raise TraceMismatchError(
            located("the compiled function and the plain one build different containers.")
        )
    labels = [*pytree.leaf_names(structure[2][0], "the result")]  # type: ignore[index]
    for store, part in zip(variant.capture.stores, structure[2][1][2], strict=True):  # type: ignore[index]
        labels += pytree.leaf_names(part, store.label)
    outputs, measure = itertools.count(), functools.cache(measure)
    for label, slot, leaf, truth in zip(
        labels, variant.capture.results.slots, leaves, true_leaves, strict=True
    ):
        first, *_ = *_outputs_of(slot, outputs), None
        if type(slot) is Listed:
            fault = _list_difference(leaf, truth, slot, first, measure)
        elif type(slot) is Computed and not isinstance(leaf, BY_VALUE):
            # A pure call is made again, and its object need not know how to compare itself.
            fault = None if type(leaf) is type(truth) else f"{leaf!r}, not {truth!r}"
        elif not (is_numeric(leaf) and is_numeric(truth)):
            is_same = leaf is truth or (first is None and leaf == truth)
            fault = None if is_same else f"{leaf!r}, not {truth!r}"
        else:
            fault = _beyond_rounding(_plain(leaf), _plain(truth), first, measure)
        if fault:
            raise TraceMismatchError(
                located(f"compiled, {label} is {fault} as in the plain function.")
            )


def _outputs_of(slot: Any, numbers: Iterator[int]) -> list[int]:
    """The numbers of the graph's outputs that make one leaf of the result."""
    if type(slot) is Listed:
        return [number for leaf in slot.leaves for number in _outputs_of(leaf, numbers)]
    count = {Form: 1, IfPresent: 2}.get(type(slot), 0)
    return [*itertools.islice(numbers, 1 + len(slot.axes) if type(slot) is Stowed else count)]


def _plain(x: Any) -> np.ndarray:
    return np.asarray(on_host(x.value) if isinstance(x, Tracer) else x)


def _beyond_rounding(a: np.ndarray, b: np.ndarray, output: int | None, measure: Any) -> str | None:
    if (fault := _difference(a, b, 0)) and output is not None:
        return _difference(a, b, measure()[output][tuple(map(slice, a.shape))])
    return fault


def _list_difference(got: Any, truth: Any, slot: Listed, first: Any, measure: Any) -> str | None:
    if len(got) != len(truth):
        return f"a list of {len(got)}, not {len(truth)}"
    numbers = itertools.count(first)
    columns = (zip(*(pytree.flatten(x)[0] for x in own), strict=True) for own in (got, truth))
    for leaf, *pair in zip(slot.leaves, *columns, strict=False):
        for number in _outputs_of(leaf, numbers)[:1]:
            a, b = (np.array([*map(_plain, column)]) for column in pair)
            if fault := _beyond_rounding(a, b, number, measure):
                return fault
    return None


def _difference(a: np.ndarray, b: np.ndarray, spread: Any) -> str | None:
    if (a.dtype, a.shape) != (b.dtype.newbyteorder("="), b.shape):
        return f"{a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
    with np.errstate(all="ignore"):
        is_inexact = b.dtype.kind in "fc"
        rounding = 8 * np.spacing(np.abs(b)) if is_inexact else 0
        gap = np.abs(a.astype(np.promote_types(a.dtype, float)) - b)
        is_close = (gap <= MARGIN * spread + rounding) & (is_inexact | (spread > 0))
        agrees = (a == b) | ((a != a) & (b != b)) | is_close
    if np.all(agrees):
        return None
    at = tuple(map(int, np.argwhere(~np.asarray(agrees))[0]))
    return f"{a[at]}{f' at {at}' * bool(at)}, not {b[at]}"
