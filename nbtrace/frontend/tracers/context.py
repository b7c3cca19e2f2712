"""The trace in progress, as the layers below `capture` know it."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from nbtrace.core.errors import leaked_tracer
from nbtrace.core.primitive import EVALUATE, Array, interpreting
from nbtrace.core.staging import Stage
from nbtrace.frontend.guards.choices import Choices
from nbtrace.frontend.guards.recorder import Recorder
from nbtrace.frontend.guards.sources import Source
from nbtrace.frontend.guards.stores import Store
from nbtrace.ir import Value
from nbtrace.ir.dims import Dim, Expr, Variable
from nbtrace.ir.scopes import setting
from nbtrace.runtime.compiler import Options


class Inputs(Protocol):
    """Turns outside values into what traced code sees. See `capture/inputs.py`."""

    specialised: set[Source]

    def wrap(self, source: Source, varies: bool = False) -> Any: ...
    def specialise(self, source: Source) -> Any: ...
    def number(self, source: Source, varies: bool = False) -> Any: ...
    def number_input(self, source: Source) -> Value: ...
    def computed(self, function: Callable[..., Any], operands: Sequence[Any]) -> Any: ...
    def array(self, source: Source) -> Any: ...
    def strides_of(self, array: Any) -> tuple[int, ...] | None: ...

    def tracer_of(self, tensor: Any) -> Any: ...
    def freeze(self, values: Sequence[Array], only_steady: bool = False) -> None: ...
    def is_outside(self, view: Any) -> bool: ...
    def is_itself(self, thing: Any) -> bool: ...
    def thing_of(self, view: Any) -> Any: ...
    def view_of(self, thing: Any) -> Any: ...
    def source_of(self, view: Any, label: str = "") -> Source: ...
    def original(self, view: Any) -> Any: ...
    def hand_over(self, view: Any) -> None: ...


class Objects(Protocol):
    """Keeps what traced code stores outside to itself. See `capture/objects.py`."""

    stored: dict[tuple[Source, str], Any]

    def get(self, owner: Any, name: str, varies: bool = False) -> Any: ...
    def put(self, owner: Any, name: str, value: Any, is_cache: bool = False) -> None: ...
    def has_stored(self, owner: Any, name: str) -> bool: ...
    def has_stores(self, owner: Any) -> bool: ...
    def attributes(self, thing: Any) -> dict[str, Any]: ...
    def inherited(self, thing: Any, name: Any) -> Any: ...
    def defined(self, kind: type) -> None: ...
    def namespace(self, real: dict[str, Any]) -> dict[str, Any]: ...
    def rebound(self, function: Any, code: Any, hooks: Any) -> Any: ...
    def stores(self) -> Iterator[tuple[Store, Any]]: ...
    def holders(self) -> Iterator[tuple[Any, str, Any]]: ...
    def without_stores(self, region: str) -> AbstractContextManager[None]: ...


class Late(Protocol):
    """Sizes and values that only the running program finds. See `capture/late_values.py`."""

    @property
    def has_sizes(self) -> bool: ...

    def size_of(self, count: Array, most: Dim = ...) -> Dim: ...

    def count_of(self, mask: Array) -> Dim: ...

    def new_size(self, count: Array, most: Dim = ..., typical: int = ...) -> Expr: ...

    def is_bound(self, size: Variable, outside: bool = False) -> bool: ...

    def count(self, size: Variable) -> Array: ...

    def value_of(self, array: Array, is_key: bool = False) -> Any: ...

    def hopes_for(self, holds: Array) -> bool: ...


class SharedArray(NamedTuple):
    """Memory that others hold too. What is written to the tracer gets there as the call ends."""

    label: str
    array: Any
    tracer: Any
    is_result: bool = False  # of a call to Python


@dataclass
class Effects:
    """What a trace knows of the calls to Python that it has staged."""

    calls: int = 0
    may_write: bool = False  # whether nothing is known of one of them
    uses_results: bool = False
    checks_results: bool = False  # whether one of them may give what the trace has not foreseen
    has_handlers: bool = False  # whether the plain function may catch a run-time error
    recalled: set[Source] = field(default_factory=set)  # the outside objects that they are given
    locks: dict[Source, int] = field(default_factory=dict)  # and how often each is held now
    waits: str | None = None  # a call that may wait for another thread
    library: str | None = None  # the call into a library that could be left to run time instead
    failed_library: str | None = None  # such a call, in which tracing has failed
    library_error: BaseException | None = None  # and how
    library_is_needed: bool = False  # as it has a gradient to pass on, or a new object to change
    has_converted_libraries: bool = False
    float_errors: set[str] = field(default_factory=set)  # that raise, beside those of `np.errstate`
    watches_floats: bool = False
    cleared_caches: set[Any] = field(default_factory=set)
    taints: dict[Hashable, list[Array]] = field(default_factory=dict)  # what went into each object
    labels: dict[Value, str] = field(default_factory=dict)  # of their results
    actual: dict[Value, Any] = field(default_factory=dict)  # values in this call, as far as known
    objects: dict[Hashable, Any] = field(default_factory=dict)  # examples of those that they give
    arrays: list[SharedArray] = field(default_factory=list)
    # By identity, each object that a library has made for the trace, and the calls that gave it.
    makers: dict[int, tuple[Any, set[str]]] = field(default_factory=dict)
    ledger: Any = None  # of the memory that they may share with the program
    handed_over: list[Source] = field(default_factory=list)  # containers that the program changes
    evaluated: int = 0  # the number of the graph's nodes whose effects have happened
    has_stopped: bool = False  # whether one of those has raised, as this call then will
    unrolled: dict[tuple[str, str, Any], None] = field(default_factory=dict)  # what, why and where
    at_end: list[Callable[[], object]] = field(default_factory=list)


@dataclass(eq=False)
class Trace:
    """One attempt to trace a function.

    Attributes:
        token: Tells this trace from any other, and keeps nothing of it alive.
        device: That of the tensors which the function has met.
        asks_for_cuda: Whether a traced function that it calls does.
        examples: For inputs of the graph and results of calls, what they are while tracing.
        origins: For some inputs of inner graphs, the outer values that they are.
        scratch: The state of each outside `GradManager`.
    """

    recorder: Recorder
    choices: Choices
    options: Options
    stage: Stage
    effects: Effects
    late: Late
    inputs: Inputs = field(init=False)
    objects: Objects = field(init=False)
    token: object = field(default_factory=object)
    device: str | None = None
    asks_for_cuda: bool = False
    has_grown_lists: bool = False
    examples: dict[Value, Any] = field(default_factory=dict)
    origins: dict[Value, Array] = field(default_factory=dict)
    scratch: dict[Any, Any] = field(default_factory=dict)

    def require(self, label: str, reader: Callable[[], Any]) -> Any:
        """Give what `reader` gives now, which later calls must find too."""
        with interpreting(self.stage.parent or EVALUATE):
            source = self.recorder.call(label, reader)
        return self.inputs.specialise(source)


@dataclass
class EagerRun:
    """What an eager derivative keeps track of, so that no tracer and no gradient leaves unseen.

    Attributes:
        tracers: Weak references to those that have been made; None under `vmap` or a fallback.
        holders: By identity, the latest objects that converted code has stored into.
        taints: The marks of what has been made of values with a gradient. See `calls/taints.py`.
        sealed: By identity, the objects that a library has filled of them. See `calls/sealing.py`.
    """

    tracers: list[Any] | None = None
    holders: dict[int, Any] = field(default_factory=dict)
    taints: set[Hashable] = field(default_factory=set)
    sealed: dict[int, Any] = field(default_factory=dict)


_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
current_trace = _trace.get

eager_run: ContextVar[EagerRun | None] = ContextVar("eager_run", default=None)

# Whether the code that is running has no hooks, as a library's has none.
is_unconverted: ContextVar[bool] = ContextVar("is_unconverted", default=False)


def active_trace() -> Trace:
    """For code that runs only in a trace."""
    trace = _trace.get()
    if trace is None:
        raise leaked_tracer()
    return trace


def tracing(trace: Trace | None) -> AbstractContextManager[Any]:
    return setting(_trace, trace)


@contextmanager
def eagerly() -> Iterator[None]:
    """Step outside every trace and tape."""
    with tracing(None), interpreting(EVALUATE):
        yield


def name_of(fn: Any) -> str:
    return getattr(fn, "__name__", type(fn).__name__)


def without_stores(region: str) -> AbstractContextManager[None]:
    """Refuse the outside stores of code that is staged into an inner graph."""
    trace = _trace.get()
    return trace.objects.without_stores(region) if trace else nullcontext()


class Stateful:
    """An object of nbtrace's that may outlive a trace, and then is outside state to it."""

    def __init__(self) -> None:
        trace = _trace.get()
        self._born_in = trace and trace.token

    def _outside_to(self) -> Trace | None:
        """The current trace, unless there is none or it made this object."""
        trace = _trace.get()
        return None if trace is None or self._born_in is trace.token else trace


class Attribute:
    """An attribute of a `Stateful`, which a compiled call reads and stores as the plain one would.

    If it `varies`, a number in it is a run-time input from the first trace on.
    """

    def __init__(self, varies: bool = False) -> None:
        self._varies = varies

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = f"_stored_{name}"

    def __get__(self, instance: Stateful | None, owner: type | None = None) -> Any:
        if instance is None:
            return self
        if trace := instance._outside_to():
            return trace.objects.get(instance, self._name, self._varies)
        return getattr(instance, self._name)

    def __set__(self, instance: Stateful, value: Any) -> None:
        if trace := instance._outside_to():
            trace.objects.put(instance, self._name, value)
        else:
            setattr(instance, self._name, value)
