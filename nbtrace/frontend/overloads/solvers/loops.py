"""The loops of the compiled solvers. A state is a namedtuple whose first field is `goes`."""

from collections.abc import Callable
from typing import Any

from nbtrace.control.repeat import counted_while, while_
from nbtrace.core import pytree
from nbtrace.core.primitive import Array, is_staging, type_of
from nbtrace.core.staging import stage
from nbtrace.frontend.tracers.values import lift
from nbtrace.frontend.transforms.closures import tracer_of
from nbtrace.ir import Value
from nbtrace.ops.elementwise import as_dtype
from nbtrace.ops.reductions import broadcast_to
from nbtrace.runtime.call import Program, Stats, call
from nbtrace.runtime.compiler import Options


def _staged(step: Callable[[Any], tuple[Any, Any]], state: Any) -> tuple[Any, list[Array], Any]:
    """The attributes and the operands of a `while`, and the structure of its state and its row."""
    leaves, structure = pytree.flatten(state)
    initial, structures = [*map(lift, leaves)], [structure]

    def body(*values: Array) -> list[Array]:
        new, row = step(pytree.unflatten(structure, map(tracer_of, values)))
        pairs = zip(map(lift, pytree.flatten(new)[0]), map(type_of, values), strict=True)
        carried = [broadcast_to(as_dtype(x, own.dtype), own.shape) for x, own in pairs]
        columns, of_row = pytree.flatten(row)
        structures.append(of_row)
        return [*carried, *map(lift, columns)]

    graph, captured = stage(step.__name__, body, [Value(type_of(x)) for x in initial])
    return {"body": graph, "carries": len(initial)}, [*initial, *captured], structures


def repeated(step: Callable[[Any], Any], state: Any) -> Any:
    """The last state. It is for loops that are not differentiated."""
    loop, operands, (structure, _) = _staged(lambda own: (step(own), ()), state)
    return pytree.unflatten(structure, map(tracer_of, while_(*operands, **loop)))


def recorded(step: Callable[[Any], tuple[Any, Any]], state: Any) -> tuple[Any, Any, Any]:
    """Also the rows that the steps give, stacked; and how many of the stacks' rows those are.

    Only a program can find out how much room the stacks need. So eager code makes one for the loop.
    """
    loop, operands, structures = _staged(step, state)

    def run(*values: Array) -> list[Array]:
        results, count = counted_while(values, **loop)
        return [*results, count]

    if is_staging():
        results = run(*operands)
    else:
        graph, _ = stage(step.__name__, run, [Value(type_of(x)) for x in operands])
        results = call(
            *operands, program=Program(graph, Options(backend="numpy"), Stats()), sizes={}
        )
    rest = map(tracer_of, results)
    return pytree.unflatten(structures[0], rest), pytree.unflatten(structures[1], rest), next(rest)
