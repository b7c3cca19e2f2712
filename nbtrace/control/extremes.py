"""Running minima and maxima as reductions, with the loop's own winners, ties and NaNs.

best = max(best, f(x[i]))         one reduction over all f(x[i])

if d < best:                      the first step with the least d,
    best, nearest = d, k          and what that step gives each variable
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nbtrace.control.predication import selected
from nbtrace.control.totals import is_stopped
from nbtrace.core.primitive import Array, Primitive, primitive_of, shape_of, type_of
from nbtrace.ir import dims
from nbtrace.ir.graph import Graph, Node, Op, Value, node_key
from nbtrace.ir.loops import identity
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.cumulative import products_before
from nbtrace.ops.indexing import gather
from nbtrace.ops.reductions import broadcast, broadcast_to, max_, min_, spread, sum_
from nbtrace.ops.shapes import reshaped
from nbtrace.ops.slicing import concatenate, flipped, sliced
from nbtrace.ops.sources import filled, iota, size_as_array
from nbtrace.ops.terms import compute, term

Users = Mapping[Value, Sequence[Node | None]]  # None stands for an output
Each = Callable[[Value], Array]  # gives a value for all steps

_REDUCTIONS: dict[Op, Primitive] = {
    ew.maximum: max_,
    ew.larger: max_,
    ew.minimum: min_,
    ew.smaller: min_,
}


def is_extreme(old: Value, new: Value, users: Users) -> bool:
    """Beside a NaN, Python's `max` and `min` keep their first argument. That must be the carry."""
    node = new.node
    if not node or node.op not in _REDUCTIONS or users[old] != [node] or users[new] != [None]:
        return False
    return node.operands[0] is old or node.op in (ew.maximum, ew.minimum)


def extreme_of_steps(node: Node, old: Value, initial: Array, each: Each) -> Array:
    reduction, terms = (
        _REDUCTIONS[node.op],
        each(node.operands[node.operands[0] is old]),
    )
    is_pythons = node.op in (ew.larger, ew.smaller)
    terms = _without_nans(terms, reduction) if is_pythons else terms
    best = primitive_of(node.op)(initial, extreme := reduction(terms, axes=(0,)))
    if not type_of(best).is_float:
        return best
    formula = _winners_sum(initial, terms, ew.stop_gradient(best))
    if is_pythons:
        best = primitive_of(node.op)(initial, with_first_zero(extreme, terms))
    return ew.derived_as(best, formula)


def with_first_zero(extreme: Array, terms: Array) -> Array:
    """Of 0.0 and -0.0, Python's `max` and `min` keep the first, and a reduction keeps either."""
    one, each = type_of(extreme), type_of(terms)
    is_zero = term(compute(ew.equal(term(terms), 0), each))
    count = term(broadcast_to(size_as_array(each.shape[0]), each.shape))
    # An earlier zero ranks higher, and the lowest bit of its rank is its sign.
    even = 2 * (count - term(iota(shape=each.shape)))
    ranks = ew.where(is_zero, ew.where(term(ew.signbit(terms)), even + 1, even), 0)
    top = term(max_(compute(ranks, Type(INDEX, each.shape)), axes=(0,)))
    is_negative = term(compute(ew.equal(top & 1, 1), Type(INDEX, one.shape)))
    zero = ew.copysign(0, ew.where(is_negative, -1, 1))
    return compute(ew.where(ew.equal(term(extreme), 0), zero, term(extreme)), one)


def _winners_sum(initial: Array, terms: Array, best: Array) -> Array:
    """A formula with the loop's derivatives: each item that equals the best, times its share."""
    one, each = type_of(initial), type_of(terms)
    bests = spread(best, (0,), each.shape)
    first_wins = compute(ew.equal(term(initial), term(best)) | ew.isnan(term(best)), one)
    wins = compute(ew.equal(term(terms), term(bests)) | ew.isnan(term(bests)), each)
    others = term(sum_(ew.as_dtype(wins, one.dtype), axes=(0,)))
    is_alone = ew.equal(others, ew.where(term(first_wins), 0, 1)) & ew.equal(term(best), term(best))
    is_alone = compute(ew.likely(is_alone), one)
    shares = _shares(_after(first_wins, wins), best)

    def weighted(x: Array, wins: Array, is_alone: Array, share: Array) -> Array:
        weight = ew.where(term(is_alone), 1, term(share))
        return compute(ew.where(term(wins), weight * term(x), 0), type_of(x))

    first = weighted(initial, first_wins, is_alone, reshaped(sliced(shares, 0, 0, 1), one.shape))
    rest = weighted(
        terms, wins, spread(is_alone, (0,), each.shape), sliced(shares, 0, 1, each.shape[0])
    )
    return ew.add(first, sum_(rest, axes=(0,)))


def _shares(wins: Array, best: Array) -> Array:
    """Each tie halves the gradient of all before it, and the first keeps what is left."""
    like = type_of(best).with_shape(shape_of(wins))
    halves = compute(ew.where(term(wins), 0.5, 1), like)
    later = flipped(products_before(flipped(halves, 0), 0), 0)
    is_first = ew.equal(term(products_before(halves, 0)), 1)
    is_nan = ew.isnan(term(spread(best, (0,), like.shape)))
    return compute(term(later) * ew.where(is_nan, np.nan, ew.where(is_first, 1, 0.5)), like)


class Search(NamedTuple):
    """A comparison of a candidate with the best so far, and the carries that it chooses.

    Attributes:
        best: The position of the carry that is compared.
        chosen: By position, what a step offers each carry.
    """

    comparison: Node
    candidate: Value
    best: int
    chosen: dict[int, Value]

    def results(self, initial: Sequence[Array], each: Each) -> dict[int, Array]:
        is_least = self.comparison.operands[0] is self.candidate
        keys = ew.stop_gradient(each(self.candidate))
        shape, reduction = shape_of(keys), min_ if is_least else max_
        extreme = broadcast_to(reduction(_without_nans(keys, reduction), axes=(0,)), shape)
        start = broadcast_to(ew.stop_gradient(initial[self.best]), shape)
        beats = primitive_of(self.comparison.op)(*((keys, start) if is_least else (start, keys)))
        wins, like = term(beats) & term(ew.equal(keys, extreme)), Type(INDEX, shape)
        # Steps count from 1, and 0 is for none. Of equal candidates `<` takes the first.
        numbers, count = term(iota(shape=shape)) + 1, size_as_array(shape[0])
        is_strict = self.comparison.op is ew.less
        numbers = term(broadcast_to(count, shape)) + 1 - numbers if is_strict else numbers
        top = term(max_(compute(ew.where(wins, numbers, 0), like), axes=(0,)))
        winner = ew.where(top > 0, term(count) + 1 - top if is_strict else top, 0)
        step, has_won = (compute(x, Type(INDEX)) for x in (winner, top > 0))
        earlier = compute(ew.maximum(term(step) - 1, 0), Type(INDEX))

        def offered(at: int, steps: Array) -> Array:
            if dims.is_nonnegative(shape[0] - 1):
                return gather(steps, earlier)
            return gather(_after(initial[at], steps), step)

        pairs = self.chosen.items()
        return {at: selected(has_won, offered(at, each(x)), initial[at]) for at, x in pairs}


def search_of(body: Graph, carries: int, position: int, users: Users) -> Search | None:
    """The search for which the carry at this position is the best so far, if there is one."""
    old = body.inputs[position]
    comparison = next((n for n in users[old] if n and n.op in (ew.less, ew.less_equal)), None)
    if not comparison or old.type.shape:
        return None
    chosen = {}
    for at, (before, after) in enumerate(zip(body.inputs[:carries], body.outputs, strict=False)):
        node = after.node
        if node and node.op in (ew.where, ew.branch_where) and node.operands[2] is before:
            readers = [comparison] * (at == position) + [node]
            is_chosen = _under_broadcast(node.operands[0]) is comparison.result
            if is_chosen and users[before] == readers and users[after] == [None]:
                chosen[at] = node.operands[1]
    candidate = comparison.operands[comparison.operands[0] is old]
    if position not in chosen or not _are_same(chosen[position], candidate):
        return None
    # All else that follows from the comparison is computed as if it held.
    follows, selections = {comparison.result}, {body.outputs[at].node for at in chosen}
    for node in body.nodes:
        if node not in selections and not follows.isdisjoint(node.operands):
            if node.has_effect:
                return None
            follows.update(node.results)
    return (
        Search(comparison, candidate, position, chosen)
        if follows.isdisjoint(body.outputs)
        else None
    )


def _under_broadcast(x: Value) -> Value:
    return x.node.operands[0] if x.node and x.node.op is broadcast else x


def _are_same(first: Value, second: Value) -> bool:
    """Whether two values are computed alike. A branch may have guarded the gradient of either."""

    @functools.cache
    def key(x: Value) -> int:
        node = x.node
        if node and node.op is ew.branch_where and is_stopped(*node.operands[1:]):
            return key(node.operands[1])
        is_plain = node and len(node.results) == 1 and not (node.has_effect or node.regions)
        name = node_key(node.op, map(key, node.operands), node.attrs) if node and is_plain else x  # type: ignore[arg-type]
        return numbers.setdefault(name, len(numbers))

    numbers: dict[object, int] = {}
    try:
        return key(first) == key(second)
    except RecursionError:
        return False


def _after(initial: Array, terms: Array) -> Array:
    return concatenate(reshaped(initial, (1, *shape_of(initial))), terms, axis=0)


def _without_nans(x: Array, reduction: object) -> Array:
    if not (like := type_of(x)).is_float:
        return x
    worst = identity("maximum" if reduction is max_ else "minimum", like.dtype)
    return ew.where(ew.isnan(x), filled(like, np.float64(worst)), x)
