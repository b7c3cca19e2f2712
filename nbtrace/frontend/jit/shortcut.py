"""A repeated call on plain arrays, numbers and tensors on the GPU, as one straight line of Python.

It does what `Traced` does in general: take the arguments apart, test the guards, run the program,
build the result and commit the stores. At the first thing that differs it gives `MISS`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import CUDA, EVALUATE, current_interpreter
from nbtrace.core.specialised import CodeWriter, as_tuple
from nbtrace.frontend.capture.arguments import Arguments
from nbtrace.frontend.capture.record import Capture
from nbtrace.frontend.guards.objects import BY_VALUE
from nbtrace.frontend.guards.recorder import Values
from nbtrace.frontend.guards.stores import IfPresent, Listed, Recalled, Repeated, Stowed, overwrite
from nbtrace.frontend.tracers.tensor import Tensor, resident_value
from nbtrace.frontend.tracers.tracer import Form
from nbtrace.runtime.call import Runner, Stats
from nbtrace.runtime.watching import is_logging, watchers

Shortcut = Callable[[tuple[Any, ...], dict[str, Any]], Any]

MISS = object()

_FORMS = {Form.ARRAY: "{}", Form.SCALAR: "{}[()]", Form.WEAK: "{}.item()"}


def no_shortcut(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return MISS


def shortcut(
    captured: Capture,
    arguments: Arguments,
    values: Values,
    run: Runner,
    stats: Stats,
    recover: Callable[..., Any],
) -> Shortcut:
    """For calls like the one that has these arguments and outside values.

    `recover` gets the error and the arguments of a failed call that has stores or handlers.
    """
    inputs, on_gpu = captured.operands(arguments, values), captured.options.backend == CUDA
    has_tensors = any(part is Form.TENSOR for part in captured.results.slots)
    if (
        captured.captured
        or captured.calls_python
        or captured.needs_run
        or captured.locks
        or (has_tensors and captured.device != CUDA)
        or any(_needs_python(part, on_gpu) for part in captured.results.slots)
        or (on_gpu and not all(write.is_private for write in captured.writes))
        or not all(_is_plain(x) or (on_gpu and resident_value(x)) for x in inputs)
    ):
        return no_shortcut
    code = CodeWriter("args", "kwargs")
    miss = f"return {code.constant(MISS)}"
    code.add(f"if {code.call(current_interpreter)} is not {code.constant(EVALUATE)}: {miss}")
    code.add(f"if {code.call(watchers)} or {code.call(is_logging)}: {miss}")
    roots = ["args", "kwargs"][: len(arguments.tree)]
    if len(roots) == 1:
        code.add(f"if kwargs: {miss}")
    assert arguments.structure
    leaves = [
        leaf
        for root, structure in zip(roots, arguments.structure[2], strict=True)
        for leaf in _take_apart(code, root, structure, miss)
    ]
    for name, leaf in zip(leaves, arguments.leaves, strict=True):
        code.add(f"if {_differs(code, name, leaf)}: {miss}")
    named = captured.guards.write(code, as_tuple(roots), f"[{', '.join(leaves)}]", miss)

    names = [*(leaves[p] for p in arguments.positions), *(named[s] for s in captured.inputs)]
    arrays = [_as_array(code, name, x, miss) for name, x in zip(names, inputs, strict=True)]
    outputs = [code.variable() for _ in captured.graph.outputs]
    code.add(f"{code.constant(stats)}.calls += 1")
    code.add("try:", f"    {as_tuple(outputs)} = {code.call(run, *arrays)}")
    failed = f"return {code.call(recover, 'error', 'args', 'kwargs')}"
    code.add(
        "except Exception as error:",
        f"    {failed if captured.stores or captured.has_handlers else 'raise'}",
    )

    structure, parts = captured.results
    remaining, results = iter(outputs), []
    stored = {outputs[write.output] for write in captured.writes if not on_gpu}
    for part in parts:
        if part is Form.TENSOR:
            results.append(code.variable(code.call(Tensor, next(remaining), "True")))
        elif type(part) is Form and on_gpu:
            results.append(code.variable(_FORMS[part].format(f"{next(remaining)}.numpy()")))
        elif type(part) is Form:
            name = next(remaining)
            results.append(name if name in stored else code.variable(_FORMS[part].format(name)))
        elif type(part) is Stowed:
            array, ends = next(remaining), {axis: f":{next(remaining)}" for axis in part.axes}
            key = ", ".join(ends.get(axis, ":") for axis in range(max(ends) + 1))
            results.append(code.variable(f"{array}[{key}].copy()"))
        elif type(part) is Recalled:
            results.append(named[part.source])
        else:
            is_repeated = type(part) is Repeated
            results.append(results[part.position] if is_repeated else code.constant(part))
    assert structure and structure[2][1]
    rest = iter(results)
    result = _put_together(code, structure[2][0], rest)
    for store, part in zip(captured.stores, structure[2][1][2], strict=True):
        value = _put_together(code, part, rest)
        if store.write is overwrite and value in stored:
            continue
        key = named[store.key.source] if type(store.key) is Recalled else code.constant(store.key)
        code.add(code.call(store.write, named[store.owner], key, value))
    code.add(f"return {result}")
    return code.function()


def _is_plain(x: Any) -> bool:
    return type(x) is np.ndarray or isinstance(x, float | complex | np.generic)


def _needs_python(part: Any, on_gpu: bool) -> bool:
    if type(part) is Stowed:
        return on_gpu or part.form is Form.TENSOR
    return type(part) in (IfPresent, Listed)


def _as_array(code: CodeWriter, name: str, like: Any, miss: str) -> str:
    if type(like) is not Tensor:
        return name if type(like) is np.ndarray else code.call(np.asarray, name)
    value = code.variable(code.call(resident_value, name))
    code.add(f"if {value} is None or {value}.type != {code.constant(like.type)}: {miss}")
    return value


def _take_apart(code: CodeWriter, name: str, structure: pytree.Structure, miss: str) -> list[str]:
    """Test that a container has this structure, and give the names of its leaves."""
    if structure is None:
        return [name]
    kind, details, children = structure
    code.add(f"if type({name}) is not {code.constant(kind)}: {miss}")
    if details is not None:
        parts = code.variable(code.call(pytree.split, name))
        code.add(f"if {parts}[0] != {code.constant(details)}: {miss}")
        name = code.variable(f"{parts}[1]")
    items = [code.variable() for _ in children]
    code.add(f"if len({name}) != {len(items)}: {miss}", f"{as_tuple(items)} = {name}")
    pairs = zip(items, children, strict=True)
    return [leaf for item, child in pairs for leaf in _take_apart(code, item, child, miss)]


def _differs(code: CodeWriter, name: str, leaf: Any) -> str:
    """Whether a leaf has another signature than `leaf`, as `Arguments` sees it."""
    tests = [f"type({name}) is not {code.constant(type(leaf))}"]
    if type(leaf) is np.ndarray:
        dtype = code.constant(leaf.dtype)
        tests.append(f"{name}.shape != {code.constant(leaf.shape)}")
        tests.append(f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})")
    elif isinstance(leaf, BY_VALUE):
        key = code.constant(pytree.typed_key(leaf))
        same = code.constant(leaf)
        tests.append(f"({name} is not {same} and {code.call(pytree.typed_key, name)} != {key})")
    return " or ".join(tests)


def _put_together(code: CodeWriter, structure: pytree.Structure, leaves: Iterator[str]) -> str:
    if structure is None:
        return next(leaves)
    kind, details, children = structure
    items = [_put_together(code, child, leaves) for child in children]
    if kind is list:
        return code.variable(f"[{', '.join(items)}]")
    if kind is tuple:
        return code.variable(as_tuple(items))
    shallow = code.constant((kind, details, (None,) * len(items)))
    return code.variable(code.call(pytree.unflatten, shallow, as_tuple(items)))
