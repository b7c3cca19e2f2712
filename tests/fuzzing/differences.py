"""Slopes by finite differences, with no verdict at a kink, a jump or the end of a domain."""

import itertools
import re

import numpy as np

from fuzzing.envelope import MARGIN, noisy_marks
from fuzzing.generator import EXACT

FRACTIONS = 1, -1, 1 / 7, -1 / 7


def _choices(function, operands, result):
    """What a function that selects has chosen. Equal choices are on one side of its kinks."""
    name, x = function.__name__, operands[0]
    if re.search("^(abs|greater|clip|f?m(ax|in)imum|fm(ax|in))", name):
        pairs = itertools.combinations(operands if operands[1:] else [x, 0], 2)
        return [np.sign(a - b) for a, b in pairs]
    if re.search("max|min|sort|median|quantile", name):
        return [np.isnan(x), np.unique(x, return_inverse=True)[1]]
    return [np.isnan(x), np.isinf(x), bool(re.search("norm|hypot|std|dist", name)) & (result == 0)]


class Differences:
    """Of the plain loss, or of the function that `derive` makes of it.

    Two kinks can hide each other, as in `minimum(maximum(x, 0), 0)`, and the conventions then
    need not give the true slope. So there is no verdict either where a `T(f)` chooses otherwise.
    """

    def __init__(self, loss, step, derive=None):
        self._loss, self._step, self._derive, self._chosen = loss, step, derive, []
        self._watched = loss.marked(EXACT | {"T": self._watch})
        self._derived = derive and derive(loss.plain)
        self._centre, self._choices = self._at(loss.arguments)

    def _watch(self, function):
        def watched(*operands, **options):
            result = function(*operands, **options)
            self._chosen += [np.asarray(x).tobytes() for x in _choices(function, operands, result)]
            return result

        return watched

    def _at(self, arguments):
        self._chosen = []
        value = self._watched(*arguments)
        return self._derived(*arguments) if self._derived else value, self._chosen

    def along(self, direction, scale=None):
        """The slope, and how far the truth may be from it: infinitely, if there is no verdict."""
        steps = self._step * np.array(FRACTIONS)
        try:
            found = [self._at(self._loss.moved(h * direction)) for h in steps]
        except (ValueError, IndexError):
            return np.nan, np.inf
        slopes = [(y - self._centre) / h for (y, _), h in zip(found, steps, strict=True)]
        slope, spread = np.mean(slopes, 0), np.ptp(slopes, 0)
        scale = scale or 1 + abs(slope)
        is_smooth = (spread < 1e-3 * scale) & all(chosen == self._choices for _, chosen in found)
        return slope, np.where(is_smooth, 2 * spread + 1e-6 * scale, np.inf)

    def check(self, found, slope, room, how):
        """What is finite must be right, unless rounding decides the values that were compared."""
        error = np.where(np.isfinite(found), abs(found - slope), 0)
        if np.any(error > room):
            rng, loss = np.random.default_rng(0), self._loss
            noisy = loss.marked(noisy_marks(rng))
            noisy = self._derive(noisy) if self._derive else noisy
            values = [noisy(*loss.arguments) for _ in range(8)]
            rounding = MARGIN * np.ptp([self._centre, *values], 0) + 1e-14 * abs(self._centre)
            wrong = np.atleast_1d(error > room + rounding / self._step)
            found, slope = (np.broadcast_to(x, wrong.shape)[wrong][:4] for x in (found, slope))
            assert not wrong.any(), (
                f"{how} gives {found} and differences {slope}, at {np.flatnonzero(wrong)[:4]}"
            )
