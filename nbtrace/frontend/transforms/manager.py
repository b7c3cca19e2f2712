"""`GradManager`, the tape of an eager program, and `no_grad`."""

from __future__ import annotations

import functools
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nbtrace.autodiff.masks import accumulate
from nbtrace.autodiff.reverse import Entry, NoGrad, Tape, sweep
from nbtrace.autodiff.taped import Slot
from nbtrace.control.predication import selected
from nbtrace.control.reaching import is_surely_true
from nbtrace.core.errors import NotDifferentiable, TapeError, located, unsupported
from nbtrace.core.nans import nan_origins
from nbtrace.core.primitive import (
    Array,
    current_interpreter,
    device_of,
    interpreting,
    set_interpreter,
    shape_of,
)
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.casts import converted
from nbtrace.frontend.tracers.context import Stateful, current_trace
from nbtrace.frontend.tracers.nans import refuse_nans
from nbtrace.frontend.tracers.tensor import Tensor, optional_tensor, presence_of
from nbtrace.frontend.tracers.values import describe, is_numeric, lift, same_shape, shown
from nbtrace.frontend.transforms.derivatives import require_real
from nbtrace.ir.types import Type
from nbtrace.ops.elementwise import add, as_dtype, copy
from nbtrace.ops.sources import filled
from nbtrace.runtime.transfers import moved

Callback = Callable[[Tensor, Tensor], Any]


@contextmanager
def no_grad() -> Iterator[None]:
    """Within it, nothing is recorded or saved for a backward pass. Also a decorator."""
    with interpreting(NoGrad()):
        yield


class Collective(Stateful, ABC):
    """A callback that other processes wait for. So it also runs where there is no gradient."""

    @abstractmethod
    def combined(
        self, tensor: Tensor, gradient: Array | None, presence: Array | None = None
    ) -> tuple[Array | None, Array | None]:
        """The new gradient, and its `Tensor.presence`."""

    def __call__(self, tensor: Tensor, grad: Tensor) -> Tensor:
        return Tensor(self.combined(tensor, lift(grad))[0])


class _Attachment(NamedTuple):
    tensor: weakref.ref[Tensor]
    callbacks: tuple[Callback, ...]


class Recording:
    """One run of a manager's tape.

    Attributes:
        slots: By the id of a followed tensor's cell, where its gradient collects. A tensor gets a
            further slot whenever it is given a value that does not come from the tape.
        compilers: By the same ids, what compiles a tensor's callbacks, if a traced function asked.
    """

    def __init__(self) -> None:
        _drop_ended_interpreters()
        self.tape = Tape()
        self.slots: dict[int, list[Slot]] = {}
        self.compilers: dict[int, Callable[[Callback], Callback]] = {}
        self._cells: weakref.WeakSet[Tensor] = weakref.WeakSet()
        set_interpreter(self.tape)

    def follow(self, tensor: Tensor) -> None:
        cell = tensor.cell
        if self not in cell.recordings:
            if self.tape.slot(cell.value):  # copies of an intermediate share its slot
                cell.hold(copy(cell.value))
            cell.hold(self.tape.watch(cell.value))
            cell.recordings += (self,)
            self.slots[id(cell)] = [self.tape.slot(cell.value)]
            self._cells.add(cell)

    def follow_again(self, cell: Tensor) -> None:
        if not self.tape.slot(cell.value):
            cell.hold(self.tape.watch(cell.value))
            self.slots[id(cell)].append(self.tape.slot(cell.value))

    def end(self) -> list[Entry]:
        for cell in self._cells:
            cell.recordings = tuple(other for other in cell.recordings if other is not self)
        entries = self.tape.close()
        _drop_ended_interpreters()
        return entries


def _drop_ended_interpreters() -> None:
    """Managers may end in any order. One that ends under another passes everything on."""
    set_interpreter(next(i for i in current_interpreter().lineage() if i.is_active))


class _State:
    def __init__(self) -> None:
        self.attachments: dict[int, _Attachment] = {}
        self.recording: Recording | None = None

    def attached(self) -> list[tuple[Tensor, tuple[Callback, ...]]]:
        pairs = (
            (reference(), callbacks) for reference, callbacks in list(self.attachments.values())
        )
        return [(tensor, callbacks) for tensor, callbacks in pairs if tensor is not None]

    def signature(self) -> list[Any]:
        return [(id(tensor), callbacks) for tensor, callbacks in self.attached()]


class GradManager(Stateful):
    """Records what is computed from its attached tensors, and gives them their gradients.

    Within `with gm:`, or between `record()` and `release()`, it records; `backward` ends that.
    Managers nest: an outer one records an inner one's backward, which gives higher derivatives.
    """

    __module__ = "nbtrace"

    def __init__(self, name: str | None = None) -> None:
        super().__init__()
        self.name = name
        self._own = _State()

    @property
    def _state(self) -> _State:
        """A trace works on a copy, and later calls must find the same tensors attached."""
        trace = self._outside_to()
        if trace is None:
            return self._own
        if self._own.recording:
            cause = "a compiled function cannot use a manager that began to record outside it."
            raise unsupported(cause, "Move `with gm:` into the function, or `gm.backward` out.")
        if self not in trace.scratch:
            trace.require("the attached tensors", self._own.signature)
            trace.require("the manager's state", lambda: self._own.recording is None)
            for tensor, _ in self._own.attached():
                trace.inputs.wrap(trace.recorder.constant("a tensor", tensor))
            trace.scratch[self] = _State()
            trace.scratch[self].attachments.update(self._own.attachments)
        return trace.scratch[self]

    def attach(
        self,
        tensors: Tensor | Iterable[Tensor],
        callbacks: Callback | Iterable[Callback] | None = None,
    ) -> GradManager:
        """Follow these tensors, without keeping them alive. Returns the manager.

        Each `callback(tensor, grad)` returns the gradient to use in place of `grad`. They run in
        order, once in each backward, on the tensor's total gradient.
        """
        state = self._state
        listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
        new = (callbacks,) if callable(callbacks) else tuple(callbacks or ())
        for tensor in listed:
            if not isinstance(tensor, Tensor):
                message = (
                    f"only a Tensor can be attached, not {type(tensor).__name__}: use nt.tensor."
                )
                raise TypeError(located(message))
            if not tensor.type.is_inexact:
                message = f"an integer or bool tensor ({tensor.dtype}) has no gradient to attach."
                raise NotDifferentiable(located(message))
        for tensor in listed:
            key, table = id(tensor), state.attachments
            if state is not self._own and tensor._outside_to() and (new or key not in table):
                cause = "a compiled function cannot attach a lasting tensor to a lasting manager."
                raise unsupported(cause, "Attach it outside, or make the manager inside.")
            if key not in table:
                forget = functools.partial(table.pop, key)  # the dead reference is pop's default
                table[key] = _Attachment(weakref.ref(tensor, forget), ())
            table[key] = table[key]._replace(callbacks=table[key].callbacks + new)
            if state.recording:
                state.recording.follow(tensor)
        return self

    def is_attached_to(self, t: Tensor) -> bool:
        return id(t) in self._state.attachments

    def record(self) -> None:
        state = self._state
        if state.recording:
            raise TapeError(located(f"{self._title} is already recording."))
        state.recording = Recording()
        for tensor, _ in state.attached():
            state.recording.follow(tensor)

    def release(self) -> None:
        """Stop recording, and free what was saved."""
        state = self._state
        if state.recording:
            state.recording.end()
        state.recording = None
        _drop_ended_interpreters()

    def __del__(self) -> None:
        """A manager that is dropped while it records takes its tape with it."""
        if self._own.recording:
            self._own.recording.end()

    def __reduce__(self) -> tuple[Any, ...]:
        """With its tensors and their callbacks, and without its tape."""
        return type(self), (self.name,), self._own.attached()

    def __setstate__(self, attached: Iterable[tuple[Tensor, Iterable[Callback]]]) -> None:
        for tensor, callbacks in attached:
            self.attach(tensor, callbacks)

    def __enter__(self) -> GradManager:
        self.record()
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()

    def suppress(self) -> None:
        """Pause this manager's recording until `resume`."""
        self._recording("suppress").tape.pause(True)

    def resume(self) -> None:
        self._recording("resume").tape.pause(False)

    def backward(self, y: Tensor | Sequence[Tensor], dy: Any = None) -> None:
        """Add the gradient of `y` to each attached tensor's `.grad`, and release the tape.

        `dy` is the cotangent of `y`, which a scalar can do without. Both may be lists.
        """
        is_one = not isinstance(y, list | tuple)
        pending = _Pending(self._recording("backward"), self._state, [y] if is_one else y)
        cotangents = pending.checked([dy] if is_one else dy)
        self.release()
        pending.run(cotangents)

    def backward_closure(self, ys: Tensor | Sequence[Tensor]) -> Callable[..., None]:
        """A function of the list of cotangents that runs the backward of `ys` once, even later."""
        listed = ys if isinstance(ys, list | tuple) else [ys]
        pending = _Pending(self._recording("backward_closure"), self._state, listed)
        return lambda dys=None: pending.run(pending.checked([dys] if is_numeric(dys) else dys))

    @property
    def _title(self) -> str:
        return f"the manager {self.name!r}" if self.name else "this manager"

    def _recording(self, method: str) -> Recording:
        if recording := self._state.recording:
            return recording
        raise TapeError(
            located(
                f"{method} needs a tape, but {self._title} is not recording: its tape was "
                "released, as by each backward.\nRun the forward pass again inside `with gm:`."
            )
        )


class _Pending:
    """A backward pass that has all it needs but the cotangents."""

    def __init__(self, recording: Recording, state: _State, ys: Any) -> None:
        if not all(isinstance(y, ArrayTracer) for y in ys):
            raise TypeError(located("backward needs a Tensor, or a list of them."))
        if (trace := current_trace()) and trace.options.memory_budget is not None:
            cause = "memory_budget cannot be applied to a manager's backward inside the function."
            raise unsupported(cause, "Use nt.grad there, or give the budget to a traced forward.")
        tape, values = recording.tape, [y.value for y in ys]
        self._recording, self._state = recording, state
        self._entries: list[Entry] | None = list(tape.entries)
        self._types: list[Type] = [y.type for y in ys]
        self._devices = [device_of(value) for value in values]
        self._seeds = [tape.slot(value) for value in values]
        inner = [
            i for i in current_interpreter().lineage() if i is not tape and tape in i.lineage()
        ]
        if not all(isinstance(other, Tape | NoGrad) for other in inner if other.is_active):
            cause = (
                "a manager that began to record outside vmap or jvp cannot run its backward there."
            )
            raise unsupported(cause, "Use nt.grad inside, or call backward outside.")
        self._inner = [t for t in inner if isinstance(t, Tape) and any(map(t.slot, values))]

    def checked(self, dys: Any) -> list[Array]:
        dys = [None] * len(self._types) if dys is None else list(dys)
        if len(dys) != len(self._types):
            raise ValueError(
                located(f"backward has {len(self._types)} results but {len(dys)} cotangents.")
            )
        cotangents = []
        for dy, type, device in zip(dys, self._types, self._devices, strict=True):
            if dy is None and type.is_inexact and type.size != 1:
                message = f"y of shape {shown(type.shape)} is not a scalar, so backward needs dy."
                raise ValueError(located(f"{message}\nSum y, or pass its cotangent."))
            cotangent = filled(type, 1) if dy is None else lift(dy)
            if dy is None:
                require_real(cotangent)
            if not same_shape(shape_of(cotangent), type.shape):
                raise ValueError(
                    located(f"dy is {describe(cotangent)}, but y has shape {shown(type.shape)}.")
                )
            cotangents.append(moved(converted(cotangent, type.dtype), device))
        return cotangents

    def run(self, cotangents: Sequence[Array]) -> None:
        """Nothing is stored until every gradient and callback has succeeded."""
        entries, self._entries = self._entries, None
        if entries is None:
            raise TapeError(located("this backward has run already, and its tape was released."))
        recording = self._recording
        attached = [pair for pair in self._state.attached() if id(pair[0].cell) in recording.slots]
        slots = [recording.slots[id(tensor.cell)] for tensor, _ in attached]
        backwards = (entries.pop() for _ in range(len(entries)))  # each is freed as it is passed
        seeds = zip(self._seeds, cotangents, strict=True)
        parts = iter(sweep(backwards, seeds, [slot for own in slots for slot in own]))
        totals = []
        for (tensor, callbacks), own in zip(attached, slots, strict=True):
            found = [part for part in (next(parts) for _ in own) if part]
            total = functools.reduce(accumulate, found, None)
            gradient = total and moved(total.value, tensor.device)
            presence = total and total.reached
            presence = None if presence is None or is_surely_true(presence) else presence
            compiled = recording.compilers.get(id(tensor.cell), convert)
            for callback in callbacks:
                if isinstance(callback, Collective):
                    gradient, presence = callback.combined(tensor, gradient, presence)
                elif gradient is not None:
                    gradient = _called(compiled(callback), tensor, gradient, presence)
            if gradient is not None:
                totals.append((tensor, *_added(tensor.grad, self._marked(gradient), presence)))
        if origins := nan_origins.get():
            refuse_nans(origins, [total for _, total, _ in totals])
        for tensor, total, presence in totals:
            tensor.grad = optional_tensor(total, presence)

    def _marked(self, gradient: Array) -> Array:
        """A manager that began later has not seen this backward, and must not pretend to have."""

        def refuse(cotangents: Sequence[Array]) -> Sequence[Array]:
            message = "this gradient comes from a manager that began to record before this one."
            raise TapeError(
                located(f"{message}\nThe manager whose backward is first must be the inner one.")
            )

        for tape in (tape for tape in self._inner if tape.is_active):
            gradient = tape.watch(gradient)
            tape.entries.append(Entry([], [tape.slot(gradient)], refuse, None))
        return gradient


def _added(old: Tensor | None, new: Array, presence: Array | None) -> tuple[Array, Array | None]:
    if old is None:
        return new, presence
    is_sure = presence is None or presence_of(old) is None
    return add(lift(old), new), None if is_sure else add(presence_of(old), presence)


def _called(callback: Callback, tensor: Tensor, gradient: Array, presence: Array | None) -> Array:
    """Where the gradient is absent, it stays zero."""
    result = callback(tensor, Tensor(gradient))
    if not is_numeric(result) or not same_shape(shape_of(lift(result)), tensor.type.shape):
        found = describe(lift(result)) if is_numeric(result) else repr(result)
        message = (
            f"a callback must return a gradient of shape {shown(tensor.type.shape)}, not {found}."
        )
        raise ValueError(located(message))
    value = moved(as_dtype(lift(result), tensor.dtype), tensor.device)
    return value if presence is None else selected(presence, value, gradient)
