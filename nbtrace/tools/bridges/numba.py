"""`to_numba`: a compiled program that numba's code enters directly.

A numba function asks Python once in each of its own calls whether the guards still hold, and where
the program and its outside arrays are. After that it needs neither Python nor the GIL.
"""

import dataclasses
import functools
import operator
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from nbtrace.backends.cpu.executable import Executable
from nbtrace.backends.cpu.workspace import Workspace
from nbtrace.core import pytree
from nbtrace.core.errors import unsupported
from nbtrace.core.forking import cached_property
from nbtrace.core.primitive import CPU, on_host, type_of
from nbtrace.core.rooms import Log, NeedsRoom, logging_to, present_sizes
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.capture.arguments import Arguments, runtime_value
from nbtrace.frontend.capture.attempts import OnlyPlainly, Refused
from nbtrace.frontend.jit.traced import strictly_traced
from nbtrace.frontend.jit.variants import Variant, Variants
from nbtrace.frontend.tracers.context import eagerly, name_of
from nbtrace.frontend.tracers.tracer import Form, Tracer
from nbtrace.frontend.tracers.values import form_of, is_numeric, lift, unpack, wrap
from nbtrace.frontend.transforms.pickling import Recipe, Wrapping
from nbtrace.ir import guards
from nbtrace.ir.types import native
from nbtrace.runtime import threads
from nbtrace.runtime.call import Stats
from nbtrace.tools.bridges.numba_lowering import Interface, Leaf, Side, numba_function


def to_numba(fn: Callable[..., Any], *example_args: Any) -> Callable[..., Any]:
    """`fn`, compiled for the shapes and dtypes of the examples, for `@numba.njit` code to call.

    Arguments and results are arrays, numbers, None, and tuples of them, which stand for lists too.
    """
    bridge = _Bridge(fn, *example_args)
    bridge._for_numba  # noqa: B018
    return bridge


def _side(tree: Any, what: str) -> Side:
    leaves, structure = pytree.flatten(tree)
    _require_tuples(structure, what)
    for leaf in leaves:
        if leaf is not None and not is_numeric(leaf):
            cause = f"numba cannot have a {type(leaf).__name__} among the {what}."
            raise unsupported(
                cause, "Use arrays and numbers. Bind the rest with functools.partial."
            )
    return Side(structure, [None if leaf is None else _leaf(leaf) for leaf in leaves])


def _leaf(x: Any) -> Leaf:
    type = type_of(lift(x))
    if guards.is_late(*type.shape):
        cause = "numba must be told the shape of each result, and this one depends on values."
        raise unsupported(cause, "Return an array of the greatest length, and a count.")
    return Leaf(type.dtype, type.shape, form_of(x) in (Form.ARRAY, Form.TENSOR))


def _require_tuples(structure: pytree.Structure, what: str) -> None:
    if structure is not None:
        if not issubclass(structure[0], tuple | list):
            cause = f"numba cannot have a {structure[0].__name__} among the {what}."
            raise unsupported(cause, "Use a tuple or a namedtuple.")
        for child in structure[2]:
            _require_tuples(child, what)


class _Bridge(Wrapping):
    """A copy compiles when it is first used, since the model that holds it may not be whole yet."""

    def __init__(self, fn: Callable[..., Any], *examples: Any) -> None:
        super().__init__(fn, Recipe(_Bridge, examples, {}))

    _numba_type_ = property(lambda self: self._for_numba[0])

    @cached_property
    def _for_numba(self) -> tuple[Any, Callable[..., Any]]:
        """Its type, and a numba function that calls it."""
        fn, examples = self.__wrapped__, self._recipe.args
        given = _side(examples, "arguments")
        self._results: Side | None = None
        values, packing = unpack(examples)
        forms = [Form.ARRAY if slot is Form.TENSOR else slot for slot in packing.slots]

        @functools.wraps(fn, updated=())
        def flat(*arrays: Tracer) -> list[Any]:
            """Numbers come as arrays, so that no guard needs their values."""
            args = packing._replace(slots=forms).rebuild(
                [array.value for array in arrays], "an argument from numba"
            )
            result = convert(fn)(*args)
            self._expect(_side(result, "results"))
            return [wrap(value, Form.ARRAY) for value in unpack(result)[0]]

        settings = strictly_traced(fn)._settings
        options = dataclasses.replace(settings.options, backend=CPU)
        settings = dataclasses.replace(settings, options=options, dynamic=False)
        self._variants = Variants(flat, settings, Stats())
        self._arguments = Arguments(tuple(np.array(on_host(value)) for value in values), {})
        self._plans: dict[int, _Plan] = {}
        self._prepare()
        assert self._results
        interface = Interface(name_of(fn), given, self._results, self._prepare, self._fail)
        return numba_function(interface)

    def __call__(self, *args: Any) -> Any:
        return self._for_numba[1](*args)

    def _expect(self, results: Side) -> None:
        if self._results not in (None, results):
            cause = "the results' shapes or dtypes have changed since numba was told them."
            raise unsupported(cause, "Call to_numba again.")
        self._results = results

    def _prepare(self) -> int:
        """The address of this thread's plan."""
        plan = self._plans.get(threading.get_ident())
        values: Any = plan and plan.variant.capture.values_for(self._arguments)
        if plan is None or values is None or not threads.is_current(plan.workspace):
            with eagerly():
                variant, values = self._select()
                arrays = len(self._arguments.values) + len(variant.capture.graph.outputs)
                plan = plan or _Plan(arrays)
                plan.adopt(variant)
            self._plans[threading.get_ident()] = plan
        plan.point_at([values[source] for source in plan.variant.capture.inputs])
        return plan.address

    def _select(self) -> tuple[Variant, Any]:
        try:
            variant, values = self._variants.select(self._arguments)
        except (Refused, OnlyPlainly) as refused:
            raise refused.error from None
        if stores := variant.capture.stores:
            cause = f"a function that numba calls cannot store to `{stores[0].label}`."
            raise unsupported(cause, "Return the value instead.")
        if variant.capture.needs_run or variant.capture.locks:
            cause = "a function that numba calls may print, but not draw or call other Python."
            raise unsupported(cause, "Do that in the caller, and pass its result as an argument.")
        return variant, values

    def _fail(self, code: int) -> int:
        """It returns only if the program is ready to start again."""
        plan = self._plans[threading.get_ident()]
        with suppress(NeedsRoom):
            plan.executable.fail(code, plan.workspace)
        plan.grow()
        return 0


class _Plan:
    """One thread's table and workspace. Its words stay in place, as `Interface` describes them."""

    variant: Variant
    workspace: Workspace

    def __init__(self, arrays: int) -> None:
        self._words = np.zeros(4 + arrays, np.int64)
        self.address, self._log = self._words.ctypes.data, Log()

    def adopt(self, variant: Variant) -> None:
        executable, graph = variant.program.compiled(), variant.capture.graph
        assert isinstance(executable, Executable)
        self.variant, self.executable, self.workspace = variant, executable, threads.borrow()
        run, used, self._constants = self._made_ready()
        first = len(used) + len(graph.outputs)
        spare = first + len(self._constants)
        self._table = np.zeros(spare + 1, np.int64)
        self._table[first:spare] = [array.ctypes.data for array in self._constants]
        entries = dict(zip(used, range(len(used)), strict=True))
        places = [entries.get(position, spare) for position in range(len(graph.inputs))]
        given = len(graph.inputs) - len(variant.capture.inputs)
        self._outside_places, table = places[given:], self._table.ctypes.data
        own = (table + 8 * place for place in [*places[:given], *range(len(used), first)])
        self._words[:-1] = run, table, self.workspace.address, *own
        self._sources: Sequence[Any] | None = None

    def _made_ready(self) -> tuple[int, Sequence[int], list[np.ndarray]]:
        rooms = present_sizes(self.variant.program.rooms)
        ready = self.executable.natively({**self.variant.sizes, **rooms}, self.workspace)
        if rooms:
            self.workspace.hosts = [
                functools.partial(self._logged, x) for x in self.workspace.hosts
            ]
        return ready

    def _logged(self, host: Callable[[Any], None], words: Any) -> None:
        with logging_to(self._current_log()):
            host(words)

    def _current_log(self) -> Log:
        """Each call sets the last word."""
        if self._words[-1]:
            self._words[-1], self._log = 0, Log()
        return self._log

    def grow(self) -> None:
        """The last of its constants has the values of the symbols."""
        self._constants[-1][...] = self._made_ready()[2][-1]
        self._current_log().position = 0

    def point_at(self, sources: Sequence[Any]) -> None:
        """At what the function reads from outside. An ndarray that has come before is in place."""
        if self._sources is not None and all(map(operator.is_, sources, self._sources)):
            return
        with eagerly():
            values = (native(on_host(runtime_value(source))) for source in sources)
            arrays = [np.require(value, requirements=["C", "A"]) for value in values]
        self._sources = arrays
        self._table[self._outside_places] = [array.ctypes.data for array in arrays]
