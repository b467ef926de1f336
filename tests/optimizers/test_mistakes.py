"""A user's optimizer that would change nothing is refused, and unusual ones that work are not."""

import numpy as np
import pytest

import minidl as md


def own(update, slots=0):
    return type("Own", (md.Optimizer,), {"update": update, "slots": slots})(0.1)


def fit(optimizer):
    model = md.Sequential([md.Dense(1)], input_shape=1, seed=0)
    return model.fit([[1], [2]], [1, 2], loss=md.MeanSquaredError(), optimizer=optimizer, epochs=24, verbose=False)


def rebinds_weights(self, weights, grad, state, lr, step):
    weights = weights - lr * grad


def rebinds_velocity(self, weights, grad, state, lr, step):
    (v,) = state
    v = 0.9 * v + grad
    weights -= lr * v


def rebinds_in_the_list(self, weights, grad, state, lr, step):
    state[0] += grad * grad
    state[1] = 0.9 * state[1] + grad
    weights -= lr * state[1] / np.sqrt(state[0] + 1)


def accumulates(self, weights, grad, state, lr, step):
    state[0] += grad
    if step % 16 == 0:
        weights -= lr * state[0] / 16
        state[0][...] = 0


def ignores_its_slot(self, weights, grad, state, lr, step):
    weights -= lr * grad


@pytest.mark.parametrize(
    ("update", "slots", "message"),
    [
        (rebinds_weights, 0, "weights -= lr"),
        (rebinds_velocity, 1, r"state\[0\].*v\[\.\.\.\] ="),
        (rebinds_in_the_list, 2, r"state\[1\]"),
    ],
)
def test_rebinding_is_refused(update, slots, message):
    with pytest.raises(ValueError, match=message):
        fit(own(update, slots))
    with pytest.raises(ValueError, match=message):
        own(update, slots).step([md.Parameter([1.0])])


@pytest.mark.parametrize("update", [accumulates, ignores_its_slot])
def test_update_that_works_is_accepted(update):
    losses = fit(own(update, 1))["loss"]
    assert losses[-1] < losses[0]


@pytest.mark.parametrize("setting", ["lr", "momentum"])
def test_missing_super_init_is_named(setting):
    class Forgetful(md.Optimizer):
        update = ignores_its_slot

        def __init__(self):
            setattr(self, setting, 0.1)

    with pytest.raises(AttributeError, match=r"super\(\).__init__"):
        fit(Forgetful())
