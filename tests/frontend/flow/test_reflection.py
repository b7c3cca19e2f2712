"""Duck typing takes the path that it takes in the plain function."""

import numbers
import typing
from collections import abc

import numpy as np
import pytest

import nbtrace as nt


@typing.runtime_checkable
class Boxed(typing.Protocol):
    value: float


KINDS = (abc.Iterable, abc.Sized | None, (str, abc.Container), abc.Hashable, numbers.Real, Boxed)
NAMES = {*vars(nt.Tensor), *dir(np.ndarray), *dir(float), "value", "form", "write", "__call__"}


def answers(*values):
    return [
        ([name for name in sorted(NAMES) if hasattr(x, name)], [isinstance(x, k) for k in KINDS])
        for x in values
    ]


def test_attributes_and_abstract_classes():
    def fn(x, scale):
        return answers(x, x.sum(), x.argmax(), x[0, 0] > 0, scale, len(x), np.eye(2))

    def loss(x):
        assert fn(x, 2.0) == expected
        return x.sum()

    expected = fn(np.eye(3), 2.0)
    assert nt.trace(fn, backend="numpy", dynamic=True)(np.eye(3), 2.0) == expected
    assert nt.grad(loss)(np.eye(3)).sum() == 9


@pytest.mark.parametrize("wrap", [lambda f: f, lambda f: nt.trace(f, backend="numpy")])
def test_a_stand_in_s_own_attributes_are_out_of_reach(wrap):
    def loss(x):
        try:
            x = x.value
        except AttributeError:
            x = 2 * getattr(x, "root", 3 * x)
        try:
            x.form = None
        except AttributeError:
            x = 5 * x
        return x.sum()

    assert wrap(nt.value_and_grad(loss))(np.ones(2))[0] == loss(np.ones(2))


def test_an_attribute_that_only_the_real_thing_has_is_refused():
    with pytest.raises(nt.TraceError, match=r"test_reflection.py:\d+: `float64.is_integer`"):
        nt.trace(lambda x: getattr(x.sum(), "is_integer", None))(np.ones(2))


def test_code_that_asks_an_array_for_its_namespace():
    traced = nt.trace(lambda x: x.__array_namespace__().exp(x), backend="numpy")
    assert traced(np.zeros(2)).tolist() == [1, 1]


def test_a_tensor_lists_only_its_interface():
    own = {*dir(nt.tensor([1.0]))} - {*dir(np.ndarray)}
    assert own == {"detach", "grad", "name", "numpy", "to"}
