"""`raise`, `assert`, `try` and `with`, where whether an exception is raised depends on values."""

import re
from collections.abc import Callable, Iterator
from contextlib import ContextDecorator, ExitStack, contextmanager
from typing import Any, NoReturn

import numpy as np

from nbtrace.control.cond import cond
from nbtrace.core.errors import TraceError, attributed_to, unsupported, user_location
from nbtrace.core.primitive import Array, current_interpreter, interpreting
from nbtrace.core.staging import Stage
from nbtrace.frontend.context import formatted_later, only_reporting
from nbtrace.frontend.conversion import in_form
from nbtrace.frontend.outside.watch import cell_contents
from nbtrace.frontend.python.handlers import caught_by
from nbtrace.frontend.regions import Region
from nbtrace.frontend.tracer import Form, Tracer
from nbtrace.ir import Graph, Node
from nbtrace.ir.scopes import setting
from nbtrace.ops.effects import check, host_call
from nbtrace.ops.elementwise import invert, stop_gradient
from nbtrace.ops.indexing import wrap_index

# Attributes of an exception: its `Raiser`; and that it has left a block which might not run.
_MARK, _ESCAPED = "_nbtrace_raiser", "_nbtrace_escaped"

_TEST_FIRST = "Test for that case with `if`, or use partial_trace."


class Raiser:
    """Makes the user's exception anew at run time, with the values of that call in its text."""

    def __init__(self, error: BaseException, texts: list[tuple[Tracer, str]]) -> None:
        self.kind, self.location = type(error), user_location()
        self._args, self._attributes = error.args, dict(vars(error))
        self._specs = [spec for _, spec in texts]
        given = [x for x in (*error.args, *self._attributes.values()) if isinstance(x, Tracer)]
        self._tracers = [*(tracer for tracer, _ in texts), *given]
        self.values = [stop_gradient(tracer.value) for tracer in self._tracers]
        self.__name__ = self.kind.__name__

    def __call__(self, message: str, *arrays: np.ndarray) -> BaseException:
        forms = (Form.ARRAY if x.form is Form.TENSOR else x.form for x in self._tracers)
        values = [*map(in_form, arrays, forms)]
        known = dict(zip(map(id, self._tracers), values, strict=True))

        def filled_in(x: Any) -> Any:
            if type(x) is not str:
                return known.get(id(x), x)
            return re.sub(
                "\0(\\d+)\0", lambda m: format(values[int(m[1])], self._specs[int(m[1])]), x
            )

        error = self.kind.__new__(self.kind)
        error.args = tuple(map(filled_in, self._args))
        if isinstance(error, SystemExit):
            SystemExit.__init__(error, *error.args)  # which sets the status
        vars(error).update({name: filled_in(x) for name, x in self._attributes.items()})
        error.add_note(f"It was raised at {self.location}, in compiled code.")
        return error

    def throw(self, *arrays: np.ndarray) -> NoReturn:
        raise self("", *arrays)


def exception(make: Callable[[], Any]) -> Any:
    """What a `raise` statement raises. In a region it is marked as the program's own."""
    if not isinstance(current_interpreter().scope, Region):
        return make()
    texts: list[tuple[Tracer, str]] = []
    with setting(formatted_later, texts):
        error = make()
    error = error() if isinstance(error, type) else error
    if isinstance(error, BaseException) and not isinstance(error, TraceError):
        vars(error).setdefault(_MARK, Raiser(error, texts))
    return error


def reported(call: Callable[[], Any]) -> Any:
    """A print or a log message, which may show a stand-in as what it is."""
    with setting(only_reporting, True):
        return call()


def raiser_of(error: BaseException) -> Raiser | None:
    """If the plain function would raise this too, should it ever come that way."""
    if _MARK not in vars(error) and isinstance(error, ArithmeticError | LookupError | SystemExit):
        return Raiser(error, [])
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


def try_(body: Callable[[], Any], caught: Callable[[], Any]) -> Any:
    with _unhandled("`try`", caught):
        return body()


def managed(manager: Any) -> Any:
    """What a `with` enters. An `ExitStack` gains its managers later."""
    if current_interpreter().stage and (isinstance(manager, ExitStack) or caught_by(manager)):
        return _watching(manager)
    return manager


@contextmanager
def _watching(manager: Any) -> Iterator[Any]:
    with manager as entered, _unhandled("`with`", lambda: caught_by(manager)):
        yield entered


def under_decorators(wrapper: Any, converted: Callable[..., Any]) -> Callable[..., Any]:
    """A library's wrapper may enter a manager, around the user's function."""
    held = (cell_contents(cell) for cell in wrapper.__closure__)
    caught = [kind for x in held if isinstance(x, ContextDecorator) for kind in caught_by(x)]
    if not caught:
        return converted

    def run(*args: Any, **kwargs: Any) -> Any:
        with _unhandled("decorator", lambda: tuple(caught)):
            return converted(*args, **kwargs)

    return run


@contextmanager
def _unhandled(statement: str, caught: Callable[[], Any]) -> Iterator[None]:
    """A compiled program stops at its first error, so no handler could run."""
    stage = current_interpreter().stage
    if not isinstance(stage, Stage):
        yield
        return
    first = len(stage.builder.nodes)
    try:
        yield
    except Exception as error:
        if _ESCAPED in vars(error) and isinstance(error, caught()):
            cause = f"this {statement} catches {type(error).__name__}, which only some paths raise."
            raise unsupported(cause, _TEST_FIRST) from None
        raise
    finally:
        for node in Graph("", (), stage.builder.nodes[first:], ()).walk():
            if (kind := _raised_by(node)) and kind is not TraceError and issubclass(kind, caught()):
                name = kind.__name__
                cause = f"this {statement} catches {name}, which may be raised at run time."
                raise unsupported(cause, _TEST_FIRST)


def _raised_by(node: Node) -> type | None:
    error = node.attrs.get("error") or getattr(node.attrs.get("function"), "__self__", None)
    if isinstance(error, Raiser):
        return error.kind
    return IndexError if node.op is wrap_index else error if node.op is check else None
