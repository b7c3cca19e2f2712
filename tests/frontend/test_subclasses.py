"""Subclasses of ndarray that are written in Python."""

import numpy as np
import pytest
from support import check_gradient, normal

import nbtrace as nt


class Labelled(np.ndarray):
    """It leaves the arithmetic to NumPy."""

    def __new__(cls, values, gain=1.0):
        new = np.asarray(values, float).view(cls)
        new.gain = gain
        return new

    def __array_finalize__(self, parent):
        self.gain = getattr(parent, "gain", 1.0)

    @property
    def calibrated(self):
        return self.gain * self.view(np.ndarray)


class Length(np.ndarray):
    """Metres to some power, in a unit of `scale` metres."""

    def __new__(cls, values, scale=1.0, power=1):
        new = np.array(values, float).view(cls)
        new.scale, new.power = scale, power
        return new

    def __array_finalize__(self, parent):
        self.scale, self.power = getattr(parent, "scale", 1.0), getattr(parent, "power", 1)

    def __array_ufunc__(self, ufunc, method, *inputs, **kwargs):
        powers = [getattr(x, "power", 0) for x in inputs]
        if ufunc is np.add and len(set(powers)) > 1:
            raise TypeError("the units differ")
        metres = [
            x.view(np.ndarray) * x.scale**x.power if isinstance(x, Length) else x for x in inputs
        ]
        result = super().__array_ufunc__(ufunc, method, *metres, **kwargs)
        return Length(result, 1.0, sum(powers) if ufunc is np.multiply else powers[0])

    def __getitem__(self, key):
        part = super().__getitem__(key)
        return part if isinstance(part, Length) else Length(part, self.scale, self.power)

    def __float__(self):
        return float(self.view(np.ndarray)) * self.scale**self.power


FEET = Length([1.0, 2.0, 3.0], 0.3048)

LOSSES = [
    lambda x: np.sin(Labelled(x, 2.0)[1:] * 3).calibrated.sum(),
    lambda x: (Labelled(np.ones(3), x[0]) + x).mean().calibrated + 0.0,
    lambda x: np.asarray(np.diff(Labelled(x, 5.0)).reshape(2, 1).T.calibrated).max(),
    lambda x: float((Length(x, 1000.0) + FEET).sum()),
    lambda x: float((x * FEET * FEET)[1]),
    lambda x: float(Length(x, 0.5)[0]) * np.asarray(FEET * x)[2],
]


@pytest.mark.parametrize("loss", LOSSES)
def test_values_and_gradients(loss):
    np.testing.assert_allclose(nt.trace(loss)(x := normal(3)), loss(x))
    check_gradient(loss, x)


def test_instances_are_arguments_and_results():
    area = nt.trace(lambda a, b: a * b)
    for scale in (0.3048, 0.0254):
        got = area(Length([1.0, 2.0], scale), Length([3.0, 4.0]))
        assert (type(got), got.power, got.scale) == (Length, 2, 1.0)
        np.testing.assert_allclose(np.asarray(got), np.array([3, 8]) * scale)


def test_the_classs_own_errors_are_raised():
    with pytest.raises(TypeError, match="the units differ"):
        nt.trace(lambda x: x + FEET)(normal(3))
