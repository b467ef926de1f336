"""`fit`, `predict` and `gradients` rearrange the layers. The open loop, which does not, must agree with them."""

import numpy as np
from hypothesis import assume, given
from hypothesis import strategies as st

from minidl import AvgPool2D, Conv2D, Dense, Flatten, MaxPool2D, QuadraticCost, ReLU, Sequential, Tanh
from minidl.engine.plan import Plan, Task

pairs = st.tuples(st.integers(1, 3), st.integers(1, 3))
window = {"stride": pairs, "padding": st.sampled_from(["valid", "valid", "same"])}
image_layers = st.one_of(
    st.builds(Conv2D, st.integers(1, 4), pairs, **window),
    st.builds(MaxPool2D, pairs, **window),
    st.builds(AvgPool2D, pairs, **window),
    st.builds(ReLU),
    st.builds(Tanh),
)


@given(st.lists(image_layers, min_size=2, max_size=4), st.integers(12, 20), st.integers(12, 20))
def test_rearranged_layers_compute_the_same(backend, layers, height, width):
    try:
        model = Sequential([*layers, Flatten(), Dense(2)], input_shape=(height, width, 2), seed=0)
    except ValueError:
        assume(False)  # a window does not fit
    rng = np.random.default_rng(0)
    x, y, ctx = rng.normal(size=(3, height, width, 2)), rng.normal(size=(3, 2)), model.context()
    outputs = model.forward(x, ctx)
    model.backward(QuadraticCost()(outputs, y)[1], ctx)
    np.testing.assert_allclose(model.predict(x), outputs, atol=1e-5)
    for got, parameter in zip(model.gradients(x, y, loss=QuadraticCost()), model.parameters(), strict=True):
        np.testing.assert_allclose(got, parameter.grad, atol=1e-4)


def test_pixels_that_no_window_reads_are_not_computed():
    layers = [Conv2D(2, 3), ReLU(), MaxPool2D(2), Conv2D(2, 3), MaxPool2D(2)]
    model = Sequential(layers, input_shape=(28, 28, 1))
    assert Plan(model, Task((28, 28, 1))).fixed[0].output_shape((28, 28, 1)) == (26, 26, 1)
