"""`raise`, `assert` and `try`, where whether an exception is raised depends on values."""

import sys
import traceback
from typing import Any, NoReturn

import numpy as np

from nbtrace.control.cond import cond
from nbtrace.core.errors import TraceError, attributed_to, unsupported, user_location
from nbtrace.core.primitive import Array, Interpreter, Primitive, current_interpreter, interpreting
from nbtrace.frontend.guards.choices import NoExample
from nbtrace.frontend.guards.objects import is_ours
from nbtrace.frontend.tracers.context import current_trace, eagerly
from nbtrace.frontend.tracers.regions import Region
from nbtrace.frontend.tracers.templates import Template
from nbtrace.ir import Node, Value
from nbtrace.ir.dims import Variable
from nbtrace.ops.effects import check, host_call
from nbtrace.ops.elementwise import invert, stop_gradient

# Attributes of an exception: its `Raiser`; and that the plain function might not raise it here.
_MARK, _ESCAPED = "_nbtrace_raiser", "_nbtrace_escaped"


class Raiser:
    """Makes the user's exception anew at run time, with the values of that call in it."""

    def __init__(self, error: BaseException) -> None:
        self.kind, self.location, template = type(error), user_location(), Template()
        self._build = template.of((error.args, dict(vars(error))))
        self.values = [*map(stop_gradient, template.operands)]
        self.__name__ = self.kind.__name__

    def __call__(self, message: str, *arrays: np.ndarray) -> BaseException:
        with eagerly():
            args, attributes = self._build(iter(arrays))
        error = self.kind.__new__(self.kind)
        error.args = args
        if isinstance(error, SystemExit):
            SystemExit.__init__(error, *args)  # which sets the status
        vars(error).update(attributes)
        error.add_note(f"It was raised at {self.location}, in compiled code.")
        return error

    def throw(self, *arrays: np.ndarray) -> NoReturn:
        raise self("", *arrays)


def exception(error: Any) -> Any:
    """What a `raise` statement raises. In a region it is marked as the program's own."""
    if isinstance(current_interpreter().scope, Region):
        error = error() if isinstance(error, type) else error
        if (
            isinstance(error, BaseException)
            and not isinstance(error, TraceError)
            and _MARK not in vars(error)
        ):
            vars(error)[_MARK] = Raiser(error)
    return error


def raiser_of(error: BaseException) -> Raiser | None:
    """If the plain function would raise this too, should it ever come that way."""
    if isinstance(error, NoExample):  # the call before it has stopped the program already
        return Raiser(TraceError(error.label))
    if any(type(x) in (Value, Node, Variable) for x in error.args):  # a fault of the compiler
        return None
    if _MARK not in vars(error) and isinstance(error, ArithmeticError | LookupError | SystemExit):
        return Raiser(error)
    return vars(error).get(_MARK)


def note_escape(error: BaseException) -> None:
    vars(error)[_ESCAPED] = True


def raise_if(condition: Array, raiser: Raiser, side: Region) -> None:
    """The side has run up to where it raises."""
    with attributed_to(raiser.location):
        if not raiser.values and not any(node.has_effect for node in side.builder.nodes):
            side.is_active = False
            check(invert(condition), error=raiser, message="")
            return
        with interpreting(side):
            host_call(*raiser.values, function=raiser.throw, types=(), name="raise")
        graph, captured = side.closed("raise", [])
        cond(condition, *captured, then=graph, otherwise=graph.replace(nodes=[]))


_EVALUATING = Interpreter.apply.__code__, Primitive.compute.__code__


def may_handle() -> None:
    """Say that a handler is waiting. If the program stops, the call is made again in Python."""
    if trace := current_trace():
        trace.effects.has_handlers = True


def is_ours_to_handle(error: BaseException | None) -> bool:
    """Whether it is a refusal, or a signal of the tracing."""
    if isinstance(error, Exception):
        is_deep = isinstance(error, RecursionError) and current_trace() is not None
        return is_deep or isinstance(error, TraceError) or isinstance(error.__cause__, TraceError)
    return is_ours(error)


def refuse_to_handle(error: BaseException) -> None:
    """Unless the plain function is sure to raise this error here."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    is_of_a_batch = (
        not current_trace()
        and current_interpreter().scope
        and any(frame.f_code in _EVALUATING for frame in frames)
    )
    if _ESCAPED in vars(error) or is_of_a_batch:
        cause = (
            f"a handler would get a {type(error).__name__} that the plain function may not raise"
        )
        way_out = "Test for that case with `if`, or use partial_trace."
        raise unsupported(f"{cause}: {str(error).partition(chr(10))[0]}", way_out) from error


def not_for_handlers() -> Any:
    """What the first `except` of each converted `try` catches, to raise it again."""
    if is_ours_to_handle(error := sys.exception()):
        return BaseException
    assert error
    refuse_to_handle(error)
    return ()
