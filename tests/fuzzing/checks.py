"""The ways to run one program, which must all agree with plain NumPy."""

import functools
import random
import re

import numpy as np

import nbtrace as nt
from fuzzing import envelope
from fuzzing.envelope import Envelope, Unstable, jitter, outcome
from fuzzing.fences import fenced_copy, fences
from fuzzing.generator import defined, quietly
from nbtrace.core.staging import evaluate_graph
from nbtrace.ir.printer import format_graph
from nbtrace.ir.types import native

STEP = 1e-6


def compiled(program, truth, function=None, **options):
    """On fenced memory, where it is the CPU's. Returns the traced function."""
    at_end = program.seed % 3 > 0
    with fences(at_end):
        traced = nt.trace(function or defined(program.source), **options)
        results = outcome(traced, [fenced_copy(x, at_end) for x in program.arguments()])
    truth.check(results, str(options))
    assert [*map(type, results)] == [*map(type, truth.exact)], options
    return traced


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
        for stage in stages:
            if (text := format_graph(stage.graph)) != before:
                found = evaluate_graph(stage.graph, [values[x].copy() for x in stage.graph.inputs])
                truth.check([*found[:count], *truth.exact[count:]], f"after {stage.name}")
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


def _weighted(program):
    """A loss that depends on every float that the program gives or writes, and its arguments."""
    function = defined(program.source)

    def loss(*arguments):
        own = [x.copy() for x in arguments]
        total = np.float64(0)
        for x in [*function(*own), *own]:
            if x.dtype.kind == "f":
                total = total + np.sum(x * np.cos(np.arange(x.size) + 0.3).reshape(x.shape))
        return total

    arguments = [*map(native, program.arguments())]
    return loss, arguments, tuple(i for i, x in enumerate(arguments) if x.dtype.kind == "f")


def derivatives(program, **options):
    """Reverse against forward mode and finite differences; then compiled against interpreted."""
    loss, arguments, floats = _weighted(program)
    if not floats:
        return
    rng, points = np.random.default_rng(0), [arguments[i] for i in floats]
    directions = [np.asarray(rng.standard_normal(x.shape)) for x in points]

    def of_floats(*values):
        given = dict(zip(floats, values, strict=True))
        return loss(*[given.get(i, x) for i, x in enumerate(arguments)])

    def gradient(*arguments):
        return [np.asarray(x) for x in nt.grad(loss, floats)(*arguments)]

    def at(step):
        return of_floats(
            *(np.asarray(x + step * d) for x, d in zip(points, directions, strict=True))
        )

    def both_modes(arguments):
        own, gradients = [arguments[i] for i in floats], reference(*arguments)
        forward = nt.trace(lambda: nt.jvp(of_floats, own, directions)[1], backend="numpy")()
        reverse = sum(np.sum(g * d) for g, d in zip(gradients, directions, strict=True))
        return gradients, forward, reverse

    with quietly():
        reference = nt.trace(gradient, backend="numpy", opt_level=0)
        exact, forward, reverse = both_modes(arguments)
        scale = 1 + sum(np.sum(abs(g * d)) for g, d in zip(exact, directions, strict=True))
        if not np.isfinite([forward, reverse]).all() or scale > 1e9:
            raise Unstable
        if (gap := abs(forward - reverse)) >= 1e-8 * scale:
            # Where there is no derivative, as of the eigenvectors of a repeated eigenvalue, noise
            # moves each mode as far. It would move them at a tie too, but there they then agree.
            _, one, other = both_modes(jitter(rng)(arguments))
            if min(abs(one - forward), abs(other - reverse), abs(one - other)) > gap / 100:
                raise Unstable
        assert abs(forward - reverse) < 1e-8 * scale, f"forward {forward}, reverse {reverse}"
        slopes = [(at(h) - at(0)) / h for h in (STEP, -STEP, STEP / 7, -STEP / 7)]
    if np.ptp(slopes) < 1e-3 * scale:  # else it has a kink or a jump here
        error, room = abs(np.mean(slopes) - reverse), 2 * np.ptp(slopes) + 1e-6 * scale
        assert error < room + 1e-8 * abs(at(0)), f"differences {slopes}, reverse {reverse}"

    floor = 1e-8 * (1 + max(np.max(abs(g), initial=0) for g in exact))
    truth = Envelope(
        [*exact, *arguments], lambda rng: outcome(reference, jitter(rng)(arguments)), floor
    )
    each_pass(program, truth, gradient)
    compiled(program, truth, gradient, **options)
    if program.seed % 4 == 0:
        split = nt.grad(nt.trace(loss, **options), floats)
        truth.check(outcome(split, arguments), "a compiled call on an eager tape")


@quietly()
def check(program, cuda=0.0):
    """Every program meets the passes and full optimisation, and a choice of the other ways.

    Returns what became of it. `cuda` is the share that also runs on the current CUDA device.
    """
    rng, truth = random.Random(program.seed), envelope.of_program(program)
    run = functools.partial(compiled, program, truth)
    others = [
        functools.partial(run, opt_level=0),
        functools.partial(run, opt_level=1),
        functools.partial(other_sizes, program, truth),
    ]
    try:
        each_pass(program, truth)
        run()
        rng.choice(others)()
        if rng.random() < cuda:
            run(backend="cuda")
        if program.is_smooth:
            derivatives(program, dynamic=rng.random() < 0.2)
    except Unstable:
        return "unstable"
    except nt.TraceError as refusal:
        assert re.match(r"(<fuzzed \w+>|\S*tests\S+):\d+: .*\n\w", str(refusal)), refusal
        return f"refused: {str(refusal).partition(': ')[2].splitlines()[0][:70]}"
    return "agreed"
