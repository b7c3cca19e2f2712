"""The places where a function jumps or bends, and what crossing one adds to an integral's slope.

If `f` jumps at a point that moves with a parameter, no sample of `f` shows that. The integral gains
`(f before - f after) * (how much later the jump comes)`. In an ODE this is the *saltation* term.

A *switch* is an op such as `a < b` or `floor(x)`. Its *state* is its result, and its *level* is the
smooth value that decides it. The jump is found by running `f` with the states of each side forced.
That term is right to first order, so a second derivative across a switch that moves is made NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from nbtrace.control.cond import cond
from nbtrace.control.repeat import while_
from nbtrace.control.scan import scan
from nbtrace.core.primitive import Array, shape_of, type_of
from nbtrace.core.staging import replay, stage_like, staged_into
from nbtrace.frontend.tracers.tracer import Tracer
from nbtrace.frontend.tracers.values import lift
from nbtrace.frontend.transforms.closures import Closure, tracer_of
from nbtrace.frontend.transforms.probes import fixed, with_probe
from nbtrace.ir import Builder, Graph, Node, Value
from nbtrace.ir.types import INDEX, Type
from nbtrace.ops import elementwise as ew
from nbtrace.ops.effects import check
from nbtrace.ops.indexing import wrap_index
from nbtrace.ops.reductions import broadcast, broadcast_to, max_, min_
from nbtrace.ops.shapes import reshape
from nbtrace.ops.sources import filled

DOUBLE = np.dtype(float)

# A jump of less than this share of the function's size may be rounding.
SLIGHT = 1e-6


class _Kind(NamedTuple):
    """Functions of an op's operands, and its `result` from those and a state, unless it only bends.

    `boundary` gives the level at which it changes, from the mean of the two states.
    """

    level: Callable[..., Array]
    state: Callable[..., Array]
    result: Callable[..., Array] | None = None
    boundary: Callable[[Any], Any] = lambda mean: 0.0


def _itself(x: Array) -> Array:
    return x


def _is_negative(x: Array) -> Array:
    return ew.less(x, filled(type_of(x), 0))


def _state(state: Array, *operands: Array) -> Array:
    return state


def _rest(whole: Array, a: Array, b: Array) -> Array:
    return ew.subtract(a, ew.multiply(whole, b))


def _signed(is_negative: Array, a: Array, b: Array) -> Array:
    return ew.where(is_negative, ew.negative(ew.absolute(a)), ew.absolute(a))


def _above(mean: Any) -> Any:
    return mean + 0.5


def _outwards(mean: Any) -> Any:
    return mean + np.copysign(0.5, mean)


_KINDS: dict[Any, _Kind] = {
    **{op: _Kind(ew.subtract, op, _state) for op in (ew.less, ew.less_equal, ew.order)},
    **{op: _Kind(_itself, op, _state) for op in (ew.sign, ew.signbit)},
    ew.copysign: _Kind(lambda a, b: b, lambda a, b: ew.signbit(b), _signed),
    ew.floor: _Kind(_itself, ew.floor, _state, _above),
    ew.ceil: _Kind(_itself, ew.ceil, _state, lambda mean: mean - 0.5),
    ew.rint: _Kind(_itself, ew.rint, _state, lambda mean: mean),
    ew.trunc: _Kind(_itself, ew.trunc, _state, _outwards),
    ew.floor_divide: _Kind(ew.divide, ew.floor_divide, _state, _above),
    ew.remainder: _Kind(ew.divide, ew.floor_divide, _rest, _above),
    ew.fmod: _Kind(ew.divide, lambda a, b: ew.trunc(ew.divide(a, b)), _rest, _outwards),
    **dict.fromkeys((ew.maximum, ew.minimum, ew.larger, ew.smaller), _Kind(ew.subtract, ew.less)),
    **dict.fromkeys(
        (ew.absolute, ew.absolute_left, ew.absolute_right), _Kind(_itself, _is_negative)
    ),
}


# A `while` is one whose state is its number of steps. Its level is not known, nor can it be forced.
_REPEATS = _Kind(_itself, _itself)

# A change by this share of the function, between two points that are all but one, is a jump.
SUDDEN = 1e-4


def has_jumps(graph: Graph) -> bool:
    return any(kind and kind.result for kind in map(_kind_of, graph.walk()))


def _kind_of(node: Node) -> _Kind | None:
    if not node.operands or not all(x.type.is_float for x in node.operands):
        return None
    if not isinstance(node.operands[0].type.size, int):
        return None
    if node.op is ew.cast and (dtype := node.result.type.dtype).kind in "iu":
        return _Kind(_itself, ew.trunc, lambda whole, x: ew.as_dtype(whole, dtype), _outwards)
    if node.op is ew.equal and any(map(_is_extreme, node.operands)):  # as in an argmax
        return _Kind(ew.subtract, ew.equal, _state)
    return _KINDS.get(node.op)


def _is_extreme(x: Value) -> bool:
    while x.node and x.node.op in (broadcast, reshape):
        x = x.node.operands[0]
    return bool(x.node and x.node.op in (max_, min_))


class _Rewriting:
    """A graph that also gives each switch's state and level. If `is_forced`, it takes the states.

    It runs both sides of a branch, and raises nothing.

    Attributes:
        varying: The values that change smoothly with the arguments. Only they can cross a level.
    """

    def __init__(self, graph: Graph, varying: Sequence[bool], is_forced: bool) -> None:
        self._builder, self._is_forced = Builder(), is_forced
        self.inputs = [Value(x.type) for x in graph.inputs]
        self.varying = {x for x, flag in zip(self.inputs, varying, strict=True) if flag}
        self.kinds: list[_Kind] = []
        self.forced: list[Value] = []
        self.found: list[Value] = []
        self.outputs = self._inlined(graph, self.inputs)

    def graph(self, position: int) -> Graph:
        """With the forced states at this position among the inputs."""
        inputs = [*self.inputs[:position], *self.forced, *self.inputs[position:]]
        return Graph("switches", inputs, self._builder.nodes, [*self.outputs, *self.found])

    def _inlined(self, graph: Graph, operands: Sequence[Value]) -> list[Value]:
        values = dict(zip(graph.inputs, operands, strict=True))
        for node in (node for node in graph.nodes if node.op is not check):
            own, self._builder.location = [values[x] for x in node.operands], node.location
            results = self._node(node, own)
            is_constant = node.op is ew.stop_gradient or all(not x.type.is_inexact for x in results)
            is_constant |= bool((kind := _kind_of(node)) and kind.result is _state)
            if not is_constant and self.varying.intersection(own):
                self.varying.update(results)
            values.update(zip(node.results, results, strict=True))
        return [values[x] for x in graph.outputs]

    def _staged(self, function: Callable[..., Array], *operands: Value) -> Value:
        return staged_into(self._builder, lambda *xs: [function(*xs)], operands)[0]

    def _node(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        attrs = node.attrs
        if node.op is wrap_index and isinstance(size := attrs["size"], int):
            return [self._staged(lambda x: ew.remainder(x, filled(type_of(x), size)), *operands)]
        if self.varying.intersection(operands):
            if kind := _kind_of(node):
                return self._switch(node, kind, operands)
            if node.op is cond and not any(x.op is while_ for y in node.regions for x in y.walk()):
                sides = (self._inlined(attrs[x], operands[1:]) for x in ("then", "otherwise"))
                return [self._staged(_chosen, operands[0], *x) for x in zip(*sides, strict=True)]
            if node.op is while_ and "room" not in attrs:
                return self._repeating(node, operands)
            if node.op is scan and isinstance(attrs["length"], int):
                return self._loop(node, operands)
        return self._builder.emit_all(node.op, operands, attrs)

    def _switch(self, node: Node, kind: _Kind, operands: list[Value]) -> Sequence[Value]:
        state = self._staged(kind.state, *operands)
        self.kinds.append(kind)
        self.found += [state, self._staged(kind.level, *operands)]
        if not (self._is_forced and kind.result):
            return self._builder.emit_all(node.op, operands, node.attrs)
        self.forced.append(Value(state.type))
        return [self._staged(kind.result, self.forced[-1], *operands)]

    def _repeating(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        def counted(*values: Array) -> list[Array]:
            results, count = _counted(values, **node.attrs)
            floats = (tracer_of(x).sum() for x in values if type_of(x).is_float)
            return [*results, count, lift(sum(floats, 0.0))]

        *results, count, level = staged_into(self._builder, counted, operands)
        self.kinds.append(_REPEATS)
        self.found += [count, level]
        return results

    def _loop(self, node: Node, operands: list[Value]) -> Sequence[Value]:
        """Each step has states of its own. They are sliced and stacked as any others are."""
        attrs, carries = node.attrs, node.attrs["carries"]
        varying = [at < carries or x in self.varying for at, x in enumerate(operands)]
        body, end = _Rewriting(attrs["body"], varying, self._is_forced), carries + attrs["slices"]
        stacks = [Value(x.type.with_shape((attrs["length"], *x.type.shape))) for x in body.forced]
        changed = {"body": body.graph(end), "slices": attrs["slices"] + len(stacks)}
        operands = [*operands[:end], *stacks, *operands[end:]]
        results = self._builder.emit_all(scan, operands, {**attrs, **changed})
        self.kinds += body.kinds
        self.forced += stacks
        self.found += results[len(node.results) :]
        return results[: len(node.results)]


def _counted(
    operands: Sequence[Array], *, body: Graph, carries: int, **loop: Any
) -> tuple[list[Array], Array]:
    """The results of a `while`, and the number of its steps."""

    def step(*values: Array) -> list[Array]:
        new = replay(body, [*values[:carries], *values[carries + 1 :]])
        return [*new, ew.add(values[carries], filled(Type(INDEX), 1))]

    values = [*operands[:carries], filled(Type(INDEX), 0), *operands[carries:]]
    *results, count = while_(
        *values, body=stage_like(body.name, step, values), carries=carries + 1, **loop
    )
    return results, count


def _chosen(test: Array, a: Array, b: Array) -> Array:
    return ew.where(broadcast_to(test, shape_of(a)), a, b)


class Crossing(NamedTuple):
    """
    Attributes:
        term: Zero, with the derivative that the crossing adds.
        jump: The function before, less the function after.
        is_ambiguous: Whether the points are too far apart to tell, as where several switches that
            move differently have changed.
    """

    term: Any
    jump: Any
    is_ambiguous: Any


def _joined(parts: Sequence[Any]) -> Any:
    return np.concatenate([tracer_of(lift(x)).astype(DOUBLE).ravel() for x in parts])


def _zero_like(x: Any) -> Any:
    """With the derivatives of `x`."""
    return tracer_of(ew.derived_as(filled(Type(DOUBLE), 0), lift(x)))


def _unknown_curvature(levels: Any, counts: Any) -> Any:
    """Zero, with a first derivative of zero. The second is infinity less infinity."""
    change = np.where(counts, levels - fixed(levels), 0)
    return np.sum(np.where(counts, change**1.5 - (2 * change) ** 1.5, 0))


class Switches:
    """Of a function of the variable of integration and, in an ODE, of the state."""

    def __init__(self, f: Closure) -> None:
        count = len(f.graph.inputs) - len(f.captured)
        varying = [at < count for at in range(len(f.graph.inputs))]
        natural, forced = (_Rewriting(f.graph, varying, flag) for flag in (False, True))
        self._natural, self._forced = (
            Closure(x.graph(count), f.captured) for x in (natural, forced)
        )
        self._kinds = natural.kinds

    def __bool__(self) -> bool:
        return bool(self._kinds)

    def _of_jumps(self, parts: Sequence[Any]) -> list[Any]:
        return [x for x, kind in zip(parts, self._kinds, strict=True) if kind.result]

    def crossing(
        self,
        before: Sequence[Any],
        after: Sequence[Any],
        probe: Sequence[Any],
        is_near: Any,
        bends: Any = True,
        aim: Sequence[Any] = (),
    ) -> Crossing:
        """Between two points that are near each other.

        `probe` has tangents of the arguments and then of what is captured. Only if it `is_near`
        does the function's own change show a jump. Unless `bends`, a kink does not count.
        A solution that slides along a switch may never cross it. That shows
        only on the way to the `aim`, at which its slope points.
        """
        (value, *first), (last_value, *last) = (self._natural.results(*x) for x in (before, after))
        levels = _joined(first[1::2])
        has_changed = (_joined(first[::2]) != _joined(last[::2])) & np.isfinite(levels)
        is_loop = (
            _joined(
                [
                    np.full(x.shape, kind is _REPEATS)
                    for x, kind in zip(first[::2], self._kinds, strict=True)
                ]
            )
            > 0
        )
        term = _unknown_curvature(levels, has_changed & (levels != 0) & bends & ~is_loop)
        repeats_otherwise = (has_changed & is_loop).any()
        if _REPEATS in self._kinds:
            is_sudden = (
                abs(value - last_value).max() > SUDDEN * (abs(value) + abs(last_value)).max()
            )
            is_lost = has_changed & is_loop & is_near & is_sudden
            term = term + _zero_like(
                np.sum(np.where(is_lost, levels, 0) * np.where(is_lost, np.nan, 0))
            )
        if not (kinds := self._of_jumps(self._kinds)):
            return Crossing(term, np.zeros_like(value), repeats_otherwise)
        has_crossed: Any = np.True_
        if aim:
            has_crossed = (
                _joined(self._of_jumps(first[::2])) != _joined(self._of_jumps(last[::2]))
            ).any()
            after = [np.where(has_crossed, *x)[()] for x in zip(after, aim, strict=True)]
            last_value, *last = self._natural.stopped().results(*map(fixed, after))
        states, levels = (
            [[*map(fixed, self._of_jumps(x[at::2]))] for x in (first, last)] for at in (0, 1)
        )
        means = ((a * 1.0 + b) / 2 for a, b in zip(*states, strict=True))
        ends = [_joined(x) for x in levels]
        boundaries = _joined(
            [kind.boundary(x) + 0 * x for kind, x in zip(kinds, means, strict=True)]
        )
        shares = np.clip((boundaries - ends[0]) / (ends[1] - ends[0]), 0, 1)
        has_changed = (_joined(states[0]) != _joined(states[1])) & ~np.isnan(shares)
        # The first in the program's order, since later levels may depend on its state.
        is_first = has_changed & (np.arange(has_changed.size) == has_changed.argmax())
        share = np.where(is_first, shares, 0).sum()
        point = [a + share * (b - a) for a, b in zip(before, after, strict=True)]

        def levels_at(*values: Array) -> list[Any]:
            own, args = (
                self._forced.over(values[len(point) :]),
                map(tracer_of, values[: len(point)]),
            )
            return [_joined(self._of_jumps(own.results(*args, *states[0])[2::2]))]

        def change_along(tangents: Sequence[Any]) -> Any:
            values = [*(lift(fixed(x)) for x in point), *self._forced.stopped().captured]
            given = [lift(x) if isinstance(x, Tracer | float) else x for x in tangents]
            return with_probe(levels_at, values, given + [None] * (len(values) - len(given)))[1][0]

        sides = [self._forced.stopped()(*map(fixed, point), *x) for x in states]
        jump = np.where(np.isfinite(own := sides[0] - sides[1]), own, fixed(value - last_value))
        jump = np.where(has_changed.any() & np.isfinite(jump), jump, 0)
        speed, later_speed = (change_along([1.0, x][: len(point)]) for x in sides)
        slowness = np.where(has_changed & (speed != 0), 1 / speed, 0)
        delays = change_along(probe) * slowness
        delay = np.where(is_first, delays, 0).sum()
        is_ambiguous = (has_changed & (abs(delays - delay) > 1e-3 * abs(delay))).any()
        # If the new slope leads back across, the solution slides along the switch.
        slides = (is_first & (speed * later_speed < -SLIGHT * speed**2)).any()
        is_real = abs(jump).max() > SLIGHT * np.maximum(*(abs(x).max() for x in sides))
        (moving,) = levels_at(*map(lift, point), *self._forced.captured)
        weights = (
            np.where(is_real & (slides | (is_ambiguous & has_crossed)), np.nan, has_crossed)
            * -slowness
        )
        change = np.where(is_first | (has_changed & np.isnan(weights)), moving, 0)
        lateness = _zero_like(np.sum(change * np.where(has_changed, weights, 0)))
        is_ambiguous = (is_ambiguous & has_crossed & (jump != 0).any()) | repeats_otherwise
        return Crossing(term + jump * lateness, jump, is_ambiguous)
