"""A model takes every row shape that its weights fit, and no other."""

import numpy as np
import pytest

import minidl as md

pytestmark = pytest.mark.usefixtures("backend")


def test_images_of_other_sizes_train_and_predict_as_in_a_model_built_for_them():
    def model(**settings):
        layers = [md.Conv2D(4, 3), md.MaxPool2D(), md.Conv2D(4, 2), md.GlobalAvgPool2D(), md.Dense(1)]
        return md.Sequential(layers, seed=0, loss=md.Huber(), optimizer=md.SGD(0.1), **settings)

    flexible, rng = model(input_shape=(9, 9, 2)), np.random.default_rng(0)
    for shape in [(9, 9, 2), (14, 7, 2), (9, 9, 2), (6, 6, 2)]:
        x, exact = rng.random((5, *shape)), model(input_shape=shape)
        exact.set_weights(flexible.get_weights())
        assert flexible.train_step(x, np.ones(5)) == exact.train_step(x, np.ones(5))
        np.testing.assert_array_equal(flexible.predict(x), exact.predict(x))
    for shape, message in [((9, 9, 3), "2 channels"), ((3, 3, 2), "does not fit"), ((2, 12, 12), "transpose")]:
        with pytest.raises(ValueError, match=message):
            flexible.predict(np.zeros((1, *shape)))


def test_a_users_weights_are_not_broadcast_over_other_features():
    class Scale(md.Layer):
        def build(self, input_shape, rng):
            self.factor = md.Parameter(np.ones(input_shape[-1]))

        def forward(self, x, ctx):
            return x * self.factor.value

    model = md.Sequential([Scale()], input_shape=(5, 3))
    assert model.predict(np.ones((1, 8, 3))).shape == (1, 8, 3)
    with pytest.raises(ValueError, match=r"takes rows of shape \(5, 3\)"):
        model.predict(np.ones((1, 5, 1)))


def test_ragged_rows_are_refused_with_the_fix():
    rows = [[1, 2, 3], [1]]
    for ragged in (rows, np.array(rows, object)):
        with pytest.raises(ValueError, match="Pad shorter sequences"):
            md.Sequential([md.Embedding(5, 2)]).predict(ragged)
