"""`sample_weight` may give each position its own weight."""

import numpy as np
import pytest

import minidl as md


def test_a_weight_of_zero_leaves_a_position_out(backend):
    errors, zeros, weights = [[2, 9, 9]], [[0, 0, 0]], [[1, 0, 0]]
    value, grad = md.MeanSquaredError()(errors, zeros, sample_weight=weights)
    assert (value, grad.tolist()) == (4, [[4, 0, 0]])
    model = md.Sequential([md.ReLU()], loss=md.MeanSquaredError())
    assert model.evaluate(errors, zeros, sample_weight=weights) == {"loss": 4}


@pytest.mark.parametrize("shape", [(3,), (3, 4), (3, 4, 2)])
def test_weights_and_padding_multiply(backend, shape):
    rng, x = np.random.default_rng(0), np.array([[1, 2, 3, 0], [4, 0, 0, 0], [0, 0, 1, 2]])
    y, weights = rng.standard_normal((3, 4, 2)), rng.random(shape)
    model = md.Sequential([md.Embedding(5, 2, padding=0), md.Dense(2)], seed=0, loss=md.MeanSquaredError())
    errors = model.predict(x) - y
    counts = np.broadcast_to(weights.reshape(*shape, *[1] * (3 - len(shape))) * (x > 0)[..., None], y.shape)
    expected = pytest.approx(np.average(errors**2, weights=counts), rel=1e-5)
    assert model.evaluate(x, y, sample_weight=weights)["loss"] == expected
    assert model.evaluate([(x[:1], y[:1], weights[:1]), (x[1:], y[1:], weights[1:])])["loss"] == expected
    of_bias = np.sum(2 * errors * counts, axis=(0, 1)) / counts.sum()
    np.testing.assert_allclose(model.gradients(x, y, sample_weight=weights)[-1], of_bias, atol=1e-5)
    model.fit(x, y, sample_weight=weights, optimizer=md.SGD(1.0), verbose=False)
    np.testing.assert_allclose(model[-1].bias.value, -of_bias, atol=1e-5)


def test_rows_reads_labels_even_where_they_would_broadcast():
    logits, labels = np.random.default_rng(0).standard_normal((5, 5)), np.array([3, 0, 4, 4, 1])
    losses, _ = md.CrossEntropy(from_logits=True).rows(logits, labels)
    np.testing.assert_allclose(losses, np.logaddexp.reduce(logits, axis=1) - logits[range(5), labels])
