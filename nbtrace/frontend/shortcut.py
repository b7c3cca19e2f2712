"""A repeated call on plain arrays and numbers, as one straight line of Python.

It does what `Traced` does in general: take the arguments apart, test the guards, run the program,
build the result and commit the stores. At the first thing that differs it gives `MISS`.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtrace.core import pytree
from nbtrace.core.primitive import CUDA, EVALUATE, current_interpreter
from nbtrace.core.specialised import Source, as_tuple
from nbtrace.frontend.arguments import Arguments
from nbtrace.frontend.capture import Capture
from nbtrace.frontend.outside.mirrors import BY_VALUE
from nbtrace.frontend.outside.reads import IfPresent, Recalled, Repeated, Slots
from nbtrace.frontend.tracer import Form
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
    slots: Slots,
    run: Runner,
    stats: Stats,
    recover: Callable[..., Any],
) -> Shortcut:
    """For calls like the one that has these arguments and slots.

    `recover` gets the error and the arguments of a call that has failed, if it has stores.
    """
    inputs = captured.sources(arguments, slots)
    if (
        captured.captured
        or captured.options.backend == CUDA
        or captured.generators
        or any(part is Form.TENSOR or type(part) is IfPresent for part in captured.results.slots)
        or not all(type(x) is np.ndarray or isinstance(x, float | np.generic) for x in inputs)
    ):
        return no_shortcut
    source = Source("args", "kwargs")
    miss = f"return {source.constant(MISS)}"
    source.add(f"if {source.call(current_interpreter)} is not {source.constant(EVALUATE)}: {miss}")
    source.add(f"if {source.call(watchers)} or {source.call(is_logging)}: {miss}")
    roots = ["args", "kwargs"][: len(arguments.tree)]
    if len(roots) == 1:
        source.add(f"if kwargs: {miss}")
    assert arguments.structure
    leaves = [
        leaf
        for root, structure in zip(roots, arguments.structure[2], strict=True)
        for leaf in _take_apart(source, root, structure, miss)
    ]
    for name, leaf in zip(leaves, arguments.leaves, strict=True):
        source.add(f"if {_differs(source, name, leaf)}: {miss}")
    for watch in captured.watches:
        source.add(f"if {source.call(watch.change)}: {miss}")
    slot = captured.replay.write(source, as_tuple(roots), f"[{', '.join(leaves)}]", miss)

    names = [*(leaves[p] for p in arguments.positions), *(slot[s] for s in captured.inputs)]
    copies = {id(slots[copy]): slot[copy] for copy in captured.copied}
    names = [copies.get(id(x), name) for name, x in zip(names, inputs, strict=True)]
    arrays = (
        name if type(x) is np.ndarray else source.call(np.asarray, name)
        for name, x in zip(names, inputs, strict=True)
    )
    outputs = [source.variable() for _ in captured.graph.outputs]
    source.add(f"{source.constant(stats)}.calls += 1")
    source.add("try:", f"    {as_tuple(outputs)} = {source.call(run, *arrays)}")
    failed = f"return {source.call(recover, 'error', 'args', 'kwargs')}"
    source.add("except Exception as error:", f"    {failed if captured.stores else 'raise'}")

    structure, parts = captured.results
    remaining, results = iter(outputs), []
    for part in parts:
        if type(part) is Form:
            results.append(source.variable(_FORMS[part].format(next(remaining))))
        elif type(part) is Recalled:
            results.append(slot[part.slot])
        else:
            is_repeated = type(part) is Repeated
            results.append(results[part.position] if is_repeated else source.constant(part))
    assert structure and structure[2][1]
    rest = iter(results)
    result = _put_together(source, structure[2][0], rest)
    for store, part in zip(captured.stores, structure[2][1][2], strict=True):
        value = _put_together(source, part, rest)
        key = slot[store.key.slot] if type(store.key) is Recalled else source.constant(store.key)
        source.add(source.call(store.write, slot[store.owner], key, value))
    source.add(f"return {result}")
    return source.function()


def _take_apart(source: Source, name: str, structure: pytree.Structure, miss: str) -> list[str]:
    """Test that a container has this structure, and give the names of its leaves."""
    if structure is None:
        return [name]
    kind, details, children = structure
    source.add(f"if type({name}) is not {source.constant(kind)}: {miss}")
    if details is not None:
        parts = source.variable(source.call(pytree.split, name))
        source.add(f"if {parts}[0] != {source.constant(details)}: {miss}")
        name = source.variable(f"{parts}[1]")
    items = [source.variable() for _ in children]
    source.add(f"if len({name}) != {len(items)}: {miss}", f"{as_tuple(items)} = {name}")
    pairs = zip(items, children, strict=True)
    return [leaf for item, child in pairs for leaf in _take_apart(source, item, child, miss)]


def _differs(source: Source, name: str, leaf: Any) -> str:
    """Whether a leaf has another signature than `leaf`, as `Arguments` sees it."""
    tests = [f"type({name}) is not {source.constant(type(leaf))}"]
    if type(leaf) is np.ndarray:
        dtype = source.constant(leaf.dtype)
        tests.append(f"{name}.shape != {source.constant(leaf.shape)}")
        tests.append(f"({name}.dtype is not {dtype} and {name}.dtype != {dtype})")
    elif isinstance(leaf, BY_VALUE):
        key = source.constant(pytree.typed_key(leaf))
        same = source.constant(leaf)
        tests.append(f"({name} is not {same} and {source.call(pytree.typed_key, name)} != {key})")
    return " or ".join(tests)


def _put_together(source: Source, structure: pytree.Structure, leaves: Iterator[str]) -> str:
    if structure is None:
        return next(leaves)
    kind, details, children = structure
    items = [_put_together(source, child, leaves) for child in children]
    if kind is list:
        return source.variable(f"[{', '.join(items)}]")
    if kind is tuple:
        return source.variable(as_tuple(items))
    shallow = source.constant((kind, details, (None,) * len(items)))
    return source.variable(source.call(pytree.unflatten, shallow, as_tuple(items)))
