"""One call of a traced function, from the choice of a variant to the stores.

It may take several runs: of variants that turn out not to fit, and at last of the plain function.
They share one journal, so each call to Python is made once.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from nbtrace.core.errors import Error, OverBudget, TraceError, unsupported
from nbtrace.core.primitive import current_interpreter
from nbtrace.frontend.calls.loans import LostWrite
from nbtrace.frontend.calls.results import Surprise
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.capture.attempts import OnlyPlainly, Refused
from nbtrace.frontend.capture.late_values import OtherSize, OtherValue
from nbtrace.frontend.capture.record import Capture
from nbtrace.frontend.guards.journal import Run, is_repetition, running
from nbtrace.frontend.guards.recorder import Values
from nbtrace.frontend.guards.sources import checksum_of
from nbtrace.frontend.jit.repeating import finished_plainly, recover
from nbtrace.frontend.jit.variants import Settings, Variant, Variants
from nbtrace.ir.scopes import setting

# Of the traces that one call to Python may cause in one call, by giving ever other results.
MOST_SURPRISES = 4

# A call's flattened arguments, and the variant that served their signature last, if it still does.
Found = tuple[Arguments, tuple[Variant, Values] | None]


class _Stopped(Exception):
    """A program has raised an error, and the plain function has handlers or stores to run."""

    def __init__(self, error: Exception, has_handlers: bool) -> None:
        self.error, self.has_handlers = error, has_handlers


class OneCall:
    def __init__(
        self,
        variants: Variants,
        settings: Settings,
        run_variant: Callable[[Variant, Arguments, Values], Any],
        plainly: Callable[[], Any],
        note_fallback: Callable[[str], None],
    ) -> None:
        self._variants, self._settings, self._run_variant = variants, settings, run_variant
        self._plainly, self._note_fallback = plainly, note_fallback
        self._run = Run(examples=variants.findings.examples)

    def result(self, look_up: Callable[[], Found]) -> Any:
        failure: Exception
        try:
            arguments, found = look_up()
            with setting(running, self._run):
                return self._compiled(arguments, found)
        except (_Stopped, OnlyPlainly, Refused, TraceError) as error:
            failure = error  # what follows is not its consequence
        if isinstance(failure, _Stopped):
            return self.recovered(failure.error, failure.has_handlers)
        if isinstance(failure, OnlyPlainly):
            return self._learn(failure.error)
        if isinstance(failure, Refused):
            return self._refused(failure.error, has_begun=bool(self._run.journal))
        return self._refused(failure, has_begun=False)

    def recovered(self, error: Exception, has_handlers: bool) -> Any:
        result = recover(error, self._run, self._plainly, has_handlers)
        if isinstance(error, OtherSize):
            self._note_fallback(str(error))
        return result

    def _compiled(self, arguments: Arguments, found: tuple[Variant, Values] | None) -> Any:
        """Try variants until one has foreseen all that its calls to Python give."""
        surprised: dict[int, str] = {}
        traced = Counter[str]()
        while True:
            made = self._variants.made
            variant, values = found or self._variants.select(arguments, surprised)
            captured, found = variant.capture, None
            try:
                if not captured.locks:
                    return self._run_and_store(variant, arguments, values, bool(surprised))
                with _holding([values[source] for source in captured.locks]):
                    if (locked := captured.values_for(arguments)) is not None:
                        return self._run_and_store(variant, arguments, locked, bool(surprised))
            except Surprise as surprise:
                surprised[id(captured)] = surprise.label
                traced[surprise.label] += self._variants.made - made
                if traced[surprise.label] > MOST_SURPRISES or not self._run.journal.is_complete:
                    if isinstance(surprise, OtherValue) and self._run.journal.is_complete:
                        raise OnlyPlainly(surprise) from None  # rounding decides it
                    raise Refused(surprise, captured.guards) from None
            except LostWrite as error:
                if self._settings.fallback:
                    self._variants.withdraw(captured, arguments, str(error))
                raise

    def _run_and_store(
        self, variant: Variant, arguments: Arguments, values: Values, is_again: bool
    ) -> Any:
        captured, settings, run = variant.capture, self._settings, self._run
        if captured.stores and current_interpreter().scope:
            cause = f"a mapped function stores to `{captured.stores[0].label}`."
            raise unsupported(cause, "Return the value from it, and store it afterwards.")
        may_recover = bool(captured.stores) or captured.has_handlers
        may_repeat = may_recover or captured.checks_results or settings.fallback or settings.check
        run.journal.rewind()
        run.journal.is_complete &= may_repeat  # or else it need keep nothing
        run.token, run.values = captured.token, values
        inputs = _unwritten_inputs(captured, arguments, values) if captured.calls_unknown else {}
        before = [*map(checksum_of, inputs.values())]
        try:
            with setting(is_repetition, is_again):
                result, stored = self._run_variant(variant, arguments, values)
        except Exception as error:
            if isinstance(error, Error) or not may_recover:
                raise
            raise _Stopped(error, captured.has_handlers) from None
        for (label, array), checksum in zip(inputs.items(), before, strict=True):
            if checksum_of(array) != checksum:
                cause = f"foreign code has changed {label}, though it was not given that array."
                raise unsupported(cause, "Pass the array to that code, or let it return a new one.")
        for position, store in enumerate(captured.stores):
            store.commit(values, stored[position])
        return result

    def _learn(self, error: Exception) -> Any:
        """Run as plain Python. The results of its calls are examples for the next trace."""
        known = len(self._run.examples)
        result = finished_plainly(self._run, self._plainly)
        if len(self._run.examples) == known or not isinstance(error, TraceError):
            self._note_fallback(str(error))
        return result

    def _refused(self, error: Exception, has_begun: bool) -> Any:
        """If unknown code has run while tracing, the call is not left halfway."""
        journal, falls_back = self._run.journal, self._settings.fallback
        if (
            not (falls_back or has_begun)
            or isinstance(error, OverBudget)
            or not journal.is_complete
        ):
            raise error from error.__cause__
        if falls_back:
            self._note_fallback(str(error))
        result = finished_plainly(self._run, self._plainly) if journal else self._plainly()
        if not falls_back:
            self._note_fallback(str(error))
        return result


@contextmanager
def _holding(locks: Sequence[Any]) -> Iterator[None]:
    """Wait for one lock at a time, holding no other. So no order of theirs can be a deadlock."""
    waiting = list({id(lock): lock for lock in locks}.values())
    while True:
        with ExitStack() as held:
            for position, lock in enumerate(waiting):
                if not lock.acquire(position == 0):
                    waiting.insert(0, waiting.pop(position))
                    break
                held.callback(lock.release)
            else:
                yield
                return


def _unwritten_inputs(captured: Capture, arguments: Arguments, values: Values) -> dict[str, Any]:
    """The arrays that the program reads in no fixed order with its calls to Python."""
    labels = [f"argument {number}" for number in range(len(arguments.positions))]
    labels += [f"`{source.label}`" for source in captured.inputs]
    written = {write.input for write in captured.writes}
    pairs = enumerate(zip(labels, captured.operands(arguments, values), strict=True))
    return {label: x for at, (label, x) in pairs if type(x) is np.ndarray and at not in written}
