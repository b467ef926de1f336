"""`attention_weights` gives the weights by which the layer itself mixes the values."""

import numpy as np
import pytest

from minidl import Context, CrossAttention, SelfAttention, Sequential

RNG = np.random.default_rng(0)
X, MEMORY = RNG.normal(size=(2, 5, 8)), RNG.normal(size=(2, 7, 6))


def mixed_by(weights, values, layer):
    n, heads, steps, _ = weights.shape
    by_head = values.reshape(n, values.shape[1], -1, 8 // heads).swapaxes(1, 2)
    by_head = by_head.repeat(heads // by_head.shape[1], axis=1)
    return (weights @ by_head).swapaxes(1, 2).reshape(n, steps, 8) @ layer.output_weights.value


@pytest.mark.parametrize("settings", [{}, {"causal": True}, {"kv_heads": 1, "rotary": 100}, {"dropout": 0.5}])
def test_those_of_self_attention_give_its_output(settings):
    model = Sequential([layer := SelfAttention(2, **settings)], input_shape=(5, 8), dtype="float64")
    weights = layer.attention_weights(X, Context(training=True))
    values = np.split((X @ layer.weights.value)[..., 8:], 2, axis=2)[1]
    np.testing.assert_allclose(mixed_by(weights, values, layer), model.predict(X), atol=1e-12)


def test_those_of_cross_attention_give_its_output_and_skip_padding():
    real = np.arange(7) < np.array([[7], [4]])
    model = Sequential([layer := CrossAttention(2)], dtype="float64")
    outputs = model.predict((X, MEMORY, real))
    weights = layer.attention_weights((X, MEMORY, real), Context())
    assert weights.shape == (2, 2, 5, 7) and not weights[1, :, :, 4:].any()
    np.testing.assert_allclose(
        mixed_by(weights, MEMORY @ layer.memory_weights.value[:, 8:], layer), outputs, atol=1e-12
    )
