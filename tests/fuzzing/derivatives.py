"""A program's derivatives are right or not finite, and the same whether eager or compiled."""

import random

import numpy as np

import nbtrace as nt
from fuzzing.differences import Differences
from fuzzing.envelope import RUNS, Envelope, Unstable, jitter, noisy_marks, outcome
from fuzzing.loss import Loss, flat
from fuzzing.ways import compiled, each_pass

# Of first and second differences. The second is longer, as a gradient is less exact near a tie.
STEPS = 1e-6, 1e-4
MOST_ENTRIES, LARGEST = 32, 1e9

# An eager gradient of a loop is too slow to be taken hundreds of times.
EAGER_RUNS = 0, 4, 32


def _or_nan(arrays):
    """Which of NaN and an infinity a derivative has may depend on the order of its terms."""
    return [np.where(np.isfinite(x), x, np.nan) for x in arrays]


def _gradient(loss):
    def derive(f):
        def gradient(*arguments):
            value, gradients = nt.value_and_grad(f, loss.parameters)(*arguments)
            return _or_nan([value, *gradients])

        return gradient

    return derive


def _forward(loss, direction, inner=lambda f: lambda *arguments: [f(*arguments)]):
    """The derivative of `inner(f)` along a direction, in forward mode."""
    tangents = loss.split(direction)

    def derive(f):
        def tangent(*arguments):
            def of_parameters(*parameters):
                return list(inner(f)(*loss.replaced(arguments, parameters)))

            parameters = [arguments[i] for i in loss.parameters]
            return _or_nan(nt.jvp(of_parameters, parameters, tangents)[1])

        return tangent

    return derive


def _interpreted(function):
    return nt.trace(function, backend="numpy", opt_level=0)


def _truth(loss, derive):
    """The eager or interpreted results of `derive(loss)`, and how far rounding can move them.

    Noise on each entry of an input would leave no tie, and excuse anything at a degenerate point.
    There it is at the inexact ops instead, and an input is only scaled as a whole.
    """
    function, arguments = derive(loss.plain), loss.arguments
    is_degenerate = loss.program.kind == "degenerate"
    reference = function if is_degenerate else _interpreted(function)

    def noisy(rng):
        moved = jitter(rng, is_shared=is_degenerate)(arguments)
        if not is_degenerate:
            return outcome(reference, moved)
        return outcome(derive(loss.marked(noisy_marks(rng))), moved)

    exact = outcome(reference, arguments)
    largest = np.nanmax(abs(flat([0.0, *exact[: -len(arguments)]])))
    if largest > LARGEST:
        raise Unstable
    return Envelope(exact, noisy, 1e-8 * (1 + largest), EAGER_RUNS if is_degenerate else RUNS)


def _both_ways(loss, derive, how):
    """A derivative as a flat vector. At a degenerate point it is eager, and agrees with a trace."""
    traced = outcome(_interpreted(derive(loss.plain)), loss.arguments)
    found = [traced]
    if loss.program.kind == "degenerate":
        truth = _truth(loss, derive)
        truth.check(traced, f"{how}, traced")
        found.append(truth.exact)
    return [flat(x[: -len(loss.arguments)]) for x in found]


def _each_entry(differences, gradient, rng):
    """Check entries of the gradient one by one. Returns where there is a verdict."""
    slopes, rooms = np.full((2, gradient.size), np.inf)
    for i in rng.permutation(gradient.size)[:MOST_ENTRIES]:
        slopes[i], rooms[i] = differences.along(np.arange(gradient.size) == i)
    differences.check(gradient, slopes, rooms, "reverse mode")
    return np.isfinite(rooms)


def _modes_agree(loss, direction, forward, reverse, scale):
    if (gap := abs(forward - reverse)) >= 1e-8 * scale:
        # Where there is no derivative, as of the eigenvectors of a repeated eigenvalue, noise
        # moves each mode as far. It would move them at a tie too, but there they then agree.
        moved = jitter(np.random.default_rng(0))(loss.arguments)
        (one,) = _interpreted(_forward(loss, direction)(loss.plain))(*moved)
        other = flat(_interpreted(_gradient(loss)(loss.plain))(*moved)[1:]) @ direction
        if not np.min(np.abs([one - forward, other - reverse, one - other])) <= gap / 100:
            raise Unstable
        raise AssertionError(f"forward {forward}, reverse {reverse}")


def _second_order(loss, direction, is_judged):
    """Check a Hessian-vector product by differences of the gradient. Returns if it is finite."""

    def gradients(f):
        return nt.grad(f, loss.parameters)

    def flat_gradient(f):
        gradient = gradients(f)
        gradient = gradient if loss.program.kind == "degenerate" else _interpreted(gradient)
        return lambda *arguments: flat(gradient(*arguments))

    differences = Differences(loss, STEPS[1], flat_gradient)
    slope, room = differences.along(direction)
    room = np.where(is_judged, room, np.inf)
    for product in _both_ways(loss, _forward(loss, direction, gradients), "the Hessian's product"):
        differences.check(product, slope, room, "the Hessian's product")
    return np.isfinite(product[np.isfinite(room)]).all()


def derivatives(program, cuda=0.0, **options):
    """What became of them. "Not finite" counts only where differences find a slope."""
    loss = Loss(program)
    derive = _gradient(loss)
    if not loss.parameters:
        return "agreed"
    is_degenerate, function = program.kind == "degenerate", derive(loss.plain)
    rng, chance = np.random.default_rng(0), random.Random(f"derivatives {program.seed}").random
    truth, differences = _truth(loss, derive), Differences(loss, STEPS[0])
    gradient = flat(truth.exact[1 : -len(loss.arguments)])

    is_judged = np.ones(gradient.size, bool)
    if is_degenerate:
        is_judged = _each_entry(differences, gradient, rng)
    direction = np.where(is_judged, rng.standard_normal(gradient.size), 0)
    terms = (gradient * direction)[is_judged]
    reverse, scale = terms.sum(), 1 + np.nansum(abs(terms))
    slope, room = differences.along(direction, scale)
    differences.check(reverse, slope, room, "reverse mode")
    for (forward,) in _both_ways(loss, _forward(loss, direction), "forward mode"):
        differences.check(forward, slope, room, "forward mode")
    _modes_agree(loss, direction, forward, reverse, scale)

    if not is_degenerate:
        truth.check(outcome(function, loss.arguments), "eager")
    each_pass(program, truth, function)
    compiled(program, truth, function, **options)
    if is_degenerate and chance() < cuda:
        compiled(program, truth, function, backend="cuda")
    if chance() < (0.5 if is_degenerate else 0.25):
        on_tape = derive(nt.trace(loss.plain, **options))
        truth.check(outcome(on_tape, loss.arguments), "a compiled call on an eager tape")

    is_finite = {"reverse mode": np.isfinite(reverse), "forward mode": np.isfinite(forward)}
    if chance() < (0.5 if is_degenerate else 0.15):
        is_finite["second order"] = _second_order(loss, direction, is_judged)
    if is_degenerate and not is_judged.any():
        return "no verdict"
    failed = (f"not finite: {how}" for how, holds in is_finite.items() if not holds)
    return next(failed, "agreed") if is_degenerate or np.isfinite(room) else "agreed"
