"""`Function`, an op with the user's own derivative; and `debug_print`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import compress, starmap
from typing import Any

import numpy as np

from nbtrace.autodiff.reverse import spread
from nbtrace.control.custom import Definition, apply_eagerly, custom
from nbtrace.core import pytree
from nbtrace.core.errors import located, surfacing_refusals, unsupported
from nbtrace.core.primitive import (
    CPU,
    CUDA,
    Array,
    device_of,
    innermost,
    is_concrete,
    is_staging,
    shape_of,
    type_of,
)
from nbtrace.core.staging import replay, stage
from nbtrace.frontend.calls import hooks
from nbtrace.frontend.calls.effects import is_rehearsal
from nbtrace.frontend.calls.examples import plausible
from nbtrace.frontend.calls.hooks import convert
from nbtrace.frontend.flow.snapshots import Snapshot
from nbtrace.frontend.guards.journal import Run, running
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.guards.sources import same_contents
from nbtrace.frontend.tracers.arrays import ArrayTracer
from nbtrace.frontend.tracers.context import current_trace, eagerly, without_stores
from nbtrace.frontend.tracers.dispatch import device_among
from nbtrace.frontend.tracers.holding import hides_tracer
from nbtrace.frontend.tracers.tensor import Tensor
from nbtrace.frontend.tracers.tracer import Form, Tracer, in_form
from nbtrace.frontend.tracers.values import (
    Packing,
    describe,
    form_of,
    is_numeric,
    lift,
    same_shape,
    unpack,
)
from nbtrace.frontend.transforms.shelf import Shelf, fits_a_program
from nbtrace.ir import Graph, Value
from nbtrace.ir.scopes import setting
from nbtrace.ops.effects import host_call
from nbtrace.ops.elementwise import as_dtype
from nbtrace.runtime.transfers import moved

# Among the attributes that a forward has set, the token of those that are on the shelf.
_TOKEN = "objects' token"


def _is_tracer(leaf: Any) -> bool:
    return isinstance(leaf, Tracer)


def _count_tracers(tree: Any) -> int:
    return sum(map(_is_tracer, pytree.flatten(tree)[0]))


def _are_known(values: Sequence[Array]) -> bool:
    return all(is_concrete(innermost(value)) for value in values)


def _is_kept_value(leaf: Any) -> bool:
    return isinstance(leaf, Tracer | np.ndarray | float | complex | np.inexact)


def _as_plain(packing: Packing) -> Packing:
    """The same with ndarrays for Tensors."""
    return packing._replace(slots=[Form.ARRAY if s is Form.TENSOR else s for s in packing.slots])


def debug_print(fmt: str, *values: Any) -> None:
    """Print `fmt.format(*values)` at every call, compiled or not."""
    plain = pytree.tree_map(lambda x: ArrayTracer(x.value) if isinstance(x, Tensor) else x, values)
    hooks.callee(print, False)(hooks.callee(fmt.format)(*plain))


def note_origins(inner: Sequence[Array], outer: Sequence[Array]) -> None:
    if trace := current_trace():
        trace.origins.update(zip(inner, outer, strict=False))


class Function:
    """A custom op. Subclass it with `forward` and `backward`, and call an instance: `Op()(x)`.

    Each call runs on its own shallow copy of the instance, so `forward` may keep values on `self`
    for `backward`. Both get ndarrays, or tracers for them. In a traced function, one that cannot
    be traced is called at run time; it is then also run once while tracing, to learn its results'
    types.
    """

    __module__ = "nbtrace"

    def forward(self, *args: Any) -> Any:
        """Return an array, or a tuple of them."""
        raise NotImplementedError(f"{type(self).__name__} has no forward")

    def backward(self, *dys: Any) -> Any:
        """From one cotangent for each result, return one gradient, or None, for each argument."""
        raise NotImplementedError(f"{type(self).__name__} has no backward")

    def jvp(self, *dxs: Any) -> Any:
        """From one tangent for each argument, return one for each result.

        Without this method, forward mode transposes `backward`, which must then be traceable.
        """
        raise NotImplementedError(f"{type(self).__name__} has no jvp")

    def __call__(self, *args: Any) -> Any:
        trace = current_trace()
        attributes = trace.objects.attributes(self) if trace else dict(vars(self))
        device_among(pytree.flatten((args, attributes))[0])
        use = _Use(type(self), attributes, args)
        with without_stores(type(self).__name__):
            is_known = not is_staging() and _are_known(use.operands)
            results = apply_eagerly(use, use.operands) if is_known else use.staged()
        returned = use.returned
        has_tensors = any(isinstance(leaf, Tensor) for leaf in pytree.flatten(args)[0])
        if has_tensors or CUDA in map(device_of, results):
            returned = returned._replace(
                slots=[Form.TENSOR if type(s) is Form else s for s in returned.slots]
            )
        return returned.rebuild(results[: use.outputs])


@contextmanager
def _rehearsal(reach: list[Any]) -> Iterator[None]:
    """What runs in it leaves no draws or stores behind."""
    with eagerly(), np.errstate(all="ignore"), setting(is_rehearsal, True), setting(running, Run()):
        snapshot = Snapshot(reach)
        try:
            yield
        finally:
            snapshot.restore()


def on_the_host(name: str, function: Callable[..., Any], args: Any, reach: list[Any]) -> Any:
    """Stage `function(*args)`, with ndarrays and numbers in place of the tracers among `args`.

    It also runs once now, to show the types of its results.
    """
    operands, given = unpack(args, _is_tracer)
    packings: list[Packing] = []

    def run(*arrays: np.ndarray) -> list[Array]:
        with eagerly():
            rest, forms = iter(arrays), _as_plain(given).slots
            leaves = [in_form(next(rest), form) if type(form) is Form else form for form in forms]
            results, packing = unpack(function(*pytree.unflatten(given.structure, leaves)))
        packings[:] = [packing]
        return results

    examples = [np.array(plausible(operand)) for operand in operands]
    with _rehearsal(reach):
        results = run(*examples)
    (packing,) = packings
    for slot in packing.slots:
        if slot is not None and type(slot) is not Form and not is_numeric(slot):
            cause = f"{name} gives a {type(slot).__name__}, which a compiled program cannot hold."
            raise unsupported(cause, "Let it give arrays and numbers alone.")
    types = tuple((result.dtype, result.shape) for result in results)
    outputs = host_call(*operands, function=run, types=types, name=name)
    if trace := current_trace():
        trace.examples.update(zip(map(innermost, outputs), results, strict=True))
    return packing.rebuild(outputs)


class _Use(Definition):
    """One call of a `Function`. Its operands are the arrays among its arguments and attributes."""

    def __init__(self, kind: type, attributes: dict[str, Any], args: tuple[Any, ...]) -> None:
        self._kind, self._on_host = kind, False
        self._shelf: Shelf | None = None
        self._needs_backward = any(
            _is_tracer(x) and x.carries_gradient for x in pytree.flatten(args)[0]
        )
        self.has_jvp = kind.jvp is not Function.jvp  # type: ignore[attr-defined]
        # The tangents of the arguments that are no operands.
        self._still = [
            np.zeros_like(x, np.result_type(x, float) if np.isscalar(x) else None)
            if is_numeric(x) and not _is_tracer(x)
            else None
            for x in args
        ]
        # An attribute without arrays of the trace is shared with the instance, as by `copy.copy`.
        self._shared = {k: v for k, v in attributes.items() if not _count_tracers(v)}
        attributes = {k: v for k, v in attributes.items() if k not in self._shared}
        self.operands, given = unpack((args, attributes), _is_tracer)
        self._given = _as_plain(given)
        # Where each argument stands among the operands, if it is one; those that are no argument.
        counts = [_count_tracers(arg) for arg in args]
        self._places = [sum(counts[:i]) if _is_tracer(arg) else None for i, arg in enumerate(args)]
        self.strays = [i for i in range(len(self.operands)) if i not in self._places]

    def _invoke(
        self, method: str, attributes: dict[str, Any], args: Any, values: Sequence[Array] = ()
    ) -> Any:
        """The method's result, and the attributes that it has set.

        `values` start with the forward's operands and results.
        """
        kind, shared, trace = self._kind, self._shared, current_trace()
        reach = [getattr(kind, method), kind.forward, shared]  # type: ignore[attr-defined]

        def originals(args: Sequence[Any]) -> Sequence[Any]:
            return [x if _count_tracers(x) or not trace else trace.inputs.original(x) for x in args]

        def run(attributes: dict[str, Any], args: Sequence[Any], method: str = method) -> Any:
            instance: Any = object.__new__(kind)
            vars(instance).update(before := shared | attributes)
            result = convert(getattr(instance, method))(*args)
            return result, {k: v for k, v in vars(instance).items() if before.get(k, ...) is not v}

        if not self._on_host:
            return run(attributes, args)
        shared = reach[-1] = dict(zip(shared, originals([*shared.values()]), strict=True))
        shelf = self._shelf or Shelf(self._needs_backward)

        def shelving(attributes: dict[str, Any], args: Sequence[Any]) -> Any:
            result, kept = run(attributes, args)
            objects = {k: v for k, v in kept.items() if not fits_a_program(v)}
            if objects and method == "forward":
                self._shelf, kept[_TOKEN] = shelf, np.int64(shelf.put(objects))
            return result, {k: v for k, v in kept.items() if k not in objects}

        def with_objects(attributes: dict[str, Any], args: Any, given: Any, results: Any) -> Any:
            """Where they are gone, the forward runs again, and must give what it gave."""
            if not (objects := shelf.get(int(attributes.pop(_TOKEN)))):
                with _rehearsal(reach):
                    again, objects = run(given[0], given[1], "forward")
                pairs = zip(unpack(again)[0], unpack(results)[0], strict=True)
                if not is_rehearsal.get() and not all(starmap(same_contents, pairs)):
                    message = f"{kind.__name__}.forward was repeated, and gave another result."
                    raise RuntimeError(f"{message}\nLet it keep only arrays and numbers on self.")
            shelf.keeps_all |= not is_rehearsal.get()
            return shelving(objects | attributes, args)

        name, passed = f"{kind.__name__}.{method}", (attributes, originals(args))
        if _TOKEN not in attributes:
            return on_the_host(name, shelving, passed, reach)
        own_args, own_attributes = self._given.rebuild(values[: (count := len(self.operands))])
        results = self.returned.rebuild(values[count : count + self.outputs])
        given = own_attributes, originals(own_args)
        return on_the_host(name, with_objects, (*passed, given, results), reach)

    def forward(self, operands: Sequence[Array]) -> list[Array]:
        return self._run(self._forward, operands)

    def backward(self, values: Sequence[Array]) -> Sequence[Array | None]:
        return self._run(self._backward, values)

    def jvp(self, values: Sequence[Array]) -> Sequence[Array]:
        return self._run(self._jvp, values)

    def _run(self, method: Callable[..., Any], values: Sequence[Array]) -> list[Any]:
        """Under vmap and on the GPU too, a method that fails on tracers is foreign code."""
        if not is_staging() and not _are_known(values):
            graph, captured, present = self._stage_some("method", method, values)
            return spread(replay(graph, [*values, *captured]), present)
        if is_staging() or CUDA not in map(device_of, values):
            return method(values)
        snapshot = Snapshot([self._kind.forward, self._kind.backward, self._shared])  # type: ignore[attr-defined]
        try:
            with setting(running, run := running.get() or Run()):
                position = run.journal.position()
                results = method(values)
        except MemoryError:
            raise
        except Exception:
            snapshot.restore()  # the attempt must leave no stores behind, nor its draws be repeated
            run.journal.rewind(position)
            with setting(running, run):
                results = method([moved(value, CPU) for value in values])
        return [None if result is None else moved(result, CUDA) for result in results]

    def _forward(self, operands: Sequence[Array]) -> list[Array]:
        args, attributes = self._given.rebuild(operands, protected_as="an argument of a Function")
        result, kept = self._invoke("forward", attributes, args)
        if not all(map(is_numeric, result if isinstance(result, tuple | list) else [result])):
            raise TypeError(
                located(f"{self._kind.__name__}.forward must return an array or a tuple of them.")
            )
        outputs, returned = unpack(result)
        self.returned, self.outputs = _as_plain(returned), len(outputs)
        given = pytree.flatten((args, attributes))[0]
        inputs = compress(given, (type(slot) is Form for slot in self._given.slots))
        # Eagerly the forward gets copies. One that it has overwritten is no operand any more.
        pairs = zip(inputs, operands, strict=True)
        known = [x if _is_tracer(x) or same_contents(x, value) else None for x, value in pairs]
        return outputs + self._keep(kept, [*known, *pytree.flatten(result)[0]])

    def _keep(self, kept: dict[str, Any], known: list[Any]) -> list[Array]:
        """The kept values, but for operands and results, which have their own derivatives."""
        leaves, structure = pytree.flatten(kept)
        if is_staging() and any(not _is_tracer(x) and hides_tracer(x) for x in leaves):
            raise unsupported("a kept object holds traced values.", "Run the forward as Python.")
        self._keeps_objects = not all(fits_a_program(x) or isinstance(x, BY_VALUE) for x in leaves)
        places = {id(leaf): place for place, leaf in enumerate(known)}
        values = [leaf for leaf in leaves if _is_kept_value(leaf)]
        new = {id(leaf): leaf for leaf in values if id(leaf) not in places}
        places |= {key: place for place, key in enumerate(new, len(known))}
        self._kept_at = [places[id(leaf)] for leaf in values]
        slots = [form_of(leaf) if _is_kept_value(leaf) else leaf for leaf in leaves]
        self._kept = _as_plain(Packing(structure, slots))
        return [lift(leaf) for leaf in new.values()]

    def _attributes(self, values: Sequence[Array]) -> dict[str, Any]:
        """As the forward has left them. Only its own code can give a kept object a derivative."""
        args, attributes = self._given.rebuild(operands := values[: len(self.operands)])
        if self._keeps_objects and not is_staging() and not all(map(is_concrete, operands)):
            return attributes | self._invoke("forward", attributes, args)[1]
        return attributes | self._kept.rebuild(values[position] for position in self._kept_at)

    def _jvp(self, values: Sequence[Array]) -> Sequence[Array]:
        count = len(self.operands)
        given, _ = self._given.rebuild(values[len(values) - count :])
        dxs = [
            x if _count_tracers(x) or still is None else still
            for x, still in zip(given, self._still, strict=True)
        ]
        result, _ = self._invoke("jvp", self._attributes(values), dxs, values)
        tangents = [*map(lift, result if isinstance(result, tuple | list) else [result])]
        outputs = values[count : count + self.outputs]
        if [*map(shape_of, tangents)] != [*map(shape_of, outputs)]:
            message = f"{self._kind.__name__}.jvp must return a tangent of each result's shape."
            raise ValueError(located(message))
        return [as_dtype(t, type_of(x).dtype) for t, x in zip(tangents, outputs, strict=True)]

    def _backward(self, values: Sequence[Array]) -> Sequence[Array | None]:
        name, count = f"{self._kind.__name__}.backward", len(self.operands)
        attributes = self._attributes(values)
        dys = pytree.flatten(self.returned.rebuild(values[len(values) - self.outputs :]))[0]
        result, _ = self._invoke("backward", attributes, dys, values)
        listed = list(result) if isinstance(result, tuple | list) else [result]
        if len(listed) != len(self._places):
            message = f"{name} returned {len(listed)} gradients for {len(self._places)} arguments."
            raise ValueError(
                located(f"{message}\nReturn one for each, with None where there is none.")
            )
        gradients: list[Array | None] = [None] * count
        for number, (place, gradient) in enumerate(zip(self._places, listed, strict=True)):
            if place is not None and gradient is not None and type_of(values[place]).is_inexact:
                if not same_shape(shape_of(lift(gradient)), shape_of(values[place])):
                    found = f"a gradient of {describe(lift(gradient))} for argument {number}"
                    raise ValueError(
                        located(f"{name} returned {found}, which is {describe(values[place])}.")
                    )
                gradients[place] = as_dtype(lift(gradient), type_of(values[place]).dtype)
        return gradients

    def staged(self) -> list[Array]:
        forward, captured = self._stage("forward", self.forward, self.operands)
        count, results = len(self.operands), list(forward.outputs)
        given = [*self.operands, *results, *results[: self.outputs]]
        if self._kind.backward is Function.backward:  # type: ignore[attr-defined]
            self.strays = list(range(count))
            backward, more, has_gradient = self._stage_some(
                "backward", lambda _: [None] * count, given
            )
        else:
            backward, more, has_gradient = self._stage_some("backward", self.backward, given)
        graphs = {"forward": (forward, captured), "backward": (backward, more)}
        if self.has_jvp:
            graphs["jvp"] = self._stage("jvp", self.jvp, [*self.operands, *results, *self.operands])
        extra = [value for _, own in graphs.values() for value in own]

        def widened(name: str) -> Graph:
            """Each graph takes what any has captured, after the operands."""
            graph, own = graphs[name]
            first = len(graph.inputs) - len(own)
            middle = [
                graph.inputs[first + i] if other == name else Value(type_of(value))
                for other, (_, values) in graphs.items()
                for i, value in enumerate(values)
            ]
            tangents = [Value(type_of(value)) for value in extra] if name == "jvp" else []
            inputs = [*graph.inputs[:count], *middle, *graph.inputs[count:first], *tangents]
            return graph.replace(inputs=inputs)

        return custom(
            *self.operands,
            *extra,
            **{name: widened(name) for name in graphs},
            outputs=self.outputs,
            has_gradient=(*has_gradient, *[False] * len(extra)),
            strays=(*self.strays, *range(count, count + len(captured))),
        )

    def _stage_some(
        self, name: str, method: Any, operands: Sequence[Array]
    ) -> tuple[Graph, list[Array], list[bool]]:
        """For a method that may give None, with the flags of what it does give."""
        present: list[bool] = []

        def run(values: Sequence[Array]) -> list[Array]:
            results = method(values)
            present[:] = [result is not None for result in results]
            return list(compress(results, present))

        return *self._stage(name, run, operands), present

    def _stage(
        self, name: str, method: Any, operands: Sequence[Array]
    ) -> tuple[Graph, list[Array]]:
        """Trace a method. If that fails for any reason, it is foreign code."""

        def attempt() -> tuple[Graph, list[Array]]:
            inputs = [Value(type_of(operand)) for operand in operands]
            note_origins(inputs, operands)
            return stage(name, lambda *values: method(values), inputs)

        if not self._shelf:
            with suppress(Exception), surfacing_refusals():
                return attempt()
        self._on_host = True
        try:
            return attempt()
        finally:
            self._on_host = False
