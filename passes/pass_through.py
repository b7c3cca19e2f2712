"""Take what a loop or a branch leaves as it came out of its results. This is part of `simplify`.

    %1, %2 = scan %a, %s {             %2 = scan %s, %a {
      ...                      →         ...
      return %a, %3                      return %3

Such a carry becomes a constant of the loop, so that no step has to copy it. So does one that each
step sets to the number which it starts as, like the cotangent of a loop's temporary variable.
"""

from collections.abc import Sequence

from nbtrace.control.repeat import while_
from nbtrace.ir import Builder, Graph, Node, Value, literal


def constant_carries(builder: Builder, loop: Node) -> Sequence[Value] | None:
    body, count = loop.attrs["body"], loop.attrs["carries"]
    first = int(loop.op is while_)  # its condition stays
    reset = [
        at for at in range(first, count) if _are_one_number(loop.operands[at], body.outputs[at])
    ]
    fixed = [at for at in range(first, count) if body.outputs[at] is body.inputs[at] or at in reset]
    if not fixed:
        return None
    body = _with_numbers(body, reset)
    order = [at for at in range(len(loop.operands)) if at not in fixed] + fixed
    outputs = [x for at, x in enumerate(body.outputs) if at not in fixed]
    step = body.replace(inputs=[body.inputs[at] for at in order], outputs=outputs)
    attrs = {**loop.attrs, "body": step, "carries": count - len(fixed)}
    rest = iter(builder.emit_all(loop.op, [loop.operands[at] for at in order], attrs))
    return [loop.operands[at] if at in fixed else next(rest) for at in range(len(loop.results))]


def _are_one_number(x: Value, y: Value) -> bool:
    """To the bit, since 0.0 equals -0.0."""
    a, b = literal(x), literal(y)
    return a is not None and b is not None and a.tobytes() == b.tobytes()


def _with_numbers(body: Graph, positions: Sequence[int]) -> Graph:
    """A step that has the numbers which it gives at these positions in place of its inputs."""
    own, values = Builder(), dict[Value, Value]()
    for at in positions:
        made = body.outputs[at].node
        assert made
        own.location = made.location
        values[body.inputs[at]] = own.emit(made.op, **made.attrs)
    own.replay(body.nodes, values)
    return body.replace(nodes=own.nodes, outputs=[values.get(x, x) for x in body.outputs])


def unchanged_results(builder: Builder, node: Node) -> Sequence[Value] | None:
    """For ops whose regions take all operands but the first. The old results become dead."""
    results = list(node.results)
    for at in range(len(results)):
        inputs = (
            r.inputs.index(x) if (x := r.outputs[at]).node is None else -1 for r in node.regions
        )
        position, *others = {*inputs}
        if position >= 0 and not others:
            results[at] = node.operands[1 + position]
    if results == list(node.results):
        return None
    builder.nodes.append(node)
    return results
