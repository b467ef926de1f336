"""Every built-in layer's own `forward` runs on boxes, which is what a gradient penalty asks of it."""

import inspect

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from strategies import LAYERS, cases_of

import minidl as md
from minidl.autodiff import grad
from minidl.layers.containers import Container
from minidl.layers.scopes import Scope, current


class Reading(Scope):
    """Answers with the given arrays in place of the parameters' own."""

    def __init__(self, values, zero):
        self.values, self.zero = values, zero

    def value(self, parameter):
        """A running statistic is a new box each time, so that `+=` can add a box to it."""
        return self.values[parameter] if parameter in self.values else parameter.stored + self.zero

    def assign(self, parameter, value):
        """Running statistics stay as they are."""


@pytest.fixture(autouse=True)
def own_forwards(monkeypatch):
    """The layers inside others, such as attention's softmax, run their own code on the boxes too."""
    for cls in md.Softmax, md.Dropout:
        monkeypatch.setattr(cls, "forward", cls.forward.__wrapped__)


def objective_of(layer, x, training):
    """A function of one flat array that holds the input and the weights, and the point to take it at."""
    parameters = [each for each in layer.state() if each.trainable]
    arrays = [x, *(each.value for each in parameters)]
    ends = np.cumsum([each.size for each in arrays])[:-1].tolist()

    def objective(flat):
        moved, *weights = (part.reshape(each.shape) for part, each in zip(np.split(flat, ends), arrays, strict=True))
        with current.set(Reading(dict(zip(parameters, weights, strict=True)), zero=0 * flat[0])):
            inputs = x if layer.takes_indices else moved
            return np.sin(inspect.unwrap(type(layer).forward)(layer, inputs, md.Context(training, 0))).sum()

    return objective, np.concatenate([each.ravel() for each in arrays])


@pytest.mark.parametrize("cls", [cls for cls in LAYERS if not issubclass(cls, Container)])
@settings(max_examples=4)
@given(data=st.data())
def test_first_and_second_derivatives_match_finite_differences(cls, data):
    case = data.draw(cases_of(cls, ties=False))
    objective, point = objective_of(case.model[0], case.x, case.training)

    def penalty(flat):
        return np.square(grad(objective)(flat)).sum()

    step = 1e-7 * np.random.default_rng(1).normal(size=point.shape)
    for f in objective, penalty:
        expected = (f(point + step) - f(point - step)) / 2
        assert np.sum(grad(f)(point) * step) == pytest.approx(expected, rel=1e-4, abs=1e-13 * (1 + abs(f(point))))
