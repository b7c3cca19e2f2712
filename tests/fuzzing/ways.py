"""The ways to run one program, each of which is held against an `Envelope`."""

import numpy as np

import nbtrace as nt
from fuzzing import envelope
from fuzzing.envelope import outcome
from fuzzing.fences import fenced_copy, fences
from fuzzing.generator import defined, quietly
from nbtrace.core.staging import evaluate_in_rooms
from nbtrace.frontend.capture.late_values import OtherSize
from nbtrace.frontend.tracers.sizes import rooms_of
from nbtrace.ir.printer import format_graph
from nbtrace.ir.types import native
from nbtrace.ops.effects import as_complex, as_pairs


def compiled(program, truth, function=None, **options):
    """On fenced memory, where it is the CPU's. Returns the traced function."""
    at_end = program.seed % 3 > 0
    with fences(at_end):
        traced = nt.trace(function or defined(program.source), **options)
        results = outcome(traced, [fenced_copy(x, at_end) for x in program.arguments()])
    truth.check(results, str(options))
    assert [*map(type, results)] == [*map(type, truth.exact)], options
    return traced


def _results(graph, arguments):
    """Those in rooms are followed by their sizes."""
    outputs, results = zip(graph.outputs, evaluate_in_rooms(graph, arguments), strict=True), []
    for value, array in outputs:
        ends = (int(next(outputs)[1]) if room else None for room in rooms_of(value.type.shape))
        results.append(array[(*map(slice, ends), ...)])
    return results


def each_pass(program, truth, function=None):
    """The graph after each pass gives what the one before it did, which is the truth."""
    function = function or defined(program.source)

    def arrays(*arguments):
        return [np.asarray(x) for x in function(*arguments)]

    arguments = [*map(native, program.arguments())]
    with quietly():
        stages = nt.inspect(arrays, backend="numpy")(*arguments).stages
        values, before = dict(zip(stages[0].graph.inputs, arguments, strict=True)), None
        count = len(truth.exact) - len(arguments)
        is_complex, is_split = [x.dtype.kind == "c" for x in truth.exact[:count]], False
        for stage in stages:
            if stage.name == "split_complex":
                values = dict(zip(stage.graph.inputs, map(as_pairs, arguments), strict=True))
                is_split = True
            if (text := format_graph(stage.graph)) != before:
                try:
                    found = _results(stage.graph, [values[x].copy() for x in stage.graph.inputs])
                except OtherSize:  # the call would run as plain Python
                    return
                kinds = zip(found, is_complex, strict=False)
                found = [as_complex(x) if is_split and is_pair else x for x, is_pair in kinds]
                truth.check([*found, *truth.exact[count:]], f"after {stage.name}")
            before = text


def other_sizes(program, truth, function=None, **options):
    """One function at two sizes. Where NumPy rejects the second, so must it."""
    traced = compiled(program, truth, function, dynamic=True, **options)
    by = 1 + program.seed % 4
    grown = program._replace(inputs=[recipe.grown(by) for recipe in program.inputs])
    try:
        truth = envelope.of_program(grown)
    except Exception:
        try:
            outcome(traced, grown.arguments())
        except Exception:
            return
        raise AssertionError(f"NumPy rejects sizes that are {by} larger") from None
    with fences(at_end=True):
        try:
            results = outcome(traced, [fenced_copy(x, True) for x in grown.arguments()])
        except (ValueError, IndexError):
            if " if " in program.source:  # shapes must fit in a branch that is not taken, too
                return
            raise
    truth.check(results, f"with sizes that are {by} larger")
