"""A program as a loss of its parameters, which are its floats other than data."""

import numpy as np

from fuzzing.generator import defined
from fuzzing.inputs import DATA
from nbtrace.ir.types import native


class Loss:
    """Each function here takes all the `arguments`. The `parameters` are positions among them."""

    def __init__(self, program):
        self.program, self.arguments = program, [*map(native, program.arguments())]
        self.parameters = tuple(
            i for i, x in enumerate(program.inputs) if x.dtype[0] in "fc" and x.values not in DATA
        )
        self.plain = self._weighted(defined(program.source), np.isfinite)

    def marked(self, marks):
        """The loss with these meanings for its marks."""
        return self._weighted(defined(self.program.marked, **marks), marks["T"](np.isfinite))

    def _weighted(self, function, isfinite):
        """It depends on every float that the program gives or writes, if that is finite."""
        drops = self.program.kind == "degenerate"

        def loss(*arguments):
            own = [x.copy() for x in arguments]
            total = np.float64(0)
            for x in function(*own) + ([] if drops else own):
                if x.dtype.kind == "c":
                    x = x.real + 0.7 * x.imag
                if x.dtype.kind == "f":
                    kept = np.where(isfinite(x), x, 0) if drops else x
                    total = total + np.sum(kept * np.cos(np.arange(x.size) + 0.3).reshape(x.shape))
            return total

        return loss

    def replaced(self, arguments, parameters):
        given = dict(zip(self.parameters, parameters, strict=True))
        return [given.get(i, x) for i, x in enumerate(arguments)]

    def split(self, vector):
        """A flat vector in the shapes of the parameters."""
        points = [self.arguments[i] for i in self.parameters]
        parts = np.split(vector, np.cumsum([flat([x]).size for x in points])[:-1])
        pairs = zip(parts, points, strict=True)
        return [part.copy().view(x.dtype).reshape(x.shape) for part, x in pairs]

    def moved(self, vector):
        steps = zip(self.parameters, self.split(vector), strict=True)
        return self.replaced(self.arguments, [np.asarray(self.arguments[i] + d) for i, d in steps])


def flat(arrays):
    """A complex number counts as its two parts."""
    vectors = [np.ravel(x) for x in arrays]
    return np.concatenate([x.view(x.real.dtype) for x in vectors])
