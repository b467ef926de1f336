"""A file that an earlier release saved with a user's own classes opens, and trains on as it would have."""

import numpy as np
from fixtures.own_parts import STEM, X, train

import minidl as md


def test_own_classes_frozen_containers_slices_and_ties_train_on(backend):
    model, (outputs, an_epoch_later) = md.load(STEM.with_suffix(".safetensors")), np.load(STEM.with_suffix(".npy"))
    assert model[-1].weights is model[0][0].weights and not model[1].trainable
    np.testing.assert_allclose(model.predict(X), outputs, atol=1e-5)
    train(model)
    np.testing.assert_allclose(model.predict(X), an_epoch_later, atol=1e-5)
