"""`check=True`: compare a compiled call with the plain function.

How far the two may differ depends on how the function amplifies rounding errors. That is measured,
by running its graph a few more times with noise of that size added at every op.
"""

import itertools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.errors import TraceMismatchError, located
from nbtrace.core.primitive import CUDA, Array, Interpreter, Primitive, interpreting, on_host
from nbtrace.core.rules import Fold, View
from nbtrace.core.staging import replay
from nbtrace.frontend.arguments import Arguments, runtime_value
from nbtrace.frontend.context import eagerly
from nbtrace.frontend.conversion import is_numeric, tensor
from nbtrace.frontend.manager import no_grad
from nbtrace.frontend.outside.generators import States, restore, states_of
from nbtrace.frontend.outside.reads import IfPresent, Slots
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.frontend.variants import Variant
from nbtrace.ir.graph import Attrs
from nbtrace.ir.rewriting import substitute_sizes
from nbtrace.ir.scopes import setting
from nbtrace.ir.types import native
from nbtrace.runtime.exchange import is_foreign

NOISY_RUNS = 4

# A difference is a mismatch if it is this many times the spread that the noise causes.
MARGIN = 32

# Whether the program is running only for comparison, and so should print nothing.
is_rehearsal: ContextVar[bool] = ContextVar("is_rehearsal", default=False)


class _Noisy(Interpreter):
    def __init__(self, seed: int) -> None:
        self._rng = np.random.default_rng(seed)

    def _shaken(self, x: np.ndarray, units: float = 1) -> np.ndarray:
        if x.dtype.kind != "f":
            return x
        noise = self._rng.standard_normal(x.shape) * float(np.finfo(x.dtype).eps) * units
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
    run: Callable[..., Any],
    variant: Variant,
    arguments: Arguments,
    slots: Slots,
) -> Any:
    """Run the variant, and the plain function on copies. The caller then commits the stores."""
    captured = variant.capture
    generators = [slots[slot] for slot in captured.generators]
    before = states_of(generators)
    sources = captured.sources(arguments, slots)
    inputs = [_snapshot(x) for x in sources] + [*map(on_host, captured.captured)]
    got = run(variant, arguments, slots)
    # Whatever the function stores into is used itself, since the stores are committed over it.
    tree = arguments.tree if captured.stores else _copied(arguments)
    with setting(is_rehearsal, True):
        restore(before)
        with no_grad(), np.errstate(all="ignore"):
            result = fn(*tree[0], **(tree[1] if len(tree) > 1 else {}))
            expected = (
                result,
                [store.read(slots[store.owner], store.key) for store in captured.stores],
            )
        after = states_of(generators)
        _compare(got, expected, variant, lambda: _spreads(variant, inputs, before))
        restore(after)
    return got


def _copied(arguments: Arguments) -> Any:
    """An array that is passed twice is still one array."""
    copies: dict[int, Any] = {id(x): np.copy(x) for x in arguments.leaves if type(x) is np.ndarray}
    copies |= {id(x): tensor(x, device=CUDA) for x in arguments.leaves if is_foreign(x)}
    return pytree.unflatten(arguments.structure, [copies.get(id(x), x) for x in arguments.leaves])


def _snapshot(x: Any) -> np.ndarray:
    return native(on_host(runtime_value(x))).copy(order="K")


def _spreads(variant: Variant, inputs: list[np.ndarray], states: States) -> list[np.ndarray]:
    """For each output of the graph, how far noise of the size of rounding moves each element."""
    graph, runs = substitute_sizes(variant.program.graph, variant.sizes), []
    for seed in range(NOISY_RUNS):
        restore(states)
        with eagerly(), interpreting(_Noisy(seed)), np.errstate(all="ignore"):
            runs.append(replay(graph, inputs))
    with np.errstate(all="ignore"):
        return [np.ptp(np.array(outputs, float), axis=0) for outputs in zip(*runs, strict=True)]


def _compare(
    got: Any, expected: Any, variant: Variant, measure: Callable[[], list[np.ndarray]]
) -> None:
    leaves, structure = pytree.flatten(got)
    true_leaves = pytree.leaves_like(structure, expected)
    if true_leaves is None:
        raise TraceMismatchError(
            located("the compiled function and the plain one build different containers.")
        )
    labels = [*pytree.leaf_names(structure[2][0], "the result")]  # type: ignore[index]
    for store, part in zip(variant.capture.stores, structure[2][1][2], strict=True):  # type: ignore[index]
        labels += pytree.leaf_names(part, store.label)
    outputs, spreads = itertools.count(), None
    for label, slot, leaf, truth in zip(
        labels, variant.capture.results.slots, leaves, true_leaves, strict=True
    ):
        number = next(outputs) if type(slot) in (Form, IfPresent) else None
        if type(slot) is IfPresent:
            next(outputs)
        if not (is_numeric(leaf) and is_numeric(truth)):
            fault = (
                None
                if leaf is truth or (number is None and leaf == truth)
                else f"{leaf!r}, not {truth!r}"
            )
        else:
            a, b = (
                np.asarray(on_host(x.value) if isinstance(x, Tracer) else x) for x in (leaf, truth)
            )
            fault = _difference(a, b, 0)
            if fault and number is not None:
                spreads = spreads or measure()
                fault = _difference(a, b, spreads[number])
        if fault:
            raise TraceMismatchError(
                located(f"compiled, {label} is {fault} as in the plain function.")
            )


def _difference(a: np.ndarray, b: np.ndarray, spread: Any) -> str | None:
    if (a.dtype, a.shape) != (b.dtype.newbyteorder("="), b.shape):
        return f"{a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
    with np.errstate(all="ignore"):
        rounding = 8 * np.spacing(np.abs(b)) if b.dtype.kind == "f" else 0
        gap = np.abs(a.astype(float) - b)
        is_close = (gap <= MARGIN * spread + rounding) & ((b.dtype.kind == "f") | (spread > 0))
        agrees = (a == b) | ((a != a) & (b != b)) | is_close
    if np.all(agrees):
        return None
    at = tuple(map(int, np.argwhere(~np.asarray(agrees))[0]))
    return f"{a[at]}{f' at {at}' * bool(at)}, not {b[at]}"
