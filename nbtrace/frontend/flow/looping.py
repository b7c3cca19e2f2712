"""`for` and `while`: decide whether a loop is staged as one node, or runs in Python while tracing.

A loop that cannot be staged starts the trace again, first with its first step apart, which often
settles its variables' types, and then unrolled if it is short enough for that.
"""

import functools
import itertools
import logging
import math
import re
import traceback
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from nbtrace.core.errors import (
    BeyondLimit,
    attributed_to,
    located,
    surfacing_refusals,
    unsupported,
    user_location,
)
from nbtrace.core.limits import MOST_UNROLLED
from nbtrace.core.packages import is_users
from nbtrace.core.primitive import current_interpreter, is_staging
from nbtrace.core.staging import Stage
from nbtrace.frontend.flow import exits, iterables
from nbtrace.frontend.flow.branching import Block, decided, if_, proceed, truth
from nbtrace.frontend.flow.carrying import Loop
from nbtrace.frontend.flow.exits import BREAK, CONTINUE, DONE, LEFT, NEXT, Exit, relabelled
from nbtrace.frontend.flow.iterables import Counted
from nbtrace.frontend.flow.raising import note_escape
from nbtrace.frontend.flow.snapshots import iterated, refuse_resuming
from nbtrace.frontend.guards.choices import NoExample, Retrace
from nbtrace.frontend.tracers.context import active_trace, current_trace
from nbtrace.frontend.tracers.numbers import Number, python_size
from nbtrace.frontend.tracers.unavailable import is_grown
from nbtrace.frontend.tracers.values import lift
from nbtrace.ir import bounds, guards
from nbtrace.ir.graph import Graph, Location
from nbtrace.ir.scopes import setting

# A loop of so few steps is unrolled, as long as that makes no more than so many copies of its body.
SHORT_LOOP, MOST_COPIES = 6, 36

# If a step shows that it would make more nodes than this, it is staged after all.
MOST_UNROLLED_NODES = 1500

# So is one of a few more steps, if that makes only so many nodes, which can then fuse.
SMALL_LOOP, FEW_NODES = 16, 256

# A loop that reads only constants runs while tracing, so that its results are constants too.
MOST_CONSTANT_STEPS = 2048

STAGED, PEELED, UNROLLED = range(3)

_CHANGING = "this needs a Python int, or a shape, that changes in each step of a compiled loop."

_logger = logging.getLogger("nbtrace")
_copies: ContextVar[int] = ContextVar("copies", default=1)
_around: ContextVar[tuple[Hashable, ...]] = ContextVar("around", default=())

Body = Callable[[Any], Exit | None]


class _Source(NamedTuple):
    """The user's function behind a loop's body, and what leads to all that the body can change."""

    function: Any
    reach: list[Any]

    @property
    def name(self) -> str:
        return self.function.__name__.strip("<>")


def _staged_nodes() -> int:
    stage = current_interpreter().stage
    return len(stage.builder.nodes) if isinstance(stage, Stage) else 0


def _nodes_since(count: int) -> int:
    """With those in their regions."""
    stage = current_interpreter().stage
    nodes = stage.builder.nodes[count:] if isinstance(stage, Stage) else ()
    return sum(1 for _ in Graph("", (), nodes, ()).walk())


def _treatment(key: Hashable) -> int:
    """Without a trace to start again, only a loop that must be is staged."""
    trace = current_trace()
    if trace is None or trace.choices.is_literal:
        return UNROLLED
    return trace.choices.loops.get(key, (STAGED,))[0]


def _takes_values() -> bool:
    """Whether a loop whose steps depend on values may take those of this call, and unroll."""
    if trace := current_trace():
        trace.choices.needs_values = True
    return bool(trace and trace.choices.takes_values and current_interpreter().scope is trace.stage)


def _attempt(key: Hashable, run: Callable[[], Any], retreat: Callable[[], int | None]) -> Any:
    """If staging fails and `retreat` knows another treatment, trace again with that."""
    try:
        with surfacing_refusals(), setting(_around, (*_around.get(), key)):
            return run()
    except BeyondLimit:
        raise
    except (Exception, guards.Undecided, NoExample) as error:
        if (trace := current_trace()) and (treatment := retreat()) is not None:
            how = ("with sizes that vary", "with its first step apart", "unrolled")[treatment]
            _logger.info(
                "tracing the loop at %s again, %s: %s",
                user_location(),
                how,
                str(error) or _CHANGING,
            )
            # Inner loops may have failed only for this one's sake.
            kept = {k: v for k, v in trace.choices.loops.items() if key not in v[1]}
            trace.choices.loops = kept | {key: (treatment, _around.get())}
            trace.choices.loop_errors[key] = (str(error) or _CHANGING).splitlines()[0]
            raise Retrace from None
        if not isinstance(error, guards.Undecided):
            note_escape(error)
            raise
        frames = traceback.walk_tb(error.__traceback__)
        own = [(f, n) for f, n in frames if is_users(f.f_globals.get("__name__"))]
        with attributed_to(Location(own[-1][0].f_code.co_filename, own[-1][1]) if own else None):
            cause = _CHANGING
            raise unsupported(
                cause, "Index arrays, not Python objects; or use partial_trace."
            ) from None


def _finished(exit: Exit | None, otherwise: Block | None) -> Exit | None:
    exit = relabelled(relabelled(exit, BREAK, LEFT), DONE, NEXT)
    return relabelled(proceed(exit, otherwise), LEFT, NEXT)


def _note_unrolled(steps: int, why: str) -> None:
    """For a report. `steps` counts those that have staged something."""
    if steps > 1 and why and (trace := current_trace()):
        trace.effects.unrolled[f"a loop of {steps} steps", why, user_location()] = None


def _why_not_staged(key: Hashable) -> str:
    trace = current_trace()
    if error := trace and trace.choices.loop_errors.get(key):
        return f"It could not be compiled as a loop: {re.sub(r'^.*?:[0-9]+: ', '', error)}"
    return "The function needs Python's own values, so all its loops unroll."


def _unrolled(
    items: Iterable[Any], step: Body, reach: Any, is_bounded: bool, why: str = ""
) -> Exit | None:
    exit, steps = None, 0
    for item in items:
        before = _staged_nodes()
        if exit:
            exit = proceed(exit, functools.partial(step, item), [reach, item])
        elif (exit := step(item)) and NEXT in exit.codes:
            refuse_resuming(items)
        if exit and NEXT not in exit.codes:
            break
        steps += _staged_nodes() > before
        if steps > MOST_UNROLLED and (exit or not is_bounded):
            cause = "this loop cannot be compiled as a loop, and is too long to unroll."
            raise unsupported(cause, "Loop over a range or an array, or use partial_trace.")
    _note_unrolled(steps, why)
    return exit


def listed(
    items: Any, element: Callable[..., Any], unpacks: int | None, *tests: Callable[..., Any]
) -> list[Any]:
    """A list comprehension, whose target may be a tuple of so many names."""
    made: list[Any] = []

    def append(item: Any) -> None:
        parts = [item] if unpacks is None else [*itertools.islice(item, unpacks + 1)]
        if unpacks is not None and len(parts) != unpacks:
            raise ValueError(located(f"an item does not have {unpacks} values to unpack"))
        _where(tests, parts, lambda: made.append(element(*parts)), [element, made, *tests])

    _for(items, append, _Source(element, [element, made, *tests]))
    return made


def _where(tests: Sequence[Any], parts: list[Any], action: Block, reach: list[Any]) -> None:
    if tests:
        if_(tests[0](*parts), lambda: _where(tests[1:], parts, action, reach), None, reach)
    else:
        action()


def for_(items: Any, body: Body, otherwise: Block | None) -> Exit | None:
    return _finished(_for(items, body, _Source(body, [body])), otherwise)


def _for(items: Any, body: Body, source: _Source) -> Exit | None:
    def step(item: Any) -> Exit | None:
        return relabelled(body(item), CONTINUE, NEXT)

    if not is_grown(items):
        iterated(items)
    own = iterables.counted(items) if is_staging() or type(items) is iterables.Range else None
    if own is None:
        why = "It runs over Python's objects, and not over a range or an array."
        return _unrolled(items, step, source.reach, is_bounded=True, why=why)
    if type(items) is iterables.Wrapped:
        items.exhaust()
    run = _until if isinstance(own.count, Number) else _counted
    return run(own, step, source)


def _until(items: Counted, step: Body, source: _Source) -> Exit | None:
    """A loop whose count is a value. If that fails, one that each call knows is made static."""
    key, position = (source.function.__code__, "count"), {"step": 0}  # a loop recalls it by name
    may_be_static = items.count.is_known or _takes_values()
    if may_be_static and _treatment(key) != STAGED:
        return _counted(items._replace(count=int(items.count)), step, source)

    def advance() -> Exit | None:
        item = items.item(position["step"])
        position["step"] += 1
        return step(item)

    def test() -> Any:
        return position["step"] < Number(lift(items.count))

    def run() -> Exit | None:
        return _repeated(truth(test()), test, advance, [source.reach, position], source.name)

    return _attempt(key, run, lambda: UNROLLED if may_be_static else None)


def _in_rounds(items: Counted, step: Body, source: _Source, period: int) -> Exit | None:
    """Take several steps in each round, after which swapped arrays have their names back.

    So `old, new = new, old` costs nothing, and each array is written where it is.
    """
    left_over = guards.concrete(items.count % period)
    rounds = (items.count - left_over) // period

    def steps(first: Any, count: int) -> Exit | None:
        own = (items.item(first + number) for number in range(count))
        return _unrolled(own, step, source.reach, is_bounded=False)

    whole = items._replace(count=rounds, item=lambda number: number * period)
    exit = _counted(whole, lambda first: steps(first, period), source, may_swap=False)
    return proceed(exit, lambda: steps(python_size(rounds * period), left_over), source.reach)


def _counted(items: Counted, step: Body, source: _Source, may_swap: bool = True) -> Exit | None:
    count, copies = items.count, _copies.get()
    key = source.function.__code__, guards.current_value(count)
    may_unroll = not bounds.indices(count) and (not guards.is_late(count) or _takes_values())
    treatment, is_certain = _treatment(key), guards.decide(count - 1, ">=")
    is_short = isinstance(count, int) and count <= SHORT_LOOP and count * copies <= MOST_COPIES
    if is_certain is False:
        return None
    trace = current_trace()
    may_be_large = is_short and count > 2 and treatment != UNROLLED
    may_be_large = may_be_large and trace and trace.choices.stages_large_loops
    is_short = is_short and not (may_be_large and trace and key in trace.choices.large_loops)

    def measured(item: Any) -> Exit | None:
        before, exit = _staged_nodes(), step(item)
        if trace and _nodes_since(before) * count > MOST_UNROLLED_NODES:
            trace.choices.large_loops.add(key)
            raise Retrace
        return exit

    def in_python(count: int, step: Body = step, why: str = "") -> Exit | None:
        with setting(_copies, copies * count), setting(_around, (*_around.get(), key)):
            return _unrolled(map(items.item, range(count)), step, source.reach, False, why)

    if is_short or (treatment == UNROLLED and may_unroll):
        why = "It is short, and its steps can then fuse." if is_short else _why_not_staged(key)
        return in_python(guards.concrete(count), measured if may_be_large else step, why)
    first = int(treatment == PEELED)

    def rest() -> Exit | None:
        goes, index = guards.decide(count - first - 1, ">="), bounds.loop_index(count - first)
        if goes is False:
            return None
        name, number = source.name, index + first
        loop = Loop(
            name, lambda: step(items.item(python_size(number))), source.reach, index, count - first
        )
        may_group = may_swap and not bounds.unknowns(count) and goes and not first
        loop.trace(stops_at_swaps=bool(may_group))
        if may_group and loop.period > 1:
            return _in_rounds(items, step, source, loop.period)
        is_constant = loop.close(goes or python_size(count) > first)
        steps = count * copies if isinstance(count, int) and not first else math.inf
        is_small = steps <= SMALL_LOOP and steps * loop.nodes <= FEW_NODES
        is_small |= steps <= MOST_UNROLLED and loop.multiplies_integers
        if is_small or (is_constant and steps <= MOST_CONSTANT_STEPS):
            why = "It makes few ops, or ones that need Python's exact integers."
            return in_python(guards.concrete(count), why=why)
        return loop.run()

    def retreat() -> int | None:
        if treatment == STAGED and is_certain:
            return PEELED
        choices = active_trace().choices
        if choices.has_other_sizes and not choices.joins_sizes and key[1] > SMALL_LOOP:
            choices.joins_sizes = True
            return STAGED
        is_near = key[1] <= MOST_UNROLLED or guards.is_late(count)
        return UNROLLED if may_unroll and is_near else None

    return _attempt(
        key, lambda: proceed(in_python(1) if first else None, rest, source.reach), retreat
    )


def while_(test: Callable[[], Any], body: Block, otherwise: Block | None) -> Exit | None:
    """Steps run in Python until one has staged something, or the test depends on values."""

    def step() -> Exit | None:
        return relabelled(body(), CONTINUE, NEXT)

    key, reach = body.__code__, [test, body]
    allowed = 0 if _treatment(key) == STAGED else MOST_UNROLLED
    for _ in itertools.count():
        goes = decided(truth(test())) if _treatment(key) != STAGED else truth(test())
        before = _staged_nodes()
        if goes is not True or allowed < 0:
            break
        if exit := step():
            if NEXT in exit.codes:
                exit = proceed(
                    exit, lambda: _repeated(truth(test()), test, step, reach, body.__name__), reach
                )
            return _finished(exit, otherwise)
        allowed -= _staged_nodes() > before
    if _treatment(key) != STAGED:
        _note_unrolled(MOST_UNROLLED - allowed, _why_not_staged(key))

    def retreat() -> int | None:
        return UNROLLED if (goes is True or _takes_values()) and _treatment(key) == STAGED else None

    exit = _attempt(key, lambda: _repeated(goes, test, step, reach, body.__name__), retreat)
    return _finished(exit, otherwise)


def _repeated(
    goes: Any, test: Callable[[], Any], step: Block, reach: list[Any], name: str
) -> Exit | None:
    """One `while` node. `goes` is the truth of the test before its first step."""
    if goes is False:
        return exits.certain(DONE)

    def tested() -> Exit:
        exit = proceed(step(), lambda: if_(test(), None, lambda: exits.certain(DONE)), reach)
        return exit or exits.certain(NEXT)

    loop = Loop(name, tested, reach)
    loop.trace()
    loop.close(goes)
    return loop.run()
