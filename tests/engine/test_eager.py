"""What the NumPy back end does for speed changes no result and no setting."""

import numpy as np
import pytest
from fixtures.memory import peak_bytes

from minidl import Adam, BatchNorm, Conv2D, Dense, Flatten, MeanSquaredError, Sequential, Tanh
from minidl.support import threads


@pytest.fixture(autouse=True)
def on_numpy(monkeypatch):
    monkeypatch.setenv("MINIDL_BACKEND", "numpy")


def test_a_whole_batch_and_a_large_update_have_the_same_bits_on_any_number_of_threads(monkeypatch):
    x, weights = np.random.default_rng(0).standard_normal((64, 14, 14, 16), np.float32), []
    for count in (1, 3):
        monkeypatch.setattr(threads, "thread_count", lambda count=count: count)
        model = Sequential([Conv2D(32, 3), BatchNorm(), Conv2D(32, 3), Flatten(), Dense(100)], seed=0)
        model.fit(x, np.ones((64, 100)), loss=MeanSquaredError(), optimizer=Adam(), batch_size=32, verbose=False)
        weights.append(np.concatenate(model.get_weights(), axis=None))
    np.testing.assert_array_equal(*weights)


def test_predict_keeps_nothing_for_a_backward_pass():
    x, model = np.ones((1, 50_000), np.float32), Sequential([Tanh() for _ in range(30)])
    model.predict(x)
    assert peak_bytes(lambda: model.predict(x)) < 6 * x.nbytes


def test_the_size_of_numpys_buffers_is_put_back():
    model, x = Sequential([Dense(2)], loss=MeanSquaredError(), optimizer=Adam()), np.ones((4, 2))
    with np.errstate():
        np.setbufsize(4096)
        model.train_step(x, x)
        model.predict(x)
        assert np.getbufsize() == 4096
